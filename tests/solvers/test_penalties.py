"""Exact zeros, constraints and paths."""

import jax
import mpmath
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from optimality import draw, penalties, violations
from reference import exact_fit, problem, scaled_error
from scipy.optimize import nnls

import jaxreg
from jaxreg import L1, L2, ElasticNet, GradientDescent, Params
from jaxreg.solvers import lasso


def test_values(x64):
    params, zero = Params(np.array([3.0, -2.0]), 9.0), (np.zeros((1, 2)), np.array([9.0]))
    assert jaxreg.cost(params, *zero, penalty=L1(2.0)) == 10
    assert jaxreg.cost(params, *zero, penalty=L2(2.0, factors=[0, 3])) == 12
    assert jaxreg.cost(params, *zero, penalty=ElasticNet(4.0, 0.25)) == 5 + 1.5 * 13
    assert jaxreg.cost(params, *zero, penalty=L1(np.array([1.0, 2.0]))) == 7


def test_orthonormal_columns_are_soft_thresholded(rng):
    X, w = np.linalg.qr(rng.standard_normal((50, 4)))[0] * 50**0.5, np.array([2, -1, 0.3, -0.1])
    fit = jaxreg.fit(X, X @ w, penalty=ElasticNet(1.0, 0.5), intercept=False)
    assert_allclose(fit.coef, [1, -1 / 3, 0, 0], rtol=1e-13)


def test_non_negative_least_squares(rng):
    X = np.exp(-np.outer(np.linspace(0, 5, 200), np.geomspace(0.1, 10, 30)))
    y = X[:, [5, 20]] @ [1, 2] + 0.01 * rng.standard_normal(200)
    fit = jaxreg.fit(X, y, penalty=L2(0, positive=True), intercept=False)
    assert_allclose(fit.coef, nnls(X, y, maxiter=10**4)[0], rtol=1e-7)


def test_a_lasso_on_ill_conditioned_columns(rng):
    x = np.linspace(1990, 2020, 60)
    y = np.sin((x - 1990) / 8) + 0.01 * rng.standard_normal(60)
    fit = jaxreg.fit(x, y, features=jaxreg.Polynomial(3), penalty=L1(1e-13))
    powers = np.array([[mpmath.mpf(at) ** k for k in (1, 2, 3)] for at in x])
    assert_allclose(fit.coef, exact_fit(powers, y)[0], rtol=1e-4)


def test_ridge_factors(rng):
    X, y = problem(rng)
    factors = np.array([1, 4, 9, 0.25])
    right = exact_fit(X / factors**0.5, y, lam=0.3)[0] / factors**0.5
    assert_allclose(jaxreg.fit(X, y, penalty=L2(0.3, factors=factors)).coef, right, rtol=1e-12)


@pytest.mark.parametrize("penalty", [L1(0.1), ElasticNet(0.1), L2(0.1, positive=True)])
def test_train_gives_exact_zeros(rng, x64, penalty):
    X, y = draw("squared", rng)
    params, history = jaxreg.train(Params(np.ones(6), 0.0), X, y, 0.1, 3000, penalty=penalty)
    assert (params.w == 0).any()
    assert violations("squared", X, y, params, penalty).max() < 1e-12
    assert_allclose(history[-1], jaxreg.cost(params, X, y, penalty=penalty))
    assert np.diff(history).max() < 1e-14
    with pytest.raises(ValueError, match="plain rate"):
        jaxreg.train(params, X, y, optax.adam(0.1), penalty=penalty)
    with pytest.raises(ValueError, match="plain rate"):
        jaxreg.fit(X, y, penalty=penalty, solver=GradientDescent(optimizer=optax.adam(0.1)))


@pytest.mark.parametrize(
    ("name", "loss"), [("squared", jaxreg.Squared()), ("poisson", jaxreg.Poisson())]
)
def test_gradient_descent_takes_the_steps_of_train(rng, x64, name, loss):
    X, y = draw(name, rng)
    settings = {"loss": loss, "penalty": L1(0.05, positive=True)}
    params, history = jaxreg.train(Params(np.zeros(6), 0.0), X, y, 0.01, 40, **settings)
    fit = jaxreg.fit(X, y, solver=GradientDescent(0.01, steps=40), **settings)
    assert_allclose(fit.history, history, rtol=1e-10)
    assert_allclose(fit.coef, params.w, rtol=1e-10)
    assert not fit.converged


@pytest.mark.parametrize(
    ("penalty", "message"),
    [
        (L1(-1), "lam.*negative"),
        (L1(0.1, factors=[1, -1, 1, 1]), "factors must be finite and not negative"),
        (L1(0.1, factors=[1, 1]), "each of the 4 terms"),
        (L1(0.1, positive="yes"), "positive must be True or False"),
        (ElasticNet(0.1, 1.5), "l1_ratio must be one number from 0 to 1"),
        (L1, "penalty must be"),
    ],
)
@pytest.mark.parametrize("function", [jaxreg.fit, jaxreg.path])
def test_a_bad_penalty(rng, function, penalty, message):
    with pytest.raises(jaxreg.InputError, match=message):
        function(*problem(rng), penalty=penalty)


@pytest.mark.parametrize(("n", "d", "ratio"), [(400, 150, 1e-3), (60, 900, 1e-2)])
@pytest.mark.parametrize("correlation", [0.5, 0.999])
def test_the_default_path(rng, n, d, ratio, correlation):
    X = rng.standard_normal((n, d)) * (1 - correlation) ** 0.5 + rng.standard_normal((n, 1))
    y = X[:, :10] @ rng.standard_normal(10) + rng.standard_normal(n)
    path = jaxreg.path(X, y)
    top = abs((y - y.mean()) @ X).max() / n
    assert_allclose(path.lambdas, np.geomspace(top, top * ratio, 100), rtol=1e-12)
    assert (path.coef.shape, path.intercept.shape) == ((100, d), (100,))
    assert not path.coef[0].any()
    assert path.coef[1].any()
    for lam, *params in zip(path.lambdas, path.coef, path.intercept, strict=True):
        assert violations("squared", X, y, params, L1(lam)).max() < 1e-9 * lam


@pytest.mark.parametrize("kind", [L1, L2])
@pytest.mark.parametrize("loss", [jaxreg.Squared(), jaxreg.Huber(1.0), jaxreg.Quantile(0.3)])
def test_a_path_keeps_the_order_of_its_lambdas(rng, kind, loss):
    X, y = problem(rng, k=2)
    settings = {"loss": loss, "features": jaxreg.Polynomial(2), "scale": "zscore"}
    path = jaxreg.path(X, y, penalty=kind(), lambdas=[0.01, 0, 50, 0.1, 0.01], **settings)
    assert path.lambdas.tolist() == [0.01, 0, 50, 0.1, 0.01]
    for lam, w in zip(path.lambdas, path.coef, strict=True):
        assert_allclose(w, jaxreg.fit(X, y, penalty=kind(lam), **settings).coef, atol=1e-10)


@pytest.mark.parametrize(("n", "d"), [(50, 6), (6, 12)])
@pytest.mark.parametrize("spread", [0, 2, 7])
def test_a_ridge_path_on_columns_in_any_units(rng, n, d, spread):
    X, y = problem(rng, n, d)
    X = X * np.geomspace(10.0**-spread, 10.0**spread, d)
    path = jaxreg.path(X, y, penalty=L2(), lambdas=7)
    for lam, w in zip(path.lambdas, path.coef, strict=True):
        assert scaled_error(X, w, exact_fit(X, y, lam=lam)[0]) < 1e-9


def test_a_ridge_path_makes_one_factorisation(rng, monkeypatch):
    calls = []
    for name in ("eigh", "cholesky"):
        function = getattr(np.linalg, name)
        monkeypatch.setattr(np.linalg, name, lambda A, f=function: calls.append(f) or f(A))
    jaxreg.path(*problem(rng), penalty=L2())
    assert len(calls) == 1


def test_a_huber_path_holds_one_delta(rng):
    X, y = draw("huber", rng)
    path = jaxreg.path(X, y, loss=jaxreg.Huber(), lambdas=5)
    assert_allclose(path.loss.delta, jaxreg.fit(X, y, loss=jaxreg.Huber()).loss.delta)
    params, penalty = (path.coef[2], path.intercept[2]), L1(path.lambdas[2])
    assert violations("huber", X, y, params, penalty, loss=path.loss).max() < 1e-12


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lambdas": [0.1, -1]}, "lambdas must be finite and not negative"),
        ({"lambdas": []}, "sequence of numbers"),
        ({"lambdas": 10**7}, "at most"),
        ({"penalty": None}, "needs a penalty"),
        ({"penalty": L1(factors=np.zeros(4))}, "no column is penalised"),
    ],
)
def test_a_bad_path(rng, settings, message):
    with pytest.raises(jaxreg.InputError, match=message):
        jaxreg.path(*problem(rng), **settings)


def test_solve_under_vmap_reports_each_problem(rng, x64):
    X, y = draw("logistic", rng)
    ys, lams = np.array([y, y, X[:, 0] > 0, 2 * y - 1, y]), np.array([0.01, 0.05, 0, 0.1, -1])

    def one(y, lam):
        return jaxreg.solve(X, y, loss=jaxreg.Logistic(), penalty=L1(lam))

    found = jax.vmap(one)(ys, lams)
    assert found.status.tolist() == [0, 0, 3, 2, 2]
    assert np.isnan(found.params.w[2:]).all()
    right = jaxreg.fit(X, y, loss=jaxreg.Logistic(), penalty=L1(0.05)).coef
    assert_allclose(found.params.w[1], right, rtol=1e-10)


def test_second_derivatives_and_wide_problems(rng, x64):
    X, y = draw("logistic", rng, 10, 25)

    @jax.jit
    def size(lam):
        return (
            jaxreg.solve(X, y, loss=jaxreg.Logistic(), penalty=ElasticNet(lam)).params.w ** 2
        ).sum()

    slope, low, mid, high = jax.grad(size), *(size(0.05 + h) for h in (-1e-5, 0, 1e-5))
    first, second = jax.jvp(slope, (0.05,), (1.0,))
    assert_allclose([first, second], [(high - low) / 2e-5, (high - 2 * mid + low) / 1e-10], 1e-5)


def test_solve_refuses_what_it_cannot_do(rng):
    X, y = draw("softmax", rng)
    with pytest.raises(ValueError, match="smooth loss"):
        jaxreg.solve(X, y, loss=jaxreg.Quantile())
    with pytest.raises(ValueError, match="needs a delta"):
        jaxreg.solve(X, y, loss=jaxreg.Huber())
    with pytest.raises(ValueError, match=r"Softmax\(classes=k\)"):
        jax.jit(lambda y: jaxreg.solve(X, y, loss=jaxreg.Softmax()))(y)


def test_factors_go_by_name(rng):
    X, y = problem(rng, d=3)
    table, factors = pd.DataFrame(X, columns=list("abc")), pd.Series({"c": 0, "b": 1, "a": 1})
    assert (jaxreg.fit(table, y, penalty=L1(99.0, factors=factors)).coef != 0).tolist() == [0, 0, 1]
    with pytest.raises(jaxreg.InputError, match=r"no number for the columns \['a', 'b'\]"):
        jaxreg.fit(table, y, penalty=L1(1.0, factors={"c": 0}))


@pytest.mark.parametrize("name", ["l1", "net", "l1 factors", "positive", "positive net"])
@pytest.mark.parametrize("rounds", [1, lasso._ROUNDS])
def test_small_problems_side_by_side_equal_those_solved_in_turn(rng, monkeypatch, name, rounds):
    X = (rng.standard_normal((60, 40)) + 2 * rng.standard_normal((60, 1))) * np.logspace(-1, 1, 40)
    y = X[:, :9] @ rng.standard_normal((9, 2)) + rng.standard_normal((60, 2))
    lambdas = rng.permutation(np.r_[0, np.geomspace(1e-4, 100, 90)])

    def coefficients():
        return jaxreg.path(X, y, penalty=penalties(40)[name], lambdas=lambdas).coef

    monkeypatch.setattr(lasso, "_ROUNDS", rounds)  # one round leaves many to the other method
    together = coefficients()
    monkeypatch.setattr(lasso, "_FEW", 0)
    in_turn = coefficients()
    assert ((together == 0) == (in_turn == 0)).all()
    assert_allclose(together, in_turn, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("unit", [1e-90, 1, 1e90])
@pytest.mark.parametrize("kind", [L1, ElasticNet])
def test_a_huge_price_leaves_the_mean(rng, unit, kind):
    X, y = problem(rng, 30)
    fit = jaxreg.fit(X * unit, y, penalty=kind(1e200))
    assert not fit.coef.any()
    assert fit.intercept == pytest.approx(y.mean(), rel=1e-14)


def test_a_path_over_a_full_set_of_dummies_skips_ahead(rng, monkeypatch):
    X = np.eye(5)[rng.integers(5, size=200)]
    y = X @ np.arange(5) + rng.standard_normal(200)
    solves, solve = [], lasso._LassoTarget.solve
    monkeypatch.setattr(lasso._LassoTarget, "solve", lambda *args: solves.append(1) or solve(*args))
    path = jaxreg.path(X, y)
    assert len(solves) < 15
    for lam, w, b in zip(path.lambdas, path.coef, path.intercept, strict=True):
        assert violations("squared", X, y, (w, b), L1(lam)).max() < 1e-13
