"""`tune`'s validation rows, set below the training rows and encoded as those are."""

from typing import Any

import numpy as np

from jaxreg.core.alignment import require_aligned
from jaxreg.data.arrays import in_order
from jaxreg.data.labels import Order, as_labels
from jaxreg.data.matrices import StackedRows
from jaxreg.data.missing import count_missing, drop_incomplete_rows
from jaxreg.data.rows import check_rows
from jaxreg.errors import InputError
from jaxreg.fitting.problem import Data, check_data


def with_validation(train: Data, validation: Any, class_order: Order) -> Data:
    """The training rows followed by the validation rows."""
    if not isinstance(validation, tuple | list) or not 2 <= len(validation) <= 4:
        raise InputError("validation must be (X, y), (X, y, weights) or (X, y, weights, offset)")
    X_held, y_held, held_weights, held_offset = (list(validation) + [None] * 2)[:4]
    rows, y_held = train.rows, in_order("y", y_held, train.target_names)
    y, weights, offset = rows.y, rows.weights, rows.offset
    if (offset is None) != (held_offset is None):
        raise InputError("an offset must be given for both the training and the validation rows")
    try:
        require_aligned(X=X_held, y=y_held, weights=held_weights, offset=held_offset)
        given_weights = held_weights
        X_held = rows.terms.match(X_held)
        y_held, held_weights, held_offset = drop_incomplete_rows(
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
    X = StackedRows(rows.X, held.X)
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
        class_order=class_order,
    )
    gaps = train.gaps.merge(count_missing(held.X, given_weights, held.weights))
    return both._replace(target_names=train.target_names, gaps=gaps)
