"""`fit`: from the user's arrays to a `Fit`."""

from typing import Any

from jaxreg.core.losses import SQUARED
from jaxreg.core.penalties import Penalty
from jaxreg.core.scaling import Method
from jaxreg.data.arrays import column_names
from jaxreg.errors import InputError
from jaxreg.fitting.covariance import check_request
from jaxreg.fitting.inference import Inference, lack_of_errors
from jaxreg.fitting.problem import check_penalty, set_up
from jaxreg.fitting.result import Fit
from jaxreg.solvers.choose import Problem, solve_problem
from jaxreg.solvers.descent.driver import solve_by_descent
from jaxreg.solvers.descent.options import GradientDescent
from jaxreg.solvers.direct import solve_direct


def fit(
    X: Any,
    y: Any,
    *,
    loss: Any = SQUARED,
    penalty: Penalty | None = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    features: Any = None,
    scale: Method | None = None,
    solver: GradientDescent | None = None,
    cov: str = "classical",
    clusters: Any = None,
) -> Fit:
    """Minimise the weighted mean of loss(features(x)·w + b + offset, y) + penalty(w), in float64.

    X is (n, d), or (n,) for one feature. y is (n,), or (n, k) for k targets; a classifier takes
    any labels. The answer is the exact minimiser unless `solver` asks for gradient descent.
    Where dependent columns let many w fit equally well, it is the smallest.
    `scale` sets the units of the penalty, of the steps and of "smallest"; the coefficients come
    back in the user's units. `cov` and `clusters` choose the standard errors.
    """
    penalty = check_penalty(penalty)
    if not isinstance(solver, GradientDescent | None):
        raise InputError(f"solver must be None or jaxreg.GradientDescent(...), not {solver!r}")
    setting = set_up(X, y, loss, weights, offset, intercept, features, scale)
    design, loss, scaling, classes = setting
    rows = design.rows
    problem = Problem(design, loss, design.price(penalty, setting.unit), setting.unit)
    is_penalised = penalty is not None and not problem.price.is_nothing
    request = check_request(cov, clusters, rows)
    if request.kind != "classical" and (why := lack_of_errors(loss, is_penalised, rows.y.shape[1])):
        raise InputError(f"{why} has no standard errors, so leave out cov and clusters")

    if solver is not None:
        estimate = solve_by_descent(problem, scaling, solver)
    elif loss.is_quadratic and not is_penalised:
        estimate = solve_direct(design, 0.0, setting.unit)
    else:
        estimate = solve_problem(problem)

    one_target = rows.y.shape[1] == 1
    return Fit(
        coef=(estimate.w[:, 0] if one_target else estimate.w).copy(),
        intercept=float(estimate.b[0]) if one_target else estimate.b.copy(),
        n_obs=rows.n_obs,
        converged=estimate.converged,
        history=estimate.history,
        scaling=scaling,
        loss=estimate.loss,
        penalty=penalty,
        classes=classes,
        _terms=rows.terms,
        _inference=Inference.of(design, estimate, is_penalised, request),
        _target_names=None if one_target or loss.is_joint else column_names(y),
        _has_offset=offset is not None,
    )
