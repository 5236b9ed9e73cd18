"""More columns than rows: solve in row space, with an n×n matrix in place of a d×d one."""

import math

import numpy as np
from numpy import ndarray
from scipy.linalg import cho_solve, lapack

from jaxreg.core.twofloat import Sliced, TwoFloat
from jaxreg.data.arrays import EPS
from jaxreg.solvers.design import Design
from jaxreg.solvers.estimate import Estimate
from jaxreg.solvers.summary import sum_squares

_PLAIN_MAGNIFICATION = 1e3  # of rounding errors; up to here float64 residuals will do
_LARGEST_CONDITION = 1e11


def solve_wide(
    design: Design, Z: ndarray, lam: float, unit: ndarray | None, tss: ndarray
) -> Estimate | None:
    """w = Xᵀα, where (XXᵀ + λI)α = y − b and Σα = 0. None if that is too ill-conditioned."""
    block, lead, p = design.rows.whole(), design.lead, design.inputs
    X, n, lam = Z[:, lead:p], len(Z), lam * design.rows.total_weight
    X, unit = (X, np.ones(p - lead)) if unit is None else (X / unit, unit)
    root = np.ones((n, 1)) if block.weights is None else np.sqrt(block.weights)[:, None]
    ones = root[:, :lead] / math.sqrt(design.rows.total_weight)

    kernel = X @ X.T
    # Centred rows leave the kernel singular along the ones, where Σα = 0 lets us lift it.
    lift = kernel.trace() / n
    kernel += lift * ones @ ones.T
    lengths = np.sqrt(sum_squares(Z[:, :p]))
    varies = lengths[lead:] > 0
    floor = (design.noise(lengths)[lead:] / unit * varies).max() ** 2 * n  # the rank rule
    upper, condition = _factor(kernel, lam, floor)
    if upper is None:
        return None
    rank = n - lead if not lam or _factor(kernel, 0.0, floor)[0] is not None else None

    sizes = lengths[lead:] / unit
    disparity = sizes.max() / sizes.min(where=varies, initial=np.inf)
    if min(condition, math.sqrt(condition) * disparity) < _PLAIN_MAGNIFICATION:
        plain = Z if block.weights is None else design.unweighted(block)
        exact, bits = TwoFloat(plain, np.broadcast_to(0.0, plain.shape)), 0.0
    else:
        exact, bits = design.exact(block), math.log2(condition)
    A, y = Sliced(exact[:, :p], bits), exact[:, p:]
    softness = lam / (np.ones((n, 1)) if block.weights is None else block.weights[:, None])
    towards_ones = root * cho_solve((upper, False), root[:, :lead], check_finite=False)

    alpha, residual = TwoFloat.of(np.zeros(y.hi.shape)), y.hi
    theta = TwoFloat.of(np.zeros((p, y.hi.shape[1])))
    level, imbalance = theta[:lead], theta.hi[:lead]
    for _ in range(max(2, math.ceil(math.log(EPS) / math.log(8 * EPS * condition)))):
        step = root * cho_solve((upper, False), root * residual, check_finite=False)
        rise = (step.sum(axis=0) + imbalance) / towards_ones.sum(axis=0)[:, None]
        alpha = alpha + (step - towards_ones @ rise)
        level = level + (rise - lift * imbalance / design.rows.total_weight)
        theta = A.transposed_times(alpha)
        imbalance = theta.hi[:lead].copy()
        theta[:lead], theta[lead:] = level, theta[lead:] * unit[:, None] ** -2
        residual = (y - A.times(theta) - alpha * softness).hi
    rss = sum_squares(root * alpha.hi * softness)
    return Estimate(*design.coefficients(theta), rank, rss, tss)


def _factor(kernel: ndarray, lam: float, floor: float) -> tuple[ndarray | None, float]:
    """The Cholesky factor of kernel + λI, if its eigenvalues clear `floor`, and its condition."""
    matrix = kernel.copy()
    matrix.flat[:: len(matrix) + 1] += lam
    size = lapack.dlange("1", matrix.T)
    upper, failed = lapack.dpotrf(matrix.T, overwrite_a=True)
    smallest = 0.0 if failed else lapack.dpocon(upper, size)[0] * size
    if smallest <= max(floor, size / _LARGEST_CONDITION):
        return None, math.inf
    return upper, size / smallest
