"""Newton's method for any smooth loss. With an L1 penalty or w ≥ 0, it is proximal Newton.

`run_newton` is the loop, and `_stopping_point` is its stopping test. The step and the reuse of a
Hessian are in `hessian.py`, and the tests for separation in `separation.py`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.caching import cached_property
from jaxreg.data.arrays import EPS
from jaxreg.design.chunk_hessians import HessianRequest
from jaxreg.design.design import LARGEST_FACTOR
from jaxreg.design.evaluation import Evaluation, TargetDesign
from jaxreg.errors import ConvergenceError
from jaxreg.model.losses import Loss
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.solvers.conjugate_gradients import MOST_PRODUCTS, product_budget
from jaxreg.solvers.hessian import (
    ROUNDING,
    Hessian,
    correct_sample_hessian,
    is_worth_renewing,
    lacks_entries,
    needs_damping,
    newton_step,
    wanted_entries,
)
from jaxreg.solvers.separation import (
    is_drifting,
    largest_move,
    not_converged,
    refuse_endless_fall,
    refuse_separation,
)

TOLERANCE = 1e-13  # on the estimated error of the predictions, relative to their own scale
MAX_NEWTON_STEPS = 500

_SUFFICIENT_DECREASE = 1e-4  # the share of the promised fall that Armijo's rule asks for
_MAX_TRIALS = 60  # in a line search


@dataclass(eq=False)
class NewtonProblem:
    """Minimise the design's mean loss plus the penalty."""

    design: TargetDesign
    loss: Loss
    penalty: PenaltyWeights
    tolerance: float = TOLERANCE
    wants_hessian: bool = (
        False  # at the answer: for standard errors, or for more rows to start with
    )

    @property
    def trusted_step(self) -> float:
        """The longest last step that needs no further pass, since Newton squares the error."""
        trusted = self.tolerance**0.5 / 1.5
        # The last Hessian is made where that step starts, and is off by about its length.
        return min(trusted, 1e4 * self.tolerance) if self.wants_hessian else trusted

    def has_room_for_hessian(self, hessian: Hessian) -> bool:
        """Whether a factored Hessian could take the place of this one."""
        return not hessian.is_operator or len(self.penalty.l2) <= LARGEST_FACTOR

    @cached_property
    def suits_reweighting(self) -> bool:
        """Whether the loss measures how far the prediction is from y, as a robust loss does."""
        loss = self.loss
        if loss.follows_residual or loss.is_likelihood:
            return loss.follows_residual
        at_zero = loss.evaluate(np.zeros((1, 1)), np.zeros((1, 1)))[0]
        return self.design.reduce(
            lambda c: bool((loss.evaluate(c.y, c.y)[0] == at_zero).all()), min
        )


class NewtonState(NamedTuple):
    """All that Newton's method carries from step to step, and from one problem to the next."""

    theta: ndarray
    point: Evaluation | None = None  # at θ or, once solved, one short step before it
    hessian: Hessian | None = None
    contraction: float = 1.0  # forecast of the next step's length, as a share of this one's
    needs_qr: bool = False  # whether a Hessian from a Gram matrix has failed
    needs_matrix: bool = False  # whether conjugate gradients have

    # The rest starts afresh for each problem.
    last_step_failed: bool = False  # whether no part of it lowered the cost
    radius: float = math.inf  # this and the next damp the Hessian; see `HessianRequest`
    reweighting: float = 0.0
    last_length: float = math.inf  # of the last step, if it was taken whole
    slow_steps: int = 0  # those that were over half as long as the one before
    stuck_steps: int = 0  # slow ones from a gradient that was all rounding

    def restarted(self, theta: ndarray) -> "NewtonState":
        """Return a start at θ for a similar loss, which keeps the Hessian."""
        contraction = max(self.contraction, 1e-3)
        return NewtonState(theta, None, self.hessian, contraction, self.needs_qr, self.needs_matrix)

    def start_for_all_rows(self, sample: TargetDesign, design: TargetDesign) -> "NewtonState":
        """Return a start for all the rows, from the answer and the Hessian of a sample."""
        hessian = self.hessian and correct_sample_hessian(sample, design, self.hessian, self.theta)
        return NewtonState(self.theta, None, hessian, 0.02, self.needs_qr)


class _Step(NamedTuple):
    """A proposed step, and the point that it starts from."""

    start: Evaluation
    hessian: Hessian
    move: ndarray
    is_solved: bool  # whether it reaches the minimum of its quadratic model
    length: float  # with each column scaled to a root mean square of 1
    relative_length: float  # to the distance over which the rows' scores change (`_reach`)
    optimality_error: float  # at the start, in units of rounding
    is_slow: bool

    @property
    def is_fresh(self) -> bool:
        """Whether its Hessian was made at its start."""
        return self.start.hessian is not None


def run_newton(
    problem: NewtonProblem, state: NewtonState, max_steps: int = MAX_NEWTON_STEPS
) -> NewtonState:
    """Return the state whose θ is the minimiser, or raise a `ConvergenceError`."""
    design, loss, penalty = problem.design, problem.loss, problem.penalty
    state = _begin(problem, state)
    for _ in range(max_steps):
        if loss.is_likelihood and EPS * design.length(state.theta) > 1e-4:
            break  # θ has run so far that rounding hides the gradient
        state = _with_usable_hessian(problem, state)
        step = _propose_step(problem, state)
        if not step.is_solved and step.hessian.is_operator:
            state = _give_up_products(problem, state)
            continue
        if not step.is_solved and loss.dual_form():
            break  # the interior-point method will do better
        state = _count_step(problem, state, step)
        if (answer := _stopping_point(problem, state, step)) is not None:
            return state._replace(theta=answer)

        if step.is_slow and state.slow_steps >= 10 and not (loss.is_convex or loss.is_likelihood):
            refuse_endless_fall(design, loss, penalty, state.theta, step.move)
        if step.is_slow and state.slow_steps >= 3 and loss.is_likelihood:
            refuse_separation(design, loss, penalty, state.theta, step.move)

        moved = _take_step(problem, state, step)
        is_best = step.hessian.request.by_qr or not problem.has_room_for_hessian(step.hessian)
        if moved is None and step.is_fresh and is_best:
            # The best Hessian gives no step that lowers the cost, so θ is as good as it gets.
            if step.optimality_error <= 30 * ROUNDING and not _is_drifting(problem, step):
                return state
            break
        if moved is None and step.hessian.is_operator:
            state = _give_up_products(problem, state)
            continue
        needs_qr = state.needs_qr or (step.is_fresh and (moved is None or not step.is_solved))
        state = (moved or state)._replace(last_step_failed=moved is None, needs_qr=needs_qr)
    raise not_converged(loss, penalty)


def _stopping_point(problem: NewtonProblem, state: NewtonState, step: _Step) -> ndarray | None:
    """Return the answer if Newton's method can stop here, and otherwise None."""
    if step.is_solved and _ends_within_tolerance(problem, state, step):
        return state.theta + step.move
    # With ill-conditioned columns, the steps never shrink below what rounding makes them.
    is_stuck = (
        step.is_slow
        and step.optimality_error <= ROUNDING
        and state.stuck_steps > 1
        and step.is_fresh
    )
    return state.theta if is_stuck and not _is_drifting(problem, step) else None


def _is_drifting(problem: NewtonProblem, step: _Step) -> bool:
    return is_drifting(problem.design, problem.loss, problem.penalty, step.start.theta, step.move)


def _ends_within_tolerance(problem: NewtonProblem, state: NewtonState, step: _Step) -> bool:
    """Whether all the steps after this one would add up to less than the tolerance."""
    if step.hessian.is_operator:  # its steps are inexact, so only the gradient itself can tell
        return step.optimality_error <= ROUNDING * problem.tolerance / TOLERANCE
    if problem.wants_hessian and not step.is_fresh:
        return False
    remaining = step.relative_length * state.contraction / max(1 - state.contraction, 0.03)
    if remaining > problem.tolerance or step.relative_length > problem.trusted_step:
        return False
    # That forecast holds only for an undamped step, and for a curvature that has no jumps.
    # Otherwise the optimality conditions must all but hold already.
    at = step.start
    is_undamped = at.score_size <= 0.1 * at.mean_curvature * step.hessian.request.radius
    if problem.loss.is_likelihood and is_undamped:
        return step.optimality_error * EPS <= 10 * problem.trusted_step
    return step.optimality_error * EPS <= 30 * problem.tolerance


def _begin(problem: NewtonProblem, earlier: NewtonState) -> NewtonState:
    theta, point, hessian, contraction, needs_qr, needs_matrix, *_ = earlier
    if point is not None:  # a new penalty, on which the Hessian has yet to prove itself
        point = point._replace(hessian=None)
        return NewtonState(
            point.theta, point, hessian, max(contraction, 1e-2), needs_qr, needs_matrix
        )
    state = NewtonState(theta, None, hessian, contraction, needs_qr, needs_matrix)
    request = None
    if hessian is None and problem.penalty.is_smooth:
        request = _request(problem, state, theta, None)
    point = problem.design.evaluate(problem.loss, theta, request)
    if not point.is_finite:
        raise ConvergenceError(
            "the loss or its derivative is NaN or infinite where the solver starts; "
            "check the loss function, and the size of y and of any offset"
        )
    return _moved_to(problem, state, point, request)


def _with_usable_hessian(problem: NewtonProblem, state: NewtonState) -> NewtonState:
    """Renew the Hessian if its step failed, it lacks entries that matter, or it needs damping."""
    design, penalty = problem.design, problem.penalty
    at, hessian = state.point, state.hessian
    assert at is not None
    if hessian is None or state.last_step_failed or lacks_entries(design, penalty, hessian, at):
        state = _with_new_hessian(problem, state, at.theta, at.gradient)
    at, hessian = state.point, state.hessian
    assert at is not None
    if hessian is not None and needs_damping(design, penalty, hessian, at):
        state = _start_damping(problem, state, at.prediction_size or 1.0)
        state = _with_new_hessian(problem, state, at.theta, at.gradient)
    return state


def _give_up_products(problem: NewtonProblem, state: NewtonState) -> NewtonState:
    """Go on with a factored Hessian where conjugate gradients have failed, if there is room."""
    assert state.hessian is not None
    if not problem.has_room_for_hessian(state.hessian):
        raise ConvergenceError(
            f"conjugate gradients have not converged in {MOST_PRODUCTS:,} iterations, because the "
            "problem is too ill-conditioned; raise the penalty, or pass scale='zscore'"
        )
    return state._replace(needs_matrix=True, last_step_failed=True)


def _propose_step(problem: NewtonProblem, state: NewtonState) -> _Step:
    design, at, hessian = problem.design, state.point, state.hessian
    assert at is not None
    assert hessian is not None
    move, is_solved = newton_step(design, problem.penalty, hessian, at)
    length = design.length(move)
    reach = _reach(at, state.radius)
    if problem.loss.is_likelihood:
        reach = min(reach, 1)
    size = length / (reach + 0.03 * design.magnitude(at) + 1e-300)  # with room for rounding
    error = design.optimality_error(at, problem.penalty)
    is_slow = not 0 < length <= state.last_length / 2
    return _Step(at, hessian, move, is_solved, length, size, error, is_slow)


def _count_step(problem: NewtonProblem, state: NewtonState, step: _Step) -> NewtonState:
    """Forecast by how much the next step would be shorter, and count this one if it is slow."""
    ratio = step.length / state.last_length if state.last_length else 1.0
    contraction = state.contraction
    if step.is_fresh and problem.loss.is_convex and ratio < 0.5:
        contraction = min(2 * step.relative_length, 1.0)  # Newton's method squares the error
    elif ratio or step.is_fresh:
        contraction = ratio or 1.0
    return state._replace(
        contraction=contraction,
        slow_steps=state.slow_steps + step.is_slow,
        stuck_steps=state.stuck_steps + (step.is_slow and step.optimality_error <= ROUNDING),
    )


def _take_step(problem: NewtonProblem, state: NewtonState, step: _Step) -> NewtonState | None:
    """Return the state after the step or a part of it, or None if no part lowers the cost."""
    end, gradient = state.theta + step.move, step.start.gradient
    is_rounding = step.optimality_error <= ROUNDING
    if is_rounding and problem.loss.is_likelihood and step.length < 0.1:
        # The cost is too blurred to judge by, but rows of little weight may still need this step.
        return _with_new_hessian(problem, state, end, gradient)._replace(last_length=step.length)

    request = None
    if is_rounding or step.hessian.is_operator or _should_renew(problem, state, step):
        request = _request(problem, state, end, gradient)
    found = _line_search(problem, step, _reach(step.start, state.radius), request)
    if found is None:
        return None
    point, share = found
    state = _adjust_damping(problem, state, step, share)
    if share < 1:
        state = _with_new_hessian(problem, state, point.theta, point.gradient)
        return state._replace(last_length=math.inf)
    return _moved_to(problem, state, point, request)._replace(last_length=step.length)


def _should_renew(problem: NewtonProblem, state: NewtonState, step: _Step) -> bool:
    """Whether the pass at the end of this step should make a Hessian too."""
    contraction = state.contraction
    goal = problem.trusted_step / 2 if problem.wants_hessian else TOLERANCE / max(contraction, EPS)
    if step.relative_length * contraction > goal:
        return is_worth_renewing(
            problem.design, step.hessian, step.relative_length, contraction, goal
        )
    # The next step should be the last. If the steps are not shrinking, though, they are short only
    # because the Hessian overstates the curvature, as a damped one does.
    return problem.wants_hessian or contraction > 0.5


def _line_search(
    problem: NewtonProblem, step: _Step, reach: float, request: HessianRequest | None
) -> tuple[Evaluation, float] | None:
    """Backtrack until Armijo's rule holds. Return that point, and the share of the step to it.

    The trial of the whole step makes the requested Hessian. A step from an old Hessian is never
    shortened, since a new Hessian is the better remedy.
    """
    design, loss, penalty = problem.design, problem.loss, problem.penalty
    start = step.start
    theta = start.theta
    move = (theta + step.move) - theta  # as rounding will leave it
    length = design.length(move)
    is_short = loss.is_convex and length < 0.1 * reach  # so that gradients alone can judge it
    if start.value is None and not is_short:
        start = design.evaluate(loss, theta)
    promise = min(start.gradient @ move + penalty.change(theta, theta + move), 0)
    share = 1.0
    if length > (longest := 1e3 * (start.prediction_size + (reach or 1))):
        share = min(1.0, longest / (largest_move(design, move) or longest))
    # A user's formula may cancel, as √(1 + r²) − 1 does, and so lose many digits of its value.
    value_error = 1e-6 if not loss.is_convex and length < 1e-3 * reach else 0.0

    for _ in range(_MAX_TRIALS):
        end = theta + share * move
        if is_short and share == 1 and request is None:
            gradient = design.gradient(loss, end)
            trial = start.moved(end, gradient)
        else:
            trial = design.evaluate(loss, end, request if share == 1 else None)
        change = _cost_change(penalty, start, trial, value_error) if trial.is_finite else math.inf
        if change <= _SUFFICIENT_DECREASE * share * promise:
            return trial, share
        if not step.is_fresh or share * length <= EPS * design.length(theta):
            return None
        # Try the lowest point of the parabola through what is known, within safe bounds.
        share *= min(max(-promise * share / (2 * (change - promise * share)), 0.1), 0.5)
    return None


def _cost_change(
    penalty: PenaltyWeights, start: Evaluation, end: Evaluation, value_error: float
) -> float:
    """Return the change in the cost. Where rounding hides it, take it from the two gradients."""
    in_penalty = penalty.change(start.theta, end.theta)
    if start.value is not None and end.value is not None:
        measured = end.value - start.value + in_penalty
        if abs(measured) > start.value_rounding + value_error * abs(start.value):
            return measured
    return (start.gradient + end.gradient) @ (end.theta - start.theta) / 2 + in_penalty


def _reach(at: Evaluation, radius: float) -> float:
    """Return how far the predictions must move for the scores to change by their own size."""
    curvature = at.mean_curvature + at.score_size / radius
    return at.score_size / curvature if curvature > 1e-30 * at.score_size else 0.0


def _adjust_damping(
    problem: NewtonProblem, state: NewtonState, step: _Step, share: float
) -> NewtonState:
    """Damp the Hessian more after a step that was cut short, and less after a whole one."""
    if state.reweighting:
        return state._replace(reweighting=min(state.reweighting / (share if share < 1 else 5), 1.0))
    state = state._replace(radius=10 * state.radius)
    if share < 0.1:
        radius = float(share) * (largest_move(problem.design, step.move) or math.inf)
        return _start_damping(problem, state, radius)
    return state


def _start_damping(problem: NewtonProblem, state: NewtonState, radius: float) -> NewtonState:
    if problem.suits_reweighting:
        return state._replace(reweighting=1.0)
    return state._replace(radius=radius)


def _request(
    problem: NewtonProblem, state: NewtonState, theta: ndarray, gradient: ndarray | None
) -> HessianRequest:
    design, penalty, hessian = problem.design, problem.penalty, state.hessian
    damping = state.radius, state.reweighting
    by_qr = state.needs_qr or (hessian is not None and hessian.is_ill_conditioned)
    if not state.needs_matrix:
        budget = product_budget(design, penalty)
        # Products may still beat QR, and once they have taken its place they keep it.
        if not budget and (by_qr or (hessian is not None and hessian.is_operator)):
            budget = product_budget(design, penalty, by_qr=True)
        if budget:
            return HessianRequest(np.arange(len(theta)), False, *damping, penalty.l2, budget)
    return HessianRequest(wanted_entries(design, penalty, theta, gradient), by_qr, *damping)


def _with_new_hessian(
    problem: NewtonProblem, state: NewtonState, theta: ndarray, gradient: ndarray
) -> NewtonState:
    """Move to θ and make a Hessian there. `gradient` is one from nearby, to choose its entries."""
    request = _request(problem, state, theta, gradient)
    return _moved_to(problem, state, problem.design.evaluate(problem.loss, theta, request), request)


def _moved_to(
    problem: NewtonProblem, state: NewtonState, point: Evaluation, request: HessianRequest | None
) -> NewtonState:
    hessian = state.hessian
    if request is not None and point.hessian is not None:
        hessian = Hessian.of(problem.design, request, point.hessian, point.mean_curvature)
    return state._replace(theta=point.theta, point=point, hessian=hessian)
