"""The loop over chunks of steps, and the exact fit that supplies a finished run's statistics."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy import ndarray

from jaxreg.core.losses import SQUARED
from jaxreg.core.model import Params
from jaxreg.core.penalties import L2
from jaxreg.core.scaling import Scaling
from jaxreg.errors import ConvergenceError, InputError
from jaxreg.solvers.choose import Problem, solve_problem
from jaxreg.solvers.descent.course import GeneralCourse, SquaresCourse
from jaxreg.solvers.descent.options import GradientDescent
from jaxreg.solvers.descent.standin import stand_in
from jaxreg.solvers.design import Design
from jaxreg.solvers.estimate import Estimate
from jaxreg.solvers.training import Optax, Plain, descend

MAX_STEPS = 200_000

_CHUNK = 500  # steps between two tests of convergence
_RESOLVED = 1e-6  # cross-products give ten digits of a cost this small, relative to its terms


def solve_by_descent(
    problem: Problem, scaling: Scaling | None, solver: GradientDescent
) -> Estimate:
    """Take the steps that gradient descent on all the rows would take."""
    if problem.loss.is_quadratic and problem.price.is_smooth:
        return _descend_squares(problem, scaling, solver)
    design, loss, price, _ = problem
    if not loss.is_smooth and (solver.steps is None or solver.is_automatic):
        raise InputError(
            f"gradient descent never settles on the kinks of {type(loss).__name__}; give it a "
            "learning_rate and steps, or use the exact solver (solver=None)"
        )
    # The exact fit finds a loss's scale, and tells at once if there is no minimum to run to.
    exact = solve_problem(problem) if solver.steps is None or loss.lacks_scale else None
    if exact is not None:
        problem = problem._replace(loss=exact.loss)
    rows = stand_in(design, price.l2, exact=False)
    found = _descend(GeneralCourse(problem, rows, scaling, solver), solver)
    if not found.converged:
        return found._replace(loss=problem.loss)
    exact = exact or solve_problem(problem, rows.summary)
    return exact._replace(w=found.w, b=found.b, history=found.history, shifted=None)


def _descend_squares(
    problem: Problem, scaling: Scaling | None, solver: GradientDescent
) -> Estimate:
    design, ridge = problem.design, problem.price.l2
    course = SquaresCourse(stand_in(design, ridge, exact=False), scaling, solver)
    found, rows = _descend(course, solver), course.rows
    assert found.history is not None
    first = found.history[0]
    if rows.summary and found.history.min() < _RESOLVED * rows.cost_scale(found.w):
        found = _descend(
            SquaresCourse(stand_in(design, ridge, exact=True), scaling, solver), solver
        )
    if not found.converged or design.is_wide:
        return found
    # The exact fit supplies the statistics. It also sees directions too flat for the summary.
    exact = solve_problem(problem, rows.summary)
    slack = 1e-8 * exact.tss + 1e-12 * first * design.rows.total_weight
    if ridge.any() or (found.rss <= exact.rss + slack).all():
        return exact._replace(w=found.w, b=found.b, history=found.history, shifted=None)
    if solver.steps is None:
        raise ConvergenceError(
            "gradient descent has stalled short of the minimum, because the columns are almost "
            "dependent; use the exact solver (solver=None)"
        )
    return found._replace(converged=False)


def _descend(course: SquaresCourse, solver: GradientDescent) -> Estimate:
    design, frame = course.rows.design, course.frame
    theta = np.zeros((design.inputs, design.width - design.inputs))
    if solver.init is not None:
        theta = frame.enter(*_start(design, solver.init))
    rate = course.safe_rate(theta) if solver.is_automatic else solver.learning_rate
    steps = _CHUNK if solver.steps is None else solver.steps
    plan = _Plan(solver.optimizer, rate is not None, steps, course.batch_size, theta.shape[1])

    state, costs, growth = None, list[ndarray](), 2 if course.terms and solver.is_automatic else 1
    for _ in range(MAX_STEPS // _CHUNK):
        numbers = np.concatenate([theta.ravel(), frame.lam[:, 0], [float(rate or 0)]])
        with jax.enable_x64(True):
            results, state = _run(plan, course.table, course.weights, numbers, course.terms, state)
            results = np.asarray(results)
        curve = results[theta.size :]
        if course.has_risen(costs[0][0] if costs else curve[0], curve):
            if not (solver.is_automatic and rate and np.isfinite(curve[0])):
                raise course.divergence()
            rate, growth = rate / 2, 1  # and take these steps again
            continue
        theta, rate = results[: theta.size].reshape(theta.shape), rate and rate * growth
        costs.append(curve[1:] if costs else curve)
        converged = course.has_converged(theta, curve)
        if converged or solver.steps is not None:
            w, b = frame.leave(theta)
            rss, tss = course.rows.sums_of_squares(frame, theta) if converged else (b * np.nan,) * 2
            return Estimate(w, b, None, rss, tss, None, converged, np.concatenate(costs))
    raise ConvergenceError(
        f"gradient descent has not converged after {MAX_STEPS:,} steps; use the exact solver "
        "(solver=None), pass scale='zscore', or pass steps= to stop early"
    )


class _Plan(NamedTuple):
    """All that a run is compiled for, besides its shapes."""

    optimizer: Any
    has_rate: bool
    steps: int
    batch_size: int | None
    targets: int


@partial(jax.jit, static_argnums=0)
def _run(
    plan: _Plan, table: Array, weights: Any, numbers: Array, terms: Any, state: Any
) -> tuple[Array, Any]:
    """The scan on table = [A, y], from numbers = [θ, λ, rate] to [θ, costs].

    They travel together because each array sent or fetched costs as much as 200 tiny steps.
    """
    k, p = plan.targets, table.shape[1] - plan.targets
    loss, penalty, offset = terms or (SQUARED, L2(numbers[p * k : -1]), None)
    theta, y = numbers[: p * k].reshape(p, k), table[:, p:]
    if k == 1:  # XLA runs vectors faster than one-column matrices
        theta, y, offset = theta[:, 0], y[:, 0], None if offset is None else offset[:, 0]
    rate = numbers[-1] if plan.has_rate else None
    rule = Plain(rate) if plan.optimizer is None else Optax(plan.optimizer, rate)
    data = table[:, :p], y, weights, offset
    end, state, costs = descend(
        Params(theta, None), state, rule, data, loss, penalty, None, plan.steps, plan.batch_size
    )
    return jnp.concatenate([end.w.ravel(), costs]), state


def _start(design: Design, init: Params | None) -> tuple[ndarray, ndarray]:
    d, k = design.inputs - design.lead, design.width - design.inputs
    if init is None:
        return np.zeros((d, k)), np.zeros(k)
    w, b = np.asarray(init.w, float), np.asarray(0.0 if init.b is None else init.b, float)
    if (w.shape != (d, k) and (k > 1 or w.size != d)) or b.size not in (1, k):
        raise InputError(
            f"init has w of shape {w.shape} and b of shape {b.shape}, "
            f"but the data have {d} columns and {k} target(s)"
        )
    if not (np.isfinite(w).all() and np.isfinite(b).all()):
        raise InputError("init holds NaN or infinity")
    return w.reshape(d, k), np.broadcast_to(b.ravel() * design.lead, k)
