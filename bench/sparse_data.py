"""Factors, sparse text and many classes, beside the peers.

An answer's error is the largest entry of the cost's gradient there, relative to that at zero.
"""

import numpy as np
import outside
import pandas as pd
import real_tables
from harness import Case, Contender
from models import estimator_ways, peer_of
from scipy import sparse
from scipy.special import expit, softmax

import jaxreg

_LEVELS = 6, 11, 22, 100, 400
_FACTOR_RIDGE = 1e-4
_TIGHT = 1e-10


def flights(case: Case):
    """Least squares on two numbers and five factors of nycflights13."""
    table, y = real_tables.flights()
    error = _gradient_error(_indicators(table), y, 0.0, lambda linear: linear)
    return error, [
        _glum("glum", table, y, family="normal", alpha=0),
        _jaxreg(table, y),
    ]


def factor_poisson(case: Case):
    """Ridge Poisson regression on two numbers and five factors with uneven levels."""
    table, mean, rng = _factors(case)
    return _factor_fits(table, rng.poisson(mean), jaxreg.Poisson(), "poisson", lambda mean: mean)


def factor_gamma(case: Case):
    table, mean, rng = _factors(case)
    y = mean * rng.gamma(2, 0.5, case.rows)
    return _factor_fits(table, y, jaxreg.Gamma(), "gamma", np.square)


def factor_tweedie(case: Case):
    """Totals of a Poisson number of Gamma amounts, which is Tweedie's power 1.5."""
    table, mean, rng = _factors(case)
    y = rng.gamma(rng.poisson(mean**0.5), mean**0.5)
    return _factor_fits(table, y, jaxreg.Tweedie(1.5), "tweedie (1.5)", lambda mean: mean**1.5)


def factor_negative_binomial(case: Case):
    """The peers are given θ = 2, since glum cannot estimate it. So is jaxreg, in its last row."""
    table, mean, rng = _factors(case)
    y = rng.poisson(mean * rng.gamma(2, 0.5, case.rows))
    loss, family = jaxreg.NegativeBinomial(2.0), "negative.binomial (0.5)"
    error, fits = _factor_fits(table, y, loss, family, lambda mean: mean + mean**2 / 2)

    def statsmodels(api):
        Z = api.add_constant(_indicators(table).toarray())
        found = api.GLM(y, Z, api.families.NegativeBinomial(alpha=0.5)).fit(wls_method="qr").params
        return found[1:], found[0]

    estimating = _jaxreg(table, y, loss=jaxreg.NegativeBinomial(), penalty=jaxreg.L2(_FACTOR_RIDGE))
    return error, [
        peer_of("statsmodels", "statsmodels.api", [statsmodels], "it has no ridge"),
        *fits[:-1],
        Contender("jaxreg, estimating θ", estimating.calls, "its error is at θ = 2", is_rough=True),
        fits[-1],
    ]


def _factors(case: Case):
    """Two numbers and five factors with uneven levels, and a mean that depends on them all."""
    rng = np.random.default_rng(case.seed)
    table = pd.DataFrame(
        {"age": rng.uniform(18, 90, case.rows), "size": rng.lognormal(0, 0.5, case.rows)}
    )
    linear = 0.01 * (table["age"].to_numpy() - 50) + 0.1 * table["size"].to_numpy() - 1
    for count in _LEVELS:
        codes = rng.choice(count, case.rows, p=_zipf(count))
        table[f"of {count}"] = pd.Categorical(codes)
        linear += 0.2 * rng.standard_normal(count)[codes]
    return table, np.exp(linear), rng


def _factor_fits(table, y, loss, family, variance):
    y = y.astype(float)
    options = {"family": family, "link": "log", "alpha": _FACTOR_RIDGE, "l1_ratio": 0}
    return _gradient_error(_indicators(table), y, _FACTOR_RIDGE, np.exp, variance), [
        _glum("glum, default", table, y, **options),
        _glum("glum, tight", table, y, gradient_tol=_TIGHT, **options),
        _jaxreg(table, y, loss=loss, penalty=jaxreg.L2(_FACTOR_RIDGE)),
    ]


def text_logistic(case: Case):
    X, linear, rng = _text(case)
    return _logistic(X, (linear > rng.logistic(size=case.rows)).astype(int))


def text_ridge(case: Case):
    X, linear, rng = _text(case)
    y, lam = linear + rng.standard_normal(case.rows), 1 / case.rows
    settings = [{"solver": each, "tol": _TIGHT} for each in ("sparse_cg", "lsqr")]
    return _gradient_error(X, y, lam, lambda linear: linear), [
        _estimator("Ridge, tight", X, y, "Ridge", *settings),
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


def wide_logistic(case: Case):
    return _logistic(*_latent(case))


def wide_logistic_path(case: Case):
    X, y = _latent(case)
    lambdas = _lambdas(X, y)
    given = {"X": X, "y": y, "lambdas": lambdas, "is_logistic": 1}
    return _path_error(X, y, lambdas, True), [
        outside.glmnet(**given),
        outside.adelie(**given),
        Contender("jaxreg", [lambda: jaxreg.path(X, y, loss=jaxreg.Logistic()).coef]),
    ]


def text_lasso_path(case: Case):
    X, linear, rng = _text(case, case.true_columns)
    return _sparse_path(X, linear + rng.standard_normal(case.rows), False)


def text_logistic_path(case: Case):
    X, linear, rng = _text(case, case.true_columns)
    return _sparse_path(X, (linear > rng.logistic(size=case.rows)) * 1.0, True)


def _sparse_path(X, y, is_logistic):
    """100 values of λ. The peers' tolerances are set for an error of about 1e-6."""
    lambdas, columns = _lambdas(X, y), X.tocsc()

    def warm_starts(skglm):
        kind = skglm.SparseLogisticRegression if is_logistic else skglm.Lasso
        model = kind(warm_start=True)
        fits = (model.set_params(alpha=lam, tol=1e-6 * lam).fit(columns, y) for lam in lambdas)
        return [each.coef_.ravel().copy() for each in fits]

    def liblinear(linear_model):
        # Its intercept is penalised too, unless the column of ones is made large.
        settings = {"l1_ratio": 1, "solver": "liblinear", "tol": 1e-8, "intercept_scaling": 1e3}
        models = (
            linear_model.LogisticRegression(C=1 / lam / len(y), **settings) for lam in lambdas
        )
        return [each.fit(X, y).coef_[0] for each in models]

    given = {"X": X, "y": y, "lambdas": lambdas} | ({"is_logistic": 1} if is_logistic else {})
    loss = jaxreg.Logistic() if is_logistic else jaxreg.Squared()
    return _path_error(X, y, lambdas, is_logistic), [
        outside.glmnet("glmnet, default", **given),
        outside.glmnet("glmnet, tight", tolerance=1e-16, **given),
        peer_of("skglm", "skglm", [warm_starts]),
        *[peer_of("liblinear", "sklearn.linear_model", [liblinear])] * is_logistic,
        Contender("jaxreg", [lambda: jaxreg.path(X, y, loss=loss, lambdas=lambdas).coef]),
    ]


def _lambdas(X, y):
    return np.geomspace(1, 1e-2, 100) * abs(X.T @ (y - y.mean())).max() / len(y)


def _path_error(X, y, lambdas, is_logistic):
    """The largest violation of the optimality conditions over λ, with the best intercepts."""

    def error(answer):
        coef = np.asarray(answer).T
        linear = X @ coef
        linear += y.mean() - linear.mean(axis=0)
        for _ in range(20 * is_logistic):
            chances = expit(linear)
            linear -= (chances.mean(axis=0) - y.mean()) / (chances * (1 - chances)).mean(axis=0)
        residuals = y[:, None] - (expit(linear) if is_logistic else linear)
        descent = X.T @ residuals / len(y) / lambdas
        return np.where(coef == 0, abs(descent) - 1, abs(descent - np.sign(coef))).max()

    return error


def _latent(case: Case):
    """Columns that share 30 latent factors, which also decide the class."""
    rng = np.random.default_rng(case.seed)
    factors = rng.standard_normal((case.rows, 30))
    X = factors @ rng.standard_normal((30, case.columns)) / 30**0.5
    X += rng.standard_normal(X.shape)
    return X, (factors @ rng.standard_normal(30) / 2 > rng.logistic(size=case.rows)).astype(int)


def _logistic(X, y):
    """Ridge classification at scikit-learn's C = 1."""
    lam, k = 1 / len(y), y.max() + 1
    tight = {"solver": "newton-cg", "tol": _TIGHT}
    if k == 2:
        loss, error = jaxreg.Logistic(), _gradient_error(X, y, lam, expit)
    else:
        loss = jaxreg.Softmax()
        error = _gradient_error(X, np.eye(k)[y], lam, lambda linear: softmax(linear, axis=1))
    return error, [
        _estimator("lbfgs, default", X, y, "LogisticRegression", {}),
        _estimator("newton-cg, tight", X, y, "LogisticRegression", tight),
        _jaxreg(X, y, loss=loss, penalty=jaxreg.L2(lam)),
    ]


def _text(case: Case, true_columns: int | None = None):
    """TF-IDF of words drawn with probability 1/rank, and a linear signal in them."""
    from sklearn.feature_extraction.text import TfidfTransformer

    rng = np.random.default_rng(case.seed)
    words = rng.choice(case.columns, case.rows * case.words, p=_zipf(case.columns))
    cells = np.arange(case.rows).repeat(case.words), words
    counts = sparse.csr_matrix((np.ones(len(words)), cells), (case.rows, case.columns))
    X = TfidfTransformer().fit_transform(counts)
    w = 2 * rng.standard_normal(case.columns)
    if true_columns:  # drawn from among the commoner words
        chosen = rng.choice(10 * true_columns, true_columns, replace=False)
        w *= 2 * np.isin(np.arange(case.columns), chosen)
    return X, X @ w, rng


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


def _gradient_error(X, y, lam, inverse_link, variance=None):
    """`variance` is that of a family with a log link."""

    def gradient(w, b):
        mean = inverse_link(X @ w + b)
        residuals = (mean - y) / len(y) * (mean / variance(mean) if variance else 1)
        return np.append(X.T @ residuals + lam * w, residuals.sum(axis=0))

    at_zero = abs(gradient(np.zeros((X.shape[1], *y.shape[1:])), 0.0)).max()
    return lambda answer: abs(gradient(*answer)).max() / at_zero


def _coefficients(model):
    return np.squeeze(model.coef_.T), np.squeeze(model.intercept_)


def _estimator(name, X, y, class_name, *settings, module="sklearn.linear_model"):
    """A peer under the quickest of these settings, memory orders and thread counts."""
    ways = [
        way for each in settings for way in estimator_ways(X, y, class_name, _coefficients, **each)
    ]
    return peer_of(name, module, ways)


def _glum(name, table, y, **options):
    options["drop_first"] = True
    return _estimator(name, table, y, "GeneralizedLinearRegressor", options, module="glum")


def _jaxreg(X, y, **options):
    if sparse.issparse(X):
        size = X.data.nbytes + X.indices.nbytes + X.indptr.nbytes
    else:
        size = X.nbytes if isinstance(X, np.ndarray) else X.memory_usage().sum()
    return Contender("jaxreg", [lambda: jaxreg.fit(X, y, **options).params], data_bytes=int(size))
