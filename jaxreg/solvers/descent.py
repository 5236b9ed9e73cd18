"""Gradient descent for `fit`: the scan of `train`, run on a few rows that stand in for all."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy import ndarray

from jaxreg.core.losses import SQUARED
from jaxreg.core.model import Params
from jaxreg.core.penalties import L2
from jaxreg.core.scaling import Scaling
from jaxreg.errors import ConvergenceError, InputError, require_count, require_positive
from jaxreg.solvers.design import Design
from jaxreg.solvers.direct import solve_direct
from jaxreg.solvers.estimate import Estimate
from jaxreg.solvers.standin import Frame, StandIn, stand_in
from jaxreg.solvers.training import Optax, Plain, descend, is_optimizer

MAX_STEPS = 200_000

_CHUNK = 500  # steps between two tests of convergence
_RESOLVED = 1e-6  # cross-products give ten digits of a cost this small, relative to its terms


@dataclass(frozen=True)
class GradientDescent:
    """Fit by gradient steps, in place of the exact solver.

    learning_rate: α in the textbook step θ ← θ − α∇J. With neither this nor `optimizer`, the
        columns are centred and scaled inside the solver, and α is 1/β.
    steps: take exactly this many. By default, run until converged or raise `ConvergenceError`.
    optimizer: an optax optimiser such as `optax.adam(0.1)`, or `optax.adam` itself together with
        `learning_rate`, which spares a compilation for each new rate.
    batch_size: rows in each minibatch, shuffled with seed 0. By default every step uses all rows.
    init: the `Params` to start from, zero by default.
    """

    learning_rate: float | None = None
    steps: int | None = None
    optimizer: Any = None
    batch_size: int | None = None
    init: Params | None = None

    def __post_init__(self) -> None:
        rate, optimizer = self.learning_rate, self.optimizer
        if rate is not None:
            require_positive("learning_rate", rate)
        if self.steps is not None:
            require_count("steps", self.steps, least=0)
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size, least=1)
            if self.steps is None or self.is_automatic:
                raise InputError("batch_size needs steps, and a learning_rate or an optimizer")
        suits = callable(optimizer) if rate is not None else is_optimizer(optimizer)
        if optimizer is not None and not suits:
            raise InputError(
                "give either optimizer=optax.adam(0.1), "
                "or optimizer=optax.adam with learning_rate=0.1"
            )
        if self.init is not None and not isinstance(self.init, Params):
            raise InputError(f"init must be jaxreg.Params(w, b), not {type(self.init).__name__}")

    @property
    def is_automatic(self) -> bool:
        return self.learning_rate is None and self.optimizer is None


def solve_by_descent(
    design: Design, lam: float, scaling: Scaling | None, solver: GradientDescent
) -> Estimate:
    """Take the steps that gradient descent on all the rows would take, at O(d²) each."""
    unit = None if scaling is None else scaling.unit
    rows = stand_in(design, design.ridge(lam, unit), exact=False)
    found = _descend(rows, scaling, solver)
    assert found.history is not None
    first = found.history[0]
    if rows.summary and found.history.min() < _RESOLVED * rows.cost_scale(found.w):
        found = _descend(stand_in(design, rows.ridge, exact=True), scaling, solver)
    if not found.converged or design.is_wide:
        return found
    # The exact fit supplies the statistics. It also sees directions too flat for the summary.
    exact = solve_direct(design, lam, unit, rows.summary)
    slack = 1e-8 * exact.tss + 1e-12 * first * design.rows.total_weight
    if lam or (found.rss <= exact.rss + slack).all():
        return exact._replace(w=found.w, b=found.b, history=found.history, shifted=None)
    if solver.steps is None:
        raise ConvergenceError(
            "gradient descent has stalled short of the minimum, because the columns are almost "
            "dependent; use the exact solver (solver=None)"
        )
    return found._replace(converged=False)


def _descend(rows: StandIn, scaling: Scaling | None, solver: GradientDescent) -> Estimate:
    design = rows.design
    frame = rows.standard_frame() if solver.is_automatic else rows.user_frame(scaling)
    rate = 1 / frame.smoothness() if solver.is_automatic else solver.learning_rate
    batch_size = solver.batch_size if (solver.batch_size or math.inf) < design.rows.n_obs else None
    is_monotone = solver.optimizer is None and batch_size is None

    table, weights = _all_rows(design, frame) if batch_size else (frame.table, None)
    theta = np.zeros((design.inputs, design.width - design.inputs))
    if solver.init is not None:
        theta = frame.enter(*_start(design, solver.init))
    steps = _CHUNK if solver.steps is None else solver.steps
    plan = _Plan(solver.optimizer, rate is not None, steps, batch_size, theta.shape[1])

    state, costs = None, list[ndarray]()
    while len(costs) * _CHUNK < MAX_STEPS:
        numbers = np.concatenate([theta.ravel(), frame.lam[:, 0], [float(rate or 0)]])
        with jax.enable_x64(True):
            results, state = _run(plan, table, weights, numbers, state)
            results = np.asarray(results)
        theta, curve = results[: theta.size].reshape(theta.shape), results[theta.size :]
        costs.append(curve[1:] if costs else curve)
        if _has_diverged(rows, costs[0][0], curve, is_monotone):
            raise ConvergenceError(
                "gradient descent diverged. Plain full-batch steps are stable for a learning_rate "
                f"below {2 / frame.smoothness():.2e}; lower the rate, or pass scale='zscore'"
            )
        w, b = frame.leave(theta)
        converged = _has_converged(rows, w, b, curve, is_monotone)
        if converged or solver.steps is not None:
            rss, tss = rows.sums_of_squares(frame, theta) if converged else (b * np.nan,) * 2
            return Estimate(w, b, None, rss, tss, None, converged, np.concatenate(costs))
    raise ConvergenceError(
        f"gradient descent has not converged after {MAX_STEPS:,} steps; use the exact solver "
        "(solver=None), pass scale='zscore', or pass steps= to stop early"
    )


class _Plan(NamedTuple):
    """All that a run is compiled for, besides its shapes."""

    optimizer: Any
    has_rate: bool
    steps: int
    batch_size: int | None
    targets: int


@partial(jax.jit, static_argnums=0)
def _run(plan: _Plan, table: Array, weights: Any, numbers: Array, state: Any) -> tuple[Array, Any]:
    """The scan on table = [A, y], from numbers = [θ, λ, rate] to [θ, costs].

    They travel together because each array sent or fetched costs as much as 200 tiny steps.
    """
    k, p = plan.targets, table.shape[1] - plan.targets
    theta, lam = numbers[: p * k].reshape(p, k), numbers[p * k : -1, None]
    y, rate = table[:, p:], numbers[-1] if plan.has_rate else None
    if k == 1:  # XLA runs vectors faster than one-column matrices
        theta, y, lam = theta[:, 0], y[:, 0], lam[:, 0]
    rule = Plain(rate) if plan.optimizer is None else Optax(plan.optimizer, rate)
    data = table[:, :p], y, weights, None
    end, state, costs = descend(
        Params(theta, None), state, rule, data, SQUARED, L2(lam), None, plan.steps, plan.batch_size
    )
    return jnp.concatenate([end.w.ravel(), costs]), state


def _all_rows(design: Design, frame: Frame) -> tuple[ndarray, ndarray | None]:
    block = design.rows.whole()
    Z = design.unweighted(block)
    Z += design.shift - frame.centre
    Z[:, : design.inputs] /= frame.unit.T
    return Z, block.weights


def _start(design: Design, init: Params | None) -> tuple[ndarray, ndarray]:
    d, k = design.inputs - design.lead, design.width - design.inputs
    if init is None:
        return np.zeros((d, k)), np.zeros(k)
    w, b = np.asarray(init.w, float), np.asarray(0.0 if init.b is None else init.b, float)
    if (w.shape != (d, k) and (k > 1 or w.size != d)) or b.size not in (1, k):
        raise InputError(
            f"init has w of shape {w.shape} and b of shape {b.shape}, "
            f"but the data have {d} columns and {k} target(s)"
        )
    if not (np.isfinite(w).all() and np.isfinite(b).all()):
        raise InputError("init holds NaN or infinity")
    return w.reshape(d, k), np.broadcast_to(b.ravel() * design.lead, k)


def _has_converged(
    rows: StandIn, w: ndarray, b: ndarray, curve: ndarray, is_monotone: bool
) -> bool:
    # The curve usually settles the question, and the full test costs as much as a tiny run.
    y = rows.Z[:, rows.design.inputs :]
    variance, last = np.vecdot(y.T, y.T).min() / len(y), curve[-1]
    if last < 1e-24 * variance:
        return True
    if is_monotone and len(curve) > 2 and curve[-2] - last > 1e-6 * last > 1e-25 * variance:
        return False
    return rows.standard_frame().is_minimum(w, b, 1e-26 if rows.design.is_wide else 1e-14)


def _has_diverged(rows: StandIn, first: float, curve: ndarray, is_monotone: bool) -> bool:
    """A stable plain step never raises the cost; momentum and minibatches may, for a while."""
    last, least = curve[-1], curve.min()
    if not last < math.inf:
        return True
    if last <= least:
        return False
    y_size = float(np.mean(rows.user_frame().y ** 2))
    if is_monotone:  # the slack covers the rounding of a cost with large terms
        return last > least + 1e-9 * first + 1e-12 * math.sqrt(least * y_size) + 1e-24 * y_size
    return last > 1e6 * max(first + y_size, curve[: len(curve) // 2 + 1].max())
