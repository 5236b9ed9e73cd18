"""Newton's method for any smooth loss, with the active-set method for each step's quadratic."""

import math

import numpy as np
from numpy import ndarray

from jaxreg.caching import cached_property
from jaxreg.data.arrays import EPS
from jaxreg.data.dataset import Chunk
from jaxreg.design.evaluation import Evaluation, HessianRequest, Table, evaluate, update_gradient
from jaxreg.errors import ConvergenceError
from jaxreg.linalg.factors import gram_root
from jaxreg.model.losses import SQUARED, Loss
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.solvers.active_set import ActiveSet, outsiders, working_set
from jaxreg.solvers.separation import (
    largest_move,
    no_minimum,
    refuse_endless_fall,
    refuse_separation,
)

TOLERANCE = 1e-13  # on the estimated error of the predictions, relative to their own scale

_ROUNDING = 32  # an error in the optimality conditions up to this is all rounding
_GRAM_CONDITION = 1e4  # beyond this, the Hessian comes from QR


class Newton:
    """Minimises the table's mean loss plus a penalty, from the last answer and the last Hessian.

    A pass without the Hessian costs a fraction of one with it, so a Hessian is kept for as long as
    each step is much shorter than the one before.
    """

    def __init__(self, table: Table, loss: Loss, theta: ndarray) -> None:
        self.table, self.loss, self.theta = table, loss, theta
        self.wants_hessian = False  # at the answer, for standard errors
        self._point: Evaluation | None = None
        self._request = HessianRequest(np.empty(0, int), math.inf, False)  # behind the model
        self._model: ActiveSet | None = None
        self._radius = math.inf
        self._reweighting = 0.0
        self._needs_exact = False
        self._rate = 1.0  # by which the Hessian in hand shrinks each step

    def value(self) -> tuple[float, float]:
        """The mean of what `loss.evaluate` gives at the answer, and its rounding error."""
        point = self._point
        if point is None or point.value is None:
            point = evaluate(self.table, self.loss, self.theta)
        assert point.value is not None
        return point.value + point.gradient @ (self.theta - point.theta), point.rounding / 64

    def restart(self, theta: ndarray, loss: Loss) -> None:
        """Go on from θ with a similar loss. The Hessian is kept."""
        self.theta, self.loss, self._point = theta, loss, None
        self._rate = max(self._rate, 1e-3)

    def move_to(self, table: Table) -> None:
        """Go on from a sample to all the rows."""
        if self._model is not None and table.gram is not None and table.classes == 1:
            # Much of the Hessian's sampling error is that of the cross-products, which are known.
            entries = self._request.entries
            own = evaluate(
                self.table, SQUARED, self.theta, HessianRequest(entries, math.inf, False)
            ).root
            assert own is not None
            whole = gram_root(table.gram[np.ix_(entries, entries)])[0]
            if own.shape == whole.shape:
                self._use(whole @ np.linalg.solve(own, self._model.A), self._request, 0.0)
        self.table, self._point, self._rate = table, None, 0.02

    def hessian_root(self) -> ndarray:
        """A with AAᵀ the undamped Hessian at the answer, for a problem with no penalty."""
        point, request = self._point, self._request
        assert point is not None
        if point.root is None or request.radius < math.inf or self._is_ill_conditioned():
            exact = HessianRequest(request.entries, math.inf, self._is_ill_conditioned())
            point = evaluate(self.table, self.loss, self.theta, exact)
        assert point.root is not None
        return point.root

    def solve(
        self, penalty: PenaltyWeights, tolerance: float = TOLERANCE, max_steps: int = 500
    ) -> ndarray:
        self._radius, self._reweighting = math.inf, 0.0
        point = self._point or self._begin(penalty)
        if self._point is not None:  # a new penalty; the Hessian has yet to prove itself on it
            point, self._rate = point._replace(root=None), max(self._rate, 1e-2)
        previous, is_stale, slow_steps, stuck_steps = math.inf, False, 0, 0
        for _ in range(max_steps):
            if self.loss.is_likelihood and EPS * self.table.length(point.theta) > 1e-4:
                break  # θ has run so far that rounding hides the gradient
            if is_stale or self._lacks_columns(penalty, point):
                point = self._expand(point.theta, self._ask(penalty, point))
            if self._needs_damping(penalty, point):
                self._start_damping(point.level or 1.0)
                point = self._expand(point.theta, self._ask(penalty, point))
            (step, is_solved), is_fresh = self._step(penalty, point), point.root is not None
            if not is_solved and self.loss.box():
                break  # the interior-point method will do better
            size, error = self.table.length(step), point.error(penalty)
            share = size / self._scale(point) if size else 0.0
            rate = self._forecast(is_fresh, share, size / previous if previous else 1.0)
            if is_solved and self._is_last(point, share, rate, error, tolerance):
                return self._finish(point, point.theta + step)

            # With ill-conditioned columns, the steps never shrink below what rounding makes them.
            is_rounding, is_slow = error <= _ROUNDING, not 0 < size <= previous / 2
            is_stuck = is_rounding and is_slow
            slow_steps, stuck_steps = slow_steps + is_slow, stuck_steps + is_stuck
            if is_stuck and stuck_steps > 1 and is_fresh and not self._drifts(penalty, step):
                return self._finish(point, point.theta)
            if is_slow and slow_steps >= 10 and not self.loss.is_convex:
                refuse_endless_fall(self.table, self.loss, penalty, point.theta, step)
            if is_slow and slow_steps >= 3:
                refuse_separation(self.table, self.loss, penalty, point.theta, step)

            found: tuple[Evaluation, float] | None
            if is_rounding and self.loss.is_likelihood and size < 0.1:
                # The cost is too blurred to judge by, but light rows may still need this step.
                moved = point._replace(theta=point.theta + step)
                found = self._expand(moved.theta, self._ask(penalty, moved)), 1.0
            else:
                renew = is_rounding or self._is_worth_renewing(share, rate, tolerance)
                found = self._search(penalty, point, step, renew)
            is_stale = found is None
            if found is not None:
                point, previous = found[0], size if found[1] == 1 else math.inf
            elif is_fresh and self._request.is_exact:
                if error <= 30 * _ROUNDING and not self._drifts(penalty, step):
                    return self._finish(point, point.theta)
                break
            self._needs_exact |= is_fresh and (found is None or not is_solved)
        raise no_minimum(self.loss, penalty)

    def _forecast(self, is_fresh: bool, share: float, shrinkage: float) -> float:
        """By how much the next step would be shorter, with the Hessian in hand."""
        if is_fresh and self.loss.is_convex and shrinkage < 0.5:
            self._rate = min(2 * share, 1.0)  # Newton's method squares the error
        elif shrinkage or is_fresh:
            self._rate = shrinkage or 1.0
        return self._rate

    def _is_last(
        self, point: Evaluation, share: float, rate: float, error: float, tolerance: float
    ) -> bool:
        """Whether a step of this size, relative to the scale, ends within the tolerance."""
        if self.wants_hessian and point.root is None:
            return False
        if share * rate > tolerance * max(1 - rate, 0.03) or share > _last_step(tolerance):
            return False
        # A forecast holds only for an undamped step, and for a curvature that has no jumps.
        is_foreseeable = (
            self.loss.is_likelihood and point.pull <= 0.1 * point.bend * self._request.radius
        )
        return error * EPS <= (10 * _last_step(tolerance) if is_foreseeable else 30 * tolerance)

    def _begin(self, penalty: PenaltyWeights) -> Evaluation:
        first = penalty.is_smooth and self._model is None
        point = self._expand(self.theta, self._ask(penalty, None) if first else None)
        if not point.is_finite:
            raise ConvergenceError(
                "the loss or its derivative is NaN or infinite where the solver starts; "
                "check the loss function, and the size of y and of any offset"
            )
        return point

    def _finish(self, point: Evaluation, theta: ndarray) -> ndarray:
        self._point, self.theta = point, theta
        return theta

    def _expand(self, theta: ndarray, request: HessianRequest | None) -> Evaluation:
        point = evaluate(self.table, self.loss, theta, request)
        self._adopt(point, request)
        return point

    def _adopt(self, point: Evaluation, request: HessianRequest | None) -> None:
        if request is not None and point.root is not None:
            self._use(point.root, request, point.bend)

    def _needs_damping(self, penalty: PenaltyWeights, point: Evaluation) -> bool:
        """Whether the cost falls along an entry that has no curvature to give the step a length."""
        request = self._request
        is_damped = request.reweighting or request.radius < math.inf
        if point.root is None or is_damped or not len(point.flat):
            return False
        is_falling = penalty.violation(point.theta, point.gradient) > _ROUNDING * point.noise()
        return bool(is_falling[point.flat].any())

    def _use(self, root: ndarray, request: HessianRequest, bend: float) -> None:
        noise = np.repeat(self.table.noise, self.table.classes)[request.entries]
        self._model, self._request = ActiveSet(root, None, noise * math.sqrt(bend)), request

    def _ask(self, penalty: PenaltyWeights, point: Evaluation | None) -> HessianRequest:
        """A Hessian of the entries that may matter."""
        entries = np.arange(len(self.theta))
        if point is not None:
            entries = working_set(penalty, point.theta, point.gradient, self.table.spreads)
        entries = entries[~self._pinned(penalty)[entries]]
        is_exact = self._needs_exact or self._is_ill_conditioned()
        return HessianRequest(entries, self._radius, is_exact, self._reweighting)

    def _pinned(self, penalty: PenaltyWeights) -> ndarray:
        """Adding to every class alike changes nothing, so where that is free the last stays put."""
        k = self.table.classes
        return (np.arange(len(penalty.l1)) % k == k - 1) & ~penalty.penalised & (k > 1)

    def _is_ill_conditioned(self) -> bool:
        inverse = None if self._model is None else self._model.inverse
        return inverse is not None and inverse.condition() > _GRAM_CONDITION

    def _lacks_columns(self, penalty: PenaltyWeights, point: Evaluation) -> bool:
        if self._model is None:
            return True
        known = self._pinned(penalty)
        known[self._request.entries] = True
        if known.all():
            return False
        is_used = (point.theta != 0) | penalty.free
        tolerance = _ROUNDING * point.noise()
        return bool(
            is_used[~known].any() or outsiders(penalty, point.gradient, tolerance, known).any()
        )

    def _step(self, penalty: PenaltyWeights, point: Evaluation) -> tuple[ndarray, bool]:
        """To the minimum of the quadratic model plus the penalty, and whether that was reached."""
        assert self._model is not None
        entries, step = self._request.entries, np.zeros(len(point.theta))
        theta, gradient = point.theta[entries], point.gradient[entries]
        pull = point.pull / math.sqrt(point.bend) if point.bend else 0.0
        step[entries], is_solved = self._model.step(penalty.take(entries), theta, gradient, pull)
        if (k := self.table.classes) > 1:  # a ridge, however faint, keeps the classes' mean at zero
            mean = np.repeat((point.theta + step).reshape(-1, k).mean(axis=1), k)
            step -= mean * (penalty.free & penalty.penalised)
        return step, is_solved

    def _search(
        self, penalty: PenaltyWeights, point: Evaluation, step: ndarray, renew: bool
    ) -> tuple[Evaluation, float] | None:
        """The next point and the share of the step to it. A shortened step renews the Hessian."""
        request = self._ask(penalty, point._replace(theta=point.theta + step)) if renew else None
        found = search(self.loss, penalty, point, step, point.reach(self._radius), request)
        if found is None:
            return None
        trial, share = found
        self._damp(step, share)
        if share < 1:
            return self._expand(trial.theta, self._ask(penalty, trial)), share
        self._adopt(trial, request)
        return found

    def _damp(self, step: ndarray, share: float) -> None:
        """Damp the Hessian more after a step that was cut short, and less after a whole one."""
        self._radius *= 10
        if self._reweighting:
            self._reweighting = min(self._reweighting / (share if share < 1 else 5), 1.0)
        elif share < 0.1:
            self._start_damping(share * largest_move(self.table, step, or_else=math.inf))

    def _start_damping(self, radius: float) -> None:
        if self._suits_reweighting:
            self._reweighting = 1.0
        else:
            self._radius = radius

    @cached_property
    def _suits_reweighting(self) -> bool:
        """Whether the loss measures how far the prediction is from y, as a robust loss does."""
        if self.loss.follows_residual or self.loss.is_likelihood:
            return self.loss.follows_residual
        at_zero = self.loss.evaluate(np.zeros((1, 1)), np.zeros((1, 1)))[0]

        def differs(block: Chunk) -> bool:
            return bool((self.loss.evaluate(block.y, block.y)[0] != at_zero).any())

        return not self.table.reduce(differs, max)

    def _scale(self, point: Evaluation) -> float:
        """The size of a change in the predictions that matters, with room for their rounding."""
        reach = point.reach(self._radius)
        reach = min(reach, 1) if self.loss.is_likelihood else reach
        return reach + 0.03 * point.magnitude + 1e-300

    def _drifts(self, penalty: PenaltyWeights, step: ndarray) -> bool:
        """Whether predictions still move where nothing holds θ, though gradient has vanished."""
        steps = (step, step * ~penalty.penalised) if self.loss.is_likelihood else ()
        return min((largest_move(self.table, each, 0) for each in steps), default=0) > 1e-2

    def _is_worth_renewing(self, share: float, rate: float, tolerance: float) -> bool:
        """Whether the pass after this step should make a Hessian, to save later passes."""
        goal = _last_step(tolerance) / 2 if self.wants_hessian else TOLERANCE / max(rate, EPS)
        if share * rate <= goal:
            # A damped step may be short though the minimum is far away.
            return self.wants_hessian or (rate > 0.5 and bool(self._request.reweighting))
        n, size = self.table.rows.n_obs, len(self._request.entries)
        hessian = n * size * (1 + size / 40) + size**3 / 20 + 3e5  # about in nanoseconds
        gradient = 0.45 * n * (len(self.table.spread) + 60 * self.table.classes) + 3e5
        return (
            max(rate, share) > 0.5
            or not rate  # the last step was lost in rounding, and says nothing
            or math.log(goal / share) / math.log(rate) > 3.5 + hessian / gradient
        )


def _last_step(tolerance: float) -> float:
    """The longest step that may be taken on trust, relative to the scale."""
    return tolerance**0.5 / 1.5


# Backtracking along a Newton step, one pass over the rows for each trial.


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
