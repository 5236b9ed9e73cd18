"""Exact least squares and ridge: the cheapest route whose estimated error is small enough."""

import math

import numpy as np
from numpy import ndarray

from jaxreg.core.twofloat import TwoFloat
from jaxreg.solvers.cholesky import STATISTICS_ERROR, rss_if_accurate, whiten_by_cholesky
from jaxreg.solvers.design import Design
from jaxreg.solvers.estimate import Estimate, Geometry, Shifted
from jaxreg.solvers.orthogonal import whiten_by_qr, whiten_past_dependence
from jaxreg.solvers.refine import polish, refine
from jaxreg.solvers.summary import read_whole, sum_squares, summarise
from jaxreg.solvers.wide import solve_wide

_CANCELLATION = 1e6  # of x·w's terms against y's spread; beyond it, predictions use two floats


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
    if has_errors and whitener.error > STATISTICS_ERROR:
        whitener = polish(design, whitener)

    B = whitener.matrix
    theta = B @ (B.T @ cross)
    rss = rss_if_accurate(design, summary, whitener, theta, ridge) if is_cholesky else None
    refined = None
    if rss is None:
        y_norms = np.sqrt(squares)
        refined, rss = refine(design, whitener, theta, y_norms, ridge, slice(p), slice(p, None))
        theta = refined.hi
    w, b = design.coefficients(refined or theta)

    floor = ridge + design.noise(whitener.norms) ** 2 if rank is None else None
    geometry = Geometry(B, theta, design.shift[:p], spread[:p], whitener.dependence, floor)
    kept = geometry if has_errors or not design.is_wide else None  # a wide B is as large as X
    shifted = None
    sizes = np.abs(design.shift[:p]) * math.sqrt(design.rows.total_weight) + whitener.norms
    if (sizes @ np.abs(theta) > _CANCELLATION * np.sqrt(spread[p:])).any():
        exact = refined or TwoFloat.of(theta)
        level = exact[0] + design.shift[p:] if lead else TwoFloat.of(0 * b)
        shifted = Shifted(design.shift[lead:p], exact[lead:], level)
    return Estimate(w, b, rank, rss, spread[p:], kept, shifted=shifted)
