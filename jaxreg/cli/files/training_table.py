"""The rows of a table that a fit can use, and a report on the rest."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl

from jaxreg.cli.files.columns import (
    ColumnReader,
    ColumnSurvey,
    DateReader,
    LabelReader,
    NonNegativeReader,
    NumberReader,
    any_of,
    survey_column,
)
from jaxreg.cli.files.header import ColumnFinder, unescape_name
from jaxreg.cli.files.table import FileChunk, FileTable
from jaxreg.errors import InputError, listed
from jaxreg.text import MOST_LEVELS, Notation, is_free_text

CLASSIFIERS = "logistic", "softmax"
INDEX_NAME = re.compile(r"Unnamed: [\d.]+|row\.?names|__index_level_\d+__")  # from pandas and R

_ID_NAME = re.compile(r"(?i:(.*[\W_])?id|id[\W_].*|index|row([\W_]?n.*)?|no\.?|#)|.*[a-z]I[dD]")
_MEASURE = re.compile(r"\D{0,4}\d[\d.,]*\D*")
_CODE = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d*[1-9]|\.0+)?")  # loses nothing as a number


@dataclass(frozen=True)
class TableOptions:
    """What the user says about a table."""

    target: str
    columns: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    weights: str | None = None
    offset: str | None = None
    missing: Literal["drop", "mean", "raise"] = "drop"
    decimal: str | None = None
    encoding: str | None = None
    date_format: str | None = None

    @property
    def named(self) -> list[str]:
        """The other columns that the user asks for by name."""
        given = [*self.columns, *self.exclude, *self.categorical, self.weights, self.offset]
        return [name for each in given if each for name in each.split(",")]


class ColumnRoles:
    """The user's names, found among the table's. `settle` then looks at its first rows."""

    def __init__(self, table: FileTable, reading: TableOptions, loss: str) -> None:
        names, self._table = table.names, table
        has_classes, self._has_counts = loss in CLASSIFIERS, loss == "poisson"
        self._explaining_errors, self._has_classes, self._first = reading, has_classes, names[0]
        known = ColumnFinder(names)
        given = {"y": reading.target, "weights": reading.weights, "offset": reading.offset}
        self._others = {role: known.find(name) for role, name in given.items() if name is not None}
        self._chosen, excluded, self._declared_categorical = map(
            known.find_all, (reading.columns, reading.exclude, reading.categorical)
        )
        self.target = self._others["y"]
        if self.target in (*self._chosen, reading.offset and self._others["offset"]):
            raise InputError(f"{self.target!r} is the target, so it cannot also be an input")
        skipped = {*excluded, *(() if self._chosen else self._others.values())}
        self._candidates = [name for name in self._chosen or names if name not in skipped]
        for name in {*self._declared_categorical} - {
            *self._candidates,
            has_classes and self.target,
        }:
            raise InputError(f"--categorical names {name!r}, which is not one of the inputs")
        self._places = {name: at for at, name in enumerate(names)}
        self.as_text = self._declared_categorical
        self.inputs: list[ColumnReader] = []
        self.others: dict[str, ColumnReader] = {}
        self.categorical: list[str] = []
        self.notes: list[str] = []

    def choose_readers(self, chunks: Sequence[FileChunk], are_all: bool) -> None:
        """Choose each column's reader from these first rows, which may be all the rows."""
        categories = self._category_readers(chunks, are_all)
        for role, name in self._others.items():
            is_amount = role == "weights" or (role == "y" and self._has_counts)
            self.others[role] = (NonNegativeReader if is_amount else NumberReader)(name)
        found = survey_column(self.target, chunks)
        if self.target in self._declared_categorical:
            self.others["y"] = categories[self.target]
        elif self._has_classes:
            as_codes = NumberReader(self.target, "correct it, or name the column in --categorical")
            self.others["y"] = as_codes if found.kind == "numbers" else LabelReader(self.target)
        elif found.kind == "text":
            self.others["y"] = NumberReader(
                self.target, "for classes, use --loss logistic or softmax"
            )
        for name in self._candidates:
            if name in categories:
                self.categorical.append(name)
                self.inputs.append(categories[name])
            elif reader := self._input_reader(name, survey_column(name, chunks), chunks):
                self.inputs.append(reader)

    def _category_readers(
        self, chunks: Sequence[FileChunk], are_all: bool
    ) -> dict[str, ColumnReader]:
        """Numbers where all the cells can be, so that 10 sorts after 9 and 1.0 is 1."""
        is_typed = not self._table.is_text and len(self._table.paths) == 1
        later = () if are_all or is_typed else self._table.chunks(self.as_text)  # 01 may come late
        codes, filled = set(self._declared_categorical), set()
        for chunk in chain(chunks, later):
            for name in list(codes):
                found = survey_column(
                    name, [chunk._replace(frame=chunk.frame[name].unique().to_frame())]
                )
                if found.kind != "numbers" or not all(map(_CODE.fullmatch, found.texts)):
                    codes.remove(name)
                elif found.cells:
                    filled.add(name)
            if not codes:
                break
        return {
            name: NumberReader(name)
            if name in codes & filled
            else LabelReader(name, is_verbatim=True)
            for name in self._declared_categorical
        }

    def _input_reader(
        self, name: str, found: ColumnSurvey, chunks: Sequence[FileChunk]
    ) -> ColumnReader | None:
        if name in self._table.index_names and not self._chosen:
            self.notes.append(f"Left out {name!r}, which the file calls its index.")
            return None
        if INDEX_NAME.fullmatch(name) and not self._chosen:
            is_index = name == self._first or name != f"Unnamed: {self._places[name]}"
            kind = "an unnamed index column" if is_index else "an unnamed column"
            self.notes.append(f"Left out column {self._places[name] + 1}, {kind}.")
            return None
        if why := self._why_unsuitable(name, found, chunks):
            if self._chosen:
                remedy = ", or name it in --categorical" * (found.kind == "text")
                raise InputError(f"column {name!r} holds {why}; leave it out{remedy}")
            self.notes.append(f"Left out {name!r}, which holds {why}.")
            return None
        if found.kind == "text":
            self.categorical.append(name)
            if 2 * sum(map(bool, map(_MEASURE.fullmatch, found.texts))) > len(found.texts):
                self.notes.append(f"Took {name!r} as categories, such as {found.texts[0]!r}.")
            return LabelReader(name)
        if found.kind == "dates":
            return DateReader(name, self._explaining_errors.date_format, found.texts)
        if found.kind == "durations":
            return ColumnReader(name)
        return NumberReader(name, "correct it, or name the column in --exclude or --categorical")

    def _why_unsuitable(
        self, name: str, found: ColumnSurvey, chunks: Sequence[FileChunk]
    ) -> str | None:
        if found.kind == "other":
            return f"values of the type {chunks[0].frame[name].dtype}"
        if not self._chosen and _ID_NAME.fullmatch(name) and _has_row_labels(name, chunks):
            return "row labels"
        count = len(found.texts)
        if found.kind == "text" and (
            count > MOST_LEVELS or is_free_text(count, found.cells) or count == found.cells > 2
        ):
            return f"row labels or free text ({count:,} different texts in {found.cells:,} cells)"
        return None


def _has_row_labels(name: str, chunks: Sequence[FileChunk]) -> bool:
    """Whether each row has a whole number, or a text, of its own."""
    text = pl.concat([chunk.frame[name].cast(pl.String) for chunk in chunks]).str.strip_chars()
    text = text.filter(text != "")
    is_fraction = text.str.contains(r"^-?[0-9]*[.,][0-9]*[1-9]0*$")
    return text.n_unique() == len(text) > 2 and not is_fraction.any()


_MAYBE = r"(?i)^\s*((grand |sub-?)?totals?|sum|all):?\s*$"  # a firm may be called Total
_SURELY = r"(?i)^\s*(grand |sub-?)totals?:?\s*$"


class TotalRowCheck:
    def __init__(self) -> None:
        self._sums = np.zeros(1)  # of each column, over the file's rows so far

    def refuse(self, chunk: FileChunk, columns: list[pl.Series]) -> None:
        """Refuse a row whose label is a total's, if it is the index or the row adds others up."""
        numbers = [each for each in columns if each.dtype.is_numeric()]
        self._sums = self._sums * bool(chunk.start) + np.array(
            [each.sum() for each in numbers], float
        )
        text = [each for each in chunk.frame if each.dtype == pl.String]
        flags = [cells.str.contains(_MAYBE).fill_null(False) for cells in text]
        if not any(each.any() for each in flags):
            return
        rows = any_of(flags).arg_true()
        values = (
            np.array([each[rows].to_numpy() for each in numbers], float).reshape(-1, len(rows)).T
        )
        # Rows of averages may follow, so try the rows above as well as all the others.
        below = np.array([each.fill_null(0).cum_sum(reverse=True)[rows] for each in numbers], float)
        others = self._sums - np.array([values, below.reshape(-1, len(rows)).T])
        adds_up = (abs(others - values) < 0.01 * abs(values)).any(axis=(0, 2))
        for cells, is_labelled in zip(text, flags, strict=True):
            is_index = cells.name == chunk.frame.columns[0] and INDEX_NAME.fullmatch(cells.name)
            is_total = is_labelled if is_index else cells.str.contains(_SURELY)
            if is_labelled.sum() == 1 and chunk.start + len(cells) > 2:
                is_total = is_total | is_labelled & bool(
                    adds_up[is_labelled[rows].to_numpy()].any()
                )
            for label in cells.filter(is_total):
                raise InputError(f"the row labelled {label!r} sums up others; remove it")


_SURVEYED_ROWS = 100_000
_SURVEYED_CELLS = 2**24


class FrameBatch(NamedTuple):
    X: Any
    y: Any
    weights: Any = None
    offset: Any = None

    def take(self, rows: Any) -> "FrameBatch":
        return FrameBatch(*(None if each is None else each[rows] for each in self))


class TrainingTable:
    """The first rows settle what each column is, and every later row must agree."""

    def __init__(
        self, patterns: Sequence[str], reading: TableOptions, loss: str = "squared"
    ) -> None:
        self.table = FileTable(
            patterns, [reading.target], reading.encoding, reading.decimal, others=reading.named
        )
        self.roles = ColumnRoles(self.table, reading, loss)
        self.missing, self._has_classes = reading.missing, loss in CLASSIFIERS
        self._later: Any = self.table.chunks(self.roles.as_text)
        self._first, rows = list[FileChunk](), 0
        are_all = True
        for chunk in self._later:
            self._first.append(chunk)
            rows += len(chunk.frame)
            if rows >= min(_SURVEYED_ROWS, _SURVEYED_CELLS / len(self.table.names)):
                are_all = False
                break
        if not rows:
            raise InputError("the file has no rows of data")
        self.roles.choose_readers(self._first, are_all)
        self.rows = rows * self.table.size // max(self._first[-1].done, 1)  # an estimate
        self.kept = self.dropped = 0
        self._gaps: Counter[str] = Counter()
        self._totals = TotalRowCheck()

    def whole(self, advance: Callable[[int], None]) -> FrameBatch:
        return concat_batches(list(self.batches(advance)))

    def batches(self, advance: Callable[[int], None]) -> Iterator[FrameBatch]:
        """One pass. `advance` is told the bytes that have been read."""
        chunks = chain(self._first, self._later or self.table.chunks(self.roles.as_text))
        self._first, self._later, self.kept, self.dropped, self._gaps = [], None, 0, 0, Counter()
        for chunk in chunks:
            yield self._read(chunk)
            advance(chunk.done)
        if not self.kept + self.dropped:
            raise InputError("the file has no rows of data")
        if self.dropped > (0 if self.missing == "raise" else self.kept):
            raise InputError(
                f"{self._share} have missing values, in {self._places}; fill them, leave those "
                "columns out with --exclude, or fill the inputs' gaps with --missing mean"
            )

    @property
    def notes(self) -> list[str]:
        notes = list(self.roles.notes)
        if self.dropped:
            notes.append(f"Dropped {self._share} for missing values in {self._places}.")
        readers = [*self.roles.inputs, *self.roles.others.values()]
        return notes + [note for reader in readers for note in reader.notes]

    @property
    def categorical(self) -> list[str]:
        return list(map(unescape_name, self.roles.categorical))

    @property
    def notations(self) -> tuple[Notation, ...]:
        readers = [*self.roles.inputs, *self.roles.others.values()]
        found = filter(None, (reader.notation for reader in readers))
        return tuple(each._replace(separator=self.table.separator) for each in found)

    @property
    def _share(self) -> str:
        return f"{self.dropped:,} of {self.kept + self.dropped:,} rows"

    @property
    def _places(self) -> str:
        return listed([f"{name!r} ({count:,})" for name, count in self._gaps.most_common()], str)

    def _read(self, chunk: FileChunk) -> FrameBatch:
        inputs = [reader.read(chunk) for reader in self.roles.inputs]
        others = {role: reader.read(chunk) for role, reader in self.roles.others.items()}
        self._totals.refuse(chunk, [*inputs, others["y"]])
        batch = FrameBatch(pl.DataFrame(inputs) if inputs else None, **others)
        needed = [
            each
            for each in inputs
            if self.missing != "mean" and each.name not in self.roles.categorical
        ]
        if gaps := {e.name: e.is_null() for e in [*needed, *others.values()] if e.has_nulls()}:
            is_incomplete = any_of(list(gaps.values()))
            is_filled = any_of([each.is_not_null() for each in [*inputs, *others.values()]])
            self._gaps += Counter(
                {name: int((gap & is_filled).sum()) for name, gap in gaps.items()}
            )
            self.dropped += int((is_incomplete & is_filled).sum())
            batch = FrameBatch(
                *(each if each is None else each.filter(~is_incomplete) for each in batch)
            )
        X, y = batch[:2]
        self.kept += len(y)
        if X is not None:
            X.columns = list(map(unescape_name, X.columns))
        if self._has_classes and y.dtype.is_float() and ((y % 1 == 0) & (y.abs() < 1e15)).all():
            y = y.cast(pl.Int64)
        return batch._replace(X=np.empty((len(y), 0)) if X is None else X, y=y)


def concat_batches(batches: Sequence[FrameBatch]) -> FrameBatch:
    return FrameBatch(*map(_concat, zip(*batches, strict=True)))


def _concat(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    if isinstance(parts[0], pl.Series):
        return _concat([each.to_frame() for each in parts]).to_series()
    return None if parts[0] is None else pl.concat(parts, how="vertical_relaxed", rechunk=False)
