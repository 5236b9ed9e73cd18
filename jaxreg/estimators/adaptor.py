"""What the estimators share: scikit-learn's checks on the way in, and its attributes coming out."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray
from sklearn.base import is_regressor
from sklearn.utils import check_array, column_or_1d, get_tags
from sklearn.utils.validation import validate_data

from jaxreg.api.result import Fit
from jaxreg.data.arrays import as_array, check_weights
from jaxreg.errors import InputError


class Adaptor:
    if TYPE_CHECKING:  # the parameters come from scikit-learn's class

        def __getattr__(self, name: str) -> Any: ...

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.array_api_support, tags.input_tags.sparse = False, True
        return tags

    def _check(self, X: Any, y: Any, weights: Any, reset: bool = True) -> tuple[Any, ndarray, Any]:
        """With no copy of X and no pass over it: the fit's own pass finds NaN and infinity."""
        self._validate_params()
        # scikit-learn's checks would drop a mask, and leave the values that it hides.
        X, y, weights = (
            as_array(e) if isinstance(e, np.ma.MaskedArray) else e for e in (X, y, weights)
        )
        if reset and _is_plain(X, (2,)) and y is not None:
            vars(self).pop("feature_names_in_", None)
        else:
            validate_data(self, X, y, skip_check_array=True, reset=reset)
        if not _is_plain(X, (2,)) and not _is_numeric_frame(X):
            X = check_array(X, accept_sparse=True, ensure_all_finite=False, estimator=self)
            X = X.astype(np.float64) if X.dtype == object else X
        self.n_features_in_ = X.shape[1]
        if not _is_plain(y, (1, 2)) and is_regressor(self):
            y = check_array(y, ensure_2d=False, ensure_all_finite=False, input_name="y")
        if not _is_plain(y, (1,)) and not get_tags(self).target_tags.multi_output:
            y = column_or_1d(y, warn=True)
        if weights is not None:
            weights = np.asarray(weights, np.float64)
            weights = weights if weights.ndim else np.full(X.shape[0], weights)
            weights = check_weights(weights, X.shape[0])
        if len(y) != X.shape[0]:
            raise InputError(f"X has {X.shape[0]} rows but y has {len(y)}: inconsistent lengths")
        return X, y, weights

    def _keep(self, fit: Fit, y: ndarray) -> Any:
        self.model_, self.coef_, self.n_iter_ = fit, fit.coef.T.copy(), 1
        self.intercept_: Any = np.float64(0)
        if self.fit_intercept:
            self.intercept_ = np.array(fit.intercept, ndmin=y.ndim - 1)[()]
        return self


def total_weight(y: ndarray, weights: ndarray | None) -> float:
    """scikit-learn weighs some penalties against the sum of the losses, and jaxreg the mean."""
    return len(y) if weights is None else float(weights.sum())


def _is_plain(array: Any, dimensions: tuple[int, ...]) -> bool:
    """Whether scikit-learn's checks, which take longer than a small fit, would change nothing."""
    is_array = type(array) is ndarray and array.ndim in dimensions
    return is_array and array.dtype.kind in "biuf" and array.size > 0


def _is_numeric_frame(X: Any) -> bool:
    if not (hasattr(X, "columns") and hasattr(X, "dtypes") and all(X.shape)):
        return False
    is_numeric = all(str(each).lower().startswith(("float", "int", "uint")) for each in {*X.dtypes})
    return is_numeric and len(set(map(str, X.columns))) == X.shape[1]
