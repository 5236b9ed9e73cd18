"""Exact least squares and ridge: the cheapest route whose estimated error is small enough."""

import numpy as np
from numpy import ndarray
from scipy.linalg import lapack

from jaxreg.core.factor import norms
from jaxreg.data.arrays import EPS
from jaxreg.solvers.design import Design, Estimate
from jaxreg.solvers.orthogonal import whiten_by_qr
from jaxreg.solvers.refine import Whitener, refine
from jaxreg.solvers.summary import Summary, read_whole, summarise
from jaxreg.solvers.wide import solve_wide

_CHOLESKY_ERROR = 1e-5  # beyond this, a QR pass is cheaper than the extra refinement
_TOLERANCE = 2e-13  # on estimated errors, which the true ones exceed by a few times at most


def solve_direct(design: Design, lam: float) -> Estimate:
    """Minimise the weighted mean of ½r² plus λ/2·‖w‖²."""
    p = design.inputs
    ridge = np.full(p, lam * design.rows.total_weight)
    ridge[: design.lead] = 0

    rank: int | None
    if design.is_wide:
        Z = read_whole(design)
        if estimate := solve_wide(design, Z, ridge):
            return estimate
        whitener, rank = whiten_by_qr(design, ridge)
        theta = whitener.matrix @ (whitener.matrix.T @ (Z[:, :p].T @ Z[:, p:]))
        y_norms = norms(Z[:, p:])
    else:
        summary = summarise(design)
        cholesky = _whiten_by_cholesky(design, summary.gram, ridge)
        if cholesky is None:
            whitener, rank = whiten_by_qr(design, ridge)
        else:
            whitener, rank = cholesky, plain_rank(design, summary.gram, None if lam else cholesky)
        theta = whitener.matrix @ (whitener.matrix.T @ summary.cross)
        if cholesky is not None and _is_accurate(design, summary, whitener, theta):
            return Estimate(*design.coefficients(theta), rank)
        y_norms = np.sqrt(summary.squares)

    refined, _ = refine(design, whitener, theta, y_norms, ridge, slice(p), slice(p, None))
    return Estimate(*design.coefficients(refined), rank)


def plain_rank(design: Design, gram: ndarray, whitener: Whitener | None = None) -> int | None:
    """The rank of X if the cross-products settle it, given their whitener where there is one."""
    whitener = whitener or _whiten_by_cholesky(design, gram, np.zeros(len(gram)))
    return None if whitener is None else int(np.count_nonzero(gram.diagonal())) - design.lead


def _whiten_by_cholesky(design: Design, gram: ndarray, ridge: ndarray) -> Whitener | None:
    """The inverse Cholesky factor, unless it is too inaccurate or a direction may be null."""
    squares = gram.diagonal()
    constant = squares == 0
    scale = 1 / np.sqrt(np.where(constant, 1, squares + ridge))
    scaled = gram * scale
    scaled *= scale[:, None]
    scaled.flat[:: len(gram) + 1] = 1  # what adding the ridge comes to, in these units
    upper, failed = lapack.dpotrf(scaled.T, overwrite_a=True)
    if failed:
        return None
    inverse, _ = lapack.dtrtri(upper, overwrite_c=True)
    error = 4 * EPS * float(np.einsum("ij,ij->", inverse, inverse))
    if not error < _CHOLESKY_ERROR:
        return None
    inverse *= np.where(constant, 0, scale)[:, None]
    lengths = np.sqrt(squares)
    if (design.noise(lengths) ** 2 @ inverse**2).max() >= 1:
        return None
    return Whitener(inverse, lengths, error)


def _is_accurate(design: Design, summary: Summary, whitener: Whitener, theta: ndarray) -> bool:
    """Whether θ survives the rounding of the cross-products, each by about eps of its norms."""
    lead, weight = design.lead, design.rows.total_weight
    B, scale = whitener.matrix, whitener.norms
    size = norms(scale[lead:, None] * theta[lead:])
    rounding = EPS * (size + np.sqrt(summary.squares))
    scaled = scale[:, None] * B
    if (rounding * np.linalg.norm(scaled @ scaled.T) > _TOLERANCE * size).any():
        return False
    if not lead:
        return True

    # b = ȳ − x̄·w may be the small difference of large terms.
    mean = design.shift[: design.inputs] + summary.gram[0] / weight
    mean[0] = 0
    b_error = rounding * np.linalg.norm(scaled @ (mean @ B))
    rss = summary.squares - (theta * summary.cross).sum(axis=0)
    b_size = np.maximum(np.abs(design.coefficients(theta)[1]), np.sqrt(np.abs(rss) / weight))
    return bool((b_error <= _TOLERANCE / 4 * b_size).all())
