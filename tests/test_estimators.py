import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model
from sklearn.ensemble import BaggingClassifier
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxreg
from jaxreg import estimators

RNG = np.random.default_rng(0)
X = RNG.standard_normal((80, 5)) * [1, 2, 0.5, 1, 3] + 1
LINEAR = X @ [0.5, -0.3, 0, 0.2, 0.05]
Y = LINEAR + RNG.standard_normal(80)
WEIGHTS = RNG.integers(1, 5, 80) / 2
TARGETS = {
    "one": Y,
    "column": Y[:, None],
    "two": np.column_stack([Y, X[:, 2] + 3 * RNG.standard_normal(80)]),
    "counts": RNG.poisson(np.exp(LINEAR)),
    "amounts": np.exp(Y / 2),
    "binary": np.where(Y > 0.5, "yes", "no"),
    "three": np.digitize(Y, [0, 1]),
}
TIGHT = {"tol": 1e-13, "max_iter": 100_000}


@parametrize_with_checks([getattr(estimators, name)() for name in estimators.__all__])
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    ("name", "target", "settings"),
    [
        *(
            (name, target, {})
            for name in ("LinearRegression", "Ridge", "RidgeCV")
            for target in ("one", "column", "two")
        ),
        ("LinearRegression", "two", {"positive": True, "fit_intercept": False}),
        ("Ridge", "two", {"alpha": np.array([3.0, 40.0])}),
        ("RidgeCV", "one", {"alphas": np.geomspace(0.1, 1000, 30), "fit_intercept": False}),
        ("RidgeCV", "one", {"alphas": [1, 10, 100], "cv": 4}),
        ("RidgeCV", "one", {"scoring": "neg_mean_absolute_error", "store_cv_results": True}),
        ("RidgeCV", "two", {"alphas": [1, 10, 100], "alpha_per_target": True}),
        *(("Lasso", target, {"alpha": 0.1, **TIGHT}) for target in ("one", "column", "two")),
        ("ElasticNet", "one", {"alpha": 0.2, "l1_ratio": 0.3, "positive": True, **TIGHT}),
        ("LassoCV", "one", TIGHT),
        ("LassoCV", "one", {"alphas": [0.01, 1, 0.1], "cv": 3, "fit_intercept": False, **TIGHT}),
        ("ElasticNetCV", "one", {"l1_ratio": [0.2, 0.9], "alphas": 7, "eps": 0.01, **TIGHT}),
        ("QuantileRegressor", "one", {"quantile": 0.33, "alpha": 0.03}),
        ("PoissonRegressor", "counts", {"alpha": 0.3, "solver": "newton-cholesky", **TIGHT}),
        ("GammaRegressor", "amounts", {"alpha": 0.3, "solver": "newton-cholesky", **TIGHT}),
        *(
            ("TweedieRegressor", "amounts", {"solver": "newton-cholesky", **TIGHT, **settings})
            for settings in ({}, {"link": "log"}, {"power": 1}, {"power": 1.5}, {"power": 2.2})
        ),
        *(
            ("LogisticRegression", target, {"solver": "newton-cholesky", **TIGHT, **settings})
            for target in ("binary", "three")
            for settings in ({}, {"C": 0.05, "class_weight": "balanced"}, {"C": np.inf})
        ),
        ("LogisticRegression", "binary", {"C": 0.3, "l1_ratio": 0.6, "solver": "saga", **TIGHT}),
    ],
)
def test_changing_the_import_changes_no_result(name, target, settings, weights):
    y = TARGETS[target]
    ours = getattr(estimators, name)(**settings).fit(X, y, sample_weight=weights)
    with warnings.catch_warnings(action="ignore"):
        theirs = getattr(linear_model, name)(**settings).fit(X, y, sample_weight=weights)
    absent = {"singular_", "n_iter_", "solver_", "dual_gap_"}
    for key in {key for key in vars(theirs) if key[0] != "_" and key[-1] == "_"} - absent:
        found, expected = getattr(ours, key), getattr(theirs, key)
        assert np.shape(found) == np.shape(expected), key
        if key == "classes_":
            assert_array_equal(found, expected)
        else:
            assert_allclose(found, expected, rtol=1e-6, atol=1e-7, err_msg=key)
    assert ours.predict(X).shape == theirs.predict(X).shape
    assert_allclose(ours.score(X, y), theirs.score(X, y), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "target", "solver"),
    [
        ("Ridge", "one", {"solver": "sag"}),
        ("Lasso", "one", {"selection": "random"}),
        ("PoissonRegressor", "counts", {}),
        ("LogisticRegression", "three", {"solver": "liblinear"}),
    ],
)
def test_a_loose_solver_cannot_make_the_answer_worse(name, target, solver):
    kind, y = getattr(estimators, name), TARGETS[target]
    loose = kind(tol=10.0, max_iter=1, **solver).fit(X, y)
    assert_array_equal(loose.coef_, kind().fit(X, y).coef_)


def test_columns_of_very_different_sizes():
    wild = RNG.standard_normal((50, 2)) * [1e7, 1]
    model = estimators.LinearRegression().fit(wild, wild @ [2e-7, 3] + 1)
    assert_allclose([*model.coef_, model.intercept_], [2e-7, 3, 1], rtol=1e-12)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, sparse.csc_array, np.ndarray.tolist])
def test_frames_sparse_matrices_and_lists(make):
    is_frame = make in (pd.DataFrame, pl.DataFrame)
    given = make(dict(zip("abcde", X.T, strict=True)) if is_frame else X)
    model = estimators.LassoCV(alphas=5).fit(given, Y)
    assert_allclose(model.predict(given), estimators.LassoCV(alphas=5).fit(X, Y).predict(X))
    assert not is_frame or model.model_.names == list(model.feature_names_in_) == list("abcde")


def test_pipeline_grid_search_and_pickle():
    def search(module):
        pipeline = make_pipeline(StandardScaler(), module.ElasticNet(**TIGHT))
        grid = {"elasticnet__alpha": [0.01, 0.1, 1], "elasticnet__l1_ratio": [0.2, 1]}
        return GridSearchCV(pipeline, grid, cv=KFold(4)).fit(X, Y)

    ours, theirs = search(estimators), search(linear_model)
    assert ours.best_params_ == theirs.best_params_
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    assert_array_equal(pickle.loads(pickle.dumps(ours)).predict(X), ours.predict(X))


def test_groups_reach_the_splitter():
    groups = np.arange(80) % 7
    pairs = list(GroupKFold(3).split(X, Y, groups))
    grouped = estimators.LassoCV(cv=GroupKFold(3)).fit(X, Y, groups=groups)
    assert_array_equal(grouped.mse_path_, estimators.LassoCV(cv=pairs).fit(X, Y).mse_path_)


def test_the_fit_behind_an_estimator_has_its_statistics():
    summary = estimators.LinearRegression().fit(X, Y).model_.summary()
    assert_array_equal(summary.std_error, jaxreg.fit(X, Y).summary().std_error)


@pytest.mark.parametrize("first", ["fit", "partial_fit"])
@pytest.mark.parametrize("settings", [{}, {"fit_intercept": False}, {"positive": True}])
@pytest.mark.parametrize("name", ["LinearRegression", "Ridge"])
def test_partial_fit_is_fit_on_all_the_rows_so_far(name, settings, first):
    kind, y, frame = (
        getattr(estimators, name),
        TARGETS["two"],
        pd.DataFrame(X, columns=list("abcde")),
    )
    model = getattr(kind(**settings), first)(frame[:30], y[:30], WEIGHTS[:30])
    for start, stop in (30, 31), (31, 80):
        model = pickle.loads(pickle.dumps(model))
        model.partial_fit(frame[start:stop], y[start:stop], WEIGHTS[start:stop])
        expected = kind(**settings).fit(X[:stop], y[:stop], WEIGHTS[:stop])
        assert_allclose(model.coef_, expected.coef_, rtol=1e-10)
        assert_allclose(model.intercept_, expected.intercept_, rtol=1e-10)
    assert_array_equal(model.fit(X[:9], Y[:9]).coef_, kind(**settings).fit(X[:9], Y[:9]).coef_)


def test_partial_fit_outlasts_a_spell_of_ill_conditioning():
    hard = np.vstack([1 + 1e-9 * X[:8, :2] + X[:8, 2:3], X[8:, :2]])
    model = estimators.LinearRegression().partial_fit(hard[:8], Y[:8])
    with pytest.raises(jaxreg.InputError, match="too close to dependent"):
        model.predict(hard)
    model.partial_fit(hard[8:], Y[8:]).partial_fit(hard, Y, np.zeros(80))
    assert_allclose(model.coef_, jaxreg.fit(hard, Y).coef, rtol=1e-10)
    model.set_params(fit_intercept=False).fit(X, Y).set_params(fit_intercept=True)
    with pytest.raises(jaxreg.InputError, match="cannot add an intercept"):
        model.partial_fit(X, Y)


@pytest.mark.parametrize("counts", [(78, 2), (40, 39, 1)])
def test_bagging_with_a_rare_class(counts):
    y = np.repeat(np.arange(len(counts)), counts)
    ours, theirs = (
        BaggingClassifier(
            each.LogisticRegression(tol=1e-10, max_iter=1000), 20, random_state=0
        ).fit(X, y)
        for each in (estimators, linear_model)
    )
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-5)
    assert ours.decision_function(X).shape == theirs.decision_function(X).shape
