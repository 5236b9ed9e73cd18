"""How the user's columns become numbers. A factor stays as integer codes wherever that pays."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy import ndarray

from jaxreg.caching import cached_property
from jaxreg.data.frames import Label, RawColumns
from jaxreg.data.matrices import (
    Index,
    LazyMatrix,
    Matrix,
    SeparateColumns,
    SparseMatrix,
    blocks_of,
    is_compact,
    join_pieces,
)
from jaxreg.errors import InputError, listed
from jaxreg.linalg.blocks import Block
from jaxreg.linalg.sparse_blocks import CategoricalBlock, Factor, PartlyDenseBlock
from jaxreg.parallel import block_ranges

Missing = Literal["raise", "drop", "mean"]

_CALL_COST = 4000  # nanoseconds for each NumPy call of a product, beside its work on the rows


@dataclass(frozen=True)
class ColumnEncoding:
    """How one column becomes numbers."""

    name: str
    kind: Literal["number", "date", "duration", "category"] = "number"
    levels: tuple[Any, ...] = ()  # None stands for a missing label
    has_reference: bool = True  # whether the first level goes without an indicator
    fill: float | None = None  # the mean that replaces a missing number

    @property
    def names(self) -> list[str]:
        if self.kind != "category":
            return [self.name]
        return [f"{self.name}[{_shown(level)}]" for level in self.levels[self.has_reference :]]


@dataclass(frozen=True)
class Encoding:
    """One `ColumnEncoding` for each of the user's columns."""

    inputs: tuple[ColumnEncoding, ...]
    missing: Missing

    @cached_property
    def widths(self) -> ndarray:
        """How many inputs each of the user's columns becomes."""
        return np.array([len(each.names) for each in self.inputs], int)

    @property
    def names(self) -> list[str]:
        return [name for each in self.inputs for name in each.names]

    @property
    def categorical(self) -> list[int]:
        return [at for at, each in enumerate(self.inputs) if each.kind == "category"]

    @property
    def is_indicator(self) -> ndarray:
        return np.array([each.kind == "category" for each in self.inputs], bool).repeat(self.widths)

    @property
    def notes(self) -> list[str]:
        """The lines that a summary needs to explain the coefficients."""
        references = [
            f"{each.name} = {_shown(each.levels[0])}"
            for each in self.inputs
            if each.levels and each.has_reference
        ]
        lines = {
            "Reference levels": references,
            "In days since 1970-01-01": [each.name for each in self.inputs if each.kind == "date"],
            "In days": [each.name for each in self.inputs if each.kind == "duration"],
        }
        return [f"{title}: {listed(items, str)}" for title, items in lines.items() if items]

    def apply(self, raw: RawColumns) -> Matrix:
        if self.missing != "mean" and all(each.kind == "number" for each in self.inputs):
            return raw.values
        return Encoded(raw, self)


class Encoded(LazyMatrix):
    """Raw columns with their gaps filled, and with indicators in place of their labels."""

    def __init__(self, raw: RawColumns, encoding: Encoding) -> None:
        self._raw = raw
        self._encoding = encoding
        n = len(raw.values)
        self.shape = n, int(encoding.widths.sum())
        self.is_compact = bool(encoding.categorical) or is_compact(raw.values)
        self._starts = np.cumsum(encoding.widths) - encoding.widths
        numeric = np.flatnonzero([each.kind != "category" for each in encoding.inputs])
        self._numeric_columns = self._starts[numeric]
        self._fills = np.array([encoding.inputs[at].fill for at in numeric], float)
        self._numbers = raw.values
        if encoding.categorical:
            assert isinstance(raw.values, SeparateColumns)
            self._numbers = raw.values.select(numeric) if len(numeric) else np.empty((n, 0))
        self._codes = {at: join_pieces(raw.non_numeric[at].pieces) for at in encoding.categorical}
        if self._codes and _are_codes_quicker(n, self.shape[1], len(self._codes), len(numeric)):
            self.stored_per_row = len(encoding.inputs)

    def __getitem__(self, rows: Index) -> ndarray:
        numbers, factors = self._read(rows)
        if not factors:
            return np.array(numbers, np.float64, order="F")
        return self._as_block(numbers, factors).dense()

    def block(self, rows: Index) -> Block:
        return self._as_block(*self._read(rows)) if self.stored_per_row else super().block(rows)

    def numeric_part(self) -> Matrix:
        return np.empty((len(self), 0)) if self._encoding.missing == "mean" else self._numbers

    def indicators(self) -> ndarray:
        return self._encoding.is_indicator

    def count_filled(self, weights: ndarray | None) -> int:
        """Count the gaps that get a column's mean, in the rows of positive weight."""
        if self._encoding.missing != "mean":
            return 0
        return int(count_nans(self._numbers, weights).sum())

    def _as_block(self, numbers: ndarray, factors: list[Factor]) -> Block:
        block = CategoricalBlock(factors, self.shape[1])
        return (
            PartlyDenseBlock(block, self._numeric_columns, numbers) if numbers.shape[1] else block
        )

    def _read(self, rows: Index) -> tuple[ndarray, list[Factor]]:
        numbers = self._numbers[rows]
        if self._encoding.missing == "mean":
            numbers = np.where(np.isnan(numbers), self._fills, numbers)
        factors = []
        for at, of_all_rows in self._indicators.items():
            width = int(self._encoding.widths[at])
            indicators = of_all_rows[rows]
            if indicators.min(initial=0) < 0:
                # A row with a NaN is dropped or refused anyway, whatever its labels are.
                is_unseen = (indicators < 0) & ~np.isnan(numbers).any(axis=1)
                if is_unseen.any():
                    self._refuse_unseen(at, self._codes[at][rows][is_unseen.argmax()])
                indicators = np.where(indicators < 0, width, indicators)
            factors.append(Factor(indicators, int(self._starts[at]), width))
        return numbers, factors

    @cached_property
    def _indicators(self) -> dict[int, ndarray]:
        return {at: self._indicator_of_each_row(at) for at in self._codes}

    def _indicator_of_each_row(self, at: int) -> ndarray:
        """Return each row's indicator, as `Factor` numbers them, or −1 for a new level."""
        column = self._encoding.inputs[at]
        first = int(column.has_reference)
        in_order = *column.levels[first:], *column.levels[:first]
        known = {level: place for place, level in enumerate(in_order)}
        places = [known.get(label, -1) for label in self._raw.non_numeric[at].labels]
        table = np.array(places, np.min_scalar_type(-1 - len(in_order)))
        codes = self._codes[at]
        result = np.empty(len(codes), table.dtype)
        for part in block_ranges(len(codes), 1):  # `take` widens its codes, so not all at once
            result[part.start : part.stop] = table.take(codes[part.start : part.stop])
        return result

    def _refuse_unseen(self, at: int, code: int) -> None:
        column, label = self._encoding.inputs[at], self._raw.non_numeric[at].labels[code]
        found = "a missing value" if label is None else repr(label)[:60]
        raise InputError(
            f"column {column.name!r} holds {found}, which the fit never saw; "
            f"its levels are {listed(column.levels)}"
        )


def _are_codes_quicker(n: int, columns: int, factors: int, numbers: int) -> bool:
    """Whether a Gram matrix is quicker from the codes than from a few dense rows at a time.

    It is not for few rows, or for many factors of few levels: each pair takes a count of its own.
    """
    counts = factors * (factors + 1) / 2 + factors * (numbers + 2)
    return counts * (2 * n + _CALL_COST) + 50 * _CALL_COST < n * columns * (2 + columns / 40)


def count_nans(values: Matrix, weights: ndarray | None) -> ndarray:
    """Count each column's NaNs, in the rows of positive weight."""
    if isinstance(values, SparseMatrix):
        rows, columns = values.cells(np.isnan)
        used = columns if weights is None else columns[weights[rows] > 0]
        return np.bincount(used, minlength=values.shape[1])
    counts = np.zeros(values.shape[1], int)
    for part, block in blocks_of(values):
        if weights is not None:
            block = block[weights[part] > 0]
        counts += np.isnan(block).sum(axis=0)
    return counts


def _shown(level: Label) -> str:
    return "(missing)" if level is None else str(level)
