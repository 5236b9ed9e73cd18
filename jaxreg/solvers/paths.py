"""The minimisers along a grid of λ, each started from the one before."""

import math

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.design.design import Design
from jaxreg.design.evaluation import evaluate
from jaxreg.design.statistics import Summary
from jaxreg.errors import InputError
from jaxreg.solvers.choose import Problem, Solver, solve_problem
from jaxreg.solvers.lasso import Squares

LARGEST_PATH = 125_000_000  # numbers in a path, or in a table of its scores: 1 GB

_ROWS_PER_TERM = 5  # with fewer, an unpenalised fit's residuals understate the noise
_UNEQUAL = 30  # columns whose spreads differ by more lengthen the automatic grid
_LOOK_AHEAD = 16  # values of λ that a lasso tries to reach with no change of signs, at least


def blank_path(design: Design, lambdas: ndarray) -> ndarray:
    """Room for the design's θ at each λ, filled with NaN."""
    shape = len(lambdas), design.inputs, design.width - design.inputs
    if math.prod(shape) > LARGEST_PATH:
        raise InputError(
            f"{shape[0]:,} values of λ with {shape[1] * shape[2]:,} coefficients each are too "
            f"many; the limit is {LARGEST_PATH:,} numbers in all"
        )
    return np.full(shape, np.nan)


class PathSolver:
    """Solves a problem for any values of λ that multiply its penalty. It holds one Huber δ."""

    def __init__(self, problem: Problem, summary: Summary | None = None) -> None:
        self.problem, self.squares = problem, Squares(problem.design, summary)
        self._solver = Solver(problem, self.squares)
        if problem.loss.lacks_scale:
            self._hold_scale()
        self.loss = self._solver.loss
        self._null, self._top = None, math.inf
        if problem.penalty.l1.any():
            self._null = self._solver.solve(math.inf)
            self._top = self._least_prohibitive()

    def grid(self, count: int) -> ndarray:
        """Falling values of λ over the range where it matters."""
        design = self.problem.design
        if self._null is None:
            top, bottom = self._ridge_ends()
        else:
            if not self.loss.is_smooth:
                self._lower_top()
            top, bottom = (
                self._top,
                self._top * (1e-2 if design.rows.n_obs < design.inputs else 1e-3),
            )
            bottom /= self._disparity()
        return np.geomspace(top or 1.0, bottom or 1e-3, count)

    def solve(self, lambdas: ndarray) -> ndarray:
        """The design's θ, (λ, inputs, targets)."""
        thetas = blank_path(self.problem.design, lambdas)
        self.fill(lambdas, thetas)
        return thetas

    def fill(self, lambdas: ndarray, thetas: ndarray) -> None:
        """Solve into `thetas` from the largest λ down, so that an error leaves those before it."""
        (design, loss, penalty, _), order = self.problem, np.argsort(-lambdas, kind="stable")
        is_ridge = loss.is_quadratic and penalty.is_smooth
        is_known = np.zeros(len(lambdas), bool)
        if is_ridge and penalty.l2.any():
            is_known = ridge_path(self.squares, penalty.l2, lambdas, thetas)
        elif loss.is_quadratic and not is_ridge and self.squares.is_easy:
            is_known = self._at_once(lambdas, order, thetas)
        for place, at in enumerate(order):
            lam = float(lambdas[at])
            if is_known[at]:
                continue
            if self._null is not None and lam >= self._top and lam:
                thetas[at] = self._null
            elif is_ridge or (loss.is_quadratic and not lam):
                thetas[at] = self._solve_alone(lam)
            elif not lam and penalty.penalised.any():
                thetas[at] = self._unpenalised().solve(1.0)
            else:
                thetas[at] = self._solver.solve(lam)
                if loss.is_quadratic and not penalty.l2.any() and thetas.shape[2] == 1:
                    later = order[place + 1 : place + max(_LOOK_AHEAD, 2048 // design.inputs)]
                    later = later[lambdas[later] > 0]
                    found = self._solver.parts[0].ahead(penalty, lam, lambdas[later])
                    thetas[later[: len(found)], :, 0], is_known[later[: len(found)]] = found, True

    def _at_once(self, lambdas: ndarray, order: ndarray, thetas: ndarray) -> ndarray:
        parts, penalty = self._solver.parts, self.problem.penalty
        is_known = (lambdas > 0) & (lambdas < self._top)
        inside = order[is_known[order]]
        for target, part in enumerate(parts if len(inside) else ()):
            thetas[inside, :, target], is_found = part.at_once(penalty, lambdas[inside])
            is_known[inside] &= is_found
        return is_known

    def _solve_alone(self, lam: float) -> ndarray:
        design, _, penalty, _ = self.problem
        found = solve_problem(
            self.problem._replace(penalty=penalty.times(lam)), self.squares.summary
        )
        if found.covariance_factor is not None:
            return found.covariance_factor.theta
        if found.shifted is not None:
            level = (found.shifted.level - design.shift[design.inputs :]).hi
        else:
            level = (
                found.b
                - design.shift[design.inputs :]
                + design.shift[design.lead : design.inputs] @ found.w
            )
        return np.vstack([level[None][: design.lead], found.w])

    def _unpenalised(self) -> Solver:
        """A solver for λ = 0, which calls for other coordinates, with the same losses."""
        other = Solver(self.problem._replace(penalty=self.problem.penalty.times(0)), self.squares)
        for part, own in zip(other.parts, self._solver.parts, strict=True):
            if self.problem.loss.lacks_scale:
                part.set_loss(own.loss)
        return other

    def _hold_scale(self) -> None:
        """Take δ from the fit with no penalty or, if rows are few, the one with no coefficients."""
        design = self.problem.design
        if design.rows.n_obs < _ROWS_PER_TERM * design.inputs:
            self._solver.solve(math.inf)
            return
        other = self._unpenalised()
        other.solve(1.0)
        for part, estimated in zip(self._solver.parts, other.parts, strict=True):
            part.set_loss(estimated.loss)

    def _least_prohibitive(self) -> float:
        """The least λ that holds every penalised entry at zero, given the gradient there."""
        penalty, parts = self._solver.penalty, self._solver.parts
        held = penalty.l1 > 0
        pulls = [
            penalty._replace(l1=0).excess(part.gradient)[held] / penalty.l1[held] for part in parts
        ]
        return max(float(np.max(pulls)), 0.0)

    def _disparity(self) -> float:
        """How much smaller a λ the column of least spread needs to enter, if that is much."""
        l1 = self.problem.penalty.l1
        varies = (l1 > 0) & (self.squares.spread > self.squares.total * self.squares.noise**2)
        sizes = np.sqrt(self.squares.spread[varies]) / l1[varies]
        ratio = float(sizes.max() / sizes.min()) if len(sizes) else 1.0
        return ratio if ratio > _UNEQUAL else 1.0

    def _lower_top(self) -> None:
        """Tied rows at a kink have many gradients, and the first found may overstate that λ."""
        first, held = self._top, self.problem.penalty.l1 > 0
        for _ in range(40):
            if self._top <= 1e-6 * first or self._solver.solve(0.97 * self._top)[held].any():
                return
            self._top = min(self._least_prohibitive(), 0.97 * self._top)

    def _ridge_ends(self) -> tuple[float, float]:
        """From a λ that dwarfs the loss's curvature to one that every column's curvature dwarfs."""
        squares, (_, loss, penalty, _) = self.squares, self.problem
        bend = 1.0
        if not loss.is_quadratic:
            part = self._solver.parts[0]
            if loss.is_smooth:  # at the fit with no coefficients, however the rows are held
                self._solver.solve(math.inf)
                bend = evaluate(part.table, part.newton.loss, part.theta).bend / part.table.classes
            if not loss.is_smooth or not bend:
                bend = 1 / (float(np.mean(abs(part.table.sample(4096).rows.y))) or 1.0)
        variances = (
            squares.spread[penalty.penalised] / squares.total / penalty.l2[penalty.penalised]
        )
        variances = bend * variances[variances > 0]
        return (100 * variances.sum(), 1e-4 * variances.min()) if len(variances) else (0.0, 0.0)


# Ridge at many values of λ, from one eigendecomposition.


_LARGEST_CONDITION = 1e7  # of the Hessian; cross-products then leave nine digits at the least
_CELLS = 2**21  # coefficients that are worked on at once


def ridge_path(squares: Squares, l2: ndarray, lambdas: ndarray, thetas: ndarray) -> ndarray:
    """Fill `thetas` (λ, inputs, targets) for the penalties λ·l2. Say for which λ it is accurate."""
    p, held = len(l2), l2 > 0
    unit, free = np.sqrt(l2[held]), ~held
    if squares.summary is None:
        A, T = squares.columns, squares.exact[:, p:] / math.sqrt(squares.total)
        products = A[free] @ A.T, A[free] @ T
    else:
        gram, cross = (each / squares.total for each in squares.summary[:2])
        products = gram[free], cross[free]

    # The unpenalised columns are regressed out of the others, and out of the targets.
    own = products[0][:, free]
    scale = np.sqrt(np.where(own.diagonal() > 0, own.diagonal(), 1))
    if len(own) and not np.linalg.cond(own / scale / scale[:, None]) < 1e4:
        return np.zeros(len(lambdas), bool)
    mix, level = np.linalg.solve(own, products[0][:, held]), np.linalg.solve(own, products[1])
    if squares.summary is None:
        X, right = (A[held] - mix.T @ A[free]) / unit[:, None], T - A[free].T @ level
        matrix = X.T @ X
        # The rows' kernel is singular along the free columns, where `right` has nothing.
        along = np.linalg.qr(A[free].T)[0]
        matrix += along @ along.T * (matrix.trace() / len(matrix))
    else:
        matrix = (gram[np.ix_(held, held)] - products[0][:, held].T @ mix) / unit / unit[:, None]
        right = (cross[held] - mix.T @ products[1]) / unit[:, None]

    values, V = np.linalg.eigh(matrix)
    k, size = right.shape[1], max(_CELLS // thetas[0].size, 1)
    for at in range(0, len(lambdas), size):
        own = lambdas[at : at + size]
        ridge, targets = np.repeat(own, k), np.tile(right, len(own))
        divisor = np.maximum(values[:, None] + ridge, EPS * values[-1] + 1e-300)
        found = np.zeros(targets.shape)
        for _ in range(3):  # refinement gives the small columns their digits back
            found += V @ (V.T @ (targets - matrix @ found - ridge * found) / divisor)
        w = (found if squares.summary else X @ found) / unit[:, None]

        theta = np.empty((p, len(ridge)))
        theta[held], theta[free] = w, np.tile(level, len(own)) - mix @ w
        thetas[at : at + size] = theta.reshape(p, len(own), k).transpose(1, 0, 2)
    return ((values[0] + lambdas) * _LARGEST_CONDITION > values[-1]) & (lambdas > 0)
