"""With indicator columns, one pass in extended precision gives every digit."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import exact_errors, exact_fit, scaled_error
from scipy import sparse

import jaxreg
from jaxreg.design.design import Design
from jaxreg.linalg.extended import exact_sum, slice_columns


@pytest.fixture(autouse=True, scope="module")
def small_chunks_of_codes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxreg.data.encoding._are_codes_quicker", lambda *_: True)
        patch.setattr("jaxreg.data.dataset._SPARSE_WORK", 500)
        patch.setattr("jaxreg.data.matrices._LEAST_SPARSE_CELLS", 0)
        yield


def routes(rng, closeness, noise=1.0, n=240):
    """A distance that its town all but decides. Return the table, its dense form and y."""
    town, day = rng.integers(6, size=n), rng.choice(3, n, p=[0.05, 0.93, 0.02])
    distance = 1000 + 100 * rng.random(6)[town] + 30 * closeness * rng.standard_normal(n)
    table = pd.DataFrame({"town": pd.Categorical(town), "day": pd.Categorical(day), "km": distance})
    X = np.column_stack([np.eye(6)[town, 1:], np.eye(3)[day, 1:], distance])
    return table, X, X @ rng.standard_normal(8) + noise * rng.standard_normal(n)


@given(seed=st.integers(0, 2**32), bits=st.integers(10, 40))
def test_slices_add_up_to_their_column(seed, bits):
    rng = np.random.default_rng(seed)
    values = np.column_stack([rng.lognormal(0, 3, 4), rng.integers(9, size=4), np.zeros(4)])
    slices, origins = slice_columns(map(exact_sum, values.T, [0.1, 2, 0]), bits, 2)
    assert np.count_nonzero(origins) == 2  # whole numbers and zeros take one slice each
    for at, added in enumerate([0.1, 2, 0]):
        for value, parts in zip(values[:, at], slices[:, origins == at], strict=True):
            error = sum(map(Fraction, parts)) - Fraction(value) - Fraction(added)
            assert abs(error) <= 2.0 ** (-51 - 2 * bits) * (values[:, at].max() + added)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("lam", [0, 1e-7])
def test_an_ill_conditioned_fit_reads_the_rows_once(rng, monkeypatch, lam, is_weighted, intercept):
    table, X, y = routes(rng, 1e-3 if intercept else 1)
    if not intercept:  # the first factor then has all its indicators
        X = np.column_stack([1 - X[:, :5].sum(axis=1), X])
    weights = rng.uniform(0.5, 2, len(y)) if is_weighted else None
    offset = rng.integers(-5, 5, len(y)) / 4
    y = np.round(y * 2**30) / 2**30  # so that adding the offset rounds nothing
    w, b = exact_fit(X, y, weights, lam, intercept)
    for name in "reduce_exact", "reduce_dense", "reduce_blocks":
        monkeypatch.setattr(Design, name, None)
    if intercept:  # without one, the summary takes a pass to see if the columns span a constant
        monkeypatch.setattr(Design, "cross_products", None)
    options = {"weights": weights, "offset": offset, "intercept": intercept}
    for form in table, sparse.csr_array(X):
        fit = jaxreg.fit(form, y + offset, penalty=jaxreg.L2(lam) if lam else None, **options)
        assert scaled_error(X, fit.coef, w) < 1e-14
        assert_allclose(fit.intercept, b, rtol=1e-13)


@pytest.mark.parametrize("weight_range", [1, 1e4, 1e12])
@pytest.mark.parametrize("noise", [1, 1e-9])
@pytest.mark.parametrize("closeness", [1, 1e-4, 1e-5, 1e-8])
def test_harder_problems_keep_their_digits(rng, closeness, noise, weight_range):
    table, X, y = routes(rng, closeness, noise, n=120)
    weights = weight_range ** -rng.random(6)[table.town.cat.codes] * rng.uniform(1, 2, len(y))
    w, errors = exact_fit(X, y, weights)[0], exact_errors(X, y, weights)
    for form in table, sparse.csr_array(X):
        fit = jaxreg.fit(form, y, weights=weights)
        assert scaled_error(X, fit.coef, w) < 1e-13
        assert_allclose(fit.summary().std_error, errors, rtol=max(1e-9, 1e-14 / closeness))


def test_a_full_set_of_sparse_indicators_is_never_dense(rng, monkeypatch):
    X = np.hstack([np.eye(k)[rng.integers(k, size=400)] for k in (4, 7)])
    y = X @ rng.standard_normal(11) + rng.standard_normal(400)
    monkeypatch.setattr(Design, "exact", None)
    monkeypatch.setattr(Design, "dense", None)
    fit = jaxreg.fit(sparse.csr_array(X), y)
    assert fit.rank == 9
    assert_allclose(fit.coef, exact_fit(X, y)[0], rtol=1e-12)


@pytest.mark.parametrize("is_dependent", [False, True])
def test_a_stream_never_makes_its_indicators(rng, monkeypatch, is_dependent):
    table, X, y = routes(rng, 1e-2, n=900)
    if is_dependent:
        table["county"] = pd.Categorical(table.town.cat.codes // 3)
        X = np.column_stack([X, table.county.cat.codes])
    (w, b), whole = exact_fit(X, y), jaxreg.fit(X, y)
    monkeypatch.setattr(Design, "exact", None)
    monkeypatch.setattr(Design, "dense", None)
    fit = jaxreg.fit_batches((table[at : at + 300], y[at : at + 300]) for at in (0, 300, 600))
    assert fit.rank == 8
    assert scaled_error(X, fit.coef, w) < 1e-12
    assert_allclose(fit.intercept, b, rtol=1e-9)
    assert_allclose(fit.summary().std_error, whole.summary().std_error, rtol=1e-9)
