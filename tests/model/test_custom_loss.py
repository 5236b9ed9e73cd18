"""A user's own function as a loss."""

import jax
import jax.numpy as jnp
import optax
import pytest
from numpy.testing import assert_allclose
from optimality import draw, separated

import jaxreg
from jaxreg import GradientDescent, Huber, Logistic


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
