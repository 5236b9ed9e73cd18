"""The vectorisation ladder: Python loops, NumPy, JAX on the rows and JAX on the summary.

Each contender starts from the data in its own form (lists, NumPy arrays, device arrays) and ends
with its answer on the host.
"""

import jax
import jax.numpy as jnp
import loops
import numpy as np
import vectorised
from harness import Case, Contender

import jaxreg
from jaxreg.api.inputs import array_inputs
from jaxreg.traced.descent_problem import RidgeDescent

ROWS, SUMMARY = "JAX on the rows", "JAX on the summary"
SAME, BETTER = "same algorithm", "better algorithm"


def dot(case: Case):
    # The legacy generator, so that seed 1 at ten million gives the well-known 2501072.5817.
    a, b = np.random.RandomState(case.seed).rand(2, case.rows)
    on_device, product = jax.device_put((a, b)), jax.jit(jnp.dot)
    return np.sum(a * b), [
        _python(case, case.rows, loops.dot, a, b),
        Contender("NumPy", [lambda: a @ b]),
        Contender(ROWS, [lambda: np.asarray(product(*on_device))], SAME),
    ]


def cost(case: Case):
    return _at_a_point(case, loops.cost, vectorised.cost, jaxreg.cost, np.asarray)


def gradient(case: Case):
    def fetch(slope):
        w = np.asarray(slope.w)
        return (w[1:], w[0]) if slope.b is None else (w, np.asarray(slope.b))

    return _at_a_point(case, loops.gradient, vectorised.gradient, jaxreg.gradient, fetch)


def train(case: Case):
    X, y = case.data()
    rate, steps = 0.1 / (case.columns + 1), case.steps
    on_device = jax.device_put((jaxreg.Params(np.zeros(case.columns), np.float64(0)), X, y))

    def on_rows():
        (w, b), history = jaxreg.train(*on_device, rate, steps)
        return np.asarray(w), np.asarray(b), np.asarray(history)

    def on_summary():
        fit = jaxreg.fit(X, y, solver=jaxreg.GradientDescent(rate, steps))
        return fit.coef, fit.intercept, fit.history

    return vectorised.train(X, y, rate, steps), [
        _python(case, X.size * steps, loops.train, X, y, rate, steps),
        Contender("NumPy", [lambda: vectorised.train(X, y, rate, steps)]),
        Contender(ROWS, [on_rows], SAME),
        Contender("NumPy on XᵀX", [lambda: vectorised.train_on_gram(X, y, rate, steps)], BETTER),
        Contender(SUMMARY, [on_summary], f"{BETTER}; all of `fit`", X.nbytes),
    ]


def _at_a_point(case: Case, in_python, in_numpy, in_jax, fetch):
    X, y = case.data()
    w, b = np.linspace(-1, 1, case.columns), np.float64(-2)
    rows = jax.device_put((jaxreg.Params(w, b), X, y))
    problem = array_inputs(X, y).problem(None)
    few = RidgeDescent(problem, jaxreg.GradientDescent(1.0), is_exact=False).rows
    summary = jax.device_put((jaxreg.Params(np.append(b, w), None), few[:, :-1], few[:, -1]))
    return in_numpy(w, b, X, y), [
        _python(case, X.size, in_python, w, b, X, y),
        Contender("NumPy", [lambda: in_numpy(w, b, X, y)]),
        Contender(ROWS, [lambda: fetch(in_jax(*rows))], SAME),
        Contender(SUMMARY, [lambda: fetch(in_jax(*summary))], f"{BETTER}; summary not timed"),
    ]


def _python(case: Case, multiplications: int, function, *arguments) -> Contender:
    if multiplications > case.loop_limit:
        return Contender("Python loops", [], "not run: over loop_limit")
    lists = [np.asarray(argument).tolist() for argument in arguments]
    return Contender("Python loops", [lambda: function(*lists)])
