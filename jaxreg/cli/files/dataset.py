"""The rows of a table that a fit can use, and a report on the rest."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxreg.cli.files.columns import any_of
from jaxreg.cli.files.header import unescaped
from jaxreg.cli.files.roles import CLASSIFIERS, Reading, Roles
from jaxreg.cli.files.tables import Chunk, Table
from jaxreg.cli.files.totals import Totals
from jaxreg.errors import InputError, listed
from jaxreg.text import Notation

_SURVEYED_ROWS = 100_000
_SURVEYED_CELLS = 2**24


class Batch(NamedTuple):
    X: Any
    y: Any
    weights: Any = None
    offset: Any = None

    def take(self, rows: Any) -> "Batch":
        return Batch(*(None if each is None else each[rows] for each in self))


class FileRows:
    """The first rows settle what each column is, and every later row must agree."""

    def __init__(self, patterns: Sequence[str], reading: Reading, loss: str = "squared") -> None:
        self.table = Table(
            patterns, [reading.target], reading.encoding, reading.decimal, others=reading.named
        )
        self.roles = Roles(self.table, reading, loss)
        self.missing, self._has_classes = reading.missing, loss in CLASSIFIERS
        self._later: Any = self.table.chunks(self.roles.as_text)
        self._first, rows = list[Chunk](), 0
        are_all = True
        for chunk in self._later:
            self._first.append(chunk)
            rows += len(chunk.frame)
            if rows >= min(_SURVEYED_ROWS, _SURVEYED_CELLS / len(self.table.names)):
                are_all = False
                break
        if not rows:
            raise InputError("the file has no rows of data")
        self.roles.settle(self._first, are_all)
        self.rows = rows * self.table.size // max(self._first[-1].done, 1)  # an estimate
        self.kept = self.dropped = 0
        self._gaps: Counter[str] = Counter()
        self._totals = Totals()

    def whole(self, advance: Callable[[int], None]) -> Batch:
        return joined(list(self.batches(advance)))

    def batches(self, advance: Callable[[int], None]) -> Iterator[Batch]:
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
        return list(map(unescaped, self.roles.categorical))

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

    def _read(self, chunk: Chunk) -> Batch:
        inputs = [reader.read(chunk) for reader in self.roles.inputs]
        others = {role: reader.read(chunk) for role, reader in self.roles.others.items()}
        self._totals.refuse(chunk, [*inputs, others["y"]])
        batch = Batch(pl.DataFrame(inputs) if inputs else None, **others)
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
            batch = Batch(
                *(each if each is None else each.filter(~is_incomplete) for each in batch)
            )
        X, y = batch[:2]
        self.kept += len(y)
        if X is not None:
            X.columns = list(map(unescaped, X.columns))
        if self._has_classes and y.dtype.is_float() and ((y % 1 == 0) & (y.abs() < 1e15)).all():
            y = y.cast(pl.Int64)
        return batch._replace(X=np.empty((len(y), 0)) if X is None else X, y=y)


def joined(batches: Sequence[Batch]) -> Batch:
    return Batch(*map(_joined, zip(*batches, strict=True)))


def _joined(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    if isinstance(parts[0], pl.Series):
        return _joined([each.to_frame() for each in parts]).to_series()
    return None if parts[0] is None else pl.concat(parts, how="vertical_relaxed", rechunk=False)
