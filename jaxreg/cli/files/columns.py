"""What each column holds, and reading every chunk of it as that."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import polars as pl

from jaxreg.cli.files.cells import (
    clean_cells,
    decimal_evidence,
    find_date_format,
    to_dates,
    to_numbers,
    unit_of,
)
from jaxreg.cli.files.header import normalise, unescape_name
from jaxreg.cli.files.table import FileChunk
from jaxreg.errors import InputError, listed
from jaxreg.text import Notation, disguised

_TRUTHS = {"true": 1.0, "false": 0.0}


class ColumnReader:
    """Reads a column of a chunk, with null for what is missing. This one leaves it as it is."""

    def __init__(
        self, name: str, remedy: str = "correct it", usual: Notation | None = None
    ) -> None:
        """`usual` is how the column was written in the file that a model was fitted on."""
        self.name, self._remedy, self._usual = name, remedy, usual or Notation(name)

    def read(self, chunk: FileChunk) -> pl.Series:
        return chunk.frame[self.name]

    @property
    def notes(self) -> list[str]:
        """What the user should know of how the cells were read."""
        return []

    @property
    def notation(self) -> Notation | None:
        """How the numbers or dates so far were written."""
        return None

    def _refuse(self, chunk: FileChunk, is_bad: pl.Series, why: str) -> None:
        if is_bad.any():
            row = is_bad.arg_true()[0]
            raise InputError(
                f"column {self.name!r} holds {str(chunk.frame[row, self.name]).strip()[:40]!r} in "
                f"{chunk.place(row)}, which is not {why}; {self._remedy}"
            )


class NumberReader(ColumnReader):
    _mark: str | None = None  # the column's own, for a file that shows none
    _files_marks: frozenset[str | None] = frozenset()  # of the files that do
    _unit: str | None = None

    def read(self, chunk: FileChunk) -> pl.Series:
        cells = chunk.frame[self.name]
        if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
            numbers = cells if cells.dtype.is_float() else cells.cast(pl.Float64)
            if self._unit:
                self._refuse(chunk, numbers.is_not_null(), self._kind)
            self._unit = "" if numbers.count() else self._unit
        else:
            text = clean_cells(cells.cast(pl.String))
            self._unit = unit_of(text) if self._unit is None and text.count() else self._unit
            numbers = to_numbers(text, self._decimal_mark(chunk, text), self._unit or "")
            if numbers.null_count() > text.null_count():
                truths = text.str.to_lowercase().replace_strict(_TRUTHS, default=None)
                numbers = truths.cast(pl.Float64) if not numbers.count() else numbers
                self._refuse(chunk, numbers.is_null() & text.is_not_null(), self._kind)
        self._files_marks |= {chunk.mark.sign} if chunk.mark.is_certain else set()
        self._require_usual_unit(chunk, numbers)
        if not math.isfinite(numbers.sum()):  # far quicker than looking at each
            self._refuse(chunk, numbers.is_infinite(), "a finite number")
            return numbers.fill_nan(None)
        return numbers

    @property
    def notes(self) -> list[str]:
        return [f"In {self.name!r}, read 1% as 0.01."] * (self._unit == "%")

    @property
    def notation(self) -> Notation:
        marks = (self._files_marks | {self._mark}) - {None}
        decimal = next(iter(marks)) if len(marks) == 1 else None
        return Notation(unescape_name(self.name), decimal, unit=self._unit)

    def _require_usual_unit(self, chunk: FileChunk, numbers: pl.Series) -> None:
        """A currency sign may be left out. In a column that was in %, 5 could be 5% or 500%."""
        own, usual = self._unit, self._usual.unit
        if own is None or usual is None or own == usual:
            return
        if usual == "%" or (own and usual):
            self._refuse(chunk, numbers.is_not_null(), f"in {usual}, as it was for the fit")

    @property
    def _kind(self) -> str:
        return f"a number in {self._unit}, as the first is" if self._unit else "a plain number"

    def _decimal_mark(self, chunk: FileChunk, text: pl.Series) -> str:
        """The file's mark, or else the column's own, which holds once it has been used."""
        sign, is_certain, is_contested = chunk.mark
        if sign and is_certain:
            return sign
        if self._mark is None:
            proven, doubtful = decimal_evidence(text)
            if len(proven) == 1:
                self._mark = proven.pop()
            elif doubtful and not is_contested:
                self._mark = self._usual.decimal or sign
            if doubtful and not self._mark:
                raise InputError(
                    f"in column {self.name!r}, {doubtful!r} may hold a decimal mark or a thousands "
                    "mark; say which with --decimal=. or --decimal=,"
                )
        return self._mark or "."


class NonNegativeReader(NumberReader):
    def read(self, chunk: FileChunk) -> pl.Series:
        numbers = super().read(chunk)
        self._refuse(chunk, numbers < 0, "zero or more")
        return numbers


class DateReader(ColumnReader):
    def __init__(
        self, name: str, form: str | None, texts: Sequence[str] = (), usual: Notation | None = None
    ) -> None:
        super().__init__(name, "correct it, or give --date-format", usual)
        self._is_guess = form is None
        self._form = form or (find_date_format(pl.Series(name, texts)) if texts else None)

    @property
    def notes(self) -> list[str]:
        is_known = not self._is_guess or self._form == self._usual.date_format
        is_plain = is_known or (self._form or "%Y").startswith("%Y")
        return [] if is_plain else [f"Read {self.name!r} as dates of the form {self._form}."]

    @property
    def notation(self) -> Notation:
        return Notation(
            unescape_name(self.name), date_format=self._form, is_format_given=not self._is_guess
        )

    def read(self, chunk: FileChunk) -> pl.Series:
        cells = chunk.frame[self.name]
        if cells.dtype == pl.Datetime and cells.dtype.time_zone:  # type: ignore[attr-defined]
            cells = cells.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        if cells.dtype in (pl.Date, pl.Datetime):
            return cells.cast(pl.Datetime("us"))
        text = clean_cells(cells.cast(pl.String))
        if not text.count():
            return text.cast(pl.Datetime("us"), strict=False)
        usual = self._usual.date_format
        if not self._form and usual and to_dates(text, usual).count() == text.count():
            self._form, self._is_guess = usual, not self._usual.is_format_given
        self._form = self._form or find_date_format(text)
        dates = to_dates(text, self._form)
        why = f"a date of the form {self._form}"
        self._refuse(chunk, dates.is_null() & text.is_not_null(), why)
        if self._is_guess and "%y" in self._form:  # %y runs from 1969 to 2068
            self._refuse(chunk, dates.dt.year() >= 2040, "clear about its century")
        return dates


class LabelReader(ColumnReader):
    """Text, with one spelling for each label unless it `is_verbatim`."""

    def __init__(self, name: str, known: Sequence[str] = (), is_verbatim: bool = False) -> None:
        super().__init__(name)
        self._is_verbatim, self._known = is_verbatim, list(known)
        self._spellings = {label: label for label in known}
        self._by_fold = {normalise(label): label for label in known}
        self._merged: dict[str, str] = {}

    @property
    def notes(self) -> list[str]:
        pairs = [f"{label!r} as {usual!r}" for label, usual in self._merged.items()]
        return [f"In {self.name!r}, read {listed(pairs, str, most=5)}."] * bool(pairs)

    def read(self, chunk: FileChunk) -> pl.Series:
        cells = chunk.frame[self.name].cast(pl.String)
        if self._is_verbatim:
            return cells.str.strip_chars().replace("", None)
        text = clean_cells(cells)
        if self._known:  # one of which may be NA, or have spaces around it
            cells = cells.fill_null("")
            text = cells.zip_with(cells.is_in(self._known), text)
        counts = text.drop_nulls().alias("label").value_counts()
        for label in counts.sort(-pl.col("count").cast(pl.Int64), "label")["label"].to_list():
            if label not in self._spellings:
                self._spellings[label] = usual = self._by_fold.setdefault(normalise(label), label)
                if usual != label:
                    self._merge(label, usual)
        return text.replace(self._merged) if self._merged else text

    def _merge(self, label: str, usual: str) -> None:
        if len(label) < 3 and normalise(label) != "no" and label.casefold() == usual.casefold():
            raise InputError(  # as with the genotypes AA, Aa and aa
                f"column {self.name!r} holds both {usual!r} and {label!r}; spell them alike, or "
                "keep them apart with --categorical"
            )
        self._merged[label] = usual


class ColumnSurvey(NamedTuple):
    """What the first rows show of a column."""

    kind: Literal["numbers", "truths", "dates", "durations", "text", "other"]
    texts: Sequence[str] = ()  # the different ones
    cells: int = 0  # that hold one


def survey_column(name: str, chunks: Sequence[FileChunk]) -> ColumnSurvey:
    columns = [chunk.frame[name] for chunk in chunks]
    for dtype in (cells.dtype for cells in columns):
        if dtype.is_numeric() or dtype == pl.Boolean:
            return ColumnSurvey("numbers", cells=sum(cells.count() for cells in columns))
        if dtype in (pl.Date, pl.Datetime):
            return ColumnSurvey("dates")
        if dtype not in (pl.String, pl.Null, pl.Categorical, pl.Enum):
            return ColumnSurvey("durations" if dtype == pl.Duration else "other")
    text = clean_cells(pl.concat([cells.cast(pl.String) for cells in columns])).drop_nulls()
    found = ColumnSurvey("text", text.unique(maintain_order=True).to_list(), len(text))
    if found.texts and any(cells.dtype in (pl.Categorical, pl.Enum) for cells in columns):
        return found
    if 2 * text.cast(pl.Float64, strict=False).count() >= len(text):
        return found._replace(kind="numbers")
    if all(each.lower() in _TRUTHS for each in found.texts):
        return found._replace(kind="truths")
    disguise = disguised(found.texts)
    return found._replace(kind=disguise.kind) if disguise else found  # type: ignore[arg-type]


def any_of(flags: Sequence[pl.Series]) -> pl.Series:
    frame = pl.DataFrame({str(at): each for at, each in enumerate(flags)})
    return frame.select(pl.any_horizontal(pl.all())).to_series()
