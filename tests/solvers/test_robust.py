"""Huber and quantile regression."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from optimality import draw
from scipy.optimize import linprog
from sklearn.datasets import load_diabetes

import jaxreg
from jaxreg import L1, GradientDescent, Huber, Quantile


def test_stackloss():
    data = sm.datasets.stackloss.load()
    fit = jaxreg.fit(data.exog, data.endog, loss=Huber())
    assert_allclose([fit.intercept, *fit.coef], [-41.0265, 0.8294, 0.9261, -0.1278], atol=1e-3)
    spread = np.median(abs(fit.residuals(data.exog, data.endog)))
    assert_allclose(fit.loss.delta, 1.345 * spread / 0.6745, rtol=1e-10)
    assert "jaxreg has none" in str(fit.summary())


@pytest.mark.parametrize("outliers", [0, 1, 5])
@pytest.mark.parametrize("loss", [Huber(), Quantile()])
def test_an_exact_line_on_timestamps(loss, outliers):
    x = 1.7e12 + np.linspace(0, 20_000, 24)
    y = 0.002 * (x - x[0]) + 5
    y[3 : 3 + 4 * outliers : 4] = 1e9
    assert_allclose(jaxreg.fit(x, y, loss=loss).coef, [0.002], rtol=1e-10)


@pytest.mark.parametrize("y", [0.0, 3.0])
@pytest.mark.parametrize("loss", [Huber(), Huber(1.0), Quantile(0.2)])
def test_a_constant_target(rng, loss, y):
    fit = jaxreg.fit(rng.standard_normal((30, 2)), np.full(30, y), loss=loss)
    assert_allclose([*fit.coef, fit.intercept], [0, 0, y], atol=1e-14)


@pytest.mark.parametrize("delta", [None, 1.0, 1e-6])
def test_the_size_of_an_outlier_does_not_matter(rng, delta):
    X, y = draw("huber", rng)
    fits = [jaxreg.fit(X, np.append(far, y[1:]), loss=Huber(delta)) for far in (1e3, 1e14)]
    assert_allclose(fits[0].coef, fits[1].coef, rtol=1e-9)


def test_each_target_is_fitted_on_its_own(rng):
    X, y = draw("huber", rng)
    for loss in (Huber(), Quantile(), jaxreg.Squared()):
        both = jaxreg.fit(X, np.c_[y, 100 * y[::-1]], loss=loss, penalty=L1(0.01))
        second = jaxreg.fit(X, 100 * y[::-1], loss=loss, penalty=L1(0.01))
        assert_allclose(both.coef[:, 1], second.coef, rtol=1e-9)


def test_engel():
    data = sm.datasets.engel.load().data
    fit = jaxreg.fit(data["income"], data["foodexp"], loss=Quantile(0.5))
    assert (round(fit.intercept, 3), round(fit.coef[0], 5)) == (81.482, 0.56018)


@pytest.mark.parametrize("q", [0.02, 0.5, 0.9])
@pytest.mark.parametrize("n", [40, 6000])
@pytest.mark.parametrize("has_ties", [False, True])
def test_quantile_reaches_the_linear_programs_optimum(rng, q, n, has_ties):
    X, y = draw("quantile", rng, n, 3)
    X, y = (np.round(X), np.round(y).clip(0)) if has_ties else (X, y)
    Z = np.c_[X, np.ones(n)]
    optimum = -linprog(-y, A_eq=Z.T, b_eq=np.zeros(4), bounds=(q - 1, q)).fun
    r = jaxreg.fit(X, y, loss=Quantile(q)).residuals(X, y)
    assert_allclose(np.maximum(q * r, (q - 1) * r).sum(), optimum, rtol=1e-11)


def test_quantile_by_subgradient_steps(rng):
    X, y = draw("quantile", rng)
    fit = jaxreg.fit(X, y, loss=Quantile(), solver=GradientDescent(0.02, steps=3000))
    assert not fit.converged
    assert_allclose(fit.coef, jaxreg.fit(X, y, loss=Quantile()).coef, atol=0.05)
    with pytest.raises(ValueError, match="never settles"):
        jaxreg.fit(X, y, loss=Quantile(), solver=GradientDescent())


@pytest.mark.parametrize("zeros", [9, 10, 11, 14])
def test_hubers_scale_settles_on_tied_targets(zeros):
    y = np.arange(30) >= zeros
    fit = jaxreg.fit(np.empty((30, 0)), y, loss=Huber())
    spread = np.median(abs(y - fit.intercept))
    assert_allclose(fit.loss.delta, 1.345 * spread / 0.6745, rtol=1e-9, atol=1e-13)


def test_solve_with_a_small_delta_is_right_or_says_so():
    X, y = load_diabetes(return_X_y=True, scaled=False)
    for delta in (1.0, 0.1, 1e-2, 1e-4):
        found, right = jaxreg.solve(X, y, loss=Huber(delta)), jaxreg.fit(X, y, loss=Huber(delta))
        if found.status != jaxreg.Status.NOT_CONVERGED or delta >= 0.1:
            assert_allclose(found.params.w * X.std(axis=0), right.coef * X.std(axis=0), atol=5e-3)


def test_a_quantile_path_on_ties_starts_where_the_first_column_enters():
    data = sm.datasets.anes96.load_pandas()
    path = jaxreg.path(data.exog, data.endog, loss=Quantile(), lambdas=2)
    for share, is_zero in ((1.001, True), (0.96, False)):
        fit = jaxreg.fit(
            data.exog, data.endog, loss=Quantile(), penalty=L1(share * path.lambdas[0])
        )
        assert fit.coef.any() != is_zero


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_hubers_delta_follows_the_size_of_a_constant_y_with_no_intercept(rng, size):
    X, y = rng.standard_normal((30, 2)) + 1, np.ones(30)
    plain, scaled = (jaxreg.fit(X, s * y, loss=jaxreg.Huber(), intercept=False) for s in (1, size))
    assert_allclose(scaled.loss.delta, size * plain.loss.delta, rtol=1e-9)
