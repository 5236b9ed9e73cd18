import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import exact_fit, problem, textbook_descent

import jaxreg
from jaxreg import L2, GradientDescent

methods = pytest.mark.parametrize("method", ["max", "mean", "zscore"])


def by_formula(X, weights, method, centre=True):
    mean = np.average(X, axis=0, weights=weights)
    sigma = np.sqrt(np.average((X - mean) ** 2, axis=0, weights=weights))
    present = X[weights > 0]
    unit = {"max": abs(present).max(axis=0), "mean": np.ptp(present, axis=0), "zscore": sigma}
    return mean * (centre and method != "max"), unit[method]


@methods
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("n", "d", "lam"), [(40, 3, 0.3), (6, 9, 0.3), (6, 9, 0), (0, 3, 0)])
def test_sets_the_units_of_the_penalty_and_of_the_smallest_norm(rng, method, intercept, n, d, lam):
    X, y = problem(rng, n or 40, d)
    X *= 10.0 ** rng.integers(-3, 4, d)
    X[:, 1] = X[:, 1] if n else 1024 * X[:, 0]
    weights = np.append(0, rng.uniform(0.5, 2, len(y) - 1))
    X[0] = 1e9
    centre, unit = by_formula(X, weights, method, intercept)
    fit = jaxreg.fit(X, y, weights=weights, scale=method, penalty=L2(lam), intercept=intercept)
    w, b = exact_fit((X - centre) / unit, y, weights, lam or 1e-20, intercept)
    if not n:  # scaled alike, the two copies share equally
        w[:2] = w[:2].mean()
    assert_allclose(fit.scaling, (centre, unit), rtol=1e-13)
    assert_allclose(fit.coef, w / unit, rtol=1e-10)
    assert_allclose(fit.predict(X[1:]), (X[1:] - centre) / unit @ w + b, rtol=1e-9)


@methods
def test_sets_the_units_of_the_steps(houses, method):
    X, y = houses
    centre, unit = by_formula(X, np.ones(3), method)
    w, b, costs = textbook_descent((X - centre) / unit, y, 0.1, 50, lam=0.2)
    fit = jaxreg.fit(X, y, scale=method, penalty=L2(0.2), solver=GradientDescent(0.1, 50))
    assert_allclose(fit.history, costs, rtol=1e-11)
    assert_allclose(fit.predict(X), (X - centre) / unit @ w + b, rtol=1e-11)
    assert jaxreg.fit(X, y, scale=method, solver=GradientDescent(0.3)).history[-1] < 1e-12


@methods
@pytest.mark.parametrize("centre", [True, False])
def test_the_pure_functions(rng, x64, method, centre):
    X, y = problem(rng, k=2)
    weights = rng.integers(0, 3, len(y))
    scaling = jaxreg.learn_scaling(X, method, weights=weights, centre=centre)
    assert_allclose(scaling, by_formula(X, weights, method, centre), rtol=1e-13)
    for inputs, targets in [(X, y), (X, y[:, 0]), (X[:, 0], y[:, 0])]:
        scaling = jaxreg.learn_scaling(inputs, method, centre=centre)
        params = scaling.to_user_units(jaxreg.solve(scaling.apply(inputs), targets).params)
        for found, right in zip(params, jaxreg.solve(inputs, targets).params, strict=True):
            assert_allclose(found, right, rtol=1e-11)


@methods
def test_constant_columns_are_safe(rng, method):
    X, y = problem(rng)
    X[:, 0], X[:, 1] = 0.1, 0
    fit = jaxreg.fit(X, y, scale=method, penalty=L2(0.1), weights=rng.random(len(y)))
    assert fit.coef[:2].tolist() == [0, 0]
    slope = jax.grad(lambda X: (jaxreg.learn_scaling(X, method).apply(X) ** 2).sum())(X)
    assert np.isfinite(slope).all()


def test_an_unknown_method_is_refused(houses):
    with pytest.raises(ValueError, match="scale must be one of"):
        jaxreg.fit(*houses, scale="minmax")
