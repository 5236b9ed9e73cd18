"""How the least-squares solution changes with its problem, from the optimality conditions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.core.model import matmul


class RidgeProblem(NamedTuple):
    """Minimise ½Σᵢ shareᵢ‖yᵢ − xᵢw‖² + λ/2·‖w‖², on centred rows."""

    X: Array  # (n, d)
    y: Array  # (n, k)
    share: Array  # (n, 1), summing to 1
    lam: Array

    def gradient(self, w: Array) -> Array:
        return matmul(self.X.T, self.share * (matmul(self.X, w) - self.y)) + self.lam * w

    def curvature(self, w: Array) -> Array:
        return self._replace(y=jnp.zeros_like(self.y)).gradient(w)


class RowSpace(NamedTuple):
    """The directions that the data determine. Matrices are (d, m), masked beyond the rank."""

    span: Array
    inverse_factor: Array  # times its transpose, the inverse Hessian on that span
    plain_inverse_factor: Array  # the same without the penalty
    rank: Array

    def outside(self, v: Array) -> Array:
        """The part of v in the null space."""
        gram = matmul(self.span.T, self.span)
        gram += jnp.diag(jnp.arange(len(gram), dtype=self.rank.dtype) >= self.rank).astype(v.dtype)
        inside = matmul(self.span, jnp.linalg.solve(gram, matmul(self.span.T, v)))
        return jnp.where(self.rank < len(v), v - inside, 0)


def change_of_solution(
    problem: RidgeProblem, change: RidgeProblem, w: Array, space: RowSpace, lead: int
) -> Array:
    """dw, from differentiating ∇J(w) = 0 into H·dw = −d(∇J). `lead` is 1 for centred rows."""
    X, _, share, lam = jax.lax.stop_gradient(problem)
    # H is λ on the null space. Dividing by a faint λ there would magnify rounding errors.
    is_faint = lam <= jnp.finfo(X.dtype).eps ** 0.4 * (share * X**2).sum()
    is_turning = is_faint & (space.rank < len(w))
    per_lam = jnp.where(lam > 0, 1 / jnp.where(lam > 0, lam, 1), 0)
    problem = problem._replace(
        X=_first_order_only(is_turning, problem.X),
        share=_first_order_only(is_turning, problem.share),
    )

    def invert(_: Any, v: Array) -> Array:
        return _square(space.inverse_factor, v) + jnp.where(is_faint, 0, per_lam) * space.outside(v)

    def vary(function: Callable[[RidgeProblem], Array]) -> Array:
        return jax.jvp(function, (problem,), (change,))[1]

    pull = vary(lambda varied: varied.gradient(w))
    dw = -jax.lax.custom_linear_solve(problem.curvature, pull, invert, symmetric=True)

    # Instead, w = Xᵀ·share·α turns with the rows of X, for α = residual/λ. Within the range of
    # X, α has a form with no λ in it; outside, there is a residual only if rows outnumber the rank.
    dual = _square(space.plain_inverse_factor, w)
    has_residual = (share > 0).sum(dtype=space.rank.dtype) > space.rank + lead
    residual = jnp.where(has_residual, problem.y - matmul(X, w + problem.lam * dual), 0)
    alpha = matmul(X, dual) + residual / jnp.where(lam > 0, problem.lam, jnp.inf)
    turn = space.outside(matmul(change.X.T, share * alpha))
    return dw + jnp.where(is_turning, turn, 0)


def _square(inverse_factor: Array, v: Array) -> Array:
    return matmul(inverse_factor, matmul(inverse_factor.T, v))


@jax.custom_jvp
def _first_order_only(applies: Array, value: Array) -> Array:
    """The value, with a NaN derivative where a second derivative would come out wrong."""
    return value


_first_order_only.defjvps(None, lambda t, _, applies, __: t * jnp.where(applies, jnp.nan, 1))
