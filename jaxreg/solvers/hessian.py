"""The Hessian that Newton's method holds: which one to ask for, when to renew it, and its step.

A pass without the Hessian costs a fraction of one with it, so a Hessian is reused for as long as
each step is much shorter than the one before.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.design.chunk_hessians import HessianRequest
from jaxreg.design.design import LARGEST_FACTOR
from jaxreg.design.evaluation import Evaluation, TargetDesign
from jaxreg.design.hessian_operator import HessianOperator
from jaxreg.errors import InputError
from jaxreg.linalg.factors import gram_root
from jaxreg.linalg.gram_schmidt import HessianRoot
from jaxreg.model.losses import SQUARED
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.solvers.active_set import ActiveSet, violators, working_set
from jaxreg.solvers.conjugate_gradients import conjugate_gradient_step

ROUNDING = 32  # an error in the optimality conditions of up to this many units is all rounding

_GRAM_CONDITION = 1e4  # beyond this, the Hessian comes from QR


class Hessian(NamedTuple):
    """A Hessian, factored or as an operator, and the request that it answered."""

    request: HessianRequest
    form: HessianRoot | HessianOperator

    @staticmethod
    def of(
        design: TargetDesign,
        request: HessianRequest,
        found: ndarray | HessianOperator,
        mean_curvature: float,
    ) -> "Hessian":
        if isinstance(found, HessianOperator):
            return Hessian(request, found)
        noise = design.noise[request.entries] * math.sqrt(mean_curvature)
        return Hessian(request, HessianRoot(found, noise))

    @property
    def is_ill_conditioned(self) -> bool:
        return isinstance(self.form, HessianRoot) and self.form.condition() > _GRAM_CONDITION

    @property
    def is_operator(self) -> bool:
        return isinstance(self.form, HessianOperator)

    @property
    def is_damped(self) -> bool:
        return bool(self.request.reweighting) or self.request.radius < math.inf


def newton_step(
    design: TargetDesign, penalty: PenaltyWeights, hessian: Hessian, at: Evaluation
) -> tuple[ndarray, bool]:
    """Return the step to the minimum of the quadratic model plus the penalty.

    The second result is false if the step has stopped short of that minimum.
    """
    entries = hessian.request.entries
    theta, gradient, own = at.theta[entries], at.gradient[entries], penalty.take(entries)
    step = np.zeros(len(at.theta))
    is_solved = True
    if isinstance(hessian.form, HessianOperator):
        budget = hessian.request.budget
        step, is_solved = conjugate_gradient_step(design, penalty, hessian.form, at, budget)
    elif own.is_smooth:
        inverse = hessian.form.inverse_for(own.l2, own.penalised)
        step[entries] = -inverse.solve(np.arange(len(entries)), gradient + own.l2 * theta)
    else:
        residual_size = at.score_size / math.sqrt(at.mean_curvature) if at.mean_curvature else 0.0
        step[entries], is_solved = ActiveSet(hessian.form).step(own, theta, gradient, residual_size)
    if (k := design.n_classes) > 1:  # a ridge, however faint, keeps the classes' mean at zero
        mean = np.repeat((at.theta + step).reshape(-1, k).mean(axis=1), k)
        step -= mean * (penalty.free & penalty.penalised)
    return step, is_solved


def wanted_entries(
    design: TargetDesign, penalty: PenaltyWeights, theta: ndarray, gradient: ndarray | None
) -> ndarray:
    """Return the entries of θ for the next Hessian to cover: all, until a gradient is known."""
    if gradient is None or penalty.is_smooth:
        entries = np.arange(len(theta))
    else:
        entries = working_set(penalty, theta, gradient, design.column_rms)
    if min(len(entries), design.dataset.n_obs * design.n_classes) > LARGEST_FACTOR:
        raise InputError(
            f"this fit needs the Hessian of {len(entries):,} coefficients, and the limit is "
            f"{LARGEST_FACTOR:,}; raise λ, or use penalty=L2(lam)"
        )
    return entries[~_is_pinned(design)[entries]]


def lacks_entries(
    design: TargetDesign, penalty: PenaltyWeights, hessian: Hessian, at: Evaluation
) -> bool:
    """Whether an entry that this Hessian does not cover is in use, or should leave zero."""
    if hessian.is_operator:  # which is cheap to renew, and covers every entry
        return at.hessian is None
    is_covered = _is_pinned(design)
    is_covered[hessian.request.entries] = True
    if is_covered.all():
        return False
    is_used = (at.theta != 0) | penalty.free
    tolerance = ROUNDING * design.gradient_noise(at)
    return bool(
        is_used[~is_covered].any() or violators(penalty, at.gradient, tolerance, is_covered).any()
    )


def needs_damping(
    design: TargetDesign, penalty: PenaltyWeights, hessian: Hessian, at: Evaluation
) -> bool:
    """Whether the cost falls along an entry that has no curvature to give the step a length."""
    if at.hessian is None or hessian.is_damped or not len(at.flat_entries):
        return False
    is_falling = penalty.violation(at.theta, at.gradient) > ROUNDING * design.gradient_noise(at)
    return bool(is_falling[at.flat_entries].any())


def is_worth_renewing(
    design: TargetDesign, hessian: Hessian, step_size: float, contraction: float, goal: float
) -> bool:
    """Whether a new Hessian would bring the steps down to `goal` sooner than this one would.

    With this one, each step is `contraction` times as long as the one before.
    """
    if max(contraction, step_size) > 0.5:
        return True
    if not contraction:  # the last step was lost in rounding, and says nothing
        return True
    n, k = design.dataset.n_obs, design.n_classes
    size = len(hessian.request.entries)
    # The cost of a pass with and without a Hessian, about in nanoseconds.
    with_hessian = n * size * (1 + size / 40)
    without = 0.45 * n * (len(design.column_rms) // k + 60 * k)
    if design.is_sparse and k == 1:
        stored = design.dataset.stored_per_row or 0
        with_hessian = min(with_hessian, n * stored**2)
        without = n * (stored + 25)
    with_hessian += size**3 / 20 + 3e5
    without += 3e5
    steps_left = math.log(goal / step_size) / math.log(contraction)
    return steps_left > 3.5 + with_hessian / without


def correct_sample_hessian(
    sample: TargetDesign, design: TargetDesign, hessian: Hessian, theta: ndarray
) -> Hessian | None:
    """Turn a sample's Hessian into a better guess at that of all the rows, if that is of use.

    Much of its sampling error is that of the Gram matrix, which is known for all the rows.
    """
    if design.is_sparse and design.n_classes == 1:  # a sample hardly sees the rare columns
        return None
    if design.gram is None or design.n_classes > 1 or not isinstance(hessian.form, HessianRoot):
        return hessian
    entries = hessian.request.entries
    sample_root = sample.evaluate(SQUARED, theta, HessianRequest(entries)).hessian
    whole_root = gram_root(design.gram[np.ix_(entries, entries)])[0]
    assert isinstance(sample_root, ndarray)
    if sample_root.shape != whole_root.shape:
        return hessian
    root = whole_root @ np.linalg.solve(sample_root, hessian.form.A)
    return Hessian.of(design, hessian.request, root, 0.0)


def _is_pinned(design: TargetDesign) -> ndarray:
    return np.zeros(len(design.column_rms), bool) if design.pinned is None else design.pinned.copy()
