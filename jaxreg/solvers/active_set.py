"""The active-set method for a convex quadratic plus an elastic-net penalty.

It guesses the signs of θ, solves for the entries that are not zero, and corrects the guess.
`minimise_by_signs` is the method itself. It works with masks, so that it runs on both NumPy and
traced JAX arrays. `ActiveSet` runs it in NumPy, on a working set of the columns that may matter.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.backend import AnyArray, apply_if, namespace, repeat_while
from jaxreg.data.arrays import EPS
from jaxreg.linalg.gram_schmidt import HessianRoot
from jaxreg.model.penalties import PenaltyWeights

_MAX_IDLE_ROUNDS = 40  # a usable factor needs only two or three to refine its answer
_WELL_CONDITIONED = 100  # up to this condition number, one solve needs no refinement
_SPARE_CANDIDATES = 32  # in a working set, besides half as many as are in use


class Quadratic(NamedTuple):
    """A convex quadratic in θ, without the penalty."""

    gradient: Callable[[AnyArray], AnyArray]
    # (active, v, is_stalled) ↦ about (Hessian + l2)⁻¹v on the active entries. The last argument
    # says that the solves so far have not been accurate enough.
    solve: Callable[[AnyArray, AnyArray, AnyArray], AnyArray]
    norms: AnyArray  # the roots of the Hessian's diagonal
    noise: AnyArray  # the gradient's rounding, apart from what grows with θ
    max_rank: int


class _SignState(NamedTuple):
    theta: AnyArray
    sign: AnyArray  # the guess
    gradient: AnyArray
    best: AnyArray  # the last θ that solved its guess
    best_gradient: AnyArray
    is_block: AnyArray  # whether this round uses block pivoting
    is_done: AnyArray
    solves: AnyArray
    idle: AnyArray  # rounds in a row that have changed no sign, or not lowered the cost


def minimise_by_signs(
    quadratic: Quadratic, penalty: PenaltyWeights, start: AnyArray, is_solved: bool = False
) -> tuple[AnyArray, AnyArray]:
    """Return the minimiser, and whether it meets the optimality conditions up to rounding.

    `is_solved` says that the start is the minimiser among the points with its signs.

    A round solves and drops entries until the solution has the guessed signs. Block pivoting drops
    every entry of the wrong sign at once. If that has not lowered the cost, the next round moves
    only as far as the first zero, which always does. So no guess comes up twice. On dependent
    columns the solve is damped; its long step along the null direction then ends at a zero, which
    swaps one column for another.
    """
    xp = namespace(start)
    free, norms = penalty.free, quadratic.norms
    eps = float(xp.finfo(start.dtype).eps)

    def step(state: _SignState) -> _SignState:
        """Solve for the guessed signs, and drop entries that would cross zero."""
        theta, sign, gradient, best, best_gradient, is_block, is_done, solves, idle = state
        active = free | (sign != 0)
        is_stalled = idle % 4 == 3
        cost_gradient = gradient + penalty.l2 * theta + penalty.l1 * sign
        move = -quadratic.solve(active, cost_gradient, is_stalled)
        crossing = (sign != 0) & (sign * (theta + move) <= 0)
        is_feasible = ~crossing.any()
        fractions = xp.where(crossing, abs(theta) / xp.where(move != 0, abs(move), 1), 1)
        first = fractions.min()
        theta = theta + xp.where(is_block & ~is_feasible, 0, first) * move
        leaving = (crossing & (is_block | (fractions <= first))) | (sign * theta < 0)
        theta = xp.where(leaving, 0, theta)
        sign = xp.where(leaving, 0, sign)
        gradient = quadratic.gradient(theta)
        moved = _SignState(
            theta, sign, gradient, best, best_gradient, is_block, is_done, solves + 1, idle
        )
        return apply_if(is_feasible, end_round, moved)

    def end_round(state: _SignState) -> _SignState:
        """Test for optimality, keep the better θ, and let in the entries that violate it most."""
        theta, _, gradient, best, best_gradient, is_block, _, solves, idle = state
        size = xp.sqrt(((norms * theta) ** 2).sum())
        tolerance = quadratic.noise + eps * (8 + idle) * (norms * size + abs(gradient))
        is_done = (penalty.violation(theta, gradient) <= tolerance).all()
        # The trapezoid rule is exact for a quadratic.
        quadratic_change = ((gradient + best_gradient) * (theta - best)).sum() / 2
        is_no_better = quadratic_change + penalty.change(best, theta) >= 0
        goes_back = is_block & is_no_better & ~is_done
        theta = xp.where(goes_back, best, theta)
        gradient = xp.where(goes_back, best_gradient, gradient)

        in_use = (theta != 0) | free
        excess = penalty.excess(gradient)
        is_violated = ~in_use & (excess > tolerance)
        priority = xp.where(is_violated, excess / xp.where(norms > 0, norms, 1), 0)
        count = in_use.sum()
        # Without a ridge, entries beyond the rank would only make the Hessian singular.
        room = xp.where(penalty.l2.any(), len(theta), xp.maximum(quadratic.max_rank - count, 1))
        newcomers = xp.minimum(xp.minimum(8 + count // 2, room), len(theta))
        entering = (priority > 0) & (priority >= xp.sort(priority)[len(theta) - newcomers])
        return _SignState(
            theta=theta,
            sign=xp.where(entering, -xp.sign(gradient), xp.where(free, 0, xp.sign(theta))),
            gradient=gradient,
            best=theta,
            best_gradient=gradient,
            is_block=~goes_back,
            is_done=is_done,
            solves=solves,
            idle=xp.where((xp.sign(theta) == xp.sign(best)).all() | is_no_better, idle + 1, 0),
        )

    def goes_on(state: _SignState) -> AnyArray:
        has_time = (state.solves < 200 + 20 * len(start)) & (state.idle < _MAX_IDLE_ROUNDS)
        return ~state.is_done & has_time & xp.isfinite(state.theta).all()

    gradient = quadratic.gradient(start)
    zero = xp.asarray(0, start.dtype)
    state = _SignState(
        theta=start,
        sign=xp.where(free, 0, xp.sign(start)),
        gradient=gradient,
        best=start,
        best_gradient=gradient,
        is_block=xp.asarray(not is_solved),
        is_done=xp.asarray(False),
        solves=zero,
        idle=zero,
    )
    end = repeat_while(goes_on, step, end_round(state) if is_solved else state)
    return end.best, end.is_done


def working_set(
    penalty: PenaltyWeights, theta: ndarray, gradient: ndarray, norms: ndarray
) -> ndarray:
    """Return the indices of the entries in use, and of those nearest to leaving zero."""
    in_use = (theta != 0) | penalty.free
    size = int(in_use.sum()) * 3 // 2 + _SPARE_CANDIDATES
    if 3 * size >= 2 * len(theta):
        return np.arange(len(theta))
    with np.errstate(over="ignore"):
        priority = penalty.excess(gradient) / np.where(norms > 0, norms, 1e-300)
    return np.sort(np.argpartition(np.where(in_use, np.inf, priority), -size)[-size:])


def violators(
    penalty: PenaltyWeights, gradient: ndarray, tolerance: ndarray, columns: ndarray
) -> ndarray:
    """Return a mask of the entries outside the working set `columns` that should leave zero."""
    is_violated = penalty.excess(gradient) > tolerance
    is_violated[columns] = False
    return is_violated


class ActiveSet:
    """Minimises ½‖θ·A − target‖² + linear·θ − ½Σ damping·θ² + a penalty.

    A is the Hessian's root, whose inverse is kept from one problem to the next. `damping` takes out
    what was added to a singular Hessian to factor it as AAᵀ.
    """

    def __init__(self, root: HessianRoot, damping: ndarray | None = None) -> None:
        self.root = root
        self.A = root.A
        self.norms = root.norms
        self._damping = damping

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
        """Start from θ and its gradient. Return both at the end, and whether that is optimal.

        `residual_norm` scales the noise in the gradient. `is_solved` is as in `minimise_by_signs`.
        """
        tolerance = 8 * EPS * (self.norms * np.linalg.norm(target) + abs(linear))
        tolerance += ~penalty.penalised * self.root.noise * residual_norm
        self.root.inverse_for(penalty.l2, penalty.penalised)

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
            if self._damping is not None:
                gradient -= self._damping * theta
            if is_all or not is_done:
                return theta, gradient, bool(is_done)
            rounding = 8 * EPS * (self.norms * np.linalg.norm(self.norms * theta) + abs(gradient))
            if not violators(penalty, gradient, tolerance + rounding, columns).any():
                return theta, gradient, True
        return theta, gradient, False

    def step(
        self, penalty: PenaltyWeights, theta: ndarray, gradient: ndarray, residual_norm: float
    ) -> tuple[ndarray, bool]:
        """Return the proximal Newton step for the Hessian AAᵀ, and whether it was found."""
        if (step := self._step_keeping_signs(penalty, theta, gradient)) is not None:
            return step, True
        target = theta @ self.A
        found, _, is_solved = self.minimise(
            penalty, theta, gradient, target, linear=gradient, residual_norm=residual_norm
        )
        return found - theta, is_solved

    def _step_keeping_signs(
        self, penalty: PenaltyWeights, theta: ndarray, gradient: ndarray
    ) -> ndarray | None:
        """Return the step if it changes no sign, as is usual once Newton's method is under way."""
        inverse = self.root.inverse_for(penalty.l2, penalty.penalised)
        sign = np.sign(theta)
        is_active = (sign != 0) | penalty.free
        (active,) = np.nonzero(is_active)
        if len(active) > self.A.shape[1] or self._damping is not None:
            return None
        cost_gradient = gradient + penalty.l2 * theta + penalty.l1 * sign
        step = np.zeros(len(theta))
        step[active] = -inverse.solve(active, cost_gradient[active])
        stays = np.where(
            is_active,
            penalty.free | (sign * (theta + step) > 0),
            penalty.excess(gradient + self.A @ (step @ self.A)) < 0,
        )
        return step if stays.all() and inverse.condition() < _WELL_CONDITIONED else None

    def extrapolate(
        self,
        penalty: PenaltyWeights,
        lam: float,
        lambdas: ndarray,
        theta: ndarray,
        gradient: ndarray,
    ) -> tuple[ndarray, ndarray, int]:
        """Follow the lasso path from the optimum θ for `lam`. It is linear until a sign changes.

        Return θ and its gradient at the first few `lambdas`, and how many of those are optimal.
        One more may follow, which is solved for its signs but needs another column to enter.
        """
        inverse = self.root.inverse_for(penalty.l2, penalty.penalised)
        (active,) = np.nonzero((theta != 0) | penalty.free)
        l1_gradient = penalty.l1 * np.sign(theta)
        d_theta = np.zeros(len(theta))  # as λ falls by 1, like the next
        d_gradient = np.zeros(len(theta))
        damping = np.zeros(len(theta)) if self._damping is None else self._damping
        for _ in range(2 if damping.any() else 1):  # the second round takes the damping out
            d_theta[active] += inverse.solve(active, (l1_gradient - d_gradient)[active])
            d_gradient = self.A @ (d_theta @ self.A) - damping * d_theta
        falls = (lam - lambdas)[:, None]
        thetas = theta + falls * d_theta
        gradients = gradient + falls * d_gradient

        size = np.sqrt(np.square(self.norms * thetas).sum(axis=1, keepdims=True))
        errors = penalty._replace(l1=lambdas[:, None] * penalty.l1).violation(thetas, gradients)
        keeps_signs = (penalty.free | (thetas * theta >= 0)).all(axis=1)
        is_optimal = (errors <= 32 * EPS * (self.norms * size + abs(gradient))).all(axis=1)
        count = int(np.cumprod(is_optimal & keeps_signs).sum())
        end = count + int(keeps_signs[count : count + 1].sum())
        return thetas[:end], gradients[:end], count

    def _quadratic(
        self, rows: ndarray, columns: ndarray, target: ndarray, linear: ndarray, noise: ndarray
    ) -> Quadratic:
        """Return the quadratic on the working set `columns`, whose rows of A are `rows`."""
        inverse = self.root.inverse
        assert inverse is not None
        damping = 0 if self._damping is None else self._damping[columns]

        def gradient(theta: ndarray) -> ndarray:
            return rows @ (theta @ rows - target) + (linear - damping * theta)

        def solve(active: ndarray, v: ndarray, is_stalled: ndarray) -> ndarray:
            if is_stalled:  # rounding has built up in the factor, or a ridge is no longer needed
                inverse.clear()
            result = np.zeros(len(v))
            result[active] = inverse.solve(columns[active], v[active])
            return result

        return Quadratic(gradient, solve, self.norms[columns], noise, max_rank=rows.shape[1])
