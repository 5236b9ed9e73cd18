"""Logistic, softmax and Poisson fits."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from optimality import draw, violations

import jaxreg
from jaxreg import L1, L2, GradientDescent, Logistic, Poisson, Softmax


def test_randhie():
    data = sm.datasets.randhie.load()
    summary = jaxreg.fit(data.exog, data.endog, loss=Poisson()).summary()
    assert_allclose(summary.estimate[:2], [0.70035288, -0.05253511], atol=5e-9)
    assert_allclose(summary.std_error[1], 0.00288399, atol=5e-9)
    assert_allclose(summary.log_likelihood, -62419.5885, rtol=0, atol=1e-4)


@pytest.mark.parametrize("size", [1e6, 1e12, 1e18])
def test_huge_counts(rng, size):
    group = np.arange(60) % 2
    y = np.where(group, np.round(size * (1 + rng.random(60) / size**0.5)), rng.poisson(3, 60))
    fit = jaxreg.fit(group, y, loss=Poisson())
    assert_allclose(fit.predict([0, 1]), [y[::2].mean(), y[1::2].mean()], rtol=1e-7)
    assert -1000 < fit.summary().log_likelihood < 0


def test_poisson_with_an_exposure(rng):
    exposure, y = 10 ** rng.uniform(0, 6, 50), rng.poisson(5, 50)
    fit = jaxreg.fit(np.empty((50, 0)), y, loss=Poisson(), offset=np.log(exposure))
    rate = y.sum() / exposure.sum()
    assert_allclose(fit.predict(np.empty((2, 0)), offset=np.log([1, 10])), [rate, 10 * rate], 1e-12)


@pytest.mark.parametrize("labels", [["no", "yes"], [-1, 1], [False, True], [0.25, 7.0]])
@pytest.mark.parametrize("wrap", [list, np.array, pd.Series, pd.Categorical])
def test_any_two_labels(rng, labels, wrap):
    X, flags = draw("logistic", rng)
    y = wrap([labels[int(flag)] for flag in flags])
    fit, plain = jaxreg.fit(X, y, loss=Logistic()), jaxreg.fit(X, flags, loss=Logistic())
    chance = 1 / (1 + np.exp(-X @ plain.coef - plain.intercept))
    assert fit.classes.tolist() == labels
    assert_allclose(fit.predict_proba(X), np.c_[1 - chance, chance])
    assert fit.predict(X).tolist() == [labels[int(p > 0.5)] for p in chance]
    assert_allclose(fit.zero_one_loss(X, y), np.mean((chance > 0.5) != flags))
    assert_allclose(fit.score(X, y, weights=flags), np.mean(chance[flags > 0] > 0.5))


def test_softmax(rng):
    X, y = draw("softmax", rng)
    names = np.array(["ash", "beech", "cedar"])
    fit = jaxreg.fit(X, names[y], loss=Softmax())
    right = sm.MNLogit(y, sm.add_constant(X)).fit(disp=False, tol=1e-13)
    assert_allclose(fit.predict_proba(X), right.predict(), rtol=1e-9)
    assert fit.predict(X).tolist() == names[right.predict().argmax(axis=1)].tolist()
    assert_allclose(np.vstack([fit.coef, fit.intercept]).sum(axis=1), 0, atol=1e-13)
    summary = fit.summary(target=1)
    assert_allclose([summary.log_likelihood, summary.aic], [right.llf, right.aic])
    with pytest.raises(ValueError, match="none of the fit's classes"):
        fit.score(X, y)


@pytest.mark.parametrize(("far", "overlap"), [(1.0, 1e-9), (1e9, 0.1)])
def test_classes_that_barely_overlap_are_fitted(far, overlap):
    x, y = np.array([-3 * far, -2, -1, overlap, -overlap, 1, 2, 3]), np.arange(8) // 4
    fit = jaxreg.fit(x, y, loss=Logistic())
    assert violations("logistic", x[:, None], y, fit.params).max() < 1e-13


def test_softmax_under_a_faint_ridge_in_float32(rng):
    X, y = draw("softmax", rng)

    def exact(lam):
        return jaxreg.fit(X, y, loss=Softmax(), penalty=L2(lam)).coef

    solved = jax.jit(
        jax.jacfwd(lambda lam: jaxreg.solve(X, y, loss=Softmax(), penalty=L2(lam)).params.w)
    )
    for lam in (0.0, 1e-7):
        assert_allclose(solved(lam), (exact(lam + 1e-7) - exact(lam)) / 1e-7, atol=1e-3)


def test_softmax_by_gradient_descent_is_centred_too(rng):
    X, y = draw("softmax", rng)
    settings = {"loss": Softmax(), "penalty": L1(0.02)}
    stepped, exact = (jaxreg.fit(X, y, solver=s, **settings) for s in (GradientDescent(), None))
    assert_allclose(stepped.intercept, exact.intercept, atol=1e-7)


@pytest.mark.parametrize("penalty", [None, jaxreg.L2(0.01), jaxreg.L1(0.01)])
def test_counts_that_are_all_one(rng, x64, penalty):
    X, keywords = rng.standard_normal((80, 5)) + 3, {"loss": jaxreg.Poisson(), "penalty": penalty}
    for params in (each(X, np.ones(80), **keywords).params for each in (jaxreg.fit, jaxreg.solve)):
        assert_allclose(np.append(*params), 0, atol=1e-13)
