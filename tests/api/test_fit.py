import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal
from reference import exact_fit, problem, scaled_error

import jaxreg
from jaxreg import L2, GradientDescent


@pytest.mark.parametrize(("n", "d"), [(60, 4), (5, 4), (4, 4), (6, 20)])
@pytest.mark.parametrize("lam", [0.0, 0.7])
@pytest.mark.parametrize("intercept", [True, False])
def test_is_the_minimiser(rng, n, d, lam, intercept):
    X, y = problem(rng, n, d)
    weights, offset = rng.uniform(0.2, 3, n), rng.integers(-3, 3, n)
    fit = jaxreg.fit(X, y, penalty=L2(lam), weights=weights, offset=offset, intercept=intercept)
    w, b = exact_fit(X, y - offset, weights, lam, intercept)
    assert scaled_error(X, fit.coef, w) < 1e-12
    assert_allclose(fit.intercept, b, atol=1e-12)
    assert_allclose(fit.predict(X, offset=offset), X @ w + b + offset, atol=1e-11)
    assert (fit.n_obs, fit.converged) == (n, True)
    assert fit.rank == (None if lam and n < d + intercept else min(n - intercept, d))


@pytest.mark.parametrize(("n", "k"), [(50, 3), (50, 40), (3, 2)])
def test_many_targets_are_separate_fits(rng, n, k):
    X, y = problem(rng, n=n, k=k)
    fit = jaxreg.fit(X, y, penalty=L2(0.1))
    assert (fit.coef.shape, fit.intercept.shape, fit.predict(X).shape) == ((4, k), (k,), (n, k))
    w, b = exact_fit(X, y[:, -1], lam=0.1)
    assert_allclose([*fit.coef[:, -1], fit.intercept[-1]], [*w, b], rtol=1e-11)


def test_one_feature_and_a_column_of_targets():
    fit = jaxreg.fit([1, 2, 3], [[3], [5], [7]])
    assert_allclose([*fit.coef, fit.intercept], [2, 1], rtol=1e-15)
    assert_allclose(fit.predict([10, 20]), [21, 41])
    assert isinstance(fit.coef, np.ndarray)
    assert isinstance(fit.intercept, float)
    assert fit.names == ["x0"]


def test_one_row_and_no_columns():
    fit = jaxreg.fit([[1.0, 2.0]], [5.0])
    assert (fit.coef.tolist(), fit.intercept, fit.rank) == ([0, 0], 5, 0)
    assert jaxreg.fit(np.empty((3, 0)), [1, 2, 6]).intercept == 3


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        jax.numpy.asarray,
        pd.DataFrame,
        lambda X: np.repeat(X, 2, axis=1)[:, ::2],
        lambda X: X[::-1].copy()[::-1],
        lambda X: X.astype(np.int8),
        lambda X: X.astype(np.float16),
        lambda X: X.astype(">f8"),
        lambda X: X.astype(np.longdouble),
        lambda X: X.astype(object),
        lambda X: jax.numpy.asarray(X, jax.numpy.bfloat16),
    ],
)
def test_every_form_of_input_gives_the_same_fit(rng, convert):
    X, y = rng.integers(-120, 120, (40, 3)).astype(float), rng.standard_normal(40)
    fit, plain = jaxreg.fit(convert(X), y), jaxreg.fit(X, y)
    assert_allclose(fit.coef, plain.coef, rtol=1e-12)
    assert_allclose(fit.score(convert(X), y), plain.score(X, y), rtol=1e-12)


def test_a_dataframe_is_matched_by_name(rng):
    X, y = problem(rng, d=3)
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    fit = jaxreg.fit(frame, y)
    assert fit.names == ["a", "b", "c"]
    assert_allclose(fit.predict(frame[["c", "a", "b"]]), fit.predict(X), rtol=1e-13)
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        fit.predict(frame[["a", "c"]])
    targets = pd.DataFrame({"u": y, "v": -y})
    both = jaxreg.fit(frame["a"], targets)
    assert both.names == ["a"]
    assert both.score(frame, targets[["v", "u"]]) == both.score(frame, targets)


@pytest.mark.parametrize("solver", [None, GradientDescent()])
def test_whole_number_weights_repeat_rows(rng, solver):
    X, y = problem(rng)
    counts = rng.integers(0, 4, len(y))
    y[counts == 0] = rng.choice([1e300, np.nan], (counts == 0).sum())
    weighted = jaxreg.fit(X, y, weights=counts, penalty=L2(0.1), solver=solver)
    rows = np.repeat(X, counts, axis=0), np.repeat(y, counts)
    repeated = jaxreg.fit(*rows, penalty=L2(0.1), solver=solver)
    assert_allclose(weighted.coef, repeated.coef, rtol=1e-12)
    assert_allclose(weighted.score(X, y, weights=counts), repeated.score(*rows), rtol=1e-12)
    assert weighted.n_obs == np.count_nonzero(counts)


def test_score(rng):
    X, y = problem(rng)
    fit = jaxreg.fit(X, y)
    assert_allclose(fit.score(X, y), np.corrcoef(fit.predict(X), y)[0, 1] ** 2, rtol=1e-13)
    assert np.isnan(fit.score(X, np.full(len(y), 0.1)))


@pytest.mark.parametrize("dependent", [False, True])
def test_many_blocks_with_empty_ones_and_a_drifting_mean(rng, dependent):
    n, w = 400_000, np.array([3.0, -2, 1, 5, 4, 4])
    X = rng.integers(-50, 50, (n, 6)) + np.arange(n)[:, None] // [9, 5000, 9000, n, n, n] + 1e9
    if dependent:
        X[:, 5] = X[:, 4]
    weights = rng.integers(0, 3, n) * (np.arange(n) > 100_000)
    fit = jaxreg.fit(X, X @ w + 7, weights=weights)
    assert_allclose([*fit.coef, fit.intercept], [*w, 7], rtol=1e-13 if not dependent else 1e-12)
    assert fit.rank == 6 - dependent


def test_threads_agree_and_leave_blas_as_it_was(rng):
    X, y = problem(rng, n=250_000, d=10)
    alone = jaxreg.fit(X, y).coef
    before = threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        for fit in pool.map(lambda _: jaxreg.fit(X, y), range(8)):
            assert_array_equal(fit.coef, alone)
    assert threadpoolctl.threadpool_info() == before


@pytest.mark.parametrize("solver", [None, GradientDescent(0.01, steps=5)])
@pytest.mark.parametrize(("dtype", "order"), [("f8", "C"), ("f4", "F")])
@pytest.mark.parametrize("dependent", [False, True])
@pytest.mark.slow
def test_x_is_not_copied(rng, solver, dtype, order, dependent):
    X = np.asarray(rng.standard_normal((1_000_000, 30), dtype=dtype), order=order)
    X[:, 1] = X[:, 0] if dependent else X[:, 1]
    y, weights = rng.standard_normal(len(X)), rng.integers(0, 3, len(X))
    jaxreg.fit(X[:99], y[:99], solver=solver)
    tracemalloc.start()
    jaxreg.fit(X, y, weights=weights, solver=solver).score(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4


@pytest.mark.parametrize("dependent", [False, True])
def test_a_wide_fit_forms_no_square_of_the_columns(rng, dependent):
    X, y = problem(rng, n=10, d=30_000)
    if dependent:
        X[1], y[1] = X[0], y[0]
    tracemalloc.start()
    fit = jaxreg.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * X.nbytes
    assert_allclose(fit.predict(X), y, rtol=1e-10)


def test_new_rows_rates_and_lambdas_compile_nothing(rng, compilations):
    jaxreg.fit(*problem(rng), solver=GradientDescent(0.1, steps=33))
    before = len(compilations)
    for n, number in [(51, 0.01), (777, 0.02), (20_000, np.float32(0.03))]:
        X, y = problem(rng, n=n)
        jaxreg.fit(X, y, penalty=L2(number)).predict(X)
        jaxreg.fit(X, y, penalty=L2(number), solver=GradientDescent(number, steps=33))
    assert len(compilations) == before > 0


@pytest.mark.parametrize(
    "solver", [None, GradientDescent(), GradientDescent(0.01, 5, batch_size=2)]
)
@pytest.mark.parametrize("n", [3, 50])
def test_arrays_and_settings_are_left_alone(rng, solver, n):
    X, y = problem(rng, n=n)
    weights, offset = rng.random(n), rng.random(n)
    for array in (X, y, weights, offset):
        array.flags.writeable = False
    fit = jaxreg.fit(X, y, weights=weights, offset=offset, solver=solver)
    assert fit.coef.dtype == np.float64
    assert jax.numpy.ones(1).dtype == np.float32


def test_import_is_light_and_creates_nothing():
    script = """
import sys, jaxreg, jaxreg.cli.app
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
from jaxreg import *
assert all(jax.config.values[name] == value for name, value in before.items())
assert not jax.live_arrays()
assert not {"polars", "optax", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_exact_fits_do_not_wait_for_jax_and_their_parts_can_still_be_traced():
    script = """
import sys, jaxreg
X, y = [[1, 2], [2, 1], [3, 5], [4, 3], [5, 9], [6, 1]], [1, 2, 2, 5, 4, 9]
fit = jaxreg.tune(X, y, cv=2, scale="zscore").best
assert "jax" not in sys.modules
huber = jaxreg.Huber(2.0)
import jax
assert jax.jit(lambda loss, penalty: loss.delta + 0 * penalty.lam)(huber, fit.penalty) == 2
"""
    subprocess.run([sys.executable, "-c", script], check=True)
