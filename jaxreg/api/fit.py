"""`fit`: from the user's arrays to a `Fit`."""

from typing import Any

import numpy as np

from jaxreg.api.inputs import adopt_summary, check_penalty, open_inputs
from jaxreg.api.result import Fit
from jaxreg.data.encoding import Missing
from jaxreg.design.design import Design
from jaxreg.design.penalty import with_groups
from jaxreg.errors import InputError, require_aligned
from jaxreg.inference.covariance import (
    CLASSICAL,
    CovarianceChoice,
    Inference,
    check_covariance,
    why_no_errors,
)
from jaxreg.model.losses import SQUARED, Loss
from jaxreg.model.penalties import Penalty
from jaxreg.model.scaling import Method
from jaxreg.progress import shows_progress
from jaxreg.solvers.choose import solve_problem
from jaxreg.solvers.problem import Estimate, Problem
from jaxreg.traced.options import GradientDescent


@shows_progress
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
    device: Any = None,
    missing: Missing = "raise",
    categorical: Any = (),
    cov: str = "classical",
    clusters: Any = None,
) -> Fit:
    """Minimise the weighted mean of loss(features(x)·w + b + offset, y) + penalty(w), in float64.

    X is (n, d), or (n,) for one feature. y is (n,), or (n, k) for k targets; a classifier takes
    any labels. The answer is the exact minimiser unless `solver` asks for gradient descent.
    Where dependent columns let many w fit equally well, it is the smallest.
    `scale` sets the units of the penalty, of the steps and of "smallest"; the coefficients come
    back in the user's units. `cov` and `clusters` choose the standard errors.
    Text columns, and those named in `categorical`, get an indicator for each level but the first.
    `missing` is "raise", "drop" to leave out incomplete rows, or "mean" to fill the gaps in X.
    X may be sharded by rows over JAX's devices, or be a Dask array or dataframe. `device`, such as
    "gpu", is where large products with X and gradient steps run.
    """
    if not isinstance(solver, GradientDescent | None):
        raise InputError(f"solver must be None or jaxreg.GradientDescent(...), not {solver!r}")
    inputs = open_inputs(
        X, y, loss, weights, offset, intercept, scale, missing, categorical, device
    )
    features = adopt_summary(inputs, features)
    penalty = check_penalty(penalty, inputs.dataset)
    if features is not None and solver is None:
        # A penalty is on the user's own terms, so only an unpenalised polynomial may be centred.
        is_unpenalised = penalty is None or (
            penalty.is_elastic_net
            and not (getattr(penalty, "positive", False) or np.any(penalty.lam))
        )
        inputs = inputs._replace(may_centre=is_unpenalised)
    if clusters is not None:
        require_aligned(X=X, y=y, weights=weights, offset=offset, clusters=clusters)
    covariance = check_covariance(cov, clusters, inputs.dataset)
    return fit_design(inputs.design(features), inputs.loss, penalty, solver, covariance)


def fit_batches(batches: Any, **keywords: Any) -> Fit:
    """`fit`, on rows that come in batches, in memory that does not grow with their number.

    `batches` is an iterable of (X, y), (X, y, weights) or (X, y, weights, offset), a function that
    returns such an iterable for each pass, or a `RowSummary`. Squared loss takes one pass, unless
    the columns are close to dependent; the other smooth losses take several.
    """
    return fit(batches, None, **keywords)


def fit_design(
    design: Design,
    loss: Loss,
    penalty: Penalty | None,
    solver: GradientDescent | None = None,
    covariance: CovarianceChoice = CLASSICAL,
) -> Fit:
    """Do what `fit` does, once its arguments are checked."""
    if penalty is not None:
        penalty = with_groups(penalty, design.dataset.schema)
    problem = Problem.of(design, loss, penalty)
    is_penalised = penalty is not None and not problem.penalty.is_zero
    if covariance.kind != "classical" and (
        why := why_no_errors(loss, is_penalised, design.n_targets)
    ):
        raise InputError(f"{why} has no standard errors, so leave out cov and clusters")
    if solver is None:
        return _make_fit(design, penalty, solve_problem(problem), is_penalised, covariance)

    from jaxreg.traced.descent import solve_by_descent  # which imports JAX
    from jaxreg.traced.descent_run import Interrupted

    schema = design.dataset.schema
    earlier = getattr(solver.init, "_schema", schema)
    if earlier.columns and schema.columns and earlier.input_names != schema.input_names:
        raise InputError(
            f"init was fitted on the columns {earlier.input_names}; give X the same, in order"
        )
    try:
        estimate = solve_by_descent(problem, solver)
    except Interrupted as stop:
        interrupt: Any = KeyboardInterrupt()
        unfinished = stop.args[0]._replace(loss=loss)
        interrupt.fit = _make_fit(design, penalty, unfinished, is_penalised, CLASSICAL)
        interrupt.add_note("Its .fit holds the steps so far; GradientDescent(init=) resumes it.")
        raise interrupt from None
    return _make_fit(design, penalty, estimate, is_penalised, covariance)


def _make_fit(
    design: Design,
    penalty: Penalty | None,
    estimate: Estimate,
    is_penalised: bool,
    covariance: CovarianceChoice,
) -> Fit:
    dataset = design.dataset
    schema = dataset.schema
    if estimate.shifted_model and schema.features and schema.is_centred:
        theta = estimate.shifted_model.coefficients()
        schema.features.uncentre(theta)
        estimate = estimate._replace(w=theta.hi[1:], b=theta.hi[0])
    has_one_target = design.n_targets == 1
    return Fit(
        coef=(estimate.w[:, 0] if has_one_target else estimate.w).copy(),
        intercept=float(estimate.b[0]) if has_one_target else estimate.b.copy(),
        n_obs=dataset.n_obs,
        converged=estimate.converged,
        history=estimate.history,
        scaling=design.scaling,
        loss=estimate.loss,
        penalty=penalty,
        classes=dataset.classes,
        _schema=schema,
        _inference=Inference.of(design, estimate, is_penalised, covariance),
        _target_names=dataset.target_names,
        _has_offset=dataset.has_offset,
    )
