"""Newton's method as one compiled loop, with derivatives from the optimality conditions."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.linalg.gram_schmidt import row_space_solver
from jaxreg.model.families import softmax_hessian, softmax_hessian_root
from jaxreg.model.linear import full_precision
from jaxreg.model.losses import Loss
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.solvers.active_set import Quadratic, minimise_by_signs

_MAX_STEPS = 500


class TracedProblem(NamedTuple):
    """Minimise Σ share·loss(Zθ + offset, y) + penalty. θ is (p, k), flattened."""

    Z: Array  # (n, p), with columns of about unit size
    y: Array  # (n, k)
    offset: Array
    weights: Array  # (n, 1), summing to 1
    loss: Loss
    penalty: PenaltyWeights
    is_centred: Array  # (p,): the rows of θ that sum to zero over the classes of a joint loss

    def centre(self, theta: Array) -> Array:
        """Adding to every class alike changes no loss, so rounding must not steer that."""
        if not self.loss.is_joint:
            return theta
        rows = theta.reshape(len(self.is_centred), -1)
        return (rows - jnp.where(self.is_centred, rows.mean(axis=1), 0)[:, None]).ravel()

    def matvec(self, theta: Array) -> Array:
        return self.Z @ theta.reshape(self.Z.shape[1], -1)

    def rmatvec(self, values: Array) -> Array:
        return (self.weigh(values).T @ self.Z).T.ravel()  # Z.T @ would have XLA transpose Z

    def weigh(self, values: Array) -> Array:
        return self.weights * jnp.where(jnp.isfinite(values) | (self.weights > 0), values, 0)

    def gradient(self, theta: Array) -> Array:
        """Of the loss alone."""
        return self.rmatvec(self.loss.derivative(self.matvec(theta) + self.offset, self.y))


class _State(NamedTuple):
    theta: Array
    damping: Array  # how much of a safe curvature each row gets, where its own is less
    error: Array
    tolerance: Array  # on the optimality test; it grows while rounding stops all progress
    steps: Array
    is_done: Array
    has_failed: Array
    long_step: Array  # the last long step


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def minimise(
    has_smooth_penalty: bool, problem: TracedProblem, start: Array
) -> tuple[Array, Array, Array]:
    """θ, whether it is the minimiser, and the number of steps. `is_smooth` is about the penalty."""
    one, no = jnp.ones((), start.dtype), jnp.bool(False)
    damping = 0 * one if problem.loss.is_likelihood else one
    with full_precision(start):
        end = jax.lax.while_loop(
            lambda state: ~state.is_done & ~state.has_failed & (state.steps < _MAX_STEPS),
            partial(_iterate, has_smooth_penalty, problem),
            _State(start, damping, jnp.inf * one, one, jnp.int32(0), no, no, 0 * start),
        )
    return end.theta, end.is_done & ~end.has_failed, end.steps


@minimise.defjvp
def _minimise_jvp(has_smooth_penalty: bool, primals: Any, tangents: Any) -> Any:
    """Differentiate gradient + l2·θ + l1·sign θ = 0, which holds wherever θ is not held at zero."""
    problem = primals[0]
    theta, *_ = found = minimise(has_smooth_penalty, *primals)
    active = (theta != 0) | problem.penalty.free

    def stationarity(of: TracedProblem, at: Array) -> Array:
        pull = of.gradient(at) + of.penalty.l2 * at + of.penalty.l1 * jnp.sign(theta)
        return of.centre(jnp.where(active, pull, 0))

    def hessian_times(v: Array) -> Array:
        moved = problem.centre(jnp.where(active, v, 0))
        bent = jax.jvp(partial(stationarity, problem), (theta,), (moved,))[1]
        return bent + (v - moved)

    with full_precision(theta):
        still, at = jax.lax.stop_gradient((problem, theta))
        prediction = still.matvec(at) + still.offset
        curvature = still.loss.curvature(prediction, still.y)
        approximate = _hessian(
            still, prediction, curvature, is_convex=still.loss.is_convex
        ).inverse(active)

        def invert(matvec: Callable[[Array], Array], v: Array) -> Array:
            x = approximate(v) + (v - still.centre(jnp.where(active, v, 0)))
            for _ in range(3):  # refinement removes the damping
                x += approximate(v - matvec(x))
            return x

        pull = jax.jvp(lambda of: stationarity(of, theta), (problem,), (tangents[0],))[1]
        change = -jax.lax.custom_linear_solve(hessian_times, pull, invert, symmetric=True)
    nothing = jnp.zeros((), jax.dtypes.float0)
    return found, (change, nothing, nothing)


class _Hessian(NamedTuple):
    matvec: Callable[[Array], Array]  # without the ridge
    inverse: Callable[[Array], Callable[[Array], Array]]  # on a mask, with ridge and damping
    diagonal: Array


def _hessian(
    problem: TracedProblem, prediction: Array, curvature: Array, is_convex: bool
) -> _Hessian:
    """As a matrix, or with more columns than rows as the rows themselves."""
    Z, weights, loss = problem.Z, problem.weights, problem.loss
    curvature = problem.weigh(curvature)
    diagonal = (abs(curvature).T @ (Z * Z)).T.ravel()
    # Enough damping for a singular Hessian to be factored, and for its rounding to stay small.
    jitter = jnp.finfo(Z.dtype).eps * (32 + len(diagonal) / 8) * diagonal
    ridge = problem.penalty.l2 + jitter
    ridge = jnp.where(ridge > 0, ridge, 1)
    probability = loss.inverse_link(prediction) if loss.is_joint else None

    def centred(inverse: Any, active: Array) -> Callable[[Array], Array]:
        solve = inverse(active)
        return lambda v: problem.centre(solve(problem.centre(v)))

    if len(Z) < Z.shape[1] and is_convex:
        roots = jnp.sqrt(curvature)[:, :, None]
        if probability is not None:
            roots = jnp.sqrt(weights)[:, :, None] * softmax_hessian_root(probability)
        A = (Z[:, None, :, None] * roots[:, :, None]).reshape(-1, len(ridge)).T
        return _Hessian(
            lambda v: A @ (v @ A), partial(centred, partial(row_space_solver, A, ridge)), diagonal
        )

    if probability is None:
        gram = Z.T @ (curvature * Z)
    else:
        gram = softmax_hessian(Z, curvature, jnp.sqrt(weights) * probability)

    def inverse(active: Array) -> Callable[[Array], Array]:
        matrix = jnp.where(active[:, None] & active[None], gram, 0) + jnp.diag(ridge)
        factor = jnp.linalg.cholesky(matrix), True
        return lambda v: jax.scipy.linalg.cho_solve(factor, jnp.where(active, v, 0))

    return _Hessian(lambda v: gram @ v, partial(centred, inverse), diagonal)


def _iterate(has_smooth_penalty: bool, problem: TracedProblem, state: _State) -> _State:
    loss, penalty, theta = problem.loss, problem.penalty, state.theta
    eps = float(jnp.finfo(theta.dtype).eps)
    prediction = problem.matvec(theta) + problem.offset
    _, scores, curvature = loss.evaluate(prediction, problem.y)
    curvature = jnp.maximum(curvature, 0)
    gradient = problem.rmatvec(scores)

    # The test of optimality: each condition against the rounding of the sum that makes it.
    sizes = problem._replace(Z=abs(problem.Z))
    magnitude = sizes.matvec(abs(theta)) + abs(problem.offset) + 0.3 * loss.is_likelihood
    from_scores, blur = (sizes.rmatvec(each) for each in (abs(scores), curvature * magnitude))
    noise = eps * (8 * from_scores + 2 * blur)
    violation = penalty.violation(theta, gradient)
    error = jnp.where(violation > 0, violation / noise, 0).max()

    # Where the loss is flat, the secant to the data point keeps the step in bounds.
    distance = abs(prediction - problem.y)
    if not loss.follows_residual:
        distance = jnp.sqrt(problem.weigh(distance**2).sum())
    secant = abs(scores) / jnp.where(distance > 0, distance, 1)
    hessian = _hessian(problem, prediction, jnp.maximum(curvature, state.damping * secant), True)
    if has_smooth_penalty:
        step = -hessian.inverse(penalty.free)(gradient + penalty.l2 * theta)
    else:
        step = _active_set_step(problem, hessian, theta, gradient)

    length = _line_search(problem, prediction, theta, step)
    damping = jnp.where(length < 1, jnp.clip(30 * state.damping, 0, 1), state.damping / 10)
    is_stalled = (error > state.error / 2) & (error < eps**-0.25)
    # Rows on a flat stretch of the loss pull by a fixed amount, which must stand out of the noise.
    from_linear = sizes.rmatvec(jnp.where(curvature > 0, 0, abs(scores)))
    is_resolved = ((2 * from_linear <= from_scores) | (violation <= eps**0.6 * from_linear)).all()
    is_done, has_failed = (
        (error <= state.tolerance) & is_resolved,
        ~jnp.isfinite(error + step.sum()),
    )
    if loss.is_likelihood:  # whose gradient may vanish while θ runs off
        loose = jnp.where(penalty.penalised | (penalty.positive & (step < 0)), 0, step)
        is_done &= _max_over_rows(problem, abs(problem.matvec(loose))) <= 10 * eps**0.5
        held = jnp.where(penalty.penalised, 0, theta)
        has_failed |= _is_separating(problem, loose, eps) | _is_separating(problem, held, eps)
    long_step = jnp.where(
        (abs(step).max() > 0.01 * abs(theta).max()) & (error > 10), step, state.long_step
    )
    if not loss.is_convex:
        has_failed |= (
            is_done & (state.steps > 8) & _falls_for_ever(problem, prediction, long_step, eps)
        )
    has_failed |= (length == 0) & ~is_stalled & ~is_done & (state.damping == damping)
    return _State(
        jnp.where(length == 1, theta + step, theta + length * step),
        jnp.maximum(damping, 0 if loss.is_likelihood else eps),
        error,
        jnp.where(is_stalled, jnp.minimum(4 * state.tolerance, eps**-0.25), state.tolerance),
        state.steps + 1,
        is_done,
        has_failed,
        long_step,
    )


def _active_set_step(
    problem: TracedProblem, hessian: _Hessian, theta: Array, gradient: Array
) -> Array:
    eps = jnp.finfo(theta.dtype).eps
    quadratic = Quadratic(
        gradient=lambda at: gradient + hessian.matvec(at - theta),
        solve=lambda active, v, _: hessian.inverse(active)(v),
        norms=jnp.sqrt(hessian.diagonal),
        noise=8 * eps * abs(gradient),
        max_rank=problem.y.size,
    )
    return minimise_by_signs(quadratic, problem.penalty, theta)[0] - theta


def _line_search(problem: TracedProblem, prediction: Array, theta: Array, step: Array) -> Array:
    """The first of 1, ½, ¼, … of the step that lowers the cost enough, or else 0."""
    step = (theta + step) - theta  # as rounding will leave it
    loss, move, eps = problem.loss, problem.matvec(step), jnp.finfo(theta.dtype).eps
    value, scores, _ = loss.evaluate(prediction, problem.y)
    derivative = problem.weigh(scores * move).sum()
    predicted = jnp.minimum(derivative + problem.penalty.change(theta, theta + step), 0)
    rounding = 16 * eps * problem.weigh(abs(value) + abs(scores * prediction)).sum()

    def is_rejected(length: Array) -> Array:
        moved, scores, _ = loss.evaluate(prediction + length * move, problem.y)
        penalty_change = problem.penalty.change(theta, theta + length * step)
        change = problem.weigh(moved - value).sum() + penalty_change
        trapezoid = (
            length * (derivative + problem.weigh(scores * move).sum()) / 2
        )  # which see more finely
        change = jnp.where(abs(change) <= rounding, trapezoid + penalty_change, change)
        return ~(change <= 1e-4 * length * predicted) & (length > 0)

    return jax.lax.while_loop(
        is_rejected,
        lambda length: jnp.where(length > eps**2, length / 2, 0),
        jnp.ones_like(derivative),
    )


def _max_over_rows(problem: TracedProblem, values: Array) -> Array:
    return jnp.where(problem.weights > 0, values, 0).max()


def _falls_for_ever(
    problem: TracedProblem, prediction: Array, long_step: Array, eps: float
) -> Array:
    """Whether the loss is no higher far along the last long step, where that pays no penalty."""
    move = problem.matvec(jnp.where(problem.penalty.penalised, 0, long_step))
    here, far = (problem.loss.value(prediction + t * move, problem.y) for t in (0, eps**-0.25))
    blur = abs(here) + eps**-0.25 * abs(move).max() * abs(
        problem.loss.derivative(prediction, problem.y)
    )
    return move.any() & (problem.weigh(far - here - 8 * eps * blur).sum() <= 0)


def _is_separating(problem: TracedProblem, direction: Array, eps: float) -> Array:
    """Whether no row's loss ever rises along this direction."""
    move = problem.matvec(direction)
    move = move - move[:, :1] if problem.loss.is_joint else move
    size = _max_over_rows(problem, abs(move))
    return (size > 0.1) & (
        _max_over_rows(problem, problem.loss.rise(move, problem.y)) <= 1e3 * eps * size
    )
