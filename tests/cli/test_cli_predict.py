import io
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import jaxreg
from jaxreg.cli.app import app


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def frame(result):
    assert result.exit_code == 0, result.stderr
    return pd.read_csv(io.StringIO(result.stdout))


@pytest.fixture
def predict(tmp_path):
    def invoke(fit, table, *options):
        fit.save(tmp_path / "model.json")
        text = table if isinstance(table, str) else table.to_csv(index=False)
        (tmp_path / "new.csv").write_text(text)
        return command("predict", tmp_path / "model.json", tmp_path / "new.csv", *options)

    return invoke


def test_every_row_gets_a_row_in_order(predict, homes):
    fit = jaxreg.fit(homes.drop(columns="y"), homes.y, categorical="rooms")
    expected = fit.predict(homes)
    homes.loc[[0, 7, 59], "area"] = homes.loc[9] = homes.loc[11, "town"] = None
    expected[[0, 7, 9, 11, 59]] = np.nan
    result = predict(fit, homes.iloc[:, ::-1].rename(columns=str.upper))
    assert list(frame(result)) == ["prediction"]
    assert_allclose(frame(result).prediction, expected, rtol=1e-13)
    assert "5 of 60 rows have no prediction" in result.stderr
    assert frame(predict(fit, homes[:1])).prediction.isna().tolist() == [True]
    assert predict(fit, homes[:0]).stdout == "prediction\n"


def test_intervals_weights_and_offsets(predict, homes):
    fit = jaxreg.fit(homes[["area"]], homes.y, offset=homes.rooms, weights=homes.rooms)
    assert "--offset" in predict(fit, homes).stderr
    options = "--offset rooms --weights rooms --interval prediction --level 0.8"
    found = frame(predict(fit, homes, *options.split()))
    bounds = fit.interval(homes, level=0.8, weights=homes.rooms, offset=homes.rooms)
    assert_allclose([found.lower, found.upper], bounds, rtol=1e-13)


def test_a_classifier_gives_labels_and_probabilities(predict, homes):
    fit = jaxreg.fit(homes[["area", "y"]], homes.town, loss=jaxreg.Softmax())
    found = frame(predict(fit, homes, "--keep", "rooms"))
    assert list(found)[:3] == ["rooms", "prediction", "probability[Bath]"]
    assert_array_equal(found.prediction, fit.predict(homes))
    assert_allclose(found.iloc[:, 2:], fit.predict_proba(homes))


def test_an_unseen_category_is_named_and_the_earlier_output_stays(predict, homes, tmp_path):
    fit, out = jaxreg.fit(homes[["town"]], homes.y), tmp_path / "out.csv"
    assert predict(fit, "town\nYORK\n", "--out", out).exit_code == 0
    earlier = out.read_text()
    assert "'Rome' in data row 2" in predict(fit, "town\nYork\nRome\n", "--out", out).stderr
    assert out.read_text() == earlier
    found = frame(predict(fit, "town\nYork\nRome\n", "--unseen", "blank"))
    assert_allclose(found.prediction, [homes.y[homes.town == "York"].mean(), np.nan])


def test_models_of_arrays_several_targets_dates_and_means(predict, homes):
    fit = jaxreg.fit(homes[["area", "rooms"]].to_numpy(), homes[["y", "area"]])
    found = frame(predict(fit, homes[["area", "rooms"]]))
    assert list(found) == ["prediction[y]", "prediction[area]"]
    assert "2 unnamed inputs and the table 4" in predict(fit, homes).stderr
    homes["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(homes.index, "D")
    homes.loc[3, "area"], homes["flag"] = np.nan, homes.rooms > 2
    fit = jaxreg.fit(homes[["day", "area", "flag"]], homes.y, missing="mean", categorical="flag")
    assert_allclose(frame(predict(fit, homes)).prediction, fit.predict(homes), rtol=1e-12)


def test_text_is_not_a_formula_in_the_output(predict):
    fit = jaxreg.fit(
        pd.DataFrame({"x": [0, 1, 2, 3]}), ["=1+1", "b", "=1+1", "b"], loss=jaxreg.Logistic()
    )
    found = frame(predict(fit, "x,@note\n0,+cmd\n3,-1.5\n", "--keep", "@note"))
    assert found.iloc[:, :2].to_dict("list") == {
        "'@note": ["'+cmd", "-1.5"],
        "prediction": ["'=1+1", "b"],
    }


def test_mistakes(predict, homes, tmp_path):
    fit = jaxreg.fit(homes[["area"]], homes.y, penalty=jaxreg.L1(0.1))
    assert "no column 'area'; did you mean 'areas'" in predict(fit, "areas\n1\n").stderr
    assert "holds 'big'" in predict(fit, "area\nbig\n").stderr
    assert "interval" in predict(fit, homes, "--interval", "confidence").stderr
    assert "is an input" in predict(fit, homes, "--out", tmp_path / "model.json").stderr
    assert "not valid JSON" in command("predict", *[tmp_path / "new.csv"] * 2).stderr
    assert "No such file" in command("predict", "absent.json", tmp_path / "new.csv").stderr


def as_it_stands(path):
    return path.read_bytes(), []


def with_windows_line_ends(path):
    return b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"), []


def read(path):
    return pd.read_csv(path, sep=None, engine="python", na_values="?")


def as_european_excel(path):
    text = read(path).to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
    return f"sep=;\r\n{text};;;\r\n;;;\r\n".encode("cp1252"), []


def as_unicode_text(path):
    text = read(path).to_csv(sep="\t", index=False, lineterminator="\r\n")
    return text.encode("utf-16"), ["--encoding", "utf-16"]


HEART = "--loss logistic --columns sbp,tobacco,ldl,famhist,obesity,alcohol,age"


@pytest.mark.parametrize(
    "save", [as_it_stands, with_windows_line_ends, as_european_excel, as_unicode_text]
)
@pytest.mark.parametrize(
    ("name", "target", "options", "n_obs", "figures"),
    [
        (
            "Advertising.csv",
            "Sales",
            "",
            200,
            {
                "intercept": "2.938889",
                "TV": "0.045765",
                "Newspaper": "-0.001037",
                "r_squared": "0.8972",
            },
        ),
        (
            "Auto.csv",
            "mpg",
            "",
            392,
            {"intercept": "-17.218435", "year": "0.750773", "r_squared": "0.8215"},
        ),
        (
            "SAheart.csv",
            "chd",
            HEART,
            462,
            {"intercept": "-4.130", "famhist[Present]": "0.939", "age": "0.043"},
        ),
        (
            "california_housing.csv",
            "median_house_value",
            "",
            20_433,
            {"r_squared": "0.64646383", "median_income": "39259.57"},
        ),
        ("prostate.tsv", "lpsa", "--exclude train", 97, {"lcavol": "0.564", "r_squared": "0.6634"}),
        ("winequality-red.csv", "quality", "", 1599, {"alcohol": "0.2762", "r_squared": "0.3606"}),
    ],
)
def test_published_tables(reference_data, tmp_path, save, name, target, options, n_obs, figures):
    source, path, model = reference_data / "real" / name, tmp_path / name, tmp_path / "model.json"
    content, more = save(source)
    path.write_bytes(content)
    result = command(
        "fit", path, "--target", target, *options.split(), *more, "--json", "--out", model
    )
    found = json.loads(result.stdout)
    assert found["n_obs"] == n_obs
    for key, figure in figures.items():
        assert f"{(found | found['coef'])[key]:.{len(figure.split('.')[1])}f}" == figure
    predicted, table = frame(command("predict", model, path, *more)).prediction, read(source)
    assert (len(predicted), predicted.count()) == (len(table), n_obs)
    assert_allclose(predicted, jaxreg.load(model).predict(table), 0, 1e-13 * predicted.max())


def test_no_row_of_data_is_taken_for_the_header(predict, rng):
    X, y = rng.standard_normal((9, 2)), rng.standard_normal(9)
    for header in "0,1", "a,b":
        assert len(frame(predict(jaxreg.fit(X, y), f"{header}\n1,2\n1e-05,3\nNA,NA\n7,8\n"))) == 4
    assert "no header row" in predict(jaxreg.fit(X, y), "1e0,2e0\n3e0,4e0\n").stderr
    assert "no column '0'" in predict(jaxreg.fit(pd.DataFrame(X), y), "a,b\n5,6\n1,0\n2,3\n").stderr


@pytest.mark.parametrize("levels", [["NA", "EU", None], ["a ", "a", "A"], ["?", "", "b"]])
def test_a_cell_that_is_a_level_is_that_level(predict, levels):
    table = pd.DataFrame({"x": [0, 1] * 3, "g": levels * 2})
    fit = jaxreg.fit(table, [1, 5, 9, 2, 4, 8])
    assert_allclose(frame(predict(fit, table)).prediction, fit.predict(table))
