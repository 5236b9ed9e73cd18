"""Reading a numeric table from a CSV file, through DuckDB."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
from numpy import ndarray

from jaxreg.data.header import Header, find_header
from jaxreg.errors import InputError

_MISSING = "('', 'na', 'n/a', '#n/a', 'nan', 'null', '?')"
_SPARE_COLUMNS = 8  # read past the header, to notice a row that is too long
_TOTAL = r"(?i)\s*((grand |sub)?totals?|sum|all):?\s*"
_BLANKS = " \t\r\n"
_INDEX_NAME = re.compile(r"|Unnamed: [\d.]+|row\.names")  # as pandas and R write them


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
            cells = _cells(connection, path, header)
            values = _read_numbers(cells, header, used, decimal)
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


def _cells(
    connection: duckdb.DuckDBPyConnection, path: Path, header: Header
) -> duckdb.DuckDBPyRelation:
    """The rows below the header as text, in columns c0, c1, …"""
    width = len(header.names)
    # Left to guess, DuckDB passes over ragged rows at the top and rows that start with "#".
    # Its strict mode refuses mixed line ends and lines of spaces, so row lengths are checked here.
    cells = connection.read_csv(
        glob.escape(str(path.resolve())),
        auto_detect=False,
        header=False,
        skiprows=header.row,
        sep=header.separator,
        quotechar='"',
        escapechar='"',
        columns={f"c{at}": "VARCHAR" for at in range(width + _SPARE_COLUMNS)},
        na_values="\0",
        null_padding=True,
        strict_mode=False,
        parallel=False,
        hive_partitioning=False,
    )
    sep = header.separator
    row = f"trim(concat_ws('{sep}', {', '.join(cells.columns)}), chr(10))"
    is_short = f"c{width - 1} IS NULL AND trim({row}, '{sep}{_BLANKS}') <> ''"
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
    return cells


def _read_numbers(
    cells: duckdb.DuckDBPyRelation, header: Header, used: list[int], decimal: str | None
) -> ndarray:
    """The columns as floats, with NaN for what is missing."""
    texts = [f"trim(c{at}, '{_BLANKS}')" for at in used]
    values = _cast(cells, texts)
    is_plain = not np.isinf(values).any()
    # Semicolons go with decimal commas, so there even a plain 1.200 needs a second look.
    if decimal is None and (not is_plain or header.separator == ";"):
        decimal = _decimal_mark(cells, texts)
    if decimal == "," or not is_plain:
        thousands = ("." if decimal == "," else ",") + " \u00a0\u202f"
        pattern = rf"[-+]?(\d{{1,3}}([{thousands}]\d{{3}})+|\d*)([{decimal}]\d*)?([eE][-+]?\d+)?"
        plain = [
            f"CASE WHEN regexp_full_match({text}, '{pattern}') "
            f"THEN replace(regexp_replace({text}, '[{thousands}]', '', 'g'), ',', '.') "
            f"ELSE replace({text}, '.', '!') END"
            for text in texts
        ]
        values = _cast(cells, plain)

    if np.isinf(values).any():
        row, column = np.argwhere(np.isinf(values))[0]
        (sample,) = cells.select(texts[column]).limit(1, offset=int(row)).fetchall()[0]
        remedy = "correct it" if column == len(used) - 1 else "correct it, or --exclude the column"
        raise InputError(
            f"column {header.names[used[column]]!r} holds {sample[:40]!r} in data row {row + 1}, "
            f"which is not a plain, finite number; {remedy}"
        )
    return values


def _cast(cells: duckdb.DuckDBPyRelation, texts: list[str]) -> ndarray:
    """Floats, with NaN for a missing value and infinity for anything else that is no number."""
    columns = cells.select(
        ", ".join(
            f"coalesce(TRY_CAST(replace({text}, '_', '!') AS DOUBLE), "
            f"CASE WHEN lower({text}) NOT IN {_MISSING} "
            f"THEN 'inf' ELSE 'nan' END::DOUBLE) AS v{at}"
            for at, text in enumerate(texts)
        )
    ).fetchnumpy()
    return np.array(list(columns.values()), dtype=np.float64).T


def _decimal_mark(cells: duckdb.DuckDBPyRelation, texts: list[str]) -> str:
    """The decimal mark that the file's own numbers show. A point, where that changes nothing."""
    grouped = r"regexp_full_match(cell, '[-+]?[1-9]\d{{0,2}}([{0}]\d{{3}})+')"
    proof = (
        rf"bool_or(regexp_full_match(cell, '[-+]?[\d., ]*[{{0}}]\d+([eE].*)?') AND NOT {grouped})"
    )
    questions = (
        f"{proof.format('.')}, {proof.format(',')}, min(cell) FILTER ({grouped.format('.,')})"
    )
    every = cells.select(f"unnest([{', '.join(texts)}]) AS cell")
    point, comma, doubtful = every.aggregate(questions).fetchall()[0]
    if doubtful and point == comma:
        raise InputError(
            f"{doubtful!r} may hold a decimal mark or a thousands mark; "
            "say which with --decimal=. or --decimal=,"
        )
    return "," if comma and not point else "."


def _refuse_totals(cells: duckdb.DuckDBPyRelation, header: Header, y: ndarray) -> None:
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
    return values[~(incomplete | empty)] if missing.any() else values
