"""Statistics that would mislead: zero variances, a hidden intercept and filled values."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import InputError

ABOUT_THE_MEAN = "r_squared", "adj_r_squared", "f_statistic", "f_p_value", "df_model", "df_resid"


@pytest.mark.parametrize("loss", [jaxreg.Squared(), jaxreg.Poisson()])
@pytest.mark.parametrize("weight", [1, 1e-30])
def test_a_regressor_that_is_one_of_two_clusters(loss, weight):
    g, y = [0, 0, 0, 1, 1, 1], [1.3, 2.9, 0.4, 2.2, 0.7, 1.9]
    fit = jaxreg.fit(g, y, loss=loss, weights=np.full(6, weight), clusters=g)
    summary = fit.summary()
    assert np.isnan([*summary.std_error, *summary.p_value, summary.f_statistic]).all()
    assert np.isnan([fit.covariance(), fit.interval([0, 1], "confidence")]).all()
    assert "zero by construction" in str(summary)
    assert loss.is_likelihood or np.isfinite(fit.interval([0, 1])).all()


@pytest.mark.parametrize("loss", [jaxreg.Squared(), jaxreg.Poisson()])
def test_two_regions_by_six_periods(rng, loss):
    region, period = np.divmod(np.arange(12), 6)
    table = pd.DataFrame({"treated": region * (period > 2), "region": region, "period": period})
    options = {"loss": loss, "categorical": ["region", "period"], "clusters": region}
    summary = jaxreg.fit(table, rng.uniform(1, 9, 12), **options).summary()
    assert np.isnan(summary.p_value[1:3]).all()
    assert (summary.std_error[3:] > 1e-3).all()


def test_a_group_with_no_residuals_under_robust_errors():
    summary = jaxreg.fit([0, 0, 0, 1, 1, 1], [2, 2, 2, 1, 5, 3], cov="HC0").summary()
    assert_allclose(summary.std_error, [np.nan, 8**0.5 / 3])
    assert "zero by construction" in str(summary)


@given(
    rng=st.integers(0, 99).map(np.random.default_rng),
    kind=st.sampled_from(["ones", "levels", "shares"]),
    cov=st.sampled_from(["classical", "HC1"]),
    level=st.sampled_from([0, 1e4]),
    is_streamed=st.booleans(),
)
def test_columns_that_span_a_constant_count_as_an_intercept(rng, kind, cov, level, is_streamed):
    n, x = 60, rng.normal(size=(60, 1))
    spanning = {
        "ones": np.full((n, 1), 0.1),
        "levels": np.eye(3)[np.arange(n) % 3],
        "shares": rng.dirichlet([1, 2, 3], n),
    }[kind]
    X, y, weights = np.hstack([x, spanning]), level + x[:, 0] + rng.normal(size=n), rng.random(n)
    if is_streamed:
        batches = [(X[rows], y[rows], weights[rows]) for rows in (slice(25), slice(25, n))]
        found = jaxreg.fit_batches(batches, intercept=False, cov=cov)
    else:
        found = jaxreg.fit(X, y, weights=weights, intercept=False, cov=cov)
    expected = jaxreg.fit(X[:, :-1], y, weights=weights, cov=cov)
    for key in ABOUT_THE_MEAN:
        assert_allclose(*(getattr(e.summary(), key) for e in (found, expected)), 1e-7, err_msg=key)
    assert_allclose(found.variance_inflation()[0], expected.variance_inflation()[0])


def test_a_factor_with_no_intercept_under_other_fits(homes, tmp_path):
    X, y = homes[["area", "town"]], homes.y
    counts = jaxreg.fit(X, y, loss=jaxreg.Poisson(), intercept=False)
    assert counts.summary().df_model == 3
    for rows in slice(None), slice(3):
        ridge = jaxreg.fit(X[rows], X.area[rows], penalty=jaxreg.L2(0.1), intercept=False)
        ridge.save(tmp_path / "model.json")
        found = jaxreg.load(tmp_path / "model.json").summary().r_squared
        assert_allclose(found, ridge.score(X[rows], X.area[rows]))


def test_columns_that_are_nearly_constant_or_zero_are_no_intercept(rng):
    X, y = np.column_stack([1.7e9 + 3600 * rng.random(50), np.zeros(50)]), 5 + rng.normal(size=50)
    fit = jaxreg.fit(X, y, intercept=False)
    assert_allclose(fit.summary().r_squared, 1 - np.sum(fit.residuals(X, y) ** 2) / (y @ y))


@pytest.mark.parametrize("options", [{}, {"cov": "HC1"}, {"loss": jaxreg.Poisson()}])
def test_filled_values_leave_no_p_values(rng, options, tmp_path):
    a = rng.normal(size=1000)
    X = np.column_stack([a, 0.8 * a + 0.6 * rng.normal(size=1000)])
    y = abs(5 + a + rng.normal(size=1000))
    assert jaxreg.fit(X, y, missing="mean", **options).summary().p_value[2] > 1e-3
    X[:300, 0] = y[298:305] = np.nan
    jaxreg.fit(X, y, missing="mean", **options).save(tmp_path / "model.json")
    fit = jaxreg.load(tmp_path / "model.json")
    summary = fit.summary()
    assert np.isnan([*summary.std_error, *summary.p_value, summary.f_p_value]).all()
    assert (summary.n_dropped, summary.n_filled) == (7, 298)
    for line in (
        "dropped for missing values: 7",
        "means: 298",
        "filled values would make them wrong",
    ):
        assert line in str(summary)
    with pytest.raises(InputError, match="298 missing values were filled"):
        fit.interval(X, "confidence")
    with pytest.raises(InputError, match="298 missing values were filled"):
        fit.covariance()


@pytest.mark.parametrize(("missing", "counts"), [("drop", (12, 0)), ("mean", (2, 10))])
def test_every_way_to_fit_counts_the_gaps(rng, missing, counts):
    X, y, weights = rng.normal(size=(40, 2)), rng.normal(size=40), np.ones(40)
    X[:10, 0] = X[39] = y[20] = weights[30] = np.nan
    weights[39] = 0
    batches = [(X[rows], y[rows], weights[rows]) for rows in np.split(np.arange(40), [10, 25])]
    fits = [
        jaxreg.fit(X, y, weights=weights, missing=missing),
        jaxreg.fit_batches([(pd.DataFrame(e[0]), *e[1:]) for e in batches], missing=missing),
        jaxreg.tune(batches, cv=2, missing=missing).best,
        jaxreg.tune(X[:25], y[:25], validation=batches[2], missing=missing).best,
    ]
    if missing == "drop":
        first, second, third = (jaxreg.RowSummary(missing="drop").update(*e) for e in batches)
        fits.append(jaxreg.fit_batches(first.merge(second).merge(third)))
    assert_array_equal(
        [(e.summary().n_dropped, e.summary().n_filled) for e in fits], [counts] * len(fits)
    )
