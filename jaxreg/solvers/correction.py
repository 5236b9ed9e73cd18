"""Least squares in plain float64: estimates of its error, and one step of iterative refinement.

Errors are measured with every column scaled to length 1. The estimates were set against the true
errors on several hundred real tables: most are a few times too large, and few are too small.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.data.dataset import Chunk
from jaxreg.design.basis import STATISTICS_ERROR
from jaxreg.design.design import Design
from jaxreg.design.refinement import InverseFactor
from jaxreg.design.statistics import Summary
from jaxreg.linalg.extended import TwoFloat, exact_sum
from jaxreg.linalg.factors import product, sum_squares

_TOLERANCE = 1e-13  # on w relative to its length, and on b relative to it or the residuals' spread
_ALMOST_PERFECT = 1e-4  # a residual sum of squares with more error than this needs two floats


class _ResidualSums(NamedTuple):
    """What a pass finds from the weighted residuals. Each field adds up over the blocks."""

    gradient: ndarray  # Zᵀr, (inputs, targets)
    partial_sums: ndarray  # each block's gradient squared, times its rows
    rss: ndarray
    blocks: int


def solve_in_float64(
    design: Design, summary: Summary, inverse_factor: InverseFactor, theta: ndarray, ridge: ndarray
) -> tuple[ndarray | TwoFloat, ndarray] | None:
    """Return θ and the residual sum of squares, or None if they need extended precision.

    `theta` comes from the Gram matrix. It is kept if its estimated error is small enough, and
    otherwise corrected once from the residuals of the rows.
    """
    errors = _Errors(design, summary, inverse_factor, theta, ridge)
    # Near a perfect fit, the residual sum of squares is the small difference of two large sums.
    rss_error = 2 * EPS * errors.squares
    if errors.allow_gram() and all(rss_error <= STATISTICS_ERROR * errors.rss):
        return theta, errors.rss
    if any(rss_error > _ALMOST_PERFECT * errors.rss):
        return None

    # A pass over X as it stands is the quickest, but columns far from zero need their shift.
    blocks = max(len(design.rows.blocks), 1)
    can_skip_shift = design.rows.is_local and design.rows.terms.features is None
    in_place = can_skip_shift and errors.allow_correction(True, blocks)
    if not (in_place or errors.allow_gram() or errors.allow_correction(False, blocks)):
        return None
    sums = _residual_sums(design, theta, in_place)
    white_step = inverse_factor.matrix.T @ (sums.gradient - ridge[:, None] * theta)
    step = inverse_factor.matrix @ white_step
    if not errors.allow_correction(in_place, sums.blocks, sums.partial_sums):
        return (theta, sums.rss) if errors.allow_gram() else None
    change = np.vecdot(step.T, (summary.gram @ step - 2 * sums.gradient).T)
    return exact_sum(theta, step), sums.rss + change


class _Errors:
    """Estimates of the rounding error in w and b, for each target."""

    def __init__(
        self,
        design: Design,
        summary: Summary,
        inverse_factor: InverseFactor,
        theta: ndarray,
        ridge: ndarray,
    ) -> None:
        self._design, self._theta, self._norms = design, theta, inverse_factor.norms
        B, weight, lead = inverse_factor.matrix, design.rows.total_weight, design.lead
        self._scaled = inverse_factor.norms[:, None] * B
        self._inverse = self._scaled @ self._scaled.T  # of the Gram matrix of the scaled columns
        # b = ȳ − x̄·w, which may be the small difference of large terms.
        mean = design.shift[: design.inputs] + summary.gram[0] * (lead / weight)
        mean[0] = 0
        self._white_mean = mean @ B
        self._to_intercept = self._scaled @ self._white_mean

        w = inverse_factor.norms[lead:] * theta[lead:].T
        w_squares = np.vecdot(w, w)
        self._y_squares = summary.squares
        self.squares = w_squares + summary.squares  # of the terms that cancel in a residual
        self.rss = summary.squares - np.vecdot(theta.T, summary.cross.T + ridge * theta.T)
        b = design.coefficients(theta)[1]
        # As Python's floats, on which the few targets of a small fit cost far less.
        sizes = zip(w_squares.tolist(), b.tolist(), self.rss.tolist(), strict=True)
        self._limits = [
            (_TOLERANCE * math.sqrt(w), _TOLERANCE * max(abs(b), math.sqrt(abs(rss) / weight)))
            for w, b, rss in sizes
        ]

    def allow_gram(self) -> bool:
        """Whether θ is accurate, if each Gram entry is off by eps times its columns' norms."""
        rounding = np.sqrt(self.squares)
        w_gain, b_gain = EPS * _length(self._inverse), EPS * _length(self._to_intercept)
        return self._allow(rounding * w_gain, rounding * b_gain)

    def allow_correction(
        self, in_place: bool, blocks: int, partial_sums: ndarray | None = None
    ) -> bool:
        """Whether a correction in float64 makes θ accurate. Before its pass, this is a forecast."""
        design, norms, theta = self._design, self._norms, self._theta
        root_weight = math.sqrt(design.rows.total_weight)
        level = np.zeros(1)
        if in_place or design.rows.terms.features is not None:  # what is rounded is not shifted
            shift = design.shift[: design.inputs] * root_weight
            norms, level = np.hypot(norms, shift), shift @ theta

        # Each residual is rounded. Equal rows are rounded alike, so these errors are only sure to
        # average out over as many different rows as there are independent columns.
        terms = sum_squares(norms[:, None] * theta) + level**2 + self._y_squares
        in_residuals = EPS * np.sqrt(terms / max(self._scaled.shape[1], 1))

        # Each sum in Zᵀr is rounded, by errors that average out over the blocks. Where the rows
        # are sorted the partial sums grow, and runs of like terms are also rounded alike.
        squares = norms[:, None] ** 2 * (self.rss / blocks)
        growth = 1.0 if partial_sums is None else partial_sums / (squares + 1e-300)
        squares *= 1 + growth + growth**2 / 10
        squares *= (EPS / 3 / np.where(self._norms > 0, self._norms, np.inf)[:, None]) ** 2
        w_error = np.sqrt(sum_squares(self._inverse) @ squares)
        b_error = np.sqrt(self._to_intercept**2 @ squares)

        w_error += in_residuals * _length(self._scaled)
        b_error += in_residuals * (_length(self._white_mean) + design.lead / root_weight)
        return self._allow(w_error, b_error)

    def _allow(self, w_error: ndarray, b_error: ndarray) -> bool:
        errors = zip(w_error.tolist(), b_error.tolist(), self._limits, strict=True)
        return all(w <= w_limit and b <= b_limit for w, b, (w_limit, b_limit) in errors)


def _residual_sums(design: Design, theta: ndarray, in_place: bool) -> _ResidualSums:
    """One pass over the rows. With `in_place` it reads X without shifting, and so copying, it."""
    p, lead = design.inputs, design.lead
    w, b = design.coefficients(TwoFloat.of(theta))

    def visit(block: Chunk) -> _ResidualSums:
        if in_place:
            X = block.X.astype(np.float64, copy=False)
            y = block.y if block.offset is None else np.subtract(block.y, block.offset, dtype=float)
            residuals = y - b
            residuals -= product(X, w)
        else:
            X, y = np.hsplit(design.unweighted(block), [p])
            residuals = y - product(X, theta)
        weighted = residuals if block.weights is None else residuals * block.weights[:, None]
        gradient = product(weighted.T, X).T
        if in_place and lead:
            gradient = np.vstack([weighted.sum(axis=0), gradient])
        rss = np.vecdot(weighted.T, residuals.T)
        return _ResidualSums(gradient, len(X) * gradient**2, rss, 1)

    sums = design.rows.reduce(visit, lambda a, b: _ResidualSums(*map(np.add, a, b)))
    if in_place:
        sums.gradient[:] -= design.shift[:p, None] * sums.gradient[0]
    return sums


def _length(array: ndarray) -> float:
    flat = array.ravel("K")
    return math.sqrt(flat @ flat)
