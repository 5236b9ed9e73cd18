"""The route for well-conditioned columns: a Cholesky factor of the cross-products."""

import math

import numpy as np
from numpy import ndarray

from jaxreg.core.namespace import invert_upper
from jaxreg.data.arrays import EPS
from jaxreg.solvers.design import Design
from jaxreg.solvers.estimate import Dependence
from jaxreg.solvers.refine import Whitener
from jaxreg.solvers.summary import Summary, residual_squares

LARGEST_ERROR = 1e-5  # beyond this, a QR pass is cheaper than the extra refinement
STATISTICS_ERROR = 1e-10  # allowed in the variances and in the residual sum of squares

_TOLERANCE = 2e-13  # on estimated errors, which the true ones exceed by a few times at most


def whiten_by_cholesky(design: Design, gram: ndarray, ridge: ndarray) -> Whitener | None:
    """The inverse Cholesky factor, unless it is too inaccurate or a direction may be null."""
    squares = gram.diagonal()
    constant = squares == 0
    scale = (squares + ridge + constant) ** -0.5
    scaled = gram * scale
    scaled *= scale[:, None]
    scaled.flat[:: len(gram) + 1] = 1  # what adding the ridge comes to, in these units
    inverse = inverse_factor(scaled)
    if inverse is None:
        return None
    error = 4 * EPS * _sum_of_squares(inverse)
    if not error < LARGEST_ERROR:
        return None
    inverse *= scale[:, None]
    lengths = np.sqrt(squares)
    noise, dependence = design.noise(lengths), None
    if constant.any():
        inverse, (dependent,) = inverse[:, ~constant], np.nonzero(constant)
        doubt = np.abs(design.shift[dependent]) * EPS
        dependence = Dependence(dependent[:0], dependent, np.zeros((0, len(doubt))), doubt, False)
    if (noise**2 @ inverse**2).max(initial=0) >= 1:
        return None
    return Whitener(inverse, lengths, error, dependence, is_cholesky=True)


def inverse_factor(matrix: ndarray) -> ndarray | None:
    """Upper triangular B with BBᵀ = matrix⁻¹, if the matrix is positive definite."""
    try:
        return invert_upper(np.linalg.cholesky(matrix).T)
    except np.linalg.LinAlgError:
        return None


def rss_if_accurate(
    design: Design, summary: Summary, whitener: Whitener, theta: ndarray, ridge: ndarray
) -> ndarray | None:
    """The residual sum of squares, or None if θ or that sum needs extended precision.

    The estimates suppose that each cross-product is off by about eps times its columns' norms.
    """
    B, weight, lead = whitener.matrix, design.rows.total_weight, design.lead
    scaled = whitener.norms[:, None] * B
    slope_gain, b_gain = math.sqrt(_sum_of_squares(scaled @ scaled.T)), 0.0
    if lead:  # b = ȳ − x̄·w may be the small difference of large terms
        mean = design.shift[: design.inputs] + summary.gram[0] / weight
        mean[0] = 0
        b_gain = math.sqrt(_sum_of_squares(scaled @ (mean @ B)))

    rss = summary.squares - np.vecdot(theta.T, summary.cross.T + ridge * theta.T)
    slopes = whitener.norms[lead:] * theta[lead:].T
    targets = np.vecdot(slopes, slopes), summary.squares, rss, design.coefficients(theta)[1]
    is_resolved = True
    for size, square, left, b in zip(*map(ndarray.tolist, targets), strict=True):
        rounding = EPS * (math.sqrt(size) + math.sqrt(square))
        # Near a perfect fit, the sum is the small difference of two large ones.
        rss_rounding = 2 * EPS * (size + square)
        if (
            rounding * slope_gain > _TOLERANCE * math.sqrt(size)
            or rounding * b_gain > _TOLERANCE / 4 * max(abs(b), math.sqrt(abs(left) / weight))
            or rss_rounding > 1e-4 * left
        ):
            return None
        is_resolved &= rss_rounding <= STATISTICS_ERROR * left
    return rss if is_resolved else residual_squares(design, theta)


def _sum_of_squares(array: ndarray) -> float:
    flat = array.ravel("K")
    return float(flat @ flat)
