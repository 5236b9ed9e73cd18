"""Polynomials in inputs that lie far from zero."""

import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import InputError, Polynomial

ORIGIN = np.array([1.7e9, 0])


@pytest.fixture
def readings(rng):
    u, v = rng.uniform(-1, 1, (2, 200))
    return np.column_stack([1.7e9 + 3600 * u, v]), u**4 + 0.1 * v


def test_timestamps_beside_a_second_input(readings, tmp_path):
    X, y = readings
    fit = jaxreg.fit(X, y, features=Polynomial(4))
    assert (fit.rank, fit.features) == (14, Polynomial(4))
    assert abs(fit.residuals(X, y)).max() < 1e-9
    assert_allclose(fit.coef[fit.names.index("x0^4")], 3600.0**-4)
    fit.save(tmp_path / "model.json")
    loaded = jaxreg.load(tmp_path / "model.json")
    assert_array_equal(loaded.interval(X), fit.interval(X))
    assert str(loaded.summary()) == str(fit.summary())


@pytest.mark.parametrize(
    "options",
    [{}, {"cov": "HC1", "scale": "zscore"}, {"loss": jaxreg.Poisson()}, {"loss": jaxreg.Huber()}],
)
@pytest.mark.parametrize("features", [Polynomial(5), Polynomial(7, interactions=False)], ids=repr)
def test_the_fit_is_that_of_the_inputs_less_their_origin(readings, rng, features, options):
    X, y = pd.DataFrame(readings[0]), 1 + readings[1] + 0.1 * rng.normal(size=200)
    far, near = (each.assign(kind=["a", "b"] * 100) for each in (X, X - ORIGIN))
    expected = jaxreg.fit(near, y, features=features, **options)
    streamed = jaxreg.fit_batches(
        [(far[:90], y[:90]), (far[90:], y[90:])], features=features, **options
    )
    for fit in jaxreg.fit(far, y, features=features, **options), streamed:
        assert (fit.rank, fit.names) == (expected.rank, expected.names)
        assert_allclose(fit.predict(far), expected.predict(near), rtol=1e-9)
        assert_allclose(fit.summary().f_statistic, expected.summary().f_statistic, rtol=1e-7)
        if fit.scaling:
            assert_allclose(fit.scaling.centre[0], X[0].mean())
            assert_allclose(fit.interval(far), expected.interval(near), rtol=1e-9)


@given(rng=st.integers(0, 99).map(np.random.default_rng), degree=st.integers(2, 3))
def test_estimates_and_errors_are_those_of_the_users_own_terms(rng, degree):
    X, y = rng.uniform(-1, 1, (16, 2)) * [3600, 1] + ORIGIN, rng.normal(size=16)
    fit, terms = (
        jaxreg.fit(X, y, features=Polynomial(degree)),
        [(), *Polynomial(degree).products(2)],
    )
    with mpmath.workdps(120):
        A = mpmath.matrix([[mpmath.fprod(map(mpmath.mpf, x[[*t]])) for t in terms] for x in X])
        inverse, target = (A.T * A) ** -1, mpmath.matrix(list(y))
        theta = inverse * A.T * target
        variance = mpmath.norm(target - A * theta) ** 2 / (A.rows - A.cols)
        errors = [float(mpmath.sqrt(variance * inverse[j, j])) for j in range(A.cols)]
        inflation = float(inverse[1, 1]) * X[:, 0].var() * len(X)
    assert_allclose(fit.summary().estimate, np.array(list(theta), float), rtol=1e-13)
    assert_allclose(fit.summary().std_error, errors, rtol=1e-9)
    assert_allclose(fit.variance_inflation()[0], inflation, rtol=1e-6)


def test_beside_an_input_in_float32(readings):
    X = pd.DataFrame(readings[0]).astype({1: np.float32})
    fit = jaxreg.fit(X, readings[1], features=Polynomial(4))
    assert fit.rank == 14
    assert abs(fit.residuals(X, readings[1])).max() < 1e-7


def test_inputs_that_depend_on_each_other_up_to_rounding_still_do(rng):
    start, duration = 1.7e9 + rng.uniform(0, 1e4, 99), rng.uniform(0, 1e3, 99)
    X = np.column_stack([start, duration, start + duration])
    assert jaxreg.fit(X, rng.normal(size=99), features=Polynomial(3)).rank == 9


def test_the_degree_is_chosen_as_for_inputs_near_zero(readings, rng):
    X, y = readings[0], readings[1] + 0.01 * rng.normal(size=200)
    options = {"features": [Polynomial(k) for k in (2, 4)], "penalty": None}
    far, near = (jaxreg.tune(each, y, **options) for each in (X, X - ORIGIN))
    assert far.best.features == Polynomial(4)
    assert_allclose(far.scores, near.scores, rtol=1e-8)


def test_rows_that_can_be_read_only_once_say_so(readings):
    with pytest.raises(InputError, match="so far from zero take a second pass"):
        jaxreg.fit_batches(iter([readings]), features=Polynomial(4))
