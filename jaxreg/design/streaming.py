"""The dataset and the design of rows that no one array holds: a stream, shards or partitions."""

# The attributes that every dataset has are worked out on first use here, which mypy objects to.
# mypy: disable-error-code="override"
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy import ndarray

from jaxreg.caching import cached_property
from jaxreg.data.arrays import EPS, require_classes
from jaxreg.data.batches import BatchReader, BatchSchema
from jaxreg.data.dataset import ArrayDataset, Chunk, Dataset, Products
from jaxreg.data.feature_maps import BesideIndicators, as_feature_map
from jaxreg.data.missing import MissingCounts
from jaxreg.data.schema import Schema
from jaxreg.data.sources import Batch, Merge, Source
from jaxreg.data.splits import StreamFolds
from jaxreg.design.basis import find_inverse_factor
from jaxreg.design.design import Design
from jaxreg.design.first_pass import FirstPass, make_first_pass, summarise_batch
from jaxreg.design.statistics import SufficientStatistics
from jaxreg.errors import InputError
from jaxreg.linalg.blocks import Block, DenseBlock
from jaxreg.linalg.extended import TwoFloat
from jaxreg.linalg.factors import norms
from jaxreg.model.features import FeatureMap, centre_if_needed
from jaxreg.model.losses import Loss

Result = TypeVar("Result")

# Limits on the estimated error of the coefficients, each relative to its size.
_WORTH_A_PASS = 1e-11
_NOT_GOOD_ENOUGH = 1e-9


class TargetSums(NamedTuple):
    """Sums over a stream, for each target. All but the count are weighted."""

    y: ndarray
    offset: ndarray
    quartiles: ndarray  # of y − offset, each chunk's own
    positive: ndarray  # the count of rows with y > 0


@dataclass(eq=False)
class StreamDataset(Dataset):
    """The rows of a source. The first pass is made when something is first asked about them."""

    source: Source
    reader: BatchReader
    has_intercept: bool  # without one, the first categorical column keeps all its levels
    with_extremes: bool  # whether a scaling will need those
    features: FeatureMap | None = None
    folds: StreamFolds = field(default_factory=StreamFolds)
    chosen: ndarray | None = None  # whether each fold is among these rows; by default all are
    kept_classes: ndarray | None = None
    filters: tuple[Callable[[Chunk], ndarray], ...] = ()  # each marks rows to leave out
    # One for each feature map so far. The datasets that are made from this one share the list.
    first_passes: list[tuple[FeatureMap | None, FirstPass]] = field(default_factory=list)

    is_in_memory = False
    n_chunks = 0
    stored_per_row = None

    def __post_init__(self) -> None:
        self.device = self.reader.device

    def __getstate__(self) -> dict[str, Any]:
        """A Dask task refers to this dataset, and must not take all the partitions along."""
        return vars(self) | {"source": None}

    @cached_property
    def first_pass(self) -> FirstPass:
        for features, earlier in self.first_passes:
            if features == self.features:
                return earlier
        if self.reader.missing == "mean" and self.reader.fills is None:
            self.reader.find_fills(self.source)
        arguments = self.source, self.reader, self.features, self.folds, self.with_extremes
        return self.accept(make_first_pass(*arguments))

    def accept(self, found: FirstPass) -> FirstPass:
        """Check the result of a first pass as a whole, and keep it."""
        if found.schema is None:
            raise InputError(
                "the batches hold no rows to fit; a generator that is used up has none"
            )
        if not all(found.folds):
            raise InputError(f"there are too few rows for {self.folds.size} folds")
        n_obs = sum(each.n_obs for each in found.folds if each)
        schema = found.schema.settled(self.has_intercept, n_obs)
        if schema.classes is not None:
            require_classes(schema.classes, schema.targets, self.reader.loss)
        found = found.under(schema)
        self.first_passes.append((self.features, found))
        return found

    @cached_property
    def batch_schema(self) -> BatchSchema:
        assert self.first_pass.schema is not None
        return self.first_pass.schema

    @cached_property
    def statistics(self) -> SufficientStatistics:
        """Those of the chosen folds, with an intercept. A classifier's targets are zero in them."""
        if self.filters:
            found = self._reduce_batches(self._summarise, SufficientStatistics.merge)
            assert found is not None
            return found
        folds = self.first_pass.folds
        chosen = range(len(folds)) if self.chosen is None else np.flatnonzero(self.chosen)
        return reduce(SufficientStatistics.merge, filter(None, (folds[at] for at in chosen)))

    @cached_property
    def schema(self) -> Schema:
        return self.batch_schema.to_schema(self.features)

    @cached_property
    def n_obs(self) -> int:
        return self.statistics.n_obs

    @cached_property
    def total_weight(self) -> float:
        return self.statistics.total_weight

    @cached_property
    def n_targets(self) -> int:
        if self.kept_classes is not None:
            return int(self.kept_classes.sum())
        classes = self.batch_schema.classes
        if classes is not None and self.reader.loss.is_joint:
            return len(classes)
        return self.batch_schema.targets

    @cached_property
    def has_offset(self) -> bool:
        return self.batch_schema.has_offset

    @cached_property
    def classes(self) -> ndarray | None:
        return self.batch_schema.ordered_classes

    @cached_property
    def target_names(self) -> tuple[str, ...] | None:
        return self.batch_schema.target_names

    @cached_property
    def missing_counts(self) -> MissingCounts:
        return self.first_pass.missing_counts

    def reduce(
        self, function: Callable[[Chunk], Result], merge: Merge, products: Products | None = None
    ) -> Result:
        reads_x = not (products and self.device)

        def visit_chunk(chunk: Chunk) -> tuple[ndarray, Result]:
            fingerprint = _fingerprint(chunk, reads_x)
            return fingerprint, function(chunk)

        def merge_both(a: tuple[ndarray, Result], b: tuple[ndarray, Result]) -> Any:
            return a[0] + b[0], merge(a[1], b[1])

        found = self._reduce_batches(
            lambda batch: batch.reduce(visit_chunk, merge_both, products), merge_both
        )
        fingerprint, result = found or (np.zeros(5), None)
        self._require_same_rows(fingerprint)
        return result  # type: ignore[return-value]

    def in_memory(self) -> ArrayDataset:
        raise InputError(
            "this kind of gradient descent needs all the rows in one array; use the exact solver, "
            "or jaxreg.train for a sharded X"
        )

    def require_repeat(self, reason: str) -> None:
        self.source.require_repeat(reason)

    def subset(self, selection: ndarray) -> Self:
        return replace(self, chosen=selection)

    def without(self, is_dropped: Callable[[Chunk], ndarray]) -> Self:
        return replace(self, filters=(*self.filters, is_dropped))

    def with_features(self, features: Any, may_centre: bool = False) -> Self:
        mapped = replace(self, features=fixed_map(features))
        return mapped._centred() if may_centre else mapped

    def uncentred(self) -> Self:
        return replace(self, features=self.features and self.features.uncentred())

    def with_terms_of(self, other: Self) -> Self:
        return replace(self, features=other.features)

    def with_classes(self, kept: ndarray) -> Self:
        return replace(self, kept_classes=kept)

    def log_weights(self) -> float:
        return self.statistics.log_weights

    def count_positive(self) -> ndarray:
        return self._target_sums.positive

    def target_means(self) -> tuple[ndarray, ndarray]:
        sums = self._target_sums
        return sums.y / self.total_weight, sums.offset / self.total_weight

    def target_median(self) -> ndarray:
        return self._target_sums.quartiles[1] / self.total_weight

    def target_spread(self, centre: ndarray | float) -> ndarray:
        distances = abs(self._target_sums.quartiles / self.total_weight - centre).max(axis=0)
        return np.where(distances > 0, distances, 1.0)

    def _reduce_batches(
        self, function: Callable[[ArrayDataset], Result], merge: Merge
    ) -> Result | None:
        """Make a pass of `function` over each batch that holds some of these rows."""
        schema, batch_schema = self.schema, self.batch_schema

        def visit(batch: Batch, start: int) -> Result | None:
            dataset = self.reader.read_again(batch, batch_schema, schema)
            if dataset is not None and self.chosen is not None:
                dataset = dataset.reweighted(self.chosen[self.folds.folds(start, len(dataset.y))])
            if dataset is None:
                return None
            if self.kept_classes is not None:
                dataset = dataset.with_classes(self.kept_classes)
            for is_dropped in self.filters:
                dataset = dataset.without(is_dropped)
            return function(dataset) if dataset.n_obs else None

        return self.source.reduce(visit, merge)

    def _summarise(self, batch: ArrayDataset) -> SufficientStatistics:
        if self.classes is not None:  # as on the first pass
            batch = replace(batch, y=np.zeros((len(batch.y), 1)), offset=None)
        return summarise_batch(batch, with_extremes=False)

    @cached_property
    def _known_sums(self) -> ndarray:
        """The sums of X's first column and of y, or NaN until a pass has found them."""
        y_mean = self.statistics.means()[self.statistics.n_params]
        return np.array([np.nan, y_mean * self.total_weight if self.classes is None else np.nan])

    def _require_same_rows(self, fingerprint: ndarray) -> None:
        count, sums, sizes = np.split(fingerprint, [1, 3])
        if count != self.n_obs or (abs(sums - self._known_sums) > 1e-10 * sizes).any():
            in_order = ", and for tune in the same order" if self.folds.size > 1 else ""
            raise InputError(
                "the batches differ between passes; the function must yield the same rows afresh "
                f"each time, with any seed reset{in_order}"
            )
        self._known_sums[:] = sums

    def _centred(self) -> Self:
        """Return the rows under a polynomial about their middle, if its powers need that."""
        found = self.batch_schema
        assert self.features is not None
        assert found.corners is not None
        rounding = np.delete(found.rounding, found.encoding.categorical)
        features = centre_if_needed(self.features, found.corners, rounding)
        if features is self.features:
            return self
        if not self.source.can_repeat:
            design = StreamDesign(self, True)
            if find_inverse_factor(design, np.zeros(design.n_params), None).dependence is None:
                return self
            self.require_repeat("powers of an input so far from zero take a second pass")
        return replace(self, features=features)

    @cached_property
    def _target_sums(self) -> TargetSums:
        def visit(chunk: Chunk) -> TargetSums:
            weights = chunk.weights_or_ones()
            y = weights @ chunk.y
            offset = 0 * y if chunk.offset is None else weights @ chunk.offset
            quartiles = np.zeros((3, len(y)))
            if needs_quartiles and len(weights):
                levels = [0.25, 0.5, 0.75]
                quartiles = np.quantile(chunk.y_less_offset(), levels, axis=0, method="nearest")
            return TargetSums(y, offset, weights.sum() * quartiles, (chunk.y > 0).sum(axis=0))

        needs_quartiles = self.reader.loss.follows_residual
        return self.reduce(visit, lambda a, b: TargetSums(*map(np.add, a, b)))


def _fingerprint(chunk: Chunk, reads_x: bool) -> ndarray:
    """Return the count of rows, the sums of X's first column and of y, and those of their sizes."""
    values = np.full((2, len(chunk.y)), np.nan)
    if reads_x and chunk.X.shape[1]:
        values[0] = chunk.X.dense(np.arange(1))[:, 0]
    values[1] = chunk.y[:, 0]
    if chunk.offset is not None:
        values[1] -= chunk.offset[:, 0]
    if chunk.weights is not None:
        values *= chunk.weights
    return np.array([len(chunk.y), *values.sum(axis=1), *abs(values).sum(axis=1)])


def fixed_map(features: Any) -> FeatureMap | None:
    """Return the user's feature map, which must have nothing left to learn from the rows."""
    if features is None:
        return None
    found = as_feature_map(features.map if isinstance(features, BesideIndicators) else features)
    if found.learns and any(value is None for value in vars(found).values()):
        raise InputError(
            f"{type(found).__name__} learns from rows, and here no one array holds them; "
            "fit it on a sample first, and pass that fit's .features"
        )
    return found


class StreamDesign(Design):
    """A stream's design. Least squares reads the factor from the first pass, and not the rows.

    That factor has the rows' cross-products, which is all that such a pass depends on.
    """

    dataset: StreamDataset
    _rereads = False

    def for_iterating(self, loss: Loss) -> Self:
        return super().for_iterating(loss).rereading(f"{type(loss).__name__} takes several passes")

    def rereading(self, reason: str) -> Self:
        self.dataset.require_repeat(reason)
        other = self.on(self.dataset, self._statistics)
        other._rereads = True
        return other

    def reduce_dense(
        self, function: Callable[[ndarray, ndarray | None], Result], merge: Merge
    ) -> Result:
        if self._rereads:
            return super().reduce_dense(function, merge)
        return function(self._factor(), None)

    def reduce_blocks(
        self,
        function: Callable[[Block, ndarray, ndarray | None], Result],
        merge: Merge,
        products: Products,
    ) -> Result:
        if self._rereads:
            return super().reduce_blocks(function, merge, products)
        A, targets = np.hsplit(self._factor(), [self.n_params])
        return function(DenseBlock(A), targets, None)

    def reduce_exact(
        self, function: Callable[[TwoFloat, ndarray | None], Result], merge: Merge
    ) -> Result:
        if self._rereads:
            return super().reduce_exact(function, merge)
        return function(TwoFloat.of(self._factor()), None)

    def is_accurate(self, theta: ndarray, inverse_factor: ndarray, rss: ndarray) -> bool:
        errors = self._relative_errors(theta, inverse_factor, rss)
        if self.dataset.source.can_repeat:
            return bool(errors.max() <= _WORTH_A_PASS)
        # An intercept that is small beside the terms it balances has no more digits to give.
        return bool(self.term_part(errors).max(initial=0) <= _NOT_GOOD_ENOUGH)

    def _factor(self) -> ndarray:
        """Return the first pass's factor under this design's shift, as a new array."""
        found, p = self.dataset.statistics, self.n_params
        if self.dataset.classes is None:
            shift = np.append(np.zeros(1 - self.first_term), self.shift)
            return found.rows_about(shift)[:, 1 - self.first_term :]
        shift = np.append(np.zeros(1 - self.first_term), [*self.shift[:p], 0])
        columns = found.rows_about(shift)[:, 1 - self.first_term : -1]
        return np.pad(columns, ((0, 0), (0, self.n_targets)))

    def _find_statistics(self) -> SufficientStatistics:
        statistics = self.wrap(self.wrap(factor=self._factor()).to_products())
        if self.has_intercept and (extremes := self.dataset.statistics.extremes) is not None:
            statistics.extremes = np.zeros((2, len(self.shift)))
            statistics.extremes[:, : self.n_params] = extremes[:, : self.n_params]
        return statistics

    def _find_shift(self) -> ndarray:
        means = self.dataset.statistics.means()
        if self.dataset.classes is None:
            return means
        return np.append(means[:-1], np.zeros(self.n_targets))

    def _rough_variances(self) -> ndarray:
        return self.statistics().centred_squares()[: self.n_params] / self.dataset.total_weight

    def _relative_errors(self, theta: ndarray, B: ndarray, rss: ndarray) -> ndarray:
        """Estimate what the factor's rounding does to b and to w, relative to their sizes."""
        first, p, n = self.first_term, self.n_params, self.dataset.n_obs
        lengths = np.sqrt(self.statistics().squares)
        column_lengths = lengths[:p, None]
        L = B.copy()  # an inverse factor for b and w, as B is for θ
        L[:first] -= self.shift[:p] @ B
        gain = norms(L.T)[:, None]
        size = norms(column_lengths * theta) + lengths[p:]
        residual_sd = np.sqrt(rss / n)
        # Rounding moves the fitted values, and it tilts the columns towards the residuals.
        errors = gain * size * min(math.sqrt(p / n), 1)
        errors += norms((column_lengths * B) @ L.T)[:, None] * residual_sd * math.sqrt(p)
        errors[:first] += size / math.sqrt(self.dataset.total_weight)  # that of the means
        errors *= EPS

        # A coefficient near zero is judged beside the others, and b by its standard error too.
        w, b = self.coefficients(theta)
        values = abs(self.join(b, w))
        minor = 1e-2 * size / np.where(column_lengths > 0, column_lengths, np.inf)
        beside_others = np.minimum(minor, 0.1 * abs(w).max(axis=0, initial=0))
        floor = np.where(values < 1e3 * errors, minor, beside_others)
        floor[:first] = np.maximum(floor[:first], gain[:first] * residual_sd)
        return errors / np.maximum(values, floor + 1e-300)
