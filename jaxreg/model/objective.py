"""The cost J(w, b) = weighted mean of loss(x·w + b, y) + penalty(w), and its gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreg.backend import load_jax
from jaxreg.errors import InputError
from jaxreg.model.compiled import compiled, mesh_of, on_any_mesh
from jaxreg.model.family import Family
from jaxreg.model.linear import Params, as_floats, matmul, predict, row_shape
from jaxreg.model.losses import SQUARED, Loss
from jaxreg.model.penalties import Penalty

load_jax()  # registers the losses and the penalties as pytrees, before anything traces them

_DOMAIN_SLACK = 0.01  # beyond a loss's domain, so that finite differences in y work at its edge
_CACHED_CELLS = 2**22  # a smaller X stays in a CPU's last-level cache between two reads
_BLOCK_CELLS = 2**14  # a block this large stays in a core's own cache
_MIN_BLOCK_ROWS = 32  # shorter blocks are not worth a loop
_TINY_CELLS = 256  # up to here, a sum in place of a product lets XLA fuse a loop into one kernel


@compiled()
@on_any_mesh
def cost(
    params: Params,
    X: ArrayLike,
    y: ArrayLike,
    *,
    loss: Loss = SQUARED,
    penalty: Penalty | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Array:
    """J = Σᵢ weightᵢ·loss(xᵢ·w + b + offsetᵢ, yᵢ) / Σᵢ weightᵢ + penalty(w), summed over targets.

    y has the shape of the predictions, or for `Softmax` a class number in each row. `weights` has
    one entry for each row. A y that the loss does not take, such as a label of −1, gives NaN.
    """
    params, batch = prepare(params, X, y, weights, offset, loss)
    return Objective(batch, loss, penalty).value(params)


@compiled()
@on_any_mesh
def gradient(
    params: Params,
    X: ArrayLike,
    y: ArrayLike,
    *,
    loss: Loss = SQUARED,
    penalty: Penalty | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Params:
    """The gradient of `cost` from its formula, with no autodiff.

    For squared loss, ∂J/∂w = Xᵀ(ŷ − y)/n + λw and ∂J/∂b = mean(ŷ − y).
    """
    params, batch = prepare(params, X, y, weights, offset, loss)
    return Objective(batch, loss, penalty).value_and_gradient(params)[1]


class Examples(NamedTuple):
    """Rows whose shapes have been checked. Every field has the rows on its first axis."""

    X: Array
    y: Array
    weights: Array | None  # scaled to mean 1, so that a minibatch's mean is unbiased
    offset: Array | None

    def predict(self, params: Params) -> Array:
        prediction = predict(params, self.X)
        return prediction if self.offset is None else prediction + self.offset

    def weigh(self, values: Array) -> Array:
        return values if self.weights is None else self.weights * values


class Objective(NamedTuple):
    """The cost as a function of the parameters alone."""

    batch: Examples
    loss: Loss
    penalty: Penalty | None

    def value(self, params: Params) -> Array:
        batch, loss, penalty = self
        mean_loss = batch.weigh(loss.value(batch.predict(params), batch.y)).sum() / len(batch.y)
        return mean_loss if penalty is None else mean_loss + penalty.value(params.w)

    def value_and_gradient(self, params: Params) -> tuple[Array, Params]:
        batch, loss, penalty = self
        sums = sum_over_rows(_loss_and_gradient, (params, loss), batch)
        value, (dw, db) = jax.tree.map(lambda total: total / len(batch.y), sums)
        if penalty is not None:
            value = value + penalty.value(params.w)
            dw = dw + penalty.gradient(params.w)
        return value, Params(dw, db)


def prepare(
    params: Params, X: Any, y: Any, weights: Any, offset: Any, loss: Loss
) -> tuple[Params, Examples]:
    """Convert the arguments to one dtype, and refuse shapes that would broadcast by accident.

    Traced values cannot raise, so an invalid loss or target makes the target NaN.
    """
    w, b, inputs, targets, row_weights, offsets = as_floats(*params, X, y, weights, offset)
    rows = row_shape(w, inputs)
    shape = rows + w.shape[1:]
    if loss.is_joint:
        targets = _one_hot(targets, rows, w)
    expected = (("y", targets, shape), ("offset", offsets, shape), ("weights", row_weights, rows))
    for name, array, wanted in expected:
        if array is not None and array.shape != wanted:
            raise InputError(f"{name} has shape {array.shape}, but X and w call for {wanted}")
    if rows == (0,):
        raise InputError("X has no rows")

    n = rows[0] if rows else 1
    targets = targets.reshape(n, *w.shape[1:])
    if offsets is not None:
        offsets = offsets.reshape(targets.shape)
    if (valid := loss.is_valid()) is not True:
        targets = jnp.where(valid, targets, jnp.nan)
    if isinstance(loss, Family):
        targets = jnp.where(loss.accepts(targets, _DOMAIN_SLACK), targets, jnp.nan)
    if row_weights is not None:
        row_weights = row_weights.reshape((n, 1)[: targets.ndim]) / row_weights.mean()
        # 0·∞ is NaN. Only such targets are replaced, so ∂J/∂weight stays right for the rest.
        targets = jnp.where((row_weights == 0) & ~jnp.isfinite(targets**2), 1, targets)
    return Params(w, b), Examples(inputs.reshape(n, *w.shape[:1]), targets, row_weights, offsets)


def _one_hot(y: Array, rows: tuple[int, ...], w: Array) -> Array:
    """Turn class numbers into one-hot rows, with NaN for a number that is no class."""
    if w.ndim != 2:
        raise InputError(f"Softmax needs w of shape (columns, classes), not {w.shape}")
    if y.shape != rows:
        return y
    matches = y[..., None] == jnp.arange(w.shape[1], dtype=y.dtype).reshape(*[1] * y.ndim, -1)
    return jnp.where(matches.any(axis=-1, keepdims=True), matches.astype(y.dtype), jnp.nan)


def _loss_and_gradient(model: tuple[Params, Loss], batch: Examples) -> tuple[Array, Params]:
    """Return the loss and its gradient, summed over the rows."""
    params, loss = model
    prediction = batch.predict(params)
    derivative = batch.weigh(loss.derivative(prediction, batch.y))
    dw = _transposed_times(batch.X, derivative)
    db = None if params.b is None else derivative.sum(axis=0 if params.b.ndim else None)
    return batch.weigh(loss.value(prediction, batch.y)).sum(), Params(dw, db)


def _transposed_times(X: Array, derivative: Array) -> Array:
    """Return Xᵀ·derivative."""
    if X.size <= _TINY_CELLS and X.ndim == derivative.ndim + 1:
        return (derivative[:, None] * X).sum(axis=0)
    return matmul(derivative.T, X).T


def sum_over_rows(function: Callable[[Any, Any], Any], fixed: Any, rows: Any) -> Any:
    """Return function(fixed, rows), for a function that sums over the rows of a pytree.

    A gradient reads X twice. On a CPU, a large X is taken in blocks, so that the second read comes
    from the cache.
    """
    X = jax.tree.leaves(rows)[0]
    if (
        X.size < _CACHED_CELLS
        or X.size // len(X) > _BLOCK_CELLS // _MIN_BLOCK_ROWS
        or mesh_of(rows)
    ):
        return function(fixed, rows)
    return _by_platform(function, fixed, rows)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _by_platform(function: Callable[[Any, Any], Any], fixed: Any, rows: Any) -> Any:
    blocked = partial(_blocked, function)
    return jax.lax.platform_dependent(fixed, rows, cpu=blocked, default=function)


@_by_platform.defjvp
def _whole_jvp(function: Callable[[Any, Any], Any], primals: Any, tangents: Any) -> Any:
    # Reverse mode through the loop would build an array as large as X for every block.
    return jax.jvp(function, primals, tangents)


def _blocked(function: Callable[[Any, Any], Any], fixed: Any, rows: Any) -> Any:
    X = jax.tree.leaves(rows)[0]
    size = _BLOCK_CELLS * len(X) // X.size
    count = (len(X) - 1) // size

    def add_block(index: Array, total: Any) -> Any:
        block = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, index * size, size), rows)
        return jax.tree.map(jnp.add, total, function(fixed, block))

    with jax.default_matmul_precision("default"):  # which on a CPU is the full precision
        tail = function(fixed, jax.tree.map(lambda a: a[count * size :], rows))
        return jax.lax.fori_loop(0, count, add_block, tail)
