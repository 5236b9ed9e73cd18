"""`solve`: exact least squares and ridge as a pure, differentiable JAX function."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from jaxreg.core import factor
from jaxreg.core.losses import SQUARED, Loss
from jaxreg.core.model import Params, as_floats, matmul
from jaxreg.core.objective import Batch, prepare
from jaxreg.core.penalties import Penalty, ridge_strength
from jaxreg.errors import InputError


class Status(IntEnum):
    """How `solve` ended. Compiled code cannot raise, so it returns one of these."""

    SOLVED = 0
    RANK_DEFICIENT = 1  # many minimisers; the one of smallest ‖w‖ is returned
    INVALID_INPUT = 2  # NaN, overflow, or a negative weight or λ; the parameters are NaN


class Solution(NamedTuple):
    """The minimiser, a `Status` code, and the number of steps taken (1 for a direct solve)."""

    params: Params
    status: Array
    steps: Array


@partial(jax.jit, static_argnames="intercept")
def solve(
    X: ArrayLike,
    y: ArrayLike,
    intercept: bool = True,
    *,
    loss: Loss = SQUARED,
    penalty: Penalty | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Solution:
    """The parameters that minimise `cost`, by QR. A 1-D X is one feature, and gives a scalar w.

    Derivatives with respect to X, y, the weights, the offset and λ come from the optimality
    conditions. Without an intercept, b is zero.
    """
    X, y = jnp.asarray(X), jnp.asarray(y)
    if X.ndim not in (1, 2) or y.ndim not in (1, 2) or 0 in X.shape[1:]:
        raise InputError(f"X must be (n,) or (n, d) and y (n,) or (n, k), not {X.shape}, {y.shape}")
    columns = X[:, None] if X.ndim == 1 else X
    template = jnp.zeros(columns.shape[1:] + y.shape[1:], jnp.int8)
    _, batch = prepare(Params(template, None), columns, y, weights, offset)
    lam = jnp.asarray(ridge_strength(loss, penalty), batch.X.dtype)
    problem, x_mean, y_mean = _centre(batch, lam, intercept)

    stored = X.dtype if jnp.issubdtype(X.dtype, jnp.floating) else batch.X.dtype
    w, space = _minimise(float(jnp.finfo(stored).eps), problem, x_mean)

    valid = jnp.isfinite(space.whitener).all() & jnp.isfinite(w).all() & (lam >= 0)
    if weights is not None:
        valid &= (as_floats(weights)[0] >= 0).all()
    unique = (space.rank == len(w)) | (lam > 0)
    status = jnp.select([~valid, ~unique], [Status.INVALID_INPUT, Status.RANK_DEFICIENT], 0)
    w = jnp.where(valid, w, jnp.nan)
    b = (y_mean - matmul(x_mean, w)).reshape(y.shape[1:])
    w = w.reshape(X.shape[1:] + y.shape[1:]) if X.ndim > 1 or y.ndim == 1 else w
    return Solution(Params(w, b), status.astype(jnp.int32), jnp.int32(1))


class _Ridge(NamedTuple):
    """Minimise ½Σᵢ shareᵢ‖yᵢ − xᵢw‖² + λ/2·‖w‖², on centred rows."""

    X: Array  # (n, d)
    y: Array  # (n, k)
    share: Array  # (n, 1), summing to 1
    lam: Array

    def gradient(self, w: Array) -> Array:
        return matmul(self.X.T, self.share * (matmul(self.X, w) - self.y)) + self.lam * w

    def curvature(self, w: Array) -> Array:
        return self._replace(y=jnp.zeros_like(self.y)).gradient(w)


class _Space(NamedTuple):
    """The directions that the data determine."""

    span: Array  # (d, m), masked beyond the rank
    whitener: Array  # (d, m): times its transpose, the inverse Hessian on that span
    rank: Array

    def outside(self, v: Array) -> Array:
        """The part of v in the null space."""
        gram = matmul(self.span.T, self.span)
        gram += jnp.diag(jnp.arange(len(gram)) >= self.rank).astype(gram.dtype)
        inside = matmul(self.span, jnp.linalg.solve(gram, matmul(self.span.T, v)))
        return jnp.where(self.rank < len(v), v - inside, 0)


def _centre(batch: Batch, lam: Array, intercept: bool) -> tuple[_Ridge, Array, Array]:
    n = len(batch.y)
    y = (batch.y if batch.offset is None else batch.y - batch.offset).reshape(n, -1)
    share = (jnp.ones_like(y[:, :1]) if batch.weights is None else batch.weights.reshape(n, 1)) / n

    def centred(values: Array) -> tuple[Array, Array]:
        if not intercept:
            return values, jnp.zeros_like(values[0])
        # The second mean removes what the first one lost to a large offset.
        shift = jax.lax.stop_gradient((share * values).sum(axis=0))
        values = values - shift[None]
        mean = (share * values).sum(axis=0)
        return values - mean[None], shift + mean

    (X, x_mean), (y, y_mean) = centred(batch.X), centred(y)
    return _Ridge(X, y, share, lam), x_mean, y_mean


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _minimise(input_eps: float, problem: _Ridge, x_mean: Array) -> tuple[Array, _Space]:
    with jax.default_matmul_precision("highest"):
        root = jnp.sqrt(problem.share)
        A, target = _compress(root * problem.X, root * problem.y)
        m, d = A.shape
        spread = factor.norms(A)
        noise = factor.column_noise(input_eps * jnp.hypot(spread, x_mean), spread, m)
        basis = factor.find_basis(A, noise)
        span = jax.lax.cond(
            basis.kept.sum() == d,
            lambda: jnp.eye(d, m, dtype=A.dtype),
            lambda: factor.row_space(factor.clean_mix(basis, noise), basis.kept),
        )

        # With the penalty's rows on top, a large λ costs no relative accuracy.
        masked = jnp.diag(~basis.kept).astype(A.dtype)
        stack = jnp.concatenate([jnp.sqrt(problem.lam) * span, masked, A @ span])
        R, target = _compress(stack, jnp.pad(target, ((d + m, 0), (0, 0))))
        w = span @ solve_triangular(R, target)
        # The rank rule would pass over a column that holds NaN or has overflowed.
        w = jnp.where(jnp.isfinite(spread).all(), w, jnp.nan)
        return w, _Space(span, solve_triangular(R, span.T, trans="T").T, basis.kept.sum())


@_minimise.defjvp
def _minimise_jvp(input_eps: float, primals: Any, tangents: Any) -> Any:
    """Differentiate ∇J(w) = 0, which gives H·dw = −d(∇J)."""
    (problem, x_mean), (change, _) = primals, tangents
    w, space = _minimise(input_eps, problem, x_mean)
    lam = jax.lax.stop_gradient(problem.lam)
    per_lam = jnp.where(lam > 0, 1 / jnp.where(lam > 0, lam, 1), 0)

    def invert(_: Any, v: Array) -> Array:
        return matmul(space.whitener, matmul(space.whitener.T, v)) + per_lam * space.outside(v)

    def vary(function: Callable[[_Ridge], Array]) -> Array:
        return jax.jvp(function, (problem,), (change,))[1]

    pull = vary(lambda varied: varied.gradient(w))
    dw = -jax.lax.custom_linear_solve(problem.curvature, pull, invert, symmetric=True)
    # Without a penalty the smallest-norm solution also turns with the row space of X.
    dual = invert(None, w)
    turn = space.outside(vary(lambda varied: varied.curvature(dual)))
    zero = jnp.zeros_like(space.span)
    still = _Space(zero, zero, jnp.zeros((), jax.dtypes.float0))
    return (w, space), (dw + jnp.where(lam > 0, 0, turn), still)


def _compress(X: Array, y: Array) -> tuple[Array, Array]:
    """R and Qᵀy, where X = QR."""
    m, d = min(X.shape), X.shape[1]
    if y.shape[1] > max(d, 32):  # factoring the targets too would cost k² a row
        Q, R = jnp.linalg.qr(X)
        return R, Q.T @ y
    R = factor.triangle(jnp.concatenate([X, y], axis=1))
    return R[:m, :d], R[:m, d:]
