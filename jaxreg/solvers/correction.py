"""Least squares in plain float64: estimates of its error, and one step of iterative refinement.

Errors are measured with every column scaled to length 1. The estimates were set against the true
errors on several hundred real tables: most are a few times too large, and few are too small.
"""

import math
import operator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.data.dataset import Chunk, Products
from jaxreg.design.design import Design
from jaxreg.linalg.blocks import Block
from jaxreg.linalg.extended import TwoFloat, exact_sum
from jaxreg.linalg.factors import InverseFactor, sum_squares

STATISTICS_ERROR = 1e-10  # allowed in the variances and in the residual sum of squares

_TOLERANCE = 1e-13  # on w relative to its length, and on b relative to it or the residuals' spread
_ALMOST_PERFECT = 1e-4  # a residual sum of squares with more error than this needs two floats


class ResidualSums(NamedTuple):
    """What a pass finds from the weighted residuals r. Each field adds up over the chunks."""

    products: ndarray  # Aᵀr, (parameters, targets)
    partial_sums: ndarray  # each chunk's products squared, times its rows
    rss: ndarray
    chunks: int

    @staticmethod
    def of(block: Block, residuals: ndarray, weights: ndarray | None) -> "ResidualSums":
        weighted = residuals if weights is None else residuals * weights[:, None]
        products = block.rmatvec(weighted)
        rss = np.vecdot(weighted.T, residuals.T)
        return ResidualSums(products, len(residuals) * products**2, rss, 1)

    def merge(self, other: "ResidualSums") -> "ResidualSums":
        return ResidualSums(*map(operator.add, self, other))


def solve_in_float64(
    design: Design, factor: InverseFactor, theta: ndarray, ridge: ndarray
) -> tuple[ndarray | TwoFloat, ndarray] | None:
    """Return θ and the residual sum of squares, or None if they need extended precision.

    `theta` comes from the Gram matrix. It is kept if its estimated error is small enough, and
    otherwise corrected once from the residuals of the rows.
    """
    errors = _Errors(design, factor, theta, ridge)
    # Near a perfect fit, the residual sum of squares is the small difference of two large sums.
    rss_error = 2 * EPS * design.gram_rounding * errors.squares
    if errors.allow_gram() and all(rss_error <= STATISTICS_ERROR * errors.rss):
        return theta, errors.rss
    if any(rss_error > _ALMOST_PERFECT * errors.rss):
        return None

    # A pass over X as it stands is the quickest, but columns far from zero need their shift.
    dataset = design.dataset
    chunks = max(dataset.n_chunks, 1)
    if dataset.stored_per_row:
        chunks = len(dataset.in_memory().sparse_ranges(Products(theta.size, design.n_targets)))
    can_skip_shift = dataset.is_in_memory and dataset.schema.features is None
    is_unshifted = can_skip_shift and errors.allow_correction(True, chunks)
    if not (is_unshifted or errors.allow_gram() or errors.allow_correction(False, chunks)):
        return None
    sums = _unshifted_sums(design, theta) if is_unshifted else _shifted_sums(design, theta)
    if not errors.allow_correction(is_unshifted, sums.chunks, sums.partial_sums):
        return (theta, sums.rss) if errors.allow_gram() else None
    step = factor.matrix @ (factor.matrix.T @ (sums.products - ridge[:, None] * theta))
    change = np.vecdot(step.T, (design.statistics().gram @ step - 2 * sums.products).T)
    return exact_sum(theta, step), sums.rss + change


def _shifted_sums(design: Design, theta: ndarray) -> ResidualSums:
    def visit(A: Block, targets: ndarray, weights: ndarray | None) -> ResidualSums:
        return ResidualSums.of(A, targets - A.matvec(theta), weights)

    return design.reduce_blocks(visit, ResidualSums.merge, Products(theta.size, design.n_targets))


def _unshifted_sums(design: Design, theta: ndarray) -> ResidualSums:
    """Make the same pass without shifting X, and so without copying it."""
    w, b = design.coefficients(TwoFloat.of(theta))
    unshifted = design.with_shift(0 * design.shift)

    def visit(chunk: Chunk) -> ResidualSums:
        terms = unshifted.term_block(chunk)
        residuals = chunk.y_less_offset() - b  # first, since a large mean of y cancels exactly
        residuals -= terms.matvec(w)
        return ResidualSums.of(design.beside_ones(terms), residuals, chunk.weights)

    sums = design.dataset.reduce(visit, ResidualSums.merge, Products(theta.size, design.n_targets))
    residual_sum = design.intercept_part(sums.products).sum(axis=0)
    sums.products[:] -= design.shift[: design.n_params, None] * residual_sum
    return sums


class _Errors:
    """Estimates of the rounding error in w and b, for each target."""

    def __init__(
        self, design: Design, factor: InverseFactor, theta: ndarray, ridge: ndarray
    ) -> None:
        self._design = design
        self._theta = theta
        self._norms = factor.norms
        statistics = design.statistics()
        self._scaled = factor.norms[:, None] * factor.matrix
        self._inverse = self._scaled @ self._scaled.T  # of the Gram matrix of the scaled columns
        # b = ȳ − x̄·w, which may be the small difference of large terms.
        self._whitened_mean = statistics.means()[: design.n_params] @ factor.matrix
        self._to_intercept = self._scaled @ self._whitened_mean

        scaled_w = design.term_part(factor.norms[:, None] * theta).T
        w_squares = np.vecdot(scaled_w, scaled_w)
        self._y_squares = statistics.squares[design.n_params :]
        self.squares = w_squares + self._y_squares  # of the terms that cancel in a residual
        self.rss = self._y_squares - np.vecdot(theta.T, statistics.cross.T + ridge * theta.T)

        b = design.coefficients(theta)[1]
        weight = statistics.total_weight
        # As Python's floats, on which the few targets of a small fit cost far less.
        sizes = zip(w_squares.tolist(), b.tolist(), self.rss.tolist(), strict=True)
        self._limits = [
            (_TOLERANCE * math.sqrt(w), _TOLERANCE * max(abs(b), math.sqrt(abs(rss) / weight)))
            for w, b, rss in sizes
        ]

    def allow_gram(self) -> bool:
        """Whether θ is accurate, if each Gram entry is off by eps times its columns' norms."""
        rounding = self._design.gram_rounding * np.sqrt(self.squares)
        w_gain = EPS * _length(self._inverse)
        b_gain = EPS * _length(self._to_intercept)
        return self._allow(rounding * w_gain, rounding * b_gain)

    def allow_correction(
        self, is_unshifted: bool, chunks: int, partial_sums: ndarray | None = None
    ) -> bool:
        """Whether a correction in float64 makes θ accurate. Before its pass, this is a forecast."""
        design = self._design
        root_weight = math.sqrt(design.dataset.total_weight)
        column_norms = self._norms
        level = np.zeros(1)
        if (
            is_unshifted or design.dataset.schema.features is not None
        ):  # rounding precedes the shift
            shift = design.shift[: design.n_params] * root_weight
            column_norms = np.hypot(column_norms, shift)
            level = shift @ self._theta

        # Each residual is rounded. Equal rows are rounded alike, so these errors are only sure to
        # average out over as many different rows as there are independent columns.
        terms = sum_squares(column_norms[:, None] * self._theta) + level**2 + self._y_squares
        in_residuals = EPS * np.sqrt(terms / max(self._scaled.shape[1], 1))
        # Each sum in Aᵀr is rounded, by errors that average out over the chunks. Where the rows
        # are sorted the partial sums grow, and runs of like terms are also rounded alike.
        squares = column_norms[:, None] ** 2 * (self.rss / chunks)
        growth = 1.0 if partial_sums is None else partial_sums / (squares + 1e-300)
        squares *= 1 + growth + growth**2 / 10
        squares *= (EPS / 3 / np.where(self._norms > 0, self._norms, np.inf)[:, None]) ** 2

        w_error = np.sqrt(sum_squares(self._inverse) @ squares)
        w_error += in_residuals * _length(self._scaled)
        b_error = np.sqrt(self._to_intercept**2 @ squares)
        b_error += in_residuals * (
            _length(self._whitened_mean) + design.has_intercept / root_weight
        )
        return self._allow(w_error, b_error)

    def _allow(self, w_error: ndarray, b_error: ndarray) -> bool:
        errors = zip(w_error.tolist(), b_error.tolist(), self._limits, strict=True)
        return all(w <= w_limit and b <= b_limit for w, b, (w_limit, b_limit) in errors)


def _length(array: ndarray) -> float:
    flat = array.ravel("K")
    return math.sqrt(flat @ flat)
