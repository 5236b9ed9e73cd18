"""`sweep`: many learning rates in one vmapped scan."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.api.inputs import array_inputs, check_penalty, check_strength
from jaxreg.data.encoding import Missing
from jaxreg.errors import ConvergenceError, InputError, require_count
from jaxreg.model.losses import SQUARED
from jaxreg.model.penalties import Penalty
from jaxreg.model.scaling import Method
from jaxreg.traced.descent import try_rates
from jaxreg.traced.descent_run import LARGEST_RECORD
from jaxreg.traced.options import GradientDescent


@dataclass(frozen=True, eq=False)
class Sweep:
    """The result of `sweep`.

    best_rate: of the rates that are stable, the one that ends lowest or, among equals, soonest.
    stable_rate: 2/β, below which plain steps never raise the cost.
    histories: (rates, steps + 1) costs. Infinity stands for one that has overflowed.
    is_stable: for each rate, whether its run has kept from diverging.
    """

    best_rate: float
    stable_rate: float
    rates: ndarray
    histories: ndarray = field(repr=False)
    is_stable: ndarray = field(repr=False)


def sweep(
    X: Any,
    y: Any,
    rates: Any = None,
    steps: int = 200,
    *,
    optimizer: Any = None,
    loss: Any = SQUARED,
    penalty: Penalty | None = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    features: Any = None,
    scale: Method | None = None,
    missing: Missing = "raise",
    categorical: Any = (),
) -> Sweep:
    """Run `GradientDescent(rate, steps, optimizer)` from zero for each rate, and recommend one.

    By default the rates run from 1/1000 of 2/β to past it; for an `optimizer`, such as
    `optax.adam`, from 1e-4 to 10.
    """
    require_count("steps", steps, least=1)
    if rates is not None:
        rates = np.atleast_1d(check_strength("rates", rates))
        if rates.ndim > 1 or not len(rates) or not rates.all():
            raise InputError("rates must be a sequence of positive numbers")
    if (16 if rates is None else len(rates)) * steps > LARGEST_RECORD:
        raise InputError(f"the rates' histories may hold {LARGEST_RECORD:,} costs at most")
    if optimizer is not None and not callable(optimizer):
        raise InputError("optimizer must be a function of the rate, such as optax.adam")
    inputs = array_inputs(X, y, loss, weights, offset, intercept, scale, missing, categorical)
    problem = inputs.problem(check_penalty(penalty, inputs.dataset), features)
    solver = GradientDescent(1.0, steps, optimizer)
    rates, histories, is_stable, stable_rate = try_rates(problem, solver, rates)
    if not is_stable.any():
        raise ConvergenceError(
            f"every one of the rates diverged; plain steps are stable below {stable_rate:.2e}"
        )

    # Runs that have all arrived differ by rounding alone, so count their steps to arrive.
    least = histories[is_stable, -1].min()
    is_away = histories > least + 1e-12 * abs(histories[0, 0] - least) + 1e-14 * abs(least)
    arrival = np.where(is_stable & ~is_away[:, -1], is_away.sum(axis=1), np.inf)
    return Sweep(float(rates[arrival.argmin()]), stable_rate, rates, histories, is_stable)
