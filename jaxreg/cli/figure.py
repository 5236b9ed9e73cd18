"""One figure with the plots that suit a fit."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxreg import metrics, plot
from jaxreg.atomic import replacing
from jaxreg.cli.files.training_table import FrameBatch
from jaxreg.cli.options import FitOutcome
from jaxreg.errors import InputError
from jaxreg.plot.axes import open_axes
from jaxreg.text import printable

_FORMATS = "png", "svg", "pdf", "jpg", "jpeg"
_MOST_NAMED = 12


def format_of(path: Path) -> str:
    if (name := path.suffix.lower()[1:]) not in _FORMATS:
        raise InputError(f"cannot draw {path}: its name must end in .png, .svg, .pdf or .jpg")
    return name


def draw(outcome: FitOutcome, rows: FrameBatch, path: Path) -> None:
    fit, panels = outcome.fit, list[Callable[..., Any]]()
    is_curve = rows.X.shape[1] == 1 and rows.X.dtypes[0].is_numeric() and fit._schema.inputs == 1
    if is_curve and fit.coef.ndim == 1 and rows.offset is None:
        panels.append(partial(plot.fitted_curve, fit, rows.X, rows.y))
    if fit.classes is None:
        given = {"weights": rows.weights, "offset": rows.offset}
        panels += [
            partial(each, fit, rows.X, rows.y, **given) for each in (plot.residuals, plot.qq)
        ]
    else:
        panels.append(partial(_confusion, fit, rows))
    if outcome.tuning:
        panels.append(partial(plot.validation_curve, outcome.tuning))
    if fit.history is not None:
        panels.append(partial(plot.loss_curve, fit))

    figure = Figure((4.8 * len(panels), 4), layout="constrained")
    for panel, ax in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        panel(ax=ax)
    with replacing(path) as file:
        figure.savefig(file, format=format_of(path), dpi=120)


def _confusion(fit: Any, rows: FrameBatch, ax: Axes) -> None:
    counts = metrics.confusion_matrix(rows.y, fit.predict(rows.X, rows.offset), rows.weights)
    open_axes(ax, "predicted", "true").imshow(counts, cmap="Blues", vmin=0, vmax=2 * counts.max())
    if len(counts) == len(fit.classes) <= _MOST_NAMED:
        labels = [printable(str(label))[:20] for label in fit.classes]
        ax.set_xticks(range(len(labels)), labels, parse_math=False)
        ax.set_yticks(range(len(labels)), labels, parse_math=False)
        for (true, predicted), count in np.ndenumerate(counts):
            ax.text(predicted, true, f"{count:.6g}", ha="center", va="center")
