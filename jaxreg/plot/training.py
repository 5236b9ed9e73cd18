"""Plots along λ and along the choice of features."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from numpy import ndarray

from jaxreg.api.path import Path
from jaxreg.api.result import Fit
from jaxreg.api.surface import cost_surface
from jaxreg.api.sweep import Sweep
from jaxreg.api.tune import Tuning
from jaxreg.errors import InputError
from jaxreg.plot.axes import add_legend, log_if_wide, open_axes, require_result, spaced_indices


def loss_curve(runs: Any, *, ax: Axes | None = None) -> Axes:
    """The cost at each step: of a `Fit` or a history, or of a dict of them by label."""
    curves = {}
    if isinstance(runs, list | tuple) and runs and not np.isscalar(runs[0]):
        runs = dict(enumerate(runs))
    for label, run in runs.items() if isinstance(runs, dict) else [("", runs)]:
        history = run.history if isinstance(run, Fit) else run
        if history is None or np.ndim(history) != 1:
            raise InputError("a loss curve needs a history, or a fit with solver=GradientDescent()")
        curves[str(label)] = np.asarray(history, float)
    ax, handles = open_axes(ax, "step", "cost"), {}
    for label, curve in curves.items():
        (handles[label],) = ax.plot(steps := spaced_indices(len(curve)), curve[steps])
    log_if_wide(ax, np.concatenate([[np.nan], *curves.values()]))
    if isinstance(runs, dict):
        add_legend(ax, handles)
    return ax


def sweep(result: Sweep, *, ax: Axes | None = None) -> Axes:
    """A loss curve for each rate. The best is bold, and those that diverge are dashed."""
    require_result(result, Sweep, "jaxreg.sweep")
    ax, handles, steps = (
        open_axes(ax, "step", "cost"),
        {},
        spaced_indices(result.histories.shape[1]),
    )
    stable, order = result.histories[result.is_stable], np.argsort(result.rates)
    digits = next(
        k
        for k in range(2, 18)
        if len({f"{r:.{k}g}" for r in result.rates}) == len(set(result.rates))
    )
    ceiling = stable.max() + 3 * np.ptp(stable)
    for at, colour in zip(
        order, colormaps["viridis"](np.linspace(0, 0.9, len(order))), strict=True
    ):
        rate, is_stable = result.rates[at], result.is_stable[at]
        style = {"color": colour, "linewidth": 1.2, "linestyle": "-" if is_stable else "--"}
        note = "" if is_stable else " diverges"
        if rate == result.best_rate:
            style, note = {"color": "C3", "linewidth": 2.5}, " best"
        curve = result.histories[at, steps].clip(max=ceiling + 100 * abs(ceiling))
        (handles[f"{rate:.{digits}g}{note}"],) = ax.plot(steps, curve, **style)  # type: ignore[arg-type]
    log_if_wide(ax, stable)
    if ceiling > stable.min():
        floor = stable.min() - 0.05 * np.ptp(stable)
        ax.set_ylim(
            None if ax.get_yscale() == "log" else floor,
            ceiling if ax.get_yscale() == "log" else stable.max() + 0.3 * np.ptp(stable),
        )
    add_legend(ax, handles, title="rate", loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def contours(
    fit: Fit,
    X: Any,
    y: Any,
    terms: Any = None,
    *,
    weights: Any = None,
    offset: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The cost over two parameters, with the path of a `GradientDescent(keep_path=True)`.

    `terms` names them, from `fit.names` and "intercept". The axes are in the units of `scale`.
    """
    surface = cost_surface(fit, X, y, terms, weights, offset)
    kind = "" if fit.scaling is None else "scaled "
    labels = [
        name if name == "intercept" else f"coefficient of {kind}{name}" for name in surface.names
    ]
    ax, cost = open_axes(ax, *labels), surface.cost
    # Levels at even shares of the area show a narrow valley as clearly as a round bowl.
    levels = np.unique(np.quantile(cost[np.isfinite(cost)], np.linspace(0.14, 0.95, 10) ** 2))
    ax.contour(surface.first, surface.second, cost, levels, colors="0.65", linewidths=0.8)
    path = surface.path[spaced_indices(len(surface.path))]
    handles = {
        "steps" if len(path) > 1 else "fit": ax.plot(*path.T, ".-", markersize=4, linewidth=1)[0],
        "minimum": ax.plot(*surface.minimum, "*", color="C3", markersize=11)[0],
    }
    add_legend(ax, handles)
    return ax


_MOST_NAMED = 10


def coefficient_path(path: Path, *, target: int | None = None, ax: Axes | None = None) -> Axes:
    """Each coefficient against λ. The ten that grow largest are named."""
    require_result(path, Path, "jaxreg.path")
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
    require_result(tuning, Tuning, "jaxreg.tune")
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
