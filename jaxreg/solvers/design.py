"""The design matrix Z = [1, X − shift, y − shift], built a block at a time."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.core import factor
from jaxreg.core.twofloat import TwoFloat, exact_sum
from jaxreg.data.arrays import rounding_of
from jaxreg.data.rows import LARGEST_VALUE, Block, Rows
from jaxreg.errors import InputError

LARGEST_FACTOR = 25_000  # the smaller of X's two sizes; its square in float64 is 5 GB

_SAMPLE_ROWS = 128


class Design:
    """Rows moved close to their mean, so that a large offset costs no digits.

    The solvers find θ with Z[:, :inputs] @ θ ≈ Z[:, inputs:]. Without an intercept there is no
    column of ones and no shift.
    """

    def __init__(self, rows: Rows, intercept: bool) -> None:
        self.rows = rows
        self.lead = int(intercept)  # where the columns of X start
        self.inputs = self.lead + rows.X.shape[1]
        self.width = self.inputs + rows.y.shape[1]
        self.is_wide = rows.n_obs < self.inputs
        if self.inputs == 0:
            raise InputError("X has no columns and intercept=False, which leaves nothing to fit")
        if min(rows.n_obs, rows.X.shape[1]) > LARGEST_FACTOR:
            raise InputError(
                f"X has shape {rows.X.shape}; either its rows or its columns must number "
                f"{LARGEST_FACTOR:,} at most"
            )
        self.shift = np.zeros(self.width)
        if intercept:
            self._centre_on(rows.sample(_SAMPLE_ROWS))

    def unweighted(self, block: Block) -> ndarray:
        """The block's rows of Z."""
        Z = self._assemble(block, self.shift)
        if block.offset is not None:
            Z[:, self.inputs :] -= block.offset
        return Z

    def weighted(self, block: Block) -> ndarray:
        """The block's rows of Z, each times the root of its weight."""
        Z = self.unweighted(block)
        if block.weights is not None:
            Z *= np.sqrt(block.weights)[:, None]
        return Z

    def exact(self, block: Block) -> TwoFloat:
        """The block's unweighted rows of Z, with nothing lost to rounding."""
        Z = exact_sum(self._assemble(block, np.zeros(self.width)), -self.shift)
        if block.offset is not None:
            y = Z[:, self.inputs :] - block.offset.astype(np.float64)
            Z.hi[:, self.inputs :], Z.lo[:, self.inputs :] = y.hi, y.lo
        return Z

    def coefficients(self, theta: ndarray | TwoFloat) -> tuple[ndarray, ndarray]:
        """w (d, k) and b (k,) for the unshifted data."""
        x_shift, y_shift = self.shift[: self.inputs], self.shift[self.inputs :]
        if isinstance(theta, ndarray):
            return theta[self.lead :], theta[: self.lead].sum(axis=0) + y_shift - x_shift @ theta
        moved = theta * -x_shift[:, None]
        terms = np.vstack(
            [moved.hi, moved.lo, theta.hi[: self.lead], theta.lo[: self.lead], y_shift]
        )
        return theta.hi[self.lead :], np.array([math.fsum(column) for column in terms.T.tolist()])

    def noise(self, norms: ndarray) -> ndarray:
        """The rank rule's noise in each input column, given its weighted norm in Z."""
        raw = np.hypot(norms, self.shift[: self.inputs] * math.sqrt(self.rows.total_weight))
        raw[: self.lead] = 0
        size = min(self.inputs, self.rows.n_obs)
        return factor.column_noise(raw, norms, rounding_of(self.rows.X.dtype), size)

    def check_values(self, squares: ndarray) -> None:
        """Refuse NaN, infinity and extreme sizes, given each column's sum of squares in Z.

        The pass has computed those anyway, so good data is never read just to be checked.
        """
        size = np.hypot(np.sqrt(squares / self.rows.total_weight), self.shift)
        if not size.max() <= LARGEST_VALUE:
            self.rows.reduce(Block.refuse_bad_values, lambda *_: None)
        if size.min() < 1 / LARGEST_VALUE:
            (tiny,) = np.nonzero(size < 1 / LARGEST_VALUE)
            used = self.rows.reduce(lambda b: self.unweighted(b)[:, tiny].any(axis=0), np.maximum)
            if used.any():
                column = tiny[used.argmax()]
                name = f"column {column - self.lead} of X" if column < self.inputs else "y"
                raise InputError(f"{name} is smaller than {1 / LARGEST_VALUE:g}; rescale it")

    def _assemble(self, block: Block, shift: ndarray) -> ndarray:
        # Follow X's memory order, except that NumPy is slow on very short rows.
        by_column = block.X.strides[0] < block.X.strides[1] or self.inputs < 16
        Z = np.empty((len(block.X), self.width), order="F" if by_column else "C")
        lead, p = self.lead, self.inputs
        Z[:, :lead] = 1
        np.subtract(block.X, shift[lead:p], out=Z[:, lead:p])
        np.subtract(block.y, shift[p:], out=Z[:, p:])
        return Z

    def _centre_on(self, sample: Block) -> None:
        with np.errstate(invalid="ignore", over="ignore"):
            Z = self.unweighted(sample)
            weights = np.ones(len(Z)) if sample.weights is None else sample.weights
            # Taken about one row, the mean of a constant column is exactly that constant.
            origin = Z[weights.argmax()]
            self.shift[1:] = (origin + weights @ (Z - origin) / weights.sum())[1:]


class Estimate(NamedTuple):
    """What a solver found."""

    w: ndarray  # (d, k)
    b: ndarray  # (k,)
    rank: int | None
    converged: bool = True
    history: ndarray | None = None
