"""The minimisers along a grid of λ, each started from the one before."""

import math

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.design.design import LARGEST_FACTOR, Design
from jaxreg.errors import InputError
from jaxreg.progress import report
from jaxreg.solvers.choose import solve_problem
from jaxreg.solvers.iterative import IterativeSolver
from jaxreg.solvers.lasso import LassoSolver
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.proximal_squares import squares_solver

LARGEST_PATH = 125_000_000  # numbers in a path, or in a table of its scores: 1 GB

_ROWS_PER_TERM = 5  # with fewer, an unpenalised fit's residuals understate the noise
_UNEQUAL = 30  # columns whose spreads differ by more lengthen the automatic grid
_LARGEST_CONDITION = 1e7  # of a ridge's Hessian; the Gram matrix then leaves nine digits at least
_RIDGE_CELLS = 2**21  # coefficients of a ridge path that are worked on at once


def blank_path(design: Design, lambdas: ndarray) -> ndarray:
    """Return room for the design's θ at each λ, filled with NaN."""
    size = design.n_params * design.n_targets
    if len(lambdas) * size > LARGEST_PATH:
        raise InputError(
            f"{len(lambdas):,} values of λ with {size:,} coefficients each are too "
            f"many; the limit is {LARGEST_PATH:,} numbers in all"
        )
    return np.full((len(lambdas), design.n_params, design.n_targets), np.nan)


class PathSolver:
    """Solves a problem for any values of λ that multiply its penalty. It holds one scale."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._solver: LassoSolver | IterativeSolver
        stays_sparse = problem.stays_sparse(is_path=True)
        if problem.loss.is_quadratic and not stays_sparse:
            self._solver = squares_solver(problem)
        else:
            self._solver = IterativeSolver(problem, stays_sparse)
        if problem.loss.lacks_scale:
            self._hold_scale()
        self.loss = self._solver.loss
        # From λ = `_top` upwards, the answer is the null model: every penalised term is zero.
        self._null = None
        self._top = math.inf
        if problem.penalty.l1.any():
            self._null = self._solver.solve(math.inf)
            self._top = self._largest_useful_lambda()

    def grid(self, count: int) -> ndarray:
        """Return falling values of λ over the range where it matters."""
        design = self.problem.design
        if self._top == math.inf:
            top, bottom = self._ridge_ends()
        else:
            if not self.loss.is_smooth:
                self._lower_top()
            top = self._top
            ratio = 1e-2 if design.dataset.n_obs < design.n_params else 1e-3
            bottom = top * ratio / self._disparity()
        return np.geomspace(top or 1.0, bottom or 1e-3, count)

    def solve(self, lambdas: ndarray) -> ndarray:
        """Return the design's θ for each λ, as (λ, parameters, targets)."""
        thetas = blank_path(self.problem.design, lambdas)
        self.fill(lambdas, thetas)
        return thetas

    def fill(self, lambdas: ndarray, thetas: ndarray) -> None:
        """Solve into `thetas` from the largest λ down, so that an error leaves those before it."""
        design, _, penalty = self.problem
        order = np.argsort(-lambdas, kind="stable")
        if self.problem.is_ridge and isinstance(self._solver, LassoSolver):
            if penalty.l2.any():
                order = order[~_ridge_path(design, penalty.l2, lambdas, thetas)[order]]
            for at in order:
                thetas[at] = self._solve_squares(float(lambdas[at]))
            return

        is_null = (lambdas >= self._top) & (lambdas > 0)
        if self._null is not None:
            thetas[is_null] = self._null
        inside = order[((lambdas > 0) & ~is_null)[order]]
        for done, theta in enumerate(self._solver.solve_path(lambdas[inside])):
            thetas[inside[done]] = theta
            report(note=f"λ {done + 1} of {len(inside)}")
        if not lambdas.all():
            thetas[lambdas == 0] = self._solve_unpenalised()

    def _solve_squares(self, lam: float) -> ndarray:
        """Solve for squared loss as `fit` would, with no help from the other λ."""
        design = self.problem.design
        found = solve_problem(self.problem.times(lam))
        if found.covariance_factor is not None:
            return found.covariance_factor.theta
        if found.shifted_model is None:
            return design.parameters(found.w, found.b)
        return design.join(
            (found.shifted_model.level - design.shift[design.n_params :]).hi, found.w
        )

    def _solve_unpenalised(self) -> ndarray:
        if self.problem.loss.is_quadratic or isinstance(self._solver, LassoSolver):
            return self._solve_squares(0.0)
        if not self.problem.penalty.penalised.any():
            return self._solver.solve(0.0)
        other = IterativeSolver(self.problem.times(0))  # which calls for another basis
        if self.problem.loss.lacks_scale:
            other.adopt_scales(self._solver)
        return other.solve(1.0)

    def _hold_scale(self) -> None:
        """Take the scale from the fit with no penalty or, if rows are few, from the null model."""
        assert isinstance(self._solver, IterativeSolver)
        design = self.problem.design
        if (
            design.dataset.n_obs < _ROWS_PER_TERM * design.n_params
            or design.n_params > LARGEST_FACTOR
        ):
            self._solver.solve(math.inf)
            return
        other = IterativeSolver(self.problem.times(0))
        other.solve(1.0)
        self._solver.adopt_scales(other)

    def _largest_useful_lambda(self) -> float:
        """Return the least λ that holds the penalised terms at zero, given the gradient there."""
        penalty = self._solver.penalty
        if penalty.proximal is not None:
            design = self.problem.design
            gradient = np.transpose(self._solver.gradients()).reshape(design.n_params, -1)
            scaled = design.term_part(gradient) / penalty.proximal.units[:, None]
            # With room for rounding, so that the first λ leaves every term at zero.
            return penalty.proximal.largest_useful_lambda(scaled) * (1 + 16 * EPS)
        has_l1 = penalty.l1 > 0
        sizes = [penalty._replace(l1=0).excess(each) for each in self._solver.gradients()]
        return max(float(np.max(np.array(sizes)[:, has_l1] / penalty.l1[has_l1])), 0.0)

    def _lower_top(self) -> None:
        """Lower the top λ, which the first of the many gradients at a kink may overstate."""
        first = self._top
        has_l1 = self.problem.penalty.l1 > 0
        for _ in range(40):
            if self._top <= 1e-6 * first or self._solver.solve(0.97 * self._top)[has_l1].any():
                return
            self._top = min(self._largest_useful_lambda(), 0.97 * self._top)

    def _disparity(self) -> float:
        """Return how much smaller a λ the column of least spread needs to enter, if much."""
        design, _, penalty = self.problem
        moments, p = design.moments(), design.n_params
        squares = moments.centred_squares(design.dataset.total_weight)[:p]
        varies = (penalty.l1 > 0) & (squares > design.noise(np.sqrt(moments.squares[:p])) ** 2)
        sizes = np.sqrt(squares[varies]) / penalty.l1[varies]
        ratio = float(sizes.max() / sizes.min()) if len(sizes) else 1.0
        return ratio if ratio > _UNEQUAL else 1.0

    def _ridge_ends(self) -> tuple[float, float]:
        """Return a λ that dwarfs the loss's curvature, and one that every column's dwarfs."""
        design, _, penalty = self.problem
        squares = design.moments().centred_squares(design.dataset.total_weight)[: design.n_params]
        held = penalty.penalised
        l2 = penalty.l2 if penalty.proximal is None else penalty.l1**2
        variances = squares[held] / design.dataset.total_weight / l2[held]
        variances = self._typical_curvature() * variances[variances > 0]
        return (100 * variances.sum(), 1e-4 * variances.min()) if len(variances) else (0.0, 0.0)

    def _typical_curvature(self) -> float:
        """Return the loss's mean curvature at the null model, or else 1 over y's mean size."""
        if isinstance(self._solver, LassoSolver):
            return 1.0
        if self.loss.is_smooth:
            self._solver.solve(math.inf)
        target = self._solver.targets[0].solver
        design = target.target_design
        if self.loss.is_smooth and (curvature := target.evaluate(target.theta).mean_curvature):
            return curvature / design.n_classes
        if design.dataset.is_in_memory:
            design = design.sample(4096)
        total_size = design.reduce(lambda chunk: abs(chunk.y).sum(), np.add)
        return 1 / (float(total_size) / design.dataset.n_obs or 1.0)


def _ridge_path(design: Design, l2: ndarray, lambdas: ndarray, thetas: ndarray) -> ndarray:
    """Fill `thetas` for the ridges λ·l2 from one eigendecomposition. Return which are accurate."""
    statistics = design.statistics()
    held = l2 > 0
    free = ~held
    scale = np.sqrt(l2[held])
    if design.is_wide:
        A, T = statistics.mean_columns(), statistics.mean_targets()
        free_gram, free_cross = A[free] @ A.T, A[free] @ T
    else:
        gram = statistics.gram / statistics.total_weight
        cross = statistics.cross / statistics.total_weight
        free_gram, free_cross = gram[free], cross[free]

    # The unpenalised columns are regressed out of the others, and out of the targets.
    own = free_gram[:, free]
    lengths = np.sqrt(np.where(own.diagonal() > 0, own.diagonal(), 1))
    if len(own) and not np.linalg.cond(own / lengths / lengths[:, None]) < 1e4:
        return np.zeros(len(lambdas), bool)
    mix = np.linalg.solve(own, free_gram[:, held])
    level = np.linalg.solve(own, free_cross)
    if design.is_wide:  # solve in row space
        X = (A[held] - mix.T @ A[free]) / scale[:, None]
        right = T - A[free].T @ level
        matrix = X.T @ X
        # The rows' kernel is singular along the free columns, where `right` has nothing.
        along = np.linalg.qr(A[free].T)[0]
        matrix += along @ along.T * (matrix.trace() / len(matrix))
    else:
        matrix = (gram[np.ix_(held, held)] - free_gram[:, held].T @ mix) / scale / scale[:, None]
        right = (cross[held] - mix.T @ free_cross) / scale[:, None]

    values, V = np.linalg.eigh(matrix)
    p, k = thetas.shape[1:]
    size = max(_RIDGE_CELLS // (p * k), 1)
    for at in range(0, len(lambdas), size):
        part = lambdas[at : at + size]
        ridge = np.repeat(part, k)
        targets = np.tile(right, len(part))
        divisor = np.maximum(values[:, None] + ridge, EPS * values[-1] + 1e-300)
        found = np.zeros(targets.shape)
        for _ in range(3):  # refinement gives the small columns their digits back
            found += V @ (V.T @ (targets - matrix @ found - ridge * found) / divisor)
        w = (X @ found if design.is_wide else found) / scale[:, None]
        theta = np.empty((p, len(ridge)))
        theta[held] = w
        theta[free] = np.tile(level, len(part)) - mix @ w
        thetas[at : at + size] = theta.reshape(p, len(part), k).transpose(1, 0, 2)
    return ((values[0] + lambdas) * _LARGEST_CONDITION > values[-1]) & (lambdas > 0)
