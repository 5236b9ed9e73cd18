"""A Hessian that is never formed: its products with vectors, and a preconditioner for it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.linalg.blocks import Block
from jaxreg.parallel import map_reduce

_FLOAT32_CONDITION = 1e6  # of the Gram matrix; beyond it, products in float32 would be too noisy
_FLOAT32_RANGE = 1e12  # of a column's mean square, and of its inverse


class HessianPiece(NamedTuple):
    """One chunk's part of the Hessian, Aᵀ·H·A. Each row's H is diag(d) − c·cᵀ."""

    A: Block
    diagonal: ndarray  # d, (rows, classes)
    coupling: ndarray | None  # c, which only softmax has

    def times(self, v: ndarray) -> ndarray:
        moves = self.A.matvec(v.astype(self.diagonal.dtype, copy=False))
        if self.coupling is None:
            moves *= self.diagonal
        else:
            shared = np.vecdot(self.coupling, moves)[:, None]
            moves *= self.diagonal
            moves -= shared * self.coupling
        return self.A.rmatvec(moves).astype(np.float64, copy=False)

    def curvatures(self) -> ndarray:
        """Return the diagonal of each row's H."""
        if self.coupling is None:
            return self.diagonal
        return np.maximum(self.diagonal - self.coupling**2, 0)


class GramSpectrum(NamedTuple):
    """The eigendecomposition of the centred terms' mean Gram matrix, in units of their ridges."""

    means: ndarray  # zeros if there is no intercept
    values: ndarray
    vectors: ndarray  # divided by the root of each term's share of the ridge
    suits_float32: bool

    @staticmethod
    def of(gram: ndarray, has_intercept: bool, shares: ndarray) -> "GramSpectrum":
        first = int(has_intercept)
        means = gram[0, first:] * first
        root = np.sqrt(shares)
        centred = gram[first:, first:] - np.outer(means, means)
        values, vectors = np.linalg.eigh(centred / root / root[:, None])
        squares = gram.diagonal()[gram.diagonal() > 0]
        is_in_range = (np.maximum(squares, 1 / squares) < _FLOAT32_RANGE).all()
        suits_float32 = is_in_range and values[0] * _FLOAT32_CONDITION > values[-1]
        return GramSpectrum(means, values.clip(0), vectors / root[:, None], bool(suits_float32))


class HessianOperator(NamedTuple):
    """The Hessian of the mean loss at one point, as its pieces. Vectors are (columns, classes)."""

    pieces: list[HessianPiece]
    n_obs: int  # the pieces' weights add up to this
    has_intercept: bool
    is_sparse: bool
    is_constant: bool  # whether it is the same at every point, as that of the squared loss is
    spectrum: GramSpectrum | None

    @property
    def n_classes(self) -> int:
        return self.pieces[0].diagonal.shape[1]

    @property
    def is_float32(self) -> bool:
        return self.pieces[0].diagonal.dtype == np.float32

    def times(self, v: ndarray) -> ndarray:
        size = abs(v).max() or 1.0  # taken out, so that float32 cannot underflow
        scaled = v / size
        return self._sum(lambda piece: piece.times(scaled)) * (size / self.n_obs)

    def preconditioner(
        self, l2: ndarray, is_active: ndarray, is_free: ndarray
    ) -> Callable[[ndarray], ndarray]:
        """Return a function that roughly inverts the Hessian plus a ridge on the active entries.

        It works on centred terms, which the intercept is then independent of. `is_free` marks the
        entries that have no kink or constraint at zero.
        """
        first = int(self.has_intercept)
        if self.spectrum is None:
            means, invert = self._diagonal_inverse(np.where(is_active, l2, np.inf))
        else:
            means = self.spectrum.means[:, None]
            invert = self._kronecker_inverse(self.spectrum, float(l2.max()))

        def without_common_part(v: ndarray) -> ndarray:
            """Remove the mean over the classes from free entries. It changes no probability."""
            return v - v.mean(axis=1, keepdims=True) * is_free if v.shape[1] > 1 else v

        def apply(v: ndarray) -> ndarray:
            centred = without_common_part(v).copy()
            if first:
                centred[1:] -= means * centred[0]
            result = invert(centred)
            if first:
                result[0] -= (means * result[1:]).sum(axis=0)
            return without_common_part(result) * is_active

        return apply

    def _diagonal_inverse(self, l2: ndarray) -> tuple[ndarray, Callable[[ndarray], ndarray]]:
        """Return the terms' means under the curvatures, and Jacobi's preconditioner about those."""

        def visit(piece: HessianPiece) -> ndarray:
            curvatures = piece.curvatures()
            return np.array([piece.A.rmatvec(curvatures), piece.A.squares(curvatures)])

        sums, diagonal = self._sum(visit) / self.n_obs
        means = np.zeros(1)
        if self.has_intercept:
            means = sums[1:] / np.where(sums[0] > 0, sums[0], np.inf)
            diagonal[1:] = np.maximum(diagonal[1:] - means * sums[1:], 1e-8 * diagonal[1:])
        diagonal += l2
        inverse = 1 / np.where(diagonal > 0, diagonal, np.inf)
        return means, lambda v: inverse * v

    def _kronecker_inverse(
        self, spectrum: GramSpectrum, lam: float
    ) -> Callable[[ndarray], ndarray]:
        """Invert G ⊗ C + ridge, where G is the Gram matrix and C the mean of the rows' Hessians."""

        def visit(piece: HessianPiece) -> ndarray:
            assert piece.coupling is not None
            result = -(piece.coupling.T @ piece.coupling).astype(np.float64)
            np.fill_diagonal(result, piece.curvatures().sum(axis=0, dtype=np.float64))
            return result

        first = int(self.has_intercept)
        values, U = np.linalg.eigh(self._sum(visit) / self.n_obs)
        values = np.maximum(values, 1e-6 * values[-1] + 1e-300)
        inverse = 1 / (spectrum.values[:, None] * values + lam)

        def invert(v: ndarray) -> ndarray:
            turned = (v - v.mean(axis=1, keepdims=True)) @ U
            turned[:first] /= values
            turned[first:] = spectrum.vectors @ (inverse * (spectrum.vectors.T @ turned[first:]))
            return turned @ U.T

        return invert

    def _sum(self, function: Callable[[HessianPiece], ndarray]) -> ndarray:
        return map_reduce(function, np.add, self.pieces, self.is_sparse)
