"""Plots of how a fit was found: the steps of gradient descent, and the choice of λ or features."""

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
from jaxreg.api.validation import Trial
from jaxreg.errors import InputError
from jaxreg.plot.axes import add_legend, log_if_wide, open_axes, require_result, spaced_indices

_MOST_NAMED = 10  # matplotlib's default cycle has ten colours


def loss_curve(runs: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the cost at each step, for a `Fit`, a history, or a dict of either by label."""
    curves = {}
    if isinstance(runs, list | tuple) and runs and not np.isscalar(runs[0]):
        runs = dict(enumerate(runs))
    for label, run in runs.items() if isinstance(runs, dict) else [("", runs)]:
        history = run.history if isinstance(run, Fit) else run
        if history is None or np.ndim(history) != 1:
            raise InputError("a loss curve needs a history, or a fit with solver=GradientDescent()")
        curves[str(label)] = np.asarray(history, float)
    ax = open_axes(ax, "step", "cost")
    handles = {}
    for label, curve in curves.items():
        steps = spaced_indices(len(curve))
        handles[label] = ax.plot(steps, curve[steps])[0]
    log_if_wide(ax, np.concatenate([[np.nan], *curves.values()]))
    if isinstance(runs, dict):
        add_legend(ax, handles)
    return ax


def sweep(result: Sweep, *, ax: Axes | None = None) -> Axes:
    """Plot a loss curve for each rate. The best is bold, and those that diverge are dashed."""
    require_result(result, Sweep, "jaxreg.sweep")
    ax = open_axes(ax, "step", "cost")
    steps = spaced_indices(result.histories.shape[1])
    stable = result.histories[result.is_stable]  # only these runs set the y axis's range
    spread = np.ptp(stable)
    ceiling = stable.max() + 3 * spread
    digits = _digits_to_tell_apart(result.rates)
    colours = colormaps["viridis"](np.linspace(0, 0.9, len(result.rates)))
    handles = {}
    for at, colour in zip(np.argsort(result.rates), colours, strict=True):
        label = f"{result.rates[at]:.{digits}g}"
        style: dict[str, Any] = {"color": colour, "linewidth": 1.2, "linestyle": "-"}
        if result.rates[at] == result.best_rate:
            label += " best"
            style = {"color": "C3", "linewidth": 2.5}
        elif not result.is_stable[at]:
            label += " diverges"
            style["linestyle"] = "--"
        curve = result.histories[at, steps].clip(max=ceiling + 100 * abs(ceiling))
        handles[label] = ax.plot(steps, curve, **style)[0]
    log_if_wide(ax, stable)
    if ceiling > stable.min():
        if ax.get_yscale() == "log":
            ax.set_ylim(None, ceiling)
        else:
            ax.set_ylim(stable.min() - 0.05 * spread, stable.max() + 0.3 * spread)
    add_legend(ax, handles, title="rate", loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def _digits_to_tell_apart(rates: ndarray) -> int:
    distinct = len(set(rates))
    return next(k for k in range(2, 18) if len({f"{rate:.{k}g}" for rate in rates}) == distinct)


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
    """Plot the cost over two parameters, with the path of a `GradientDescent(keep_path=True)`.

    `terms` names them, from `fit.names` and "intercept". The axes are in the units of `scale`.
    """
    surface = cost_surface(fit, X, y, terms, weights, offset)
    kind = "" if fit.scaling is None else "scaled "
    labels = [
        name if name == "intercept" else f"coefficient of {kind}{name}" for name in surface.names
    ]
    ax = open_axes(ax, *labels)
    cost = surface.cost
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


def coefficient_path(path: Path, *, target: int | None = None, ax: Axes | None = None) -> Axes:
    """Plot each coefficient against λ. The ten that grow largest are named."""
    require_result(path, Path, "jaxreg.path")
    if path.coef.ndim == 3 and target not in range(path.coef.shape[2]):
        raise InputError(
            f"choose a target or class with target=, from 0 to {path.coef.shape[2] - 1}"
        )
    order = np.argsort(path.lambdas)
    lambdas = path.lambdas[order]
    coef = path.coef[order] if path.coef.ndim == 2 else path.coef[order][:, :, target]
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
    """Plot the training and held-out mean loss, against "lambda" or against "features".

    By default it is against λ, if there was more than one. Each feature map is shown at its best λ.
    """
    require_result(tuning, Tuning, "jaxreg.tune")
    best = tuning.best_trial
    against = against or ("lambda" if len(best.lambdas) > 1 else "features")
    if against == "lambda":
        label = "λ"
        x = best.lambdas
        chosen = tuning.best_lambda
        scores = _scores(best)[:, np.argsort(x)]
    elif against in ("features", "degree"):
        trials = [trial for trial in tuning.trials if trial.penalty is best.penalty]
        label, x = _features_axis(trials)
        chosen = x[trials.index(best)]
        at_best = [_scores(t)[:, np.nan_to_num(t.mean, nan=np.inf).argmin()] for t in trials]
        scores = np.array(at_best)[np.argsort(x)].T
    else:
        raise InputError(f'against must be "lambda" or "features", not {against!r}')
    x = np.sort(x)
    training, mean, error = scores

    ax = open_axes(ax, label, "mean loss")
    style = "o-" if len(x) <= 20 else "-"
    handles = {"training": ax.plot(x, training, style)[0]}
    line = handles["held out, ± 1 s.e."] = ax.plot(x, mean, style)[0]
    log_if_wide(ax, np.append(training, mean))
    ax.set_ylim(ax.get_ylim())  # a wide band must not stretch the axis
    ax.fill_between(x, mean - error, mean + error, color=line.get_color(), alpha=0.2, linewidth=0)
    handles["best"] = ax.axvline(chosen, color="0.4", linestyle="--", linewidth=1)
    if against == "lambda":
        _log_lambda(ax, x)
        if tuning.one_se.features == tuning.best.features:
            one_se = tuning.one_se_lambda
            handles["one standard error"] = ax.axvline(one_se, color="0.4", linestyle=":")
    else:
        ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    add_legend(ax, handles)
    return ax


def _scores(trial: Trial) -> ndarray:
    return np.array([trial.training, trial.mean, trial.standard_error])


def _features_axis(trials: list[Trial]) -> tuple[str, ndarray]:
    """Return a label for the x axis, and a different position on it for each feature map."""
    degrees = [getattr(trial.features, "degree", None) for trial in trials]
    x = np.array([trial.terms for trial in trials] if None in degrees else degrees)
    if len(set(x)) < len(x):
        return "place in the list of features", np.arange(len(x))
    return "terms" if None in degrees else "degree", x


def _log_lambda(ax: Axes, lambdas: ndarray) -> None:
    if lambdas.all():
        ax.set_xscale("log")
    elif lambdas.any():
        ax.set_xscale("symlog", linthresh=lambdas[lambdas > 0].min())
