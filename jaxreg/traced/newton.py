"""The damped, proximal Newton method as one compiled loop, with implicit differentiation."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.linalg.gram_schmidt import row_space_solver
from jaxreg.model.linear import full_precision
from jaxreg.model.losses import Loss
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.model.softmax import softmax_hessian, softmax_hessian_root
from jaxreg.solvers.active_set import Quadratic, minimise_by_signs

_MAX_STEPS = 500
_ARMIJO = 1e-4  # the fraction of its predicted decrease that a step must achieve
_DAMPING_RISE = 30  # after a shortened step, which shows that the quadratic model was poor
_DAMPING_FALL = 10  # after a full step, to regain Newton's quadratic convergence

LinearMap = Callable[[Array], Array]
Result = tuple[Array, Array, Array]  # θ, whether it has converged, and the number of steps


class TracedProblem(NamedTuple):
    """Minimise Σ weights·loss(Zθ + offset, y) + penalty. θ is (p, k), flattened."""

    Z: Array  # (n, p), with columns scaled to a size of about 1
    y: Array  # (n, k)
    offset: Array
    weights: Array  # (n, 1), summing to 1
    loss: Loss
    penalty: PenaltyWeights
    is_centred: Array  # (p,): the rows of θ that sum to zero over the classes of a joint loss

    def centre(self, theta: Array) -> Array:
        """Remove θ's mean over the classes. A joint loss ignores it, so it would drift."""
        if not self.loss.is_joint:
            return theta
        rows = theta.reshape(len(self.is_centred), -1)
        return (rows - jnp.where(self.is_centred, rows.mean(axis=1), 0)[:, None]).ravel()

    def matvec(self, theta: Array) -> Array:
        return self.Z @ theta.reshape(self.Z.shape[1], -1)

    def rmatvec(self, values: Array) -> Array:
        """Return Zᵀ(weights·values), flattened like θ."""
        return (self.weigh(values).T @ self.Z).T.ravel()  # Z.T @ would have XLA transpose Z

    def weigh(self, values: Array) -> Array:
        """Multiply by the weights. A row of weight zero gives zero, even if it has overflowed."""
        return self.weights * jnp.where(jnp.isfinite(values) | (self.weights > 0), values, 0)

    def max_over_rows(self, values: Array) -> Array:
        return jnp.where(self.weights > 0, values, 0).max()

    def predict(self, theta: Array) -> Array:
        return self.matvec(theta) + self.offset

    def loss_gradient(self, theta: Array) -> Array:
        return self.rmatvec(self.loss.derivative(self.predict(theta), self.y))


class _State(NamedTuple):
    theta: Array
    damping: Array  # from 0 to 1: the fraction of its secant that a row's curvature is raised to
    error: Array  # in the optimality conditions, as a multiple of their rounding
    tolerance: Array  # on that error; it grows while rounding stops all progress
    steps: Array
    is_done: Array
    has_failed: Array
    long_step: Array  # the last step that was not small beside θ


class _Evaluation(NamedTuple):
    """The loss and its derivatives at θ, without the penalty."""

    theta: Array
    prediction: Array  # (n, k), like the next three
    losses: Array
    scores: Array
    curvature: Array  # clipped at zero
    gradient: Array


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def minimise(has_smooth_penalty: bool, problem: TracedProblem, start: Array) -> Result:
    """Take Newton steps from `start` until they converge or fail."""
    one = jnp.ones((), start.dtype)
    first = _State(
        theta=start,
        damping=0 * one if problem.loss.is_likelihood else one,
        error=jnp.inf * one,
        tolerance=one,
        steps=jnp.int32(0),
        is_done=jnp.bool(False),
        has_failed=jnp.bool(False),
        long_step=0 * start,
    )
    with full_precision(start):
        end = jax.lax.while_loop(
            lambda state: ~state.is_done & ~state.has_failed & (state.steps < _MAX_STEPS),
            partial(_iterate, has_smooth_penalty, problem),
            first,
        )
    return end.theta, end.is_done & ~end.has_failed, end.steps


def _iterate(has_smooth_penalty: bool, problem: TracedProblem, state: _State) -> _State:
    loss, theta = problem.loss, state.theta
    eps = _eps(theta)
    point = _evaluate(problem, theta)
    step = _newton_step(has_smooth_penalty, problem, point, state.damping)
    length = _line_search(problem, point, step)
    damping = jnp.where(
        length < 1, jnp.clip(_DAMPING_RISE * state.damping, 0, 1), state.damping / _DAMPING_FALL
    )
    is_done, error = _stopping_test(problem, point, step, state.tolerance)

    max_tolerance = eps**-0.25  # which gives up a quarter of the digits
    is_stalled = (error > state.error / 2) & (error < max_tolerance)
    looser = jnp.minimum(4 * state.tolerance, max_tolerance)
    is_long = (abs(step).max() > 0.01 * abs(theta).max()) & (error > 10)
    long_step = jnp.where(is_long, step, state.long_step)

    has_failed = ~jnp.isfinite(error + step.sum())
    if loss.is_likelihood:
        has_failed |= _is_separated(problem, theta, step)
    if not loss.is_convex:
        has_failed |= is_done & (state.steps > 8) & _falls_for_ever(problem, point, long_step)
    # The line search has failed, and the next iteration would only repeat this one.
    has_failed |= (length == 0) & ~is_stalled & ~is_done & (state.damping == damping)
    return _State(
        theta=jnp.where(length == 1, theta + step, theta + length * step),
        damping=jnp.maximum(damping, 0 if loss.is_likelihood else eps),
        error=error,
        tolerance=jnp.where(is_stalled, looser, state.tolerance),
        steps=state.steps + 1,
        is_done=is_done,
        has_failed=has_failed,
        long_step=long_step,
    )


def _evaluate(problem: TracedProblem, theta: Array) -> _Evaluation:
    prediction = problem.predict(theta)
    losses, scores, curvature = problem.loss.evaluate(prediction, problem.y)
    curvature = jnp.maximum(curvature, 0)
    return _Evaluation(theta, prediction, losses, scores, curvature, problem.rmatvec(scores))


def _newton_step(
    has_smooth_penalty: bool, problem: TracedProblem, point: _Evaluation, damping: Array
) -> Array:
    """Return the step to the minimum of the loss's damped quadratic model plus the penalty."""
    penalty, theta, gradient = problem.penalty, point.theta, point.gradient
    # Where the loss has no curvature, the secant to the data point keeps the step in bounds.
    distance = abs(point.prediction - problem.y)
    if not problem.loss.follows_residual:
        distance = jnp.sqrt(problem.weigh(distance**2).sum())
    secant = abs(point.scores) / jnp.where(distance > 0, distance, 1)
    curvature = jnp.maximum(point.curvature, damping * secant)
    hessian = _hessian(problem, point.prediction, curvature, is_convex=True)
    if has_smooth_penalty:
        return -hessian.inverse(penalty.free)(gradient + penalty.l2 * theta)
    quadratic = Quadratic(
        gradient=lambda at: gradient + hessian.matvec(at - theta),
        solve=lambda active, v, _: hessian.inverse(active)(v),
        norms=jnp.sqrt(hessian.diagonal),
        noise=8 * jnp.finfo(theta.dtype).eps * abs(gradient),
        max_rank=problem.y.size,
    )
    return minimise_by_signs(quadratic, penalty, theta)[0] - theta


def _line_search(problem: TracedProblem, point: _Evaluation, step: Array) -> Array:
    """Return the first length of 1, ½, ¼, … that meets Armijo's condition, or else 0."""
    theta, prediction = point.theta, point.prediction
    eps = jnp.finfo(theta.dtype).eps
    step = (theta + step) - theta  # as rounding will leave it
    move = problem.matvec(step)
    derivative = problem.weigh(point.scores * move).sum()
    predicted = jnp.minimum(derivative + problem.penalty.change(theta, theta + step), 0)
    rounding = 16 * eps * problem.weigh(abs(point.losses) + abs(point.scores * prediction)).sum()

    def is_rejected(length: Array) -> Array:
        losses, scores, _ = problem.loss.evaluate(prediction + length * move, problem.y)
        penalty_change = problem.penalty.change(theta, theta + length * step)
        change = problem.weigh(losses - point.losses).sum() + penalty_change
        # The trapezoid rule on the derivatives recovers a change that is lost in rounding.
        trapezoid = length * (derivative + problem.weigh(scores * move).sum()) / 2
        change = jnp.where(abs(change) <= rounding, trapezoid + penalty_change, change)
        return ~(change <= _ARMIJO * length * predicted) & (length > 0)

    def halve(length: Array) -> Array:
        return jnp.where(length > eps**2, length / 2, 0)

    return jax.lax.while_loop(is_rejected, halve, jnp.ones_like(derivative))


def _stopping_test(
    problem: TracedProblem, point: _Evaluation, step: Array, tolerance: Array
) -> tuple[Array, Array]:
    """Return whether θ is optimal, and the largest error in its optimality conditions.

    Each error is measured in multiples of the rounding of the sum that makes its condition.
    """
    loss, eps = problem.loss, _eps(step)
    absolute = problem._replace(Z=abs(problem.Z))
    # A link function rounds even a prediction of zero, so a likelihood adds a floor.
    magnitude = absolute.matvec(abs(point.theta)) + abs(problem.offset) + 0.3 * loss.is_likelihood
    from_scores = absolute.rmatvec(abs(point.scores))
    from_predictions = absolute.rmatvec(point.curvature * magnitude)
    rounding = eps * (8 * from_scores + 2 * from_predictions)
    violation = problem.penalty.violation(point.theta, point.gradient)
    error = jnp.where(violation > 0, violation / rounding, 0).max()

    # Rows with no curvature have constant scores, which that allowance must not hide.
    from_linear = absolute.rmatvec(jnp.where(point.curvature > 0, 0, abs(point.scores)))
    is_resolved = ((2 * from_linear <= from_scores) | (violation <= eps**0.6 * from_linear)).all()
    is_done = (error <= tolerance) & is_resolved
    if loss.is_likelihood:  # whose gradient may vanish while θ runs off to infinity
        move = problem.matvec(_unrestrained(problem.penalty, step))
        is_done &= problem.max_over_rows(abs(move)) <= 10 * eps**0.5
    return is_done, error


def _is_separated(problem: TracedProblem, theta: Array, step: Array) -> Array:
    """Return whether the step or θ proves separation: that along it no row's loss ever rises."""

    def separates(direction: Array) -> Array:
        move = problem.matvec(direction)
        if problem.loss.is_joint:
            move = move - move[:, :1]
        size = problem.max_over_rows(abs(move))
        rise = problem.max_over_rows(problem.loss.growth_rate(move, problem.y))
        return (size > 0.1) & (rise <= 1e3 * _eps(theta) * size)

    unpenalised = jnp.where(problem.penalty.penalised, 0, theta)
    return separates(_unrestrained(problem.penalty, step)) | separates(unpenalised)


def _unrestrained(penalty: PenaltyWeights, step: Array) -> Array:
    """Return the part of the step that no penalty or constraint would stop from going on."""
    return jnp.where(penalty.penalised | (penalty.positive & (step < 0)), 0, step)


def _falls_for_ever(problem: TracedProblem, point: _Evaluation, step: Array) -> Array:
    """Return whether the loss is no higher far along the unpenalised part of the step."""
    loss, prediction, eps = problem.loss, point.prediction, _eps(step)
    far = eps**-0.25
    move = problem.matvec(jnp.where(problem.penalty.penalised, 0, step))
    here, there = (loss.value(prediction + length * move, problem.y) for length in (0, far))
    magnitude = abs(here) + far * abs(move).max() * abs(loss.derivative(prediction, problem.y))
    return move.any() & (problem.weigh(there - here - 8 * eps * magnitude).sum() <= 0)


def _eps(array: Array) -> float:
    return float(jnp.finfo(array.dtype).eps)


class _Hessian(NamedTuple):
    matvec: LinearMap  # of the loss alone
    inverse: Callable[[Array], LinearMap]  # on a mask of active entries, with the ridge and jitter
    diagonal: Array


def _hessian(
    problem: TracedProblem, prediction: Array, curvature: Array, is_convex: bool
) -> _Hessian:
    """Build the Hessian as a Gram matrix, or with more columns than rows as a product AAᵀ."""
    Z, loss = problem.Z, problem.loss
    curvature = problem.weigh(curvature)
    diagonal = (abs(curvature).T @ (Z * Z)).T.ravel()
    # Enough for a singular Hessian to be factored, and for its rounding to stay small.
    jitter = jnp.finfo(Z.dtype).eps * (32 + len(diagonal) / 8) * diagonal
    ridge = problem.penalty.l2 + jitter
    ridge = jnp.where(ridge > 0, ridge, 1)
    probability = loss.inverse_link(prediction) if loss.is_joint else None

    def centred(solve: LinearMap) -> LinearMap:
        return lambda v: problem.centre(solve(problem.centre(v)))

    if len(Z) < Z.shape[1] and is_convex:
        roots = jnp.sqrt(curvature)[:, :, None]
        if probability is not None:
            roots = jnp.sqrt(problem.weights)[:, :, None] * softmax_hessian_root(probability)
        A = (Z[:, None, :, None] * roots[:, :, None]).reshape(-1, len(ridge)).T
        return _Hessian(
            matvec=lambda v: A @ (v @ A),
            inverse=lambda active: centred(row_space_solver(A, ridge, active)),
            diagonal=diagonal,
        )

    if probability is None:
        gram = Z.T @ (curvature * Z)
    else:
        gram = softmax_hessian(Z, curvature, jnp.sqrt(problem.weights) * probability)

    def inverse(active: Array) -> LinearMap:
        matrix = jnp.where(active[:, None] & active[None], gram, 0) + jnp.diag(ridge)
        L = jnp.linalg.cholesky(matrix)
        return centred(lambda v: jax.scipy.linalg.cho_solve((L, True), jnp.where(active, v, 0)))

    return _Hessian(lambda v: gram @ v, inverse, diagonal)


@minimise.defjvp
def _minimise_jvp(
    has_smooth_penalty: bool,
    primals: tuple[TracedProblem, Array],
    tangents: tuple[TracedProblem, Array],
) -> tuple[Result, Result]:
    """Differentiate gradient + l2·θ + l1·sign θ = 0, which holds wherever θ is not held at zero."""
    problem = primals[0]
    result = minimise(has_smooth_penalty, *primals)
    theta = result[0]
    active = (theta != 0) | problem.penalty.free

    def stationarity(of: TracedProblem, at: Array) -> Array:
        gradient = of.loss_gradient(at) + of.penalty.l2 * at + of.penalty.l1 * jnp.sign(theta)
        return of.centre(jnp.where(active, gradient, 0))

    def hessian_times(v: Array) -> Array:
        """Apply the Hessian where θ can move, and the identity elsewhere."""
        movable = problem.centre(jnp.where(active, v, 0))
        return jax.jvp(partial(stationarity, problem), (theta,), (movable,))[1] + (v - movable)

    with full_precision(theta):
        fixed, fixed_theta = jax.lax.stop_gradient((problem, theta))
        prediction = fixed.predict(fixed_theta)
        curvature = fixed.loss.curvature(prediction, fixed.y)
        approximate = _hessian(fixed, prediction, curvature, fixed.loss.is_convex).inverse(active)

        def invert(matvec: LinearMap, v: Array) -> Array:
            x = approximate(v) + (v - fixed.centre(jnp.where(active, v, 0)))
            for _ in range(3):  # iterative refinement removes the effect of the jitter
                x += approximate(v - matvec(x))
            return x

        d_gradient = jax.jvp(lambda of: stationarity(of, theta), (problem,), (tangents[0],))[1]
        d_theta = -jax.lax.custom_linear_solve(hessian_times, d_gradient, invert, symmetric=True)
    no_tangent = jnp.zeros((), jax.dtypes.float0)
    return result, (d_theta, no_tangent, no_tangent)
