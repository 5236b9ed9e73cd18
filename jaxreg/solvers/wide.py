"""More columns than rows: solve in row space, with an n×n matrix in place of a d×d one."""

import math
from collections.abc import Callable

import numpy as np
from numpy import ndarray

from jaxreg.core.twofloat import SlicedMatrix, TwoFloat
from jaxreg.data.arrays import EPS
from jaxreg.solvers.cholesky import inverse_cholesky
from jaxreg.solvers.design import Design
from jaxreg.solvers.estimate import Estimate
from jaxreg.solvers.summary import sum_squares

_PLAIN_MAGNIFICATION = 1e3  # of rounding errors; up to here float64 residuals will do
_LARGEST_CONDITION = 1e11


def solve_wide(
    design: Design, Z: ndarray, squares: ndarray, lam: float, unit: ndarray | None, tss: ndarray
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
    kernel += lift * ones * ones.T if lead else 0
    lengths = np.sqrt(squares[:p])
    varies = lengths[lead:] > 0
    floor = (design.noise(lengths)[lead:] / unit * varies).max() ** 2 * n  # the rank rule
    kernel.flat[:: n + 1] += lam
    B = inverse_cholesky(kernel)
    if B is None:
        return None

    def solve(right: ndarray) -> ndarray:
        return B @ (B.T @ right)

    smallest = 1 / _largest_eigenvalue(solve, n)
    condition = max(_largest_eigenvalue(kernel.dot, n) / smallest, 1)
    if not (smallest > floor and condition < _LARGEST_CONDITION):
        return None

    sizes = lengths[lead:] / unit
    disparity = sizes.max() / sizes.min(where=varies, initial=np.inf)
    if min(condition, math.sqrt(condition) * disparity) < _PLAIN_MAGNIFICATION:
        plain = Z if block.weights is None else design.unweighted(block)
        exact, bits = TwoFloat(plain, np.broadcast_to(0.0, plain.shape)), 0.0
    else:
        exact, bits = design.exact(block), math.log2(condition)
    A, y = SlicedMatrix(exact[:, :p], bits), exact[:, p:]
    softness = lam / (np.ones((n, 1)) if block.weights is None else block.weights[:, None])
    towards_ones = root * solve(root[:, :lead])

    alpha, residual = TwoFloat.of(np.zeros(y.hi.shape)), y.hi
    theta = TwoFloat.of(np.zeros((p, y.hi.shape[1])))
    level, imbalance = theta[:lead], theta.hi[:lead]
    for _ in range(max(2, math.ceil(math.log(EPS) / math.log(64 * EPS * condition)))):
        step = root * solve(root * residual)
        rise = (step.sum(axis=0) + imbalance) / towards_ones.sum(axis=0)[:, None]
        alpha = alpha + (step - towards_ones @ rise)
        level = level + (rise - lift * imbalance / design.rows.total_weight)
        theta = A.transposed_times(alpha)
        imbalance = theta.hi[:lead].copy()
        theta[:lead], theta[lead:] = level, theta[lead:] * unit[:, None] ** -2
        residual = (y - A.times(theta) - alpha * softness).hi
    rss = sum_squares(root * alpha.hi * softness)
    return Estimate(*design.coefficients(theta), None if lam else n - lead, rss, tss)


def _largest_eigenvalue(times: Callable[[ndarray], ndarray], n: int) -> float:
    """An estimate from below, by a few steps of the power method."""
    vector = np.cos(np.arange(n) ** 2.0)
    for _ in range(4):
        vector = times(vector / np.linalg.norm(vector))
        vector /= (size := np.abs(vector).max())
    return float(size * np.linalg.norm(vector))
