"""A few rows that stand in for many under squared loss, and that merge without losing digits.

Cross-products would do for most problems, but their rounding cannot be undone once the rows are
gone. A triangular factor about the rows' own mean is as good as a QR pass over all of them.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.core import factor
from jaxreg.core.namespace import invert_upper
from jaxreg.data.scattered.layout import BatchSchema
from jaxreg.solvers.columns import column_statistics
from jaxreg.solvers.design import Design
from jaxreg.solvers.summary import (
    Summary,
    read_whole,
    residual_squares,
    sum_squares,
    summarise,
    triangulate,
)

_MOST_INFLATION = 300  # of a column's variance, for a batch's cross-products to serve


class Digest(NamedTuple):
    """R has the cross-products of the weighted rows of [1, X, y] − shift, but for y with y."""

    layout: BatchSchema
    R: ndarray  # its first column is zero below the first row
    shift: ndarray
    n_obs: int
    total_weight: float
    log_weights: float
    extremes: ndarray | None  # the least and the greatest of each column, if a scale needs them

    def about(self, shift: ndarray) -> ndarray:
        R = self.R.copy()
        R[0] += R[0, 0] * (self.shift - shift)
        return R

    def merge(self, other: "Digest") -> "Digest":
        layout = self.layout.merge(other.layout)
        a, b = self.under(layout), other.under(layout)
        total = a.total_weight + b.total_weight
        shift = a.shift + (b.shift - a.shift) * (b.total_weight / total)
        upper, lower = a.about(shift), b.about(shift)
        # The rows of the means may be far the largest, and on top they harm no other.
        R = factor.qr_factor(np.vstack([upper[:1], lower[:1], upper[1:], lower[1:]]))
        extremes = None
        if a.extremes is not None and b.extremes is not None:
            extremes = np.array(
                [np.minimum(a.extremes, b.extremes)[0], np.maximum(a.extremes, b.extremes)[1]]
            )
        sums = a.n_obs + b.n_obs, total, a.log_weights + b.log_weights
        return Digest(layout, _trimmed(R, a.inputs), shift, *sums, extremes)

    @property
    def inputs(self) -> int:
        return len(self.shift) - (1 if self.layout.classes is not None else self.layout.targets)

    def under(self, layout: BatchSchema) -> "Digest":
        """With the indicators of a layout that has more levels, or other references."""
        if layout.encoding == self.layout.encoding:
            return self._replace(layout=layout)
        # Each column with its shift and its extremes on top, which move with it.
        extremes = np.zeros((2, len(self.shift))) if self.extremes is None else self.extremes
        table, count = np.vstack([self.shift, extremes, self.R]), self.inputs - 1
        is_old = np.pad(self.layout.indicators(count), (1, len(self.shift) - self.inputs))
        old, new = iter(table[:, is_old].T), []
        for at in layout.encoding.categorical:
            own, wanted = self.layout.encoding.inputs[at], layout.encoding.inputs[at]
            columns = {level: next(old) for level in own.levels[own.has_reference :]}
            if own.has_reference:  # which is 1 less the others
                rest = -sum(columns.values(), np.zeros(len(table)))
                rest[:3] = rest[0] + 1, not columns, 1
                columns[own.levels[0]] = rest
            new += [
                columns.get(level, 0 * table[:, 0])
                for level in wanted.levels[wanted.has_reference :]
            ]
        count += len(new) - int(is_old.sum())
        is_new = np.pad(layout.indicators(count), (1, len(self.shift) - self.inputs))
        moved = np.empty((len(is_new), len(table)))
        moved[~is_new], moved[is_new] = table.T[~is_old], np.reshape(new, (-1, len(table)))
        ends = None if self.extremes is None else moved.T[1:3]
        return self._replace(layout=layout, R=moved.T[3:], shift=moved.T[0], extremes=ends)


def digest_of(design: Design, layout: BatchSchema, with_extremes: bool = False) -> Digest:
    """Of a design with an intercept, by cross-products where those lose nothing of note."""
    rows, p = design.rows, design.inputs
    if rows.n_obs <= p:
        R = factor.qr_factor(read_whole(design)[0])
    elif found := root_of(summary := summarise(design)):
        R, theta = found
        rss, size = summary.rss(theta)
        R[-1, p:] = np.sqrt(rss if (rss > 1e-4 * size).all() else residual_squares(design, theta))
    else:
        R = triangulate(design, design.width)
    extremes = None
    if with_extremes:
        highest, lowest = column_statistics(design, "max")[2:]
        extremes = design.shift + np.array([-lowest, highest])
    sums = rows.n_obs, rows.total_weight, rows.log_weights()
    return Digest(layout, _trimmed(R, p), design.shift, *sums, extremes)


def root_of(summary: Summary) -> tuple[ndarray, ndarray] | None:
    """R but for its last row, and the least-squares θ, if the columns are well conditioned."""
    gram, cross, _ = summary
    (varying,) = np.nonzero(gram.diagonal())
    scale = np.sqrt(gram.diagonal()[varying])
    try:
        upper = np.linalg.cholesky(gram[np.ix_(varying, varying)] / scale / scale[:, None]).T
    except np.linalg.LinAlgError:
        return None
    inverse = invert_upper(upper)
    if not sum_squares(inverse.T).max(initial=1) < _MOST_INFLATION:
        return None
    R, theta = np.zeros((len(varying) + 1, len(gram) + cross.shape[1])), np.zeros(cross.shape)
    R[:-1, varying] = upper * scale
    R[:-1, len(gram) :] = white = inverse.T @ (cross[varying] / scale[:, None])
    theta[varying] = inverse @ white / scale[:, None]
    return R, theta


def _trimmed(R: ndarray, inputs: int) -> ndarray:
    """Below the inputs' rows, one does for all the targets."""
    return R if len(R) <= inputs + 1 else np.vstack([R[:inputs], factor.norms(R[inputs:])])
