"""Text from the user's data: showing it safely, and telling categories from numbers and dates."""

import re
from collections.abc import Sequence
from typing import NamedTuple

MOST_LEVELS = 5_000  # of a categorical column

_FEW = 20  # this many distinct texts can always be categories
_SAMPLED_TEXTS = 2000  # enough to tell what most of a column's texts look like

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
    """Escape the control characters in a text, so that they cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


class Notation(NamedTuple):
    """How a column's numbers or dates were written in the file that a model was fitted on."""

    column: str
    decimal: str | None = None  # the decimal mark, if the file proved it or the user gave it
    separator: str | None = None  # of the file's cells
    unit: str | None = None  # a currency sign, % or nothing; None if the file was not text
    date_format: str | None = None
    is_format_given: bool = False  # if the user gave it, two-digit years are not questioned


class Disguise(NamedTuple):
    """What a column of text seems to hold, with a text that fits and, if any, one that does not."""

    kind: str  # "dates" or "numbers"
    samples: list[str]


def disguised(distinct: Sequence[str]) -> Disguise | None:
    """Tell whether at least half of these distinct texts look like dates, or like numbers."""
    step = len(distinct) // _SAMPLED_TEXTS + 1
    texts = [text[:100] for text in distinct[::step]]
    # A few measures, such as "36 months" and "60 months", are categories.
    numbers = [_NUMBER, _MEASURE] if len(distinct) > _FEW else [_NUMBER]
    for kind, patterns in (("dates", [_DATE]), ("numbers", numbers)):
        fits = [any(pattern.fullmatch(text) for pattern in patterns) for text in texts]
        if texts and 2 * sum(fits) >= len(texts):
            misfit = [] if all(fits) else [texts[fits.index(False)]]
            return Disguise(kind, [texts[fits.index(True)], *misfit])
    return None


def is_free_text(distinct: int, rows: int) -> bool:
    """Return whether a column's texts repeat too rarely to be categories."""
    return distinct > max(_FEW, rows / 2)
