"""From one batch of a stream to a dataset.

On the first pass each batch is encoded by its own schema, since a level may first appear anywhere.
Those schemas are merged, and later passes encode every batch by the result.
"""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import (
    Order,
    argsort_classes,
    as_flags,
    as_labels,
    check_weights,
    column_names,
    declared_order,
    distinct,
    require_few_classes,
    select_columns,
)
from jaxreg.data.dataset import ArrayDataset, make_dataset
from jaxreg.data.encoding import ColumnEncoding, Encoding, Missing
from jaxreg.data.feature_maps import UserFunction
from jaxreg.data.frames import RawColumns, categorical_positions, read_inputs
from jaxreg.data.matrices import Matrix
from jaxreg.data.missing import (
    NONE_MISSING,
    MissingCounts,
    count_missing,
    count_wanted,
    drop_incomplete_rows,
)
from jaxreg.data.schema import Schema, column_sums, learn_encoding, names_of, require_categories
from jaxreg.data.sources import Batch, Source
from jaxreg.errors import InputError, NoRows, listed, require_aligned
from jaxreg.linalg.factors import merge_extremes
from jaxreg.model.features import FeatureMap
from jaxreg.model.losses import Loss


@dataclass(frozen=True, eq=False)
class BatchSchema:
    """What some batches have shown of their columns and targets."""

    columns: tuple[str, ...] | None
    rounding: ndarray  # of each column
    encoding: Encoding
    # Each categorical column's labels in their declared order, or () if the batches differ in it.
    # None stands for any other column, plain text included.
    orders: tuple[Order, ...]
    corners: ndarray | None  # under a feature map, the least and the greatest of each number
    targets: int
    target_names: tuple[str, ...] | None
    has_offset: bool
    classes: ndarray | None  # sorted
    class_order: Order = None  # if all the batches declare the same

    def merge(self, other: "BatchSchema") -> "BatchSchema":
        for what, own, others in zip(_FACTS, self._facts(), other._facts(), strict=True):
            if own != others:
                raise InputError(
                    f"the batches differ in {what}: {repr(own)[:200]} and {repr(others)[:200]}"
                )
        if len({self.target_names, other.target_names} - {None}) > 1:
            raise InputError(f"the targets differ: {self.target_names} and {other.target_names}")
        orders = tuple(map(_common_order, self.orders, other.orders))
        inputs = map(_with_levels, self.encoding.inputs, other.encoding.inputs, orders)
        corners = self.corners
        if corners is not None and other.corners is not None:
            corners = merge_extremes(corners, other.corners)
        classes = self.classes
        if classes is not None and other.classes is not None:
            classes = _join_classes(classes, other.classes)
        return replace(
            self,
            rounding=np.maximum(self.rounding, other.rounding),
            encoding=replace(self.encoding, inputs=tuple(inputs)),
            orders=orders,
            corners=corners,
            classes=classes,
            class_order=self.class_order if self.class_order == other.class_order else None,
        )

    def settled(self, has_intercept: bool, n_obs: int) -> "BatchSchema":
        """Check the levels and choose the references, as a fit on all the rows at once would."""
        inputs = list(self.encoding.inputs)
        has_reference = has_intercept
        for at in self.encoding.categorical:
            is_text = self.orders[at] is None
            require_categories(inputs[at].name, inputs[at].levels, n_obs if is_text else None)
            inputs[at] = replace(inputs[at], has_reference=has_reference)
            has_reference = True  # with no intercept, the first column's levels stand in for one
        return replace(self, encoding=replace(self.encoding, inputs=tuple(inputs)))

    @property
    def ordered_classes(self) -> ndarray | None:
        """The classes in the order that the fit gives them."""
        if self.classes is None:
            return None
        return self.classes[argsort_classes(self.classes, self.class_order)]

    def to_schema(self, features: FeatureMap | None) -> Schema:
        """Return the schema that a fit remembers, under this feature map."""
        encoding = self.encoding
        rounding = self.rounding.repeat(encoding.widths)
        is_plain = encoding.missing == "raise" and all(e.kind == "number" for e in encoding.inputs)
        schema = Schema(
            len(rounding), self.columns, rounding, encoding=None if is_plain else encoding
        )
        if features is None:
            return schema
        corners = np.zeros((2, schema.n_inputs))
        corners[:, ~encoding.is_indicator] = self.corners
        return schema.with_features(schema.beside_indicators(features), corners, None)

    def indicators(self, count: int) -> ndarray:
        """Return which of `count` terms are indicators. A feature map puts them last."""
        flags = self.encoding.is_indicator
        return flags if self.corners is None else np.arange(count) >= count - flags.sum()

    def _facts(self) -> list[Any]:
        kinds = listed([each.kind for each in self.encoding.inputs], str, most=10**6)
        return [len(self.rounding), self.columns, kinds, self.targets, self.has_offset]


_FACTS = (
    "the number of columns",
    "the columns' names",
    "the columns' kinds (name a column of text with gaps in categorical=)",
    "the number of targets",
    "whether they have an offset",
)


def _common_order(a: Order, b: Order) -> Order:
    if a is None or b is None:
        return None
    return a if a == b else ()


def _with_levels(own: ColumnEncoding, other: ColumnEncoding, order: Order) -> ColumnEncoding:
    """Return a column's encoding with the levels of both, in the declared order or else sorted."""
    if own.levels == other.levels:
        return own
    levels = {*own.levels, *other.levels}
    ordered = [each for each in order or () if each in levels]
    if not ordered:
        ordered = sorted(levels, key=lambda level: (level is None, isinstance(level, str), level))
    require_categories(own.name, ordered, None)
    return replace(own, levels=tuple(dict.fromkeys(ordered)))


def _join_classes(a: ndarray, b: ndarray) -> ndarray:
    if (a.dtype.kind in "biuf") != (b.dtype.kind in "biuf"):  # NumPy would turn numbers into text
        a, b = a.astype(object), b.astype(object)
    classes = distinct(np.concatenate([a, b]))
    require_few_classes(classes)
    return classes


class _RawBatch(NamedTuple):
    """A batch whose incomplete rows have lost their weight, before any encoding."""

    columns: RawColumns
    y: Any
    weights: ndarray | None
    offset: Any
    target_names: tuple[str, ...] | None


@dataclass
class BatchReader:
    """Reads batches under the user's options. A batch with no rows to use gives None."""

    loss: Loss
    missing: Missing
    categorical: Any
    device: Any
    fills: ndarray | None = None  # each column's mean, for missing="mean"
    seen: BatchSchema | None = None  # of the batches so far, whose order of columns the rest take

    def find_fills(self, source: Source) -> None:
        """Make a pass for the means that fill missing values."""

        def visit(batch: Batch, _: int) -> ndarray | None:
            if (raw := self._read_raw(batch)) is None:
                return None
            self._remember(self._schema_of(raw))
            return column_sums(raw.columns.values, raw.weights)

        if (found := source.reduce(visit, np.add)) is not None:
            sums, totals = found
            if not totals.all():
                raise InputError(f"column {int(totals.argmin())} has no values to take a mean of")
            self.fills = sums / totals

    def read_alone(
        self, batch: Batch, features: FeatureMap | None
    ) -> tuple[ArrayDataset, BatchSchema] | None:
        """Encode a batch by its own schema. A classifier's labels are only noted, and y is zero."""
        if (raw := self._read_raw(batch)) is None:
            return None
        columns, y, weights, offset, _ = raw
        own = self._schema_of(raw)
        if self.loss.is_classifier:
            labels, used = as_labels(y, weights)
            own = replace(own, classes=distinct(labels[used]), class_order=declared_order(batch.y))
            y = np.zeros(len(labels))
            offset = None
        self._remember(own)
        schema = own.to_schema(None)
        dataset = self._make_dataset(schema.encode(columns), y, weights, offset, schema)
        if features is None:
            return dataset, own

        if isinstance(features, UserFunction) and own.encoding.categorical:
            raise InputError(
                "a features function needs numbers alone here; encode the categories in it"
            )
        corners = dataset.reduce(lambda chunk: chunk.X.extremes(), merge_extremes)
        corners = corners[:, ~own.encoding.is_indicator]
        dataset = dataset.with_features(features)
        if corners.shape[1] == 1:  # only all the rows tell whether its powers need two floats
            exact = replace(dataset.schema, rounding=0.0, absolute_rounding=0.0)
            dataset = replace(dataset, schema=exact)
        return dataset, replace(own, corners=corners)

    def read_again(self, batch: Batch, merged: BatchSchema, schema: Schema) -> ArrayDataset | None:
        """Encode a batch by the schema of all the batches."""
        if _is_empty(batch):
            return None
        X = schema.match(batch.X)
        y = select_columns("y", batch.y, merged.target_names)
        try:
            y, weights, offset = drop_incomplete_rows(
                schema.missing, X, y, batch.weights, batch.offset
            )
            if (classes := merged.ordered_classes) is not None:
                y = as_flags(*as_labels(y, weights), classes, self.loss)
            return self._make_dataset(X, y, weights, offset, schema)
        except NoRows:
            return None

    def count_missing(self, batch: Batch, dataset: ArrayDataset | None) -> MissingCounts:
        """Count what `read_alone` dropped and filled, given the dataset that it returned."""
        if self.missing == "raise":
            return NONE_MISSING
        if dataset is None:
            return MissingCounts(dropped=count_wanted(batch.weights, len(batch.y)))
        return count_missing(dataset.X, batch.weights, dataset.weights)

    def blank_columns(self, batch: Batch) -> tuple[str, ...]:
        """Name the columns with no value at all. They pass for numbers, but may hold text later."""
        if _is_empty(batch) or not (names := column_names(batch.X)):
            return ()
        columns = self._read_columns(batch.X)
        return tuple(compress(columns.names or names, column_sums(columns.values, None)[1] == 0))

    def _remember(self, schema: BatchSchema) -> None:
        # Merging also refuses a batch that does not fit, while it is known which batch that is.
        self.seen = self.seen.merge(schema) if self.seen else schema

    def _make_dataset(
        self, X: Matrix, y: Any, weights: Any, offset: Any, schema: Schema
    ) -> ArrayDataset:
        dataset = make_dataset(X, y, weights, offset, schema, self.device)
        dataset.refuse_targets_outside(self.loss)
        return dataset

    def _read_columns(self, X: Any) -> RawColumns:
        if seen := self.seen:
            return read_inputs(X, seen.encoding.categorical, seen.columns, self.missing)
        return read_inputs(X, categorical_positions(self.categorical, X), None, self.missing)

    def _read_raw(self, batch: Batch) -> _RawBatch | None:
        if _is_empty(batch):
            return None
        require_aligned(**batch._asdict())
        columns = self._read_columns(batch.X)
        y = select_columns("y", batch.y, self.seen.target_names) if self.seen else batch.y
        try:
            complete, weights, offset = drop_incomplete_rows(
                self.missing, columns.values, y, batch.weights, batch.offset
            )
            weights = None if weights is None else check_weights(weights, len(columns.values))
        except NoRows:
            return None
        return _RawBatch(columns, complete, weights, offset, column_names(y))

    def _schema_of(self, raw: _RawBatch) -> BatchSchema:
        columns = raw.columns
        width = columns.values.shape[1]
        orders: list[Order] = [None] * width
        non_numeric = dict(columns.non_numeric)
        for at, column in columns.non_numeric.items():
            if column.kind == "category":
                orders[at] = tuple(column.labels)
            elif column.labels:  # whether text is fit to be categories shows only in all the rows
                non_numeric[at] = column._replace(kind="category")
        learnt = learn_encoding(
            columns._replace(non_numeric=non_numeric), raw.weights, "raise", True
        )
        inputs = learnt.inputs if learnt else tuple(map(ColumnEncoding, names_of(columns)))
        if self.fills is not None:
            pairs = zip(inputs, self.fills.tolist(), strict=False)
            inputs = tuple(each if each.levels else replace(each, fill=x) for each, x in pairs)
        targets = np.shape(raw.y)[1] if np.ndim(raw.y) > 1 else 1
        return BatchSchema(
            columns=columns.names,
            rounding=np.broadcast_to(columns.rounding, width).copy(),
            encoding=Encoding(inputs, self.missing),
            orders=tuple(orders),
            corners=None,
            targets=targets,
            target_names=raw.target_names if targets > 1 else None,
            has_offset=raw.offset is not None,
            classes=None,
        )


def _is_empty(batch: Batch) -> bool:
    return not len(batch.y) and not np.shape(batch.X)[0]
