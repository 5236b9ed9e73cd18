"""The minimisers along a grid of λ, each started from the one before."""

import math

import numpy as np
from numpy import ndarray

from jaxreg.core.losses import Loss
from jaxreg.solvers.choose import Problem, Solver, solve_problem
from jaxreg.solvers.expansion import expand
from jaxreg.solvers.lasso import Squares
from jaxreg.solvers.price import Price
from jaxreg.solvers.ridge_path import ridge_path

_ROWS_PER_TERM = 5  # with fewer, an unpenalised fit's residuals understate the noise


def solve_path(
    problem: Problem, lambdas: ndarray | int
) -> tuple[ndarray, list[tuple[ndarray, ndarray]], Loss]:
    """The values of λ that multiply the price, (w, b) at each, and the loss with its scale."""
    design, loss, price, _ = problem
    squares = Squares(design)
    solver = Solver(problem, squares)
    if loss.lacks_scale:
        _hold_scale(solver)

    null, top = None, math.inf
    if price.l1.any():
        null = solver.solve(math.inf)
        top = _least_prohibitive(solver)
    if isinstance(lambdas, int):
        ends = (
            (top, top * (1e-2 if design.is_wide else 1e-3))
            if price.l1.any()
            else _ridge_ends(solver)
        )
        lambdas = np.geomspace(ends[0] or 1.0, ends[1] or 1e-3, lambdas)

    thetas, is_known = None, np.zeros(len(lambdas), bool)
    if loss.is_quadratic and price.is_smooth:
        thetas, is_known = ridge_path(squares, price.l2, lambdas)
    found = {}
    for at in np.argsort(-lambdas, kind="stable"):
        lam = float(lambdas[at])
        if thetas is not None and is_known[at]:
            found[at] = design.coefficients(thetas[at])
        elif null is not None and lam >= top and lam:
            found[at] = design.coefficients(null)
        elif thetas is not None or (loss.is_quadratic and not lam):
            found[at] = solve_problem(problem._replace(price=price.times(lam)), squares.summary)[:2]
        else:
            found[at] = design.coefficients(
                (solver if lam else _sibling(solver, price.times(0))).solve(lam)
            )
    return lambdas, [found[at] for at in range(len(lambdas))], solver.loss


def _sibling(solver: Solver, price: Price) -> Solver:
    """A solver for another price, which may call for other coordinates, with the same losses."""
    other = Solver(solver.problem._replace(price=price), solver.squares)
    for part, own in zip(other.parts, solver.parts, strict=True):
        part.set_loss(own.loss)
    return other


def _hold_scale(solver: Solver) -> None:
    """Take δ from the fit with no penalty or, if rows are few, the one with no coefficients."""
    design, _, price, _ = solver.problem
    if design.rows.n_obs < _ROWS_PER_TERM * design.inputs:
        solver.solve(math.inf)
        return
    other = _sibling(solver, price.times(0))
    other.solve(1.0)
    for part, estimated in zip(solver.parts, other.parts, strict=True):
        part.set_loss(estimated.loss)


def _least_prohibitive(solver: Solver) -> float:
    """The least λ that holds every penalised entry at zero, given the solver's slope there."""
    price, held = solver.price, solver.price.l1 > 0
    pulls = [
        price._replace(l1=0).excess(part.slope)[held] / price.l1[held] for part in solver.parts
    ]
    return max(float(np.max(pulls)), 0.0)


def _ridge_ends(solver: Solver) -> tuple[float, float]:
    """From a λ that dwarfs the loss's curvature to one that every column's curvature dwarfs."""
    squares, (_, loss, price, _) = solver.squares, solver.problem
    bend = 1.0
    if not loss.is_quadratic:
        part = solver.parts[0]
        if loss.is_smooth:
            bend = expand(part.table, part.newton.loss, part.theta).bend / part.table.classes
        if not loss.is_smooth or not bend:
            bend = 1 / (float(np.mean(abs(part.table.sample(4096).rows.y))) or 1.0)
    variances = squares.spread[price.penalised] / squares.total / price.l2[price.penalised]
    variances = bend * variances[variances > 0]
    return (100 * variances.sum(), 1e-4 * variances.min()) if len(variances) else (0.0, 0.0)
