"""The ladder's second rung: the same algorithm in NumPy."""

import numpy as np


def cost(w, b, X, y):
    error = X @ w + b - y
    return error @ error / (2 * len(y))


def gradient(w, b, X, y):
    error = X @ w + b - y
    return error @ X / len(y), error.sum() / len(y)


def train(X, y, rate, steps):
    n, d = X.shape
    w, b, history = np.zeros(d), 0.0, np.empty(steps + 1)
    for step in range(steps):
        error = X @ w + b - y
        history[step] = error @ error / (2 * n)
        w -= rate / n * (error @ X)
        b -= rate / n * error.sum()
    history[steps] = cost(w, b, X, y)
    return w, b, history
