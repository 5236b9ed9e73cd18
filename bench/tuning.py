"""Choosing λ by validation, beside scikit-learn. The answer is the held-out error at each λ."""

import numpy as np
import outside
from harness import Case, Contender
from models import peer_of, sparse_problem

import jaxreg


def ridge_leave_one_out(case: Case):
    X, y = case.data()
    n, lambdas = case.rows, np.geomspace(1e2, 1e-5, 100)
    U, singular, _ = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    kept = singular[:, None] ** 2 / (singular[:, None] ** 2 + lambdas * (n - 1))
    residuals = (y - y.mean())[:, None] - U @ (kept * (y @ U)[:, None])
    right = np.mean((residuals / (1 - 1 / n - U**2 @ kept)) ** 2, axis=0)

    def theirs(module, X, mode):
        model = module.RidgeCV(lambdas * (n - 1), gcv_mode=mode, store_cv_results=True)
        return model.fit(X, y).cv_results_.mean(axis=0)

    def ours():
        tuned = jaxreg.tune(X, y, penalty=jaxreg.L2(), lambdas=lambdas, cv="loo")
        return 2 * tuned.best_trial.mean

    ways = [lambda module, X=each: theirs(module, X, "auto") for each in (X, np.asfortranarray(X))]
    return right, [
        peer_of("RidgeCV", "sklearn.linear_model", ways),
        Contender("jaxreg.tune", [ours]),
    ]


def lasso_folds(case: Case):
    """Ten folds, the same for both. The right answer is from paths by least-angle regression."""
    from sklearn.linear_model import lars_path_gram

    X, y = sparse_problem(case)
    fold = np.random.default_rng(0).permutation(case.rows) % 10
    splits = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(10)]
    lambdas = np.geomspace(1, 1e-3, 100) * abs((y - y.mean()) @ X).max() / case.rows

    def errors(train, test):
        mean, level = X[train].mean(axis=0), y[train].mean()
        A = X[train] - mean
        knots, _, coef = lars_path_gram(
            y[train] @ A, A.T @ A, n_samples=len(A), method="lasso", alpha_min=lambdas[-1]
        )
        w = np.array([np.interp(-lambdas, -knots, each) for each in coef])
        return np.mean(((y[test] - level)[:, None] - (X[test] - mean) @ w) ** 2, axis=0)

    ways = [
        lambda module, X=each: (
            module.LassoCV(alphas=lambdas, cv=splits).fit(X, y).mse_path_.mean(axis=1)
        )
        for each in (X, np.asfortranarray(X))
    ]
    return np.mean([errors(*pair) for pair in splits], axis=0), [
        peer_of("LassoCV", "sklearn.linear_model", ways),
        outside.glmnet(X=X, y=y, lambdas=lambdas, folds=fold),
        Contender("jaxreg.tune", [lambda: 2 * jaxreg.tune(X, y, cv=splits).best_trial.mean]),
    ]
