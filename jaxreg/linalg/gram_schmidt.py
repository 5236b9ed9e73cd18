"""The inverse Hessian of a set of columns, kept up to date as columns enter and leave."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from jaxreg.backend import AnyArray, namespace
from jaxreg.linalg.factors import inverse_cholesky
from jaxreg.linalg.rank import column_noise

_DEPENDENT_RIDGE = (
    100  # a dependent column gets a ridge of this many times its noise times its norm
)
_REORTHOGONALISE_BELOW = (
    1e-2  # of a column's squared length; with less left, its digits are recovered
)
_MAX_REFACTOR_COST = (
    2**17
)  # multiplications; up to here a new factor takes less time than an update's calls


class ActiveInverse:
    """Solves with AAᵀ + ridge, where row j of A is the j-th column of the problem.

    It holds B with BBᵀ the inverse on the current columns. B is made by Gram-Schmidt on the
    columns themselves, so it is as accurate as a QR factor. A column that depends on the others,
    up to its `noise`, gets a small ridge of its own. More than `most` columns, if they far
    outnumber the rows, are solved for in row space, which is less accurate.
    """

    def __init__(
        self, A: ndarray, norms: ndarray, ridge: ndarray, noise: ndarray, max_columns: int = 256
    ) -> None:
        self._max_columns = max(2 * A.shape[1], max_columns)
        self.A, self.ridge, self._norms, self._noise = A, ridge, np.hypot(norms, ridge**0.5), noise
        self._columns, self._ridges = np.empty(0, int), np.empty(0)
        self._B, self._rows = np.empty((0, 0)), np.empty((0, A.shape[1]))
        self._is_active = np.zeros(len(A), bool)
        self._is_ill_conditioned = False  # whether columns have had to enter a few at a time
        self._wide: tuple[ndarray, Callable[[ndarray], ndarray]] | None = None

    def solve(self, columns: ndarray, v: ndarray) -> ndarray:
        """The Hessian of these columns, which are in order, inverted on v."""
        if len(columns) > self._max_columns:
            return self._solve_wide(columns, v)
        wanted = np.zeros(len(self.A), bool)
        wanted[columns] = True
        (leaving,) = np.nonzero(~wanted[self._columns])
        is_changed = len(leaving) or len(columns) > len(self._columns)
        if (
            is_changed
            and len(columns) ** 2 * self.A.shape[1] <= _MAX_REFACTOR_COST
            and not self._is_ill_conditioned
        ):
            self.clear()
        elif len(leaving):
            self._remove(leaving)
        if len(entering := columns[~self._is_active[columns]]):
            self._add(entering)
        k, places = len(columns), columns.searchsorted(self._columns)
        B, result = self._B[:k, :k], np.empty(k)
        result[places] = B @ (v[places] @ B)
        return result

    def clear(self) -> None:
        self._is_active[:] = False
        self._columns, self._ridges = self._columns[:0], self._ridges[:0]

    def condition(self) -> float:
        """The most by which a current column is longer than its part outside the others."""
        k = len(self._columns)
        B = self._B[:k, :k]
        return float((self._norms[self._columns] * np.sqrt(np.vecdot(B, B))).max(initial=1))

    def _add(self, new: ndarray) -> None:
        k, end = len(self._columns), len(self._columns) + len(new)
        if len(new) == len(self.A):  # all at once, which needs no copy until one leaves
            self._B, self._rows = np.empty((end, end)), self.A
        else:
            self._reserve(end)
            self._rows[k:end] = self.A[new]
        B, rows, residual = self._B[:k, :k], self._rows[:k], self._rows[k:end]
        ridge, squares = self.ridge[new], self._norms[new] ** 2

        # Each new column is mix.T @ rows + rest, with `rest` orthogonal to the old columns.
        coefficients = np.zeros((k, len(new)))
        for _ in range(3 if k else 0):
            more = B @ (B.T @ (rows @ residual.T - self._ridges[:, None] * coefficients))
            coefficients, before, residual = (
                coefficients + more,
                np.vecdot(residual, residual),
                residual - more.T @ rows,
            )
            if (np.vecdot(residual, residual) + ridge >= _REORTHOGONALISE_BELOW * before).all():
                break
        schur = residual @ residual.T
        if self._ridges.any():
            schur += coefficients.T @ (self._ridges[:, None] * coefficients)
        schur.flat[:: len(new) + 1] += ridge

        squared_noise = self._noise[new] ** 2 + self._noise[self._columns] ** 2 @ coefficients**2
        if len(new) == 1 and schur[0, 0] <= squared_noise[0]:
            extra_ridge = _DEPENDENT_RIDGE * np.sqrt(
                squared_noise * np.maximum(squares, squared_noise)
            ) + (squares == 0)
            schur, ridge, squared_noise = (
                schur + extra_ridge,
                ridge + extra_ridge,
                0 * squared_noise,
            )
        corner = inverse_cholesky(schur)
        least = 1e-8 * schur.diagonal() + squared_noise
        if corner is None or not (least * np.vecdot(corner, corner) <= 1).all():
            if len(new) == 1:
                raise FloatingPointError("the Hessian holds NaN or infinity")
            self._is_ill_conditioned = True
            for half in np.array_split(new, 2):
                self._add(half)
            return
        self._B[:k, k:end], self._B[k:end, :k], self._B[k:end, k:end] = (
            -coefficients @ corner,
            0,
            corner,
        )
        self._columns, self._ridges = np.append(self._columns, new), np.append(self._ridges, ridge)
        self._is_active[new] = True

    def _remove(self, places: ndarray) -> None:
        k, end = len(self._columns), len(self._columns) - len(places)
        sizes = self._norms[self._columns[places], None] * self._B[places, :k]
        if 2 * end <= k or abs(sizes).max() > 1e7:  # starting again is cheaper, or more accurate
            return self.clear()
        self._reserve(k)
        # A block reflection turns B's columns so that only the last few touch the leaving rows.
        B = self._B[:k, :k]
        Y = np.linalg.qr(B[places].T)[0]
        U, cosines, V = np.linalg.svd(Y[end:])
        Y = Y @ V.T
        Y[end:] += U
        B[:, :end] -= (B @ Y / (1 + cosines)) @ Y[:end].T

        self._is_active[self._columns[places]] = False
        holes, movers = (
            places[places < end],
            end + np.flatnonzero(self._is_active[self._columns[end:]]),
        )
        for array in (B, self._rows, self._columns, self._ridges):
            array[holes] = array[movers]
        self._columns, self._ridges = self._columns[:end], self._ridges[:end]

    def _reserve(self, size: int) -> None:
        if size > len(self._B) or self._rows is self.A:
            k, size = len(self._columns), min(max(size, 2 * len(self._B)), len(self.A))
            B, rows = np.empty((size, size)), np.empty((size, self.A.shape[1]))
            B[:k, :k], rows[:k] = self._B[:k, :k], self._rows[:k]
            self._B, self._rows = B, rows

    def _solve_wide(self, columns: ndarray, v: ndarray) -> ndarray:
        if self._wide is None or not np.array_equal(self._wide[0], columns):
            A, ridge = self.A[columns], self.ridge[columns]
            floor = 1e-14 * self._norms[columns] ** 2 + self._noise[columns] ** 2
            floor += self._norms[columns] == 0
            approximate = row_space_solver(A, np.maximum(ridge, floor), columns >= 0)

            def refined(v: ndarray) -> ndarray:
                x = approximate(v)
                for _ in range(6):
                    x += (change := approximate(v - A @ (x @ A) - ridge * x))
                    if abs(change).max() <= 1e-10 * abs(x).max():
                        break
                return x

            self._wide = columns, refined
        return self._wide[1](v)


def arithmetic_noise(norms: ndarray) -> ndarray:
    """The noise of columns that are taken as exact."""
    return column_noise(0 * norms, norms, len(norms)) * (norms > 0)


# Solving with the Hessian AAᵀ + ridge of a few rows and many columns, without forming it.


def row_space_solver(
    A: AnyArray, ridge: AnyArray, active: AnyArray
) -> Callable[[AnyArray], AnyArray]:
    """v ↦ (AAᵀ + ridge)⁻¹v on the active entries. A is (columns, rows), and ridge is positive.

    Woodbury's identity divides by the ridge, so the columns with the least of it stay apart.
    """
    xp, m = namespace(A), A.shape[1]
    order = xp.argsort(xp.where(active, -(A * A).sum(axis=1) / ridge, 1))
    kept, place = order[:m], xp.argsort(order)
    inverse_ridge = xp.where(active & (place >= m), 1 / ridge, 0)
    scaled = A * xp.sqrt(inverse_ridge)[:, None]
    kernel = xp.linalg.inv(xp.eye(m, dtype=A.dtype) + scaled.T @ scaled)

    kept_rows = xp.where(active[kept][:, None], A[kept], 0)
    schur = kept_rows @ kernel @ kept_rows.T + xp.diag(ridge[kept])
    scale = xp.diagonal(schur) ** -0.5
    inverse = xp.linalg.inv(schur * scale[:, None] * scale[None])

    def solve(v: AnyArray) -> AnyArray:
        v = xp.where(active, v, 0)
        pushed = (inverse_ridge * v) @ A
        first = scale * (inverse @ (scale * (v[kept] - kept_rows @ (kernel @ pushed))))
        rest = inverse_ridge * (v - A @ (kernel @ (first @ kept_rows + pushed)))
        return xp.where(place < m, first[xp.minimum(place, m - 1)], rest)

    return solve
