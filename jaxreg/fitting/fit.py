"""`fit`: from the user's arrays to a `Fit`."""

from typing import Any

import numpy as np

from jaxreg.core.losses import SQUARED, Loss
from jaxreg.core.penalties import Penalty, ridge_strength
from jaxreg.data.arrays import column_names
from jaxreg.data.rows import check_rows
from jaxreg.errors import InputError
from jaxreg.fitting.result import Fit
from jaxreg.solvers.descent import GradientDescent, solve_by_descent
from jaxreg.solvers.design import Design
from jaxreg.solvers.direct import solve_direct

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
    solver: GradientDescent | None = None,
) -> Fit:
    """Minimise the weighted mean of loss(x·w + b + offset, y) plus penalty(w), in float64.

    X is (n, d), or (n,) for one feature. y is (n,), or (n, k) for k targets. The answer is exact
    unless `solver` asks for gradient descent. Where many w fit equally well, it is the smallest.
    """
    lam = _check_lambda(ridge_strength(loss, penalty))
    if not isinstance(intercept, bool | np.bool_):
        raise InputError(f"intercept must be True or False, not {intercept!r}")
    if not isinstance(solver, GradientDescent | None):
        raise InputError(f"solver must be None or jaxreg.GradientDescent(...), not {solver!r}")
    rows = check_rows(X, y, weights, offset)
    design = Design(rows, bool(intercept))
    estimate = solve_by_descent(design, lam, solver) if solver else solve_direct(design, lam)

    one_target = rows.y.shape[1] == 1
    return Fit(
        coef=estimate.w[:, 0] if one_target else estimate.w,
        intercept=estimate.b[0] if one_target else estimate.b,
        rank=estimate.rank,
        n_obs=rows.n_obs,
        converged=estimate.converged,
        history=estimate.history,
        _columns=column_names(X),
        _has_offset=offset is not None,
    )


def _check_lambda(lam: Any) -> float:
    if np.asarray(lam).dtype.kind not in "fiu" or not 0 <= float(lam) <= LARGEST_LAMBDA:
        raise InputError(
            f"the penalty's lam (λ) must be a finite number that is not negative "
            f"(and {LARGEST_LAMBDA:g} at most), not {lam!r}"
        )
    return float(lam)
