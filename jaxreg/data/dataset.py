"""The user's rows: checked once, then read in blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy import ndarray

from jaxreg import backend
from jaxreg.caching import cached_property
from jaxreg.data import device as resident
from jaxreg.data.arrays import as_columns, check_weights, per_row, refuse_bad_values, refuse_cells
from jaxreg.data.device import DeviceMatrix, DeviceWindows
from jaxreg.data.feature_maps import as_feature_map
from jaxreg.data.matrices import LazyMatrix, Matrix, SelectedRows, block_ranges, is_compact
from jaxreg.data.missing import describe_missing
from jaxreg.data.schema import Schema
from jaxreg.errors import InputError
from jaxreg.model.features import FeatureMap
from jaxreg.parallel import map_reduce

Result = TypeVar("Result")

LARGEST_EXPANSION = 250_000_000  # cells that a fit may hold beyond what X itself does: 2 GB


class Chunk(NamedTuple):
    """Some rows of positive weight, in the user's dtype."""

    numbers: Sequence[int]  # where each row stands in the input
    X: ndarray
    y: ndarray
    weights: ndarray | None
    offset: ndarray | None


@dataclass(frozen=True)
class Rows:
    """Views of the caller's arrays. Their values are checked by the pass that reads them."""

    X: Matrix  # (n, d)
    y: ndarray  # (n, k)
    weights: ndarray | None  # (n,)
    offset: ndarray | None  # (n, k)
    n_obs: int
    total_weight: float
    terms: Schema
    device: Any = None  # for the products with X, and for gradient steps
    kept_classes: ndarray | None = None  # a mask, if y's columns are only some of the classes

    is_local: ClassVar[bool] = True  # whether any row can be taken at will

    def with_features(self, features: Any, may_centre: bool = False) -> "Rows":
        """These rows under a feature map, which learns from a seeded draw of them."""
        features = self.terms.beside_indicators(as_feature_map(features))
        self._require_room(features)
        numbers = np.random.default_rng(0).choice(
            self.n_obs, min(self.n_obs, features.rows_to_learn), replace=False
        )
        numbers.sort()
        block = self.take(
            numbers if self.weights is None else np.flatnonzero(self.weights)[numbers]
        )
        if self.terms.columns:  # the map would stop at the first gap, and not know its column
            self._refuse_gaps()
        self.terms.refuse_bad_values(block.X, block.numbers)
        # With fewer rows than terms, the answer is the smallest in the user's own terms.
        may_centre &= self.n_obs > features.count(self.terms.inputs)
        terms = self.terms.with_features(features, block.X, block.weights, may_centre)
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

    def _refuse_gaps(self) -> None:
        for block in map(self.take, self.blocks):
            if len(gaps := np.argwhere(np.isnan(block.X))):
                (row, column), names = gaps[0], self.terms.input_names
                raise InputError(
                    f"X holds NaN at row {block.numbers[row]}, column {column}"
                    + f" ({names[column]!r})" * bool(self.terms.columns)
                    + f"; values are missing in {describe_missing(self.X, self.weights, names)}. "
                    'Fill them, or pass missing="drop" or missing="mean"'
                )

    def refuse_bad_values(self, block: Chunk) -> None:
        if np.isnan(block.X).any():
            self._refuse_gaps()
        self.terms.refuse_bad_values(block.X, block.numbers)
        refuse_bad_values("y", block.y, block.numbers)
        if block.offset is not None:
            refuse_bad_values("offset", block.offset, block.numbers)

    def log_weights(self) -> float:
        """The sum of the logarithms of the positive weights."""
        if self.weights is None:
            return 0.0
        parts = (self.weights[part.start : part.stop] for part in block_ranges(len(self.X), 1))
        return math.fsum(np.log(part + (part == 0), dtype=np.float64).sum() for part in parts)

    def take(self, numbers: range | ndarray) -> Chunk:
        """These rows, less those of weight zero."""
        numbers, index, y, weights, offset = self.select(numbers)
        return Chunk(numbers, self.X[index], y, weights, offset)

    def select(self, numbers: range | ndarray) -> tuple[Any, Any, ndarray, Any, Any]:
        """The same with an index in place of X, which is not read."""
        index: Any = numbers
        if isinstance(numbers, range):
            index = slice(numbers.start, numbers.stop, numbers.step)
        weights = None if self.weights is None else self.weights[index].astype(np.float64)
        if weights is not None and not weights.all():
            return self.select(np.asarray(numbers)[weights > 0])
        offset = None if self.offset is None else self.offset[index]
        return numbers, index, self.y[index], weights, offset

    def require_room_for_all(self) -> None:
        if self.n_obs * self.X.shape[1] > LARGEST_EXPANSION and is_compact(self.X):
            raise InputError(
                f"this fit needs a dense copy of all of X in memory, and {self.n_obs:,}×"
                f"{self.X.shape[1]:,} is over the limit of {LARGEST_EXPANSION:,} numbers"
            )

    def whole(self) -> Chunk:
        self.require_room_for_all()
        return self.take(range(len(self.X)))

    def sample(self, size: int) -> Chunk:
        """About `size` rows from all over the input, the heaviest one among them."""
        numbers = range(0, len(self.X), -(-len(self.X) // size))
        if self.weights is None:
            return self.take(numbers)
        if (heaviest := int(self.weights.argmax())) in numbers:
            return self.take(numbers)
        return self.take(np.sort(np.append(np.arange(0, numbers.stop, numbers.step), heaviest)))

    def subset(self, numbers: ndarray) -> "Rows":
        """These rows, less those of weight zero: a copy, unless that would be far larger."""
        numbers, _, *rest = self.select(numbers)
        X: Any = SelectedRows(self.X, numbers) if is_compact(self.X) else self.X[numbers]
        return replace(Rows.of(Chunk(numbers, X, *rest), self.terms), device=self.device)

    def only(self, is_kept: ndarray) -> "Rows | None":
        """With no weight on the other rows, which keep their numbers. None if that leaves none."""
        weights = is_kept * (1.0 if self.weights is None else self.weights)
        used, total = int(np.count_nonzero(weights)), float(weights.sum(dtype=np.float64))
        return replace(self, weights=weights, n_obs=used, total_weight=total) if used else None

    def with_classes(self, kept: ndarray) -> "Rows":
        """With the columns of y for only these classes. A row of another class is then all zero."""
        offset = None if self.offset is None else self.offset[:, kept]
        return replace(self, y=self.y[:, kept], offset=offset, kept_classes=kept)

    @staticmethod
    def of(block: Chunk, terms: Schema) -> "Rows":
        _, X, y, weights, offset = block
        total = float(len(X) if weights is None else weights.sum())
        return Rows(X, y, weights, offset, len(X), total, terms)

    def reduce(
        self,
        function: Callable[[Chunk], Result],
        merge: Callable[..., Any],
        among: ndarray | None = None,
        on_device: bool = False,
    ) -> Result:
        """The one pass: `function` of every block, merged. `among` limits it to those rows.

        With `on_device`, the function must also take blocks whose X is a `DeviceBlock`.
        """

        def visit_window(window: range) -> Result:
            own = (
                window if among is None else among[(among >= window.start) & (among < window.stop)]
            )
            numbers, _, *rest = self.select(own)
            with np.errstate(invalid="ignore", over="ignore"):
                return function(Chunk(numbers, windows.block(window, numbers), *rest))  # type: ignore[union-attr, arg-type]

        def visit(numbers: range | ndarray) -> Result:
            with np.errstate(invalid="ignore", over="ignore"):  # reported later, with the cell
                return function(self.take(numbers))

        if on_device and self.device and (windows := self._windows):
            return map_reduce(visit_window, merge, windows.ranges)
        if among is None:
            return map_reduce(visit, merge, self.blocks)
        size = len(self.blocks[0])
        return map_reduce(visit, merge, np.split(among, range(size, len(among), size)))

    @cached_property
    def _windows(self) -> DeviceWindows | None:
        is_large = len(self.X) * self.X.shape[1] >= resident.LEAST_CELLS
        if is_large and self.terms.features is None and backend.is_accelerator(self.device):
            return DeviceWindows(self.X, self.device)
        return None

    @cached_property
    def blocks(self) -> list[range]:
        d = self.terms.count
        width = max(d, self.terms.inputs) + self.y.shape[1]
        if isinstance(
            self.X, LazyMatrix
        ):  # gathering holds Python's lock, so its blocks are larger
            width //= 2
        # With fewer than 2d rows, merging d×d results would cost as much as making them.
        return block_ranges(len(self.X), width, least=2 * d)


def check_rows(
    X: Matrix, y: Any, weights: Any, offset: Any, terms: Schema, device: Any = None
) -> Rows:
    """Check the types and shapes of what goes with X, and the weights. A 1-D y is one target."""
    y = as_columns("y", y)
    n, device = len(X), device or (X.device if isinstance(X, DeviceMatrix) else None)
    if n == 0:
        raise InputError("X has no rows")
    if len(y) != n:
        raise InputError(f"X has {n} rows but y has {len(y)}; their lengths must be equal")
    if y.shape[1] == 0:
        raise InputError("y has no columns")
    if offset is not None:
        offset = per_row("offset", offset, n, y.shape[1])
    if weights is None:
        return Rows(X, y, None, offset, n, float(n), terms, device)
    weights = check_weights(weights, n)
    total = float(weights.sum(dtype=np.float64))
    return Rows(X, y, weights, offset, int(np.count_nonzero(weights)), total, terms, device)


def require_counts(rows: Rows) -> None:
    """Refuse a negative y, and one with no positive entry. Counts need not be whole."""
    if not refuse_negative(rows).any(axis=0).all():
        raise InputError("y is zero in every row, so a Poisson fit has no minimum")


def refuse_negative(rows: Rows) -> ndarray:
    """y, with zero in the rows of no weight."""
    y = rows.y if rows.weights is None else np.where(rows.weights[:, None] > 0, rows.y, 0)
    refuse_cells("y", y, y < 0, range(len(y)), "Poisson counts cannot be negative")
    return y
