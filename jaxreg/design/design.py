"""The design matrix Z = [1, X − shift, y − shift], built a block at a time."""

import math
from copy import copy
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import LARGEST_VALUE
from jaxreg.data.dataset import Chunk, Rows
from jaxreg.errors import InputError
from jaxreg.linalg.extended import TwoFloat, exact_sum
from jaxreg.linalg.factors import quick_order
from jaxreg.linalg.rank import column_noise
from jaxreg.model.penalties import Penalty, PenaltyWeights

LARGEST_FACTOR = 25_000  # the smaller of X's two sizes; its square in float64 is 5 GB

_SHIFT_BITS = 6  # the shift is rounded to about this many binary places below the spread
_FEW_ROWS = 32  # in sums this short, rounding errors have no room to build up


class Design:
    """Rows moved close to their mean, so that a large offset costs no digits.

    The solvers find θ with Z[:, :inputs] @ θ ≈ Z[:, inputs:]. Without an intercept there is no
    column of ones and no shift.
    """

    summary: Any = None  # the cross-products, if a pass has found them already
    _centred: "Design | None" = None

    def __init__(self, rows: Rows, intercept: bool, shift: ndarray | None = None) -> None:
        self.rows = rows
        self.lead = int(intercept)  # where the columns of X start
        terms = rows.terms.count
        self.inputs = self.lead + terms
        self.width = self.inputs + rows.y.shape[1]
        self.is_wide = rows.n_obs < self.inputs and rows.is_local
        if self.inputs == 0:
            raise InputError("X has no columns and intercept=False, which leaves nothing to fit")
        if min(rows.n_obs, terms) > LARGEST_FACTOR:
            raise InputError(
                f"there are {rows.n_obs:,} rows and {terms:,} terms; one of the two must number "
                f"{LARGEST_FACTOR:,} at most"
            )
        if not rows.is_local and terms > LARGEST_FACTOR:
            raise InputError(f"there are {terms:,} terms, and the limit here is {LARGEST_FACTOR:,}")
        if self.is_wide:
            rows.require_room_for_all()
        self.shift = np.zeros(self.width)
        if intercept:
            self.shift[1:] = (
                self._sample_mean(rows.sample(min(32 + terms, 256))) if shift is None else shift[1:]
            )

    def on(self, rows: Rows) -> "Design":
        """Other rows of the same terms, under the same shift."""
        other = copy(self)
        other.rows, other.is_wide = rows, rows.n_obs < self.inputs
        other.summary = other._centred = None
        return other

    @property
    def centred(self) -> "Design":
        """The design of the same rows with an intercept."""
        if self.lead:
            return self
        if self._centred is None:
            self._centred = Design(self.rows, intercept=True)
        return self._centred

    @centred.setter
    def centred(self, design: "Design") -> None:
        self._centred = design

    def suffices_for(self, estimate: Any) -> bool:
        """Whether a least-squares answer is as good as the rows themselves would give."""
        return True

    def in_full(self, why: str) -> "Design":
        """With passes that read the rows themselves, for this reason."""
        return self

    @property
    def is_plain(self) -> bool:
        """Whether the columns of X are those of Z as they stand, so that no copy is needed."""
        return self.rows.terms.features is None and not np.count_nonzero(self.shift[: self.inputs])

    def unweighted(self, block: Chunk) -> ndarray:
        """The block's rows of Z."""
        if self.rows.terms.needs_remainder:
            return self.exact(block).hi
        Z = self._assemble(block, self.shift)
        if block.offset is not None:
            Z[:, self.inputs :] -= block.offset
        return Z

    def weighted(self, block: Chunk) -> ndarray:
        """The block's rows of Z, each times the root of its weight."""
        Z = self.unweighted(block)
        if block.weights is not None:
            Z *= np.sqrt(block.weights)[:, None]
        return Z

    def exact(self, block: Chunk) -> TwoFloat:
        """The block's unweighted rows of Z, with nothing lost to rounding."""
        plain, terms = self._assemble(block, np.zeros(self.width)), slice(self.lead, self.inputs)
        Z = exact_sum(plain, -self.shift)
        if (remainder := self.rows.terms.remainder(block.X, plain[:, terms])) is not None:
            Z[:, terms] += remainder
        if block.offset is not None:
            Z[:, self.inputs :] -= block.offset.astype(np.float64)
        return Z

    def ridge(self, lam: float, unit: ndarray | None) -> ndarray:
        """Each input's λ, for a penalty on unit∘w."""
        ridge = np.zeros(self.inputs)
        ridge[self.lead :] = lam if unit is None else lam * unit**2
        return ridge

    def penalty_weights(self, penalty: Penalty | None, unit: ndarray | None) -> PenaltyWeights:
        """Each input's part of a penalty on unit∘w."""
        penalty_weights = PenaltyWeights(
            np.zeros(self.inputs), np.zeros(self.inputs), np.zeros(self.inputs, bool)
        )
        if penalty is not None:
            terms, unit = slice(self.lead, None), np.ones(1) if unit is None else unit
            l1, l2 = penalty.strengths(penalty_weights.l1[terms])
            penalty_weights.l1[terms], penalty_weights.l2[terms] = l1 * unit, l2 * unit**2
            penalty_weights.positive[terms] = penalty.positive
        return penalty_weights

    def about_mean(self, squares: ndarray, sums: ndarray) -> ndarray:
        """Weighted sums of squares about the mean, or about zero without an intercept."""
        if not self.lead:
            return squares
        return np.maximum(squares - sums * (sums / self.rows.total_weight), 0)

    def coefficients(self, theta: ndarray | TwoFloat) -> tuple[ndarray, ndarray]:
        """w (d, k) and b (k,) for the unshifted data, or those of each of a stack of θ."""
        x_shift, y_shift = self.shift[: self.inputs], self.shift[self.inputs :]
        if isinstance(theta, ndarray):
            b = y_shift - x_shift @ theta
            return theta[..., self.lead :, :], b + theta[..., 0, :] if self.lead else b
        moved = theta * -x_shift[:, None]
        terms = np.vstack(
            [moved.hi, moved.lo, theta.hi[: self.lead], theta.lo[: self.lead], y_shift]
        )
        return theta.hi[self.lead :], np.array([math.fsum(column) for column in terms.T.tolist()])

    def noise(self, norms: ndarray) -> ndarray:
        """The rank rule's noise in each input column, given its weighted norm in Z."""
        terms, root_weight = self.rows.terms, math.sqrt(self.rows.total_weight)
        rounding = np.hypot(norms, self.shift[: self.inputs] * root_weight)
        rounding[: self.lead] = 0
        rounding[self.lead :] *= terms.rounding
        if terms.features is not None:
            rounding[self.lead :] += terms.absolute_rounding * root_weight
        return column_noise(rounding, norms, min(self.inputs, self.rows.n_obs))

    def check_values(self, squares: ndarray) -> None:
        """Refuse NaN, infinity and extreme sizes, given each column's sum of squares in Z.

        The pass has computed those anyway, so good data is never read just to be checked.
        """
        size = np.hypot(np.sqrt(squares / self.rows.total_weight), self.shift)
        sizes = size.tolist()  # quicker than NumPy on the few columns of a small fit
        if not all(each <= LARGEST_VALUE for each in sizes):
            self.rows.reduce(self.rows.refuse_bad_values, lambda *_: None)
        if min(sizes) < 1 / LARGEST_VALUE:
            (tiny,) = np.nonzero(size < 1 / LARGEST_VALUE)
            used = self.rows.reduce(lambda b: self.unweighted(b)[:, tiny].any(axis=0), np.maximum)
            if used.any():
                column = tiny[used.argmax()]
                name = self.rows.terms.names[column - self.lead] if column < self.inputs else "y"
                raise InputError(
                    f"all of {name!r} is smaller than {1 / LARGEST_VALUE:g}; rescale it"
                )

    def _assemble(self, block: Chunk, shift: ndarray) -> ndarray:
        X = self.rows.terms.expand(block.X, block.numbers)
        lead, p, order = self.lead, self.inputs, quick_order(X)
        Z = np.empty((len(X), self.width), order=order)
        Z[:, :lead] = 1
        np.subtract(X, shift[lead:p], out=Z[:, lead:p], order=order)
        np.subtract(block.y, shift[p:], out=Z[:, p:], order=order)
        return Z

    def _sample_mean(self, sample: Chunk) -> ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            y = (
                sample.y
                if sample.offset is None
                else np.subtract(sample.y, sample.offset, dtype=float)
            )
            X = self.rows.terms.expand(sample.X, sample.numbers)
            rows, weights = np.concatenate([X, y], axis=1, dtype=np.float64), sample.weights
            # Taken about one row, the mean of a constant column is exactly that constant.
            origin = rows[0 if weights is None else weights.argmax()]
            moved = rows - origin

            def average(values: ndarray) -> ndarray:
                if weights is None:
                    return np.add.reduce(values) / len(values)
                return weights @ values / weights.sum()

            mean = origin + average(moved)
            if self.rows.n_obs <= _FEW_ROWS:
                return mean
            # Less a round number, counts and indicators have products that add up exactly.
            # Otherwise their rounding errors repeat from row to row, and do not average out.
            anchor = average(abs(moved)) * 2.0 ** (52 - _SHIFT_BITS)
            return (mean + anchor) - anchor
