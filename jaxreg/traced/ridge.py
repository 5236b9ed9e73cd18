"""Least squares and ridge by QR, with the rank rule and the smallest norm."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.linalg.factors import invert_upper, norms, qr_factor, solve_upper
from jaxreg.linalg.rank import clean_mix, column_noise, find_independent_columns, row_space
from jaxreg.model.compiled import mesh_of, shard_triangles
from jaxreg.model.linear import full_precision, matmul

# How the least-squares solution changes with its problem, from the optimality conditions.


class _RidgeProblem(NamedTuple):
    """Minimise ½Σᵢ shareᵢ‖yᵢ − xᵢw‖² + λ/2·‖w‖², on centred rows."""

    X: Array  # (n, d)
    y: Array  # (n, k)
    weights: Array  # (n, 1), summing to 1
    lam: Array

    def gradient(self, w: Array) -> Array:
        return matmul(self.X.T, self.weights * (matmul(self.X, w) - self.y)) + self.lam * w

    def hessian_times(self, w: Array) -> Array:
        return self._replace(y=jnp.zeros_like(self.y)).gradient(w)


class RowSpace(NamedTuple):
    """The directions that the data determine. Matrices are (d, m), masked beyond the rank."""

    span: Array
    inverse_factor: Array  # times its transpose, the inverse Hessian on that span
    unpenalised_inverse_factor: Array  # the same without the penalty
    rank: Array

    def null_part(self, v: Array) -> Array:
        """The part of v in the null space."""
        gram = matmul(self.span.T, self.span)
        gram += jnp.diag(jnp.arange(len(gram), dtype=self.rank.dtype) >= self.rank).astype(v.dtype)
        inside = matmul(self.span, jnp.linalg.solve(gram, matmul(self.span.T, v)))
        return jnp.where(self.rank < len(v), v - inside, 0)


def _solution_tangent(
    problem: _RidgeProblem, change: _RidgeProblem, w: Array, space: RowSpace, n_ones: int
) -> Array:
    """dw, from differentiating ∇J(w) = 0 into H·dw = −d(∇J). `n_ones` is 1 for centred rows."""
    X, _, weights, lam = jax.lax.stop_gradient(problem)
    # H is λ on the null space. Dividing by a faint λ there would magnify rounding errors.
    is_negligible = lam <= jnp.finfo(X.dtype).eps ** 0.4 * (weights * X**2).sum()
    is_minimum_norm = is_negligible & (space.rank < len(w))
    inverse_lam = jnp.where(lam > 0, 1 / jnp.where(lam > 0, lam, 1), 0)
    problem = problem._replace(
        X=_first_order_only(is_minimum_norm, problem.X),
        weights=_first_order_only(is_minimum_norm, problem.weights),
    )

    def invert(_: Any, v: Array) -> Array:
        return _inverse_times(space.inverse_factor, v) + jnp.where(
            is_negligible, 0, inverse_lam
        ) * space.null_part(v)

    def vary(function: Callable[[_RidgeProblem], Array]) -> Array:
        return jax.jvp(function, (problem,), (change,))[1]

    pull = vary(lambda varied: varied.gradient(w))
    dw = -jax.lax.custom_linear_solve(problem.hessian_times, pull, invert, symmetric=True)

    # Instead, w = Xᵀ·share·α turns with the rows of X, for α = residual/λ. Within the range of
    # X, α has a form with no λ in it; outside, there is a residual only if rows outnumber the rank.
    dual = _inverse_times(space.unpenalised_inverse_factor, w)
    has_residual = (weights > 0).sum(dtype=space.rank.dtype) > space.rank + n_ones
    residual = jnp.where(has_residual, problem.y - matmul(X, w + problem.lam * dual), 0)
    alpha = matmul(X, dual) + residual / jnp.where(lam > 0, problem.lam, jnp.inf)
    turn = space.null_part(matmul(change.X.T, weights * alpha))
    return dw + jnp.where(is_minimum_norm, turn, 0)


def _inverse_times(inverse_factor: Array, v: Array) -> Array:
    return matmul(inverse_factor, matmul(inverse_factor.T, v))


@jax.custom_jvp
def _first_order_only(applies: Array, value: Array) -> Array:
    """The value, with a NaN derivative where a second derivative would come out wrong."""
    return value


_first_order_only.defjvps(None, lambda t, _, applies, __: t * jnp.where(applies, jnp.nan, 1))


def solve_ridge(
    X: Array, y: Array, share: Array | None, lam: Array | None, intercept: bool, input_eps: float
) -> tuple[Array, Array, RowSpace]:
    """w (d, k), b (k,) and the directions that the rows determine. `share` sums to 1."""
    still, n_ones = jax.lax.stop_gradient, int(intercept)
    (X, x_shift), (y, y_shift) = (
        subtract_mean(X, share, intercept),
        subtract_mean(y, share, intercept),
    )
    weights = jnp.full((len(X), 1), 1 / len(X), X.dtype) if share is None else share
    with full_precision(X):
        # Eliminating a column of ones centres the others, and saves a pass over them.
        ones, root = jnp.ones_like(X[:, :n_ones]), jnp.sqrt(still(weights))
        rows = root * jnp.concatenate([ones, still(X)], axis=1), root * still(y)
        if mesh := mesh_of(X):
            stacked = shard_triangles(jnp.concatenate(rows, axis=1), mesh)
            rows = stacked[:, : n_ones + X.shape[1]], stacked[:, n_ones + X.shape[1] :]
        R, right = _reduce_by_qr(*rows)
        x_remainder, y_remainder = (
            (each[:n_ones] / R[:n_ones, :1]).sum(axis=0) for each in (R[:, n_ones:], right)
        )
        if intercept:
            x_remainder, y_remainder = (
                _as_mean(x_remainder, X, weights),
                _as_mean(y_remainder, y, weights),
            )
        if len(R) == n_ones:  # one row, of which centring leaves nothing
            R, right = jnp.pad(R, ((0, 1), (0, 0))), jnp.pad(right, ((0, 1), (0, 0)))
        ridge = jnp.zeros((), X.dtype) if lam is None else lam
        problem = _RidgeProblem(X - x_remainder[None], y - y_remainder[None], weights, ridge)
        factored = R[n_ones:, n_ones:], right[n_ones:], x_shift
        w, space = _minimise(input_eps, n_ones, lam is not None, problem, factored)
        return w, y_shift + y_remainder - (x_shift + x_remainder) @ w, space


def subtract_mean(values: Array, share: Array | None, intercept: bool) -> tuple[Array, Array]:
    """The columns less roughly their means, so that a large offset costs no digits; and those."""
    if not intercept:
        return values, jnp.zeros_like(values[0])
    mean = values.mean(axis=0) if share is None else (share * values).sum(axis=0)
    shift = jax.lax.stop_gradient(mean)
    return values - shift[None], shift


@jax.custom_jvp
def _as_mean(known: Array, values: Array, share: Array) -> Array:
    """The weighted mean of the values, which is `known` already."""
    return known


@_as_mean.defjvp
def _as_mean_jvp(primals: Any, tangents: Any) -> Any:
    change = jax.jvp(lambda v, share: (share * v).sum(axis=0), primals[1:], tangents[1:])[1]
    return _as_mean(*primals), change


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _minimise(
    input_eps: float,
    n_ones: int,
    has_ridge: bool,
    problem: _RidgeProblem,
    factored: tuple[Array, ...],
) -> tuple[Array, RowSpace]:
    """`compressed` holds a triangle and its targets that stand in for the centred rows."""
    with full_precision(problem.X):
        A, target, x_mean = factored
        m, d = A.shape
        spread = norms(A)
        noise = column_noise(input_eps * jnp.hypot(spread, x_mean), spread, m)

        def solve_on_span(span: Array, kept: Array, plain: Array) -> tuple[Array, RowSpace]:
            """`plain` is a triangle with the cross-products of A @ span."""
            inverse_factor = span @ invert_upper(plain[:, :m])
            if not has_ridge:
                w = span @ solve_upper(plain[:, :m], plain[:, m:])
                return w, RowSpace(span, inverse_factor, inverse_factor, kept.sum())
            # With the penalty's rows on top, a large λ costs no relative accuracy.
            rows = jnp.concatenate([jnp.sqrt(problem.lam) * span, plain[:, :m]])
            R, right = _reduce_by_qr(rows, jnp.pad(plain[:, m:], ((d, 0), (0, 0))))
            w = span @ solve_upper(R, right)
            return w, RowSpace(span, span @ invert_upper(R), inverse_factor, kept.sum())

        def solve_any_rank(A: Array) -> tuple[Array, RowSpace]:
            basis = find_independent_columns(A, noise)
            span = row_space(clean_mix(basis, noise), basis.kept)
            span = jnp.where(basis.kept.sum() == d, jnp.eye(d, m, dtype=A.dtype), span)
            rows = jnp.concatenate([jnp.diag(~basis.kept).astype(A.dtype), A @ span])
            plain = _reduce_by_qr(rows, jnp.pad(target, ((m, 0), (0, 0))))
            return solve_on_span(span, basis.kept, jnp.concatenate(plain, axis=1))

        if m < d:
            w, space = solve_any_rank(A)
        else:
            everything = jnp.eye(d, dtype=A.dtype), jnp.ones(d, bool)
            found = solve_on_span(*everything, jnp.concatenate([A, target], axis=1))
            is_full_rank = ((noise[:, None] * found[1].unpenalised_inverse_factor) ** 2).sum() < 1
            # Under vmap a cond runs for every problem, but a loop only if one of them needs it.
            # Its body reads the state, or XLA would hoist it out.
            _, (w, space) = jax.lax.while_loop(
                lambda state: ~state[0],
                lambda state: (jnp.bool(True), solve_any_rank(jnp.where(state[0], 0, A))),
                (is_full_rank, found),
            )
        # The rank rule would pass over a column that holds NaN or has overflowed.
        return jnp.where(jnp.isfinite(spread).all(), w, jnp.nan), space


@_minimise.defjvp
def _minimise_jvp(
    input_eps: float, n_ones: int, has_ridge: bool, primals: Any, tangents: Any
) -> Any:
    w, space = _minimise(input_eps, n_ones, has_ridge, *primals)
    zero = jnp.zeros_like(space.span)
    still = RowSpace(zero, zero, zero, jnp.zeros((), jax.dtypes.float0))
    return (w, space), (_solution_tangent(primals[0], tangents[0], w, space, n_ones), still)


def _reduce_by_qr(X: Array, y: Array) -> tuple[Array, Array]:
    """R and Qᵀy, where X = QR."""
    m, d = min(X.shape), X.shape[1]
    if y.shape[1] > max(d, 32):  # factoring the targets too would cost k² a row
        Q, R = jnp.linalg.qr(X)
        return R, Q.T @ y
    R = qr_factor(jnp.concatenate([X, y], axis=1))
    return R[:m, :d], R[:m, d:]
