import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import problem, textbook_descent

import jaxreg
from jaxreg import L2, Params

ZERO = Params(np.zeros(4), 0.0)


@pytest.mark.parametrize("optimizer", [5e-7, optax.sgd(5e-7)])
def test_three_houses(houses, x64, optimizer):
    (w, b), history = jaxreg.train(ZERO, *houses, optimizer, steps=1000)
    assert history.shape == (1001,)
    assert_allclose(history[np.array([0, 1, 1000])], [49518, 2529.46295, 686.703412], rtol=1e-8)
    assert_allclose(w, [0.20396569, 0.00374919, -0.0112487, -0.0658614], atol=1e-8)
    assert_allclose(b, -0.00223541, atol=1e-8)


def test_the_stable_rate_of_the_three_houses(houses, x64):
    assert jaxreg.train(ZERO, *houses, 8.37e-7, steps=5000)[1][-1] < 1e3
    assert jaxreg.train(ZERO, *houses, 1e-6, steps=100)[1][-1] > 1e20


@pytest.mark.parametrize("k", [None, 2])
@pytest.mark.parametrize("intercept", [True, False])
def test_equals_the_textbook_loop(rng, x64, k, intercept):
    X, y = problem(rng, k=k)
    weights = rng.random(len(y))
    w, b, costs = textbook_descent(X, y, 0.05, 30, 0.2, weights, intercept)
    start = Params(0 * w, 0 * b if intercept else None)
    params, history = jaxreg.train(start, X, y, 0.05, 30, penalty=L2(0.2), weights=weights)
    assert_allclose(params.w, w, rtol=1e-12)
    assert_allclose(history, costs, rtol=1e-12)


def test_one_feature_from_whole_numbers():
    (w, b), _ = jaxreg.train(Params(0, 0), [1, 2], [300, 500], 0.1, steps=3000)
    assert_allclose([w, b], [200, 100], rtol=1e-4)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(optax.cosine_decay_schedule(0.2, 600)),
        optax.sgd(0.05, momentum=0.9, nesterov=True),
        optax.lbfgs(),
        optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1)),
    ],
)
@pytest.mark.parametrize("double", [False, True])
def test_any_optax_optimiser_reaches_the_minimum(rng, optimizer, double):
    X, y = problem(rng)
    with jax.enable_x64(double):
        params, _ = jaxreg.train(ZERO, X, y, optimizer, steps=600)
    assert_allclose(params.w, jaxreg.fit(X, y).coef, atol=2e-3)


def test_is_one_scan(rng):
    program = jax.make_jaxpr(lambda X, y: jaxreg.train(ZERO, X, y, 0.1, 50))(*problem(rng))
    assert str(program).count(" scan[") == 1


def test_vmap_and_grad_over_the_rate(rng, x64):
    X, y = problem(rng)

    def last(rate):
        return jaxreg.train(ZERO, X, y, rate, steps=20)[1][-1]

    low, high = jax.vmap(last)(np.array([0.05 - 1e-6, 0.05 + 1e-6]))
    assert_allclose(jax.grad(last)(0.05), (high - low) / 2e-6, rtol=1e-6)


def test_a_new_rate_or_lambda_compiles_nothing(rng, compilations):
    X, y = problem(rng)
    jaxreg.train(ZERO, X, y, 0.1, 17, penalty=L2(0.1))
    before = len(compilations)
    jaxreg.train(ZERO, X, y, 0.2, 17, penalty=L2(0.3))
    assert len(compilations) == before > 0


def test_minibatches_are_seeded_and_converge(rng, x64):
    X, y = problem(rng, n=203)
    weights = rng.integers(0, 3, len(y))
    optimizer = optax.sgd(optax.cosine_decay_schedule(0.05, 3000))

    def run(seed):
        key = jax.random.key(seed)
        return jaxreg.train(ZERO, X, y, optimizer, 3000, batch_size=4, key=key, weights=weights)

    params, history = run(1)
    assert_array_equal(run(1)[1], history)
    assert not np.array_equal(run(2)[1], history)
    assert_allclose(params.w, jaxreg.fit(X, y, weights=weights).coef, atol=0.02)
    assert_allclose(history[0], jaxreg.cost(ZERO, X, y, weights=weights))
    assert_allclose(history[-1], jaxreg.cost(params, X, y, weights=weights))


def test_an_epoch_visits_every_row_once_in_a_new_order(x64):
    y = np.arange(12.0)
    _, history = jaxreg.train(Params(0.0, 0.0), y, y, 0.0, steps=36, batch_size=1)
    second, third = np.sqrt(2 * np.asarray(history[12:36])).reshape(2, 12)
    assert sorted(second) == sorted(third) == list(y)
    assert list(second) != list(third)


def test_a_batch_of_every_row_is_full_batch(rng):
    X, y = problem(rng)
    whole = jaxreg.train(ZERO, X, y, 0.1, 5)[1]
    assert_array_equal(jaxreg.train(ZERO, X, y, 0.1, 5, batch_size=500)[1], whole)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": 0.1, "steps": -1}, "steps"),
        ({"optimizer": 0.1, "batch_size": 0}, "batch_size"),
        ({"optimizer": optax.adam}, "built optimiser"),
        ({"optimizer": np.ones(4)}, "scalar"),
    ],
)
def test_bad_settings(houses, arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.train(ZERO, *houses, **arguments)
