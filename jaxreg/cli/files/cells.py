"""From text cells to dates, in the one format that suits them all."""

from typing import NamedTuple

import polars as pl

from jaxreg.errors import InputError

MISSING_WORDS = ["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?"]

_SPACE = "[ \u00a0\u202f'’]"
_EXPONENT = r"([eE][-+]?[0-9]+)?"


def _number_pattern(mark: str, other: str) -> str:
    group = f"([{other}]|{_SPACE})"
    whole = f"[1-9][0-9]{{0,2}}(({group}[0-9]{{3}})+|(,[0-9]{{2}})+,[0-9]{{3}})"  # or in lakhs
    return f"^[-+]?({whole}|[0-9]*)([{mark}][0-9]*)?{_EXPONENT}$"


_NUMBER_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


class DecimalMark(NamedTuple):
    """A file's decimal mark. One that is not certain is the usual one, for want of any proof."""

    sign: str | None = None
    is_certain: bool = False
    is_contested: bool = False  # the file and a model disagree, so only a column's own cells count


class DecimalEvidence(NamedTuple):
    """What some cells show of their decimal mark."""

    proven: set[str]
    doubtful: str | None  # such as 1,200, which reads either way; with a comma if any has one

    def merge(self, other: "DecimalEvidence") -> "DecimalEvidence":
        cells = filter(None, [self.doubtful, other.doubtful])
        return DecimalEvidence(self.proven | other.proven, max(cells, key=_has_comma, default=None))


def clean_cells(cells: pl.Series) -> pl.Series:
    """Without padding, and with null for each way to write a missing value."""
    text = pl.first().str.strip_chars()
    words = ["", *(word.lower() for word in MISSING_WORDS)]
    is_missing = (text.str.len_bytes() <= 4) & text.str.to_lowercase().is_in(words)
    return cells.to_frame().select(pl.when(~is_missing).then(text)).to_series().alias(cells.name)


def decimal_evidence(text: pl.Series) -> DecimalEvidence:
    marked = _bare(text.filter(text.str.contains("[0-9][.,]|[.,][0-9]")))
    point, comma = (marked.str.contains(pattern) for pattern in _NUMBER_PATTERNS.values())
    proofs = {".": point & ~comma, ",": comma & ~point}
    doubtful = marked.filter(point & comma)
    proven = {mark for mark, proof in proofs.items() if proof.any()}
    first = doubtful.str.contains(",", literal=True).arg_max()
    return DecimalEvidence(proven, None if first is None else doubtful[first])


def _has_comma(cell: str) -> bool:
    return "," in cell


def unit_of(text: pl.Series) -> str:
    """The currency or percent sign of the first cell, if it has one."""
    return text.drop_nulls().head(1).str.extract(r"(\p{Sc}|%$)").fill_null("").str.join().item()


def to_numbers(text: pl.Series, mark: str, unit: str) -> pl.Series:
    """Floats, with null for what is no number in this unit."""
    if mark == "." and not unit:
        plain = text.cast(pl.Float64, strict=False)
        if plain.null_count() == text.null_count():
            return plain
    bare = text.str.replace("−", "-", literal=True)
    if unit:
        with_unit = bare.str.contains(unit, literal=True)
        bare = bare.str.replace(rf"\s*[{unit}]\s*", "").set(~with_unit.fill_null(True), None)
        bare = bare.str.replace("^-$", "0")  # as accountants write it
    bare = bare.str.replace(r"^\((.*)\)$", "-${1}")
    digits = bare.str.replace_all(f"[{',' if mark == '.' else '.'}]|{_SPACE}", "")
    numbers = digits.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    numbers = numbers.set(~bare.str.contains(_NUMBER_PATTERNS[mark]).fill_null(True), None)
    return numbers / 100 if unit == "%" else numbers


def _bare(text: pl.Series) -> pl.Series:
    return text.str.replace_all(r"\s*\p{Sc}\s*|\s?%$|^−|[()]", "")


_DATE_FORMATS = [
    *(form.replace("/", mark) for mark in "-/." for form in ("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y")),
    *(form.replace("/", mark) for mark in "-/." for form in ("%d/%m/%y", "%m/%d/%y")),
    *("%d %B %Y", "%d-%B-%Y", "%d-%B-%y", "%d %B %y", "%B %d, %Y", "%B %d %Y", "%A, %B %d, %Y"),
    *("%y-%m-%d", "%Y-%m"),
]
_TIME_FORMATS = [
    "",
    " %H:%M",
    " %H:%M:%S%.f",
    " %I:%M %p",
    " %I:%M:%S %p",
    " %H:%M%#z",
    " %H:%M:%S%.f%#z",
]
_SAMPLED_DATES = 50


def find_date_format(text: pl.Series) -> str:
    """The way that the days are written. Where two fit and disagree, the user must choose."""
    days = text.drop_nulls().str.replace(r"[T,\s]+\d\d?:\d\d.*", "").unique(maintain_order=True)
    forms = [
        form for form in _DATE_FORMATS if _parse_dates(days.head(_SAMPLED_DATES), form).count()
    ] or _DATE_FORMATS[:1]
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
    """Times in UTC, with null for what does not fit. Any cell may add a time of day to `form`."""
    dates = _parse_dates(text, form)
    if dates.null_count() > text.null_count():
        spaced = text.str.replace(r"[T,\s]+(\d\d?:\d\d)", " ${1}").str.replace(" ?(Z|UTC)$", "+00")
        for time in _TIME_FORMATS[1:]:
            if dates.null_count() > text.null_count():
                dates = dates.fill_null(_parse_dates(spaced, form + time))
    return dates


def _parse_dates(text: pl.Series, form: str) -> pl.Series:
    try:
        dates = text.str.to_datetime(form, time_unit="us", strict=False).dt.replace_time_zone(None)
    except pl.exceptions.PolarsError:  # a format that cannot be one fits no cell
        return pl.Series(text.name, [None] * len(text), pl.Datetime("us"))
    # %Y would take 24 as it is.
    return pl.select(pl.when(dates.dt.year() >= 1000).then(dates)).to_series()
