"""Telling what a column holds, and converting each chunk of it to numbers, dates or labels."""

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
from jaxreg.data.encoding import ColumnEncoding
from jaxreg.data.schema import Schema
from jaxreg.errors import InputError, listed
from jaxreg.model.family import Family
from jaxreg.model.losses import Loss
from jaxreg.text import Notation, disguised

_BOOLEANS = {"true": 1.0, "false": 0.0}
_DOUBTFUL_YEAR = 2040  # %y runs from 1969 to 2068, but 40 to 68 may well mean the 1900s


class ColumnReader:
    """Reads one column from each chunk, with null for a gap. This base class converts nothing.

    `remedy` ends the message about a bad cell. When predicting, `trained` says how the column was
    written in the file that the model was fitted on.
    """

    def __init__(
        self, name: str, remedy: str = "correct it", trained: Notation | None = None
    ) -> None:
        self.name = name
        self._remedy = remedy
        self._trained = trained or Notation(name)

    def read(self, chunk: FileChunk) -> pl.Series:
        return chunk.frame[self.name]

    @property
    def notes(self) -> list[str]:
        """Sentences that tell the user of any guesses about the cells."""
        return []

    @property
    def notation(self) -> Notation | None:
        """How the numbers or dates that were read so far were written."""
        return None

    def _refuse(self, chunk: FileChunk, is_bad: pl.Series, expected: str) -> None:
        if is_bad.any():
            row = is_bad.arg_true()[0]
            raise InputError(
                f"column {self.name!r} holds {str(chunk.frame[row, self.name]).strip()[:40]!r} in "
                f"{chunk.place(row)}, which is not {expected}; {self._remedy}"
            )


class NumberReader(ColumnReader):
    """Reads floats. Every cell must have the same currency or percent sign as the first."""

    _mark: str | None = None  # the column's own decimal mark, for a file that proves none
    _file_marks: frozenset[str | None] = frozenset()  # the marks of the files that prove one
    _unit: str | None = None  # "" for plain numbers; None until a cell has been seen

    def read(self, chunk: FileChunk) -> pl.Series:
        cells = chunk.frame[self.name]
        if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
            numbers = cells if cells.dtype.is_float() else cells.cast(pl.Float64)
            if self._unit:
                self._refuse(chunk, numbers.is_not_null(), self._expected)
            if numbers.count():
                self._unit = ""
        else:
            numbers = self._parse_text(chunk, clean_cells(cells.cast(pl.String)))
        if chunk.mark.is_certain:
            self._file_marks |= {chunk.mark.sign}
        self._require_trained_unit(chunk, numbers)
        if not math.isfinite(numbers.sum()):  # far quicker than looking at each
            self._refuse(chunk, numbers.is_infinite(), "a finite number")
            return numbers.fill_nan(None)
        return numbers

    def _parse_text(self, chunk: FileChunk, text: pl.Series) -> pl.Series:
        if self._unit is None and text.count():
            self._unit = unit_of(text)
        numbers = to_numbers(text, self._decimal_mark(chunk, text), self._unit or "")
        if numbers.null_count() > text.null_count():
            if not numbers.count():
                booleans = text.str.to_lowercase().replace_strict(_BOOLEANS, default=None)
                numbers = booleans.cast(pl.Float64)
            self._refuse(chunk, numbers.is_null() & text.is_not_null(), self._expected)
        return numbers

    @property
    def notes(self) -> list[str]:
        return [f"In {self.name!r}, read 1% as 0.01."] if self._unit == "%" else []

    @property
    def notation(self) -> Notation:
        marks = (self._file_marks | {self._mark}) - {None}
        decimal = next(iter(marks)) if len(marks) == 1 else None
        return Notation(unescape_name(self.name), decimal, unit=self._unit)

    def _require_trained_unit(self, chunk: FileChunk, numbers: pl.Series) -> None:
        """Refuse another unit than the training file's, though a currency sign may be left out."""
        unit, trained = self._unit, self._trained.unit
        if unit is None or trained is None or unit == trained:
            return
        if trained == "%" or (unit and trained):  # without its sign, 5 could be 5% or 500%
            self._refuse(chunk, numbers.is_not_null(), f"in {trained}, as it was for the fit")

    @property
    def _expected(self) -> str:
        return f"a number in {self._unit}, as the first is" if self._unit else "a plain number"

    def _decimal_mark(self, chunk: FileChunk, text: pl.Series) -> str:
        """Return the file's decimal mark, or else the first that this column's cells implied."""
        sign, is_certain, is_contested = chunk.mark
        if sign and is_certain:
            return sign
        if self._mark is None:
            proven, doubtful = decimal_evidence(text)
            if len(proven) == 1:
                self._mark = proven.pop()
            elif doubtful and not is_contested:
                self._mark = self._trained.decimal or sign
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


class FamilyReader(NumberReader):
    """Reads a target, which must lie in the family's range."""

    def __init__(self, name: str, family: Family) -> None:
        super().__init__(name, f"{type(family).__name__} takes {family.describe_range()}")
        self._family = family

    def read(self, chunk: FileChunk) -> pl.Series:
        numbers = super().read(chunk)
        is_outside = ~pl.Series(self._family.accepts(numbers.to_numpy())) & numbers.is_not_null()
        self._refuse(chunk, is_outside, "in range")
        return numbers


class ExposureReader(NumberReader):
    """Reads exposures as their logarithms, which are an offset."""

    def read(self, chunk: FileChunk) -> pl.Series:
        numbers = super().read(chunk)
        self._refuse(chunk, numbers <= 0, "an exposure above zero")
        return numbers.cast(pl.Float64).log()


def require_log_link(loss: Loss) -> None:
    if type(loss).inverse_link is not Family.inverse_link:
        raise InputError("an exposure needs a loss with a log link, such as poisson or gamma")


def combine_offsets(columns: dict[str, pl.Series]) -> pl.Series | None:
    """Return the sum of the offset and the log of the exposure, or whichever there is."""
    offset, exposure = columns.get("offset"), columns.get("exposure")
    if offset is None or exposure is None:
        return exposure if offset is None else offset
    return offset + exposure


class DateReader(ColumnReader):
    """Reads dates as UTC. With no `form`, it infers one from `texts` or from the first chunk."""

    def __init__(
        self,
        name: str,
        form: str | None,
        texts: Sequence[str] = (),
        trained: Notation | None = None,
    ) -> None:
        super().__init__(name, "correct it, or give --date-format", trained)
        self._is_guess = form is None
        self._format = form or None
        if texts and not form:
            self._format = find_date_format(pl.Series(name, texts))

    @property
    def notes(self) -> list[str]:
        is_known = not self._is_guess or self._format == self._trained.date_format
        if is_known or not self._format or self._format.startswith("%Y"):
            return []
        return [f"Read {self.name!r} as dates of the form {self._format}."]

    @property
    def notation(self) -> Notation:
        return Notation(
            unescape_name(self.name), date_format=self._format, is_format_given=not self._is_guess
        )

    def read(self, chunk: FileChunk) -> pl.Series:
        cells = chunk.frame[self.name]
        if isinstance(cells.dtype, pl.Datetime) and cells.dtype.time_zone:
            cells = cells.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        if cells.dtype in (pl.Date, pl.Datetime):
            return cells.cast(pl.Datetime("us"))
        text = clean_cells(cells.cast(pl.String))
        if not text.count():
            return text.cast(pl.Datetime("us"), strict=False)
        trained = self._trained.date_format
        if not self._format and trained and to_dates(text, trained).count() == text.count():
            self._format = trained
            self._is_guess = not self._trained.is_format_given
        self._format = self._format or find_date_format(text)
        dates = to_dates(text, self._format)
        expected = f"a date of the form {self._format}"
        self._refuse(chunk, dates.is_null() & text.is_not_null(), expected)
        if self._is_guess and "%y" in self._format:
            self._refuse(chunk, dates.dt.year() >= _DOUBTFUL_YEAR, "clear about its century")
        return dates


class LabelReader(ColumnReader):
    """Reads categories, and merges labels that differ only in case or spacing.

    The spelling that is kept is the `known` one, or else the most common. `is_verbatim` merges
    nothing, and keeps words such as NA as labels.
    """

    def __init__(self, name: str, known: Sequence[str] = (), is_verbatim: bool = False) -> None:
        super().__init__(name)
        self._is_verbatim = is_verbatim
        self._known = list(known)
        self._seen = set(known)
        self._by_normal_form = {normalise(label): label for label in known}
        self._merged: dict[str, str] = {}

    @property
    def notes(self) -> list[str]:
        pairs = [f"{label!r} as {usual!r}" for label, usual in self._merged.items()]
        return [f"In {self.name!r}, read {listed(pairs, str, most=5)}."] if pairs else []

    def read(self, chunk: FileChunk) -> pl.Series:
        cells = chunk.frame[self.name].cast(pl.String)
        if self._is_verbatim:
            return cells.str.strip_chars().replace("", None)
        text = clean_cells(cells)
        if self._known:  # a known label may be NA, or have spaces around it
            cells = cells.fill_null("")
            text = cells.zip_with(cells.is_in(self._known), text)
        counts = text.drop_nulls().alias("label").value_counts()
        for label in counts.sort(-pl.col("count").cast(pl.Int64), "label")["label"].to_list():
            if label not in self._seen:
                self._seen.add(label)
                usual = self._by_normal_form.setdefault(normalise(label), label)
                if usual != label:
                    self._merge(label, usual)
        return text.replace(self._merged) if self._merged else text

    def _merge(self, label: str, usual: str) -> None:
        # Case may matter in a short label, as in the genotypes AA, Aa and aa.
        if len(label) < 3 and normalise(label) != "no" and label.casefold() == usual.casefold():
            raise InputError(
                f"column {self.name!r} holds both {usual!r} and {label!r}; spell them alike, or "
                "keep them apart with --categorical"
            )
        self._merged[label] = usual


class ColumnSurvey(NamedTuple):
    """What kind of values a column holds, judged from some of its rows."""

    kind: Literal["numbers", "booleans", "dates", "durations", "text", "other"]
    texts: Sequence[str] = ()  # the distinct texts
    cells: int = 0  # the number of cells that are not missing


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
    if all(each.lower() in _BOOLEANS for each in found.texts):
        return found._replace(kind="booleans")
    disguise = disguised(found.texts)
    return found._replace(kind=disguise.kind) if disguise else found  # type: ignore[arg-type]


def input_encodings(schema: Schema) -> tuple[ColumnEncoding, ...]:
    """Return how a fit encodes each input, even if all are plain numbers and it stores nothing."""
    if schema.encoding:
        return schema.encoding.inputs
    return tuple(map(ColumnEncoding, schema.input_names))


def any_of(flags: Sequence[pl.Series]) -> pl.Series:
    """Flag the rows in which any of these boolean series is true."""
    frame = pl.DataFrame({str(at): each for at, each in enumerate(flags)})
    return frame.select(pl.any_horizontal(pl.all())).to_series()
