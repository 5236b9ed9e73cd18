"""The losses' formulas, and the input that they refuse."""

from dataclasses import dataclass

import jax
import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from optimality import draw

import jaxreg
from jaxreg import L1, Huber, Logistic, Params, Poisson, Quantile, Softmax
from jaxreg.backend import register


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
        (Logistic(), ["a"] * 4, "only one class, 'a'"),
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
