"""Exact least squares and ridge: the cheapest route whose estimated error is small enough."""

import math
from collections.abc import Callable

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.design.basis import find_inverse_factor
from jaxreg.design.design import Design
from jaxreg.design.exact_gram import find_exact_gram
from jaxreg.design.refinement import polish, refine
from jaxreg.errors import ConvergenceError
from jaxreg.linalg.extended import SlicedMatrix, TwoFloat
from jaxreg.linalg.factors import inverse_cholesky, sum_squares
from jaxreg.parallel import many_passes
from jaxreg.solvers.correction import STATISTICS_ERROR, solve_in_float64
from jaxreg.solvers.problem import CovarianceFactor, Estimate, ShiftedModel

_PLAIN_MAGNIFICATION = 1e3  # of rounding errors in row space; up to here float64 residuals will do
_LARGEST_KERNEL_CONDITION = 1e11
_SMALL_EXACT_GRAM = 1000  # columns; a larger one is made only if float64 proves too rough


def solve_least_squares(design: Design, l2: ndarray) -> Estimate:
    """Minimise the weighted mean of ½r² plus ½Σ l2·θ². l2 is positive for every term, or none."""
    try:
        with many_passes(design.dataset.n_chunks, design.n_params):
            estimate = _solve(design, l2)
        factor = estimate.covariance_factor
        if factor is None or design.is_accurate(factor.theta, factor.inverse_factor, estimate.rss):
            return estimate
    except ConvergenceError:
        if design.dataset.is_in_memory:
            raise
    # A stream's first pass has not kept enough digits.
    reason = "the columns are so close to dependent that an accurate answer takes another pass"
    return _solve(design.rereading(reason), l2)


def _solve(design: Design, l2: ndarray) -> Estimate:
    p, n_obs = design.n_params, design.dataset.n_obs
    exact = None
    if not design.has_statistics and p <= _SMALL_EXACT_GRAM:
        exact = find_exact_gram(design)  # where there is one, no other pass is needed
    statistics = design.statistics()
    lam = float(l2[l2.argmax()])
    ridge = l2 * design.dataset.total_weight
    scale = design.scale  # of the norm that the solution is to be smallest in
    if lam:
        shares = design.term_part(l2) / lam
        scale = None if shares.min() == 1 else np.sqrt(shares)
    if design.is_wide and (estimate := _solve_in_row_space(design, lam, scale)):
        return estimate

    factor = find_inverse_factor(design, ridge, scale)
    has_errors = not lam and factor.matrix.shape[1] < n_obs
    if has_errors and factor.error > STATISTICS_ERROR:
        factor = polish(design, factor)
    B = factor.matrix
    start = B @ (B.T @ statistics.cross)

    # Uncentring a polynomial mixes its coefficients, so the small ones need every digit too.
    found = None
    needs_no_pass = exact and exact.allows(factor.condition**2)
    if not (design.is_wide or design.dataset.schema.is_centred or needs_no_pass):
        found = solve_in_float64(design, factor, start, ridge)
    if found is None:
        y_norms = np.sqrt(statistics.squares[p:])
        found = refine(design, factor, start, ridge, slice(p), slice(p, None), y_norms)
    solution, rss = found

    squares = statistics.centred_squares()
    rank: int | None = B.shape[1] - design.has_intercept
    floor = None
    if lam and factor.is_cholesky:  # which then succeeds whatever the rank of X
        rank = None
        floor = ridge + design.noise(factor.norms) ** 2
    covariance = None
    if has_errors or not design.is_wide:  # a wide B is as large as X, so keep it only if needed
        theta = solution if isinstance(solution, ndarray) else solution.hi
        shift = design.shift[:p]
        covariance = CovarianceFactor(B, theta, shift, squares[:p], factor.dependence, floor)
    shifted = ShiftedModel.if_needed(design, solution, factor.norms, np.sqrt(squares[p:]))
    w, b = design.coefficients(solution)
    return Estimate(w, b, rank, rss, squares[p:], covariance, shifted_model=shifted)


def _solve_in_row_space(design: Design, lam: float, scale: ndarray | None) -> Estimate | None:
    """Solve a wide problem with an n×n matrix, or return None if that is too ill-conditioned.

    The answer is w = Xᵀα, where (XXᵀ + λI)α = y − b, and with an intercept Σα = 0.
    """
    statistics, total = design.statistics(), design.dataset.total_weight
    p, n = design.n_params, design.dataset.n_obs
    ridge = lam * total
    X = design.term_part(statistics.R.T).T
    if scale is None:
        scale = np.ones(X.shape[1])
    else:
        X = X / scale
    root_ones = design.intercept_part(statistics.R.T).T  # has no column if there is no intercept

    kernel = X @ X.T
    # Centred rows leave the kernel singular along the ones, where Σα = 0 lets us add to it.
    added = kernel.trace() / n / total
    if design.has_intercept:
        kernel += added * root_ones * root_ones.T
    kernel.flat[:: n + 1] += ridge
    B = inverse_cholesky(kernel)
    if B is None:
        return None

    def solve(right: ndarray) -> ndarray:
        return B @ (B.T @ right)

    lengths = np.sqrt(statistics.squares[:p])
    sizes = design.term_part(lengths) / scale
    varies = sizes > 0
    noise = design.term_part(design.noise(lengths)) / scale * varies
    smallest = 1 / _largest_eigenvalue(solve, n)
    condition = max(_largest_eigenvalue(kernel.dot, n) / smallest, 1)
    if not (smallest > noise.max() ** 2 * n and condition < _LARGEST_KERNEL_CONDITION):
        return None

    chunk = design.dataset.in_memory().whole()
    disparity = sizes.max() / sizes.min(where=varies, initial=np.inf)
    if min(condition, math.sqrt(condition) * disparity) < _PLAIN_MAGNIFICATION:
        plain = statistics.R if chunk.weights is None else design.dense(chunk)
        Z = TwoFloat(plain, np.broadcast_to(0.0, plain.shape))
        A = SlicedMatrix(Z[:, :p], 0.0)
    else:
        Z = design.exact(chunk)
        A = SlicedMatrix(Z[:, :p], math.log2(condition))

    # Iterative refinement of α and the intercept together.
    y = Z[:, p:]
    weights = chunk.weights_or_ones()[:, None]
    root = np.sqrt(weights)
    row_ridge = ridge / weights
    along_ones = root * solve(root_ones)
    alpha = TwoFloat.of(np.zeros(y.hi.shape))
    theta = TwoFloat.of(np.zeros((p, design.n_targets)))
    level = design.intercept_part(theta)
    alpha_sum = level.hi
    residual = y.hi
    for _ in range(max(2, math.ceil(math.log(EPS) / math.log(64 * EPS * condition)))):
        step = root * solve(root * residual)
        rise = (step.sum(axis=0) + alpha_sum) / along_ones.sum(axis=0)[:, None]
        alpha = alpha + (step - along_ones @ rise)
        level = level + (rise - added * alpha_sum)
        theta = A.rmatvec(alpha)
        alpha_sum = design.intercept_part(theta.hi).copy()
        design.intercept_part(theta)[:] = level
        design.term_part(theta)[:] = design.term_part(theta) * scale[:, None] ** -2
        residual = (y - A.matvec(theta) - alpha * row_ridge).hi

    w, b = design.coefficients(theta)
    rank = None if lam else n - design.has_intercept
    rss = sum_squares(root * alpha.hi * row_ridge)
    return Estimate(w, b, rank, rss, statistics.centred_squares()[p:])


def _largest_eigenvalue(times: Callable[[ndarray], ndarray], n: int) -> float:
    """Return an estimate from below, by a few steps of the power method."""
    vector = np.cos(np.arange(n) ** 2.0)
    for _ in range(4):
        vector = times(vector / np.linalg.norm(vector))
        size = np.abs(vector).max()
        vector /= size
    return float(size * np.linalg.norm(vector))
