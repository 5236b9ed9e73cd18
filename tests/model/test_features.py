import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import problem
from sklearn.preprocessing import PolynomialFeatures

import jaxreg
from jaxreg import L2, Fourier, GradientDescent, Polynomial, RadialBasis


@pytest.mark.parametrize(("d", "degree"), [(1, 5), (2, 2), (4, 3)])
def test_polynomial_terms_and_names(rng, d, degree):
    X, y = problem(rng, n=80, d=d)
    peer = PolynomialFeatures(degree, include_bias=False).fit(X)
    fit = jaxreg.fit(X, y, features=Polynomial(degree))
    assert_allclose(Polynomial(degree)(X), peer.transform(X), rtol=1e-14)
    assert fit.names == [name.replace(" ", "*") for name in peer.get_feature_names_out()]


def test_names_follow_a_dataframe(rng):
    frame, y = pd.DataFrame(rng.random((30, 2)), columns=["a", "b"]), rng.random(30)
    fit = jaxreg.fit(frame, y, features=Polynomial(2, interactions=False))
    assert fit.names == ["a", "b", "a^2", "b^2"]
    assert_allclose(fit.predict(frame[["b", "a"]]), fit.predict(frame))
    names = jaxreg.fit(frame[["a"]], y, features=Fourier(1, 12)).names
    assert names == ["sin(2pi*a/12)", "cos(2pi*a/12)"]


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_small_integers_do_not_overflow(array):
    assert Polynomial(2)(array([10, 20], np.int8)).tolist() == [[10, 100], [20, 400]]
    fit = jaxreg.fit(array([0, 10, 20], np.int8), [0, 100, 400], features=Polynomial(2))
    assert_allclose(fit.predict(array([120], np.int8)), [14400], rtol=1e-14)


def test_float32_inputs_keep_a_polynomial_its_rank(rng):
    x = rng.random(200, dtype=np.float32)
    assert jaxreg.fit(x, np.sin(6 * x), features=Polynomial(12)).rank == 12


@pytest.mark.parametrize(
    ("start", "count", "degree"), [(1990, 31, 6), (1.7e9, 1000, 2), (1e13, 99, 2)]
)
def test_powers_far_from_zero_fit_and_predict_as_those_near_it(rng, start, count, degree):
    x = np.arange(float(count))
    y = (x / count) ** 2 + 1e-4 * rng.standard_normal(count)
    near, far = (jaxreg.fit(each, y, features=Polynomial(degree)) for each in (x, x + start))
    assert far.rank == degree
    assert_allclose(far.coef[-1], near.coef[-1], rtol=1e-9)
    assert_allclose(far.predict(x + start), near.predict(x), atol=1e-9)
    assert_allclose(far.interval(x + start), near.interval(x), atol=1e-6)


def test_fourier_recovers_waves_at_large_timestamps(rng):
    seconds = rng.integers(0, 86400, 200)
    angle = 2 * np.pi * seconds / 86400
    y = 3 * np.sin(angle) - 2 * np.cos(2 * angle) + 1
    fit = jaxreg.fit(seconds + 86400 * 10**8, y, features=Fourier(2, 86400))
    assert_allclose([*fit.coef, fit.intercept], [3, 0, 0, -2, 1], atol=1e-14)


@pytest.mark.parametrize(("period", "dtype"), [(12, float), (1, float), (1, np.float32)])
@pytest.mark.parametrize("scale", [None, "zscore"])
def test_a_wave_that_vanishes_at_every_sample_gets_zero(rng, period, dtype, scale):
    months = (np.arange(120) * period / 12).astype(dtype)
    fit = jaxreg.fit(months, rng.standard_normal(120), features=Fourier(6, period), scale=scale)
    assert (fit.coef[10], fit.rank) == (0, 11)


def test_aliased_waves_leave_the_others_identified(rng):
    summary = jaxreg.fit(
        np.arange(120), rng.standard_normal(120), features=Fourier(7, 12)
    ).summary()
    assert summary.identified.tolist() == [True] * 9 + [False] * 3 + [True] + [False] * 2


def blobs(rng, offset=0.0):
    centres = 10.0 * np.array([[i, j] for i in range(3) for j in range(3)]) + offset
    labels = rng.integers(9, size=900)
    return centres, labels, centres[labels] + rng.standard_normal((900, 2))


@pytest.mark.parametrize("seed", range(5))
def test_kmeans_finds_separate_blobs(rng, x64, seed):
    _, labels, X = blobs(rng, offset=1e9)
    found = jaxreg.kmeans(X, 9, seed)
    assert len(set(zip(labels.tolist(), found.labels.tolist(), strict=True))) == 9
    means = np.array([X[np.asarray(found.labels) == j].mean(axis=0) for j in range(9)])
    assert_allclose(found.centres, means, atol=1e-5, rtol=0)
    assert_allclose(found.inertia, ((X - means[found.labels]) ** 2).sum(), rtol=1e-6)


def test_kmeans_is_seeded_and_pure(rng):
    X = rng.random((200, 2))
    first, other = jax.vmap(lambda seed: jaxreg.kmeans(X, 7, seed).centres)(jnp.arange(2))
    assert_allclose(jaxreg.kmeans(X, 7, jax.random.key(0)).centres, first, rtol=1e-5)
    assert not np.allclose(first, other)
    assert np.isfinite(jaxreg.kmeans(np.ones(5), 3).centres).all()


def test_radial_basis_fits_a_smooth_curve(rng):
    x = rng.uniform(0, 10, 400)
    fit = jaxreg.fit(x, np.sin(x), features=RadialBasis(15))
    grid = np.linspace(0.5, 9.5, 30)
    assert_allclose(fit.predict(grid), np.sin(grid), atol=0.03)
    gaps = (grid[:, None] - fit.features.centres.T) / fit.features.width
    assert_allclose(fit.features(grid), np.exp(-(gaps**2) / 2), rtol=1e-11)
    assert_array_equal(jaxreg.fit(x, np.sin(x), features=RadialBasis(15)).coef, fit.coef)
    assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(grid), fit.predict(grid))


def test_radial_basis_compiles_for_few_row_counts(rng, compilations):
    jaxreg.fit(*problem(rng, n=600), features=RadialBasis(3))
    before = len(compilations)
    jaxreg.fit(*problem(rng, n=901), features=RadialBasis(3, seed=4))
    assert len(compilations) == before


MAPS = [
    Polynomial(0),
    Polynomial(2),
    Fourier(2, 5.0),
    RadialBasis(1),
    RadialBasis(4),
    lambda X: jnp.tanh(X),
    lambda X: X[:, 0] * X[:, 1],
]


@pytest.mark.parametrize("features", MAPS)
@pytest.mark.parametrize("solver", [None, GradientDescent()])
def test_a_map_equals_its_matrix_and_weights_repeat_rows(rng, features, solver):
    X, y = problem(rng, d=2)
    counts = rng.integers(0, 4, len(y))
    X[counts == 0] = 1e6
    options = {"penalty": L2(0.01), "scale": "zscore", "solver": solver}
    fit = jaxreg.fit(X, y, features=features, weights=counts, **options)
    X, y = np.repeat(X, counts, axis=0), np.repeat(y, counts)
    matrix = jaxreg.fit(fit.features(X), y, **options)
    assert_allclose(fit.coef, matrix.coef, rtol=1e-7)
    assert_allclose(fit.predict(X[:1]), matrix.predict(fit.features(X[:1])), rtol=1e-7)
    assert_allclose(fit.coef, jaxreg.fit(X, y, features=features, **options).coef, rtol=1e-7)
    assert len(fit.names) == len(fit.coef)


@pytest.mark.parametrize("features", MAPS[1:5])
def test_maps_work_under_jit_and_grad(rng, x64, features):
    X = rng.random((20, 2))
    learnt = features.learn(X)
    assert_allclose(jax.jit(lambda X: learnt(X))(X), learnt(X), atol=1e-13)
    slope = jax.grad(lambda t: learnt(X + t).sum())(0.0)
    assert_allclose(slope, (learnt(X + 1e-6) - learnt(X - 1e-6)).sum() / 2e-6, rtol=1e-5, atol=1e-7)


def test_a_function_cannot_change_the_callers_array(rng):
    X, y = problem(rng)
    original = X.copy()
    fit = jaxreg.fit(X, y, features=lambda X: np.square(X, out=X))
    assert_allclose(fit.predict(X), jaxreg.fit(original**2, y).predict(original**2))
    assert_array_equal(X, original)


def test_the_expansion_is_never_held_whole(rng):
    X, y = problem(rng, n=400_000, d=10)
    tracemalloc.start()
    fit = jaxreg.fit(X, y, features=Polynomial(2), scale="zscore")
    fit.interval(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(X) * len(fit.coef) * 8 / 5


@pytest.mark.parametrize(
    ("features", "n", "d"),
    [
        (Polynomial(10), 10, 50),
        (Polynomial(10**12), 10, 1),
        (Polynomial(3), 50_000, 50),
        (Fourier(10**9, 1.0), 10, 1),
        (RadialBasis(10**6), 10, 1),
        (RadialBasis(20_000), 50_000, 1),
    ],
)
def test_a_huge_expansion_is_refused_before_it_is_made(features, n, d):
    X, y = np.ones((n, d)), np.ones(n)
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"too many terms.*limit"):
        jaxreg.fit(X, y, features=features)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (np.log, r"features\(X\) holds NaN at row 2, column 0 \('log\[0\]'\)"),
        (Polynomial(200), r"row 4, column 143 \('x0\^144'\); the limit"),
        (lambda X: X - X.mean(axis=0), "each row on its own"),
        (lambda X: X[:1], "one row for each row"),
        (RadialBasis(6), "6 distinct rows, not 5"),
        (Polynomial, "features must be"),
        (3, "features must be"),
    ],
)
def test_a_bad_map_is_named(features, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit([1, 2, -3, 3, 5], np.ones(5), features=features)


def test_a_map_cannot_hide_nan():
    fit = jaxreg.fit([1, -2, 3], [1, 2, 3], features=lambda X: X > 0)
    with pytest.raises(ValueError, match="X holds NaN at row 1"):
        fit.predict([1, np.nan])


@pytest.mark.parametrize(
    "make", [lambda: Polynomial(-1), lambda: Polynomial(1.5), lambda: Fourier(2, 0)]
)
def test_bad_settings(make):
    with pytest.raises(ValueError, match="must be"):
        make()
