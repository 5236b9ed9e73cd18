"""Proximal Newton for the group lasso and for a user's own penalty.

Each step minimises a quadratic model of the loss plus the penalty, on a working set of terms. It
stops at a θ that meets the optimality conditions, which is one that such a step leaves unchanged.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.design.chunk_hessians import HessianRequest
from jaxreg.design.design import LARGEST_FACTOR
from jaxreg.design.evaluation import Evaluation, TargetDesign
from jaxreg.errors import ConvergenceError, InputError
from jaxreg.model.losses import Loss
from jaxreg.model.proximal import ProximalPenalty
from jaxreg.solvers.hessian import ROUNDING
from jaxreg.solvers.newton import MAX_NEWTON_STEPS, TOLERANCE
from jaxreg.solvers.proximal_quadratic import ProximalQuadratic

_SPARE_TERMS = 32  # that may enter the working set at once, besides as many as are in use
_GOOD_CONTRACTION = 0.05  # a Hessian is kept for as long as the steps shrink so fast
_INEXACT = 1e-3  # of its optimality error that a step may leave, since the model is inexact too
_MOST_FAILURES = 3  # of the quadratic model's own solver, on one working set
_MAX_TRIALS = 60  # in a line search


class _Model(NamedTuple):
    """A Hessian on some terms, with the intercept eliminated, in the units of the penalty."""

    terms: ndarray
    quadratic: ProximalQuadratic | None  # None if there are no terms
    intercept_inverse: ndarray  # of the intercept's own block
    coupling: ndarray  # how the best intercept moves against the terms


def run_proximal_newton(
    design: TargetDesign,
    loss: Loss,
    penalty: ProximalPenalty,
    start: ndarray,
    tolerance: float = TOLERANCE,
) -> Evaluation:
    """Return the evaluation at the minimiser, or raise a `ConvergenceError`."""
    view = _Coefficients(design, penalty)
    at = design.evaluate(loss, view.projected(start))
    # Damping bounds the first steps where the loss is flat, and fades as they succeed.
    radius = (
        math.inf if loss.is_quadratic else 10 * (at.prediction_size + _typical_move(design, loss))
    )
    model = None
    slack = ROUNDING * tolerance / TOLERANCE
    last_length = math.inf
    failures = 0
    for _ in range(MAX_NEWTON_STEPS):
        if not at.is_finite:
            break
        terms = view.working_set(at, slack, None if model is None else model.terms)
        if model is None or terms is not model.terms:
            model = view.model(loss, at.theta, terms, radius)
        end, is_solved = view.minimise(model, at, slack, 0.0 if loss.is_quadratic else _INEXACT)
        if end is at.theta and is_solved:
            return at
        failures = 0 if is_solved or not view.is_complete else failures + 1
        if failures == _MOST_FAILURES:
            break

        length = design.length(end - at.theta)
        found, share = _line_search(view, loss, at, end)
        if length > last_length / 2 and length < 1e-9 * design.magnitude(at):
            slack *= 2  # the gradient's rounding is more than was foreseen
        if share < 1:
            radius = min(radius / 3, 10 * max(share, 1e-3) * length)
        else:
            radius *= 10
        if share < 1 or (length > _GOOD_CONTRACTION * last_length and not loss.is_quadratic):
            model = None
        at, last_length = found, length
    raise ConvergenceError(
        f"the proximal solver has not converged under {type(penalty.penalty).__name__}; "
        "pass scale='zscore', or raise λ. The cost must have a minimum, and the loss no kink"
    )


def _typical_move(design: TargetDesign, loss: Loss) -> float:
    return design.target_spread() if loss.follows_residual else 1.0


def _line_search(
    view: "_Coefficients", loss: Loss, start: Evaluation, end: ndarray
) -> tuple[Evaluation, float]:
    """Halve the step until the cost falls by Armijo's rule. Return that point and the share."""
    step = end - start.theta
    before = view.penalty_value(start.theta)
    promise = min(start.gradient @ step + view.penalty_value(end) - before, 0)
    rounding = start.value_rounding + 16 * EPS * abs(before)
    share = 1.0
    for _ in range(_MAX_TRIALS):
        trial = view.design.evaluate(loss, end if share == 1 else start.theta + share * step)
        if trial.is_finite:
            change = (trial.value or 0) - (start.value or 0)
            if abs(change) < 1e-6 * abs(start.value or 0):  # the gradients give more of its digits
                change = share * (start.gradient + trial.gradient) @ step / 2
            change += view.penalty_value(trial.theta) - before
            if loss.is_quadratic or change <= 1e-4 * share * promise + rounding:
                return trial, share
        share /= 2
    return start, 0.0


class _Coefficients:
    """Converts between the design's flat θ and the penalty's V, which lacks the intercept."""

    def __init__(self, design: TargetDesign, penalty: ProximalPenalty) -> None:
        self.design = design
        self._penalty = penalty
        self._k = design.n_classes
        self._ones = self._k * design.has_intercept  # entries of θ
        self._units = penalty.units[:, None]
        self.is_complete = True  # whether the last working set has left no violator out

    def penalty_value(self, theta: ndarray) -> float:
        return self._penalty.value(self._rows(theta) * self._units)

    def projected(self, theta: ndarray) -> ndarray:
        V = self._penalty.project(self._rows(theta) * self._units)
        return np.append(theta[: self._ones], V / self._units)

    def working_set(self, at: Evaluation, slack: float, earlier: ndarray | None) -> ndarray:
        """Return the terms in use and those that should enter. That is `earlier` if it has them."""
        penalty = self._penalty
        if not penalty.suits_working_sets(self._k):
            return np.arange(len(self._units)) if earlier is None else earlier
        V = self._rows(at.theta) * self._units
        spreads = self._rows(self.design.column_rms)[:, 0] / penalty.units
        sizes = penalty.shared(spreads)
        rates = 1e-3 / np.where(sizes > 0, sizes, 1) ** 2 / (at.mean_curvature or 1)
        moved = penalty.prox(V - rates[:, None] * self._rows(at.gradient) / self._units, rates)
        excess = abs(moved).max(axis=1) / rates
        is_used = V.any(axis=1) | (penalty.marks == 0)
        noise = self._rows(self.design.gradient_noise(at))[:, 0] / penalty.units
        is_entering = ~is_used & (excess > slack * noise)
        self.is_complete = True
        if earlier is not None and np.isin(np.flatnonzero(is_entering), earlier).all():
            return earlier
        priority = np.where(is_entering, excess / np.where(sizes > 0, sizes, 1), 0)
        room = int(is_used.sum()) + _SPARE_TERMS
        if np.count_nonzero(is_entering) > room:
            is_entering &= priority >= np.partition(priority, -room)[-room]
            self.is_complete = False
        blocks = penalty.blocks(1)
        return np.flatnonzero(np.isin(blocks, blocks[is_used | is_entering]))

    def model(self, loss: Loss, theta: ndarray, terms: ndarray, radius: float) -> _Model:
        ones, entries = self._ones, self._entries(terms)
        if len(entries) > LARGEST_FACTOR:
            raise InputError(
                f"this fit needs the Hessian of {len(entries):,} coefficients, and the limit is "
                f"{LARGEST_FACTOR:,}; raise λ"
            )
        request = HessianRequest(np.append(np.arange(ones), entries), radius=radius, as_matrix=True)
        H = np.zeros((0, 0))
        if len(request.entries):
            H = np.asarray(self.design.evaluate(loss, theta, request).hessian)
        inverse = np.linalg.pinv(H[:ones, :ones], 1e-13, hermitian=True)  # softmax's is singular
        units = self._penalty.units[terms].repeat(self._k)
        coupling = inverse @ H[:ones, ones:]
        reduced = H[ones:, :ones] @ -coupling
        reduced += H[ones:, ones:]
        # Nothing but rounding is left of a column that is constant.
        is_constant = reduced.diagonal() <= 64 * EPS * H.diagonal()[ones:]
        reduced[is_constant] = reduced[:, is_constant] = 0
        if (units != 1).any():
            reduced /= units * units[:, None]
        quadratic = (
            ProximalQuadratic(reduced, self._penalty.on_terms(terms)) if len(terms) else None
        )
        return _Model(terms, quadratic, inverse, coupling)

    def minimise(
        self, model: _Model, at: Evaluation, slack: float, reduction: float
    ) -> tuple[ndarray, bool]:
        """Return the model's minimiser, which is `at.theta` itself if that is optimal."""
        ones, entries = self._ones, self._entries(model.terms)
        noise = slack * self.design.gradient_noise(at)
        theta = at.theta.copy()
        is_solved = True
        if model.quadratic is not None:
            units = self._units[model.terms]
            gradient = at.gradient[entries] - at.gradient[:ones] @ model.coupling
            tolerance = noise[entries] + noise[:ones] @ abs(model.coupling)
            start = theta[entries].reshape(-1, self._k) * units
            gradient, tolerance = gradient.reshape(start.shape), tolerance.reshape(start.shape)
            end, is_solved = model.quadratic.minimise(
                start, gradient / units, tolerance / units, reduction
            )
            if end is not start:
                theta[entries] = (end / units).ravel()
        move = theta[entries] - at.theta[entries]
        if not move.any() and (abs(at.gradient[:ones]) <= noise[:ones]).all():
            return at.theta, is_solved
        theta[:ones] -= model.intercept_inverse @ at.gradient[:ones] + model.coupling @ move
        return theta, is_solved

    def _rows(self, values: ndarray) -> ndarray:
        return values[self._ones :].reshape(-1, self._k)

    def _entries(self, terms: ndarray) -> ndarray:
        return (self._ones + terms[:, None] * self._k + np.arange(self._k)).ravel()
