"""The shared suite: every loss with every penalty, through every solver, in both precisions."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from optimality import LAMBDA, LOSSES, PENALTIES, SMOOTH, draw, penalties, violations

import jaxreg
from jaxreg import L1, L2, ElasticNet, GradientDescent, Params, Status

SLOW = pytest.mark.slow
TOLERANCE = 1e-8 * LAMBDA
SINGLE = 1e-3 * LAMBDA  # a few dozen roundings of float32
# A compiled case takes seconds. These losses between them take every route through the compiled
# solvers, so they get every case, and the other families one or two.
ALL_ROUTES = ["squared", "huber", "logistic", "softmax", "poisson", "custom"]


def options(name, rng, y, is_full):
    """Either none of the options, or weights, an offset and no intercept."""
    if not is_full:
        return {}
    offset = 0.3 * rng.standard_normal((len(y), 3) if name == "softmax" else len(y))
    return {"weights": rng.uniform(0.1, 2, len(y)), "offset": offset, "intercept": False}


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_fit(rng, name, penalty, dtype):
    X, y = draw(name, rng)
    X, penalty = X.astype(dtype), penalties(6)[penalty]
    for is_full in (False, True):
        settings = options(name, rng, y, is_full)
        fit = jaxreg.fit(X, y, loss=LOSSES[name][0], penalty=penalty, **settings)
        errors = violations(name, X.astype(float), y, fit.params, penalty, **settings)
        assert errors.max() < TOLERANCE


@pytest.mark.parametrize(
    "penalty", [name for name in PENALTIES if name not in ("none", "positive")]
)
@pytest.mark.parametrize("name", LOSSES)
def test_fit_with_more_columns_than_rows(rng, name, penalty):
    (X, y), penalty = draw(name, rng, 25, 400), penalties(400)[penalty]
    fit = jaxreg.fit(X, y, loss=LOSSES[name][0], penalty=penalty)
    assert violations(name, X, y, fit.params, penalty).max() < TOLERANCE


@pytest.mark.parametrize("penalty", ["none", "l1 factors"])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.slow
def test_fit_on_many_rows(rng, name, penalty):
    (X, y), penalty = draw(name, rng, 200_000), penalties(6)[penalty]
    for settings in ({}, options(name, rng, y, is_full=True)):
        fit = jaxreg.fit(X, y, loss=LOSSES[name][0], penalty=penalty, **settings)
        assert violations(name, X, y, fit.params, penalty, **settings).max() < TOLERANCE


@pytest.mark.parametrize("penalty", ["l2", "l1", "l2 factors", "positive net"])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(("n", "d"), [(120, 6), (20, 50)])
def test_path(rng, name, penalty, n, d):
    (X, y), penalty = draw(name, rng, n, d), penalties(d)[penalty]
    settings = options(name, rng, y, is_full=d == 6)
    path = jaxreg.path(X, y, loss=LOSSES[name][0], penalty=penalty, lambdas=8, **settings)
    for lam, *params in zip(path.lambdas, path.coef, path.intercept, strict=True):
        assert (
            violations(name, X, y, params, replace(penalty, lam=lam), **settings).max() < 1e-8 * lam
        )


@pytest.mark.parametrize(
    ("name", "penalty"),
    [
        *((name, "l2 factors") for name in SMOOTH),
        *((name, penalty) for name in ALL_ROUTES for penalty in ("none", "l1", "positive net")),
    ],
)
def test_gradient_descent(rng, name, penalty):
    (X, y), penalty = draw(name, rng), penalties(6)[penalty]
    settings = options(name, rng, y, is_full=penalty is not None and penalty.factors is not None)
    loss, solver = LOSSES[name][0], GradientDescent()
    fit = jaxreg.fit(X, y, loss=loss, penalty=penalty, solver=solver, **settings)
    assert violations(name, X, y, fit.params, penalty, **settings).max() < 10 * TOLERANCE
    settings.pop("intercept", None)
    with jax.enable_x64(True):
        cost = jaxreg.cost(fit.params, X, y, loss=loss, penalty=penalty, **settings)
    assert_allclose(fit.history[-1], cost, rtol=1e-10)


SOLVES = [
    pytest.param(name, double, kind, marks=[] if (double, kind) == (True, "net") else SLOW)
    for name in SMOOTH
    for double in (True, False)
    for kind in ("none", "net", "positive net, wide")
    if name in ALL_ROUTES or (double, kind) in [(True, "net"), (False, "none")]
]


@pytest.mark.parametrize(("name", "double", "kind"), SOLVES)
def test_solve(rng, name, double, kind):
    """The penalty's numbers are traced, so one program covers L1, L2 and their mixes."""
    n, d = (15, 30) if "wide" in kind else (120, 6)
    X, y = draw(name, rng, n, d)
    settings = options(name, rng, y, is_full=double == (kind == "none"))
    net = ElasticNet(LAMBDA, 1.0, factors=np.linspace(0, 2, d), positive="positive" in kind)
    for penalty in (
        [None] if kind == "none" else [replace(net, l1_ratio=r) for r in (0.0, 0.4, 1.0)]
    ):
        with (
            jax.enable_x64(double),
            jax.numpy_dtype_promotion("strict"),
            jax.numpy_rank_promotion("raise"),
        ):
            found = jaxreg.solve(X, y, loss=LOSSES[name][0], penalty=penalty, **settings)
        assert found.status == Status.SOLVED
        assert found.params.w.dtype == (np.float64 if double else np.float32)
        errors = violations(name, X, y, found.params, penalty, **settings)
        assert errors.max() < (TOLERANCE if double else SINGLE)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(pytest.param(name, "none", marks=[] if name == "logistic" else SLOW) for name in SMOOTH),
        *(pytest.param(name, "net", marks=[] if name == "huber" else SLOW) for name in ALL_ROUTES),
    ],
)
def test_derivatives_of_solve(rng, x64, name, kind):
    X, y = draw(name, rng, 60, 4)
    y = np.eye(3)[y] if name == "softmax" else y

    def solution(X, y, weights, lam, ratio):
        y = y / y.sum(axis=1, keepdims=True) if name == "softmax" else y
        penalty = None if kind == "none" else ElasticNet(lam, ratio)
        return jaxreg.solve(X, y, loss=LOSSES[name][0], penalty=penalty, weights=weights).params

    arguments = X, y, rng.uniform(0.5, 2, 60), np.array([0.01, 0.02, 9.0, 0.03]), 0.6
    check_grads(jax.jit(solution), arguments, order=1, modes=["rev"], eps=1e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_formula(rng, name):
    X, y = draw(name, rng, 2000)
    w = rng.standard_normal((6, 3) if name == "softmax" else 6) * 0.3
    w[1], w[2] = 0, 1e-9
    params, penalty = Params(w, 0.1 + 0 * w[0]), ElasticNet(0.1, 0.7, factors=np.arange(6.0))
    check = jaxreg.check_gradient(params, X, y, loss=LOSSES[name][0], penalty=penalty)
    assert check.max_error < 1e-6


@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_at_zero_and_at_kinks(name):
    X, w = np.eye(3), np.zeros((3, 3) if name == "softmax" else 3)
    arguments, settings = (
        (Params(w, 0 * w[0]), X, np.full(3, float(name == "gamma"))),
        {"loss": LOSSES[name][0]},
    )
    bare = jaxreg.gradient(*arguments, **settings)
    for function in (jaxreg.gradient, jax.grad(jaxreg.cost)):
        slope = function(*arguments, penalty=ElasticNet(1.0), **settings)
        assert_allclose(slope.w, bare.w, atol=1e-7, equal_nan=False)
    assert getattr(LOSSES[name][0], "is_likelihood", False) or not bare.w.any()


@pytest.mark.parametrize("penalty", ["none", "l2", "l1", "positive net"])
@pytest.mark.parametrize("name", [*LOSSES, "estimated"])
def test_whole_weights_are_repeated_rows(rng, name, penalty):
    loss = jaxreg.Huber() if name == "estimated" else LOSSES[name][0]
    X, y = draw(name.replace("estimated", "huber"), rng)
    counts, settings = rng.integers(0, 4, len(y)), {"loss": loss, "penalty": penalties(6)[penalty]}
    repeated = jaxreg.fit(np.repeat(X, counts, axis=0), np.repeat(y, counts), **settings)
    X[counts == 0] = np.nan
    weighted = jaxreg.fit(X, np.where(counts > 0, y, -1e99), weights=counts, **settings)
    assert_allclose(weighted.coef, repeated.coef, rtol=1e-8, atol=1e-12)
    assert weighted.n_obs == np.count_nonzero(counts)


@pytest.mark.parametrize("name", LOSSES)
def test_units_offsets_and_dependent_columns_change_no_prediction(rng, name):
    X, y = draw(name, rng, d=4)
    X, loss = np.round(X * 64), LOSSES[name][0]
    plain = jaxreg.fit(X, y, loss=loss)
    hard = np.column_stack(
        [X * [1e8, 1e-8, 1, 1] + [0, 0, 1.7e12, 0], X[:, 3], np.full(len(y), 0.1)]
    )
    fit = jaxreg.fit(hard, y, loss=loss)
    method = "predict" if fit.classes is None else "predict_proba"
    assert_allclose(getattr(fit, method)(hard), getattr(plain, method)(X), atol=1e-9)
    assert_allclose(fit.coef[3:], [plain.coef[3] / 2, plain.coef[3] / 2, 0 * plain.coef[3]], 1e-8)
    assert fit.rank == 4


@pytest.mark.parametrize("name", LOSSES)
def test_scale_sets_the_units_of_the_penalty(rng, name):
    X, y = draw(name, rng)
    settings = {"loss": LOSSES[name][0], "penalty": ElasticNet(LAMBDA)}
    fit = jaxreg.fit(X, y, scale="zscore", **settings)
    by_hand = jaxreg.fit((X - X.mean(axis=0)) / X.std(axis=0), y, **settings)
    assert_allclose(fit.coef.T * X.std(axis=0), by_hand.coef.T, rtol=1e-8)


@given(
    seed=st.integers(0, 10**6),
    name=st.sampled_from([name for name in LOSSES if name != "custom"]),
    shape=st.sampled_from([(8, 3), (8, 20), (40, 12), (200, 5)]),
    lam=st.sampled_from([1e-4, 1e-2, 1.0]),
    kind=st.sampled_from([L1, L2, ElasticNet]),
    positive=st.booleans(),
    ties=st.booleans(),
)
def test_awkward_columns(seed, name, shape, lam, kind, positive, ties):
    rng = np.random.default_rng(seed)
    X, y = draw(name, rng, *shape)
    if ties:
        X, y = np.round(X), np.round(y)
    X[:, 1], X[:, 2] = X[:, 0] * rng.choice([-1, 1, 3]), rng.choice([0, 0.1])
    penalty = kind(lam, positive=positive)
    fit = jaxreg.fit(X, y, loss=LOSSES[name][0], penalty=penalty)
    assert violations(name, X, y, fit.params, penalty).max() < 1e-8 * lam


def test_no_two_kinds_share_a_compiled_program():
    kinds = [row[0] for name, row in LOSSES.items() if name != "custom"] + [
        L1(),
        L2(),
        ElasticNet(),
    ]
    structures = [jax.tree.structure(kind) for kind in kinds]
    assert [structures.count(each) for each in structures] == [1] * len(kinds)
