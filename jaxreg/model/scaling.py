"""Putting columns on one scale."""

from typing import Literal, NamedTuple, get_args

from jaxreg.backend import AnyArray, ArrayLike, jnp, namespace
from jaxreg.errors import InputError
from jaxreg.model.compiled import compiled, for_jax
from jaxreg.model.linear import Params, as_floats, weights_or_ones

Method = Literal["max", "mean", "zscore"]


class Scaling(NamedTuple):
    """The map x ↦ (x − centre)/unit, with a centre and a scale (`unit`) for each column."""

    centre: AnyArray
    unit: AnyArray

    def apply(self, X: AnyArray) -> AnyArray:
        xp = namespace(self.unit)
        X = xp.asarray(for_jax(X))
        width = self.unit.size
        if X.shape[-1:] != (width,) and (X.ndim > 1 or width > 1):
            raise InputError(f"X has shape {X.shape}, but the scaling is for {width} column(s)")
        return (X - xp.broadcast_to(self.centre, X.shape)) / xp.broadcast_to(self.unit, X.shape)

    def to_user_units(self, params: Params) -> Params:
        """Convert parameters fitted on `apply(X)` to those that predict the same from X itself."""
        xp = namespace(self.unit)
        w = xp.asarray(params.w)
        shape = self.unit.shape + (1,) * (w.ndim - self.unit.ndim)
        w = w / self.unit.reshape(shape)
        shift = (self.centre.reshape(shape) * w).sum(axis=tuple(range(self.unit.ndim)))
        return Params(w, -shift if params.b is None else params.b - shift)


@compiled("method", "centre")
def learn_scaling(
    X: ArrayLike,
    method: Method = "zscore",
    *,
    weights: ArrayLike | None = None,
    centre: bool = True,
) -> Scaling:
    """Return the scaling of X's columns. A constant column is not rescaled.

    "max" is x/max|x|, "mean" is (x − μ)/(max − min), and "zscore" is (x − μ)/σ with the
    population σ. μ and σ are weighted. With `centre=False`, μ is not subtracted.
    """
    require_method(method)
    rows, share = as_floats(X, weights)
    if rows.ndim not in (1, 2) or not len(rows):
        raise InputError(f"X must be (n,) or (n, d) with n ≥ 1, not {rows.shape}")
    share = weights_or_ones(share, rows)
    origin = rows[share.argmax()]  # about one of the rows, a constant column's mean is exact
    share = (share / share.sum()).reshape((-1, 1)[: rows.ndim])
    rows = jnp.where(share > 0, rows, origin[None])
    mean = origin + (share * (rows - origin[None])).sum(axis=0)
    variance = (share * (rows - mean[None]) ** 2).sum(axis=0)
    eps = float(jnp.finfo(rows.dtype).eps)
    return from_statistics(method, centre, mean, variance, rows.min(0), rows.max(0), eps)


def from_statistics(
    method: Method,
    centre: bool,
    mean: AnyArray,
    variance: AnyArray,
    low: AnyArray,
    high: AnyArray,
    eps: AnyArray | float,
) -> Scaling:
    """Return the scaling of columns with these statistics. "zscore" ignores `low` and `high`.

    A column counts as constant if its standard deviation is within `eps` times its mean.
    """
    xp = namespace(mean)
    varies = variance > (eps * mean) ** 2
    if method == "max":
        largest = xp.maximum(xp.abs(low), xp.abs(high))
        return Scaling(0 * mean, xp.where(largest > 0, largest, 1))
    if method == "mean":
        scale = xp.where(varies, high - low, 1)
    else:
        scale = xp.sqrt(xp.where(varies, variance, 1))
    return Scaling(mean if centre else 0 * mean, scale)


def require_method(method: object) -> None:
    if not isinstance(method, str) or method not in get_args(Method):
        raise InputError(f"scale must be one of {get_args(Method)}, not {method!r}")
