"""Newton's step without a Hessian, by preconditioned conjugate gradients, and when it pays."""

import math

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.design.design import LARGEST_FACTOR
from jaxreg.design.evaluation import Evaluation, TargetDesign
from jaxreg.design.hessian_operator import HessianOperator
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.solvers.problem import MOST_UNPENALISED

MOST_PRODUCTS = 5_000  # for one step, where no Hessian could be formed instead

_LEAST_PRODUCTS = 100
_USUAL_PRODUCTS = 25  # for each Hessian that Newton's method would form in their place
_QUICK_HESSIAN = 2e7  # nanoseconds; a Hessian that takes less is formed, since it cannot fail
_FLOAT32_REDUCTION = 1e-4  # the most that products in float32 can be trusted to reduce a residual
_FINEST = 0.05  # of the bound on the gradient's rounding, which is about what that comes to


def product_budget(design: TargetDesign, penalty: PenaltyWeights) -> int:
    """Return how many Hessian-vector products a step may take, or 0 to form the Hessian instead.

    A step that takes more would have been cheaper with the Hessian, which then takes over.
    """
    dataset, k = design.dataset, design.n_classes
    if not (dataset.is_in_memory and (k > 1 or dataset.stored_per_row)):
        return 0
    unpenalised = np.count_nonzero(penalty.l2 == 0) // k
    most = MOST_UNPENALISED if dataset.stored_per_row else design.has_intercept
    if not penalty.is_smooth or unpenalised > most or not penalty.l2.any():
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
    if hessian < max(_QUICK_HESSIAN, _USUAL_PRODUCTS * one_product):
        return 0
    return min(max(int(3 * hessian / one_product), _LEAST_PRODUCTS), MOST_PRODUCTS)


def conjugate_gradient_step(
    design: TargetDesign, penalty: PenaltyWeights, hessian: HessianOperator, at: Evaluation
) -> tuple[ndarray, bool]:
    """Return an inexact Newton step, and whether it was found within the budget.

    Far from the minimum a rough step will do. Nearer, the residual is reduced by the root of the
    gradient's relative size, which keeps the convergence superlinear.
    """
    shape = -1, design.n_classes
    l2 = penalty.l2.reshape(shape)
    precondition = hessian.preconditioner(l2)
    # A column of zeros has no rounding to hide a stray coefficient in, so it must stay put.
    is_used = (design.column_rms > 0).reshape(shape)
    rounding = _FINEST * design.gradient_noise(at).reshape(shape)
    residual = -(at.gradient + penalty.l2 * at.theta).reshape(shape) * is_used
    reduction = min(0.3, math.sqrt(EPS * design.optimality_error(at, penalty)))
    reduction = max(reduction, _FLOAT32_REDUCTION * hessian.is_float32)

    step = np.zeros(residual.shape)
    direction = precondition(residual) * is_used
    size = first_size = np.vdot(residual, direction)
    for _ in range(product_budget(design, penalty)):
        if size <= reduction**2 * first_size or (abs(residual) <= rounding).all():
            return step.ravel(), True
        change = hessian.times(direction) + l2 * direction
        curvature = np.vdot(direction, change)
        if not curvature > 0:
            break
        step += size / curvature * direction
        residual -= size / curvature * change
        preconditioned = precondition(residual) * is_used
        last_size, size = size, np.vdot(residual, preconditioned)
        direction = preconditioned + size / last_size * direction
    return step.ravel(), False
