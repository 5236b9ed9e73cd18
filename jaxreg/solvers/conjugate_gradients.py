"""Newton's step without a Hessian, by preconditioned conjugate gradients, and when it pays."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.design.design import LARGEST_FACTOR, MOST_UNPENALISED
from jaxreg.design.evaluation import Evaluation, TargetDesign
from jaxreg.design.hessian_operator import HessianOperator
from jaxreg.model.penalties import PenaltyWeights

MOST_PRODUCTS = 5_000  # for one step, where no Hessian could be formed instead

_LEAST_PRODUCTS = 100
_USUAL_PRODUCTS = 25  # for each Hessian that Newton's method would form in their place
_QUICK_HESSIAN = 2e7  # nanoseconds; a Hessian that takes less is formed, since it cannot fail
_FEW_ORTHONORMAL = 150  # columns; up to here a Hessian costs less than the calls of the products
_FLOAT32_REDUCTION = 1e-4  # the most that products in float32 can be trusted to reduce a residual
_QUADRATIC_REDUCTION = 1e-9  # so that the second step ends at rounding
_MOST_GUESSES = 20  # of the signs, in one step
_MOST_DAMPINGS = 8  # in one step, each ten times the last
_FINEST = 0.05  # of the bound on the gradient's rounding, which is about what that comes to


def product_budget(design: TargetDesign, penalty: PenaltyWeights, by_qr: bool = False) -> int:
    """Return how many Hessian-vector products a step may take, or 0 to form the Hessian instead.

    A step that takes more would have been cheaper with the Hessian, which then takes over. With
    `by_qr`, that would have to come from QR, which makes the rows dense.
    """
    dataset, k = design.dataset, design.n_classes
    if design.is_orthonormal and k == 1:
        return len(penalty.l2) // 2 * (len(penalty.l2) > _FEW_ORTHONORMAL)
    if not (dataset.is_in_memory and (k > 1 or dataset.stored_per_row)):
        return 0
    unpenalised = np.count_nonzero((penalty.l2 == 0) & (penalty.l1 == 0)) // k
    most = MOST_UNPENALISED if dataset.stored_per_row else design.has_intercept
    if unpenalised > most or unpenalised * k == len(penalty.l2):
        return 0
    if not (penalty.is_smooth or dataset.stored_per_row):
        return 0
    size = len(penalty.l2)
    if size > LARGEST_FACTOR:
        return MOST_PRODUCTS

    # Costs, about in nanoseconds.
    n = dataset.n_obs
    if stored := dataset.stored_per_row:
        one_product = n * k * (2 * stored + 10) + 1e5
        hessian = n * size**2 / 25 if k > 1 else n * stored**2 * 2
    else:
        one_product = n * (size / 10 + size / k / 2 + 5 * k) + 1e5
        hessian = n * size**2 / 25
    hessian += size**3 / 15
    if by_qr and stored:
        hessian += n * k * size * (10 + size / 5)
    if hessian < max(_QUICK_HESSIAN, _USUAL_PRODUCTS * one_product):
        return 0
    return min(max(int(3 * hessian / one_product), _LEAST_PRODUCTS), MOST_PRODUCTS)


def conjugate_gradient_step(
    design: TargetDesign,
    penalty: PenaltyWeights,
    hessian: HessianOperator,
    at: Evaluation,
    budget: int,
) -> tuple[ndarray, bool]:
    """Return an inexact Newton step, and whether each solve for it kept within `budget`.

    Far from the minimum a rough step will do. Nearer, the residual is reduced by the root of the
    gradient's relative size, which keeps the convergence superlinear.
    """
    reduction = min(0.3, math.sqrt(EPS * design.optimality_error(at, penalty)))
    if hessian.is_constant and penalty.is_smooth:  # a restart would only lose what it has learnt
        reduction = _QUADRATIC_REDUCTION
    reduction = max(reduction, _FLOAT32_REDUCTION * hessian.is_float32)
    rounding = _FINEST * design.gradient_noise(at)
    gradient = at.gradient + penalty.l2 * at.theta
    # A column of zeros has no rounding to hide a stray coefficient in, so it must stay put.
    is_used = design.column_rms > 0
    if penalty.is_smooth:
        system = _System(hessian, penalty, is_used, gradient, reduction, rounding, budget)
        return system.solve(-gradient, is_used)

    # With the signs fixed, the L1 penalty is linear.
    is_entering = penalty.excess(at.gradient) > design.gradient_noise(at)
    sign = np.where(at.theta != 0, np.sign(at.theta), -np.sign(gradient) * is_entering)
    sign *= ~penalty.free
    gradient += np.where(sign != 0, penalty.l1, 0) * sign
    is_active = is_used & (penalty.free | (sign != 0))
    # The active columns may be dependent, so the Hessian is damped: less as the minimum comes near,
    # and more for as long as the step fails to lower the quadratic model.
    damping = reduction**2 * at.mean_curvature * design.column_rms**2 * ~penalty.free
    for _ in range(_MOST_DAMPINGS):
        damping *= 10
        damped = penalty._replace(l2=penalty.l2 + damping)
        system = _System(hessian, damped, is_active, gradient, reduction, rounding, budget)
        step, is_solved = _step_within_signs(system, gradient, at.theta, sign, is_active)
        has_dropped = (is_active & (sign != 0) & (at.theta + step == 0)).any()
        if not (is_solved and has_dropped):
            return step, is_solved
        if step @ (gradient + (system.times(step) - damping * step) / 2) <= 0:
            return step, True
    return step, False


def _step_within_signs(
    system: "_System", gradient: ndarray, theta: ndarray, sign: ndarray, is_active: ndarray
) -> tuple[ndarray, bool]:
    """Solve for the active entries. Those that would cross zero stop there, and the rest adapt."""
    step, residual = np.zeros(len(gradient)), -gradient
    for _ in range(_MOST_GUESSES):
        move, is_solved = system.solve(residual, is_active)
        step += move
        is_crossing = is_active & (sign * (theta + step) < 0)
        if not is_crossing.any():
            return step, is_solved
        is_active = is_active & ~is_crossing
        step[is_crossing] = -theta[is_crossing]
        residual = -gradient - system.times(step)
    return step, False


def conjugate_gradients(
    times: Callable[[ndarray], ndarray],
    precondition: Callable[[ndarray], ndarray],
    right: ndarray,
    is_close: Callable[[ndarray, float], Any],
    budget: int,
) -> tuple[ndarray, bool]:
    """Solve times(x) = right, and say whether that took at most `budget` products.

    `right` is overwritten. `is_close` is given the residual, and its product with its
    preconditioned self.
    """
    x, residual = np.zeros(len(right)), right
    direction = precondition(residual)
    size = residual @ direction
    for _ in range(budget):
        if is_close(residual, size):
            return x, True
        change = times(direction)
        curvature = direction @ change
        if not curvature > 0:
            break
        x += size / curvature * direction
        residual -= size / curvature * change
        preconditioned = precondition(residual)
        last_size, size = size, residual @ preconditioned
        direction = preconditioned + size / last_size * direction
    return x, False


class _System:
    """The Hessian plus the ridge on the `is_active` entries, and how closely to solve with it.

    A solve ends when its residual is `reduction` times the size of the gradient, or is within
    `rounding`. It fails after `budget` products. Vectors are flat, as θ is.
    """

    def __init__(
        self,
        hessian: HessianOperator,
        penalty: PenaltyWeights,
        is_active: ndarray,
        gradient: ndarray,
        reduction: float,
        rounding: ndarray,
        budget: int,
    ) -> None:
        self._hessian = hessian
        self._ridge = penalty.l2
        self._rounding = rounding
        self._budget = budget
        self._shape = -1, hessian.n_classes
        self._invert = hessian.preconditioner(
            *(each.reshape(self._shape) for each in (penalty.l2, is_active, penalty.free))
        )
        gradient = gradient * is_active
        self._goal = reduction**2 * (gradient @ self._precondition(gradient))

    def times(self, v: ndarray) -> ndarray:
        return self._hessian.times(v.reshape(self._shape)).ravel() + self._ridge * v

    def solve(self, right: ndarray, among: ndarray) -> tuple[ndarray, bool]:
        """Solve for some or all of the active entries. Also say if that succeeded."""
        return conjugate_gradients(
            lambda v: self.times(v) * among,
            lambda v: self._precondition(v) * among,
            right * among,
            lambda residual, size: size <= self._goal or (abs(residual) <= self._rounding).all(),
            self._budget,
        )

    def _precondition(self, v: ndarray) -> ndarray:
        return self._invert(v.reshape(self._shape)).ravel()
