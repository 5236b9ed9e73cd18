"""Published answers. The data come from JAXREG_REFERENCE_DATA."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Polynomial

NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
NIST += [f"Wampler{number}" for number in range(1, 6)]


def nist(folder, name):
    case = json.loads((folder / "nist/certified.json").read_text())[name]
    numbers = {key: np.array(case[key], float) for key in ("x", "y", "beta", "se")}
    return case | numbers


@pytest.mark.parametrize("name", NIST)
@pytest.mark.parametrize("copies", [1, 3000])
def test_nist_to_thirteen_digits(reference_data, rng, name, copies):
    case = nist(reference_data, name)
    n, p = len(case["y"]), len(case["beta"])
    rows = rng.permutation(n * copies) % n
    features = Polynomial(case["degree"]) if case.get("degree") else None
    fit = jaxreg.fit(
        case["x"][rows], case["y"][rows], features=features, intercept=case["intercept"]
    )
    summary = fit.summary()
    assert_allclose(summary.estimate, case["beta"], rtol=1e-13)
    assert_allclose(summary.r_squared, float(case["r2"]), rtol=1e-10)
    if case["se"].all():
        shrink = np.sqrt((n - p) / (n * copies - p))
        assert_allclose(summary.std_error, case["se"] * shrink, rtol=1e-10)


def test_filip_as_a_ready_made_matrix(reference_data):
    case = nist(reference_data, "Filip")
    fit = jaxreg.fit(case["x"].reshape(-1, 1) ** np.arange(1, 11), case["y"])
    assert_allclose([fit.intercept, *fit.coef], case["beta"], rtol=1e-7)
    assert fit.rank == 10


def test_bishop(reference_data):
    x, t = np.loadtxt(reference_data / "real/curvefitting.txt")
    for degree, right in [(0, [0.19]), (1, [0.82, -1.27]), (3, [0.31, 7.99, -25.43, 17.37])]:
        estimate = jaxreg.fit(x, t, features=Polynomial(degree)).summary().estimate
        assert_allclose(estimate, right, atol=0.005)
    x = np.arange(10) / 9
    fit = jaxreg.fit(x, t, features=Polynomial(9))
    assert_allclose(fit.coef[-1], 125201.4, atol=0.05)
    assert_allclose(fit.residuals(x, t), 0, atol=1e-8)


def test_advertising(reference_data):
    table = pd.read_csv(reference_data / "real/Advertising.csv", index_col=0)
    summary = jaxreg.fit(table.drop(columns="Sales"), table["Sales"]).summary()
    assert summary.names == ["(intercept)", "TV", "Radio", "Newspaper"]
    assert_allclose(summary.estimate, [2.938889, 0.045765, 0.188530, -0.001037], atol=5e-7)
    assert_allclose(summary.std_error, [0.311908, 0.001395, 0.008611, 0.005871], atol=5e-7)
    assert (round(summary.r_squared, 4), round(summary.f_statistic, 1)) == (0.8972, 570.3)


def test_prostate(reference_data):
    table = pd.read_csv(reference_data / "real/prostate.tsv", sep="\t", index_col=0)
    train, y = table.pop("train") == "T", table.pop("lpsa")
    X = (table - table.mean()) / table.std()
    fit = jaxreg.fit(X[train], y[train])
    right = [2.465, 0.680, 0.263, -0.141, 0.210, 0.305, -0.288, -0.021, 0.267]
    assert_allclose(fit.summary().estimate, right, atol=5e-4)
    assert round(np.mean(fit.residuals(X[~train], y[~train]) ** 2), 3) == 0.521


def test_california_with_every_dummy(reference_data):
    table = pd.get_dummies(pd.read_csv(reference_data / "real/california_housing.csv").dropna())
    y = table.pop("median_house_value")
    summary = jaxreg.fit(table, y).summary()
    assert (summary.n_obs, round(summary.r_squared, 8)) == (20_433, 0.64646383)
    assert round(summary.to_dataframe().estimate["median_income"], 2) == 39259.57
    assert summary.identified.tolist() == [False] + 8 * [True] + 5 * [False]


def test_saheart(reference_data):
    table = pd.read_csv(reference_data / "real/SAheart.csv")
    table["famhist"] = table["famhist"] == "Present"
    X = table[["sbp", "tobacco", "ldl", "famhist", "obesity", "alcohol", "age"]]
    summary = jaxreg.fit(X, table["chd"], loss=jaxreg.Logistic()).summary()
    right = [-4.130, 0.006, 0.080, 0.185, 0.939, -0.035, 0.001, 0.043]
    assert_allclose(summary.estimate, right, atol=5e-4)
    assert round(summary.std_error[0], 3) == 0.964
