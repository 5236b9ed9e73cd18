"""Exact least squares and ridge: the cheapest route whose estimated error is small enough."""

import numpy as np
from numpy import ndarray

from jaxreg.core.factor import norms
from jaxreg.data.arrays import EPS
from jaxreg.solvers.cholesky import is_accurate, whiten_by_cholesky
from jaxreg.solvers.design import Design
from jaxreg.solvers.estimate import Estimate, Geometry
from jaxreg.solvers.orthogonal import whiten_by_qr, whiten_past_dependence
from jaxreg.solvers.refine import Whitener, polish, refine
from jaxreg.solvers.summary import Summary, read_whole, residual_squares, sum_squares, summarise
from jaxreg.solvers.wide import solve_wide

_STATISTICS_ERROR = 1e-10  # allowed in the variances and in the residual sum of squares


def solve_direct(design: Design, lam: float, unit: ndarray | None) -> Estimate:
    """Minimise the weighted mean of ½r² plus λ/2·‖unit∘w‖²."""
    lead, p = design.lead, design.inputs
    ridge = design.ridge(lam * design.rows.total_weight, unit)

    if design.is_wide:
        Z = read_whole(design)
        spread = design.about_mean(sum_squares(Z), Z[:, 0] @ Z)
        if estimate := solve_wide(design, Z, lam, unit, spread[p:]):
            return estimate
        whitener, cross, squares = None, Z[:, :p].T @ Z[:, p:], sum_squares(Z[:, p:])
    else:
        summary = summarise(design)
        gram, cross, squares = summary
        spread = design.about_mean(
            np.concatenate([gram.diagonal(), squares]), np.concatenate([gram[0], cross[0]])
        )
        whitener = whiten_by_cholesky(design, gram, ridge)

    is_cholesky = whitener is not None
    if whitener is None and not design.is_wide:
        whitener = whiten_past_dependence(design, summary, ridge, unit)
    whitener = whitener or whiten_by_qr(design, ridge, unit)
    # A ridge lets Cholesky succeed whatever the rank of X.
    rank = None if lam and is_cholesky else whitener.matrix.shape[1] - lead
    has_errors = not lam and whitener.matrix.shape[1] < design.rows.n_obs
    if has_errors and whitener.error > _STATISTICS_ERROR:
        whitener = polish(design, whitener)

    B = whitener.matrix
    theta = B @ (B.T @ cross)
    rss = _rss_if_accurate(design, summary, whitener, theta, ridge) if is_cholesky else None
    if rss is None:
        refined, rss = refine(
            design, whitener, theta, squares**0.5, ridge, slice(p), slice(p, None)
        )
        (w, b), theta = design.coefficients(refined), refined.hi
    else:
        w, b = design.coefficients(theta)

    floor = ridge + design.noise(whitener.norms) ** 2 if rank is None else None
    geometry = Geometry(B, theta, design.shift[:p], spread[:p], whitener.dependence, floor)
    return Estimate(
        w, b, rank, rss, spread[p:], geometry if has_errors or not design.is_wide else None
    )


def _rss_if_accurate(
    design: Design, summary: Summary, whitener: Whitener, theta: ndarray, ridge: ndarray
) -> ndarray | None:
    """The residual sum of squares, or None if θ or that sum needs extended precision."""
    rss = summary.squares - (theta * (summary.cross + ridge[:, None] * theta)).sum(axis=0)
    size = norms(whitener.norms[:, None] * theta)
    if not is_accurate(design, summary, whitener, theta, size, rss):
        return None
    # Near a perfect fit, the sum is the small difference of two large ones.
    rounding = 2 * EPS * (size**2 + summary.squares)
    if (rounding <= _STATISTICS_ERROR * rss).all():
        return rss
    return residual_squares(design, theta) if (rounding <= 1e-4 * rss).all() else None
