"""The exact solver for any loss and penalty."""

import numpy as np
from numpy import ndarray

from jaxreg.linalg.factors import norms
from jaxreg.solvers.iterative import IterativeSolver
from jaxreg.solvers.lasso import LassoSolver
from jaxreg.solvers.least_squares import solve_least_squares
from jaxreg.solvers.problem import Estimate, Problem, ShiftedModel


def solve_problem(problem: Problem) -> Estimate:
    """Return the minimiser, by the method that suits the loss and the penalty."""
    design, loss, penalty = problem
    if problem.is_ridge:
        ridge = design.term_part(penalty.l2)
        if np.count_nonzero(ridge) in (0, len(ridge)):
            return solve_least_squares(design, penalty.l2)
    if loss.is_quadratic:  # the active-set method also takes a ridge on only some columns
        theta = LassoSolver(problem).solve(1.0)
        return _estimate(problem, theta)._replace(rss=design.rss(theta))

    has_errors = loss.is_likelihood and design.n_targets == 1 and penalty.is_zero
    solver = IterativeSolver(problem, wants_hessian=has_errors)
    theta = solver.solve(1.0)
    return _estimate(problem, theta)._replace(
        rank=solver.basis.rank,
        loss=solver.loss,
        likelihood=solver.likelihood() if loss.is_likelihood else None,
        covariance_factor=solver.covariance_factor(theta) if has_errors else None,
    )


def _estimate(problem: Problem, theta: ndarray) -> Estimate:
    design = problem.design
    p = design.n_params
    statistics = design.statistics()
    column_norms = np.sqrt(statistics.squares[:p])
    tss = statistics.centred_squares()[p:]
    signal = norms(design.term_part(column_norms[:, None] * theta))
    shifted = None
    if signal.all() or design.dataset.schema.is_centred:
        y_norms = np.sqrt(tss) if problem.loss.is_quadratic else signal
        shifted = ShiftedModel.if_needed(design, theta, column_norms, y_norms)
    w, b = design.coefficients(theta)
    no_rss = np.full(len(b), np.nan)
    return Estimate(w, b, None, no_rss, tss, shifted_model=shifted, loss=problem.loss)
