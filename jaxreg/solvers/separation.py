"""Telling that a loss has no minimum, because some direction lowers it for ever."""

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk
from jaxreg.design.evaluation import Table, evaluate
from jaxreg.errors import ConvergenceError, NoMinimum
from jaxreg.model.losses import Loss
from jaxreg.model.penalties import PenaltyWeights

_OVERLAP = 1e-12  # rows that overlap by less, relative to the largest margin, are separated
_REMEDY = "so the coefficients grow without end; add a penalty, such as penalty=jaxreg.L2(0.01)"


def refuse_separation(
    table: Table, loss: Loss, penalty: PenaltyWeights, *directions: ndarray
) -> None:
    """Raise if, along one of these directions, no row's loss ever rises and no penalty is paid."""
    if not loss.is_likelihood:
        return
    rays = [
        np.where(penalty.penalised | (penalty.positive & (ray < 0)), 0, ray) for ray in directions
    ]

    def extremes(block: Chunk) -> ndarray:
        moves = [_moves(table, block, ray) for ray in rays]
        return np.array(
            [[loss.rise(move, block.y).max(initial=0), abs(move).max(initial=0)] for move in moves]
        )

    rise, size = table.reduce(extremes, np.maximum).T
    if ((size > 0) & (rise <= _OVERLAP * size)).any():
        raise NoMinimum(f"separation: {_cause(loss)}, {_REMEDY}")


def refuse_endless_fall(
    table: Table, loss: Loss, penalty: PenaltyWeights, theta: ndarray, step: ndarray
) -> None:
    """For a loss of unknown shape: raise if it is lower far along a long step, and yet farther."""
    ray = np.where(penalty.penalised | (penalty.positive & (step < 0)), 0, step)
    if largest_move(table, ray, 0) <= 1e-3 * largest_move(table, theta, np.inf):
        return
    here, *far = (evaluate(table, loss, theta + length * ray) for length in (0, 1e2, 1e4))
    if all(each.is_finite and (each.value or 0) < (here.value or 0) for each in far):
        raise NoMinimum(f"the loss keeps falling, as it does under separation, {_REMEDY}")


def largest_move(table: Table, step: ndarray, or_else: float) -> float:
    """The most by which a step changes any prediction, if it does."""
    largest = table.reduce(lambda block: abs(_moves(table, block, step)).max(initial=0), max)
    return float(largest) or or_else


def _moves(table: Table, block: Chunk, step: ndarray) -> ndarray:
    moves = table.predict(block._replace(offset=None), step)
    return moves - moves[:, :1] if table.classes > 1 else moves


def no_minimum(loss: Loss, penalty: PenaltyWeights) -> ConvergenceError:
    """The error for a Newton's method that has not converged."""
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


def _cause(loss: Loss) -> str:
    if loss.is_classifier:
        return "the columns separate the classes perfectly, in all the rows or in some"
    return "the columns single out rows whose counts are all zero"
