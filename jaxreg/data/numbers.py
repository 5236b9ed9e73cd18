"""From a file's text cells to numbers, whichever decimal and thousands marks it uses."""

import duckdb
import numpy as np
from numpy import ndarray

from jaxreg.data.header import Header
from jaxreg.errors import InputError

BLANKS = " \t\r\n"

_MISSING = "('', 'na', 'n/a', '#n/a', 'nan', 'null', '?')"


def read_numbers(
    cells: duckdb.DuckDBPyRelation, header: Header, used: list[int], decimal: str | None
) -> ndarray:
    """The columns as floats, with NaN for what is missing."""
    texts = [f"trim(c{at}, '{BLANKS}')" for at in used]
    values = _cast(cells, texts)
    is_plain = not np.isinf(values).any()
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


def without_digit_groups(text: str) -> str:
    """SQL that stops DuckDB from reading a code such as 2020_01 as a number."""
    return f"replace({text}, '_', '!')"


def _cast(cells: duckdb.DuckDBPyRelation, texts: list[str]) -> ndarray:
    """Floats, with NaN for a missing value and infinity for anything else that is no number."""
    columns = cells.select(
        ", ".join(
            f"coalesce(TRY_CAST({without_digit_groups(text)} AS DOUBLE), "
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
