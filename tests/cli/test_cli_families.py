"""The families, exposures and the group lasso on the command line and in configs."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxreg
from jaxreg.cli.app import app
from jaxreg.model.registry import option_names


@pytest.fixture
def claims(rng, tmp_path):
    table = pd.DataFrame({"age": rng.uniform(2, 8, 200), "area": rng.choice(list("abc"), 200)})
    table["years"] = rng.uniform(0.5, 3, 200)
    table["y"] = rng.poisson(table.years * np.exp(2 - 0.2 * table.age) * rng.gamma(2, 0.5, 200))
    table.to_csv(tmp_path / "claims.csv", index=False)
    return table, str(tmp_path / "claims.csv")


def fit(path, *options):
    return CliRunner().invoke(app, ["fit", path, "--target", "y", *options])


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("--loss negative-binomial", {"loss": jaxreg.NegativeBinomial()}),
        ("--loss Negative_Binomial --theta 3", {"loss": jaxreg.NegativeBinomial(3)}),
        ("--loss tweedie --power 1.3", {"loss": jaxreg.Tweedie(1.3)}),
        (
            "--loss poisson --penalty group-lasso --lambda 0.2",
            {"loss": jaxreg.Poisson(), "penalty": jaxreg.GroupLasso(0.2), "scale": "zscore"},
        ),
    ],
)
def test_an_exposure_is_the_offset_of_its_logarithm(claims, tmp_path, options, settings):
    (table, path), model = claims, str(tmp_path / "model.json")
    X, offset = table[["age", "area"]], np.log(table.years)
    right = jaxreg.fit(X, table.y, offset=offset, **settings)
    result = fit(path, *options.split(), "--exposure", "years", "--json", "--out", model)
    assert_allclose(list(json.loads(result.stdout)["coef"].values()), right.coef, atol=1e-10)
    result = CliRunner().invoke(app, ["predict", model, path, "--exposure", "years"])
    assert_allclose(pd.read_csv(io.StringIO(result.stdout)).prediction, right.predict(X, offset))
    assert "--exposure" in CliRunner().invoke(app, ["predict", model, path]).stderr


def test_the_report_shows_overdispersion_and_separation(claims):
    table, path = claims
    table.loc[table.index[table.y == 0][:2], "area"] = "rare"
    table.to_csv(path, index=False)
    report = fit(path, "--loss", "poisson", "--exponentiate").stdout
    for text in "use --cov quasi", "area[rare] †", "set aside: 2", "exp(estimate)":
        assert text in report
    assert "quasi standard errors" in fit(path, "--loss", "poisson", "--cov", "quasi").stdout
    found = json.loads(fit(path, "--loss", "poisson", "--json").stdout)
    assert found["separated"] == {"rows": 2, "terms": ["area[rare]"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--loss gama", "did you mean 'gamma'"),
        ("--loss tweedie", "needs a power"),
        ("--loss poisson --theta 2", "theta goes with the negative-binomial loss"),
        ("--loss gamma", "Gamma takes y above 0"),
        ("--loss binomial", "the trials as --weights"),
        ("--exposure years", "needs a loss with a log link"),
        ("--loss poisson --exposure y", "is the target"),
    ],
)
def test_mistakes(claims, options, message):
    result = fit(claims[1], *options.split())
    assert result.exit_code
    assert message in " ".join(result.stderr.split())


@pytest.mark.parametrize("loss", option_names())
def test_a_config_takes_every_registered_loss(loss, tmp_path):
    power = "power = 1.5" * (loss == "tweedie")
    config = tmp_path / "trial.toml"
    config.write_text(f'[data.simulate]\nrows = 90\ncolumns = 2\n[model]\nloss = "{loss}"\n{power}')
    result = CliRunner().invoke(app, ["run", str(config), "--out", str(tmp_path / "out")])
    assert result.exit_code == 0, result.output
    saved = jaxreg.load(tmp_path / "out/model.json")
    assert type(saved.loss).__name__.lower() == loss.replace("-", "")
