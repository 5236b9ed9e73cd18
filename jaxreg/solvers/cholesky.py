"""The route for well-conditioned columns: a Cholesky factor of the cross-products."""

import numpy as np
from numpy import ndarray

from jaxreg.core.namespace import invert_upper
from jaxreg.data.arrays import EPS
from jaxreg.solvers.design import Design
from jaxreg.solvers.estimate import Dependence
from jaxreg.solvers.refine import Whitener
from jaxreg.solvers.summary import Summary

LARGEST_ERROR = 1e-5  # beyond this, a QR pass is cheaper than the extra refinement
_TOLERANCE = 2e-13  # on estimated errors, which the true ones exceed by a few times at most


def whiten_by_cholesky(design: Design, gram: ndarray, ridge: ndarray) -> Whitener | None:
    """The inverse Cholesky factor, unless it is too inaccurate or a direction may be null."""
    squares = gram.diagonal()
    constant = squares == 0
    scale = 1 / np.sqrt(np.where(constant, 1, squares + ridge))
    scaled = gram * scale
    scaled *= scale[:, None]
    scaled.flat[:: len(gram) + 1] = 1  # what adding the ridge comes to, in these units
    inverse = inverse_factor(scaled)
    if inverse is None:
        return None
    error = 4 * EPS * float(np.einsum("ij,ij->", inverse, inverse))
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
    return Whitener(inverse, lengths, error, dependence)


def inverse_factor(matrix: ndarray) -> ndarray | None:
    """Upper triangular B with BBᵀ = matrix⁻¹, if the matrix is positive definite."""
    try:
        return invert_upper(np.linalg.cholesky(matrix).T)
    except np.linalg.LinAlgError:
        return None


def is_accurate(
    design: Design,
    summary: Summary,
    whitener: Whitener,
    theta: ndarray,
    size: ndarray,
    rss: ndarray,
) -> bool:
    """Whether θ, of scaled length `size`, survives an error of eps in each cross-product."""
    B, weight = whitener.matrix, design.rows.total_weight
    rounding = EPS * (size + np.sqrt(summary.squares))
    scaled = whitener.norms[:, None] * B
    slopes = np.sqrt(np.abs(size**2 - design.lead * weight * theta[0] ** 2))
    if (rounding * np.linalg.norm(scaled @ scaled.T) > _TOLERANCE * slopes).any():
        return False
    if not design.lead:
        return True

    # b = ȳ − x̄·w may be the small difference of large terms.
    mean = design.shift[: design.inputs] + summary.gram[0] / weight
    mean[0] = 0
    b_error = rounding * np.linalg.norm(scaled @ (mean @ B))
    b_size = np.maximum(np.abs(design.coefficients(theta)[1]), np.sqrt(np.abs(rss) / weight))
    return bool((b_error <= _TOLERANCE / 4 * b_size).all())
