"""`jaxreg predict`: a row of CSV for each row of a table."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import jaxreg
from jaxreg.atomic import replacing
from jaxreg.cli.files.columns import ColumnReader, DateReader, LabelReader, NumberReader, any_of
from jaxreg.cli.files.header import ColumnFinder, unescape_name
from jaxreg.cli.files.table import FileChunk, FileTable
from jaxreg.cli.files.training_table import INDEX_NAME
from jaxreg.cli.terminal import progress, require_writable, say
from jaxreg.data.schema import ColumnEncoding
from jaxreg.errors import InputError, listed
from jaxreg.text import Notation

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^\s*[-+]?[0-9.,]+([eE][-+]?[0-9]+)?\s*$"


@dataclass(frozen=True)
class PredictOptions:
    interval: str | None
    level: float
    keep: Sequence[str]
    weights: str | None
    offset: str | None
    unseen: str
    decimal: str | None
    encoding: str | None
    date_format: str | None


def predict_files(
    model: Path, patterns: Sequence[str], request: PredictOptions, out: Path | None
) -> None:
    predictor = FilePredictor(jaxreg.load(model), patterns, request)
    table = predictor.table
    require_writable([out], [model, *table.paths])
    is_terminal = not out and sys.stdout.isatty()
    with (
        replacing(out) if out else nullcontext(sys.stdout.buffer) as file,
        progress("Predicting", 0 if is_terminal else table.size) as advance,
    ):
        for at, chunk in enumerate(table.chunks(predictor.as_text)):
            text = _as_csv(predictor.frame(chunk), has_header=not at)
            if is_terminal:
                say(text.removesuffix("\n"))
            else:
                file.write(text.encode())
            advance(chunk.done)
        file.flush()
    for note in predictor.notes:
        say(note, to_stderr=True)
    if predictor.blank:
        say(
            f"{predictor.blank:,} of {predictor.rows:,} rows have no prediction, for a missing or "
            f"unknown value in {listed(list(predictor.causes))}.",
            to_stderr=True,
        )


class FilePredictor:
    def __init__(self, fit: Any, patterns: Sequence[str], request: PredictOptions) -> None:
        self._fit, self._request, terms = fit, request, fit._schema
        if fit._has_offset and request.offset is None:
            raise InputError("this model was fitted with an offset; name its column with --offset")
        inputs = (
            terms.encoding.inputs
            if terms.encoding
            else list(map(ColumnEncoding, terms.input_names))
        )
        wanted = [each.name for each in inputs]
        marked = {each.decimal: each for each in fit._notations if each.decimal}
        common = marked.popitem()[1] if len(marked) == 1 else Notation("")
        others = [name for each in request.keep for name in each.split(",")]
        others += filter(None, [request.weights, request.offset])
        self.table = FileTable(patterns, wanted, request.encoding, request.decimal, common, others)
        # A typed file has no units to compare.
        notations = {
            each.column: each if self.table.is_text else each._replace(unit=None)
            for each in fit._notations
        }

        def usual(name: str) -> Notation:
            return notations.get(name, Notation(name, common.decimal))

        names = ColumnFinder(self.table.names)
        given = {"weights": request.weights, "offset": request.offset}
        self._others = {
            role: NumberReader(names.find(name), usual=usual(name))
            for role, name in given.items()
            if name
        }
        self._kept = names.find_all(request.keep)
        own = self._own_names(names, wanted, is_named=bool(terms.columns))
        self._inputs = {
            each: _reader(name, each, request, usual(each.name))
            for each, name in zip(inputs, own, strict=True)
        }
        labels = (each.name for each in self._inputs.values() if isinstance(each, LabelReader))
        self.as_text = {*self._kept, *labels}
        self.rows = self.blank = 0
        self.causes: dict[str, None] = {}

    @property
    def notes(self) -> list[str]:
        """On dates that were read in another form than the model's."""
        dates = (each for each in self._inputs.values() if isinstance(each, DateReader))
        return [note for each in dates for note in each.notes]

    def _own_names(self, names: ColumnFinder, wanted: list[str], is_named: bool) -> list[str]:
        """A model that was fitted on an array takes the columns in their order."""
        if is_named or all(map(names.get, wanted)):
            own = list(map(names.find, wanted))
            if len(set(own)) < len(own):
                raise InputError(f"the model needs each of the columns {listed(wanted)}")
            return own
        skipped = {
            *self.table.index_names,
            *self._kept,
            *(each.name for each in self._others.values()),
        }
        own = [name for name in self.table.names if name not in skipped]
        own = [name for name in own if not INDEX_NAME.fullmatch(name)]
        if len(own) != len(wanted):
            raise InputError(
                f"the model has {len(wanted)} unnamed inputs and the table {len(own)} columns; "
                "name those that are not inputs in --keep"
            )
        return own

    def frame(self, chunk: FileChunk) -> pl.DataFrame:
        count, cells, lacks = len(chunk.frame), {}, {}
        for each, reader in self._inputs.items():
            cells[each.name] = column = reader.read(chunk)
            lacks[reader.name] = self._lacks(chunk, each, column)
        others = {role: reader.read(chunk) for role, reader in self._others.items()}
        lacks |= {column.name: column.is_null() for column in others.values()}
        is_usable = ~any_of([pl.repeat(False, count, eager=True), *lacks.values()])
        self.rows, self.blank = self.rows + count, self.blank + count - int(is_usable.sum())
        self.causes |= {name: None for name, flags in lacks.items() if flags.any()}

        X: Any = pl.DataFrame(cells).filter(is_usable) if cells else np.empty((is_usable.sum(), 0))
        found = self._predict(X, **{role: each.filter(is_usable) for role, each in others.items()})
        places = pl.select(pl.when(is_usable).then(is_usable.cum_sum().cast(pl.Int64) - 1))
        frame = found.select(pl.all().gather(places.to_series()))
        for name in {*self._kept} & {*frame.columns}:
            raise InputError(f"cannot keep the column {name!r}, since the output has its own")
        return pl.DataFrame([*(chunk.frame[name] for name in self._kept), *frame])

    def _lacks(self, chunk: FileChunk, each: ColumnEncoding, column: pl.Series) -> pl.Series:
        if each.kind != "category":
            return column.is_null() & (each.fill is None)
        known = [level for level in each.levels if level is not None]
        is_known = column.is_in(pl.Series(known, dtype=column.dtype, strict=False).implode())
        if self._request.unseen == "error" and (is_new := ~is_known.fill_null(True)).any():
            row = is_new.arg_true()[0]
            raise InputError(
                f"column {each.name!r} holds {repr(column[row])[:60]} in {chunk.place(row)}, which "
                f"the fit never saw; its levels are {listed(each.levels)}. To leave such rows "
                "without a prediction, add --unseen blank"
            )
        return ~is_known.fill_null(None in each.levels)

    def _predict(self, X: Any, weights: Any = None, offset: Any = None) -> pl.DataFrame:
        fit, request = self._fit, self._request
        columns = self._by_target("prediction", fit.predict(X, offset))
        if fit.classes is not None:
            chances = fit.predict_proba(X, offset)
            for at, label in enumerate(fit.classes.tolist()):
                columns |= self._by_target(f"probability[{label}]", chances[..., at])
        if request.interval:
            bounds = fit.interval(X, request.interval, request.level, weights, offset)
            for name, values in bounds._asdict().items():
                columns |= self._by_target(name, values)
        return pl.DataFrame(columns, nan_to_null=True)

    def _by_target(self, name: str, values: Any) -> dict[str, Any]:
        values = values.astype(str) if values.dtype.kind in "OmM" else values
        if values.ndim == 1:
            return {name: values}
        targets = self._fit._target_names or range(values.shape[1])
        return {f"{name}[{each}]": values[:, at] for at, each in enumerate(targets)}


def _reader(
    name: str, wanted: ColumnEncoding, request: PredictOptions, usual: Notation
) -> ColumnReader:
    if wanted.kind == "date":
        return DateReader(name, request.date_format, usual=usual)
    if wanted.kind == "duration":
        return ColumnReader(name)
    known = [level for level in wanted.levels if level is not None]
    if wanted.kind == "number" or (known and not any(isinstance(each, str) for each in known)):
        return NumberReader(name, usual=usual)
    return LabelReader(name, known)


def _as_csv(frame: pl.DataFrame, has_header: bool) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def guarded(cells: pl.Series) -> pl.Series:
        if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
            return cells
        text = cells.cast(pl.String)
        runs = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
        return ("'" + text).zip_with(runs.fill_null(False), text)

    names = guarded(pl.Series(list(map(unescape_name, frame.columns))))
    frame = pl.DataFrame(
        [guarded(cells).alias(name) for cells, name in zip(frame, names, strict=True)]
    )
    blank = '""' if frame.width == 1 else ""  # most readers pass over an empty line
    try:
        return frame.write_csv(include_header=has_header, null_value=blank)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"cannot write the kept columns as CSV: {error}") from error
