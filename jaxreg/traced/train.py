"""The training loop: one `lax.scan` over a plain rate or any optax optimiser."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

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
from jaxreg.model.penalties import Penalty, require_penalty
from jaxreg.traced.options import is_optimizer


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
    A penalty with an L1 part or `positive` needs a plain rate, and takes a proximal step.

    With `batch_size`, each epoch shuffles the rows by `key` (seed 0 by default). The first and
    last costs are still those of all rows; the ones between are each step's minibatch cost.
    """
    require_count("steps", steps, least=0)
    if batch_size is not None:
        require_count("batch_size", batch_size, least=1)
    if callable(optimizer) or isinstance(optimizer, str | None):
        raise InputError("optimizer must be a rate or a built optimiser, such as optax.adam(0.1)")
    require_penalty(penalty)
    loss = as_loss(loss)
    require_solvable(loss, penalty)
    require_aligned(X=X, y=y, weights=weights, offset=offset)
    rule = Optax(optimizer) if is_optimizer(optimizer) else Plain(optimizer)
    data = tuple(map(for_jax, (X, y, weights, offset)))
    return _train(params, rule, data, loss, penalty, key, steps, batch_size)


@partial(jax.jit, static_argnames=("steps", "batch_size"))
@on_any_mesh
def _train(
    params: Params,
    rule: Any,
    data: Any,
    loss: Loss,
    penalty: Penalty | None,
    key: Any,
    steps: int,
    batch_size: int | None,
) -> tuple[Params, Array]:
    trace = descend(params, None, rule, data, loss, penalty, key, steps, batch_size)
    return trace.params, trace.costs.at[0].set(trace.first_cost)


@register
@dataclass(frozen=True)
class Plain:
    """The textbook step θ ← θ − α∇J."""

    rate: Any

    def init(self, params: Params) -> Any:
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

    def _build(self) -> Any:
        import optax  # slow to import, and a plain rate never needs it

        built = self.optimizer if self.rate is None else self.optimizer(self.rate)
        return optax.with_extra_args_support(built)


class _Carry(NamedTuple):
    params: Params
    state: Any
    order: Array | None  # this epoch's permutation of the rows


class Trace(NamedTuple):
    """What a scan did. Compilation drops the parts that its caller does not read."""

    params: Params
    state: Any  # the optimiser's
    first_cost: Array  # of all the rows, even with minibatches
    costs: Array  # before each step, and of all the rows after the last
    moves: Array  # the squared length of each step
    path: Params  # before each step


def descend(
    params: Params,
    state: Any,
    rule: Plain | Optax,
    data: tuple[Any, Any, Any, Any],
    loss: Loss,
    penalty: Penalty | None,
    key: Array | int | None,
    steps: int,
    batch_size: int | None,
    steps_taken: Any = 0,
) -> Trace:
    """The scan behind `train`. A run can go on from the optimiser's state and the steps `taken`."""
    params, batch = prepare(params, *data, loss)
    full_objective = Objective(batch, loss, penalty)
    is_proximal = penalty is not None and not penalty.is_smooth
    if is_proximal and isinstance(rule, Optax):
        raise InputError(
            "L1, ElasticNet and positive=True need a plain rate in place of an optimizer: after "
            "momentum or Adam, a proximal step converges to the wrong point"
        )
    n = len(batch.y)
    size = min(batch_size or n, n)

    def minibatch(order: Array, index: Array) -> tuple[Objective, Array]:
        epoch, position = jnp.divmod(index, n // size)
        seed = as_key(0 if key is None else key)

        def shuffle() -> Array:
            return jax.random.permutation(jax.random.fold_in(seed, epoch), n)

        order = jax.lax.cond((position == 0) | (index == steps_taken), shuffle, lambda: order)
        chosen = jax.lax.dynamic_slice_in_dim(order, position * size, size)
        return full_objective._replace(
            batch=jax.tree.map(lambda array: array[chosen], batch)
        ), order

    def step(carry: _Carry, index: Any) -> tuple[_Carry, Any]:
        objective, order = (
            (full_objective, None) if carry.order is None else minibatch(carry.order, index)
        )
        if is_proximal:
            (moved, value), state = _proximal_step(objective, rule, carry.params), carry.state
        else:
            value, gradient = objective.value_and_gradient(carry.params)
            # L-BFGS, line searches and plateau schedules ask for the value and its function.
            moved, state = rule.step(
                carry.params, carry.state, gradient, value=value, value_fn=objective.value
            )
        move = sum(
            jax.tree.leaves(jax.tree.map(lambda a, b: ((a - b) ** 2).sum(), moved, carry.params))
        )
        return _Carry(moved, state, order), (value, move, carry.params)

    order, indices = (jnp.arange(n), steps_taken + jnp.arange(steps)) if size < n else (None, None)
    start = _Carry(params, rule.init(params) if state is None else state, order)
    end, (costs, moves, path) = jax.lax.scan(step, start, indices, length=steps)
    costs = jnp.append(costs, full_objective.value(end.params))
    return Trace(
        end.params,
        end.state,
        full_objective.value(params) if size < n else costs[0],
        costs,
        moves,
        path,
    )


def _proximal_step(objective: Objective, rule: Any, params: Params) -> tuple[Params, Array]:
    """A plain step on the smooth terms, and then shrinkage. Return the cost before it too."""
    penalty, w = objective.penalty, params.w
    assert penalty is not None
    value, gradient = objective._replace(penalty=None).value_and_gradient(params)
    moved, _ = rule.step(params, (), gradient._replace(w=gradient.w + penalty.strengths(w)[1] * w))
    shrunk = penalty.prox(moved.w, jnp.asarray(rule.rate, w.dtype))
    return moved._replace(w=shrunk), value + penalty.value(w)
