import tracemalloc
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from optimality import LOSSES, draw
from reference import problem
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit

import jaxreg
from jaxreg import L1, L2, ElasticNet, Polynomial, RadialBasis


def by_refits(X, y, splits, penalty, lambdas, weights=None, offset=None, **settings):
    """Held-out mean losses from `fit` itself, one fold and one λ at a time."""

    def part(values, rows):
        return None if values is None else values[rows]

    def score(train, test, lam):
        own = {"weights": part(weights, train), "offset": part(offset, train)}
        chosen = penalty and replace(penalty, lam=lam)
        fit = jaxreg.fit(X[train], y[train], penalty=chosen, **own, **settings)
        z = fit.linear_predictor(X[test], part(offset, test))
        if fit.loss == jaxreg.Squared():
            losses = ((z - y[test]) ** 2).reshape(len(z), -1).sum(axis=1) / 2
        else:
            with jax.enable_x64(True):
                truth = np.eye(3)[y[test]] if z.ndim == 2 else y[test]
                losses = np.reshape(fit.loss.value(z, truth), (len(z), -1)).sum(axis=1)
        return np.average(losses, weights=part(weights, test))

    return np.array([[score(*split, lam) for lam in lambdas] for split in splits])


def each_row(n):
    return [(np.delete(np.arange(n), row), [row]) for row in range(n)]


SPLITTERS = {
    "folds": lambda X: KFold(4, shuffle=True, random_state=0).split(X),
    "groups": lambda X: GroupKFold(3).split(X, groups=np.arange(len(X)) // 7),
    "time": lambda X: TimeSeriesSplit(3, gap=2).split(X),
    "overlapping": lambda X: ShuffleSplit(6, test_size=0.3, train_size=0.6, random_state=0).split(
        X
    ),
    "repeats": lambda X: [
        (np.arange(70) % 40, np.r_[40:60, 45]),
        (np.arange(20, 80), np.arange(9)),
    ],
    "one": lambda X: [(np.arange(50), np.arange(50, 80))],
}


@pytest.mark.parametrize("splitter", SPLITTERS)
@pytest.mark.parametrize("scale", [None, "zscore", "mean", "max"])
@pytest.mark.parametrize("penalty", [L1(), L2(), ElasticNet(positive=True)])
def test_squared_loss_equals_refitting(rng, splitter, scale, penalty):
    X, y = problem(rng, 80, 5)
    X[:, 1], X[:, 2] = X[:, 1] + 1e6, np.arange(80) > 75  # constant in some training sets
    X = X[:, [0, 1, 3, 4]] if scale == "mean" else X
    splits, settings = list(SPLITTERS[splitter](X)), {"scale": scale}
    if splitter != "folds":
        settings |= {"weights": rng.uniform(0.2, 3, 80), "offset": rng.random(80)}
    if scale == "max":
        X, settings = X[:, [0, 3, 4]], settings | {"intercept": False}
    tuned = jaxreg.tune(X, y, penalty=penalty, lambdas=6, cv=splits, **settings)
    assert_allclose(tuned.scores, by_refits(X, y, splits, penalty, tuned.lambdas, **settings), 1e-9)
    assert tuned.best_lambda == tuned.lambdas[tuned.scores.mean(axis=0).argmin()]
    refit = jaxreg.fit(X, y, penalty=replace(penalty, lam=tuned.best_lambda), **settings)
    assert_allclose(tuned.best.coef, refit.coef, rtol=1e-9)


@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_equals_refitting(rng, name):
    X, y = draw(name, rng)
    splits = list(SPLITTERS["folds"](X))[:2]
    settings = {"loss": LOSSES[name][0], "scale": "zscore", "weights": rng.uniform(0.5, 2, len(y))}
    tuned = jaxreg.tune(X, y, lambdas=[0.1, 0.01, 0], cv=splits, **settings)
    assert_allclose(tuned.scores, by_refits(X, y, splits, L1(), tuned.lambdas, **settings), 1e-9)


@pytest.mark.parametrize(("n", "d", "noise"), [(30, 60, 0.5), (60, 4, 1e-4), (2000, 30, 1.0)])
def test_wide_nearly_perfect_and_many_targets(rng, n, d, noise):
    for k in (None, 2):
        X, y = problem(rng, n, d, k, noise)
        splits, lambdas = list(SPLITTERS["folds"](X)), np.geomspace(1, 1e-2 if d > n else 1e-6, 25)
        tuned = jaxreg.tune(X, y, lambdas=lambdas, cv=splits)
        assert_allclose(tuned.scores, by_refits(X, y, splits, L1(), lambdas), 1e-9)


@pytest.mark.parametrize("features", [None, RadialBasis(4), Polynomial(2)])
@pytest.mark.parametrize("loss", [jaxreg.Squared(), jaxreg.Huber(1.0)])
def test_held_out_rows_do_not_reach_the_fit(rng, features, loss):
    """Wild rows in a test set, of next to no weight there, must leave the fold's score alone."""
    X, y = problem(rng, 90, 2)
    splits = [(np.arange(60), np.arange(60, 90)), (np.arange(30, 88), np.arange(30))]
    settings = {"features": features, "loss": loss, "scale": "mean", "lambdas": [0.1, 0.01]}
    weights = np.r_[np.ones(88), 1e-30, 1e-30]
    clean = jaxreg.tune(X, y, cv=splits, weights=weights, **settings).scores
    X[88:], y[88:] = 100, -1000
    assert_allclose(jaxreg.tune(X, y, cv=splits, weights=weights, **settings).scores, clean, 1e-9)
    del settings["lambdas"]
    assert_allclose(clean, by_refits(X, y, splits, L1(), [0.1, 0.01], weights, **settings), 1e-9)


@pytest.mark.parametrize("scale", [None, "zscore"])
def test_squared_folds_read_the_rows_once(rng, scale):
    X, y = problem(rng, 50_000)
    seen = []
    jaxreg.tune(X, y, cv=10, scale=scale, features=lambda X: seen.append(len(X)) or X)
    assert sum(seen) < 1.1 * len(X)


@pytest.mark.parametrize(
    "kind", ["plain", "wide", "wide units", "units", "dummy", "duplicate", "targets"]
)
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("intercept", [True, False])
def test_leave_one_out_equals_n_refits(rng, kind, is_weighted, intercept):
    X, y = problem(rng, 14, 30 if "wide" in kind else 5, 2 if kind == "targets" else None)
    if "units" in kind:
        X[:, :5] *= [1e8, 1, 1e-3, 1e4, 1]
    elif kind == "dummy":
        X[:, 2] = np.arange(14) == 3
    elif kind == "duplicate":
        X[:, 2] = X[:, 3]
    settings = {"weights": rng.uniform(0.1, 5, 14) if is_weighted else None, "intercept": intercept}
    penalty = L2(factors=np.arange(X.shape[1]) if is_weighted else None)
    lambdas = [30, 0.1, 1e-5] + [0] * ("wide" not in kind)
    tuned = jaxreg.tune(X, y, penalty=penalty, lambdas=lambdas, cv="loo", **settings)
    right = by_refits(X, y, each_row(14), penalty, lambdas, **settings)
    assert_allclose(tuned.scores, right, rtol=1e-9)
    assert_allclose(tuned.best_trial.mean, np.average(right, 0, settings["weights"]), rtol=1e-9)
    fit = jaxreg.fit(X, y, penalty=L2(30, factors=penalty.factors), **settings)
    squares = ((y - fit.predict(X)).reshape(14, -1) ** 2).sum(axis=1)
    training = np.average(squares, weights=settings["weights"]) / 2
    assert tuned.best_trial.training[0] == pytest.approx(training, rel=1e-7)


def test_leave_one_out_holds_the_scaling_of_all_the_rows(rng):
    X, y = problem(rng, 20)
    weights = np.r_[rng.uniform(0.5, 2, 19), 0]
    settings = {"penalty": L2(), "lambdas": [1, 0.01], "cv": "loo", "weights": weights}
    tuned = jaxreg.tune(X, np.r_[y[:19], np.nan], scale="zscore", **settings)
    right = by_refits(tuned.best.scaling.apply(X), y, each_row(19), L2(), [1, 0.01], weights)
    assert_allclose(tuned.scores, right, rtol=1e-9)


def test_leave_one_out_by_refits_for_the_lasso(rng):
    X, y = problem(rng, 12)
    tuned = jaxreg.tune(X, y, lambdas=3, cv="loo", scale="zscore")
    right = by_refits(X, y, each_row(12), L1(), tuned.lambdas, scale="zscore")
    assert_allclose(tuned.scores, right, rtol=1e-9)


@pytest.mark.parametrize("cv", [5, "loo"])
def test_the_degree_is_chosen(rng, cv):
    x = rng.uniform(-1, 1, 60)
    y = x**3 - x + 0.02 * rng.standard_normal(60)
    maps = [Polynomial(degree) for degree in range(10)]
    tuned = jaxreg.tune(x, y, features=maps, penalty=None, cv=cv)
    assert 3 <= tuned.one_se.features.degree <= min(tuned.best.features.degree, 4)
    assert tuned.best.features == maps[np.argmin([trial.mean[0] for trial in tuned.trials])]
    assert (np.diff([trial.training[0] for trial in tuned.trials]) <= 0).all()
    assert tuned.best.summary().test == "t"
    if cv == "loo":
        right = by_refits(x, y, each_row(60), None, [0], features=maps[9])
        assert_allclose(tuned.trials[9].scores, right, rtol=1e-7, atol=1e-14)


def test_the_mix_and_the_one_standard_error_rule(rng):
    X, y = problem(rng, 60, 20, noise=4)
    tuned = jaxreg.tune(X, y, penalty=ElasticNet(l1_ratio=[0.1, 1.0]), seed=3)
    assert [trial.penalty.l1_ratio for trial in tuned.trials] == [0.1, 1.0]
    assert tuned.scores.shape == (5, 100)
    assert tuned.scores.mean(axis=0).min() == pytest.approx(min(t.mean.min() for t in tuned.trials))
    mean, error = tuned.scores.mean(axis=0), tuned.scores.std(axis=0, ddof=1) / 5**0.5
    assert tuned.one_se_lambda == tuned.lambdas[mean <= mean.min() + error[mean.argmin()]].max()
    assert tuned.one_se.penalty.lam == tuned.one_se_lambda > tuned.best_lambda


def test_the_seed_decides_the_folds(rng):
    X, y = problem(rng)
    first, again, other = (jaxreg.tune(X, y, seed=seed, lambdas=4).scores for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()


def test_folds_are_stratified(rng):
    X, y = rng.standard_normal((100, 2)), np.array(["rare"] * 5 + ["common"] * 95)
    scores = jaxreg.tune(X, y, loss=jaxreg.Logistic(), lambdas=[10.0]).scores
    assert_allclose(scores, -(0.05 * np.log(0.05) + 0.95 * np.log(0.95)))


def test_a_validation_set(rng):
    X, y = draw("logistic", rng)
    table, labels = pd.DataFrame(X, columns=list("abcdef")), np.where(y, "yes", "no")
    held = table[80:][list("fedcba")], list(labels[80:])
    tuned = jaxreg.tune(table[:80], labels[:80], loss=jaxreg.Logistic(), validation=held, lambdas=9)
    splits = [(np.arange(80), np.arange(80, 120))]
    assert_allclose(
        tuned.scores, by_refits(X, y, splits, L1(), tuned.lambdas, loss=jaxreg.Logistic())
    )
    assert (tuned.best.n_obs, tuned.best.names) == (120, list("abcdef"))
    assert (tuned.best_trial.standard_error > 0).all()


def test_one_delta_for_every_fold(rng):
    X, y = draw("huber", rng)
    tuned, splits = (
        jaxreg.tune(X, y, loss=jaxreg.Huber(), lambdas=3, cv=KFold(3)),
        KFold(3).split(X),
    )
    assert_allclose(
        tuned.scores, by_refits(X, y, splits, L1(), tuned.lambdas, loss=tuned.best.loss)
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cv": 1}, "cv must be a whole number of 2"),
        ({"seed": None}, "seed must be"),
        ({"cv": GroupKFold(3)}, "For groups"),
        ({"cv": 51}, "at least 51 rows"),
        ({"cv": "kfold"}, "cv must be"),
        ({"cv": 0.2}, "cv must be"),
        ({"cv": [([0, 1, 2], [2, 3])]}, "trains and tests on row 2"),
        ({"cv": [([0, 1, 2], [50])]}, "from 0 to 49"),
        ({"cv": [([0, 1, 2], [])]}, "none to test on"),
        ({"cv": iter([])}, "no splits"),
        ({"cv": 3, "validation": (np.ones((2, 4)), [1, 2])}, "not both"),
        ({"validation": (np.ones((2, 3)), [1, 2])}, "in validation, X has 3 column"),
        ({"validation": (np.ones((2, 4)), [1, np.nan])}, "in validation, y holds NaN at row 1"),
        ({"features": []}, "at least one choice"),
        ({"X": np.where(np.eye(50, 4, -9), np.nan, 1.0)}, "X holds NaN at row 9, column 0"),
        ({"y": np.arange(50) < 1, "loss": jaxreg.Logistic()}, "fold .: a class is missing"),
    ],
)
def test_bad_settings(rng, settings, message):
    X, y = problem(rng)
    with pytest.raises(jaxreg.InputError, match=message):
        jaxreg.tune(**{"X": X, "y": y} | settings)


def test_the_grid_reaches_columns_in_small_units(rng):
    X, y = problem(rng, 300)
    mixed = jaxreg.tune(X * [1e9, 1, 1e-2, 1], y)
    assert mixed.best_trial.mean.min() < 1.01 * jaxreg.tune(X, y).best_trial.mean.min()


@pytest.mark.parametrize("penalty", [None, L2()])
def test_leave_one_out_near_interpolation(rng, penalty):
    x, y, lambdas = (
        np.linspace(0, 1, 12),
        rng.standard_normal(12),
        [1e-3, 1e-12] if penalty else [0],
    )
    tuned = jaxreg.tune(x, y, features=Polynomial(9), penalty=penalty, lambdas=lambdas, cv="loo")
    right = by_refits(x, y, each_row(12), penalty, lambdas, features=Polynomial(9))
    assert_allclose(tuned.scores, right, rtol=1e-9)


def test_a_validation_set_has_no_say_in_hubers_delta(rng):
    X, y = draw("huber", rng)
    tuned = jaxreg.tune(X, y, loss=jaxreg.Huber(), lambdas=[0.1], validation=(X, 100 * y))
    assert_allclose(tuned.best.loss.delta, jaxreg.fit(X, y, loss=jaxreg.Huber()).loss.delta)


@pytest.mark.parametrize("size", [1e3, 1e6])
@pytest.mark.parametrize("cv", [5, "stream"])
def test_the_grid_goes_on_while_its_last_lambda_is_the_best(rng, size, cv):
    X = rng.standard_normal((2000, 10))
    y = size * X[:, 0] + 0.5 * X[:, 1:].sum(axis=1) + 0.1 * rng.standard_normal(2000)
    tuned = (
        jaxreg.tune([(X[:1000], y[:1000])]) if cv == "stream" else jaxreg.tune(X[:1000], y[:1000])
    )
    assert jaxreg.metrics.rmse(y[1000:], tuned.best.predict(X[1000:])) < 0.105
    assert tuned.scores.shape == (5, 100)


def test_a_ridge_grid_goes_on_too(rng):
    a, b = rng.standard_normal((2, 500))
    X, y = np.column_stack([a, a + 1e-3 * b]), b + 0.1 * rng.standard_normal(500)
    assert jaxreg.tune(X, y, penalty=jaxreg.L2(), cv="loo").best.score(X, y) > 0.98


@pytest.mark.parametrize("cv", [5, "loo", "stream"])
def test_a_class_with_one_row(rng, cv):
    y = np.repeat(["a", "b", "c"], [10, 10, 1])
    X = rng.standard_normal((21, 2)) + (y == "a")[:, None]
    rows = ([(X, y)],) if cv == "stream" else (X, y)
    options = {"loss": jaxreg.Softmax(), "penalty": jaxreg.L2(), "lambdas": [1, 0.1]}
    tuned = jaxreg.tune(*rows, cv=2 if cv == "stream" else cv, **options)
    assert tuned.best.classes.tolist() == ["a", "b", "c"]
    assert np.isfinite(tuned.best_trial.mean).all()


def test_a_fold_is_scored_on_the_classes_that_it_trained_on(rng):
    X, y = rng.standard_normal((30, 2)), np.append(np.arange(29) % 2 * 2, 1)
    options = {"loss": jaxreg.Softmax(), "penalty": jaxreg.L2(0.1)}
    tuned = jaxreg.tune(X, y, cv=[(np.arange(20), np.arange(20, 30))], lambdas=[0.1], **options)
    chances = jaxreg.fit(X[:20], y[:20], **options).predict_proba(X[20:29])
    assert_allclose(tuned.scores, jaxreg.metrics.log_loss(y[20:29], chances))


def test_a_choice_that_separates_is_passed_over(rng):
    x = rng.standard_normal(40)
    y, loss = abs(x) > 0.7, jaxreg.Logistic()
    maps = [None, jaxreg.Polynomial(2)]
    tuned = jaxreg.tune(x, y, loss=loss, penalty=None, features=maps)
    assert (tuned.best.features, tuned.trials[1].mean[0]) == (None, np.inf)
    jaxreg.plot.validation_curve(tuned).figure.canvas.draw()
    tuned = jaxreg.tune(x**2, y, loss=loss, penalty=jaxreg.L2(), lambdas=[0, 1, 0.1])
    assert (tuned.best_lambda, tuned.best_trial.mean[0]) == (0.1, np.inf)
    with pytest.raises(jaxreg.ConvergenceError, match="separation"):
        jaxreg.tune(x**2, y, loss=loss, penalty=None)


def peak_bytes(job):
    tracemalloc.start()
    try:
        return job(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_leave_one_out_holds_the_scores_of_few_lambdas_at_once(rng):
    X, y = problem(rng, n=200_000, d=5)
    lambdas = np.geomspace(1, 1e-6, 100)
    tuned, peak = peak_bytes(
        lambda: jaxreg.tune(X, y, penalty=jaxreg.L2(), cv="loo", lambdas=lambdas)
    )
    assert peak < 8 * 200_000 * 100 / 3
    assert tuned.scores.shape == (200_000, 100)
    assert_allclose(tuned.scores.mean(axis=0), tuned.best_trial.mean)
    tuned = jaxreg.tune(X, y, penalty=jaxreg.L2(), cv="loo", lambdas=lambdas[:11])
    y += 1e-3 * X[:, 0] ** 2
    with pytest.raises(jaxreg.InputError, match="has changed"):
        _ = tuned.scores


@pytest.mark.parametrize("job", [jaxreg.path, jaxreg.tune])
@pytest.mark.parametrize("penalty", [jaxreg.L1(), jaxreg.L2()])
def test_a_path_that_no_memory_would_hold_is_refused(rng, job, penalty):
    with pytest.raises(jaxreg.InputError, match="100,000 values of λ with 20,001 coefficients"):
        job(
            rng.standard_normal((50, 20_000)),
            rng.standard_normal(50),
            penalty=penalty,
            lambdas=100_000,
        )


def test_a_long_ridge_path_takes_little_more_than_its_result(rng):
    X, y = rng.standard_normal((20, 5000)), rng.standard_normal(20)
    path, peak = peak_bytes(lambda: jaxreg.path(X, y, penalty=jaxreg.L2(), lambdas=4000))
    assert peak < 1.5 * path.coef.nbytes


@pytest.mark.parametrize(("n", "d"), [(600, 300), (100, 3000)])
def test_each_feature_map_gives_its_memory_back(rng, n, d):
    X, y = problem(rng, n, d)
    maps = [lambda X, k=k: k * X for k in range(1, 11)]
    one, ten = (
        peak_bytes(lambda f=f: jaxreg.tune(X, y, penalty=L2(), lambdas=[0.3], features=f))[1]
        for f in (maps[:1], maps)
    )
    assert ten < 2 * one
