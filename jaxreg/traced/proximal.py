"""`solve` under a penalty that is known only by its prox: FISTA as one compiled loop.

The derivatives come from the condition that a proximal gradient step leaves the answer unchanged.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.model.linear import full_precision
from jaxreg.model.penalties import Penalty
from jaxreg.traced.newton import Result, TracedProblem

_MAX_STEPS = 100_000
_LARGEST_RATE = 1e4  # times the first
_RATE_GROWTH = 1.02  # after each step, in case the curvature has fallen


class _State(NamedTuple):
    theta: Array
    ahead: Array  # θ plus its momentum, where the next step starts
    age: Array  # of the momentum, in steps
    rate: Array
    error: Array  # in the optimality conditions, as a multiple of their rounding
    steps: Array


class ProximalProblem(NamedTuple):
    """The loss of `smooth`, whose own penalty is zero, plus `penalty` on the terms' rows of θ."""

    smooth: TracedProblem
    penalty: Penalty

    def step(self, n_ones: int, theta: Array, gradient: Array, rate: Array) -> Array:
        """Return θ after a proximal gradient step."""
        rows = self.smooth.centre(theta - rate * gradient).reshape(self.smooth.Z.shape[1], -1)
        w = rows[n_ones:]
        shrunk = self.penalty.prox(w[:, 0] if w.shape[1] == 1 else w, rate)
        return rows.at[n_ones:].set(shrunk.reshape(w.shape).astype(w.dtype)).ravel()


def minimise_by_prox(problem: ProximalProblem, n_ones: int, start: Array) -> Result:
    """Take accelerated proximal gradient steps from `start` until they converge or fail."""
    with full_precision(start):
        end = _run(jax.lax.stop_gradient(problem), n_ones, jax.lax.stop_gradient(start))

        def change(theta: Array) -> Array:
            gradient = problem.smooth.loss_gradient(theta)
            return theta - problem.step(n_ones, theta, gradient, end.rate)

        theta = jax.lax.custom_root(change, end.theta, lambda _, found: found, _solve_linear)
    return theta, end.error <= 1, end.steps


def _solve_linear(matvec: Callable[[Array], Array], v: Array) -> Array:
    """The matrix is singular where dependent columns leave the answer open."""
    return jnp.linalg.pinv(jax.jacfwd(matvec)(jnp.zeros_like(v))) @ v


def _run(problem: ProximalProblem, n_ones: int, start: Array) -> _State:
    smooth = problem.smooth
    eps = float(jnp.finfo(start.dtype).eps)
    column_rms = jnp.sqrt(smooth.weigh(smooth.Z**2).sum(axis=0)).repeat(smooth.y.shape[1])
    curvature = smooth.weigh(abs(smooth.loss.curvature(smooth.predict(start), smooth.y))).sum()
    bound = curvature * (column_rms**2).sum()
    first_rate = 1 / jnp.where(bound > 0, bound, 1)

    def gradient_and_rounding(theta: Array) -> tuple[Array, Array]:
        _, scores, curvature = smooth.loss.evaluate(smooth.predict(theta), smooth.y)
        size = jnp.linalg.norm(column_rms * theta) + 0.3 * smooth.loss.is_likelihood
        noise = jnp.sqrt(smooth.weigh(scores**2).sum()) + smooth.weigh(abs(curvature)).sum() * size
        return smooth.rmatvec(scores), 4 * eps * noise * column_rms + eps**3

    def iterate(state: _State) -> _State:
        gradient, rounding = gradient_and_rounding(state.ahead)
        theta = problem.step(n_ones, state.ahead, gradient, state.rate)
        move = theta - state.ahead
        # The rate is safe if the loss curves by less than its inverse along the step.
        bend = (smooth.loss_gradient(theta) - gradient) @ move - rounding @ abs(move)
        is_safe = bend * state.rate <= move @ move
        # A step is rounded as θ is, which hides a gradient that is too small for this rate. That
        # is allowed for, but only up to a quarter of the digits.
        hidden = 2 * eps * abs(theta) / state.rate
        error = (abs(move) / state.rate / (rounding + hidden)).max()
        is_blind = ((hidden > eps**-0.25 * rounding) & (column_rms > 0)).any()
        error = jnp.where(is_blind & (error <= 1), jnp.nan, error)

        age = jnp.where(move @ (theta - state.theta) < 0, 0, state.age + 1)
        ahead = theta + age / (age + 3) * (theta - state.theta)
        rate = jnp.minimum(state.rate * _RATE_GROWTH, _LARGEST_RATE * first_rate)
        taken = _State(theta, ahead, age, rate, error, state.steps + 1)
        refused = state._replace(
            ahead=state.theta, age=0 * age, rate=state.rate / 2, steps=taken.steps
        )
        return jax.tree.map(lambda a, b: jnp.where(is_safe, a, b), taken, refused)

    def goes_on(state: _State) -> Array:
        return (state.error > 1) & (state.steps < _MAX_STEPS) & (state.rate > 0)

    first = _State(start, start, 0 * first_rate, first_rate, jnp.inf * first_rate, jnp.int32(0))
    return jax.lax.while_loop(goes_on, iterate, first)
