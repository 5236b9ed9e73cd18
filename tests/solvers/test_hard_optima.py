"""Ordinary data on which a robust or custom loss has a flat optimum, ties or no curvature."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from optimality import LOSSES, violations
from scipy.optimize import linprog

import jaxreg
from jaxreg import Huber, Quantile


def mean_pinball(residuals, q=0.5):
    return np.mean(np.maximum(q * residuals, (q - 1) * residuals))


def least_pinball(X, y, q):
    """By the dual linear program."""
    A = np.vstack([np.ones(len(y)), X.T])
    return -linprog(-y, A_eq=A, b_eq=np.zeros(len(A)), bounds=(q - 1, q)).fun / len(y)


@pytest.mark.parametrize(
    ("name", "target", "least"),
    [
        ("Baseball", "sal87", 79.430343324),
        ("ezanders", "luclms", 0.046170029218),
        ("texas", "aidscapita", 1.295204368661),
    ],
)
def test_median_regression_on_real_tables(reference_data, name, target, least):
    X = pd.read_csv(reference_data / f"real/{name}.csv")
    y = X.pop(target)
    assert_allclose(mean_pinball(jaxreg.fit(X, y, loss=Quantile()).residuals(X, y)), least, 1e-10)


def test_median_regression_on_ames(reference_data):
    X = pd.read_csv(reference_data / "real/AmesHousing.csv")
    y = X.pop("SalePrice")
    fit = jaxreg.fit(X, y, loss=Quantile(), missing="mean")
    assert_allclose(mean_pinball(fit.residuals(X, y)), 6270.55628, 1e-8)  # by linear programming


@settings(max_examples=20)
@given(rng=st.integers(0, 999).map(np.random.default_rng), q=st.sampled_from([0.25, 0.5, 0.75]))
def test_panels_whose_optimum_is_not_unique(rng, q):
    levels = np.eye(30)[np.arange(240) % 30]
    X = np.column_stack([levels, np.exp(2 * rng.normal(size=(240, 3))) + 1000])
    y = X[:, -1] + levels @ rng.normal(size=30) + rng.standard_t(2, 240)
    found = mean_pinball(jaxreg.fit(X, y, loss=Quantile(q)).residuals(X, y), q)
    assert_allclose(found, least_pinball(X - X.mean(axis=0), y - y.mean(), q), 1e-9)


@pytest.mark.parametrize("seed", [1, 8, 12])
def test_half_of_the_targets_are_zero(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.integers(0, 2, (100_000, 2)) * 1.0, np.maximum(rng.standard_normal(100_000), 0)
    fit = jaxreg.fit(X, y, loss=Quantile())
    # The rows of each of the four cells share a prediction, so a search around the fit is easy.
    found = mean_pinball(fit.residuals(X, y))
    for move in np.ndindex(3, 3, 3):
        b, *w = 1e-6 * (np.array(move) - 1)
        assert found <= mean_pinball(fit.residuals(X, y) - X @ w - b) + 1e-16


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_on_which_no_row_lies_within_delta(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((2000, 5))
    y = 3e5 + 3e4 * (X @ rng.standard_normal(5) + rng.standard_normal(2000))
    found = jaxreg.fit_batches([(X[:900], y[:900]), (X[900:], y[900:])], loss=Huber(1.35))
    assert_allclose(found.coef, jaxreg.fit(X, y, loss=Huber(1.35)).coef, rtol=1e-9)


def test_hubers_delta_near_a_perfect_fit(rng):
    X = rng.normal(size=(300, 20)) + 10
    y = (X.sum(axis=1) / 20).astype(np.float32).astype(float)
    fit = jaxreg.fit(X, y, loss=Huber())
    assert_allclose(fit.loss.delta, 1.345 * np.median(abs(fit.residuals(X, y))) / 0.6745, 1e-5)


@pytest.mark.parametrize("seed", [6, 30, 38, 42])
def test_gamma_amounts_under_a_custom_loss(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((20_000, 5))
    y = rng.gamma(2, 2500 * np.exp(X @ rng.normal(0, 0.2, 5)))
    fit = jaxreg.fit(X, y, loss=lambda z, y: y * jnp.exp(-z) + z)
    slopes = 1 - y * np.exp(-fit.predict(X))
    assert_allclose([slopes.mean(), *(slopes @ X / len(y))], 0, atol=1e-12)


@pytest.mark.parametrize("unit", [1e-3, 1e6])
@pytest.mark.parametrize(
    ("loss", "slope"),
    [
        (lambda z, y: jnp.sqrt(1 + (y - z) ** 2) - 1, lambda r: r / np.hypot(1, r)),
        (lambda z, y: jnp.logaddexp(y - z, z - y), np.tanh),
    ],
    ids=["pseudo-Huber", "log cosh"],
)
def test_a_smooth_robust_loss_in_any_units(rng, loss, slope, unit):
    X = np.column_stack([np.eye(20)[np.arange(300) % 20, 1:], rng.normal(size=300)])
    y = unit * (X[:, -1] + rng.standard_t(2, 300))
    slopes = slope(jaxreg.fit(X, y, loss=loss).residuals(X, y))
    assert abs(slopes @ X).max() < 1e-8 * abs(slopes).sum()


class Halved(jaxreg.Logistic):
    def value(self, prediction, y):
        return super().value(prediction, y) / 2


@pytest.mark.parametrize("job", [jaxreg.fit, jaxreg.path, jaxreg.tune, jaxreg.sweep, jaxreg.solve])
def test_a_subclass_is_not_fitted_as_its_parent(job):
    with pytest.raises(jaxreg.InputError, match="has its own value"):
        job(np.arange(12.0), np.arange(12) % 2, loss=Halved())


@pytest.mark.parametrize("seed", [6, 8, 13, 15, 36, 40, 50, 57, 59])
@pytest.mark.parametrize("name", ["poisson", "logistic"])
def test_a_lasso_path_goes_on_past_duplicated_columns(name, seed):
    """One λ may end with a heavily damped Hessian, whose steps are too short for the next."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((270, 6))
    linear = X @ rng.standard_normal(6) / 2.5
    X[:, 2] = X[:, 2] > 0
    X[:, 3], X[:, 5] = 1 - X[:, 2], X[:, 0]
    targets = {"poisson": rng.poisson(np.exp(linear)), "logistic": linear > rng.logistic(size=270)}
    y = targets[name].astype(float)
    path = jaxreg.path(X, y, loss=LOSSES[name][0], lambdas=np.geomspace(0.5, 5e-4, 5))
    for lam, w, b in zip(path.lambdas, path.coef, path.intercept, strict=True):
        assert violations(name, X, y, (w, b), jaxreg.L1(lam)).max() < 1e-8 * lam
