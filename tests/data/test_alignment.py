"""Rows are paired by position, so pandas objects whose labels are in another order are refused."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import InputError, Params, estimators, metrics, plot

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.normal(size=20), "w": RNG.random(20), "g": np.arange(20) % 4})
TABLE["y"] = 2 * TABLE.x + RNG.normal(size=20)
X, Y, W, G = TABLE[["x"]], TABLE.y, TABLE.w, TABLE.g
SORTED = X.sort_values("x")
FIT = jaxreg.fit(X, Y)
CLASSIFIER = jaxreg.fit(X, G > 1, loss=jaxreg.Logistic())
START = Params(np.zeros(1), 0.0)


def test_the_error_gives_both_remedies():
    table = pd.DataFrame({"x": [3, 1, 4, 2, 5], "y": [6, 2, 8, 4, 10]})
    inputs = table[["x"]].sort_values("x")
    with pytest.raises(InputError, match=r"y\.loc\[X\.index\].*y\.to_numpy\(\)"):
        jaxreg.fit(inputs, table.y)
    assert_allclose(jaxreg.fit(inputs, table.y.loc[inputs.index]).coef, 2)
    assert_allclose(jaxreg.fit(inputs, table.y.to_numpy()).coef, 1)
    assert_allclose(estimators.LinearRegression().fit(inputs, table.y).coef_, 1)


CALLS = {
    "weights": lambda: jaxreg.fit(X, Y, weights=W[::-1]),
    "offset": lambda: jaxreg.fit(X, Y, offset=W[::-1]),
    "clusters": lambda: jaxreg.fit(X, Y, clusters=G[::-1]),
    "weights against y": lambda: jaxreg.fit(X.to_numpy(), Y, weights=W[::-1]),
    "path": lambda: jaxreg.path(SORTED, Y),
    "tune": lambda: jaxreg.tune(SORTED, Y),
    "validation": lambda: jaxreg.tune(X, Y, validation=(SORTED, Y)),
    "masks": lambda: jaxreg.tune(X, Y, cv=[((G > 0)[::-1], (G == 0)[::-1])]),
    "sweep": lambda: jaxreg.sweep(SORTED, Y),
    "batches": lambda: jaxreg.fit_batches([(X, Y), (SORTED, Y)]),
    "summary": lambda: jaxreg.RowSummary().update(SORTED, Y),
    "shard": lambda: jaxreg.shard(SORTED, Y),
    "Dask": lambda: jaxreg.fit(dd.from_pandas(SORTED, npartitions=2, sort=False), Y),
    "score": lambda: FIT.score(SORTED, Y),
    "accuracy": lambda: CLASSIFIER.score(SORTED, G > 1),
    "predict": lambda: FIT.predict(SORTED, offset=W),
    "interval": lambda: FIT.interval(SORTED, weights=W),
    "residuals": lambda: FIT.residuals(SORTED, Y),
    "leverage": lambda: FIT.leverage(SORTED, W),
    "cook": lambda: FIT.cooks_distance(X.to_numpy(), Y, W[::-1]),
    "mse": lambda: metrics.mse(Y, Y[::-1]),
    "labels": lambda: metrics.accuracy(G, G, W[::-1]),
    "auc": lambda: metrics.roc_auc(G > 1, W[::-1]),
    "split": lambda: jaxreg.split(SORTED, stratify=G),
    "curve": lambda: plot.fitted_curve(FIT, SORTED, Y),
    "qq": lambda: plot.qq(FIT, SORTED, Y),
    "contours": lambda: plot.contours(FIT, SORTED, Y),
    "cost": lambda: jaxreg.cost(START, SORTED, Y),
    "solve": lambda: jaxreg.solve(X, Y, weights=W[::-1]),
    "train": lambda: jaxreg.train(START, SORTED, Y, 0.1),
    "check_gradient": lambda: jaxreg.check_gradient(START, SORTED, Y),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_argument_with_a_value_for_each_row(name):
    with pytest.raises(InputError, match="in another order"):
        CALLS[name]()


labels = st.lists(st.sampled_from(["a", "b", 3, None]), min_size=3, max_size=3)


@given(labels, labels)
def test_only_the_same_labels_in_another_order_are_refused(first, second):
    x, y = (pd.Series([1.0, 2, 4], pd.Index(each, object)) for each in (first, second))
    if first != second and sorted(map(str, first)) == sorted(map(str, second)):
        with pytest.raises(InputError, match="in another order"):
            jaxreg.fit(x, y)
    else:
        assert_allclose(jaxreg.fit(x, y).coef, 1)


def test_an_index_of_two_levels_and_a_lagged_target():
    panel = TABLE.set_index([G, TABLE.index])
    with pytest.raises(InputError, match="in another order"):
        jaxreg.fit(panel[["x"]].sort_index(), panel.y)
    lagged = jaxreg.fit(X[:-1], Y[1:])
    assert lagged.coef == jaxreg.fit(X[:-1].to_numpy(), Y[1:].to_numpy()).coef
