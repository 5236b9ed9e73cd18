"""From a batch to checked rows: on the first pass by its own layout, and later by that of all."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import check_weights, column_names, in_order
from jaxreg.data.dataset import Chunk, Rows, check_rows, refuse_negative
from jaxreg.data.feature_maps import UserFunction
from jaxreg.data.frames import RawColumns, positions, read_inputs
from jaxreg.data.labels import (
    Order,
    argsort_classes,
    as_flags,
    as_labels,
    declared_order,
    distinct,
    require_few_classes,
)
from jaxreg.data.missing import MissingCounts, count_missing, count_wanted, drop_incomplete_rows
from jaxreg.data.schema import (
    ColumnEncoding,
    Encoding,
    Missing,
    Schema,
    column_sums,
    learn_encoding,
    names_of,
    require_categories,
)
from jaxreg.data.sources import Batch
from jaxreg.errors import InputError, NoRows, listed, require_aligned
from jaxreg.model.features import FeatureMap
from jaxreg.model.losses import Loss

# What some batches show of the columns. Layouts merge, so a level may first appear anywhere.


@dataclass(frozen=True, eq=False)
class BatchSchema:
    columns: tuple[str, ...] | None
    rounding: ndarray  # of each column
    encoding: Encoding
    orders: tuple[
        Any, ...
    ]  # each categorical column's labels in order, or () if batches differ; None for text
    corners: ndarray | None  # under a feature map, the least and the greatest of each number
    targets: int
    target_names: tuple[str, ...] | None
    has_offset: bool
    classes: ndarray | None
    class_order: Order = None  # if all the batches declare the same

    def merge(self, other: "BatchSchema") -> "BatchSchema":
        for what, own, others in zip(_FACTS, self._facts(), other._facts(), strict=True):
            if own != others:
                raise InputError(
                    f"the batches differ in {what}: {repr(own)[:200]} and {repr(others)[:200]}"
                )
        if len({self.target_names, other.target_names} - {None}) > 1:
            raise InputError(f"the targets differ: {self.target_names} and {other.target_names}")
        pairs = zip(self.orders, other.orders, strict=True)
        orders = tuple(None if None in (a, b) else a if a == b else () for a, b in pairs)
        inputs = map(_with_levels, self.encoding.inputs, other.encoding.inputs, orders)
        corners, classes = self.corners, self.classes
        if corners is not None and other.corners is not None:
            corners = np.array(
                [np.minimum(corners[0], other.corners[0]), np.maximum(corners[1], other.corners[1])]
            )
        if classes is not None and other.classes is not None:
            is_alike = (classes.dtype.kind in "biuf") == (other.classes.dtype.kind in "biuf")
            both = [each if is_alike else each.astype(object) for each in (classes, other.classes)]
            require_few_classes(classes := distinct(np.concatenate(both)))
        return replace(
            self,
            rounding=np.maximum(self.rounding, other.rounding),
            encoding=replace(self.encoding, inputs=tuple(inputs)),
            orders=orders,
            corners=corners,
            classes=classes,
            class_order=self.class_order if self.class_order == other.class_order else None,
        )

    def settled(self, intercept: bool, rows: int) -> "BatchSchema":
        """As a fit on all the rows at once would have it."""
        inputs = list(self.encoding.inputs)
        for at in self.encoding.categorical:
            is_text = self.orders[at] is None
            require_categories(inputs[at].name, inputs[at].levels, rows if is_text else None)
            inputs[at], intercept = replace(inputs[at], has_reference=intercept), True
        return replace(self, encoding=replace(self.encoding, inputs=tuple(inputs)))

    @property
    def ordered_classes(self) -> ndarray | None:
        """`classes`, which is kept sorted, in the order that the fit gives them."""
        if self.classes is None:
            return None
        return self.classes[argsort_classes(self.classes, self.class_order)]

    def terms(self, features: FeatureMap | None) -> Schema:
        encoding, rounding = self.encoding, self.rounding.repeat(self.encoding.widths)
        is_plain = encoding.missing == "raise" and all(e.kind == "number" for e in encoding.inputs)
        terms = Schema(
            len(rounding), self.columns, rounding, encoding=None if is_plain else encoding
        )
        if features is None:
            return terms
        corners = np.zeros((2, terms.inputs))
        corners[:, ~encoding.is_indicator] = self.corners
        return terms.with_features(terms.beside_indicators(features), corners, None)

    def indicators(self, count: int) -> ndarray:
        """Which of so many terms are indicators. A feature map puts them last."""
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


def _with_levels(
    own: ColumnEncoding, other: ColumnEncoding, order: tuple[Any, ...] | None
) -> ColumnEncoding:
    if own.levels == other.levels:
        return own
    levels = {*own.levels, *other.levels}
    ordered = [each for each in order or () if each in levels] or sorted(
        levels, key=lambda level: (level is None, isinstance(level, str), level)
    )
    require_categories(own.name, ordered, None)
    return replace(own, levels=tuple(dict.fromkeys(ordered)))


class _Read(NamedTuple):
    raw: RawColumns
    y: Any
    weights: ndarray | None
    offset: Any
    target_names: tuple[str, ...] | None


@dataclass
class BatchReader:
    loss: Loss
    missing: Missing
    categorical: Any
    device: Any
    fills: ndarray | None = None  # for missing="mean"
    model: BatchSchema | None = (
        None  # an earlier batch's, whose order of columns the later ones take
    )

    def sums(self, batch: Batch) -> ndarray | None:
        """For the means that fill the gaps."""
        if (found := self._raw(batch)) is None:
            return None
        self._note(self._layout(found))
        return column_sums(found.raw.values, found.weights)

    def alone(self, batch: Batch, features: FeatureMap | None) -> tuple[Rows, BatchSchema] | None:
        """A classifier's labels are only noted here, and its y is zero."""
        if (found := self._raw(batch)) is None:
            return None
        (raw, y, weights, offset, _), layout = found, self._layout(found)
        if self.loss.is_classifier:
            labels, used = as_labels(y, weights)
            layout = replace(
                layout, classes=distinct(labels[used]), class_order=declared_order(batch.y)
            )
            y, offset = np.zeros(len(labels)), None
        self._note(layout)
        terms = layout.terms(None)
        rows = self._rows(terms.encode(raw), y, weights, offset, terms)
        if features is None:
            return rows, layout
        if isinstance(features, UserFunction) and layout.encoding.categorical:
            raise InputError(
                "a features function needs numbers alone here; encode the categories in it"
            )
        corners = rows.reduce(_corners, np.maximum)[:, ~layout.encoding.is_indicator] * [[-1], [1]]
        rows = rows.with_features(features)
        if corners.shape[1] == 1:  # only all the rows tell whether its powers need two floats
            rows = replace(rows, terms=replace(rows.terms, rounding=0.0, absolute_rounding=0.0))
        return rows, replace(layout, corners=corners)

    def gaps(self, batch: Batch, rows: Rows | None) -> MissingCounts:
        """What `alone` dropped and filled, given the rows that it left."""
        if self.missing == "raise":
            return MissingCounts()
        if rows is None:
            return MissingCounts(count_wanted(batch.weights, len(batch.y)))
        return count_missing(rows.X, batch.weights, rows.weights)

    def blank_columns(self, batch: Batch) -> tuple[str, ...]:
        """Those with no value at all, which pass for numbers though they may be text elsewhere."""
        if _is_empty(batch) or not (names := column_names(batch.X)):
            return ()
        known = (
            self.model.encoding.categorical if self.model else positions(self.categorical, batch.X)
        )
        raw = read_inputs(batch.X, known, self.model.columns if self.model else None, self.missing)
        return tuple(compress(raw.names or names, column_sums(raw.values, None)[1] == 0))

    def among_all(self, batch: Batch, layout: BatchSchema, terms: Schema) -> Rows | None:
        if _is_empty(batch):
            return None
        X, y = terms.match(batch.X), in_order("y", batch.y, layout.target_names)
        try:
            y, weights, offset = drop_incomplete_rows(terms.missing, X, y, *batch[2:])
            if (classes := layout.ordered_classes) is not None:
                y = as_flags(*as_labels(y, weights), classes, self.loss)
            return self._rows(X, y, weights, offset, terms)
        except NoRows:
            return None

    def _note(self, layout: BatchSchema) -> None:
        """This also refuses a misfit while it is known which batch that is."""
        self.model = self.model.merge(layout) if self.model else layout

    def _rows(self, X: Any, y: Any, weights: Any, offset: Any, terms: Schema) -> Rows:
        rows = check_rows(X, y, weights, offset, terms, self.device)
        if self.loss.is_likelihood and not self.loss.is_classifier:
            refuse_negative(rows)
        return rows

    def _raw(self, batch: Batch) -> _Read | None:
        if _is_empty(batch):
            return None
        require_aligned(**batch._asdict())
        X, y, weights, offset = batch
        if model := self.model:
            raw = read_inputs(X, model.encoding.categorical, model.columns, self.missing)
            y = in_order("y", y, model.target_names)
        else:
            raw = read_inputs(X, positions(self.categorical, X), None, self.missing)
        try:
            known, weights, offset = drop_incomplete_rows(
                self.missing, raw.values, y, weights, offset
            )
            weights = None if weights is None else check_weights(weights, len(raw.values))
        except NoRows:
            return None
        return _Read(raw, known, weights, offset, column_names(y))

    def _layout(self, read: _Read) -> BatchSchema:
        raw, names, width = read.raw, read.target_names, read.raw.values.shape[1]
        # Whether text is fit to be categories shows only in all the rows.
        special = {
            at: each._replace(kind="category") if each.labels else each
            for at, each in raw.special.items()
        }
        learnt = learn_encoding(raw._replace(special=special), read.weights, "raise", True)
        inputs = learnt.inputs if learnt else tuple(map(ColumnEncoding, names_of(raw)))
        if self.fills is not None:
            pairs = zip(inputs, self.fills.tolist(), strict=False)
            inputs = tuple(
                each if each.levels else replace(each, fill=fill) for each, fill in pairs
            )
        orders = [raw.special.get(at) for at in range(width)]
        targets = (np.shape(read.y)[1:] or (1,))[0]
        return BatchSchema(
            columns=raw.names,
            rounding=np.broadcast_to(raw.rounding, width).copy(),
            encoding=Encoding(inputs, self.missing),
            orders=tuple(tuple(e.labels) if e and e.kind == "category" else None for e in orders),
            corners=None,
            targets=targets,
            target_names=names if targets > 1 else None,
            has_offset=read.offset is not None,
            classes=None,
        )


def _is_empty(batch: Batch) -> bool:
    return not len(batch.y) and not np.shape(batch.X)[0]


def _corners(block: Chunk) -> ndarray:
    X = block.X.astype(np.float64, copy=False)
    return np.array([-X.min(axis=0, initial=np.inf), X.max(axis=0, initial=-np.inf)])
