"""The user's rows: checked once, then read in blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy import ndarray

from jaxreg.core.features import FeatureMap
from jaxreg.data.arrays import (
    LARGEST_WEIGHT,
    as_columns,
    column_names,
    column_rounding,
    refuse_bad_values,
    refuse_cells,
)
from jaxreg.data.parallel import map_reduce
from jaxreg.data.terms import Terms, as_feature_map
from jaxreg.errors import InputError

Result = TypeVar("Result")

LARGEST_EXPANSION = 250_000_000  # cells that a feature map may make a fit hold: 2 GB


class Block(NamedTuple):
    """Some rows of positive weight, in the user's dtype."""

    numbers: Sequence[int]  # where each row stands in the input
    X: ndarray
    y: ndarray
    weights: ndarray | None
    offset: ndarray | None


@dataclass(frozen=True)
class Rows:
    """Views of the caller's arrays. Their values are checked by the pass that reads them."""

    X: ndarray  # (n, d)
    y: ndarray  # (n, k)
    weights: ndarray | None  # (n,)
    offset: ndarray | None  # (n, k)
    n_obs: int
    total_weight: float
    terms: Terms

    def with_features(self, features: Any) -> "Rows":
        """These rows under a feature map, which learns from a seeded draw of them."""
        features = as_feature_map(features)
        self._require_room(features)
        numbers = np.random.default_rng(0).choice(
            self.n_obs, min(self.n_obs, features.rows_to_learn), replace=False
        )
        numbers.sort()
        block = self.take(
            numbers if self.weights is None else np.flatnonzero(self.weights)[numbers]
        )
        self.terms.refuse_bad_values(block.X, block.numbers)
        terms = self.terms.with_features(features, block.X, block.weights)
        self._require_room(terms.features or features)  # a function's width is known only now
        return replace(self, terms=terms)

    def _require_room(self, features: FeatureMap) -> None:
        features.require_room(self.terms.inputs)
        terms = features.count(self.terms.inputs)
        if (cells := min(self.n_obs, terms) * terms) > LARGEST_EXPANSION:
            raise InputError(
                f"the features make too many terms: {terms:,} on {self.n_obs:,} rows would need "
                f"{cells:,} numbers at once, and the limit is {LARGEST_EXPANSION:,}"
            )

    def refuse_bad_values(self, block: Block) -> None:
        self.terms.refuse_bad_values(block.X, block.numbers)
        refuse_bad_values("y", block.y, block.numbers)
        if block.offset is not None:
            refuse_bad_values("offset", block.offset, block.numbers)

    def log_weights(self) -> float:
        """The sum of the logarithms of the positive weights."""
        if self.weights is None:
            return 0.0
        parts = (self.weights[part.start : part.stop] for part in split(len(self.X), 1))
        return math.fsum(np.log(part[part > 0], dtype=np.float64).sum() for part in parts)

    def take(self, numbers: range | ndarray) -> Block:
        """These rows, less those of weight zero."""
        index: Any = numbers
        if isinstance(numbers, range):
            index = slice(numbers.start, numbers.stop, numbers.step)
        weights = None if self.weights is None else self.weights[index].astype(np.float64)
        if weights is not None and not weights.all():
            return self.take(np.asarray(numbers)[weights > 0])
        offset = None if self.offset is None else self.offset[index]
        return Block(numbers, self.X[index], self.y[index], weights, offset)  # type: ignore[arg-type]

    def whole(self) -> Block:
        return self.take(range(len(self.X)))

    def sample(self, size: int) -> Block:
        """About `size` rows from all over the input, the heaviest one among them."""
        numbers = range(0, len(self.X), -(-len(self.X) // size))
        if self.weights is None:
            return self.take(numbers)
        return self.take(np.union1d(numbers, [self.weights.argmax()]))

    def subset(self, numbers: ndarray) -> "Rows":
        """A copy of these rows, less those of weight zero."""
        return Rows.of(self.take(numbers), self.terms)

    @staticmethod
    def of(block: Block, terms: Terms) -> "Rows":
        _, X, y, weights, offset = block
        total = float(len(X) if weights is None else weights.sum())
        return Rows(X, y, weights, offset, len(X), total, terms)

    def reduce(
        self,
        function: Callable[[Block], Result],
        merge: Callable[..., Any],
        among: ndarray | None = None,
    ) -> Result:
        """The one pass: `function` of every block, merged. `among` limits it to those rows."""

        def visit(numbers: range | ndarray) -> Result:
            with np.errstate(invalid="ignore", over="ignore"):  # reported later, with the cell
                return function(self.take(numbers))

        if among is None:
            return map_reduce(visit, merge, self.blocks)
        size = len(self.blocks[0])
        return map_reduce(visit, merge, np.split(among, range(size, len(among), size)))

    @cached_property
    def blocks(self) -> list[range]:
        d = self.terms.count
        # With fewer than 2d rows, merging d×d results would cost as much as making them.
        return split(len(self.X), max(d, self.terms.inputs) + self.y.shape[1], least=2 * d)


def split(n: int, width: int, least: int = 1) -> list[range]:
    """Row ranges of 0.5 to 2 MB: small enough for a cache, and a small part of the whole."""
    cells = min(max(n * width // 64, 2**16), 2**18)
    size = max(cells // (width + 1), least, 1)
    return [range(start, min(start + size, n)) for start in range(0, n, size)]


def check_rows(
    X: Any, y: Any, weights: Any = None, offset: Any = None, terms: Terms | None = None
) -> Rows:
    """Check types, shapes and weights. A 1-D X is one feature, and a 1-D y one target."""
    table, X, y = X, as_columns("X", X), as_columns("y", y)
    terms = terms or Terms(X.shape[1], column_names(table), column_rounding(table, X))
    n = len(X)
    if n == 0:
        raise InputError("X has no rows")
    if len(y) != n:
        raise InputError(f"X has {n} rows but y has {len(y)}; their lengths must be equal")
    if y.shape[1] == 0:
        raise InputError("y has no columns")
    if offset is not None:
        offset = per_row("offset", offset, n, y.shape[1])
    if weights is None:
        return Rows(X, y, None, offset, n, float(n), terms)
    weights = check_weights(weights, n)
    total = float(weights.sum(dtype=np.float64))
    return Rows(X, y, weights, offset, int(np.count_nonzero(weights)), total, terms)


def per_row(name: str, values: Any, n: int, width: int = 1) -> ndarray:
    """An (n, width) array; one column stands for all of them."""
    array = as_columns(name, values)
    if len(array) != n:
        raise InputError(f"X has {n} rows but {name} has {len(array)}; their lengths must be equal")
    if array.shape[1] not in (1, width):
        raise InputError(f"{name} has {array.shape[1]} columns, but must have {width}")
    return np.broadcast_to(array, (n, width))


def check_weights(weights: Any, n: int) -> ndarray:
    column = per_row("weights", weights, n)
    least, most = float(column.min()), float(column.max())
    if not 0 <= least <= most < np.inf:
        why = "weights must be finite and not negative"
        refuse_cells("weights", column, ~np.isfinite(column) | (column < 0), range(n), why)
    if most == 0:
        raise InputError("weights are all zero, which leaves no rows")
    if not 1 / LARGEST_WEIGHT <= most <= LARGEST_WEIGHT:
        raise InputError(
            f"the largest of the weights is {most:g}; rescale them to bring it "
            f"between {1 / LARGEST_WEIGHT:g} and {LARGEST_WEIGHT:g}"
        )
    return column[:, 0]
