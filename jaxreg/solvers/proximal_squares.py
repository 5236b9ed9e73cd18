"""Squared loss under the group lasso or a user's penalty, from the sufficient statistics alone."""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from jaxreg.design.chunk_hessians import HessianRequest
from jaxreg.design.evaluation import Evaluation, TargetDesign
from jaxreg.design.statistics import SufficientStatistics
from jaxreg.model.losses import Loss
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.solvers.lasso import LassoSolver
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.proximal import run_proximal_newton


class ProximalSquares(LassoSolver):
    """Solves for all the targets at once, since the penalty may couple them."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._target_design = _StatisticsDesign.of_statistics(problem, self.statistics)
        self._theta = np.zeros((self.design.n_params, self.design.n_targets))

    def solve(self, lam: float) -> ndarray:
        penalty = self.penalty.times(lam)
        if penalty.proximal is None:  # λ is infinite
            self._theta = super().solve_path(np.ones(1), penalty)[0]
        else:
            start = self._theta.ravel()
            at = run_proximal_newton(self._target_design, self.loss, penalty.proximal, start)
            self._theta = at.theta.reshape(self._theta.shape)
        return self._theta

    def solve_path(self, lambdas: ndarray, penalty: PenaltyWeights | None = None) -> ndarray:
        thetas = np.empty((len(lambdas), *self._theta.shape))
        for at, lam in enumerate(lambdas.tolist()):
            if at >= 2 and lambdas[at - 2] > lambdas[at - 1]:  # start where the path is heading
                share = min((lambdas[at - 1] - lam) / (lambdas[at - 2] - lambdas[at - 1]), 1)
                self._theta = self._theta + share * (self._theta - thetas[at - 2]) * (
                    self._theta != 0
                )
            thetas[at] = self.solve(lam)
        return thetas


def squares_solver(problem: Problem) -> LassoSolver:
    """Return the solver that takes squared loss from its sufficient statistics."""
    return (LassoSolver if problem.penalty.proximal is None else ProximalSquares)(problem)


@dataclass(eq=False, kw_only=True)
class _StatisticsDesign(TargetDesign):
    """Evaluates the squared loss with no pass: from the Gram matrix or, if wide, the held rows."""

    columns: ndarray | None  # if wide, (parameters, rows), whose Gram matrix is the mean one
    cross: ndarray  # the columns' mean products with the targets, or if wide the targets' rows
    y_size: float

    @staticmethod
    def of_statistics(problem: Problem, statistics: SufficientStatistics) -> "_StatisticsDesign":
        design, total = problem.design, statistics.total_weight
        sizes, y_sizes = np.split(np.sqrt(statistics.squares / total), [design.n_params])
        column_rms = sizes.repeat(design.n_targets)
        return _StatisticsDesign(
            design.dataset,
            design.has_intercept,
            design.n_targets,
            column_rms,
            0 * column_rms,
            gram=None if design.is_wide else statistics.gram / total,
            columns=statistics.mean_columns() if design.is_wide else None,
            cross=statistics.mean_targets() if design.is_wide else statistics.cross / total,
            y_size=float(y_sizes.max()),
        )

    def evaluate(
        self, loss: Loss, theta: ndarray, request: HessianRequest | None = None
    ) -> Evaluation:
        k = self.n_classes
        used = np.empty(0, int) if request is None else request.entries[::k] // k
        if self.columns is None:
            assert self.gram is not None
            gradient = self.gram @ theta.reshape(-1, k) - self.cross
            hessian = self.gram.take(used, 0).take(used, 1)
        else:
            gradient = self.columns @ (self.columns.T @ theta.reshape(-1, k) - self.cross)
            hessian = self.columns[used] @ self.columns[used].T
        if k > 1:
            hessian = np.kron(hessian, np.eye(k))
        return Evaluation(theta, None, 0.0, gradient.ravel(), self.y_size, 1.0, 0.0, hessian)
