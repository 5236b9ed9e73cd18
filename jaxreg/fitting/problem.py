"""From rows in memory to a checked problem for the solvers."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.core.alignment import require_aligned
from jaxreg.core.losses import Loss
from jaxreg.core.penalties import Penalty
from jaxreg.core.scaling import Method, Scaling
from jaxreg.data.arrays import check_weights, column_names
from jaxreg.data.encoding import Missing
from jaxreg.data.frames import positions, read_inputs
from jaxreg.data.labels import Order, declared_order, encode_labels, require_counts
from jaxreg.data.missing import MissingCounts, count_missing, drop_incomplete_rows
from jaxreg.data.rows import Rows, check_rows
from jaxreg.data.terms import Schema
from jaxreg.errors import InputError
from jaxreg.fitting.options import check_options
from jaxreg.solvers.choose import Problem
from jaxreg.solvers.columns import measure_scaling
from jaxreg.solvers.coordinates import shift_for
from jaxreg.solvers.design import Design


class Data(NamedTuple):
    """Checked rows, and what the user asks of them besides features and a penalty."""

    rows: Rows
    loss: Loss
    intercept: bool
    scale: Method | None
    classes: ndarray | None
    target_names: tuple[str, ...] | None
    gaps: MissingCounts = MissingCounts()
    may_centre: bool = False  # whether a polynomial may be fitted about another origin

    @property
    def is_used(self) -> ndarray:
        weights = self.rows.weights
        return np.ones(len(self.rows.X), bool) if weights is None else weights > 0

    @property
    def terms(self) -> Schema:
        return self.rows.terms

    def held_out(self, numbers: ndarray, features: Any, design: Design) -> Design:
        """These rows, under the terms and the shift of a design."""
        rows = replace(self.rows.subset(numbers), terms=design.rows.terms)
        kept = design.rows.kept_classes
        return design.on(rows if kept is None else rows.with_classes(kept))

    def subset(self, numbers: ndarray) -> "Data":
        """The training rows of a fold. Softmax goes without any class that they lack."""
        rows = self.rows.subset(numbers)
        if self.loss.is_joint:
            is_present = np.asarray(rows.y.any(axis=0))
            rows = rows.with_classes(is_present) if 1 < is_present.sum() < len(is_present) else rows
        if self.classes is not None and (rows.y.all(axis=0) | ~rows.y.any(axis=0)).any():
            raise InputError("a class is missing; each needs rows in every training set")
        return self._replace(rows=rows)

    def under(self, features: Any) -> "Setting":
        """Learn the features and the scaling from these rows."""
        rows, scaling = self.rows, None
        if features is not None:
            rows = rows.with_features(features, self.may_centre and self.intercept)
        design = Design(rows, self.intercept)
        if self.scale is not None:
            measured = design
            if rows.terms.is_centred:  # the scaling is that of the user's own terms
                measured = Design(replace(rows, terms=rows.terms.uncentred()), intercept=True)
            scaling = measure_scaling(measured, self.scale)
        if not self.loss.is_quadratic:
            design.shift = shift_for(design, self.loss)
        return Setting(design, self, scaling)


class Setting(NamedTuple):
    """The data under their features, with what has been learnt from them."""

    design: Design
    data: Data
    scaling: Scaling | None

    @property
    def unit(self) -> ndarray | None:
        return None if self.scaling is None else self.scaling.unit

    def problem(self, penalty: Penalty | None, unit: ndarray | None = None) -> Problem:
        unit = self.unit if unit is None else unit
        return Problem(
            self.design, self.data.loss, self.design.penalty_weights(penalty, unit), unit
        )


def check_data(
    X: Any,
    y: Any,
    loss: Any,
    weights: Any,
    offset: Any,
    intercept: bool,
    scale: Method | None,
    missing: Missing = "raise",
    categorical: Any = (),
    terms: Schema | None = None,
    device: Any = None,
    class_order: Order = None,
) -> Data:
    """`terms` and `class_order` are those of earlier rows, to encode these by."""
    loss, given, given_weights = check_options(loss, intercept, scale, missing), y, weights
    require_aligned(X=X, y=y, weights=weights, offset=offset)
    if terms is None:
        raw = read_inputs(X, positions(categorical, X), None, missing)
        if not len(raw.values):
            raise InputError("X has no rows")
        y, weights, offset = drop_incomplete_rows(missing, raw.values, y, weights, offset)
        is_plain = weights is None or (missing == "raise" and not raw.special)
        checked = None if is_plain else check_weights(weights, len(raw.values))
        terms = Schema.learn(raw, checked, missing, bool(intercept))
        X = terms.encode(raw)
    else:
        y, weights, offset = drop_incomplete_rows(terms.missing, X, y, weights, offset)
    classes = None
    if loss.is_classifier:
        y, classes = encode_labels(y, weights, loss, class_order or declared_order(given))
    rows = check_rows(X, y, weights, offset, terms, device)
    if loss.is_joint and offset is not None and np.shape(offset) != rows.y.shape:
        raise InputError(f"offset must have a column for each class, so the shape {rows.y.shape}")
    if loss.is_likelihood and not loss.is_classifier:
        require_counts(rows)
    names = column_names(given) if rows.y.shape[1] > 1 and not loss.is_joint else None
    gaps = MissingCounts() if missing == "raise" else count_missing(X, given_weights, rows.weights)
    return Data(rows, loss, bool(intercept), scale, classes, names, gaps)
