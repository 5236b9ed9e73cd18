"""Every loss but the squared one, and large sparse problems: one solver for each target."""

from collections.abc import Iterator

import numpy as np
from numpy import ndarray

from jaxreg.design.basis import newton_basis
from jaxreg.design.design import LARGEST_FACTOR
from jaxreg.errors import InputError
from jaxreg.model.losses import Loss
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.model.proximal import ProximalGroups
from jaxreg.parallel import many_passes
from jaxreg.solvers.limit import LimitSolver
from jaxreg.solvers.problem import Problem

_QUICK_FACTOR = 1000  # coefficients


class IterativeSolver:
    """Solves with λ times the problem's penalty, each time from the last answer."""

    def __init__(
        self, problem: Problem, stays_sparse: bool = False, wants_hessian: bool = False
    ) -> None:
        self._problem = problem
        design, loss, penalty = problem
        if not stays_sparse:
            design.statistics()  # which checks the values, and which the basis is chosen from
        k = design.n_targets if loss.is_joint else 1  # columns of θ that are solved for together
        if loss.is_joint:
            has_ridge = penalty.is_smooth and design.term_part(penalty.l2).all()
            needs_hessian = not (stays_sparse or (has_ridge and design.dataset.is_in_memory))
            if needs_hessian and min(design.n_params, design.dataset.n_obs) * k > LARGEST_FACTOR:
                raise InputError(
                    f"{k:,} classes of {design.n_params:,} coefficients each are too many; "
                    f"the limit is {LARGEST_FACTOR:,} in all, "
                    "except with penalty=L2(lam) on rows in memory"
                )
            # Where no penalty forbids it, adding to every class alike meets the constraint.
            penalty = penalty._replace(positive=penalty.positive & penalty.penalised)
        self.basis = newton_basis(design, penalty, may_pin=loss.is_likelihood)
        self.penalty = self.basis.penalty.repeated(k)
        # Sparse passes share the cores among themselves, unless a large factor needs them more.
        is_small = stays_sparse or design.n_params * k <= _QUICK_FACTOR
        self._keeps_cores = bool(design.dataset.stored_per_row) and is_small
        self.targets = [
            LimitSolver(problem, self.basis, slice(at, at + k), wants_hessian)
            for at in range(0, design.n_targets, k)
        ]

    @property
    def loss(self) -> Loss:
        """The loss with any scale that was estimated, one for each target."""
        loss = self._problem.loss
        if not loss.lacks_scale:
            return loss
        scales = [getattr(each.solver.loss, loss.scale_field) for each in self.targets]
        return loss.with_scale(scales[0] if len(scales) == 1 else np.array(scales))

    def solve(self, lam: float) -> ndarray:
        """Return the design's θ for one λ, which may be infinite, as (parameters, targets)."""
        design = self._problem.design
        with many_passes(design.dataset.n_chunks, len(self.penalty.l1), self._keeps_cores):
            theta = np.hstack([each.solve(lam) for each in self.targets])
        if self._problem.loss.is_joint:
            theta = centre_classes(self._problem.penalty, theta)
            design.intercept_part(theta)[:] -= design.coefficients(theta)[1].mean()  # so Σb = 0
        return theta

    def solve_path(self, lambdas: ndarray) -> Iterator[ndarray]:
        return map(self.solve, lambdas.tolist())

    def gradients(self) -> list[ndarray]:
        """Return the gradient of the loss at the last answer, for each target."""
        return [each.gradient() for each in self.targets]

    def adopt_scales(self, other: "IterativeSolver") -> None:
        """Go on with the scale of the loss that another solver has estimated for each target."""
        for own, estimated in zip(self.targets, other.targets, strict=True):
            own.hold_scale(estimated.solver.loss)


def centre_classes(penalty: PenaltyWeights, theta: ndarray) -> ndarray:
    """Return the smallest θ with the same probabilities, by adding to every class alike."""
    common = np.where(penalty.positive, theta.min(axis=1), theta.mean(axis=1))
    # A ridge and a group's norm are least with a mean of zero, so for them this removes rounding.
    is_centred = ~penalty.penalised | penalty.free | isinstance(penalty.proximal, ProximalGroups)
    return theta - (common * is_centred)[:, None]
