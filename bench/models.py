"""Lasso paths, the other losses and batched fits, beside the peers.

No error is measured against jaxreg: each comes from the optimality conditions, in plain NumPy.
"""

import warnings
from functools import cache, partial
from importlib import import_module

import jax
import numpy as np
import outside
from harness import Case, Contender
from scipy.optimize import linprog
from scipy.special import expit
from threadpoolctl import ThreadpoolController

import jaxreg


def sparse_problem(case: Case):
    """A few true weights, and noise of half their norm."""
    rng, X = case.columns_only()
    w, count = np.zeros(case.columns), min(case.true_columns, case.columns)
    w[rng.choice(case.columns, count, replace=False)] = rng.standard_normal(count)
    return X, X @ w + 0.5 * np.linalg.norm(w) * rng.standard_normal(case.rows)


def path_error(X, y, lambdas):
    """A function that gives the largest violation of the optimality conditions, over λ."""
    centred, target = X - X.mean(axis=0), y - y.mean()

    def error(answer):
        coef = np.asarray(answer)
        descent = (target - coef @ centred.T) @ centred / len(y) / lambdas[:, None]
        return np.where(coef == 0, abs(descent) - 1, abs(descent - np.sign(coef))).max()

    return error


def group_lasso_path(case: Case):
    """100 values of λ, for groups of five columns. A few groups have true weights."""
    rng, X = case.columns_only()
    n, d = X.shape
    w = np.zeros((d // 5, 5))
    count = min(case.true_columns, d) // 5
    w[rng.choice(len(w), count, replace=False)] = rng.standard_normal((count, 5))
    y = X @ w.ravel() + 0.5 * np.linalg.norm(w) * rng.standard_normal(n)
    centred, target = np.asfortranarray(X - X.mean(axis=0)), y - y.mean()
    top = np.linalg.norm((target @ centred / n).reshape(-1, 5), axis=1).max() / 5**0.5
    lambdas = np.geomspace(1, 1e-3, 100) * top

    def error(answer):
        coef = np.asarray(answer)
        descent = (target - coef @ centred.T) @ centred / n / lambdas[:, None] / 5**0.5
        coef, descent = (each.reshape(-1, 5) for each in (coef, descent))
        norms = np.linalg.norm(coef, axis=1, keepdims=True)
        gaps = np.linalg.norm(descent - coef / np.where(norms > 0, norms, 1), axis=1)
        return (gaps - (norms[:, 0] == 0)).max()

    def warm_starts(skglm):
        settings = {"weights": np.full(d // 5, 5**0.5), "fit_intercept": False, "warm_start": True}
        model = skglm.GroupLasso(5, **settings)
        fits = (model.set_params(alpha=a, tol=1e-6 * a).fit(centred, target) for a in lambdas)
        return [each.coef_.copy() for each in fits]

    given = {"X": X, "y": y, "lambdas": lambdas, "group_size": 5}
    penalty = jaxreg.GroupLasso(groups=np.arange(d) // 5)
    return error, [
        peer_of("skglm", "skglm", [warm_starts]),
        outside.adelie("adelie, default", **given),
        outside.adelie("adelie, tight", tolerance=1e-10, **given),
        Contender("jaxreg.path", [lambda: jaxreg.path(X, y, penalty=penalty).coef]),
    ]


def lasso_path(case: Case):
    """100 values of λ."""
    X, y = sparse_problem(case)
    n, d = X.shape
    centred, target = X - X.mean(axis=0), y - y.mean()
    lambdas = np.geomspace(1, 1e-2 if n < d else 1e-3, 100) * abs(target @ centred).max() / n

    def lars(linear_model, X, gram):
        X, centred_y = X - X.mean(axis=0), y - y.mean()
        knots, _, coef = linear_model.lars_path(
            X, centred_y, Gram=gram, method="lasso", alpha_min=lambdas[-1], max_iter=10**6
        )
        # The path is linear between its knots. One that leaves may keep a rounding error.
        coef[abs(coef) < 1e-15] = 0
        place = np.interp(-lambdas, -knots, np.arange(len(knots)))
        left = np.minimum(place.astype(int), len(knots) - 2)
        return (coef[:, left] * (left + 1 - place) + coef[:, left + 1] * (place - left)).T

    def coordinates(linear_model, X):
        return linear_model.lasso_path(X - X.mean(axis=0), y - y.mean(), alphas=lambdas)[1].T

    def working_sets(skglm):
        return (
            skglm.Lasso(fit_intercept=False).path(np.asfortranarray(centred), target, lambdas)[1].T
        )

    orders = X, np.asfortranarray(X)
    ways = [partial(lars, X=each, gram=gram) for each in orders for gram in {None, n > d or None}]
    return path_error(X, y, lambdas), [
        peer_of("lars_path", "sklearn.linear_model", ways),
        peer_of("lasso_path", "sklearn.linear_model", [partial(coordinates, X=orders[1])]),
        peer_of("skglm", "skglm", [working_sets]),
        outside.glmnet(X=X, y=y, lambdas=lambdas),
        outside.adelie(X=X, y=y, lambdas=lambdas),
        Contender("jaxreg.path", [lambda: jaxreg.path(X, y).coef]),
    ]


def logistic(case: Case):
    rng, X, signal = _signal(case)
    y = (rng.random(case.rows) < expit(signal)).astype(float)

    def error(answer):
        p = expit(_predict(X, answer))
        return _newton_step(X, answer, p - y, p * (1 - p))

    return error, _likelihood_fits(X, y, jaxreg.Logistic(), "LogisticRegression", {"C": np.inf})


def poisson(case: Case):
    rng, X, signal = _signal(case)
    y = rng.poisson(np.exp(signal / 2)).astype(float)

    def error(answer):
        mean = np.exp(_predict(X, answer))
        return _newton_step(X, answer, mean - y, mean)

    return error, _likelihood_fits(X, y, jaxreg.Poisson(), "PoissonRegressor", {"alpha": 0})


def huber(case: Case):
    rng, X, signal = _signal(case)
    y = signal + rng.standard_t(3, case.rows)

    def error(answer):
        residual = _predict(X, answer) - y
        delta = 1.345 * np.median(abs(residual)) / 0.6745
        return _newton_step(X, answer, residual.clip(-delta, delta), abs(residual) <= delta)

    ways = estimator_ways(X, y, "HuberRegressor", alpha=0)
    peer = peer_of("HuberRegressor", "sklearn.linear_model", ways, "it has another rule for δ")
    return error, [peer, _ours(X, y, jaxreg.Huber())]


def median(case: Case):
    rng, X, signal = _signal(case)
    y = signal + rng.standard_t(3, case.rows)
    design = np.column_stack([X, np.ones(case.rows)])
    dual = linprog(-y, A_eq=design.T, b_eq=0 * design[0], bounds=(-0.5, 0.5), method="highs-ipm")
    ways = [
        lambda api, Z=Z: api.QuantReg(y, Z).fit(0.5).params
        for Z in (design, np.asfortranarray(design))
    ]
    peer = peer_of("QuantReg", "statsmodels.api", ways)
    return -dual.eqlin.marginals, [peer, _ours(X, y, jaxreg.Quantile(0.5))]


def batched(case: Case):
    rng = np.random.default_rng(case.seed)
    X = rng.standard_normal((case.problems, case.rows, case.columns))
    X = (X + rng.standard_normal((*X.shape[:2], 1))) * 0.5**0.5
    y = X @ rng.standard_normal(case.columns) + 1 + rng.standard_normal(X.shape[:2])
    right = [np.linalg.lstsq(np.c_[A, np.ones(len(A))], b)[0] for A, b in zip(X, y, strict=True)]

    def loop(linear_model):
        return [
            _coefficients(linear_model.LinearRegression().fit(*pair))
            for pair in zip(X, y, strict=True)
        ]

    def normal_equations():
        Z = np.concatenate([X, np.ones((*y.shape, 1))], axis=2)
        return np.linalg.solve(Z.mT @ Z, Z.mT @ y[..., None])[..., 0]

    solve_all = jax.jit(jax.vmap(jaxreg.solve))
    return np.array(right), [
        peer_of("scikit-learn loop", "sklearn.linear_model", [loop]),
        Contender("batched NumPy", [normal_equations], "normal equations; no checks"),
        Contender("vmap(solve)", [lambda: np.column_stack(solve_all(X, y).params)]),
    ]


def _signal(case: Case):
    """Columns, and a signal with a standard deviation of 1."""
    rng, X = case.columns_only()
    signal = X @ rng.standard_normal(case.columns)
    return rng, X, signal / signal.std()


def _likelihood_fits(X, y, loss, estimator, no_penalty):
    family = "binomial" if loss.is_classifier else "poisson"
    glum = estimator_ways(X, y, "GeneralizedLinearRegressor", family=family, alpha=0)
    return [
        *(
            peer_of(
                f"scikit-learn {solver}",
                "sklearn.linear_model",
                estimator_ways(X, y, estimator, solver=solver, **no_penalty),
            )
            for solver in ("newton-cholesky", "lbfgs")
        ),
        peer_of("glum", "glum", glum),
        _ours(X, y, loss),
    ]


def estimator_ways(X, y, name, read=None, **settings):
    """In both memory orders, and on one thread too: NumPy's and SciPy's pools stall each other."""
    pools = cache(ThreadpoolController)

    def fit(module, X, threads):
        with pools().limit(limits=threads):
            return (read or _coefficients)(getattr(module, name)(**settings).fit(X, y))

    return [
        partial(fit, X=each, threads=threads)
        for each in ([X, np.asfortranarray(X)] if isinstance(X, np.ndarray) else [X])
        for threads in (None, 1)
    ]


def peer_of(name, module, ways, note=""):
    """A contender with default tolerances. Each of its `ways` is a function of its module."""
    try:
        imported = import_module(module)
    except ImportError:
        return Contender(name, [], f"not run: {module.partition('.')[0]} is not installed")

    def quietly(way):
        with warnings.catch_warnings(action="ignore"):  # of not converging, which the error shows
            return way(imported)

    return Contender(name, [partial(quietly, way) for way in ways], note, is_rough=True)


def _ours(X, y, loss):
    def call():
        return np.append(*jaxreg.fit(X, y, loss=loss).params)

    return Contender("jaxreg.fit", [call], data_bytes=X.nbytes)


def _coefficients(model):
    return np.append(model.coef_, model.intercept_)


def _predict(X, answer):
    return X @ answer[:-1] + answer[-1]


def _newton_step(X, answer, scores, curvature):
    """The distance to the minimum, relative to the answer's size."""
    Z = np.column_stack([X, np.ones(len(X))])
    step = np.linalg.solve((Z.T * curvature) @ Z, scores @ Z)
    return np.linalg.norm(step) / np.linalg.norm(answer)
