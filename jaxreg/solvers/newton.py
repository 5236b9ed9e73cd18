"""Newton's method for any smooth loss, with the active-set method for each step's quadratic."""

import math

import numpy as np
from numpy import ndarray

from jaxreg.core.losses import Loss
from jaxreg.data.arrays import EPS
from jaxreg.errors import ConvergenceError
from jaxreg.solvers.active.working import ActiveSet, has_outsiders, working_set
from jaxreg.solvers.expansion import Point, Request, expand
from jaxreg.solvers.price import Price
from jaxreg.solvers.separation import no_minimum, refuse_separation
from jaxreg.solvers.table import Table

TOLERANCE = 1e-13  # on the estimated error of the predictions, relative to their own scale

_LAST_STEP = 1e4  # times the tolerance, at most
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

    @property
    def slope(self) -> ndarray:
        assert self._point is not None
        return self._point.slope

    def restart(self, theta: ndarray, loss: Loss, table: Table | None = None) -> None:
        """Go on from θ with a similar loss, or on more rows. The Hessian is kept."""
        self.theta, self.loss, self.table, self._point = theta, loss, table or self.table, None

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
        previous, is_stale, slow_steps = math.inf, False, 0
        for _ in range(max_steps):
            if is_stale or self._lacks_columns(price, point):
                point = self._expand(point.theta, self._ask(price, point))
            step = self._step(price, point)
            size, scale = self._length(step), self._scale(point)
            rate = size / previous if 0 < previous < math.inf else None
            error = self._violation(price, point)

            left = size * min(1 if rate is None else rate / max(1 - rate, EPS), 1e3)
            is_close = left <= tolerance * scale and size <= _LAST_STEP * tolerance * scale
            is_undamped = point.pull <= 0.1 * point.bend * self._request.radius
            if is_close and error * EPS <= tolerance * (1e2 * _LAST_STEP if is_undamped else 1):
                return self._finish(point, point.theta + step)
            is_slow = rate is not None and rate > 0.5 and point.root is not None
            if is_slow and error <= 32 and not self._may_escape(price, step, scale):
                return self._finish(point, point.theta)  # the slope is all rounding
            slow_steps += is_slow
            if slow_steps >= 3 and is_slow:
                refuse_separation(self.table, self.loss, price, point.theta, step)

            is_last = rate is not None and size * rate <= _LAST_STEP * tolerance * scale
            is_far = size > 0.3 * scale if rate is None else rate > self._worthwhile_rate()
            renew = self.wants_hessian if is_last else is_far
            found = self._search(price, point, step, renew)
            is_stale = found is None and point.root is None
            if found is not None:
                point, share = found
                previous = size if share == 1 else math.inf
            elif not is_stale:
                if error <= 1e3 and not self._may_escape(price, step, scale):
                    return self._finish(point, point.theta)
                break
        raise no_minimum(self.loss, price)

    def _begin(self, price: Price) -> Point:
        first = self._model is None and price.is_smooth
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
            noise = np.repeat(self.table.noise, self.table.classes)[request.entries]
            self._model = ActiveSet(point.root, None, noise * math.sqrt(point.bend))
            self._request = request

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
            trial = expand(self.table, self.loss, moved, request)
            penalty, rise = price.change(theta, moved), trial.value - point.value
            if (
                trial.is_finite and abs(rise + penalty) <= point.rounding
            ):  # the slopes see more finely
                rise = (point.slope + trial.slope) @ (moved - theta) / 2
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

    def _violation(self, price: Price, point: Point) -> float:
        """The largest error in the optimality conditions, in units of the slope's rounding."""
        blur = np.repeat(self.table.noise, self.table.classes) * point.pull * ~price.penalised
        noise = self._noise(point) + blur / 32
        return float((price.violation(point.theta, point.slope) / (noise + 1e-300)).max())

    def _may_escape(self, price: Price, step: ndarray, scale: float) -> bool:
        """Whether θ still moves where nothing holds it, though the slope has vanished."""
        return self.loss.is_likelihood and self._length(step * ~price.penalised) > 1e-3 * min(
            scale, 1
        )

    def _worthwhile_rate(self) -> float:
        """Steps that shrink more slowly than this are worth a new Hessian."""
        return min(0.4, 0.05 + len(self._request.entries) ** 2 / len(self.theta) / 2500)
