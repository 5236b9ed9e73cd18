"""The cost around a fit, as a function of two of its parameters."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.api.inputs import check_data
from jaxreg.api.result import Fit
from jaxreg.design.statistics import summarise
from jaxreg.errors import InputError, require_aligned
from jaxreg.model.linear import Params
from jaxreg.model.losses import on_host
from jaxreg.model.scaling import Scaling
from jaxreg.solvers.choose import solve_problem
from jaxreg.solvers.cross_validation import Part, mean_losses

_POINTS = 101  # along each side


class Surface(NamedTuple):
    """In the units that the steps were taken in: those of the scaled terms, if there are any."""

    names: list[str]
    first: ndarray
    second: ndarray
    cost: ndarray  # (second, first)
    path: ndarray  # (steps + 1, 2), or the fit alone
    minimum: ndarray  # (2,)


def cost_surface(fit: Fit, X: Any, y: Any, terms: Any, weights: Any, offset: Any) -> Surface:
    """Around the fit's path and the minimum. The other parameters stay at the minimum."""
    require_aligned(X=X, y=y, weights=weights, offset=offset)
    lead = fit._inference.lead
    names = ["intercept"] * lead + fit.names
    if fit.coef.ndim > 1 or len(names) < 2:
        raise InputError("contours need a fit of one target with at least two parameters")
    if terms is None:
        terms = names[1::-1] if len(names) == 2 and lead else names[lead : lead + 2]
    places = [names.index(each) if each in names else -1 for each in terms]
    if len(places) != 2 or -1 in places or places[0] == places[1]:
        raise InputError(f"terms must be two of the names {names[:20]}, not {terms!r}")

    own, order = (
        fit._schema.uncentred(),
        None if fit.classes is None else tuple(fit.classes.tolist()),
    )
    setting = check_data(
        own.match(X), y, fit.loss, weights, offset, bool(lead), None, terms=own, class_order=order
    ).under(None)
    design, scaling = (
        setting.design,
        fit.scaling or Scaling(np.zeros(len(fit.coef)), np.ones(len(fit.coef))),
    )
    problem = setting.problem(fit.penalty, None if fit.scaling is None else scaling.unit)

    def scaled(params: Params) -> ndarray:
        w = np.atleast_2d(params.w)
        return np.column_stack([params.b + w @ scaling.centre, w * scaling.unit])[:, 1 - lead :]

    found = solve_problem(problem)
    path, minimum = scaled(fit.path or fit.params), scaled(Params(found.w.T, found.b))[0]
    corners = np.vstack([path, minimum, 0 * minimum if len(path) == 1 else minimum])[:, places]
    reach = 1.25 * abs(corners - minimum[places]).max(axis=0)
    reach = np.where(reach > 0, reach, reach.max() or 1.0)
    axes = np.linspace(minimum[places] - reach, minimum[places] + reach, _POINTS).T

    points = np.tile(minimum, (_POINTS**2, 1))
    points[:, places] = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    w = points[:, lead:] / scaling.unit
    level = (
        points[:, :lead]
        + (w @ (design.shift[lead : design.inputs] - scaling.centre) - design.shift[-1])[:, None]
    )
    thetas = np.hstack([level, w])
    if fit.loss.is_quadratic and not design.is_wide:
        losses = Part(design, summarise(design)).mean_losses(thetas[:, :, None])
    else:
        losses = mean_losses(design, on_host(fit.loss), thetas[:, :, None])[0]
    cost = losses + abs(thetas) @ problem.penalty.l1 + thetas**2 @ problem.penalty.l2 / 2
    return Surface(
        [names[at] for at in places],
        axes[0],
        axes[1],
        cost.reshape(_POINTS, -1),
        path[:, places],
        minimum[places],
    )
