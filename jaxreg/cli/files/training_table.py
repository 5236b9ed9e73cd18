"""Turning a table into rows to fit: choosing its columns, and dropping incomplete rows."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxreg.cli.files.columns import (
    ColumnReader,
    ColumnSurvey,
    DateReader,
    ExposureReader,
    FamilyReader,
    LabelReader,
    NonNegativeReader,
    NumberReader,
    any_of,
    combine_offsets,
    require_log_link,
    survey_column,
)
from jaxreg.cli.files.header import INDEX_NAME, ColumnFinder, unescape_name
from jaxreg.cli.files.table import FileChunk, FileTable
from jaxreg.cli.options import TableOptions
from jaxreg.errors import InputError, listed
from jaxreg.model.family import Family
from jaxreg.model.losses import SQUARED, Loss
from jaxreg.text import MOST_LEVELS, Notation, is_free_text

# The rows that decide the columns' types stay in memory, so their number is limited.
_SURVEYED_ROWS = 100_000
_SURVEYED_CELLS = 2**24

_OFFSETS = "offset", "exposure"
_READERS: dict[str, type[NumberReader]] = {"weights": NonNegativeReader, "exposure": ExposureReader}

_ID_NAME = re.compile(r"(?i:(.*[\W_])?id|id[\W_].*|index|row([\W_]?n.*)?|no\.?|#)|.*[a-z]I[dD]")
_NUMBER_WITH_UNIT = re.compile(r"\D{0,4}\d[\d.,]*\D*")
_CODE = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d*[1-9]|\.0+)?")  # loses nothing as a number
_MAYBE_TOTAL = r"(?i)^\s*((grand |sub-?)?totals?|sum|all):?\s*$"  # a firm may be called Total
_SURELY_TOTAL = r"(?i)^\s*(grand |sub-?)totals?:?\s*$"


class FrameBatch(NamedTuple):
    """Rows to fit, in Polars. X is an array of no columns if the model has no inputs."""

    X: Any
    y: pl.Series
    weights: pl.Series | None = None
    offset: pl.Series | None = None

    def take(self, rows: np.ndarray | pl.Series) -> "FrameBatch":
        return FrameBatch._make(None if each is None else each[rows] for each in self)


Batches = Iterable[FrameBatch]


def concat_batches(batches: Sequence[FrameBatch]) -> FrameBatch:
    return FrameBatch(*map(_concat, zip(*batches, strict=True)))


def _concat(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    if isinstance(parts[0], pl.Series):
        return _concat([each.to_frame() for each in parts]).to_series()
    return None if parts[0] is None else pl.concat(parts, how="vertical_relaxed", rechunk=False)


class TrainingTable:
    """Reads files as batches to fit. The first rows decide each column's type for all the rest."""

    def __init__(
        self, patterns: Sequence[str], options: TableOptions, loss: Loss = SQUARED
    ) -> None:
        wanted, others = [options.target], options.named_columns
        self.files = FileTable(patterns, wanted, options.encoding, options.decimal, others=others)
        self.roles = ColumnRoles(self.files, options, loss)
        self.missing = options.missing
        self._has_classes = loss.is_classifier
        chunks = self.files.chunks(self.roles.declared_categorical)
        limit = min(_SURVEYED_ROWS, _SURVEYED_CELLS / len(self.files.names))
        head = []
        rows = 0
        for chunk in chunks:
            head.append(chunk)
            rows += len(chunk.frame)
            if rows >= limit:
                break
        if not rows:
            raise InputError("the file has no rows of data")
        self.roles.choose_readers(head, is_whole_table=rows < limit)
        self.estimated_rows = rows * self.files.size // max(head[-1].bytes_read, 1)
        self._first_pass: Iterator[FileChunk] | None = chain(head, chunks)  # parses nothing twice
        self.kept = self.dropped = 0
        self._gaps: Counter[str] = Counter()
        self._totals = TotalRowCheck()

    def whole(self, advance: Callable[[int], None]) -> FrameBatch:
        return concat_batches(list(self.batches(advance)))

    def batches(self, advance: Callable[[int], None]) -> Iterator[FrameBatch]:
        """Make one pass over the files, and call `advance` with the bytes read so far."""
        chunks = self._first_pass or self.files.chunks(self.roles.declared_categorical)
        self._first_pass = None
        self.kept = self.dropped = 0
        self._gaps.clear()
        for chunk in chunks:
            yield self._read(chunk)
            advance(chunk.bytes_read)
        if not self.kept + self.dropped:
            raise InputError("the file has no rows of data")
        if self.dropped > (0 if self.missing == "raise" else self.kept):
            share, columns = self._describe_dropped()
            raise InputError(
                f"{share} have missing values, in {columns}; fill them, leave those "
                "columns out with --exclude, or fill the inputs' gaps with --missing mean"
            )

    @property
    def notes(self) -> list[str]:
        """Sentences for the user on what was left out, and on how the cells were read."""
        notes = list(self.roles.notes)
        if self.dropped:
            share, columns = self._describe_dropped()
            notes.append(f"Dropped {share} for missing values in {columns}.")
        return notes + [note for reader in self.roles.readers for note in reader.notes]

    @property
    def encoding_arguments(self) -> dict[str, Any]:
        """The keywords that `jaxreg.fit` needs for these batches, which have no rows to drop."""
        missing = "mean" if self.missing == "mean" else "raise"
        return {"categorical": list(map(unescape_name, self.roles.categorical)), "missing": missing}

    @property
    def notations(self) -> tuple[Notation, ...]:
        """How each column of numbers or dates was written, to be saved with the model."""
        found = filter(None, (reader.notation for reader in self.roles.readers))
        return tuple(each._replace(separator=self.files.separator) for each in found)

    def _describe_dropped(self) -> tuple[str, str]:
        counts = [f"{name!r} ({count:,})" for name, count in self._gaps.most_common()]
        return f"{self.dropped:,} of {self.kept + self.dropped:,} rows", listed(counts, str)

    def _read(self, chunk: FileChunk) -> FrameBatch:
        inputs = [reader.read(chunk) for reader in self.roles.inputs]
        others = {role: reader.read(chunk) for role, reader in self.roles.others.items()}
        self._totals.refuse(chunk, [*inputs, others["y"]])
        X = pl.DataFrame(inputs)
        if (is_incomplete := self._count_gaps(inputs, list(others.values()))) is not None:
            X = X.filter(~is_incomplete) if inputs else X
            others = {role: column.filter(~is_incomplete) for role, column in others.items()}
        X.columns = list(map(unescape_name, X.columns))
        y = others.pop("y")
        self.kept += len(y)
        if self._has_classes and y.dtype.is_float() and ((y % 1 == 0) & (y.abs() < 1e15)).all():
            y = y.cast(pl.Int64)  # so that the classes are shown as 0 and 1, not 0.0 and 1.0
        return FrameBatch(
            X if inputs else np.empty((len(y), 0)),
            y,
            others.get("weights"),
            combine_offsets(others),
        )

    def _count_gaps(self, inputs: list[pl.Series], others: list[pl.Series]) -> pl.Series | None:
        """Flag the rows that lack a needed value, if any do, and count those that are not blank."""
        needed = others
        if self.missing != "mean":  # among categories, a gap is a level of its own
            needed = [each for each in inputs if each.name not in self.roles.categorical] + others
        gaps = {each.name: each.is_null() for each in needed if each.has_nulls()}
        if not gaps:
            return None
        is_incomplete = any_of(list(gaps.values()))
        has_values = any_of([each.is_not_null() for each in inputs + others])
        self._gaps += Counter({name: int((gap & has_values).sum()) for name, gap in gaps.items()})
        self.dropped += int((is_incomplete & has_values).sum())
        return is_incomplete


class ColumnRoles:
    """Decides which columns are the inputs, y, the weights and the offset, and how each is read."""

    def __init__(self, table: FileTable, options: TableOptions, loss: Loss) -> None:
        self._table = table
        self._loss = loss
        self._date_format = options.date_format
        self._positions = {name: at for at, name in enumerate(table.names)}
        finder = ColumnFinder(table.names)
        given = {"y": options.target, "weights": options.weights, "offset": options.offset}
        given["exposure"] = options.exposure
        if options.exposure is not None:
            require_log_link(loss)
        self._others = {role: finder.find(name) for role, name in given.items() if name is not None}
        self._chosen = finder.find_all(options.columns)
        skipped = set(finder.find_all(options.exclude))
        self.declared_categorical = finder.find_all(options.categorical)
        self.target = self._others["y"]
        if self.target in self._chosen or self.target in map(self._others.get, _OFFSETS):
            raise InputError(f"{self.target!r} is the target, so it cannot also be an input")
        if not self._chosen:
            skipped.update(self._others.values())
        self._candidates = [name for name in self._chosen or table.names if name not in skipped]
        for name in self.declared_categorical:
            if name not in self._candidates and not (name == self.target and loss.is_classifier):
                raise InputError(f"--categorical names {name!r}, which is not one of the inputs")
        self.inputs: list[ColumnReader] = []
        self.others: dict[str, ColumnReader] = {}  # for "y", "weights", "offset" and "exposure"
        self.categorical: list[str] = []
        self.notes: list[str] = []

    @property
    def readers(self) -> list[ColumnReader]:
        return [*self.inputs, *self.others.values()]

    def choose_readers(self, head: Sequence[FileChunk], is_whole_table: bool) -> None:
        """Choose each column's reader from the table's first chunks."""
        categories = self._category_readers(head, is_whole_table)
        for role, name in self._others.items():
            self.others[role] = _READERS.get(role, NumberReader)(name)
        target = self.target
        kind = survey_column(target, head).kind
        if target in categories:
            self.others["y"] = categories[target]
        elif self._loss.is_classifier:
            as_codes = NumberReader(target, "correct it, or name the column in --categorical")
            self.others["y"] = as_codes if kind == "numbers" else LabelReader(target)
        elif kind == "text":
            self.others["y"] = NumberReader(target, "for classes, use --loss logistic or softmax")
        elif isinstance(self._loss, Family):
            self.others["y"] = FamilyReader(target, self._loss)
        for name in self._candidates:
            if name in categories:
                self.categorical.append(name)
                self.inputs.append(categories[name])
                continue
            survey = survey_column(name, head)
            if note := self._why_left_out(name, survey, head):
                self.notes.append(note)
            else:
                self.inputs.append(self._input_reader(name, survey))

    def _category_readers(
        self, head: Sequence[FileChunk], is_whole_table: bool
    ) -> dict[str, ColumnReader]:
        """Return a reader for each column in --categorical.

        A column is read as numbers if all its cells allow it, so that 10 sorts after 9 and 1.0 is
        1. A code such as 01 may come late, so this can take a pass over the whole table.
        """
        names = self.declared_categorical
        is_one_parquet_file = not self._table.is_text and len(self._table.paths) == 1
        rest = () if is_whole_table or is_one_parquet_file else self._table.chunks(names)
        numeric = set(names)
        non_empty = set()
        for chunk in chain(head, rest):
            for name in list(numeric):
                distinct = chunk._replace(frame=chunk.frame[name].unique().to_frame())
                survey = survey_column(name, [distinct])
                if survey.kind != "numbers" or not all(map(_CODE.fullmatch, survey.texts)):
                    numeric.remove(name)
                elif survey.cells:
                    non_empty.add(name)
            if not numeric:
                break
        numeric &= non_empty
        return {
            name: NumberReader(name) if name in numeric else LabelReader(name, is_verbatim=True)
            for name in names
        }

    def _why_left_out(
        self, name: str, survey: ColumnSurvey, head: Sequence[FileChunk]
    ) -> str | None:
        """Return a note if the column is no input. Raise an error if --columns asked for it."""
        if name in self._table.index_names and not self._chosen:
            return f"Left out {name!r}, which the file calls its index."
        if INDEX_NAME.fullmatch(name) and not self._chosen:
            at = self._positions[name]
            is_index = at == 0 or name != f"Unnamed: {at}"
            kind = "an unnamed index column" if is_index else "an unnamed column"
            return f"Left out column {at + 1}, {kind}."
        count, cells = len(survey.texts), survey.cells
        is_too_varied = count > MOST_LEVELS or is_free_text(count, cells) or count == cells > 2
        if survey.kind == "other":
            contents = f"values of the type {head[0].frame[name].dtype}"
        elif not self._chosen and _ID_NAME.fullmatch(name) and _has_row_labels(name, head):
            contents = "row labels"
        elif survey.kind == "text" and is_too_varied:
            contents = f"row labels or free text ({count:,} different texts in {cells:,} cells)"
        else:
            return None
        if self._chosen:
            remedy = ", or name it in --categorical" if survey.kind == "text" else ""
            raise InputError(f"column {name!r} holds {contents}; leave it out{remedy}")
        return f"Left out {name!r}, which holds {contents}."

    def _input_reader(self, name: str, survey: ColumnSurvey) -> ColumnReader:
        if survey.kind == "text":
            self.categorical.append(name)
            with_units = [text for text in survey.texts if _NUMBER_WITH_UNIT.fullmatch(text)]
            if 2 * len(with_units) > len(survey.texts):
                self.notes.append(f"Took {name!r} as categories, such as {survey.texts[0]!r}.")
            return LabelReader(name)
        if survey.kind == "dates":
            return DateReader(name, self._date_format, survey.texts)
        if survey.kind == "durations":
            return ColumnReader(name)
        return NumberReader(name, "correct it, or name the column in --exclude or --categorical")


def _has_row_labels(name: str, chunks: Sequence[FileChunk]) -> bool:
    """Return whether every row has a different whole number or text in this column."""
    text = pl.concat([chunk.frame[name].cast(pl.String) for chunk in chunks]).str.strip_chars()
    text = text.filter(text != "")
    is_fraction = text.str.contains(r"^-?[0-9]*[.,][0-9]*[1-9]0*$")
    return text.n_unique() == len(text) > 2 and not is_fraction.any()


class TotalRowCheck:
    """Finds a spreadsheet's row of totals, which a fit would take for one more observation."""

    def __init__(self) -> None:
        self._sums = np.zeros(1)  # of each numeric column, over the current file's rows so far

    def refuse(self, chunk: FileChunk, columns: list[pl.Series]) -> None:
        """Raise an error for a row labelled as a total, unless the label could be a category."""
        numbers = [each for each in columns if each.dtype.is_numeric()]
        sums = np.array([each.sum() for each in numbers], float)
        self._sums = self._sums + sums if chunk.first_row else sums
        text = [each for each in chunk.frame if each.dtype == pl.String]
        flags = [cells.str.contains(_MAYBE_TOTAL).fill_null(False) for cells in text]
        if not any(each.any() for each in flags):
            return
        rows = any_of(flags).arg_true()
        adds_up = self._adds_up(numbers, rows)
        for cells, is_labelled in zip(text, flags, strict=True):
            is_index = cells.name == chunk.frame.columns[0] and INDEX_NAME.fullmatch(cells.name)
            is_total = is_labelled if is_index else cells.str.contains(_SURELY_TOTAL)
            is_lone_label = is_labelled.sum() == 1 and chunk.first_row + len(cells) > 2
            if is_lone_label and adds_up[is_labelled[rows].to_numpy()].any():
                is_total = is_total | is_labelled
            if is_total.any():
                label = cells.filter(is_total)[0]
                raise InputError(f"the row labelled {label!r} sums up others; remove it")

    def _adds_up(self, numbers: list[pl.Series], rows: pl.Series) -> np.ndarray:
        """Flag each of `rows` in which some column is within 1% of the sum of the other rows."""

        def at_rows(columns: Iterable[pl.Series]) -> np.ndarray:
            values = np.array([each[rows].to_numpy() for each in columns], float)
            return values.reshape(-1, len(rows)).T

        values = at_rows(numbers)
        # Rows of averages may follow, so try the sum of the rows above as well.
        from_here_down = at_rows(each.fill_null(0).cum_sum(reverse=True) for each in numbers)
        sums = self._sums - np.array([values, from_here_down])
        return (abs(sums - values) < 0.01 * abs(values)).any(axis=(0, 2))
