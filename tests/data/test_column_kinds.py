"""Ordered classes, masks, dates and the less usual dtypes, against plain arrays."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import InputError, Logistic, Softmax, estimators, metrics

X = np.repeat([0.0, 1], 4)
LABELS = ["low", "low", "low", "high", "low", "high", "high", "high"]
ORDERED = [
    pd.Categorical(LABELS, ["low", "unused", "high"]),
    pd.Series(pd.Categorical(LABELS, ["low", "high"], ordered=True)),
    pd.DataFrame({"y": pd.Categorical(LABELS, ["low", "high"])}),
    pl.Series(LABELS, dtype=pl.Enum(["low", "high"])),
]
Y = np.array([1.0, 3, 2, 5, 4, 7, 9, 8])


@pytest.mark.parametrize("y", ORDERED)
def test_the_order_of_ys_categories_counts(y):
    halves = [(X[:3], y[:3]), (X[3:], y[3:])]
    tuned = jaxreg.tune(X[1:7], y[1:7], validation=(X[::7], y[::7]), loss=Logistic(), penalty=None)
    for fit in (
        jaxreg.fit(X, y, loss=Logistic()),
        jaxreg.fit_batches(halves, loss=Logistic()),
        tuned.best,
    ):
        assert_allclose(fit.coef, np.log(9))
        assert fit.classes.tolist() == ["low", "high"]
        assert "Log-odds of 'high' against 'low'" in str(fit.summary())
    chances = fit.predict_proba(X)
    assert_allclose(metrics.log_loss(y, chances), -0.75 * np.log(0.75) - 0.25 * np.log(0.25))
    assert metrics.roc_auc(y, chances) == 0.75
    assert metrics.confusion_matrix(y, ["low"] * 8).tolist() == [[4, 0], [4, 0]]


def test_softmax_keeps_the_order_and_the_estimator_sorts():
    y = pd.Categorical(list("smlsmlsl"), list("sml"))
    own, plain = (jaxreg.fit(X, each, loss=Softmax()) for each in (y, np.asarray(y)))
    assert_allclose(own.coef, plain.coef[:, ::-1], atol=1e-15)  # one of them is zero
    assert "Class 's'" in own.summary(target=0).title
    model = estimators.LogisticRegression(C=np.inf).fit(X[:, None], ORDERED[1])
    assert_allclose(model.coef_, -np.log(9))
    assert (
        metrics.roc_auc(ORDERED[1], model.predict_proba(X[:, None]), classes=model.classes_) == 0.75
    )


def test_masked_means_missing():
    table = np.ma.masked_equal(
        np.column_stack([[0, 0, 1, 1, 9, 9, 0, 1], [1, 2, 3, 9, 5, 6, 8, 4]]), 9
    )
    plain = pd.DataFrame(table.astype(float).filled(np.nan)).add_prefix("x")
    for options in {"categorical": 0, "missing": "drop"}, {"missing": "mean"}, {"missing": "drop"}:
        found, expected = (jaxreg.fit(each, Y, **options) for each in (table, plain))
        assert (found.names, found.n_obs) == (expected.names, expected.n_obs)
        assert_allclose(found.predict(table), expected.predict(plain))
    with pytest.raises(InputError, match="row 3, column 2"):
        jaxreg.fit(table, Y, categorical=0)
    for groups in table[:, 0], np.ma.masked_equal(list("aabb??ab"), "?"):
        with pytest.raises(InputError, match="clusters has a missing label at row 4"):
            jaxreg.fit(X, Y, clusters=groups)
    with pytest.raises(ValueError, match="NaN"):
        estimators.Ridge().fit(table, Y)
    assert np.isnan(jaxreg.Polynomial(2)(table[:, 0])[4]).all()


MONTHS = pd.date_range("2020-01-01", periods=8, freq="MS", name="day")


@pytest.mark.parametrize(
    "dates",
    [
        MONTHS,
        MONTHS.tz_localize("UTC").tz_convert("Asia/Kolkata"),
        MONTHS.to_numpy(),
        MONTHS.to_numpy().astype("M8[M]")[:, None],
        list(MONTHS.date),
        [[day] for day in MONTHS.date],
        pa.array(MONTHS),
        MONTHS.to_period("M").array,
        MONTHS.to_period("M"),
        pd.DataFrame({"day": MONTHS.to_period("M")}),
        MONTHS - dt.datetime(1970, 1, 1),
    ],
)
def test_dates_in_any_container(dates):
    fit, expected = jaxreg.fit(dates, Y), jaxreg.fit(MONTHS.to_series(), Y)
    assert_array_equal(np.append(*fit.params), np.append(*expected.params))
    assert_array_equal(fit.predict(dates), expected.predict(MONTHS.to_series()))


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128])
def test_integers_of_128_bits(dtype):
    counts = pl.Series("n", [1, 2, 2, 1, 3, 3, 1, 2])
    wide = counts.cast(dtype)
    assert_allclose(jaxreg.fit(wide.to_frame(), Y).coef, jaxreg.fit(counts, Y).coef)
    found, expected = (jaxreg.fit(Y, each, weights=each, clusters=each) for each in (wide, counts))
    assert_allclose(found.summary().std_error, expected.summary().std_error)
    assert jaxreg.fit(wide, Y, categorical="n").names == ["n[2]", "n[3]"]


def test_arrows_string_views_and_names_like_patterns():
    expected = jaxreg.fit(pd.DataFrame({"^a.*$": LABELS, "ab": X}), Y)
    views = pa.table({"^a.*$": pa.array(LABELS, pa.string_view()), "ab": X})
    polars = pl.DataFrame({"^a.*$": pl.Series(LABELS, dtype=pl.Categorical), "ab": X})
    coded = polars.to_arrow(compat_level=pl.CompatLevel.newest())
    for table in views, views.to_pandas(types_mapper=pd.ArrowDtype), polars, coded:
        assert_allclose(jaxreg.fit(table, Y).coef, expected.coef)
    reordered = pl.DataFrame({"ab": X, "^a.*$": LABELS})
    assert_allclose(expected.predict(reordered), expected.predict(views))
