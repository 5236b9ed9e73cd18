"""Matrices that are made dense one block of rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

from jaxreg.caching import cached_property
from jaxreg.linalg.blocks import Block, DenseBlock
from jaxreg.linalg.sparse_blocks import SparseBlock
from jaxreg.parallel import block_ranges

Index: TypeAlias = slice | ndarray
_Places: TypeAlias = list[tuple[int, Index]]  # pairs of a piece's number and rows within it

_LEAST_SPARSE_CELLS = 2**16  # in a smaller X, SciPy's calls cost more than the zeros would


class LazyMatrix(ABC):
    """A matrix whose rows are built on demand, as a float64 array that the caller may change."""

    shape: tuple[int, int]
    is_compact = False  # whether it would take far more memory if it were all dense
    stored_per_row: float | None = None  # if its blocks are sparse, or hold factors as codes

    def __len__(self) -> int:
        return self.shape[0]

    @abstractmethod
    def __getitem__(self, rows: Index) -> ndarray: ...

    def block(self, rows: Index) -> Block:
        """Return these rows for a pass. A matrix with its own kind of block overrides this."""
        return DenseBlock(self[rows], is_copy=True)

    def numeric_part(self) -> "Matrix":
        """Return the columns that may hold NaN, which leaves out any indicators."""
        return self

    def indicators(self) -> ndarray:
        """Return whether each column is known to hold only 0 and 1."""
        return np.zeros(self.shape[1], bool)

    def take(self, numbers: ndarray) -> "LazyMatrix":
        """Return the matrix of these rows."""
        return SelectedRows(self, numbers)


Matrix: TypeAlias = ndarray | LazyMatrix


class SparseMatrix(LazyMatrix):
    """A SciPy matrix, as float64 CSR with no duplicate entries. One that is such is not copied."""

    is_compact = True

    def __init__(self, matrix: Any) -> None:
        from scipy import sparse  # which the caller has imported already

        given = matrix.reshape(-1, 1) if matrix.ndim == 1 else matrix
        self.matrix = sparse.csr_array(given.tocsr().astype(np.float64, copy=False))
        if not self.matrix.has_canonical_format:
            self.matrix = self.matrix.copy()
            self.matrix.sum_duplicates()
        self.shape = self.matrix.shape
        if self.shape[0] * self.shape[1] > _LEAST_SPARSE_CELLS:
            self.stored_per_row = max(self.matrix.nnz / len(self), 1.0)

    def __getitem__(self, rows: Index) -> ndarray:
        return self.matrix[rows].toarray()

    def block(self, rows: Index) -> Block:
        if not self.stored_per_row:
            return super().block(rows)
        if isinstance(rows, slice) and rows.step in (None, 1):
            return SparseBlock(self.matrix, *rows.indices(len(self))[:2])
        chosen = self.matrix[rows]
        return SparseBlock(chosen, 0, chosen.shape[0])

    def indicators(self) -> ndarray:
        return self._indicators

    @cached_property
    def _indicators(self) -> ndarray:
        result = np.ones(self.shape[1], bool)
        for part in block_ranges(self.matrix.nnz, 1):
            values = self.matrix.data[part.start : part.stop]
            columns = self.matrix.indices[part.start : part.stop]
            result[columns[(values != 1) & (values != 0)]] = False
        return result

    def take(self, numbers: ndarray) -> "SparseMatrix":
        part = SparseMatrix(self.matrix[numbers])
        part.stored_per_row = self.stored_per_row  # a design expects one kind of block
        return part

    def cells(self, test: Callable[[ndarray], ndarray]) -> tuple[ndarray, ndarray]:
        """Return the rows and the columns of the stored values that pass a test."""
        (places,) = np.nonzero(test(self.matrix.data))
        return self.matrix.indptr.searchsorted(places, "right") - 1, self.matrix.indices[places]


class SeparateColumns(LazyMatrix):
    """Columns that lie apart in memory, as a dataframe's do, each in one or more pieces.

    All the columns are cut at the same rows, so that a block of rows is gathered piece by piece.
    """

    def __init__(self, columns: Sequence[Sequence[ndarray]]) -> None:
        lengths = [tuple(map(len, pieces)) for pieces in columns]
        self._ends = np.unique(np.concatenate([np.cumsum(each) for each in set(lengths)]))
        aligned = tuple(np.diff(self._ends, prepend=0))
        self._columns = [
            pieces if own == aligned else np.split(join_pieces(pieces), self._ends[:-1])
            for pieces, own in zip(columns, lengths, strict=True)
        ]
        self.shape = int(self._ends[-1]), len(columns)

    def select(self, columns: ndarray) -> "SeparateColumns":
        return SeparateColumns([self._columns[at] for at in columns])

    def __getitem__(self, rows: Index) -> ndarray:
        def gather(places: _Places) -> ndarray:
            cells = [pieces[at][index] for pieces in self._columns for at, index in places]
            return np.concatenate(cells, dtype=np.float64).reshape(self.shape[1], -1).T

        return _gather_rows(self._ends, rows, gather)


class StackedRows(LazyMatrix):
    """One matrix below another."""

    def __init__(self, *parts: Matrix) -> None:
        self._parts = parts
        self._ends = np.cumsum([len(part) for part in parts])
        self.shape = int(self._ends[-1]), parts[0].shape[1]
        self.is_compact = any(map(is_compact, parts))

    def __getitem__(self, rows: Index) -> ndarray:
        def gather(places: _Places) -> ndarray:
            return np.vstack([self._parts[at][index] for at, index in places], dtype=np.float64)

        return _gather_rows(self._ends, rows, gather)


class SelectedRows(LazyMatrix):
    """The rows of a matrix that have these numbers."""

    def __init__(self, source: Matrix, numbers: ndarray) -> None:
        self._source = source
        self._numbers = numbers
        self.shape = len(numbers), source.shape[1]
        self.is_compact = is_compact(source)
        self.stored_per_row = stored_per_row(source)

    def __getitem__(self, rows: Index) -> ndarray:
        return self._source[self._numbers[rows]].astype(np.float64, copy=False)

    def block(self, rows: Index) -> Block:
        if isinstance(self._source, LazyMatrix):
            return self._source.block(self._numbers[rows])
        return super().block(rows)

    def indicators(self) -> ndarray:
        return find_indicators(self._source)


def find_indicators(X: Matrix) -> ndarray:
    return X.indicators() if isinstance(X, LazyMatrix) else np.zeros(X.shape[1], bool)


def stored_per_row(X: Matrix) -> float | None:
    return X.stored_per_row if isinstance(X, LazyMatrix) else None


def stack_rows(upper: Matrix, lower: Matrix) -> LazyMatrix:
    """Return one matrix below another, which is sparse if both are."""
    if isinstance(upper, SparseMatrix) and isinstance(lower, SparseMatrix):
        from scipy import sparse

        return SparseMatrix(sparse.vstack([upper.matrix, lower.matrix]))
    return StackedRows(upper, lower)


def rows_with_nan(X: Matrix) -> ndarray:
    """Return whether each row holds a NaN."""
    if isinstance(X, SparseMatrix):
        return np.bincount(X.cells(np.isnan)[0], minlength=len(X)) > 0
    if isinstance(X, LazyMatrix):
        X = X.numeric_part()
    result = np.zeros(len(X), bool)
    for part, block in blocks_of(X):
        result[part] = np.isnan(block).any(axis=1)
    return result


def is_compact(X: Matrix) -> bool:
    """Whether a dense copy would take far more of the host's memory than X does."""
    if isinstance(X, LazyMatrix):
        return X.is_compact
    return isinstance(X, np.memmap) or (isinstance(X.base, ndarray) and is_compact(X.base))


def join_pieces(pieces: Sequence[ndarray]) -> ndarray:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def blocks_of(X: Matrix, width: int = 0) -> Iterator[tuple[slice, ndarray]]:
    """Yield each block's slice and its rows. Blocks leave room to expand to `width` columns."""
    for numbers in block_ranges(len(X), max(X.shape[1], width)):
        part = slice(numbers.start, numbers.stop)
        yield part, X[part]


def _gather_rows(ends: ndarray, rows: Index, gather: Callable[[_Places], ndarray]) -> ndarray:
    """Find these rows among pieces that end at `ends`, and call `gather` with their places."""
    if len(ends) == 1:
        return gather([(0, rows)])
    if isinstance(rows, slice):
        start, stop, step = rows.indices(ends[-1])
        if step == 1 and start < stop:
            first, last = ends.searchsorted([start, stop - 1], "right").tolist()
            tops = [(at, int(ends[at - 1]) if at else 0) for at in range(first, last + 1)]
            return gather([(at, slice(max(start - top, 0), stop - top)) for at, top in tops])
        rows = np.arange(start, stop, step)
    if (rows[1:] < rows[:-1]).any():
        distinct, places = np.unique(rows, return_inverse=True)
        return _gather_rows(ends, distinct, gather)[places]
    cuts = np.append(0, rows.searchsorted(ends))
    starts = np.append(0, ends)
    holding = np.flatnonzero(np.diff(cuts)) if len(rows) else np.zeros(1, int)
    return gather([(at, rows[cuts[at] : cuts[at + 1]] - starts[at]) for at in holding.tolist()])
