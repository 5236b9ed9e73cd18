"""`path`: the fits for a range of λ."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.api.inputs import adopt_summary, check_penalty, check_strength, open_inputs
from jaxreg.data.dataset import Dataset
from jaxreg.data.encoding import Missing
from jaxreg.errors import InputError, require_count
from jaxreg.model.losses import SQUARED, Loss
from jaxreg.model.penalties import L1, Penalty
from jaxreg.model.scaling import Method
from jaxreg.progress import shows_progress
from jaxreg.solvers.paths import PathSolver

MOST_LAMBDAS = 100_000

_LASSO = L1()


@dataclass(frozen=True, eq=False)
class Path:
    """The result of `path`. Entry i of `coef` and of `intercept` is the fit at `lambdas[i]`.

    coef: (λ, d) in the user's units, or (λ, d, k) for k targets or classes.
    intercept: (λ,), or (λ, k).
    loss: with the scale (δ or θ) that was held fixed, if it had to be estimated.
    classes: a classifier's labels, in the order of the last axis.
    """

    lambdas: ndarray
    coef: ndarray
    intercept: ndarray
    names: list[str] = field(repr=False)
    loss: Loss = field(repr=False)
    classes: ndarray | None = field(repr=False)


@shows_progress
def path(
    X: Any,
    y: Any = None,
    *,
    penalty: Penalty = _LASSO,
    lambdas: Any = None,
    loss: Any = SQUARED,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    features: Any = None,
    scale: Method | None = None,
    device: Any = None,
    missing: Missing = "raise",
    categorical: Any = (),
) -> Path:
    """Return what `fit` gives with each of `lambdas` in place of the penalty's own λ.

    `lambdas` is a sequence, which keeps its order, or the size of an automatic grid: 100 by
    default. That grid falls from the least λ that makes every penalised coefficient zero.
    With no y, X is a stream, as for `fit_batches`.
    """
    inputs = open_inputs(
        X, y, loss, weights, offset, intercept, scale, missing, categorical, device
    )
    features = adopt_summary(inputs, features)
    penalty = check_path_penalty(penalty, inputs.dataset)
    grid = check_lambdas(lambdas)
    problem = inputs.problem(penalty, features)
    if not problem.penalty.penalised.any():
        raise InputError("no column is penalised, so λ would change nothing")
    solver = PathSolver(problem)
    if isinstance(grid, int):
        grid = solver.grid(grid)
    w, b = problem.design.coefficients(solver.solve(grid))
    if b.shape[1] == 1:
        w, b = w[:, :, 0], b[:, 0]
    dataset = problem.design.dataset
    return Path(grid, w, b, dataset.schema.names, solver.loss, dataset.classes)


def check_path_penalty(penalty: Any, dataset: Dataset) -> Penalty:
    """Check a penalty whose λ is to vary, and return it with λ = 1."""
    checked = check_penalty(penalty, dataset)
    if checked is None or checked.lam.ndim:
        raise InputError(
            "this needs a penalty with one lam to vary, such as jaxreg.L1(); "
            "give each column its own share through factors="
        )
    return checked.with_lam(1.0)


def check_lambdas(lambdas: Any) -> ndarray | int:
    """Return the checked values of λ, or the size of an automatic grid."""
    lambdas = 100 if lambdas is None else lambdas
    if isinstance(lambdas, Integral):
        require_count("lambdas, as the size of a grid,", lambdas, least=1)
        count = int(lambdas)
        grid = None
    else:
        grid = np.atleast_1d(check_strength("lambdas", lambdas))
        if grid.ndim > 1 or not len(grid):
            raise InputError(f"lambdas must be a sequence of numbers, not of shape {grid.shape}")
        count = len(grid)
    if count > MOST_LAMBDAS:
        raise InputError(f"a path takes {MOST_LAMBDAS:,} values of λ at most, not {count:,}")
    return count if grid is None else grid
