"""The group lasso and penalties of one's own, checked by their optimality conditions."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal
from optimality import LOSSES, SMOOTH, draw
from scipy.optimize import lsq_linear

import jaxreg
from jaxreg import L1, L2, GradientDescent, GroupLasso, InputError, Params, Penalty

GROUPS = ["a", "b", "a", "c", "c", "d"]


def group_error(name, X, y, params, lam, groups, weights=None, offset=0, factors=1, loss=None):
    """The largest violation of the group lasso's optimality conditions, as a share of λ."""
    w, b = map(np.asarray, params)
    shares = np.ones(len(y)) if weights is None else weights
    scores = LOSSES[name][2](loss or LOSSES[name][0], X @ w + b + offset, y)
    scores = (scores.T * shares / shares.sum()).T
    gradient, groups = X.T @ scores, np.asarray(groups)
    errors = [abs(scores.sum(axis=0)).max() * b.any()]
    for label in np.unique(groups):
        own = groups == label
        strength = lam * own.sum() ** 0.5 * (factors * np.ones(len(w)))[own].mean()
        if norm := np.linalg.norm(w[own]):
            errors.append(np.linalg.norm(gradient[own] + strength * w[own] / norm))
        else:
            errors.append(np.linalg.norm(gradient[own]) - strength)
    return max(errors) / lam


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.parametrize(("n", "d"), [(120, 6), (25, 120)])
def test_a_path_of_the_group_lasso(rng, name, n, d):
    X, y = draw(name, rng, n, d)
    groups, extras = (GROUPS, {}) if d == 6 else (np.arange(d) // 4, {"weights": rng.random(n)})
    penalty = GroupLasso(groups=groups)
    path = jaxreg.path(X, y, loss=LOSSES[name][0], penalty=penalty, lambdas=8, **extras)
    for lam, *params in zip(path.lambdas, path.coef, path.intercept, strict=True):
        assert group_error(name, X, y, params, lam, groups, **extras) < 1e-9
    assert not path.coef[0].any()
    below = GroupLasso(0.999 * path.lambdas[0], groups)
    assert jaxreg.fit(X, y, loss=LOSSES[name][0], penalty=below, **extras).coef.any()


@given(
    seed=st.integers(0, 10**6),
    name=st.sampled_from([name for name in SMOOTH if name != "custom"]),
    shape=st.sampled_from([(8, 6), (8, 24), (40, 12), (200, 6)]),
    lam=st.sampled_from([1e-4, 1e-2, 0.3]),
    spread=st.sampled_from([0, 2]),
    intercept=st.booleans(),
)
def test_awkward_groups(seed, name, shape, lam, spread, intercept):
    rng = np.random.default_rng(seed)
    X, y = draw(name, rng, *shape)
    X[:, 1], X[:, 2] = X[:, 0] * rng.choice([-1, 1, 3]), rng.choice([0, 0.1])
    X *= 10 ** rng.uniform(-spread, spread, shape[1])
    groups = rng.integers(0, shape[1] // 2, shape[1])
    penalty = GroupLasso(lam, groups)
    fit = jaxreg.fit(X, y, loss=LOSSES[name][0], penalty=penalty, intercept=intercept)
    assert group_error(name, X, y, fit.params, lam, groups) < 1e-8 * 10**spread


def table(rng, n):
    X = pd.DataFrame({"size": rng.lognormal(size=n), "noise": rng.standard_normal(n)})
    X["town"], X["colour"] = (rng.choice(list("abcdefghijkl"[:k]), n) for k in (12, 4))
    return X, np.exp(0.2 * np.log(X["size"]) + X.town.isin(["b", "c"])).to_numpy()


@pytest.mark.parametrize("name", ["squared", "poisson"])
@pytest.mark.parametrize("form", ["table", "stream", "sparse", "saved"])
def test_the_levels_of_a_factor_stay_or_go_together(rng, name, form, tmp_path):
    X, mean = table(rng, 20_000)
    y, settings = rng.poisson(mean), {"loss": LOSSES[name][0], "scale": "zscore"}
    dense = pd.get_dummies(X, drop_first=True).to_numpy(float)
    groups = ("size", "noise", *["town"] * 11, *["colour"] * 3)
    if form == "stream":
        batches = [(X[at::3], y[at::3]) for at in range(3)]
        source = iter(batches) if name == "squared" else batches
        fit = jaxreg.fit_batches(source, penalty=GroupLasso(0.04), **settings)
    elif form == "sparse":
        penalty = GroupLasso(0.04, groups)
        fit = jaxreg.fit(scipy.sparse.csr_array(dense), y, penalty=penalty, **settings)
    else:
        fit = jaxreg.fit(X, y, penalty=GroupLasso(0.04), **settings)
    if form == "saved":
        fit.save(tmp_path / "model.json")
        fit = jaxreg.load(tmp_path / "model.json")
    assert fit.penalty.groups == groups
    assert_array_equal(fit.coef != 0, np.isin(groups, ["size", "town"]))
    spread = dense.std(axis=0)
    params = fit.coef * spread, np.asarray(fit.intercept)
    assert group_error(name, dense / spread, y, params, 0.04, groups) < 1e-9


def test_groups_by_default_and_by_name(rng):
    X, y = table(rng, 200)
    X = X.drop(columns="town")

    def groups(labels=None, **settings):
        return jaxreg.fit(X, y, penalty=GroupLasso(0.1, labels), **settings).penalty.groups

    powers = "size", "noise", "size", "size*noise", "noise"
    assert groups(features=jaxreg.Polynomial(2)) == (*powers, *["colour"] * 3)
    assert groups(features=jaxreg.Fourier(1, 9))[:4] == ("size", "size", "noise", "noise")
    assert groups({"size": 1, "colour": 1, "colour[d]": 2}) == (1, "noise", 1, 1, 2)
    assert groups([7, 7, 8]) == groups(pd.Series([8, 7, 7], X.columns[::-1])) == (7, 7, 8, 8, 8)
    for labels, message in ({"sise": 1}, "did you mean 'size'"), ([1, 2], "2 labels.*5 terms"):
        with pytest.raises(InputError, match=message):
            groups(labels)
    for labels in 5, [[0, 1], [2]], [0, np.nan]:
        with pytest.raises(InputError, match="a label for each term"):
            GroupLasso(0.1, labels)


@pytest.mark.parametrize("n", [120, 5])
def test_a_group_spans_all_the_targets(rng, n):
    X, y = draw("squared", rng, n)
    Y = np.c_[y, X[:, 0] + rng.random(n)]
    path = jaxreg.path(X, Y, penalty=GroupLasso(groups=GROUPS), lambdas=6)
    assert_array_equal(path.coef[..., 0] == 0, path.coef[..., 1] == 0)
    for lam, *params in zip(path.lambdas, path.coef, path.intercept, strict=True):
        assert group_error("squared", X, Y, params, lam, GROUPS) < 1e-9


@pytest.mark.parametrize(
    ("name", "loss"), [("huber", jaxreg.Huber()), ("negative binomial", jaxreg.NegativeBinomial())]
)
def test_a_scale_is_estimated_under_the_group_lasso(rng, name, loss):
    X, y = draw(name, rng)
    fit = jaxreg.fit(X, y, loss=loss, penalty=GroupLasso(0.05))
    right = jaxreg.fit(X, y, loss=loss, penalty=L1(0.05))
    assert_allclose(fit.loss.spread, right.loss.spread, rtol=1e-9)
    assert_allclose(fit.coef, right.coef, atol=1e-10)


def test_an_unpenalised_group_may_separate(rng):
    X, y = draw("poisson", rng)
    X[:, 5] = np.arange(120) < 4
    y[:4], factors = 0, np.array([1, 2, 1, 1, 1, 0])
    fit = jaxreg.fit(X, y, loss=jaxreg.Poisson(), penalty=GroupLasso(0.05, GROUPS, factors=factors))
    assert fit.summary().n_separated == 4
    assert group_error("poisson", X, y, fit.params, 0.05, GROUPS, factors=factors) < 1e-9


class OwnLasso(Penalty):
    def value(self, w):
        return self.lam * abs(w).sum()

    def prox(self, w, rate):
        return jnp.sign(w) * jnp.maximum(abs(w) - rate * self.lam, 0)


class OwnRidge(Penalty):
    def value(self, w):
        return self.lam * (w**2).sum() / 2

    def prox(self, w, rate):
        return w / (1 + rate * self.lam)


@dataclass(frozen=True)
class Box(Penalty):
    low: float = 0.1
    high: float = 0.5

    def value(self, w):
        return 0.0

    def prox(self, w, rate):
        return jnp.clip(w, self.low, self.high)


class OwnNorm(Penalty):
    def value(self, w):
        return self.lam * len(w) ** 0.5 * jnp.linalg.norm(w)

    def prox(self, w, rate):
        return w * jnp.maximum(1 - rate * self.lam * len(w) ** 0.5 / jnp.linalg.norm(w + 1e-99), 0)


class Fused(Penalty):
    """λ·|w₀ − w₁|, whose kink is not at zero."""

    def value(self, w):
        return self.lam * abs(w[0] - w[1])

    def prox(self, w, rate):
        pull = jnp.clip((w[0] - w[1]) / 2, -rate * self.lam, rate * self.lam)
        return w.at[0].add(-pull).at[1].add(pull)


class MinimaxConcave(Penalty):
    """Zhang's MCP with γ = 3. This prox holds only for rates below that."""

    def value(self, w):
        size = jnp.minimum(abs(w), 3 * self.lam)
        return (self.lam * size - size**2 / 6).sum()

    def prox(self, w, rate):
        shrunk = jnp.sign(w) * jnp.maximum(abs(w) - rate * self.lam, 0) / (1 - rate / 3)
        return jnp.where(abs(w) > 3 * self.lam, w, shrunk)


@pytest.mark.parametrize("name", ["squared", "huber", "softmax", "tweedie"])
@pytest.mark.parametrize(
    ("own", "built_in"),
    [(OwnLasso, L1), (OwnRidge, L2), (OwnNorm, lambda lam: GroupLasso(lam, [0] * 6))],
)
def test_a_penalty_of_ones_own_gives_what_the_built_in_one_does(rng, name, own, built_in):
    X, y = draw(name, rng)
    X = (X + 5) * [1e3, 1, 1e-2, 1, 30, 1]
    settings = {"loss": LOSSES[name][0], "weights": rng.uniform(0.5, 2, len(y))}
    fit, right = (jaxreg.fit(X, y, penalty=each(0.03), **settings) for each in (own, built_in))
    difference = (fit.coef - right.coef).T
    if name == "softmax":
        # Only the penalty sees what all the classes share, and it sees that in w's own units.
        assert_allclose(difference.mean(axis=0), 0, atol=1e-9)
        difference -= difference.mean(axis=0)
    assert_allclose(difference * X.std(axis=0), 0, atol=1e-9)
    assert_array_equal(fit.coef == 0, right.coef == 0)


@pytest.mark.parametrize(("own", "built_in"), [(OwnLasso, L1), (OwnRidge, L2)])
def test_paths_and_tuning_with_a_penalty_of_ones_own(rng, own, built_in):
    X, y = draw("logistic", rng)
    settings = {"loss": jaxreg.Logistic(), "lambdas": 7, "cv": 2, "scale": "zscore"}
    found, right = (jaxreg.tune(X, y, penalty=each(), **settings) for each in (own, built_in))
    assert_allclose(found.lambdas, right.lambdas, rtol=1e-10)
    assert_allclose(found.scores, right.scores, rtol=1e-9)
    assert_allclose(found.best.coef, right.best.coef, atol=1e-10)


def test_a_penalty_of_ones_own_on_very_many_columns(rng):
    X, y = draw("squared", rng, 40, 3000)
    found, right = (jaxreg.path(X, y, penalty=each(), lambdas=5) for each in (OwnLasso, L1))
    assert_allclose(found.coef, right.coef, atol=1e-9)


def test_a_constraint_of_ones_own(rng):
    X, y = draw("squared", rng)
    fit = jaxreg.fit(X, y, penalty=Box(), intercept=False)
    assert_allclose(fit.coef, lsq_linear(X, y, (0.1, 0.5), "bvls").x, atol=1e-12)


def test_a_kink_that_ties_two_coefficients(rng):
    X, y = draw("squared", rng)
    fit, tied = jaxreg.fit(X, y, penalty=Fused(9.0)), np.c_[X[:, 0] + X[:, 1], X[:, 2:]]
    assert_allclose(fit.coef, jaxreg.fit(tied, y).coef[[0, 0, 1, 2, 3, 4]], atol=1e-11)


@pytest.mark.parametrize("name", ["squared", "logistic"])
def test_a_penalty_that_is_not_convex_gets_a_stationary_point(rng, name):
    X, y = draw(name, rng, 400)
    X = X / 4
    w, b = jaxreg.fit(X, y, loss=LOSSES[name][0], penalty=MinimaxConcave(0.01)).params
    gradient = X.T @ LOSSES[name][2](None, X @ w + b, y) / len(y)
    slope = np.sign(w) * np.maximum(0.01 - abs(w) / 3, 0)
    assert np.where(w == 0, abs(gradient) - 0.01, abs(gradient + slope)).max() < 1e-12


@pytest.mark.parametrize("penalty", [GroupLasso(0.1, GROUPS), OwnLasso(0.1), Box(high=0.6)])
def test_the_pure_functions_and_gradient_descent(rng, x64, penalty):
    X, y = draw("squared", rng)
    right = jaxreg.fit(X, y, penalty=penalty)
    params, costs = jaxreg.train(Params(np.zeros(6), 0.0), X, y, 0.1, 3000, penalty=penalty)
    stepped = jaxreg.fit(X, y, penalty=penalty, solver=GradientDescent())
    for w in params.w, stepped.coef:
        assert_allclose(w, right.coef, atol=1e-8)
        assert_array_equal(w == 0, right.coef == 0)
    assert_allclose(costs[-1], jaxreg.cost(right.params, X, y, penalty=penalty), rtol=1e-12)
    assert jaxreg.check_gradient(Params(params.w + 1, 0.0), X, y, penalty=penalty).max_error < 1e-6


@pytest.mark.parametrize(
    ("name", "double"), [("squared", True), ("huber", False), ("softmax", True), ("gamma", False)]
)
def test_solve(rng, name, double):
    X, y = draw(name, rng)
    weights, loss = rng.uniform(0.5, 2, len(y)), LOSSES[name][0]
    for penalty in GroupLasso(0.05, GROUPS), OwnLasso(0.05):
        right = jaxreg.fit(X, y, loss=loss, penalty=penalty, weights=weights)
        with jax.enable_x64(double):
            found = jaxreg.solve(X, y, loss=loss, penalty=penalty, weights=weights)
        assert found.status == jaxreg.Status.SOLVED
        assert_array_equal(np.asarray(found.params.w) == 0, right.coef == 0)
        for own, exact in zip(found.params, right.params, strict=True):
            assert_allclose(own, exact, atol=1e-12 if double else 1e-4)


def test_solve_does_not_pass_off_columns_that_its_one_rate_cannot_serve(rng):
    X, y = draw("squared", rng)
    found = jaxreg.solve(X * [1e4, 1, 1, 1, 1, 1], y, penalty=GroupLasso(0.01, GROUPS))
    assert found.status == jaxreg.Status.NOT_CONVERGED


def test_the_derivatives_of_solve(rng, x64):
    X, y = draw("poisson", rng)

    def solution(X, lam):
        return jaxreg.solve(X, y, loss=jaxreg.Poisson(), penalty=GroupLasso(lam, GROUPS)).params

    assert not solution(X, 0.4).w.all()
    check_grads(jax.jit(solution), (X, 0.4), order=1, modes=["rev"], eps=1e-6)


def test_the_gradient_of_a_group_at_zero(rng):
    arguments = Params(np.zeros(6), 0.0), *draw("squared", rng)
    for function in jaxreg.gradient, jax.grad(jaxreg.cost):
        found = function(*arguments, penalty=GroupLasso(1.0, GROUPS))
        assert_allclose(found.w, jaxreg.gradient(*arguments).w, rtol=1e-5, equal_nan=False)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"prox": lambda self, w, rate: jnp.sign(w) * jnp.maximum(abs(w) - rate, 0)}, "not agree"),
        ({"value": lambda self, w: abs(w)}, "must give one number"),
        ({"prox": lambda self, w, rate: np.asarray(w)}, "jax.numpy"),
        ({"prox": lambda self, w, rate: w / jnp.linalg.norm(w)}, "NaN"),
    ],
)
def test_a_faulty_penalty_is_named(rng, methods, message):
    with pytest.raises(InputError, match=message):
        jaxreg.fit(*draw("squared", rng), penalty=type("Own", (OwnLasso,), methods)(0.1))


@pytest.mark.parametrize("parent", [Penalty, L1, GroupLasso])
@pytest.mark.parametrize("method", ["value", "prox", "shrink"])
def test_a_subclass_needs_both_methods(parent, method):
    penalty = type("Own", (parent,), {method: lambda self, w, rate=0: 0 * w})(0.1)
    with pytest.raises(InputError, match=f"has its own {method}, but needs both"):
        jaxreg.fit(np.arange(12.0), np.arange(12) % 2, penalty=penalty)


def test_a_subclass_of_a_built_in_penalty_is_not_fitted_as_its_parent(rng):
    X, y = draw("squared", rng)
    penalty = type("Own", (L2,), {"value": OwnLasso.value, "prox": OwnLasso.prox})(0.1)
    right = jaxreg.fit(X, y, penalty=L1(0.1))
    assert_allclose(jaxreg.fit(X, y, penalty=penalty).coef, right.coef, atol=1e-12)
    params = jaxreg.train(right.params, X, y, 0.1, 50, penalty=penalty)[0]
    assert_allclose(params.w, right.coef, atol=1e-5)


def test_what_the_proximal_solver_does_not_take(rng):
    X, y = draw("poisson", rng)
    with pytest.raises(InputError, match="needs a smooth loss"):
        jaxreg.fit(X, y, loss=jaxreg.Quantile(), penalty=GroupLasso(0.1))
    with pytest.raises(InputError, match="several targets only under squared loss"):
        jaxreg.fit(X, np.c_[y, y], loss=jaxreg.Poisson(), penalty=GroupLasso(0.1))


def test_a_penalty_with_a_constructor_of_its_own(rng):
    class Doubled(OwnLasso):
        def __init__(self, half):
            self.lam = 2 * half

    X, y = draw("squared", rng)
    right = jaxreg.fit(X, y, penalty=L1(0.2))
    assert_allclose(jaxreg.fit(X, y, penalty=Doubled(0.1)).coef, right.coef, atol=1e-12)
    costs = jax.vmap(lambda half: jaxreg.cost(right.params, X, y, penalty=Doubled(half)))
    assert_allclose(
        costs(jnp.array([0.1]))[0], jaxreg.cost(right.params, X, y, penalty=L1(0.2)), 1e-6
    )


def test_a_path_needs_a_penalty_that_uses_lam(rng):
    with pytest.raises(InputError, match=r"does not use self\.lam"):
        jaxreg.path(*draw("squared", rng), penalty=Box())
