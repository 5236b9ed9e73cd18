"""The rows that gradient steps run on, and how to tell that a run has arrived or gone astray."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy import ndarray

from jaxreg.backend import on_cpu, register
from jaxreg.caching import cached_property
from jaxreg.model.losses import afresh, on_host
from jaxreg.model.penalties import L2, Penalty, PenaltyWeights
from jaxreg.model.scaling import Scaling
from jaxreg.solvers.choose import Problem
from jaxreg.traced.diagnosis import Conditioning
from jaxreg.traced.options import GradientDescent
from jaxreg.traced.standin import StandIn

# At most d + 2 rows whose squared loss, for every w and b, equals that of all n rows.


_WORTH_A_DEVICE = 2**18  # cells in a step; a CPU takes fewer in less time than a GPU needs to start


class SquaresCourse:
    """Least squares and ridge. Full-batch steps run on the few rows that stand in for all."""

    def __init__(self, rows: StandIn, scaling: Scaling | None, solver: GradientDescent) -> None:
        self.rows, n = rows, rows.design.rows.n_obs
        self.frame = rows.standard_frame() if solver.is_automatic else rows.user_frame(scaling)
        self.batch_size = solver.batch_size if (solver.batch_size or math.inf) < n else None
        self.is_monotone = solver.optimizer is None and self.batch_size is None
        self.table, self.weights = self._all_rows() if self.batch_size else (self.frame.table, None)
        self.is_quadratic, self.is_proximal = True, False
        self.terms: Any = None  # the loss, penalty and offset, if they are not those of ridge

    def placed(self) -> AbstractContextManager[Any]:
        """A context that puts the steps on their device."""
        cells = (self.batch_size or len(self.table)) * self.table.shape[1]
        device = self.rows.design.rows.device
        if cells < _WORTH_A_DEVICE:
            return on_cpu()
        return nullcontext() if device is None else jax.default_device(device)

    @cached_property
    def operands(self) -> tuple[Any, Any]:
        """The table and its weights. A large one is sent to the device once for all the chunks."""
        data = self.table, self.weights
        return data if self.table.size < _WORTH_A_DEVICE else jax.device_put(data)

    def conditioning(self, theta: ndarray, earlier: Conditioning | None) -> Conditioning:
        """Over the run so far, which has come to θ."""
        return earlier or Conditioning(self.rows, self.frame)

    def safe_rate(self, theta: ndarray, conditioning: Conditioning) -> float:
        beta = conditioning.figures.smoothness
        return 1 / beta if beta > 0 else 1.0

    def has_risen(self, first: float, curve: ndarray) -> bool:
        """A stable plain step never raises the cost; momentum and minibatches may, for a while."""
        last, least = curve[-1], curve.min()
        if not last < math.inf:
            return True
        if last <= least:
            return False
        y_size = float(np.mean(self.rows.user_frame().y ** 2))
        if self.is_monotone:  # the slack covers the rounding of a cost with large terms
            return last > least + 1e-9 * first + 1e-12 * math.sqrt(least * y_size) + 1e-24 * y_size
        early = curve[: len(curve) // 2 + 1].max()
        return last > 1e6 * max(first + y_size, early) or _keeps_growing(
            first + 1e-12 * y_size, curve
        )

    def has_converged(self, theta: ndarray, curve: ndarray) -> bool:
        # The curve usually settles the question, and the full test costs as much as a tiny run.
        rows, last = self.rows, float(curve[-1])
        y = rows.Z[:, rows.design.inputs :]
        variance = min(np.vecdot(y.T, y.T).tolist()) / len(y)
        if last < 1e-24 * variance:
            return True
        if (
            self.is_monotone
            and len(curve) > 2
            and curve[-2] - last > 1e-6 * last > 1e-25 * variance
        ):
            return False
        flattest = 1e-26 if rows.design.is_wide else 1e-14
        return rows.standard_frame().is_minimum(*self.frame.leave(theta), flattest)

    def _all_rows(self) -> tuple[ndarray, ndarray | None]:
        design, block = self.rows.design, self.rows.design.rows.whole()
        Z = design.unweighted(block)
        Z += design.shift - self.frame.centre
        Z[:, : design.inputs] /= self.frame.unit.T
        return Z, block.weights


class GeneralCourse(SquaresCourse):
    """Any loss and penalty. A loss other than the squared one needs a copy of all the rows."""

    def __init__(
        self, problem: Problem, rows: StandIn, scaling: Scaling | None, solver: GradientDescent
    ) -> None:
        super().__init__(rows, scaling, solver)
        design, self.loss, penalty, _ = problem
        p, unit, self.offset = design.inputs, self.frame.unit, None
        if not self.loss.is_quadratic and not self.batch_size:
            self.table, self.weights = self._all_rows()
        if not self.loss.follows_residual:
            block, self.frame.centre[p:] = design.rows.whole(), 0
            self.table[:, p:] = block.y
            self.offset = None if block.offset is None else block.offset.astype(np.float64)
        self.penalty = PenaltyWeights(
            penalty.l1[:, None] / unit, self.frame.lam, penalty.positive[:, None]
        )
        is_smooth = penalty.is_smooth
        self.is_quadratic, self.is_proximal = self.loss.is_quadratic, not is_smooth
        traced = L2(self.penalty.l2[:, 0]) if is_smooth else _Priced(self.penalty)
        self.terms = afresh(self.loss), traced, self.offset
        self._on_host = on_host(self.loss)
        self._is_adaptive = solver.is_automatic or solver.steps is None

    def conditioning(self, theta: ndarray, earlier: Conditioning | None) -> Conditioning:
        bend = self.loss.max_curvature
        if bend is None:  # it has no bound, so take the most that any row has shown
            bend = max(float(self._expand(theta)[2].max()), earlier.bend if earlier else 0) or 1.0
            if self.loss.is_likelihood:  # or will show, once it fits its own y
                y = self.table[:, len(theta) :]
                bend = max(bend, float(self.loss.curvature(self.loss.link(y), y).max()))
        is_same = earlier is not None and not bend > earlier.bend
        return earlier if earlier and is_same else Conditioning(self.rows, self.frame, bend)

    def safe_rate(self, theta: ndarray, conditioning: Conditioning) -> float:
        """1/β, or a guess at it that the run will halve if the cost rises."""
        rate = super().safe_rate(theta, conditioning)
        if self.loss.max_curvature is not None:
            return rate
        usual = float(self._share() @ self._expand(theta)[2].max(axis=1))
        return rate * conditioning.bend / usual if 0 < usual < math.inf else rate

    def breaks_lemma(
        self,
        start: ndarray,
        end: ndarray,
        curve: ndarray,
        moves: ndarray,
        rate: float,
        conditioning: Conditioning,
    ) -> bool:
        """Whether a wrong gradient made a step miss J(θ⁺) ≤ J(θ) − α(1 − αβ/2)‖∇J‖²."""
        with np.errstate(invalid="ignore", over="ignore"):
            promised = (1 / rate - conditioning.figures.smoothness / 2) * moves  # a move is α∇J
            shortfall = np.diff(curve) + promised - 1e-10 * np.maximum.accumulate(abs(curve))[1:]
        # β may hold only near θ, and the start may break a constraint. So ask the values too.
        return bool((shortfall > 0).any()) and any(map(self._has_wrong_gradient, (start, end)))

    def _has_wrong_gradient(self, theta: ndarray) -> bool:
        """Whether most of the rows' gradients lie outside the secants on either side of them."""
        A = self.table[:, : len(theta)]
        with np.errstate(invalid="ignore", over="ignore"):
            level = abs(A) @ abs(theta) + (
                abs(self.table[:, len(theta) :]) if self.loss.follows_residual else 1
            )
            step = 1e-5 * (level + level.mean()) * (np.arange(theta.shape[1]) == 0)
            (low, *_), (mid, gradient, _), (high, *_) = (
                self._expand(theta, t * step) for t in (-1, 0, 1)
            )
            left, right = ((b - a).sum(axis=1) / step[:, 0] for a, b in ((low, mid), (mid, high)))
            excess = (
                abs(gradient[:, 0] - (left + right) / 2)
                - abs(right - left)
                - 1e-14 * abs(mid).sum(axis=1) / step[:, 0]
            )
            return bool(self._share() @ excess.clip(0) > 1e-4 * self._share() @ abs(left + right))

    def has_risen(self, first: float, curve: ndarray) -> bool:
        curve = curve[
            int(self.penalty.positive.any() and len(curve) > 1) :
        ]  # it may start infeasible
        if self.loss.is_quadratic:
            return super().has_risen(first, curve)
        if not np.isfinite(curve).all():
            return True
        if not (self.is_monotone and self.loss.is_smooth):
            return _keeps_growing(first, curve)
        # A bounded gradient makes a high rate oscillate, which a fixed number of steps may do.
        slack = 1e-12 * max(abs(first), abs(curve[0]))
        if self._is_adaptive:
            return bool((np.diff(curve) > slack).any())
        return len(curve) > 1 and curve[len(curve) // 2 :].min() > max(first, curve[0]) + slack

    def has_converged(self, theta: ndarray, curve: ndarray) -> bool:
        """Whether the optimality conditions hold, with each column in units of its spread."""
        if not self.loss.is_smooth:
            return False
        A, share, lead = self.table[:, : len(theta)], self._share(), self.frame.lead
        gradient = A.T @ (share[:, None] * self._expand(theta)[1])
        # The size of rows' gradients at θ or, in case that fits perfectly, with no coefficients.
        level = theta * (np.arange(len(theta)) < lead)[:, None]
        pull = np.sqrt(
            max(share @ (self._expand(at)[1] ** 2).mean(axis=1) for at in (theta, level))
        )
        rest = A[:, lead:] - A[:, :lead] @ (share * A[:, :lead].T @ A[:, lead:])
        most = pull * np.sqrt(np.append(np.ones(lead), share @ rest**2) + 1e-12 * share @ A**2)
        tolerance = np.where(self.penalty.l1 > 0, 1e-9 * self.penalty.l1, np.inf)
        tolerance = tolerance.clip(1e-13 * most[:, None], 1e-11 * most[:, None])
        return bool((self.penalty.violation(theta, gradient) <= tolerance).all())

    def _share(self) -> ndarray:
        weights = np.ones(len(self.table)) if self.weights is None else self.weights
        return weights / weights.sum()

    def _expand(self, theta: ndarray, nudge: Any = 0.0) -> tuple[ndarray, ndarray, ndarray]:
        prediction = self.table[:, : len(theta)] @ theta + nudge
        prediction += 0 if self.offset is None else self.offset
        with np.errstate(over="ignore", invalid="ignore"):
            return self._on_host.evaluate(prediction, self.table[:, len(theta) :])


def _keeps_growing(first: float, curve: ndarray) -> bool:
    """Whether all of the last quarter is well above both the start and the first half."""
    n = len(curve)
    return n >= 8 and curve[-(n // 4) :].min() > first + abs(first) + 2 * abs(
        curve[: n // 2].max() - first
    )


@register
@dataclass(frozen=True)
class _Priced(Penalty):
    """A penalty whose `lam` is a penalty, so that the intercept can be one of its columns."""

    def strengths(self, w: Array) -> tuple[Array, Array]:
        return self._like(self.lam.l1, w), self._like(self.lam.l2, w)

    def prox(self, w: Array, rate: Array) -> Array:
        shrunk = super().prox(w, rate)
        return jnp.where(self._like(self.lam.positive, w) & (shrunk < 0), 0, shrunk)

    @staticmethod
    def _like(column: Array, w: Array) -> Array:
        return column[:, 0] if w.ndim == 1 else column
