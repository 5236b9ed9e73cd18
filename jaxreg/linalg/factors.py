"""Products and matrix factors. Those that `solve` shares with `fit` take NumPy or JAX arrays."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
from numpy import ndarray

from jaxreg.backend import AnyArray, is_jax, jax_linalg, jnp, namespace

_DAMPING = 1e-10  # of a singular Gram matrix, relative to its diagonal


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b, while other threads run. `@` holds the GIL for a small result; `dot` copies views."""
    return np.dot(a, b) if a.flags.forc and b.flags.forc else a @ b


def cross_products(Z: np.ndarray) -> np.ndarray:
    """ZᵀZ. BLAS's symmetric product takes up to four times as long on a few long columns."""
    if Z.shape[1] > 7 or len(Z) < 4096 or not Z.flags.f_contiguous:
        return product(Z.T, Z)
    result = np.empty((Z.shape[1],) * 2)
    for at, column in enumerate(Z.T):
        result[at, at:] = result[at:, at] = np.dot(Z.T[at:], column)
    return result


def quick_order(X: np.ndarray) -> Literal["C", "F"]:
    """The order to copy X in: its own, but NumPy is up to ten times slower on short rows."""
    return "F" if X.strides[0] < X.strides[1] or X.shape[1] < 16 else "C"


def sum_squares(matrix: ndarray) -> ndarray:
    return np.einsum("ij,ij->j", matrix, matrix)


def norms(A: AnyArray) -> AnyArray:
    """The length of each column."""
    return (A * A).sum(axis=0) ** 0.5


def qr_factor(Z: AnyArray, factor_each: Callable[[AnyArray], AnyArray] | None = None) -> AnyArray:
    """R with RᵀR = ZᵀZ, by Householder QR. `factor_each` gives the same for a stack."""
    xp = namespace(Z)
    factor_each = factor_each or partial(xp.linalg.qr, mode="r")
    width = Z.shape[1]
    leaf = leaf_rows(width)
    # Short leaves keep the rounding error from growing with the row count.
    while len(Z) > leaf:
        whole = len(Z) // leaf * leaf
        leaves = factor_each(Z[:whole].reshape(-1, leaf, width))
        Z = xp.concatenate([leaves.reshape(-1, width), Z[whole:]])
    return xp.linalg.qr(Z, mode="r")


def leaf_rows(width: int) -> int:
    return max(256, 4 * width)


def pivoted_qr(A: AnyArray) -> tuple[AnyArray, AnyArray]:
    """R and the order of the columns, largest remainder first."""
    if is_jax(A):
        return jax_linalg.qr(A, mode="r", pivoting=True)  # type: ignore[return-value]
    import scipy.linalg  # slow to import, and only hard problems need it

    return scipy.linalg.qr(A, mode="r", pivoting=True, check_finite=False)


def solve_upper(R: AnyArray, B: AnyArray) -> AnyArray:
    """R⁻¹B for an upper triangular R, by back substitution."""
    if is_jax(R):
        return jax_linalg.solve_triangular(R, B)
    # SciPy's triangular solve has a thread pool of its own, which stalls for milliseconds while
    # NumPy's is still spinning. On a triangle, NumPy's general solver swaps no rows.
    if len(R) <= 48:
        return np.linalg.solve(R, B)
    half = len(R) // 2
    lower = solve_upper(R[half:, half:], B[half:])
    return np.concatenate([solve_upper(R[:half, :half], B[:half] - R[:half, half:] @ lower), lower])


def invert_upper(R: AnyArray) -> AnyArray:
    """R⁻¹ for an upper triangular R."""
    if is_jax(R):
        return solve_upper(R, jnp.eye(len(R), dtype=R.dtype))
    if len(R) <= 48:
        return np.linalg.inv(R)
    half, inverse = len(R) // 2, np.zeros(R.shape)
    inverse[:half, :half] = invert_upper(R[:half, :half])
    inverse[half:, half:] = corner = invert_upper(R[half:, half:])
    inverse[:half, half:] = solve_upper(R[:half, :half], -R[:half, half:] @ corner)
    return inverse


def inverse_cholesky(matrix: ndarray) -> ndarray | None:
    """Upper triangular B with BBᵀ = matrix⁻¹, if the matrix is positive definite."""
    try:
        return invert_upper(np.linalg.cholesky(matrix).T)
    except np.linalg.LinAlgError:
        return None


def gram_root(gram: ndarray) -> tuple[ndarray, ndarray]:
    """A with AAᵀ = gram + damping, and that diagonal damping: zero unless the gram needs it."""
    squares = np.where(gram.diagonal() > 0, gram.diagonal(), 1)
    damping = squares - gram.diagonal()
    for extra in (0, _DAMPING, 1e4 * _DAMPING):
        try:
            A = np.linalg.cholesky(gram + np.diag(damping + extra * squares))
        except np.linalg.LinAlgError:
            continue
        if extra or (A.diagonal() ** 2 > _DAMPING * squares).all():
            return A, damping + extra * squares
    raise FloatingPointError("the Hessian holds NaN or infinity")
