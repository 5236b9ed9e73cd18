"""Reading a numeric table from a CSV file, through DuckDB."""

import glob
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
from numpy import ndarray

from jaxreg.data.header import Header, find_header
from jaxreg.data.numbers import BLANKS, read_numbers, without_digit_groups
from jaxreg.errors import InputError

_SPARE_COLUMNS = 8  # read past the header, to notice a row that is too long
_TOTAL = r"(?i)\s*((grand |sub)?totals?|sum|all):?\s*"
_INDEX_NAME = re.compile(r"|Unnamed: [\d.]+|row\.names")  # as pandas and R write them

Cells = duckdb.DuckDBPyRelation  # the rows below the header, in columns c0, c1, …
Reader = Callable[..., Cells]


class Table(NamedTuple):
    """The complete rows of a file, and what was left out of it."""

    X: ndarray
    y: ndarray
    names: list[str]
    target: str
    notes: list[str]


def read_table(
    path: Path, target: str, exclude: Sequence[str] = (), decimal: str | None = None
) -> Table:
    """Read `target` and every other named column. Names from the file never enter the SQL."""
    if decimal not in (None, ".", ","):
        raise InputError(f"the decimal mark must be . or , and not {decimal!r}")
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    try:
        header = find_header(path, target)
        used, notes = _choose_columns(header, target, exclude)
        with duckdb.connect() as connection:
            connection.execute("SET enable_progress_bar = false")
            # Left to guess, DuckDB passes over ragged rows at the top and rows that start with "#".
            read = partial(
                connection.read_csv,
                glob.escape(str(path.resolve())),
                auto_detect=False,
                header=False,
                skiprows=header.row,
                sep=header.separator,
                quotechar='"',
                escapechar='"',
                hive_partitioning=False,
            )
            # Semicolons go with decimal commas, so there even a plain 1.200 needs a second look.
            has_points = decimal == "." if decimal else header.separator != ";"
            cells, values = (has_points and _read_clean(read, header, used)) or _read_any(
                read, header, used, decimal
            )
            _refuse_totals(cells, header, values[:, -1])
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as a UTF-8 CSV file") from error
    except (duckdb.Error, OSError) as error:
        reason = re.split(r"\n+Possible", str(error))[0].removeprefix("Invalid Input Error: ")
        raise InputError(f"cannot read {path}: {'; '.join(reason.splitlines())[:400]}") from error

    names = [header.names[at] for at in used]
    values = _complete_rows(values, names, notes)
    return Table(values[:, :-1], values[:, -1], names[:-1], names[-1], notes)


def _choose_columns(
    header: Header, target: str, exclude: Sequence[str]
) -> tuple[list[int], list[str]]:
    """The features' positions followed by the target's, and notes on those left out."""
    last = header.position(target)
    skipped = {last, *map(header.position, exclude)}
    used, notes = [], []
    for at, name in enumerate(header.names):
        if at in skipped:
            continue
        if _INDEX_NAME.fullmatch(name):
            kind = "an unnamed index column" if at == 0 or name else "an unnamed column"
            notes.append(f"Left out column {at + 1}, {kind}.")
        else:
            used.append(at)
    return [*used, last], notes


def _read_clean(read: Reader, header: Header, used: list[int]) -> tuple[Cells, ndarray] | None:
    """The cells and the used columns, quickly, if the file is regular and its numbers plain."""
    cells = read(columns=_text_columns(len(header.names)), na_values=["", "NA"])
    numbers = ", ".join(without_digit_groups(f"c{at}") + f"::DOUBLE AS v{at}" for at in used)
    try:
        columns = cells.select(numbers).fetchnumpy()
    except duckdb.Error:
        return None
    values = np.array([np.ma.filled(column, np.nan) for column in columns.values()]).T
    return None if np.isinf(values).any() else (cells, values)


def _read_any(
    read: Reader, header: Header, used: list[int], decimal: str | None
) -> tuple[Cells, ndarray]:
    """The same through text, which copes with more and can say what is wrong."""
    width = len(header.names)
    # Strict mode refuses mixed line ends and lines of spaces, so row lengths are checked here.
    cells = read(
        columns=_text_columns(width + _SPARE_COLUMNS),
        na_values="\0",
        null_padding=True,
        strict_mode=False,
        parallel=False,
    )
    sep = header.separator
    row = f"trim(concat_ws('{sep}', {', '.join(cells.columns)}), chr(10))"
    is_short = f"c{width - 1} IS NULL AND trim({row}, '{sep}{BLANKS}') <> ''"
    is_long = f"trim(concat({', '.join(cells.columns[width:])})) <> ''"
    widths = f"[len(string_split(line, '{sep}')) FOR line IN string_split({row}, chr(10))[2:]]"
    swallowed = f"contains({row}, chr(10)) AND list_contains({widths}, {width})"
    problem = (
        f"CASE WHEN {is_short} OR {is_long} THEN 'does not have {width} cells' "
        f"WHEN {width} > 1 AND {swallowed} THEN 'opens a quote that runs over other rows' END"
    )
    odd = cells.select(f"{row} AS text, {problem} AS problem").filter("problem IS NOT NULL")
    for text, found in odd.limit(1).fetchall():
        raise InputError(f"the row {text[:80]!r} {found}")
    return cells, read_numbers(cells, header, used, decimal)


def _text_columns(count: int) -> dict[str, str]:
    return {f"c{at}": "VARCHAR" for at in range(count)}


def _refuse_totals(cells: Cells, header: Header, y: ndarray) -> None:
    """Refuse a row labelled as a total, in the index or on a last row that adds the others up."""
    y = y[~np.isnan(y)]
    adds_up = len(y) > 2 and abs(y[:-1].sum() - y[-1]) <= 0.01 * abs(y[-1])
    labels = cells.columns if adds_up else ["c0"] * bool(_INDEX_NAME.fullmatch(header.names[0]))
    if labels:
        found = cells.select(f"unnest([{', '.join(labels)}]) AS label")
        for (label,) in found.filter(f"regexp_full_match(label, '{_TOTAL}')").limit(1).fetchall():
            raise InputError(f"the row labelled {label!r} sums up others; remove it")


def _complete_rows(values: ndarray, names: list[str], notes: list[str]) -> ndarray:
    """Drop the rows that lack a value, and add a note that says so."""
    missing = np.isnan(values)
    empty = missing.all(axis=1)
    if empty.all():
        raise InputError("the file has no rows of data")
    incomplete = missing.any(axis=1) & ~empty
    if incomplete.any():
        counts = zip(names, missing[incomplete].sum(axis=0), strict=True)
        where = ", ".join(f"{name!r} ({count:,})" for name, count in counts if count)
        dropped, total = int(incomplete.sum()), int((~empty).sum())
        if 2 * dropped > total:
            raise InputError(
                f"{dropped:,} of {total:,} rows have missing values, in {where}; "
                "fill them, or --exclude those columns"
            )
        notes.append(f"Dropped {dropped:,} of {total:,} rows for missing values in {where}.")
    # One memory order with or without gaps, so that empty rows do not change the last digit.
    return values.T[:, ~(incomplete | empty)].copy().T if missing.any() else values
