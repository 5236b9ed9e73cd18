"""Blocks that are mostly zero: compressed sparse rows, and factors held as integer codes.

Such a column is never shifted, since the intercept takes up a mean that is within its spread. The
few columns that lie further from zero are nearly full anyway, and are held as dense ones.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.caching import cached_property
from jaxreg.linalg.blocks import Block
from jaxreg.linalg.extended import power_of_two_above, round_to_grid
from jaxreg.linalg.factors import column_extremes, gram_matrix, product

_FAR_FROM_ZERO = 0.9  # of a column's mean square that is due to its mean; the mean is then 3 sd
_DENSE_ENOUGH = 0.08  # from this share of stored values, a dense Gram product is the quicker
_SHORT_SUM = 4096  # rows; fewer round little in any order
_ROWS_PER_CELL = 8  # at least, where factors are taken together
_DENSE_CELLS = 2**18  # that such a product makes at once


def accurate_rmatvec(block: Block, v: ndarray) -> ndarray:
    """Return Xᵀ @ v for a mostly zero block, even if v keeps one sign over long runs of rows.

    Residuals do so when the rows are sorted by y. Such a block adds up its rows in turn, so its
    running sums then grow large, and their rounding with them. The leading bits of v add up
    exactly in a column of indicators or counts, and the rest are too small for rounding to matter.
    """
    n = len(v)
    if n < _SHORT_SUM:
        return block.rmatvec(v)
    run_sums = np.add.reduceat(v, np.arange(0, n, n // 8))
    if not abs(run_sums).max() > 3 * math.sqrt(np.vdot(v, v)):  # which chance alone would explain
        return block.rmatvec(v)
    # The bits that are left free make room for a sum of n values, each times a count of up to 64.
    leading = round_to_grid(v, power_of_two_above(v), 52 - (64 * n).bit_length())
    return block.rmatvec(leading) + block.rmatvec(v - leading)


class _MostlyZeroBlock(Block):
    def shifted(self, shift: ndarray) -> Block:
        if not np.count_nonzero(shift):
            return self
        (columns,) = np.nonzero(shift)
        return PartlyDenseBlock(self, columns, self.dense(columns) - shift[columns])

    def columns_to_shift(self, weights: ndarray) -> ndarray:
        sums, squares = self.rmatvec(weights)[:, 0], self.squares(weights)[:, 0]
        return np.flatnonzero(sums * (sums / weights.sum()) > _FAR_FROM_ZERO * squares)


class SparseBlock(_MostlyZeroBlock):
    """Rows `start` to `stop` of a float64 CSR array with no duplicate entries. None is copied."""

    def __init__(self, matrix: Any, start: int, stop: int) -> None:
        first, end = matrix.indptr[start], matrix.indptr[stop]
        self._data = matrix.data[first:end]
        self._indices = matrix.indices[first:end]
        self._starts = matrix.indptr[start : stop + 1] - first
        self.shape = stop - start, matrix.shape[1]

    @cached_property
    def _rows(self) -> Any:
        return self._wrap(self._data)

    @cached_property
    def _columns(self) -> Any:
        return self._wrap(self._data, is_transposed=True)

    def matvec(self, w: ndarray) -> ndarray:
        return self._rows @ w

    def rmatvec(self, v: ndarray) -> ndarray:
        return self._columns @ v

    def squares(self, weights: ndarray) -> ndarray:
        return self._wrap(self._data**2, is_transposed=True) @ weights

    def gram(self, weights: ndarray | None = None, columns: ndarray | None = None) -> ndarray:
        X = weighted = self._take(columns)
        if weights is not None:  # their roots would be rounded, which the exact Gram matrix forbids
            weighted = X.copy()
            weighted.data *= np.repeat(weights[:, 0], np.diff(X.indptr))
        n, d = X.shape
        if X.nnz <= _DENSE_ENOUGH * n * d:
            return (X.T @ weighted).toarray()
        gram, size = np.zeros((d, d)), max(_DENSE_CELLS // d, d)
        for at in range(0, n, size):
            part = X[at : at + size].toarray()
            gram += (
                gram_matrix(part) if weights is None else part.T @ (weights[at : at + size] * part)
            )
        return gram

    def dense(self, columns: ndarray | None = None) -> ndarray:
        return self._take(columns).toarray()

    def extremes(self) -> ndarray:
        n, d = self.shape
        has_zero = np.bincount(self._indices, minlength=d) < n
        least, greatest = result = np.where(has_zero, 0, [[np.inf], [-np.inf]])
        np.minimum.at(least, self._indices, self._data)
        np.maximum.at(greatest, self._indices, self._data)
        return result

    def with_columns(self, columns: ndarray) -> Block:
        return SparseBlock(self._take(columns), 0, self.shape[0])

    def _take(self, columns: ndarray | None) -> Any:
        is_all = columns is None or len(columns) == self.shape[1]
        return self._rows if is_all else self._rows[:, columns]

    def _wrap(self, data: ndarray, is_transposed: bool = False) -> Any:
        """Return a SciPy array of these values. Its own constructor would copy views."""
        from scipy import sparse  # which the caller, who holds such a matrix, has imported

        result = (
            sparse.csc_array(self.shape[::-1]) if is_transposed else sparse.csr_array(self.shape)
        )
        result.data, result.indices, result.indptr = data, self._indices, self._starts
        return result


class Factor(NamedTuple):
    """A categorical column, which stands for `width` indicators from the column `start` on."""

    codes: ndarray  # each row's indicator, or `width` for the reference level, which has none
    start: int
    width: int

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.width)

    def sums(self, values: ndarray | None) -> ndarray:
        """Add up a value for each row, or else count the rows, within each indicator."""
        return np.bincount(self.codes, values, self.width + 1)[:-1]


class _Cells(NamedTuple):
    """Some factors as one, with a level for each combination of theirs. Such a level is a cell."""

    codes: ndarray  # each row's cell
    of_rows: list[Factor]
    of_cells: list[Factor]  # the same factors, with a code for each cell

    @staticmethod
    def of(factors: list[Factor]) -> "_Cells":
        codes: ndarray = factors[0].codes.astype(np.int32 if len(factors) > 1 else np.intp)
        for factor in factors[1:]:
            codes *= factor.width + 1
            codes += factor.codes
        levels = _levels_of_cells(tuple(each.width + 1 for each in factors))
        of_cells = [each._replace(codes=own) for each, own in zip(factors, levels, strict=True)]
        return _Cells(codes.astype(np.intp, copy=False), factors, of_cells)

    def sums(self, values: ndarray | None) -> ndarray:
        return np.bincount(self.codes, values, len(self.of_cells[0].codes)).astype(
            float, copy=False
        )


@lru_cache(16)
def _levels_of_cells(sizes: tuple[int, ...]) -> ndarray:
    return np.indices(sizes).reshape(len(sizes), -1)


class CategoricalBlock(_MostlyZeroBlock):
    """The indicators of some factors, which are never made. Any other column is zero."""

    def __init__(self, factors: Sequence[Factor], n_columns: int) -> None:
        self._factors = factors
        self.shape = len(factors[0].codes), n_columns

    @cached_property
    def _groups(self) -> list[_Cells]:
        """The factors in groups of few cells, so that one sweep of the rows serves a group."""
        groups: list[list[Factor]] = []
        for factor in sorted(self._factors, key=lambda each: -each.width):
            for group in groups:
                cells = math.prod(each.width + 1 for each in [*group, factor])
                if cells * _ROWS_PER_CELL <= self.shape[0]:
                    group.append(factor)
                    break
            else:
                groups.append([factor])
        return [_Cells.of(group) for group in groups]

    def matvec(self, w: ndarray) -> ndarray:
        result = np.zeros((self.shape[0], w.shape[1]))
        reference = np.zeros((1, w.shape[1]))
        for cells in self._groups:
            effects = np.zeros((len(cells.of_cells[0].codes), w.shape[1]))
            for factor in cells.of_cells:
                effects += np.concatenate([w[factor.columns], reference]).take(factor.codes, axis=0)
            result += effects.take(cells.codes, axis=0)
        return result

    def rmatvec(self, v: ndarray) -> ndarray:
        result = np.zeros((self.shape[1], v.shape[1]))
        for at, values in enumerate(np.ascontiguousarray(v.T)):
            for cells in self._groups:
                sums = cells.sums(values)
                for factor in cells.of_cells:
                    result[factor.columns, at] = factor.sums(sums)
        return result

    def squares(self, weights: ndarray) -> ndarray:
        return self.rmatvec(weights)

    def gram(self, weights: ndarray | None = None, columns: ndarray | None = None) -> ndarray:
        values = None if weights is None else np.ascontiguousarray(weights[:, 0])
        gram = np.zeros((self.shape[1], self.shape[1]))

        def cross_tabulate(a: Factor, b: Factor, values: ndarray | None) -> None:
            pairs = np.multiply(a.codes, b.width + 1, dtype=np.intp)
            pairs += b.codes
            table = np.bincount(pairs, values, (a.width + 1) * (b.width + 1))
            gram[a.columns, b.columns] = table.reshape(a.width + 1, -1)[:-1, :-1]
            gram[b.columns, a.columns] = gram[a.columns, b.columns].T

        for cells in self._groups:
            sums = cells.sums(values)
            for factor in cells.of_cells:
                np.fill_diagonal(gram[factor.columns, factor.columns], factor.sums(sums))
            for a, b in itertools.combinations(cells.of_cells, 2):
                cross_tabulate(a, b, sums)
        for first, second in itertools.combinations(self._groups, 2):
            for a, b in itertools.product(first.of_rows, second.of_rows):
                cross_tabulate(a, b, values)
        if columns is None or len(columns) == len(gram):
            return gram
        return gram[np.ix_(columns, columns)]

    def dense(self, columns: ndarray | None = None) -> ndarray:
        n, d = self.shape
        columns = np.arange(d) if columns is None else columns
        places = np.full(d, -1)
        places[columns] = np.arange(len(columns))
        result = np.zeros((n, len(columns)), order="F")
        for factor in self._factors:
            if (places[factor.columns] >= 0).any():
                place = np.append(places[factor.columns], -1).take(factor.codes)
                (rows,) = np.nonzero(place >= 0)
                result[rows, place[rows]] = 1
        return result

    def extremes(self) -> ndarray:
        n = self.shape[0]
        if not n:
            return super().extremes()
        counts = self.rmatvec(np.ones((n, 1)))[:, 0]
        return np.array([counts == n, counts > 0], float)

    def with_columns(self, columns: ndarray) -> Block:
        factors = []
        for factor in self._factors:
            start, stop = columns.searchsorted([factor.start, factor.start + factor.width]).tolist()
            new_codes = np.full(factor.width + 1, stop - start)
            new_codes[columns[start:stop] - factor.start] = np.arange(stop - start)
            factors.append(Factor(new_codes.take(factor.codes), start, stop - start))
        return CategoricalBlock(factors, len(columns))


class PartlyDenseBlock(Block):
    """A mostly zero block, with dense `values` in place of some of its `columns`."""

    def __init__(self, rest: Block, columns: ndarray, values: ndarray) -> None:
        self._rest = rest
        self._columns = columns
        self._values = values
        self.shape = rest.shape

    def matvec(self, w: ndarray) -> ndarray:
        others = w.copy()
        others[self._columns] = 0
        result = self._rest.matvec(others)
        result += product(self._values, w[self._columns])
        return result

    def rmatvec(self, v: ndarray) -> ndarray:
        result = self._rest.rmatvec(v)
        result[self._columns] = product(v.T, self._values).T
        return result

    def squares(self, weights: ndarray) -> ndarray:
        result = self._rest.squares(weights)
        result[self._columns] = product(weights.T, self._values**2).T
        return result

    def gram(self, weights: ndarray | None = None, columns: ndarray | None = None) -> ndarray:
        gram = self._rest.gram(weights, columns)
        places, values = self._among(columns)
        cross = self.rmatvec(values if weights is None else weights * values)
        gram[:, places] = cross if columns is None else cross[columns]
        gram[places] = gram[:, places].T
        return gram

    def dense(self, columns: ndarray | None = None) -> ndarray:
        places, values = self._among(columns)
        if columns is not None and len(places) == len(columns):
            return values
        result = self._rest.dense(columns)
        result[:, places] = values
        return result

    def extremes(self) -> ndarray:
        result = self._rest.extremes()
        result[:, self._columns] = column_extremes(self._values)
        return result

    def shifted(self, shift: ndarray) -> Block:
        if not np.count_nonzero(shift):
            return self
        if np.count_nonzero(shift) == np.count_nonzero(shift[self._columns]):
            return PartlyDenseBlock(self._rest, self._columns, self._values - shift[self._columns])
        columns = np.union1d(self._columns, np.flatnonzero(shift))
        return PartlyDenseBlock(self._rest, columns, self.dense(columns) - shift[columns])

    def columns_to_shift(self, weights: ndarray) -> ndarray:
        return np.union1d(self._columns, self._rest.columns_to_shift(weights))

    def with_columns(self, columns: ndarray) -> Block:
        places, values = self._among(columns)
        rest = self._rest.with_columns(columns)
        return PartlyDenseBlock(rest, places, values) if len(places) else rest

    def sparse_part(self) -> Block:
        return self._rest

    def _among(self, columns: ndarray | None) -> tuple[ndarray, ndarray]:
        """Return where the dense columns stand among these, and the values of those that do."""
        if columns is None or len(columns) == self.shape[1]:
            return self._columns, self._values
        is_wanted = np.isin(self._columns, columns)
        return columns.searchsorted(self._columns[is_wanted]), self._values[:, is_wanted]
