"""Changes of basis: one that makes the columns orthonormal, and those that solvers step in."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.design.dependence import factor_by_qr, factor_past_dependence
from jaxreg.design.design import Design
from jaxreg.linalg.factors import (
    LARGEST_ERROR,
    Dependence,
    InverseFactor,
    arithmetic_eps,
    inverse_cholesky,
    invert_upper,
    norms,
)
from jaxreg.model.penalties import PenaltyWeights

_PLAIN_CONDITION = 1e3  # up to here, unpenalised columns need no orthogonalising
_KERNEL_CONDITION = 1e3  # up to here, a kernel's rounding leaves an answer its 13 digits
_UNSCALED = np.ones((1, 1))


def find_inverse_factor(design: Design, ridge: ndarray, scale: ndarray | None) -> InverseFactor:
    """Return an inverse factor of the Gram matrix plus a ridge, by the cheapest accurate route."""
    factor = None
    if not design.is_wide:
        factor = factor_by_cholesky(design, ridge) or factor_past_dependence(design, ridge, scale)
    return factor or factor_by_qr(design, ridge, scale)


def factor_by_cholesky(design: Design, ridge: ndarray) -> InverseFactor | None:
    """Return the inverse Cholesky factor, unless it is inaccurate or a direction may be null."""
    gram = design.statistics().gram
    squares = gram.diagonal()
    is_constant = squares == 0
    scale = (squares + ridge + is_constant) ** -0.5
    scaled = gram * scale
    scaled *= scale[:, None]
    scaled.flat[:: len(gram) + 1] = 1  # what adding the ridge comes to, in these units
    inverse = inverse_cholesky(scaled)
    if inverse is None:
        return None
    error = 4 * EPS * design.gram_rounding * float(np.vdot(inverse, inverse))
    if not error < LARGEST_ERROR:
        return None
    inverse *= scale[:, None]

    dependence = None
    if np.count_nonzero(is_constant):
        inverse = inverse[:, ~is_constant]
        (constant,) = np.nonzero(is_constant)
        tolerance = np.abs(design.shift[constant]) * EPS
        no_mix = np.zeros((0, len(constant)))
        dependence = Dependence(constant[:0], constant, no_mix, tolerance, False)
    column_norms = np.sqrt(squares)
    if np.count_nonzero(np.square(design.noise(column_norms)) @ np.square(inverse) >= 1):
        return None
    return InverseFactor(inverse, column_norms, error, dependence, is_cholesky=True)


class RowMix(NamedTuple):
    """The matrix of a row-space basis, as factors. It would be as large as X, and slow to form."""

    rows: ndarray  # of the terms, each times the root of its weight
    shares: ndarray  # each term's inverse ridge, as a share of the least
    to_mix: ndarray  # from the terms' coordinates to each row's part in w
    means: ndarray  # of the coordinates' columns, for the intercept to take off; no row without one
    terms: ndarray  # the unweighted rows in the basis, without the column of ones

    def __matmul__(self, phi: ndarray) -> ndarray:
        intercept, others = np.split(phi, [len(self.means)])
        w = self.shares[:, None] * (self.rows.T @ (self.to_mix @ others))
        return np.vstack([intercept - self.means @ others, w])


class NullSpace(NamedTuple):
    """The directions in which θ changes no prediction."""

    vectors: ndarray  # (parameters, dependent columns)
    coordinates: ndarray  # turns θ into the mix of those that comes closest to its scaled terms

    @staticmethod
    def of(design: Design, dependence: Dependence) -> "NullSpace":
        vectors = np.zeros((design.n_params, len(dependence.dependent)))
        vectors[dependence.independent] = -dependence.mix
        vectors[dependence.dependent] = np.eye(len(dependence.dependent))
        units = np.zeros(design.n_params)
        design.term_part(units)[:] = 1.0 if design.scale is None else design.scale
        Q, R = np.linalg.qr(units[:, None] * vectors)
        return NullSpace(vectors, invert_upper(R) @ Q.T * units)

    def remove_from(self, theta: ndarray) -> ndarray:
        """Return the θ with the same predictions whose scaled terms are smallest."""
        return theta - self.vectors @ (self.coordinates @ theta)


class Basis(NamedTuple):
    """Coordinates φ for a design's parameters θ: θ = matrix @ φ, or with no matrix φ / scale.

    The intercept is always a coordinate of its own.
    """

    design: Design
    penalty: PenaltyWeights  # on φ
    matrix: ndarray | RowMix | None = None
    scale: ndarray = _UNSCALED  # (parameters, 1)
    rank: int | None = None  # of the terms, if choosing the basis has shown it
    dependence: Dependence | None = None
    null_space: NullSpace | None = None  # if φ is θ with the dependent columns pinned at zero

    def theta(self, phi: ndarray) -> ndarray:
        if self.matrix is not None:
            return self.matrix @ phi
        return phi / self.scale if self.null_space is None else self.null_space.remove_from(phi)

    def coefficients(self, phi: ndarray) -> tuple[ndarray, ndarray]:
        """Return the user's w and b, for one φ or for a stack of them."""
        return self.design.coefficients(self.theta(phi))

    def coordinates(self, w: ndarray, b: ndarray) -> ndarray:
        """Return the φ of these coefficients, in a scaled basis."""
        return self.design.parameters(w, b) * self.scale

    def rows(self, Z: ndarray, shift: ndarray) -> ndarray:
        """Return rows of Z, or of its factor, in a scaled basis. They are now under `shift`."""
        Z = Z + Z[:, :1] * (shift - self.design.shift)
        if self.scale is not _UNSCALED:
            Z[:, : len(self.scale)] /= self.scale.T
        return Z


def newton_basis(design: Design, penalty: PenaltyWeights, may_pin: bool = False) -> Basis:
    """Choose the basis for Newton's method and the interior-point method.

    Unpenalised columns are made orthonormal if they are ill-conditioned, and a wide ridge is solved
    in row space. Any other penalty needs the design's own coordinates. `may_pin` lets sparse
    columns stay sparse though some depend on the others, by holding those at zero.
    """
    if not design.has_statistics:  # a large sparse problem
        return Basis(design, penalty)
    has_ridge = penalty.l2.any()
    if not penalty.is_smooth or (has_ridge and not design.is_wide):
        return Basis(design, penalty)
    if has_ridge:
        return _kernel_basis(design, penalty) or _row_space_basis(design, penalty)
    # The factor spans the solution of smallest norm, so no step leaves that space.
    factor = find_inverse_factor(design, penalty.l2, design.scale)
    size, first = factor.matrix.shape[1], design.first_term
    if size == design.n_params and factor.condition < _PLAIN_CONDITION:
        return Basis(design, penalty, rank=size - first)
    is_sparse = may_pin and design.dataset.stored_per_row and not design.is_wide
    if is_sparse and factor.dependence and factor.condition < _PLAIN_CONDITION:
        null_space = NullSpace.of(design, factor.dependence)
        return Basis(design, penalty, None, _UNSCALED, size - first, factor.dependence, null_space)
    matrix = factor.matrix * math.sqrt(design.dataset.total_weight)
    matrix[:first, :first] = 1
    no_penalty = penalty.take(slice(size))
    return Basis(design, no_penalty, matrix, rank=size - first, dependence=factor.dependence)


def users_basis(design: Design, penalty: PenaltyWeights) -> Basis:
    """Return the coordinates of the columns as they were given, or under the user's scaling."""
    shift = np.zeros(len(design.shift))
    if design.scaling is None:
        return Basis(design.with_shift(shift), penalty)
    scale = np.ones(design.n_params)
    design.term_part(shift)[:] = design.scaling.centre
    design.term_part(scale)[:] = design.scaling.unit
    return _scaled_basis(design.with_shift(shift), penalty, scale)


def standard_basis(design: Design, penalty: PenaltyWeights, Z: ndarray) -> tuple[Basis, ndarray]:
    """Centre the columns, and scale them so that the Hessian of ridge has a diagonal of ones.

    Z is equally weighted rows with the design's mean cross-products. It is returned in the new
    basis, with zeros for any column that varies by rounding alone.
    """
    p = design.n_params
    mean = Z[:, 0] @ Z / len(Z) * design.has_intercept
    mean[0] = 0
    Z = Z - Z[:, :1] * mean
    spread = norms(Z[:, :p]) / math.sqrt(len(Z))
    lengths = spread * math.sqrt(design.dataset.total_weight)
    varies = (lengths > design.noise(lengths)) & (lengths > 0)
    curvature = spread**2 * varies + penalty.l2
    scale = np.sqrt(np.where(curvature > 0, curvature, 1))
    if penalty.proximal is not None:  # whose prox takes one rate, in its own units
        design.term_part(scale)[:] = penalty.proximal.units
    design.intercept_part(scale)[:] = 1
    Z[:, :p] *= varies
    Z[:, :p] /= scale
    return _scaled_basis(design.with_shift(design.shift + mean), penalty, scale), Z


def _scaled_basis(design: Design, penalty: PenaltyWeights, scale: ndarray) -> Basis:
    scaled = PenaltyWeights(penalty.l1 / scale, penalty.l2 / scale**2, *penalty[2:])
    return Basis(design, scaled, scale=scale[:, None])


def _kernel_basis(design: Design, penalty: PenaltyWeights) -> Basis | None:
    """A ridge solution is a mix of the rows, so n coordinates do for all the penalised columns.

    They are the eigenvectors of the kernel XXᵀ. Return None if that is ill-conditioned.
    """
    first, l2 = design.first_term, penalty.l2
    if not l2[first:].all():
        return None
    ones, rows, _ = np.hsplit(design.statistics().R, [first, design.n_params])
    lam, total = l2.max(), design.dataset.total_weight
    shares = lam / l2[first:]
    X = rows if shares.max() == 1 else rows * np.sqrt(shares)
    kernel = X @ X.T
    mixes = _possible_mixes(ones)
    values, vectors = np.linalg.eigh(mixes.T @ kernel @ mixes)
    largest = values[-1] + (ones.T @ kernel @ ones).sum() / total
    if len(X) == 1 or not largest < _KERNEL_CONDITION * values[0]:
        return None
    vectors = mixes @ vectors
    to_mix = vectors * (math.sqrt(total) / values)
    means = ones.T @ kernel @ to_mix / total

    dataset = design.dataset.in_memory()
    weights = np.ones(len(X)) if dataset.weights is None else dataset.weights[dataset.is_used]
    terms = vectors * np.sqrt(total / weights.astype(np.float64))[:, None]
    own_l2 = np.append(np.zeros(first), lam * total / values)
    own_penalty = PenaltyWeights(0 * own_l2, own_l2, np.zeros(len(own_l2), bool))
    return Basis(design, own_penalty, RowMix(rows, shares, to_mix, means, terms))


def _possible_mixes(ones: ndarray) -> ndarray:
    """Return an orthonormal basis of the mixes of rows, given the weighted column of ones or none.

    With an intercept, the rows' parts in a solution add up to zero. Any other mix would be a
    direction that only the ridge decides, and a faint ridge decides it with few digits.
    """
    if not ones.shape[1] or len(ones) == 1:
        return np.eye(len(ones))
    return np.linalg.qr(ones, mode="complete")[0][:, 1:]


def _independent_mixes(columns: ndarray, mixes: ndarray) -> ndarray:
    """Return the linear combinations `mixes` of X's rows, without those that cancel to zero.

    A row less its own copy is one. Only rounding is left of it, and a faint ridge would let w
    stray in that direction.
    """
    mixed = columns @ mixes
    lengths = np.sqrt(np.vecdot(columns, columns))
    R = np.linalg.qr(mixed / np.where(lengths > 0, lengths, 1)[:, None], mode="r")
    _, singular, V = np.linalg.svd(R, full_matrices=False)
    is_kept = singular >= arithmetic_eps(len(R), R.dtype) * singular[0]
    return mixed if is_kept.all() else mixed @ V[is_kept].T


def _row_space_basis(design: Design, penalty: PenaltyWeights) -> Basis:
    """Return such coordinates for any rows, by a QR factorisation, which is slower."""
    columns = design.statistics().mean_columns()
    (penalised,) = np.nonzero(penalty.penalised)
    (free,) = np.nonzero(~penalty.penalised)
    root = np.sqrt(penalty.l2[penalised, None])
    mixes = _possible_mixes(design.intercept_part(columns).T)
    scaled = _independent_mixes(columns[penalised], mixes) / root
    order = np.argsort(-np.vecdot(scaled, scaled))  # largest first, which keeps QR accurate for all
    matrix = np.zeros((len(columns), len(free) + min(scaled.shape)))
    matrix[free, np.arange(len(free))] = 1
    matrix[penalised[order], len(free) :] = np.linalg.qr(scaled[order])[0] / root[order]

    spread = np.linalg.norm(columns.T @ matrix, axis=0)
    spread = np.where(spread > 0, spread, 1)
    # A direction that the rows hardly reach keeps a scale at which its ridge is moderate.
    mixed = spread[len(free) :]
    mixed[:] = np.maximum(mixed, 1e-8 * mixed.max())
    l2 = np.append(np.zeros(len(free)), mixed**-2)
    return Basis(design, PenaltyWeights(0 * l2, l2, np.zeros(len(l2), bool)), matrix / spread)
