"""The estimators whose penalty is given."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from numpy import ndarray
from scipy.sparse import issparse
from sklearn import linear_model
from sklearn.metrics import d2_tweedie_score
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxreg.api.fit import fit, fit_batches, fit_design
from jaxreg.api.inputs import array_inputs, check_penalty
from jaxreg.api.result import Fit
from jaxreg.api.row_summary import RowSummary, summary_from_gram
from jaxreg.backend import Array, jnp
from jaxreg.data.arrays import as_labels, distinct
from jaxreg.errors import InputError
from jaxreg.estimators.adaptor import Adaptor, total_weight
from jaxreg.model import penalties
from jaxreg.model.families import Gamma, Logistic, Poisson, Tweedie
from jaxreg.model.losses import SQUARED, CustomLoss, Loss, Quantile
from jaxreg.model.softmax import Softmax
from jaxreg.progress import shows_progress

_RESULTS = "coef_", "intercept_", "model_"
_NEVER = -40.0  # log-odds at which a probability is lost in rounding


class _Regressor(Adaptor):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._check(X, y, sample_weight)
        terms = self._objective(total_weight(y, weights))
        return self._keep(fit(X, y, weights=weights, intercept=self.fit_intercept, **terms), y)

    def _objective(self, total: float) -> dict[str, Any]:
        """`fit`'s loss and penalty, for rows of this total weight."""
        raise NotImplementedError


class _Squares(_Regressor):
    _rows: RowSummary | None = None  # those of `partial_fit`
    _rows_of_fit: Callable[[], RowSummary] | None = None  # made only if `partial_fit` follows `fit`

    @shows_progress
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._check(X, y, sample_weight)
        design = array_inputs(X, y, weights=weights, intercept=self.fit_intercept).design()
        penalty = self._objective(total_weight(y, weights))["penalty"]
        found = fit_design(design, SQUARED, check_penalty(penalty, design.dataset))
        statistics = design.statistics() if design.has_statistics and not design.is_wide else None
        rounding, log_weights = found._schema.rounding, found._inference.log_weights
        self._rows = None
        self._rows_of_fit = partial(summary_from_gram, statistics, rounding, log_weights)
        return self._keep(found, y)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add these rows. The result is that of `fit` on all the rows so far."""
        is_first = self._rows is None and self._rows_of_fit is None
        if not is_first and sample_weight is not None and not np.any(sample_weight):
            return self
        X, y, weights = self._check(X, y, sample_weight, reset=is_first)
        if np.size(getattr(self, "alpha", 0)) > 1:
            raise InputError("partial_fit takes one alpha for all the targets")
        rows = self._rows_of_fit() if self._rows_of_fit else self._rows or RowSummary()
        # scikit-learn has matched the names, and lets an array follow a dataframe.
        rows = rows.merge(RowSummary().update(X if issparse(X) else np.asarray(X), y, weights))
        statistics = rows.statistics
        assert statistics is not None
        # The column of ones has the rows' whole weight, unless an earlier fit had no such column.
        if self.fit_intercept and statistics.squares[0] < (1 - 1e-9) * statistics.total_weight:
            raise InputError("partial_fit cannot add an intercept to a fit that had none")
        self._rows = rows
        self._rows_of_fit = None
        objective = self._objective(statistics.total_weight)
        try:
            return self._keep(fit_batches(rows, intercept=self.fit_intercept, **objective), y)
        except InputError:  # more rows may yet make the problem easy
            for name in _RESULTS:
                vars(self).pop(name, None)
            return self

    def __getattr__(self, name: str) -> Any:
        if name in _RESULTS and self._rows is not None:
            raise InputError(
                "the columns of the rows so far are too close to dependent for partial_fit to "
                "solve accurately; add more rows, centre or drop columns, or use fit"
            )
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def _penalty(lam: float, l1_ratio: float, positive: bool = False) -> Any:
    if not lam and not positive:
        return None
    return penalties.ElasticNet(float(lam), float(l1_ratio), positive=bool(positive))


class LinearRegression(_Squares, linear_model.LinearRegression):
    """Least squares. Of dependent columns, it takes the smallest coefficients."""

    def _objective(self, total: float) -> dict[str, Any]:
        return {"penalty": _penalty(0, 0, self.positive)}

    def _keep(self, fit: Any, y: ndarray) -> Self:
        super()._keep(fit, y)
        self.coef_, self.rank_ = np.array(self.coef_, ndmin=y.ndim), fit.rank
        return self


class Ridge(_Squares, linear_model.Ridge):
    """Minimises ‖y − Xw − b‖² + alpha·‖w‖². `alpha` may have an entry for each target."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self.solver_ = self.solver
        if np.size(self.alpha) == 1:
            return super().fit(X, y, sample_weight)
        X, y, weights = self._check(X, y, sample_weight)
        if y.shape[1:] != np.shape(self.alpha):
            raise InputError(f"alpha has {np.size(self.alpha)} entries, and y the shape {y.shape}")
        self._rows = None
        self._rows_of_fit = partial(summary_from_gram, None, 0.0, 0.0)  # which refuses
        fits = [
            Ridge(**self.get_params() | {"alpha": alpha}).fit(X, column, weights)
            for alpha, column in zip(self.alpha, y.T, strict=True)
        ]
        self.coef_, self.model_, self.n_iter_ = np.array([each.coef_ for each in fits]), None, 1  # type: ignore[assignment]
        self.intercept_ = np.array([each.intercept_ for each in fits])
        return self

    def _objective(self, total: float) -> dict[str, Any]:
        return {"penalty": _penalty(np.ravel(self.alpha)[0] / total, 0, self.positive)}


class _Sparse(_Regressor):
    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        super().fit(X, y, sample_weight)
        self.dual_gap_ = np.zeros(self.coef_.shape[:-1])[()]
        return self

    def _objective(self, total: float) -> dict[str, Any]:
        return {"penalty": _penalty(self.alpha, self.l1_ratio, self.positive)}


class Lasso(_Sparse, linear_model.Lasso):
    """Minimises the mean of ½(y − x·w − b)², plus alpha·‖w‖₁."""


class ElasticNet(_Sparse, linear_model.ElasticNet):
    """As `Lasso`, with the penalty alpha·(l1_ratio·‖w‖₁ + ½(1 − l1_ratio)·‖w‖²)."""


class QuantileRegressor(_Regressor, linear_model.QuantileRegressor):
    """Minimises the mean pinball loss, plus alpha·‖w‖₁."""

    def _objective(self, total: float) -> dict[str, Any]:
        return {"loss": Quantile(self.quantile), "penalty": _penalty(self.alpha, 1)}


class _PowerVariance(_Regressor):
    """The estimators whose variance is a power of the mean."""

    def _power_and_link(self) -> tuple[float, str]:
        raise NotImplementedError

    def _objective(self, total: float) -> dict[str, Any]:
        penalty = _penalty(self.alpha, getattr(self, "l1_ratio", 0))
        return {"loss": _power_loss(*self._power_and_link()), "penalty": penalty}

    def predict(self, X: Any) -> ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse=["csr", "csc", "coo"], reset=False)
        linear = X @ self.coef_ + self.intercept_
        return np.exp(linear) if self._power_and_link()[1] == "log" else linear

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """D², the share of the deviance that is explained."""
        power = self._power_and_link()[0]
        return d2_tweedie_score(y, self.predict(X), sample_weight=sample_weight, power=power)


def _power_loss(power: float, link: str) -> Loss:
    if link == "identity":
        if power:
            raise InputError("link='identity' goes with power=0; for other powers, use link='log'")
        return SQUARED
    if power < 1:
        return CustomLoss(_half_tweedie_deviance, float(power), inverse_link=jnp.exp)
    return {1: Poisson(), 2: Gamma()}.get(power, Tweedie(power))  # type: ignore[call-overload]


def _half_tweedie_deviance(prediction: Array, y: Array, power: float) -> Array:
    """The loss for a power below 1, which no family has, less a term in y alone."""
    fitted = jnp.exp((2 - power) * prediction) / (2 - power)
    return fitted - y * jnp.exp((1 - power) * prediction) / (1 - power)


class PoissonRegressor(_PowerVariance, linear_model.PoissonRegressor):
    """Minimises half the mean deviance, plus ½·alpha·‖w‖²."""

    def _power_and_link(self) -> tuple[float, str]:
        return 1, "log"


class GammaRegressor(_PowerVariance, linear_model.GammaRegressor):
    """Minimises half the mean deviance, plus ½·alpha·‖w‖²."""

    def _power_and_link(self) -> tuple[float, str]:
        return 2, "log"


class TweedieRegressor(_PowerVariance, linear_model.TweedieRegressor):
    """Minimises half the mean deviance, plus ½·alpha·‖w‖². Only power=0 takes the identity link."""

    def _power_and_link(self) -> tuple[float, str]:
        usual = "log" if self.power > 0 else "identity"
        return self.power, usual if self.link == "auto" else self.link


class LogisticRegression(Adaptor, linear_model.LogisticRegression):
    """Minimises C times the summed log-loss, plus the penalty. Over two classes, it is softmax."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._check(X, y, sample_weight)
        is_binary = _is_binary(y)
        if not is_binary or y.dtype == object or (y.dtype.kind == "f" and (y[:99] % 1).any()):
            check_classification_targets(y)
        if self.class_weight is not None:
            classes, codes = np.unique(y, return_inverse=True)
            shares = compute_class_weight(
                self.class_weight, classes=classes, y=y, sample_weight=weights
            )
            weights = np.nan_to_num(shares, posinf=0)[codes] * (1 if weights is None else weights)
        self.n_iter_ = np.ones(1, np.int32)  # type: ignore[assignment]
        if weights is not None and not weights.all():
            classes = distinct(as_labels(y)[0])
            is_weighed = np.isin(classes, y[weights > 0])
            if is_weighed.any() and not is_weighed.all():
                return self._fit_some_classes(X, y, weights, classes, is_weighed)
        self.model_ = found = self._solve(X, y, weights, is_binary)
        self.classes_ = np.asarray(found.classes, y.dtype)
        self.coef_ = np.array(found.coef.T, ndmin=2)
        self.intercept_ = np.array(found.intercept, ndmin=1)
        return self

    def _solve(self, X: Any, y: ndarray, weights: ndarray | None, is_binary: bool) -> Fit:
        strength, l1_ratio = self._penalty()
        return fit(
            X,
            y,
            loss=Logistic() if is_binary else Softmax(),
            penalty=_penalty(strength / total_weight(y, weights), l1_ratio),
            weights=weights,
            intercept=self.fit_intercept,
        )

    def _fit_some_classes(
        self, X: Any, y: ndarray, weights: ndarray, classes: ndarray, is_weighed: ndarray
    ) -> Self:
        """Bagging gives all the rows of a rare class no weight. It keeps a probability of zero."""
        self.model_, self.classes_ = None, np.asarray(classes, y.dtype)  # type: ignore[assignment]
        coef, intercept = np.zeros((len(classes), X.shape[1])), np.where(is_weighed, 0, _NEVER)
        if is_weighed.sum() > 1:
            self.model_ = found = self._solve(X, y, weights, is_binary=False)
            coef[is_weighed], intercept[is_weighed] = found.coef.T, found.intercept
        if len(classes) == 2:
            coef, intercept = np.diff(coef, axis=0), np.diff(intercept)
        self.coef_, self.intercept_ = coef, intercept
        return self

    def _penalty(self) -> tuple[float, float]:
        """1/C and the l1_ratio. scikit-learn 1.8 retired `penalty`, and 1.10 put alpha for 1/C."""
        if self.C != "deprecated" and getattr(self, "alpha", 1) != 1:
            raise InputError("give either alpha or C, which is 1/alpha, but not both")
        strength = self.alpha if self.C == "deprecated" else 1 / self.C
        kind = getattr(self, "penalty", "deprecated")
        return strength * (kind is not None), {"l1": 1, "l2": 0}.get(kind, self.l1_ratio or 0)


def _is_binary(y: ndarray) -> bool:
    others = y[y != y[:1]]
    return bool((others == others[:1]).all())
