import json

import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

from jaxreg.cli.app import app

CLEAN = "a,b,y\n1.5,2,9\n2,1000.5,3004.5\n4,3,16\n0.25,7,20.5\n"


@pytest.fixture
def run(tmp_path):
    def invoke(text, *options, target="y"):
        path = tmp_path / "year=1" / "it's [my] data*.csv"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return CliRunner().invoke(app, ["fit", str(path), "--target", target, *options])

    return invoke


def test_advertising_gives_the_coefficients_of_r(run, reference_data):
    text = (reference_data / "real/Advertising.csv").read_bytes()
    result = json.loads(run(text, "--json", target="Sales").stdout)
    assert list(result) == ["n_obs", "intercept", "coef", "r_squared"]
    assert list(result["coef"]) == ["TV", "Radio", "Newspaper"]
    found = [result["intercept"], *result["coef"].values()]
    assert_allclose(found, [2.938889, 0.045765, 0.188530, -0.001037], atol=5e-7)
    assert (result["n_obs"], round(result["r_squared"], 4)) == (200, 0.8972)


def test_the_report(run):
    result = run(",x,y\n1,1,3\n2,2,5\n3,4,9\n4,NA,1\n")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert {"(intercept) 1", "x 2", "R² = 1.000000"} <= set(lines)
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
