import json
import subprocess
import sys
from pathlib import Path

import ladder
import pytest
from config import load_config
from harness import BenchError, Case, Contender, run_case

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_the_quick_config_runs_every_job(tmp_path):
    command = [sys.executable, "bench/run.py", "configs/bench/quick.toml", "--out", tmp_path]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "JAX on the summary" in output
    record = json.loads((tmp_path / "quick.json").read_text())
    assert {"jax", "numpy", "python"} <= set(record["versions"])
    assert record["hardware"]["cores"] >= 1
    rows = {row["name"]: row for row in record["results"][3]["contenders"]}
    assert rows["JAX on the rows"]["compile_ms"] > rows["NumPy"]["compile_ms"] == 0
    assert (tmp_path / "quick.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("wrong", [1.001, float("nan")])
def test_contenders_that_disagree_are_not_timed(wrong):
    calls = []

    def answer():
        calls.append(1)
        return 2.0, wrong

    with pytest.raises(BenchError, match="odd one disagrees"):
        run_case(Case("job", lambda _: ((2.0, 1.0), [Contender("odd one", [answer])]), 1))
    assert calls == [1]


def test_the_dot_product_of_ten_million(x64):
    _, contenders = ladder.dot(Case("dot", ladder.dot, 10_000_000, seed=1))
    assert [round(float(each.calls[0]()), 4) for each in contenders] == [2501072.5817] * 3


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/bench/*.toml")), ids=lambda p: p.name)
def test_shipped_configs_load(path):
    assert load_config(path)[1]


def test_an_unknown_key_is_refused(tmp_path):
    path = tmp_path / "typo.toml"
    path.write_text('[[case]]\njob = "dot"\nsizes = [[10]]\nrepeets = 3\n')
    with pytest.raises(BenchError, match="repeets"):
        load_config(path)


def test_the_accuracy_table(reference_data):
    command = [sys.executable, "bench/accuracy.py", reference_data / "nist"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    ours = [float(line.split("|")[2].split()[0]) for line in output.splitlines()[2:]]
    assert len(ours) == 11
    assert min(ours) >= 13
