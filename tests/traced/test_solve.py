import re

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from reference import exact_fit, problem, scaled_error, with_condition

import jaxreg
from jaxreg import L2, Status


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(("n", "d"), [(700, 5), (4, 12)])
@pytest.mark.parametrize("intercept", [True, False])
def test_is_the_minimiser(rng, double, n, d, intercept):
    X, y = problem(rng, n, d)
    weights, offset = rng.uniform(0.5, 2, n), rng.random(n)
    for lam in (0.0, 0.3, 1e9):
        w, b = exact_fit(X, y - offset, weights, lam, intercept)
        with (
            jax.enable_x64(double),
            jax.numpy_dtype_promotion("strict"),
            jax.numpy_rank_promotion("raise"),
        ):
            found = jaxreg.solve(X, y, intercept, penalty=L2(lam), weights=weights, offset=offset)
        tolerance = 1e-13 if double else 1e-5
        assert scaled_error(X, np.asarray(found.params.w), w) < tolerance
        assert_allclose(found.params.b, b, atol=10 * tolerance)
        assert int(found.status) == (Status.RANK_DEFICIENT if n < d and not lam else Status.SOLVED)


@pytest.mark.parametrize("k", [1, 3, 40])
def test_many_targets(rng, x64, k):
    X, y = problem(rng, k=k)
    params = jaxreg.solve(X, y).params
    assert (params.w.shape, params.b.shape) == ((4, k), (k,))
    assert_allclose(params.w[:, -1], exact_fit(X, y[:, -1])[0], rtol=1e-11)


def test_one_feature_gives_a_scalar():
    params = jaxreg.solve([1, 2, 3], [3, 5, 7]).params
    assert params.w.shape == ()
    assert_allclose(params, [2, 1], rtol=1e-5)


def test_ill_conditioning_is_not_squared(rng, x64):
    X = with_condition(rng, 80, 6, 1e9)
    y = X @ np.ones(6)
    found = jaxreg.solve(X, y)
    assert found.status == Status.SOLVED
    assert scaled_error(X, found.params.w, exact_fit(X, y)[0]) < 1e-6


def test_dependent_columns_in_far_apart_units(rng, x64):
    a, c, group = rng.standard_normal(600), rng.standard_normal(600), rng.integers(3, size=600)
    X = np.column_stack([1e8 * a, 1e-8 * c, np.eye(3)[group], 1e8 * a, np.full(600, 0.1)])
    found = jaxreg.solve(X, 2 * a + 3 * c + group)
    assert found.status == Status.RANK_DEFICIENT
    assert_allclose(found.params.w, [1e-8, 3e8, -1, 0, 1, 1e-8, 0], 1e-9, 1e-14)


def test_float32_rows_keep_float32_accuracy(rng):
    X = (rng.standard_normal((500_000, 2)) * [100, 1]).astype(np.float32)
    assert_allclose(jaxreg.solve(X, X @ np.float32([1, 2])).params.w, [1, 2], rtol=2e-5)


@pytest.mark.parametrize(
    ("n", "d", "lam", "order"), [(30, 3, 0.2, 2), (30, 3, None, 2), (4, 7, 0.2, 2), (4, 7, None, 1)]
)
@pytest.mark.slow
def test_derivatives_match_finite_differences(rng, x64, n, d, lam, order):
    X, y = problem(rng, n, d)

    @jax.jit
    def solution(X, y, weights, offset, strength):
        penalty = None if lam is None else L2(strength)
        return jaxreg.solve(X, y, weights=weights, offset=offset, penalty=penalty).params

    arguments = X, y, rng.uniform(0.5, 2, n), rng.random(n), lam or 0.0
    check_grads(solution, arguments, order, modes=["rev"], eps=1e-6)


@pytest.mark.parametrize(("double", "faint"), [(False, 1e-7), (True, 1e-16)])
@pytest.mark.parametrize("n", [6, 30])
def test_derivatives_under_a_faint_ridge_on_dependent_columns(rng, double, faint, n):
    X, y = problem(rng, n, 9)
    X[:, 1] = X[:, 0]
    change = rng.standard_normal(X.shape)
    change[:, 1] = change[:, 0]

    def first(t, lam):
        return jaxreg.solve(X + t * change, y + t, penalty=L2(lam)).params.w[0]

    def right(t, lam):
        return exact_fit(X + t * change, y + t, lam=faint + lam)[0][0]

    with jax.enable_x64(double):
        by_x, by_lam = jax.grad(first, (0, 1))(0.0, faint)
    assert_allclose(by_lam, (right(0, 1e-8) - right(0, 0)) / 1e-8, rtol=1e-3)
    if n < 9:  # with a residual, parting the copies by a rounding error already moves w
        assert_allclose(by_x, (right(1e-6, 0) - right(-1e-6, 0)) / 2e-6, rtol=1e-3)


def test_parting_two_copies_under_a_faint_ridge(rng, x64):
    X, y = problem(rng)
    X[:, 1], change = X[:, 0], rng.standard_normal(X.shape)

    def first(t):
        return jaxreg.solve(X + t * change, y, penalty=L2(1e-7)).params.w[0]

    low, high = (exact_fit(X + t * change, y, lam=1e-7)[0][0] for t in (-1e-8, 1e-8))
    assert_allclose(jax.grad(first)(0.0), (high - low) / 2e-8, rtol=1e-5)
    assert np.isnan(jax.grad(jax.grad(first))(0.0))


def test_large_integers_and_dataframes():
    milliseconds = (1_700_000_000 + 86400 * np.arange(100)) * 1000
    days = pd.Series(np.arange(100))
    assert_allclose(jaxreg.solve(milliseconds, days).params.w, 1 / 86.4e6, rtol=1e-4)
    assert_allclose(jaxreg.predict(jaxreg.Params(1.0, 0.0), milliseconds), milliseconds, rtol=1e-7)


def test_derivatives_at_a_weight_and_a_lambda_of_zero(rng, x64):
    X, y = problem(rng)
    weights, nudge = np.append(0, np.ones(49)), 1e-6 * np.eye(50)[0]

    def first(weights, lam):
        return jaxreg.solve(X, y, weights=weights, penalty=L2(lam)).params.w[0]

    by_weight, by_lam = jax.grad(first, (0, 1))(weights, 0.0)
    at = first(weights, 0.0)
    assert_allclose(by_weight[0], (first(weights + nudge, 0.0) - at) / 1e-6, rtol=1e-4)
    assert_allclose(by_lam, (first(weights, 1e-6) - at) / 1e-6, rtol=1e-4)


def test_vmap_reports_each_problem(rng, x64):
    X, y = rng.standard_normal((5, 30, 3)), rng.standard_normal((5, 30))
    weights, lam = np.ones((5, 30)), np.array([0, 0, 0, 0, -1.0])
    X[1, :, 2], X[2, 0, 0], weights[3, 0] = X[1, :, 0], np.nan, -1

    def one(X, y, weights, lam):
        return jaxreg.solve(X, y, weights=weights, penalty=L2(lam))

    found = jax.vmap(one)(X, y, weights, lam)
    assert found.status.tolist() == [Status.SOLVED, Status.RANK_DEFICIENT] + 3 * [2]
    assert np.isnan(found.params.w[2:]).all()
    for index in (0, 1):
        assert_allclose(found.params.w[index], exact_fit(X[index], y[index])[0], rtol=1e-11)


@pytest.mark.parametrize(
    "function",
    [
        lambda X, y: jaxreg.solve(X, y).params.w.sum(),
        lambda X, y: jaxreg.solve(X, y, loss=jaxreg.Huber(1.0)).params.w.sum(),
        lambda X, y: jaxreg.solve(X[:3], y[:3], penalty=jaxreg.L1(0.1)).params.w.sum(),
        lambda X, y: jaxreg.train(jaxreg.Params(X[0], 0.0), X, y, optax.adam(0.1), 3)[1][-1],
    ],
)
def test_float32_products_ask_for_full_precision(rng, function):
    program = str(jax.make_jaxpr(jax.value_and_grad(function))(*problem(rng, n=100)))
    products = re.findall(r"dot_general\[(.*?)\] \w+ ", program, flags=re.DOTALL)
    assert products
    assert all("HIGHEST" in product for product in products)


def test_a_transformed_solve_is_lowered_as_transformed():
    lowered = jax.jit(jax.vmap(jaxreg.solve)).lower(np.ones((7, 9, 2)), np.ones((7, 9)))
    assert lowered.out_info.params.w.shape == (7, 2)
