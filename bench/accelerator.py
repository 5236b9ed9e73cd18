"""Jobs on JAX's default device, beside the same mathematics in torch, CuPy and NumPy.

Each library's arrays are on its device before the clock starts, and its answer comes back to NumPy.
"""

from dataclasses import replace
from importlib import import_module

import jax
import models
import numpy as np
from harness import Case, Contender

import jaxreg

_QR_ROWS = 2**20


def train(case: Case):
    X, y = case.data()
    rate, start = 1 / (case.columns + 1), jaxreg.Params(np.zeros(case.columns), 0.0)
    there = jax.device_put((start, X, y))

    def loop(xp, X, y):
        w, b = 0 * X[0], 0 * y[0]
        for _ in range(case.steps):
            error = X @ w + b - y
            w, b = w - rate * (error @ X) / len(y), b - rate * error.mean()
        return w

    def fit(device):
        solver = jaxreg.GradientDescent(rate, case.steps)
        return [lambda: jaxreg.fit(X, y, solver=solver, device=device).coef]

    design = np.column_stack([X, np.ones(len(y))])
    gram, cross, right = design.T @ design / len(y), y @ design / len(y), 0 * design[0]
    for _ in range(case.steps):
        right -= rate * (gram @ right - cross)
    return right[:-1], [
        *_peers(loop, X, y, with_numpy=X.size * case.steps < 3e10),
        Contender("jaxreg.fit on the CPU", fit("cpu"), "on the summary"),
        Contender("jaxreg.fit", fit(jax.devices()[0]), "on the summary"),
        Contender(
            "jaxreg.train", [lambda: np.asarray(jaxreg.train(*there, rate, case.steps)[0].w)]
        ),
    ]


def least_squares(case: Case):
    X, y = case.data()
    design = np.column_stack([X, np.ones(len(y))])

    def lstsq(xp, Z, y):
        return xp.linalg.lstsq(Z, y[:, None], rcond=None)[0][:-1, 0]

    def blocked_lstsq(xp, Z, y):
        """cuSOLVER refuses a very tall matrix, so QR first reduces each block of rows."""
        if len(y) <= _QR_ROWS:
            return lstsq(xp, Z, y)
        parts = [slice(at, at + _QR_ROWS) for at in range(0, len(y), _QR_ROWS)]
        factors = [xp.linalg.qr(xp.column_stack([Z[each], y[each]]), mode="r") for each in parts]
        R = xp.vstack([getattr(each, "R", each) for each in factors])
        return lstsq(xp, R[:, :-1], R[:, -1])

    def normal_equations(xp, Z, y):
        return xp.linalg.solve(Z.T @ Z, y @ Z)[:-1]

    right = np.linalg.solve(gram := design.T @ design, y @ design)
    right += np.linalg.solve(gram, (y - design @ right) @ design)
    unchecked = [
        replace(
            each, name=f"{each.name}, normal equations", note=each.note or "no checks; unstable"
        )
        for each in _peers(normal_equations, design, y)
    ]
    return right[:-1], [
        *_peers(blocked_lstsq, design, y, with_numpy=X.size < 3e7),
        _peer("jnp", lstsq, jax.numpy, jax.device_put, np.asarray, design, y),
        *unchecked,
        *_ours(lambda X, y, **place: jaxreg.fit(X, y, **place).coef, X, y),
    ]


def lasso_path(case: Case):
    X, y = models.sparse_problem(case)
    lambdas = jaxreg.path(X, y, lambdas=100).lambdas

    def fista(xp, X, y):
        mean = X.mean(0)
        gram, cross = X.T @ X / len(y) - mean[:, None] * mean, (y - y.mean()) @ X / len(y)
        rate, w, path = 1 / float(xp.linalg.eigvalsh(gram)[-1]), 0 * mean, []
        for lam in lambdas.tolist():
            ahead = w
            for step in range(100):
                moved = ahead - rate * (gram @ ahead - cross)
                last, w = w, moved - moved.clip(-rate * lam, rate * lam)
                ahead = w + step / (step + 3) * (w - last)
            path.append(w)
        return xp.stack(path)

    rough = [replace(each, is_rough=True) for each in _peers(fista, X, y)]
    ours = _ours(lambda X, y, **place: jaxreg.path(X, y, **place).coef, X, y)
    return models.path_error(X, y, lambdas), [*rough, *ours]


def logistic(case: Case):
    rng, X = case.columns_only()
    y = (
        X @ rng.standard_normal(case.columns) / case.columns**0.5 > rng.logistic(size=case.rows)
    ) * 1.0

    def newton(xp, Z, y):
        w = 0 * Z[0]
        for _ in range(30):
            chance = 1 / (1 + xp.exp(-(Z @ w)))
            step = xp.linalg.solve((Z.T * (chance * (1 - chance))) @ Z, (chance - y) @ Z)
            w = w - step
            if float(abs(step).max()) < 1e-6:
                return w[:-1]

    design = np.column_stack([X, np.ones(len(y))])
    ours = _ours(lambda X, y, **place: jaxreg.fit(X, y, loss=jaxreg.Logistic(), **place).coef, X, y)
    return newton(np, design, y), [*_peers(newton, design, y), *ours]


def _ours(job, X, y):
    there, device = jax.device_put((X, y)), jax.devices()[0]
    return [
        Contender("jaxreg, X on the host", [lambda: job(X, y, device=device)]),
        Contender("jaxreg, X resident", [lambda: job(*there)]),
    ]


def _peers(job, *arrays, with_numpy=True):
    found = []
    for name in "torch", "cupy":
        try:
            xp = import_module(name)
        except ImportError:
            found.append(Contender(name, [], f"not run: {name} is not installed"))
            continue
        send, fetch = xp.asarray, getattr(xp, "asnumpy", lambda each: each.cpu().numpy())
        if name == "torch" and xp.cuda.is_available():
            send = lambda each, xp=xp: xp.asarray(each, device="cuda")  # noqa: E731
        found.append(_peer(name, job, xp, send, fetch, *arrays))
    calls = [lambda: job(np, *arrays)] * with_numpy
    return [*found, Contender("NumPy", calls, "not run: too slow at this size" * (not calls))]


def _peer(name, job, xp, send, fetch, *arrays):
    try:
        there = list(map(send, arrays))
        fetch(job(xp, *there))
    except Exception as error:  # out of memory, above all; the other contenders can still run
        return Contender(name, [], f"failed: {repr(error)[:60]}")
    return Contender(name, [lambda: fetch(job(xp, *there))])
