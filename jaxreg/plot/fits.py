"""Plots that compare a fit with its data."""

from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from numpy import ndarray

from jaxreg.api.result import Fit
from jaxreg.data.arrays import as_numbers, column_names
from jaxreg.data.matrices import SelectedRows, StackedRows
from jaxreg.errors import InputError, require_aligned
from jaxreg.plot.axes import add_legend, open_axes, spaced_indices

_EXTREMES = 100  # this many of the largest residuals are drawn, however the rest are thinned
_DOTS: dict[str, Any] = {
    "linestyle": "",
    "marker": "o",
    "markersize": 4,
    "alpha": 0.7,
    "markeredgewidth": 0,
}


def fitted_curve(
    fit: Fit,
    x: Any,
    y: Any,
    *,
    kind: Literal["prediction", "confidence"] | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Plot the data and the curve of a fit with one input, and its interval if it has one.

    `kind` is as in `Fit.interval`; for a weighted fit it is "confidence" by default. A logistic fit
    is drawn as the probability of its second class.
    """
    require_aligned(x=x, y=y)
    matched = fit._schema.match(x)
    if matched.shape[1] != 1 or fit.coef.ndim > 1 or fit._has_offset:
        raise InputError("a fitted curve needs one input, one target and no offset; plot residuals")
    inputs = matched[:]
    values = as_numbers("y", y) if fit.classes is None else np.asarray(y) == fit.classes[1]
    if fit.classes is not None and not np.isin(y, fit.classes).all():
        raise InputError(f"y holds labels other than the fit's classes, {fit.classes.tolist()}")
    if values.size != len(inputs):
        raise InputError(f"x has {len(inputs)} rows but y has shape {values.shape}")
    grid = np.linspace(np.nanmin(inputs), np.nanmax(inputs), 400)
    shown = spaced_indices(len(inputs))
    encoded = StackedRows(grid[:, None])  # which, unlike an array, is not encoded again
    curve = fit.loss.inverse_link(fit.linear_predictor(encoded))

    target = (column_names(y) or ["y"])[0]
    label = target if fit.classes is None else f"probability that {target} is {fit.classes[1]}"
    ax = open_axes(ax, fit._schema.input_names[0] if fit._schema.columns else "x", label)
    handles: dict[str, Any] = {
        "data": ax.plot(inputs[shown, 0], values.ravel()[shown], color="0.35", **_DOTS)[0],
        "fit": ax.plot(grid, curve)[0],
    }
    inference = fit._inference
    if not kind and fit.converged and inference.has_errors and not inference.missing_counts.filled:
        kind = "confidence" if fit.loss.is_likelihood or inference.log_weights else "prediction"
    if kind:
        lower, upper = fit.interval(encoded, kind, level)
        band = ax.fill_between(
            grid, lower, upper, color=handles["fit"].get_color(), alpha=0.15, linewidth=0
        )
        handles[f"{100 * level:g}% {kind} interval"] = band
    add_legend(ax, handles)
    return ax


def residuals(
    fit: Fit, X: Any, y: Any, *, weights: Any = None, offset: Any = None, ax: Axes | None = None
) -> Axes:
    """Plot y − ŷ against ŷ. A curve or a funnel in it shows what the model misses."""
    predicted, errors = _residuals(fit, X, y, weights, offset)
    shown = np.union1d(spaced_indices(len(errors)), np.argsort(abs(errors))[-_EXTREMES:])
    ax = open_axes(ax, "prediction", "residual")
    ax.axhline(0, color="0.5", linewidth=1)
    ax.plot(predicted[shown], errors[shown], **_DOTS)
    return ax


def qq(
    fit: Fit, X: Any, y: Any, *, weights: Any = None, offset: Any = None, ax: Axes | None = None
) -> Axes:
    """Plot the sorted residuals against normal quantiles, with the line through the quartiles."""
    from scipy.special import ndtri

    errors = np.sort(_residuals(fit, X, y, weights, offset)[1])
    n = len(errors)
    shown = np.union1d(spaced_indices(n), np.arange(-_EXTREMES, _EXTREMES) % n)
    normal = ndtri((shown + 0.5) / n)
    low, high = np.quantile(errors, [0.25, 0.75])
    ax = open_axes(ax, "normal quantile", "residual")
    ax.axline((ndtri(0.25), low), (ndtri(0.75), high), color="0.5", linewidth=1)
    ax.plot(normal, errors[shown], **_DOTS)
    return ax


def _residuals(fit: Fit, X: Any, y: Any, weights: Any, offset: Any) -> tuple[ndarray, ndarray]:
    """Return the predictions, and the residuals times the square roots of their weights."""
    if fit.coef.ndim > 1 or fit.classes is not None:
        raise InputError("this plot needs a regression of one target")
    rows = fit._check_rows(X, y, weights, offset)
    numbers, _, y, weights, offset = rows.select(range(len(rows.y)))
    errors = fit.residuals(SelectedRows(rows.X, np.asarray(numbers)), y, offset)
    predicted = y[:, 0] - errors
    return predicted, errors if weights is None else errors * np.sqrt(weights)
