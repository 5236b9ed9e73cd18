"""Problems for each loss, and their optimality conditions, written without jaxreg's formulas."""

import jax.numpy as jnp
import numpy as np
from scipy.optimize import lsq_linear
from scipy.special import expit, softmax
from scipy.stats import norm

import jaxreg


def log_cosh(prediction, y):
    return jnp.logaddexp(prediction - y, y - prediction)


def _noisy(rng, signal):
    return signal + 1 + 0.5 * rng.standard_t(3, len(signal))


def _amounts(rng, signal):
    return 0.6 + np.exp(0.5 * signal + 0.5) * rng.gamma(2.5, 0.4, len(signal))


def _three_classes(rng, signal):
    scores = np.c_[signal, -signal, 0 * signal] + rng.gumbel(size=(len(signal), 3))
    return np.append([0, 1, 2], scores.argmax(axis=1)[3:])


# name: the loss, a target for a signal, and ∂loss/∂prediction. A new loss is one more row.
LOSSES = {
    "squared": (jaxreg.Squared(), _noisy, lambda _, z, y: z - y),
    "huber": (jaxreg.Huber(0.7), _noisy, lambda of, z, y: np.clip(z - y, -of.delta, of.delta)),
    "quantile": (jaxreg.Quantile(0.3), _noisy, lambda of, z, y: (z > y) - of.q),
    "logistic": (
        jaxreg.Logistic(),
        lambda rng, signal: np.append([0.0, 1.0], rng.random(len(signal) - 2) < expit(signal[2:])),
        lambda _, z, y: expit(z) - y,
    ),
    "softmax": (
        jaxreg.Softmax(),
        _three_classes,
        lambda _, z, y: softmax(z, axis=1) - np.eye(z.shape[1])[y],
    ),
    "poisson": (
        jaxreg.Poisson(),
        lambda rng, signal: rng.poisson(np.exp(0.7 * signal + 0.5)).astype(float),
        lambda _, z, y: np.exp(z) - y,
    ),
    "probit": (
        jaxreg.Probit(),
        lambda rng, signal: np.append(
            [0.0, 1.0], rng.standard_normal(len(signal) - 2) < signal[2:] / 2
        ),
        lambda _, z, y: (1 - 2 * y) * np.exp(norm.logpdf(z) - norm.logcdf((2 * y - 1) * z)),
    ),
    "binomial": (
        jaxreg.Binomial(),
        lambda rng, signal: np.append([0.0, 1.0], rng.binomial(5, expit(signal[2:])) / 5),
        lambda _, z, y: expit(z) - y,
    ),
    "negative binomial": (
        jaxreg.NegativeBinomial(2.5),
        lambda rng, signal: rng.poisson(_amounts(rng, signal)).astype(float),
        lambda of, z, y: of.theta * (np.exp(z) - y) / (np.exp(z) + of.theta),
    ),
    "gamma": (jaxreg.Gamma(), _amounts, lambda _, z, y: 1 - y / np.exp(z)),
    "tweedie": (
        jaxreg.Tweedie(1.4),
        lambda rng, signal: _amounts(rng, signal) * (np.arange(len(signal)) % 4 > 0),
        lambda of, z, y: (np.exp(z) - y) * np.exp(z) ** (1 - of.power),
    ),
    "custom": (log_cosh, _noisy, lambda _, z, y: np.tanh(z - y)),
}
SMOOTH = [name for name in LOSSES if name != "quantile"]
LAMBDA = 0.02


def penalties(d):
    factors = np.linspace(0, 2, d)  # the first column is not penalised
    return {
        "none": None,
        "l2": jaxreg.L2(LAMBDA),
        "l1": jaxreg.L1(LAMBDA),
        "net": jaxreg.ElasticNet(LAMBDA, 0.4),
        "l2 factors": jaxreg.L2(LAMBDA, factors=factors),
        "l1 factors": jaxreg.L1(LAMBDA, factors=factors),
        "positive": jaxreg.L2(0.0, positive=True),
        "positive net": jaxreg.ElasticNet(LAMBDA, 0.02, factors=factors, positive=True),
    }


PENALTIES = list(penalties(2))


def draw(name, rng, n=120, d=6):
    """Correlated columns in unequal units, and a target that suits the loss."""
    X = (rng.standard_normal((n, d)) + rng.standard_normal((n, 1))) * 0.5**0.5
    signal = X[:, :8] @ np.array([1.0, -1.0, 0.0, 0.5, 0.0, 0.3, -0.4, 0.2])[:d]
    return X * rng.uniform(0.5, 2, d) + rng.uniform(-1, 1, d), LOSSES[name][1](rng, signal)


def separated(rng, kind, n):
    X, y = draw("poisson" if kind == "zeros" else "logistic", rng, n, 3)
    if kind == "complete":
        return X, (X @ [1.0, -2.0, 0.5] > 0.3).astype(float)
    group = rng.integers(3, size=n)
    y[group == 0] = 0  # the group that has no column of its own
    return np.c_[X, group == 1, group == 2], y


def strengths(penalty, w):
    if penalty is None:
        return 0 * w, 0 * w
    ratio = {jaxreg.L1: 1.0, jaxreg.L2: 0.0}.get(type(penalty), getattr(penalty, "l1_ratio", None))
    lam = np.asarray(penalty.lam) * (1 if penalty.factors is None else np.asarray(penalty.factors))
    lam = (lam + 0 * w.T).T
    return ratio * lam, (1 - ratio) * lam


def violations(name, X, y, params, penalty=None, weights=None, offset=0, intercept=True, loss=None):
    """How far the intercept and each coefficient are from their optimality conditions."""
    loss, (w, b) = loss or LOSSES[name][0], (np.asarray(each, float) for each in params)
    share = np.ones(len(y)) if weights is None else np.asarray(weights, float)
    share, z = share / share.sum(), X @ w + b + offset
    l1, l2 = strengths(penalty, w)
    is_positive = penalty is not None and penalty.positive
    assert not (is_positive and (w < 0).any())
    assert intercept or not b.any()

    # −slope must lie between these bounds, which are equal unless a coefficient is exactly zero.
    low = np.where(w > 0, l1, np.where((w == 0) & is_positive, -np.inf, -l1)) + l2 * w
    high = np.where(w < 0, -l1, l1) + l2 * w
    low, high = (np.concatenate([0 * b[None], each]) for each in (low, high))
    Z = np.column_stack([np.full(len(y), float(intercept)), X]) * share[:, None]
    slopes = LOSSES[name][2](loss, z, y)
    if name == "quantile":  # a row with no residual may take any slope between the two
        size = abs(X) @ abs(w) + abs(b) + abs(y)
        is_tied = abs(z - y) <= 1e-13 * (size + np.median(size))
        slopes[is_tied] = 0
        slopes[is_tied] = _best_slopes(Z[is_tied].T, Z.T @ slopes, low, high, loss.q)
    pull = -Z.T @ slopes
    return np.maximum(np.maximum(low - pull, pull - high), 0)


def _best_slopes(columns, slope, low, high, q):
    size = np.linalg.norm(np.c_[columns, slope], axis=1) + 1e-100
    is_open, count = low < high, columns.shape[1]
    matrix = np.c_[columns / size[:, None], np.eye(len(size))[:, is_open]]
    if not count:
        return []
    bounds = (
        np.r_[np.full(count, -q), (low / size)[is_open]],
        np.r_[np.full(count, 1 - q), (high / size)[is_open]],
    )
    goal = -(slope + np.where(is_open, 0, high)) / size
    return lsq_linear(matrix, goal, bounds, method="bvls", tol=1e-15).x[:count]
