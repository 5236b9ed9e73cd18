"""The ladder's first rung: plain Python on lists of floats."""


def dot(a, b):
    total = 0.0
    for left, right in zip(a, b):  # noqa: B905  (the keyword would slow this inner loop)
        total += left * right
    return total


def cost(w, b, X, y):
    total = 0.0
    for row, target in zip(X, y, strict=True):
        error = dot(row, w) + b - target
        total += error * error
    return total / (2 * len(y))


def cost_and_gradient(w, b, X, y):
    n = len(y)
    total, dw, db = 0.0, [0.0] * len(w), 0.0
    for row, target in zip(X, y, strict=True):
        error = dot(row, w) + b - target
        total += error * error
        db += error
        for j, value in enumerate(row):
            dw[j] += error * value
    return total / (2 * n), [slope / n for slope in dw], db / n


def gradient(w, b, X, y):
    return cost_and_gradient(w, b, X, y)[1:]


def train(X, y, rate, steps):
    w, b, history = [0.0] * len(X[0]), 0.0, []
    for _ in range(steps):
        value, dw, db = cost_and_gradient(w, b, X, y)
        history.append(value)
        w = [weight - rate * slope for weight, slope in zip(w, dw, strict=True)]
        b -= rate * db
    return w, b, [*history, cost(w, b, X, y)]
