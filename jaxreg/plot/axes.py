"""What the plots share."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy import ndarray

from jaxreg.errors import InputError
from jaxreg.text import printable

MOST_POINTS = 20_000  # in a scatter or a line; more would not show


def open_axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt  # which picks a backend, so only when it is needed

        ax = plt.subplots(layout="constrained")[1]
    ax.set_xlabel(printable(xlabel), parse_math=False)
    ax.set_ylabel(printable(ylabel), parse_math=False)
    return ax


def require_result(result: Any, kind: type, source: str) -> None:
    if not isinstance(result, kind):
        raise InputError(f"this plot takes the result of {source}, not a {type(result).__name__}")


def add_legend(ax: Axes, handles: dict[str, Any], **settings: Any) -> None:
    """Labels are shown as they are, whatever $ or _ they hold."""
    legend = ax.legend(handles.values(), ["x"] * len(handles), fontsize="small", **settings)
    for text, label in zip(legend.get_texts(), handles, strict=True):
        text.set(text=printable(label), parse_math=False)


def spaced_indices(count: int) -> ndarray:
    """Evenly spaced places, with both ends."""
    return np.unique(np.linspace(0, count - 1, min(count, MOST_POINTS)).round().astype(int))


def log_if_wide(ax: Axes, values: ndarray) -> None:
    """A logarithmic y axis for positive values that span over a factor of 30."""
    values = values[np.isfinite(values)]
    if len(values) and values.min() >= 0 and values.max() > 30 * values.min():
        ax.set_yscale("log", nonpositive="mask")
