"""Fit scikit-learn's diabetes data exactly and by gradient descent, and compare the two.

The data are from Efron, Hastie, Johnstone and Tibshirani (2004), in their original units.
"""

import numpy as np
from sklearn.datasets import load_diabetes

import jaxreg

data = load_diabetes(scaled=False)
X, y = data.data, data.target

exact = jaxreg.fit(X, y)
descent = jaxreg.fit(X, y, solver=jaxreg.GradientDescent())

print(f"Diabetes progression: {len(y)} patients, {X.shape[1]} measurements\n")
print(f"{'term':<12}{'exact':>16}{'gradient descent':>20}")
terms = ["(intercept)", *data.feature_names]
left, right = (np.append(fit.intercept, fit.coef) for fit in (exact, descent))
for term, a, b in zip(terms, left, right, strict=True):
    print(f"{term:<12}{a:>16.6f}{b:>20.6f}")
print(f"{'R²':<12}{exact.score(X, y):>16.6f}{descent.score(X, y):>20.6f}\n")

costs = descent.history
print(f"Gradient descent: cost {costs[0]:,.1f} to {costs[-1]:,.1f} in {len(costs) - 1:,} steps")
check = jaxreg.check_gradient(jaxreg.Params(np.ones(X.shape[1]), 0.0), X, y)
print(f"Analytic gradient against jax.grad and finite differences: error {check.max_error:.0e}")

gap = np.abs(right / left - 1).max()
if not gap < 1e-6:
    raise SystemExit(f"The two fits differ by {gap:.0e}")
print(f"The two fits agree: the largest relative difference is {gap:.0e}")
