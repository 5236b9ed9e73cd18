"""First calls on a small table, each in a new process: python bench/first_calls.py"""

import statistics
import subprocess
import sys

import run

CALLS = [
    "fit(X, y)",
    "fit(X, y).summary()",
    "fit(X, y, penalty=L1(0.1))",
    "fit(X, y, features=Polynomial(3), scale='zscore')",
    "fit(X, y, features=RadialBasis(5))",
    "fit(X, y, loss=Huber())",
    "fit(X, y, loss=Quantile())",
    "fit(X, y > 0, loss=Logistic())",
    "fit(X, y.round().clip(-1, 1), loss=Softmax())",
    "fit(X, abs(y).round(), loss=Poisson())",
    "fit(X, y, loss=lambda a, b: (1 + (a - b) ** 2) ** 0.5)",
    "fit(X, y, solver=GradientDescent())",
    "fit(X, y > 0, loss=Logistic(), solver=GradientDescent())",
    "fit(X, y, solver=GradientDescent(0.1, 100, batch_size=32))",
    "fit_batches([(X, y)])",
    "path(X, y)",
    "tune(X, y)",
    "tune(X, y, penalty=L2(), cv='loo')",
    "tune(X, y > 0, loss=Logistic())",
    "sweep(X, y)",
    "check_gradient(Params(X[0], 0.0), X, y)",
]
_SCRIPT = """
import time, numpy
from jaxreg import *
rng = numpy.random.default_rng(0)
X = rng.standard_normal((200, 5))
y = X[:, 0] + rng.standard_normal(200)
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""


def seconds(call: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", _SCRIPT.format(call)]))


if __name__ == "__main__":
    run.unpin_blas()
    print("| 200×5, after the imports | ms |\n|---|---:|")
    for call in CALLS:
        print(f"| `{call}` | {1e3 * statistics.median(seconds(call) for _ in range(3)):,.0f} |")
