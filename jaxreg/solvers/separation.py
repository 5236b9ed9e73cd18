"""Telling that a loss has no minimum, because some direction lowers it for ever."""

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk
from jaxreg.design.evaluation import TargetDesign
from jaxreg.errors import ConvergenceError, NoMinimum
from jaxreg.model.losses import Loss
from jaxreg.model.penalties import PenaltyWeights

_OVERLAP = 1e-12  # rows that overlap by less, relative to the largest margin, are separated
_DRIFT = 1e-2  # in a prediction; a step that moves one further is not just rounding
_REMEDY = "so the coefficients grow without end; add a penalty, such as penalty=jaxreg.L2(0.01)"


def refuse_separation(
    design: TargetDesign, loss: Loss, penalty: PenaltyWeights, *directions: ndarray
) -> None:
    """Raise if, along one of these directions, no row's loss ever rises and no penalty is paid."""
    rays = [_free_part(penalty, direction) for direction in directions]

    def visit(chunk: Chunk) -> ndarray:
        moves = [_moves(design, chunk, ray) for ray in rays]
        rises = [loss.growth_rate(move, chunk.y).max(initial=0) for move in moves]
        return np.array([rises, [abs(move).max(initial=0) for move in moves]])

    rise, size = design.reduce(visit, np.maximum)
    if ((size > 0) & (rise <= _OVERLAP * size)).any():
        raise NoMinimum(f"separation: {_cause(loss)}, {_REMEDY}")


def refuse_endless_fall(
    design: TargetDesign, loss: Loss, penalty: PenaltyWeights, theta: ndarray, step: ndarray
) -> None:
    """For a loss of unknown shape, raise if it is lower far along a long step, and yet farther."""
    ray = _free_part(penalty, step)
    if largest_move(design, ray) <= 1e-3 * (largest_move(design, theta) or np.inf):
        return
    here, *far = (design.evaluate(loss, theta + length * ray) for length in (0, 1e2, 1e4))
    if all(each.is_finite and (each.value or 0) < (here.value or 0) for each in far):
        raise NoMinimum(f"the loss keeps falling, as it does under separation, {_REMEDY}")


def is_drifting(design: TargetDesign, loss: Loss, penalty: PenaltyWeights, step: ndarray) -> bool:
    """Whether a step still moves predictions where no penalty holds θ.

    Under separation it does, even once the gradient has vanished.
    """
    if not loss.is_likelihood:
        return False
    return all(largest_move(design, each) > _DRIFT for each in (step, step * ~penalty.penalised))


def largest_move(design: TargetDesign, step: ndarray) -> float:
    """Return the most by which a step changes any prediction."""
    return float(design.reduce(lambda chunk: abs(_moves(design, chunk, step)).max(initial=0), max))


def not_converged(loss: Loss, penalty: PenaltyWeights) -> ConvergenceError:
    """Return the error for when Newton's method has given up."""
    if not loss.is_likelihood:
        return ConvergenceError(
            "Newton's method has not converged. It needs a loss with a minimum and no jump in its "
            "slope: smooth any kink, or use Quantile, or GradientDescent with steps="
        )
    remedy = _REMEDY
    if penalty.penalised.any():
        remedy = "and the penalty on those columns is too faint to matter; raise it"
    return NoMinimum(
        f"Newton's method has not converged, most likely by separation: {_cause(loss)}, {remedy}"
    )


def _free_part(penalty: PenaltyWeights, direction: ndarray) -> ndarray:
    """Return the part of a direction that θ can follow for ever at no cost in penalty."""
    return np.where(penalty.penalised | (penalty.positive & (direction < 0)), 0, direction)


def _moves(design: TargetDesign, chunk: Chunk, step: ndarray) -> ndarray:
    """Return how a step changes each prediction; under softmax, relative to the first class."""
    moves = design.predict(chunk._replace(offset=None), step)
    return moves - moves[:, :1] if design.n_classes > 1 else moves


def _cause(loss: Loss) -> str:
    if loss.is_classifier:
        return "the columns separate the classes perfectly, in all the rows or in some"
    return "the columns single out rows whose counts are all zero"
