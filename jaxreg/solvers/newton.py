"""Newton's method for any smooth loss, with the active-set method for each step's quadratic."""

import math

import numpy as np
from numpy import ndarray

from jaxreg.core.losses import SQUARED, Loss
from jaxreg.data.arrays import EPS
from jaxreg.errors import ConvergenceError
from jaxreg.solvers.active.working import ActiveSet, gram_root, has_outsiders, working_set
from jaxreg.solvers.expansion import Point, Request, expand, update_slope
from jaxreg.solvers.price import Price
from jaxreg.solvers.separation import no_minimum, refuse_separation
from jaxreg.solvers.table import Table

TOLERANCE = 1e-13  # on the estimated error of the predictions, relative to their own scale

_GRAM_CONDITION = 1e4  # beyond this, the Hessian comes from QR


class Newton:
    """Minimises the table's mean loss plus a price, from the last answer and the last Hessian.

    A pass without the Hessian costs a fraction of one with it, so a Hessian is kept for as long as
    each step is much shorter than the one before.
    """

    def __init__(self, table: Table, loss: Loss, theta: ndarray) -> None:
        self.table, self.loss, self.theta = table, loss, theta
        self.wants_hessian = False  # at the answer, for standard errors
        self._spread = np.repeat(table.spread, table.classes)
        self._point: Point | None = None
        self._request = Request(np.empty(0, int), math.inf, False)  # behind the model
        self._model: ActiveSet | None = None
        self._radius = math.inf
        self._rate = 1.0  # by which the Hessian in hand shrinks each step

    @property
    def slope(self) -> ndarray:
        assert self._point is not None
        return self._point.slope

    def value(self) -> tuple[float, float]:
        """The mean of what `loss.expand` gives at the answer, and its rounding error."""
        point = self._point
        if point is None or point.value is None:
            point = expand(self.table, self.loss, self.theta)
        assert point.value is not None
        return point.value + point.slope @ (self.theta - point.theta), point.rounding / 64

    def restart(self, theta: ndarray, loss: Loss) -> None:
        """Go on from θ with a similar loss. The Hessian is kept."""
        self.theta, self.loss, self._point = theta, loss, None
        self._rate = max(self._rate, 1e-3)

    def move_to(self, table: Table) -> None:
        """Go on from a sample to all the rows."""
        if self._model is not None and table.gram is not None and table.classes == 1:
            # Much of the Hessian's sampling error is that of the cross-products, which are known.
            entries = self._request.entries
            own = expand(self.table, SQUARED, self.theta, Request(entries, math.inf, False)).root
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
            exact = Request(request.entries, math.inf, self._is_ill_conditioned())
            point = expand(self.table, self.loss, self.theta, exact)
        assert point.root is not None
        return point.root

    def solve(self, price: Price, tolerance: float = TOLERANCE, max_steps: int = 500) -> ndarray:
        point = self._point or self._begin(price)
        if self._point is not None:  # a new price; the Hessian has yet to prove itself on it
            point, self._rate = point._replace(root=None), max(self._rate, 1e-2)
        previous, is_stale, slow_steps = math.inf, False, 0
        last_step = tolerance**0.5 / 1.5  # at most, and relative to the scale
        for _ in range(max_steps):
            if is_stale or self._lacks_columns(price, point):
                point = self._expand(point.theta, self._ask(price, point))
            step, is_fresh = self._step(price, point), point.root is not None
            size, scale, error = self._length(step), self._scale(point), self._error(price, point)
            share = size / scale if size else 0.0

            # With a fresh Hessian the error is squared. With an old one, it keeps falling as it did.
            if is_fresh:
                self._rate = min(2 * share, 1.0)
                is_slow = size > previous / 2
                rate = self._rate if self.loss.is_convex and not is_slow else size / previous or 1
            else:
                self._rate = rate = size / previous if previous < math.inf else self._rate
                is_slow = False
            left = share * rate / max(1 - rate, 1e-3)
            is_undamped = point.pull <= 0.1 * point.bend * self._request.radius
            is_close = (
                left <= tolerance and share <= last_step and (is_fresh or not self.wants_hessian)
            )
            if is_close and error * EPS <= (10 * last_step if is_undamped else tolerance):
                return self._finish(point, point.theta + step)
            if is_slow and error <= 32 and not self._may_escape(price, step, scale):
                return self._finish(point, point.theta)  # the slope is all rounding
            slow_steps += is_slow
            if is_slow and slow_steps >= 3:
                refuse_separation(self.table, self.loss, price, point.theta, step)

            if point.value is None and size > 0.1 * self._reach(point, 0.0):
                point = self._expand(point.theta, None)  # a long step must be checked by value
            found = self._search(
                price, point, step, self._is_worth_renewing(share, rate, last_step)
            )
            is_stale = found is None and not is_fresh
            if found is not None:
                point, previous = found[0], size if found[1] == 1 and size else math.inf
            elif is_fresh:
                if error <= 1e3 and not self._may_escape(price, step, scale):
                    return self._finish(point, point.theta)
                break
        raise no_minimum(self.loss, price)

    def _begin(self, price: Price) -> Point:
        first = price.is_smooth and self._model is None
        point = self._expand(self.theta, self._ask(price, None) if first else None)
        if not point.is_finite:
            raise ConvergenceError(
                "the loss or its derivative is NaN or infinite where the solver starts; "
                "check the loss function, and the size of y and of any offset"
            )
        return point

    def _finish(self, point: Point, theta: ndarray) -> ndarray:
        self._point, self.theta = point, theta
        return theta

    def _expand(self, theta: ndarray, request: Request | None) -> Point:
        point = expand(self.table, self.loss, theta, request)
        self._adopt(point, request)
        return point

    def _adopt(self, point: Point, request: Request | None) -> None:
        if request is not None and point.root is not None:
            self._use(point.root, request, point.bend)

    def _use(self, root: ndarray, request: Request, bend: float) -> None:
        noise = np.repeat(self.table.noise, self.table.classes)[request.entries]
        self._model, self._request = ActiveSet(root, None, noise * math.sqrt(bend)), request

    def _ask(self, price: Price, point: Point | None) -> Request:
        """A Hessian of the entries that may matter."""
        entries = np.arange(len(self.theta))
        if point is not None:
            entries = working_set(price, point.theta, point.slope, self._spread)
        entries = entries[~self._pinned(price)[entries]]
        return Request(entries, self._radius, self._is_ill_conditioned())

    def _pinned(self, price: Price) -> ndarray:
        """Adding to every class alike changes nothing, so where that is free the last stays put."""
        k = self.table.classes
        return (np.arange(len(price.l1)) % k == k - 1) & ~price.penalised & price.free & (k > 1)

    def _is_ill_conditioned(self) -> bool:
        inverse = None if self._model is None else self._model.inverse
        return inverse is not None and inverse.condition() > _GRAM_CONDITION

    def _lacks_columns(self, price: Price, point: Point) -> bool:
        if self._model is None:
            return True
        known = self._pinned(price)
        known[self._request.entries] = True
        if known.all():
            return False
        is_used = (point.theta != 0) | price.free
        tolerance = 32 * self._noise(point)
        return bool(is_used[~known].any()) or has_outsiders(price, point.slope, tolerance, known)

    def _step(self, price: Price, point: Point) -> ndarray:
        """To the minimum of the quadratic model plus the price."""
        assert self._model is not None
        entries, step = self._request.entries, np.zeros(len(point.theta))
        theta, slope = point.theta[entries], point.slope[entries]
        pull = point.pull / math.sqrt(point.bend) if point.bend else 0.0
        step[entries] = self._model.step(price.take(entries), theta, slope, pull)
        return step

    def _search(
        self, price: Price, point: Point, step: ndarray, renew: bool
    ) -> tuple[Point, float] | None:
        """A point along the step where the cost is lower, and the share of the step to it."""
        theta, size = point.theta, self._length(step)
        step = (theta + step) - theta  # as rounding will leave it
        promise = point.slope @ step + price.change(theta, theta + step)
        share = min(1.0, 1e3 * (point.level + self._reach(point, 1.0)) / size) if size else 1.0
        for attempt in range(60):
            moved = theta + step if share == 1 else theta + share * step
            request = None
            if renew and not attempt and share == 1:
                request = self._ask(price, point._replace(theta=moved))
            is_near = not attempt and self.loss.is_convex and size < 0.1 * self._reach(point, 0.0)
            if is_near and request is None:
                trial = update_slope(self.table, self.loss, point, moved)
            else:
                trial = expand(self.table, self.loss, moved, request)
            penalty = price.change(theta, moved)
            rise = (point.slope + trial.slope) @ (moved - theta) / 2 if trial.is_finite else 0.0
            if trial.value is not None and point.value is not None:
                # The slopes see more finely than the values, but only over a short step.
                measured = trial.value - point.value
                rise = measured if abs(measured + penalty) > point.rounding else rise
            if trial.is_finite and rise + penalty <= 1e-4 * share * min(promise, 0):
                self._radius = share * size if share < 0.1 else 10 * self._radius
                if share < 1:
                    return self._expand(moved, self._ask(price, trial)), share
                self._adopt(trial, request)
                return trial, share
            if point.root is None or share * size <= EPS * self._length(theta):
                return None
            # The lowest point of the parabola through what is known, within safe bounds.
            best = -promise * share / (2 * (rise + penalty - promise * share) or 1)
            share *= min(max(best, 0.1), 0.5) if trial.is_finite else 0.1
        return None

    def _length(self, theta: ndarray) -> float:
        return float(np.linalg.norm(self._spread * theta))

    def _reach(self, point: Point, default: float) -> float:
        """How far the predictions must move for the rows' slopes to change by their own size."""
        bend = point.bend + point.pull / self._radius
        return point.pull / bend if bend > 1e-30 * point.pull else default

    def _scale(self, point: Point) -> float:
        return self._reach(point, 0.0) + 0.03 * (self._length(point.theta) + point.level)

    def _noise(self, point: Point) -> ndarray:
        """What rounding adds to each entry of the slope."""
        size = point.pull + point.bend * (self._length(point.theta) + point.level)
        return EPS * size * self._spread

    def _error(self, price: Price, point: Point) -> float:
        """The largest error in the optimality conditions, in units of the slope's rounding."""
        blur = np.repeat(self.table.noise, self.table.classes) * point.pull * ~price.penalised
        noise = self._noise(point) + blur / 32
        return float((price.violation(point.theta, point.slope) / (noise + 1e-300)).max())

    def _may_escape(self, price: Price, step: ndarray, scale: float) -> bool:
        """Whether θ still moves where nothing holds it, though the slope has vanished."""
        return self.loss.is_likelihood and self._length(step * ~price.penalised) > 1e-3 * min(
            scale, 1
        )

    def _is_worth_renewing(self, share: float, rate: float, last_step: float) -> bool:
        """Whether the pass after a step of this size should make a Hessian, to save later passes."""
        goal = last_step / 2 if self.wants_hessian else TOLERANCE / max(rate, EPS)
        if share * rate <= goal:
            return self.wants_hessian
        n, size = self.table.rows.n_obs, len(self._request.entries)
        hessian = n * size * (1 + size / 40) + size**3 / 20 + 3e5  # about in nanoseconds
        slope = 0.45 * n * (len(self.table.spread) + 60 * self.table.classes) + 3e5
        return rate > 0.5 or math.log(goal / share) / math.log(rate) > 3.5 + hessian / slope
