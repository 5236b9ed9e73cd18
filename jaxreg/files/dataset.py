"""The rows of a table that a fit can use, and a report on the rest."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxreg.errors import InputError, listed
from jaxreg.files.columns import Labels, any_of
from jaxreg.files.roles import INDEX_NAME, Reading, Roles
from jaxreg.files.tables import Chunk, Table

_SURVEYED_ROWS = 100_000
_SURVEYED_CELLS = 2**24
_TOTAL = r"(?i)^\s*((grand |sub)?totals?|sum|all):?\s*$"


class Batch(NamedTuple):
    X: Any
    y: Any
    weights: Any = None
    offset: Any = None

    def take(self, rows: Any) -> "Batch":
        return Batch(*(None if each is None else each[rows] for each in self))


class Dataset:
    """The first rows settle what each column is, and every later row must agree."""

    def __init__(self, patterns: Sequence[str], reading: Reading, has_classes: bool) -> None:
        self.table = Table(patterns, [reading.target], reading.encoding, reading.decimal)
        self.roles = Roles(self.table.names, reading, has_classes)
        self._missing, self._has_classes = reading.missing, has_classes
        self._later, self._first, rows = self.table.chunks(self.roles.as_text), [], 0
        for chunk in self._later:
            self._first.append(chunk)
            rows += len(chunk.frame)
            if rows >= min(_SURVEYED_ROWS, _SURVEYED_CELLS / len(self.table.names)):
                break
        if not rows:
            raise InputError("the file has no rows of data")
        self.roles.settle(self._first)
        self.kept = self.dropped = 0
        self._gaps: Counter[str] = Counter()
        self._sum = 0.0

    def whole(self, advance: Callable[[int], None]) -> Batch:
        """`advance` is told the bytes that have been read."""
        X, y, *rest = map(_joined, zip(*self.batches(advance), strict=True))
        if self._has_classes and y.dtype.is_float() and (y % 1 == 0).all() and y.abs().max() < 1e15:
            y = y.cast(pl.Int64)
        return Batch(np.empty((len(y), 0)) if X is None else X, y, *rest)

    def batches(self, advance: Callable[[int], None]) -> Iterator[Batch]:
        for chunk in chain(self._first, self._later):
            yield self._read(chunk)
            advance(chunk.done)
        if not self.kept + self.dropped:
            raise InputError("the file has no rows of data")
        if self.dropped > (0 if self._missing == "raise" else self.kept):
            raise InputError(
                f"{self._share} have missing values, in {self._places}; fill them, leave those "
                "columns out with --exclude, or fill the inputs' gaps with --missing mean"
            )

    @property
    def notes(self) -> list[str]:
        notes = list(self.roles.notes)
        if self.dropped:
            notes.append(f"Dropped {self._share} for missing values in {self._places}.")
        for reader in [*self.roles.inputs, self.roles.others["y"]]:
            if isinstance(reader, Labels) and reader.merged:
                pairs = [f"{label!r} as {usual!r}" for label, usual in reader.merged.items()]
                notes.append(f"In {reader.name!r}, read {listed(pairs, str, most=5)}.")
        return notes

    @property
    def _share(self) -> str:
        return f"{self.dropped:,} of {self.kept + self.dropped:,} rows"

    @property
    def _places(self) -> str:
        return listed([f"{name!r} ({count:,})" for name, count in self._gaps.most_common()], str)

    def _read(self, chunk: Chunk) -> Batch:
        inputs = [reader.read(chunk) for reader in self.roles.inputs]
        others = {role: reader.read(chunk) for role, reader in self.roles.others.items()}
        self._refuse_totals(chunk, others["y"])
        batch = Batch(pl.DataFrame(inputs) if inputs else None, **others)
        needed = [
            each
            for each in inputs
            if self._missing != "mean" and each.name not in self.roles.categorical
        ]
        if gaps := {e.name: e.is_null() for e in [*needed, *others.values()] if e.has_nulls()}:
            is_incomplete = any_of(list(gaps.values()))
            is_filled = any_of([each.is_not_null() for each in [*inputs, *others.values()]])
            self._gaps += Counter(
                {name: int((gap & is_filled).sum()) for name, gap in gaps.items()}
            )
            self.dropped += int((is_incomplete & is_filled).sum())
            batch = Batch(
                *(each if each is None else each.filter(~is_incomplete) for each in batch)
            )
        self.kept += len(batch.y)
        return batch

    def _refuse_totals(self, chunk: Chunk, y: pl.Series) -> None:
        """Refuse a row labelled as a total, in the index or where it adds the others up."""
        text, labels = chunk.frame.select(pl.col(pl.String)), []
        if INDEX_NAME.fullmatch(first := self.table.names[0]) and first in text:
            labels.append(text[first])
        if y.dtype.is_numeric() and y.count():
            self._sum = self._sum * bool(chunk.start) + float(y.sum())
            at = y.is_not_null().arg_true()[-1]
            if chunk.start + at > 1 and abs(self._sum - 2 * y[at]) <= 0.01 * abs(y[at]):
                labels += text[at].get_columns() if text.width else []
        for cells in labels:
            for label in cells.filter(cells.str.contains(_TOTAL)):
                raise InputError(f"the row labelled {label!r} sums up others; remove it")


def _joined(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], pl.Series):
        return _joined([each.to_frame() for each in parts]).to_series()
    return None if parts[0] is None else pl.concat(parts, how="vertical_relaxed", rechunk=False)
