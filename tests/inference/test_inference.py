import gc
import pickle
import weakref

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import exact_errors, problem, with_condition
from statsmodels.stats.outliers_influence import variance_inflation_factor

import jaxreg
from jaxreg import L2, GradientDescent

PEER_NAMES = {
    "estimate": "params",
    "std_error": "bse",
    "t_value": "tvalues",
    "p_value": "pvalues",
    "r_squared": "rsquared",
    "adj_r_squared": "rsquared_adj",
    "f_statistic": "fvalue",
    "f_p_value": "f_pvalue",
    "log_likelihood": "llf",
    "aic": "aic",
    "bic": "bic",
    "condition_number": "condition_number",
    "n_obs": "nobs",
    "df_resid": "df_resid",
    "df_model": "df_model",
}


@pytest.mark.parametrize("cov", ["classical", "HC0", "HC1", "HC2", "HC3", "cluster"])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("n", "weighted"), [(90, False), (90, True), (40_000, True)])
def test_every_statistic_agrees_with_statsmodels(rng, cov, intercept, n, weighted):
    X, y = problem(rng, n=n, noise=n**0.5 / 4)
    weights = rng.uniform(0.3, 3, n) * (rng.random(n) > 0.1) if weighted else np.ones(n)
    groups = rng.integers(n // 5, size=n) * (rng.random(n) > 0.5)  # one large, many small
    clusters = groups.astype(str) if cov == "cluster" else None
    fit = jaxreg.fit(X, y, weights=weights, intercept=intercept, cov=cov, clusters=clusters)

    kept = weights > 0
    design = sm.add_constant(X) if intercept else X
    peer = sm.WLS(y[kept], design[kept], weights[kept]).fit(
        cov_type=cov.replace("classical", "nonrobust"),
        cov_kwds={"groups": groups[kept]} if cov == "cluster" else None,
        use_t=True,
    )
    summary = fit.summary(level=0.9)
    for ours, theirs in PEER_NAMES.items():
        assert_allclose(getattr(summary, ours), getattr(peer, theirs), rtol=1e-9, err_msg=ours)
    assert_allclose(np.transpose([summary.ci_lower, summary.ci_upper]), peer.conf_int(0.1), 1e-9)
    assert_allclose(summary.residual_sd**2, peer.scale, rtol=1e-9)
    assert_allclose(summary.sigma_ml**2, peer.ssr / peer.nobs, rtol=1e-9)
    assert_allclose(fit.covariance(), peer.cov_params(), rtol=1e-9)

    new_weights = np.array([0.5, 1, 4])
    mean = peer.get_prediction(design[:3], weights=new_weights)
    mean.df = peer.df_resid_inference if cov == "cluster" else peer.df_resid
    mean.dist_args = (mean.df,)
    for kind in ("confidence", "prediction"):
        found = fit.interval(X[:3], kind, 0.8, new_weights)
        assert_allclose(np.transpose(found), mean.conf_int(kind == "prediction", 0.2), rtol=1e-9)


def test_diagnostics_agree_with_statsmodels(rng):
    X, y = problem(rng)
    X[:, 1] += X[:, 0]
    weights, design = rng.uniform(0.3, 3, len(y)), sm.add_constant(X)
    root = np.sqrt(weights)
    influence = sm.OLS(root * y, root[:, None] * design).fit().get_influence()
    fit = jaxreg.fit(X, y, weights=weights)
    assert_allclose(root * fit.residuals(X, y), influence.resid, rtol=1e-9)
    assert_allclose(fit.leverage(X, weights), influence.hat_matrix_diag, rtol=1e-9)
    assert_allclose(fit.cooks_distance(X, y, weights), influence.cooks_distance[0], rtol=1e-9)
    inflation = [variance_inflation_factor(design, column) for column in range(1, 5)]
    assert_allclose(jaxreg.fit(X, y).variance_inflation(), inflation, rtol=1e-9)


@given(
    rng=st.integers(0, 2**32).map(np.random.default_rng),
    digits=st.integers(0, 11),
    noise=st.sampled_from([1e-12, 1e-6, 1e-3, 1]),
    offset_share=st.floats(0, 1),
)
def test_standard_errors_have_nine_digits_on_hard_problems(rng, digits, noise, offset_share):
    X = with_condition(rng, 30, 4, 10.0**digits)
    y, weights = X @ rng.standard_normal(4) + noise * rng.standard_normal(30), rng.uniform(1, 9, 30)
    X += 10 ** (offset_share * (11 - digits))
    summary = jaxreg.fit(X, y, weights=weights).summary()
    assert_allclose(summary.std_error, exact_errors(X, y, weights), rtol=1e-9)


def test_intervals_cover_what_they_claim(rng):
    trials, x = 4000, np.linspace(0, 1, 12)
    weights = 1 + 5 * x
    y = (1 + 2 * x)[:, None] + rng.standard_normal((12, trials)) / np.sqrt(weights)[:, None]
    fit = jaxreg.fit(x, y, weights=weights)
    lower, upper = fit.interval([1.5], "confidence")
    assert abs(((lower < 4) & (upper > 4)).mean() - 0.95) < 0.012
    lower, upper = fit.interval([1.5], weights=[0.25])
    new = 4 + 2 * rng.standard_normal(trials)
    assert abs(((lower < new) & (new < upper)).mean() - 0.95) < 0.012
    summaries = [fit.summary(target=target) for target in range(trials)]
    assert abs(np.mean([s.ci_lower[1] < 2 < s.ci_upper[1] for s in summaries]) - 0.95) < 0.012


def test_maximising_the_gaussian_likelihood_gives_least_squares(rng, x64):
    X, y = problem(rng)

    def surprise(theta):
        mean = jaxreg.predict(jaxreg.Params(theta[1:-1], theta[0]), X)
        return -jax.scipy.stats.norm.logpdf(y, mean, jax.numpy.exp(theta[-1])).sum()

    slope = jax.jit(jax.value_and_grad(surprise))
    best = scipy.optimize.minimize(slope, np.zeros(6), jac=True, tol=1e-10)
    summary = jaxreg.fit(X, y).summary()
    assert_allclose(best.x, [*summary.estimate, np.log(summary.sigma_ml)], atol=1e-7)
    assert_allclose(-best.fun, summary.log_likelihood, rtol=1e-12)


@pytest.mark.parametrize("cov", ["classical", "HC3"])
@pytest.mark.parametrize("factor", [1e-8, 1e8])
def test_units_and_offsets_change_no_p_value(rng, factor, cov):
    X, y = problem(rng, noise=3)
    X = np.round(X * 1024) / 1024
    plain = jaxreg.fit(X, y, cov=cov).summary()
    moved = jaxreg.fit(X * [factor, 1, 1, 1] + [0, 1e9, 0, 0], y, cov=cov, scale="zscore").summary()
    assert_allclose(moved.p_value[1:], plain.p_value[1:], rtol=1e-10)
    assert_allclose(moved.f_statistic, plain.f_statistic, rtol=1e-10)


@pytest.mark.parametrize("cov", ["classical", "HC1"])
@pytest.mark.parametrize(
    ("extra", "identified"),
    [
        (lambda X: X[:, 0], [1, 0, 1, 1, 0]),
        (lambda X: X[:, 0] + X[:, 1], [1, 0, 0, 1, 0]),
        (lambda X: X[:, 1] + 273.15, [0, 1, 0, 1, 0]),
        (lambda X: np.full(len(X), 0.1), [1, 1, 1, 1, 0]),
    ],
)
def test_terms_that_are_not_identified_have_no_standard_error(rng, extra, identified, cov):
    X, y = problem(rng, d=3)
    wider, identified = np.column_stack([X, extra(X)]), np.array(identified, bool)
    fit, reduced = jaxreg.fit(wider, y, cov=cov), jaxreg.fit(X, y, cov=cov)
    summary, right = fit.summary(), reduced.summary()
    assert_array_equal(summary.identified, identified)
    assert np.isnan(summary.p_value[~identified]).all()
    assert_allclose(summary.std_error[identified], right.std_error[identified[:4]], rtol=1e-10)
    assert_allclose([summary.f_statistic, summary.aic], [right.f_statistic, right.aic], rtol=1e-10)
    assert_array_equal(np.isfinite(fit.variance_inflation()), identified[1:])
    assert_allclose(fit.interval(wider), reduced.interval(X), rtol=1e-10)
    assert np.isnan(fit.interval(wider[:1] + np.array([0, 0, 0, 0.01]))).all()
    assert "Not identified" in str(summary)


@pytest.mark.parametrize(("n", "d"), [(4, 12), (4, 3), (1, 2)])
@pytest.mark.parametrize("solver", [None, GradientDescent()])
def test_no_residual_freedom_means_no_errors(rng, n, d, solver):
    X, y = problem(rng, n, d)
    fit = jaxreg.fit(X, y, solver=solver, cov="HC1")
    assert np.isnan(fit.summary().std_error).all()
    assert "No standard errors" in str(fit.summary())
    with pytest.raises(ValueError, match="more rows than coefficients"):
        fit.interval(X)


@pytest.mark.parametrize("n", [50, 3])
def test_a_penalised_fit_shows_no_p_values(rng, n):
    X, y = problem(rng, n=n)
    fit = jaxreg.fit(X, y, penalty=L2(0.5))
    summary = fit.summary()
    assert np.isnan([summary.std_error, summary.p_value]).all()
    assert "std error" not in str(summary)
    assert_allclose(summary.r_squared, fit.score(X, y), rtol=1e-12)
    with pytest.raises(ValueError, match="penalised"):
        fit.interval(X)
    with pytest.raises(ValueError, match="penalised"):
        jaxreg.fit(X, y, penalty=L2(0.5), cov="HC1")


def test_gradient_descent_has_statistics_only_once_converged(rng):
    X, y = problem(rng)
    converged = jaxreg.fit(X, y, solver=GradientDescent()).summary()
    assert_allclose(converged.t_value, jaxreg.fit(X, y).summary().t_value, rtol=1e-7)
    stopped = jaxreg.fit(X, y, solver=GradientDescent(0.01, steps=3))
    for ask in (stopped.summary, lambda: stopped.interval(X)):
        with pytest.raises(ValueError, match="stopped early"):
            ask()


def test_gradient_descent_on_dependent_columns(rng):
    X, y = problem(rng)
    X[:, 0] = 5
    exact, descent = (
        jaxreg.fit(X, y, cov="HC1", solver=each).summary() for each in (None, GradientDescent(0.02))
    )
    assert descent.identified.tolist() == [False, False, True, True, True]
    assert_allclose(descent.t_value[2:], exact.t_value[2:], rtol=1e-7)
    assert_allclose(descent.f_statistic, exact.f_statistic, rtol=1e-7)


@pytest.mark.parametrize("unit", [1e-90, 1e90])
def test_extreme_units_keep_their_standard_errors(rng, unit):
    X, y = problem(rng)
    extreme = jaxreg.fit(X * unit, y / unit).summary()
    assert_allclose(extreme.t_value, jaxreg.fit(X, y).summary().t_value, rtol=1e-11)


@pytest.mark.parametrize("cov", ["classical", "HC2", "cluster"])
def test_several_targets_and_an_offset(rng, cov):
    X, y = problem(rng, k=2)
    offset = rng.random(y.shape)
    options = {"cov": cov, "clusters": np.arange(50) % 9 if cov == "cluster" else None}
    both = jaxreg.fit(X, y, offset=offset, **options)
    second = jaxreg.fit(X, y[:, 1] - offset[:, 1], **options)
    assert_allclose(both.summary(target=1).p_value, second.summary().p_value, rtol=1e-10)
    upper = both.interval(X, offset=offset).upper[:, 1]
    assert_allclose(upper, second.interval(X).upper + offset[:, 1], rtol=1e-11)
    with pytest.raises(ValueError, match="choose one with target="):
        both.summary()


@pytest.mark.parametrize("options", [{}, {"cov": "HC3"}, {"solver": GradientDescent()}])
def test_a_fit_is_independent_of_the_rows(rng, options):
    X, y = problem(rng, n=20_000)
    weights, new = rng.random(len(y)), rng.random((3, 4))
    fit = jaxreg.fit(X, y, weights=weights, features=jaxreg.Polynomial(1), **options)
    X[:] = y[:] = weights[:] = np.nan
    alive = [weakref.ref(array) for array in (X, y, weights)]
    del X, y, weights
    gc.collect()
    assert not any(array() is not None for array in alive)
    assert np.isfinite(fit.summary().std_error).all()
    assert np.isfinite(fit.interval(new)).all()
    assert len(pickle.dumps(fit)) < 20_000


def test_the_table_in_text_html_and_pandas(rng):
    X, y = problem(rng, d=2)
    summary = jaxreg.fit(pd.DataFrame(X, columns=["<b>&", "\x1b[2J"]), y).summary()
    text, html = str(summary), summary._repr_html_()
    assert f"{summary.estimate[1]:.6g}" in text
    assert "<b>&" in text
    assert "\x1b" not in text
    assert "&lt;b&gt;&amp;" in html
    assert max(map(len, text.splitlines())) <= 80
    assert summary.to_dataframe().loc["<b>&", "p_value"] == summary.p_value[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov": "HC9"}, "cov must be one of"),
        ({"cov": "cluster"}, "needs clusters="),
        ({"cov": "HC1", "clusters": [1, 1, 2, 2, 3]}, "goes with"),
        ({"clusters": [1, 2]}, "clusters has shape"),
        ({"clusters": [1, 1, 1, 1, 1]}, "at least two"),
        ({"clusters": [1, 1, np.nan, 2, 2]}, "missing label at row 2"),
        ({"clusters": ["a", None, "b", "b", "a"]}, "missing label"),
        ({"cov": "HC3"}, "row 4 has leverage 1"),
    ],
)
def test_bad_covariance_requests(options, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit([0, 0, 0, 0, 1], [1, 2, 3, 4, 5], **options)


def test_bad_interval_requests(rng):
    X, y = problem(rng)
    fit = jaxreg.fit(X, y)
    with pytest.raises(ValueError, match="level must lie"):
        fit.interval(X, level=95)
    with pytest.raises(ValueError, match="kind must be"):
        fit.interval(X, kind="mean")
