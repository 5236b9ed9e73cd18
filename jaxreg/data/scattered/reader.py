"""From a batch to checked rows: on the first pass by its own layout, and later by that of all."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.core.alignment import require_aligned
from jaxreg.core.features import FeatureMap
from jaxreg.core.losses import Loss
from jaxreg.data.arrays import check_weights, column_names, in_order
from jaxreg.data.encoding import (
    ColumnEncoding,
    Encoding,
    Missing,
    column_sums,
    learn_encoding,
    names_of,
)
from jaxreg.data.frames import RawColumns, positions, read_inputs
from jaxreg.data.labels import as_flags, as_labels, declared_order, distinct, refuse_negative
from jaxreg.data.maps import UserFunction
from jaxreg.data.missing import MissingCounts, count_missing, count_wanted, drop_incomplete_rows
from jaxreg.data.rows import Chunk, Rows, check_rows
from jaxreg.data.scattered.layout import BatchSchema
from jaxreg.data.scattered.source import Batch
from jaxreg.data.terms import Schema
from jaxreg.errors import InputError, NoRows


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
            rows = replace(rows, terms=replace(rows.terms, rounding=0.0, blur=0.0))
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
