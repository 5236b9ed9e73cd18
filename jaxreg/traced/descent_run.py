"""A run of gradient descent: scan after scan, until it has converged or taken its steps."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy import ndarray

from jaxreg import progress
from jaxreg.design.design import Design
from jaxreg.errors import ConvergenceError, InputError
from jaxreg.model.linear import Params
from jaxreg.solvers.problem import Estimate
from jaxreg.traced.descent_problem import GeneralDescent, RidgeDescent
from jaxreg.traced.descent_scan import ScanPlan, scan_steps
from jaxreg.traced.diagnosis import Run, diagnose
from jaxreg.traced.options import GradientDescent

MAX_STEPS = 200_000
LARGEST_RECORD = 250_000_000  # numbers in a history and its path: 2 GB

_BETWEEN_TESTS = 500  # steps, at most, for a run that stops by itself
_SCAN_WORK = 2e8  # multiplications in one scan; about a fifth of a second


class Interrupted(KeyboardInterrupt):
    """Ctrl-C. Its argument is the estimate after the steps that were finished."""


class _Progress(NamedTuple):
    """The steps so far. Each scan replaces it whole, so Ctrl-C cannot leave it half made."""

    steps: int
    theta: ndarray
    state: Any  # the optimiser's
    costs: tuple[ndarray, ...] = ()  # those of each scan, at both of its ends too
    paths: tuple[ndarray, ...] = ()


def run_steps(descent: RidgeDescent, solver: GradientDescent) -> Estimate:
    """Run until the steps are taken or, if the solver sets none, until the run has converged."""
    run = _begin(descent, solver)
    limit = MAX_STEPS if solver.steps is None else solver.steps
    if (limit + 1) * (1 + solver.keep_path * run.theta.size) > LARGEST_RECORD:
        raise InputError(f"the run could record over {LARGEST_RECORD:,} numbers; give fewer steps")
    size = _scan_length(descent, run.theta.size, solver)
    done = _Progress(0, run.theta, run.state)
    may_grow = solver.is_automatic and solver.steps is None and descent.cost is not None
    bar = None
    try:
        while True:
            further = _advance(descent, run, done, min(size, limit - done.steps), solver.keep_path)
            first, costs = further.costs[0][0], further.costs[-1]
            if descent.has_risen(first, costs) or (run.has_wrong_gradient and solver.steps is None):
                may_retry = math.isfinite(first) and not run.has_wrong_gradient
                if not (solver.is_automatic and may_retry and run.rate > 1e-300):
                    run.has_diverged = True
                    raise ConvergenceError(diagnose(costs[:1], run, False))
                run.rate /= 2
                may_grow = False
                continue
            done = further
            is_tested = solver.steps is None or done.steps == limit
            has_converged = is_tested and descent.has_converged(done.theta, costs)
            if has_converged or done.steps == limit:
                break
            if may_grow:
                run.rate *= 2
            bar = _show_progress(bar, solver.steps, done.steps, costs[-1])
    except KeyboardInterrupt:
        if not done.costs:
            raise
        raise Interrupted(_estimate(descent, run, done, False)) from None
    finally:
        if bar is not None:
            bar.close()

    found = _estimate(descent, run, done, has_converged)
    if solver.steps is None and not has_converged:
        raise ConvergenceError(
            f"gradient descent has not converged after {MAX_STEPS:,} steps; use the exact solver, "
            f"or pass steps= to stop early. {diagnose(np.asarray(found.history), run, False)}"
        )
    return found


def _advance(
    descent: RidgeDescent, run: Run, done: _Progress, steps: int, keeps_path: bool
) -> _Progress:
    """Take the steps of one scan, and note in the run if they show a wrong gradient."""
    start = done.theta
    shape = steps, run.batch_size, start.shape[1], descent.design.has_intercept
    plan = ScanPlan(run.optimizer, run.rate is not None, *shape, keeps_path)
    taken = run.steps + done.steps
    found = scan_steps(descent, plan, start, done.state, float(run.rate or 0), taken)
    if not done.costs:
        found.costs[0] = found.first_cost
    if isinstance(descent, GeneralDescent) and run.is_plain and not run.has_wrong_gradient:
        beta = run.conditioning.figures.smoothness
        run.has_wrong_gradient = descent.has_wrong_gradient(
            (start, found.theta), found.costs, np.asarray(found.moves), run.rate, beta
        )
    paths = (*done.paths, np.asarray(found.path).reshape(-1, *start.shape)) if keeps_path else ()
    return _Progress(
        done.steps + steps, found.theta, found.state, (*done.costs, found.costs), paths
    )


def _estimate(descent: RidgeDescent, run: Run, done: _Progress, has_converged: bool) -> Estimate:
    run.theta = done.theta
    run.steps += done.steps
    run.state = jax.device_get(done.state) if done.state else None
    run.conditioning = descent.conditioning(run.theta, run.conditioning)
    if done.paths:
        thetas = np.concatenate([*done.paths, run.theta[None]])
        run.path = Params(*descent.basis.coefficients(thetas))
    history = done.costs[-1]
    if len(done.costs) > 1:
        history = np.concatenate([*(costs[:-1] for costs in done.costs[:-1]), history])
    w, b = descent.basis.coefficients(run.theta)
    unknown = b * np.nan
    return Estimate(w, b, None, unknown, unknown, None, has_converged, history, run=run)


def _begin(descent: RidgeDescent, solver: GradientDescent) -> Run:
    design, basis = descent.design, descent.basis
    theta = np.zeros((design.n_params, design.n_targets))
    if solver.init is not None:
        theta = basis.coordinates(*_checked_start(design, solver.start))
    conditioning = descent.conditioning(theta, None)
    run = Run(
        theta=theta,
        shift=basis.design.shift,
        scale=basis.scale,
        rate=descent.safe_rate(theta, conditioning)
        if solver.is_automatic
        else solver.learning_rate,
        learning_rate=solver.learning_rate,
        optimizer=solver.optimizer,
        batch_size=descent.batch_size,
        is_plain=descent.is_plain,
        is_quadratic=descent.problem.loss.is_quadratic,
        is_proximal=descent.cost is not None and not basis.penalty.is_smooth,
        conditioning=conditioning,
    )
    if (earlier := solver.resumes) is not None:
        _resume(descent, solver, run, earlier)
    return run


def _resume(descent: RidgeDescent, solver: GradientDescent, run: Run, earlier: Run) -> None:
    """Go on from exactly where an earlier run stopped, if it stepped in the same basis."""
    if not (np.array_equal(earlier.shift, run.shift) and (earlier.scale == run.scale).all()):
        return
    run.theta = earlier.theta
    run.steps = earlier.steps
    was_automatic = earlier.is_plain and earlier.learning_rate is None
    if solver.is_automatic and was_automatic and descent.cost is not None:
        run.rate = earlier.rate
    if solver.optimizer is None or earlier.state is None:
        return
    plan = ScanPlan(
        solver.optimizer, run.rate is not None, 0, None, 0, descent.design.has_intercept
    )
    params = Params(run.theta[:, 0] if run.theta.shape[1] == 1 else run.theta, None)
    with jax.enable_x64(True):
        fresh = jax.eval_shape(plan.rule(run.rate).init, params)
    if str(jax.tree.structure(fresh)) == str(jax.tree.structure(earlier.state)):
        run.state = earlier.state


def _checked_start(design: Design, init: Params) -> tuple[ndarray, ndarray]:
    d, k = design.dataset.schema.n_terms, design.n_targets
    w = np.asarray(init.w, float)
    b = np.asarray(0.0 if init.b is None else init.b, float)
    if (w.shape != (d, k) and (k > 1 or w.size != d)) or b.size not in (1, k):
        raise InputError(
            f"init has w of shape {w.shape} and b of shape {b.shape}, "
            f"but the data have {d} columns and {k} target(s)"
        )
    if not (np.isfinite(w).all() and np.isfinite(b).all()):
        raise InputError("init holds NaN or infinity")
    return w.reshape(d, k), np.broadcast_to(b.ravel(), k)


def _scan_length(descent: RidgeDescent, size: int, solver: GradientDescent) -> int:
    """Return the steps in one scan: a round number, so that a round total compiles only once."""
    overhead = 200 if solver.optimizer is None else 5000
    work = (descent.batch_size or len(descent.rows)) * (size + 10) + overhead
    most = max(_SCAN_WORK / work, 1)
    power = 10 ** int(math.log10(most))
    length = 5 * power if most >= 5 * power else power
    return min(length, _BETWEEN_TESTS) if solver.steps is None else length


def _show_progress(bar: Any, total: int | None, done: int, cost: float) -> Any:
    """Show a bar on standard error, in a terminal or a notebook, once a run has lasted a second."""
    if bar is None:
        if not (progress.is_watched()):
            return None
        from tqdm import tqdm

        bar = tqdm(
            desc="gradient descent",
            total=total,
            unit=" steps",
            unit_scale=True,
            delay=progress.QUIET_SECONDS,
            leave=False,
        )
    bar.set_postfix_str(f"cost {cost:.6g}", refresh=False)
    bar.update(done - bar.n)
    return bar
