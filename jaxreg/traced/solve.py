"""`solve`: the minimiser for any smooth loss and any penalty, under jit, vmap and grad."""

from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxreg.backend import is_jax
from jaxreg.errors import InputError
from jaxreg.model.compiled import compiled, on_any_mesh
from jaxreg.model.linear import Params, as_floats, full_precision
from jaxreg.model.losses import SQUARED, Loss, require_solvable
from jaxreg.model.objective import Examples, prepare
from jaxreg.model.penalties import BaseElasticNet, Penalty, PenaltyWeights
from jaxreg.model.softmax import Softmax
from jaxreg.traced import newton
from jaxreg.traced.proximal import ProximalProblem, minimise_by_prox
from jaxreg.traced.ridge import solve_ridge, subtract_mean


class Status(IntEnum):
    """How `solve` ended. Compiled code cannot raise, so it returns one of these."""

    SOLVED = 0
    RANK_DEFICIENT = 1  # many minimisers; the one of smallest ‖w‖ is returned
    INVALID_INPUT = 2  # NaN, overflow, a negative weight or λ, or a bad label; the params are NaN
    NOT_CONVERGED = 3  # separable classes, or beyond the precision; the params are NaN


class Solution(NamedTuple):
    """The minimiser, a `Status` code, and the number of steps taken (1 for a direct solve)."""

    params: Params
    status: Array
    steps: Array


class _Minimiser(NamedTuple):
    w: Array  # (d, k)
    b: Array  # (k,)
    is_unique: Array
    has_converged: Array | bool
    steps: Array | int


def _before_tracing(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Check the loss, and count the classes of untraced labels, since they set the shapes."""
    require_solvable(keywords.get("loss"))
    y = arguments[1] if len(arguments) > 1 else keywords.get("y", 0)
    if keywords.get("loss") == Softmax() and not isinstance(y, jax.core.Tracer) and np.ndim(y) == 1:
        keywords["loss"] = Softmax(_count_classes(y, keywords.get("weights")))


def _count_classes(y: Any, weights: Any) -> int:
    # Labels that lie on several hosts cannot be fetched, but their maximum can.
    xp = jnp if is_jax(y) or is_jax(weights) else np
    labels = y if is_jax(y) else np.asarray(y)
    if labels.dtype.kind not in "biuf":
        raise InputError("solve takes class numbers from 0; for other labels, use jaxreg.fit")
    with jax.ensure_compile_time_eval():
        labels = xp.asarray(labels, np.float32)
        is_counted = labels < len(labels)
        if np.shape(weights) == labels.shape and not isinstance(weights, jax.core.Tracer):
            is_counted &= xp.asarray(weights) > 0
        return int(xp.where(is_counted, labels, 1).max(initial=1)) + 1


@compiled("intercept", before=_before_tracing)
@on_any_mesh
def solve(
    X: ArrayLike,
    y: ArrayLike,
    intercept: bool = True,
    *,
    loss: Loss = SQUARED,
    penalty: Penalty | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Solution:
    """Find the parameters that minimise `cost`. A 1-D X is one feature, and gives a scalar w.

    Least squares and ridge go by QR, and the rest by Newton's method, or under a penalty that is
    no elastic net by proximal gradient steps. Derivatives with respect to X, y, the weights, the
    offset and the numbers of the loss and the penalty come from the optimality conditions.
    Without an intercept, b is zero.
    """
    X, y = jnp.asarray(X), jnp.asarray(y)
    if X.ndim not in (1, 2) or y.ndim not in (1, 2) or 0 in X.shape[1:]:
        raise InputError(f"X must be (n,) or (n, d) and y (n,) or (n, k), not {X.shape}, {y.shape}")
    if not loss.is_smooth:
        raise InputError(f"solve needs a smooth loss; for {type(loss).__name__}, use jaxreg.fit")
    targets = y.shape[1:]
    if loss.is_joint and not targets:
        targets = (getattr(loss, "classes", None) or 0,)
        if not targets[0]:
            raise InputError("traced labels hide the number of classes; pass Softmax(classes=k)")
    columns = X[:, None] if X.ndim == 1 else X
    template = jnp.zeros(columns.shape[1:] + targets, jnp.int8)
    _, batch = prepare(Params(template, None), columns, y, weights, offset, loss)
    batch = _as_matrices(batch)
    input_dtype = X.dtype if jnp.issubdtype(X.dtype, jnp.floating) else batch.X.dtype
    eps = float(jnp.finfo(input_dtype).eps)

    net = penalty if isinstance(penalty, BaseElasticNet) and penalty.is_elastic_net else None
    is_ridge = penalty is None or (
        net is not None and net.is_smooth and net.factors is None and not jnp.ndim(net.lam)
    )
    if loss.is_quadratic and is_ridge:
        found = _by_qr(batch, net, intercept, eps)
        is_valid = jnp.isfinite(found.w).all() & jnp.isfinite(found.b).all()
    else:
        if penalty is None or net is not None:
            found = _by_newton(batch, loss, net, intercept, eps)
        else:
            found = _by_prox(batch, loss, penalty, intercept)
        is_valid = jnp.stack([jnp.isfinite(each).all() for each in jax.tree.leaves(batch)]).all()
    if penalty is not None:
        strengths = [jnp.asarray(penalty.lam)] if net is None else net.strengths(found.w)
        is_valid &= jnp.stack([(each >= 0) & (each < jnp.inf) for each in strengths]).all()
    if weights is not None:
        is_valid &= (as_floats(weights)[0] >= 0).all()

    failures = [~is_valid, ~jnp.asarray(found.has_converged), ~found.is_unique]
    codes = [Status.INVALID_INPUT, Status.NOT_CONVERGED, Status.RANK_DEFICIENT]
    status = jnp.select(failures, codes, 0).astype(jnp.int32)
    w, b = (jnp.where(is_valid & found.has_converged, each, jnp.nan) for each in (found.w, found.b))
    if X.ndim > 1 or not targets:
        w = w.reshape(X.shape[1:] + targets)
    return Solution(Params(w, b.reshape(targets)), status, jnp.asarray(found.steps, jnp.int32))


def _as_matrices(batch: Examples) -> Examples:
    """Give y and the offset a column for each target, and make the weights a column of sum 1."""
    n = len(batch.y)
    weights = None if batch.weights is None else batch.weights.reshape(n, -1) / n
    offset = None if batch.offset is None else batch.offset.reshape(n, -1)
    return Examples(batch.X, batch.y.reshape(n, -1), weights, offset)


def _by_qr(
    batch: Examples, penalty: BaseElasticNet | None, intercept: bool, eps: float
) -> _Minimiser:
    X, y, weights, offset = batch
    lam = None if penalty is None else jnp.asarray(penalty.lam, X.dtype)
    w, b, space = solve_ridge(X, y if offset is None else y - offset, weights, lam, intercept, eps)
    is_unique = (space.rank == len(w)) | (lam is not None and lam > 0)
    return _Minimiser(w, b, is_unique, has_converged=True, steps=1)


def _by_newton(
    batch: Examples, loss: Loss, penalty: BaseElasticNet | None, intercept: bool, eps: float
) -> _Minimiser:
    """Run Newton's method on orthonormal columns, or under a penalty on standardised ones."""
    n_ones = int(intercept)
    X, x_mean, weights = _centred(batch, intercept)
    with full_precision(X):
        if penalty is None:
            # Least squares with no targets finds just the row space.
            fixed = stop_gradient((batch.X, X[:, :0], weights))
            _, _, space = solve_ridge(*fixed, lam=None, intercept=intercept, input_eps=eps)
            B = space.unpenalised_inverse_factor
            Z = X @ B
            zero = jnp.zeros(B.shape[1], X.dtype)
            scaled_penalty = PenaltyWeights(l1=zero, l2=zero, positive=zero > 0)
        else:
            inverse_scale, scaled_penalty = _standardise(X, x_mean, weights, penalty, eps)
            Z = X * inverse_scale[None]

        Z = jnp.pad(Z, ((0, 0), (n_ones, 0)), constant_values=1)
        scaled_penalty = scaled_penalty.map(lambda values: jnp.pad(values, (n_ones, 0)))
        is_smooth = penalty is None or penalty.is_smooth
        run = partial(_solve_target, Z, weights, loss, scaled_penalty, n_ones, is_smooth)
        offset = jnp.zeros_like(batch.y) if batch.offset is None else batch.offset
        if loss.is_joint or batch.y.shape[1] == 1:
            theta, has_converged, steps = run(batch.y, offset)
        else:
            theta, has_converged, steps = jax.vmap(run, 1)(batch.y[..., None], offset[..., None])
            theta = theta[..., 0].T
            has_converged = has_converged.all()
            steps = steps.max()

        if penalty is None:
            w = B @ theta[n_ones:]
            # This adds zero, but has a derivative: the row space that w lies in moves with X.
            dual = stop_gradient(weights * (X @ (B @ (B.T @ w))))
            w += space.null_part((X - stop_gradient(X)).T @ dual)
            is_unique = space.rank == X.shape[1]
        else:
            w = inverse_scale[:, None] * theta[n_ones:]
            is_unique = jnp.bool(True)
        b = theta[:n_ones].sum(axis=0) - x_mean @ w
        return _Minimiser(w, b - b.mean() if loss.is_joint else b, is_unique, has_converged, steps)


def _by_prox(batch: Examples, loss: Loss, penalty: Penalty, intercept: bool) -> _Minimiser:
    """Take proximal gradient steps on centred columns, which must keep their units for the prox."""
    n_ones = int(intercept)
    X, x_mean, weights = _centred(batch, intercept)
    # One rate serves all the columns, so the intercept's gets the size of the others.
    size = stop_gradient(jnp.sqrt((weights * X**2).sum(axis=0).mean()))
    size = jnp.where(size > 0, size, 1)
    Z = jnp.hstack([jnp.broadcast_to(size, (len(X), n_ones)), X])
    offset = jnp.zeros_like(batch.y) if batch.offset is None else batch.offset
    y, offset, y_shift, start = _starting_point(Z, weights, loss, n_ones, batch.y, offset)
    zero = jnp.zeros(start.size, Z.dtype)
    no_penalty = PenaltyWeights(zero, zero, zero > 0)
    is_intercept = jnp.arange(len(start)) < n_ones
    smooth = newton.TracedProblem(Z, y, offset, weights, loss, no_penalty, is_intercept)
    problem = ProximalProblem(smooth, penalty)
    theta, has_converged, steps = minimise_by_prox(problem, n_ones, start.ravel() / size)
    intercepts, w = jnp.split(theta.reshape(start.shape), [n_ones])
    with full_precision(X):
        b = size * intercepts.sum(axis=0) + y_shift - x_mean @ w
    return _Minimiser(w, b - b.mean() if loss.is_joint else b, jnp.bool(True), has_converged, steps)


def _centred(batch: Examples, intercept: bool) -> tuple[Array, Array, Array]:
    """Return X less its means if there is an intercept, those means, and the rows' weights."""
    weights = batch.weights
    if weights is None:
        weights = jnp.full_like(batch.y[:, :1], 1 / len(batch.y))
    X, x_mean = subtract_mean(batch.X, weights, intercept)
    X, remainder = subtract_mean(X, weights, intercept)  # what a large offset hid from the first
    return X, x_mean + remainder, weights


def _standardise(
    X: Array, x_mean: Array, weights: Array, penalty: BaseElasticNet, eps: float
) -> tuple[Array, PenaltyWeights]:
    """Return the factor that gives each centred column a spread of 1, and the penalty to match.

    A column that is constant up to rounding gets 1 if it is penalised, and otherwise 0.
    """
    l1, l2 = penalty.strengths(x_mean)
    spread = stop_gradient(jnp.sqrt((weights * X**2).sum(axis=0)))
    varies = spread > 3 * eps * stop_gradient(abs(x_mean))
    inverse_scale = jnp.where(varies, 1 / spread, ((l1 > 0) | (l2 > 0)).astype(X.dtype))
    positive = jnp.full(len(spread), penalty.positive)
    return inverse_scale, PenaltyWeights(l1 * inverse_scale, l2 * inverse_scale**2, positive)


def _starting_point(
    Z: Array, weights: Array, loss: Loss, n_ones: int, y: Array, offset: Array
) -> tuple[Array, Array, Array, Array]:
    """Return y and the offset to fit, what the intercept must get back, and a first θ (p, k)."""
    start = jnp.zeros((Z.shape[1], y.shape[1]), Z.dtype)
    y_shift = jnp.zeros_like(y[0])
    if loss.follows_residual:
        y = y - offset
        offset = 0 * offset
        if n_ones:  # a median, which no outlier drags away
            y_shift = jnp.nanmedian(jnp.where(weights > 0, stop_gradient(y), jnp.nan), axis=0)
    elif n_ones and loss.is_likelihood:
        intercept = loss.link((weights * y).sum(axis=0)) - (weights * offset).sum(axis=0)
        start = start.at[0].set(intercept)
    return y - y_shift[None], offset, y_shift, start


def _solve_target(
    Z: Array,
    weights: Array,
    loss: Loss,
    penalty: PenaltyWeights,
    n_ones: int,
    has_smooth_penalty: bool,
    y: Array,
    offset: Array,
) -> newton.Result:
    """Find θ (p, k) for one target, or for the k classes of a joint loss.

    Z starts with `n_ones` columns of ones: one for an intercept, or none.
    """
    y, offset, y_shift, start = _starting_point(Z, weights, loss, n_ones, y, offset)
    p, k = start.shape

    # An unpenalised row of θ can be shifted in every class at no cost, which makes it positive
    # afterwards. So it is solved for without that constraint.
    is_shiftable = ~penalty.penalised & loss.is_joint
    relaxed = penalty._replace(positive=penalty.positive & ~is_shiftable)
    problem = newton.TracedProblem(
        Z=Z,
        y=y,
        offset=offset,
        weights=weights,
        loss=loss,
        penalty=relaxed.repeated(k),
        is_centred=relaxed.free,
    )
    start = problem.centre(start.ravel())
    theta, has_converged, steps = newton.minimise(has_smooth_penalty, problem, start)
    theta = theta.reshape(p, k)
    lowest = jnp.where(penalty.positive & is_shiftable, theta.min(axis=1), 0)
    return (theta - lowest[:, None]).at[:n_ones].add(y_shift[None]), has_converged, steps
