import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from reference import problem, textbook_descent, with_condition

import jaxreg
from jaxreg import L2, ConvergenceError, GradientDescent, Params


def test_three_houses(houses):
    fit = jaxreg.fit(*houses, solver=GradientDescent(5e-7, steps=1000))
    assert_allclose(fit.history[[1, 1000]], [2529.46295, 686.703412], rtol=1e-8)
    assert_allclose(fit.coef, [0.20396569, 0.00374919, -0.0112487, -0.0658614], atol=1e-8)
    assert_allclose(fit.intercept, -0.00223541, atol=1e-8)
    assert not fit.converged


@pytest.mark.parametrize("steps", [None, 10, 5000])
def test_divergence_names_the_stable_rate(houses, steps):
    with pytest.raises(ConvergenceError, match=r"diverged.*8\.38e-07"):
        jaxreg.fit(*houses, solver=GradientDescent(1e-6, steps))


def test_an_unfinished_run_is_an_error(houses, rng):
    with pytest.raises(ConvergenceError, match="not converged"):
        jaxreg.fit(*houses, solver=GradientDescent(5e-7))
    X = with_condition(rng, 50, 2, 1e6)
    with pytest.raises(ConvergenceError, match="not converged"):
        jaxreg.fit(X, X @ [1, -3], solver=GradientDescent())


def test_a_direction_too_flat_to_follow_is_not_convergence(rng):
    x, u = rng.standard_normal((2, 40))
    X, y = np.column_stack([x, x + 1e-9 * u]), x + u
    with pytest.raises(ConvergenceError, match="stalled"):
        jaxreg.fit(X, y, solver=GradientDescent())
    assert not jaxreg.fit(X, y, solver=GradientDescent(0.3, steps=1000)).converged


def test_overshoot_is_told_from_divergence(rng):
    X, y = problem(rng)
    assert not jaxreg.fit(
        X * 1e4, y, solver=GradientDescent(optimizer=optax.adam(1.0), steps=5)
    ).converged
    near = jaxreg.fit(X, y + 1e6).params
    for solver in (
        GradientDescent(optimizer=optax.sgd(5.0), steps=30),
        GradientDescent(3.0, steps=5, init=Params(near.w + 0.01, near.b)),
    ):
        with pytest.raises(ConvergenceError, match="diverged"):
            jaxreg.fit(X, y + 1e6, solver=solver)


def test_the_default_fits_the_three_houses(houses):
    fit = jaxreg.fit(*houses, solver=GradientDescent())
    assert_allclose(fit.predict(houses[0]), houses[1], rtol=1e-9)


@pytest.mark.parametrize(
    ("n", "d", "k"), [(300, 4, None), (300, 4, 3), (300, 4, 20), (9, 30, None)]
)
@pytest.mark.parametrize("intercept", [True, False])
def test_steps_on_the_summary_are_the_steps_on_the_rows(rng, n, d, k, intercept):
    X, y = problem(rng, n, d, k)
    X[:, 1], X[:, 2] = X[:, 0], 0.3
    weights, solver = rng.random(n), GradientDescent(0.02, steps=60)
    fit = jaxreg.fit(X, y, weights=weights, penalty=L2(0.1), intercept=intercept, solver=solver)
    w, b, costs = textbook_descent(X, y, 0.02, 60, 0.1, weights, intercept)
    assert_allclose(fit.coef, w, atol=1e-12)
    assert_allclose(fit.intercept, b, atol=1e-12)
    assert_allclose(fit.history, costs, rtol=1e-11)


@pytest.mark.parametrize("k", [None, 2])
def test_the_cost_stays_right_near_a_perfect_fit(rng, k):
    X, y = problem(rng, n=500, k=k, noise=1e-9)
    fit = jaxreg.fit(X, y, solver=GradientDescent(0.2, steps=2000))
    assert_allclose(fit.history, textbook_descent(X, y, 0.2, 2000)[2], rtol=1e-5)
    assert fit.history[-1] < 1e-17
    assert fit.converged


@pytest.mark.parametrize("lam", [0, 0.5])
@pytest.mark.parametrize("intercept", [True, False])
def test_the_default_reaches_the_exact_fit_in_any_units(rng, lam, intercept):
    X, y = problem(rng)
    X = np.column_stack(
        [X * [1e6, 1, 1e-6, 1] + [0, 1e9 * intercept, 0, 0], 0 * y + 0.1 * intercept]
    )
    options = {"penalty": L2(lam), "intercept": intercept}
    fit = jaxreg.fit(X, y, solver=GradientDescent(), **options)
    assert fit.converged
    assert_allclose(fit.coef, jaxreg.fit(X, y, **options).coef, rtol=1e-7, atol=1e-20)


def test_a_constant_target(rng):
    fit = jaxreg.fit(problem(rng)[0], np.full(50, 2.5), solver=GradientDescent(0.1))
    assert_allclose([*fit.coef, fit.intercept], [0, 0, 0, 0, 2.5], atol=1e-7)


@pytest.mark.parametrize("batch_size", [None, 8])
def test_optimisers_minibatches_and_init_follow_train(rng, x64, batch_size):
    X, y = problem(rng)
    start = Params(np.ones(4), -1.0)
    params, history = jaxreg.train(start, X, y, optax.adam(0.1), 40, batch_size=batch_size)
    for choice in ({"optimizer": optax.adam(0.1)}, {"optimizer": optax.adam, "learning_rate": 0.1}):
        solver = GradientDescent(steps=40, batch_size=batch_size, init=start, **choice)
        fit = jaxreg.fit(X, y, solver=solver)
        assert_allclose([*fit.coef, fit.intercept], [*params.w, params.b], rtol=1e-9)
        assert_allclose(fit.history, history, rtol=1e-9)


def test_a_run_until_convergence_is_one_unbroken_run(rng):
    X, y = problem(rng)
    optimizer = optax.sgd(0.001, momentum=0.9)
    fit = jaxreg.fit(X, y, solver=GradientDescent(optimizer=optimizer))
    steps = len(fit.history) - 1
    unbroken = jaxreg.fit(X, y, solver=GradientDescent(optimizer=optimizer, steps=steps))
    assert steps > 1000
    assert_allclose(fit.history, unbroken.history, rtol=1e-12)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rate": -0.1}, "learning_rate"),
        ({"learning_rate": "0.1"}, "learning_rate"),
        ({"steps": 2.5}, "steps"),
        ({"batch_size": 4}, "batch_size needs"),
        ({"optimizer": optax.adam}, "either"),
        ({"optimizer": optax.adam(0.1), "learning_rate": 0.1}, "either"),
        ({"init": Params(np.ones(3), 0.0)}, "init has w of shape"),
    ],
)
def test_bad_settings(houses, settings, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(*houses, solver=GradientDescent(**settings))


@pytest.mark.parametrize(
    "optimizer",
    [optax.adamw(0.05, weight_decay=0.1, mask=jaxreg.Params(True, False)), optax.lamb(0.05)],
    ids=["mask", "norm of each part"],
)
def test_an_optimiser_sees_w_and_b_as_in_train(rng, x64, optimizer):
    X = rng.standard_normal((100, 2))
    y = X @ [1, -2] + 5
    expected, _ = jaxreg.train(jaxreg.Params(np.zeros(2), 0.0), X, y, optimizer, 60)
    first = jaxreg.fit(X, y, solver=jaxreg.GradientDescent(optimizer=optimizer, steps=30))
    found = jaxreg.fit(X, y, solver=jaxreg.GradientDescent(steps=30, init=first))
    assert_allclose(np.append(*found.params), np.append(*expected), rtol=1e-7)
