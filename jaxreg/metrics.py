"""The usual measures of predictions. Each takes the truth first, and optional row weights."""

from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import (
    Order,
    argsort_classes,
    as_columns,
    as_labels,
    check_weights,
    column_names,
    declared_order,
    refuse_bad_values,
    refuse_cells,
    select_columns,
)
from jaxreg.errors import InputError, require_aligned


def mse(y: Any, predicted: Any, weights: Any = None) -> float:
    """Return the mean squared error, averaged over targets. It is twice the mean `Squared` loss."""
    y, predicted, share = _check_numbers(y, predicted, weights)
    return float(np.mean(share @ (y - predicted) ** 2))


def rmse(y: Any, predicted: Any, weights: Any = None) -> float:
    """Return the square root of `mse`."""
    return mse(y, predicted, weights) ** 0.5


def mae(y: Any, predicted: Any, weights: Any = None) -> float:
    """Return the mean absolute error."""
    y, predicted, share = _check_numbers(y, predicted, weights)
    return float(np.mean(share @ abs(y - predicted)))


def r_squared(y: Any, predicted: Any, weights: Any = None) -> float:
    """Return the explained share of y's variance, averaged over targets; NaN if y is constant."""
    y, predicted, share = _check_numbers(y, predicted, weights)
    shifted = y - y[0]  # so that a constant y has a variance of exactly zero
    total = share @ (shifted - share @ shifted) ** 2
    return float(np.mean(1 - share @ (y - predicted) ** 2 / np.where(total > 0, total, np.nan)))


def accuracy(y: Any, predicted: Any, weights: Any = None) -> float:
    """Return the share of labels that are right."""
    y, predicted, share = _check_labels(y, predicted, weights)
    return float(np.mean(share @ (y == predicted)))


def confusion_matrix(y: Any, predicted: Any, weights: Any = None) -> ndarray:
    """Return counts or summed weights, by true class in rows and predicted class in columns."""
    order = declared_order(y)
    y, predicted, _ = _check_labels(y, predicted, weights)
    if y.shape[1] > 1:
        raise InputError("a confusion matrix needs one column of labels")
    classes, (true, guess) = _encode_classes(np.concatenate([y, predicted], axis=1).T, order)
    if weights is not None:
        weights = np.ravel(weights)
        weights = weights[weights > 0]
    k = len(classes)
    return np.bincount(true * k + guess, weights, k * k).reshape(k, k)


def log_loss(y: Any, probabilities: Any, weights: Any = None, classes: Any = None) -> float:
    """Return the mean of −log of each true label's probability.

    `probabilities` has a column for each of `classes`, which are by default those of y in order.
    A single column is taken as the probability of the second of two classes.
    """
    labels, chances, share = _check_scores(y, probabilities, "probabilities", weights)
    is_bad = (chances < 0) | (chances > 1)
    refuse_cells("probabilities", chances, is_bad, range(len(chances)), "each must be from 0 to 1")
    if classes is None:
        classes, _ = _encode_classes(labels, declared_order(y))
    classes = np.asarray(classes)
    if chances.shape[1] == 1:
        chances = np.hstack([1 - chances, chances])
    if (off := abs(chances.sum(axis=1) - 1)).max() > 1e-3:
        raise InputError(
            f"each row of probabilities must add up to 1, but one is off by {off.max():.3g}"
        )
    matches = labels == classes
    if len(classes) != chances.shape[1] or not matches.any(axis=1).all():
        raise InputError(
            f"the {chances.shape[1]} columns of probabilities do not go with y's labels; "
            "pass classes=fit.classes, which must hold them all"
        )
    with np.errstate(divide="ignore"):
        return float(share @ -np.log(chances[matches]))


def roc_auc(y: Any, scores: Any, weights: Any = None, classes: Any = None) -> float:
    """Return the chance that a row of the second class outscores one of the first.

    Ties count half. Of two columns of scores, as from `predict_proba`, the second is used.
    `classes` gives the order, by default y's own.
    """
    labels, scores, share = _check_scores(y, scores, "scores", weights)
    order = declared_order(y) if classes is None else tuple(classes)
    classes, codes = _encode_classes(labels, order)
    if len(classes) != 2 or scores.shape[1] > 2:
        raise InputError(f"roc_auc needs two classes and their scores, but y holds {len(classes)}")
    rank = np.unique(scores[:, -1], return_inverse=True)[1]
    first, second = (np.bincount(rank, share * (codes[:, 0] == code)) for code in (0, 1))
    return float(second @ (np.cumsum(first) - first / 2) / (first.sum() * second.sum()))


def _check_numbers(y: Any, predicted: Any, weights: Any) -> tuple[ndarray, ndarray, ndarray]:
    """Return y and the predictions for the rows of positive weight, and those rows' shares."""
    are_frames = hasattr(y, "columns") and hasattr(predicted, "columns")
    if are_frames and set(column_names(y) or ()) == set(column_names(predicted) or ()):
        predicted = select_columns("predicted", predicted, column_names(y))
    require_aligned(y=y, predicted=predicted, weights=weights)
    y = as_columns("y", y)
    predicted = as_columns("predicted", predicted)
    used, share = _weight_shares(y, predicted.shape, weights)
    return _finite_rows("y", y, used), _finite_rows("predicted", predicted, used), share


def _check_labels(y: Any, predicted: Any, weights: Any) -> tuple[ndarray, ndarray, ndarray]:
    require_aligned(y=y, predicted=predicted, weights=weights)
    y = as_labels(y, weights)[0]
    predicted = as_labels(predicted, name="predicted")[0]
    used, share = _weight_shares(y, predicted.shape, weights)
    if isinstance(y[used[0], 0], str) != isinstance(predicted[used[0], 0], str):
        raise InputError("one of y and predicted holds text, and the other numbers")
    if predicted.dtype.kind == "f" and not np.isin(predicted[predicted % 1 != 0], y).all():
        raise InputError(
            "predicted holds fractions that are not labels of y; pass labels, not scores"
        )
    return y[used], predicted[used], share


def _check_scores(y: Any, scores: Any, name: str, weights: Any) -> tuple[ndarray, ndarray, ndarray]:
    require_aligned(y=y, weights=weights, **{name: scores})
    y = as_labels(y, weights)[0]
    scores = as_columns(name, scores)
    used, share = _weight_shares(y, (len(scores), 1), weights)
    return y[used], _finite_rows(name, scores, used), share


def _weight_shares(y: ndarray, shape: tuple[int, ...], weights: Any) -> tuple[ndarray, ndarray]:
    """Return the indices of the rows of positive weight, and their shares of the total weight."""
    if y.shape != shape or not y.size:
        raise InputError(f"y has shape {y.shape}, but the predictions call for {shape}, not empty")
    weights = np.ones(len(y)) if weights is None else check_weights(weights, len(y)).astype(float)
    return np.flatnonzero(weights), weights[weights > 0] / weights.sum()


def _finite_rows(name: str, values: ndarray, used: ndarray) -> ndarray:
    refuse_bad_values(name, values[used], used)  # type: ignore[arg-type]
    return values[used].astype(np.float64)


def _encode_classes(labels: ndarray, order: Order) -> tuple[ndarray, ndarray]:
    """Return the classes in the order that a fit gives them, and each label's index among them."""
    classes, codes = np.unique(labels, return_inverse=True)
    places = argsort_classes(classes, order)
    return classes[places], np.argsort(places)[codes].reshape(labels.shape)
