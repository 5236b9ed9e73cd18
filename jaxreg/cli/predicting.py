"""`jaxreg predict`: write a row of CSV for each row of a table."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import polars as pl
from numpy import ndarray

import jaxreg
from jaxreg.atomic import replacing
from jaxreg.cli.files.columns import (
    ColumnReader,
    DateReader,
    ExposureReader,
    LabelReader,
    NumberReader,
    any_of,
    combine_offsets,
    input_encodings,
    require_log_link,
)
from jaxreg.cli.files.header import INDEX_NAME, ColumnFinder, unescape_name
from jaxreg.cli.files.table import FileChunk, FileTable
from jaxreg.cli.options import PredictOptions, split_names
from jaxreg.cli.terminal import progress, require_writable, say
from jaxreg.data.encoding import ColumnEncoding
from jaxreg.errors import InputError, listed
from jaxreg.text import Notation

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^\s*[-+]?[0-9.,]+([eE][-+]?[0-9]+)?\s*$"


def predict_files(
    model: Path, patterns: Sequence[str], options: PredictOptions, out: Path | None
) -> None:
    predictor = FilePredictor(jaxreg.load(model), patterns, options)
    table = predictor.table
    require_writable([out], [model, *table.paths])
    is_terminal = not out and sys.stdout.isatty()
    with (
        replacing(out) if out else nullcontext(sys.stdout.buffer) as file,
        progress("Predicting", 0 if is_terminal else table.size) as advance,
    ):
        for at, chunk in enumerate(table.chunks(predictor.text_columns)):
            text = _as_csv(predictor.predict(chunk), has_header=at == 0)
            if is_terminal:
                say(text.removesuffix("\n"))
            else:
                file.write(text.encode())
            advance(chunk.bytes_read)
        file.flush()
    for note in predictor.notes():
        say(note, to_stderr=True)


class FilePredictor:
    """Matches a table's columns to a fit's inputs, and predicts one chunk of rows at a time."""

    def __init__(self, fit: jaxreg.Fit, patterns: Sequence[str], options: PredictOptions) -> None:
        if options.exposure is not None:
            require_log_link(fit.loss)
        elif fit._has_offset and options.offset is None:
            raise InputError(
                "this model was fitted with an offset; name its column with --offset or --exposure"
            )
        self._fit = fit
        self._options = options
        inputs = input_encodings(fit._schema)
        wanted = [each.name for each in inputs]
        given = {"weights": options.weights, "offset": options.offset, "exposure": options.exposure}
        others = [*split_names(options.keep), *filter(None, given.values())]
        self._file_notation = _shared_notation(fit._notations)
        self.table = FileTable(
            patterns, wanted, options.encoding, options.decimal, self._file_notation, others
        )
        self._notations = {each.column: each for each in fit._notations}

        finder = ColumnFinder(self.table.names)
        self._others = {
            role: (ExposureReader if role == "exposure" else NumberReader)(
                finder.find(name), trained=self._trained_notation(name)
            )
            for role, name in given.items()
            if name
        }
        self._kept = finder.find_all(options.keep)
        names = self._match_inputs(finder, wanted)
        self._inputs = {
            each: self._reader(name, each) for each, name in zip(inputs, names, strict=True)
        }
        labels = (each.name for each in self._inputs.values() if isinstance(each, LabelReader))
        self.text_columns = {*self._kept, *labels}
        self._rows = self._blank_rows = 0
        self._columns_with_gaps: dict[str, None] = {}  # a set that keeps its order

    def notes(self) -> list[str]:
        """Return notes on guessed date formats, and on the rows that got no prediction."""
        dates = (each for each in self._inputs.values() if isinstance(each, DateReader))
        notes = [note for each in dates for note in each.notes]
        if self._blank_rows:
            notes.append(
                f"{self._blank_rows:,} of {self._rows:,} rows have no prediction, for a missing or "
                f"unknown value in {listed(list(self._columns_with_gaps))}."
            )
        return notes

    def _trained_notation(self, name: str) -> Notation:
        """Return how this column was written in the training file."""
        notation = self._notations.get(name, Notation(name, self._file_notation.decimal))
        # Parquet's numbers have no currency or percent sign to compare.
        return notation if self.table.is_text else notation._replace(unit=None)

    def _match_inputs(self, finder: ColumnFinder, wanted: list[str]) -> list[str]:
        """Return the table's column for each input: by name, or by position for an array's fit."""
        if self._fit._schema.columns or all(map(finder.get, wanted)):
            names = list(map(finder.find, wanted))
            if len(set(names)) < len(names):
                raise InputError(f"the model needs each of the columns {listed(wanted)}")
            return names
        others = [each.name for each in self._others.values()]
        skipped = {*self.table.index_names, *self._kept, *others}
        names = [name for name in self.table.names if name not in skipped]
        names = [name for name in names if not INDEX_NAME.fullmatch(name)]
        if len(names) != len(wanted):
            raise InputError(
                f"the model has {len(wanted)} unnamed inputs and the table {len(names)} columns; "
                "name those that are not inputs in --keep"
            )
        return names

    def _reader(self, name: str, encoding: ColumnEncoding) -> ColumnReader:
        trained = self._trained_notation(encoding.name)
        if encoding.kind == "date":
            return DateReader(name, self._options.date_format, trained=trained)
        if encoding.kind == "duration":
            return ColumnReader(name)
        levels = [level for level in encoding.levels if level is not None]
        has_numeric_levels = bool(levels) and not any(isinstance(each, str) for each in levels)
        if encoding.kind == "number" or has_numeric_levels:
            return NumberReader(name, trained=trained)
        return LabelReader(name, levels)

    def predict(self, chunk: FileChunk) -> pl.DataFrame:
        """Return the kept columns and the predictions, with nulls for a row that lacks a value."""
        cells = {}
        gaps = {}
        for encoding, reader in self._inputs.items():
            cells[encoding.name] = reader.read(chunk)
            gaps[reader.name] = self._is_unusable(chunk, encoding, cells[encoding.name])
        others = {role: reader.read(chunk) for role, reader in self._others.items()}
        gaps |= {column.name: column.is_null() for column in others.values()}
        is_usable = ~any_of([pl.repeat(False, len(chunk.frame), eager=True), *gaps.values()])
        usable = int(is_usable.sum())
        self._rows += len(chunk.frame)
        self._blank_rows += len(chunk.frame) - usable
        self._columns_with_gaps |= {name: None for name, flags in gaps.items() if flags.any()}

        X = pl.DataFrame(cells).filter(is_usable) if cells else np.empty((usable, 0))
        others = {role: column.filter(is_usable) for role, column in others.items()}
        predictions = self._predict_usable(X, others.get("weights"), combine_offsets(others))
        # Put each prediction back in its own row. A null index gathers a row of nulls.
        indices = pl.select(pl.when(is_usable).then(is_usable.cum_sum().cast(pl.Int64) - 1))
        frame = predictions.select(pl.all().gather(indices.to_series()))
        for name in self._kept:
            if name in frame.columns:
                raise InputError(f"cannot keep the column {name!r}, since the output has its own")
        return pl.DataFrame([*(chunk.frame[name] for name in self._kept), *frame])

    def _is_unusable(self, chunk: FileChunk, each: ColumnEncoding, column: pl.Series) -> pl.Series:
        """Flag the gaps that the fit cannot fill, and the categories that it never saw."""
        if each.kind != "category":
            return column.is_null() & (each.fill is None)
        levels = [level for level in each.levels if level is not None]
        is_known = column.is_in(pl.Series(levels, dtype=column.dtype, strict=False).implode())
        if self._options.unseen == "error" and (is_new := ~is_known.fill_null(True)).any():
            row = is_new.arg_true()[0]
            raise InputError(
                f"column {each.name!r} holds {repr(column[row])[:60]} in {chunk.place(row)}, which "
                f"the fit never saw; its levels are {listed(each.levels)}. To leave such rows "
                "without a prediction, add --unseen blank"
            )
        return ~is_known.fill_null(None in each.levels)

    def _predict_usable(
        self, X: pl.DataFrame | ndarray, weights: pl.Series | None, offset: pl.Series | None
    ) -> pl.DataFrame:
        fit = self._fit
        columns = self._column_per_target("prediction", fit.predict(X, offset))
        if fit.classes is not None:
            probabilities = fit.predict_proba(X, offset)
            for at, label in enumerate(fit.classes.tolist()):
                columns |= self._column_per_target(f"probability[{label}]", probabilities[..., at])
        if self._options.interval:
            bounds = fit.interval(X, self._options.interval, self._options.level, weights, offset)
            for name, values in bounds._asdict().items():
                columns |= self._column_per_target(name, values)
        return pl.DataFrame(columns, nan_to_null=True)

    def _column_per_target(self, name: str, values: ndarray) -> dict[str, ndarray]:
        if values.dtype.kind in "OmM":  # labels that are objects, durations or dates
            values = values.astype(str)
        if values.ndim == 1:
            return {name: values}
        targets = self._fit._target_names or range(values.shape[1])
        return {f"{name}[{each}]": values[:, at] for at, each in enumerate(targets)}


def _shared_notation(notations: Sequence[Notation]) -> Notation:
    """Return a notation with the training file's decimal mark, if its columns agree on one."""
    by_mark = {each.decimal: each for each in notations if each.decimal}
    return next(iter(by_mark.values())) if len(by_mark) == 1 else Notation("")


def _as_csv(frame: pl.DataFrame, has_header: bool) -> str:
    names = _escape_formulas(pl.Series(list(map(unescape_name, frame.columns))))
    columns = [
        _escape_formulas(cells).alias(name) for cells, name in zip(frame, names, strict=True)
    ]
    blank = '""' if frame.width == 1 else ""  # most readers skip an empty line
    frame = pl.DataFrame(columns)
    try:
        return frame.write_csv(include_header=has_header, null_value=blank)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"cannot write the kept columns as CSV: {error}") from error


def _escape_formulas(cells: pl.Series) -> pl.Series:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return cells
    text = cells.cast(pl.String)
    is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return ("'" + text).zip_with(is_formula.fill_null(False), text)
