"""What a solver takes, and what it hands back. A `Fit` keeps no reference to the rows."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.design.design import MOST_UNPENALISED, Design
from jaxreg.design.penalty import penalty_weights
from jaxreg.errors import InputError
from jaxreg.linalg.extended import SlicedMatrix, TwoFloat
from jaxreg.linalg.factors import Dependence
from jaxreg.model.losses import SQUARED, Loss
from jaxreg.model.penalties import Penalty, PenaltyWeights

_SMALL_CELLS = 2**20  # a wide X up to this size is made dense
_QUICK_GRAM = 5e7  # nanoseconds
_LARGEST_SHARED_GRAM = 4096  # columns
_CANCELLATION = 1e6  # of x·w's terms against y's spread; beyond it, predictions use two floats


class Problem(NamedTuple):
    """Minimise the weighted mean loss of the design's predictions plus the penalty, per target."""

    design: Design
    loss: Loss
    penalty: PenaltyWeights

    @staticmethod
    def of(design: Design, loss: Loss, penalty: Penalty | None) -> "Problem":
        weights = penalty_weights(design, penalty)
        if weights.proximal is not None:
            name = type(penalty).__name__
            if not loss.is_smooth:
                raise InputError(f"{name} needs a smooth loss; use Huber with a small delta")
            if design.n_targets > 1 and not (loss.is_quadratic or loss.is_joint):
                raise InputError(f"{name} takes several targets only under squared loss")
        return Problem(design, loss, weights)

    def stays_sparse(self, is_path: bool = False) -> bool:
        """Whether X is sparse, and Newton's method does better without its Gram matrix.

        That takes a penalty on nearly every column, since the rank rule needs the Gram matrix.
        """
        design, loss, penalty = self
        n, d, stored = design.dataset.n_obs, design.n_params, design.dataset.stored_per_row
        if not stored or design.has_statistics or not loss.is_smooth:
            return False
        if penalty.proximal is not None and design.n_targets > 1 and not loss.is_joint:
            return False
        unpenalised = d - np.count_nonzero(penalty.penalised)
        if unpenalised > MOST_UNPENALISED or unpenalised == d:
            return False
        if design.is_wide:
            return n * d > _SMALL_CELLS
        if loss.is_quadratic and (is_path or not penalty.is_smooth):  # these gain most from one
            return d > _LARGEST_SHARED_GRAM
        return loss.is_likelihood or not _gram_is_quicker(n, d, stored)

    def times(self, lam: float) -> "Problem":
        """Return the problem with its penalty multiplied by λ."""
        return self._replace(penalty=self.penalty.times(lam))

    @property
    def is_ridge(self) -> bool:
        """Whether the cost is quadratic, as that of least squares is too."""
        return self.loss.is_quadratic and self.penalty.is_smooth


def _gram_is_quicker(n: int, d: int, stored_per_row: float) -> bool:
    """Compare, about in nanoseconds, a sparse Gram matrix and its factor with 40 products."""
    gram = 2 * n * stored_per_row**2 + d**3 / 30
    return gram <= max(_QUICK_GRAM, 40 * n * (2 * stored_per_row + 10))


class CovarianceFactor(NamedTuple):
    """How well the rows determine θ. It is in the terms of the design, and under its shift."""

    inverse_factor: ndarray  # B, with BBᵀ the inverse Hessian on the directions that count
    theta: ndarray
    shift: ndarray
    # Each column's sum of squares, about its mean if there is an intercept. Zeros for a likelihood.
    centred_squares: ndarray
    dependence: Dependence | None
    floor: ndarray | None  # ridge + noise² for each column, if a ridge has hidden the rank

    def evident_rank(self) -> int | None:
        """Return the factor's width, if every direction still stands out without the ridge."""
        B = self.inverse_factor
        if self.floor is not None:
            ridge_share = np.linalg.eigvalsh(B.T @ (self.floor[:, None] * B)).max(initial=0)
            if ridge_share > 1 - 1e-4:
                return None
        return B.shape[1]


class ShiftedModel(NamedTuple):
    """The model as ŷ = level + (x − x_shift)·w in two floats, for when x·w + b would cancel."""

    x_shift: ndarray
    w: TwoFloat
    level: TwoFloat

    @staticmethod
    def if_needed(
        design: Design, solution: ndarray | TwoFloat, column_norms: ndarray, y_norms: ndarray
    ) -> "ShiftedModel | None":
        """Return the model if the terms of x·w + b dwarf the norms of what they predict."""
        p, dataset = design.n_params, design.dataset
        theta = solution if isinstance(solution, ndarray) else solution.hi
        sizes = np.abs(design.shift[:p]) * math.sqrt(dataset.total_weight) + column_norms
        if not (dataset.schema.is_centred or any(sizes @ np.abs(theta) > _CANCELLATION * y_norms)):
            return None
        exact = TwoFloat.of(solution) if isinstance(solution, ndarray) else solution
        level = TwoFloat.of(design.shift[p:])
        if design.has_intercept:
            level = design.intercept_part(exact)[0] + design.shift[p:]
        return ShiftedModel(design.term_part(design.shift), design.term_part(exact), level)

    def coefficients(self) -> TwoFloat:
        """Return b in the first row, and w below it."""
        shift = SlicedMatrix(TwoFloat.of(self.x_shift[None]), extra_bits=53)
        b = self.level - shift.matvec(self.w)
        return TwoFloat(np.vstack([b.hi, self.w.hi]), np.vstack([b.lo, self.w.lo]))


class LikelihoodSums(NamedTuple):
    """The log-likelihood and the deviance: weighted sums over the rows, one for each target."""

    log: ndarray
    deviance: ndarray
    pearson: ndarray | None = None  # χ²; a model that was saved by release 0.3.0 lacks it
    n_scales: int = 0  # parameters of the family that were estimated, which AIC counts


class Separation(NamedTuple):
    """What the columns predict perfectly, so that some coefficients have no finite estimate."""

    n_rows: ndarray  # for each target; under softmax, one count
    terms: ndarray  # (parameters, targets), a mask of those coefficients


class Estimate(NamedTuple):
    """The coefficients, with whatever statistics the solver has come by."""

    w: ndarray  # (d, k)
    b: ndarray  # (k,)
    rank: int | None
    rss: ndarray  # (k,) residual sums of squares; NaN unless the loss is squared
    tss: ndarray  # (k,) the targets' sums of squares, about their means if there is an intercept
    covariance_factor: CovarianceFactor | None = None
    converged: bool = True
    history: ndarray | None = None
    shifted_model: ShiftedModel | None = None
    loss: Loss = SQUARED  # with any scale that was estimated
    likelihood: LikelihoodSums | None = None
    separation: Separation | None = None
    remaining: Design | None = None  # the rows that are not separated; `Inference` lets go of it
    run: Any = None  # gradient descent's record, which only the layers above can read
