"""The estimators that choose alpha by cross-validation."""

from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy import ndarray
from sklearn import get_config, linear_model
from sklearn.model_selection import GridSearchCV, check_cv

from jaxreg.api.inputs import array_inputs
from jaxreg.api.path import check_lambdas
from jaxreg.api.validation import Validator
from jaxreg.data.splits import given_folds
from jaxreg.errors import InputError
from jaxreg.estimators.adaptor import Adaptor
from jaxreg.estimators.fixed import Ridge
from jaxreg.model.penalties import L2, ElasticNet, Penalty


class RidgeCV(Adaptor, linear_model.RidgeCV):
    """`Ridge` at the best of `alphas`, by default with each row left out in turn."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        given = X
        X, y, weights = self._check(X, y, sample_weight)
        alphas = check_lambdas(np.ravel(self.alphas))
        ridge = Ridge(fit_intercept=self.fit_intercept)
        is_plain = not (self.store_cv_results or self.alpha_per_target or params)
        if self.cv is not None:
            if self.store_cv_results or self.alpha_per_target:
                raise InputError("store_cv_results and alpha_per_target need cv=None")
            if get_config()["enable_metadata_routing"]:
                ridge.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
            search = GridSearchCV(
                ridge,
                {"alpha": alphas},
                cv=self.cv,
                scoring=self.scoring,
                refit=False,
                error_score="raise",
            )
            search.fit(X, y, **params, **({} if weights is None else {"sample_weight": weights}))
            self.alpha_, self.best_score_ = search.best_params_["alpha"], search.best_score_
        elif is_plain and weights is None and self.scoring in (None, "neg_mean_squared_error"):
            return self._leave_one_out(X, y, np.asarray(alphas))
        else:  # these need each row's own prediction, or a ridge that ignores its weight
            super().fit(given, y, weights, **params)  # type: ignore[misc]
        ridge.set_params(alpha=self.alpha_).fit(X, y, weights)
        self.model_, self.coef_, self.intercept_ = ridge.model_, ridge.coef_, ridge.intercept_
        return self

    def _leave_one_out(self, X: Any, y: ndarray, alphas: ndarray) -> Self:
        if len(y) < 2:
            raise InputError("leaving one row out needs at least 2, but there is only 1 sample")
        validator = Validator(array_inputs(X, y, intercept=self.fit_intercept), None, None)
        errors = 2 * validator.run(L2(1.0), alphas / (len(y) - 1)).mean / y[0].size
        self.alpha_, self.best_score_ = float(alphas[errors.argmin()]), -errors.min()
        return self._keep(validator.refit(L2(), self.alpha_ / len(y)), y)


class _SparseCV(Adaptor):
    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        X, y, weights = self._check(X, y, sample_weight)
        inputs = array_inputs(X, y, weights=weights, intercept=self.fit_intercept)
        pairs = check_cv(self.cv).split(X, y, groups)
        validator = Validator(inputs, None, given_folds(inputs.dataset.in_memory().is_used, pairs))
        trials = []
        for ratio in np.ravel(getattr(self, "l1_ratio", 1.0)):
            penalty = ElasticNet(1.0, float(ratio), positive=bool(self.positive))
            trials.append(validator.run(penalty, self._grid(validator, penalty)))
        best: Any = min(trials, key=lambda trial: trial.mean.min())
        self.alpha_, self.dual_gap_ = best.lambdas[best.mean.argmin()], 0.0
        if hasattr(self, "l1_ratio"):
            self.l1_ratio_ = best.penalty.l1_ratio
        self.mse_path_ = np.squeeze([2 * trial.scores.T for trial in trials])
        has_grids = isinstance(self._wanted_alphas, Integral) and len(trials) > 1
        self.alphas_ = np.array([trial.lambdas for trial in trials]) if has_grids else best.lambdas
        return self._keep(validator.refit(best.penalty, self.alpha_), y)

    @property
    def _wanted_alphas(self) -> Any:
        """The values, or their count. scikit-learn 1.8 still takes the count as `n_alphas`."""
        if self.alphas is not None and not isinstance(self.alphas, str):
            return self.alphas
        count = getattr(self, "n_alphas", None)
        return count if isinstance(count, Integral) else 100

    def _grid(self, validator: Validator, penalty: Penalty) -> ndarray:
        if not isinstance(grid := check_lambdas(self._wanted_alphas), int):
            return np.sort(grid)[::-1]
        top = validator.path_solver(penalty).grid(1)[0]
        return np.geomspace(top, top * self.eps, grid)


class LassoCV(_SparseCV, linear_model.LassoCV):
    """`Lasso` at the alpha of least held-out squared error."""


class ElasticNetCV(_SparseCV, linear_model.ElasticNetCV):
    """`ElasticNet` at the alpha and the l1_ratio of least held-out squared error."""
