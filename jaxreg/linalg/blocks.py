"""A block of X: some of its rows, as a linear operator."""

from abc import ABC, abstractmethod

import numpy as np
from numpy import ndarray

from jaxreg.linalg.factors import column_extremes, gram_matrix, product, quick_order

_SMALL = 2**15  # cells; up to here, a copy costs less than the calls that avoiding it takes


class Block(ABC):
    """Some rows of X, however they are stored.

    A new kind of block sets `shape` and provides the five abstract methods. The design calls
    `shifted` first, and makes its products with the result. `columns` is always an array of
    indices in rising order, or None for all the columns.
    """

    shape: tuple[int, int]

    @abstractmethod
    def matvec(self, w: ndarray) -> ndarray:
        """Return X @ w as a new float64 array. w is (columns, k)."""

    @abstractmethod
    def rmatvec(self, v: ndarray) -> ndarray:
        """Return Xᵀ @ v. v is (rows, k)."""

    @abstractmethod
    def gram(self, weights: ndarray | None = None, columns: ndarray | None = None) -> ndarray:
        """Return the Gram matrix XᵀWX of these columns. `weights` is (rows, 1)."""

    @abstractmethod
    def dense(self, columns: ndarray | None = None) -> ndarray:
        """Return these columns, less any shift, as a NumPy array that the caller must not change.

        It is asked for by samples, QR, extended precision, softmax's Hessian and robust errors.
        """

    @abstractmethod
    def shifted(self, shift: ndarray) -> "Block":
        """Return the block of X − shift, where `shift` has a number for each column.

        Its products must be as accurate as if the shift were subtracted first. Correcting them
        afterwards cancels, so that will do only for a column whose shift is within its spread.
        The result may take over this block's memory, so this block must not be used again.
        """

    # The rest have defaults, which a block can improve on.

    def squares(self, weights: ndarray) -> ndarray:
        """Return each column's sum of squares under each column of `weights`, as (columns, k)."""
        return product(weights.T, np.square(self.dense(), dtype=np.float64)).T

    def extremes(self) -> ndarray:
        """Return each column's least value in one row, and its greatest in another."""
        return column_extremes(self.dense().astype(np.float64, copy=False))

    def columns_to_shift(self, weights: ndarray) -> ndarray:
        """Return the columns that the design should shift, judging by these rows."""
        return np.arange(self.shape[1])

    def with_columns(self, columns: ndarray) -> "Block":
        """Return the block of these columns alone, for many products."""
        return DenseBlock(self.dense(columns))

    def sparse_part(self) -> "Block":
        """Return a block with the same sparse columns, and no promise about any others."""
        return self

    def prefers_dense(self, shift: ndarray, is_weighted: bool) -> bool:
        """Whether one product of a dense copy, with y beside it, beats `gram` and `rmatvec`."""
        return False


class DenseBlock(Block):
    """Rows in a NumPy array of any real dtype. With `is_copy`, the array may be overwritten."""

    def __init__(self, array: ndarray, is_copy: bool = False) -> None:
        self._array = array
        self._is_copy = is_copy
        self.shape = array.shape

    def matvec(self, w: ndarray) -> ndarray:
        return product(self._array, w)

    def rmatvec(self, v: ndarray) -> ndarray:
        return product(v.T, self._array).T

    def gram(self, weights: ndarray | None = None, columns: ndarray | None = None) -> ndarray:
        X = self.dense(columns)
        if weights is not None:
            X = np.multiply(np.sqrt(weights), X, order=quick_order(X))
        return gram_matrix(X)

    def dense(self, columns: ndarray | None = None) -> ndarray:
        if columns is None or len(columns) == self.shape[1]:
            return self._array
        return self._array[:, columns]

    def shifted(self, shift: ndarray) -> "DenseBlock":
        X = self._array
        if self._is_ready(shift):
            return self
        out = X if self._is_copy else np.empty(X.shape, order=quick_order(X))
        order = "K" if self._is_copy else quick_order(X)
        return DenseBlock(np.subtract(X, shift, out=out, order=order))

    def prefers_dense(self, shift: ndarray, is_weighted: bool) -> bool:
        if is_weighted:  # `gram` would make a copy anyway
            return True
        return not (self._is_copy or (self._array.size > _SMALL and self._is_ready(shift)))

    def _is_ready(self, shift: ndarray) -> bool:
        """Whether BLAS can take the array as it stands."""
        X = self._array
        return X.dtype == np.float64 and X.flags.forc and not np.count_nonzero(shift)


class InterceptBlock(Block):
    """A column of ones, and another block beside it. A Gram matrix must include the ones."""

    def __init__(self, terms: Block) -> None:
        self._terms = terms
        self.shape = terms.shape[0], terms.shape[1] + 1

    def matvec(self, w: ndarray) -> ndarray:
        result = self._terms.matvec(w[1:])
        result += w[0]
        return result

    def rmatvec(self, v: ndarray) -> ndarray:
        return np.concatenate([v.sum(axis=0, keepdims=True), self._terms.rmatvec(v)])

    def gram(self, weights: ndarray | None = None, columns: ndarray | None = None) -> ndarray:
        column = np.ones((self.shape[0], 1)) if weights is None else weights
        sums = np.append(column.sum(), self._terms.rmatvec(column))
        if columns is not None:
            sums = sums[columns]
            columns = columns[1:] - 1
        gram = np.empty((len(sums), len(sums)))
        gram[0] = gram[:, 0] = sums
        gram[1:, 1:] = self._terms.gram(weights, columns)
        return gram

    def dense(self, columns: ndarray | None = None) -> ndarray:
        if columns is not None and not (len(columns) and columns[0] == 0):
            return self._terms.dense(columns - 1)
        X = self._terms.dense(None if columns is None else columns[1:] - 1)
        result = np.empty((len(X), X.shape[1] + 1), order=quick_order(X))
        result[:, 0] = 1
        result[:, 1:] = X
        return result

    def squares(self, weights: ndarray) -> ndarray:
        return np.concatenate([weights.sum(axis=0, keepdims=True), self._terms.squares(weights)])

    def extremes(self) -> ndarray:
        return np.hstack([np.ones((2, 1)), self._terms.extremes()])

    def shifted(self, shift: ndarray) -> "InterceptBlock":
        return InterceptBlock(self._terms.shifted(shift[1:]))
