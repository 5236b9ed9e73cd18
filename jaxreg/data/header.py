"""Finding a CSV file's header: the row that names the target."""

import csv
import difflib
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from jaxreg.errors import InputError

MAX_COLUMNS = 25_000

_SEPARATORS = ",;\t|"
_TITLE_LINES = 50
_LONGEST_LINE = 2**22


class Header(NamedTuple):
    names: list[str]
    separator: str
    row: int  # counted from 1

    def position(self, wanted: str) -> int:
        """Where a column is. Letter case matters only if it tells two columns apart."""
        if wanted in self.names:
            return self.names.index(wanted)
        matches = [at for at, name in enumerate(self.names) if _fold(name) == _fold(wanted)]
        if len(matches) == 1:
            return matches[0]
        named = [name for name in self.names if name]
        close = difflib.get_close_matches(wanted, named, n=1)
        listed = ", ".join(repr(name[:40]) for name in named[:20]) + ", …" * (len(named) > 20)
        hint = f"did you mean {close[0]!r}?" if close else f"the columns are {listed}"
        raise InputError(f"there is no column {wanted!r}; {hint}")


def find_header(path: Path, target: str) -> Header:
    """The widest of the first rows that holds the target's name, under any usual separator."""
    with path.open(encoding="utf-8-sig") as file:
        lines = list(islice(iter(lambda: file.readline(_LONGEST_LINE), ""), _TITLE_LINES))
    candidates = []
    for separator in _SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")
        try:
            for number, row in enumerate(reader, start=1):
                candidates.append(Header([cell.strip() for cell in row], separator, number))
        except csv.Error:  # under the wrong separator, a long row is one oversized cell
            continue
    if not any(any(header.names) for header in candidates):
        raise InputError(f"{path} has no header row")

    def merit(header: Header) -> tuple[bool, int, int]:
        words = sum(any(map(str.isalpha, name)) for name in header.names)
        return _fold(target) in map(_fold, header.names), words, len(header.names)

    header = max(candidates, key=merit)
    header.position(target)
    if len(header.names) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(header.names):,} columns; the limit is {MAX_COLUMNS:,}")
    for name, count in Counter(header.names).items():
        if name and count > 1:
            raise InputError(f"{count} columns are named {name!r}; give each its own name")
    return header


def _fold(name: str) -> str:
    return name.strip().casefold()
