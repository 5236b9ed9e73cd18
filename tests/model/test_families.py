"""The families against statsmodels, SciPy and published tables."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
from numpy.testing import assert_allclose
from optimality import LOSSES, draw

import jaxreg
from jaxreg import Binomial, Gamma, InputError, NegativeBinomial, Params, Poisson, Probit, Tweedie
from jaxreg.model import registry

THEIRS = {
    "logistic": sm.families.Binomial(),
    "probit": sm.families.Binomial(sm.families.links.Probit()),
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "negative binomial": sm.families.NegativeBinomial(alpha=1 / 2.5),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
    "tweedie": sm.families.Tweedie(var_power=1.4),
    "inverse gaussian": sm.families.Tweedie(var_power=3),
}


def problem(name, rng, n):
    if name == "inverse gaussian":
        return *draw("gamma", rng, n, 3), Tweedie(3)
    return *draw(name, rng, n, 3), LOSSES[name][0]


def test_the_shared_suite_has_every_registered_loss():
    built_in = {
        cls for cls in registry.registered_losses().values() if cls.__module__.startswith("jaxreg.")
    }
    assert built_in <= {type(row[0]) for row in LOSSES.values()}
    assert all(getattr(jaxreg, cls.__name__) is cls for cls in built_in)


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
@pytest.mark.parametrize("name", THEIRS)
@pytest.mark.parametrize(
    ("cov", "n"), [("classical", 30_000), *((each, 200) for each in ["quasi", "HC0", "cluster"])]
)
def test_a_fit_agrees_with_statsmodels(rng, name, cov, n):
    X, y, loss = problem(name, rng, n)
    weights, offset, Z = rng.uniform(0.5, 2, n), rng.random(n), sm.add_constant(X)
    clusters = rng.integers(25, size=n) if cov == "cluster" else None
    fit = jaxreg.fit(X, y, loss=loss, weights=weights, offset=offset, cov=cov, clusters=clusters)
    summary = fit.summary()
    settings = {
        "classical": {},
        "quasi": {"scale": "X2"},
        "HC0": {"cov_type": "HC0"},
        "cluster": {"cov_type": "cluster", "cov_kwds": {"groups": clusters}},
    }[cov]
    model = sm.GLM(y, Z, THEIRS[name], offset=offset, var_weights=weights)
    right = model.fit(tol=1e-13, tol_criterion="params", use_t=summary.test == "t", **settings)
    assert_allclose(summary.estimate, right.params, rtol=1e-9)
    if cov == "quasi" and not loss.has_dispersion:  # statsmodels' "X2" fails for a binomial
        right = model.fit(tol=1e-13, tol_criterion="params")
        assert_allclose(summary.std_error, right.bse * summary.dispersion**0.5, rtol=1e-9)
    else:
        assert_allclose(summary.std_error, right.bse, rtol=1e-9)
        assert_allclose(summary.ci_lower, right.conf_int()[:, 0], rtol=1e-7)
    assert_allclose(summary.deviance, right.deviance, rtol=1e-11)
    assert_allclose(summary.dispersion, right.pearson_chi2 / right.df_resid, rtol=1e-10)
    for kind in "response", "deviance", "pearson":
        theirs = y - right.mu if kind == "response" else getattr(right, f"resid_{kind}")
        assert_allclose(fit.residuals(X, y, offset, kind, weights), theirs, atol=1e-8)
    if name not in ("binomial", "tweedie", "inverse gaussian"):
        assert_allclose([summary.log_likelihood, summary.aic], [right.llf, right.aic], rtol=1e-10)
    if cov == "classical":
        bounds = right.get_prediction(Z[:5], offset=offset[:5]).conf_int()
        assert_allclose(fit.interval(X[:5], "confidence", offset=offset[:5]), bounds.T, rtol=1e-7)


def test_clotting_times():
    u = np.array([5, 10, 15, 20, 30, 40, 60, 80, 100])
    for loss in Gamma(), Tweedie(2):
        summary = jaxreg.fit(np.log(u), [118, 58, 42, 35, 27, 25, 21, 19, 18], loss=loss).summary()
        assert_allclose(summary.estimate, [5.50323023, -0.60191767], rtol=0, atol=1e-7)
        assert_allclose(summary.std_error, [0.19030092, 0.0553078], rtol=0, atol=1e-8)
        assert_allclose(summary.dispersion, 0.02435438, rtol=0, atol=1e-8)


def test_spector():
    data = sm.datasets.spector.load()
    summary = jaxreg.fit(data.exog, data.endog, loss=Probit()).summary()
    assert_allclose(summary.estimate, [-7.45231965, 1.62581004, 0.05172895, 1.42633234], atol=1e-8)
    assert_allclose(summary.std_error, [2.5715582, 0.6897314, 0.08119485, 0.58695887], atol=1e-7)


def test_quine(reference_data):
    table = pd.read_csv(reference_data / "real/quine.csv")
    fit = jaxreg.fit(table[["Eth", "Sex", "Age", "Lrn"]], table.Days, loss=NegativeBinomial())
    summary = fit.summary()
    assert_allclose(summary.estimate[:2], [2.89457999, -0.5693717], rtol=0, atol=1e-7)
    assert_allclose([fit.loss.theta, summary.log_likelihood], [1.27489265, -546.575509], rtol=1e-8)
    assert_allclose(summary.aic, 2 * 546.575509 + 2 * 8)


@pytest.mark.parametrize("theta", [0.02, 1.5, 200.0])
@pytest.mark.parametrize("penalty", [None, jaxreg.L1(0.01)])
def test_theta_maximises_the_likelihood(rng, theta, penalty):
    X, weights = rng.standard_normal((400, 2)), rng.uniform(0.5, 2, 400)
    y = rng.poisson(np.exp(5 + X[:, 0]) * rng.gamma(theta, 1 / theta, 400)) + 0.25 * (theta == 1.5)
    fit = jaxreg.fit(X, y, loss=NegativeBinomial(), weights=weights, penalty=penalty)
    rows = list(zip(weights.tolist(), y.tolist(), fit.predict(X).tolist(), strict=True))

    def log_likelihood(t):
        log, gamma = mpmath.log, mpmath.loggamma
        return sum(
            w * (gamma(t + k) - gamma(t) - gamma(k + 1) + k * log(m / (m + t)) - t * log(1 + m / t))
            for w, k, m in rows
        )

    with mpmath.workdps(40):
        t, h = mpmath.mpf(fit.loss.theta), mpmath.mpf(1e-9)
        below, at, above = (log_likelihood(t * mpmath.exp(each)) for each in (-h, 0, h))
        assert abs(h * (above - below) / (2 * at - above - below)) < 1e-10  # Newton's step
    assert_allclose(fit.summary().log_likelihood, float(at), rtol=1e-12)
    fixed = jaxreg.fit(X, y, loss=fit.loss, weights=weights, penalty=penalty)
    assert_allclose(fixed.coef, fit.coef, atol=1e-12)


def test_counts_with_no_overdispersion_get_an_infinite_theta(rng, tmp_path):
    X, y = rng.standard_normal((300, 2)), rng.binomial(8, 0.5, 300)
    fit, right = (jaxreg.fit(X, y, loss=each) for each in (NegativeBinomial(), Poisson()))
    fit.save(tmp_path / "model.json")
    assert jaxreg.load(tmp_path / "model.json").loss.theta == np.inf
    for field in "estimate", "std_error", "log_likelihood", "deviance":
        assert_allclose(getattr(fit.summary(), field), getattr(right.summary(), field), rtol=1e-10)


def test_binomial_shares_are_their_trials(rng):
    x, trials = rng.standard_normal(50), rng.integers(1, 40, 50)
    successes = rng.binomial(trials, 1 / (1 + np.exp(-x)))
    fit = jaxreg.fit(x, successes / trials, loss=Binomial(), weights=trials)
    labels = np.concatenate([np.arange(n) < k for n, k in zip(trials, successes, strict=True)])
    right = jaxreg.fit(np.repeat(x, trials), labels, loss=jaxreg.Logistic())
    assert_allclose(fit.summary().std_error, right.summary().std_error, rtol=1e-11)
    assert_allclose(fit.predict(x), right.predict_proba(x)[:, 1], rtol=1e-12)
    log_likelihood = scipy.stats.binom.logpmf(successes, trials, fit.predict(x)).sum()
    assert_allclose(fit.summary().log_likelihood, log_likelihood, rtol=1e-12)


@pytest.mark.parametrize("loss", [Gamma(), Tweedie(1.1), Tweedie(1.999), Tweedie(2.5), Tweedie(4)])
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_unit_of_an_amount_moves_only_the_intercept(rng, loss, unit):
    X, y = draw("gamma", rng, 300, 3)
    plain, scaled = (jaxreg.fit(X, each, loss=loss).summary() for each in (y, y * unit))
    assert_allclose(scaled.estimate, plain.estimate + np.log([unit, 1, 1, 1]), atol=1e-11)
    assert_allclose(scaled.std_error, plain.std_error, rtol=1e-9)


@pytest.mark.parametrize("name", ["probit", "binomial", "negative binomial", "gamma", "tweedie"])
@pytest.mark.slow
def test_intervals_cover_95_percent(name):
    rng = np.random.default_rng(1)
    X = rng.standard_normal((300, 2))
    loss = NegativeBinomial() if name == "negative binomial" else LOSSES[name][0]
    mean = loss.inverse_link(0.2 + X @ [0.5, 0.0])
    draws = {
        "probit": lambda: rng.random(300) < mean,
        "binomial": lambda: rng.binomial(6, mean) / 6,
        "negative binomial": lambda: rng.poisson(mean * rng.gamma(2, 0.5, 300)),
        "gamma": lambda: mean * rng.gamma(2, 0.5, 300),
        "tweedie": lambda: rng.gamma(1.5 * rng.poisson(mean**0.6 / 0.6), 0.4 * mean**0.4),
    }
    weights = np.full(300, 6 if name == "binomial" else 1)
    is_covered = []
    for _ in range(250):
        fit = jaxreg.fit(X, draws[name](), loss=loss, weights=weights)
        summary, (lower, upper) = fit.summary(), fit.interval(X[:1], "confidence")
        truth = np.array([0.2, 0.5, 0, mean[0]])
        is_covered.append(
            (np.r_[summary.ci_lower, lower] < truth) & (truth < np.r_[summary.ci_upper, upper])
        )
    assert abs(np.mean(is_covered) - 0.95) < 0.02


def test_overdispersion_is_shown(rng):
    X, y = draw("negative binomial", rng, 500)
    plain, quasi = (
        jaxreg.fit(X, y, loss=Poisson(), cov=each).summary() for each in ("classical", "quasi")
    )
    assert f"Pearson's dispersion {plain.dispersion:.6g}" in str(plain)
    assert 'cov="quasi"' in str(plain)
    assert "too small" not in str(quasi) + str(
        jaxreg.fit(*draw("poisson", rng), loss=Poisson()).summary()
    )


def test_odds_ratios(rng):
    fit = jaxreg.fit(*draw("logistic", rng), loss=jaxreg.Logistic())
    plain, ratios = fit.summary(), fit.summary(exponentiate=True)
    for field in "estimate", "ci_lower", "ci_upper":
        assert_allclose(np.log(getattr(ratios, field)), getattr(plain, field))
    assert_allclose(ratios.p_value, plain.p_value)
    assert "exp(estimate)" in str(ratios)


@pytest.mark.parametrize(
    ("loss", "bad"),
    [(Gamma(), 0), (Tweedie(2), 0), (Tweedie(1.5), -1), (NegativeBinomial(2), -1), (Binomial(), 3)],
)
def test_a_y_out_of_range_names_the_family_and_the_row(loss, bad):
    x, y = np.arange(5.0), np.array([0.5, 0.2, 0.9, bad, 0.4])
    message = f"y holds {bad} at row 3; {type(loss).__name__} takes"
    for job in jaxreg.fit, jaxreg.path, jaxreg.tune:
        with pytest.raises(InputError, match=message):
            job(x, y, loss=loss)
    with pytest.raises(InputError, match=message):
        jaxreg.fit_batches([(x, y)], loss=loss)
    assert np.isnan(jaxreg.gradient(Params(0.0, 0.0), x, y, loss=loss).w)
    assert np.isfinite(jaxreg.gradient(Params(0.0, 0.0), x, y, loss=loss, weights=x != 3).w)
    assert jaxreg.fit(x, y, loss=loss, weights=x != 3).n_obs == 4


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (jaxreg.Logistic(), r"use Binomial\(\)"),
        (Probit(), r"Probit needs two classes.*use Binomial\(\)"),
        (Tweedie(1), "above 1"),
        (Tweedie(None), "above 1"),
        (NegativeBinomial(0), "theta must be a positive"),
    ],
)
def test_a_family_that_does_not_suit(loss, message):
    with pytest.raises(InputError, match=message):
        jaxreg.fit(np.arange(4.0), [0.5, 0.2, 0.9, 1], loss=loss)


def test_a_cost_is_differentiable_in_a_power_of_two(x64):
    def cost(power):
        return jaxreg.cost(Params(0.3, 0.1), [1.0, 2.0], [0.5, 4.0], loss=Tweedie(power))

    assert_allclose(jax.grad(cost)(2.0), (cost(2 + 1e-5) - cost(2 - 1e-5)) / 2e-5, rtol=1e-8)


def test_a_custom_loss_with_an_inverse_link(rng):
    X, y = draw("poisson", rng)
    own = jaxreg.CustomLoss(lambda z, y: jnp.exp(z) - y * z, inverse_link=jnp.exp)
    fit, right = (jaxreg.fit(X, y, loss=each) for each in (own, Poisson()))
    assert_allclose(fit.predict(X), right.predict(X), rtol=1e-11)
    assert_allclose(fit.score(X, y), right.score(X, y), rtol=1e-11)
    assert_allclose(fit.residuals(X, y), right.residuals(X, y), atol=1e-10)


def test_a_family_of_ones_own_must_be_registered_to_load(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_classes", {})

    @jaxreg.register_family("Renamed")
    @dataclass(frozen=True)
    class Own(NegativeBinomial):
        pass

    X, y = draw("negative binomial", rng)
    jaxreg.fit(X, y, loss=Own(2.0)).save(tmp_path / "model.json")
    assert jaxreg.load(tmp_path / "model.json").loss == Own(2.0)
    assert registry.find_loss("renamed") is Own
    del registry.registered_losses()["Renamed"]
    with pytest.raises(InputError, match=r"'Renamed'.*register_family"):
        jaxreg.load(tmp_path / "model.json")


def test_a_family_that_would_lose_digits_to_jax_is_refused(rng):
    class Single(Gamma):
        def inverse_link(self, prediction):
            return jnp.exp(prediction)

    with pytest.raises(InputError, match="__array_namespace__"):
        jaxreg.fit(*draw("gamma", rng), loss=Single())


@pytest.mark.parametrize("seed", range(6))
def test_a_power_above_two_converges_where_many_rows_curve_downwards(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.standard_normal((120, 25)), rng.lognormal(0, 1.5, 120)
    mean = jaxreg.fit(X, y, loss=Tweedie(3)).predict(X)
    scores = (mean - y) / mean**2
    assert abs(scores @ X).max() < 1e-12 * abs(scores).sum()


@pytest.mark.parametrize("loss", [jaxreg.Logistic(), Probit(), Binomial(), Tweedie(1.95)])
def test_the_residuals_of_rows_far_out_add_up_too(rng, loss):
    x = np.r_[999.0, rng.standard_normal(200)]
    y = (x + rng.logistic(size=201) > 0) * 1.0
    if loss.has_dispersion:  # whose row is separated instead
        x, y[0] = np.c_[x == 999, np.r_[0, x[1:]]], 0
    fit = jaxreg.fit(x, y, loss=loss)
    deviance, pearson = (fit.residuals(x, y, kind=each) for each in ("deviance", "pearson"))
    summary = fit.summary()
    assert_allclose(deviance @ deviance, summary.deviance, rtol=1e-12)
    assert_allclose(pearson @ pearson, summary.dispersion * summary.df_resid, rtol=1e-8)


class InverseLinkGamma(jaxreg.Family):
    has_dispersion, allows_zero = True, False
    link = inverse_link = staticmethod(lambda values: 1 / values)
    value = staticmethod(lambda z, y: y * z - np.log(z))
    derivative = staticmethod(lambda z, y: y - 1 / z)
    curvature = staticmethod(lambda z, y: z**-2)


class IdentityLinkPoisson(jaxreg.Family):
    link = inverse_link = staticmethod(lambda values: values)
    value = staticmethod(lambda z, y: z - y * np.log(z))
    derivative = staticmethod(lambda z, y: 1 - y / z)
    curvature = staticmethod(lambda z, y: y / z**2)


@pytest.mark.filterwarnings("ignore:The .* link function does not respect")
@pytest.mark.parametrize(
    ("own", "theirs"),
    [
        (InverseLinkGamma(), sm.families.Gamma()),
        (IdentityLinkPoisson(), sm.families.Poisson(sm.families.links.Identity())),
    ],
)
def test_a_family_of_ones_own_may_have_any_link(rng, own, theirs):
    x = rng.random(300)
    y = rng.poisson(3 + 2 * x) + 0.5 * own.has_dispersion
    fit = jaxreg.fit(x, y, loss=own)
    summary = fit.summary()
    right = sm.GLM(y, sm.add_constant(x), theirs).fit(tol=1e-13, tol_criterion="params")
    assert_allclose([summary.estimate, summary.std_error], [right.params, right.bse], rtol=1e-8)
    assert_allclose(fit.residuals(x, y, kind="pearson"), right.resid_pearson, atol=1e-9)
    assert_allclose(fit.residuals(x, y, kind="deviance"), right.resid_deviance, atol=1e-8)
    lower, upper = fit.interval(x, "confidence")
    assert ((lower < right.mu) & (right.mu < upper)).all()
    assert not own.growth_rate(-np.ones((1, 1)), np.zeros((1, 1))) < 0  # so nothing is separated


def test_shares_that_are_all_one_get_no_false_advice(rng):
    with pytest.raises(jaxreg.ConvergenceError, match="end of its range in every row"):
        jaxreg.fit(rng.random(30), np.ones(30), loss=Binomial(), penalty=jaxreg.L2(0.01))
