"""Matrix products, QR and Cholesky factors, and the rounding in them.

Functions of `AnyArray` take NumPy or JAX arrays.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.backend import AnyArray, is_jax, jax_linalg, jnp, namespace

LARGEST_ERROR = 1e-5  # of an inverse factor; beyond it, a QR pass is cheaper than more refinement

_DAMPING = 1e-10  # of a singular Gram matrix, relative to its diagonal
_ROUNDING_MARGIN = 3  # a stored number is off by up to eps/2, and a computed one by a few times it
_MAX_UNSPLIT = 48  # a larger triangle is halved, since NumPy's solver does not skip its zeros


class Dependence(NamedTuple):
    """A matrix's dependent columns: A[:, dependent] = A[:, independent] @ mix, up to rounding."""

    independent: ndarray
    dependent: ndarray
    mix: ndarray
    tolerance: ndarray  # how far a row may be from each relation by rounding alone
    involves_intercept: bool

    def identified(self, n_columns: int, has_intercept: bool) -> ndarray:
        """Mask the columns that take part in no dependence."""
        is_identified = np.ones(n_columns, bool)
        is_identified[self.dependent] = False
        is_identified[self.independent] = ~self.mix.any(axis=1)
        if has_intercept:
            is_identified[0] = not self.involves_intercept
        return is_identified


class InverseFactor(NamedTuple):
    """B with BᵀHB ≈ I, where H is a Gram matrix AᵀA plus any ridge.

    So BBᵀ inverts H on the directions that the rows determine, and A @ B has orthonormal columns.
    """

    matrix: ndarray  # (parameters, rank)
    norms: ndarray  # of A's columns
    error: float  # an estimate of ‖BᵀHB − I‖
    dependence: Dependence | None = None
    is_cholesky: bool = False  # whether it comes from the unpivoted factor of the Gram matrix

    @property
    def condition(self) -> float:
        """Roughly the condition number of the columns, once each has length 1."""
        return float(np.linalg.norm(self.norms[:, None] * self.matrix))


def product(a: ndarray, b: ndarray) -> ndarray:
    """Return a @ b, and let other threads run meanwhile."""
    # `@` holds the GIL if its result is small, but `dot` would copy a strided view.
    return np.dot(a, b) if a.flags.forc and b.flags.forc else a @ b


def gram_matrix(Z: ndarray) -> ndarray:
    """Return the Gram matrix ZᵀZ."""
    if Z.shape[1] > 7 or len(Z) < 4096 or not Z.flags.f_contiguous:
        return product(Z.T, Z)
    # On a few long columns, BLAS's symmetric product takes up to four times as long as this.
    result = np.empty((Z.shape[1],) * 2)
    for at, column in enumerate(Z.T):
        result[at, at:] = result[at:, at] = np.dot(Z.T[at:], column)
    return result


def quick_order(X: ndarray) -> Literal["C", "F"]:
    """Return the memory order that is quickest for a copy of X."""
    # That is X's own, except that NumPy is up to ten times slower on short rows.
    return "F" if X.strides[0] < X.strides[1] or X.shape[1] < 16 else "C"


def sum_squares(matrix: ndarray) -> ndarray:
    """Return the sum of squares of each column."""
    return np.einsum("ij,ij->j", matrix, matrix)


def norms(A: AnyArray) -> AnyArray:
    """Return the Euclidean norm of each column."""
    return (A * A).sum(axis=0) ** 0.5


def qr_factor(Z: AnyArray, factor_each: Callable[[AnyArray], AnyArray] | None = None) -> AnyArray:
    """Return R with RᵀR = ZᵀZ, by TSQR. `factor_each` gives the R of each leaf in a stack."""
    xp = namespace(Z)
    factor_each = factor_each or partial(xp.linalg.qr, mode="r")
    width = Z.shape[1]
    leaf = _leaf_rows(width)
    # Short leaves keep the rounding error from growing with the row count.
    while len(Z) > leaf:
        whole = len(Z) // leaf * leaf
        leaves = factor_each(Z[:whole].reshape(-1, leaf, width))
        Z = xp.concatenate([leaves.reshape(-1, width), Z[whole:]])
    return xp.linalg.qr(Z, mode="r")


def _leaf_rows(width: int) -> int:
    """Return the number of rows in a leaf, which TSQR factors by one Householder QR."""
    return max(256, 4 * width)


def pivoted_qr(A: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return R and the order of the columns, from QR with column pivoting."""
    if is_jax(A):
        return jax_linalg.qr(A, mode="r", pivoting=True)  # type: ignore[return-value]
    import scipy.linalg  # slow to import, and only hard problems need it

    return scipy.linalg.qr(A, mode="r", pivoting=True, check_finite=False)


def solve_upper(R: AnyArray, B: AnyArray) -> AnyArray:
    """Return R⁻¹B for an upper triangular R, by back substitution."""
    if is_jax(R):
        return jax_linalg.solve_triangular(R, B)
    # SciPy's triangular solve has a thread pool of its own, which stalls for milliseconds while
    # NumPy's is still spinning. On a triangle, NumPy's general solver swaps no rows.
    if len(R) <= _MAX_UNSPLIT:
        return np.linalg.solve(R, B)
    half = len(R) // 2
    lower = solve_upper(R[half:, half:], B[half:])
    upper = solve_upper(R[:half, :half], B[:half] - R[:half, half:] @ lower)
    return np.concatenate([upper, lower])


def invert_upper(R: AnyArray) -> AnyArray:
    """Return R⁻¹ for an upper triangular R."""
    if is_jax(R):
        return solve_upper(R, jnp.eye(len(R), dtype=R.dtype))
    if len(R) <= _MAX_UNSPLIT:
        return np.linalg.inv(R)
    half = len(R) // 2
    inverse = np.zeros(R.shape)
    inverse[:half, :half] = invert_upper(R[:half, :half])
    inverse[half:, half:] = corner = invert_upper(R[half:, half:])
    inverse[:half, half:] = solve_upper(R[:half, :half], -R[:half, half:] @ corner)
    return inverse


def inverse_cholesky(matrix: ndarray) -> ndarray | None:
    """Return the upper triangular B with BBᵀ = matrix⁻¹, or None if not positive definite."""
    try:
        return invert_upper(np.linalg.cholesky(matrix).T)
    except np.linalg.LinAlgError:
        return None


def gram_root(gram: ndarray) -> tuple[ndarray, ndarray]:
    """Return the Cholesky factor A with AAᵀ = gram + diag(damping), and the damping.

    The damping is zero unless the Gram matrix is singular, or almost so.
    """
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


def column_noise(rounding: AnyArray, shifted_norms: AnyArray, size: int) -> AnyArray:
    """Return each column's noise, which decides the rank: v is null when ‖Xv‖ ≤ ‖noise∘v‖.

    The noise is a few times the input's own `rounding`, which is its eps times the uncentred
    norms, plus the rounding of a factorisation of `size` columns.
    """
    xp = namespace(rounding)
    noise = _ROUNDING_MARGIN * rounding + arithmetic_eps(size, rounding.dtype) * shifted_norms
    return xp.where(noise > 0, noise, 1)


def arithmetic_eps(size: int, dtype: np.dtype) -> float:
    """Return the rounding of a factorisation of `size` columns, relative to their norms."""
    return float(np.finfo(dtype).eps) * _leaf_rows(size) / 8


def column_extremes(rows: ndarray) -> ndarray:
    """Return each column's least value in one row, and its greatest in another."""
    return np.array([rows.min(axis=0, initial=np.inf), rows.max(axis=0, initial=-np.inf)])


def merge_extremes(a: ndarray, b: ndarray) -> ndarray:
    return np.array([np.minimum(a[0], b[0]), np.maximum(a[1], b[1])])
