"""The exact solver for any loss and penalty."""

import numpy as np
from numpy import ndarray

from jaxreg.linalg.factors import norms
from jaxreg.model.family import Family
from jaxreg.solvers.iterative import IterativeSolver
from jaxreg.solvers.least_squares import solve_least_squares
from jaxreg.solvers.limit import describe_separation
from jaxreg.solvers.problem import Estimate, LikelihoodSums, Problem, ShiftedModel
from jaxreg.solvers.proximal_squares import squares_solver


def solve_problem(problem: Problem) -> Estimate:
    """Return the minimiser, by the method that suits the loss and the penalty."""
    design, loss, penalty = problem
    stays_sparse = problem.stays_sparse()
    if problem.is_ridge and not stays_sparse:
        ridge = design.term_part(penalty.l2)
        if np.count_nonzero(ridge) in (0, len(ridge)):
            return solve_least_squares(design, penalty.l2)
    if loss.is_quadratic and not stays_sparse:
        # The active-set method also takes a ridge on only some of the columns.
        return _estimate(problem, squares_solver(problem).solve(1.0))

    has_errors = loss.is_likelihood and design.n_targets == 1 and penalty.is_zero
    wants_hessian = has_errors and isinstance(loss, Family) and loss.is_canonical
    solver = IterativeSolver(problem, stays_sparse, wants_hessian)
    estimate = _estimate(problem, solver.solve(1.0))
    estimate = estimate._replace(rank=solver.basis.rank, loss=solver.loss)
    if not loss.is_likelihood:
        return estimate
    found = [each.statistics(has_errors) for each in solver.targets]
    log, deviance, pearson = np.transpose([each[:3] for each in found])
    estimate = estimate._replace(
        likelihood=LikelihoodSums(log, deviance, pearson, int(loss.lacks_scale)),
        separation=describe_separation(solver.targets),
    )
    if (inverse_factor := found[0].inverse_factor) is None:
        return estimate
    (target,) = solver.targets
    remaining = None if estimate.separation is None else target.basis.design
    return estimate._replace(
        covariance_factor=target.covariance_factor(inverse_factor), remaining=remaining
    )


def _estimate(problem: Problem, theta: ndarray) -> Estimate:
    design = problem.design
    p = design.n_params
    moments = design.moments()
    column_norms = np.sqrt(moments.squares[:p])
    tss = moments.centred_squares(design.dataset.total_weight)[p:]
    signal = norms(design.term_part(column_norms[:, None] * theta))
    shifted = None
    if signal.all() or design.dataset.schema.is_centred:
        y_norms = np.sqrt(tss) if problem.loss.is_quadratic else signal
        shifted = ShiftedModel.if_needed(design, theta, column_norms, y_norms)
    w, b = design.coefficients(theta)
    rss = design.rss(theta) if problem.loss.is_quadratic else np.full(len(b), np.nan)
    return Estimate(w, b, None, rss, tss, shifted_model=shifted, loss=problem.loss)
