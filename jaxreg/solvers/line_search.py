"""Backtracking along a Newton step, one pass over the rows for each trial."""

import math

from numpy import ndarray

from jaxreg.core.losses import Loss
from jaxreg.data.arrays import EPS
from jaxreg.solvers.expansion import Evaluation, HessianRequest, evaluate, update_gradient
from jaxreg.solvers.price import PenaltyWeights
from jaxreg.solvers.separation import largest_move


def search(
    loss: Loss,
    penalty: PenaltyWeights,
    point: Evaluation,
    step: ndarray,
    reach: float,
    request: HessianRequest | None,
) -> tuple[Evaluation, float] | None:
    """A point along the step where the cost is lower, and the share of the step to it.

    The whole step's trial makes the requested Hessian. A step from an old one is never shortened.
    """
    table, theta, is_fresh = point.table, point.theta, point.root is not None
    step = (theta + step) - theta  # as rounding will leave it
    size = table.length(step)
    is_near = loss.is_convex and size < 0.1 * reach
    if point.value is None and not is_near:
        point = evaluate(table, loss, theta)
    promise = min(point.gradient @ step + penalty.change(theta, theta + step), 0)
    longest, share = 1e3 * (point.level + (reach or 1)), 1.0
    if size > longest:
        share = min(1.0, longest / largest_move(table, step, or_else=longest))

    # A user's formula may cancel, as √(1 + r²) − 1 does, and so lose many digits of its value.
    blur = 1e-6 if not loss.is_convex and size < 1e-3 * reach else 0.0

    for _ in range(60):
        if is_near and share == 1 and request is None:
            trial = update_gradient(table, loss, point, theta + step)
        else:
            trial = evaluate(table, loss, theta + share * step, request if share == 1 else None)
        change = _change(penalty, point, trial, blur) if trial.is_finite else math.inf
        if change <= 1e-4 * share * promise:
            return trial, share
        if not is_fresh or share * size <= EPS * table.length(theta):
            return None
        # The lowest point of the parabola through what is known, within safe bounds.
        share *= min(max(-promise * share / (2 * (change - promise * share)), 0.1), 0.5)
    return None


def _change(penalty: PenaltyWeights, start: Evaluation, end: Evaluation, blur: float) -> float:
    """Of the cost. The gradients see more finely than the values, but only over a short step."""
    penalty_change = penalty.change(start.theta, end.theta)
    if start.value is not None and end.value is not None:
        measured = end.value - start.value + penalty_change
        if abs(measured) > start.rounding + blur * abs(start.value):
            return measured
    return (start.gradient + end.gradient) @ (end.theta - start.theta) / 2 + penalty_change
