"""Quantile and Huber fits by the interior-point method, on the few rows and columns that matter.

After Portnoy and Koenker: a rough fit tells on which side of the optimum most rows lie. The rows
of each side then act as one, and a pass confirms that none has changed sides.
"""

from dataclasses import replace

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk, as_index
from jaxreg.design.evaluation import TargetDesign
from jaxreg.linalg.factors import gram_root
from jaxreg.model.losses import DualForm, Loss
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.solvers.active_set import violators, working_set
from jaxreg.solvers.interior import solve_interior_point

_MAX_REPAIRS = 8  # rounds of putting rows back, before a larger sample is tried


def solve_piecewise(
    design: TargetDesign, loss: Loss, penalty: PenaltyWeights, start: ndarray
) -> tuple[ndarray, ndarray]:
    """Return the minimiser for a loss that has a `dual_form`, and the gradient that proves it."""
    solver = _PiecewiseSolver(design, loss, penalty, start)
    solver.solve()
    return solver.theta, solver.gradient


class _PiecewiseSolver:
    def __init__(
        self, design: TargetDesign, loss: Loss, penalty: PenaltyWeights, start: ndarray
    ) -> None:
        dual_form = loss.dual_form()
        assert dual_form is not None
        self._dual_form = dual_form
        self._design = replace(design, multiplies_only=False)
        self._penalty = penalty
        self.theta = start
        self.gradient = np.zeros(len(start))

    def solve(self) -> None:
        n = self._design.dataset.n_obs
        size = max(int((len(self.theta) * n) ** (2 / 3) / 2), 1000)
        while 3 * size < n:
            if self._solve_near_rows(self._guess_sides(size), size):
                return
            size *= 2
        self._solve_rows(*_as_arrays(self._design.whole()))

    def _guess_sides(self, size: int) -> ndarray:
        """Fit a sample. Return ±1 for each row clearly off that fit, and 0 for about 2·size."""
        design = self._design
        sample = design.sample(size).whole()
        self._solve_rows(*_as_arrays(sample))
        # The fit is least certain at rows of high leverage.
        gram = sample.X.gram(sample.weights_or_ones()[:, None])
        inverse_factor = np.linalg.inv(gram_root(gram)[0]).T

        def distance(chunk: Chunk) -> ndarray:
            whitened = chunk.X.matvec(inverse_factor)
            return self._beyond_kink(chunk) / (np.sqrt(np.vecdot(whitened, whitened)) + 1e-100)

        band = np.quantile(abs(distance(sample)), min(2 * size / design.dataset.n_obs, 1))
        sides = np.zeros(len(design.dataset.in_memory().y), np.int8)

        def mark(chunk: Chunk) -> None:
            far = distance(chunk)
            sides[as_index(chunk.numbers)] = np.sign(far) * (abs(far) > band)

        design.reduce(mark, lambda *_: None)
        return sides

    def _solve_near_rows(self, sides: ndarray, size: int) -> bool:
        """Solve with each side as one row, and put back any row that proves to be on the other.

        Return whether that has reached the optimum.
        """

        def put_back(chunk: Chunk) -> int:
            index = as_index(chunk.numbers)
            side = sides[index]
            is_wrong = (side != 0) & (side * self._beyond_kink(chunk, side) < 0)
            sides[index] = side * ~is_wrong
            return int(is_wrong.sum())

        for _ in range(_MAX_REPAIRS):
            self._solve_rows(*self._gather(sides))
            wrong = self._design.reduce(put_back, np.add)
            if not wrong or wrong > size:
                return not wrong
        return False

    def _gather(self, sides: ndarray) -> tuple[ndarray, ndarray, ndarray]:
        """Return the rows of neither side and the mean row of each, as `_as_arrays` would."""

        def visit(chunk: Chunk) -> tuple[list[ndarray], ndarray]:
            side = sides[as_index(chunk.numbers)]
            weights = chunk.weights_or_ones()
            near = np.flatnonzero(side == 0)
            rows = np.hstack([weights[near, None], chunk.X.dense()[near], chunk.y[near]])
            shares = np.array([weights * (side > 0), weights * (side < 0)])
            totals = shares.sum(axis=1, keepdims=True)
            return [rows], np.hstack([totals, chunk.X.rmatvec(shares.T).T, shares @ chunk.y])

        parts, sums = self._design.reduce(visit, lambda a, b: (a[0] + b[0], a[1] + b[1]))
        sums = sums[sums[:, 0] > 0]
        sums[:, 1:] /= sums[:, :1]
        columns = np.ascontiguousarray(np.vstack([*parts, sums]).T)
        return columns[1:-1], columns[-1], columns[0]

    def _beyond_kink(self, chunk: Chunk, side: ndarray | None = None) -> ndarray:
        """Return how far each residual is past the loss's quadratic part, on this side of it."""
        residual = (chunk.y - self._design.predict(chunk, self.theta))[:, 0]
        low, high, softness = self._dual_form
        if not softness:
            return residual
        edge = residual.clip(low, high) if side is None else np.where(side > 0, high, low)
        return residual - softness * edge

    def _solve_rows(self, A: ndarray, y: ndarray, weights: ndarray) -> None:
        """Solve on these rows, with a working set of columns that grows until it is enough."""
        dual_form, penalty, column_rms = self._dual_form, self._penalty, self._design.column_rms
        A, y, weights = _merge_equal_rows(A, y, weights)
        gradient = -A @ (weights * _dual(dual_form, y - self.theta @ A)) / weights.sum()
        columns = working_set(penalty, self.theta, gradient, column_rms)
        tolerance = 1e-12 * column_rms * (dual_form.high - dual_form.low)
        while True:
            used = A if len(columns) == len(A) else A[columns]
            start = self.theta[columns]
            self.theta = np.zeros(len(A))
            self.theta[columns], scores = solve_interior_point(
                used, y, weights, dual_form, penalty.take(columns), start, self._design.rounding
            )
            self.gradient = A @ scores
            enters = violators(penalty, self.gradient, tolerance, columns)
            if not enters.any():
                return
            wanted = working_set(
                penalty, self.theta, np.where(enters, self.gradient, 0), column_rms
            )
            columns = np.union1d(columns, np.append(wanted, enters.argmax()))


def _as_arrays(chunk: Chunk) -> tuple[ndarray, ndarray, ndarray]:
    """Return the design transposed, the target and the weights."""
    return np.ascontiguousarray(chunk.X.dense().T), chunk.y[:, 0], chunk.weights_or_ones()


def _merge_equal_rows(A: ndarray, y: ndarray, weights: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Make one row of each set of equal ones. Apart, their barriers would hold every step back."""
    key = np.cos(np.arange(len(A)) + 1.0) @ A + y  # sorting by it brings equal rows together
    order = np.argsort(key)
    (ties,) = np.nonzero(np.diff(key[order]) == 0)
    before, after = order[ties], order[ties + 1]
    repeats = ties[(y[before] == y[after]) & (A[:, before] == A[:, after]).all(axis=0)] + 1
    if not len(repeats):
        return A, y, weights
    starts = np.delete(np.arange(len(y)), repeats)
    kept = order[starts]
    return A.take(kept, axis=1), y[kept], np.add.reduceat(weights[order], starts)


def _dual(dual_form: DualForm, residual: ndarray) -> ndarray:
    """Return the derivative of the loss in each residual."""
    if dual_form.softness:
        return (residual / dual_form.softness).clip(dual_form.low, dual_form.high)
    return np.where(residual > 0, dual_form.high, dual_form.low)
