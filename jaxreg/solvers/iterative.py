"""Every loss but the squared one: where to start, which method to use, and Huber's scale."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.data.dataset import Chunk
from jaxreg.design.evaluation import Table, evaluate
from jaxreg.errors import ConvergenceError
from jaxreg.model.losses import SQUARED, Loss, on_host
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.solvers.huber import weighted_median
from jaxreg.solvers.newton import TOLERANCE, Newton
from jaxreg.solvers.piecewise import Piecewise
from jaxreg.solvers.problem import LikelihoodSums

_MAD_TO_DELTA = 1.345 / 0.6745  # 95% efficient for Gaussian noise
_ROUGH = 3e-3  # the tolerance for a fit that only serves as a start
_STEPS_BEFORE_INTERIOR = 25  # Newton's method crawls when few rows lie within Huber's δ


class Iterative:
    """Solves for one target, and starts each problem from the last one's answer."""

    def __init__(self, table: Table, loss: Loss, compiled: Loss | None = None) -> None:
        self.table, self.loss = table, loss
        self.theta = _level(table, loss)
        self._dual_gradient: ndarray | None = None
        self.newton = Newton(table, compiled or on_host(loss), self.theta)
        self._is_warm = False

    def solve(self, penalty: PenaltyWeights, tolerance: float = TOLERANCE) -> ndarray:
        """The minimiser. A loss that lacks its scale gets it from this problem, and keeps it."""
        if not self._is_warm:
            self._warm_up(penalty)
        if self.loss.lacks_scale:
            return self._solve_with_scale(penalty, tolerance)
        has_box = self.loss.box() is not None and self.table.rows.is_local
        if self.loss.is_smooth:
            try:
                steps = _STEPS_BEFORE_INTERIOR if has_box else 500
                self.theta = self.newton.solve(penalty, tolerance, steps)
                self._dual_gradient = None
                return self.theta
            except ConvergenceError:
                if not has_box:
                    raise
        piecewise = Piecewise(self.table, self.loss, self.theta)
        self.theta, self._dual_gradient = piecewise.solve(penalty), piecewise.gradient
        self.newton = Newton(self.table, self.loss, self.theta)
        return self.theta

    @property
    def gradient(self) -> ndarray:
        """Of the loss at the answer. At a kink, it is the one that proves the answer optimal."""
        if self._dual_gradient is not None:
            return self._dual_gradient
        return evaluate(self.table, self.newton.loss, self.theta).gradient

    def set_loss(self, loss: Loss) -> None:
        """Go on from the present θ with a loss of another scale."""
        self.loss = loss
        self.newton.restart(self.theta, on_host(loss))

    def _warm_up(self, penalty: PenaltyWeights) -> None:
        self._is_warm, table, loss = True, self.table, self.loss
        if not loss.is_smooth:
            return
        size = max(table.rows.n_obs // 16, 100 * len(self.theta), 2000)
        is_large = table.rows.is_local and 5 * size < table.rows.n_obs
        if is_large and self._learn_from_sample(penalty, size):
            return
        if loss.is_likelihood:
            return
        # A robust loss is flat far from the data, so least squares is the better start.
        theta = Newton(table, SQUARED, self.theta).solve(penalty, 1e-8)
        if loss.follows_residual or self._cost(penalty, theta) < self._cost(penalty, self.theta):
            self.theta = self.newton.theta = theta

    def _learn_from_sample(self, penalty: PenaltyWeights, size: int) -> bool:
        """Take the answer and the Hessian of some of the rows, which cost little."""
        few = Iterative(self.table.sample(size), self.loss, self.newton.loss)
        few.newton.wants_hessian, wanted = True, self.newton.wants_hessian
        try:
            theta = few.solve(penalty, _ROUGH)
        except ConvergenceError:  # a sample may be separable where the whole is not
            return False
        self.theta, self.newton, few.newton.wants_hessian = theta, few.newton, wanted
        self.newton.move_to(self.table)
        return True

    def _cost(self, penalty: PenaltyWeights, theta: ndarray) -> float:
        point = evaluate(self.table, self.newton.loss, theta)
        return point.value + penalty.change(0 * theta, theta) if point.is_finite else math.inf

    def _solve_with_scale(self, penalty: PenaltyWeights, tolerance: float) -> ndarray:
        """Iterate δ = 1.345·median|r|/0.6745, with secant steps between the bounds found so far."""
        template: Any = self.loss
        sizes = abs(self.table.sample(256).rows.y)
        typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0

        def least() -> float:  # residuals below this are rounding
            return 16 * EPS * (self.table.length(self.theta) + typical)

        delta, change = max(_scale(self.table, self.theta), least()), 1.0
        low, high, last = 0.0, math.inf, None
        for _ in range(500):
            self.set_loss(replace(template, delta=delta))
            # Near a perfect fit, δ is far below the size of the predictions.
            relative = min(1.0, 30 * delta / (self.table.length(self.theta) + typical))
            roughness = min(1e-5, 1e-5 * change**2)
            precision = max(tolerance, roughness * relative)
            theta = self.solve(penalty, precision)
            gap = max(_scale(self.table, theta), least()) - delta
            change = abs(gap) / delta
            if abs(gap) <= 100 * tolerance * delta + least():
                return theta if precision == tolerance else self.solve(penalty, tolerance)
            if change > 1e4 * max(roughness, tolerance):
                low, high = (delta, high) if gap > 0 else (low, delta)
            if high - low < abs(gap) / 100:  # a rough solve has misplaced one of them
                low, high = 0.0, math.inf
            proposal = delta + gap
            if last is not None and delta != last[0]:
                fall = (last[1] - gap) / (delta - last[0])
                reach = (
                    gap / max(fall, 1e-3)
                    if fall > 0
                    else 2 * (delta - last[0]) * (gap * last[1] > 0) + gap
                )
                # If over half of the rows fit exactly, the secant leads straight to zero.
                most_fall = 1000 if abs(delta + reach) < 1e-3 * delta else 4
                proposal = min(max(delta + reach, proposal / most_fall, least()), 4 * proposal)
                if not low < proposal < high:
                    proposal = (low + high) / 2 if high < math.inf else delta + gap
                # While no row changes sides, θ is linear in δ.
                ahead = theta + (theta - last[2]) * ((proposal - delta) / (delta - last[0]))
                self.theta = np.where(penalty.free | (ahead * theta > 0), ahead, 0)
            last, delta = (delta, gap, theta), max(proposal, least())
        raise ConvergenceError("the estimate of Huber's delta has not settled; give Huber a delta")


def _scale(table: Table, theta: ndarray) -> float:
    """Huber's δ for the residuals at θ, from their weighted median size."""

    def sizes(block: Chunk) -> ndarray:
        return abs(block.y - table.predict(block, theta))[:, 0]

    return _MAD_TO_DELTA * weighted_median(table, sizes)


def _level(table: Table, loss: Loss) -> ndarray:
    """θ with only an intercept, about right for a likelihood."""
    theta = np.zeros((len(table.spread), table.classes))
    if table.lead and loss.is_likelihood:
        _, _, y, weights, offset = table.prepare(table.rows.sample(4096))
        mean = np.average(y, axis=0, weights=weights)
        theta[0] = loss.link((mean * len(y) + 0.5) / (len(y) + 1))
        theta[0] -= 0 if offset is None else np.average(offset, axis=0, weights=weights)
    return theta.ravel()


# The log-likelihood and the deviance of a finished fit.


def likelihood(solved: list[Newton]) -> LikelihoodSums:
    value, least = np.transpose([_totals(newton) for newton in solved])
    return LikelihoodSums(-value, 2 * np.maximum(value - least, 0))


def _totals(newton: Newton) -> ndarray:
    """The weighted sum of the losses, and that of a model that fits every row as well as can be."""
    table, loss, total = newton.table, newton.loss, newton.table.rows.total_weight
    value, rounding = newton.value()
    if loss.is_classifier:
        return np.array([total * value, 0.0])

    # The solver's last pass has the sum already, but for a term in y alone.
    rows = table.rows
    y = rows.y[:, 0] if rows.y.shape[1] == 1 and rows.n_obs == len(rows.y) else None
    if (
        y is not None
        and rounding < 1e-13
        and y.max() < 2**16
        and (y == (whole := y.astype(int))).all()
    ):
        weights = np.bincount(whole, rows.weights)
        counts = np.arange(len(weights), dtype=float)
        least = weights @ loss.value(loss.link(counts), counts)
        omitted = least - weights @ loss.evaluate(loss.link(counts), counts)[0]
        return np.array([total * value + omitted, least])

    def visit(block: Chunk) -> ndarray:
        weights = np.ones(len(block.y)) if block.weights is None else block.weights
        predictions = table.predict(block, newton.theta), loss.link(block.y)
        return np.array([weights @ loss.value(each, block.y)[:, 0] for each in predictions])

    return table.reduce(visit, np.add)
