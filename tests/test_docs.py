import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxreg

TESTED_APART = "tutorial.md", "extending.md"
ROOT = Path(__file__).parent.parent
PAGES = {
    path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize(
    "name",
    sorted(name for name in PAGES if "```python" in PAGES[name] and name not in TESTED_APART),
)
def test_the_examples_of_a_page_run(name, capsys):
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL)), {})
    assert capsys.readouterr().out


def test_the_tutorial_draws_the_figures_that_it_shows(tmp_path):
    runpy.run_path(str(ROOT / "examples/tutorial_figures.py"))["draw"](tmp_path)
    drawn, shown = (
        sorted(each.name for each in at.glob("figures/*")) for at in (tmp_path, ROOT / "docs")
    )
    assert drawn == shown
    assert len(drawn) == 6


def test_every_public_name_is_documented():
    text = "".join(PAGES.values())
    assert [name for name in jaxreg.__all__ if not re.search(rf"[`.]{name}\b", text)] == []


def test_the_demo(capsys):
    runpy.run_path(str(ROOT / "examples/diabetes.py"))
    assert "The two fits agree" in capsys.readouterr().out


def test_one_lambda_for_each_column_beats_a_shared_one(capsys):
    runpy.run_path(str(ROOT / "examples/tune_penalties.py"))
    lines = capsys.readouterr().out.splitlines()
    shared, tuned, of_true, of_others = (float(line.split()[-1]) for line in lines)
    assert tuned < 0.8 * shared
    assert of_others > 10 * of_true


def test_the_family_and_the_penalty_of_the_manual_are_right(tmp_path):
    made = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES["extending.md"], re.DOTALL)), made)
    X, y, shares, w = made["X"], made["y"], made["shares"], made["shrunk"].coef
    family = sm.families.Binomial(sm.families.links.CLogLog())
    right = sm.GLM(y, sm.add_constant(X), family, var_weights=np.full(500, 4)).fit(tol=1e-13)
    shares.save(tmp_path / "model.json")
    summary = jaxreg.load(tmp_path / "model.json").summary()
    assert_allclose([summary.estimate, summary.std_error], [right.params, right.bse], rtol=1e-6)
    assert_allclose(summary.deviance, right.deviance, rtol=1e-9)

    with jax.enable_x64(True):
        gradient = np.array(jaxreg.gradient(made["shrunk"].params, X, y, loss=made["CLogLog"]()).w)
    slope = 0.02 * np.sign(w) * np.maximum(abs(w) / 0.5, 1)
    assert np.where(w == 0, abs(gradient) - 0.02, abs(gradient + slope)).max() < 1e-12
    assert abs(w).min() == 0 < 0.5 < abs(w).max()
