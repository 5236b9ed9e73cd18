"""`solve`: exact least squares and ridge as a pure, differentiable JAX function."""

from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreg.core import factor
from jaxreg.core.compiled import compiled
from jaxreg.core.losses import SQUARED, Loss
from jaxreg.core.model import Params, as_floats, matmul
from jaxreg.core.namespace import invert_upper, solve_upper
from jaxreg.core.objective import Batch, prepare
from jaxreg.core.penalties import Penalty, ridge_strength
from jaxreg.errors import InputError
from jaxreg.solvers.derivative import Ridge, Space, change_of_solution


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


@compiled("intercept")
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
    w, space = _minimise(float(jnp.finfo(stored).eps), int(intercept), problem, x_mean)

    valid = jnp.isfinite(w).all() & (lam >= 0)
    if weights is not None:
        valid &= (as_floats(weights)[0] >= 0).all()
    unique = (space.rank == len(w)) | (lam > 0)
    status = jnp.select([~valid, ~unique], [Status.INVALID_INPUT, Status.RANK_DEFICIENT], 0)
    w = jnp.where(valid, w, jnp.nan)
    b = (y_mean - matmul(x_mean, w)).reshape(y.shape[1:])
    w = w.reshape(X.shape[1:] + y.shape[1:]) if X.ndim > 1 or y.ndim == 1 else w
    return Solution(Params(w, b), status.astype(jnp.int32), jnp.int32(1))


def _centre(batch: Batch, lam: Array, intercept: bool) -> tuple[Ridge, Array, Array]:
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
    return Ridge(X, y, share, lam), x_mean, y_mean


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _minimise(input_eps: float, lead: int, problem: Ridge, x_mean: Array) -> tuple[Array, Space]:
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
        stack = jnp.concatenate([jnp.diag(~basis.kept).astype(A.dtype), A @ span])
        penalised = jnp.concatenate([jnp.sqrt(problem.lam) * span, stack])
        R, target = _compress(penalised, jnp.pad(target, ((d + m, 0), (0, 0))))
        w = span @ solve_upper(R, target)
        # The rank rule would pass over a column that holds NaN or has overflowed.
        w = jnp.where(jnp.isfinite(spread).all(), w, jnp.nan)
        plain = span @ invert_upper(factor.triangle(stack))
        return w, Space(span, span @ invert_upper(R), plain, basis.kept.sum())


@_minimise.defjvp
def _minimise_jvp(input_eps: float, lead: int, primals: Any, tangents: Any) -> Any:
    w, space = _minimise(input_eps, lead, *primals)
    zero = jnp.zeros_like(space.span)
    still = Space(zero, zero, zero, jnp.zeros((), jax.dtypes.float0))
    return (w, space), (change_of_solution(primals[0], tangents[0], w, space, lead), still)


def _compress(X: Array, y: Array) -> tuple[Array, Array]:
    """R and Qᵀy, where X = QR."""
    m, d = min(X.shape), X.shape[1]
    if y.shape[1] > max(d, 32):  # factoring the targets too would cost k² a row
        Q, R = jnp.linalg.qr(X)
        return R, Q.T @ y
    R = factor.triangle(jnp.concatenate([X, y], axis=1))
    return R[:m, :d], R[:m, d:]
