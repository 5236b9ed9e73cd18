"""Text from the user's data: showing it, and telling what it stands for."""

import re
from collections.abc import Sequence
from typing import NamedTuple

MOST_LEVELS = 5_000

_FEW = 20  # so many different texts can always be categories
_SAMPLE = 2000

_DIGITS = r"[.,]?\d[\d.,'’_\s]*(?:[eE][-+−]?\d+)?"
_NUMBER = re.compile(rf"[-+−–(\s$€£¥₹]*{_DIGITS}[-)%\s$€£¥₹]*")
# As in "EUR 5" and "12 kg".
_MEASURE = re.compile(rf"[A-Z]{{3}}\s[-+−]?{_DIGITS}|[-+−$€£]?{_DIGITS}[^\d\s]{{1,8}}")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(?i)\s*(?:\d{{4}}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d\d(?:\d\d)?|\d{{4}}-[01]\d"
    rf"|(?:[a-z]+,\s)?(?:\d\d?\.?[-\s]{_MONTH}[-,\s]+|{_MONTH}\s\d\d?,?\s)\d\d(?:\d\d)?)"
    r"(?:[T,\s]+\d\d?:\d\d.*)?\s*"
)


def printable(text: str) -> str:
    """The text with control characters spelt out, so that they cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


class Notation(NamedTuple):
    """How a column's numbers or dates were written in the file that a model was fitted on."""

    column: str
    decimal: str | None = None  # the mark, if the file or the user showed it
    separator: str | None = None  # of the file's cells
    unit: str | None = None  # a currency sign, % or nothing; None if the file was not text
    date_format: str | None = None
    is_format_given: bool = False  # by the user, who then vouched for two-digit years too


class Disguise(NamedTuple):
    kind: str  # "dates" or "numbers"
    samples: list[str]  # one that fits, and then one that does not if there is any


def disguised(distinct: Sequence[str]) -> Disguise | None:
    """What these different texts stand for, if half of them or more are dates or numbers."""
    texts = [text[:100] for text in distinct[:: len(distinct) // _SAMPLE + 1]]
    measures = [_MEASURE] * (len(distinct) > _FEW)  # a few, such as "36 months", are categories
    for kind, patterns in ("dates", [_DATE]), ("numbers", [_NUMBER, *measures]):
        fits = [any(pattern.fullmatch(text) for pattern in patterns) for text in texts]
        if texts and 2 * sum(fits) >= len(texts):
            return Disguise(kind, [texts[fits.index(f)] for f in (True, False) if f in fits])
    return None


def is_free_text(distinct: int, rows: int) -> bool:
    """Whether a column's texts repeat too rarely to be categories."""
    return distinct > max(_FEW, rows / 2)
