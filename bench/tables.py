"""Least squares through the other ways in: dataframes, the estimator, a new process, a file."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import Case, Contender

import jaxreg

_PEER = """
import json, sys, pandas
from sklearn.linear_model import LinearRegression
table = pandas.read_csv(sys.argv[1], engine=sys.argv[2])
print(json.dumps(LinearRegression().fit(table.drop(columns="y"), table["y"]).coef_.tolist()))
"""
_NEW_PROCESS = """
import numpy
table = numpy.random.default_rng(0).standard_normal(({}, {} + 1))
X, y = table[:, 1:], table.sum(axis=1)
{}
print(w.tolist())
"""
_READ_ONLY = "import sys, polars; polars.read_csv(sys.argv[1]); print('[0]')"


def frames(case: Case):
    X, y = case.data()
    table = _frame(X)
    ways = {"pandas": table.to_pandas(), "Polars": table, "Arrow": table.to_arrow()}
    estimator = jaxreg.estimators.LinearRegression()
    return jaxreg.fit(X, y).coef, [
        *(Contender(name, [lambda X=each: jaxreg.fit(X, y).coef]) for name, each in ways.items()),
        Contender("estimator", [lambda: estimator.fit(X, y).coef_]),
        Contender("jaxreg.fit on the array", [lambda: jaxreg.fit(X, y).coef]),
    ]


def csv_file(case: Case):
    X, y = case.data()
    return jaxreg.fit(X, y).coef, on_file(X, y)


def on_file(X, y) -> list[Contender]:
    """Whole processes, from their start to the coefficients. The file is in the page cache."""
    folder = tempfile.TemporaryDirectory()  # removed once no contender refers to it
    _frame(X).with_columns(y=y).write_csv(Path(folder.name, "table.csv"))

    def run(*words):
        command = [sys.executable, *words[:2], Path(folder.name, "table.csv"), *words[2:]]
        return subprocess.run(command, capture_output=True, check=True).stdout

    def ours():
        output = run("-mjaxreg", "fit", "--target", "y", "--json")
        return np.array(list(json.loads(output)["coef"].values()))

    def script(*words):
        return [lambda: np.array(json.loads(run("-c", *words)))]

    return [
        Contender("pandas + scikit-learn", script(_PEER, "c")),
        Contender("pandas (pyarrow) + scikit-learn", script(_PEER, "pyarrow")),
        Contender("Polars' read_csv alone", script(_READ_ONLY), "no fit", is_rough=True),
        Contender("jaxreg fit", [ours]),
    ]


def new_process(case: Case):
    def script(statement):
        code = _NEW_PROCESS.format(case.rows, case.columns, statement)
        return lambda: np.array(json.loads(subprocess.check_output([sys.executable, "-c", code])))

    theirs = script(
        "from sklearn.linear_model import LinearRegression as L; w = L().fit(X, y).coef_"
    )
    with_jax = script("import jaxreg; w = jaxreg.fit(X, y, penalty=jaxreg.L2(0)).coef")
    return theirs(), [
        Contender("scikit-learn", [theirs]),
        Contender("with a penalty", [with_jax], "which imports JAX"),
        Contender("jaxreg.fit", [script("import jaxreg; w = jaxreg.fit(X, y).coef")]),
    ]


def _frame(X):
    import polars  # which the GPU benchmark must be able to do without

    return polars.DataFrame(X)
