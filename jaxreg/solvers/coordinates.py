"""The coordinates that an iterative solver steps in."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.data.dataset import Chunk
from jaxreg.data.device import DeviceBlock
from jaxreg.design.design import Design
from jaxreg.design.evaluation import Table
from jaxreg.design.refinement import Dependence
from jaxreg.linalg.factors import quick_order
from jaxreg.model.losses import Loss
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.solvers.lasso import Squares
from jaxreg.solvers.least_squares import whiten

_HELD_CELLS = 2**20  # a table up to this size is prepared once, not for every pass
_PLAIN_CONDITION = 1e3  # up to here, unpenalised columns need no whitening


class Coordinates(NamedTuple):
    """What a solver steps in: φ, with θ = basis·φ for the design's θ."""

    squares: Squares
    basis: ndarray | None  # None for θ itself
    penalty: PenaltyWeights
    rank: int | None = None
    dependence: Dependence | None = None

    def table(self, loss: Loss, targets: slice) -> Table:
        design, basis = self.squares.design, self.basis
        lead, p = design.lead, design.inputs
        is_plain = basis is None and design.is_plain
        level = design.shift[p:][targets] if loss.follows_residual else None

        def prepare(block: Chunk) -> Chunk:
            X: Any = block.X
            if isinstance(X, DeviceBlock):
                X.shift = design.shift[lead:p]
            elif is_plain:
                X = X if X.dtype == np.float64 and X.flags.forc else X.astype(float, quick_order(X))
            else:
                Z = design.unweighted(block)[:, :p]
                X = Z[:, lead:] if basis is None else Z @ basis[:, lead:]
            y = block.y[:, targets].astype(np.float64, copy=False)
            y = y if level is None else y - level
            offset = None if block.offset is None else block.offset[:, targets].astype(np.float64)
            if loss.follows_residual and offset is not None:
                y, offset = y - offset, None
            return Chunk(block.numbers, X, y, block.weights, offset)

        spread = self.squares.lengths[:p] / math.sqrt(self.squares.total)
        noise, classes = self.squares.noise, targets.stop - targets.start
        gram = self.squares.summary and self.squares.summary.gram / self.squares.total
        table = Table(design.rows, prepare, lead, classes, spread, noise, gram, basis is None)
        is_small = design.rows.is_local and design.rows.n_obs * p <= _HELD_CELLS
        if basis is not None:
            ones, rounding = np.ones(basis.shape[1]), EPS * (spread @ abs(basis)).max(initial=1)
            table = replace(table, spread=ones, noise=0 * ones, gram=None, rounding=rounding)
        return table.held() if design.is_wide or is_small else table

    def theta(self, phi: ndarray) -> ndarray:
        return phi if self.basis is None else self.basis @ phi


def choose_coordinates(
    squares: Squares, penalty: PenaltyWeights, unit: ndarray | None
) -> Coordinates:
    """Whitened columns if there is no penalty, row space for a wide ridge, else the design's."""
    design = squares.design
    if not penalty.is_smooth or (penalty.l2.any() and not design.is_wide):
        return Coordinates(squares, None, penalty)
    if penalty.l2.any():
        return _row_space(squares, penalty)

    # The inverse factor spans the solution of smallest norm, so no step leaves that space.
    inverse_factor = whiten(design, squares.summary, penalty.l2, unit)
    B, rank = inverse_factor.matrix, inverse_factor.matrix.shape[1] - design.lead
    if B.shape[1] == design.inputs and inverse_factor.condition < _PLAIN_CONDITION:
        return Coordinates(squares, None, penalty, rank)
    basis = B * math.sqrt(squares.total)
    basis[: design.lead, : design.lead] = 1
    return Coordinates(
        squares, basis, penalty.take(slice(B.shape[1])), rank, inverse_factor.dependence
    )


def _row_space(squares: Squares, penalty: PenaltyWeights) -> Coordinates:
    """A ridge solution is a mix of the rows, so n coordinates do for all the penalised columns."""
    A, held = squares.columns, penalty.penalised
    root, (free,) = np.sqrt(penalty.l2[held, None]), np.nonzero(~held)
    scaled = A[held] / root
    order = np.argsort(-np.vecdot(scaled, scaled))  # largest first, which keeps QR accurate for all
    basis = np.zeros((len(A), len(free) + min(scaled.shape)))
    basis[free, np.arange(len(free))] = 1
    basis[np.flatnonzero(held)[order], len(free) :] = np.linalg.qr(scaled[order])[0] / root[order]
    spread = np.linalg.norm(A.T @ basis, axis=0)
    spread = np.where(spread > 0, spread, 1)
    # A direction that the rows hardly reach keeps a unit in which its ridge is moderate.
    spread[len(free) :] = np.maximum(spread[len(free) :], 1e-8 * spread[len(free) :].max())
    l2 = np.append(np.zeros(len(free)), spread[len(free) :] ** -2)
    return Coordinates(squares, basis / spread, PenaltyWeights(0 * l2, l2, l2 < 0))


def shift_for(design: Design, loss: Loss) -> ndarray:
    """The design's shift for a loss that takes many passes.

    Columns near zero are left alone, so that a pass need not copy them. y is moved only if the
    loss follows the residual, and then by a median, which no outlier drags away.
    """
    p, shift = design.inputs, design.shift.copy()
    if not design.lead:
        return shift
    with np.errstate(invalid="ignore", over="ignore"):
        sample = design.rows.sample(64)
        Z = design.unweighted(sample)[:, :p]
        shift[:p][shift[:p] ** 2 < 9 * np.var(Z, axis=0)] = 0
        y = sample.y if sample.offset is None else np.subtract(sample.y, sample.offset, dtype=float)
        shift[p:] = np.sort(y, axis=0)[len(y) // 2] if loss.follows_residual else 0
    return shift
