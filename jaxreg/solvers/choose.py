"""The default solver for any loss and penalty, at one λ or along a path."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.design.design import LARGEST_FACTOR, Design
from jaxreg.design.statistics import Summary
from jaxreg.errors import InputError
from jaxreg.linalg.factors import invert_upper, norms, qr_factor
from jaxreg.model.losses import Loss
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.parallel import many_passes
from jaxreg.solvers.coordinates import choose_coordinates
from jaxreg.solvers.iterative import Iterative, likelihood
from jaxreg.solvers.lasso import Lasso, Squares
from jaxreg.solvers.least_squares import shifted_model, solve_direct
from jaxreg.solvers.problem import CovarianceFactor, Estimate


class Problem(NamedTuple):
    """Minimise the weighted mean loss plus the penalty, for each target."""

    design: Design
    loss: Loss
    penalty: PenaltyWeights  # of each of the design's inputs
    unit: ndarray | None  # of the terms, for the smallest norm


def solve_problem(problem: Problem, summary: Summary | None = None) -> Estimate:
    """The minimiser: directly where the cost is quadratic, and otherwise by a `Solver`."""
    design, loss, penalty, unit = problem
    if loss.is_quadratic and penalty.is_smooth:
        ridge = penalty.l2[design.lead :]
        if not ridge.any():
            return solve_direct(design, 0.0, unit, summary)
        if ridge.all():
            lam = float(ridge.max())
            unit = None if ridge.min() == lam else np.sqrt(ridge / lam)
            return solve_direct(design, lam, unit, summary)
    return Solver(problem, Squares(design, summary)).estimate()


def centre_classes(problem: Problem, theta: ndarray, is_shifted: bool = True) -> ndarray:
    """Adding to every class alike changes no probability. Take the smallest coefficients."""
    design, _, penalty, _ = problem
    common = np.where(penalty.positive, theta.min(axis=1), theta.mean(axis=1))
    theta = theta - (common * (~penalty.penalised | penalty.free))[:, None]
    if is_shifted:  # it is b that is to sum to zero
        theta[: design.lead] -= design.coefficients(theta)[1].mean()
    return theta


class Solver:
    """Solves with λ times the problem's penalty, each time from the last answer."""

    def __init__(self, problem: Problem, squares: Squares) -> None:
        design, loss, penalty, unit = self.problem = problem
        self.squares, k = squares, design.width - design.inputs
        if loss.is_joint and min(design.inputs, design.rows.n_obs) * k > LARGEST_FACTOR:
            raise InputError(
                f"{k:,} classes of {design.inputs:,} coefficients each are too many; "
                f"the limit is {LARGEST_FACTOR:,} in all"
            )
        self.parts: list[Any]
        if loss.is_quadratic:
            self.coordinates, self.penalty = None, penalty
            self.parts = [Lasso(self.squares, target) for target in range(k)]
            return
        if loss.is_joint:  # adding to every class alike meets the constraint, where that is free
            penalty = penalty._replace(positive=penalty.positive & penalty.penalised)
        self.coordinates = coordinates = choose_coordinates(self.squares, penalty, unit)
        size = k if loss.is_joint else 1
        self.penalty = PenaltyWeights(*(np.repeat(each, size) for each in coordinates.penalty))
        self.parts = [
            Iterative(coordinates.table(loss, slice(at, at + size)), loss)
            for at in range(0, k, size)
        ]

    @property
    def loss(self) -> Loss:
        """With the scale that was estimated, one for each target."""
        loss: Any = self.problem.loss
        if not loss.lacks_scale:
            return loss
        deltas = [part.loss.delta for part in self.parts]
        return replace(loss, delta=deltas[0] if len(deltas) == 1 else np.array(deltas))

    def solve(self, lam: float) -> ndarray:
        """The design's θ, (inputs, targets)."""
        penalty, loss = self.penalty.times(lam), self.problem.loss
        if self.coordinates is None:
            return np.column_stack([part.solve(penalty) for part in self.parts])
        k = self.parts[0].table.classes
        rows = self.problem.design.rows
        with many_passes(len(rows.blocks), len(penalty.l1)):
            found = [part.solve(penalty) if len(part.theta) else part.theta for part in self.parts]
        phi = np.hstack([each.reshape(-1, k) for each in found])
        theta = self.coordinates.theta(phi)
        return centre_classes(self.problem, theta) if loss.is_joint else theta

    def estimate(self) -> Estimate:
        """The answer at λ = 1, with its statistics."""
        (design, loss, penalty, _), squares, p = (
            self.problem,
            self.squares,
            self.problem.design.inputs,
        )
        has_errors = loss.is_likelihood and design.width == p + 1 and penalty.is_zero
        if has_errors:
            self.parts[0].newton.wants_hessian = True
        theta = self.solve(1.0)

        signal = norms(squares.lengths[design.lead : p, None] * theta[design.lead :])
        spread = np.sqrt(squares.tss) if loss.is_quadratic else signal
        shifted = None
        if signal.all() or design.rows.terms.is_centred:
            shifted = shifted_model(design, theta, squares.lengths[:p], spread)
        rss = squares.rss(theta) if loss.is_quadratic else np.full(theta.shape[1], np.nan)
        rank = self.coordinates and self.coordinates.rank
        found = Estimate(*design.coefficients(theta), rank, rss, squares.tss, shifted=shifted)
        if loss.is_likelihood:
            found = found._replace(likelihood=likelihood([part.newton for part in self.parts]))
        return found._replace(
            covariance_factor=self._covariance_factor(theta) if has_errors else None, loss=self.loss
        )

    def _covariance_factor(self, theta: ndarray) -> CovarianceFactor:
        """The inverse of Fisher's information takes the place of (XᵀWX)⁻¹."""
        assert self.coordinates is not None
        design, root = self.problem.design, self.parts[0].newton.hessian_root()
        B = invert_upper(qr_factor(root.T)) / math.sqrt(self.squares.total)
        shift, dependence = design.shift[: design.inputs], self.coordinates.dependence
        return CovarianceFactor(
            self.coordinates.theta(B), theta, shift, 0 * shift, dependence, None
        )
