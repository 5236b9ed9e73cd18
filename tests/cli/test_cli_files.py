"""How the command reads its input as a whole, and how it writes its output."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from test_cli_predict import command, frame

import jaxreg
from jaxreg.api import tune as tuning
from jaxreg.cli import fitting
from jaxreg.cli.files import delimited, training_table

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev and signals")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(delimited, "_SAMPLE_BYTES", 150)
    monkeypatch.setattr(delimited, "_CHUNK_BYTES", 200)
    monkeypatch.setattr(training_table, "_SURVEYED_ROWS", 5)


def written(text, name="data.csv"):
    with open(name, "w", encoding="utf-8") as file:
        file.write(text)
    return name


def fitted(*words, target="y"):
    result = command("fit", *words, "--target", target, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def predicted(text, *options):
    return frame(command("predict", "model.json", written(text, "new.csv"), *options)).prediction


def in_a_process(*words, **settings):
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | settings
    return subprocess.run([sys.executable, "-m", "jaxreg", *words], **settings)


def test_a_penalty_treats_hitters_columns_alike(reference_data):
    options = reference_data / "real/Hitters.csv", "--penalty", "lasso"
    assert -125 < fitted(*options, target="Salary")["coef"]["Division[W]"] < -105


def test_a_penalty_is_on_z_scores_unless_the_user_says_otherwise(homes):
    homes.to_csv("data.csv", index=False)
    X, options = homes.drop(columns="y"), ["data.csv", "--penalty", "l2", "--lambda", "1"]
    scaled, plain = (
        jaxreg.fit(X, homes.y, penalty=jaxreg.L2(1), scale=e) for e in ("zscore", None)
    )
    assert_allclose(fitted(*options)["intercept"], scaled.intercept)
    assert_allclose(fitted(*options, "--scale", "none")["intercept"], plain.intercept)
    written('[data]\npath="data.csv"\ntarget="y"\n[model]\npenalty="l2"\nlambda=1', "run.toml")
    assert command("run", "run.toml").exit_code == 0
    assert_allclose(jaxreg.load("results/run/model.json").coef, scaled.coef)


def test_a_model_keeps_its_files_decimal_mark():
    text = "km\ty\n45.000\t21.000,00\n20.000\t26.000,00\n100.000\t10.000,00\n"
    fitted(written(text), "--out", "model.json")
    assert_allclose(predicted("km\n45.000\n"), 21_000)
    assert_allclose(predicted("km\n45.000\n2,5\n"), [21_000, 29_999.5])
    assert_allclose(predicted("km\n45.000\n2.5\n"), [29_991, 29_999.5])  # which proves a point
    assert_allclose(predicted("km\n45.000\n", "--decimal=."), 29_991)
    assert_allclose(predicted("km;litres\n45.000;3\n"), 21_000)
    assert_allclose(predicted("km,litres\n45.000,1.6\n"), 29_991)
    for text in "km,litres\n45.000,3\n", "km\tlitres\n45.000\t1.6\n":
        assert "say which" in command("predict", "model.json", written(text)).stderr


def test_a_model_keeps_its_files_dates_and_units():
    rows = ["01/02/2024,5%,6", "13/02/2024,1%,14", "20/02/2024,2%,22", "21/02/2024,9%,30"]
    fitted(written("\n".join(["day,rate,y", *rows])), "--out", "model.json")
    assert_allclose(predicted("day,rate\n03/02/2024,2%\n"), 5)
    assert_allclose(predicted("day,rate\n2024-02-03,2%\n"), 5)
    assert_allclose(predicted("day,rate\n02/03/2024,2%\n02/14/2024,2%\n"), [5, 16])
    result = command("predict", "model.json", written("day,rate\n03/02/2024,2\n"))
    assert "is not in %, as it was for the fit" in result.stderr


@pytest.mark.parametrize("separator", ["\t", ";", ","])
def test_a_late_decimal_comma_settles_the_whole_input(separator):
    early = f"x{separator}y\n" + f"45.000{separator}90000\n3{separator}6\n" * 20_000
    late = f'"0,5"{separator}1\n45.000{separator}90000\n'
    assert fitted(written(early + late))["coef"] == pytest.approx({"x": 2})
    files = written(early, "a.csv"), written(f"x{separator}y\n{late}", "b.csv")
    for order in files, files[::-1]:
        assert fitted(*order)["coef"] == pytest.approx({"x": 2})


def test_a_decimal_comma_after_a_decimal_point_is_refused(small_chunks):
    text = "x\ty\n0.5\t1\n" + "45.000\t90\n" * 99 + "0,5\t1\n"
    assert "holds '0,5'" in command("fit", written(text), "--target", "y").stderr
    files = written("x\ty\n45.000\t1,5\n", "a.tsv"), written("x\ty\n45.000\t1.6\n", "b.tsv")
    assert "differ in their decimal marks" in command("fit", *files, "--target", "y").stderr


def test_a_blank_among_postcodes_does_not_make_them_numbers():
    pd.DataFrame({"zip": ["", "10115", "80331"] * 2, "y": range(6)}).to_parquet("a.parquet")
    assert list(fitted("a.parquet")["coef"]) == ["zip[80331]", "zip[(missing)]"]


@pytest.mark.parametrize("rare", ["01", "X9", "10", "1.0", "NA"])
@pytest.mark.parametrize("usual", ["1,1\n2,2\n", ",1\n,2\n"])
def test_a_late_label_is_read_as_an_early_one(small_chunks, usual, rare):
    rows = [usual * 200, f"{rare},7\n9,3\n"]
    late, early = (
        fitted(written("k,y\n" + "".join(each)), "--categorical", "k")
        for each in (rows, rows[::-1])
    )
    assert list(late["coef"]) == list(early["coef"])
    assert late["coef"] == pytest.approx(early["coef"])


@pytest.mark.parametrize(
    "options",
    [
        "--penalty l1",
        "--penalty l2 --folds 120",
        "--penalty l2 --seed 3 --weights w",
        "--penalty l2 --loss logistic --folds 2",
    ],
)
def test_cross_validation_does_not_depend_on_streaming(rng, monkeypatch, options):
    table = pd.DataFrame(rng.normal(size=(150, 4)), columns=list("abcd"))
    table["w"], table["y"] = rng.integers(0, 3, 150), (table.a > rng.normal(size=150)) * 1
    table.loc[3, "a"] = np.nan
    table.to_csv("data.csv", index=False)
    monkeypatch.setattr(tuning, "check_lambdas", lambda _: 8)
    expected = fitted("data.csv", *options.split(), "--out", "held.json")
    monkeypatch.setattr(delimited, "_SAMPLE_BYTES", 5000)
    monkeypatch.setattr(fitting, "_HELD_CELLS", 0)
    monkeypatch.setattr(fitting, "_STREAMED_CELLS", 0)
    found = fitted("data.csv", *options.split(), "--out", "streamed.json")
    assert found["lambda"] == pytest.approx(expected["lambda"], rel=1e-9)
    held, streamed = map(jaxreg.load, ["held.json", "streamed.json"])
    assert_allclose(streamed.linear_predictor(table), held.linear_predictor(table), rtol=1e-8)
    assert streamed.summary().n_dropped == held.summary().n_dropped == 1


def test_an_index_in_a_parquet_file_is_left_out(homes):
    table = homes[["area", "y"]].sort_values("y").reset_index(drop=True)
    expected = {"area": jaxreg.fit(table.area, table.y).coef[0]}
    dd.from_pandas(table, npartitions=2).to_parquet("dask")
    table.set_index(pd.Index(np.arange(60) // 2, name="visit")).to_parquet("named.parquet")
    for name in "dask", "named.parquet":
        assert fitted(name)["coef"] == pytest.approx(expected)
        assert "the file calls its index" in command("fit", name, "--target", "y").stdout
    pd.read_parquet("named.parquet").reset_index().to_parquet("plain.parquet")
    assert fitted("plain.parquet", "named.parquet")["coef"] == pytest.approx(expected)
    assert list(fitted("named.parquet", "--columns", "visit")["coef"]) == ["visit"]


@pytest.mark.parametrize("pattern", ["_homes", "_homes/**/*.parquet"])
def test_what_tools_set_aside_is_skipped(homes, tmp_path, pattern):
    for name in "9f/a", "_temporary/0/a", ".ipynb_checkpoints/a", "_a":
        (tmp_path / "_homes" / name).parent.mkdir(parents=True, exist_ok=True)
        homes.to_parquet(f"_homes/{name}.parquet")
    assert fitted(pattern)["n_obs"] == 60
    (tmp_path / "_homes/_delta_log").mkdir()
    assert "is a Delta table" in command("fit", pattern, "--target", "y").stderr
    assert fitted("_homes/9f/a.parquet")["n_obs"] == 60


@pytest.mark.parametrize("keys", [["town"], ["town", "rooms"]])
def test_predicting_one_partition(homes, keys):
    homes.to_parquet("homes", partition_cols=keys)
    fitted("homes", "--out", "model.json")
    found = frame(command("predict", "model.json", "homes/town=Hull", "--keep", "area,rooms,town"))
    assert len(found) == (homes.town == "Hull").sum()
    assert_allclose(found.prediction, jaxreg.load("model.json").predict(found))


@pytest.mark.parametrize("name", ["^a.*$", "*"])
@pytest.mark.parametrize("column", ["area", "town", "y"])
@pytest.mark.parametrize("file", ["data.csv", "data.parquet"])
def test_a_name_that_polars_takes_for_a_pattern(homes, name, column, file):
    table, target = homes.rename(columns={column: name}), name if column == "y" else "y"
    table.to_csv(file, index=False) if file == "data.csv" else table.to_parquet(file)
    expected = jaxreg.fit(table.drop(columns=target), table[target])
    assert list(fitted(file, "--out", "model.json", target=target)["coef"]) == expected.names
    found = frame(command("predict", "model.json", file, "--keep", name))
    assert list(found) == [name, "prediction"]
    assert_allclose(found.prediction, expected.predict(table))


@pytest.mark.parametrize("file", ["x.parquet.gzip", "x.parquet.gz"])
def test_a_zone_that_is_an_offset_in_a_compressed_file(homes, file):
    times = pd.date_range("2024-01-01", periods=60, freq="h", tz="+05:30")
    pd.DataFrame({"time": times, "y": homes.y}).to_parquet(file, compression="gzip")
    assert_allclose(fitted(file)["intercept"], jaxreg.fit(times, homes.y).intercept)


@pytest.mark.parametrize("words", [[], ["fit"], ["predict"], ["run"]])
def test_help_in_a_windows_code_page(words):
    result = in_a_process(
        *words, "--help", env=os.environ | {"PYTHONIOENCODING": "cp1252"}, encoding="cp1252"
    )
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" * 1000 + "]" * 1000, "nested too deeply"),
        ("{a=" * 1000 + "1" + "}" * 1000, "nested too deeply"),
        ("9" * 5000, "too many digits"),
        ("0x" + "f" * 5000, "too many digits"),
    ],
    ids=["lists", "tables", "decimal", "hexadecimal"],
)
def test_an_absurd_config_gives_one_message(value, message):
    result = command(
        "run", written(f"seed = {value}\n[data.simulate]\nrows=9\ncolumns=1", "a.toml")
    )
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


@on_linux
@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1"])
def test_a_redirected_output_is_written_to_and_not_replaced(name):
    jaxreg.fit([1, 2], [2, 4]).save("model.json")
    with open(written("earlier\n", "log.csv"), "a") as log:
        in_a_process("predict", "model.json", written("x\n3\n"), "--out", name, stdout=log)
    with open("log.csv") as log:
        assert log.read().split()[:2] == ["earlier", "prediction"]


@on_linux
def test_a_failed_write_names_its_file():
    words = "fit", written("x,y\n1,2\n2,3\n4,9\n"), "--target", "y"
    assert command(*words, "--out", "/dev/full").stderr.startswith("Error: /dev/full: No space")
    with open("/dev/full", "w") as full:
        result = in_a_process(*words, stdout=full)
    assert (result.returncode, result.stderr) == (
        1,
        "Error: standard output: No space left on device\n",
    )


STOPPED = """
import os, signal, sys
from jaxreg.cli.app import app
os.fsync = lambda _: signal.raise_signal(int(sys.argv[1]))
app(["fit", "data.csv", "--target", "y", "--out", "model.json"])
"""


@on_linux
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_while_writing_leaves_nothing_behind(name):
    written("x,y\n1,2\n2,3\n4,9\n")
    number = int(getattr(signal, name))
    default = f"import signal; signal.signal({number}, signal.SIG_DFL)"  # as under nohup it is not
    result = subprocess.run(
        [sys.executable, "-c", default + STOPPED, str(number)], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr.count("\n")) == (128 + number, 1)
    assert os.listdir() == ["data.csv"]


def test_a_saved_model_of_version_2_keeps_its_notations():
    shutil.copy(Path(__file__).parents[1] / "models/notations-v2.json", "model.json")
    assert_allclose(predicted("day\tkm\n01/02/2024\t45.000\n"), 21_000)
