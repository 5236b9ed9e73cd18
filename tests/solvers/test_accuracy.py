import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import exact_fit, problem, scaled_error, with_condition

import jaxreg
from jaxreg import L2
from jaxreg.solvers import least_squares

seeds = st.integers(0, 2**32).map(np.random.default_rng)


@given(
    rng=seeds,
    n=st.integers(12, 90),
    d=st.integers(2, 7),
    digits=st.integers(0, 12),
    noise=st.sampled_from([0, 1e-10, 1e-4, 1, 100]),
    lam=st.sampled_from([0, 0, 0, 1e-20, 1e-8, 1]),
    weighted=st.booleans(),
    intercept=st.booleans(),
    duplicate=st.booleans(),
    offset_share=st.floats(0, 1),
)
def test_twelve_digits_on_tall_problems(
    rng, n, d, digits, noise, lam, weighted, intercept, duplicate, offset_share
):
    # Condition and offset together stay clear of the rank rule's limit of about 1e15.
    offset = 10 ** (offset_share * (12 - digits)) * intercept
    X = with_condition(rng, n, d, 10.0**digits)
    y = X @ rng.standard_normal(d) + noise * rng.standard_normal(n) + offset
    X = (X + offset * rng.uniform(-1, 1, d)) * 10.0 ** rng.integers(-6, 7, d)
    if duplicate:
        X = np.column_stack([X, 2 * X[:, 0]])
    weights = 10 ** rng.uniform(-1, 1, n) if weighted else None
    fit = jaxreg.fit(X, y, weights=weights, penalty=L2(lam), intercept=intercept)
    w, b = exact_fit(X, y, weights, lam, intercept)
    assert scaled_error(X, fit.coef, w) < 1e-12
    assert abs(fit.intercept - b) <= 1e-12 * (abs(b) + y.std() + X.std(axis=0) @ np.abs(w))
    assert fit.rank == d or (lam and fit.rank is None)


@given(
    rng=seeds,
    n=st.integers(2, 8),
    digits=st.integers(0, 10),
    lam=st.sampled_from([0, 0, 1e-9, 1]),
    spread=st.sampled_from([0, 2, 6]),
    intercept=st.booleans(),
)
def test_twelve_digits_on_wide_problems(rng, n, digits, lam, spread, intercept):
    X = with_condition(rng, n, 14, 10.0**digits) * 10 ** rng.uniform(-spread, spread, 14)
    y, weights = rng.standard_normal(n), rng.uniform(0.1, 2, n)
    fit = jaxreg.fit(X, y, weights=weights, penalty=L2(lam), intercept=intercept)
    assert scaled_error(X, fit.coef, exact_fit(X, y, weights, lam, intercept)[0]) < 1e-12


@given(rng=seeds, n=st.integers(3, 40), d=st.integers(2, 10), rank=st.integers(1, 5))
def test_exactly_dependent_columns_give_the_smallest_norm(rng, n, d, rank):
    X = (rng.integers(-9, 10, (n, rank)) @ rng.integers(-3, 4, (rank, d))).astype(float)
    y = rng.standard_normal(n)
    fit = jaxreg.fit(X, y)
    w, _ = exact_fit(X, y)
    assert_allclose(fit.coef, w, atol=1e-12 * np.abs(w).max() + 1e-50)
    assert fit.rank == np.linalg.matrix_rank(X - X[0])


def test_columns_in_far_apart_units(rng):
    X = rng.standard_normal((200, 2)) * [1e7, 1]
    fit = jaxreg.fit(X, X @ [2e-7, 3] + 1)
    assert_allclose([*fit.coef, fit.intercept], [2e-7, 3, 1], rtol=1e-14)


@pytest.mark.parametrize("factor", [1e-90, 1e-8, 1e8, 1e90])
def test_units_change_nothing(rng, factor):
    X, y = problem(rng)
    scaled = X * [1, factor, 1, 1]
    fit = jaxreg.fit(scaled, y)
    assert_allclose(fit.predict(scaled), jaxreg.fit(X, y).predict(X), atol=1e-13)
    assert fit.rank == 4


def test_a_large_offset():
    fit = jaxreg.fit(np.linspace(1.9e14, 2.5e14, 10), np.linspace(1, 0, 10))
    assert_allclose(fit.intercept, 25 / 6, rtol=1e-14)


@pytest.mark.parametrize("n", [100, 500_000])
def test_float32_rows(rng, n):
    X = (rng.standard_normal((n, 2)) * [100, 1]).astype(np.float32)
    fit = jaxreg.fit(X, X @ np.float32([1, 2]))
    assert_allclose(fit.coef, [1, 2], rtol=1e-5 / np.sqrt(n))


@pytest.mark.parametrize("wobble", [0, 1])
def test_a_constant_column_gets_zero(rng, wobble):
    X, y = problem(rng)
    weights = rng.random(len(y))
    constant = 0.1 + wobble * np.spacing(0.1) * rng.integers(2, size=len(y))
    fit = jaxreg.fit(np.column_stack([constant, X]), y, weights=weights)
    assert (fit.coef[0], fit.rank) == (0, 4)
    assert_allclose(fit.coef[1:], exact_fit(X, y, weights)[0], rtol=1e-12)


@pytest.mark.parametrize("level", [0, 0.1])
def test_a_tiny_but_real_spread_is_kept(rng, level):
    z = rng.standard_normal((60, 2))
    X, y = z * [1e-13, 1] + level, z.sum(axis=1)
    fit = jaxreg.fit(X, y)
    assert fit.rank == 2
    assert_allclose(fit.coef, exact_fit(X, y)[0], rtol=1e-12)


@pytest.mark.parametrize("n", [30, 200_000])
def test_separate_groups_of_dependent_columns_stay_separate(rng, n):
    a, c, group = rng.standard_normal(n), rng.standard_normal(n), np.arange(n) * 3 // n
    X = np.column_stack([1e8 * a, 1e-8 * c, np.eye(3)[group], 1e8 * a])
    fit = jaxreg.fit(X, 2 * a + 3 * c + group)
    assert_allclose(fit.coef[[0, 1, 5]], [1e-8, 3e8, 1e-8], rtol=1e-12)
    assert_allclose(fit.coef[2:5], [-1, 0, 1], atol=1e-12)
    assert fit.rank == 4


def timestamps(rng, n):
    start, duration = 1.7e9 + rng.uniform(0, 1e4, n), rng.uniform(0, 1e3, n)
    return np.column_stack([start, duration, start + duration]), duration / 100


def temperatures(rng, n):
    celsius = rng.normal(15, 8, n)
    return np.column_stack([celsius, celsius + 273.15, rng.random(n)]), celsius


def float32_sum(rng, n):
    a, b = rng.standard_normal((2, n), dtype=np.float32)
    return np.column_stack([a, b, a + b]), a - b


def float32_sum_in_a_mixed_table(rng, n):
    X, signal = float32_sum(rng, n)
    return pd.DataFrame(X).astype({0: float}), signal


@pytest.mark.parametrize(
    "make", [timestamps, temperatures, float32_sum, float32_sum_in_a_mixed_table]
)
@pytest.mark.parametrize("n", [5, 300, 300_000])
def test_dependence_up_to_rounding_costs_one_rank(rng, make, n):
    X, signal = make(rng, n)
    fit = jaxreg.fit(X, signal + 0.01 * rng.standard_normal(n))
    assert fit.rank == 2
    assert np.abs(fit.coef).max() < 1.1
    assert np.abs(fit.predict(X) - signal).max() < 0.05


@pytest.mark.parametrize("blemish", [0, 1e-9])
def test_dummies_are_dependent_only_if_every_row_says_so(rng, blemish):
    X = np.column_stack([np.eye(3)[np.arange(3000) % 3], rng.standard_normal(3000)])
    X[2999, 0] += blemish
    y = X @ [1, 2, 3, 4] + rng.standard_normal(3000)
    fit = jaxreg.fit(X, y)
    assert fit.rank == 3 + bool(blemish)
    assert abs(fit.residuals(X, y)[-1] if blemish else fit.coef[:3].sum()) < (
        1e-6 if blemish else 1e-14
    )


REAL_COLUMNS = {
    "means": lambda Z, rng: Z + rng.uniform(-2, 2, Z.shape[1]),
    "log-normal": lambda Z, rng: np.exp(Z),
    "cumulative": lambda Z, rng: Z.cumsum(axis=1) + 1,
    "years and counts": lambda Z, rng: np.rint(Z.cumsum(axis=1)) + 2000 * np.eye(Z.shape[1])[0],
    "resampled": lambda Z, rng: Z.cumsum(axis=1).round(1)[rng.integers(500, size=len(Z))],
}


@pytest.mark.parametrize("kind", REAL_COLUMNS)
@pytest.mark.parametrize("is_general", [False, True], ids=["plain", "weights, offset and ridge"])
def test_real_columns_get_13_digits_with_no_pass_in_two_floats(rng, monkeypatch, kind, is_general):
    X = REAL_COLUMNS[kind](rng.standard_normal((30_000, 40)), rng)
    y = X @ rng.standard_normal(40) + 1 + rng.standard_normal(len(X))
    y += 1000 * (kind == "years and counts")
    options = {}
    if is_general:
        options = {"weights": rng.random(len(X)), "offset": X[:, 1] / 3, "penalty": L2(1e-3)}
    with monkeypatch.context() as patch:
        patch.setattr(least_squares, "solve_in_float64", lambda *_: None)
        refined = jaxreg.fit(X, y, **options)
    monkeypatch.setattr(least_squares, "refine", None)
    fit = jaxreg.fit(X, y, **options)
    assert scaled_error(X, fit.coef, refined.coef) < 1e-13
    assert abs(fit.intercept - refined.intercept) < 1e-13 * max(abs(fit.intercept), 1)
    assert_allclose(fit.summary().deviance, refined.summary().deviance, rtol=1e-10)
