from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import problem

import jaxreg
from jaxreg import L2, Params
from jaxreg.backend import register

NEAR_MINIMUM = Params(
    np.array([0.39133535, 18.75376741, -53.36032453, -26.42131618]), 785.1811367994083
)


def test_three_houses(houses, x64):
    assert_allclose(jaxreg.cost(NEAR_MINIMUM, *houses), 1.55789e-12, rtol=1e-5)
    dw, db = jaxreg.gradient(NEAR_MINIMUM, *houses)
    assert_allclose(db, -1.67393e-6, rtol=1e-5)
    assert_allclose(dw, [-2.72624e-3, -6.27197e-6, -2.21746e-6, -6.92403e-5], rtol=1e-5)


@pytest.mark.parametrize(
    ("w", "b", "X", "expected"),
    [
        (2.0, 1.0, [1.0, 2.0, 3.0], [3, 5, 7]),
        (2, 1, [[1], [2]], [3, 5]),
        (2.0, 1.0, 4.0, 9),
        ([2.0], 1.0, [1.0, 2.0], [3, 5]),
        ([1.0, 2.0], 1.0, [3.0, 4.0], 12),
        ([1.0, 2.0], None, [[3.0, 4.0]], [11]),
        ([[1.0, 0.0], [2.0, 1.0]], [0.0, 10.0], [[3.0, 4.0]], [[11, 14]]),
    ],
)
def test_shapes(w, b, X, expected):
    params = Params(w, b)
    assert jaxreg.predict(params, X).tolist() == expected
    y = np.array(expected) + 2.0
    assert jaxreg.cost(params, X, y) == 2 * (np.shape(w)[1] if np.ndim(w) == 2 else 1)
    assert jaxreg.gradient(params, X, y).w.shape == np.shape(w)
    assert jaxreg.check_gradient(params, X, y).max_error < 1e-8


@pytest.mark.parametrize("function", [jaxreg.cost, jaxreg.gradient])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.ones((5, 1))}, r"y has shape \(5, 1\)"),
        ({"y": np.ones(1)}, r"y has shape \(1,\)"),
        ({"weights": np.ones((5, 1))}, "weights has shape"),
        ({"offset": np.ones((5, 1))}, "offset has shape"),
        ({"X": np.ones((5, 3))}, "X has shape"),
        ({"params": Params(np.ones(2), np.ones(5))}, "b has shape"),
        ({"X": np.ones((0, 2)), "y": np.ones(0)}, "no rows"),
    ],
)
def test_nothing_broadcasts(function, change, message):
    arguments = {"params": Params(np.ones(2), 0.0), "X": np.ones((5, 2)), "y": np.ones(5)}
    with pytest.raises(ValueError, match=message):
        function(**arguments | change)


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("k", [None, 3])
@pytest.mark.parametrize("n", [20, 200])
def test_formula_equals_autodiff(rng, double, k, n):
    X, y = problem(rng, n=n, k=k)
    params = Params(rng.standard_normal((4, *y.shape[1:])), rng.standard_normal(y.shape[1:]))
    options = {"penalty": L2(0.3), "weights": rng.uniform(0, 2, n), "offset": rng.random(y.shape)}
    residual = X @ params.w + params.b + options["offset"] - y
    losses = (residual**2).reshape(n, -1).sum(axis=1) / 2
    expected = np.average(losses, weights=options["weights"]) + 0.15 * (params.w**2).sum()
    tolerance = 1e-12 if double else 1e-4
    with (
        jax.enable_x64(double),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        value, autodiff = jax.value_and_grad(jaxreg.cost)(params, X, y, **options)
        analytic = jaxreg.gradient(params, X, y, **options)
    assert value.dtype == (np.float64 if double else np.float32)
    assert_allclose(value, expected, rtol=tolerance)
    for left, right in zip(analytic, autodiff, strict=True):
        assert_allclose(left, right, rtol=tolerance)


def test_a_large_x_is_summed_in_blocks(rng, x64):
    X, y = problem(rng, n=70_001, d=64)
    params, weights = Params(np.ones(64), 0.5), rng.random(len(y))
    error = weights * (X @ params.w + params.b - y) / weights.sum()
    dw, db = jaxreg.gradient(params, X, y, weights=weights)
    assert_allclose(dw, error @ X, rtol=1e-11)
    assert_allclose(db, error.sum(), rtol=1e-11)
    by_y = jax.grad(lambda y: jaxreg.gradient(params, X, y, weights=weights).b)(y)
    assert_allclose(by_y, -weights / weights.sum(), rtol=1e-11)


def test_vmap_over_parameters_and_lambda(rng, x64):
    X, y = problem(rng)
    ws, lams = rng.standard_normal((3, 4)), np.array([0.0, 0.1, 2.0])

    def both(w, lam):
        arguments = Params(w, 0.0), X, y
        return jaxreg.cost(*arguments, penalty=L2(lam)), jaxreg.gradient(
            *arguments, penalty=L2(lam)
        )

    costs, slopes = jax.vmap(both)(ws, lams)
    assert_allclose(costs[2], both(ws[2], 2.0)[0])
    assert_allclose(slopes.w[1], both(ws[1], 0.1)[1].w)


def test_gradient_is_finite_at_zero():
    slope = jax.grad(jaxreg.cost)(Params(0.0, 0.0), np.ones(3), np.zeros(3), penalty=L2(1.0))
    assert slope == (0, 0)


@pytest.mark.parametrize("wild", [1e6, 1e30, np.inf, np.nan])
def test_rows_of_weight_zero_are_absent(wild):
    params, x, y = Params(1.0, 0.0), np.array([1.0, 2.0, 3.0]), np.array([2.0, 2.0, wild])
    weights = np.array([1.0, 1.0, 0.0])
    assert_allclose(jaxreg.cost(params, x, y, weights=weights), 0.25, rtol=1e-6)
    assert_allclose(jax.grad(jaxreg.cost)(params, x, y, weights=weights), [-0.5, -0.5], rtol=1e-6)


@register
@dataclass(frozen=True)
class WrongLoss(jaxreg.Squared):
    factor: float

    def derivative(self, prediction, y):
        return self.factor * (prediction - y)


@register
@dataclass(frozen=True)
class WrongPenalty(L2):
    def gradient(self, w):
        return 2 * self.lam * w


@register
@dataclass(frozen=True)
class FoolsAutodiff(jaxreg.Squared):
    def value(self, prediction, y):
        return super().value(prediction, y) + jax.lax.stop_gradient(jnp.sin(prediction))


def test_gradient_uses_the_formula_and_not_autodiff(rng):
    arguments = Params(np.ones(4), 0.0), *problem(rng)
    assert_allclose(
        jaxreg.gradient(*arguments, loss=WrongLoss(2.0)).w, 2 * jaxreg.gradient(*arguments).w, 1e-6
    )


@pytest.mark.parametrize("unit", [1e-8, 1.0, 1e8])
@pytest.mark.parametrize("d", [4, 300])
def test_check_gradient_tells_right_from_wrong_in_any_units(rng, unit, d):
    X, y = problem(rng, d=d)
    arguments = Params(np.ones(d) / unit, 0.5), X * unit, y
    assert jaxreg.check_gradient(*arguments, penalty=L2(unit**2)).max_error < 1e-8
    assert jaxreg.check_gradient(*arguments, loss=WrongLoss(2.0)).max_error > 0.5
    assert jaxreg.check_gradient(*arguments, loss=WrongLoss(1.001)).max_error > 5e-4
    assert jaxreg.check_gradient(*arguments, penalty=WrongPenalty(unit**2)).max_error > 0.01


def test_finite_differences_are_a_check_of_their_own(rng):
    check = jaxreg.check_gradient(Params(np.ones(4), 0.0), *problem(rng), loss=FoolsAutodiff())
    assert check.autodiff_error < 1e-10
    assert check.max_error == check.finite_difference_error > 1e-3


def test_check_gradient_passes_at_a_minimum(houses, rng):
    assert jaxreg.check_gradient(NEAR_MINIMUM, *houses).max_error < 1e-7
    X, y = problem(rng)
    assert jaxreg.check_gradient(jaxreg.fit(X, y).params, X, y).max_error < 1e-7


def test_check_gradient_names_bad_input(houses):
    with pytest.raises(ValueError, match="y holds NaN at row 1"):
        jaxreg.check_gradient(NEAR_MINIMUM, houses[0], [1, np.nan, 2])
