"""Some gradient steps in one compiled scan: that of `train`, with its small arrays packed."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy import ndarray

from jaxreg.model.linear import Params
from jaxreg.model.losses import SQUARED
from jaxreg.model.penalties import L2
from jaxreg.traced.descent_problem import RidgeDescent, TracedCost
from jaxreg.traced.options import GradientDescent
from jaxreg.traced.train import Optax, PlainRate, descend

_KEPT_PROGRAMS = 32


class ScanPlan(NamedTuple):
    """All that a scan is compiled for, besides its shapes."""

    optimizer: Any
    has_rate: bool
    steps: int
    batch_size: int | None
    n_targets: int
    has_intercept: bool
    keeps_path: bool = False

    def rule(self, rate: Any) -> PlainRate | Optax:
        rate = rate if self.has_rate else None
        if self.optimizer is None:
            return PlainRate(rate)
        return (_WithIntercept if self.has_intercept else Optax)(self.optimizer, rate)


class Scanned(NamedTuple):
    """What one scan did."""

    theta: ndarray
    first_cost: float  # of all the rows, even with minibatches
    costs: ndarray
    state: Any  # the optimiser's
    moves: Array | None  # each step's squared length, if the cost is not that of ridge
    path: Array | None


def scan_steps(
    descent: RidgeDescent, plan: ScanPlan, theta: ndarray, state: Any, rate: float, taken: int
) -> Scanned:
    """Take the plan's steps from θ and the optimiser's state, after `taken` earlier ones."""
    numbers = np.concatenate([theta.ravel(), descent.basis.penalty.l2, [rate, taken]])
    program = _program(_take_steps, plan, descent)
    with jax.enable_x64(True), descent.placed():
        packed, state, moves, path = program(*descent.operands, numbers, descent.cost, state)
        results = np.array(packed)
    end = results[: theta.size].reshape(theta.shape)
    return Scanned(end, results[theta.size], results[theta.size + 1 :], state, moves, path)


def scan_rates(
    descent: RidgeDescent, solver: GradientDescent, theta: ndarray, rates: ndarray
) -> ndarray:
    """Run from θ at every rate at once. Return a row of costs for each."""
    start = np.concatenate([theta.ravel(), descent.basis.penalty.l2])
    numbers = np.column_stack([np.tile(start, (len(rates), 1)), rates, 0 * rates])
    steps, has_intercept = solver.steps or 0, descent.design.has_intercept
    plan = ScanPlan(solver.optimizer, True, steps, None, theta.shape[1], has_intercept)
    program = _program(_take_steps_at_each_rate, plan, descent)
    with jax.enable_x64(True), descent.placed():
        return np.asarray(program(*descent.operands, numbers, descent.cost))[:, theta.size + 1 :]


def _program(
    function: Callable[..., Any], plan: ScanPlan, descent: RidgeDescent
) -> Callable[..., Any]:
    """Return the function with its plan, compiled. One `jit` would keep every shape's program."""
    structure = None if descent.cost is None else jax.tree.structure(descent.cost)
    return _recent_program(function, plan, descent.rows.shape, structure)


@lru_cache(_KEPT_PROGRAMS)
def _recent_program(function: Callable[..., Any], plan: ScanPlan, *_: object) -> Callable[..., Any]:
    return jax.jit(partial(function, plan))


def _take_steps(
    plan: ScanPlan,
    rows: Array,
    weights: Array | None,
    numbers: Array,
    cost: TracedCost | None,
    state: Any,
) -> tuple[Array, Any, Any, Any]:
    """On rows = [A, y], go from numbers = [θ, l2, rate, steps so far] to [θ, first cost, costs].

    They travel together because each array sent or fetched costs as much as 200 tiny steps.
    """
    k = plan.n_targets
    p = rows.shape[1] - k
    loss, penalty, offset = cost or (SQUARED, L2(numbers[p * k : -2]), None)
    theta = numbers[: p * k].reshape(p, k)
    y = rows[:, p:]
    if k == 1:  # XLA runs vectors faster than one-column matrices
        theta, y = theta[:, 0], y[:, 0]
        offset = None if offset is None else offset[:, 0]
    trace = descend(
        Params(theta, None),
        state,
        plan.rule(numbers[-2]),
        (rows[:, :p], y, weights, offset),
        loss,
        penalty,
        None,
        plan.steps,
        plan.batch_size,
        numbers[-1].astype(int),
    )
    packed = jnp.concatenate([trace.params.w.ravel(), trace.first_cost[None], trace.costs])
    moves = None if cost is None else trace.moves
    return packed, trace.state, moves, trace.path.w if plan.keeps_path else None


def _take_steps_at_each_rate(
    plan: ScanPlan, rows: Array, weights: Array | None, numbers: Array, cost: TracedCost | None
) -> Array:
    return jax.vmap(lambda own: _take_steps(plan, rows, weights, own, cost, None)[0])(numbers)


class _WithIntercept(Optax):
    """The scan holds b as the first row of w. An optimiser must see it apart, as in `train`."""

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
