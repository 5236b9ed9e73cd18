"""Telling that a loss has no minimum, because some direction lowers it for ever.

Under a likelihood, such a direction moves some rows towards a perfect fit, and leaves all the
others alone. Newton's steps soon resemble it. Projected onto the directions that leave those
others alone, a step becomes one exactly, which a pass over the rows then proves.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk
from jaxreg.design.chunk_hessians import chunk_softmax_hessian
from jaxreg.design.evaluation import IMPOSSIBLE, TargetDesign
from jaxreg.errors import ConvergenceError, NoMinimum
from jaxreg.linalg.factors import norms
from jaxreg.model.losses import Loss
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.model.subclasses import is_user_class

REMEDY = "so the coefficients grow without end; add a penalty, such as penalty=jaxreg.L2(0.01)"

_OVERLAP = 1e-12  # rows that overlap by less, relative to the largest margin, are separated
_LARGEST_OVERLAP = 1e-9  # the same, where ill-conditioned columns blur the margins
_DRIFT = 1e-2  # in a prediction; a step that moves one further is not just rounding
_SATURATED = 3e-4  # a row with a smaller score hardly affects a step
_NULL = 1e-12  # of a Gram matrix's largest eigenvalue
_MOST_PROJECTIONS = 10  # of one direction, each under more constraints
_NEW_CONSTRAINTS = 32  # from each pass

RowMask = Callable[[Chunk], ndarray]  # gives (rows, classes) for a prepared chunk


class Separated(NoMinimum):
    """Along `direction`, no row's loss rises. The steepest fall has a growth rate of −1."""

    def __init__(self, direction: ndarray, is_complete: bool) -> None:
        super().__init__(f"separation: the columns predict some rows perfectly, {REMEDY}")
        self.direction = direction
        self.is_complete = is_complete  # whether it falls in every row


class _Trend(NamedTuple):
    """The extremes of the rows' growth rates along one direction."""

    size: float  # the largest in magnitude
    rise: float  # the greatest, which is negative if every row's loss falls
    felt_rise: float  # the greatest among the rows that are not saturated


def refuse_separation(
    design: TargetDesign,
    loss: Loss,
    penalty: PenaltyWeights,
    theta: ndarray,
    step: ndarray,
    is_last_chance: bool = False,
) -> None:
    """Raise `Separated` if θ or Newton's step leads to such a direction, which costs no penalty.

    The projections are dear, so until the last chance they wait for a step that looks the part.
    """
    overlap = min(max(_OVERLAP, 30 * design.rounding), _LARGEST_OVERLAP)

    def refuse(ray: ndarray, trend: _Trend) -> None:
        if trend.size > 0 and trend.rise <= overlap * trend.size:
            is_complete = trend.rise < -overlap * trend.size
            raise Separated(ray / trend.size, is_complete)

    rays = [_free_part(penalty, each) for each in (theta, step)]
    trends = _measure(design, loss, theta, rays)
    for ray, trend in zip(rays, trends, strict=True):
        refuse(ray, trend)
    if not is_last_chance and (trends[1].felt_rise > _DRIFT or trends[1].size < 5 * _DRIFT):
        return

    def is_held(chunk: Chunk) -> ndarray:
        is_falling = growth_rates(design, loss, chunk, step) < -2 * _DRIFT
        return ~(is_falling | _is_saturated(design, loss, chunk, theta))

    held = HeldRows(design, is_held, ~penalty.penalised)
    if not held.null_space.size:
        return
    # A direction may not raise the loss of the other rows either. Those that it does raise become
    # constraints on the next projection, as the entries that must stay positive are from the start.
    is_bound = penalty.positive & ~penalty.penalised
    constraints = -1.0 * (np.flatnonzero(is_bound)[:, None] == np.arange(len(theta)))
    for ray in (step, theta):
        for _ in range(_MOST_PROJECTIONS):
            projected = _free_part(penalty, held.project(ray, constraints))
            (trend,) = _measure(design, loss, theta, [projected])
            if trend.size < _DRIFT:
                break
            refuse(projected, trend)
            rising = _rising_rows(design, loss, projected, is_held, overlap * trend.size)
            if not len(rising):
                break
            constraints = np.vstack([constraints, rising])


def _rising_rows(
    design: TargetDesign, loss: Loss, direction: ndarray, is_held: RowMask, least: float
) -> ndarray:
    """Return the gradients in θ of the highest growth rates over `least`, of rows not held."""
    k = design.n_classes

    def highest(found: ndarray) -> ndarray:
        return found[np.argsort(-found @ direction, kind="stable")[:_NEW_CONSTRAINTS]]

    def visit(chunk: Chunk) -> ndarray:
        rates = growth_rates(design, loss, chunk, direction)
        rates = np.where(is_possible(design, chunk) & ~is_held(chunk), rates, 0).ravel()
        (cells,) = np.nonzero(rates > least)
        order = np.argsort(-rates[cells])[:_NEW_CONSTRAINTS]
        chosen = cells[order]
        rows, classes = chosen // k, chosen % k
        if not len(rows):
            return np.empty((0, len(direction)))
        A = chunk.X.rmatvec((np.arange(len(chunk.y))[:, None] == rows).astype(np.float64)).T
        signs = loss.growth_rate(np.ones((len(rows), 1)), chunk.y[rows])
        if k > 1:
            signs = np.eye(k)[classes] - chunk.y[rows]
        return (A[:, :, None] * signs[:, None]).reshape(len(rows), -1)

    return design.reduce(visit, lambda a, b: highest(np.vstack([a, b])))


def growth_rates(design: TargetDesign, loss: Loss, chunk: Chunk, direction: ndarray) -> ndarray:
    """Return the loss's `growth_rate` for each row and class of a prepared chunk."""
    return loss.growth_rate(design.predict(chunk._replace(offset=None), direction), chunk.y)


def is_possible(design: TargetDesign, chunk: Chunk) -> ndarray:
    """Mask the classes that an earlier separation has not ruled out for each row."""
    if design.n_classes == 1 or chunk.offset is None:
        return np.ones(chunk.y.shape, bool)
    return chunk.offset > IMPOSSIBLE


class HeldRows:
    """The directions, in the `is_free` entries of θ, that leave the rows of a mask unchanged.

    Under softmax the mask has some classes of each row, and their differences must not change.
    """

    def __init__(self, design: TargetDesign, is_held: RowMask, is_free: ndarray) -> None:
        self._design = design
        self._is_held = is_held
        self.entries = np.flatnonzero(is_free & (design.column_rms > 0))
        self._scale = design.column_rms[self.entries]
        gram = design.reduce(self._gram, np.add) / self._scale / self._scale[:, None]
        values, vectors = np.linalg.eigh(gram)
        is_null = values <= _NULL * max(values.max(initial=0), 1)
        self.null_space = vectors[:, is_null]  # of the scaled entries
        self._inverse_factor = vectors[:, ~is_null] / np.sqrt(values[~is_null])

    def project(self, direction: ndarray, constraints: ndarray) -> ndarray:
        """Return the nearest such direction whose product with no constraint is positive."""
        N, B, entries = self.null_space, self._inverse_factor, self.entries
        coordinates = N.T @ (direction[entries] * self._scale)
        scaled = constraints[:, entries] / self._scale
        normals = scaled @ N
        normals = normals[norms(normals.T) > _NULL * norms(scaled.T)]
        if len(normals):  # what a cone leaves of a vector is a positive mix of its normals
            from scipy.optimize import nnls  # slow to import

            coordinates -= nnls(normals.T, coordinates, maxiter=30 * len(normals))[0] @ normals
        result = np.zeros(len(direction))
        result[entries] = N @ coordinates / self._scale
        # One step of iterative refinement makes up for the Gram matrix's rounding.
        error = self._design.reduce(lambda chunk: self._gram_times(chunk, result), np.add)
        result[entries] -= B @ (B.T @ (error[entries] / self._scale)) / self._scale
        return result

    def _shares(self, chunk: Chunk) -> ndarray:
        """Return 1 for a held row; under softmax, equal probabilities for its held classes."""
        is_held = self._is_held(chunk) & is_possible(self._design, chunk)
        if self._design.n_classes == 1:
            return is_held.astype(np.float64)
        is_held |= chunk.y > 0
        return is_held / is_held.sum(axis=1, keepdims=True)

    def _gram(self, chunk: Chunk) -> ndarray:
        shares = self._shares(chunk)
        if self._design.n_classes == 1:
            return chunk.X.gram(shares, self.entries)
        unweighted = chunk._replace(weights=None)
        return chunk_softmax_hessian(unweighted, shares * (1 - shares), shares, self.entries, False)

    def _gram_times(self, chunk: Chunk, direction: ndarray) -> ndarray:
        shares = self._shares(chunk)
        moves = self._design.predict(chunk._replace(offset=None), direction)
        if self._design.n_classes > 1:
            moves -= (shares * moves).sum(axis=1, keepdims=True)
        return chunk.X.rmatvec(shares * moves).ravel()


def _measure(design: TargetDesign, loss: Loss, theta: ndarray, rays: list[ndarray]) -> list[_Trend]:
    def visit(chunk: Chunk) -> ndarray:
        counts = is_possible(design, chunk)
        if design.n_classes > 1:
            counts &= chunk.y == 0
        is_felt = counts & ~_is_saturated(design, loss, chunk, theta)
        trends = []
        for ray in rays:
            rates = growth_rates(design, loss, chunk, ray)
            size = abs(rates).max(initial=0, where=counts)
            trends.append([size, *(rates.max(initial=-np.inf, where=e) for e in (counts, is_felt))])
        return np.array(trends)

    return [_Trend(*each) for each in design.reduce(visit, np.maximum).tolist()]


def _is_saturated(design: TargetDesign, loss: Loss, chunk: Chunk, theta: ndarray) -> ndarray:
    """Mask the rows that θ fits almost perfectly, and that would fit better still further on."""
    predictions = design.predict(chunk, theta)
    is_on_its_way = loss.growth_rate(predictions, chunk.y) < 0
    return is_on_its_way & (abs(loss.derivative(predictions, chunk.y)) < _SATURATED)


def refuse_endless_fall(
    design: TargetDesign, loss: Loss, penalty: PenaltyWeights, theta: ndarray, step: ndarray
) -> None:
    """For a loss of unknown shape, raise if it is lower far along a long step, and yet farther."""
    ray = _free_part(penalty, step)
    if largest_move(design, ray) <= 1e-3 * (largest_move(design, theta) or np.inf):
        return
    here, *far = (design.evaluate(loss, theta + length * ray) for length in (0, 1e2, 1e4))
    if all(each.is_finite and (each.value or 0) < (here.value or 0) for each in far):
        raise NoMinimum(f"the loss keeps falling, as it does under separation, {REMEDY}")


def is_drifting(
    design: TargetDesign, loss: Loss, penalty: PenaltyWeights, theta: ndarray, step: ndarray
) -> bool:
    """Whether a step still matters, though the gradient has vanished. Raise if it separates.

    Rows that are all but perfectly fitted may move, since rounding hides where they should end.
    """
    if not loss.is_likelihood:
        return False
    if any(largest_move(design, each) <= _DRIFT for each in (step, step * ~penalty.penalised)):
        return False
    refuse_separation(design, loss, penalty, theta, step, is_last_chance=True)

    def visit(chunk: Chunk) -> bool:
        moves = abs(_moves(design, chunk, step))
        return bool((moves[~_is_saturated(design, loss, chunk, theta)] > _DRIFT).any())

    return design.reduce(visit, max)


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
    if is_user_class(type(loss)):
        return ConvergenceError(
            f"Newton's method has not converged. See that {type(loss).__name__}'s formulas pass "
            "check_gradient, and stay finite for large predictions"
        )
    if not getattr(loss, "allows_zero", True):  # so that no row can be separated
        return ConvergenceError("Newton's method has not converged; add a penalty, or raise it")
    remedy = REMEDY
    if penalty.penalised.any():
        remedy = "and the penalty on those columns is too faint to matter; raise it"
    return NoMinimum(
        f"Newton's method has not converged, most likely by separation: "
        f"the columns predict some rows all but perfectly, {remedy}"
    )


def _free_part(penalty: PenaltyWeights, direction: ndarray) -> ndarray:
    """Return the part of a direction that θ can follow for ever at no cost in penalty."""
    return np.where(penalty.penalised | (penalty.positive & (direction < 0)), 0, direction)


def _moves(design: TargetDesign, chunk: Chunk, step: ndarray) -> ndarray:
    """Return how a step changes each prediction; under softmax, relative to the row's own class."""
    moves = design.predict(chunk._replace(offset=None), step)
    if design.n_classes == 1:
        return moves
    return (moves - (chunk.y * moves).sum(axis=1, keepdims=True)) * is_possible(design, chunk)
