"""Plots along λ and along the choice of features."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy import ndarray

from jaxreg.api.path import Path
from jaxreg.api.tune import Tuning
from jaxreg.errors import InputError
from jaxreg.plot.axes import add_legend, log_if_wide, open_axes, require

_MOST_NAMED = 10


def coefficient_path(path: Path, *, target: int | None = None, ax: Axes | None = None) -> Axes:
    """Each coefficient against λ. The ten that grow largest are named."""
    require(path, Path, "jaxreg.path")
    if path.coef.ndim == 3 and target not in range(path.coef.shape[2]):
        raise InputError(
            f"choose a target or class with target=, from 0 to {path.coef.shape[2] - 1}"
        )
    order = np.argsort(path.lambdas)
    lambdas, coef = (
        path.lambdas[order],
        (path.coef if path.coef.ndim == 2 else path.coef[:, :, target])[order],
    )
    sizes = abs(coef).max(axis=0)
    largest = np.argsort(-sizes, kind="stable")[: max(np.count_nonzero(sizes), 1)]
    ax = open_axes(ax, "λ", "coefficient")
    if len(rest := largest[_MOST_NAMED:]):
        ax.plot(lambdas, coef[:, rest], color="0.8", linewidth=0.7)
    handles = {path.names[at]: ax.plot(lambdas, coef[:, at])[0] for at in largest[:_MOST_NAMED]}
    _log_lambda(ax, lambdas)
    add_legend(ax, handles, loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def validation_curve(tuning: Tuning, against: str | None = None, *, ax: Axes | None = None) -> Axes:
    """The training and held-out mean loss, against "lambda" or against "features".

    By default it is against λ, if there was more than one. Each feature map is shown at its best λ.
    """
    require(tuning, Tuning, "jaxreg.tune")
    best = tuning.best_trial
    against = against or ("lambda" if len(best.lambdas) > 1 else "features")
    if against == "lambda":
        label, order = "λ", np.argsort(best.lambdas)
        x, chosen = best.lambdas[order], tuning.best_lambda
        training, mean, error = best.training[order], best.mean[order], best.standard_error[order]
    elif against in ("features", "degree"):
        trials = [trial for trial in tuning.trials if trial.penalty is best.penalty]
        degrees = [getattr(trial.features, "degree", None) for trial in trials]
        label, x = (
            ("terms", np.array([t.terms for t in trials]))
            if None in degrees
            else ("degree", np.array(degrees))
        )
        if len(set(x)) < len(x):
            label, x = "place in the list of features", np.arange(len(x))
        rows = [
            np.array([t.training, t.mean, t.standard_error])[
                :, np.nan_to_num(t.mean, nan=np.inf).argmin()
            ]
            for t in trials
        ]
        chosen, order = x[trials.index(best)], np.argsort(x, kind="stable")
        x, (training, mean, error) = x[order], np.array(rows)[order].T
    else:
        raise InputError(f'against must be "lambda" or "features", not {against!r}')

    ax, style = open_axes(ax, label, "mean loss"), "o-" if len(x) <= 20 else "-"
    handles: dict[str, Any] = {
        "training": ax.plot(x, training, style)[0],
        "held out, ± 1 s.e.": (line := ax.plot(x, mean, style)[0]),
    }
    log_if_wide(ax, np.append(training, mean))
    ax.set_ylim(ax.get_ylim())  # a wide band must not stretch the axis
    ax.fill_between(x, mean - error, mean + error, color=line.get_color(), alpha=0.2, linewidth=0)
    handles["best"] = ax.axvline(chosen, color="0.4", linestyle="--", linewidth=1)
    if against == "lambda":
        _log_lambda(ax, x)
        if tuning.one_se.features == tuning.best.features:
            handles["one standard error"] = ax.axvline(
                tuning.one_se_lambda, color="0.4", linestyle=":"
            )
    else:
        ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    add_legend(ax, handles)
    return ax


def _log_lambda(ax: Axes, lambdas: ndarray) -> None:
    if lambdas.all():
        ax.set_xscale("log")
    elif lambdas.any():
        ax.set_xscale("symlog", linthresh=lambdas[lambdas > 0].min())
