"""The limit of a fit under separation, where the likelihood rises for ever but stays bounded.

The separated rows are set aside, and the others are fitted as usual. That answer then goes so far
along the separating direction, which changes none of the others, that the rest is rounding.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk, Products
from jaxreg.design.basis import Basis, newton_basis
from jaxreg.design.design import Design
from jaxreg.design.evaluation import IMPOSSIBLE, TargetDesign
from jaxreg.design.penalty import penalty_weights
from jaxreg.errors import ConvergenceError, NoMinimum, listed
from jaxreg.linalg.factors import pivoted_qr
from jaxreg.model.family import Family
from jaxreg.model.losses import Loss
from jaxreg.solvers.likelihood import FamilyStatistics, family_statistics
from jaxreg.solvers.problem import CovarianceFactor, Problem, Separation
from jaxreg.solvers.separation import REMEDY, HeldRows, Separated, growth_rates, is_possible
from jaxreg.solvers.target import TargetSolver

# A row that falls more slowly along a direction waits for the next, which may suit it better.
_CLEAR = 1e-3
_NEGLIGIBLE = 1e-9  # of a direction's largest entry, with each in units of its column
_SHORT_LISTS = 1, 2, 3, 5, 8  # of columns, which are tried for a complete separation of their own
_MOST_ROUNDS = 100


class _Ray(NamedTuple):
    """A separating direction, as a θ of the design whose rows it was found on."""

    design: Design
    loss: Family
    targets: slice
    direction: ndarray  # (parameters, classes)

    def rates(self, chunk: Chunk) -> ndarray:
        """Return each row's growth rate where it is separated, and zero elsewhere."""
        moves = self.design.block(chunk).matvec(self.direction)
        rates = self.loss.growth_rate(moves, chunk.y[:, self.targets])
        return np.where(rates < -_CLEAR, rates, 0)

    def is_separated(self, chunk: Chunk) -> ndarray:
        return self.rates(chunk)[:, 0] < 0

    def follow(self, theta: ndarray) -> ndarray:
        """Return θ moved just so far along the direction that its rows are fitted to rounding."""

        def distance(chunk: Chunk) -> float:
            predictions = self.design.block(chunk).matvec(theta)
            if chunk.offset is not None:
                predictions += chunk.offset[:, self.targets]
            margins = -self.loss.growth_rate(predictions, chunk.y[:, self.targets])
            to_go = self.loss.certain_prediction - margins
            rates = self.rates(chunk)
            return float((to_go[rates < 0] / -rates[rates < 0]).max(initial=0))

        length = self.design.dataset.reduce(distance, max, Products(1, theta.shape[1]))
        return theta + length * self.direction

    def follow_to_zero(self, theta: ndarray, positive: ndarray) -> ndarray:
        """Return θ moved on until none of these entries that the direction raises is negative."""
        rises = positive[:, None] & (self.direction > 0)
        length = (-theta[rises] / self.direction[rises]).max(initial=0)
        theta = theta + length * self.direction
        return np.where(rises, np.maximum(theta, 0), theta)


class LimitSolver:
    """Solves for one target, or for all the classes of softmax, and sets separated rows aside.

    `basis` and `solver` are those of the rows that remain.
    """

    def __init__(self, problem: Problem, basis: Basis, targets: slice, wants_hessian: bool) -> None:
        loss = problem.loss
        self._wants_hessian = wants_hessian
        self._in_design = problem.penalty  # and not in the basis
        self._whole = self.basis = basis
        self._loss = loss
        self._targets = targets
        self._rays: list[_Ray] = []
        self.solver = TargetSolver(TargetDesign.of(basis, loss, targets), loss, wants_hessian)
        self._penalty = basis.penalty.repeated(targets.stop - targets.start)

    def solve(self, lam: float) -> ndarray:
        """Return the design's θ for λ times the penalty, as (parameters, classes)."""
        for _ in range(_MOST_ROUNDS):
            try:
                if len(self.solver.theta):
                    self.solver.solve(self._penalty.times(lam / self._share))
            except Separated as found:
                self._set_aside(found)
            else:
                return self._limit()
        raise NoMinimum(f"separation: the columns predict many rows perfectly, {REMEDY}")

    def gradient(self) -> ndarray:
        """Return the gradient of the mean loss of all the rows, at the last answer."""
        return self._share * self.solver.gradient()

    def hold_scale(self, loss: Loss) -> None:
        """Go on with this loss, whose scale has been estimated."""
        self._loss = loss
        self.solver.restart(loss, self.solver.theta)

    def statistics(self, has_errors: bool) -> FamilyStatistics:
        """Return the family's statistics at the last answer. Separated rows add nothing to them."""
        solver = self.solver
        assert isinstance(solver.loss, Family)
        return family_statistics(solver.target_design, solver.loss, solver.state, has_errors)

    def covariance_factor(self, inverse_factor: ndarray) -> CovarianceFactor:
        """Return that of the remaining rows, given the factor in the basis's coordinates."""
        basis = self.basis
        shift = basis.design.shift[: basis.design.n_params]
        B, theta = map(basis.theta, (inverse_factor, self.solver.theta[:, None]))
        return CovarianceFactor(B, theta, shift, 0 * shift, basis.dependence, None)

    @property
    def is_separated(self) -> bool:
        return bool(self._rays)

    def count_separated(self) -> int:
        """Count the rows that are predicted perfectly."""
        design = self.solver.target_design
        if design.n_classes == 1:
            return self._whole.design.dataset.n_obs - design.dataset.n_obs
        return design.reduce(lambda c: (is_possible(design, c).sum(axis=1) == 1).sum(), np.add)

    def infinite_terms(self) -> ndarray:
        """Mask the user's coefficients that have no finite estimate, (parameters, classes)."""
        design = self._whole.design
        is_infinite = np.zeros(design.n_params, bool)
        for ray in self._rays:
            shift, w = design.shift[: design.n_params], design.term_part(ray.direction)
            b = ray.direction[0] - shift @ ray.direction
            is_moved = abs(b) > 100 * _NEGLIGIBLE * (abs(shift) @ abs(ray.direction) + 1)
            is_infinite |= design.join(is_moved, w).any(axis=1)
        if self.basis.dependence is not None:
            # What only the separated rows determined is free to run off as well.
            was_known = np.ones(design.n_params, bool)
            if self._whole.dependence is not None:
                was_known = self._whole.dependence.identified(design.n_params, design.has_intercept)
            is_known = self.basis.dependence.identified(design.n_params, design.has_intercept)
            is_infinite |= was_known & ~is_known
        return np.tile(is_infinite[:, None], self.solver.target_design.n_classes)

    @property
    def _share(self) -> float:
        """The remaining rows' share of the weight. The loss is still a mean over all the rows."""
        return self.basis.design.dataset.total_weight / self._whole.design.dataset.total_weight

    def _limit(self) -> ndarray:
        theta = self.basis.theta(self.solver.theta.reshape(-1, self.solver.target_design.n_classes))
        for ray in reversed(self._rays):  # a later direction may move an earlier one's rows back
            theta = ray.follow(theta)
            if self._whole.penalty.positive.any():
                theta = ray.follow_to_zero(theta, self._whole.penalty.positive)
        return theta

    def _set_aside(self, found: Separated) -> None:
        """Start again without the separated rows, or under softmax their separated classes."""
        design, before = self.basis.design, self.solver.target_design
        direction = self.basis.theta(found.direction.reshape(-1, before.n_classes))
        if self._loss.is_joint and self._penalty.is_smooth:
            direction = direction - direction.mean(axis=1, keepdims=True)
        sizes = abs(direction) * np.sqrt(design.moments().squares[: design.n_params, None])
        direction = np.where(sizes > _NEGLIGIBLE * sizes.max(), direction, 0)
        assert isinstance(self._loss, Family)
        ray = _Ray(design, self._loss, self._targets, direction)
        self._rays.append(ray)
        if found.is_complete:
            raise self._complete_separation()

        # A coefficient that runs off upwards is no longer bound to be positive.
        if self._penalty.positive.any():
            is_bound = self._penalty.positive & (direction.ravel() <= 0)
            self._in_design = self._penalty = self._penalty._replace(positive=is_bound)
        if self._loss.is_joint:
            is_free = self._penalty.free & ~self._penalty.penalised
            after = _without_classes(before, self._loss, found, is_free)
        else:
            remaining = design.on(design.dataset.without(ray.is_separated))
            if design.has_statistics:
                remaining.statistics()
            self.basis = newton_basis(remaining, self._in_design, may_pin=True)
            self._penalty = self.basis.penalty
            after = TargetDesign.of(self.basis, self._loss, self._targets)
        self.solver = TargetSolver(after, self._loss, self._wants_hessian)

    def _complete_separation(self) -> NoMinimum:
        """Return the error that names the columns: only a few, if those few are enough."""
        design = self._whole.design
        squares = design.moments().centred_squares(design.dataset.total_weight)[: design.n_params]
        spreads = np.sqrt(squares.clip(0))
        effects = sum(abs(ray.direction).max(axis=1) for ray in self._rays) * spreads
        effects = design.term_part(effects)
        order = np.argsort(-effects, kind="stable")[: np.count_nonzero(effects)]
        if design.dataset.is_in_memory:
            short_lists = (order[:count] for count in _SHORT_LISTS if count < len(order))
            order = next(filter(self._separates_alone, short_lists), order)
        if not len(order):
            return NoMinimum("y is at the end of its range in every row, so the fit has no minimum")
        names = design.dataset.schema.names
        columns = f"column{'s' * (len(order) > 1)} {listed([names[at] for at in order])}"
        return NoMinimum(
            f"complete separation: y is predicted perfectly by the {columns}, {REMEDY}"
        )

    def _separates_alone(self, terms: ndarray) -> bool:
        design = self._whole.design
        no_penalty = penalty_weights(design, None)
        whole = TargetDesign.of(Basis(design, no_penalty), self._loss, self._targets)
        is_used = np.ones(design.n_params, bool)
        design.term_part(is_used)[:] = np.isin(np.arange(design.dataset.schema.n_terms), terms)
        entries = np.flatnonzero(is_used.repeat(whole.n_classes))
        solver = TargetSolver(whole.with_columns(entries), self._loss)
        try:
            solver.solve(no_penalty.repeated(whole.n_classes).take(entries))
        except ConvergenceError as error:
            return isinstance(error, Separated) and error.is_complete
        return False


def _without_classes(
    design: TargetDesign, loss: Loss, found: Separated, is_free: ndarray
) -> TargetDesign:
    """Rule out each row's separated classes, and pin the entries of θ that this leaves open."""

    def read(chunk: Chunk) -> Chunk:
        terms = design.read(chunk) if design.read else chunk
        prepared = design.beside_ones(terms)
        is_separated = growth_rates(design, loss, prepared, found.direction) < -_CLEAR
        offset = 0.0 if terms.offset is None else terms.offset
        return terms._replace(offset=np.where(is_separated, IMPOSSIBLE, offset))

    masked = replace(design, read=read)
    held = HeldRows(masked, lambda chunk: np.ones(chunk.y.shape, bool), is_free)
    is_pinned = is_free & (design.column_rms == 0)
    _, order = pivoted_qr(held.null_space.T)
    is_pinned[held.entries[order[: held.null_space.shape[1]]]] = True
    return replace(masked, pinned=is_pinned)


def describe_separation(solvers: list[LimitSolver]) -> Separation | None:
    if not any(each.is_separated for each in solvers):
        return None
    counts = np.array([each.count_separated() for each in solvers])
    return Separation(counts, np.hstack([each.infinite_terms() for each in solvers]))
