"""Guess the signs of θ, solve for the entries that are not zero, and correct the guess.

It runs on NumPy arrays for `fit` and on traced JAX arrays for `solve`, so it works with masks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxreg.core.namespace import Matrix, apply_if, namespace, repeat_while
from jaxreg.solvers.price import Price

_IDLE_ROUNDS = 40  # in a row that change no sign; a usable factor needs two or three


class Quadratic(NamedTuple):
    """A convex quadratic in θ, without the penalty."""

    slope: Callable[[Matrix], Matrix]
    # (active, v, is_slow) ↦ about (Hessian + l2)⁻¹v on the active entries. The last argument says
    # that the solves so far have not been accurate enough.
    solve: Callable[[Matrix, Matrix, Matrix], Matrix]
    norms: Matrix  # the roots of the Hessian's diagonal
    noise: Matrix  # in the slope, apart from what θ's own size brings
    rank: Any  # at most


class _State(NamedTuple):
    theta: Matrix
    sign: Matrix
    slope: Matrix
    best: Matrix  # the last θ that solved its guess
    best_slope: Matrix
    is_bold: Matrix
    is_done: Matrix
    solves: Matrix
    idle: Matrix


def minimise(
    quadratic: Quadratic, price: Price, start: Matrix, is_solved: bool = False
) -> tuple[Matrix, Matrix]:
    """The minimiser, and whether it meets the optimality conditions up to rounding.

    `is_solved` says that the start is the minimiser among the points with its signs.
    A bold round drops at once every entry that a solve gives the wrong sign. If that has not
    lowered the cost, a cautious round follows, which moves only as far as the first zero and
    cannot fail to. So no guess comes up twice. On a singular block the solve is damped; its long
    step along the null direction then ends at a zero, which swaps one column for another.
    """
    xp, free, norms = namespace(start), price.free, quadratic.norms
    eps = float(xp.finfo(start.dtype).eps)

    def step(state: _State) -> _State:
        theta, sign, slope, best, best_slope, is_bold, _, solves, idle = state
        active = free | (sign != 0)
        move = -quadratic.solve(active, slope + price.l2 * theta + price.l1 * sign, idle % 4 == 3)
        crossing = (sign != 0) & (sign * (theta + move) <= 0)
        times = xp.where(crossing, abs(theta) / xp.where(move != 0, abs(move), 1), 1)
        first, is_over = times.min(), ~crossing.any()
        theta = theta + xp.where(is_bold & ~is_over, 0, first) * move
        leaving = (crossing & (is_bold | (times <= first))) | (sign * theta < 0)
        theta, sign = xp.where(leaving, 0, theta), xp.where(leaving, 0, sign)
        slope = quadratic.slope(theta)
        moved = _State(
            theta, sign, slope, best, best_slope, is_bold, state.is_done, solves + 1, idle
        )
        return apply_if(is_over, judge, moved)

    def judge(state: _State) -> _State:
        """End a round: stop, or keep the better θ and let in the columns that pull hardest."""
        theta, _, slope, best, best_slope, is_bold, _, solves, idle = state
        size = xp.sqrt(((norms * theta) ** 2).sum())
        tolerance = quadratic.noise + eps * (8 + idle) * (norms * size + abs(slope))
        is_done = (price.violation(theta, slope) <= tolerance).all()
        gain = ((slope + best_slope) * (theta - best)).sum() / 2 + price.change(best, theta)
        retreat = is_bold & (gain >= 0) & ~is_done
        theta, slope = xp.where(retreat, best, theta), xp.where(retreat, best_slope, slope)

        excess, held = price.excess(slope), (theta != 0) | free
        pull = xp.where(~held & (excess > tolerance), excess / xp.where(norms > 0, norms, 1), 0)
        count = held.sum()
        room = xp.where(price.l2.any(), len(theta), xp.maximum(quadratic.rank - count, 1))
        newcomers = xp.minimum(xp.minimum(8 + count // 2, room), len(theta))
        entering = (pull > 0) & (pull >= xp.sort(pull)[len(theta) - newcomers])
        sign = xp.where(entering, -xp.sign(slope), xp.where(free, 0, xp.sign(theta)))
        idle = xp.where((xp.sign(theta) == xp.sign(best)).all() | (gain >= 0), idle + 1, 0)
        return _State(theta, sign, slope, theta, slope, ~retreat, is_done, solves, idle)

    def goes_on(state: _State) -> Matrix:
        has_time = (state.solves < 200 + 20 * len(start)) & (state.idle < _IDLE_ROUNDS)
        return ~state.is_done & has_time & xp.isfinite(state.theta).all()

    slope, sign = quadratic.slope(start), xp.where(free, 0, xp.sign(start))
    yes, no, zero = xp.asarray(True), xp.asarray(False), xp.asarray(0, start.dtype)
    state = _State(start, sign, slope, start, slope, no if is_solved else yes, no, zero, zero)
    end = repeat_while(goes_on, step, judge(state) if is_solved else state)
    return end.best, end.is_done
