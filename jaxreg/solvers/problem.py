"""What the solvers hand back. None of it refers to the rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.design.refinement import Dependence
from jaxreg.linalg.extended import SlicedMatrix, TwoFloat
from jaxreg.model.losses import SQUARED, Loss


class CovarianceFactor(NamedTuple):
    """How well the rows determine θ, in the design's shifted coordinates."""

    inverse_factor: ndarray  # B, with BBᵀ the inverse of ZᵀWZ + ridge on the directions that count
    theta: ndarray
    shift: ndarray
    spread: ndarray  # each input's weighted sum of squares, about its mean if there is an intercept
    dependence: Dependence | None
    floor: ndarray | None  # ridge + noise² for each input, where the rank was left open

    def evident_rank(self) -> int | None:
        """The inverse factor's width, if every direction still stands out without the ridge."""
        B = self.inverse_factor
        if self.floor is not None:
            ridge_share = np.linalg.eigvalsh(B.T @ (self.floor[:, None] * B)).max(initial=0)
            if ridge_share > 1 - 1e-4:
                return None
        return B.shape[1]


class ShiftedModel(NamedTuple):
    """The model as ŷ = level + (x − x_shift)·w, for when x·w + b would cancel."""

    x_shift: ndarray
    w: TwoFloat
    level: TwoFloat

    def coefficients(self) -> TwoFloat:
        """b with w below it."""
        b = self.level - SlicedMatrix(TwoFloat.of(self.x_shift[None]), extra_bits=53).times(self.w)
        return TwoFloat(np.vstack([b.hi, self.w.hi]), np.vstack([b.lo, self.w.lo]))


class LikelihoodSums(NamedTuple):
    """Weighted sums over the rows, one for each target."""

    log: ndarray
    deviance: ndarray


class Estimate(NamedTuple):
    """Coefficients, with what statistics the solver has come by."""

    w: ndarray  # (d, k)
    b: ndarray  # (k,)
    rank: int | None
    rss: ndarray  # (k,) weighted sums of squares: of the residuals, under squared loss,
    tss: ndarray  # and of the targets, about their means if there is an intercept
    covariance_factor: CovarianceFactor | None = None
    converged: bool = True
    history: ndarray | None = None
    shifted: ShiftedModel | None = None
    loss: Loss = SQUARED  # with any scale that was estimated
    likelihood: LikelihoodSums | None = None
    run: Any = None  # gradient descent's record
