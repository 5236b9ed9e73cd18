"""Exact least squares and ridge: the cheapest route whose estimated error is small enough."""

import math
from collections.abc import Callable

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.design.basis import (
    STATISTICS_ERROR,
    whiten_by_cholesky,
    whiten_by_qr,
    whiten_past_dependence,
)
from jaxreg.design.design import Design
from jaxreg.design.refinement import InverseFactor, polish, refine
from jaxreg.design.statistics import Summary, read_whole, summarise
from jaxreg.errors import ConvergenceError
from jaxreg.linalg.extended import SlicedMatrix, TwoFloat
from jaxreg.linalg.factors import inverse_cholesky, sum_squares
from jaxreg.parallel import many_passes
from jaxreg.solvers.correction import solve_in_float64
from jaxreg.solvers.problem import CovarianceFactor, Estimate, ShiftedModel

_CANCELLATION = 1e6  # of x·w's terms against y's spread; beyond it, predictions use two floats


def solve_direct(
    design: Design, lam: float, unit: ndarray | None, summary: Summary | None = None
) -> Estimate:
    """Minimise the weighted mean of ½r² plus λ/2·‖unit∘w‖². A `summary` spares the first pass."""
    try:
        with many_passes(len(design.rows.blocks), design.inputs):
            estimate = _solve(design, lam, unit, summary)
        if design.suffices_for(estimate):
            return estimate
    except ConvergenceError:
        if design.rows.is_local:
            raise
    why = "the columns are so close to dependent that an accurate answer takes another pass"
    return _solve(design.in_full(why), lam, unit, summary)


def _solve(design: Design, lam: float, unit: ndarray | None, summary: Summary | None) -> Estimate:
    p, ridge = design.inputs, design.ridge(lam * design.rows.total_weight, unit)
    if design.is_wide:
        Z, squares = read_whole(design)
        spread = design.about_mean(squares, Z[:, 0] @ Z)
        if estimate := solve_wide(design, Z, squares, lam, unit, spread[p:]):
            return estimate
        inverse_factor = whiten(design, None, ridge, unit)
        inverse_factor, theta = _start(design, inverse_factor, Z[:, :p].T @ Z[:, p:], lam)
    else:
        summary = summary or summarise(design)
        squares, sums = summary.moments
        spread = design.about_mean(squares, sums)
        inverse_factor = whiten(design, summary, ridge, unit)
        inverse_factor, theta = _start(design, inverse_factor, summary.cross, lam)
        # Uncentring a polynomial mixes its coefficients, so the small ones need every digit too.
        is_plain = not design.rows.terms.is_centred
        if is_plain and (found := solve_in_float64(design, summary, inverse_factor, theta, ridge)):
            return _estimate(design, inverse_factor, *found, spread, ridge)

    y_norms = np.sqrt(squares[p:])
    refined, rss = refine(design, inverse_factor, theta, y_norms, ridge, slice(p), slice(p, None))
    return _estimate(design, inverse_factor, refined, rss, spread, ridge)


def whiten(
    design: Design, summary: Summary | None, ridge: ndarray, unit: ndarray | None
) -> InverseFactor:
    """A inverse factor by the cheapest route that is accurate enough."""
    quick = summary and (
        whiten_by_cholesky(design, summary.gram, ridge)
        or whiten_past_dependence(design, summary, ridge, unit)
    )
    return quick or whiten_by_qr(design, ridge, unit)


def _start(
    design: Design, inverse_factor: InverseFactor, cross: ndarray, lam: float
) -> tuple[InverseFactor, ndarray]:
    """A inverse factor that is good enough for any standard errors, and the first θ."""
    has_errors = not lam and inverse_factor.matrix.shape[1] < design.rows.n_obs
    if has_errors and inverse_factor.error > STATISTICS_ERROR:
        inverse_factor = polish(design, inverse_factor)
    return inverse_factor, inverse_factor.matrix @ (inverse_factor.matrix.T @ cross)


def _estimate(
    design: Design,
    inverse_factor: InverseFactor,
    solution: ndarray | TwoFloat,
    rss: ndarray,
    spread: ndarray,
    ridge: ndarray,
) -> Estimate:
    lead, p, B, is_ridge = design.lead, design.inputs, inverse_factor.matrix, ridge[-1] > 0
    theta = solution if isinstance(solution, ndarray) else solution.hi
    w, b = design.coefficients(solution)

    rank, floor, covariance_factor = B.shape[1] - lead, None, None
    if is_ridge and inverse_factor.is_cholesky:  # which then succeeds whatever the rank of X
        rank, floor = None, ridge + design.noise(inverse_factor.norms) ** 2
    # A wide B is as large as X, so it is kept only for standard errors.
    if not design.is_wide or (not is_ridge and B.shape[1] < design.rows.n_obs):
        covariance_factor = CovarianceFactor(
            B, theta, design.shift[:p], spread[:p], inverse_factor.dependence, floor
        )

    shifted = shifted_model(design, solution, inverse_factor.norms, np.sqrt(spread[p:]))
    return Estimate(w, b, rank, rss, spread[p:], covariance_factor, shifted=shifted)


def shifted_model(
    design: Design, solution: ndarray | TwoFloat, norms: ndarray, spread: ndarray
) -> ShiftedModel | None:
    """The model in two floats, if the terms of x·w + b dwarf the `spread` of what they predict."""
    lead, p = design.lead, design.inputs
    theta = solution if isinstance(solution, ndarray) else solution.hi
    sizes = np.abs(design.shift[:p]) * math.sqrt(design.rows.total_weight) + norms
    if not (design.rows.terms.is_centred or any(sizes @ np.abs(theta) > _CANCELLATION * spread)):
        return None
    exact = TwoFloat.of(solution) if isinstance(solution, ndarray) else solution
    level = exact[0] + design.shift[p:] if lead else TwoFloat.of(0 * design.shift[p:])
    return ShiftedModel(design.shift[lead:p], exact[lead:], level)


# More columns than rows: solve in row space, with an n×n matrix in place of a d×d one.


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
