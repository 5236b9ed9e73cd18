"""The rows that gradient steps run on, and how to tell that a run has arrived or gone astray."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy import ndarray

from jaxreg.backend import AnyArray, on_cpu, register
from jaxreg.caching import cached_property
from jaxreg.data.arrays import EPS
from jaxreg.design.basis import standard_basis, users_basis
from jaxreg.design.design import Design
from jaxreg.design.statistics import trimmed
from jaxreg.linalg.factors import norms, sum_squares
from jaxreg.model.losses import Loss, on_host, uncached
from jaxreg.model.penalties import L2, BaseElasticNet, Penalty, require_traceable
from jaxreg.solvers.problem import Problem
from jaxreg.traced.diagnosis import Conditioning
from jaxreg.traced.options import GradientDescent

_WORTH_A_DEVICE = 2**18  # cells in a step; a CPU takes fewer in less time than a GPU needs to start


class TracedCost(NamedTuple):
    """What a compiled scan needs to know of a cost other than that of ridge."""

    loss: Loss
    penalty: Penalty
    offset: ndarray | None


class RidgeDescent:
    """Least squares and ridge. Full-batch steps run on a factor of the Gram matrix.

    The factor's few rows have the same squared loss as all the rows, for every w and b. With
    `is_exact` it comes from QR, so that even a tiny cost is right.
    """

    def __init__(self, problem: Problem, solver: GradientDescent, is_exact: bool) -> None:
        self.problem = problem
        self.design = design = problem.design
        self.factor, self.is_from_gram = _equivalent_rows(design, is_exact)
        if solver.is_automatic:
            self.basis, self.rows = standard_basis(design, problem.penalty, self.factor)
        else:
            self.basis = users_basis(design, problem.penalty)
            self.rows = self.basis.rows(self.factor, design.shift)
        self.weights: ndarray | None = None
        self.cost: TracedCost | None = None
        self.batch_size = None
        if solver.batch_size is not None and solver.batch_size < design.dataset.n_obs:
            self.batch_size = solver.batch_size
            self._use_all_rows()
        self.is_plain = solver.optimizer is None and self.batch_size is None

    def placed(self) -> AbstractContextManager[object]:
        """Return a context that puts the steps on their device."""
        if (self.batch_size or len(self.rows)) * self.rows.shape[1] < _WORTH_A_DEVICE:
            return on_cpu()
        device = self.design.dataset.device
        return nullcontext() if device is None else jax.default_device(device)

    @cached_property
    def operands(self) -> tuple[AnyArray, AnyArray]:
        """The rows and their weights. Many rows are sent to the device once, for all the scans."""
        arrays = self.rows, self.weights
        return arrays if self.rows.size < _WORTH_A_DEVICE else jax.device_put(arrays)

    def conditioning(self, theta: ndarray, earlier: Conditioning | None) -> Conditioning:
        """Return the conditioning over the run so far, which has come to θ."""
        return earlier or Conditioning(self.design, self.factor, self.basis)

    def safe_rate(self, theta: ndarray, conditioning: Conditioning) -> float:
        beta = conditioning.figures.smoothness
        return 1 / beta if beta > 0 else 1.0

    def has_risen(self, first: float, costs: ndarray) -> bool:
        """Whether these costs show that the run, which began at the cost `first`, is diverging."""
        last, least = costs[-1], costs[costs.argmin()]
        if not last < math.inf:
            return True
        if last <= least:
            return False
        y = (self.factor + self.factor[:, :1] * self.design.shift)[:, self.design.n_params :]
        y_size = float(np.mean(y**2))
        if self.is_plain:  # a stable step never raises the cost, beyond the rounding of its terms
            return last > least + 1e-9 * first + 1e-12 * math.sqrt(least * y_size) + 1e-24 * y_size
        # Momentum and minibatches may raise it for a while.
        early = costs[: len(costs) // 2 + 1].max()
        has_exploded = last > 1e6 * max(first + y_size, early)
        return has_exploded or _keeps_growing(first + 1e-12 * y_size, costs)

    def has_converged(self, theta: ndarray, costs: ndarray) -> bool:
        # The costs usually settle the question, and the full test takes as long as a tiny run.
        last = float(costs[-1])
        y = self.factor[:, self.design.n_params :]
        variance = min(np.vecdot(y.T, y.T).tolist()) / len(y)
        if last < 1e-24 * variance:
            return True
        if self.is_plain and len(costs) > 2 and costs[-2] - last > 1e-6 * last > 1e-25 * variance:
            return False
        return self._is_minimum(*self.basis.coefficients(theta))

    def cost_size(self, w: ndarray) -> float:
        """Return the size of the terms that cancel in the cost at w."""
        squares = sum_squares(self.factor) / len(self.factor)
        in_terms = ((self.design.term_part(squares)[:, None] * w) * w).sum()
        return float(squares[self.design.n_params :].sum() + in_terms)

    def rss(self, w: ndarray, b: ndarray) -> ndarray:
        """Return the residual sums of squares, as all the rows would give them."""
        A, y = np.hsplit(self.factor, [self.design.n_params])
        residuals = A @ self.design.parameters(w, b) - y
        return sum_squares(residuals) * (self.design.dataset.total_weight / len(A))

    def _is_minimum(self, w: ndarray, b: ndarray) -> bool:
        """Whether the gradient and Newton's step are negligible, for standardised columns."""
        basis, rows = standard_basis(self.design, self.problem.penalty, self.factor)
        design, l2 = basis.design, basis.penalty.l2
        A, y = np.hsplit(rows / math.sqrt(len(rows)), [design.n_params])
        theta = basis.coordinates(w, b)
        gradient = A.T @ (A @ theta - y) + l2[:, None] * theta
        # b cannot be placed more finely than the rounding of the terms that it balances.
        level = abs(design.shift[design.n_params :]) + abs(design.term_part(design.shift)) @ abs(w)
        in_intercept = design.intercept_part(gradient)
        in_intercept *= abs(in_intercept) > 1e-14 * level
        spread = norms(y)
        tolerance = 1e-9 * np.where(spread > 0, spread, level + 1e-100)
        if (norms(gradient) > tolerance).any():
            return False
        _, singular, V = np.linalg.svd(A, full_matrices=False)
        curvature = singular**2 + V**2 @ l2
        is_curved = curvature > (1e-26 if design.is_wide else 1e-14)  # the rest count as null
        newton_step = V[is_curved] @ gradient / curvature[is_curved, None]
        return bool((norms(newton_step) <= 10 * tolerance).all())

    def _use_all_rows(self) -> None:
        chunk = self.design.dataset.in_memory().whole()
        self.rows = self.design.dense(chunk)
        self.rows += self.design.shift - self.basis.design.shift
        self.rows[:, : self.design.n_params] /= self.basis.scale.T
        self.weights = chunk.weights


class GeneralDescent(RidgeDescent):
    """Any loss and penalty. A loss other than the squared one needs a copy of all the rows."""

    def __init__(self, problem: Problem, solver: GradientDescent, is_exact: bool) -> None:
        super().__init__(problem, solver, is_exact)
        self.loss = loss = problem.loss
        p = self.design.n_params
        if not loss.is_quadratic and not self.batch_size:
            self._use_all_rows()
        offset = None
        if not loss.follows_residual:  # which takes y and the offset as they were given
            chunk = self.design.dataset.in_memory().whole()
            self.basis.design.shift[p:] = 0
            self.rows[:, p:] = chunk.y
            offset = None if chunk.offset is None else chunk.offset.astype(np.float64)
        weights = self.basis.penalty
        self._penalty = weights.map(lambda values: values[:, None])
        traced: Penalty = L2(weights.l2) if weights.is_smooth else _PerParameter(self._penalty)
        if weights.proximal is not None:
            require_traceable(weights.proximal.penalty)
            traced = _OnTerms(weights.proximal.penalty, int(self.design.has_intercept))
        self.cost = TracedCost(uncached(loss), traced, offset)
        self._offset = 0.0 if offset is None else offset
        self._host_loss = on_host(loss)
        self._is_adaptive = solver.is_automatic or solver.steps is None

    def conditioning(self, theta: ndarray, earlier: Conditioning | None) -> Conditioning:
        bound = self.loss.max_curvature
        if bound is None:  # so take the most that any row has shown
            shown = float(self._evaluate(theta)[2].max())
            bound = max(shown, earlier.curvature if earlier else 0) or 1.0
            if self.loss.is_likelihood:  # or will show, once it fits its own y
                y = self.rows[:, len(theta) :]
                bound = max(bound, float(self.loss.curvature(self.loss.link(y), y).max()))
        if earlier is not None and not bound > earlier.curvature:
            return earlier
        return Conditioning(self.design, self.factor, self.basis, bound)

    def safe_rate(self, theta: ndarray, conditioning: Conditioning) -> float:
        """Return 1/β, or a guess at it that the run will halve if the cost rises."""
        rate = super().safe_rate(theta, conditioning)
        if self.loss.max_curvature is not None:
            return rate
        usual = float(self._shares @ self._evaluate(theta)[2].max(axis=1))
        return rate * conditioning.curvature / usual if 0 < usual < math.inf else rate

    def has_risen(self, first: float, costs: ndarray) -> bool:
        if (self._penalty.positive.any() or self._penalty.proximal) and len(costs) > 1:
            costs = costs[1:]  # the start may break the constraint
        if self.loss.is_quadratic:
            return super().has_risen(first, costs)
        if not np.isfinite(costs).all():
            return True
        if not (self.is_plain and self.loss.is_smooth):
            return _keeps_growing(first, costs)
        slack = 1e-12 * max(abs(first), abs(costs[0]))
        if self._is_adaptive:
            return bool((np.diff(costs) > slack).any())
        # With bounded scores a high rate only oscillates, which a fixed number of steps may do.
        return len(costs) > 1 and costs[len(costs) // 2 :].min() > max(first, costs[0]) + slack

    def has_converged(self, theta: ndarray, costs: ndarray) -> bool:
        """Whether the optimality conditions hold, with each column in units of its spread."""
        if not self.loss.is_smooth:
            return False
        design, shares = self.design, self._shares
        A = self.rows[:, : len(theta)]
        scores = self._evaluate(theta)[1]
        gradient = A.T @ (shares[:, None] * scores)
        # The size of the scores at θ or, in case that fits perfectly, with no coefficients.
        null = theta.copy()
        design.term_part(null)[:] = 0
        squares = [shares @ (each**2).mean(axis=1) for each in (scores, self._evaluate(null)[1])]
        ones = design.intercept_part(A.T).T
        variances = shares @ (A - ones @ (shares * ones.T @ A)) ** 2
        design.intercept_part(variances)[:] = 1
        largest = np.sqrt(max(squares) * (variances + 1e-12 * shares @ A**2))[:, None]
        tolerance = np.where(self._penalty.l1 > 0, 1e-9 * self._penalty.l1, np.inf)
        tolerance = tolerance.clip(1e-13 * largest, 1e-11 * largest)
        violation = self._penalty.violation(theta, gradient)
        if (proximal := self._penalty.proximal) is not None:
            V, rates = (
                design.term_part(theta),
                0.1 / proximal.shared(design.term_part(variances) + 1),
            )
            moved = proximal.prox(V - rates[:, None] * design.term_part(gradient), rates)
            design.term_part(violation)[:] = (abs(moved - V) - 4 * EPS * abs(V)) / rates[:, None]
        return bool((violation <= tolerance).all())

    def has_wrong_gradient(
        self,
        ends: tuple[ndarray, ndarray],
        costs: ndarray,
        moves: ndarray,
        rate: float,
        beta: float,
    ) -> bool:
        """Whether a wrong gradient made a step miss J(θ⁺) ≤ J(θ) − α(1 − αβ/2)‖∇J‖².

        `ends` holds θ before and after the steps, and `moves` their squared lengths.
        """
        with np.errstate(invalid="ignore", over="ignore"):
            promised = (1 / rate - beta / 2) * moves
            shortfall = np.diff(costs) + promised - 1e-10 * np.maximum.accumulate(abs(costs))[1:]
            # β may hold only near θ, and the start may break a constraint. So check the scores too.
            return bool((shortfall > 0).any()) and any(map(self._has_wrong_scores, ends))

    def _has_wrong_scores(self, theta: ndarray) -> bool:
        """Whether most of the rows' scores lie outside the secants on either side of them."""
        A, y = np.hsplit(self.rows, [len(theta)])
        size = abs(A) @ abs(theta) + (abs(y) if self.loss.follows_residual else 1)
        nudge = 1e-5 * (size + size.mean())
        nudge[:, 1:] = 0  # of several targets or classes, only the first moves
        values, scores, _ = self._evaluate(theta)
        left = (values - self._evaluate(theta, -nudge)[0]).sum(axis=1) / nudge[:, 0]
        right = (self._evaluate(theta, nudge)[0] - values).sum(axis=1) / nudge[:, 0]
        rounding = 1e-14 * abs(values).sum(axis=1) / nudge[:, 0]
        excess = abs(scores[:, 0] - (left + right) / 2) - abs(right - left) - rounding
        return bool(self._shares @ excess.clip(0) > 1e-4 * self._shares @ abs(left + right))

    @cached_property
    def _shares(self) -> ndarray:
        weights = np.ones(len(self.rows)) if self.weights is None else self.weights
        return weights / weights.sum()

    def _evaluate(
        self, theta: ndarray, nudge: ndarray | float = 0.0
    ) -> tuple[ndarray, ndarray, ndarray]:
        """Return each row's loss, score and curvature."""
        predictions = self.rows[:, : len(theta)] @ theta + nudge + self._offset
        with np.errstate(over="ignore", invalid="ignore"):
            return self._host_loss.evaluate(predictions, self.rows[:, len(theta) :])


def _equivalent_rows(design: Design, is_exact: bool) -> tuple[ndarray, bool]:
    """Return at most d + 2 equally weighted rows with the design's mean cross-products.

    The second result says whether they come from the Gram matrix.
    """
    dataset, p = design.dataset, design.n_params
    is_short = dataset.is_in_memory and dataset.n_obs <= p + 1
    if is_short:
        R = design.row_statistics().R
    elif is_exact:
        R = trimmed(design.factored_statistics().R, p)
    else:
        R = design.statistics().pivoted_factor()
    # A few sizes, padded with rows of zeros, so that a new row count compiles nothing.
    size = min(p + 1, max(4, 1 << (len(R) - 1).bit_length()))
    rows = np.zeros((size, R.shape[1]))
    np.multiply(R, math.sqrt(size / dataset.total_weight), out=rows[: len(R)])
    return rows, not (is_short or is_exact)


def _keeps_growing(first: float, costs: ndarray) -> bool:
    """Whether all of the last quarter is well above both the start and the first half."""
    n = len(costs)
    if n < 8:
        return False
    return costs[-(n // 4) :].min() > first + abs(first) + 2 * abs(costs[: n // 2].max() - first)


@register
@dataclass(frozen=True)
class _PerParameter(BaseElasticNet):
    """A penalty whose `lam` is `PenaltyWeights`, so that the intercept can be a column."""

    def strengths(self, w: Array) -> tuple[Array, Array]:
        return self._like(self.lam.l1, w), self._like(self.lam.l2, w)

    def soft_threshold(self, w: Array, rate: Array) -> Array:
        moved = super().soft_threshold(w, rate)
        return jnp.where(self._like(self.lam.positive, w) & (moved < 0), 0, moved)

    @staticmethod
    def _like(column: Array, w: Array) -> Array:
        return column[:, 0] if w.ndim == 1 else column


@register
@dataclass(frozen=True)
class _OnTerms(Penalty):
    """The penalty `lam` on the rows of w below the intercept's, of which there are `n_ones`."""

    n_ones: int = field(default=0, metadata={"static": True})

    def value(self, w: Array) -> Array:
        return self.lam.value(w[self.n_ones :])

    def prox(self, w: Array, rate: Array) -> Array:
        return w.at[self.n_ones :].set(self.lam.prox(w[self.n_ones :], rate))
