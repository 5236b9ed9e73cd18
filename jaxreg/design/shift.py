"""The shift: a round number near each column's mean, which a sample of the rows gives."""

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import ArrayDataset

_SHIFT_BITS = 6  # the shift is rounded to about this many binary places below the spread
_SAMPLE_CELLS = 2**18  # in the sample that the shift comes from
_FEW_ROWS = 32  # in sums this short, rounding errors have no room to build up


def find_shift(dataset: ArrayDataset) -> ndarray:
    """Return the shift of each column of Z = [1, X, y]. That of the ones is zero."""
    p = 1 + dataset.schema.n_terms
    size = min(31 + p, 256)
    if not dataset.stored_per_row:
        size = min(size, max(_SAMPLE_CELLS // p, _FEW_ROWS))
    sample = dataset.sample(size)
    shift = np.zeros(p + dataset.n_targets)
    places: slice | ndarray = slice(1, None)
    with np.errstate(invalid="ignore", over="ignore"):
        if dataset.stored_per_row:
            columns = sample.X.columns_to_shift(sample.weights_or_ones()[:, None])
            X = sample.X.dense(columns)
            places = np.append(1 + columns, np.arange(p, len(shift)))
        else:
            X = dataset.schema.expand(sample.X.dense(), sample.numbers)
        rows = np.concatenate([X, sample.y_less_offset()], axis=1, dtype=np.float64)
        shift[places] = _rough_mean(rows, sample.weights, dataset.n_obs > _FEW_ROWS)
    return shift


def _rough_mean(rows: ndarray, weights: ndarray | None, is_rounded: bool) -> ndarray:
    total = len(rows) if weights is None else weights.sum()
    weights = np.ones(len(rows)) if weights is None else weights
    # Taken about one row, the mean of a constant column is exactly that constant.
    origin = rows[weights.argmax()]
    moved = rows - origin
    mean = origin + weights @ moved / total
    if not is_rounded:
        return mean
    # Less a round number, counts and indicators have products that add up exactly. Otherwise
    # their rounding errors repeat from row to row, and do not average out.
    anchor = weights @ abs(moved) * (2.0 ** (52 - _SHIFT_BITS) / total)
    return (mean + anchor) - anchor
