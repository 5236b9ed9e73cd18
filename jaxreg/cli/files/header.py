"""A file's column names: finding the header row, and finding a name in it."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from jaxreg.cli.files.cells import MISSING_WORDS
from jaxreg.errors import InputError, suggestion

MAX_COLUMNS = 25_000
INDEX_NAME = re.compile(r"Unnamed: [\d.]+|row\.?names|__index_level_\d+__")  # from pandas and R

_SEPARATORS = ",;\t|"
_TITLE_LINES = 50  # the header is looked for among this many rows
_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")


class Header(NamedTuple):
    names: list[str]
    separator: str


class _Merit(NamedTuple):
    """How much a row looks like the header. Rows are compared by these fields, in this order."""

    wanted_names: int
    has_usual_width: bool
    words: int
    width: int


class _Candidate(NamedTuple):
    merit: _Merit
    header: Header
    end_line: int


def find_header(path: Path, head: str, wanted: Sequence[str]) -> tuple[Header, str]:
    """Find the header row and its separator in the start of a file. Also return the text below."""
    lines = list(islice(io.StringIO(head, newline=""), _TITLE_LINES + 10))
    keys = set(map(_loose_key, wanted)) - {""}
    candidates = [each for mark in _SEPARATORS for each in _candidates(lines, mark, keys)]
    if not candidates:
        raise InputError(f"{path} has no header row")
    merit, header, end_line = max(candidates, key=lambda each: each.merit)
    is_numbered = header.names == list(map(str, range(merit.width)))  # as pandas names columns
    if not (merit.wanted_names or merit.words or is_numbered):
        raise InputError(f"{path} has no header row; put the columns' names above the data")
    if len(header.names) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(header.names):,} columns; the limit is {MAX_COLUMNS:,}")
    names = [escape_name(name) or f"Unnamed: {at}" for at, name in enumerate(header.names)]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{count} columns are named {name!r}; give each its own name")
    return header._replace(names=names), head[sum(map(len, lines[:end_line])) :]


def _candidates(lines: list[str], separator: str, keys: set[str]) -> Iterator[_Candidate]:
    """Yield each row that could be the header under this separator. `keys` are the wanted names."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")
    rows: list[tuple[list[str], int]] = []
    with suppress(csv.Error):  # under the wrong separator, a long row is one oversized cell
        for row in reader:
            rows.append(([cell.strip() for cell in row], reader.line_num))
    rows = [(cells, end) for cells, end in rows if any(cells)]
    widths = Counter(len(cells) for cells, _ in reversed(rows))
    usual_width = max(widths, key=widths.__getitem__, default=0)
    is_below_data = False
    for at, (cells, end) in enumerate(rows[:_TITLE_LINES]):
        words = [cell for cell in cells if cell and not looks_numeric(cell)]
        hits = len(keys.intersection(map(_loose_key, words if is_below_data else cells)))
        # R's write.table puts no name over its quoted row labels.
        if at == 0 and len(rows) > 1 and lines[end - 1][0] == lines[end][0] == '"':
            has_extra_cell = [len(row) == len(cells) + 1 and row[-1] for row, _ in rows[1:]]
            if all(has_extra_cell):
                cells = ["row.names", *cells]
        if hits or not is_below_data:
            has_usual_width = len(cells) >= usual_width > 1 and not any(cells[usual_width:])
            merit = _Merit(hits, has_usual_width, len(words), len(cells))
            yield _Candidate(merit, Header(cells, separator), end)
        if len(cells) == usual_width and 2 * sum(map(looks_numeric, cells)) >= usual_width:
            is_below_data = True


def looks_numeric(cell: str) -> bool:
    """Return whether a cell looks like a number, or like a missing one."""
    return cell in MISSING_WORDS or _NUMBER.fullmatch(cell) is not None


class ColumnFinder:
    """Finds a column. Letter case and punctuation matter only if they tell two columns apart."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._by_key: dict[tuple[int, str], list[str]] = {}
        for name in names:
            for key in _keys(name):
                self._by_key.setdefault(key, []).append(name)

    def get(self, wanted: str) -> str | None:
        for key in _keys(wanted):
            if len(matches := self._by_key.get(key, [])) == 1:
                return matches[0]
        return None

    def find(self, wanted: str) -> str:
        if (name := self.get(wanted)) is None:
            raise InputError(f"there is no column {wanted!r}; {suggestion(wanted, self._names)}")
        return name

    def find_all(self, wanted: Sequence[str]) -> list[str]:
        """Find these columns, without repeats. An item may be several names with commas."""
        names = []
        for each in wanted:
            names += [each] if self.get(each) else each.split(",")
        return list(dict.fromkeys(map(self.find, names)))


def _keys(name: str) -> Iterator[tuple[int, str]]:
    """Return the forms in which a name is matched, numbered from the strictest to the loosest."""
    return enumerate([name, normalise(name), _loose_key(name)])


def escape_name(name: str) -> str:
    """Add a space to a name that Polars would take for a pattern. `normalise` removes it."""
    return name + " " if _is_pattern(name) else name


def unescape_name(name: str) -> str:
    return name[:-1] if name.endswith(" ") and _is_pattern(name[:-1]) else name


def _is_pattern(name: str) -> bool:
    return name == "*" or (name.startswith("^") and name.endswith("$"))


def normalise(text: str) -> str:
    """Remove differences of letter case, spacing and Unicode form, and a last full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def _loose_key(name: str) -> str:
    return normalise(name).replace("_", "").replace(" ", "")
