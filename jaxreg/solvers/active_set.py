"""The active-set method on the host, over a working set of the columns that may matter."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.backend import AnyArray, apply_if, namespace, repeat_while
from jaxreg.data.arrays import EPS
from jaxreg.linalg.gram_schmidt import ActiveInverse, arithmetic_noise
from jaxreg.model.penalties import PenaltyWeights

# Guess the signs of θ, solve for the entries that are not zero, and correct the guess.
# It runs on NumPy arrays for `fit` and on traced JAX arrays for `solve`, so it works with masks.


_MAX_IDLE_ROUNDS = 40  # in a row that change no sign; a usable factor needs two or three


class Quadratic(NamedTuple):
    """A convex quadratic in θ, without the penalty."""

    gradient: Callable[[AnyArray], AnyArray]
    # (active, v, is_slow) ↦ about (Hessian + l2)⁻¹v on the active entries. The last argument says
    # that the solves so far have not been accurate enough.
    solve: Callable[[AnyArray, AnyArray, AnyArray], AnyArray]
    norms: AnyArray  # the roots of the Hessian's diagonal
    noise: AnyArray  # in the gradient, apart from what θ's own size brings
    max_rank: Any  # at most


class _SignState(NamedTuple):
    theta: AnyArray
    sign: AnyArray
    gradient: AnyArray
    best: AnyArray  # the last θ that solved its guess
    best_gradient: AnyArray
    is_block: AnyArray
    is_done: AnyArray
    solves: AnyArray
    idle_rounds: AnyArray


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
        theta, sign, gradient, best, best_gradient, is_block, _, solves, idle_rounds = state
        active = free | (sign != 0)
        move = -quadratic.solve(
            active, gradient + penalty.l2 * theta + penalty.l1 * sign, idle_rounds % 4 == 3
        )
        crossing = (sign != 0) & (sign * (theta + move) <= 0)
        fractions = xp.where(crossing, abs(theta) / xp.where(move != 0, abs(move), 1), 1)
        first, is_feasible = fractions.min(), ~crossing.any()
        theta = theta + xp.where(is_block & ~is_feasible, 0, first) * move
        leaving = (crossing & (is_block | (fractions <= first))) | (sign * theta < 0)
        theta, sign = xp.where(leaving, 0, theta), xp.where(leaving, 0, sign)
        gradient = quadratic.gradient(theta)
        moved = _SignState(
            theta,
            sign,
            gradient,
            best,
            best_gradient,
            is_block,
            state.is_done,
            solves + 1,
            idle_rounds,
        )
        return apply_if(is_feasible, end_round, moved)

    def end_round(state: _SignState) -> _SignState:
        """End a round: stop, or keep the better θ and let in the columns that pull hardest."""
        theta, _, gradient, best, best_gradient, is_block, _, solves, idle_rounds = state
        size = xp.sqrt(((norms * theta) ** 2).sum())
        tolerance = quadratic.noise + eps * (8 + idle_rounds) * (norms * size + abs(gradient))
        is_done = (penalty.violation(theta, gradient) <= tolerance).all()
        cost_change = ((gradient + best_gradient) * (theta - best)).sum() / 2 + penalty.change(
            best, theta
        )
        goes_back = is_block & (cost_change >= 0) & ~is_done
        theta, gradient = (
            xp.where(goes_back, best, theta),
            xp.where(goes_back, best_gradient, gradient),
        )

        excess, in_use = penalty.excess(gradient), (theta != 0) | free
        priority = xp.where(
            ~in_use & (excess > tolerance), excess / xp.where(norms > 0, norms, 1), 0
        )
        count = in_use.sum()
        room = xp.where(penalty.l2.any(), len(theta), xp.maximum(quadratic.max_rank - count, 1))
        newcomers = xp.minimum(xp.minimum(8 + count // 2, room), len(theta))
        entering = (priority > 0) & (priority >= xp.sort(priority)[len(theta) - newcomers])
        sign = xp.where(entering, -xp.sign(gradient), xp.where(free, 0, xp.sign(theta)))
        idle_rounds = xp.where(
            (xp.sign(theta) == xp.sign(best)).all() | (cost_change >= 0), idle_rounds + 1, 0
        )
        return _SignState(
            theta, sign, gradient, theta, gradient, ~goes_back, is_done, solves, idle_rounds
        )

    def goes_on(state: _SignState) -> AnyArray:
        has_time = (state.solves < 200 + 20 * len(start)) & (state.idle_rounds < _MAX_IDLE_ROUNDS)
        return ~state.is_done & has_time & xp.isfinite(state.theta).all()

    gradient, sign = quadratic.gradient(start), xp.where(free, 0, xp.sign(start))
    yes, no, zero = xp.asarray(True), xp.asarray(False), xp.asarray(0, start.dtype)
    state = _SignState(
        start, sign, gradient, start, gradient, no if is_solved else yes, no, zero, zero
    )
    end = repeat_while(goes_on, step, end_round(state) if is_solved else state)
    return end.best, end.is_done


_WELL_CONDITIONED = 100  # up to here, one solve needs no refinement
_SPARE_CANDIDATES = 32  # candidates in a working set, besides half as many as are in use


def working_set(
    penalty: PenaltyWeights, theta: ndarray, gradient: ndarray, norms: ndarray
) -> ndarray:
    """The entries in use, and those that are nearest to leaving zero."""
    in_use = (theta != 0) | penalty.free
    size = int(in_use.sum()) * 3 // 2 + _SPARE_CANDIDATES
    if 3 * size >= 2 * len(theta):
        return np.arange(len(theta))
    with np.errstate(over="ignore"):
        priority = np.where(
            in_use, np.inf, penalty.excess(gradient) / np.where(norms > 0, norms, 1e-300)
        )
    return np.sort(np.argpartition(priority, -size)[-size:])


def outsiders(
    penalty: PenaltyWeights, gradient: ndarray, tolerance: ndarray, columns: ndarray
) -> ndarray:
    """Which entries outside the working set should leave zero."""
    is_violated = penalty.excess(gradient) > tolerance
    is_violated[columns] = False
    return is_violated


class ActiveSet:
    """Minimises ½‖θ·A − target‖² + linear·θ − ½Σ damping·θ² + a penalty. Row j of A is column j.

    It keeps its factor from one problem to the next. `noise` is that of the rank rule, for the
    columns that no penalty holds back.
    """

    def __init__(self, A: ndarray, damping: ndarray | None, noise: ndarray) -> None:
        self.A, self.norms = A, np.sqrt(np.vecdot(A, A))
        self._damping, self._noise = damping, noise
        self.inverse: ActiveInverse | None = None

    def step(
        self, penalty: PenaltyWeights, theta: ndarray, gradient: ndarray, residual_norm: float
    ) -> tuple[ndarray, bool]:
        """From θ towards the minimum, where A gives the Hessian; and whether it gets there."""
        if penalty.is_smooth:
            everything = np.arange(len(theta))
            return -self._inverse_for(penalty).solve(
                everything, gradient + penalty.l2 * theta
            ), True
        if (step := self._step_keeping_signs(penalty, theta, gradient)) is not None:
            return step, True
        found, _, is_solved = self.minimise(
            penalty, theta, gradient, theta @ self.A, gradient, residual_norm
        )
        return found - theta, is_solved

    def _step_keeping_signs(
        self, penalty: PenaltyWeights, theta: ndarray, gradient: ndarray
    ) -> ndarray | None:
        """The step, if it changes no sign: as most do, once Newton's method is under way."""
        sign, inverse, step = np.sign(theta), self._inverse_for(penalty), np.zeros(len(theta))
        is_active = (sign != 0) | penalty.free
        (active,) = np.nonzero(is_active)
        if len(active) > self.A.shape[1] or self._damping is not None:
            return None
        step[active] = -inverse.solve(
            active, (gradient + penalty.l2 * theta + penalty.l1 * sign)[active]
        )
        stays = np.where(
            is_active,
            penalty.free | (sign * (theta + step) > 0),
            penalty.excess(gradient + self.A @ (step @ self.A)) < 0,
        )
        return step if stays.all() and inverse.condition() < _WELL_CONDITIONED else None

    def minimise(
        self,
        penalty: PenaltyWeights,
        theta: ndarray,
        gradient: ndarray,
        target: ndarray,
        linear: ndarray,
        residual_norm: float,
        is_solved: bool = False,
    ) -> tuple[ndarray, ndarray, bool]:
        """θ, its gradient and whether it is optimal, from a start. `pull` is residuals' norm."""
        tolerance = 8 * EPS * (self.norms * np.linalg.norm(target) + abs(linear))
        tolerance += ~penalty.penalised * self._noise * residual_norm
        self._inverse_for(penalty)

        for _ in range(100):
            columns = working_set(penalty, theta, gradient, self.norms)
            is_all = len(columns) == len(theta)
            index = slice(None) if is_all else columns
            rows = self.A[index]
            quadratic = self._quadratic(rows, columns, target, linear[index], tolerance[index])
            found, is_done = minimise_by_signs(
                quadratic, penalty.take(index), theta[index], is_solved
            )
            is_solved = True
            theta = np.zeros(len(theta))
            theta[index] = found
            gradient = self.A @ (found @ rows - target) + linear
            gradient -= 0 if self._damping is None else self._damping * theta
            rounding = 8 * EPS * (self.norms * np.linalg.norm(self.norms * theta) + abs(gradient))
            if (
                not is_done
                or is_all
                or not outsiders(penalty, gradient, tolerance + rounding, columns).any()
            ):
                return theta, gradient, bool(is_done)
        return theta, gradient, False

    def extrapolate(
        self,
        penalty: PenaltyWeights,
        lam: float,
        lambdas: ndarray,
        theta: ndarray,
        gradient: ndarray,
    ) -> tuple[ndarray, ndarray, int]:
        """From optimum for lam·penalty, θ and its gradient along `lambdas` while no sign changes.

        The last result counts those that are optimal. One more may follow that lacks a column.
        """
        (active,), d_theta = np.nonzero((theta != 0) | penalty.free), np.zeros(len(theta))
        inverse, l1_gradient, d_gradient = (
            self._inverse_for(penalty),
            penalty.l1 * np.sign(theta),
            0 * d_theta,
        )
        damping = 0 * d_theta if self._damping is None else self._damping
        for _ in range(2 if damping.any() else 1):  # the second round takes the damping out
            d_theta[active] += inverse.solve(active, (l1_gradient - d_gradient)[active])
            d_gradient = self.A @ (d_theta @ self.A) - damping * d_theta
        gaps = (lam - lambdas)[:, None]
        thetas, gradients = theta + gaps * d_theta, gradient + gaps * d_gradient
        size = np.sqrt(np.square(self.norms * thetas).sum(axis=1, keepdims=True))
        errors = penalty._replace(l1=lambdas[:, None] * penalty.l1).violation(thetas, gradients)
        keeps_signs = (penalty.free | (thetas * theta >= 0)).all(axis=1)
        is_right = (errors <= 32 * EPS * (self.norms * size + abs(gradient))).all(axis=1)
        count = int(np.cumprod(is_right & keeps_signs).sum())
        end = count + int(keeps_signs[count : count + 1].sum())
        return thetas[:end], gradients[:end], count

    def _inverse_for(self, penalty: PenaltyWeights) -> ActiveInverse:
        if self.inverse is None or not np.array_equal(self.inverse.ridge, penalty.l2):
            noise = arithmetic_noise(self.norms)
            noise = np.where(penalty.penalised, noise, np.maximum(noise, self._noise))
            noise *= self.norms > 0
            self.inverse = ActiveInverse(self.A, self.norms, penalty.l2, noise)
        return self.inverse

    def _quadratic(
        self, rows: ndarray, columns: ndarray, target: ndarray, linear: ndarray, noise: ndarray
    ) -> Quadratic:
        inverse, damping = self.inverse, 0 if self._damping is None else self._damping[columns]
        assert inverse is not None

        def gradient(theta: ndarray) -> ndarray:
            return rows @ (theta @ rows - target) + (linear - damping * theta)

        def solve(active: ndarray, v: ndarray, is_stalled: ndarray) -> ndarray:
            if is_stalled:  # rounding has built up in the factor, or a ridge is no longer needed
                inverse.clear()
            result = np.zeros(len(v))
            result[active] = inverse.solve(columns[active], v[active])
            return result

        return Quadratic(gradient, solve, self.norms[columns], noise, rows.shape[1])
