"""Guess the signs of θ, solve for the entries that are not zero, and correct the guess.

It runs on NumPy arrays for `fit` and on traced JAX arrays for `solve`, so it works with masks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxreg.core.namespace import AnyArray, apply_if, namespace, repeat_while
from jaxreg.solvers.price import PenaltyWeights

_IDLE_ROUNDS = 40  # in a row that change no sign; a usable factor needs two or three


class Quadratic(NamedTuple):
    """A convex quadratic in θ, without the penalty."""

    gradient: Callable[[AnyArray], AnyArray]
    # (active, v, is_slow) ↦ about (Hessian + l2)⁻¹v on the active entries. The last argument says
    # that the solves so far have not been accurate enough.
    solve: Callable[[AnyArray, AnyArray, AnyArray], AnyArray]
    norms: AnyArray  # the roots of the Hessian's diagonal
    noise: AnyArray  # in the gradient, apart from what θ's own size brings
    rank: Any  # at most


class _SignState(NamedTuple):
    theta: AnyArray
    sign: AnyArray
    gradient: AnyArray
    best: AnyArray  # the last θ that solved its guess
    best_gradient: AnyArray
    is_bold: AnyArray
    is_done: AnyArray
    solves: AnyArray
    idle: AnyArray


def minimise_by_signs(
    quadratic: Quadratic, penalty: PenaltyWeights, start: AnyArray, is_solved: bool = False
) -> tuple[AnyArray, AnyArray]:
    """The minimiser, and whether it meets the optimality conditions up to rounding.

    `is_solved` says that the start is the minimiser among the points with its signs.
    A bold round drops at once every entry that a solve gives the wrong sign. If that has not
    lowered the cost, a cautious round follows, which moves only as far as the first zero and
    cannot fail to. So no guess comes up twice. On a singular block the solve is damped; its long
    step along the null direction then ends at a zero, which swaps one column for another.
    """
    xp, free, norms = namespace(start), penalty.free, quadratic.norms
    eps = float(xp.finfo(start.dtype).eps)

    def step(state: _SignState) -> _SignState:
        theta, sign, gradient, best, best_gradient, is_bold, _, solves, idle = state
        active = free | (sign != 0)
        move = -quadratic.solve(
            active, gradient + penalty.l2 * theta + penalty.l1 * sign, idle % 4 == 3
        )
        crossing = (sign != 0) & (sign * (theta + move) <= 0)
        times = xp.where(crossing, abs(theta) / xp.where(move != 0, abs(move), 1), 1)
        first, is_over = times.min(), ~crossing.any()
        theta = theta + xp.where(is_bold & ~is_over, 0, first) * move
        leaving = (crossing & (is_bold | (times <= first))) | (sign * theta < 0)
        theta, sign = xp.where(leaving, 0, theta), xp.where(leaving, 0, sign)
        gradient = quadratic.gradient(theta)
        moved = _SignState(
            theta, sign, gradient, best, best_gradient, is_bold, state.is_done, solves + 1, idle
        )
        return apply_if(is_over, judge, moved)

    def judge(state: _SignState) -> _SignState:
        """End a round: stop, or keep the better θ and let in the columns that pull hardest."""
        theta, _, gradient, best, best_gradient, is_bold, _, solves, idle = state
        size = xp.sqrt(((norms * theta) ** 2).sum())
        tolerance = quadratic.noise + eps * (8 + idle) * (norms * size + abs(gradient))
        is_done = (penalty.violation(theta, gradient) <= tolerance).all()
        gain = ((gradient + best_gradient) * (theta - best)).sum() / 2 + penalty.change(best, theta)
        retreat = is_bold & (gain >= 0) & ~is_done
        theta, gradient = xp.where(retreat, best, theta), xp.where(retreat, best_gradient, gradient)

        excess, held = penalty.excess(gradient), (theta != 0) | free
        pull = xp.where(~held & (excess > tolerance), excess / xp.where(norms > 0, norms, 1), 0)
        count = held.sum()
        room = xp.where(penalty.l2.any(), len(theta), xp.maximum(quadratic.rank - count, 1))
        newcomers = xp.minimum(xp.minimum(8 + count // 2, room), len(theta))
        entering = (pull > 0) & (pull >= xp.sort(pull)[len(theta) - newcomers])
        sign = xp.where(entering, -xp.sign(gradient), xp.where(free, 0, xp.sign(theta)))
        idle = xp.where((xp.sign(theta) == xp.sign(best)).all() | (gain >= 0), idle + 1, 0)
        return _SignState(theta, sign, gradient, theta, gradient, ~retreat, is_done, solves, idle)

    def goes_on(state: _SignState) -> AnyArray:
        has_time = (state.solves < 200 + 20 * len(start)) & (state.idle < _IDLE_ROUNDS)
        return ~state.is_done & has_time & xp.isfinite(state.theta).all()

    gradient, sign = quadratic.gradient(start), xp.where(free, 0, xp.sign(start))
    yes, no, zero = xp.asarray(True), xp.asarray(False), xp.asarray(0, start.dtype)
    state = _SignState(
        start, sign, gradient, start, gradient, no if is_solved else yes, no, zero, zero
    )
    end = repeat_while(goes_on, step, judge(state) if is_solved else state)
    return end.best, end.is_done
