"""The route for ill-conditioned and rank-deficient columns: an orthogonal factor."""

import numpy as np
from numpy import ndarray
from scipy.linalg import solve_triangular

from jaxreg.core import factor
from jaxreg.data.arrays import EPS
from jaxreg.solvers.design import Design
from jaxreg.solvers.refine import Whitener, refine
from jaxreg.solvers.summary import triangulate


def whiten_by_qr(design: Design, ridge: ndarray) -> tuple[Whitener, int]:
    """A whitener that spans the smallest-norm solution, and the rank of X."""
    lead = design.lead
    R = triangulate(design, design.inputs)
    A = R[lead:, lead:]  # eliminating the column of ones has centred the others
    noise = design.noise(factor.norms(R))[lead:]
    basis = factor.find_basis(A, noise) if A.size else None
    rank = 0 if basis is None else int(basis.kept.sum())
    if basis is None or rank == 0:
        return _with_intercept(R, lead, np.zeros((len(noise), 0))), 0

    if rank == len(noise):
        span = np.eye(rank)
    else:
        columns, kept, inverse, mix = basis
        basis = factor.Basis(columns[:rank], kept[:rank], inverse[:rank, :rank], mix[:rank])
        span = factor.row_space(_exact_mix(design, R, basis, noise), basis.kept)
    stack = A @ span
    if ridge.any():
        stack = np.vstack([np.sqrt(ridge[lead:, None]) * span, stack])
    B = solve_triangular(np.linalg.qr(stack, mode="r"), span.T, trans="T").T
    return _with_intercept(R, lead, B), rank


def _exact_mix(design: Design, R: ndarray, basis: factor.Basis, noise: ndarray) -> ndarray:
    """Regress the dependent columns on the independent ones, to full precision."""
    lead = design.lead
    dependent = np.setdiff1d(np.arange(len(noise)), basis.columns)
    inputs = np.concatenate([np.arange(lead), basis.columns + lead])
    whitener = _with_intercept(R[:, inputs], lead, basis.inverse)
    mix = basis.mix[:, dependent]
    constant = (R[:lead, dependent + lead] - R[:lead, inputs[lead:]] @ mix) / R[:lead, :1]
    start, no_ridge = np.vstack([constant, mix]), np.zeros(len(inputs))
    targets = dependent + lead
    lengths = factor.norms(R[:, targets])
    refined, rss = refine(design, whitener, start, lengths, no_ridge, inputs, targets)

    mix, misfit = basis.mix.copy(), np.zeros(len(noise))
    mix[:, dependent], misfit[dependent] = refined.hi[lead:], np.sqrt(rss)
    return factor.clean_mix(basis._replace(mix=mix), noise, misfit)


def _with_intercept(R: ndarray, lead: int, B: ndarray) -> Whitener:
    """Extend a whitener of the centred columns to the column of ones."""
    if lead:
        top = np.append(1, -R[0, 1:] @ B) / R[0, 0]
        B = np.vstack([top, np.pad(B, ((0, 0), (1, 0)))])
    whitener = Whitener(B, factor.norms(R), 0.0)
    return whitener._replace(error=min(16 * EPS * whitener.condition, 1.0))
