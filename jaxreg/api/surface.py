"""The cost around a fit, as a function of two of its parameters."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.api.inputs import array_inputs
from jaxreg.api.result import Fit
from jaxreg.design.basis import users_basis
from jaxreg.errors import InputError, require_aligned
from jaxreg.model.linear import Params
from jaxreg.model.losses import on_host
from jaxreg.solvers.choose import solve_problem
from jaxreg.solvers.cross_validation import mean_losses, mean_squared_losses
from jaxreg.solvers.problem import Problem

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
    """Return the cost around the fit's path and the minimum, where the other parameters stay."""
    require_aligned(X=X, y=y, weights=weights, offset=offset)
    has_intercept = bool(fit._inference.n_ones)
    names = ["intercept", *fit.names] if has_intercept else fit.names
    if fit.coef.ndim > 1 or len(names) < 2:
        raise InputError("contours need a fit of one target with at least two parameters")
    if terms is None:
        terms = fit.names[:2] if len(fit.names) > 1 else names[::-1]
    places = [names.index(each) if each in names else -1 for each in terms]
    if len(places) != 2 or -1 in places or places[0] == places[1]:
        raise InputError(f"terms must be two of the names {names[:20]}, not {terms!r}")

    schema = fit._schema.uncentred()
    order = None if fit.classes is None else tuple(fit.classes.tolist())
    inputs = array_inputs(
        schema.match(X),
        y,
        fit.loss,
        weights,
        offset,
        has_intercept,
        schema=schema,
        class_order=order,
    )
    design = inputs.design().with_scaling(fit.scaling)
    problem = Problem.of(design, inputs.loss, fit.penalty)
    basis = users_basis(design, problem.penalty)

    def coordinates(params: Params) -> ndarray:
        """Return a row for each step of a path, or one row for a fit."""
        return basis.coordinates(np.atleast_2d(params.w).T, np.ravel(params.b)).T

    found = solve_problem(problem)
    path = coordinates(fit.path or fit.params)
    (minimum,) = coordinates(Params(found.w.T, found.b))
    start = path if len(path) > 1 else np.vstack([path, 0 * minimum])
    reach = 1.25 * abs(start - minimum)[:, places].max(axis=0)
    reach = np.where(reach > 0, reach, reach.max() or 1.0)
    axes = np.linspace(minimum[places] - reach, minimum[places] + reach, _POINTS).T

    points = np.tile(minimum, (_POINTS**2, 1))
    points[:, places] = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    thetas = design.parameters(*basis.coefficients(points.T)).T
    if fit.loss.is_quadratic:
        losses = mean_squared_losses(design, thetas[:, :, None])
    else:
        losses = mean_losses(design, on_host(fit.loss), thetas[:, :, None])[0]
    if (proximal := problem.penalty.proximal) is None:
        cost = losses + abs(thetas) @ problem.penalty.l1 + thetas**2 @ problem.penalty.l2 / 2
    else:
        scaled = (design.term_part(theta) * proximal.units for theta in thetas)
        cost = losses + [proximal.value(each[:, None]) for each in scaled]
    return Surface(
        names=[names[at] for at in places],
        first=axes[0],
        second=axes[1],
        cost=cost.reshape(_POINTS, -1),
        path=path[:, places],
        minimum=minimum[places],
    )
