"""What is particular to each loss."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from optimality import draw, violations
from scipy.optimize import linprog
from sklearn.datasets import load_diabetes

import jaxreg
from jaxreg import L1, L2, GradientDescent, Huber, Logistic, Params, Poisson, Quantile, Softmax
from jaxreg.core.pytree import register


@pytest.mark.parametrize(
    ("loss", "prediction", "y", "right"),
    [
        (Huber(2.0), 0.0, 1.0, 0.5),
        (Huber(2.0), 0.0, -5.0, 8.0),
        (Quantile(0.9), 0.0, 2.0, 1.8),
        (Quantile(0.9), 2.0, 0.0, 0.2),
        (Logistic(), 0.0, 1.0, np.log(2)),
        (Logistic(), 50.0, 1.0, np.exp(-50)),
        (Logistic(), -1000.0, 1.0, 1000),
        (Poisson(), np.log(2), 3.0, 2 - np.log(8 / 6)),
        (Poisson(), 28.0, 1446257064291.0, None),
        (Poisson(), 4.0, 51.0, None),
    ],
)
def test_values(x64, loss, prediction, y, right):
    if right is None:
        with mpmath.workdps(50):
            right = float(
                mpmath.exp(prediction) - y * mpmath.mpf(prediction) + mpmath.loggamma(y + 1)
            )
    assert_allclose(jaxreg.cost(Params(0.0, prediction), 0.0, y, loss=loss), right, rtol=1e-13)


def test_softmax_takes_class_numbers_or_one_hot_rows(x64):
    params, X = Params(np.log([[1.0, 2.0, 5.0]]), np.zeros(3)), np.ones((2, 1))
    for y in ([1, 2], [[0, 1, 0], [0, 0, 1]]):
        assert_allclose(jaxreg.cost(params, X, y, loss=Softmax()), -np.log(2 / 8 * 5 / 8) / 2)
    assert np.isnan(jaxreg.cost(params, X, [1, 3], loss=Softmax()))


@pytest.mark.parametrize(
    ("loss", "y"),
    [(Logistic(), -1), (Logistic(), 2), (Poisson(), -1), (Quantile(1.5), 1), (Huber(-1), 1)],
)
def test_the_pure_functions_give_nan_for_what_a_loss_does_not_take(loss, y):
    assert np.isnan(jaxreg.cost(Params(0.0, 0.0), 1.0, y, loss=loss))
    assert np.isnan(jaxreg.gradient(Params(0.0, 0.0), 1.0, y, loss=loss).w)


def test_check_gradient_catches_a_wrong_slope_beside_kinks(rng):
    @register
    @dataclass(frozen=True)
    class Lopsided(Huber):
        def value(self, prediction, y):
            return super().value(prediction, y) + 0.01 * jax.lax.stop_gradient(prediction)

    check = jaxreg.check_gradient(Params(np.ones(6), 0.0), *draw("huber", rng), loss=Lopsided(1.0))
    assert check.finite_difference_error > 1e-3


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        (Huber(0.0), [0, 1, 0, 1], "delta must be a positive"),
        (Huber("1"), [0, 1, 0, 1], "delta must be a positive"),
        (Quantile(50), [0, 1, 0, 1], "between 0 and 1"),
        (Quantile([0.1, 0.9]), [0, 1, 0, 1], "q must be a number"),
        (Huber, [0, 1, 0, 1], "built loss"),
        (Logistic(), [0, 1, 2, 1], "two classes, but y holds 3.*Softmax"),
        (Logistic(), ["a"] * 4, "only the class 'a'"),
        (Logistic(), [0, 1, np.nan, 1], "missing label at row 2"),
        (Logistic(), ["a", "b", np.nan, "b"], "missing label at row 2"),
        (Softmax(), pd.array(["a", None, "b", "c"], dtype="string"), "missing label at row 1"),
        (Softmax(), ["a", 1, "b", 2], "text and numbers"),
        (Softmax(), np.eye(4), "one column of labels"),
        (Logistic(), [0, 1, 0], "X has 4 rows but y has 3"),
        (Poisson(), [0, 1, -2, 1], "y holds -2 at row 2"),
        (Poisson(), [0, 1, np.nan, 1], "y holds NaN at row 2"),
        (Poisson(), [0, 0, 0, 0], "zero in every row"),
        (lambda z, y: ((z - y) ** 2).mean(), [0, 1, 0, 1], "one value for each"),
        (lambda r: r**2, [0, 1, 0, 1], r"take \(prediction, y\)"),
        (lambda z, y: z if z > y else y, [0, 1, 0, 1], "jnp.where in place of if"),
        (lambda z, y: np.abs(z - y), [0, 1, 0, 1], "jax.numpy"),
    ],
)
def test_bad_input(loss, y, message):
    with pytest.raises(jaxreg.InputError, match=message):
        jaxreg.fit([1.0, 2.0, 3.0, 5.0], y, loss=loss)


@pytest.mark.parametrize("loss", [Huber(), Quantile(), Logistic(), Softmax(), Poisson()])
@pytest.mark.parametrize("n", [10, 300_000])
def test_a_bad_cell_is_named(rng, loss, n):
    X = rng.standard_normal((n, 4))
    X[7, 2] = np.nan
    with pytest.raises(jaxreg.InputError, match="X holds NaN at row 7, column 2"):
        jaxreg.fit(X, np.arange(n) % 2, loss=loss)


def test_stackloss():
    data = sm.datasets.stackloss.load()
    fit = jaxreg.fit(data.exog, data.endog, loss=Huber())
    assert_allclose([fit.intercept, *fit.coef], [-41.0265, 0.8294, 0.9261, -0.1278], atol=1e-3)
    spread = np.median(abs(fit.residuals(data.exog, data.endog)))
    assert_allclose(fit.loss.delta, 1.345 * spread / 0.6745, rtol=1e-10)
    assert "jaxreg has none" in str(fit.summary())


@pytest.mark.parametrize("outliers", [0, 1, 5])
@pytest.mark.parametrize("loss", [Huber(), Quantile()])
def test_an_exact_line_on_timestamps(loss, outliers):
    x = 1.7e12 + np.linspace(0, 20_000, 24)
    y = 0.002 * (x - x[0]) + 5
    y[3 : 3 + 4 * outliers : 4] = 1e9
    assert_allclose(jaxreg.fit(x, y, loss=loss).coef, [0.002], rtol=1e-10)


@pytest.mark.parametrize("y", [0.0, 3.0])
@pytest.mark.parametrize("loss", [Huber(), Huber(1.0), Quantile(0.2)])
def test_a_constant_target(rng, loss, y):
    fit = jaxreg.fit(rng.standard_normal((30, 2)), np.full(30, y), loss=loss)
    assert_allclose([*fit.coef, fit.intercept], [0, 0, y], atol=1e-14)


@pytest.mark.parametrize("delta", [None, 1.0, 1e-6])
def test_the_size_of_an_outlier_does_not_matter(rng, delta):
    X, y = draw("huber", rng)
    fits = [jaxreg.fit(X, np.append(far, y[1:]), loss=Huber(delta)) for far in (1e3, 1e14)]
    assert_allclose(fits[0].coef, fits[1].coef, rtol=1e-9)


def test_each_target_is_fitted_on_its_own(rng):
    X, y = draw("huber", rng)
    for loss in (Huber(), Quantile(), jaxreg.Squared()):
        both = jaxreg.fit(X, np.c_[y, 100 * y[::-1]], loss=loss, penalty=L1(0.01))
        second = jaxreg.fit(X, 100 * y[::-1], loss=loss, penalty=L1(0.01))
        assert_allclose(both.coef[:, 1], second.coef, rtol=1e-9)


def test_engel():
    data = sm.datasets.engel.load().data
    fit = jaxreg.fit(data["income"], data["foodexp"], loss=Quantile(0.5))
    assert (round(fit.intercept, 3), round(fit.coef[0], 5)) == (81.482, 0.56018)


@pytest.mark.parametrize("q", [0.02, 0.5, 0.9])
@pytest.mark.parametrize("n", [40, 6000])
@pytest.mark.parametrize("has_ties", [False, True])
def test_quantile_reaches_the_linear_programs_optimum(rng, q, n, has_ties):
    X, y = draw("quantile", rng, n, 3)
    X, y = (np.round(X), np.round(y).clip(0)) if has_ties else (X, y)
    Z = np.c_[X, np.ones(n)]
    optimum = -linprog(-y, A_eq=Z.T, b_eq=np.zeros(4), bounds=(q - 1, q)).fun
    r = jaxreg.fit(X, y, loss=Quantile(q)).residuals(X, y)
    assert_allclose(np.maximum(q * r, (q - 1) * r).sum(), optimum, rtol=1e-11)


def test_quantile_by_subgradient_steps(rng):
    X, y = draw("quantile", rng)
    fit = jaxreg.fit(X, y, loss=Quantile(), solver=GradientDescent(0.02, steps=3000))
    assert not fit.converged
    assert_allclose(fit.coef, jaxreg.fit(X, y, loss=Quantile()).coef, atol=0.05)
    with pytest.raises(ValueError, match="never settles"):
        jaxreg.fit(X, y, loss=Quantile(), solver=GradientDescent())


def test_randhie():
    data = sm.datasets.randhie.load()
    summary = jaxreg.fit(data.exog, data.endog, loss=Poisson()).summary()
    assert_allclose(summary.estimate[:2], [0.70035288, -0.05253511], atol=5e-9)
    assert_allclose(summary.std_error[1], 0.00288399, atol=5e-9)
    assert_allclose(summary.log_likelihood, -62419.5885, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["logistic", "poisson"])
@pytest.mark.parametrize("cov", ["classical", "HC0"])
@pytest.mark.parametrize("n", [200, 60_000])
def test_summary_and_interval_agree_with_statsmodels(rng, name, cov, n):
    X, y = draw(name, rng, n, 3)
    weights, offset, Z = rng.uniform(0.5, 2, n), rng.random(n), sm.add_constant(X)
    loss, family = (
        (Logistic(), sm.families.Binomial())
        if name == "logistic"
        else (Poisson(), sm.families.Poisson())
    )
    model = sm.GLM(y, Z, family, offset=offset, var_weights=weights)
    right = model.fit(method="newton", tol=1e-14, cov_type=cov.replace("classical", "nonrobust"))
    fit = jaxreg.fit(X, y, loss=loss, weights=weights, offset=offset, cov=cov)
    summary = fit.summary()
    assert_allclose(summary.estimate, right.params, rtol=1e-9)
    assert_allclose(summary.std_error, right.bse, rtol=1e-6)
    assert_allclose(np.log(summary.p_value + 1e-99), np.log(right.pvalues + 1e-99), rtol=1e-5)
    figures = summary.log_likelihood, summary.deviance, summary.aic, summary.df_resid
    assert_allclose(figures, (right.llf, right.deviance, right.aic, right.df_resid), rtol=1e-11)
    bounds = right.get_prediction(Z[:5], offset=offset[:5]).conf_int()
    assert_allclose(fit.interval(X[:5], "confidence", offset=offset[:5]), bounds.T, rtol=1e-7)
    assert " z " in str(summary)
    assert "Deviance" in str(summary)


def test_what_a_fit_lacks_is_refused(rng):
    X, y = draw("logistic", rng)
    with pytest.raises(ValueError, match="only kind="):
        jaxreg.fit(X, y, loss=Logistic()).interval(X)
    with pytest.raises(ValueError, match="only for squared loss"):
        jaxreg.fit(X, y, loss=Poisson()).leverage(X)
    with pytest.raises(ValueError, match="not available for a fit with the loss Huber"):
        jaxreg.fit(X, y, loss=Huber()).interval(X)
    with pytest.raises(ValueError, match="no standard errors"):
        jaxreg.fit(X, y, loss=Quantile(), cov="HC1")
    with pytest.raises(ValueError, match="needs a classifier"):
        jaxreg.fit(X, y).predict_proba(X)
    for loss in (jaxreg.Squared(), Logistic()):
        assert np.isnan(jaxreg.fit(X, y, loss=loss, penalty=L1(0.01)).summary().p_value).all()


@pytest.mark.parametrize("size", [1e6, 1e12, 1e18])
def test_huge_counts(rng, size):
    group = np.arange(60) % 2
    y = np.where(group, np.round(size * (1 + rng.random(60) / size**0.5)), rng.poisson(3, 60))
    fit = jaxreg.fit(group, y, loss=Poisson())
    assert_allclose(fit.predict([0, 1]), [y[::2].mean(), y[1::2].mean()], rtol=1e-7)
    assert -1000 < fit.summary().log_likelihood < 0


def test_poisson_with_an_exposure(rng):
    exposure, y = 10 ** rng.uniform(0, 6, 50), rng.poisson(5, 50)
    fit = jaxreg.fit(np.empty((50, 0)), y, loss=Poisson(), offset=np.log(exposure))
    rate = y.sum() / exposure.sum()
    assert_allclose(fit.predict(np.empty((2, 0)), offset=np.log([1, 10])), [rate, 10 * rate], 1e-12)


@pytest.mark.parametrize("labels", [["no", "yes"], [-1, 1], [False, True], [0.25, 7.0]])
@pytest.mark.parametrize("wrap", [list, np.array, pd.Series, pd.Categorical])
def test_any_two_labels(rng, labels, wrap):
    X, flags = draw("logistic", rng)
    y = wrap([labels[int(flag)] for flag in flags])
    fit, plain = jaxreg.fit(X, y, loss=Logistic()), jaxreg.fit(X, flags, loss=Logistic())
    chance = 1 / (1 + np.exp(-X @ plain.coef - plain.intercept))
    assert fit.classes.tolist() == labels
    assert_allclose(fit.predict_proba(X), np.c_[1 - chance, chance])
    assert fit.predict(X).tolist() == [labels[int(p > 0.5)] for p in chance]
    assert_allclose(fit.zero_one_loss(X, y), np.mean((chance > 0.5) != flags))
    assert_allclose(fit.score(X, y, weights=flags), np.mean(chance[flags > 0] > 0.5))


def test_softmax(rng):
    X, y = draw("softmax", rng)
    names = np.array(["ash", "beech", "cedar"])
    fit = jaxreg.fit(X, names[y], loss=Softmax())
    right = sm.MNLogit(y, sm.add_constant(X)).fit(disp=False, tol=1e-13)
    assert_allclose(fit.predict_proba(X), right.predict(), rtol=1e-9)
    assert fit.predict(X).tolist() == names[right.predict().argmax(axis=1)].tolist()
    assert_allclose(np.vstack([fit.coef, fit.intercept]).sum(axis=1), 0, atol=1e-13)
    summary = fit.summary(target=1)
    assert_allclose([summary.log_likelihood, summary.aic], [right.llf, right.aic])
    with pytest.raises(ValueError, match="none of the fit's classes"):
        fit.score(X, y)


def separated(rng, kind, n):
    X, y = draw("poisson" if kind == "zeros" else "logistic", rng, n, 3)
    if kind == "complete":
        return X, (X @ [1.0, -2.0, 0.5] > 0.3).astype(float)
    group = rng.integers(3, size=n)
    y[group == 0] = 0  # the group that has no column of its own
    return np.c_[X, group == 1, group == 2], y


@pytest.mark.parametrize("n", [40, 30_000])
@pytest.mark.parametrize(
    ("loss", "kind"),
    [
        (Logistic(), "complete"),
        (Logistic(), "partial"),
        (Softmax(), "partial"),
        (Poisson(), "zeros"),
    ],
)
def test_separation(rng, loss, kind, n):
    X, y = separated(rng, kind, n)
    for settings in ({}, {"solver": GradientDescent()}, {"penalty": L2(0.0)}):
        with pytest.raises(jaxreg.ConvergenceError, match=r"separation.*add a penalty"):
            jaxreg.fit(X, y, loss=loss, **settings)
    assert np.isfinite(jaxreg.fit(X, y, loss=loss, penalty=L2(1e-8)).coef).all()
    if n < 100:
        for double in (False, True):
            with jax.enable_x64(double):
                assert jaxreg.solve(X, y, loss=loss).status == jaxreg.Status.NOT_CONVERGED


@pytest.mark.parametrize(("far", "overlap"), [(1.0, 1e-9), (1e9, 0.1)])
def test_classes_that_barely_overlap_are_fitted(far, overlap):
    x, y = np.array([-3 * far, -2, -1, overlap, -overlap, 1, 2, 3]), np.arange(8) // 4
    fit = jaxreg.fit(x, y, loss=Logistic())
    assert violations("logistic", x[:, None], y, fit.params).max() < 1e-13


def test_a_function_as_a_loss(rng):
    X, y = draw("logistic", rng)
    own = jaxreg.fit(X, y, loss=optax.sigmoid_binary_cross_entropy)
    assert_allclose(own.coef, jaxreg.fit(X, y, loss=Logistic()).coef, rtol=1e-10)


def test_a_function_that_reads_a_changing_variable(rng):
    X, y = draw("huber", rng)
    settings = {}

    def loss(prediction, y):
        return optax.huber_loss(prediction, y, delta=settings["delta"])

    for settings["delta"] in (0.3, 2.0):
        right = jaxreg.fit(X, y, loss=Huber(settings["delta"])).coef
        for solver in (None, GradientDescent()):
            assert_allclose(jaxreg.fit(X, y, loss=loss, solver=solver).coef, right, atol=1e-8)


def test_a_loss_that_is_not_convex(rng, x64):
    X, y = draw("huber", rng)

    def cauchy(prediction, y, width):
        return jnp.log1p(((prediction - y) / width) ** 2)

    def first(width):
        return jaxreg.solve(X, y, loss=jaxreg.CustomLoss(cauchy, width)).params.w[0]

    loss = jaxreg.CustomLoss(cauchy, 0.8)
    fit = jaxreg.fit(X, y, loss=loss)
    assert_allclose(jaxreg.gradient(fit.params, X, y, loss=loss).w, 0, atol=1e-11)
    assert_allclose(first(0.8), fit.coef[0], rtol=1e-10)
    assert_allclose(jax.grad(first)(0.8), (first(0.8 + 1e-5) - first(0.8 - 1e-5)) / 2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "loss", [lambda z, y: abs(z - y), lambda z, y: z * y, lambda z, y: jnp.log(z * 0 - 1)]
)
def test_a_function_with_no_smooth_minimum_is_an_error(rng, loss):
    with pytest.raises(jaxreg.ConvergenceError):
        jaxreg.fit(*draw("huber", rng), loss=loss)


def test_a_function_that_falls_for_ever_is_an_error(rng):
    X, y = separated(rng, "partial", 40)

    def loss(prediction, y):
        return jax.nn.softplus(prediction) - prediction * y

    with pytest.raises(jaxreg.ConvergenceError, match="keeps falling"):
        jaxreg.fit(X, y, loss=loss)
    for double in (False, True):
        with jax.enable_x64(double):
            assert jaxreg.solve(X, y, loss=loss).status == jaxreg.Status.NOT_CONVERGED


@pytest.mark.parametrize("zeros", [9, 10, 11, 14])
def test_hubers_scale_settles_on_tied_targets(zeros):
    y = np.arange(30) >= zeros
    fit = jaxreg.fit(np.empty((30, 0)), y, loss=Huber())
    spread = np.median(abs(y - fit.intercept))
    assert_allclose(fit.loss.delta, 1.345 * spread / 0.6745, rtol=1e-9, atol=1e-13)


def test_solve_with_a_small_delta_is_right_or_says_so():
    X, y = load_diabetes(return_X_y=True, scaled=False)
    for delta in (1.0, 0.1, 1e-2, 1e-4):
        found, right = jaxreg.solve(X, y, loss=Huber(delta)), jaxreg.fit(X, y, loss=Huber(delta))
        if found.status != jaxreg.Status.NOT_CONVERGED or delta >= 0.1:
            assert_allclose(found.params.w * X.std(axis=0), right.coef * X.std(axis=0), atol=5e-3)


def test_softmax_under_a_faint_ridge_in_float32(rng):
    X, y = draw("softmax", rng)

    def exact(lam):
        return jaxreg.fit(X, y, loss=Softmax(), penalty=L2(lam)).coef

    solved = jax.jit(
        jax.jacfwd(lambda lam: jaxreg.solve(X, y, loss=Softmax(), penalty=L2(lam)).params.w)
    )
    for lam in (0.0, 1e-7):
        assert_allclose(solved(lam), (exact(lam + 1e-7) - exact(lam)) / 1e-7, atol=1e-3)


def test_softmax_by_gradient_descent_is_centred_too(rng):
    X, y = draw("softmax", rng)
    settings = {"loss": Softmax(), "penalty": L1(0.02)}
    stepped, exact = (jaxreg.fit(X, y, solver=s, **settings) for s in (GradientDescent(), None))
    assert_allclose(stepped.intercept, exact.intercept, atol=1e-7)


def test_a_quantile_path_on_ties_starts_where_the_first_column_enters():
    data = sm.datasets.anes96.load_pandas()
    path = jaxreg.path(data.exog, data.endog, loss=Quantile(), lambdas=2)
    for share, is_zero in ((1.001, True), (0.96, False)):
        fit = jaxreg.fit(
            data.exog, data.endog, loss=Quantile(), penalty=L1(share * path.lambdas[0])
        )
        assert fit.coef.any() != is_zero
