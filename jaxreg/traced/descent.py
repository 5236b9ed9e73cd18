"""Gradient descent on a problem, and the exact fit that supplies a finished run's statistics."""

import numpy as np
from numpy import ndarray

from jaxreg.errors import ConvergenceError, InputError, NoMinimum
from jaxreg.solvers.choose import solve_problem
from jaxreg.solvers.iterative import centre_classes
from jaxreg.solvers.problem import Estimate, Problem
from jaxreg.traced.descent_problem import GeneralDescent, RidgeDescent
from jaxreg.traced.descent_run import run_steps
from jaxreg.traced.descent_scan import scan_rates
from jaxreg.traced.options import GradientDescent

_RESOLVED = 1e-6  # a Gram matrix gives ten digits of a cost this small, relative to its terms
_RATE_SHARES = 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 0.95, 1.1, 2  # of 2/β


def solve_by_descent(problem: Problem, solver: GradientDescent) -> Estimate:
    """Take the steps that gradient descent on all the rows would take."""
    if problem.is_ridge:
        return _descend_ridge(problem, solver)
    design, loss, penalty = problem
    if not loss.is_smooth and (solver.steps is None or solver.is_automatic):
        raise InputError(
            f"gradient descent never settles on the kinks of {type(loss).__name__}; give it a "
            "learning_rate and steps, or use the exact solver (solver=None)"
        )
    # The exact fit finds a loss's scale, and tells at once if there is no minimum to run to.
    exact = None
    if loss.lacks_scale or (solver.steps is None and loss.is_likelihood):
        exact = solve_problem(problem)
        problem = problem._replace(loss=exact.loss)
        if exact.separation is not None and solver.steps is None:
            raise NoMinimum(
                "separation: the columns predict some rows perfectly, so gradient descent would "
                "never end; use the exact solver (solver=None), give steps, or add a penalty"
            )
    found = run_steps(GeneralDescent(problem, solver, is_exact=False), solver)
    if not found.converged:
        return found._replace(loss=problem.loss)
    if loss.is_joint:
        centred = centre_classes(penalty, design.join(found.b, found.w))
        b = design.intercept_part(centred).sum(axis=0)
        found = found._replace(w=design.term_part(centred), b=b)
    return _with_statistics(found, exact or solve_problem(problem))


def _descend_ridge(problem: Problem, solver: GradientDescent) -> Estimate:
    design = problem.design
    descent = RidgeDescent(problem, solver, is_exact=False)
    found = run_steps(descent, solver)
    assert found.history is not None
    first_cost = found.history[0]
    if descent.is_from_gram and found.history.min() < _RESOLVED * descent.cost_size(found.w):
        descent = RidgeDescent(problem, solver, is_exact=True)
        found = run_steps(descent, solver)
    if not found.converged:
        return found
    rss = descent.rss(found.w, found.b)
    if design.is_wide:
        return found._replace(rss=rss, tss=design.statistics().centred_squares()[design.n_params :])

    # The exact fit also sees directions that are too flat for the Gram matrix.
    exact = solve_problem(problem)
    slack = 1e-8 * exact.tss + 1e-12 * first_cost * design.dataset.total_weight
    if problem.penalty.l2.any() or (rss <= exact.rss + slack).all():
        return _with_statistics(found, exact)
    if solver.steps is None:
        raise ConvergenceError(
            "gradient descent has stalled short of the minimum, because the columns are almost "
            "dependent; use the exact solver (solver=None)"
        )
    return found._replace(converged=False, rss=rss, tss=exact.tss)


def _with_statistics(found: Estimate, exact: Estimate) -> Estimate:
    return exact._replace(
        w=found.w, b=found.b, history=found.history, shifted_model=None, run=found.run
    )


def try_rates(
    problem: Problem, solver: GradientDescent, rates: ndarray | None
) -> tuple[ndarray, ndarray, ndarray, float]:
    """Return the rates, their histories from one vmapped scan, which are stable, and 2/β."""
    design, loss, _ = problem
    if loss.lacks_scale:
        problem = problem._replace(loss=solve_problem(problem).loss)
    kind = RidgeDescent if problem.is_ridge else GeneralDescent
    descent = kind(problem, solver, is_exact=False)
    if loss.is_quadratic and descent.is_from_gram:  # some runs may come near a perfect fit
        descent = kind(problem, solver, is_exact=True)
    theta = np.zeros((design.n_params, design.n_targets))
    limit = 2 / descent.conditioning(theta, None).figures.smoothness
    if rates is None and limit > 0 and solver.optimizer is None:
        rates = limit * np.array(_RATE_SHARES)
    elif rates is None:
        rates = np.geomspace(np.fmin(1e-4, limit / 10), 10, 11)

    histories = np.nan_to_num(scan_rates(descent, solver, theta, rates), nan=np.inf, posinf=np.inf)
    is_stable = np.array([not descent.has_risen(costs[0], costs) for costs in histories])
    if loss.is_quadratic and solver.optimizer is None:  # past 2/β it diverges, if only in the end
        is_stable &= ~(rates >= limit)
    return rates, histories, is_stable & (histories[:, -1] <= histories[:, 0]), limit
