"""One chunk of steps: the scan of `train`, with its arrays packed for the trip to the device."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.core.losses import SQUARED
from jaxreg.core.model import Params
from jaxreg.core.penalties import L2
from jaxreg.solvers.training import Optax, Plain, descend

_KEPT_PROGRAMS = 32


class Plan(NamedTuple):
    """All that a chunk is compiled for, besides its shapes."""

    optimizer: Any
    has_rate: bool
    steps: int
    batch_size: int | None
    targets: int
    has_intercept: bool
    keeps_path: bool = False

    def rule(self, rate: Any) -> Plain | Optax:
        rate = rate if self.has_rate else None
        if self.optimizer is None:
            return Plain(rate)
        return (_WithIntercept if self.has_intercept else Optax)(self.optimizer, rate)


class _WithIntercept(Optax):
    """The steps hold b as the first row of w. An optimiser must see it apart, as in `train`."""

    def init(self, params: Params) -> Any:
        return super().init(_apart(params))

    def step(
        self, params: Params, state: Any, gradient: Params, **extras: Any
    ) -> tuple[Params, Any]:
        cost = extras["value_fn"]
        extras["value_fn"] = lambda apart: cost(_stacked(apart))
        moved, state = super().step(_apart(params), state, _apart(gradient), **extras)
        return _stacked(moved), state


def _apart(params: Params) -> Params:
    return Params(params.w[1:], params.w[0])


def _stacked(params: Params) -> Params:
    return Params(jnp.concatenate([params.b[None], params.w]), None)


def program(function: Callable[..., Any], plan: Plan, table: Any, terms: Any) -> Callable[..., Any]:
    """The function with its plan, compiled. One `jit` would keep a program for every shape."""
    return _recent(function, plan, table.shape, terms and jax.tree.structure(terms))


@lru_cache(_KEPT_PROGRAMS)
def _recent(function: Callable[..., Any], plan: Plan, *_: Any) -> Any:
    return jax.jit(partial(function, plan))


def take_steps(
    plan: Plan, table: Array, weights: Any, numbers: Array, terms: Any, state: Any
) -> tuple[Array, Any, Any]:
    """On table = [A, y], from numbers = [θ, λ, rate, steps so far] to [θ, first cost, costs].

    They travel together because each array sent or fetched costs as much as 200 tiny steps. Also
    returned are the optimiser's state and, where they are wanted, each step's squared length and θ.
    """
    k, p = plan.targets, table.shape[1] - plan.targets
    loss, penalty, offset = terms or (SQUARED, L2(numbers[p * k : -2]), None)
    theta, y = numbers[: p * k].reshape(p, k), table[:, p:]
    if k == 1:  # XLA runs vectors faster than one-column matrices
        theta, y, offset = theta[:, 0], y[:, 0], None if offset is None else offset[:, 0]
    data, rule = (table[:, :p], y, weights, offset), plan.rule(numbers[-2])
    trace = descend(
        Params(theta, None),
        state,
        rule,
        data,
        loss,
        penalty,
        None,
        plan.steps,
        plan.batch_size,
        numbers[-1].astype(int),
    )
    results = jnp.concatenate([trace.params.w.ravel(), trace.first_cost[None], trace.costs])
    return results, trace.state, (terms and trace.moves, trace.path.w if plan.keeps_path else None)
