"""Every loss but the squared one, and large sparse problems: where to start, and by what method."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk, Dataset
from jaxreg.design.basis import newton_basis
from jaxreg.design.chunk_hessians import HessianRequest
from jaxreg.design.design import LARGEST_FACTOR
from jaxreg.design.evaluation import Evaluation, TargetDesign
from jaxreg.errors import ConvergenceError, InputError
from jaxreg.linalg.factors import invert_upper, qr_factor
from jaxreg.model.losses import SQUARED, Huber, Loss, on_host
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.parallel import many_passes
from jaxreg.solvers.huber import settle_delta
from jaxreg.solvers.newton import (
    MAX_NEWTON_STEPS,
    TOLERANCE,
    NewtonProblem,
    NewtonState,
    run_newton,
)
from jaxreg.solvers.piecewise import solve_piecewise
from jaxreg.solvers.problem import CovarianceFactor, LikelihoodSums, Problem
from jaxreg.solvers.working_sets import WorkingSet, solve_on_working_sets, suits_working_sets

_SAMPLE_TOLERANCE = 3e-3  # for a fit that only serves as a start
_QUICK_FACTOR = 1000  # coefficients
_STEPS_BEFORE_INTERIOR = 25  # Newton's method crawls when few rows lie within Huber's δ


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
        self.basis = newton_basis(design, penalty)
        self.penalty = PenaltyWeights(*(np.repeat(each, k) for each in self.basis.penalty))
        # Sparse passes share the cores among themselves, unless a large factor needs them more.
        is_small = stays_sparse or design.n_params * k <= _QUICK_FACTOR
        self._keeps_cores = bool(design.dataset.stored_per_row) and is_small
        self.targets = [
            TargetSolver(TargetDesign.of(self.basis, loss, slice(at, at + k)), loss, wants_hessian)
            for at in range(0, design.n_targets, k)
        ]

    @property
    def loss(self) -> Loss:
        """The loss with any scale that was estimated, one for each target."""
        loss: Any = self._problem.loss
        if not loss.lacks_scale:
            return loss
        deltas = [each.delta for each in self.targets]
        return replace(loss, delta=deltas[0] if len(deltas) == 1 else np.array(deltas))

    def solve(self, lam: float) -> ndarray:
        """Return the design's θ for one λ, which may be infinite, as (parameters, targets)."""
        design = self._problem.design
        penalty = self.penalty.times(lam)
        columns = []
        with many_passes(design.dataset.n_chunks, len(penalty.l1), self._keeps_cores):
            for each in self.targets:
                phi = each.solve(penalty) if len(each.theta) else each.theta
                columns.append(phi.reshape(-1, each.target_design.n_classes))
        theta = self.basis.theta(np.hstack(columns))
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
            own.restart(estimated.loss, own.theta)

    def likelihood(self) -> LikelihoodSums:
        total, saturated = np.transpose([each.total_losses() for each in self.targets])
        return LikelihoodSums(-total, 2 * np.maximum(total - saturated, 0))

    def covariance_factor(self, theta: ndarray) -> CovarianceFactor:
        """Factor the inverse of Fisher's information, which takes the place of (XᵀWX)⁻¹."""
        design = self._problem.design
        R = qr_factor(self.targets[0].hessian_root().T)
        B = self.basis.theta(invert_upper(R) / math.sqrt(design.dataset.total_weight))
        shift = design.shift[: design.n_params]
        return CovarianceFactor(B, theta, shift, 0 * shift, self.basis.dependence, None)


def centre_classes(penalty: PenaltyWeights, theta: ndarray) -> ndarray:
    """Return the smallest θ with the same probabilities, by adding to every class alike."""
    common = np.where(penalty.positive, theta.min(axis=1), theta.mean(axis=1))
    return theta - (common * (~penalty.penalised | penalty.free))[:, None]


class TargetSolver:
    """Solves for one target: by Newton's method, or at a kink by the interior-point method."""

    def __init__(
        self, design: TargetDesign, loss: Loss, wants_hessian: bool, host_loss: Loss | None = None
    ) -> None:
        self.target_design = design
        self.loss = loss
        self._host_loss = host_loss or on_host(loss)
        self._wants_hessian = wants_hessian
        self._state = NewtonState(design.null_model(loss))
        self._dual_gradient: ndarray | None = None  # from the interior-point method
        self._working: WorkingSet | None = None
        self._is_warm = False

    @property
    def theta(self) -> ndarray:
        return self._state.theta

    @property
    def delta(self) -> float:
        assert isinstance(self.loss, Huber)
        return self.loss.delta

    def solve(self, penalty: PenaltyWeights, tolerance: float = TOLERANCE) -> ndarray:
        """Return the minimiser. A loss that lacks its scale gets it here, and keeps it."""
        if not self._is_warm:
            self._is_warm = True
            self._warm_up(penalty)
        if self.loss.lacks_scale:
            return self._solve_with_scale(penalty, tolerance)

        has_fallback = self.loss.dual_form() is not None and self.target_design.has_dense_rows
        if self.loss.is_smooth:
            problem = NewtonProblem(
                self.target_design, self._host_loss, penalty, tolerance, self._wants_hessian
            )
            max_steps = _STEPS_BEFORE_INTERIOR if has_fallback else MAX_NEWTON_STEPS
            try:
                self._run_newton(problem, max_steps)
                self._dual_gradient = None
                return self.theta
            except ConvergenceError:
                if not has_fallback:
                    raise
        theta, self._dual_gradient = solve_piecewise(
            self.target_design, self.loss, penalty, self.theta
        )
        self._state = NewtonState(theta)
        return theta

    def restart(self, loss: Loss, theta: ndarray) -> None:
        """Go on from θ with a loss of another scale."""
        self.loss = loss
        self._host_loss = on_host(loss)
        self._state = self._state.restarted(theta)
        self._working = None

    def evaluate(self, theta: ndarray, request: HessianRequest | None = None) -> Evaluation:
        return self.target_design.evaluate(self._host_loss, theta, request)

    def gradient(self) -> ndarray:
        """Return the loss's gradient at the answer. At a kink, it is the one that proves it."""
        if self._dual_gradient is not None:
            return self._dual_gradient
        return self.evaluate(self.theta).gradient

    def hessian_root(self) -> ndarray:
        """Return a root of the undamped Hessian at the answer, for a problem with no penalty."""
        _, point, hessian, *_ = self._state
        assert point is not None
        assert hessian is not None
        by_qr = hessian.is_ill_conditioned
        if not isinstance(point.hessian, ndarray) or hessian.request.radius < math.inf or by_qr:
            point = self.evaluate(self.theta, HessianRequest(hessian.request.entries, by_qr))
        assert isinstance(point.hessian, ndarray)
        return point.hessian

    def total_losses(self) -> ndarray:
        """Return the weighted sum of the losses at the answer, and that of the saturated model."""
        design, loss, dataset = self.target_design, self._host_loss, self.target_design.dataset
        point = self._state.point
        if point is None or point.value is None:
            point = self.evaluate(self.theta)
        assert point.value is not None
        total = dataset.total_weight * (point.value + point.gradient @ (self.theta - point.theta))
        if loss.is_classifier:
            return np.array([total, 0.0])

        # That sum lacks only a term in y alone, which for small counts a table of them supplies.
        is_precise = point.value_rounding / 64 < 1e-13
        if is_precise and (weights := _weight_of_each_count(dataset)) is not None:
            counts = np.arange(len(weights), dtype=float)
            saturated = weights @ loss.value(loss.link(counts), counts)
            omitted = saturated - weights @ loss.evaluate(loss.link(counts), counts)[0]
            return np.array([total + omitted, saturated])

        def visit(chunk: Chunk) -> ndarray:
            predictions = design.predict(chunk, self.theta), loss.link(chunk.y)
            weights = chunk.weights_or_ones()
            return np.array([weights @ loss.value(each, chunk.y)[:, 0] for each in predictions])

        return design.reduce(visit, np.add)

    def _run_newton(self, problem: NewtonProblem, max_steps: int) -> None:
        working, self._working = self._working, None  # it is out of date if this run fails
        if suits_working_sets(problem):
            self._state, self._working = solve_on_working_sets(
                problem, self._state, working, max_steps
            )
        else:
            self._state = run_newton(problem, self._state, max_steps)

    def _warm_up(self, penalty: PenaltyWeights) -> None:
        """Find a better start than the null model, where that is worth its cost."""
        dataset, loss = self.target_design.dataset, self.loss
        if not loss.is_smooth:
            return
        rows_per_entry = 1000 if self.target_design.is_sparse else 100  # most columns may be rare
        size = max(dataset.n_obs // 16, rows_per_entry * len(self.theta), 2000)
        is_large = dataset.is_in_memory and 5 * size < dataset.n_obs
        if (is_large and self._start_from_sample(penalty, size)) or loss.is_likelihood:
            return
        if loss.is_quadratic:
            return
        # A robust loss is flat far from the data, so least squares is the better start.
        squares = NewtonProblem(self.target_design, SQUARED, penalty, tolerance=1e-8)
        start = NewtonState(self.theta)
        if suits_working_sets(squares):
            theta = solve_on_working_sets(squares, start, None, MAX_NEWTON_STEPS)[0].theta
        else:
            theta = run_newton(squares, start).theta
        if loss.follows_residual or self._cost(penalty, theta) < self._cost(penalty, self.theta):
            self._state = NewtonState(theta)

    def _start_from_sample(self, penalty: PenaltyWeights, size: int) -> bool:
        """Take the answer and the Hessian of some of the rows. Return whether they had one."""
        sample = TargetSolver(self.target_design.sample(size), self.loss, True, self._host_loss)
        try:
            sample.solve(penalty, _SAMPLE_TOLERANCE)
        except ConvergenceError:  # a sample may be separable where the whole is not
            return False
        self._state = sample._state.start_for_all_rows(sample.target_design, self.target_design)
        return True

    def _cost(self, penalty: PenaltyWeights, theta: ndarray) -> float:
        point = self.evaluate(theta)
        if point.value is None or not point.is_finite:
            return math.inf
        return point.value + penalty.change(0 * theta, theta)

    def _solve_with_scale(self, penalty: PenaltyWeights, tolerance: float) -> ndarray:
        template: Any = self.loss

        def solve_at(delta: float, start: ndarray, precision: float) -> ndarray:
            self.restart(replace(template, delta=delta), start)
            return self.solve(penalty, precision)

        precision = settle_delta(self.target_design, penalty, self.theta, tolerance, solve_at)
        return self.theta if precision == tolerance else self.solve(penalty, tolerance)


def _weight_of_each_count(dataset: Dataset) -> ndarray | None:
    """Return the total weight of the rows with y = 0, 1, 2, …, if y is one column of such."""
    if not dataset.is_in_memory or dataset.n_targets > 1:
        return None
    arrays = dataset.in_memory()
    y = arrays.y[:, 0]
    if arrays.n_obs < len(y) or y.max() >= 2**16:
        return None
    whole = y.astype(int)
    return np.bincount(whole, arrays.weights) if (y == whole).all() else None
