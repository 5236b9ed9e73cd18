"""The sufficient statistics of least squares, as a Gram matrix or as a factor of it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.linalg.factors import (
    invert_upper,
    merge_extremes,
    norms,
    qr_factor,
    solve_upper,
    sum_squares,
)

_MOST_INFLATION = 300  # of a column's variance; beyond it, a Cholesky factor loses too many digits


class CrossProducts(NamedTuple):
    """The weighted products of the design's columns A and its targets T."""

    gram: ndarray  # AᵀWA
    cross: ndarray  # AᵀWT
    target_squares: ndarray  # the diagonal of TᵀWT

    def merge(self, other: "CrossProducts") -> "CrossProducts":
        return CrossProducts(*map(np.add, self, other))


@dataclass(eq=False)
class SufficientStatistics:
    """All that squared loss needs of the rows Z = [1, X − shift, y − shift].

    They are held in one of two forms. `products` has the Gram matrix, which is quick to make but
    squares the condition number. `factor` has a few rows R with RᵀR = ZᵀWZ, which lose nothing:
    a triangular factor, or the weighted rows themselves if there are few. Neither form keeps the
    products of one target with another.
    """

    shift: ndarray  # for each column of Z
    n_params: int  # the columns of Z before the targets
    has_intercept: bool  # whether the first of those is a column of ones
    n_obs: int
    total_weight: float
    products: CrossProducts | None = None
    factor: ndarray | None = None
    # A stream cannot look these up later, so its first pass records them.
    log_weights: float = 0.0
    extremes: ndarray | None = None  # the least and the greatest value of each column

    def __post_init__(self) -> None:
        if self.products is not None:
            gram, _, target_squares = self.products
            self.squares = np.concatenate([gram.diagonal(), target_squares])
        else:
            self.squares = sum_squares(self.R)

    @property
    def R(self) -> ndarray:
        assert self.factor is not None, "these statistics are held as a Gram matrix"
        return self.factor

    @property
    def gram(self) -> ndarray:
        return self.to_products().gram

    @property
    def cross(self) -> ndarray:
        if self.products is None:  # which spares a wide design its Gram matrix
            return self.R[:, : self.n_params].T @ self.R[:, self.n_params :]
        return self.products.cross

    def to_products(self) -> CrossProducts:
        if self.products is not None:
            return self.products
        A, T = np.hsplit(self.R, [self.n_params])
        return CrossProducts(A.T @ A, A.T @ T, sum_squares(T))

    def mean_columns(self) -> ndarray:
        """Return the factor's columns of A, one in each row, scaled so that products are means."""
        return np.divide(self.R[:, : self.n_params].T, math.sqrt(self.total_weight), order="C")

    def mean_targets(self) -> ndarray:
        """Return the factor's columns of targets under the same scale, (rows, targets)."""
        return self.R[:, self.n_params :] / math.sqrt(self.total_weight)

    def sums(self) -> ndarray:
        """Return the weighted sum of each column of Z, or zeros if there is no intercept."""
        if not self.has_intercept:
            return np.zeros(len(self.shift))
        if self.products is None:
            return self.R[:, 0] @ self.R
        return np.concatenate([self.products.gram[0], self.products.cross[0]])

    def means(self) -> ndarray:
        """Return the shift that would centre every column but the ones."""
        means = self.shift + self.sums() / self.total_weight
        means[0] = 0
        return means

    def centred_squares(self) -> ndarray:
        """Return each column's sum of squares about its mean, or with no intercept about zero."""
        return about_mean(self.squares, self.sums(), self.total_weight)

    def rss(self, theta: ndarray) -> tuple[ndarray, ndarray]:
        """Return the residual sums of squares at θ, or at each of a stack of θ.

        The second result is the size of the terms that cancelled. Rounding is relative to that.
        """
        gram, cross, target_squares = self.to_products()
        rss = target_squares - (theta * (2 * cross - gram @ theta)).sum(axis=-2)
        return rss, target_squares + gram.diagonal() @ theta**2

    def merge(self, other: "SufficientStatistics") -> "SufficientStatistics":
        """Return the statistics of the rows of both.

        Gram matrices must share their shift, and are added. Factors must have an intercept, and
        are joined by one more QR about the common mean (TSQR).
        """
        extremes = None
        if self.extremes is not None and other.extremes is not None:
            extremes = merge_extremes(self.extremes, other.extremes)
        both = replace(
            self,
            n_obs=self.n_obs + other.n_obs,
            total_weight=self.total_weight + other.total_weight,
            log_weights=self.log_weights + other.log_weights,
            extremes=extremes,
        )
        if self.products is not None:
            return replace(both, products=self.products.merge(other.to_products()))
        shift = self.shift + (other.shift - self.shift) * (other.total_weight / both.total_weight)
        upper, lower = self.rows_about(shift), other.rows_about(shift)
        # The rows of the means may be far the largest, and on top they harm no other.
        R = qr_factor(np.vstack([upper[:1], lower[:1], upper[1:], lower[1:]]))
        return replace(both, shift=shift, factor=trimmed(R, self.n_params))

    def rows_about(self, shift: ndarray) -> ndarray:
        """Return the factor under another shift."""
        return self.R + self.R[:, :1] * (self.shift - shift)

    def without_intercept(self) -> "SufficientStatistics":
        """Return the statistics of [X, y], with no column of ones and no shift."""
        gram, cross, target_squares = self.to_products()
        p = self.n_params
        x_shift, y_shift = self.shift[1:p], self.shift[p:]
        x_part = gram[0, 1:] + gram[0, 0] * x_shift / 2
        y_part = cross[0] + gram[0, 0] * y_shift / 2
        moved = np.outer(x_shift, x_part)
        products = CrossProducts(
            gram[1:, 1:] + (moved + moved.T),
            cross[1:] + np.outer(x_shift, y_part) + np.outer(x_part, y_shift),
            target_squares + 2 * y_shift * y_part,
        )
        no_shift = np.zeros(len(self.shift) - 1)
        return SufficientStatistics(no_shift, p - 1, False, self.n_obs, self.total_weight, products)

    def cholesky_factor(self) -> tuple[ndarray, ndarray] | None:
        """Return a factor and the least-squares θ, or None if the columns are ill-conditioned.

        The factor's last row, for the residuals, is left zero for the caller to fill.
        """
        gram, cross, _ = self.to_products()
        (varying,) = np.nonzero(gram.diagonal())
        scale = np.sqrt(gram.diagonal()[varying])
        try:
            upper = np.linalg.cholesky(gram[np.ix_(varying, varying)] / scale / scale[:, None]).T
        except np.linalg.LinAlgError:
            return None
        inverse = invert_upper(upper)
        if not sum_squares(inverse.T).max(initial=1) < _MOST_INFLATION:
            return None
        projected = inverse.T @ (cross[varying] / scale[:, None])
        R = np.zeros((len(varying) + 1, len(self.shift)))
        R[:-1, varying] = upper * scale
        R[:-1, self.n_params :] = projected
        theta = np.zeros(cross.shape)
        theta[varying] = inverse @ projected / scale[:, None]
        return R, theta

    def pivoted_factor(self, tolerance: float = -1) -> ndarray:
        """Return a factor of the Gram matrix, by a Cholesky that pivots past dependent columns.

        It stops where the columns left have less than `tolerance` of their squared length to add;
        by default, no more than rounding. The last row is for the residuals.
        """
        from scipy.linalg import lapack  # slow to import, and most fits never need it

        gram, cross, target_squares = self.to_products()
        p = self.n_params
        scale = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
        upper, pivots, rank, _ = lapack.dpstrf(gram / scale / scale[:, None], tolerance)
        upper = np.triu(upper[:rank])
        order = pivots - 1
        R = np.zeros((rank + 1, len(self.shift)))
        R[:rank, order] = upper * scale[order]
        # Read backwards, the lower triangular system is an upper triangular one.
        right = (cross / scale[:, None])[order[:rank]]
        R[:rank, p:] = solve_upper(upper[:, :rank].T[::-1, ::-1], right[::-1])[::-1]
        R[rank, p:] = np.sqrt(np.maximum(target_squares - sum_squares(R[:, p:]), 0))
        return R


class ColumnMoments(NamedTuple):
    """The diagonal part of the sufficient statistics, which any number of columns can afford."""

    sums: ndarray  # weighted, like the squares; zeros if there is no intercept
    squares: ndarray
    extremes: ndarray | None  # the least and the greatest values, which "zscore" does without

    @staticmethod
    def of(statistics: SufficientStatistics) -> "ColumnMoments":
        """Read the moments off sufficient statistics, with no pass."""
        extremes = None if statistics.extremes is None else statistics.extremes - statistics.shift
        return ColumnMoments(statistics.sums(), statistics.squares, extremes)

    def centred_squares(self, total_weight: float) -> ndarray:
        return about_mean(self.squares, self.sums, total_weight)

    def merge(self, other: "ColumnMoments") -> "ColumnMoments":
        extremes = None
        if self.extremes is not None and other.extremes is not None:
            extremes = merge_extremes(self.extremes, other.extremes)
        return ColumnMoments(self.sums + other.sums, self.squares + other.squares, extremes)


def about_mean(squares: ndarray, sums: ndarray, total_weight: float) -> ndarray:
    """Turn weighted sums of squares into those about the columns' means."""
    return np.maximum(squares - sums * (sums / total_weight), 0)


def trimmed(R: ndarray, n_params: int) -> ndarray:
    """Replace a triangular factor's rows for the residuals by one, which has their norms."""
    if len(R) <= n_params + 1:
        return R
    return np.vstack([R[:n_params], norms(R[n_params:])])
