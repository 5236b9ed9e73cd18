"""Missing values: dropping incomplete rows by giving them zero weight, and counting the gaps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import as_array, check_weights, is_missing, per_row
from jaxreg.data.encoding import Encoded, Missing, count_nans
from jaxreg.data.matrices import Matrix, rows_with_nan
from jaxreg.errors import NoRows, listed


class MissingCounts(NamedTuple):
    """What `missing=` did to the rows of a fit."""

    dropped: int = 0  # rows
    filled: int = 0  # values, in the rows that are left

    def merge(self, other: "MissingCounts") -> "MissingCounts":
        return MissingCounts(self.dropped + other.dropped, self.filled + other.filled)


NONE_MISSING = MissingCounts()


def drop_incomplete_rows(
    missing: Missing, X: Matrix, y: Any, weights: Any, offset: Any
) -> tuple[Any, Any, Any]:
    """Return y, the weights and the offset, with zero weight on each incomplete row.

    A gap in y, the weights or the offset drops its row under both "drop" and "mean". A gap in X
    does so only under "drop".
    """
    if missing == "raise":
        return y, weights, offset
    n = len(X)
    given = {"y": y, "weights": weights, "offset": offset}
    is_incomplete = rows_with_nan(X) if missing == "drop" else np.zeros(n, bool)
    for name, values in given.items():
        cells = _cells(values)
        if cells.shape[:1] == (n,) and cells.size:  # a wrong shape gets its error later
            gaps = is_missing(cells)
            is_incomplete |= gaps.reshape(n, -1).any(axis=1)
            # The gaps get any valid value, to pass later checks. A plain y may keep its NaNs.
            if gaps.any() and (cells.dtype == object or name != "y" or np.ma.is_masked(values)):
                given[name] = np.where(gaps, cells.flat[gaps.argmin()], cells)
    if not is_incomplete.any():
        return y, weights, offset
    if not is_incomplete.all():
        kept = ~is_incomplete * (
            1 if weights is None else per_row("weights", given["weights"], n)[:, 0]
        )
        if kept.any():
            return given["y"], check_weights(kept, n), given["offset"]
    raise NoRows("every row has a missing value, which leaves nothing to use")


def count_missing(X: Matrix, given_weights: Any, weights: ndarray | None) -> MissingCounts:
    """Count what was dropped and filled, from the weights before and after dropping."""
    filled = X.count_filled(weights) if isinstance(X, Encoded) else 0
    dropped = count_wanted(given_weights, len(X)) - count_wanted(weights, len(X))
    return MissingCounts(dropped, filled)


def count_wanted(weights: Any, n: int) -> int:
    """Count the rows, out of n, whose weight is not zero. That includes a missing weight."""
    if weights is None:
        return n
    cells = _cells(weights)
    return n - int(np.count_nonzero(cells[~is_missing(cells)] == 0))


def describe_missing(X: Matrix, weights: ndarray | None, names: Sequence[str]) -> str:
    """List each column that has NaNs in rows of positive weight, with their count."""
    counts = count_nans(X, weights)
    return listed([f"{name!r} ({n:,})" for name, n in zip(names, counts, strict=True) if n], str)


def _cells(values: Any) -> ndarray:
    return np.asarray(values, object) if isinstance(values, list | tuple) else as_array(values)
