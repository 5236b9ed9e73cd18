"""jaxreg beside scikit-learn on problems drawn at random: python bench/survey.py [--count N]

scikit-learn's iterative solvers get tolerances near jaxreg's accuracy, and its fastest one counts,
with all of BLAS's threads or with one.
The survey stops if a single fit of jaxreg's costs more than scikit-learn's.
"""

import argparse
import math
import sys
import time
import warnings
from dataclasses import dataclass

import run

run.unpin_blas()

import jax  # noqa: E402
import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
import tables  # noqa: E402
from scipy.special import expit  # noqa: E402
from sklearn import linear_model as theirs  # noqa: E402
from sklearn.model_selection import KFold  # noqa: E402
from threadpoolctl import threadpool_limits  # noqa: E402

import jaxreg  # noqa: E402

# For each job: the most cells, the most of the smaller size, and its ways in besides a dataframe.
JOBS = {
    "least squares": (3e7, 1500, ["fit", "fit", "estimator", "solve"]),
    "ridge": (3e7, 1500, ["fit", "fit", "estimator", "solve"]),
    "lasso": (4e6, 500, ["fit", "estimator"]),
    "logistic": (4e6, 300, ["fit", "estimator", "solve"]),
    "poisson": (4e6, 300, ["fit", "estimator"]),
    "quantile": (3e4, 50, ["fit", "estimator"]),
    "lasso path": (5e5, 200, ["path"]),
    "lasso folds": (2e5, 100, ["tune", "estimator"]),
    "ridge loo": (4e6, 500, ["tune", "estimator"]),
    "csv": (1e7, 1000, ["command"]),
}
LAYOUTS = ["C", "C", "Fortran", "strided", "float32", "integer"]
TRAITS = ["plain", "plain", "weights", "targets", "dummies", "ill-conditioned"]
TIGHT = {"tol": 1e-10, "max_iter": 2000}


@dataclass(frozen=True)
class Draw:
    seed: int
    job: str
    way: str
    rows: int
    columns: int
    layout: str
    trait: str

    @staticmethod
    def of(seed: int) -> "Draw":
        rng = np.random.default_rng(seed)
        job = list(JOBS)[seed % len(JOBS)]
        cells, smaller, ways = JOBS[job]
        while True:
            n, d = (round(math.exp(rng.uniform(*np.log(ends)))) for ends in ([20, 1e7], [1, 2e4]))
            if n * d <= cells and min(n, d) <= smaller:
                break
        way, layout, trait = (str(rng.choice(each)) for each in ([*ways, "frame"], LAYOUTS, TRAITS))
        is_out = trait == "targets" and job not in ("least squares", "ridge", "ridge loo")
        is_out |= trait == "weights" and job in ("lasso path", "ridge loo")
        if job == "csv":
            return Draw(seed, job, "command", n, d, "text", "plain")
        return Draw(seed, job, way, n, d, layout, "plain" if is_out else trait)

    def data(self):
        rng, n, d = np.random.default_rng(self.seed), self.rows, self.columns
        own = 1e-3 if self.trait == "ill-conditioned" else 1
        X = (own * rng.standard_normal((n, d)) + rng.standard_normal((n, 1))) / math.hypot(own, 1)
        if self.trait == "dummies":  # a full set, which depends on the intercept
            count = min(d, 30)
            X[:, :count] = rng.integers(count, size=(n, 1)) == np.arange(count)
        X = {
            "Fortran": np.asfortranarray,
            "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
            "float32": np.float32,
            "integer": lambda X: np.round(3 * X).astype(np.int64),
        }.get(self.layout, np.asarray)(X)
        signal = X[:, :40] @ rng.standard_normal((min(d, 40), 20 if self.trait == "targets" else 1))
        signal = np.squeeze((signal - signal.mean()) / max(signal.std(), 1e-9))
        y = signal + rng.standard_normal(signal.shape)
        if self.job == "logistic":
            y = (np.arange(n) < 1) | ((np.arange(n) > 1) & (rng.random(n) < expit(signal)))
        if self.job == "poisson":
            y = rng.poisson(np.exp(signal / 2))
        return X, y, rng.uniform(0.5, 2, n) if self.trait == "weights" else None


def contenders(draw: Draw, X, y, weights):
    """jaxreg's call, and scikit-learn's calls."""
    if draw.job == "csv":
        peer, *_, ours = tables.on_file(X, y)
        return ours.calls[0], peer.calls
    n, d = X.shape
    total, top = n if weights is None else weights.sum(), 1.0
    if "lasso" in draw.job:
        top = abs((y - y.mean()) @ X).max() / n or 1.0
    grid = np.geomspace(top, top / (100 if n < d else 1000), 100)
    newton = [{"solver": each, **TIGHT} for each in ["lbfgs", "newton-cholesky"][: 1 + (d < 1000)]]
    gram = [{"precompute": each, **TIGHT} for each in {False, n > d}]
    name, settings, variants, keywords = {
        "least squares": ("LinearRegression", {}, [{}], {}),
        "ridge": ("Ridge", {}, [{}], {"penalty": jaxreg.L2(1 / total)}),
        "lasso": ("Lasso", {"alpha": top / 30}, gram, {"penalty": jaxreg.L1(top / 30)}),
        "logistic": (
            "LogisticRegression",
            {},
            newton,
            {"loss": jaxreg.Logistic(), "penalty": jaxreg.L2(1 / total)},
        ),
        "poisson": (
            "PoissonRegressor",
            {"alpha": 0.01},
            newton,
            {"loss": jaxreg.Poisson(), "penalty": jaxreg.L2(0.01)},
        ),
        "quantile": (
            "QuantileRegressor",
            {"alpha": 0.01},
            [{}],
            {"loss": jaxreg.Quantile(), "penalty": jaxreg.L1(0.01)},
        ),
        "lasso path": (None, {}, gram, {"lambdas": grid}),
        "lasso folds": ("LassoCV", {"alphas": grid}, [TIGHT], {"lambdas": grid, "cv": KFold()}),
        "ridge loo": (
            "RidgeCV",
            {"alphas": n * grid},
            [{}],
            {"penalty": jaxreg.L2(), "lambdas": grid, "cv": "loo"},
        ),
    }[draw.job]
    X = pd.DataFrame(X) if draw.way == "frame" else X

    def peer(variant):
        if name is None:
            return lambda: theirs.lasso_path(
                X - X.mean(axis=0), y - y.mean(), alphas=grid, **variant
            )
        return lambda: getattr(theirs, name)(**settings, **variant).fit(X, y, weights)

    def ours():
        if draw.way == "estimator":
            return getattr(jaxreg.estimators, name)(**settings).fit(X, y, weights)
        if draw.way == "solve":
            with jax.enable_x64(True):
                return jax.device_get(jaxreg.solve(X, y, weights=weights, **keywords))
        job = jaxreg.tune if "cv" in keywords else jaxreg.fit if name else jaxreg.path
        return job(X, y, weights=weights, **keywords)

    if name and "cv" not in keywords:
        own, other = (cost(call(), X, y, weights, **keywords) for call in (ours, peer(variants[0])))
        if not own <= other + 1e-9 * (1 + abs(other)):
            raise SystemExit(f"Error: jaxreg's answer costs {own}, and scikit-learn's {other}")
    return ours, list(map(peer, variants))


def cost(answer, X, y, weights, loss=None, penalty=None) -> float:
    """At the coefficients of an estimator, a `Solution` or a `Fit`."""
    if hasattr(answer, "coef_"):
        w, b = answer.coef_.T, answer.intercept_
    elif isinstance(answer, jaxreg.Solution):
        w, b = answer.params
    else:
        w, b = answer.coef, answer.intercept
    prediction = np.asarray(X, float) @ np.reshape(w, (X.shape[1], -1)) + b
    values = (loss or jaxreg.Squared()).value(prediction, 1.0 * y.reshape(len(y), -1))
    l1, l2 = (penalty or jaxreg.L2(0)).strengths(np.zeros(1))
    return np.average(values.sum(axis=1), weights=weights) + (l1 * abs(w) + l2 / 2 * w**2).sum()


def warm_seconds(call) -> float:
    """The median of the calls after the first, or the first if it takes over two seconds."""
    time.sleep(0.1)  # for idle threads to stop spinning
    times = []
    while not times or (times[0] < 2 and (len(times) < 3 or sum(times[1:]) < 0.05)):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:] or times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0, help="of the first problem")
    arguments, results = parser.parse_args(), []
    warnings.simplefilter("ignore")  # of peers that stop before their tolerance
    for draw in map(Draw.of, range(arguments.seed, arguments.seed + arguments.count)):
        ours, peers = contenders(draw, *draw.data())
        own, best = warm_seconds(ours), min(map(warm_seconds, peers))
        with threadpool_limits(1):  # NumPy's and SciPy's pools can stall each other in lbfgs
            best = min(best, *map(warm_seconds, peers))
        results.append((best / own, own, draw))
        print(f"{best / own:.2f}× {1e3 * own:.1f} ms {draw}", file=sys.stderr)
    for ratio, own, draw in sorted(results, key=lambda each: each[0]):
        what = (
            f"{draw.job} by {draw.way}, {draw.rows:,}×{draw.columns:,}, {draw.layout}, {draw.trait}"
        )
        print(f"{ratio:7.2f}× {1e3 * own:8.2f} ms  seed {draw.seed:<4} {what}")
    for group in [*JOBS, *sorted({draw.way for *_, draw in results}), "all"]:
        if ratios := [ratio for ratio, _, draw in results if group in (draw.job, draw.way, "all")]:
            mean, slower = math.exp(np.log(ratios).mean()), sum(each < 1 for each in ratios)
            print(f"{group}: geometric mean {mean:.1f}×, median {np.median(ratios):.1f}×, ", end="")
            print(f"slower in {slower} of {len(ratios)}")


if __name__ == "__main__":
    main()
