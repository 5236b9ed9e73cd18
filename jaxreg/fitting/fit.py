"""`fit`: from the user's arrays to a `Fit`."""

from typing import Any

import numpy as np

from jaxreg.core.losses import SQUARED, Loss
from jaxreg.core.penalties import Penalty, ridge_strength
from jaxreg.core.scaling import Method, require_method
from jaxreg.data.arrays import column_names
from jaxreg.data.rows import check_rows
from jaxreg.errors import InputError
from jaxreg.fitting.covariance import check_request
from jaxreg.fitting.inference import Inference
from jaxreg.fitting.result import Fit
from jaxreg.solvers.descent import GradientDescent, solve_by_descent
from jaxreg.solvers.design import Design
from jaxreg.solvers.direct import solve_direct
from jaxreg.solvers.summary import measure_scaling

LARGEST_LAMBDA = 1e200


def fit(
    X: Any,
    y: Any,
    *,
    loss: Loss = SQUARED,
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

    X is (n, d), or (n,) for one feature. y is (n,), or (n, k) for k targets. The answer is exact
    unless `solver` asks for gradient descent. Where many w fit equally well, it is the smallest.
    `scale` sets the units of the penalty, of the steps and of "smallest"; the coefficients come
    back in the user's units. `cov` and `clusters` choose the standard errors.
    """
    lam = _check_lambda(ridge_strength(loss, penalty))
    if not isinstance(intercept, bool | np.bool_):
        raise InputError(f"intercept must be True or False, not {intercept!r}")
    if not isinstance(solver, GradientDescent | None):
        raise InputError(f"solver must be None or jaxreg.GradientDescent(...), not {solver!r}")
    if scale is not None:
        require_method(scale)
    rows = check_rows(X, y, weights, offset)
    request = check_request(cov, clusters, rows)
    if lam and request.kind != "classical":
        raise InputError("a penalised fit has no standard errors, so leave out cov and clusters")

    if features is not None:
        rows = rows.with_features(features)
    design = Design(rows, bool(intercept))
    scaling = None if scale is None else measure_scaling(design, scale)
    if solver is None:
        estimate = solve_direct(design, lam, None if scaling is None else scaling.unit)
    else:
        estimate = solve_by_descent(design, lam, scaling, solver)

    one_target = rows.y.shape[1] == 1
    return Fit(
        coef=(estimate.w[:, 0] if one_target else estimate.w).copy(),
        intercept=float(estimate.b[0]) if one_target else estimate.b.copy(),
        n_obs=rows.n_obs,
        converged=estimate.converged,
        history=estimate.history,
        scaling=scaling,
        _terms=rows.terms,
        _inference=Inference.of(design, estimate, lam, request),
        _target_names=None if one_target else column_names(y),
        _has_offset=offset is not None,
    )


def _check_lambda(lam: Any) -> float:
    if np.asarray(lam).dtype.kind not in "fiu" or not 0 <= float(lam) <= LARGEST_LAMBDA:
        raise InputError(
            f"the penalty's lam (λ) must be a finite number that is not negative "
            f"(and {LARGEST_LAMBDA:g} at most), not {lam!r}"
        )
    return float(lam)
