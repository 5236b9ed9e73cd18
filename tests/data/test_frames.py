"""Dataframes, missing values and sparse matrices, against matrices that are encoded by hand."""

import datetime as dt
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import InputError
from jaxreg.data.matrices import SeparateColumns, StackedRows

LIBRARIES = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
N = 60


@pytest.fixture
def table(rng):
    """Columns of each kind, the matrix that they stand for, and a target."""
    size, days = rng.normal(size=N), rng.integers(19_000, 20_000, N)
    colour = np.array(["red", "blue", "green", None])[np.arange(N) % 4]
    is_new = rng.random(N) < 0.5
    columns = {
        "size": size.tolist(),
        "colour": colour.tolist(),
        "new": is_new.tolist(),
        "sold": [dt.date(1970, 1, 1) + dt.timedelta(int(day)) for day in days],
    }
    levels = [colour == level for level in ("green", "red", None)]
    X = np.column_stack([size, *levels, is_new, days])
    return columns, X, X @ [1, 2, 3, 4, 5, 0.01] + rng.normal(size=N)


@LIBRARIES
def test_every_kind_of_column(frame, table):
    columns, X, y = table
    fit, plain = jaxreg.fit(frame(columns), y), jaxreg.fit(X, y)
    levels = ["colour[green]", "colour[red]", "colour[(missing)]"]
    assert fit.names == ["size", *levels, "new", "sold"]
    assert_allclose(fit.summary().std_error, plain.summary().std_error, rtol=1e-10)
    assert "colour = blue" in str(fit.summary())
    assert "days since 1970-01-01: sold" in str(fit.summary())
    for other in pd.DataFrame, pl.DataFrame, pa.table:
        shuffled = {"extra": [[1]] * N, **dict(reversed(columns.items()))}
        assert_allclose(fit.predict(other(shuffled)), plain.predict(X), rtol=1e-12)
        for row in 0, 3:
            one = other({name: values[row : row + 1] for name, values in columns.items()})
            assert_allclose(fit.interval(one), plain.interval(X[row : row + 1]), rtol=1e-10)


@LIBRARIES
def test_path_and_tune(frame, table):
    columns, X, y = table
    found = jaxreg.path(frame(columns), y, lambdas=5, scale="zscore")
    assert_allclose(found.coef, jaxreg.path(X, y, lambdas=5, scale="zscore").coef, atol=1e-10)
    assert found.names[1] == "colour[green]"
    for loss, labels in (jaxreg.Squared(), y), (jaxreg.Logistic(), np.where(y > 200, "hi", "lo")):
        options = {"lambdas": [0.1, 0.01], "scale": "zscore", "loss": loss}
        found, right = (jaxreg.tune(each, labels, **options) for each in (frame(columns), X))
        assert_allclose(found.scores, right.scores, rtol=1e-9)
        head = frame({name: values[:40] for name, values in columns.items()})
        tail = frame({name: values[40:] for name, values in reversed(columns.items())})
        found = jaxreg.tune(head, labels[:40], validation=(tail, labels[40:]), **options)
        right = jaxreg.tune(X[:40], labels[:40], validation=(X[40:], labels[40:]), **options)
        assert_allclose(found.scores, right.scores, rtol=1e-9)
        assert_allclose(found.best.linear_predictor(tail), right.best.linear_predictor(X[40:]))


@pytest.mark.parametrize(
    ("column", "names"),
    [
        (pd.Categorical(list("baab"), list("cba")), ["v[a]"]),
        (pl.Series(list("baab"), dtype=pl.Enum(list("cba"))), ["v[a]"]),
        (pl.Series(list("baab"), dtype=pl.Categorical), ["v[b]"]),
        (pa.array(list("baab")).dictionary_encode(), ["v[b]"]),
        (pd.array(list("baab"), "string"), ["v[b]"]),
        (pd.Series(list("baab"), dtype=object), ["v[b]"]),
        (pd.Series(list("2112")), ["v[2]"]),
        (pd.Categorical([10, 9, 9, 10]), ["v[10]"]),
        (pd.cut([5, 1, 1, 5], [0, 2, 9]), ["v[(2, 9]]"]),
        (pd.array([True, False, False, True], "boolean"), ["v"]),
        (pd.array([1, 0, 0, 1], "Int8"), ["v"]),
        (pd.arrays.SparseArray([1.0, 0, 0, 1]), ["v"]),
        (pl.Series([1, 0, 0, 1]).cast(pl.Decimal(5, 2)), ["v"]),
    ],
)
def test_dtypes(column, names):
    library = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "pyarrow": pa.table}
    X = library[type(column).__module__.split(".")[0]]({"v": column})
    fit = jaxreg.fit(X, [3, 1, 1, 3])
    assert fit.names == names
    assert_allclose(fit.predict(X), [3, 1, 1, 3])


@pytest.mark.parametrize("frame", [lambda same: same, pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_times_count_days_in_any_unit_and_zone(frame, unit):
    times = pd.Series(pd.to_datetime([0, 12, 36], unit="h")).dt.as_unit(unit)
    zoned = times.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    for column in times, zoned, times - times[0]:
        fit = jaxreg.fit(frame(pd.DataFrame({"t": column})), [1, 2, 4])
        assert_allclose([fit.intercept, *fit.coef], [1, 2])


def test_numbers_as_categories():
    X, y = pd.DataFrame({"origin": [3, 1, 2, 1], "x": [0.0, 0, 0, 1]}), [30, 10, 20, 11]
    fit = jaxreg.fit(X, y, categorical="origin")
    assert fit.names == ["origin[2]", "origin[3]", "x"]
    assert_allclose(fit.predict(pl.DataFrame({"origin": [3.0], "x": [2]})), [32])
    assert_allclose(jaxreg.fit(X.to_numpy(), y, categorical=[0]).predict([[3, 2]]), [32])
    words = [["c", 0], ["a", 0], ["b", 0], ["a", 1]]
    assert_allclose(jaxreg.fit(words, y, categorical=[0]).predict([["c", 2]]), [32])


def test_without_an_intercept_one_column_keeps_all_its_levels():
    X = pd.DataFrame({"a": list("xxyy"), "b": list("uvuv")})
    fit = jaxreg.fit(X, [1, 2, 11, 12], intercept=False)
    assert fit.names == ["a[x]", "a[y]", "b[v]"]
    assert_allclose(fit.coef, [1, 11, 1])


def test_features_leave_indicators_alone_and_factors_reach_them(rng):
    X = pd.DataFrame({"g": list("abc") * 10, "x": rng.random(30)})
    y = X.x**2 + (X.g == "b")
    fit = jaxreg.fit(X, y, features=jaxreg.Polynomial(2))
    assert fit.names == ["x", "x^2", "g[b]", "g[c]"]
    assert_allclose(fit.coef, [0, 1, 1, 0], atol=1e-12)
    for features in jaxreg.Fourier(1, 3.0), jaxreg.RadialBasis(2):
        assert jaxreg.fit(X, y, features=features).rank == 4
    held = jaxreg.fit(X, y, penalty=jaxreg.L1(100.0, factors={"x": 1, "g": 0}))
    assert_array_equal(held.coef != 0, [True, True, False])


def test_rows_of_weight_zero_bring_no_level():
    X = pd.DataFrame({"g": list("abbc")})
    fit = jaxreg.fit(X, [99, 1, 1, 2], weights=[0, 1, 1, 1])
    assert fit.names == ["g[c]"]
    assert fit.score(X, [99, 1, 1, 2], weights=[0, 1, 1, 1]) == pytest.approx(1)


@pytest.fixture
def gappy(rng):
    X, y = rng.normal(5, size=(N, 3)), rng.normal(size=N)
    X[[1, 4], 0] = X[[4, 7, 9], 2] = y[11] = np.nan
    columns = {name: [None if v != v else v for v in X[:, at]] for at, name in enumerate("abc")}
    return columns, X, y, ~np.isnan(X.sum(axis=1) + y)


@LIBRARIES
@pytest.mark.parametrize("features", [None, jaxreg.Polynomial(2)])
def test_missing_numbers_name_all_their_columns(frame, features, gappy):
    with pytest.raises(InputError, match=r"missing in 'a' \(2\), 'c' \(3\).*missing=\"drop\""):
        jaxreg.fit(frame(gappy[0]), np.arange(N), features=features)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table, None])
def test_dropping(frame, gappy, rng):
    columns, X, y, kept = gappy
    given, weights, groups = frame(columns) if frame else X, rng.random(N), np.arange(N) % 7
    fit = jaxreg.fit(given, y, weights=weights, clusters=groups, missing="drop")
    right = jaxreg.fit(X[kept], y[kept], weights=weights[kept], clusters=groups[kept])
    assert fit.n_obs == N - 5
    assert_allclose(fit.summary().std_error, right.summary().std_error)
    assert fit.score(given, y) == pytest.approx(right.score(X[kept], y[kept]))
    assert_allclose(fit.predict(given), X @ right.coef + right.intercept)
    assert_allclose(fit.residuals(given, y), y - X @ right.coef - right.intercept)
    assert_array_equal(np.isnan(fit.interval(given).lower), np.isnan(X).any(axis=1))
    found = jaxreg.tune(given, y, lambdas=3, missing="drop")
    assert_allclose(found.scores, jaxreg.tune(X[kept], y[kept], lambdas=3).scores)


def test_dropping_for_a_classifier(gappy):
    _, X, y, kept = gappy
    labels = [None if each != each else "up" if each > 0 else "down" for each in y]
    fit = jaxreg.fit(X, labels, loss=jaxreg.Logistic(), missing="drop")
    right = jaxreg.fit(X[kept], y[kept] > 0, loss=jaxreg.Logistic())
    assert_allclose(fit.coef, right.coef)
    assert fit.score(X, labels) == right.score(X[kept], y[kept] > 0)
    assert [row for row, label in enumerate(fit.predict(X)) if label is None] == [1, 4, 7, 9]


@LIBRARIES
def test_the_mean_is_that_of_the_training_rows(frame, gappy, rng):
    (columns, X, y, _), weights = gappy, rng.random(N)
    fit = jaxreg.fit(frame(columns), pd.array(y, "Float64"), weights=weights, missing="mean")
    X, y, weights = (np.delete(each, 11, axis=0) for each in (X, y, weights))
    mean = np.ma.average(np.ma.masked_invalid(X), axis=0, weights=weights).data
    right = jaxreg.fit(np.where(np.isnan(X), mean, X), y, weights=weights)
    assert_allclose(fit.coef, right.coef)
    empty = frame({name: [None] for name in columns})
    assert_allclose(fit.predict(empty), right.predict([mean]))


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"hp": ["130", "?", "95", "88"] * 15}, {}, r"'hp' is text that looks like numbers.*'\?'"),
        ({"hp": ["1,5", "2,25"] * 30}, {}, "looks like numbers"),
        ({"day": ["2024-01-02", "2024-03-04"] * 30}, {}, "looks like dates"),
        ({"name": [f"n{at}" for at in range(N)]}, {}, "60 different texts in 60 rows"),
        ({"v": [1.5, "few"] * 30}, {}, "column 'v' of X holds 1.5 and 'few'"),
        ({"v": [[1]] * N}, {}, "column 'v' of X"),
        ({"size": range(N)}, {"categorical": ["sise"]}, "did you mean 'size'"),
        ({"v": range(N)}, {"missing": "zero"}, "missing must be"),
        ({"v": [np.nan] * N}, {"missing": "drop"}, "every row has a missing value"),
        ({"v": [np.nan] * N}, {"missing": "mean"}, "'v' has no values"),
        ({"v": [np.inf, 1] * 30}, {"missing": "drop"}, "infinity"),
    ],
)
def test_bad_columns(columns, options, message):
    with pytest.raises(InputError, match=message):
        jaxreg.fit(pd.DataFrame(columns), np.arange(N), **options)


def test_limits_and_odd_frames():
    with pytest.raises(InputError, match="6,000 levels"):
        jaxreg.fit(np.arange(6000), np.arange(6000), categorical=[0])
    with pytest.raises(InputError, match="2 columns named 'a'"):
        jaxreg.fit(pd.DataFrame([[1, 2]], columns=["a", "a"]), [1])
    with pytest.raises(InputError, match="collect it"):
        jaxreg.fit(pl.LazyFrame({"a": [1]}), [1])
    with pytest.raises(InputError, match="dense copy"):
        jaxreg.fit(scipy.sparse.csr_array((1000, 10**6)), np.ones(1000))


@LIBRARIES
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"colour": ["pink"] * N}, "'colour' holds 'pink', which the fit never saw"),
        ({"size": ["big"] * N}, "'size' holds text, such as 'big', but the fit had numbers"),
        ({"sold": [1.0] * N}, "'sold' holds numbers, but the fit had dates"),
        ({"size": [None] * N}, r"NaN at row 0, column 0 \('size'\)"),
    ],
)
def test_bad_columns_at_predict(frame, table, change, message):
    columns, _, y = table
    with pytest.raises(InputError, match=message):
        jaxreg.fit(frame(columns), y).predict(frame(columns | change))


@pytest.mark.parametrize("kind", ["csr_array", "csc_matrix", "coo_array", "dok_array"])
@pytest.mark.parametrize("shape", [(200, 6), (8, 30)])
def test_sparse_matrices(kind, shape, rng):
    X, y = rng.poisson(0.4, shape), rng.poisson(2, shape[0])
    sparse = getattr(scipy.sparse, kind)(X)
    for options in {}, {"penalty": jaxreg.L1(0.05), "loss": jaxreg.Poisson()}:
        found, right = jaxreg.fit(sparse, y, **options), jaxreg.fit(X, y, **options)
        assert_allclose(found.predict(sparse), right.predict(X), atol=1e-9)
    found, right = (jaxreg.tune(each, y, lambdas=3, loss=jaxreg.Huber(1.0)) for each in (sparse, X))
    assert_allclose(found.scores, right.scores)


@pytest.mark.parametrize("kind", ["sparse", "pandas", "chunks", "levels"])
def test_a_large_input_is_never_dense_whole(kind, rng):
    X, y = rng.normal(size=(200_000, 30)), rng.normal(size=200_000)
    columns = {f"x{at}": X[:, at].copy() for at in range(30)}
    given = {
        "sparse": lambda: scipy.sparse.csr_array(X),
        "pandas": lambda: pd.DataFrame(columns, copy=False),
        "chunks": lambda: pa.Table.from_batches(pa.table(columns).to_batches(7001)),
        "levels": lambda: pd.DataFrame({"g": pd.Categorical(X.argmax(axis=1))}),
    }[kind]()
    jaxreg.fit(pd.DataFrame(X[:9]), y[:9])  # its imports are not to count
    tracemalloc.start()
    predictions = jaxreg.fit(given, y).predict(given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4
    X = np.eye(30)[X.argmax(axis=1)] if kind == "levels" else X
    assert_allclose(predictions, jaxreg.fit(X, y).predict(X), atol=1e-12)


@given(st.lists(st.lists(st.integers(0, 20)), min_size=1, max_size=3), st.data())
def test_pieces_give_the_rows_of_the_whole(cuts, data):
    X = np.arange(20.0 * len(cuts)).reshape(20, -1)
    rows = data.draw(st.slices(20) | st.lists(st.integers(0, 19)).map(lambda a: np.array(a, int)))
    columns = [np.split(column, sorted(at)) for column, at in zip(X.T, cuts, strict=True)]
    assert_array_equal(SeparateColumns(columns)[rows], X[rows])
    assert_array_equal(StackedRows(*np.split(X, sorted(cuts[0])))[rows], X[rows])
