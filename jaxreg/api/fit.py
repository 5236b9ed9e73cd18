"""`fit`: from the user's arrays to a `Fit`."""

from typing import Any

from jaxreg.api.inputs import Data, Setting, check_penalty, is_void
from jaxreg.api.opening import open_data, with_summary
from jaxreg.api.result import Fit
from jaxreg.data.schema import Missing
from jaxreg.design.statistics import Summary
from jaxreg.errors import InputError, require_aligned
from jaxreg.inference.covariance import Inference, lack_of_errors
from jaxreg.inference.sandwich import CLASSICAL, CovarianceChoice, check_covariance
from jaxreg.model.losses import SQUARED
from jaxreg.model.penalties import Penalty
from jaxreg.model.scaling import Method
from jaxreg.solvers.choose import solve_problem
from jaxreg.solvers.problem import Estimate
from jaxreg.traced.options import GradientDescent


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
    data = open_data(X, y, loss, weights, offset, intercept, scale, missing, categorical, device)
    data, features = with_summary(data, features)
    penalty = check_penalty(penalty, data)
    if features is not None and solver is None:
        data = data._replace(may_centre=is_void(penalty))
    if clusters is not None:
        require_aligned(X=X, y=y, weights=weights, offset=offset, clusters=clusters)
    request = check_covariance(cov, clusters, data.rows if isinstance(data, Data) else None)
    if request.kind != "classical" and not isinstance(data, Data):
        data.source.require_repeat("robust errors take a second pass")
    return fit_setting(data.under(features), penalty, solver, request)


def fit_batches(batches: Any, **keywords: Any) -> Fit:
    """`fit`, on rows that come in batches, in memory that does not grow with their number.

    `batches` is an iterable of (X, y), (X, y, weights) or (X, y, weights, offset), a function that
    returns such an iterable for each pass, or a `RowSummary`. Squared loss takes one pass, unless
    the columns are close to dependent; the other smooth losses take several.
    """
    return fit(batches, None, **keywords)


def fit_setting(
    setting: Setting,
    penalty: Penalty | None,
    solver: GradientDescent | None = None,
    request: CovarianceChoice = CLASSICAL,
    summary: Summary | None = None,
) -> Fit:
    """`fit`, once its arguments are checked. A `summary` spares the first pass."""
    problem, rows, loss = setting.problem(penalty), setting.design.rows, setting.data.loss
    is_penalised = penalty is not None and not problem.penalty.is_zero
    if request.kind != "classical" and (why := lack_of_errors(loss, is_penalised, rows.y.shape[1])):
        raise InputError(f"{why} has no standard errors, so leave out cov and clusters")

    if solver is not None:
        from jaxreg.traced.descent import solve_by_descent
        from jaxreg.traced.descent_run import Interrupted

        earlier = getattr(solver.init, "_schema", rows.terms)
        if earlier.columns and rows.terms.columns and earlier.input_names != rows.terms.input_names:
            raise InputError(
                f"init was fitted on the columns {earlier.input_names}; give X the same, in order"
            )
        try:
            estimate = solve_by_descent(problem, setting.scaling, solver)
        except Interrupted as stop:
            interrupt: Any = KeyboardInterrupt()
            unfinished = stop.args[0]._replace(loss=loss)
            interrupt.fit = _wrap(setting, penalty, unfinished, is_penalised, CLASSICAL)
            interrupt.add_note(
                "Its .fit holds the steps so far; GradientDescent(init=) resumes it."
            )
            raise interrupt from None
    else:
        estimate = solve_problem(problem, summary)
    return _wrap(setting, penalty, estimate, is_penalised, request)


def _wrap(
    setting: Setting,
    penalty: Penalty | None,
    estimate: Estimate,
    is_penalised: bool,
    request: CovarianceChoice,
) -> Fit:
    (design, data, scaling), rows = setting, setting.design.rows
    if estimate.shifted and rows.terms.features and rows.terms.is_centred:
        theta = estimate.shifted.coefficients()
        rows.terms.features.uncentre(theta)
        estimate = estimate._replace(w=theta.hi[1:], b=theta.hi[0])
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
        classes=data.classes,
        _schema=rows.terms,
        _inference=Inference.of(design, estimate, is_penalised, request, data.gaps),
        _target_names=data.target_names,
        _has_offset=rows.offset is not None,
    )
