"""Parsing text cells as numbers or dates, however the file's locale writes them."""

from typing import NamedTuple

import polars as pl

from jaxreg.errors import InputError

MISSING_WORDS = ["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?"]

_SPACE = "[ \u00a0\u202f'’]"
_EXPONENT = r"([eE][-+]?[0-9]+)?"

_DATE_FORMATS = [
    *(form.replace("/", mark) for mark in "-/." for form in ("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y")),
    *(form.replace("/", mark) for mark in "-/." for form in ("%d/%m/%y", "%m/%d/%y")),
    *("%d %B %Y", "%d-%B-%Y", "%d-%B-%y", "%d %B %y", "%B %d, %Y", "%B %d %Y", "%A, %B %d, %Y"),
    *("%y-%m-%d", "%Y-%m"),
]
_TIME_FORMATS = "%H:%M", "%H:%M:%S%.f", "%I:%M %p", "%I:%M:%S %p", "%H:%M%#z", "%H:%M:%S%.f%#z"
_SAMPLED_DATES = 50  # a format that fits none of these is not tried on the rest


def _number_pattern(mark: str, other: str) -> str:
    group = f"([{other}]|{_SPACE})"
    whole = f"[1-9][0-9]{{0,2}}(({group}[0-9]{{3}})+|(,[0-9]{{2}})+,[0-9]{{3}})"  # or in lakhs
    return f"^[-+]?({whole}|[0-9]*)([{mark}][0-9]*)?{_EXPONENT}$"


_NUMBER_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


class DecimalMark(NamedTuple):
    """The decimal mark to read a file by. Unless it `is_certain`, the sign is only a default."""

    sign: str | None = None
    is_certain: bool = False
    is_contested: bool = False  # the file and a model disagree, so only a column's own cells count


class DecimalEvidence(NamedTuple):
    """What some cells show about their decimal mark."""

    proven: set[str]  # the marks that some cell cannot be read without
    doubtful: str | None  # a cell such as 1,200 that reads either way; one with a comma if any

    def merge(self, other: "DecimalEvidence") -> "DecimalEvidence":
        cells = filter(None, [self.doubtful, other.doubtful])
        doubtful = max(cells, key=lambda cell: "," in cell, default=None)
        return DecimalEvidence(self.proven | other.proven, doubtful)


def clean_cells(cells: pl.Series) -> pl.Series:
    """Strip the cells' padding, and replace blanks and words such as NA with null."""
    text = pl.first().str.strip_chars()
    words = ["", *(word.lower() for word in MISSING_WORDS)]
    is_missing = (text.str.len_bytes() <= 4) & text.str.to_lowercase().is_in(words)
    return cells.to_frame().select(pl.when(~is_missing).then(text)).to_series().alias(cells.name)


def decimal_evidence(text: pl.Series) -> DecimalEvidence:
    marked = text.filter(text.str.contains("[0-9][.,]|[.,][0-9]"))
    marked = marked.str.replace_all(r"\s*\p{Sc}\s*|\s?%$|^−|[()]", "")  # units and minus signs
    point = marked.str.contains(_NUMBER_PATTERNS["."])
    comma = marked.str.contains(_NUMBER_PATTERNS[","])
    proofs = {".": point & ~comma, ",": comma & ~point}
    doubtful = marked.filter(point & comma)
    proven = {mark for mark, proof in proofs.items() if proof.any()}
    first = doubtful.str.contains(",", literal=True).arg_max()
    return DecimalEvidence(proven, None if first is None else doubtful[first])


def unit_of(text: pl.Series) -> str:
    """Return the currency or percent sign of the first cell, or "" if it has none."""
    return text.drop_nulls().head(1).str.extract(r"(\p{Sc}|%$)").fill_null("").str.join().item()


def to_numbers(text: pl.Series, mark: str, unit: str) -> pl.Series:
    """Parse floats with this decimal mark and unit. A cell that does not fit becomes null."""
    if mark == "." and not unit:
        plain = text.cast(pl.Float64, strict=False)
        if plain.null_count() == text.null_count():
            return plain
    bare = text.str.replace("−", "-", literal=True)
    if unit:
        with_unit = bare.str.contains(unit, literal=True)
        bare = bare.str.replace(rf"\s*[{unit}]\s*", "").set(~with_unit.fill_null(True), None)
        bare = bare.str.replace("^-$", "0")  # as accountants write it
    bare = bare.str.replace(r"^\((.*)\)$", "-${1}")  # (5) is −5
    thousands_mark = "," if mark == "." else "."
    digits = bare.str.replace_all(f"[{thousands_mark}]|{_SPACE}", "")
    numbers = digits.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    numbers = numbers.set(~bare.str.contains(_NUMBER_PATTERNS[mark]).fill_null(True), None)
    return numbers / 100 if unit == "%" else numbers


def find_date_format(text: pl.Series) -> str:
    """Return the format that fits the most dates. Raise an error if two tie and disagree."""
    days = text.drop_nulls().str.replace(r"[T,\s]+\d\d?:\d\d.*", "").unique(maintain_order=True)
    sample = days.head(_SAMPLED_DATES)
    forms = [form for form in _DATE_FORMATS if _parse_dates(sample, form).count()]
    forms = forms or _DATE_FORMATS[:1]
    readings = {form: _parse_dates(days, form) for form in forms}
    best = max(forms, key=lambda form: readings[form].count())
    for form, reading in readings.items():
        differ = days.filter(reading != readings[best])
        if len(differ) and reading.count() == readings[best].count():
            raise InputError(
                f"column {text.name!r} holds {differ[0]!r}, which can be read in two ways; "
                f"say which with --date-format={best} or --date-format={form}"
            )
    return best


def to_dates(text: pl.Series, form: str) -> pl.Series:
    """Parse dates of this form, with or without a time of day, as UTC. Others become null."""
    dates = _parse_dates(text, form)
    if dates.null_count() > text.null_count():
        spaced = text.str.replace(r"[T,\s]+(\d\d?:\d\d)", " ${1}").str.replace(" ?(Z|UTC)$", "+00")
        for time in _TIME_FORMATS:
            if dates.null_count() > text.null_count():
                dates = dates.fill_null(_parse_dates(spaced, f"{form} {time}"))
    return dates


def _parse_dates(text: pl.Series, form: str) -> pl.Series:
    try:
        dates = text.str.to_datetime(form, time_unit="us", strict=False).dt.replace_time_zone(None)
    except pl.exceptions.PolarsError:  # an invalid format fits no cell
        return pl.Series(text.name, [None] * len(text), pl.Datetime("us"))
    # %Y would read 24 as the year 24, and not as 2024.
    return pl.select(pl.when(dates.dt.year() >= 1000).then(dates)).to_series()
