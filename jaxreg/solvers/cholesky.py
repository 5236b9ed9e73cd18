"""The route for well-conditioned columns: a Cholesky factor of the cross-products."""

import numpy as np
from numpy import ndarray

from jaxreg.core.namespace import invert_upper
from jaxreg.data.arrays import EPS
from jaxreg.solvers.design import Design
from jaxreg.solvers.estimate import Dependence
from jaxreg.solvers.refine import InverseFactor

LARGEST_ERROR = 1e-5  # beyond this, a QR pass is cheaper than the extra refinement
STATISTICS_ERROR = 1e-10  # allowed in the variances and in the residual sum of squares


def whiten_by_cholesky(design: Design, gram: ndarray, ridge: ndarray) -> InverseFactor | None:
    """The inverse Cholesky factor, unless it is too inaccurate or a direction may be null."""
    squares = gram.diagonal()
    constant = squares == 0
    scale = (squares + ridge + constant) ** -0.5
    scaled = gram * scale
    scaled *= scale[:, None]
    scaled.flat[:: len(gram) + 1] = 1  # what adding the ridge comes to, in these units
    inverse = inverse_cholesky(scaled)
    if inverse is None:
        return None
    error = 4 * EPS * float(np.vdot(inverse, inverse))
    if not error < LARGEST_ERROR:
        return None
    inverse *= scale[:, None]
    lengths = np.sqrt(squares)
    noise, dependence = design.noise(lengths), None
    if np.count_nonzero(constant):
        inverse, (dependent,) = inverse[:, ~constant], np.nonzero(constant)
        doubt = np.abs(design.shift[dependent]) * EPS
        dependence = Dependence(dependent[:0], dependent, np.zeros((0, len(doubt))), doubt, False)
    if (noise**2 @ inverse**2).max(initial=0) >= 1:
        return None
    return InverseFactor(inverse, lengths, error, dependence, is_cholesky=True)


def inverse_cholesky(matrix: ndarray) -> ndarray | None:
    """Upper triangular B with BBᵀ = matrix⁻¹, if the matrix is positive definite."""
    try:
        return invert_upper(np.linalg.cholesky(matrix).T)
    except np.linalg.LinAlgError:
        return None
