"""`Fit`: a fitted model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.caching import cached_property
from jaxreg.data.arrays import check_weights, in_order, per_row, refuse_bad_values
from jaxreg.data.dataset import Chunk, Rows, check_rows
from jaxreg.data.labels import as_labels
from jaxreg.data.matrices import Matrix, SelectedRows, blocks_of
from jaxreg.data.missing import drop_incomplete_rows
from jaxreg.data.schema import Schema
from jaxreg.errors import InputError, require_aligned
from jaxreg.inference.covariance import Inference, critical_t
from jaxreg.inference.summary import FitSummary, summarise_fit
from jaxreg.linalg.extended import SlicedMatrix
from jaxreg.linalg.factors import sum_squares
from jaxreg.model.features import FeatureMap
from jaxreg.model.linear import Params
from jaxreg.model.losses import Loss
from jaxreg.model.penalties import Penalty
from jaxreg.model.scaling import Scaling
from jaxreg.text import Notation
from jaxreg.traced.diagnosis import EXACT, Diagnosis, diagnose


class Interval(NamedTuple):
    lower: ndarray
    upper: ndarray


@dataclass(frozen=True, eq=False)
class Fit:
    """The result of `fit`. It holds no training rows; statistics that need them take them.

    coef: one for each term, in the user's units: (d,), or (d, k) for k targets or classes.
    intercept: a float, or (k,); zero for a fit without one.
    n_obs: the number of rows of positive weight.
    converged: False only when gradient descent was stopped by `steps`.
    history: gradient descent's cost at the start and after each step; None for an exact fit.
    scaling: what `scale=` learnt from the training rows.
    loss: with the δ that was estimated, for `Huber()`.
    classes: a classifier's labels, sorted or in a categorical y's own order; otherwise None.
    """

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

    @cached_property
    def rank(self) -> int | None:
        """The number of independent terms, the intercept not counted.

        None where a penalty or gradient descent let the solver finish without finding it.
        """
        found = self._inference.estimate
        if found.rank is not None or found.covariance_factor is None:
            return found.rank
        rank = found.covariance_factor.evident_rank()
        return None if rank is None else rank - self._inference.lead

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """How the fit ended and what to change, in words; with β, 2/β and the condition number."""
        if isinstance(self._inference.estimate.run, Diagnosis):  # all that a file keeps of a run
            return self._inference.estimate.run
        return EXACT if self.history is None else diagnose(self.history, self._run, self.converged)

    @property
    def path(self) -> Params | None:
        """w and b at the start and after each step, if `keep_path` asked for them."""
        path = self._run and self._run.path
        return path and Params(*(each[..., 0] if self.coef.ndim == 1 else each for each in path))

    @property
    def _run(self) -> Any:
        run = self._inference.estimate.run
        return None if isinstance(run, Diagnosis) else run

    @property
    def features(self) -> FeatureMap | None:
        """The feature map, with what it learnt from the training rows."""
        return self._schema.uncentred().features

    @property
    def params(self) -> Params:
        """The coefficients in the form that the pure functions take."""
        return Params(self.coef, self.intercept)

    def predict(self, X: Any, offset: Any = None) -> ndarray:
        """y as predicted: a number, a Poisson fit's mean, or a classifier's likeliest label."""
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
        y = in_order("y", y, self._target_names)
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
            np.average(is_wrong.mean(axis=1), weights=_column_of(weights, len(X))[used, 0])
        )

    def linear_predictor(self, X: Any, offset: Any = None) -> ndarray:
        """features(X)·w + b + offset, of shape (n,), or (n, k) for k targets or classes."""
        require_aligned(X=X, offset=offset)
        X = self._schema.match(X)
        offset = self._check_offset(offset, len(X))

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

        def total(block: Chunk, values: ndarray) -> ndarray:
            refuse_bad_values("y", block.y, block.numbers)
            return (np.ones(len(values)) if block.weights is None else block.weights) @ values

        def squares(block: Chunk) -> ndarray:
            linear = self._predict(block.X, block.offset, block.numbers)
            residual = block.y - self.loss.inverse_link(linear)
            return total(block, np.hstack([residual, block.y - origin - mean]) ** 2)

        mean = rows.reduce(lambda block: total(block, block.y - origin), np.add) / rows.total_weight
        rss, tss = rows.reduce(squares, np.add).reshape(2, -1)
        return float(np.mean(1 - rss / np.where(tss > 0, tss, np.nan)))

    def summary(self, level: float = 0.95, target: Any = None) -> FitSummary:
        """The table of estimates and statistics. With several targets, say which one."""
        self._inference.require_converged("summary")
        labels: list[Any] = [] if self.classes is None else self.classes.tolist()
        if not self.loss.is_joint:
            found = summarise_fit(self._inference, self._schema, self._check_target(target), level)
            if labels:
                found.notes.insert(0, f"Log-odds of {labels[1]!r} against {labels[0]!r}")
            return found
        at = self._check_target(
            labels.index(target) if isinstance(target, str) and target in labels else target
        )
        found = summarise_fit(self._inference, self._schema, at, level)
        return replace(found, title=f"Class {labels[at]!r}: {found.title}")

    def covariance(self, target: int | None = None) -> ndarray:
        """The covariance of the estimates, intercept first; NaN for a term that has none."""
        self._inference.require("the covariance")
        self._inference.require_measured("the covariance")
        at = self._check_target(target)
        known, matrix = ~np.isnan(self._inference.std_errors(at)), self._inference.covariance(at)
        return np.where(known[:, None] & known, matrix, np.nan)

    def interval(
        self,
        X: Any,
        kind: Literal["prediction", "confidence"] = "prediction",
        level: float = 0.95,
        weights: Any = None,
        offset: Any = None,
    ) -> Interval:
        """Bounds for a new observation at each row of X, or with "confidence" for its mean.

        `weights` are those of the new observations, 1 by default. A row that breaks a dependence
        between the training columns cannot be estimated, and gets NaN. A logistic or Poisson fit
        has only "confidence", for the probability of the second class or the mean count.
        """
        inference = self._inference
        B = inference.require("an interval").inverse_factor
        if kind not in ("prediction", "confidence"):
            raise InputError(f'kind must be "prediction" or "confidence", not {kind!r}')
        if kind == "prediction" and self.loss.is_likelihood:
            raise InputError(f'a {type(self.loss).__name__} fit has only kind="confidence"')
        if kind == "confidence":
            inference.require_measured("a confidence interval")
        require_aligned(X=X, weights=weights, offset=offset)
        critical = critical_t(level, inference.df_test)

        def variance_of_mean(Z: ndarray) -> ndarray:
            variances = inference.variances(Z @ B)
            if kind == "prediction":  # which has the noise's variance, even where this is zero
                variances = np.nan_to_num(variances, posinf=np.inf)
            return np.where(inference.estimable(Z)[:, None], variances, np.nan)

        variance = self._map_rows(X, variance_of_mean, self._targets)
        if kind == "prediction":
            with np.errstate(divide="ignore"):
                variance += inference.variance / _column_of(weights, len(variance))
        centre, margin = (
            self.linear_predictor(X, offset),
            critical * self._shaped(np.sqrt(variance)),
        )
        return Interval(
            self.loss.inverse_link(centre - margin), self.loss.inverse_link(centre + margin)
        )

    def residuals(self, X: Any, y: Any, offset: Any = None) -> ndarray:
        """y − predict(X)."""
        if self.classes is not None:
            raise InputError("a classifier has no residuals; use predict_proba or zero_one_loss")
        rows = self._check_rows(X, y, None, offset)
        numbers, _, kept, _, _ = rows.select(range(len(rows.y)))
        refuse_bad_values("y", kept, numbers)
        residuals = self._shaped(rows.y) - self.predict(rows.X, offset)
        if rows.weights is not None:
            residuals[rows.weights == 0] = np.nan
        return residuals

    def leverage(self, X: Any, weights: Any = None) -> ndarray:
        """weight·xᵀ(XᵀWX + penalty)⁻¹x: for the training rows, the hat matrix's diagonal."""
        B = self._inference.require_squares("leverage", errors=False).inverse_factor
        require_aligned(X=X, weights=weights)
        lengths = self._map_rows(X, lambda Z: sum_squares((Z @ B).T)[:, None], 1)
        return (lengths * _column_of(weights, len(lengths)))[:, 0]

    def cooks_distance(self, X: Any, y: Any, weights: Any = None, offset: Any = None) -> ndarray:
        """How far the fit moves without each training row. NaN for a row of leverage 1."""
        parameters = self._inference.require_squares("Cook's distance").inverse_factor.shape[1]
        require_aligned(X=X, y=y, weights=weights, offset=offset)
        leverage = self.leverage(X, weights)[:, None]
        weights = _column_of(weights, len(leverage))
        residuals = self.residuals(X, y, offset).reshape(len(leverage), -1)
        slack = np.where(leverage < 1 - 1e-10, 1 - leverage, np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):  # a perfect fit has no scale
            scaled = weights * residuals**2 / self._inference.variance
        return self._shaped(scaled * leverage / slack**2 / parameters)

    def variance_inflation(self) -> ndarray:
        """1/(1 − R²) of each term on the others; infinite where it is not identified."""
        inference, lead = self._inference, self._inference.lead
        inference.require_squares("variance inflation")
        inflation = sum_squares(inference.root().T) * inference.spread()
        return np.where(inference.identified(), inflation, np.inf)[lead:]

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model as JSON, for `jaxreg.load`. A failure leaves an earlier file whole."""
        from jaxreg.api.saving import save

        save(self, path)

    @property
    def _targets(self) -> int:
        return np.size(self.intercept)

    def _shaped(self, values: ndarray) -> ndarray:
        return values.reshape(len(values), *self.coef.shape[1:])

    def _require_classifier(self, what: str) -> None:
        if self.classes is None:
            raise InputError(f"{what} needs a classifier: fit with loss=Logistic() or Softmax()")

    def _check_target(self, target: int | None) -> int:
        if target is None and self._targets > 1:
            kind = "classes" if self.loss.is_joint else "targets"
            raise InputError(f"this fit has {self._targets} {kind}; choose one with target=")
        if (target or 0) not in range(self._targets):
            raise InputError(f"target must be from 0 to {self._targets - 1}, not {target!r}")
        return int(target or 0)

    def _check_offset(self, offset: Any, n: int) -> ndarray | None:
        if self._has_offset and offset is None:
            raise InputError("this model was fitted with an offset, so it needs offset= here too")
        return None if offset is None else per_row("offset", offset, n, self._targets)

    def _check_rows(self, X: Any, y: Any, weights: Any, offset: Any) -> Rows:
        require_aligned(X=X, y=y, weights=weights, offset=offset)
        X, y = self._schema.match(X), in_order("y", y, self._target_names)
        y, weights, offset = drop_incomplete_rows(self._schema.missing, X, y, weights, offset)
        rows = check_rows(X, y, weights, offset, self._schema)
        if rows.y.shape[1] != self._targets:
            raise InputError(f"y has {rows.y.shape[1]} columns, but the fit has {self._targets}")
        self._check_offset(offset, len(rows.y))
        return rows

    def _map_rows(self, X: Any, function: Callable[[ndarray], ndarray], width: int) -> ndarray:
        """A function of the design's rows."""
        lead, shift = self._inference.lead, self._inference.covariance_factor.shift

        def visit(block: ndarray, numbers: Any) -> ndarray:
            Z = self._schema.shifted(block, numbers, shift[lead:]).hi
            return function(np.hstack([np.ones((len(Z), lead)), Z]))

        return self._map_blocks(self._schema.match(X), visit, width)

    def _map_blocks(
        self,
        X: Matrix,
        function: Callable[[ndarray, Any], ndarray],
        width: int,
        offset: ndarray | None = None,
    ) -> ndarray:
        """function(rows, their numbers), a block at a time. A row that is dropped gets NaN."""
        results, missing = np.empty((len(X), width)), self._schema.missing
        for part, block in blocks_of(X, len(self.coef)):
            numbers = np.arange(part.start, part.stop)
            if missing != "raise":
                lacks = np.isnan(block if offset is None else np.hstack([block, offset[part]]))
                if (is_dropped := lacks.any(axis=1)).any():
                    results[part], numbers = np.nan, numbers[~is_dropped]
                    part, block = numbers, block[~is_dropped]  # type: ignore[assignment]
            if len(block):
                results[part] = function(block, numbers)
        return results

    def _predict(self, X: ndarray, offset: ndarray | None, numbers: Sequence[int]) -> ndarray:
        if shifted := self._inference.estimate.shifted:
            exact = SlicedMatrix(self._schema.shifted(X, numbers, shifted.x_shift), extra_bits=36)
            predictions = (exact.times(shifted.w) + shifted.level).hi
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


def _column_of(weights: Any, n: int) -> ndarray:
    return np.ones((n, 1)) if weights is None else check_weights(weights, n)[:, None].astype(float)
