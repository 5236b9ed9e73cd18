"""`check_gradient`: the written-out gradient against autodiff and finite differences."""

import math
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
from jaxreg.model.penalties import Penalty, require_traceable

# A probe is a direction in which the cost is differenced. Beyond this many, parameters share them.
_MAX_PROBES = 128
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
    require_traceable(penalty)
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
    """Return the values in float64 and in their own shape, or raise if any is not finite."""
    if values is None:
        return None
    is_scalar = np.isscalar(values)
    if is_scalar:
        array = as_numbers(name, [values])
    else:
        array = as_numbers(name, values[None] if getattr(values, "shape", None) == () else values)
    refuse_bad_values(name, array[:, None] if array.ndim == 1 else array, range(len(array)))
    return array.astype(np.float64, copy=False).reshape(() if is_scalar else np.shape(values))


@jax.jit
def _relative_errors(params: Params, objective: Objective) -> tuple[Array, Array]:
    """Return the formula's largest errors against autodiff and against central differences."""
    flat, unravel = ravel_pytree(params)
    step_tree = _probe_steps(params, objective)
    steps = ravel_pytree(step_tree)[0]
    count = min(len(flat), _MAX_PROBES)
    probe_of = jnp.arange(len(flat)) % count
    smooth = _without_kinks(objective, params, step_tree, per_probe=math.ceil(len(flat) / count))

    def value(point: Array) -> Array:
        return smooth.value(unravel(point))

    def formula(of: Objective) -> Array:
        return ravel_pytree(of.value_and_gradient(params)[1])[0] * steps

    def probe(index: Array) -> Array:
        direction = jnp.where(probe_of == index, steps, 0)
        return jax.vmap(lambda t: value(flat + t * direction))(jnp.array([-2.0, -1.0, 1.0, 2.0]))

    # Everything below is a change of the cost over one probe.
    centre = value(flat)
    autodiff = ravel_pytree(jax.grad(objective.value)(params))[0] * steps
    far_left, left, right, far_right = jax.lax.map(probe, jnp.arange(count)).T - centre
    difference = (8 * (right - left) - (far_right - far_left)) / 12  # the five-point stencil
    scale = (abs(left) + abs(right)) / 2 + 1e-8 * abs(objective.value(params)) + 1e-300
    autodiff_errors = abs(formula(objective) - autodiff) / scale[probe_of]
    expected = jax.ops.segment_sum(formula(smooth), probe_of, count)
    return autodiff_errors.max(), (abs(expected - difference) / scale).max()


def _probe_steps(params: Params, objective: Objective) -> Params:
    """Return a step for each parameter that moves the predictions by the same small amount."""
    batch = objective.batch

    def rms(values: Array) -> Array:
        shape = -1, *[1] * (values.ndim - 1)
        weights = 1 if batch.weights is None else batch.weights.reshape(shape)
        size = jnp.sqrt((weights * values**2).mean(axis=0))
        return jnp.where(size > 0, size, 1)

    magnitudes = batch._replace(X=abs(batch.X), offset=None).predict(jax.tree.map(abs, params))
    y_size = abs(batch.y) if objective.loss.follows_residual else jnp.minimum(abs(batch.y), 1)
    move = _RELATIVE_STEP * rms(magnitudes + y_size)
    w_step = jnp.tensordot(1 / rms(batch.X), move, axes=0)
    if objective.penalty is not None and not objective.penalty.is_smooth:
        # A probe stays on one side of the kink of |w|, or else is centred on it.
        w_step = jnp.where(params.w == 0, w_step, jnp.minimum(w_step, abs(params.w) / 4))
    if params.b is None:
        return Params(w_step, None)
    return Params(w_step, move if params.b.ndim else move.min())


def _without_kinks(
    objective: Objective, params: Params, steps: Params, per_probe: int
) -> Objective:
    """Give weight zero to the rows where a probe could cross a kink of the loss."""
    batch, loss, _ = objective
    n = len(batch.y)
    prediction = batch.predict(params)
    columns = abs(batch.X).reshape(n, -1)
    moves = (columns[:, :, None] * steps.w.reshape(1, columns.shape[1], -1)).max(axis=1)
    moves = jnp.maximum(moves, 0 if steps.b is None else steps.b)
    reach = per_probe * moves.reshape(prediction.shape)
    score = jax.grad(lambda z: loss.value(z, batch.y).sum())
    scores = jnp.stack([score(prediction + t * reach) for t in (-2.1, -1.0, 0.1, 1.2, 2.3)])
    # Where the loss is smooth, the fourth difference of the score is next to nothing.
    is_smooth = abs(jnp.diff(scores, 4, axis=0)[0]) <= 1e-7 * abs(scores).max(axis=0)
    kept = is_smooth.reshape(n, -1).all(axis=1).reshape((n, 1)[: prediction.ndim])
    return objective._replace(batch=batch._replace(weights=batch.weigh(kept.astype(float))))
