"""Least squares and ridge by QR in compiled code, with implicit differentiation.

Where the columns are dependent, the solution is the one of smallest norm.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxreg.linalg.factors import column_noise, invert_upper, norms, qr_factor, solve_upper
from jaxreg.linalg.rank import clean_mix, find_independent_columns, row_space
from jaxreg.model.compiled import mesh_of, shard_triangles
from jaxreg.model.linear import full_precision, matmul


class RowSpace(NamedTuple):
    """The directions that the data determine. Matrices are (d, m), masked beyond the rank."""

    span: Array
    inverse_factor: Array  # B, where BBᵀ is the inverse Hessian on that span
    unpenalised_inverse_factor: Array
    rank: Array

    def null_part(self, v: Array) -> Array:
        """Project v onto the null space."""
        gram = matmul(self.span.T, self.span)
        gram += jnp.diag(jnp.arange(len(gram), dtype=self.rank.dtype) >= self.rank).astype(v.dtype)
        inside = matmul(self.span, jnp.linalg.solve(gram, matmul(self.span.T, v)))
        return jnp.where(self.rank < len(v), v - inside, 0)


class _RidgeProblem(NamedTuple):
    """Minimise ½Σᵢ weightsᵢ‖yᵢ − xᵢw‖² + λ/2·‖w‖². With an intercept, the rows are centred."""

    X: Array  # (n, d)
    y: Array  # (n, k)
    weights: Array  # (n, 1), summing to 1
    lam: Array

    def gradient(self, w: Array) -> Array:
        return matmul(self.X.T, self.weights * (matmul(self.X, w) - self.y)) + self.lam * w

    def hessian_times(self, v: Array) -> Array:
        return self._replace(y=jnp.zeros_like(self.y)).gradient(v)


class _Factored(NamedTuple):
    """The weighted, centred rows of a problem, reduced by QR."""

    R: Array
    target: Array  # Qᵀy
    x_mean: Array  # for the rounding of the uncentred columns


def solve_ridge(
    X: Array, y: Array, weights: Array | None, lam: Array | None, intercept: bool, input_eps: float
) -> tuple[Array, Array, RowSpace]:
    """Return w (d, k), b (k,) and the row space of X. The weights are a column that sums to 1."""
    n_ones = int(intercept)
    X, x_shift = subtract_mean(X, weights, intercept)
    y, y_shift = subtract_mean(y, weights, intercept)
    if weights is None:
        weights = jnp.full((len(X), 1), 1 / len(X), X.dtype)
    with full_precision(X):
        # Eliminating a column of ones centres the others exactly, and saves a pass over them.
        Z = jnp.concatenate([jnp.ones_like(X[:, :n_ones]), stop_gradient(X)], axis=1)
        root = jnp.sqrt(stop_gradient(weights))
        rows = root * Z, root * stop_gradient(y)
        if mesh := mesh_of(X):
            stacked = shard_triangles(jnp.concatenate(rows, axis=1), mesh)
            rows = stacked[:, : Z.shape[1]], stacked[:, Z.shape[1] :]
        R, target = _reduce_by_qr(*rows)

        # R's first row holds what the shifts have left of the means.
        x_remainder = (R[:, n_ones:][:n_ones] / R[:n_ones, :1]).sum(axis=0)
        y_remainder = (target[:n_ones] / R[:n_ones, :1]).sum(axis=0)
        if intercept:
            x_remainder = _as_mean(x_remainder, X, weights)
            y_remainder = _as_mean(y_remainder, y, weights)
        if len(R) == n_ones:  # one row, of which centring leaves nothing
            R = jnp.pad(R, ((0, 1), (0, 0)))
            target = jnp.pad(target, ((0, 1), (0, 0)))

        ridge = jnp.zeros((), X.dtype) if lam is None else lam
        problem = _RidgeProblem(X - x_remainder[None], y - y_remainder[None], weights, ridge)
        factored = _Factored(R[n_ones:, n_ones:], target[n_ones:], x_shift)
        w, space = _minimise(input_eps, n_ones, lam is not None, problem, factored)
        return w, y_shift + y_remainder - (x_shift + x_remainder) @ w, space


def subtract_mean(values: Array, weights: Array | None, intercept: bool) -> tuple[Array, Array]:
    """Return the columns less their rounded means, and those. Without an intercept, shift by 0."""
    if not intercept:
        return values, jnp.zeros_like(values[0])
    shift = stop_gradient(values.mean(axis=0) if weights is None else _mean(values, weights))
    return values - shift[None], shift


def _mean(values: Array, weights: Array) -> Array:
    return (weights * values).sum(axis=0)


@jax.custom_jvp
def _as_mean(known: Array, values: Array, weights: Array) -> Array:
    """Return `known`, with the derivative of the weighted mean that it equals."""
    return known


@_as_mean.defjvp
def _as_mean_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return _as_mean(*primals), jax.jvp(_mean, primals[1:], tangents[1:])[1]


def _reduce_by_qr(X: Array, y: Array) -> tuple[Array, Array]:
    """Return R and Qᵀy, where X = QR."""
    m, d = min(X.shape), X.shape[1]
    if y.shape[1] > max(d, 32):  # factoring the targets too would cost k² a row
        Q, R = jnp.linalg.qr(X)
        return R, Q.T @ y
    R = qr_factor(jnp.concatenate([X, y], axis=1))
    return R[:m, :d], R[:m, d:]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _minimise(
    input_eps: float, n_ones: int, has_ridge: bool, problem: _RidgeProblem, factored: _Factored
) -> tuple[Array, RowSpace]:
    """Return w and the row space. They come from `factored`, and derivatives from `problem`."""
    with full_precision(problem.X):
        A, target, x_mean = factored
        m, d = A.shape
        spread = norms(A)
        noise = column_noise(input_eps * jnp.hypot(spread, x_mean), spread, m)

        def solve_on_span(span: Array, kept: Array, reduced: Array) -> tuple[Array, RowSpace]:
            """Solve for w within the span, given [R, Qᵀy] from the QR of A @ span."""
            R, right = reduced[:, :m], reduced[:, m:]
            inverse_factor = unpenalised = span @ invert_upper(R)
            if has_ridge:  # with the penalty's rows on top, a large λ costs no relative accuracy
                rows = jnp.concatenate([jnp.sqrt(problem.lam) * span, R])
                R, right = _reduce_by_qr(rows, jnp.pad(right, ((d, 0), (0, 0))))
                inverse_factor = span @ invert_upper(R)
            w = span @ solve_upper(R, right)
            return w, RowSpace(span, inverse_factor, unpenalised, kept.sum())

        def solve_any_rank(A: Array) -> tuple[Array, RowSpace]:
            basis = find_independent_columns(A, noise)
            span = row_space(clean_mix(basis, noise), basis.kept)
            span = jnp.where(basis.kept.sum() == d, jnp.eye(d, m, dtype=A.dtype), span)
            rows = jnp.concatenate([jnp.diag(~basis.kept).astype(A.dtype), A @ span])
            reduced = _reduce_by_qr(rows, jnp.pad(target, ((m, 0), (0, 0))))
            return solve_on_span(span, basis.kept, jnp.concatenate(reduced, axis=1))

        if m < d:
            w, space = solve_any_rank(A)
        else:
            reduced = jnp.concatenate([A, target], axis=1)
            w, space = solve_on_span(jnp.eye(d, dtype=A.dtype), jnp.ones(d, bool), reduced)
            is_full_rank = ((noise[:, None] * space.unpenalised_inverse_factor) ** 2).sum() < 1
            # Under vmap a cond runs for every problem, but a loop only if one of them needs it.
            # Its body reads the state, or XLA would hoist it out.
            _, (w, space) = jax.lax.while_loop(
                lambda state: ~state[0],
                lambda state: (jnp.bool(True), solve_any_rank(jnp.where(state[0], 0, A))),
                (is_full_rank, (w, space)),
            )
        # The search for the rank would pass over a column that holds NaN or has overflowed.
        return jnp.where(jnp.isfinite(spread).all(), w, jnp.nan), space


@_minimise.defjvp
def _minimise_jvp(
    input_eps: float,
    n_ones: int,
    has_ridge: bool,
    primals: tuple[_RidgeProblem, _Factored],
    tangents: tuple[_RidgeProblem, _Factored],
) -> tuple[tuple[Array, RowSpace], tuple[Array, RowSpace]]:
    w, space = _minimise(input_eps, n_ones, has_ridge, *primals)
    zero = jnp.zeros_like(space.span)
    d_space = RowSpace(zero, zero, zero, jnp.zeros((), jax.dtypes.float0))
    return (w, space), (_solution_tangent(primals[0], tangents[0], w, space, n_ones), d_space)


def _solution_tangent(
    problem: _RidgeProblem, tangent: _RidgeProblem, w: Array, space: RowSpace, n_ones: int
) -> Array:
    """Return dw, by differentiating ∇J(w) = 0 into H·dw = −d(∇J). `n_ones` is 1 if X is centred."""
    X, _, weights, lam = stop_gradient(problem)
    # H is λ on the null space. Dividing by a negligible λ there would magnify rounding errors.
    is_negligible = lam <= jnp.finfo(X.dtype).eps ** 0.4 * (weights * X**2).sum()
    is_minimum_norm = is_negligible & (space.rank < len(w))
    inverse_lam = jnp.where(lam > 0, 1 / jnp.where(lam > 0, lam, 1), 0)
    problem = problem._replace(
        X=_first_order_only(is_minimum_norm, problem.X),
        weights=_first_order_only(is_minimum_norm, problem.weights),
    )

    def invert(_: Callable[[Array], Array], v: Array) -> Array:
        on_span = _inverse_times(space.inverse_factor, v)
        return on_span + jnp.where(is_negligible, 0, inverse_lam) * space.null_part(v)

    d_gradient = jax.jvp(lambda varied: varied.gradient(w), (problem,), (tangent,))[1]
    dw = -jax.lax.custom_linear_solve(problem.hessian_times, d_gradient, invert, symmetric=True)

    # For a negligible λ, the null part of dw comes from the dual form w = Xᵀ·weights·α, where
    # α = residual/λ. Within the range of X, α has a form with no λ in it. Outside that range
    # there is a residual only if the rows outnumber the rank.
    solved = _inverse_times(space.unpenalised_inverse_factor, w)
    has_residual = (weights > 0).sum(dtype=space.rank.dtype) > space.rank + n_ones
    residual = jnp.where(has_residual, problem.y - matmul(X, w + problem.lam * solved), 0)
    alpha = matmul(X, solved) + residual / jnp.where(lam > 0, problem.lam, jnp.inf)
    dw_null = space.null_part(matmul(tangent.X.T, weights * alpha))
    return dw + jnp.where(is_minimum_norm, dw_null, 0)


def _inverse_times(inverse_factor: Array, v: Array) -> Array:
    return matmul(inverse_factor, matmul(inverse_factor.T, v))


@jax.custom_jvp
def _first_order_only(applies: Array, value: Array) -> Array:
    """Return the value, with a NaN derivative where a second derivative would come out wrong."""
    return value


_first_order_only.defjvps(None, lambda t, _, applies, __: t * jnp.where(applies, jnp.nan, 1))
