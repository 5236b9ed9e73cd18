"""The training loop: one `lax.scan` over a plain rate or any optax optimiser."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreg.backend import register
from jaxreg.errors import InputError, require_aligned, require_count
from jaxreg.model.compiled import for_jax, on_any_mesh
from jaxreg.model.linear import Params, as_key
from jaxreg.model.losses import SQUARED, Loss, as_loss, require_solvable
from jaxreg.model.objective import Objective, prepare
from jaxreg.model.penalties import Penalty, require_traceable
from jaxreg.traced.options import is_optimizer

if TYPE_CHECKING:
    import optax

_Data = tuple[ArrayLike, ArrayLike, ArrayLike | None, ArrayLike | None]  # X, y, weights, offset


def train(
    params: Params,
    X: ArrayLike,
    y: ArrayLike,
    optimizer: Any,
    steps: int = 1000,
    *,
    batch_size: int | None = None,
    key: Array | int | None = None,
    loss: Loss = SQUARED,
    penalty: Penalty | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> tuple[Params, Array]:
    """Take `steps` gradient steps. Return the last parameters and the steps + 1 costs.

    `optimizer` is an optax optimiser, or a plain rate α for θ ← θ − α∇J. A rate is traced.
    Any penalty but a plain `L2` needs a plain rate, and takes a proximal step.

    With `batch_size`, each epoch shuffles the rows by `key` (seed 0 by default). The first and
    last costs are still those of all rows; the ones between are each step's minibatch cost.
    """
    require_count("steps", steps, least=0)
    if batch_size is not None:
        require_count("batch_size", batch_size, least=1)
    if callable(optimizer) or isinstance(optimizer, str | None):
        raise InputError("optimizer must be a rate or a built optimiser, such as optax.adam(0.1)")
    require_traceable(penalty)
    loss = as_loss(loss)
    require_solvable(loss)
    require_aligned(X=X, y=y, weights=weights, offset=offset)
    rule = Optax(optimizer) if is_optimizer(optimizer) else PlainRate(optimizer)
    data = tuple(map(for_jax, (X, y, weights, offset)))
    return _train(params, rule, data, loss, penalty, key, steps, batch_size)


@partial(jax.jit, static_argnames=("steps", "batch_size"))
@on_any_mesh
def _train(
    params: Params,
    rule: "PlainRate | Optax",
    data: _Data,
    loss: Loss,
    penalty: Penalty | None,
    key: Array | int | None,
    steps: int,
    batch_size: int | None,
) -> tuple[Params, Array]:
    trace = descend(params, None, rule, data, loss, penalty, key, steps, batch_size)
    return trace.params, trace.costs.at[0].set(trace.first_cost)


@register
@dataclass(frozen=True)
class PlainRate:
    """The textbook step θ ← θ − α∇J."""

    rate: Any

    def init(self, params: Params) -> tuple[()]:
        if jnp.ndim(self.rate):
            raise InputError("the rate must be a scalar; use jax.vmap to try several")
        return ()

    def step(self, params: Params, state: Any, gradient: Params, **_: Any) -> tuple[Params, Any]:
        rate = jnp.asarray(self.rate, params.w.dtype)
        return jax.tree.map(lambda p, g: p - rate * g, params, gradient), state


@register
@dataclass(frozen=True)
class Optax:
    """An optax optimiser, or a function that builds one from a traced rate."""

    optimizer: Any = field(metadata={"static": True})
    rate: Any = None

    def init(self, params: Params) -> Any:
        return self._build().init(params)

    def step(
        self, params: Params, state: Any, gradient: Params, **extras: Any
    ) -> tuple[Params, Any]:
        updates, state = self._build().update(gradient, state, params, grad=gradient, **extras)
        return jax.tree.map(lambda p, u: p + u.astype(p.dtype), params, updates), state

    def _build(self) -> "optax.GradientTransformationExtraArgs":
        import optax  # slow to import, and a plain rate never needs it

        built = self.optimizer if self.rate is None else self.optimizer(self.rate)
        return optax.with_extra_args_support(built)


class _Carry(NamedTuple):
    params: Params
    state: Any
    order: Array | None  # this epoch's permutation of the rows


class Trace(NamedTuple):
    """The record of a run of steps. Compilation drops the parts that its caller does not read."""

    params: Params
    state: Any  # the optimiser's
    first_cost: Array  # of all the rows, even with minibatches
    costs: Array  # before each step, and of all the rows after the last
    moves: Array  # the squared length of each step
    path: Params  # before each step


def descend(
    params: Params,
    state: Any,
    rule: PlainRate | Optax,
    data: _Data,
    loss: Loss,
    penalty: Penalty | None,
    key: Array | int | None,
    steps: int,
    batch_size: int | None,
    steps_taken: Array | int = 0,
) -> Trace:
    """Take the steps in one scan. To resume a run, give its optimiser's state and `steps_taken`."""
    params, batch = prepare(params, *data, loss)
    full_objective = Objective(batch, loss, penalty)
    is_proximal = penalty is not None and not penalty.is_smooth
    if is_proximal and isinstance(rule, Optax):
        raise InputError(
            "Every penalty but plain L2 needs a plain rate in place of an optimizer: after "
            "momentum or Adam, a proximal step converges to the wrong point"
        )
    n = len(batch.y)
    size = min(batch_size or n, n)

    def minibatch(order: Array, index: Array) -> tuple[Objective, Array]:
        """Return the objective on the rows of step `index`, and the order of its epoch."""
        epoch, position = jnp.divmod(index, n // size)
        seed = as_key(0 if key is None else key)

        def shuffle() -> Array:
            return jax.random.permutation(jax.random.fold_in(seed, epoch), n)

        order = jax.lax.cond((position == 0) | (index == steps_taken), shuffle, lambda: order)
        chosen = jax.lax.dynamic_slice_in_dim(order, position * size, size)
        rows = jax.tree.map(lambda array: array[chosen], batch)
        return full_objective._replace(batch=rows), order

    def step(carry: _Carry, index: Array) -> tuple[_Carry, Any]:
        params, state, order = carry
        objective = full_objective
        if order is not None:
            objective, order = minibatch(order, index)
        if is_proximal:
            moved, value = _proximal_step(objective, rule, params)
        else:
            value, gradient = objective.value_and_gradient(params)
            # L-BFGS, line searches and plateau schedules ask for the value and its function.
            moved, state = rule.step(params, state, gradient, value=value, value_fn=objective.value)
        squares = jax.tree.map(lambda new, old: ((new - old) ** 2).sum(), moved, params)
        move = sum(jax.tree.leaves(squares))
        return _Carry(moved, state, order), (value, move, params)

    has_minibatches = size < n
    order = jnp.arange(n) if has_minibatches else None
    indices = steps_taken + jnp.arange(steps) if has_minibatches else None
    start = _Carry(params, rule.init(params) if state is None else state, order)
    end, (costs, moves, path) = jax.lax.scan(step, start, indices, length=steps)
    costs = jnp.append(costs, full_objective.value(end.params))
    first_cost = full_objective.value(params) if has_minibatches else costs[0]
    return Trace(end.params, end.state, first_cost, costs, moves, path)


def _proximal_step(
    objective: Objective, rule: PlainRate | Optax, params: Params
) -> tuple[Params, Array]:
    """Take one proximal gradient step. Return the new parameters, and the cost before it."""
    penalty, w = objective.penalty, params.w
    assert penalty is not None
    value, gradient = objective._replace(penalty=None).value_and_gradient(params)
    moved, _ = rule.step(params, (), gradient)
    shrunk = penalty.proximal_step(w, gradient.w, jnp.asarray(rule.rate, w.dtype))
    return moved._replace(w=shrunk.astype(w.dtype)), value + penalty.value(w)
