"""Solving with the Hessian AAᵀ + ridge of a few rows and many columns, without forming it."""

from collections.abc import Callable

from jaxreg.core.namespace import AnyArray, namespace


def row_space_solver(
    A: AnyArray, ridge: AnyArray, active: AnyArray
) -> Callable[[AnyArray], AnyArray]:
    """v ↦ (AAᵀ + ridge)⁻¹v on the active entries. A is (columns, rows), and ridge is positive.

    Woodbury's identity divides by the ridge, so the columns with the least of it stay apart.
    """
    xp, m = namespace(A), A.shape[1]
    order = xp.argsort(xp.where(active, -(A * A).sum(axis=1) / ridge, 1))
    apart, place = order[:m], xp.argsort(order)
    give = xp.where(active & (place >= m), 1 / ridge, 0)
    soft = A * xp.sqrt(give)[:, None]
    kernel = xp.linalg.inv(xp.eye(m, dtype=A.dtype) + soft.T @ soft)

    own = xp.where(active[apart][:, None], A[apart], 0)
    schur = own @ kernel @ own.T + xp.diag(ridge[apart])
    scale = xp.diagonal(schur) ** -0.5
    inverse = xp.linalg.inv(schur * scale[:, None] * scale[None])

    def solve(v: AnyArray) -> AnyArray:
        v = xp.where(active, v, 0)
        pushed = (give * v) @ A
        first = scale * (inverse @ (scale * (v[apart] - own @ (kernel @ pushed))))
        rest = give * (v - A @ (kernel @ (first @ own + pushed)))
        return xp.where(place < m, first[xp.minimum(place, m - 1)], rest)

    return solve
