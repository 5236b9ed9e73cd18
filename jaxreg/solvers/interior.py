"""A primal-dual interior-point method for piecewise linear and quadratic losses.

Every term of the cost is the maximum of a·r − softness·a²/2 over a dual a in an interval. That
holds for a row's loss, and for |θⱼ| and θⱼ ≥ 0, which are terms with the residual r = −θⱼ.
The steps are Mehrotra's predictor-corrector. Once they show which duals end at a bound, the answer
is polished: the remaining equations are solved exactly, and the optimality conditions are checked.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.errors import ConvergenceError
from jaxreg.linalg.gram_schmidt import ActiveInverse, arithmetic_noise
from jaxreg.model.losses import DualForm
from jaxreg.model.penalties import PenaltyWeights

_MAX_STEPS = 200  # besides some for the rows, since extreme quantiles need more on many rows
# Where the optimum is not unique, the normal equations become singular as it comes near.
# This ridge, relative to their diagonal, keeps their solution accurate enough to refine.
_DAMPING = 1e-13
_DUAL_TOLERANCE = 1e-13  # on the gradient, relative to the most that a column's gradient can be
_POLISH_GAP = 1e-3  # of the first duality gap; any earlier, a polish would seldom succeed
_TO_BOUNDARY = 0.97  # the fraction of the way to the boundary that a step may go
_BARRIER_RANGE = 30  # around the median weight, since very unequal barriers slow the method


def solve_interior_point(
    A: ndarray,
    y: ndarray,
    weights: ndarray,
    dual_form: DualForm,
    penalty: PenaltyWeights,
    start: ndarray,
    rounding: float,
) -> tuple[ndarray, ndarray]:
    """Minimise the mean loss of y − θ·A plus the penalty. Return θ and the weighted scores.

    `rounding` is that of A's entries, relative to their size.
    """
    program = _Program(A, y, weights, dual_form, penalty, rounding)
    point = program.start(start)
    first_gap = gap = program.duality_gap(point)
    side = np.zeros(0, np.int8)
    is_side_stable = False
    fallback = None
    for _ in range(_MAX_STEPS + 2 * math.isqrt(len(y))):
        may_polish = is_side_stable and gap < _POLISH_GAP * first_gap
        if may_polish and (polished := program.polish(point, side)):
            return polished
        previous, point = point, program.step(point, gap)
        previous_side, side = side, _guess_sides(previous, point)
        is_side_stable = np.array_equal(previous_side, side)
        gap = program.duality_gap(point)
        # If the residuals that decide the sides are all rounding, the gap itself is the proof.
        negligible = EPS * program.prediction_size(point.theta)
        if gap <= negligible and program.is_dual_feasible(point.theta, point.dual, within=100):
            fallback = point.theta, point.dual, side
        if gap <= 1e-3 * negligible and (fallback or gap <= 1e-30 * negligible):
            break
    if fallback:
        return program.solution(*fallback)
    raise ConvergenceError(
        "the interior-point method has not converged; the columns may be almost dependent, "
        "so pass scale='zscore' with a penalty, or drop one"
    )


class _Iterate(NamedTuple):
    """The primal and dual variables, or a change in them.

    At the optimum, r − softness·a = over − under. By complementary slackness, under·dual and
    over·dual_slack are then zero.
    """

    theta: ndarray
    dual: ndarray  # a, with its interval mapped to (0, 1)
    dual_slack: ndarray  # 1 − dual, kept apart for its digits
    over: ndarray  # the primal slacks, both positive
    under: ndarray

    @property
    def barrier_curvature(self) -> ndarray:
        """The second derivative of the barrier in each dual, in its primal-dual form."""
        return self.over / self.dual_slack + self.under / self.dual


def _guess_sides(previous: _Iterate, point: _Iterate) -> ndarray:
    """Guess where each dual will end: 1 at its upper bound, −1 at its lower, and 0 between.

    Of each complementary pair, the one that is falling faster is taken to reach zero.
    """
    at_high = point.dual_slack * previous.over < point.over * previous.dual_slack
    at_low = point.dual * previous.under < point.under * previous.dual
    return np.where(point.dual > 0.5, at_high, -at_low.view(np.int8))


class _Program:
    """The cost as one list of terms: the rows, and then the penalty's kinks.

    θ is held for columns scaled to a root mean square of 1. The weighted dual of a term is
    lows + widths·dual.
    """

    def __init__(
        self,
        A: ndarray,
        y: ndarray,
        weights: ndarray,
        dual_form: DualForm,
        penalty: PenaltyWeights,
        rounding: float,
    ) -> None:
        fractions = weights / weights.sum()
        self.A = A
        self.n_rows = len(y)
        self.scale = np.sqrt(np.einsum("ji,ji,i->j", A, A, fractions))
        self.scale[self.scale == 0] = 1
        self.row_norms = np.sqrt(np.einsum("ji,ji,j->i", A, A, self.scale**-2))
        sizes = abs(y[y != 0])
        self.typical_y = float(np.median(sizes)) if len(sizes) else 1.0

        max_gradient = max(-dual_form.low, dual_form.high)
        # Rounding tilts a flat set of optima, by a gradient that no step could remove.
        self.tolerance = max(_DUAL_TOLERANCE, rounding) * max_gradient
        self.ridge = penalty.l2 / self.scale**2
        self.is_linear = not (dual_form.softness or self.ridge.any())
        (self.kinked,) = np.nonzero(~penalty.free)  # indices into θ, like the next
        self.positive = self.kinked[penalty.positive[self.kinked]]

        # A penalty of twice the largest possible gradient already forbids a move.
        l1 = np.minimum(penalty.l1, 2 * max_gradient * self.scale)
        l1 = l1[self.kinked] / self.scale[self.kinked]
        high = np.where(penalty.positive[self.kinked], 2 * max_gradient, l1)
        width = dual_form.high - dual_form.low
        self.y = np.append(y - dual_form.softness * dual_form.low, 0 * l1)
        self.lows = np.append(fractions * dual_form.low, -l1)
        self.widths = np.append(fractions * width, l1 + high)
        self.softness = np.append(np.full(len(y), dual_form.softness * width), 0 * l1)

        # A barrier in proportion to the weights takes the same steps as on repeated rows, and so
        # finds the same one of several optima.
        median = np.median(weights)
        barrier = np.append(weights, np.ones(len(l1)))
        barrier = barrier.clip(median / _BARRIER_RANGE, median * _BARRIER_RANGE)
        self.barrier_weights = barrier * (width / weights.sum()) / self.widths
        self.total_barrier = self.widths @ self.barrier_weights

    def matvec(self, theta: ndarray) -> ndarray:
        return np.concatenate([(theta / self.scale) @ self.A, theta[self.kinked]])

    def rmatvec(self, values: ndarray) -> ndarray:
        result = self.A @ values[: self.n_rows] / self.scale
        result[self.kinked] += values[self.n_rows :]
        return result

    def residual(self, theta: ndarray, dual: ndarray) -> ndarray:
        """Return r − softness·a for each term."""
        residual = self.y - self.matvec(theta)
        return residual if self.is_linear else residual - self.softness * dual

    def infeasibility(self, theta: ndarray, dual: ndarray) -> ndarray:
        """Return the dual infeasibility, which is minus the Lagrangian's gradient in θ."""
        return self.rmatvec(self.lows + self.widths * dual) - self.ridge * theta

    def is_dual_feasible(self, theta: ndarray, dual: ndarray, within: float = 1) -> bool:
        return bool((abs(self.infeasibility(theta, dual)) <= within * self.tolerance).all())

    def duality_gap(self, point: _Iterate) -> float:
        """Return the duality gap per unit of barrier, which textbooks call μ."""
        products = point.over * point.dual_slack + point.under * point.dual
        return float(self.widths @ products / self.total_barrier / 2)

    def prediction_size(self, theta: ndarray) -> float:
        return float(np.linalg.norm(theta)) + 1e-3 * self.typical_y

    def start(self, theta: ndarray) -> _Iterate:
        """Return a first point, with every complementary product on the central path."""
        # With few rows, start from zero: near an exact fit there would be no room to move.
        theta = theta * (self.n_rows > 4 * len(theta)) * self.scale
        halfway = np.full(len(self.y), 0.5)
        widths = self.widths[: self.n_rows]
        residual = self.residual(theta, halfway)[: self.n_rows]
        margin = widths @ abs(residual) / widths.sum() + 1e-6 * self.typical_y
        theta[self.positive] = np.maximum(theta[self.positive], margin / max(len(self.positive), 1))
        goal = margin * self.barrier_weights
        # Solve goal/(1 − dual) − goal/dual = residual, for the distance to the nearer bound.
        ratio = self.residual(theta, halfway) / goal
        near = 2 / (2 + abs(ratio) + np.hypot(ratio, 2))
        dual = np.where(ratio > 0, 1 - near, near)
        dual_slack = np.where(ratio > 0, near, 1 - near)
        return _Iterate(theta, dual, dual_slack, over=goal / dual_slack, under=goal / dual)

    def factor(self, barrier_curvature: ndarray) -> tuple[ndarray, Callable[[ndarray], ndarray]]:
        """Return each dual's sensitivity to its residual, and a solver of the normal equations."""
        sensitivity = 1 / (self.softness + barrier_curvature)
        weights = self.widths * sensitivity
        A = self.A * np.sqrt(weights[: self.n_rows])
        norms = np.sqrt(np.vecdot(A, A))
        ridge = self.ridge.copy()
        ridge[self.kinked] += weights[self.n_rows :]
        ridge = ridge * self.scale**2 + _DAMPING * norms**2
        inverse = ActiveInverse(A, norms, ridge, arithmetic_noise(norms), max_columns=1500)
        everything = np.arange(len(A))
        return sensitivity, lambda v: self.scale * inverse.solve(everything, self.scale * v)

    def step(self, point: _Iterate, gap: float) -> _Iterate:
        """Take one step of Mehrotra's predictor-corrector method."""
        theta, dual, dual_slack, over, under = point
        sensitivity, solve = self.factor(point.barrier_curvature)
        residual = self.residual(theta, dual)
        infeasibility = self.infeasibility(theta, dual)

        def direction(
            over_goal: ndarray | float, under_goal: ndarray | float, refinements: int
        ) -> _Iterate:
            """Return Newton's direction towards given complementary products.

            Those are over_goal·dual_slack and under_goal·dual, at the current point.
            """
            right = residual - over_goal + under_goal
            d_theta = solve(infeasibility + self.rmatvec(self.widths * sensitivity * right))
            d_dual = sensitivity * (right - self.matvec(d_theta))
            for _ in range(refinements):  # a high sensitivity magnifies the rounding of d_theta
                error = infeasibility + self.rmatvec(self.widths * d_dual) - self.ridge * d_theta
                if abs(error).max() <= self.tolerance / 100:
                    break
                correction = solve(error)
                d_theta = d_theta + correction
                d_dual = d_dual - sensitivity * self.matvec(correction)
            d_over = over_goal + over * (d_dual / dual_slack - 1)
            d_under = under_goal - under * (d_dual / dual + 1)
            return _Iterate(d_theta, d_dual, -d_dual, d_over, d_under)

        predictor = direction(0.0, 0.0, refinements=0)
        trial, length = self.advance(point, predictor, to_boundary=1.0)
        centring = max(self.duality_gap(trial) / gap, 1e-2) ** 3
        goal = gap * centring * self.barrier_weights
        # After a short predictor step, its full second-order term would mislead.
        predicted_dual = predictor.dual * min(1, 2 * length)
        over_goal = (goal + predictor.over * predicted_dual) / dual_slack
        under_goal = (goal - predictor.under * predicted_dual) / dual
        corrector = direction(over_goal, under_goal, refinements=4)
        return self.advance(point, corrector, _TO_BOUNDARY)[0]

    def advance(
        self, point: _Iterate, change: _Iterate, to_boundary: float
    ) -> tuple[_Iterate, float]:
        """Move by the fraction-to-the-boundary rule. Return the point and its step length."""
        falls = [-(d / x).min() for d, x in zip(change[1:], point[1:], strict=True)]
        dual_length = to_boundary / max(to_boundary, *falls[:2])
        primal_length = to_boundary / max(to_boundary, *falls[2:])
        if not self.is_linear:  # only a linear program allows two lengths
            dual_length = primal_length = min(dual_length, primal_length)
        lengths = primal_length, dual_length, dual_length, primal_length, primal_length
        moved = _Iterate(*(x + t * d for x, t, d in zip(point, lengths, change, strict=True)))
        return moved, min(lengths)

    def polish(self, point: _Iterate, side: ndarray) -> tuple[ndarray, ndarray] | None:
        """Return the exact solution if `side` is right about the duals, and otherwise None."""
        is_inside = side == 0
        theta = point.theta
        dual = np.where(is_inside, point.dual, side > 0)
        # The method of multipliers drives the residuals of the duals inside to zero.
        curvature = point.barrier_curvature
        capped = np.minimum(curvature, 1e-7 * self.prediction_size(theta))
        sensitivity, solve = self.factor(np.where(is_inside, capped, 1e3 * curvature))
        sensitivity = sensitivity * is_inside
        last_length = np.inf
        for _ in range(30):
            residual = self.residual(theta, dual)
            from_residual = self.rmatvec(self.widths * sensitivity * residual)
            d_theta = solve(self.infeasibility(theta, dual) + from_residual)
            theta = theta + d_theta
            dual = dual + sensitivity * (residual - self.matvec(d_theta))
            length = float(np.linalg.norm(d_theta))
            if not length < last_length / 2:
                break
            last_length = length

        residual = self.residual(theta, dual)
        term_norms = np.append(self.row_norms, np.ones(len(self.kinked)))
        rounding = 16 * EPS * (abs(self.y) + self.prediction_size(theta) * term_norms)
        if not (np.where(is_inside, abs(residual), -side * residual) <= rounding).all():
            return None
        dual = dual.clip(0, 1)
        if self.is_dual_feasible(theta, dual):
            return self.solution(theta, dual, side)
        is_on_face = self.is_linear and is_inside.sum() < len(theta)
        if not (is_on_face and self.is_dual_feasible(theta, dual, within=1e7)):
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
        """Return θ unscaled and the weighted scores. Entries within rounding of a kink become 0."""
        kinks = theta[self.kinked]
        # Under a huge ridge, so small an entry may still be what balances its gradient.
        is_needed = abs(self.ridge[self.kinked] * kinks) > self.tolerance
        is_needed &= side[self.n_rows :] * kinks < 0
        is_zero = (abs(kinks) <= 16 * EPS * self.prediction_size(theta)) & ~is_needed
        theta[self.kinked[is_zero]] = 0
        theta[self.positive] = np.maximum(theta[self.positive], 0)
        return theta / self.scale, -(self.lows + self.widths * dual)[: self.n_rows]
