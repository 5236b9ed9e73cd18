"""Presenting a fit as text, as JSON or as a figure."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy import ndarray

import jaxreg
from jaxreg.atomic import replacing
from jaxreg.cli.files.header import unescape_name
from jaxreg.cli.files.training_table import Batches, FrameBatch
from jaxreg.cli.terminal import keywords_as_options
from jaxreg.errors import InputError
from jaxreg.inference.display import as_text
from jaxreg.model.families import NegativeBinomial
from jaxreg.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxreg import Fit, Tuning

_FIGURE_FORMATS = "png", "svg", "pdf", "jpg", "jpeg"
_MOST_NAMED_CLASSES = 12  # more labels would not fit on a confusion matrix


class FitOutcome(NamedTuple):
    fit: Fit
    tuning: Tuning | None = None  # the cross-validation that chose λ


def as_json(outcome: FitOutcome, batches: Batches) -> dict[str, Any]:
    fit = outcome.fit
    result: dict[str, Any] = {
        "n_obs": fit.n_obs,
        "intercept": np.asarray(fit.intercept).tolist(),
        "coef": dict(zip(fit.names, fit.coef.tolist(), strict=True)),
    }
    if fit.classes is None:
        result["r_squared"] = finite_or_none(_r_squared(fit, batches))
    else:
        result |= {"classes": fit.classes.tolist(), "accuracy": _accuracy(fit, batches)}
    if isinstance(fit.loss, NegativeBinomial):
        result["theta"] = finite_or_none(fit.loss.theta)
    if fit._inference.estimate.separation is not None:
        summary = fit.summary(target=0)
        terms = list(compress(summary.names, summary.separated))
        result["separated"] = {"rows": summary.n_separated, "terms": terms}
    if fit.penalty is not None:
        result["lambda"] = float(fit.penalty.lam)
    if fit.history is not None:
        result |= {"steps": len(fit.history) - 1, "converged": fit.converged}
    return result


def as_report(
    outcome: FitOutcome, batches: Batches, target: str, exponentiate: bool = False
) -> str:
    fit = outcome.fit
    lines = [f"Target: {printable(unescape_name(target))}"]
    if fit.classes is not None and not fit.loss.is_joint:
        first, second = fit.classes.tolist()
        lines[0] += f", the {fit.loss.link_name.lower()} of {second!r} against {first!r}"
    if fit.converged:
        is_joint = fit.loss.is_joint
        targets = range(len(fit.classes)) if fit.classes is not None and is_joint else [None]
        for at, each in enumerate(targets):
            summary = fit.summary(target=each, exponentiate=exponentiate)
            summary = replace(summary, advice=keywords_as_options(summary.advice))
            lines.append("\n" * bool(at) + as_text(summary, len(fit.names) + 1))
    else:
        lines += [f"Unfinished gradient descent on {fit.n_obs:,} rows", "", *_estimate_lines(fit)]
    if fit.classes is not None:
        lines.append(f"Accuracy on these rows {_accuracy(fit, batches):.6g}")
    if fit.penalty is not None:
        how = ", chosen by cross-validation" if outcome.tuning else ""
        lines.append(f"{type(fit.penalty).__name__} penalty, λ = {float(fit.penalty.lam):.6g}{how}")
        if fit.scaling is not None:
            lines.append("The penalty is on scaled columns; the estimates are in their own units.")
    return "\n".join(lines)


def notes_on(outcome: FitOutcome) -> list[str]:
    """Return a note on how gradient descent went, or on dependent columns, if one applies."""
    fit = outcome.fit
    if fit.history is not None:
        return [keywords_as_options(str(fit.diagnosis))]
    if fit.penalty is None and fit.rank not in (None, len(fit.names)):
        return [
            f"Only {fit.rank} of the {len(fit.names)} columns are independent; "
            "these are the smallest coefficients that fit."
        ]
    return []


def finite_or_none(value: float) -> float | None:
    """Replace NaN and infinity, which JSON does not have, with None."""
    return float(value) if math.isfinite(value) else None


def _r_squared(fit: Fit, batches: Batches) -> float:
    if fit.loss.is_quadratic and fit.converged:  # the fit already holds the sums of squares
        estimate: Any = fit._inference.estimate
        return 1 - estimate.rss[0] / estimate.tss[0] if estimate.tss[0] > 0 else math.nan
    sums = np.zeros(4)
    origin = None  # y is measured from its first value, so that its variance does not cancel
    for y, predicted, weights in _predictions(fit, batches):
        origin = y[0] if origin is None else origin
        terms = [(y - predicted) ** 2, y - origin, (y - origin) ** 2]
        sums += [weights.sum(), *(weights @ each for each in terms)]
    mean_squared_error, mean, mean_square = sums[1:] / sums[0]
    variance = mean_square - mean**2
    return 1 - mean_squared_error / variance if variance > 0 else math.nan


def _accuracy(fit: Fit, batches: Batches) -> float:
    correct = total = 0.0
    for y, predicted, weights in _predictions(fit, batches):
        correct += float(weights @ (y == predicted))
        total += float(weights.sum())
    return correct / total


def _predictions(fit: Fit, batches: Batches) -> Iterator[tuple[ndarray, ndarray, ndarray]]:
    """Yield y, its predictions and its weights for each batch that has rows."""
    for X, y, weights, offset in batches:
        if len(y):
            row_weights = np.ones(len(y)) if weights is None else weights.to_numpy()
            yield y.to_numpy(), fit.predict(X, offset), row_weights


def _estimate_lines(fit: Fit) -> list[str]:
    names = ["(intercept)", *map(printable, fit.names)]
    values = np.concatenate([[fit.intercept], fit.coef]).reshape(len(names), -1)
    width = max(map(len, names))
    return [
        name.ljust(width) + "".join(f"{value:14.6g}" for value in row)
        for name, row in zip(names, values, strict=True)
    ]


def figure_format(path: Path) -> str:
    if (name := path.suffix.lower()[1:]) not in _FIGURE_FORMATS:
        raise InputError(f"cannot draw {path}: its name must end in .png, .svg, .pdf or .jpg")
    return name


def draw(outcome: FitOutcome, rows: FrameBatch, path: Path) -> None:
    """Save one figure with a panel for each plot that suits the fit."""
    from matplotlib.figure import Figure  # slow to import

    from jaxreg import plot

    fit = outcome.fit
    panels: list[Callable[..., object]] = []
    is_curve = rows.X.shape[1] == 1 and rows.X.dtypes[0].is_numeric() and fit._schema.n_inputs == 1
    if is_curve and fit.coef.ndim == 1 and rows.offset is None:
        panels.append(partial(plot.fitted_curve, fit, rows.X, rows.y))
    if fit.classes is None:
        panels += [partial(each, fit, **rows._asdict()) for each in (plot.residuals, plot.qq)]
    else:
        panels.append(partial(_draw_confusion_matrix, fit, fit.classes, rows))
    if outcome.tuning:
        panels.append(partial(plot.validation_curve, outcome.tuning))
    if fit.history is not None:
        panels.append(partial(plot.loss_curve, fit))

    figure = Figure((4.8 * len(panels), 4), layout="constrained")
    for panel, ax in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        panel(ax=ax)
    with replacing(path) as file:
        figure.savefig(file, format=figure_format(path), dpi=120)


def _draw_confusion_matrix(fit: Fit, classes: ndarray, rows: FrameBatch, ax: Axes) -> None:
    from jaxreg.plot.axes import open_axes

    counts = jaxreg.metrics.confusion_matrix(rows.y, fit.predict(rows.X, rows.offset), rows.weights)
    open_axes(ax, "predicted", "true").imshow(counts, cmap="Blues", vmin=0, vmax=2 * counts.max())
    if len(counts) == len(classes) <= _MOST_NAMED_CLASSES:
        labels = [printable(str(label))[:20] for label in classes]
        ax.set_xticks(range(len(labels)), labels, parse_math=False)
        ax.set_yticks(range(len(labels)), labels, parse_math=False)
        for (true, predicted), count in np.ndenumerate(counts):
            ax.text(predicted, true, f"{count:.6g}", ha="center", va="center")
