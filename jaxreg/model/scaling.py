"""Putting columns on one scale."""

from typing import Any, Literal, NamedTuple, get_args

from jaxreg.backend import AnyArray, ArrayLike, jnp, namespace
from jaxreg.errors import InputError
from jaxreg.model.compiled import compiled, for_jax
from jaxreg.model.linear import Params, as_floats

Method = Literal["max", "mean", "zscore"]


class Scaling(NamedTuple):
    """x ↦ (x − centre)/unit, for each column."""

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
        """From parameters fitted on `apply(X)`, those that predict the same from X itself."""
        xp = namespace(self.unit)
        w = xp.asarray(params.w)
        shape = self.unit.shape + (1,) * (w.ndim - self.unit.ndim)
        w = w / self.unit.reshape(shape)
        level = (self.centre.reshape(shape) * w).sum(axis=tuple(range(self.unit.ndim)))
        return Params(w, -level if params.b is None else params.b - level)


@compiled("method", "centre")
def learn_scaling(
    X: ArrayLike,
    method: Method = "zscore",
    *,
    weights: ArrayLike | None = None,
    centre: bool = True,
) -> Scaling:
    """The scaling of X's columns. A constant column keeps its unit.

    "max" is x/max|x|, "mean" is (x − μ)/(max − min), and "zscore" is (x − μ)/σ with the
    population σ. μ and σ are weighted. With `centre=False`, μ is not subtracted.
    """
    require_method(method)
    rows, share = as_floats(X, weights)
    if rows.ndim not in (1, 2) or not len(rows):
        raise InputError(f"X must be (n,) or (n, d) with n ≥ 1, not {rows.shape}")
    share = jnp.ones(len(rows), rows.dtype) if share is None else share
    if share.shape != rows.shape[:1]:
        raise InputError(f"weights has shape {share.shape}, but X has {len(rows)} rows")
    origin = rows[share.argmax()]
    share = (share / share.sum()).reshape((-1, 1)[: rows.ndim])
    rows = jnp.where(share > 0, rows, origin[None])
    mean = origin + (share * (rows - origin[None])).sum(axis=0)
    variance = (share * (rows - mean[None]) ** 2).sum(axis=0)
    eps = float(jnp.finfo(rows.dtype).eps)
    return from_statistics(method, centre, mean, variance, rows.min(0), rows.max(0), eps)


def from_statistics(
    method: Method, centre: bool, mean: AnyArray, variance: AnyArray, low: Any, high: Any, eps: Any
) -> Scaling:
    """The scaling that goes with these statistics. "zscore" reads neither `low` nor `high`."""
    xp = namespace(mean)
    varies = variance > (eps * mean) ** 2
    if method == "max":
        largest = xp.maximum(xp.abs(low), xp.abs(high))
        return Scaling(0 * mean, xp.where(largest > 0, largest, 1))
    if method == "mean":
        unit = xp.where(varies, high - low, 1)
    else:
        unit = xp.sqrt(xp.where(varies, variance, 1))
    return Scaling(mean if centre else 0 * mean, unit)


def require_method(method: object) -> None:
    if not isinstance(method, str) or method not in get_args(Method):
        raise InputError(f"scale must be one of {get_args(Method)}, not {method!r}")
