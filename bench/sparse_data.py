"""Factors, sparse text and many classes, beside the peers.

An answer's error is the largest entry of the cost's gradient there, relative to that at zero.
"""

import warnings

import numpy as np
import pandas as pd
import real_tables
from harness import Case, Contender
from scipy import sparse
from scipy.special import expit, softmax
from sklearn import linear_model

import jaxreg

_LEVELS = 6, 11, 22, 100, 400
_TIGHT = 1e-10


def flights(case: Case):
    """Least squares on two numbers and five factors of nycflights13."""
    table, y = real_tables.flights()
    error = _gradient_error(_indicators(table), y, 0.0, lambda linear: linear)
    return error, [
        Contender("glum", [lambda: _glum(table, y, family="normal", alpha=0)]),
        _jaxreg(table, y),
    ]


def factor_poisson(case: Case):
    """Ridge Poisson regression on two numbers and five factors with uneven levels."""
    rng = np.random.default_rng(case.seed)
    table = pd.DataFrame(
        {"age": rng.uniform(18, 90, case.rows), "size": rng.lognormal(0, 0.5, case.rows)}
    )
    linear = 0.01 * (table["age"].to_numpy() - 50) + 0.1 * table["size"].to_numpy() - 1
    for count in _LEVELS:
        codes = rng.choice(count, case.rows, p=_zipf(count))
        table[f"of {count}"] = pd.Categorical(codes)
        linear += 0.2 * rng.standard_normal(count)[codes]
    y, lam = rng.poisson(np.exp(linear)).astype(float), 1e-4
    options = {"family": "poisson", "alpha": lam, "l1_ratio": 0}
    return _gradient_error(_indicators(table), y, lam, np.exp), [
        Contender("glum, default", [lambda: _glum(table, y, **options)], is_rough=True),
        Contender(
            "glum, tight", [lambda: _glum(table, y, gradient_tol=_TIGHT, **options)], is_rough=True
        ),
        _jaxreg(table, y, loss=jaxreg.Poisson(), penalty=jaxreg.L2(lam)),
    ]


def text_logistic(case: Case):
    X, linear, rng = _text(case)
    return _logistic(X, (linear > rng.logistic(size=case.rows)).astype(int))


def text_ridge(case: Case):
    X, linear, rng = _text(case)
    y, lam = linear + rng.standard_normal(case.rows), 1 / case.rows

    def peer(solver):
        return lambda: _coefficients(linear_model.Ridge(solver=solver, tol=_TIGHT).fit(X, y))

    return _gradient_error(X, y, lam, lambda linear: linear), [
        Contender("Ridge, tight", [peer("sparse_cg"), peer("lsqr")], is_rough=True),
        _jaxreg(X, y, penalty=jaxreg.L2(lam)),
    ]


def probe(case: Case):
    """Softmax on Gaussian embeddings, whose covariance has eigenvalues that fall as 1/rank."""
    rng = np.random.default_rng(case.seed)
    y = rng.integers(case.classes, size=case.rows)
    means = 0.15 * rng.standard_normal((case.classes, case.columns))
    X = (means[y] + rng.standard_normal((case.rows, case.columns))) / np.sqrt(
        1 + np.arange(case.columns)
    )
    rotation = np.linalg.qr(rng.standard_normal((case.columns, case.columns)))[0]
    return _logistic(X @ rotation, y)


def _logistic(X, y):
    """Ridge classification at scikit-learn's C = 1."""
    lam, k = 1 / len(y), y.max() + 1

    def peer(**options):
        with warnings.catch_warnings(action="ignore"):
            return _coefficients(linear_model.LogisticRegression(**options).fit(X, y))

    if k == 2:
        loss, error = jaxreg.Logistic(), _gradient_error(X, y, lam, expit)
    else:
        loss = jaxreg.Softmax()
        error = _gradient_error(X, np.eye(k)[y], lam, lambda linear: softmax(linear, axis=1))
    return error, [
        Contender("lbfgs, default", [peer], is_rough=True),
        Contender(
            "newton-cg, tight", [lambda: peer(solver="newton-cg", tol=_TIGHT)], is_rough=True
        ),
        _jaxreg(X, y, loss=loss, penalty=jaxreg.L2(lam)),
    ]


def _text(case: Case):
    """TF-IDF of words drawn with probability 1/rank, and a linear signal in them."""
    from sklearn.feature_extraction.text import TfidfTransformer

    rng = np.random.default_rng(case.seed)
    words = rng.choice(case.columns, case.rows * case.words, p=_zipf(case.columns))
    cells = np.arange(case.rows).repeat(case.words), words
    counts = sparse.csr_matrix((np.ones(len(words)), cells), (case.rows, case.columns))
    X = TfidfTransformer().fit_transform(counts)
    return X, X @ (2 * rng.standard_normal(case.columns)), rng


def _zipf(count: int) -> np.ndarray:
    odds = 1 / (1 + np.arange(count))
    return odds / odds.sum()


def _indicators(table):
    """The table as a sparse matrix, with no indicator for each factor's first level."""
    parts = []
    for _, column in table.items():
        if column.dtype == "category":
            cells = np.arange(len(column)), column.cat.codes
            parts.append(sparse.csc_array((np.ones(len(column)), cells))[:, 1:])
        else:
            parts.append(sparse.csc_array(column.to_numpy(float)[:, None]))
    return sparse.hstack(parts).tocsr()


def _gradient_error(X, y, lam, inverse_link):
    def gradient(w, b):
        residuals = (inverse_link(X @ w + b) - y) / len(y)
        return np.append(X.T @ residuals + lam * w, residuals.sum(axis=0))

    at_zero = abs(gradient(np.zeros((X.shape[1], *y.shape[1:])), 0.0)).max()
    return lambda answer: abs(gradient(*answer)).max() / at_zero


def _coefficients(model):
    return np.squeeze(model.coef_.T), np.squeeze(model.intercept_)


def _glum(table, y, **options):
    from glum import GeneralizedLinearRegressor

    return _coefficients(GeneralizedLinearRegressor(drop_first=True, **options).fit(table, y))


def _jaxreg(X, y, **options):
    if sparse.issparse(X):
        size = X.data.nbytes + X.indices.nbytes + X.indptr.nbytes
    else:
        size = X.nbytes if isinstance(X, np.ndarray) else X.memory_usage().sum()
    return Contender("jaxreg", [lambda: jaxreg.fit(X, y, **options).params], data_bytes=int(size))
