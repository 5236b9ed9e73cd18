"""The minimiser for one target: where to start, by what method, and with what scale of the loss."""

import math

import numpy as np
from numpy import ndarray

from jaxreg.design.chunk_hessians import HessianRequest
from jaxreg.design.evaluation import Evaluation, TargetDesign
from jaxreg.errors import ConvergenceError
from jaxreg.model.losses import SQUARED, Loss, on_host
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.solvers.newton import (
    MAX_NEWTON_STEPS,
    TOLERANCE,
    NewtonProblem,
    NewtonState,
    run_newton,
)
from jaxreg.solvers.piecewise import solve_piecewise
from jaxreg.solvers.proximal import run_proximal_newton
from jaxreg.solvers.scale import settle_scale
from jaxreg.solvers.working_sets import WorkingSet, solve_on_working_sets, suits_working_sets

_SAMPLE_TOLERANCE = 3e-3  # for a fit that only serves as a start
_STEPS_BEFORE_INTERIOR = 25  # Newton's method crawls when few rows lie within Huber's δ


class TargetSolver:
    """Solves for one target: by Newton's method, or at a kink by the interior-point method."""

    def __init__(
        self,
        design: TargetDesign,
        loss: Loss,
        wants_hessian: bool = False,
        host_loss: Loss | None = None,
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
    def state(self) -> NewtonState:
        return self._state

    def solve(self, penalty: PenaltyWeights, tolerance: float = TOLERANCE) -> ndarray:
        """Return the minimiser. A loss that lacks its scale gets it here, and keeps it."""
        if not self._is_warm:
            self._is_warm = True
            self._warm_up(penalty)
        if self.loss.lacks_scale:
            return self._solve_with_scale(penalty, tolerance)

        if penalty.proximal is not None:
            return self._solve_proximal(penalty, tolerance)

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

    def _solve_proximal(self, penalty: PenaltyWeights, tolerance: float) -> ndarray:
        assert penalty.proximal is not None
        design = self.target_design
        has_free_terms = np.count_nonzero(penalty.free) > design.n_classes * design.has_intercept
        if self.loss.is_likelihood and has_free_terms and self._state.point is None:
            self.solve(penalty.times(math.inf))  # which finds any separation by those terms
        at = run_proximal_newton(design, self._host_loss, penalty.proximal, self.theta, tolerance)
        self._state = NewtonState(at.theta, at)
        self._working = self._dual_gradient = None
        return self.theta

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
        if not loss.is_smooth or penalty.proximal is not None:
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
        template = self.loss

        def solve_at(scale: float, start: ndarray, precision: float) -> ndarray:
            self.restart(template.with_scale(scale), start)
            return self.solve(penalty, precision)

        return settle_scale(self.target_design, template, penalty, self.theta, tolerance, solve_at)
