"""Tune one ridge λ for each column, by gradient descent on the validation error."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg

# Thirty columns, of which five matter.
rng = np.random.default_rng(0)
X = rng.standard_normal((1400, 30))
y = X[:, :5] @ np.array([2.0, -2.0, 1.5, -1.0, 1.0]) + 2 * rng.standard_normal(1400)
train, validation, test = slice(0, 60), slice(60, 400), slice(400, None)


def error(log_lams, rows):
    solution = jaxreg.solve(X[train], y[train], penalty=jaxreg.L2(jnp.exp(log_lams)))
    return jaxreg.cost(solution.params, X[rows], y[rows])


# The best single λ is the baseline, and the start.
grid = jnp.linspace(-6, 2, 33)[:, None] * jnp.ones(30)
shared = grid[jax.vmap(error, (0, None))(grid, validation).argmin()]
optimizer = optax.adam(0.1)


def step(carry, _):
    log_lams, state = carry
    updates, state = optimizer.update(jax.grad(error)(log_lams, validation), state)
    return (optax.apply_updates(log_lams, updates), state), None


(tuned, _), _ = jax.lax.scan(step, (shared, optimizer.init(shared)), length=100)

print(f"Test error with one λ:          {error(shared, test):.3f}")
print(f"Test error with one per column: {error(tuned, test):.3f}")
print(f"Median λ of the five true columns: {jnp.exp(jnp.median(tuned[:5])):.3g}")
print(f"Median λ of the others:            {jnp.exp(jnp.median(tuned[5:])):.3g}")
