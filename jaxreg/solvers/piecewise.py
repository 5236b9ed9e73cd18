"""Quantile and Huber fits by the interior-point method, on the few rows and columns that matter.

After Portnoy and Koenker: a rough fit tells on which side of the optimum most rows lie. The rows
of each side then act as one, and a pass confirms that none has changed sides.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk
from jaxreg.design.evaluation import Table
from jaxreg.linalg.factors import gram_root
from jaxreg.model.losses import Box, Loss
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.solvers.active_set import outsiders, working_set
from jaxreg.solvers.interior import solve_program


class Piecewise:
    """Minimises the table's mean loss plus a penalty, for a loss that has a `box`."""

    def __init__(self, table: Table, loss: Loss, theta: ndarray) -> None:
        box = loss.box()
        assert box is not None
        self.table, self.theta, self._box = replace(table, on_device=False), theta, box
        self.gradient = np.zeros(len(theta))

    def solve(self, penalty: PenaltyWeights) -> ndarray:
        table, p = self.table, len(self.theta)
        n, size = table.rows.n_obs, max(int((p * table.rows.n_obs) ** (2 / 3) / 2), 1000)
        while 3 * size < n:
            sample = table.sample(size)
            self._solve_rows(penalty, *_stacked(sample, sample.rows.whole()))
            sides = self._sides(sample, 2 * size / n)
            del sample
            if self._solve_near(penalty, sides, size):
                return self.theta
            size *= 2
        self._solve_rows(penalty, *_stacked(table, table.prepare(table.rows.whole())))
        return self.theta

    def _sides(self, sample: Table, share: float) -> ndarray:
        """1 or −1 for each row clearly above or below the fit, and 0 for about this share."""
        A, _, weights = _stacked(sample, sample.rows.whole())
        # The fit is least certain at rows of high leverage.
        inverse_factor = np.linalg.inv(gram_root((A * weights) @ A.T)[0]).T
        everything = np.arange(len(A))

        def distance(block: Chunk) -> ndarray:
            white = self.table.inputs(block, everything) @ inverse_factor
            return self._beyond(block) / (np.sqrt(np.vecdot(white, white)) + 1e-100)

        band = np.quantile(abs(distance(sample.rows.whole())), min(share, 1))
        sides = np.zeros(len(self.table.rows.X), np.int8)

        def mark(block: Chunk) -> None:
            far = distance(block)
            sides[_index(block)] = np.sign(far) * (abs(far) > band)

        self.table.reduce(mark, lambda *_: None)
        return sides

    def _solve_near(self, penalty: PenaltyWeights, sides: ndarray, size: int) -> bool:
        """Solve with each side as one row, and put back the rows that turn out to be wrong."""
        table = self.table

        def gather(block: Chunk) -> tuple[list[Any], ndarray]:
            side = sides[_index(block)]
            weights = np.ones(len(side)) if block.weights is None else block.weights
            sums = np.array([weights * (side > 0), weights * (side < 0)])
            near, total = np.flatnonzero(side == 0), sums.sum(axis=1, keepdims=True)
            rows = np.hstack([weights[near, None], block.X[near], block.y[near]])
            return [rows], np.hstack([total, sums @ block.X, sums @ block.y])

        def gathered() -> tuple[ndarray, ndarray, ndarray]:
            parts, sums = table.reduce(gather, lambda a, b: (a[0] + b[0], a[1] + b[1]))
            sums = sums[sums[:, 0] > 0]
            sums[:, 1:] /= sums[:, :1]
            rows = np.vstack([*parts, sums])
            block = Chunk(
                range(len(rows)), rows[:, 1:-1], rows[:, -1:].copy(), rows[:, 0].copy(), None
            )
            return _stacked(table, block)

        def unmark(block: Chunk) -> int:
            side = sides[_index(block)]
            is_wrong = (side != 0) & (side * self._beyond(block, side) < 0)
            sides[_index(block)] = side * ~is_wrong
            return int(is_wrong.sum())

        for _ in range(8):
            self._solve_rows(penalty, *gathered())
            wrong = table.reduce(unmark, np.add)
            if not wrong or wrong > size:
                return not wrong
        return False

    def _beyond(self, block: Chunk, side: ndarray | None = None) -> ndarray:
        """How far each residual is past the end of the loss's quadratic part, on this side."""
        residual, (low, high, softness) = (
            (block.y - self.table.predict(block, self.theta))[:, 0],
            self._box,
        )
        if not softness:
            return residual
        edge = residual.clip(low, high) if side is None else np.where(side > 0, high, low)
        return residual - softness * edge

    def _solve_rows(
        self, penalty: PenaltyWeights, A: ndarray, y: ndarray, weights: ndarray
    ) -> None:
        box, spread = self._box, self.table.spread
        A, y, weights = _merge_equal_rows(A, y, weights)
        gradient = -A @ (weights * _dual(box, y - self.theta @ A)) / weights.sum()
        columns = working_set(penalty, self.theta, gradient, spread)
        while True:
            theta, is_all = np.zeros(len(A)), len(columns) == len(A)
            problem = A if is_all else A[columns], y, weights, box, penalty.take(columns)
            theta[columns], scores = solve_program(
                *problem, self.theta[columns], self.table.rounding
            )
            self.theta, self.gradient = theta, A @ scores
            tolerance = 1e-12 * spread * (box.high - box.low)
            pulls = outsiders(penalty, self.gradient, tolerance, columns)
            if not pulls.any():
                return
            wanted = working_set(penalty, theta, np.where(pulls, self.gradient, 0), spread)
            columns = np.union1d(columns, np.append(wanted, pulls.argmax()))


def _merge_equal_rows(A: ndarray, y: ndarray, weights: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Each set of equal rows as one. Apart, their many barriers would hold every step back."""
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


def _dual(box: Box, residual: ndarray) -> ndarray:
    if box.softness:
        return (residual / box.softness).clip(box.low, box.high)
    return np.where(residual > 0, box.high, box.low)


def _stacked(table: Table, block: Chunk) -> tuple[ndarray, ndarray, ndarray]:
    """The inputs with one in each row, the target, and the weights."""
    A = np.empty((len(table.spread), len(block.X)))
    A[: table.lead], A[table.lead :] = 1, block.X.T
    weights = np.ones(len(block.X)) if block.weights is None else block.weights
    return A, block.y[:, 0], weights


def _index(block: Chunk) -> Any:
    numbers = block.numbers
    return slice(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
