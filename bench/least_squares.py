"""Least squares with an intercept, from NumPy arrays to NumPy results, beside the peers."""

from functools import partial
from importlib import import_module

import numpy as np
from harness import Case, Contender

import jaxreg

ESTIMATORS = [
    ("LinearRegression", "sklearn", "LinearRegression", {}),
    # Its default Cholesky solver, with a penalty too small to change the answer.
    ("Ridge", "sklearn", "Ridge", {"alpha": 1e-12}),
    ("intelex", "sklearnex", "LinearRegression", {}),
]


def least_squares(case: Case):
    X, y = case.data()
    orders = [X, np.asfortranarray(X)]

    def peer(name, solve, note=""):
        # On real columns a peer may lose digits, which the table shows.
        calls = [partial(solve, each, y) for each in orders]
        return Contender(name, calls, note, is_rough=case.data_kind != "centred")

    contenders = []
    for name, package, estimator, settings in ESTIMATORS:
        try:
            make = getattr(import_module(f"{package}.linear_model"), estimator)
        except ImportError:
            contenders.append(Contender(name, [], f"not run: {package} is not installed"))
        else:
            contenders.append(peer(name, partial(_estimator, partial(make, **settings))))
    return _reference(X, y), [
        *contenders,
        peer("NumPy lstsq", _lstsq),
        peer("NumPy normal equations", _normal_equations, "no checks; unstable"),
        Contender("jaxreg.fit", [partial(_jaxreg, X, y)], data_bytes=X.nbytes),
    ]


def standard_errors(case: Case):
    X, y = case.data()
    design = np.column_stack([np.ones(len(y)), X])
    estimate = np.roll(_reference(X, y), 1)
    variance = np.sum((y - design @ estimate) ** 2) / (len(y) - design.shape[1])
    right = estimate, np.sqrt(variance * np.linalg.inv(design.T @ design).diagonal())

    def ours():
        summary = jaxreg.fit(X, y).summary()
        return summary.estimate, summary.std_error

    try:
        from statsmodels.api import OLS
    except ImportError:
        peer = Contender("statsmodels", [], "not run: statsmodels is not installed")
    else:

        def theirs(method):
            result = OLS(y, design).fit(method)
            return result.params, result.bse

        calls = [partial(theirs, method) for method in ("pinv", "qr")]
        peer = Contender("statsmodels", calls, "the faster of pinv and qr")
    return right, [peer, Contender("jaxreg.fit", [ours], data_bytes=X.nbytes)]


def _jaxreg(X, y):
    fit = jaxreg.fit(X, y)
    return np.append(fit.coef, fit.intercept)


def _estimator(make, X, y):
    model = make().fit(X, y)
    return np.append(model.coef_, model.intercept_)


def _lstsq(X, y):
    mean = X.mean(axis=0)
    w = np.linalg.lstsq(X - mean, y - y.mean())[0]
    return np.append(w, y.mean() - mean @ w)


def _normal_equations(X, y):
    n, mean = len(y), X.mean(axis=0)
    w = np.linalg.solve(X.T @ X - n * np.outer(mean, mean), y @ X - y.sum() * mean)
    return np.append(w, y.mean() - mean @ w)


def _reference(X, y):
    """The normal equations, corrected once from their residuals: ample for these columns."""
    first = _normal_equations(X, y)
    return first + _normal_equations(X, y - X @ first[:-1] - first[-1])
