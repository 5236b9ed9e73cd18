"""Rows and models on which scattered fits must equal the fit in memory."""

import numpy as np
from numpy.testing import assert_allclose

import jaxreg

MODELS = {
    "least squares": ("y", {}),
    "no intercept": ("y", {"intercept": False, "penalty": jaxreg.L2(0.1)}),
    "two targets": ("two", {"penalty": jaxreg.L2(0.1), "scale": "max"}),
    "lasso": ("y", {"penalty": jaxreg.L1(0.3), "scale": "zscore"}),
    "net": ("y", {"penalty": jaxreg.ElasticNet(0.1, positive=True), "scale": "mean"}),
    "logistic": ("binary", {"loss": jaxreg.Logistic()}),
    "softmax": ("labels", {"loss": jaxreg.Softmax(), "penalty": jaxreg.L1(0.01)}),
    "poisson": ("counts", {"loss": jaxreg.Poisson(), "cov": "HC1"}),
    "huber": ("y", {"loss": jaxreg.Huber()}),
}


def table(n=1003, offset=0.0, seed=0):
    """Columns whose means drift, with a target for each loss and weights of which some are zero."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, 4)) + np.linspace(-1, 1, n)[:, None] * [3, 0, -1, 0]
    linear = X @ [0.3, -0.5, 0.4, 0.1]
    y = 3 * linear + rng.standard_t(4, n) + offset
    targets = {
        "y": y,
        "two": np.column_stack([y, X[:, 1] + rng.standard_normal(n)]),
        "binary": (linear > rng.logistic(size=n)).astype(int),
        "labels": np.digitize(linear + rng.logistic(size=n), [-1, 1]),
        "counts": rng.poisson(np.exp(linear)),
    }
    return X + offset * np.array([1, -1, 0, 0]), targets, rng.integers(0, 5, n) / 2


def assert_same(found, expected):
    assert (found.n_obs, found.names) == (expected.n_obs, expected.names)
    assert_allclose(found.coef, expected.coef, rtol=1e-10, atol=1e-13)
    assert_allclose(found.intercept, expected.intercept, rtol=1e-10, atol=1e-13)
    if found.coef.ndim == 1:
        own, theirs = found.summary(), expected.summary()
        for key in "std_error", "r_squared", "log_likelihood":
            assert_allclose(getattr(own, key), getattr(theirs, key), rtol=1e-9, err_msg=key)
