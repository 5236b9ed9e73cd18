"""The dense, categorical and sparse forms of one X give one answer, by any of their routes."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from optimality import violations
from scipy import sparse
from sklearn import linear_model
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

import jaxreg
from jaxreg import L1, L2, ElasticNet, InputError, estimators
from jaxreg.data import encoding
from jaxreg.design.design import Design
from jaxreg.linalg import sparse_blocks
from jaxreg.solvers import conjugate_gradients, newton, problem

LOSSES = {
    "squared": jaxreg.Squared(),
    "logistic": jaxreg.Logistic(),
    "poisson": jaxreg.Poisson(),
    "softmax": jaxreg.Softmax(),
    "huber": jaxreg.Huber(0.7),
}
PENALTIES = {"none": None, "ridge": L2(0.02), "lasso": L1(0.01), "net": ElasticNet(0.02)}


@pytest.fixture(autouse=True)
def small_chunks_of_codes(monkeypatch):
    monkeypatch.setattr(encoding, "_are_codes_quicker", lambda *_: True)
    monkeypatch.setattr("jaxreg.data.dataset._SPARSE_WORK", 500)
    monkeypatch.setattr("jaxreg.data.matrices._LEAST_SPARSE_CELLS", 0)


def take_the_routes_of_large_problems(monkeypatch):
    monkeypatch.setattr(problem, "_LARGEST_SHARED_GRAM", 0)
    monkeypatch.setattr(problem, "_gram_is_quicker", lambda *_: False)
    monkeypatch.setattr("jaxreg.solvers.working_sets._LEAST_COLUMNS", 0)
    monkeypatch.setattr(conjugate_gradients, "_QUICK_HESSIAN", 0)
    monkeypatch.setattr(conjugate_gradients, "_USUAL_PRODUCTS", 0)
    monkeypatch.setattr(conjugate_gradients, "_LEAST_PRODUCTS", 500)


def targets(linear, rng):
    n = len(linear)
    noisy = linear + rng.standard_t(5, n)
    return {
        "squared": noisy,
        "huber": noisy,
        "logistic": (linear > rng.logistic(size=n)).astype(int),
        "poisson": rng.poisson(np.exp(linear / 2)),
        "softmax": np.digitize(linear + rng.logistic(size=n), [-0.7, 0.7]),
    }


def untidy(X):
    """As CSR with each value stored as two halves, in falling order of the columns."""
    rows, columns = np.nonzero(X[:, ::-1])
    columns = X.shape[1] - 1 - columns
    starts = 2 * np.append(0, np.bincount(rows, minlength=len(X)).cumsum())
    return sparse.csr_matrix(((X[rows, columns] / 2).repeat(2), columns.repeat(2), starts), X.shape)


def forms(rng, intercept, has_rare_level, n=300):
    """There is a column of zeros, one far from zero, a level in most rows, and a row of zeros."""
    table = pd.DataFrame(
        {
            "town": rng.choice(list("abcde"), n),
            "dose": rng.exponential(size=n) * (rng.random(n) < 0.3),
            "kind": rng.choice(list("pq"), n, p=[0.08, 0.92]),
            "never": 0.0,
            "year": rng.normal(2000 * intercept, 3, n),
        }
    )
    if not intercept:
        table.loc[0, ["dose", "year"]] = 0.0
    if has_rare_level:
        table.loc[1, "town"] = "f"
    town, kind = (pd.get_dummies(table[name]).to_numpy(float) for name in ("town", "kind"))
    X = np.column_stack([town[:, intercept:], table.dose, kind[:, 1:], table.never, table.year])
    linear = town[:, 1] - town[:, 2] + table.dose.to_numpy() / 2 + (X[:, -1] - X[5, -1]) / 9
    return X, [table, untidy(X), sparse.csc_array(X)], targets(linear - linear.mean(), rng)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("loss", LOSSES)
def test_every_form_agrees(rng, monkeypatch, loss, penalty, is_large):
    # Unpenalised, a level with one row would separate.
    has_rare_level = penalty != "none" or loss == "squared"
    problems = []
    for intercept in True, False:
        X, others, ys = forms(rng, intercept, has_rare_level)
        some_weights = np.append([1, 1], rng.integers(0, 4, len(X) - 2) / 2)
        for weights, scale in (
            (None, None),
            (some_weights, "zscore"),
            (None, "max"),
            (some_weights, None),
        ):
            options = {"weights": weights, "scale": scale, "intercept": intercept}
            options |= {"loss": LOSSES[loss], "penalty": PENALTIES[penalty]}
            problems.append((X, others, ys[loss], options, jaxreg.fit(X, ys[loss], **options)))
    if is_large:
        take_the_routes_of_large_problems(monkeypatch)
    for X, others, y, options, expected in problems:
        for form in [X, *others]:
            found = jaxreg.fit(form, y, **options)
            assert_allclose(found.coef, expected.coef, rtol=1e-10, atol=1e-10)
            assert_allclose(found.linear_predictor(form), expected.linear_predictor(X), atol=1e-10)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("penalty", [L1(), L2()])
@pytest.mark.parametrize("loss", ["squared", "logistic", "softmax"])
@pytest.mark.slow
def test_paths_and_folds_agree(rng, monkeypatch, loss, penalty, is_large):
    X, others, ys = forms(rng, True, False)
    options = {"loss": LOSSES[loss], "penalty": penalty, "lambdas": 5, "scale": "zscore"}
    y = ys[loss]
    path, tuned = jaxreg.path(X, y, **options), jaxreg.tune(X, y, cv=3, **options)
    validated = jaxreg.tune(X[:200], y[:200], validation=(X[200:], y[200:]), **options)
    if is_large:
        take_the_routes_of_large_problems(monkeypatch)
        monkeypatch.setattr("jaxreg.solvers.cross_validation._MOST_GROUPS", 0)
    for form in others:
        assert_allclose(jaxreg.path(form, y, **options).coef, path.coef, atol=1e-10)
        assert_allclose(jaxreg.tune(form, y, cv=3, **options).scores, tuned.scores, rtol=1e-10)
        found = jaxreg.tune(form[:200], y[:200], validation=(form[200:], y[200:]), **options)
        assert_allclose(found.scores, validated.scores, rtol=1e-10)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_statistics_and_streams_agree(rng, loss):
    X, others, ys = forms(rng, True, False)
    y, options = ys[loss], {"loss": LOSSES[loss], "cov": "HC1"}
    expected = jaxreg.fit(X, y, **options)
    rtol = 1e-9 if loss == "squared" else 2e-7  # Newton's last Hessian is that far from the answer
    for form in others:
        batches = [(form[:120], y[:120]), (form[120:], y[120:])]
        for found in jaxreg.fit(form, y, **options), jaxreg.fit_batches(batches, **options):
            assert_allclose(found.summary().std_error, expected.summary().std_error, rtol)
            assert_allclose(found.score(form, y), expected.score(X, y), rtol=1e-10)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_dependent_indicators_cost_no_further_pass(rng, monkeypatch, is_weighted):
    town = rng.integers(12, size=500)
    table = pd.DataFrame({"town": town, "county": town // 4, "x": rng.random(500)})
    y, weights = town + rng.standard_normal(500), rng.random(500) + 0.5 if is_weighted else None
    X = np.column_stack([np.eye(12)[town, 1:], np.eye(3)[town // 4, 1:], table.x])
    expected = jaxreg.fit(X, y, weights=weights)
    rows, dense = [], sparse_blocks.CategoricalBlock.dense
    monkeypatch.setattr(
        sparse_blocks.CategoricalBlock,
        "dense",
        lambda b, c=None: rows.append(b.shape[0]) or dense(b, c),
    )
    found = jaxreg.fit(table, y, weights=weights, categorical=["town", "county"])
    assert_allclose(found.coef, expected.coef, rtol=1e-11)
    assert found.rank == 12
    assert sum(rows) < 100  # the sample that the shift comes from


def words(rng, n, d, each=12):
    odds = 1 / (1 + np.arange(d))
    cells = np.arange(n).repeat(each), rng.choice(d, n * each, p=odds / odds.sum())
    X = sparse.csr_array((np.ones(n * each), cells), (n, d))
    linear = X @ (rng.standard_normal(d) * (np.arange(d) < 200)) / 3
    return X, targets(linear - linear.mean(), rng)


@pytest.mark.parametrize("penalty", [L2(1e-3), L1(3e-3)])
@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson", "huber"])
@pytest.mark.slow
def test_a_million_columns(rng, monkeypatch, loss, penalty):
    monkeypatch.setattr("jaxreg.data.dataset._SPARSE_WORK", 2**18)
    X, ys = words(rng, 3000, 10**6)
    y = ys[loss]
    tracemalloc.start()
    fit = jaxreg.fit(X, y, loss=LOSSES[loss], penalty=penalty)
    fit.predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * fit.coef.nbytes
    (used,) = np.nonzero(X.sum(axis=0))
    assert np.count_nonzero(fit.coef[used]) == np.count_nonzero(fit.coef) > 5
    params = fit.coef[used], fit.intercept
    errors = violations(loss, X[:, used].toarray(), y, params, penalty, loss=LOSSES[loss])
    assert errors.max() < 1e-10 * penalty.lam


@pytest.mark.parametrize("has_room", [True, False])
def test_a_faint_penalty_on_raw_counts_converges_or_raises(rng, monkeypatch, has_room):
    X, ys = words(rng, 600, 900)
    y, options = ys["logistic"], {"loss": jaxreg.Logistic(), "penalty": L2(1e-9)}
    take_the_routes_of_large_problems(monkeypatch)
    monkeypatch.setattr(problem, "_SMALL_CELLS", 0)
    monkeypatch.setattr(conjugate_gradients, "MOST_PRODUCTS", 20)
    if has_room:
        params = jaxreg.fit(X, y, **options).params
        assert violations("logistic", X.toarray(), y, params, L2(1e-9)).max() < 1e-14
    else:
        monkeypatch.setattr(newton, "LARGEST_FACTOR", 100)
        with pytest.raises(jaxreg.ConvergenceError, match="too ill-conditioned"):
            jaxreg.fit(X, y, **options)


def test_softmax_with_too_many_coefficients_for_a_hessian(rng):
    y = rng.integers(130, size=2000)
    X = rng.standard_normal((130, 200))[y] / 4 + rng.standard_normal((2000, 200)) + 5
    fit = jaxreg.fit(X, y, loss=jaxreg.Softmax(), penalty=L2(0.01))
    residuals = (fit.predict_proba(X) - np.eye(130)[y]) / len(y)
    assert abs(X.T @ residuals + 0.01 * fit.coef).max() < 1e-13
    assert abs(residuals.sum(axis=0)).max() < 1e-14
    with pytest.raises(InputError, match="except with penalty=L2"):
        jaxreg.fit(X, y, loss=jaxreg.Softmax())


def test_large_sparse_input_is_refused_with_the_cause(rng):
    X, ys = words(rng, 30_000, 200_000, each=3)
    with pytest.raises(InputError, match="unless a penalty"):
        jaxreg.fit(X, ys["squared"])
    fit = jaxreg.fit(X, ys["squared"], penalty=L2(0.1))
    first, column = X.indptr[20_000], X.indices[X.indptr[20_000]]
    for value, found in (np.nan, "NaN"), (-np.inf, "infinity"), (1e200, r"1e\+200"):
        X.data[first] = value
        with pytest.raises(InputError, match=f"X holds {found} at row 20000, column {column}"):
            jaxreg.fit(X, ys["squared"], penalty=L2(0.1))
    X.data[first] = np.nan
    with pytest.raises(InputError, match="NaN at row 20000"):
        fit.predict(X)
    dropping = jaxreg.fit(X, ys["squared"], penalty=L2(0.1), missing="drop")
    assert dropping.n_obs == 29_999
    assert np.flatnonzero(np.isnan(dropping.predict(X))).tolist() == [20_000]


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("LogisticRegression", {}, {"solver": "newton-cg"}),
        ("Ridge", {}, {}),
        ("Lasso", {"alpha": 1e-3}, {"max_iter": 10**5}),
    ],
)
def test_the_estimators_follow_a_vectoriser(rng, monkeypatch, name, ours, theirs):
    X, ys = words(rng, 800, 30_000)
    texts = [" ".join(f"w{at}" for at in row) for row in np.split(X.indices, X.indptr[1:-1])]
    monkeypatch.setattr(Design, "_find_statistics", None)
    found, expected = (
        make_pipeline(TfidfVectorizer(), model).fit(texts, ys["logistic"])[-1].coef_
        for model in (
            getattr(estimators, name)(**ours),
            getattr(linear_model, name)(tol=1e-13, **ours, **theirs),
        )
    )
    assert_allclose(found, expected, atol=1e-8)
