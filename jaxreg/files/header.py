"""A file's column names: finding the header row, and finding a name in it."""

import csv
import io
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from jaxreg.errors import InputError, suggestion

MAX_COLUMNS = 25_000

_SEPARATORS = ",;\t|"
_TITLE_LINES = 50


class Header(NamedTuple):
    names: list[str]
    separator: str


def find_header(path: Path, head: str, wanted: Sequence[str]) -> tuple[Header, str]:
    """The first row with the most of the wanted names, under any usual separator, and the rest."""
    lines = list(islice(io.StringIO(head, newline=""), _TITLE_LINES))
    candidates = []
    for separator in _SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")
        try:
            for row in reader:
                names = [cell.strip() for cell in row]
                candidates.append((Header(names, separator), reader.line_num))
        except csv.Error:  # under the wrong separator, a long row is one oversized cell
            continue
    keys = set(map(_letters, wanted)) - {""}

    def merit(candidate: tuple[Header, int]) -> tuple[int, int, int]:
        names = candidate[0].names
        words = sum(any(map(str.isalpha, name)) for name in names)
        return len(keys.intersection(map(_letters, names))), words, len(names)

    if not any(any(header.names) for header, _ in candidates):
        raise InputError(f"{path} has no header row")
    header, used = best = max(candidates, key=merit)
    if not any(merit(best)[:2]):
        raise InputError(f"{path} has no header row; put the columns' names above the data")
    if len(header.names) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(header.names):,} columns; the limit is {MAX_COLUMNS:,}")
    names = [name or f"Unnamed: {at}" for at, name in enumerate(header.names)]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{count} columns are named {name!r}; give each its own name")
    return header._replace(names=names), head[sum(map(len, lines[:used])) :]


class Names:
    """Finds a column. Letter case and punctuation matter only if they tell two columns apart."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._by_key = names, {}  # type: ignore[var-annotated]
        for name in names:
            for key in enumerate([name, fold(name), _letters(name)]):
                self._by_key.setdefault(key, []).append(name)

    def get(self, wanted: str) -> str | None:
        for key in enumerate([wanted, fold(wanted), _letters(wanted)]):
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


def fold(text: str) -> str:
    """The text without its letter case, its spacing, a last full stop or its Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def _letters(name: str) -> str:
    return fold(name).replace("_", "").replace(" ", "")
