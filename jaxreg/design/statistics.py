"""The passes that reduce the rows to a small summary: cross-products, or a triangular factor."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk
from jaxreg.data.device import DeviceBlock
from jaxreg.data.matrices import LazyMatrix
from jaxreg.design.design import Design
from jaxreg.linalg.factors import cross_products, product, qr_factor, solve_upper, sum_squares

RESOLVED_RSS = 1e-5  # of its terms' size; a smaller sum of squares must come from the rows

_SMALL = 2**16  # cells; up to here, copying costs less than a few more calls
_FEW_TARGETS = 16  # up to here, the unused products of one target with another cost little


class Summary(NamedTuple):
    """Weighted cross-products of the design's inputs A and targets T. Summaries merge by adding."""

    gram: ndarray  # AᵀA
    cross: ndarray  # AᵀT
    squares: ndarray  # the diagonal of TᵀT

    def merge(self, other: "Summary") -> "Summary":
        return Summary(*map(np.add, self, other))

    @property
    def moments(self) -> tuple[ndarray, ndarray]:
        """Each input's and target's sum of squares, and its sum if there is a column of ones."""
        gram, cross, squares = self
        return np.concatenate([gram.diagonal(), squares]), np.concatenate([gram[0], cross[0]])

    def rss(self, theta: ndarray) -> tuple[ndarray, ndarray]:
        """The residual sums of squares at one θ or a stack, and the size of what cancels there."""
        gram, cross, squares = self
        rss = squares - (theta * (2 * cross - gram @ theta)).sum(axis=-2)
        return rss, squares + gram.diagonal() @ theta**2

    def root(self, tolerance: float = -1) -> ndarray:
        """Rows with these cross-products, by a Cholesky factor that pivots past dependent columns.

        It stops where the columns left have less than `tolerance` of their squared length
        to add; by default, no more than rounding.
        """
        from scipy.linalg import lapack  # slow to import, and most fits never need it

        gram, cross, squares = self
        p = len(gram)
        scale = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
        upper, pivots, rank, _ = lapack.dpstrf(gram / scale / scale[:, None], tolerance)
        upper, order = np.triu(upper[:rank]), pivots - 1
        R = np.zeros((rank + 1, p + len(squares)))
        R[:rank, order] = upper * scale[order]
        # Read backwards, the lower triangular system is an upper triangular one.
        right = (cross / scale[:, None])[order[:rank]]
        R[:rank, p:] = solve_upper(upper[:, :rank].T[::-1, ::-1], right[::-1])[::-1]
        R[rank, p:] = np.sqrt(np.maximum(squares - sum_squares(R[:, p:]), 0))
        return R


def summarise(design: Design) -> Summary:
    """One pass over the rows, which also checks their values."""
    if design.summary is not None:
        return design.summary
    if not design.lead:  # the statistics ask whether the columns span a constant, at no second pass
        centred = design.centred
        centred.summary = summarise(centred)
        return _without_intercept(centred.summary, centred.shift)
    with np.errstate(invalid="ignore", over="ignore"):
        summary = summarise_rows(design)
    design.check_values(summary.moments[0])
    return summary


def _without_intercept(summary: Summary, shift: ndarray) -> Summary:
    """The cross-products of [X, y], from those of [1, X − shift, y − shift]."""
    (gram, cross, squares), p = summary, len(summary.gram)
    weight, x_shift, y_shift = gram[0, 0], shift[1:p], shift[p:]
    x_part, y_part = gram[0, 1:] + weight * x_shift / 2, cross[0] + weight * y_shift / 2
    moved = np.outer(x_shift, x_part)
    return Summary(
        gram[1:, 1:] + (moved + moved.T),
        cross[1:] + np.outer(x_shift, y_part) + np.outer(x_part, y_shift),
        squares + 2 * y_shift * y_part,
    )


def summarise_rows(design: Design, numbers: ndarray | None = None) -> Summary:
    """Of these rows, or of all, unchecked."""
    X, is_single = design.rows.X, design.width == design.inputs + 1
    if isinstance(X, LazyMatrix):
        is_ready = design.rows.terms.features is None
    else:
        is_ready = X.size > _SMALL and design.is_plain and X.dtype == np.float64 and X.flags.forc
    visit = _in_place if is_ready and is_single and design.rows.weights is None else _products

    def either(block: Chunk) -> Summary:
        return (_on_device if isinstance(block.X, DeviceBlock) else visit)(design, block)

    return design.rows.reduce(either, Summary.merge, numbers, on_device=True)


def _on_device(design: Design, block: Chunk) -> Summary:
    X: Any = block.X
    lead, p, X.shift = design.lead, design.inputs, design.shift[design.lead : design.inputs]
    weights = np.ones((len(X), 1)) if block.weights is None else block.weights[:, None]
    T = block.y - design.shift[p:] - (0 if block.offset is None else block.offset)
    pulls = np.hstack([weights, weights * T])
    sums = np.vstack([pulls.sum(axis=0), X.transposed_times(pulls)])
    gram = np.empty((len(sums), len(sums)))
    gram[1:, 1:], gram[0], gram[:, 0] = X.gram(weights), sums[:, 0], sums[:, 0]
    return Summary(gram[1 - lead :, 1 - lead :], sums[1 - lead :, 1:], np.vecdot(pulls.T[1:], T.T))


def _products(design: Design, block: Chunk) -> Summary:
    # NumPy sends ZᵀZ to BLAS's symmetric product, which XLA lacks: half the work, no compilation.
    Z, p = design.weighted(block), design.inputs
    if design.width - p <= _FEW_TARGETS:
        full = cross_products(Z)
        return Summary(full[:p, :p], full[:p, p:], full.diagonal()[p:])
    A, T = Z[:, :p], Z[:, p:]
    return Summary(A.T @ A, A.T @ T, sum_squares(T))


def _in_place(design: Design, block: Chunk) -> Summary:
    """The same for one target, with no copy of an X that needs no shift or is a copy already."""
    X, lead, p = block.X, design.lead, design.inputs
    if not design.is_plain:
        X -= design.shift[lead:p]
    gram, cross = np.empty((p, p)), np.empty((p, 1))
    y = np.subtract(block.y[:, 0], design.shift[p], dtype=np.float64)
    y = y if block.offset is None else y - block.offset[:, 0]
    gram[lead:, lead:], cross[lead:, 0] = cross_products(X), product(y, X)
    if lead:
        gram[0] = gram[:, 0] = np.append(len(X), product(np.ones(len(X)), X))
        cross[0] = y.sum()
    return Summary(gram, cross, np.array([y @ y]))


def triangulate(design: Design, width: int) -> ndarray:
    """R of the first `width` columns of Z. Slower than `summarise`, but it squares nothing."""
    return design.rows.reduce(
        lambda block: qr_factor(design.weighted(block)[:, :width]),
        lambda upper, lower: qr_factor(np.vstack([upper, lower])),
    )


def read_whole(design: Design) -> tuple[ndarray, ndarray]:
    """All of weighted Z, checked, and its columns' sums of squares. For few rows."""
    with np.errstate(invalid="ignore", over="ignore"):
        Z = design.weighted(design.rows.whole())
        squares = sum_squares(Z)
    design.check_values(squares)
    return Z, squares


def residual_squares(design: Design, theta: ndarray) -> ndarray:
    """The weighted sum of squared residuals, from the residuals themselves."""

    def squares(block: Chunk) -> ndarray:
        Z, p = design.weighted(block), design.inputs
        return sum_squares(Z[:, p:] - Z[:, :p] @ theta)

    return design.rows.reduce(squares, np.add)
