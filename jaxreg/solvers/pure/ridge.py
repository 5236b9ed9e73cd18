"""Least squares and ridge by QR, with the rank rule and the smallest norm."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.core import factor
from jaxreg.core.model import full_precision
from jaxreg.core.namespace import invert_upper, solve_upper
from jaxreg.solvers.pure.derivative import Ridge, Space, change_of_solution


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def solve_ridge(
    input_eps: float, lead: int, has_ridge: bool, problem: Ridge, x_mean: Array
) -> tuple[Array, Space]:
    """w (d, k) for centred rows, and the directions that they determine."""
    with full_precision(problem.X):
        root = jnp.sqrt(problem.share)
        A, target = _compress(root * problem.X, root * problem.y)
        m, d = A.shape
        spread = factor.norms(A)
        noise = factor.column_noise(input_eps * jnp.hypot(spread, x_mean), spread, m)

        def on_span(span: Array, kept: Array, plain: Array) -> tuple[Array, Space]:
            """`plain` is a triangle with the cross-products of A @ span."""
            whitener = span @ invert_upper(plain[:, :m])
            if not has_ridge:
                w = span @ solve_upper(plain[:, :m], plain[:, m:])
                return w, Space(span, whitener, whitener, kept.sum())
            # With the penalty's rows on top, a large λ costs no relative accuracy.
            rows = jnp.concatenate([jnp.sqrt(problem.lam) * span, plain[:, :m]])
            R, right = _compress(rows, jnp.pad(plain[:, m:], ((d, 0), (0, 0))))
            w = span @ solve_upper(R, right)
            return w, Space(span, span @ invert_upper(R), whitener, kept.sum())

        def by_rank_rule() -> tuple[Array, Space]:
            basis = factor.find_basis(A, noise)
            span = factor.row_space(factor.clean_mix(basis, noise), basis.kept)
            span = jnp.where(basis.kept.sum() == d, jnp.eye(d, m, dtype=A.dtype), span)
            rows = jnp.concatenate([jnp.diag(~basis.kept).astype(A.dtype), A @ span])
            plain = _compress(rows, jnp.pad(target, ((m, 0), (0, 0))))
            return on_span(span, basis.kept, jnp.concatenate(plain, axis=1))

        if m < d:
            w, space = by_rank_rule()
        else:
            everything = jnp.eye(d, dtype=A.dtype), jnp.ones(d, bool)
            found = on_span(*everything, jnp.concatenate([A, target], axis=1))
            is_clear = ((noise[:, None] * found[1].plain_whitener) ** 2).sum() < 1
            # Under vmap a cond runs for every problem, but a loop only if one of them needs it.
            _, (w, space) = jax.lax.while_loop(
                lambda state: ~state[0],
                lambda _: (jnp.bool(True), by_rank_rule()),
                (is_clear, found),
            )
        # The rank rule would pass over a column that holds NaN or has overflowed.
        return jnp.where(jnp.isfinite(spread).all(), w, jnp.nan), space


@solve_ridge.defjvp
def _solve_ridge_jvp(
    input_eps: float, lead: int, has_ridge: bool, primals: Any, tangents: Any
) -> Any:
    w, space = solve_ridge(input_eps, lead, has_ridge, *primals)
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
