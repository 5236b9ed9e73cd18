"""`check_gradient`: the written-out gradient against autodiff and finite differences."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxreg.data.arrays import as_numbers, check_weights, refuse_bad_values
from jaxreg.errors import InputError, require_aligned
from jaxreg.model.linear import Params
from jaxreg.model.losses import SQUARED, Loss, as_loss
from jaxreg.model.objective import Objective, prepare
from jaxreg.model.penalties import Penalty, require_penalty

_MAX_PROBES = 128  # with more parameters than this, several share a probe
_RELATIVE_STEP = 1e-4  # how far a probe moves the predictions, relative to their size


class GradientCheck(NamedTuple):
    """The largest relative errors of `gradient`. A right formula keeps them below 1e-6."""

    max_error: float
    autodiff_error: float
    finite_difference_error: float


def check_gradient(
    params: Params,
    X: Any,
    y: Any,
    *,
    loss: Loss = SQUARED,
    penalty: Penalty | None = None,
    weights: Any = None,
    offset: Any = None,
) -> GradientCheck:
    """Compare `gradient` with `jax.grad(cost)` and with finite differences, in float64.

    Errors are relative to the cost's derivative around `params`, so they do not depend on the units
    and stay meaningful at the minimum. The differences leave out rows that are next to a kink.
    Shapes are those of `cost`.
    """
    loss = as_loss(loss)
    require_penalty(penalty)
    require_aligned(X=X, y=y, weights=weights, offset=offset)
    named = {"w": params[0], "b": params[1], "X": X, "y": y, "weights": weights, "offset": offset}
    w, b, X, y, weights, offset = (_as_float64(*item) for item in named.items())
    if weights is not None:
        check_weights(weights.ravel(), weights.size)
    with jax.enable_x64(True):
        params, batch = prepare(Params(w, b), X, y, weights, offset, loss)
        autodiff, difference = map(float, _relative_errors(params, Objective(batch, loss, penalty)))
    if np.isnan(autodiff + difference):
        raise InputError(
            "the cost or its gradient is NaN or infinite at these parameters, "
            "or y holds a value that the loss does not take"
        )
    return GradientCheck(max(autodiff, difference), autodiff, difference)


def _as_float64(name: str, values: Any) -> Any:
    if values is None:
        return None
    array = as_numbers(name, [values] if (scalar := np.isscalar(values)) else _at_least_1d(values))
    refuse_bad_values(name, array[:, None] if array.ndim == 1 else array, range(len(array)))
    return array.astype(np.float64, copy=False).reshape(() if scalar else np.shape(values))


def _at_least_1d(values: Any) -> Any:
    return values[None] if getattr(values, "shape", None) == () else values


@jax.jit
def _relative_errors(params: Params, objective: Objective) -> tuple[Array, Array]:
    flat, unravel = ravel_pytree(params)
    sizes = _probe_steps(params, objective)
    steps = ravel_pytree(sizes)[0]
    count = min(len(flat), _MAX_PROBES)
    probe_of = jnp.arange(len(flat)) % count
    smooth = _without_kinks(objective, params, sizes, -(-len(flat) // count))

    def value(point: Array) -> Array:
        return smooth.value(unravel(point))

    def formula(of: Objective) -> Array:
        return ravel_pytree(of.value_and_gradient(params)[1])[0] * steps

    def probe(index: Array) -> Array:
        direction = jnp.where(probe_of == index, steps, 0)
        return jax.vmap(lambda t: value(flat + t * direction))(jnp.array([-2.0, -1.0, 1.0, 2.0]))

    # Everything below is a change of the cost over one probe.
    centre, autodiff = value(flat), ravel_pytree(jax.grad(objective.value)(params))[0] * steps
    far_left, left, right, far_right = jax.lax.map(probe, jnp.arange(count)).T - centre
    difference = (8 * (right - left) - (far_right - far_left)) / 12
    scale = (abs(left) + abs(right)) / 2 + 1e-8 * abs(objective.value(params)) + 1e-300
    return (
        (abs(formula(objective) - autodiff) / scale[probe_of]).max(),
        (abs(jax.ops.segment_sum(formula(smooth), probe_of, count) - difference) / scale).max(),
    )


def _probe_steps(params: Params, objective: Objective) -> Params:
    """For each parameter, a step that moves the predictions by the same small amount."""
    batch = objective.batch

    def rms(values: Array) -> Array:
        weights = (
            1 if batch.weights is None else batch.weights.reshape(-1, *[1] * (values.ndim - 1))
        )
        size = jnp.sqrt((weights * values**2).mean(axis=0))
        return jnp.where(size > 0, size, 1)

    magnitudes = batch._replace(X=abs(batch.X), offset=None).predict(jax.tree.map(abs, params))
    level = abs(batch.y) if objective.loss.follows_residual else jnp.minimum(abs(batch.y), 1)
    move = _RELATIVE_STEP * rms(magnitudes + level)
    w_step = jnp.tensordot(1 / rms(batch.X), move, axes=0)
    if objective.penalty is not None and not objective.penalty.is_smooth:
        # A probe stays on one side of the kink of |w|, or else is centred on it.
        w_step = jnp.where(params.w == 0, w_step, jnp.minimum(w_step, abs(params.w) / 4))
    return Params(w_step, None if params.b is None else move if params.b.ndim else move.min())


def _without_kinks(objective: Objective, params: Params, steps: Params, shared: int) -> Objective:
    """The objective without the rows where a probe of `shared` parameters could cross a kink."""
    batch, loss, _ = objective
    prediction, n = batch.predict(params), len(batch.y)
    columns = abs(batch.X).reshape(n, -1)
    moves = (columns[:, :, None] * steps.w.reshape(1, columns.shape[1], -1)).max(axis=1)
    reach = shared * jnp.maximum(moves, 0 if steps.b is None else steps.b).reshape(prediction.shape)
    derivative = jax.grad(lambda z: loss.value(z, batch.y).sum())
    derivatives = jnp.stack(
        [derivative(prediction + t * reach) for t in (-2.1, -1.0, 0.1, 1.2, 2.3)]
    )
    # Where the loss is smooth, the fourth difference of its derivative is next to nothing.
    is_smooth = abs(jnp.diff(derivatives, 4, axis=0)[0]) <= 1e-7 * abs(derivatives).max(axis=0)
    kept = is_smooth.reshape(n, -1).all(axis=1).reshape((n, 1)[: prediction.ndim])
    return objective._replace(batch=batch._replace(weights=batch.weigh(kept.astype(float))))
