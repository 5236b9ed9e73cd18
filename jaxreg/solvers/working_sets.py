"""An L1 penalty on very many columns: Newton's method runs on the few that may matter.

A pass over all the columns then only checks that none of the others should leave zero.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.design.evaluation import Evaluation, TargetDesign
from jaxreg.solvers.active_set import violators, working_set
from jaxreg.solvers.hessian import ROUNDING
from jaxreg.solvers.newton import NewtonProblem, NewtonState, run_newton
from jaxreg.solvers.separation import Separated, not_converged

_LEAST_COLUMNS = 1000  # with fewer, a pass over all of them costs little
_ROUGH_TOLERANCE = 1e-3  # for a working set that is known to be too small
_MAX_ROUNDS = 200


class WorkingSet(NamedTuple):
    """Some columns, with their design and the state of Newton's method on them."""

    columns: ndarray
    design: TargetDesign
    state: NewtonState


def suits_working_sets(problem: NewtonProblem) -> bool:
    design = problem.design
    is_large = design.gram is None and len(design.column_rms) > _LEAST_COLUMNS
    is_plain = design.dataset.is_in_memory and problem.loss.is_convex
    is_plain &= design.n_classes == 1 or design.is_sparse
    return is_large and is_plain and bool(problem.penalty.l1.any())


def solve_on_working_sets(
    problem: NewtonProblem, start: NewtonState, working: WorkingSet | None, max_steps: int
) -> tuple[NewtonState, WorkingSet]:
    """Return the state at the minimiser, and the working set for the next problem to try first."""
    design, loss, penalty = problem.design, problem.loss, problem.penalty
    point = start.point or design.evaluate(loss, start.theta)
    needs_more = working is None or _lacks_columns(problem, point, working.columns)
    for _ in range(_MAX_ROUNDS):
        is_rough = False
        if needs_more:
            columns = working_set(penalty, point.theta, point.gradient, design.column_rms)
            columns = _in_every_class(columns, design.n_classes)
            state = NewtonState(point.theta[columns])
            working = WorkingSet(columns, design.with_columns(columns), state)
            is_rough = _lacks_columns(problem, point, columns)
        assert working is not None
        tolerance = max(problem.tolerance, _ROUGH_TOLERANCE * is_rough)
        own_penalty = penalty.take(working.columns)
        smaller = replace(problem, design=working.design, penalty=own_penalty, tolerance=tolerance)
        theta = np.zeros(len(point.theta))
        try:
            working = working._replace(state=run_newton(smaller, working.state, max_steps))
        except Separated as found:
            theta[working.columns] = found.direction
            raise Separated(theta, found.is_complete) from None

        theta[working.columns] = working.state.theta
        gradient = design.gradient(loss, working.state.theta, working.design)
        assert working.state.point is not None
        point = working.state.point.moved(theta, gradient)
        needs_more = _lacks_columns(problem, point, working.columns)
        if not (needs_more or is_rough):
            return NewtonState(theta, point), working
    raise not_converged(loss, penalty)


def _in_every_class(entries: ndarray, n_classes: int) -> ndarray:
    """Return these entries of θ, and those of the same columns for the other classes."""
    firsts = np.unique(entries // n_classes) * n_classes
    return (firsts[:, None] + np.arange(n_classes)).ravel()


def _lacks_columns(problem: NewtonProblem, at: Evaluation, columns: ndarray) -> bool:
    """Whether an entry outside these columns should leave zero."""
    tolerance = ROUNDING * problem.design.gradient_noise(at)
    return bool(violators(problem.penalty, at.gradient, tolerance, columns).any())
