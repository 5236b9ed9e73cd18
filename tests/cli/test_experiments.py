import json
from pathlib import Path

import jax
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxreg
from jaxreg.cli.app import app

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.toml"))
SIMULATED = "[data]\nsimulate = { rows = 50, columns = 2 }\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs [1]").mkdir()

    def invoke(text, *options):
        (path := tmp_path / "configs [1]" / "trial.toml").write_text(text)
        return CliRunner().invoke(app, ["run", str(path), *options])

    return invoke


def metrics(folder="results/trial"):
    return json.loads(Path(folder, "metrics.json").read_text())


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_shipped_configs(run, path):
    text = path.read_text().replace('"gpu"', '"cpu"').replace("1_000_000", "20_000")
    assert run(text.replace("16_384", "256")).exit_code == 0
    files = {each.name for each in Path("results/trial").iterdir()}
    assert files == {"config.toml", "metrics.json", "model.json", "plots.png", "summary.txt"}
    scores = metrics()["test"]
    assert scores.get("r_squared", 1) > 0.25
    assert scores.get("accuracy", 1) > 0.6


def test_the_seed_decides_everything(run):
    for folder, seed in ("a", 1), ("b", 1), ("c", 2):
        run(f'seed = {seed}\n{SIMULATED}test = 0.2\n[model]\npenalty = "l1"', "--out", folder)
    assert Path("a/model.json").read_bytes() == Path("b/model.json").read_bytes()
    assert metrics("a") == metrics("b")
    assert metrics("a")["coef"] != metrics("c")["coef"]


def test_a_table_beside_the_config_is_scored_on_held_out_rows(run, homes):
    train, _, test = jaxreg.split(60, 0, 0.25, seed=4)
    homes.loc[test[0], "town"] = "Rome"
    homes.to_csv("configs [1]/homes.csv", index=False)
    result = run('seed = 4\n[data]\npath = "hom*.csv"\ntarget = "y"\ntest = 0.25')
    assert "1 rows are not scored" in result.stdout
    fit, held = jaxreg.fit(homes.iloc[train, :3], homes.y[train]), homes.iloc[test[1:]]
    assert_allclose(jaxreg.load("results/trial/model.json").coef, fit.coef)
    assert_allclose(metrics()["test"]["r_squared"], fit.score(held, held.y))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SIMULATED + "[model]\nlamda = 1", "no key 'model.lamda'; did you mean 'lambda'?"),
        ("sede = 1\n" + SIMULATED, "no key 'sede'"),
        (SIMULATED.replace("rows", "size"), "no key 'data.simulate.size'"),
        (SIMULATED + '[model]\nloss = "cubic"', "no loss 'cubic'; the losses are 'squared', "),
        (SIMULATED + "[model]\ndegree = true", "model.degree must be a whole number"),
        (SIMULATED + "[solver]\nsteps = 5", "[solver]: a learning rate"),
        (SIMULATED + 'weights = "w"', "weights goes with path"),
        ("seed = 1", "'data' is missing"),
        ('[data]\npath = "absent.csv"\ntarget = "y"', "absent.csv is not a file"),
        ("seed = ", "trial.toml"),
        (f'device = "gpu:{jax.device_count()}"\n' + SIMULATED, "there is no device 'gpu"),
    ],
)
def test_a_mistake_gives_one_message_and_no_folder(run, text, message):
    result = run(text)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr
    assert not Path("results").exists()
