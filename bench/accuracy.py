"""Count right digits on NIST's linear regression sets: python bench/accuracy.py FOLDER

FOLDER holds the sets as NIST publishes them: Norris.dat, Pontius.dat and so on. Every library
runs with its default settings and then with its most accurate ones, and
 the table is printed as Markdown.
"""

import argparse
import re
import warnings
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LinearRegression
from statsmodels.api import OLS

import jaxreg

SETS = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
SETS += [f"Wampler{number}" for number in range(1, 6)]


class Problem(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    intercept: bool
    degree: int
    estimate: np.ndarray
    std_error: np.ndarray

    def design(self) -> np.ndarray:
        terms = self.x ** np.arange(1, self.degree + 1) if self.degree > 1 else self.x
        return np.column_stack([np.ones((len(terms), int(self.intercept))), terms])


def read_problem(path: Path) -> Problem:
    text = path.read_text(encoding="utf-8")
    certified = np.array(re.findall(r"^\s*B(\d+)\s+(\S+)\s+(\S+)\s*$", text, re.MULTILINE), float)
    rows = np.loadtxt(text.rpartition("Data:")[2].splitlines()[1:], ndmin=2)
    degree = int(certified[-1, 0]) if rows.shape[1] == 2 else 1
    return Problem(rows[:, 1:], rows[:, 0], bool(certified[0, 0] == 0), degree, *certified.T[1:])


def with_jaxreg(problem: Problem):
    features = jaxreg.Polynomial(problem.degree)
    summary = jaxreg.fit(
        problem.x, problem.y, features=features, intercept=problem.intercept
    ).summary()
    return summary.estimate, summary.std_error


def with_jaxreg_on_powers(problem: Problem):
    """On the same float64 matrix that the peers get."""
    terms = problem.design()[:, int(problem.intercept) :]
    summary = jaxreg.fit(terms, problem.y, intercept=problem.intercept).summary()
    return summary.estimate, summary.std_error


def with_sklearn(problem: Problem, **settings):
    lead = int(problem.intercept)
    model = LinearRegression(fit_intercept=problem.intercept, **settings).fit(
        problem.design()[:, lead:], problem.y
    )
    return np.append([model.intercept_] * lead, model.coef_), None


def with_statsmodels(problem: Problem, method="pinv"):
    result = OLS(problem.y, problem.design()).fit(method)
    return result.params, result.bse


def with_numpy(problem: Problem):
    return np.linalg.lstsq(problem.design(), problem.y)[0], None


def digits(found: np.ndarray, right: np.ndarray) -> str:
    """The fewest right digits among the values; NIST certifies 15."""
    if not right.all():
        return "–"
    return f"{-np.log10(np.clip(np.abs(found / right - 1).max(), 1e-15, 1)) + 0:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if missing := [name for name in SETS if not (folder / f"{name}.dat").is_file()]:
        raise SystemExit(f"Error: {folder} lacks {missing[0]}.dat")
    solvers = {
        "jaxreg": with_jaxreg,
        "on the powers": with_jaxreg_on_powers,
        f"scikit-learn {version('scikit-learn')}": with_sklearn,
        "with `tol=1e-16`": partial(with_sklearn, tol=1e-16),
        f"statsmodels {version('statsmodels')}": with_statsmodels,
        "by QR": partial(with_statsmodels, method="qr"),
        f"NumPy {np.__version__} `lstsq`": with_numpy,
    }
    warnings.simplefilter("ignore")
    print(f"| set | {' | '.join(solvers)} |\n|---|{'---:|' * len(solvers)}")
    for name in SETS:
        problem, cells = read_problem(folder / f"{name}.dat"), []
        for solve in solvers.values():
            estimate, std_error = solve(problem)
            errors = "" if std_error is None else f" ({digits(std_error, problem.std_error)})"
            cells.append(digits(estimate, problem.estimate) + errors)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
