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
    up: ndarray  # in (0, 1); times `under` it goes to zero
    down: ndarray  # 1 − up, kept apart for its digits; times `over` it goes to zero
    over: ndarray
    under: ndarray

    @property
    def give(self) -> ndarray:
        """How far a residual must move to move its dual, on the way to the optimum."""
        return self.over / self.down + self.under / self.up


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
    now = program.start(start)
    side, is_steady, proven = np.zeros(0, np.int8), False, None
    first_gap = gap = program.gap(now)
    for _ in range(_MAX_STEPS + 2 * math.isqrt(len(y))):
        is_ripe = is_steady and gap < 1e-3 * first_gap
        if is_ripe and (found := program.finish(now, side)):
            return found
        before, now = now, program.step(now, gap)
        # Of each pair that goes to zero, the one that is falling faster gets there.
        at_high = now.down * before.over < now.over * before.down
        at_low = now.up * before.under < now.under * before.up
        last, side = side, np.where(now.up > 0.5, at_high, -at_low.view(np.int8))
        is_steady, gap = np.array_equal(last, side), program.gap(now)
        # If the residuals that decide the sides are all rounding, the gap itself is the proof.
        least = EPS * program.size(now.theta)
        if gap <= least and program.is_balanced(now.theta, now.up, 100):
            proven = now, side
        if gap <= 1e-3 * least and (proven or gap <= 1e-30 * least):
            break
    if proven:
        return program.answer(proven[0].theta, proven[0].up, proven[1])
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
        self.unit = np.sqrt(np.einsum("ji,ji,i->j", A, A, share))
        self.unit[self.unit == 0] = 1
        self.A, self.ridge = A, penalty.l2 / self.unit**2
        (self.kinked,), self.rows = np.nonzero(~penalty.free), len(y)
        # No gradient can exceed `most`, so a penalty of twice that already forbids a move.
        self.most = max(-box.low, box.high)
        # Rounding tilts a flat set of optima, by a gradient that no step could remove.
        self.tolerance = max(_DUAL_TOLERANCE, rounding) * self.most
        l1 = np.minimum(penalty.l1, 2 * self.most * self.unit)[self.kinked] / self.unit[self.kinked]
        high = np.where(penalty.positive[self.kinked], 2 * self.most, l1)
        width = box.high - box.low
        self.y = np.append(y - box.softness * box.low, 0 * l1)
        self.floor, self.mass = np.append(share * box.low, -l1), np.append(share * width, l1 + high)
        self.softness = np.append(np.full(len(y), box.softness * width), 0 * l1)
        self.positive = self.kinked[penalty.positive[self.kinked]]
        # A barrier in proportion to the weights takes the same steps as on repeated rows, and so
        # the same one of several optima. Within limits: very unequal barriers slow the method.
        usual = np.median(weights)
        barrier = np.append(weights, np.ones(len(l1))).clip(usual / 30, usual * 30)
        self.slack = barrier * (width / weights.sum()) / self.mass
        self.barrier = self.mass @ self.slack
        self.is_linear = not (box.softness or self.ridge.any())
        self.lengths = np.sqrt(np.einsum("ji,ji,j->i", A, A, self.unit**-2))
        sizes = abs(y[y != 0])
        self.typical = float(np.median(sizes)) if len(sizes) else 1.0

    def times(self, theta: ndarray) -> ndarray:
        return np.concatenate([(theta / self.unit) @ self.A, theta[self.kinked]])

    def transposed_times(self, values: ndarray) -> ndarray:
        result = self.A @ values[: self.rows] / self.unit
        result[self.kinked] += values[self.rows :]
        return result

    def residual(self, theta: ndarray, up: ndarray) -> ndarray:
        residual = self.y - self.times(theta)
        return residual if self.is_linear else residual - self.softness * up

    def imbalance(self, theta: ndarray, up: ndarray) -> ndarray:
        """Minus the cost's gradient, under these duals."""
        return self.transposed_times(self.floor + self.mass * up) - self.ridge * theta

    def is_balanced(self, theta: ndarray, up: ndarray, slack: float = 1) -> bool:
        return bool((abs(self.imbalance(theta, up)) <= slack * self.tolerance).all())

    def gap(self, now: _Iterate) -> float:
        return float(self.mass @ (now.over * now.down + now.under * now.up) / self.barrier / 2)

    def size(self, theta: ndarray) -> float:
        """Of the predictions, for their rounding."""
        return float(np.linalg.norm(theta)) + 1e-3 * self.typical

    def start(self, theta: ndarray) -> _Iterate:
        """A point with every product at its goal."""
        # Near an exact fit of the rows there would be no room to move.
        theta = theta * (self.rows > 4 * len(theta))
        theta, mass = theta * self.unit, self.mass[: self.rows]
        residual = self.residual(theta, np.full(len(self.y), 0.5))[: self.rows]
        margin = mass @ abs(residual) / mass.sum() + 1e-6 * self.typical
        theta[self.positive] = np.maximum(theta[self.positive], margin / max(len(self.positive), 1))
        goal = margin * self.slack
        lean = self.residual(theta, np.full(len(self.y), 0.5)) / goal
        near = 2 / (2 + abs(lean) + np.hypot(lean, 2))
        up, down = np.where(lean > 0, 1 - near, near), np.where(lean > 0, near, 1 - near)
        return _Iterate(theta, up, down, goal / down, goal / up)

    def factor(self, give: ndarray) -> tuple[ndarray, Callable[[ndarray], ndarray]]:
        """How fast each dual answers its residual, and the solver of the normal equations."""
        stiffness = 1 / (self.softness + give)
        weights, ridge, unit = self.mass * stiffness, self.ridge.copy(), self.unit
        ridge[self.kinked] += weights[self.rows :]
        A = self.A * np.sqrt(weights[: self.rows])
        norms, everything = np.sqrt(np.vecdot(A, A)), np.arange(len(A))
        ridge = ridge * unit**2 + _DAMPING * norms**2
        inverse = ActiveInverse(A, norms, ridge, arithmetic_noise(norms), most=1500)
        return stiffness, lambda v: unit * inverse.solve(everything, unit * v)

    def step(self, now: _Iterate, gap: float) -> _Iterate:
        """Mehrotra's predictor and corrector."""
        theta, up, down, over, under = now
        stiffness, solve = self.factor(now.give)
        residual, imbalance = self.residual(theta, up), self.imbalance(theta, up)

        def towards(
            over_goal: ndarray | float, under_goal: ndarray | float, refinements: int
        ) -> _Iterate:
            """The change after which over·down and under·up would be these goals times down, up."""
            push = residual - over_goal + under_goal
            move = solve(imbalance + self.transposed_times(self.mass * stiffness * push))
            rise = stiffness * (push - self.times(move))
            for _ in range(refinements):  # great stiffness magnifies the rounding of a long move
                left = imbalance + self.transposed_times(self.mass * rise) - self.ridge * move
                if abs(left).max() <= self.tolerance / 100:
                    break
                more = solve(left)
                move, rise = move + more, rise - stiffness * self.times(more)
            d_over, d_under = (
                over_goal + over * (rise / down - 1),
                under_goal - under * (rise / up + 1),
            )
            return _Iterate(move, rise, -rise, d_over, d_under)

        def follow(change: _Iterate, share: float) -> tuple[_Iterate, float]:
            falls = [-(d / x).min() for d, x in zip(change[1:], now[1:], strict=True)]
            dual, primal = max(share, *falls[:2]), max(share, *falls[2:])
            if not self.is_linear:
                dual = primal = max(dual, primal)
            lengths = share / primal, share / dual, share / dual, share / primal, share / primal
            return _Iterate(
                *(x + t * d for x, t, d in zip(now, lengths, change, strict=True))
            ), min(lengths)

        guess = towards(0.0, 0.0, 0)
        trial, length = follow(guess, 1.0)
        goal = gap * max(self.gap(trial) / gap, 1e-2) ** 3 * self.slack
        bend = guess.up * min(1, 2 * length)  # after a short guess, its curve would mislead
        change = towards((goal + guess.over * bend) / down, (goal - guess.under * bend) / up, 4)
        return follow(change, 0.97)[0]

    def finish(self, now: _Iterate, side: ndarray) -> tuple[ndarray, ndarray] | None:
        """The exact optimum if `side` is right about which duals are at which bound."""
        is_inside, give = side == 0, now.give
        theta, up = now.theta, np.where(is_inside, now.up, side > 0)
        firm = 1e-7 * self.size(theta)
        stiffness, solve = self.factor(np.where(is_inside, np.minimum(give, firm), 1e3 * give))
        stiffness, last = stiffness * is_inside, np.inf
        for _ in range(30):  # the method of multipliers
            residual = self.residual(theta, up)
            pull = self.transposed_times(self.mass * stiffness * residual)
            move = solve(self.imbalance(theta, up) + pull)
            theta, up = theta + move, up + stiffness * (residual - self.times(move))
            if not (size := float(np.linalg.norm(move))) < last / 2:
                break
            last = size

        residual, size = self.residual(theta, up), self.size(theta)
        rounding = 16 * EPS * (abs(self.y) + size * np.append(self.lengths, 1 + 0 * self.kinked))
        is_right = (np.where(is_inside, abs(residual), -side * residual) <= rounding).all()
        up = up.clip(0, 1)
        if is_right and self.is_balanced(theta, up):
            return self.answer(theta, up, side)
        is_on_face = is_right and self.is_linear and is_inside.sum() < len(theta)
        if not (is_on_face and self.is_balanced(theta, up, 1e7)):
            return None

        # The cost still falls a little along a face. Follow it, as the simplex method would,
        # until one more residual is zero.
        move = solve(self.imbalance(theta, up))
        approach = side * self.times(move)
        (nearing,) = np.nonzero(approach > 0)
        if not len(nearing):
            return None
        lengths = abs(residual[nearing]) / approach[nearing]
        side = np.where(np.arange(len(side)) == nearing[lengths.argmin()], 0, side)
        return self.finish(now._replace(theta=theta + lengths.min() * move), side)

    def answer(self, theta: ndarray, up: ndarray, side: ndarray) -> tuple[ndarray, ndarray]:
        """With the entries that are within rounding of a kink put on it."""
        kinks = theta[self.kinked]
        # Under a huge ridge, so small an entry may still be what balances its gradient.
        is_needed = abs(self.ridge[self.kinked] * kinks) > self.tolerance
        is_needed &= side[self.rows :] * kinks < 0
        is_zero = (abs(kinks) <= 16 * EPS * self.size(theta)) & ~is_needed
        theta[self.kinked[is_zero]] = 0
        theta[self.positive] = np.maximum(theta[self.positive], 0)
        return theta / self.unit, -(self.floor + self.mass * up)[: self.rows]
