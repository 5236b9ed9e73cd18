"""Helpers that the plots share: axes, legends, scales and the thinning of points."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy import ndarray

from jaxreg.errors import InputError
from jaxreg.text import printable

MOST_POINTS = 20_000  # in a scatter or a line; more would not show
_WIDE_RATIO = 30  # on a linear axis, values that differ by more would hide the small ones


def open_axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    """Label and return `ax`, or the axes of a new figure if it is None."""
    if ax is None:
        import matplotlib.pyplot as plt  # which picks a backend, so only when it is needed

        ax = plt.subplots(layout="constrained")[1]
    ax.set_xlabel(printable(xlabel), parse_math=False)
    ax.set_ylabel(printable(ylabel), parse_math=False)
    return ax


def require_result(result: object, kind: type, source: str) -> None:
    if not isinstance(result, kind):
        raise InputError(f"this plot takes the result of {source}, not a {type(result).__name__}")


def add_legend(ax: Axes, handles: dict[str, Any], **settings: Any) -> None:
    """Add a legend whose labels are shown literally, even if they hold $ or start with _."""
    legend = ax.legend(handles.values(), ["x"] * len(handles), fontsize="small", **settings)
    for text, label in zip(legend.get_texts(), handles, strict=True):
        text.set(text=printable(label), parse_math=False)


def spaced_indices(count: int) -> ndarray:
    """Return up to `MOST_POINTS` evenly spaced indices below `count`, including both ends."""
    return np.unique(np.linspace(0, count - 1, min(count, MOST_POINTS)).round().astype(int))


def log_if_wide(ax: Axes, values: ndarray) -> None:
    """Make the y axis logarithmic if the values span a wide range and none is negative."""
    values = values[np.isfinite(values)]
    if len(values) and values.min() >= 0 and values.max() > _WIDE_RATIO * values.min():
        ax.set_yscale("log", nonpositive="mask")
