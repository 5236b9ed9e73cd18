"""Incomplete rows: leaving them out by a weight of zero, or saying where they are."""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import as_array, check_weights, is_missing, per_row
from jaxreg.data.matrices import Matrix, blocks_of
from jaxreg.data.schema import Encoded, Missing
from jaxreg.errors import InputError, NoRows, listed


class MissingCounts(NamedTuple):
    """What `missing=` did to the rows of a fit."""

    dropped: int = 0  # rows
    filled: int = 0  # values, in the rows that are left

    def merge(self, other: "MissingCounts") -> "MissingCounts":
        return MissingCounts(self.dropped + other.dropped, self.filled + other.filled)


NONE_MISSING = MissingCounts()


def require_policy(missing: object) -> None:
    if not isinstance(missing, str) or missing not in get_args(Missing):
        raise InputError(f"missing must be one of {get_args(Missing)}, not {missing!r}")


def drop_incomplete_rows(
    missing: Missing, X: Matrix, y: Any, weights: Any, offset: Any
) -> tuple[Any, Any, Any]:
    """y, the weights and the offset, with no weight on a row that lacks what cannot be filled."""
    if missing == "raise":
        return y, weights, offset
    n, given = len(X), [y, weights, offset]
    is_incomplete = np.zeros(n, bool)
    if missing == "drop":
        for part, block in blocks_of(X):
            is_incomplete[part] = np.isnan(block).any(axis=1)
    for at, values in enumerate(given):
        cells = _cells(values)
        if cells.shape[:1] == (n,) and cells.size:  # a wrong shape gets its error later
            gaps = is_missing(cells)
            is_incomplete |= gaps.reshape(n, -1).any(axis=1)
            if gaps.any() and (cells.dtype == object or at or np.ma.is_masked(values)):
                given[at] = np.where(gaps, cells.flat[gaps.argmin()], cells)  # any readable value
    if not is_incomplete.any():
        return y, weights, offset
    if not is_incomplete.all():
        kept = ~is_incomplete * (1 if weights is None else per_row("weights", given[1], n)[:, 0])
        if kept.any():
            return given[0], check_weights(kept, n), given[2]
    raise NoRows("every row has a missing value, which leaves nothing to use")


def count_missing(X: Matrix, given_weights: Any, weights: ndarray | None) -> MissingCounts:
    """Count what was dropped and filled, from the weights before and after dropping."""
    filled = X.count_filled(weights) if isinstance(X, Encoded) else 0
    return MissingCounts(
        count_wanted(given_weights, len(X)) - count_wanted(weights, len(X)), filled
    )


def count_wanted(weights: Any, n: int) -> int:
    """How many of n rows have a weight other than zero. A missing weight is such a one."""
    if weights is None:
        return n
    cells = _cells(weights)
    return n - int(np.count_nonzero(cells[~is_missing(cells)] == 0))


def _cells(values: Any) -> ndarray:
    return np.asarray(values, object) if isinstance(values, list | tuple) else as_array(values)


def describe_missing(X: Matrix, weights: ndarray | None, names: Sequence[str]) -> str:
    """Every column that lacks a number in a row of positive weight, with its count."""
    counts = np.zeros(X.shape[1], int)
    for part, block in blocks_of(X):
        counts += np.isnan(block if weights is None else block[weights[part] > 0]).sum(axis=0)
    return listed([f"{name!r} ({n:,})" for name, n in zip(names, counts, strict=True) if n], str)
