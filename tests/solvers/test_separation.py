"""Separation: the limit of the fit, checked against a linear program."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from optimality import draw, separated, violations
from scipy.optimize import linprog

import jaxreg
from jaxreg import L1, L2, ConvergenceError, GradientDescent, Logistic, Poisson, Softmax

FAMILIES = {
    "logistic": Logistic(),
    "probit": jaxreg.Probit(),
    "binomial": jaxreg.Binomial(),
    "poisson": Poisson(),
    "negative binomial": jaxreg.NegativeBinomial(),
    "tweedie": jaxreg.Tweedie(1.5),
    "softmax": Softmax(),
}


def by_linear_program(name, X, y):
    """Mask what some direction separates: rows, or under softmax each row's other classes."""
    A = np.c_[np.ones(len(y)), X / np.maximum(abs(X).max(axis=0), 1e-300)]
    if name == "softmax":
        own = np.eye(y.max() + 1)[y]
        rows, classes = np.nonzero(own == 0)
        signs = own[rows] - np.eye(own.shape[1])[classes]
        margins = (A[rows, :, None] * signs[:, None]).reshape(len(rows), -1)
        is_open = np.ones(len(rows), bool)
    else:
        is_top = (y == 1) & (name in ("logistic", "probit", "binomial"))
        margins, is_open = A * np.where(is_top, 1, -1)[:, None], is_top | (y == 0)
    # Maximise the count of margins that reach 1. Those of the rows inside y's range must be zero.
    count, p = is_open.sum(), margins.shape[1]
    found = linprog(
        np.r_[np.zeros(p), -np.ones(count)],
        scipy.sparse.hstack([-margins[is_open], scipy.sparse.eye(count)]),
        np.zeros(count),
        np.c_[margins[~is_open], np.zeros((len(margins) - count, count))],
        np.zeros(len(margins) - count),
        [(None, None)] * p + [(0, 1)] * count,
    )
    is_separated = np.zeros(len(margins), bool)
    is_separated[is_open] = found.x[p:] > 0.5
    return is_separated.reshape(len(y), -1)


def random_table(name, rng):
    """Rare levels, skewed numbers and columns that are mostly zero, on few rows."""
    n = int(rng.choice([12, 25, 60, 200]))
    columns = [rng.standard_normal((n, rng.integers(0, 3))) * 10.0 ** rng.integers(-2, 4) + 3]
    for levels in rng.integers(2, 3 + n // 8, rng.integers(1, 3)):
        codes = rng.choice(levels, n, p=rng.dirichlet(np.ones(levels)))
        columns.append(np.eye(levels)[codes, rng.integers(2) :])
    columns.append(rng.lognormal(size=(n, 1)) * (rng.random((n, 1)) < 0.15))
    columns.append(rng.poisson(1, (n, rng.integers(2))))
    X = np.hstack(columns)
    Z = (X - X.mean(axis=0)) / (X.std(axis=0) + 1e-9)
    linear = Z @ rng.standard_normal((X.shape[1], 3)) * rng.choice([0.1, 1, 2]) / X.shape[1] ** 0.5
    if name == "softmax":
        return X, np.r_[0, 1, 2, (linear + rng.gumbel(size=(n, 3))).argmax(axis=1)[3:]]
    if name in ("logistic", "probit", "binomial"):
        trials = 3 if name == "binomial" else 1
        y = rng.binomial(trials, 1 / (1 + np.exp(1 - linear[:, 0]))) / trials
    else:
        y = rng.poisson(np.exp(linear[:, 0].clip(-9, 4) - 0.5)).astype(float)
    return X, np.r_[0, 1, y[2:]]


def check_against_linear_program(name, X, y):
    is_separated = by_linear_program(name, X, y)
    rows = is_separated.all(axis=1)
    if rows.all():
        with pytest.raises(ConvergenceError, match="complete separation"):
            jaxreg.fit(X, y, loss=FAMILIES[name])
        return
    fit = jaxreg.fit(X, y, loss=FAMILIES[name])
    summary = fit.summary(target=0)
    assert summary.n_separated == rows.sum()
    assert summary.separated.any() == is_separated.any()
    if name == "softmax":
        residuals = fit.predict_proba(X) - np.eye(y.max() + 1)[y]
        others = residuals[np.eye(y.max() + 1)[y] == 0].reshape(len(y), -1)
        assert others[is_separated].max(initial=0) < 1e-16
        assert (abs(residuals.T @ X) <= 1e-7 * abs(X).sum(axis=0)).all()
    else:
        residuals = fit.residuals(X, y)
        assert abs(residuals[rows]).max(initial=0) < 1e-16
        if rows.any() and 0 < y[~rows].max() != y[~rows].min():
            rest = jaxreg.fit(X[~rows], y[~rows], loss=FAMILIES[name])
            assert_allclose(residuals[~rows], rest.residuals(X[~rows], y[~rows]), 1e-6, 1e-7)


@pytest.mark.parametrize("name", FAMILIES)
@given(seed=st.integers(0, 10**6))
def test_the_separated_rows_are_those_of_a_linear_program(name, seed):
    check_against_linear_program(name, *random_table(name, np.random.default_rng(seed)))


def clinics(name, rng, n, rare="rare"):
    """A table in which the rows of one level are all zero, and the mask of those rows."""
    X = pd.DataFrame({"dose": rng.normal(5, 1, n), "clinic": rng.choice(list("bcdefghijkl"), n)})
    mean = np.exp(0.4 * X.dose - 2 + 0.3 * (X.clinic == "c")).to_numpy()
    y = rng.poisson(mean * rng.gamma(3, 1 / 3, n)).astype(float)
    if name in ("logistic", "probit", "binomial"):
        y = np.minimum(y, 2) / 2 if name == "binomial" else np.minimum(y, 1)
    X.loc[[3, 17, 40], "clinic"] = rare
    y[[3, 17, 40]] = 0
    return X, y, (X.clinic == rare).to_numpy()


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "softmax"])
@pytest.mark.parametrize(("n", "cov"), [(300, "HC1"), (300, "cluster"), (20_000, "classical")])
def test_the_other_terms_are_those_of_a_fit_without_the_rows(rng, name, n, cov):
    X, y, rows = clinics(name, rng, n)
    extras = {"weights": rng.integers(1, 4, n) * 2, "offset": rng.uniform(-0.2, 0.2, n)}
    if cov == "cluster":
        extras["clusters"] = np.where(rows, -1, np.arange(n) % 40)
    fit = jaxreg.fit(X, y, loss=FAMILIES[name], cov=cov, **extras)
    extras_left = {key: values[~rows] for key, values in extras.items()}
    rest = jaxreg.fit(X[~rows], y[~rows], loss=FAMILIES[name], cov=cov, **extras_left)
    found, right = fit.summary(), rest.summary()
    assert_array_equal(found.separated, np.array(found.names) == "clinic[rare]")
    assert (found.n_separated, found.n_obs, found.df_resid) == (3, n, right.df_resid)
    for field in "estimate", "std_error", "t_value", "ci_lower":
        assert_allclose(getattr(found, field)[:-1], getattr(right, field), rtol=1e-8)
    assert (found.estimate[-1], np.isnan(found.std_error[-1])) == (-np.inf, True)
    assert_allclose(found.dispersion, right.dispersion, rtol=1e-8)  # from the same pass as those
    for field in "log_likelihood", "deviance":
        assert_allclose(getattr(found, field), getattr(right, field), rtol=1e-10)
    assert "clinic[rare] †" in str(found)
    assert abs(fit.residuals(X, y, extras["offset"])[rows]).max() < 1e-17
    lower, _ = fit.interval(X, "confidence", offset=extras["offset"])
    assert_array_equal(np.isnan(lower), rows)


@pytest.mark.parametrize("n", [300, 20_000])
def test_a_separated_reference_level_takes_the_intercept_along(rng, n):
    X, y, rows = clinics("poisson", rng, n, rare="a")
    fit, rest = jaxreg.fit(X, y, loss=Poisson()), jaxreg.fit(X[~rows], y[~rows], loss=Poisson())
    summary = fit.summary()
    assert_array_equal(summary.separated, np.array(summary.names) != "dose")
    assert_allclose(summary.std_error[1], rest.summary().std_error[1], rtol=1e-10)
    assert_allclose(fit.predict(X[~rows]), rest.predict(X[~rows]), rtol=1e-11)
    assert_allclose(*(each.interval(X[~rows], "confidence") for each in (fit, rest)), rtol=1e-9)


@pytest.mark.parametrize("name", ["logistic", "negative binomial", "softmax"])
@pytest.mark.parametrize("form", ["stream", "sparse", "saved", "polynomial"])
@pytest.mark.slow
def test_every_form_of_a_fit_has_the_same_limit(rng, name, form, tmp_path):
    X, y, _ = clinics(name, rng, 900)
    y = np.minimum(y, 2) if name == "softmax" else y
    loss = FAMILIES[name]
    right = jaxreg.fit(X, y, loss=loss)
    if form == "stream":
        fit = jaxreg.fit_batches([(X[at::30], y[at::30]) for at in range(30)], loss=loss)
    elif form == "sparse":
        X = scipy.sparse.csr_array(pd.get_dummies(X, drop_first=True).to_numpy(float))
        fit = jaxreg.fit(X, y, loss=loss)
    elif form == "saved":
        right.save(tmp_path / "model.json")
        fit = jaxreg.load(tmp_path / "model.json")
    else:
        fit = jaxreg.fit(X, y, loss=loss, features=jaxreg.Polynomial(1))
    for field in "n_separated", "separated", "estimate", "std_error", "deviance":
        found, wanted = (getattr(each.summary(target=0), field) for each in (fit, right))
        assert_allclose(found, wanted, rtol=1e-8)


def test_each_target_has_its_own_rows(rng):
    X, y, _ = clinics("poisson", rng, 200)
    fit = jaxreg.fit(X, np.c_[y + 1, y], loss=Poisson())
    assert [fit.summary(target=at).n_separated for at in (0, 1)] == [0, 3]
    assert_allclose(fit.predict(X)[:, 1], jaxreg.fit(X, y, loss=Poisson()).predict(X), atol=1e-12)


@pytest.mark.parametrize("name", ["logistic", "poisson", "softmax"])
@pytest.mark.parametrize("kind", [L1, L2])
def test_unpenalised_columns_that_separate_beside_penalised_ones(rng, name, kind):
    X, y = draw(name, rng, 150, 4)
    X[:, 0] = np.arange(150) % 30 == 5
    y[X[:, 0] > 0] = 0
    penalty = kind(0.02, factors=[0, 1, 1, 1])
    fit = jaxreg.fit(X, y, loss=FAMILIES[name], penalty=penalty)
    assert fit.summary(target=0).n_separated == 5
    assert violations(name, X, y, fit.params, penalty).max() < 1e-12
    path = jaxreg.path(X, y, loss=FAMILIES[name], penalty=penalty, lambdas=[0.1, 0.02, 0])
    assert_allclose(path.coef[1, 1:], fit.coef[1:], atol=1e-10)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_positive_coefficient_runs_off_only_upwards(rng, sign):
    X, y = draw("logistic", rng, 150, 4)
    X[:, 0] = np.arange(150) % 30 == 5
    y[X[:, 0] > 0] = sign > 0
    fit = jaxreg.fit(X, y, loss=Logistic(), penalty=L2(0, positive=True))
    assert fit.summary().n_separated == 5 * (sign > 0)
    assert violations("logistic", X, y, fit.params, L2(0, positive=True)).max() < 1e-12


@pytest.mark.parametrize("n", [60, 12_000])
@pytest.mark.parametrize("name", ["logistic", "probit", "binomial", "softmax"])
def test_complete_separation_names_the_columns(rng, name, n):
    X = pd.DataFrame(rng.standard_normal((n, 4)), columns=["a", "b", "leak", "c"])
    y = np.digitize(X.leak, [0.3, 0.9] if name == "softmax" else [0.3])
    for settings in {}, {"solver": GradientDescent()}, {"penalty": L2(0.0)}:
        with pytest.raises(ConvergenceError, match=r"separation.*the column 'leak', .*a penalty"):
            jaxreg.fit(X, y, loss=FAMILIES[name], **settings)
    assert np.isfinite(jaxreg.fit(X, y, loss=FAMILIES[name], penalty=L2(1e-6)).coef).all()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("logistic", "complete"),
        ("logistic", "partial"),
        ("softmax", "partial"),
        ("poisson", "zeros"),
    ],
)
@pytest.mark.slow
def test_the_compiled_solvers_have_no_limit_to_give(rng, name, kind):
    X, y = separated(rng, kind, 40)
    with pytest.raises(ConvergenceError, match="separation"):
        jaxreg.fit(X, y, loss=FAMILIES[name], solver=GradientDescent())
    for double in False, True:
        with jax.enable_x64(double):
            assert jaxreg.solve(X, y, loss=FAMILIES[name]).status == jaxreg.Status.NOT_CONVERGED


@pytest.mark.parametrize("name", ["logistic", "probit"])
def test_a_finite_estimate_that_rounding_hides(rng, name):
    """A level's two rows lie so far apart that its effect hardly changes their loss."""
    x = np.r_[rng.standard_normal(200), -60, 80]
    X, y = np.c_[x, np.arange(202) >= 200] @ [[1, 0.3], [0.2, 1]], x + rng.logistic(size=202) > 0
    fit = jaxreg.fit(X, y, loss=FAMILIES[name])
    assert not fit.summary().separated.any()
    rest = jaxreg.fit(x[:200], y[:200], loss=FAMILIES[name])
    assert_allclose(fit.predict_proba(X[:200]), rest.predict_proba(x[:200]), atol=1e-10)


@pytest.mark.parametrize("name", ["poisson", "softmax"])
@pytest.mark.parametrize("kind", [L1, L2])
def test_a_column_that_separates_among_very_many(rng, name, kind):
    words = scipy.sparse.csr_array(rng.random((600, 2000)) < 0.01, dtype=float)
    X = scipy.sparse.hstack([np.arange(600)[:, None] < 3, words]).tocsr()
    y = rng.integers(3, size=600) * (np.arange(600) >= 3)
    penalty = kind(3e-3, factors=np.arange(2001) > 0)
    fit = jaxreg.fit(X, y, loss=FAMILIES[name], penalty=penalty)
    assert fit.summary(target=0).n_separated == 3
    assert violations(name, X.toarray(), y, fit.params, penalty).max() < 1e-11
