"""Gradient descent on a problem, and the exact fit that supplies a finished run's statistics."""

from typing import Any

import jax
import numpy as np
from jax import Array
from numpy import ndarray

from jaxreg.errors import ConvergenceError, InputError
from jaxreg.model.scaling import Scaling
from jaxreg.solvers.choose import Problem, centre_classes, solve_problem
from jaxreg.solvers.problem import Estimate
from jaxreg.traced.descent_problem import GeneralCourse, SquaresCourse
from jaxreg.traced.descent_run import Plan, program, run_steps, take_steps
from jaxreg.traced.options import GradientDescent
from jaxreg.traced.standin import stand_in

_RESOLVED = 1e-6  # cross-products give ten digits of a cost this small, relative to its terms


def solve_by_descent(
    problem: Problem, scaling: Scaling | None, solver: GradientDescent
) -> Estimate:
    """Take the steps that gradient descent on all the rows would take."""
    if problem.loss.is_quadratic and problem.penalty.is_smooth:
        return _descend_squares(problem, scaling, solver)
    design, loss, penalty, _ = problem
    if not loss.is_smooth and (solver.steps is None or solver.is_automatic):
        raise InputError(
            f"gradient descent never settles on the kinks of {type(loss).__name__}; give it a "
            "learning_rate and steps, or use the exact solver (solver=None)"
        )
    # The exact fit finds a loss's scale, and tells at once if there is no minimum to run to.
    exact = (
        solve_problem(problem)
        if (solver.steps is None and loss.is_likelihood) or loss.lacks_scale
        else None
    )
    if exact is not None:
        problem = problem._replace(loss=exact.loss)
    rows = stand_in(design, penalty.l2, exact=False)
    found = run_steps(GeneralCourse(problem, rows, scaling, solver), solver)
    if not found.converged:
        return found._replace(loss=problem.loss)
    if loss.is_joint:
        both = centre_classes(problem, np.vstack([found.b[None][: design.lead], found.w]), False)
        found = found._replace(w=both[design.lead :], b=both[: design.lead].sum(axis=0))
    exact = exact or solve_problem(problem, rows.summary)
    return _with_statistics(found, exact)


def _descend_squares(
    problem: Problem, scaling: Scaling | None, solver: GradientDescent
) -> Estimate:
    design, ridge = problem.design, problem.penalty.l2
    course = SquaresCourse(stand_in(design, ridge, exact=False), scaling, solver)
    found, rows = run_steps(course, solver), course.rows
    assert found.history is not None
    first = found.history[0]
    if rows.summary and found.history.min() < _RESOLVED * rows.cost_scale(found.w):
        found = run_steps(
            SquaresCourse(stand_in(design, ridge, exact=True), scaling, solver), solver
        )
    if not found.converged or design.is_wide:
        return found
    # The exact fit supplies the statistics. It also sees directions too flat for the summary.
    exact = solve_problem(problem, rows.summary)
    slack = 1e-8 * exact.tss + 1e-12 * first * design.rows.total_weight
    if ridge.any() or (found.rss <= exact.rss + slack).all():
        return _with_statistics(found, exact)
    if solver.steps is None:
        raise ConvergenceError(
            "gradient descent has stalled short of the minimum, because the columns are almost "
            "dependent; use the exact solver (solver=None)"
        )
    return found._replace(converged=False)


def _with_statistics(found: Estimate, exact: Estimate) -> Estimate:
    return exact._replace(w=found.w, b=found.b, history=found.history, shifted=None, run=found.run)


def try_rates(
    problem: Problem, scaling: Scaling | None, solver: GradientDescent, rates: ndarray | None
) -> tuple[ndarray, ndarray, ndarray, float]:
    """The rates, their histories from one vmapped scan, which of them are stable, and 2/β."""
    design, loss, penalty, _ = problem
    if loss.lacks_scale:
        problem = problem._replace(loss=solve_problem(problem).loss)
    rows = stand_in(design, penalty.l2, exact=False)
    if loss.is_quadratic and rows.summary:  # some runs may come near a perfect fit
        rows = stand_in(design, penalty.l2, exact=True)
    is_ridge = loss.is_quadratic and penalty.is_smooth
    course = (
        SquaresCourse(rows, scaling, solver)
        if is_ridge
        else GeneralCourse(problem, rows, scaling, solver)
    )
    theta = np.zeros((design.inputs, design.width - design.inputs))
    limit = 2 / course.conditioning(theta, None).figures.smoothness
    if rates is None:
        shares = np.array([0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 0.95, 1.1, 2])
        rates = (
            limit * shares
            if limit > 0 and solver.optimizer is None
            else np.geomspace(np.fmin(1e-4, limit / 10), 10, 11)
        )

    start = np.concatenate([theta.ravel(), course.frame.lam[:, 0]])
    numbers = np.column_stack([np.tile(start, (len(rates), 1)), rates, 0 * rates])
    plan = Plan(solver.optimizer, True, solver.steps or 0, None, theta.shape[1], bool(design.lead))
    take = program(_take_each, plan, course.table, course.terms)
    with jax.enable_x64(True), course.placed():
        results = np.asarray(take(*course.operands, numbers, course.terms))
    histories = np.nan_to_num(results[:, theta.size + 1 :], nan=np.inf, posinf=np.inf)
    is_stable = np.array([not course.has_risen(curve[0], curve) for curve in histories])
    if loss.is_quadratic and solver.optimizer is None:  # past 2/β it diverges, if only in the end
        is_stable &= ~(rates >= limit)
    return rates, histories, is_stable & (histories[:, -1] <= histories[:, 0]), limit


def _take_each(plan: Plan, table: Array, weights: Any, numbers: Array, terms: Any) -> Array:
    return jax.vmap(lambda own: take_steps(plan, table, weights, own, terms, None)[0])(numbers)
