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


def train_on_gram(X, y, rate, steps):
    """The same steps from XᵀX, after which a step costs the same for any number of rows."""
    n, d = X.shape
    gram = np.empty((d + 1, d + 1))
    gram[:d, :d] = X.T @ X / n
    gram[d] = gram[:, d] = np.append(np.ones(n) @ X / n, 1)
    cross, square = np.append(y @ X, y.sum()) / n, y @ y / n
    theta, history = np.zeros(d + 1), np.empty(steps + 1)
    for step in range(steps + 1):
        slope = gram @ theta - cross
        history[step] = (theta @ (slope - cross) + square) / 2
        if step < steps:
            theta -= rate * slope
    return theta[:d], theta[d], history
