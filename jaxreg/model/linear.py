"""The linear model, and the shapes that it accepts."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from jaxreg.backend import Array, ArrayLike, jax, jnp
from jaxreg.errors import InputError
from jaxreg.model.compiled import compiled


class Params(NamedTuple):
    """Coefficients and intercept.

    `w` is a scalar for one feature, (d,) for d features, or (d, k) for k targets.
    `b` is a scalar, (k,) for k targets, or None for a model without an intercept.
    """

    w: Any
    b: Any


@compiled()
def predict(params: Params, X: ArrayLike) -> Array:
    """ŷ = Xw + b, with one entry or row for each row of X.

    With a scalar w, a 1-D X holds many rows of one feature; with a vector w, it is one row.
    """
    w, b, X = as_floats(*params, X)
    rows = row_shape(w, X)
    if b is not None and b.shape not in ((), w.shape[1:]):
        raise InputError(f"b has shape {b.shape}, which does not suit w of shape {w.shape}")
    product = X.reshape(rows) * w if w.ndim == 0 else matmul(X.reshape(*rows, len(w)), w)
    return product if b is None else product + jnp.broadcast_to(b, product.shape)


def matmul(a: Array, b: Array) -> Array:
    """Return a @ b, at the full precision of their dtype on every device."""
    # Recent GPUs round float32 to TF32 unless asked not to. Asking slows a CPU's loops, so it
    # is skipped for float64 and where code that runs only on a CPU has set the default.
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    is_safe = a.dtype == jnp.float64 or chosen == "default"
    return jnp.matmul(a, b, precision=None if is_safe else "highest")


def full_precision(array: Array) -> AbstractContextManager[Any]:
    """Return a context in which products in this array's dtype are as precise as `matmul`'s."""
    return nullcontext() if array.dtype == jnp.float64 else jax.default_matmul_precision("highest")


def row_shape(w: Array, X: Array) -> tuple[int, ...]:
    """Return (n,) when X holds n rows, or () when it is a single row."""
    if w.ndim == 0 and X.shape[1:] in ((), (1,)):
        return X.shape[:1]
    if w.ndim in (1, 2) and X.ndim in (1, 2) and X.shape[-1] == len(w):
        return X.shape[:-1]
    if w.ndim in (1, 2) and len(w) == X.ndim == 1:  # one feature, as `fit` gives it
        return X.shape
    raise InputError(
        f"X has shape {X.shape}, which does not suit w of shape {w.shape}: "
        "X needs a column for each coefficient, and a 1-D X of many rows needs a scalar w"
    )


def as_floats(*values: Any) -> list[Any]:
    """Convert the values to JAX arrays of one floating dtype, float32 at least. None stays None."""
    arrays = [None if value is None else jnp.asarray(value) for value in values]
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(float, *(array for array in arrays if array is not None))
        dtype = jnp.promote_types(dtype, jnp.float32)
    return [None if array is None else jnp.asarray(array, dtype) for array in arrays]


def weights_or_ones(weights: Array | None, rows: Array) -> Array:
    """Return one weight for each row, and refuse any other shape."""
    if weights is None:
        return jnp.ones(len(rows), rows.dtype)
    if weights.shape != rows.shape[:1]:
        raise InputError(f"weights has shape {weights.shape}, but X has {len(rows)} rows")
    return weights


def as_key(seed: Any) -> Array:
    """Return a JAX random key, given a whole number or a key."""
    seed = jnp.asarray(seed)
    is_number = seed.ndim == 0 and jnp.issubdtype(seed.dtype, jnp.integer)
    return jax.random.key(seed) if is_number else seed
