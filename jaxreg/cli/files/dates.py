"""From text cells to dates, in the one format that suits them all."""

import polars as pl

from jaxreg.errors import InputError

_DAYS = [
    *(form.replace("/", mark) for mark in "-/." for form in ("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y")),
    *(form.replace("/", mark) for mark in "-/." for form in ("%d/%m/%y", "%m/%d/%y")),
    *("%d %B %Y", "%d-%B-%Y", "%d-%B-%y", "%d %B %y", "%B %d, %Y", "%B %d %Y", "%A, %B %d, %Y"),
    *("%y-%m-%d", "%Y-%m"),
]
_TIMES = ["", " %H:%M", " %H:%M:%S%.f", " %I:%M %p", " %I:%M:%S %p", " %H:%M%#z", " %H:%M:%S%.f%#z"]
_SAMPLE = 50


def find_format(text: pl.Series) -> str:
    """The way that the days are written. Where two fit and disagree, the user must choose."""
    days = text.drop_nulls().str.replace(r"[T,\s]+\d\d?:\d\d.*", "").unique(maintain_order=True)
    forms = [form for form in _DAYS if _parse(days.head(_SAMPLE), form).count()] or _DAYS[:1]
    readings = {form: _parse(days, form) for form in forms}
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
    dates = _parse(text, form)
    if dates.null_count() > text.null_count():
        spaced = text.str.replace(r"[T,\s]+(\d\d?:\d\d)", " ${1}").str.replace(" ?(Z|UTC)$", "+00")
        for time in _TIMES[1:]:
            if dates.null_count() > text.null_count():
                dates = dates.fill_null(_parse(spaced, form + time))
    return dates


def _parse(text: pl.Series, form: str) -> pl.Series:
    try:
        dates = text.str.to_datetime(form, time_unit="us", strict=False).dt.replace_time_zone(None)
    except pl.exceptions.PolarsError:  # a format that cannot be one fits no cell
        return pl.Series(text.name, [None] * len(text), pl.Datetime("us"))
    # %Y would take 24 as it is.
    return pl.select(pl.when(dates.dt.year() >= 1000).then(dates)).to_series()
