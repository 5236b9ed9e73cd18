"""The rows of a fit. A dataset maps a function over chunks of them, and merges the results."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from numpy import ndarray

from jaxreg.caching import cached_property
from jaxreg.data.arrays import (
    LARGEST_VALUE,
    RowNumbers,
    as_columns,
    check_weights,
    per_row,
    refuse_bad_values,
    refuse_cells,
)
from jaxreg.data.device import DeviceMatrix, DeviceWindows, is_worth_a_device
from jaxreg.data.feature_maps import as_feature_map
from jaxreg.data.matrices import (
    Index,
    LazyMatrix,
    Matrix,
    SelectedRows,
    SparseMatrix,
    is_compact,
    rows_with_nan,
    stored_per_row,
)
from jaxreg.data.missing import NONE_MISSING, MissingCounts, describe_missing
from jaxreg.data.schema import Schema
from jaxreg.data.sources import Merge
from jaxreg.errors import InputError
from jaxreg.linalg.blocks import Block, DenseBlock
from jaxreg.model.family import Family
from jaxreg.model.features import FeatureMap
from jaxreg.model.losses import Loss
from jaxreg.parallel import block_ranges, map_reduce, merge_pairwise
from jaxreg.progress import report

Result = TypeVar("Result")

LARGEST_EXPANSION = 250_000_000  # cells that a fit may hold beyond what X itself does: 2 GB

_SPARSE_WORK = 2**18  # stored values in a chunk, at least
_HELD_VALUES = 2**23  # of a table with factors, each of which then takes 8 bytes at most
_ROW_WORK = 8  # stored values that cost as much as a row does of itself


class Chunk(NamedTuple):
    """Some rows of positive weight: a block of X, and what goes with it."""

    numbers: RowNumbers  # where each row stands in the input
    X: Block
    y: ndarray  # (rows, targets), in the user's dtype
    weights: ndarray | None  # (rows,)
    offset: ndarray | None  # (rows, targets)

    def y_less_offset(self) -> ndarray:
        return self.y if self.offset is None else np.subtract(self.y, self.offset, dtype=float)

    def weights_or_ones(self) -> ndarray:
        return np.ones(len(self.y)) if self.weights is None else self.weights


class Products(NamedTuple):
    """Says that a pass only multiplies by X, which may then stay on a device, or sparse.

    The two sizes decide how many sparse rows make a chunk.
    """

    result_size: int  # the count of numbers in a chunk's result
    row_size: int = 0  # and of those that the function makes for each row


class Dataset(ABC):
    """Checked rows, whether arrays hold them (`ArrayDataset`) or a stream (`StreamDataset`)."""

    is_in_memory: ClassVar[bool]

    schema: Schema
    n_obs: int  # rows of positive weight
    total_weight: float
    n_targets: int  # columns of y; for softmax, one for each class
    n_chunks: int  # 0 if it is not known beforehand
    has_offset: bool
    stored_per_row: float | None  # if the terms are known to come in sparse blocks
    device: Any  # for the products with X, and for gradient steps
    classes: ndarray | None
    kept_classes: ndarray | None  # a mask, if y's columns are only some of the classes
    target_names: tuple[str, ...] | None
    missing_counts: MissingCounts

    @abstractmethod
    def reduce(
        self, function: Callable[[Chunk], Result], merge: Merge, products: Products | None = None
    ) -> Result:
        """Make one pass: apply `function` to every chunk, and merge the results pairwise."""

    @abstractmethod
    def in_memory(self) -> "ArrayDataset":
        """Return this dataset if any row can be taken at will, and otherwise raise."""

    @abstractmethod
    def require_repeat(self, reason: str) -> None:
        """Raise an error that gives `reason` if the rows can be read only once."""

    @abstractmethod
    def subset(self, selection: ndarray) -> Self:
        """Return the rows of a fold. `selection` comes from `Folds.rows`."""

    @abstractmethod
    def without(self, is_dropped: Callable[[Chunk], ndarray]) -> Self:
        """Return the dataset without the rows that this function marks in each chunk."""

    @abstractmethod
    def with_features(self, features: Any, may_centre: bool = False) -> Self:
        """Return the rows under a feature map. `may_centre` lets a polynomial move its origin."""

    @abstractmethod
    def uncentred(self) -> Self:
        """Return the rows under the user's own polynomial, in place of the centred one."""

    @abstractmethod
    def with_terms_of(self, other: Self) -> Self:
        """Return the rows under the feature map that `other` has learnt."""

    @abstractmethod
    def with_classes(self, kept: ndarray) -> Self:
        """Keep the columns of y for these classes only. A row of another class is then all zero."""

    @abstractmethod
    def log_weights(self) -> float:
        """Return the sum of the logarithms of the positive weights."""

    @abstractmethod
    def count_positive(self) -> ndarray:
        """Return how many rows have y > 0, for each target."""

    # Solvers need the next three only roughly, to start from.

    @abstractmethod
    def target_means(self) -> tuple[ndarray, ndarray]:
        """Return the means of a likelihood's y and of the offset. y's is never 0, nor a share 1."""

    @abstractmethod
    def target_median(self) -> ndarray:
        """Return the median of y − offset, for each target."""

    @abstractmethod
    def target_spread(self, centre: ndarray | float) -> ndarray:
        """Return how far y − offset typically lies from this centre, or 1 if it never does."""


@dataclass(eq=False)
class ArrayDataset(Dataset):
    """Views of the caller's arrays. Their values are checked by the pass that reads them."""

    X: Matrix  # (n, d)
    y: ndarray  # (n, k)
    weights: ndarray | None  # (n,)
    offset: ndarray | None  # (n, k)
    schema: Schema
    device: Any = None
    classes: ndarray | None = None
    kept_classes: ndarray | None = None
    target_names: tuple[str, ...] | None = None
    missing_counts: MissingCounts = NONE_MISSING

    is_in_memory = True

    def __post_init__(self) -> None:
        self.n_obs = len(self.y)
        self.total_weight = float(self.n_obs)
        if self.weights is not None:
            self.n_obs = int(np.count_nonzero(self.weights))
            self.total_weight = float(self.weights.sum(dtype=np.float64))
        self.n_targets = self.y.shape[1]
        self.has_offset = self.offset is not None
        self.stored_per_row = stored_per_row(self.X) if self.schema.features is None else None

        terms = self.schema.n_terms
        width = max(terms, self.schema.n_inputs) + self.n_targets
        if isinstance(self.X, LazyMatrix):  # gathering holds Python's lock, so take more at once
            width //= 2
        # With fewer than 2d rows, merging d×d results would cost as much as making them.
        self._ranges = block_ranges(len(self.y), width, least=2 * terms)
        self.n_chunks = len(self._ranges)
        self._held: list[Chunk] | None = None

    def reduce(
        self,
        function: Callable[[Chunk], Result],
        merge: Merge,
        products: Products | None = None,
        among: ndarray | None = None,
    ) -> Result:
        """`among` limits the pass to the rows with these numbers."""
        windows = self._windows if products and self.device else None

        def visit(numbers: RowNumbers) -> Result:
            chunk = self._take_window(windows, numbers, among) if windows else self.take(numbers)
            with np.errstate(invalid="ignore", over="ignore"):  # reported later, with the cell
                return function(chunk)

        if windows:
            return map_reduce(visit, merge, windows.ranges)
        if products and self._held is not None and products.row_size <= 1 and among is None:
            report(passes=1)
            with np.errstate(invalid="ignore", over="ignore"):
                return merge_pairwise(merge, map(function, self._held))
        is_sparse = bool(products and self.stored_per_row)
        ranges = self.sparse_ranges(products) if products and is_sparse else self._ranges
        size = len(ranges[0])
        parts: Sequence[RowNumbers] = ranges
        if among is not None:
            parts = np.split(among, range(size, len(among), size))
        if is_sparse and not isinstance(self.X, SparseMatrix):
            # Counting codes holds Python's lock, so threads would only hinder each other.
            report(passes=1)
            return merge_pairwise(merge, map(visit, parts))
        return map_reduce(visit, merge, parts, is_sparse)

    def for_many_passes(self) -> Self:
        """Return the same rows. Factors' codes are read once for all, unless they are very many."""
        has_codes = self.stored_per_row and not isinstance(self.X, SparseMatrix)
        if not has_codes or len(self.y) * (self.stored_per_row or 0) > _HELD_VALUES:
            return self
        other = copy.copy(self)
        ranges = self.sparse_ranges(Products(self.schema.n_terms**2))  # which suit a Hessian
        other._held = list(map(self.take, ranges))
        return other

    def sparse_ranges(self, products: Products) -> list[range]:
        """Divide the rows into an even number of chunks, each with more work than its result."""
        n = len(self.y)
        work = n * ((self.stored_per_row or 0) + products.row_size)
        least: float = _SPARSE_WORK
        if isinstance(self.X, SparseMatrix):  # whose chunks run in threads
            work += n * _ROW_WORK
            # Products with vectors are quicker on large chunks. A Gram matrix would copy those.
            if products.result_size < 2 * self.X.shape[1] * max(products.row_size, 1):
                least = min(max(work // 2, least), 4 * least)
        count = max(2 * int(work / max(least, 4 * products.result_size) / 2), 1)
        size = math.ceil(n / count)
        return [range(at, min(at + size, n)) for at in range(0, n, size)]

    def take(self, numbers: RowNumbers) -> Chunk:
        """Return these rows, less those of weight zero."""
        numbers, index, y, weights, offset = self.select(numbers)
        X = self.X.block(index) if isinstance(self.X, LazyMatrix) else DenseBlock(self.X[index])
        return Chunk(numbers, X, y, weights, offset)

    def select(
        self, numbers: RowNumbers
    ) -> tuple[RowNumbers, Index, ndarray, ndarray | None, ndarray | None]:
        """Return the fields of `take`'s chunk with an index in place of X, which is not read."""
        index = as_index(numbers)
        weights = None if self.weights is None else self.weights[index].astype(np.float64)
        if weights is not None and not weights.all():
            return self.select(np.asarray(numbers)[weights > 0])
        offset = None if self.offset is None else self.offset[index]
        return numbers, index, self.y[index], weights, offset

    def whole(self) -> Chunk:
        """Return all the rows of positive weight as one chunk."""
        self.require_room_for_all()
        return self.take(range(len(self.y)))

    def sample(self, size: int) -> Chunk:
        """Return about `size` evenly spaced rows, and the heaviest one."""
        return self.take(self.sample_numbers(size))

    @property
    def is_used(self) -> ndarray:
        """Whether each row has a positive weight."""
        return np.ones(len(self.y), bool) if self.weights is None else self.weights > 0

    def in_memory(self) -> Self:
        return self

    def require_repeat(self, reason: str) -> None:
        pass

    def subset(self, selection: ndarray) -> Self:
        numbers, _, y, weights, offset = self.select(selection)
        # A copy is quicker to read again, unless it would be far larger than X is as it stands.
        X: Matrix
        if not is_compact(self.X):
            X = self.X[as_index(numbers)]
        elif isinstance(self.X, LazyMatrix):
            X = self.X.take(np.asarray(numbers))
        else:
            X = SelectedRows(self.X, np.asarray(numbers))
        return replace(self, X=X, y=y, weights=weights, offset=offset)

    def without(self, is_dropped: Callable[[Chunk], ndarray]) -> Self:
        is_kept = np.ones(len(self.y), bool)

        def visit(chunk: Chunk) -> None:
            is_kept[as_index(chunk.numbers)] = ~is_dropped(chunk)

        self.reduce(visit, lambda *_: None, Products(1, 1))
        return self.reweighted(is_kept)

    def reweighted(self, counts: ndarray) -> Self:
        """Return the same rows, with each weight multiplied by a count, which may be zero."""
        return replace(self, weights=counts * (1.0 if self.weights is None else self.weights))

    def with_features(self, features: Any, may_centre: bool = False) -> Self:
        features = self.schema.beside_indicators(as_feature_map(features))
        self._require_room(features)
        # The map learns from a seeded draw of the rows.
        size = min(self.n_obs, features.rows_to_learn)
        numbers = np.sort(np.random.default_rng(0).choice(self.n_obs, size, replace=False))
        if self.weights is not None:
            numbers = np.flatnonzero(self.weights)[numbers]
        chunk = self.take(numbers)
        X = chunk.X.dense()
        if self.schema.columns:  # the map would stop at the first gap, and not know its column
            self._refuse_missing()
        self.schema.refuse_bad_values(X, chunk.numbers)
        # With fewer rows than terms, the answer is the smallest in the user's own terms.
        may_centre &= self.n_obs > features.count(self.schema.n_inputs)
        schema = self.schema.with_features(features, X, chunk.weights, may_centre)
        self._require_room(schema.features or features)  # a function's width is known only now
        return replace(self, schema=schema)

    def uncentred(self) -> Self:
        return replace(self, schema=self.schema.uncentred())

    def with_terms_of(self, other: Self) -> Self:
        return replace(self, schema=other.schema)

    def with_classes(self, kept: ndarray) -> Self:
        offset = None if self.offset is None else self.offset[:, kept]
        return replace(self, y=self.y[:, kept], offset=offset, kept_classes=kept)

    def log_weights(self) -> float:
        if self.weights is None:
            return 0.0
        parts = (self.weights[as_index(part)] for part in block_ranges(len(self.y), 1))
        return math.fsum(np.log(part + (part == 0), dtype=np.float64).sum() for part in parts)

    def count_positive(self) -> ndarray:
        return np.count_nonzero((self.y > 0) & self.is_used[:, None], axis=0)

    def target_means(self) -> tuple[ndarray, ndarray]:
        sample = self._sample_targets(4096)
        weights = sample.weights_or_ones()
        shares = weights / weights.sum()
        mean = shares @ sample.y
        is_extreme = (mean == 0) | (sample.y == 1).all(axis=0)  # the sample may lack a class
        mean = np.where(is_extreme, (len(shares) * mean + 0.5) / (len(shares) + 1), mean)
        return mean, 0 * mean if sample.offset is None else shares @ sample.offset

    def target_median(self) -> ndarray:
        y = self._sample_targets(64).y_less_offset()
        return np.sort(y, axis=0)[len(y) // 2].astype(np.float64)

    def target_spread(self, centre: ndarray | float) -> ndarray:
        distances = abs(self._sample_targets(256).y_less_offset() - centre)
        return np.array([np.median(each[each > 0]) if each.any() else 1.0 for each in distances.T])

    def require_room_for_all(self, remedy: str = "") -> None:
        if self.n_obs * self.X.shape[1] > LARGEST_EXPANSION and is_compact(self.X):
            raise InputError(
                f"this fit needs a dense copy of all of X in memory, and {self.n_obs:,}×"
                f"{self.X.shape[1]:,} is over the limit of {LARGEST_EXPANSION:,} numbers{remedy}"
            )

    def refuse_bad_values(self) -> None:
        """Read all the rows, and raise for the first NaN, infinity or value past the limit."""

        def check(chunk: Chunk) -> None:
            if not isinstance(self.X, SparseMatrix):
                self._refuse_bad_inputs(chunk)
            refuse_bad_values("y", chunk.y, chunk.numbers)
            if chunk.offset is not None:
                refuse_bad_values("offset", chunk.offset, chunk.numbers)

        if isinstance(self.X, SparseMatrix):  # whose rows are too long to make dense for a look
            for test in np.isnan, lambda values: abs(values) > LARGEST_VALUE:
                rows = self.X.cells(test)[0]
                self._refuse_bad_inputs(self.take(rows[self.is_used[rows]][:1]))
        self.reduce(check, lambda *_: None)

    def refuse_targets_outside(self, loss: Loss) -> None:
        """Raise for the first y that is out of a family's range. NaN is left to a later check."""
        if not isinstance(loss, Family) or loss.is_classifier:
            return
        is_outside = ~loss.accepts(self.y)
        if is_outside.any():
            is_outside &= self.is_used[:, None] & ~np.isnan(self.y)
            why = f"{type(loss).__name__} takes {loss.describe_range()}"
            refuse_cells("y", self.y, is_outside, range(len(self.y)), why)

    def _refuse_bad_inputs(self, chunk: Chunk) -> None:
        X = chunk.X.dense()
        if np.isnan(X).any():
            self._refuse_missing()
        self.schema.refuse_bad_values(X, chunk.numbers)

    def _refuse_missing(self) -> None:
        (rows,) = np.nonzero(rows_with_nan(self.X) & self.is_used)
        if len(rows):
            column = int(np.isnan(self.X[rows[:1]]).argmax())
            names = self.schema.input_names
            label = f" ({names[column]!r})" if self.schema.columns else ""
            raise InputError(
                f"X holds NaN at row {rows[0]}, column {column}{label}; "
                f"values are missing in {describe_missing(self.X, self.weights, names)}. "
                'Fill them, or pass missing="drop" or missing="mean"'
            )

    def _require_room(self, features: FeatureMap) -> None:
        features.require_room(self.schema.n_inputs)
        terms = features.count(self.schema.n_inputs)
        if (cells := min(self.n_obs, terms) * terms) > LARGEST_EXPANSION:
            raise InputError(
                f"the features make too many terms: {terms:,} on {self.n_obs:,} rows would need "
                f"{cells:,} numbers at once, and the limit is {LARGEST_EXPANSION:,}"
            )

    def sample_numbers(self, size: int) -> RowNumbers:
        numbers = range(0, len(self.y), math.ceil(len(self.y) / size))
        if self.weights is None or (heaviest := int(self.weights.argmax())) in numbers:
            return numbers
        return np.sort(np.append(np.arange(0, numbers.stop, numbers.step), heaviest))

    def _sample_targets(self, size: int) -> Chunk:
        """Return `sample`'s chunk without reading any column of X."""
        numbers, _, y, weights, offset = self.select(self.sample_numbers(size))
        return Chunk(numbers, DenseBlock(np.empty((len(y), 0))), y, weights, offset)

    def _take_window(
        self, windows: DeviceWindows, window: RowNumbers, among: ndarray | None
    ) -> Chunk:
        assert isinstance(window, range)
        wanted = window if among is None else among[(among >= window.start) & (among < window.stop)]
        numbers, _, y, weights, offset = self.select(wanted)
        return Chunk(numbers, windows.block(window, numbers), y, weights, offset)

    @cached_property
    def _windows(self) -> DeviceWindows | None:
        if self.schema.features is None and is_worth_a_device(self.X, self.device):
            return DeviceWindows(self.X, self.device)
        return None


def make_dataset(
    X: Matrix, y: Any, weights: Any, offset: Any, schema: Schema, device: Any = None
) -> ArrayDataset:
    """Check the types and shapes of what goes with X, and the weights. A 1-D y is one target."""
    y = as_columns("y", y)
    n = len(X)
    if n == 0:
        raise InputError("X has no rows")
    if len(y) != n:
        raise InputError(f"X has {n} rows but y has {len(y)}; their lengths must be equal")
    if y.shape[1] == 0:
        raise InputError("y has no columns")
    if offset is not None:
        offset = per_row("offset", offset, n, y.shape[1])
    if weights is not None:
        weights = check_weights(weights, n)
    if device is None and isinstance(X, DeviceMatrix):
        device = X.device
    return ArrayDataset(X, y, weights, offset, schema, device)


def as_index(numbers: RowNumbers) -> Index:
    """Return an index for these rows, which for a range takes a view and no copy."""
    if isinstance(numbers, range):
        return slice(numbers.start, numbers.stop, numbers.step)
    return numbers
