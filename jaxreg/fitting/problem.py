"""From the arguments that `fit`, `path` and `tune` share to a checked problem for the solvers."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.core.custom import as_loss
from jaxreg.core.losses import Loss
from jaxreg.core.penalties import Penalty, require_penalty
from jaxreg.core.scaling import Method, Scaling, require_method
from jaxreg.data.arrays import check_weights, column_names, in_order
from jaxreg.data.encoding import Missing
from jaxreg.data.frames import positions, read_inputs
from jaxreg.data.labels import as_labels, encode_labels, require_counts
from jaxreg.data.matrices import Stacked
from jaxreg.data.missing import require_policy, weigh_out
from jaxreg.data.rows import Rows, check_rows
from jaxreg.data.terms import Terms
from jaxreg.errors import InputError
from jaxreg.solvers.choose import Problem
from jaxreg.solvers.columns import measure_scaling
from jaxreg.solvers.coordinates import shift_for
from jaxreg.solvers.design import Design

LARGEST_LAMBDA = 1e200


class Data(NamedTuple):
    """Checked rows, and what the user asks of them besides features and a penalty."""

    rows: Rows
    loss: Loss
    intercept: bool
    scale: Method | None
    classes: ndarray | None
    target_names: tuple[str, ...] | None

    @property
    def is_used(self) -> ndarray:
        weights = self.rows.weights
        return np.ones(len(self.rows.X), bool) if weights is None else weights > 0

    @property
    def terms(self) -> Terms:
        return self.rows.terms

    def held_out(self, numbers: ndarray, features: Any, design: Design) -> Design:
        """These rows, under the terms and the shift of a design."""
        return design.on(replace(self.rows.subset(numbers), terms=design.rows.terms))

    def subset(self, numbers: ndarray) -> "Data":
        rows = self.rows.subset(numbers)
        if self.classes is not None and (rows.y.all(axis=0) | ~rows.y.any(axis=0)).any():
            raise InputError("a class is missing; each needs rows in every training set")
        return self._replace(rows=rows)

    def under(self, features: Any) -> "Setting":
        """Learn the features and the scaling from these rows."""
        rows = self.rows if features is None else self.rows.with_features(features)
        design = Design(rows, self.intercept)
        scaling = None if self.scale is None else measure_scaling(design, self.scale)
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
        return Problem(self.design, self.data.loss, self.design.price(penalty, unit), unit)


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
    terms: Terms | None = None,
    device: Any = None,
) -> Data:
    """`terms` are those of earlier rows, to encode these by."""
    loss, given = check_options(loss, intercept, scale, missing), y
    if terms is None:
        raw = read_inputs(X, positions(categorical, X))
        if not len(raw.values):
            raise InputError("X has no rows")
        y, weights, offset = weigh_out(missing, raw.values, y, weights, offset)
        is_plain = weights is None or (missing == "raise" and not raw.special)
        checked = None if is_plain else check_weights(weights, len(raw.values))
        terms = Terms.learn(raw, checked, missing, bool(intercept))
        X = terms.encode(raw)
    else:
        y, weights, offset = weigh_out(terms.missing, X, y, weights, offset)
    classes = None
    if loss.is_classifier:
        y, classes = encode_labels(y, weights, loss)
    rows = check_rows(X, y, weights, offset, terms, device)
    if loss.is_joint and offset is not None and np.shape(offset) != rows.y.shape:
        raise InputError(f"offset must have a column for each class, so the shape {rows.y.shape}")
    if loss.is_likelihood and not loss.is_classifier:
        require_counts(rows)
    names = column_names(given) if rows.y.shape[1] > 1 and not loss.is_joint else None
    return Data(rows, loss, bool(intercept), scale, classes, names)


def with_validation(train: Data, validation: Any) -> Data:
    """The training rows followed by the validation rows."""
    if not isinstance(validation, tuple | list) or not 2 <= len(validation) <= 4:
        raise InputError("validation must be (X, y), (X, y, weights) or (X, y, weights, offset)")
    X_held, y_held, held_weights, held_offset = (list(validation) + [None] * 2)[:4]
    rows, y_held = train.rows, in_order("y", y_held, train.target_names)
    y, weights, offset = rows.y, rows.weights, rows.offset
    if (offset is None) != (held_offset is None):
        raise InputError("an offset must be given for both the training and the validation rows")
    try:
        X_held = rows.terms.match(X_held)
        y_held, held_weights, held_offset = weigh_out(
            rows.terms.missing, X_held, y_held, held_weights, held_offset
        )
        if train.classes is not None:
            chosen = y.argmax(axis=1)[:, None] if train.loss.is_joint else y.astype(int)
            y, y_held = train.classes[chosen], as_labels(y_held, held_weights)[0]
            y, y_held = (
                each if y.dtype == y_held.dtype else each.astype(object) for each in (y, y_held)
            )
        targets = y_held if train.classes is None else np.zeros((len(y_held), rows.y.shape[1]))
        held = check_rows(X_held, targets, held_weights, held_offset, rows.terms)
        held.reduce(held.refuse_bad_values, lambda *_: None)
        if held.y.shape[1] != rows.y.shape[1]:
            raise InputError(f"y has {held.y.shape[1]} columns, not {rows.y.shape[1]}")
    except InputError as error:
        raise InputError(f"in validation, {error}") from error

    if weights is not None or held_weights is not None:  # rows without any get the others' mean
        given = [each for each in (rows, held) if each.weights is not None]
        mean = given[0].total_weight / given[0].n_obs
        weights = np.concatenate(
            [
                np.full(len(each.X), mean) if each.weights is None else each.weights
                for each in (rows, held)
            ]
        )
    X = Stacked(rows.X, held.X)
    y = np.concatenate([y, held.y if train.classes is None else y_held])
    offset = None if offset is None else np.concatenate([rows.offset, held.offset])  # type: ignore[arg-type]
    both = check_data(
        X,
        y,
        train.loss,
        weights,
        offset,
        train.intercept,
        train.scale,
        terms=rows.terms,
        device=rows.device,
    )
    return both._replace(target_names=train.target_names)


def check_penalty(penalty: Any, data: Any) -> Penalty | None:
    """The penalty with its numbers as float64 arrays. A series goes by the names of X's columns."""
    require_penalty(penalty)
    if penalty is None:
        return None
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
    if loss.rule:
        given = {name: value for name, value in vars(loss).items() if value is not None}
        numbers = list(map(np.asarray, given.values()))
        is_one = len(numbers) == 1 and numbers[0].dtype.kind in "fiu" and not numbers[0].ndim
        if not (loss.lacks_scale or (is_one and loss.is_valid())):
            raise InputError(f"{loss.rule}, but the loss is {loss!r}")
        loss = replace(loss, **{name: float(value) for name, value in given.items()})
    return loss
