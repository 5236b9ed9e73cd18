import re
import runpy
from pathlib import Path

import pytest

import jaxreg

ROOT = Path(__file__).parent.parent
PAGES = {
    path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize(
    "name", sorted(name for name in PAGES if "```python" in PAGES[name] and name != "tutorial.md")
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
