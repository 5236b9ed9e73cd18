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

_SEPARATORS = ",;\t|"
_TITLE_LINES = 50
_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")


class Header(NamedTuple):
    names: list[str]
    separator: str


class _Candidate(NamedTuple):
    merit: tuple[int, bool, int, int]
    header: Header
    lines: int  # up to its end


def find_header(path: Path, head: str, wanted: Sequence[str]) -> tuple[Header, str]:
    """The first row with the most of the wanted names, under any usual separator, and the rest."""
    lines = list(islice(io.StringIO(head, newline=""), _TITLE_LINES + 10))
    keys = set(map(_loose_key, wanted)) - {""}
    candidates = [each for mark in _SEPARATORS for each in _candidates(lines, mark, keys)]
    if not candidates:
        raise InputError(f"{path} has no header row")
    (hits, _, words, width), header, used = max(candidates, key=lambda each: each.merit)
    if not hits and not words and header.names != list(map(str, range(width))):
        raise InputError(f"{path} has no header row; put the columns' names above the data")
    if len(header.names) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(header.names):,} columns; the limit is {MAX_COLUMNS:,}")
    names = [escape_name(name) or f"Unnamed: {at}" for at, name in enumerate(header.names)]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{count} columns are named {name!r}; give each its own name")
    return header._replace(names=names), head[sum(map(len, lines[:used])) :]


def _candidates(lines: list[str], separator: str, keys: set[str]) -> Iterator[_Candidate]:
    reader, rows = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t"), []
    with suppress(csv.Error):  # under the wrong separator, a long row is one oversized cell
        for row in reader:
            rows.append(([cell.strip() for cell in row], reader.line_num))
    rows = [(cells, end) for cells, end in rows if any(cells)]
    widths = Counter(len(cells) for cells, _ in reversed(rows))
    usual, is_below_data = max(widths, key=widths.__getitem__, default=0), False
    for at, (cells, end) in enumerate(rows[:_TITLE_LINES]):
        words = [cell for cell in cells if cell and not looks_numeric(cell)]
        hits = len(keys.intersection(map(_loose_key, words if is_below_data else cells)))
        # R's write.table puts no name over its quoted row labels.
        below = [len(row) == len(cells) + 1 and row[-1] for row, _ in rows[at + 1 :]]
        if below and all(below) and lines[end - 1][0] == lines[end][0] == '"' and not at:
            cells = ["row.names", *cells]
        if hits or not is_below_data:
            merit = hits, len(cells) >= usual > 1 and not any(cells[usual:]), len(words), len(cells)
            yield _Candidate(merit, Header(cells, separator), end)
        is_below_data |= len(cells) == usual and 2 * sum(map(looks_numeric, cells)) >= usual


def looks_numeric(cell: str) -> bool:
    """Whether a cell looks like a number, or like a missing one."""
    return cell in MISSING_WORDS or _NUMBER.fullmatch(cell) is not None


class ColumnFinder:
    """Finds a column. Letter case and punctuation matter only if they tell two columns apart."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._by_key = names, {}  # type: ignore[var-annotated]
        for name in names:
            for key in enumerate([name, normalise(name), _loose_key(name)]):
                self._by_key.setdefault(key, []).append(name)

    def get(self, wanted: str) -> str | None:
        for key in enumerate([wanted, normalise(wanted), _loose_key(wanted)]):
            if len(matches := self._by_key.get(key, ())) == 1:
                return matches[0]
        return None

    def find(self, wanted: str) -> str:
        if (name := self.get(wanted)) is None:
            raise InputError(f"there is no column {wanted!r}; {suggestion(wanted, self._names)}")
        return name

    def find_all(self, wanted: Sequence[str]) -> list[str]:
        """Each may be one name, or several with commas between."""
        names = [
            name for each in wanted for name in ([each] if self.get(each) else each.split(","))
        ]
        return list(dict.fromkeys(map(self.find, names)))


def escape_name(name: str) -> str:
    """A name that Polars would take for a pattern gets a space at its end, which `fold` ignores."""
    return name + " " * _is_pattern(name)


def unescape_name(name: str) -> str:
    return name[:-1] if name.endswith(" ") and _is_pattern(name[:-1]) else name


def _is_pattern(name: str) -> bool:
    return name == "*" or (name.startswith("^") and name.endswith("$"))


def normalise(text: str) -> str:
    """The text without its letter case, its spacing, a last full stop or its Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def _loose_key(name: str) -> str:
    return normalise(name).replace("_", "").replace(" ", "")
