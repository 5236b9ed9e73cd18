"""Solvers for the Hessian AAᵀ + ridge of an active set of columns.

`ActiveInverse` updates a factor by Gram-Schmidt as columns enter and leave. `row_space_solver`
uses Woodbury's identity, for columns that outnumber the rows.
"""

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from jaxreg.backend import AnyArray, namespace
from jaxreg.linalg.factors import column_noise, inverse_cholesky

_DEPENDENT_RIDGE = 100  # times a dependent column's noise and norm, to stand clear of rounding
_REORTHOGONALISE_BELOW = 1e-2  # of a column's squared norm; with less left, digits have cancelled
_MAX_REFACTOR_COST = 2**17  # multiplications; up to here a new factor is quicker than an update


class HessianRoot:
    """A with AAᵀ a Hessian, and the inverse of that plus the last ridge that was asked for.

    Row j of A is the problem's column j. `noise` is each column's rounding, which decides whether
    an unpenalised one depends on others.
    """

    def __init__(self, A: ndarray, noise: ndarray) -> None:
        self.A = A
        self.noise = noise
        self.norms = np.sqrt(np.vecdot(A, A))
        self.inverse: ActiveInverse | None = None

    def inverse_for(self, ridge: ndarray, is_penalised: ndarray) -> "ActiveInverse":
        """Return the inverse, which starts afresh whenever the ridge changes."""
        if self.inverse is None or not np.array_equal(self.inverse.ridge, ridge):
            noise = arithmetic_noise(self.norms)
            noise = np.where(is_penalised, noise, np.maximum(noise, self.noise))
            noise *= self.norms > 0
            self.inverse = ActiveInverse(self.A, self.norms, ridge, noise)
        return self.inverse

    def condition(self) -> float:
        """Estimate the condition number of the columns that were last solved for."""
        return 1.0 if self.inverse is None else self.inverse.condition()


class ActiveInverse:
    """Solves with AAᵀ + ridge, where row j of A is the j-th column of the problem.

    It holds B with BBᵀ the inverse on the active columns. B is made by Gram-Schmidt on the
    columns themselves, so it is as accurate as a QR factor. A column that depends on the others,
    up to its `noise`, gets a small ridge of its own. More than `max_columns` columns, if they far
    outnumber the rows, are solved for in row space, which is less accurate.
    """

    def __init__(
        self, A: ndarray, norms: ndarray, ridge: ndarray, noise: ndarray, max_columns: int = 256
    ) -> None:
        self.A = A
        self.ridge = ridge
        self._norms = np.hypot(norms, ridge**0.5)
        self._noise = noise
        self._max_columns = max(2 * A.shape[1], max_columns)
        self._is_active = np.zeros(len(A), bool)
        # These four list the active columns in one order. The last two have room to spare.
        self._columns = np.empty(0, int)
        self._ridges = np.empty(0)
        self._B = np.empty((0, 0))
        self._rows = np.empty((0, A.shape[1]))
        self._is_ill_conditioned = False  # whether columns have had to enter a few at a time
        self._wide: tuple[ndarray, Callable[[ndarray], ndarray]] | None = None

    def solve(self, columns: ndarray, v: ndarray) -> ndarray:
        """Make these columns the active ones, and return H⁻¹v for them. They must be sorted."""
        k = len(columns)
        if k > self._max_columns:
            return self._solve_wide(columns, v)
        wanted = np.zeros(len(self.A), bool)
        wanted[columns] = True
        (leaving,) = np.nonzero(~wanted[self._columns])
        is_changed = len(leaving) or k > len(self._columns)
        is_small = k**2 * self.A.shape[1] <= _MAX_REFACTOR_COST
        if is_changed and is_small and not self._is_ill_conditioned:
            self.clear()
        elif len(leaving):
            self._remove(leaving)
        if len(entering := columns[~self._is_active[columns]]):
            self._add(entering)
        places = columns.searchsorted(self._columns)
        B = self._B[:k, :k]
        result = np.empty(k)
        result[places] = B @ (v[places] @ B)
        return result

    def clear(self) -> None:
        self._is_active[:] = False
        self._columns, self._ridges = self._columns[:0], self._ridges[:0]

    def condition(self) -> float:
        """Estimate the condition number, as the root of the largest variance inflation factor."""
        k = len(self._columns)
        B = self._B[:k, :k]
        return float((self._norms[self._columns] * np.sqrt(np.vecdot(B, B))).max(initial=1))

    def _add(self, new: ndarray) -> None:
        """Extend the factor by block Gram-Schmidt, with reorthogonalisation."""
        k = len(self._columns)
        end = k + len(new)
        if len(new) == len(self.A):  # all at once, which needs no copy until one leaves
            self._B = np.empty((end, end))
            self._rows = self.A
        else:
            self._reserve(end)
            self._rows[k:end] = self.A[new]
        B, rows = self._B[:k, :k], self._rows[:k]
        ridge = self.ridge[new]

        # The new columns are coefficients.T @ rows + residual, which is orthogonal to the old.
        coefficients = np.zeros((k, len(new)))
        residual = self._rows[k:end]
        for _ in range(3 if k else 0):
            before = np.vecdot(residual, residual)
            more = B @ (B.T @ (rows @ residual.T - self._ridges[:, None] * coefficients))
            coefficients = coefficients + more
            residual = residual - more.T @ rows
            if (np.vecdot(residual, residual) + ridge >= _REORTHOGONALISE_BELOW * before).all():
                break
        schur = residual @ residual.T
        if self._ridges.any():
            schur += coefficients.T @ (self._ridges[:, None] * coefficients)
        schur.flat[:: len(new) + 1] += ridge

        squared_noise = self._noise[new] ** 2 + self._noise[self._columns] ** 2 @ coefficients**2
        if len(new) == 1 and schur[0, 0] <= squared_noise[0]:  # a dependent column
            squared_norm = self._norms[new] ** 2
            size = np.sqrt(squared_noise * np.maximum(squared_norm, squared_noise))
            extra_ridge = _DEPENDENT_RIDGE * size + (squared_norm == 0)
            schur = schur + extra_ridge
            ridge = ridge + extra_ridge
            squared_noise = 0 * squared_noise
        corner = inverse_cholesky(schur)
        least_pivot = 1e-8 * schur.diagonal() + squared_noise
        if corner is None or not (least_pivot * np.vecdot(corner, corner) <= 1).all():
            if len(new) == 1:
                raise FloatingPointError("the Hessian holds NaN or infinity")
            # The new columns almost depend on each other, which Cholesky cannot resolve.
            self._is_ill_conditioned = True
            for half in np.array_split(new, 2):
                self._add(half)
            return
        self._B[:k, k:end] = -coefficients @ corner
        self._B[k:end, :k] = 0
        self._B[k:end, k:end] = corner
        self._columns = np.append(self._columns, new)
        self._ridges = np.append(self._ridges, ridge)
        self._is_active[new] = True

    def _remove(self, places: ndarray) -> None:
        """Drop the active columns at these places in `_columns`, by downdating the factor."""
        k = len(self._columns)
        end = k - len(places)
        sizes = self._norms[self._columns[places], None] * self._B[places, :k]
        if 2 * end <= k or abs(sizes).max() > 1e7:  # starting again is cheaper, or more accurate
            return self.clear()
        self._reserve(k)
        # After a block Householder reflection, only B's last columns touch the leaving rows.
        B = self._B[:k, :k]
        Y = np.linalg.qr(B[places].T)[0]
        U, cosines, V = np.linalg.svd(Y[end:])
        Y = Y @ V.T
        Y[end:] += U
        B[:, :end] -= (B @ Y / (1 + cosines)) @ Y[:end].T

        self._is_active[self._columns[places]] = False
        holes = places[places < end]
        movers = end + np.flatnonzero(self._is_active[self._columns[end:]])
        for array in (B, self._rows, self._columns, self._ridges):
            array[holes] = array[movers]
        self._columns, self._ridges = self._columns[:end], self._ridges[:end]

    def _reserve(self, size: int) -> None:
        """Make room for `size` active columns, in arrays that may be written to."""
        if size > len(self._B) or self._rows is self.A:
            k = len(self._columns)
            size = min(max(size, 2 * len(self._B)), len(self.A))
            B, rows = np.empty((size, size)), np.empty((size, self.A.shape[1]))
            B[:k, :k], rows[:k] = self._B[:k, :k], self._rows[:k]
            self._B, self._rows = B, rows

    def _solve_wide(self, columns: ndarray, v: ndarray) -> ndarray:
        """Solve in row space with a floor on the ridge, which iterative refinement takes out."""
        if self._wide is None or not np.array_equal(self._wide[0], columns):
            A, ridge = self.A[columns], self.ridge[columns]
            floor = 1e-14 * self._norms[columns] ** 2 + self._noise[columns] ** 2
            floor += self._norms[columns] == 0
            approximate = row_space_solver(A, np.maximum(ridge, floor), columns >= 0)

            def refined(v: ndarray) -> ndarray:
                x = approximate(v)
                for _ in range(6):
                    change = approximate(v - A @ (x @ A) - ridge * x)
                    x += change
                    if abs(change).max() <= 1e-10 * abs(x).max():
                        break
                return x

            self._wide = columns, refined
        return self._wide[1](v)


def arithmetic_noise(norms: ndarray) -> ndarray:
    """Return the noise of columns whose entries are exact, so that only factoring rounds them."""
    return column_noise(0 * norms, norms, len(norms)) * (norms > 0)


def row_space_solver(
    A: AnyArray, ridge: AnyArray, active: AnyArray
) -> Callable[[AnyArray], AnyArray]:
    """Return v ↦ (AAᵀ + ridge)⁻¹v on the active entries. A is (columns, rows), and ridge > 0.

    Woodbury's identity eliminates most columns. It divides by the ridge, so those with the least
    are kept, one for each row, and solved for through their Schur complement.
    """
    xp = namespace(A)
    m = A.shape[1]
    order = xp.argsort(xp.where(active, -(A * A).sum(axis=1) / ridge, 1))
    kept = order[:m]
    place = xp.argsort(order)
    inverse_ridge = xp.where(active & (place >= m), 1 / ridge, 0)
    scaled = A * xp.sqrt(inverse_ridge)[:, None]
    kernel = xp.linalg.inv(xp.eye(m, dtype=A.dtype) + scaled.T @ scaled)

    kept_rows = xp.where(active[kept][:, None], A[kept], 0)
    schur = kept_rows @ kernel @ kept_rows.T + xp.diag(ridge[kept])
    scale = xp.diagonal(schur) ** -0.5
    inverse = xp.linalg.inv(schur * scale[:, None] * scale[None])

    def solve(v: AnyArray) -> AnyArray:
        v = xp.where(active, v, 0)
        projected = (inverse_ridge * v) @ A
        x_kept = scale * (inverse @ (scale * (v[kept] - kept_rows @ (kernel @ projected))))
        x_rest = inverse_ridge * (v - A @ (kernel @ (x_kept @ kept_rows + projected)))
        return xp.where(place < m, x_kept[xp.minimum(place, m - 1)], x_rest)

    return solve
