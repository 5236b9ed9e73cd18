"""`Fit`: a fitted model with its statistics."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.api.predictor import Predictor, weight_column
from jaxreg.api.saving import read_model, write_model
from jaxreg.caching import cached_property
from jaxreg.errors import InputError, require_aligned
from jaxreg.inference.covariance import critical_t
from jaxreg.inference.summary import FitSummary, summarise_fit
from jaxreg.linalg.factors import sum_squares
from jaxreg.model.families import Probit
from jaxreg.model.linear import Params
from jaxreg.traced.diagnosis import EXACT, Diagnosis, Run, diagnose


class Interval(NamedTuple):
    lower: ndarray
    upper: ndarray


@dataclass(frozen=True, eq=False)
class Fit(Predictor):
    """The result of `fit`. It holds no training rows; statistics that need them take them.

    coef: one for each term, in the user's units: (d,), or (d, k) for k targets or classes.
        Under separation, a large number stands in for one that has no finite estimate.
    intercept: a float, or (k,); zero for a fit without one.
    n_obs: the number of rows of positive weight.
    converged: False only when gradient descent was stopped by `steps`.
    history: gradient descent's cost at the start and after each step; None for an exact fit.
    scaling: what `scale=` learnt from the training rows.
    loss: with the scale that was estimated, for `Huber()` and `NegativeBinomial()`.
    classes: a classifier's labels, sorted or in a categorical y's own order; otherwise None.
    """

    @cached_property
    def rank(self) -> int | None:
        """The number of independent terms, the intercept not counted.

        None where a penalty or gradient descent let the solver finish without finding it.
        """
        found = self._inference.estimate
        if found.rank is not None or found.covariance_factor is None:
            return found.rank
        rank = found.covariance_factor.evident_rank()
        return None if rank is None else rank - self._inference.n_ones

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """How the fit ended and what to change, in words; with β, 2/β and the condition number."""
        if isinstance(self._inference.estimate.run, Diagnosis):  # all that a file keeps of a run
            return self._inference.estimate.run
        if self.history is None or self._run is None:
            return EXACT
        return diagnose(self.history, self._run, self.converged)

    @property
    def path(self) -> Params | None:
        """w and b at the start and after each step, if `keep_path` asked for them."""
        if self._run is None or self._run.path is None:
            return None
        w, b = self._run.path
        return Params(w[..., 0], b[..., 0]) if self.coef.ndim == 1 else Params(w, b)

    @property
    def _run(self) -> Run | None:
        run = self._inference.estimate.run
        return None if isinstance(run, Diagnosis) else run

    def summary(
        self, level: float = 0.95, target: Any = None, exponentiate: bool = False
    ) -> FitSummary:
        """The table of estimates and statistics. With several targets, say which one.

        `exponentiate` gives exp of the estimates and their bounds: odds ratios, or rate ratios.
        """
        self._inference.require_converged("summary")
        if exponentiate and isinstance(self.loss, Probit):
            raise InputError(
                "a probit's coefficients are no logarithms; for odds ratios, use Logistic"
            )
        labels: list[Any] = [] if self.classes is None else self.classes.tolist()
        if self.loss.is_joint and isinstance(target, str) and target in labels:
            target = labels.index(target)
        at = self._check_target(target)
        found = summarise_fit(self._inference, self._schema, at, level)
        if self.loss.is_joint:
            found = replace(found, title=f"Class {labels[at]!r}: {found.title}")
        elif labels:
            found.notes.insert(0, f"{self.loss.link_name} of {labels[1]!r} against {labels[0]!r}")
        return found.exponentiated() if exponentiate else found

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
        between the training columns cannot be estimated, and gets NaN. A family's fit has only
        "confidence", for the mean of y or the probability of the second class.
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
                variance += inference.variance / weight_column(weights, len(variance))
        centre = self.linear_predictor(X, offset)
        margin = critical * self._shaped(np.sqrt(variance))
        ends = self.loss.inverse_link(centre - margin), self.loss.inverse_link(centre + margin)
        return Interval(np.minimum(*ends), np.maximum(*ends))  # a user's link may fall

    def leverage(self, X: Any, weights: Any = None) -> ndarray:
        """weight·xᵀ(XᵀWX + penalty)⁻¹x: for the training rows, the hat matrix's diagonal."""
        B = self._inference.require_squares("leverage", errors=False).inverse_factor
        require_aligned(X=X, weights=weights)
        lengths = self._map_rows(X, lambda Z: sum_squares((Z @ B).T)[:, None], 1)
        return (lengths * weight_column(weights, len(lengths)))[:, 0]

    def cooks_distance(self, X: Any, y: Any, weights: Any = None, offset: Any = None) -> ndarray:
        """How far the fit moves without each training row. NaN for a row of leverage 1."""
        parameters = self._inference.require_squares("Cook's distance").inverse_factor.shape[1]
        require_aligned(X=X, y=y, weights=weights, offset=offset)
        leverage = self.leverage(X, weights)[:, None]
        weights = weight_column(weights, len(leverage))
        residuals = self.residuals(X, y, offset).reshape(len(leverage), -1)
        slack = np.where(leverage < 1 - 1e-10, 1 - leverage, np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):  # a perfect fit has no scale
            scaled = weights * residuals**2 / self._inference.variance
        return self._shaped(scaled * leverage / slack**2 / parameters)

    def variance_inflation(self) -> ndarray:
        """1/(1 − R²) of each term on the others; infinite where it is not identified."""
        inference, n_ones = self._inference, self._inference.n_ones
        inference.require_squares("variance inflation")
        inflation = sum_squares(inference.root().T) * inference.centred_squares()
        return np.where(inference.identified(), inflation, np.inf)[n_ones:]

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model as JSON, for `jaxreg.load`. A failure leaves an earlier file whole."""
        write_model(self, self.diagnosis, path)

    def _check_target(self, target: int | None) -> int:
        if target is None and self._targets > 1:
            kind = "classes" if self.loss.is_joint else "targets"
            raise InputError(f"this fit has {self._targets} {kind}; choose one with target=")
        if (target or 0) not in range(self._targets):
            raise InputError(f"target must be from 0 to {self._targets - 1}, not {target!r}")
        return int(target or 0)

    def _map_rows(self, X: Any, function: Callable[[ndarray], ndarray], width: int) -> ndarray:
        """Apply a function to the rows of the design that X makes, a block at a time."""
        n_ones, shift = self._inference.n_ones, self._inference.covariance_factor.shift

        def visit(block: ndarray, numbers: Any) -> ndarray:
            Z = self._schema.shifted(block, numbers, shift[n_ones:]).hi
            return function(np.hstack([np.ones((len(Z), n_ones)), Z]))

        return self._map_blocks(self._schema.match(X), visit, width)


def load(path: str | PathLike[str]) -> Fit:
    """Return the model that `Fit.save` wrote. It predicts bit for bit the same."""
    return read_model(path, Fit)
