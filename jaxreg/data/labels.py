"""Class labels: checking them, finding the classes, and encoding y as zeros and ones."""

from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import as_array, check_weights, is_missing, position
from jaxreg.errors import InputError
from jaxreg.model.losses import Loss

MOST_CLASSES = 1000

Order = tuple[Any, ...] | None  # the labels in the order that y declares, if it declares one


def encode_labels(y: Any, weights: Any, loss: Loss, order: Order) -> tuple[ndarray, ndarray]:
    """Return y as the zeros and ones of `as_flags`, and the classes in order."""
    labels, used = as_labels(y, weights)
    classes = distinct(labels[used])
    classes = classes[argsort_classes(classes, order)]
    require_classes(classes, labels.shape[1], loss)
    return as_flags(labels, used, classes, loss), classes


def as_labels(y: Any, weights: Any = None, name: str = "y") -> tuple[ndarray, Any]:
    """Return y as (n, targets), and an index of the rows of positive weight, which need labels."""
    labels = np.asarray(y) if isinstance(y, ndarray) else as_array(y)
    if labels.dtype.kind in "US" and isinstance(y, list | tuple):
        labels = np.asarray(y, dtype=object)  # NumPy would make the text "nan" of a missing label
    if labels.ndim not in (1, 2) or not labels.size:
        raise InputError(f"{name} must hold a label for each row, not have shape {labels.shape}")
    labels = labels.reshape(len(labels), -1)
    used = slice(None) if weights is None else check_weights(weights, len(labels)) > 0
    gaps = ~np.isfinite(labels) if labels.dtype.kind == "f" else is_missing(labels)
    is_absent = np.zeros(labels.shape, bool)
    is_absent[used] = gaps[used]
    if np.ma.is_masked(y):
        is_absent[used] |= y.mask.reshape(labels.shape)[used]
    if is_absent.any():
        row, column = np.argwhere(is_absent)[0]
        cell = (row, column) if labels.shape[1] > 1 else (row,)
        raise InputError(f"{name} holds NaN, infinity or a missing label at {position(cell)}")
    return labels, used


def declared_order(y: Any) -> Order:
    """Return the categories of a pandas `Categorical`, a Polars `Enum`, or a table of those."""
    is_table = hasattr(y, "columns") and hasattr(y, "dtypes")
    dtypes: Any = y.dtypes if is_table else [getattr(y, "dtype", None)]
    orders = {
        tuple(each.categories) if type(each).__name__ in ("CategoricalDtype", "Enum") else None
        for each in dtypes
    }
    return orders.pop() if len(orders) == 1 else None


def argsort_classes(classes: ndarray, order: Order) -> ndarray:
    """Return the indices that put sorted classes in this order. Those that it lacks come last."""
    places = {label: at for at, label in enumerate(order or ())}
    return np.argsort([places.get(label, len(places)) for label in classes], kind="stable")


def require_classes(classes: ndarray, targets: int, loss: Loss) -> None:
    shown = ", ".join(map(repr, classes[:4].tolist()))
    if len(classes) > 4:
        shown += ", …"
    if len(classes) < 2:
        raise InputError(f"y holds only one class, {shown}; a classifier needs at least two")
    if loss.is_joint and targets > 1:
        raise InputError("y must be one column of labels; for one-hot rows, pass y.argmax(axis=1)")
    if not loss.is_joint and len(classes) > 2:
        raise InputError(
            f"Logistic needs two classes, but y holds {len(classes):,}: {shown}. Use Softmax() for "
            "more; for proportions, give each row as a 0 and a 1, with the counts as weights"
        )
    require_few_classes(classes)


def require_few_classes(classes: ndarray) -> None:
    if len(classes) > MOST_CLASSES:
        raise InputError(
            f"y holds {len(classes):,} classes, such as {classes[:4].tolist()}, "
            f"and the limit is {MOST_CLASSES:,}; "
            "a y that is a quantity needs a regression loss"
        )


def as_flags(labels: ndarray, used: slice | ndarray, classes: ndarray, loss: Loss) -> ndarray:
    """Encode the labels one-hot for a joint loss, and otherwise as 1 for the second class."""
    k = len(classes) if loss.is_joint else labels.shape[1]
    # One column is float64, so that no pass need convert it. Several are bool, to save memory.
    flags = np.zeros((len(labels), k), bool if k > 1 else np.float64)
    flags[used] = labels[used] == (classes if loss.is_joint else classes[1:])
    return flags


def distinct(labels: ndarray) -> ndarray:
    """Return the distinct labels, sorted."""
    if labels.dtype.kind in "biuf":
        low, high = labels.min(), labels.max()
        if low < high and ((labels == low) | (labels == high)).all():  # far quicker than sorting
            return np.array([low, high])
    if labels.dtype.kind != "O":
        return np.unique(labels)
    try:
        found = sorted(set(labels.flat))
    except TypeError as error:
        raise InputError(
            "y mixes labels that cannot be ordered, such as text and numbers"
        ) from error
    if isinstance(found[0], bool | int | float):
        return np.array(found)
    return np.fromiter(found, object)
