"""An interior-point method for piecewise linear and quadratic losses, finished exactly.

Every term of the cost is the maximum of a·r − softness·a²/2 over a dual a in a box. That holds for
a row's loss, and for |θⱼ| and θⱼ ≥ 0, which are rows with the residual −θⱼ.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.errors import ConvergenceError
from jaxreg.linalg.gram_schmidt import ActiveInverse, arithmetic_noise
from jaxreg.model.losses import Box
from jaxreg.model.penalties import PenaltyWeights

_MAX_STEPS = 200  # besides some for the rows, since extreme quantiles need more on many rows
# Where the optimum is not unique, the normal equations become singular as it comes near.
# This ridge, relative to their diagonal, keeps their solution accurate enough to refine.
_DAMPING = 1e-13
_DUAL_TOLERANCE = 1e-13  # on the gradient, relative to the most that a column's gradient can be


class _Iterate(NamedTuple):
    """The dual is low + width·up. At the optimum r − softness·a = over − under."""

    theta: ndarray
    dual: ndarray  # in (0, 1); times `under` it goes to zero
    dual_slack: ndarray  # 1 − up, kept apart for its digits; times `over` it goes to zero
    over: ndarray
    under: ndarray

    @property
    def barrier_curvature(self) -> ndarray:
        """How far a residual must move to move its dual, on the way to the optimum."""
        return self.over / self.dual_slack + self.under / self.dual


def solve_program(
    A: ndarray,
    y: ndarray,
    weights: ndarray,
    box: Box,
    penalty: PenaltyWeights,
    start: ndarray,
    rounding: float,
) -> tuple[ndarray, ndarray]:
    """Minimise the mean loss of y − θ·A plus the penalty. Return θ, and the loss's gradient in θ·A.

    `rounding` is that of A's entries, relative to their size.
    """
    program = _Program(A, y, weights, box, penalty, rounding)
    point = program.start(start)
    side, is_side_stable, fallback = np.zeros(0, np.int8), False, None
    first_gap = gap = program.gap(point)
    for _ in range(_MAX_STEPS + 2 * math.isqrt(len(y))):
        may_polish = is_side_stable and gap < 1e-3 * first_gap
        if may_polish and (found := program.polish(point, side)):
            return found
        before, point = point, program.step(point, gap)
        # Of each pair that goes to zero, the one that is falling faster gets there.
        at_high = point.dual_slack * before.over < point.over * before.dual_slack
        at_low = point.dual * before.under < point.under * before.dual
        last, side = side, np.where(point.dual > 0.5, at_high, -at_low.view(np.int8))
        is_side_stable, gap = np.array_equal(last, side), program.gap(point)
        # If the residuals that decide the sides are all rounding, the gap itself is the proof.
        least = EPS * program.size(point.theta)
        if gap <= least and program.is_dual_feasible(point.theta, point.dual, 100):
            fallback = point, side
        if gap <= 1e-3 * least and (fallback or gap <= 1e-30 * least):
            break
    if fallback:
        return program.solution(fallback[0].theta, fallback[0].dual, fallback[1])
    raise ConvergenceError(
        "the interior-point method has not converged; the columns may be almost dependent, "
        "so pass scale='zscore' with a penalty, or drop one"
    )


class _Program:
    """The rows and the penalty's kinks as one list of terms, on columns of unit size."""

    def __init__(
        self,
        A: ndarray,
        y: ndarray,
        weights: ndarray,
        box: Box,
        penalty: PenaltyWeights,
        rounding: float,
    ) -> None:
        share = weights / weights.sum()
        self.scale = np.sqrt(np.einsum("ji,ji,i->j", A, A, share))
        self.scale[self.scale == 0] = 1
        self.A, self.ridge = A, penalty.l2 / self.scale**2
        (self.kinked,), self.n_rows = np.nonzero(~penalty.free), len(y)
        # No gradient can exceed `most`, so a penalty of twice that already forbids a move.
        self.max_gradient = max(-box.low, box.high)
        # Rounding tilts a flat set of optima, by a gradient that no step could remove.
        self.tolerance = max(_DUAL_TOLERANCE, rounding) * self.max_gradient
        l1 = (
            np.minimum(penalty.l1, 2 * self.max_gradient * self.scale)[self.kinked]
            / self.scale[self.kinked]
        )
        high = np.where(penalty.positive[self.kinked], 2 * self.max_gradient, l1)
        width = box.high - box.low
        self.y = np.append(y - box.softness * box.low, 0 * l1)
        self.lows, self.widths = (
            np.append(share * box.low, -l1),
            np.append(share * width, l1 + high),
        )
        self.softness = np.append(np.full(len(y), box.softness * width), 0 * l1)
        self.positive = self.kinked[penalty.positive[self.kinked]]
        # A barrier in proportion to the weights takes the same steps as on repeated rows, and so
        # the same one of several optima. Within limits: very unequal barriers slow the method.
        usual = np.median(weights)
        barrier = np.append(weights, np.ones(len(l1))).clip(usual / 30, usual * 30)
        self.barrier_weights = barrier * (width / weights.sum()) / self.widths
        self.total_barrier = self.widths @ self.barrier_weights
        self.is_linear = not (box.softness or self.ridge.any())
        self.row_norms = np.sqrt(np.einsum("ji,ji,j->i", A, A, self.scale**-2))
        sizes = abs(y[y != 0])
        self.typical_y = float(np.median(sizes)) if len(sizes) else 1.0

    def matvec(self, theta: ndarray) -> ndarray:
        return np.concatenate([(theta / self.scale) @ self.A, theta[self.kinked]])

    def rmatvec(self, values: ndarray) -> ndarray:
        result = self.A @ values[: self.n_rows] / self.scale
        result[self.kinked] += values[self.n_rows :]
        return result

    def residual(self, theta: ndarray, dual: ndarray) -> ndarray:
        residual = self.y - self.matvec(theta)
        return residual if self.is_linear else residual - self.softness * dual

    def infeasibility(self, theta: ndarray, dual: ndarray) -> ndarray:
        """Minus the cost's gradient, under these duals."""
        return self.rmatvec(self.lows + self.widths * dual) - self.ridge * theta

    def is_dual_feasible(self, theta: ndarray, dual: ndarray, slack: float = 1) -> bool:
        return bool((abs(self.infeasibility(theta, dual)) <= slack * self.tolerance).all())

    def gap(self, point: _Iterate) -> float:
        return float(
            self.widths
            @ (point.over * point.dual_slack + point.under * point.dual)
            / self.total_barrier
            / 2
        )

    def size(self, theta: ndarray) -> float:
        """Of the predictions, for their rounding."""
        return float(np.linalg.norm(theta)) + 1e-3 * self.typical_y

    def start(self, theta: ndarray) -> _Iterate:
        """A point with every product at its goal."""
        # Near an exact fit of the rows there would be no room to move.
        theta = theta * (self.n_rows > 4 * len(theta))
        theta, widths = theta * self.scale, self.widths[: self.n_rows]
        residual = self.residual(theta, np.full(len(self.y), 0.5))[: self.n_rows]
        margin = widths @ abs(residual) / widths.sum() + 1e-6 * self.typical_y
        theta[self.positive] = np.maximum(theta[self.positive], margin / max(len(self.positive), 1))
        goal = margin * self.barrier_weights
        ratio = self.residual(theta, np.full(len(self.y), 0.5)) / goal
        near = 2 / (2 + abs(ratio) + np.hypot(ratio, 2))
        dual, dual_slack = np.where(ratio > 0, 1 - near, near), np.where(ratio > 0, near, 1 - near)
        return _Iterate(theta, dual, dual_slack, goal / dual_slack, goal / dual)

    def factor(self, barrier_curvature: ndarray) -> tuple[ndarray, Callable[[ndarray], ndarray]]:
        """How fast each dual answers its residual, and the solver of the normal equations."""
        sensitivity = 1 / (self.softness + barrier_curvature)
        weights, ridge, scale = self.widths * sensitivity, self.ridge.copy(), self.scale
        ridge[self.kinked] += weights[self.n_rows :]
        A = self.A * np.sqrt(weights[: self.n_rows])
        norms, everything = np.sqrt(np.vecdot(A, A)), np.arange(len(A))
        ridge = ridge * scale**2 + _DAMPING * norms**2
        inverse = ActiveInverse(A, norms, ridge, arithmetic_noise(norms), max_columns=1500)
        return sensitivity, lambda v: scale * inverse.solve(everything, scale * v)

    def step(self, point: _Iterate, gap: float) -> _Iterate:
        """Mehrotra's predictor and corrector."""
        theta, dual, dual_slack, over, under = point
        sensitivity, solve = self.factor(point.barrier_curvature)
        residual, infeasibility = self.residual(theta, dual), self.infeasibility(theta, dual)

        def direction(
            over_goal: ndarray | float, under_goal: ndarray | float, refinements: int
        ) -> _Iterate:
            """The change after which over·down and under·up would be these goals times down, up."""
            push = residual - over_goal + under_goal
            d_theta = solve(infeasibility + self.rmatvec(self.widths * sensitivity * push))
            d_dual = sensitivity * (push - self.matvec(d_theta))
            for _ in range(refinements):  # great stiffness magnifies the rounding of a long move
                left = infeasibility + self.rmatvec(self.widths * d_dual) - self.ridge * d_theta
                if abs(left).max() <= self.tolerance / 100:
                    break
                more = solve(left)
                d_theta, d_dual = d_theta + more, d_dual - sensitivity * self.matvec(more)
            d_over, d_under = (
                over_goal + over * (d_dual / dual_slack - 1),
                under_goal - under * (d_dual / dual + 1),
            )
            return _Iterate(d_theta, d_dual, -d_dual, d_over, d_under)

        def advance(change: _Iterate, share: float) -> tuple[_Iterate, float]:
            falls = [-(d / x).min() for d, x in zip(change[1:], point[1:], strict=True)]
            dual_limit, primal_limit = max(share, *falls[:2]), max(share, *falls[2:])
            if not self.is_linear:
                dual_limit = primal_limit = max(dual_limit, primal_limit)
            lengths = (
                share / primal_limit,
                share / dual_limit,
                share / dual_limit,
                share / primal_limit,
                share / primal_limit,
            )
            return _Iterate(
                *(x + t * d for x, t, d in zip(point, lengths, change, strict=True))
            ), min(lengths)

        predictor = direction(0.0, 0.0, 0)
        trial, length = advance(predictor, 1.0)
        goal = gap * max(self.gap(trial) / gap, 1e-2) ** 3 * self.barrier_weights
        bend = predictor.dual * min(1, 2 * length)  # after a short guess, its curve would mislead
        change = direction(
            (goal + predictor.over * bend) / dual_slack, (goal - predictor.under * bend) / dual, 4
        )
        return advance(change, 0.97)[0]

    def polish(self, point: _Iterate, side: ndarray) -> tuple[ndarray, ndarray] | None:
        """The exact optimum if `side` is right about which duals are at which bound."""
        is_inside, barrier_curvature = side == 0, point.barrier_curvature
        theta, dual = point.theta, np.where(is_inside, point.dual, side > 0)
        firm = 1e-7 * self.size(theta)
        sensitivity, solve = self.factor(
            np.where(is_inside, np.minimum(barrier_curvature, firm), 1e3 * barrier_curvature)
        )
        sensitivity, last = sensitivity * is_inside, np.inf
        for _ in range(30):  # the method of multipliers
            residual = self.residual(theta, dual)
            pull = self.rmatvec(self.widths * sensitivity * residual)
            d_theta = solve(self.infeasibility(theta, dual) + pull)
            theta, dual = theta + d_theta, dual + sensitivity * (residual - self.matvec(d_theta))
            if not (size := float(np.linalg.norm(d_theta))) < last / 2:
                break
            last = size

        residual, size = self.residual(theta, dual), self.size(theta)
        rounding = 16 * EPS * (abs(self.y) + size * np.append(self.row_norms, 1 + 0 * self.kinked))
        is_right = (np.where(is_inside, abs(residual), -side * residual) <= rounding).all()
        dual = dual.clip(0, 1)
        if is_right and self.is_dual_feasible(theta, dual):
            return self.solution(theta, dual, side)
        is_on_face = is_right and self.is_linear and is_inside.sum() < len(theta)
        if not (is_on_face and self.is_dual_feasible(theta, dual, 1e7)):
            return None

        # The cost still falls a little along a face. Follow it, as the simplex method would,
        # until one more residual is zero.
        d_theta = solve(self.infeasibility(theta, dual))
        approach = side * self.matvec(d_theta)
        (nearing,) = np.nonzero(approach > 0)
        if not len(nearing):
            return None
        lengths = abs(residual[nearing]) / approach[nearing]
        side = np.where(np.arange(len(side)) == nearing[lengths.argmin()], 0, side)
        return self.polish(point._replace(theta=theta + lengths.min() * d_theta), side)

    def solution(self, theta: ndarray, dual: ndarray, side: ndarray) -> tuple[ndarray, ndarray]:
        """With the entries that are within rounding of a kink put on it."""
        kinks = theta[self.kinked]
        # Under a huge ridge, so small an entry may still be what balances its gradient.
        is_needed = abs(self.ridge[self.kinked] * kinks) > self.tolerance
        is_needed &= side[self.n_rows :] * kinks < 0
        is_zero = (abs(kinks) <= 16 * EPS * self.size(theta)) & ~is_needed
        theta[self.kinked[is_zero]] = 0
        theta[self.positive] = np.maximum(theta[self.positive], 0)
        return theta / self.scale, -(self.lows + self.widths * dual)[: self.n_rows]
