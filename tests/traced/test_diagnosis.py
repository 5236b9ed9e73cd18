"""Gradient descent that explains itself, resumes and can be stopped; and the sweep of rates."""

import pickle
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from optimality import draw
from reference import problem, textbook_descent, with_condition

import jaxreg
from jaxreg import L1, L2, ConvergenceError, GradientDescent, progress
from jaxreg.backend import register
from jaxreg.traced import descent_run


def descend(X, y, *arguments, loss=None, **settings):
    return jaxreg.fit(
        X, y, loss=loss or jaxreg.Squared(), solver=GradientDescent(*arguments, **settings)
    )


def test_the_three_houses_are_a_scaling_problem(houses):
    diagnosis = descend(*houses, 5e-7, 1000).diagnosis
    assert diagnosis.verdict == "crawling"
    assert "scale='zscore'" in diagnosis
    assert_allclose(diagnosis.stable_rate, 8.3771e-7, rtol=1e-4)
    for scale in ("max", "mean", "zscore"):
        fit = jaxreg.fit(*houses, scale=scale, solver=GradientDescent(0.3))
        assert fit.diagnosis.verdict == "converged"


@pytest.mark.parametrize(("n", "d"), [(50, 4), (6, 9), (20, 100)])
@pytest.mark.parametrize("intercept", [True, False])
def test_the_figures_are_the_hessians(rng, n, d, intercept):
    X, y = problem(rng, n, d)
    X[:, 0] *= 1e3
    weights, Z = rng.random(n), np.c_[np.ones((n, int(intercept))), X]
    values = np.linalg.svd(Z * np.sqrt(weights / weights.sum())[:, None], compute_uv=False) ** 2
    solver = GradientDescent(1 / values[0], 3)
    found = jaxreg.fit(X, y, weights=weights, intercept=intercept, solver=solver).diagnosis
    assert_allclose([found.smoothness, found.stable_rate], [values[0], 2 / values[0]], rtol=1e-9)
    assert_allclose(found.condition_number, values[0] / values[-1], rtol=1e-6)


def test_the_figures_with_a_ridge_a_bounded_loss_and_no_rate(rng):
    X, y = draw("logistic", rng)
    Z = np.c_[np.ones(len(y)), X]
    values = np.linalg.eigvalsh(Z.T @ Z / len(y) / 4 + np.diag([0] + 6 * [0.5]))
    found = jaxreg.fit(
        X, y, loss=jaxreg.Logistic(), penalty=L2(0.5), solver=GradientDescent(0.1, 2)
    )
    figures = found.diagnosis.smoothness, found.diagnosis.condition_number
    assert_allclose(figures, [values[-1], values[-1] / values[0]])
    assert_allclose(descend(X, y).diagnosis.smoothness, np.linalg.eigvalsh(np.corrcoef(X.T))[-1])
    assert jaxreg.fit(X, y).diagnosis.verdict == "converged"


def test_each_verdict(rng):
    X = rng.standard_normal((200, 3))
    y = X @ [1, 2, 3] + rng.standard_normal(200)
    limit = descend(X, y, 0.1, 1).diagnosis.stable_rate
    cases = [
        (descend(X, y, 0.5 * limit, 200), "converged", "Converged"),
        (descend(X, y, 0.001 * limit, 50), "falling", "raise it"),
        (descend(X, y, 0.3 * limit, 3), "falling", "more steps"),
        (descend(X, y, 0.995 * limit, 50), "oscillating", "Lower the rate"),
        (descend(X, y, steps=60, optimizer=optax.sgd(0.5, momentum=0.99)), "oscillating", "Lower"),
        (descend(X, y, 0.2, 500, batch_size=5), "oscillating", "batch_size"),
        (descend(X, y, 0.002, 500, batch_size=20), "falling", "still falling"),
        (descend(X + 100, y, 1e-5, 500), "crawling", "far from zero"),
        (descend(with_condition(rng, 200, 3, 300), y, steps=100), "falling", "correlated"),
    ]
    assert [(fit.diagnosis.verdict, words in fit.diagnosis) for fit, _, words in cases] == [
        (verdict, True) for _, verdict, _ in cases
    ]


@pytest.mark.parametrize("name", ["logistic", "poisson", "huber"])
def test_any_loss_that_diverges_names_the_stable_rate(rng, name):
    loss = {"logistic": jaxreg.Logistic(), "poisson": jaxreg.Poisson(), "huber": jaxreg.Huber(1.0)}[
        name
    ]
    X, y = draw(name, rng)
    with pytest.raises(ConvergenceError, match=r"diverged.*too high.*below 2/β = \d"):
        descend(X, y, 100.0, 100, loss=loss)


@register
@dataclass(frozen=True)
class WrongSlope(jaxreg.Squared):
    factor: float

    def derivative(self, prediction, y):
        return self.factor * (prediction - y)


def test_a_wrong_gradient_is_told_from_a_high_rate(rng):
    X, y = problem(rng)
    with pytest.raises(ConvergenceError, match="gradient is wrong"):
        descend(X, y, 0.01, 50, loss=WrongSlope(-1.0))
    with pytest.raises(ConvergenceError, match="gradient is wrong"):
        descend(X, y, loss=WrongSlope(3.0))
    with pytest.raises(ConvergenceError, match="rate is too high"):
        descend(X, y, 5.0, 50, loss=WrongSlope(1.0))
    assert descend(X, y, 0.01, 50, loss=WrongSlope(2.0)).diagnosis.verdict == "wrong gradient"
    assert descend(X, y, 0.01, 50, loss=WrongSlope(1.0)).diagnosis.verdict == "falling"

    def leaky(prediction, y):
        return (prediction - y) ** 2 + 5 * (prediction - jax.lax.stop_gradient(prediction))

    def kinked(prediction, y):
        return jnp.abs(prediction - y)

    assert descend(X, y, 0.01, 50, loss=leaky).diagnosis.verdict == "wrong gradient"
    assert descend(X, y, 0.05, 500, loss=kinked).diagnosis.verdict == "oscillating"


OPTIMISERS = {
    "automatic": {},
    "plain": {"learning_rate": 0.01},
    "momentum": {"optimizer": optax.sgd(0.01, momentum=0.9)},
    "adam": {"optimizer": optax.adam, "learning_rate": 0.01},
    "schedule": {"optimizer": optax.sgd(optax.cosine_decay_schedule(0.05, 30))},
    "minibatches": {"optimizer": optax.adam(0.01), "batch_size": 7},
    "lbfgs": {"optimizer": optax.lbfgs()},
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_resumed_run_is_an_unbroken_one(rng, name):
    X, y = problem(rng)
    first, whole = (descend(X, y, steps=steps, **OPTIMISERS[name]) for steps in (5, 10))
    for settings in ({}, OPTIMISERS[name]):
        resumed = descend(X, y, steps=5, init=first, **settings)
        assert_allclose(resumed.coef, whole.coef, rtol=1e-12)
        assert_allclose(resumed.history[1:], whole.history[6:], rtol=1e-12)


def test_resuming_with_another_optimiser_or_after_pickling(rng):
    X, y = problem(rng)
    first = descend(X, y, steps=5, optimizer=optax.adam(0.1))
    momentum = optax.sgd(0.01, momentum=0.9)
    switched, fresh = (
        descend(X, y, steps=5, optimizer=momentum, init=i) for i in (first, first.params)
    )
    assert_allclose(switched.coef, fresh.coef)
    loaded = pickle.loads(pickle.dumps(first))
    assert loaded.diagnosis == first.diagnosis
    with pytest.raises(ValueError, match="give it again"):
        GradientDescent(init=loaded)
    again = descend(X, y, steps=5, optimizer=optax.adam(0.1), init=loaded)
    assert_allclose(again.coef, descend(X, y, steps=5, init=first).coef, rtol=1e-12)
    assert descend(X, y, 0.01, 0, init=jaxreg.fit(X, y)).converged


def test_lbfgs_converges(rng):
    for name, loss in (("squared", jaxreg.Squared()), ("logistic", jaxreg.Logistic())):
        X, y = draw(name, rng)
        fit = descend(X, y, optimizer=OPTIMISERS["lbfgs"]["optimizer"], loss=loss)
        assert_allclose(fit.coef, jaxreg.fit(X, y, loss=loss).coef, atol=1e-7)


@pytest.mark.parametrize("name", ["plain", "minibatches"])
def test_chunks_change_nothing(rng, monkeypatch, name):
    X, y = problem(rng)
    whole = descend(X, y, steps=23, keep_path=True, **OPTIMISERS[name])
    monkeypatch.setattr(descent_run, "_scan_length", lambda *_: 5)
    chunked = descend(X, y, steps=23, keep_path=True, **OPTIMISERS[name])
    assert_allclose(chunked.history, whole.history, rtol=1e-12)
    assert_allclose(chunked.path.w, whole.path.w, rtol=1e-12)


def test_the_path_holds_every_step(rng):
    X, y = problem(rng)
    path = descend(X, y, 0.05, 9, keep_path=True).path
    assert (path.w.shape, path.b.shape) == ((10, 4), (10,))
    w, b, _ = textbook_descent(X, y, 0.05, 4)
    assert_allclose([*path.w[4], path.b[4]], [*w, b])
    assert descend(X, y, 0.05, 9).path is None


def test_ctrl_c_stops_a_run_that_can_then_resume(rng, monkeypatch):
    X, y = problem(rng)
    whole = descend(X, y, steps=20, **OPTIMISERS["adam"])

    def press(bar, total, done, cost):
        if done == 10:
            raise KeyboardInterrupt

    monkeypatch.setattr(descent_run, "_scan_length", lambda *_: 5)
    monkeypatch.setattr(descent_run, "_show_progress", press)
    with pytest.raises(KeyboardInterrupt) as stop:
        descend(X, y, steps=10**6, **OPTIMISERS["adam"])
    assert len(stop.value.fit.history) == 11
    assert_allclose(descend(X, y, steps=10, init=stop.value.fit).coef, whole.coef, rtol=1e-12)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_in_a_terminal(rng, monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(descent_run, "_scan_length", lambda *_: 5)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    descend(*problem(rng), 0.01, 20)
    shown = capsys.readouterr()
    assert ("gradient descent" in shown.err, shown.out) == (is_terminal, "")


def test_a_sweep_is_each_rates_own_run(rng, compilations):
    X, y = problem(rng)
    found = jaxreg.sweep(X, y, steps=20, penalty=L2(0.1))
    for rate, history in zip(found.rates, found.histories, strict=True):
        assert_allclose(history, textbook_descent(X, y, rate, 20, 0.1)[2], rtol=1e-9)
    assert (found.is_stable == (found.rates < found.stable_rate)).all()
    assert found.best_rate == found.rates[found.histories[:, -1].argmin()]
    compilations.clear()
    jaxreg.sweep(X * 2, y, found.rates / 9, steps=20)
    assert not compilations


def test_a_sweep_prefers_the_run_that_arrives_first(rng):
    X, y = problem(rng)
    found = jaxreg.sweep(X, y, [1.0, 0.05, 0.6, 50], steps=5000, scale="zscore")
    steps = [np.argmax(history < history[-1] * (1 + 1e-9)) for history in found.histories[:3]]
    assert found.best_rate == found.rates[np.argmin(steps)]
    assert found.histories[3, -1] == np.inf


def test_a_sweep_of_other_losses_and_optimisers(rng, houses):
    X, y = draw("logistic", rng)
    for settings, optimizer in (({"penalty": L1(0.01)}, None), ({}, optax.adam)):
        settings["loss"] = jaxreg.Logistic()
        found = jaxreg.sweep(X, y, steps=30, optimizer=optimizer, **settings)
        fit = jaxreg.fit(X, y, solver=GradientDescent(found.best_rate, 30, optimizer), **settings)
        assert_allclose(fit.history[-1], found.histories[:, -1].min())
    with pytest.raises(ConvergenceError, match=r"8\.38e-07"):
        jaxreg.sweep(*houses, [1e-6, 1e-3])
    with pytest.raises(ValueError, match="positive numbers"):
        jaxreg.sweep(*houses, [0.1, 0])


def test_the_stable_rate_of_counts_is_stable(rng):
    X, y = draw("poisson", rng)
    settings = {"loss": jaxreg.Poisson(), "scale": "zscore"}
    found = jaxreg.sweep(X, 1000 * y, **settings)
    assert found.is_stable[found.rates < found.stable_rate].all()
    with pytest.raises(ConvergenceError, match=f"below 2/β = {found.stable_rate:.2e}"):
        jaxreg.fit(X, 1000 * y, solver=GradientDescent(0.01, 100), **settings)


def test_optimisers_and_minibatches_that_blow_up_have_diverged(rng):
    X, y = problem(rng, 400)
    rate = 1.15 * descend(X, y, 0.1, 1).diagnosis.stable_rate
    for settings in ({"optimizer": optax.sgd}, {"batch_size": 200}):
        with pytest.raises(ConvergenceError, match="diverged"):
            descend(X, y, rate, 24, **settings)
    assert jaxreg.sweep(X, y, [rate / 2, rate], 8, optimizer=optax.sgd).is_stable.tolist() == [1, 0]


def test_advice_points_the_right_way(rng):
    X, y = draw("logistic", rng)
    loss = jaxreg.Logistic()
    rate = 1.1 * descend(X, y, 0.1, 1, loss=loss).diagnosis.stable_rate
    assert descend(X, y, rate, 30, loss=loss).diagnosis.verdict == "falling"
    assert "raise it" in descend(X, y, 1e-5, 200, batch_size=8).diagnosis
    decayed = optax.sgd(optax.linear_schedule(0.01, 0, 20))
    assert "schedule has decayed" in descend(X, y, steps=100, optimizer=decayed).diagnosis


def test_resuming_on_other_columns_is_refused(rng):
    X, y = problem(rng)
    table = pd.DataFrame(X, columns=list("abcd"))
    with pytest.raises(ValueError, match="init was fitted on the columns"):
        descend(table[list("dcba")], y, steps=5, init=descend(table, y, 0.1, 5))
