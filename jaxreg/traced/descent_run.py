"""A run of gradient descent: chunk after chunk, until it has converged or taken its steps."""

import math
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy import ndarray

from jaxreg.errors import ConvergenceError, InputError
from jaxreg.model.linear import Params
from jaxreg.model.losses import SQUARED
from jaxreg.model.penalties import L2
from jaxreg.solvers.problem import Estimate
from jaxreg.traced.descent_problem import GeneralCourse, SquaresCourse
from jaxreg.traced.diagnosis import Conditioning, diagnose
from jaxreg.traced.options import GradientDescent
from jaxreg.traced.train import Optax, Plain, descend

MAX_STEPS = 200_000
LARGEST_RECORD = 250_000_000  # numbers in a history and its path: 2 GB

_BETWEEN_TESTS = 500  # steps, at most, for a run that stops by itself
_QUIET_SECONDS = 1  # before a progress bar shows
_CHUNK_WORK = 2e8  # multiplications; about a fifth of a second


@dataclass
class Run:
    """Where a run stands, which is enough to diagnose it and to go on with it."""

    theta: ndarray  # in the frame of `centre` and `unit`
    centre: ndarray
    unit: ndarray
    rate: Any
    learning_rate: float | None
    optimizer: Any
    batch_size: int | None
    is_plain: bool  # full-batch steps at a plain rate
    conditioning: Conditioning
    is_quadratic: bool
    is_proximal: bool
    state: Any = None  # the optimiser's
    steps: int = 0  # those of the runs that it resumes included
    has_diverged: bool = False
    has_wrong_gradient: bool = False
    path: Params | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        try:
            pickle.dumps(self.optimizer)
        except (pickle.PicklingError, AttributeError):  # a built optimiser is made of closures
            return self.__dict__ | {"optimizer": "lost"}
        return self.__dict__


class Interrupted(KeyboardInterrupt):
    """Ctrl-C. Its argument is the estimate after the steps that were finished."""


class _Progress(NamedTuple):
    """It is replaced whole after each chunk, so that Ctrl-C cannot leave it half made."""

    steps: int
    theta: ndarray
    state: Any
    curves: tuple[ndarray, ...] = ()  # the costs of each chunk, at both of its ends too
    paths: tuple[Any, ...] = ()


def run_steps(course: SquaresCourse, solver: GradientDescent) -> Estimate:
    run, limit = _begin(course, solver), MAX_STEPS if solver.steps is None else solver.steps
    if (limit + 1) * (1 + solver.keep_path * run.theta.size) > LARGEST_RECORD:
        raise InputError(f"the run could record over {LARGEST_RECORD:,} numbers; give fewer steps")
    chunk, done = _chunk(course, run.theta.size, solver), _Progress(0, run.theta, run.state)
    may_grow, bar = solver.is_automatic and solver.steps is None and bool(course.terms), None
    try:
        while True:
            further = _advance(course, run, done, min(chunk, limit - done.steps), solver.keep_path)
            first, curve = further.curves[0][0], further.curves[-1]
            if course.has_risen(first, curve) or (run.has_wrong_gradient and solver.steps is None):
                may_retry = math.isfinite(first) and not run.has_wrong_gradient
                if not (solver.is_automatic and may_retry and run.rate > 1e-300):
                    run.has_diverged = True
                    raise ConvergenceError(diagnose(curve[:1], run, False))
                run.rate, may_grow = run.rate / 2, False
                continue
            done = further
            is_tested = solver.steps is None or done.steps == limit
            has_converged = is_tested and course.has_converged(done.theta, curve)
            if has_converged or done.steps == limit:
                break
            run.rate = 2 * run.rate if may_grow else run.rate
            bar = _show_progress(bar, solver.steps, done.steps, curve[-1])
    except KeyboardInterrupt:
        if not done.curves:
            raise
        raise Interrupted(_estimate(course, run, done, False)) from None
    finally:
        if bar is not None:
            bar.close()

    found = _estimate(course, run, done, has_converged)
    if solver.steps is None and not has_converged:
        raise ConvergenceError(
            f"gradient descent has not converged after {MAX_STEPS:,} steps; use the exact solver, "
            f"or pass steps= to stop early. {diagnose(np.asarray(found.history), run, False)}"
        )
    return found


def _advance(
    course: SquaresCourse, run: Run, done: _Progress, steps: int, keeps_path: bool
) -> _Progress:
    """Take one chunk of steps, and note in the run if they show a wrong gradient."""
    start = done.theta
    plan = Plan(
        run.optimizer,
        run.rate is not None,
        steps,
        run.batch_size,
        start.shape[1],
        bool(course.frame.lead),
        keeps_path,
    )
    scalars = [float(run.rate or 0), run.steps + done.steps]
    numbers = np.concatenate([start.ravel(), course.frame.lam[:, 0], scalars])
    take = program(take_steps, plan, course.table, course.terms)
    with jax.enable_x64(True), course.placed():
        results, state, (moves, path) = take(*course.operands, numbers, course.terms, done.state)
        results = np.array(results)
    end, curve = results[: start.size].reshape(start.shape), results[start.size + 1 :]
    if not done.curves:
        curve[0] = results[start.size]
    if isinstance(course, GeneralCourse) and run.is_plain and not run.has_wrong_gradient:
        evidence = curve, np.asarray(moves), run.rate, run.conditioning
        run.has_wrong_gradient = course.breaks_lemma(start, end, *evidence)
    paths = (*done.paths, np.reshape(path, (-1, *start.shape))) if keeps_path else ()
    return _Progress(done.steps + steps, end, state, (*done.curves, curve), paths)


def _estimate(course: SquaresCourse, run: Run, done: _Progress, has_converged: bool) -> Estimate:
    run.theta, run.steps = done.theta, run.steps + done.steps
    run.state = jax.device_get(done.state) if done.state else None
    run.conditioning = course.conditioning(run.theta, run.conditioning)
    if done.paths:
        run.path = Params(*course.frame.leave(np.concatenate([*done.paths, run.theta[None]])))
    history = done.curves[-1]
    if len(done.curves) > 1:
        history = np.concatenate([*(curve[:-1] for curve in done.curves[:-1]), history])
    w, b = course.frame.leave(run.theta)
    rss = tss = b * np.nan
    if has_converged:
        rss, tss = course.rows.sums_of_squares(course.frame, run.theta)
    return Estimate(w, b, None, rss, tss, None, has_converged, history, run=run)


def _begin(course: SquaresCourse, solver: GradientDescent) -> Run:
    frame, design = course.frame, course.rows.design
    theta, earlier = np.zeros((design.inputs, design.width - design.inputs)), solver.resumes
    if solver.init is not None:
        theta = frame.enter(*_start(theta[design.lead :].shape, design.lead, solver.start))
    conditioning = course.conditioning(theta, None)
    rate = course.safe_rate(theta, conditioning) if solver.is_automatic else solver.learning_rate
    settings = solver.learning_rate, solver.optimizer, course.batch_size, course.is_monotone
    run = Run(
        theta,
        frame.centre,
        frame.unit,
        rate,
        *settings,
        conditioning,
        course.is_quadratic,
        course.is_proximal,
    )
    if (
        earlier is None
        or not np.array_equal(earlier.unit, run.unit)
        or not np.array_equal(earlier.centre, run.centre)
    ):
        return run
    run.theta, run.steps = earlier.theta, earlier.steps
    if solver.is_automatic and earlier.is_plain and earlier.learning_rate is None and course.terms:
        run.rate = earlier.rate
    if solver.optimizer is not None and earlier.state is not None:
        rule = Plan(solver.optimizer, rate is not None, 0, None, 0, bool(frame.lead)).rule(rate)
        with jax.enable_x64(True):
            fresh = jax.eval_shape(
                rule.init, Params(theta[:, 0] if theta.shape[1] == 1 else theta, None)
            )
        if str(jax.tree.structure(fresh)) == str(jax.tree.structure(earlier.state)):
            run.state = earlier.state
    return run


def _start(shape: tuple[int, ...], lead: int, init: Params) -> tuple[ndarray, ndarray]:
    d, k = shape
    w, b = np.asarray(init.w, float), np.asarray(0.0 if init.b is None else init.b, float)
    if (w.shape != (d, k) and (k > 1 or w.size != d)) or b.size not in (1, k):
        raise InputError(
            f"init has w of shape {w.shape} and b of shape {b.shape}, "
            f"but the data have {d} columns and {k} target(s)"
        )
    if not (np.isfinite(w).all() and np.isfinite(b).all()):
        raise InputError("init holds NaN or infinity")
    return w.reshape(d, k), np.broadcast_to(b.ravel() * lead, k)


def _chunk(course: SquaresCourse, size: int, solver: GradientDescent) -> int:
    """Steps in one scan: a round number, so that a round total needs no second compilation."""
    work = (course.batch_size or len(course.table)) * (size + 10) + (
        200 if solver.optimizer is None else 5000
    )
    most = max(_CHUNK_WORK / work, 1)
    power = 10 ** int(math.log10(most))
    chunk = 5 * power if most >= 5 * power else power
    return min(chunk, _BETWEEN_TESTS) if solver.steps is None else chunk


def _show_progress(bar: Any, total: int | None, done: int, cost: float) -> Any:
    """A bar on standard error, in a terminal or a notebook, once a run has lasted a second."""
    if bar is None:
        if not ("ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()):
            return None
        from tqdm import tqdm

        bar = tqdm(
            desc="gradient descent",
            total=total,
            unit=" steps",
            unit_scale=True,
            delay=_QUIET_SECONDS,
            leave=False,
        )
    bar.set_postfix_str(f"cost {cost:.6g}", refresh=False)
    bar.update(done - bar.n)
    return bar


# One chunk of steps: the scan of `train`, with its arrays packed for the trip to the device.


_KEPT_PROGRAMS = 32


class Plan(NamedTuple):
    """All that a chunk is compiled for, besides its shapes."""

    optimizer: Any
    has_rate: bool
    steps: int
    batch_size: int | None
    targets: int
    has_intercept: bool
    keeps_path: bool = False

    def rule(self, rate: Any) -> Plain | Optax:
        rate = rate if self.has_rate else None
        if self.optimizer is None:
            return Plain(rate)
        return (_WithIntercept if self.has_intercept else Optax)(self.optimizer, rate)


class _WithIntercept(Optax):
    """The steps hold b as the first row of w. An optimiser must see it apart, as in `train`."""

    def init(self, params: Params) -> Any:
        return super().init(_apart(params))

    def step(
        self, params: Params, state: Any, gradient: Params, **extras: Any
    ) -> tuple[Params, Any]:
        cost = extras["value_fn"]
        extras["value_fn"] = lambda apart: cost(_stacked(apart))
        moved, state = super().step(_apart(params), state, _apart(gradient), **extras)
        return _stacked(moved), state


def _apart(params: Params) -> Params:
    return Params(params.w[1:], params.w[0])


def _stacked(params: Params) -> Params:
    return Params(jnp.concatenate([params.b[None], params.w]), None)


def program(function: Callable[..., Any], plan: Plan, table: Any, terms: Any) -> Callable[..., Any]:
    """The function with its plan, compiled. One `jit` would keep a program for every shape."""
    return _recent(function, plan, table.shape, terms and jax.tree.structure(terms))


@lru_cache(_KEPT_PROGRAMS)
def _recent(function: Callable[..., Any], plan: Plan, *_: Any) -> Any:
    return jax.jit(partial(function, plan))


def take_steps(
    plan: Plan, table: Array, weights: Any, numbers: Array, terms: Any, state: Any
) -> tuple[Array, Any, Any]:
    """On table = [A, y], from numbers = [θ, λ, rate, steps so far] to [θ, first cost, costs].

    They travel together because each array sent or fetched costs as much as 200 tiny steps. Also
    returned are the optimiser's state and, where they are wanted, each step's squared length and θ.
    """
    k, p = plan.targets, table.shape[1] - plan.targets
    loss, penalty, offset = terms or (SQUARED, L2(numbers[p * k : -2]), None)
    theta, y = numbers[: p * k].reshape(p, k), table[:, p:]
    if k == 1:  # XLA runs vectors faster than one-column matrices
        theta, y, offset = theta[:, 0], y[:, 0], None if offset is None else offset[:, 0]
    data, rule = (table[:, :p], y, weights, offset), plan.rule(numbers[-2])
    trace = descend(
        Params(theta, None),
        state,
        rule,
        data,
        loss,
        penalty,
        None,
        plan.steps,
        plan.batch_size,
        numbers[-1].astype(int),
    )
    results = jnp.concatenate([trace.params.w.ravel(), trace.first_cost[None], trace.costs])
    return results, trace.state, (terms and trace.moves, trace.path.w if plan.keeps_path else None)
