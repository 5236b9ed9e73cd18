import gzip
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxreg
from jaxreg.cli import fitting
from jaxreg.cli.app import app
from jaxreg.cli.files import delimited, training_table
from jaxreg.cli.files.training_table import TrainingTable
from jaxreg.cli.options import TableOptions

CLEAN = "a,b,y\n1.5,2,9\n2,1000.5,3004.5\n4,3,16\n0.25,7,20.5\n"


@pytest.fixture
def run(tmp_path):
    def invoke(text, *options, target="y"):
        path = tmp_path / "year=1" / "it's [my] data*.csv"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return CliRunner().invoke(app, ["fit", str(path), "--target", target, *options])

    return invoke


def test_the_report(run):
    result = run(",x,y\n1,1,3\n2,2,5\n3,4,9\n4,NA,1\n")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert [line.split()[:2] for line in lines[5:7]] == [["(intercept)", "1"], ["x", "2"]]
    assert "R² 1, adjusted R² 1" in lines
    assert "Left out column 1, an unnamed index column." in lines
    assert "Dropped 1 of 4 rows for missing values in 'x' (1)." in lines


def test_json_stays_valid_and_notes_go_to_standard_error(run):
    result = run(",x,x2,y\n1,1,1,3\n2,2,2,3\n3,4,4,3\n", "--json")
    expected = {"n_obs": 3, "intercept": 3, "coef": {"x": 0, "x2": 0}, "r_squared": None}
    assert json.loads(result.stdout) == expected
    assert "unnamed index" in result.stderr
    assert "Only 1 of the 2 columns" in result.stderr


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1000", "1.000"),
        CLEAN.replace("1000.5", '"1,000.5"'),
        CLEAN.replace("\n", "\r\n", 2),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace("\n", "\n\n,,\n  \n"),
        CLEAN.replace("y", "Y"),
        "\ufeff" + CLEAN,
        'y\n"Prices,\nby y",,\n\n' + CLEAN,
    ],
)
def test_files_as_people_save_them(run, text):
    assert run(text, "--json").stdout == run(CLEAN, "--json").stdout != ""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("y", "yy"), "did you mean 'yy'?"),
        (CLEAN.replace("b", "a"), "2 columns are named 'a'"),
        (CLEAN.replace("0.25", "few"), "column 'a' holds 'few' in data row 4"),
        (CLEAN.replace("0.25", "inf"), "column 'a' holds 'inf'"),
        ("a;y\n1,500;2\n3,100;4\n", "'1,500' may hold a decimal mark"),
        ("a;y\n1;1.200\n2;950\n", "'1.200' may hold a decimal mark"),
        (CLEAN.replace("0.25", "1_2"), "column 'a' holds '1_2'"),
        ("a,y\n1,2\n2,4\n3,7\nTotal,13\n", "holds 'Total'"),
        (CLEAN.replace("4,3,16", "4,16"), "'4,16' does not have 3 cells"),
        (CLEAN.replace("4,3,16", "4,3,16,,1"), "does not have 3 cells"),
        (CLEAN.replace("9", '"9'), "opens a quote"),
        (",a,y\n1,1,2\n2,3,4\nTotal,4,6\n", "sums up others"),
        ("a,y\n,1\n,2\n3,4\n", "2 of 3 rows have missing values, in 'a'"),
        ("a,y\n", "no rows"),
        ("", "no header"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_gives_one_message(run, text, message):
    result = run(text)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


def test_a_missing_file():
    result = CliRunner().invoke(app, ["fit", "absent.csv", "--target", "y"])
    assert (result.exit_code, result.stderr) == (1, "Error: absent.csv is not a file\n")


def test_exclude(run):
    result = run("name,x,y\nann,1,3\nbo,2,5\ncy,4,9\n", "--exclude", "name", "--json")
    assert json.loads(result.stdout)["coef"] == {"x": 2}


@pytest.mark.parametrize(("mark", "slope"), [(",", 1200), (".", 1.2)])
def test_the_decimal_mark_can_be_stated(run, mark, slope):
    result = run("x;y\n0;0\n1;1.200\n2;2.400\n", "--decimal", mark, "--json")
    assert_allclose(json.loads(result.stdout)["coef"]["x"], slope)


def test_a_total_is_told_from_a_firm_of_that_name(run):
    rows = "x,firm,y\n1,a,2\n2,b,4\n3,c,7\n"
    assert "sums up others" in run(rows + "6,Total:,13\n", "--exclude", "firm").stderr
    assert run(rows + "4,Total,8\n", "--exclude", "firm").exit_code == 0


def test_names_stay_text(run):
    text = '[/b]:smile:,"x""); DROP TABLE t; --",\x1b[2J,y\n1,2,3,4\n2,1,5,3\n7,1,1,9\n3,3,3,1\n'
    output = run(text).stdout
    assert "[/b]:smile:" in output
    assert 'x"); DROP TABLE t; --' in output
    assert "\x1b" not in output


def coef(result):
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["coef"]


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ("", {}),
        ("--loss huber --delta 0.7", {"loss": jaxreg.Huber(0.7)}),
        ("--loss quantile --quantile 0.3", {"loss": jaxreg.Quantile(0.3)}),
        ("--loss poisson --no-intercept", {"loss": jaxreg.Poisson(), "intercept": False}),
        (
            "--loss softmax --penalty ridge --lambda 1",
            {"loss": jaxreg.Softmax(), "penalty": jaxreg.L2(1)},
        ),
        ("--penalty L1 --lam 0.1 --scale zscore", {"penalty": jaxreg.L1(0.1), "scale": "zscore"}),
        (
            "--penalty elasticnet --lambda 0.1 --l1-ratio 0.2",
            {"penalty": jaxreg.ElasticNet(0.1, 0.2)},
        ),
        ("--degree 2 --cov hc3", {"features": jaxreg.Polynomial(2)}),
        ("--categorical rooms", {"categorical": "rooms"}),
        ("--solver descent --steps 3", {"solver": jaxreg.GradientDescent(steps=3)}),
    ],
)
def test_options_mean_what_the_librarys_keywords_do(run, homes, options, keywords, tmp_path):
    keywords = {"scale": "zscore" if "penalty" in keywords else None} | keywords
    expected = jaxreg.fit(homes.drop(columns="y"), homes.y, **keywords)
    found = coef(run(homes.to_csv(), "--json", *options.split()))
    assert list(found) == expected.names
    assert_allclose(list(found.values()), expected.coef, rtol=1e-9, atol=1e-12)
    result = run(homes.to_csv(), *options.split(), "--plot", str(tmp_path / "plot.svg"))
    assert all(name in result.stdout for name in found)
    assert "<svg" in (tmp_path / "plot.svg").read_text()


def test_columns_weights_offset_and_cross_validation(run, homes):
    options = "--columns area,town --weights rooms --penalty l1 --lambda cv --folds 4 --seed 3"
    found = json.loads(run(homes.to_csv(), "--json", *options.split()).stdout)
    expected = jaxreg.tune(
        homes[["area", "town"]], homes.y, weights=homes.rooms, cv=4, seed=3, scale="zscore"
    )
    assert_allclose(found["lambda"], expected.best_lambda)
    assert_allclose(list(found["coef"].values()), expected.best.coef)
    found = coef(run(homes.to_csv(), "--json", "--offset", "rooms", "--exclude", "town"))
    assert_allclose(found["area"], jaxreg.fit(homes.area, homes.y - homes.rooms).coef[0])


def test_parquet_gzip_and_patterns(run, homes, tmp_path):
    homes[:20].to_parquet(tmp_path / "part-0.parquet")
    homes[20:40].iloc[:, ::-1].to_csv(tmp_path / "part-1.tsv", sep="\t", index=False)
    (tmp_path / "part-2.csv.gz").write_bytes(gzip.compress(homes[40:].to_csv(index=False).encode()))
    command = ["fit", str(tmp_path / "part-*"), "--target", "y", "--json"]
    expected = coef(run(homes.to_csv(index=False), "--json"))
    assert coef(CliRunner().invoke(app, command)) == pytest.approx(expected, rel=1e-12)
    homes.drop(columns="area").to_csv(tmp_path / "part-3.csv", index=False)
    assert "has the column 'area'" in CliRunner().invoke(app, command).stderr


def test_labels_and_free_text_are_left_out_and_missing_text_is_a_level(run, homes):
    homes.insert(0, "Home ID", np.arange(60) * 7 % 61)
    homes["address"] = [f"{at} High Street" for at in range(60)]
    homes.loc[:5, "town"] = ["NA", "?", "", "NA", "", ""]
    homes.loc[homes.index[homes.town == "Bath"][-1], "town"] = " bath"
    result = run(homes.to_csv(index=False), "--json")
    assert list(coef(result)) == ["area", "rooms", "town[Hull]", "town[York]", "town[(missing)]"]
    for note in "'Home ID', which holds row labels", "'address', which", "'bath' as 'Bath'":
        assert note in result.stderr


@pytest.mark.parametrize("words", [["none"], ["unknown", "refused", "n.a.", "-"]])
def test_numbers_with_stray_words_never_become_categories(run, words):
    rows = [f"{cell},{at}" for at, cell in enumerate([0, 1] * 10 + words)]
    assert f"column 'x' holds '{words[0]}' in data row 21" in run("x,y\n" + "\n".join(rows)).stderr


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", "%b %d, %Y"]
)
def test_dates_are_days(run, form):
    days = np.array([0, 13, 45, 400])
    dates = (pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")).strftime(form)
    text = pd.DataFrame({"day": dates, "y": 2 * days}).to_csv(index=False)
    assert coef(run(text, "--json")) == pytest.approx({"day": 2})


def test_a_date_that_reads_both_ways_needs_its_format(run):
    text = "day,y\n01/02/2024,0\n02/02/2024,2\n05/02/2024,8\n"
    assert "--date-format=%d/%m/%Y or" in run(text).stderr
    assert coef(run(text, "--json", "--date-format=%d/%m/%Y")) == pytest.approx({"day": 2})


@given(
    size=st.integers(40, 400),
    separator=st.sampled_from(",;\t"),
    end=st.sampled_from(["\n", "\r\n", "\n\n"]),
    gap=st.sampled_from(["", "NA", " ?", "nan"]),
    where=st.integers(0, 59),
)
def test_chunks_do_not_show_in_the_rows(tmp_path_factory, size, separator, end, gap, where):
    rng = np.random.default_rng(where)
    labels = ['say "hi"', "a,b;c", "two\nlines", "plain"] * 15
    table = pd.DataFrame({"x": rng.standard_normal(60), "text": labels, "y": np.arange(60.0) / 8})
    table.loc[where, "x"] = np.nan
    path = tmp_path_factory.mktemp("chunks") / "table.csv"
    table.to_csv(path, sep=separator, lineterminator=end, na_rep=gap, index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_SAMPLE_BYTES", 200)
        patch.setattr(delimited, "_CHUNK_BYTES", size)
        patch.setattr(training_table, "_SURVEYED_ROWS", 20)
        rows = TrainingTable([str(path)], TableOptions("y")).whole(lambda _: None)
    assert rows.X.with_columns(rows.y).to_dict(as_series=False) == table.dropna().to_dict("list")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--columns aera", "did you mean 'area'?"),
        ("--columns y", "is the target"),
        ("--lambda 1", "lambda needs a penalty"),
        ("--penalty l1 --lambda big", "--lambda must be a number or cv"),
        ("--penalty l1 --lambda -1", "not negative"),
        ("--steps 5", "need the solver descent"),
        ("--loss logistic", "Use --loss softmax"),
        ("--degree -1", "degree"),
        ("--weights town", "column 'town' holds"),
        ("--out absent/model.json", "there is no folder absent"),
        ("--plot plot.doc", "must end in .png"),
        ("--device tpu", "there is no device 'tpu'"),
        ("--encoding klingon", "no encoding 'klingon'"),
    ],
)
def test_a_mistaken_option_gives_one_message(run, homes, options, message):
    result = run(homes.to_csv(), *options.split())
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


def test_the_data_are_not_overwritten(tmp_path):
    (path := tmp_path / "data.csv").write_text(CLEAN)
    result = CliRunner().invoke(app, ["fit", str(path), "--target", "y", "--out", str(path)])
    assert "is an input" in result.stderr
    assert path.read_text() == CLEAN


@pytest.mark.parametrize(("options", "spared"), [(["--help"], "numpy"), (["--target", "y"], "jax")])
def test_imports_that_the_command_is_spared(tmp_path, options, spared):
    (path := tmp_path / "data.csv").write_text(CLEAN)
    command = [sys.executable, "-X", "importtime", "-m", "jaxreg", "fit", path, *options]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "typer" in modules
    assert spared not in modules


@pytest.mark.parametrize(
    "rows",
    [
        "{}Total,10,20\nAverage,2.5,5\n",
        "Total,10,20\n{}",
        "{}Total,10,5\n",
        "{}Subtotal,10,20\ne,1,1\nSubtotal,1,1\n",
    ],
)
def test_totals_in_other_places(run, rows):
    text = "name,x,y\n" + rows.format("a,1,2\nb,2,4\nc,3,7\nd,4,7\n")
    assert "sums up others" in run(text).stderr


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('"x"\t"y"\n"1"\t0\t0\n"2"\t-300\t-600\n"3"\t1000\t2000\n', []),
        ('x,y\n $-   ,0\n $(300.00),-600\n" $1,000.00 ",2000\n', []),
        ("Y, by region, by month, in dollars\nx,y\n0,0\n1,2\n2,4\n", []),
        ('x,y,note\n0,0,"hi\nthere, you, and me"\n1,2,a\n2,4,b\n', ["--exclude", "note"]),
        ("x,y\r" + "1,2\r3,6\r" * 50_000, []),
    ],
    ids=["R", "accounting", "title", "lines in a cell", "old Mac"],
)
def test_other_programs_exports(run, text, options):
    assert coef(run(text, "--json", *options)) == pytest.approx({"x": 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n3/15/55,69\n3/15/75,49\n", "not clear about its century"),
        ("x,y\n24-01-03,1\n24-01-14,2\n24-02-25,3\n", "--date-format=%y-%m-%d"),
        ("x\ty\n" + "1\t2\n" * 80_000 + "1,500\t3\n", "'1,500' may hold a decimal mark"),
        ("x,y\n" + "5%,2\n" * 80_000 + "6,3\n", "not a number in %"),
    ],
    ids=["century", "year first", "late comma", "late lack of a unit"],
)
def test_what_could_be_misread_is_refused(run, text, message):
    assert message in run(text).stderr


def test_the_first_rows_together_settle_a_date(run):
    times = pd.date_range("2024-01-01", periods=20_000, freq="min").strftime("%m/%d/%Y %H:%M")
    text = pd.DataFrame({"x": times, "y": np.arange(20_000)}).to_csv(index=False)
    assert coef(run(text, "--json")) == pytest.approx({"x": 1440})


def test_categorical_keeps_a_label_that_looks_missing(run):
    text = "region,y\n" + "NA,10\nEU,1\n,50\nEU,NA\n" * 20_000
    found = coef(run(text, "--json", "--categorical", "region"))
    assert found == pytest.approx({"region[NA]": 9, "region[(missing)]": 49})


def test_a_partitioned_table_keeps_its_key(run, homes, tmp_path):
    homes.to_parquet(tmp_path / "homes", partition_cols=["town"])
    result = CliRunner().invoke(app, ["fit", str(tmp_path / "homes"), "--target", "y", "--json"])
    assert coef(result) == pytest.approx(coef(run(homes.to_csv(), "--json")))


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--missing mean --cov HC1",
        "--loss softmax --penalty l2 --lambda 1",
        "--loss huber --weights rooms",
    ],
)
def test_a_large_file_is_streamed_to_the_same_fit(run, homes, monkeypatch, tmp_path, options):
    homes.loc[3, "area"] = np.nan
    text = homes.sort_values("town", ascending=False).to_csv(index=False)
    expected = run(text, "--json", *options.split())
    for module, name, value in [
        (delimited, "_SAMPLE_BYTES", 150),
        (delimited, "_CHUNK_BYTES", 200),
        (training_table, "_SURVEYED_ROWS", 5),
        (fitting, "_STREAMED_CELLS", 0),
        (fitting, "_HELD_CELLS", 0),
        (fitting, "read_all_rows", None),
    ]:
        monkeypatch.setattr(module, name, value)
    found = run(text, "--json", *options.split(), "--plot", str(tmp_path / "plot.png"))
    assert (list(coef(found)), found.stderr) == (list(coef(expected)), expected.stderr)
    assert_allclose(*(list(coef(each).values()) for each in (found, expected)), rtol=1e-10)
    own, theirs = (
        json.loads(each.stdout) | dict.fromkeys(["coef", "intercept", "classes"], 0)
        for each in (found, expected)
    )
    assert own == pytest.approx(theirs, rel=1e-10)
