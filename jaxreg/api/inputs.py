"""From rows in memory to a checked problem for the solvers."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import check_weights, column_names
from jaxreg.data.dataset import Rows, check_rows, require_counts
from jaxreg.data.frames import positions, read_inputs
from jaxreg.data.labels import Order, declared_order, encode_labels
from jaxreg.data.missing import MissingCounts, count_missing, drop_incomplete_rows, require_policy
from jaxreg.data.schema import Missing, Schema
from jaxreg.design.design import Design
from jaxreg.design.scaling import measure_scaling
from jaxreg.errors import InputError, require_aligned
from jaxreg.model.losses import Loss, as_loss, require_solvable
from jaxreg.model.penalties import Penalty, require_penalty
from jaxreg.model.scaling import Method, Scaling, require_method
from jaxreg.solvers.choose import Problem
from jaxreg.solvers.coordinates import shift_for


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


# Telling rows in one array from scattered ones, for `fit`, `path` and `tune`.


# Checks of the loss, the penalty and the other options, whatever holds the rows.


LARGEST_LAMBDA = 1e200


def check_penalty(penalty: Any, data: Any) -> Penalty | None:
    """The penalty with its numbers as float64 arrays. A series goes by the names of X's columns."""
    require_penalty(penalty)
    if penalty is None:
        return None
    require_solvable(penalty=penalty)
    if not isinstance(penalty.positive, bool | np.bool_):
        raise InputError(f"positive must be True or False, not {penalty.positive!r}")
    ratio = np.asarray(penalty.ratio)
    if ratio.dtype.kind not in "fiu" or ratio.ndim or not 0 <= ratio <= 1:
        raise InputError(f"l1_ratio must be one number from 0 to 1, not {penalty.ratio!r}")
    lam = check_strength("the penalty's lam (λ)", _by_name(penalty.lam, data))
    factors = (
        None
        if penalty.factors is None
        else check_strength("factors", _by_name(penalty.factors, data), 1e40)
    )
    return replace(penalty, lam=lam, factors=factors)


def is_void(penalty: Penalty | None) -> bool:
    """Whether a checked penalty leaves the fit as it would be with none."""
    return penalty is None or not (penalty.positive or np.any(penalty.lam))


def _by_name(values: Any, data: Any) -> Any:
    if not hasattr(values, "keys"):
        return values
    terms = data.terms  # which for a stream takes a pass
    named, columns = {str(name): value for name, value in values.items()}, terms.columns
    if set(named) == set(terms.input_names):
        return [named[name] for name in terms.input_names]
    if columns and terms.encoding and set(named) == set(columns):
        return np.repeat([named[column] for column in columns], terms.encoding.widths)
    if columns and set(named) < set(columns):
        missing = [column for column in columns if column not in named]
        raise InputError(f"the penalty has no number for the columns {missing}")
    return values


def check_strength(name: str, values: Any, most: float = LARGEST_LAMBDA) -> ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "fiub" or not ((array >= 0) & (array.astype(float) <= most)).all():
        raise InputError(
            f"{name} must be finite and not negative (and {most:g} at most), "
            f"not {repr(values)[:80]}"
        )
    return array.astype(np.float64)


def check_options(loss: Any, intercept: bool, scale: Method | None, missing: Missing) -> Loss:
    """The checked loss."""
    if not isinstance(intercept, bool | np.bool_):
        raise InputError(f"intercept must be True or False, not {intercept!r}")
    if scale is not None:
        require_method(scale)
    require_policy(missing)
    loss = as_loss(loss)
    require_solvable(loss)
    if loss.rule:
        given = {name: value for name, value in vars(loss).items() if value is not None}
        numbers = list(map(np.asarray, given.values()))
        is_one = len(numbers) == 1 and numbers[0].dtype.kind in "fiu" and not numbers[0].ndim
        if not (loss.lacks_scale or (is_one and loss.is_valid())):
            raise InputError(f"{loss.rule}, but the loss is {loss!r}")
        loss = replace(loss, **{name: float(value) for name, value in given.items()})
    return loss
