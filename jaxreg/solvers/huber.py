"""The exact weighted median of a size for each row, in bounded memory if the rows are scattered."""

import operator
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk
from jaxreg.design.evaluation import Table

_MOST_GATHERED = 2**18
_BITS = 14  # that each pass settles
_HALVES = np.array([1 - 1e-12, 1 + 1e-12]) / 2  # a tie takes the midpoint, as repeated rows would


def weighted_median(table: Table, sizes: Callable[[Chunk], ndarray]) -> float:
    """Floats that are not negative sort as their bits do, so histograms of those close in on it."""
    rows = table.rows

    def within(block: Chunk, low: int, width: int) -> tuple[ndarray, ndarray]:
        values = sizes(block)
        weights = np.ones(len(values)) if block.weights is None else block.weights
        is_inside = slice(None) if width == 63 else values.view(np.int64) >> width == low >> width
        return values[is_inside], weights[is_inside]

    @cache
    def histogram(low: int, width: int) -> ndarray:
        def visit(block: Chunk) -> ndarray:
            values, weights = within(block, low, width)
            bins = (values.view(np.int64) - low) >> max(width - _BITS, 0)
            return np.array([np.bincount(bins, each, 2**_BITS) for each in (weights, None)])

        return table.reduce(visit, np.add)

    @cache
    def gathered(low: int, width: int) -> tuple[ndarray, ndarray]:
        parts = table.reduce(lambda block: (within(block, low, width),), operator.add)
        values, weights = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(values)
        return values[order], np.cumsum(weights[order])

    def at(weight: float) -> float:
        low, width, count = 0, 63, 0 if rows.is_local else rows.n_obs
        while count > _MOST_GATHERED and width:
            weights, counts = histogram(low, width)
            below = np.cumsum(weights)
            place = min(int(below.searchsorted(weight)), int(np.flatnonzero(counts)[-1]))
            width, count = max(width - _BITS, 0), counts[place]
            low, weight = low + (place << width), weight - (below[place - 1] if place else 0)
        if not width:
            return float(np.int64(low).view(np.float64))
        values, below = gathered(low, width)
        return float(values[min(int(below.searchsorted(weight)), len(values) - 1)])

    if rows.is_local and rows.weights is None:  # which needs no sort
        values = np.concatenate(table.reduce(lambda block: [sizes(block)], list.__add__))
        return float(np.median(values, overwrite_input=True))
    return float(np.mean([at(each) for each in rows.total_weight * _HALVES]))
