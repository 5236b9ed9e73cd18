"""The Gram matrix in extended precision, which indicator columns make cheap.

An indicator's products are sums of some of the other factor's values. Cut into slices of few
bits, those add up without rounding. With this matrix, iterative refinement needs no further pass,
and so never makes the indicators.
"""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk, Products
from jaxreg.data.matrices import find_indicators
from jaxreg.design.design import Design
from jaxreg.design.statistics import CrossProducts
from jaxreg.linalg.extended import SlicedMatrix, TwoFloat, exact_sum, slice_columns

_SCRATCH = 6  # numbers for each row, while a column is sliced
_EXTRA_BITS = 30  # beyond float64's, in the matrix and in its products
_MOST_MAGNIFICATION = 1e10  # of its rounding errors; up to here, an answer keeps 13 digits


class ExactGram(NamedTuple):
    """ZᵀWZ in two floats, where Z is the design with its targets beside it."""

    matrix: TwoFloat
    weight_range: float  # the greatest weight over the least, which rounding errors grow with

    def allows(self, magnification: float) -> bool:
        """Whether a result that magnifies the matrix's errors this much is still accurate."""
        return magnification * self.weight_range <= _MOST_MAGNIFICATION

    def times(self, columns: slice | ndarray, values: TwoFloat) -> TwoFloat:
        """Return matrix[:, columns] @ values."""
        # Slices share a grid down each column, so the rows must be of like size.
        norms = np.sqrt(self.matrix.hi.diagonal())
        scale = np.ldexp(1.0, np.frexp(norms)[1])[:, None]
        part = self.matrix[:, columns]
        sliced = SlicedMatrix(TwoFloat(part.hi / scale, part.lo / scale), _EXTRA_BITS)
        result = sliced.matvec(values)
        return TwoFloat(result.hi * scale, result.lo * scale)


def find_exact_gram(design: Design) -> ExactGram | None:
    """Return the matrix, or None unless the columns are sparse and mostly indicators.

    The first call makes a pass, which also gives the design its sufficient statistics.
    """
    if not (design.dataset.is_in_memory and design.dataset.stored_per_row) or design.is_wide:
        return None
    dataset = design.dataset.in_memory()
    weights = np.ones(1) if dataset.weights is None else dataset.weights[dataset.is_used]
    weight_range = float(weights.max()) / float(weights.min())
    if weight_range > _MOST_MAGNIFICATION:
        return None
    if design.exact_products is None:
        is_indicator = find_indicators(dataset.X) & (design.term_part(design.shift) == 0)
        (others,) = np.nonzero(~is_indicator)
        if len(others) > min(2 * (dataset.stored_per_row or 0), is_indicator.sum()):
            return None
        _measure(design, others)
    assert design.exact_products is not None
    return ExactGram(design.exact_products, weight_range)


def _measure(design: Design, others: ndarray) -> None:
    """Make the pass. `others` are the terms that are not plain indicators."""
    design.require_room()
    first, p, size = design.first_term, design.n_params, len(design.shift)
    places = np.concatenate([np.arange(first), first + others, np.arange(p, size)])

    def other_columns(chunk: Chunk) -> Iterator[TwoFloat]:
        """Yield them one at a time, which keeps the scratch memory small."""
        if design.has_intercept:
            yield TwoFloat.of(np.ones(len(chunk.y)))
        shifts = design.term_part(design.shift)[others]
        yield from map(exact_sum, chunk.X.dense(others).T, -shifts)
        for at, shift in enumerate(design.shift[p:]):
            target = exact_sum(chunk.y[:, at].astype(np.float64, copy=False), -shift)
            yield target if chunk.offset is None else target - chunk.offset[:, at].astype(float)

    parts = design.dataset.reduce(
        lambda chunk: _chunk_parts(chunk, other_columns),
        _Parts.merge,
        Products(p * p, len(places) + _SCRATCH),
    )
    matrix = TwoFloat.of(np.zeros((size, size)))
    matrix[first:p, first:p] = parts.among_indicators
    matrix[first:p, places] = parts.across
    matrix[places, first:p] = parts.across.T
    matrix[places[:, None], places] = parts.among_others
    rounded = matrix.hi
    products = CrossProducts(rounded[:p, :p], rounded[:p, p:], rounded.diagonal()[p:])
    design.adopt_exact_products(matrix, design.wrap(products))


class _Parts(NamedTuple):
    """The weighted products of the indicators and of the other columns of Z."""

    among_indicators: TwoFloat
    across: TwoFloat
    among_others: TwoFloat

    def merge(self, other: "_Parts") -> "_Parts":
        return _Parts(*map(operator.add, self, other))


def _chunk_parts(chunk: Chunk, others: Callable[[Chunk], Iterator[TwoFloat]]) -> _Parts:
    """`others` gives the chunk's columns of Z that are not indicators."""
    X, n = chunk.X.sparse_part(), len(chunk.y)
    bits = 52 - n.bit_length()  # so many can be added n times without rounding

    left, to_left = slice_columns(others(chunk), bits // 2, 2)
    if chunk.weights is None:
        among_indicators = TwoFloat.of(X.gram())
        right, to_right = left, to_left
    else:
        slices = slice_columns([TwoFloat.of(chunk.weights)], bits, 1)[0]
        grams = (TwoFloat.of(X.gram(each[:, None])) for each in slices.T)
        among_indicators = sum(grams, next(grams))
        weighted = (column * chunk.weights for column in others(chunk))
        right, to_right = slice_columns(weighted, bits // 2, 2)

    across = _add_slices(TwoFloat.of(X.rmatvec(right)), to_right)
    among_others = _add_slices(_add_slices(TwoFloat.of(left.T @ right), to_right).T, to_left)
    return _Parts(among_indicators, across, among_others)


def _add_slices(products: TwoFloat, origins: ndarray) -> TwoFloat:
    """Add up the columns that come from slices of the same column. Each has its first slice."""
    starts = np.flatnonzero(np.diff(origins, prepend=-1))
    depths = np.arange(len(origins)) - starts[origins]
    total = products[:, starts]
    for depth in range(1, depths.max() + 1):
        (at,) = np.nonzero(depths == depth)
        total[:, origins[at]] += products[:, at]
    return total
