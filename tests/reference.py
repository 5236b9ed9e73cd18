"""Problems, and right answers that do not come from another floating-point solver."""

import mpmath
import numpy as np


def problem(rng, n=50, d=4, k=None, noise=0.5):
    X = rng.standard_normal((n, d)) * rng.uniform(0.5, 2, d) + rng.uniform(-1, 1, d)
    shape = () if k is None else (k,)
    return X, X @ rng.standard_normal((d, *shape)) + 1.5 + noise * rng.standard_normal((n, *shape))


def with_condition(rng, n, d, condition):
    """An (n, d) matrix with singular values spread evenly in the logarithm."""
    m = min(n, d)
    U, V = (np.linalg.qr(rng.standard_normal((size, m)))[0] for size in (n, d))
    return (U * np.geomspace(1, 1 / condition, m)) @ V.T * np.sqrt(n)


def exact_fit(X, y, weights=None, lam=0.0, intercept=True):
    """w and b to 150 digits, rounded. A vanishing ridge picks the smallest-norm w."""
    with mpmath.workdps(250):
        precise = np.vectorize(mpmath.mpf, otypes=[object])
        X, y = (precise(a) if a.dtype == object else precise(a.astype(float)) for a in (X, y))
        share = precise(np.ones(len(y)) if weights is None else np.asarray(weights, float))
        share = share / share.sum()
        x_mean, y_mean = (share @ X, share @ y) if intercept else (0 * X[0], 0)
        X, y = X - x_mean, y - y_mean
        ridge = mpmath.mpf(lam) + mpmath.mpf("1e-100")
        hessian = mpmath.matrix(((X.T * share) @ X).tolist()) + ridge * mpmath.eye(X.shape[1])
        w = np.array(list(mpmath.lu_solve(hessian, ((X.T * share) @ y).tolist())))
        return w.astype(float), float(y_mean - x_mean @ w)


def scaled_error(X, w, right):
    """The relative error of w in the norm where every column has the same spread."""
    spread = X.astype(float).std(axis=0)
    return np.linalg.norm((w - right) * spread) / np.linalg.norm(right * spread)


def textbook_descent(X, y, rate, steps, lam=0.0, weights=None, intercept=True):
    share = np.ones(len(y)) if weights is None else np.asarray(weights, float)
    share = (share / share.sum()).reshape(-1, *[1] * (y.ndim - 1))
    w, b, costs = np.zeros((X.shape[1], *y.shape[1:])), np.zeros(y.shape[1:]), []
    for step in range(steps + 1):
        error = X @ w + b - y
        costs.append((share * error**2).sum() / 2 + lam / 2 * (w**2).sum())
        if step < steps:
            w = w - rate * (X.T @ (share * error) + lam * w)
            b = b - rate * intercept * (share * error).sum(axis=0)
    return w, b, np.array(costs)


def exact_errors(X, y, weights):
    """The classical standard errors, intercept first."""
    with mpmath.workdps(100):
        A, y = mpmath.matrix(np.column_stack([np.ones(len(y)), X]).tolist()), mpmath.matrix(list(y))
        W = mpmath.diag(list(weights))
        inverse = (A.T * W * A) ** -1
        residual = y - A * (inverse * (A.T * (W * y)))
        variance = (residual.T * W * residual)[0] / (A.rows - A.cols)
        return np.array([float(mpmath.sqrt(variance * inverse[j, j])) for j in range(A.cols)])
