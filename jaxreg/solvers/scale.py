"""A loss's scale, estimated with the coefficients: Huber's δ, or a negative binomial's θ."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk
from jaxreg.design.evaluation import TargetDesign
from jaxreg.errors import ConvergenceError
from jaxreg.model.families import NegativeBinomial
from jaxreg.model.gamma_function import digamma_difference, tabulated
from jaxreg.model.losses import Loss
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.solvers.huber import settle_delta

SolveAt = Callable[[float, ndarray, float], ndarray]  # (scale, start, precision) ↦ coefficients

_MAX_ROUNDS = 200
_LONGEST_STEP = 2.0  # in log θ
_NUDGE = 1e-4  # in log θ, for the score's derivative
_POISSON = 1e7  # times the mean count; past this θ, the score is soon lost in rounding


def settle_scale(
    design: TargetDesign,
    loss: Loss,
    penalty: PenaltyWeights,
    start: ndarray,
    tolerance: float,
    solve_at: SolveAt,
) -> ndarray:
    """Call `solve_at` until the scale agrees with its coefficients, and return those."""
    if isinstance(loss, NegativeBinomial):
        return _settle_shape(design, start, tolerance, solve_at)
    return settle_delta(design, penalty, start, tolerance, solve_at)


def _settle_shape(
    design: TargetDesign, coefficients: ndarray, tolerance: float, solve_at: SolveAt
) -> ndarray:
    """Find the negative binomial's θ of greatest likelihood, by Newton's method on log θ.

    It is infinite if the counts vary no more than Poisson's do. θ and the coefficients hardly
    affect each other, so each is updated with the other held fixed.
    """
    largest = math.log(_POISSON * max(design.dataset.target_means()[0].max(), 1))
    log_shape = 0.0
    step = math.inf
    last_score = math.nan
    low, high = -math.inf, math.inf  # the score is positive at the one, and negative at the other
    for _ in range(_MAX_ROUNDS):
        precision = min(max(1e-4 * step**2, tolerance), 1e-3)
        coefficients = solve_at(math.exp(log_shape), coefficients, precision)
        if abs(step) <= 10 * tolerance:
            return coefficients
        score, nudged = _shape_scores(design, coefficients, np.exp([log_shape, log_shape + _NUDGE]))
        slope = (nudged - score) / _NUDGE
        if abs(step) < 1e-2:  # the secant also knows how the coefficients have followed θ
            secant = (score - last_score) / step
            if not 2 * slope < secant < slope / 100:  # only rounding is left of the score
                return solve_at(math.exp(log_shape), coefficients, tolerance)
            slope = secant
        elif abs(score) > 1e-2 * abs(slope):  # even a rough fit has the sign of this one right
            low, high = (log_shape, high) if score > 0 else (low, log_shape)
        step = -score / slope if slope < 0 else math.copysign(math.inf, score)
        step = min(max(step, -_LONGEST_STEP), _LONGEST_STEP)
        if abs(step) > 0.1 and not low < log_shape + step < high:
            step = (low + high) / 2 - log_shape
        if abs(step) <= 10 * tolerance and precision == tolerance:
            return coefficients
        log_shape += step
        last_score = score
        if log_shape > largest:
            return solve_at(math.inf, coefficients, tolerance)
    raise ConvergenceError("the estimate of theta has not settled; give NegativeBinomial a theta")


def _shape_scores(design: TargetDesign, coefficients: ndarray, shapes: ndarray) -> list[float]:
    """Return the derivative of the log-likelihood in log θ, at each of these θ."""

    def visit(chunk: Chunk) -> ndarray:
        mean = np.exp(design.predict(chunk, coefficients))
        sums = []
        for shape in shapes.tolist():
            scores = tabulated(partial(digamma_difference, shape))(chunk.y)
            scores += (mean - chunk.y) / (mean + shape) - np.log1p(mean / shape)
            sums.append(chunk.weights_or_ones() @ scores[:, 0])
        return shapes * sums

    return design.reduce(visit, np.add).tolist()
