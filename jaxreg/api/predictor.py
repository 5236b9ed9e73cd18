"""The part of a fitted model that predicts and scores."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import (
    LARGEST_VALUE,
    RowNumbers,
    as_flags,
    as_labels,
    check_weights,
    per_row,
    refuse_bad_values,
    select_columns,
)
from jaxreg.data.dataset import ArrayDataset, Chunk, make_dataset
from jaxreg.data.matrices import LazyMatrix, Matrix, SelectedRows, blocks_of
from jaxreg.data.missing import drop_incomplete_rows
from jaxreg.data.schema import Schema
from jaxreg.errors import InputError, require_aligned
from jaxreg.inference.covariance import Inference
from jaxreg.linalg.extended import SlicedMatrix
from jaxreg.model.family import Family
from jaxreg.model.features import FeatureMap
from jaxreg.model.linear import Params
from jaxreg.model.losses import Loss
from jaxreg.model.penalties import Penalty
from jaxreg.model.scaling import Scaling
from jaxreg.text import Notation

_RESIDUAL_KINDS = "response", "deviance", "pearson"
_SPARSE_CELLS = 2**20  # stored values that are predicted from at once


@dataclass(frozen=True, eq=False)
class Predictor:
    """The fields of a `Fit`, which describes them, and its predictions."""

    coef: ndarray
    intercept: Any
    n_obs: int
    converged: bool
    history: ndarray | None = field(repr=False)
    scaling: Scaling | None = field(repr=False)
    loss: Loss = field(repr=False)
    penalty: Penalty | None = field(repr=False)
    classes: ndarray | None = field(repr=False)
    _schema: Schema = field(repr=False)
    _inference: Inference = field(repr=False)
    _target_names: tuple[str, ...] | None = field(repr=False)
    _has_offset: bool = field(repr=False)
    _notations: tuple[Notation, ...] = field(default=(), repr=False)  # of a training file's columns

    @property
    def names(self) -> list[str]:
        """A name for each coefficient, from a dataframe's columns or else x0, x1, …"""
        return self._schema.names

    @property
    def features(self) -> FeatureMap | None:
        """The feature map, with what it learnt from the training rows."""
        return self._schema.uncentred().features

    @property
    def params(self) -> Params:
        """The coefficients in the form that the pure functions take."""
        return Params(self.coef, self.intercept)

    def predict(self, X: Any, offset: Any = None) -> ndarray:
        """y as predicted: a number, a family's mean, or a classifier's likeliest label."""
        linear = self.linear_predictor(X, offset)
        if self.classes is None:
            return self.loss.inverse_link(linear)
        labels = self.classes[
            linear.argmax(axis=1) if self.loss.is_joint else (linear > 0).astype(int)
        ]
        lacks = np.isnan(linear[:, 0] if self.loss.is_joint else linear)
        if lacks.any():
            labels = labels.astype(object)
            labels[lacks] = None
        return labels

    def predict_proba(self, X: Any, offset: Any = None) -> ndarray:
        """A classifier's probabilities, with the last axis in the order of `classes`."""
        self._require_classifier("predict_proba")
        linear = self.linear_predictor(X, offset)
        return self.loss.inverse_link(
            linear if self.loss.is_joint else np.stack([-linear, linear], -1)
        )

    def zero_one_loss(self, X: Any, y: Any, weights: Any = None, offset: Any = None) -> float:
        """The weighted share of labels that a classifier gets wrong."""
        self._require_classifier("zero_one_loss")
        require_aligned(X=X, y=y, weights=weights, offset=offset)
        X = self._schema.match(X)
        y = select_columns("y", y, self._target_names)
        y, weights, offset = drop_incomplete_rows(self._schema.missing, X, y, weights, offset)
        labels, used = as_labels(y, weights)
        shape = len(X), 1 if self.loss.is_joint else self._targets
        if labels.shape != shape:
            raise InputError(f"y has shape {np.shape(y)}, but X and the fit call for {shape}")
        assert self.classes is not None
        if not (labels[used][..., None] == self.classes).any():
            raise InputError(f"y holds none of the fit's classes, {self.classes[:9].tolist()}")
        offset = self._check_offset(offset, len(X))
        X_used = X if weights is None else SelectedRows(X, np.flatnonzero(used))
        predicted = self.predict(X_used, None if offset is None else offset[used])
        is_wrong = predicted.reshape(len(predicted), -1) != labels[used]
        return float(
            np.average(is_wrong.mean(axis=1), weights=weight_column(weights, len(X))[used, 0])
        )

    def linear_predictor(self, X: Any, offset: Any = None) -> ndarray:
        """features(X)·w + b + offset, of shape (n,), or (n, k) for k targets or classes."""
        require_aligned(X=X, offset=offset)
        X = self._schema.match(X)
        offset = self._check_offset(offset, len(X))

        if (predictions := self._predict_sparse(X)) is not None and _is_finite(offset):
            return self._shaped(predictions if offset is None else predictions + offset)

        def predict(block: ndarray, numbers: Any) -> ndarray:
            return self._predict(block, None if offset is None else offset[numbers], numbers)

        return self._shaped(self._map_blocks(X, predict, self._targets, offset))

    def score(self, X: Any, y: Any, weights: Any = None, offset: Any = None) -> float:
        """A classifier's accuracy; else R² about the mean of y, averaged over targets.

        R² is NaN if y is constant.
        """
        if self.classes is not None:
            return 1 - self.zero_one_loss(X, y, weights, offset)
        rows = self._check_rows(X, y, weights, offset)
        origin = rows.y[0 if rows.weights is None else rows.weights.argmax()].astype(np.float64)

        def total(chunk: Chunk, values: ndarray) -> ndarray:
            refuse_bad_values("y", chunk.y, chunk.numbers)
            return chunk.weights_or_ones() @ values

        def squares(chunk: Chunk) -> ndarray:
            if rows.stored_per_row:
                X = SelectedRows(rows.X, np.asarray(chunk.numbers))
                linear = self.linear_predictor(X, chunk.offset).reshape(chunk.y.shape)
            else:
                linear = self._predict(chunk.X.dense(), chunk.offset, chunk.numbers)
            residual = chunk.y - self.loss.inverse_link(linear)
            return total(chunk, np.hstack([residual, chunk.y - origin - mean]) ** 2)

        mean = rows.reduce(lambda chunk: total(chunk, chunk.y - origin), np.add) / rows.total_weight
        rss, tss = rows.reduce(squares, np.add).reshape(2, -1)
        return float(np.mean(1 - rss / np.where(tss > 0, tss, np.nan)))

    def residuals(
        self, X: Any, y: Any, offset: Any = None, kind: str = "response", weights: Any = None
    ) -> ndarray:
        """y less its predicted mean, which for two classes is the probability of the second.

        The kinds "deviance" and "pearson" are those whose squares add up to the deviance and to
        Pearson's χ², given the fit's `weights`. A row that is dropped or has no weight gets NaN.
        """
        loss = self.loss
        if kind not in _RESIDUAL_KINDS:
            raise InputError(f"kind must be one of {_RESIDUAL_KINDS}, not {kind!r}")
        if loss.is_joint:
            raise InputError("softmax has no residuals; use predict_proba or zero_one_loss")
        if kind != "response" and not (loss.is_likelihood or loss.is_quadratic):
            raise InputError(f"{kind} residuals need least squares or a family, such as Poisson")
        require_aligned(X=X, y=y, weights=weights, offset=offset)
        if self.classes is not None:
            y = self._class_numbers(select_columns("y", y, self._target_names), weights)
        rows = self._check_rows(X, y, weights, offset)
        numbers, _, kept, _, _ = rows.select(range(len(rows.y)))
        refuse_bad_values("y", kept, numbers)
        y = np.where(rows.is_used[:, None], rows.y, np.nan).astype(np.float64, copy=False)
        linear = self.linear_predictor(rows.X, offset).reshape(y.shape)
        residuals = y - loss.inverse_link(linear)
        if kind == "response":
            return self._shaped(residuals)
        if isinstance(loss, Family):
            rows.refuse_targets_outside(loss)
            with np.errstate(invalid="ignore"):
                is_pearson = kind == "pearson"
                sizes = (
                    loss.pearson_residual(linear, y)
                    if is_pearson
                    else loss.deviance(linear, y) ** 0.5
                )
            residuals = np.copysign(sizes, residuals)
        return self._shaped(residuals * np.sqrt(weight_column(rows.weights, len(y))))

    def _class_numbers(self, y: Any, weights: Any) -> ndarray:
        """Return 1 for the second of two classes, and 0 for the first."""
        assert self.classes is not None
        labels, used = as_labels(y, weights)
        if not (labels[used][..., None] == self.classes).any(axis=-1).all():
            raise InputError(f"y holds labels other than the fit's, {self.classes.tolist()}")
        return as_flags(labels, used, self.classes, self.loss)

    @property
    def _targets(self) -> int:
        return np.size(self.intercept)

    def _shaped(self, values: ndarray) -> ndarray:
        return values.reshape(len(values), *self.coef.shape[1:])

    def _require_classifier(self, what: str) -> None:
        if self.classes is None:
            raise InputError(f"{what} needs a classifier: fit with loss=Logistic() or Softmax()")

    def _check_offset(self, offset: Any, n: int) -> ndarray | None:
        if self._has_offset and offset is None:
            raise InputError("this model was fitted with an offset, so it needs offset= here too")
        return None if offset is None else per_row("offset", offset, n, self._targets)

    def _check_rows(self, X: Any, y: Any, weights: Any, offset: Any) -> ArrayDataset:
        require_aligned(X=X, y=y, weights=weights, offset=offset)
        X, y = self._schema.match(X), select_columns("y", y, self._target_names)
        y, weights, offset = drop_incomplete_rows(self._schema.missing, X, y, weights, offset)
        rows = make_dataset(X, y, weights, offset, self._schema)
        if rows.y.shape[1] != self._targets:
            raise InputError(f"y has {rows.y.shape[1]} columns, but the fit has {self._targets}")
        self._check_offset(offset, len(rows.y))
        return rows

    def _map_blocks(
        self,
        X: Matrix,
        function: Callable[[ndarray, Any], ndarray],
        width: int,
        offset: ndarray | None = None,
    ) -> ndarray:
        """Apply function(rows, their numbers) a block at a time. A row that is dropped gets NaN."""
        results = np.empty((len(X), width))
        for part, block in blocks_of(X, len(self.coef)):
            numbers = np.arange(part.start, part.stop)
            if self._schema.missing != "raise":
                lacks = np.isnan(block if offset is None else np.hstack([block, offset[part]]))
                if (is_dropped := lacks.any(axis=1)).any():
                    results[part] = np.nan
                    block = block[~is_dropped]
                    part = numbers = numbers[~is_dropped]  # type: ignore[assignment]
            if len(block):
                results[part] = function(block, numbers)
        return results

    def _predict_sparse(self, X: Matrix) -> ndarray | None:
        """Return X·w + b from sparse blocks, unless X has none or needs a closer look."""
        is_plain = self._schema.features is None and self._inference.estimate.shifted_model is None
        if not (is_plain and isinstance(X, LazyMatrix) and X.stored_per_row and len(X)):
            return None
        w = self.coef.reshape(len(self.coef), self._targets)
        if not w.all():  # BLAS may skip a column whose coefficient is zero, and any NaN in it
            w = np.column_stack([w, np.ones(len(w))])
        results = np.empty((len(X), w.shape[1]))
        size = max(int(_SPARSE_CELLS / (X.stored_per_row + w.shape[1])), 1)
        with np.errstate(invalid="ignore", over="ignore"):
            for at in range(0, len(X), size):
                results[at : at + size] = X.block(slice(at, at + size)).matvec(w)
        predictions = results[:, : self._targets] + self.intercept
        # The dense route says what is wrong with a row, or gives NaN for a missing value.
        for row in np.flatnonzero(~np.isfinite(results).all(axis=1)).tolist():
            dense = X[row : row + 1]
            is_dropped = self._schema.missing != "raise" and np.isnan(dense).any()
            predictions[row] = (
                np.nan if is_dropped else self._predict(dense, None, range(row, row + 1))
            )
        return predictions

    def _predict(self, X: ndarray, offset: ndarray | None, numbers: RowNumbers) -> ndarray:
        if shifted := self._inference.estimate.shifted_model:
            exact = SlicedMatrix(self._schema.shifted(X, numbers, shifted.x_shift), extra_bits=36)
            predictions = (exact.matvec(shifted.w) + shifted.level).hi
        else:
            with np.errstate(invalid="ignore", over="ignore"):
                terms = self._schema.expand(X, numbers).astype(np.float64, copy=False)
                predictions = (terms @ self.coef).reshape(len(X), self._targets) + self.intercept
            # BLAS may skip a column whose coefficient is zero, and any NaN in it.
            if not np.isfinite(predictions if self.coef.all() else terms).all():
                self._schema.refuse_bad_values(X, numbers)
        if offset is None:
            return predictions
        refuse_bad_values("offset", offset, numbers)
        return predictions + offset


def _is_finite(offset: ndarray | None) -> bool:
    return offset is None or bool((abs(offset) <= LARGEST_VALUE).all())


def weight_column(weights: Any, n: int) -> ndarray:
    """Return the checked weights as (n, 1), or ones."""
    return np.ones((n, 1)) if weights is None else check_weights(weights, n)[:, None].astype(float)
