"""The rows as the iterative solvers read them, in coordinates that suit the problem."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy import ndarray

from jaxreg.core.losses import Loss
from jaxreg.data.parallel import product
from jaxreg.data.rows import Block, Rows
from jaxreg.data.terms import Terms
from jaxreg.solvers.design import Design
from jaxreg.solvers.direct import whiten
from jaxreg.solvers.estimate import Dependence
from jaxreg.solvers.lasso import Squares
from jaxreg.solvers.price import Price

Result = TypeVar("Result")

_HELD_CELLS = 2**20  # a table up to this size is prepared once, not for every pass
_PLAIN_CONDITION = 1e3  # up to here, unpenalised columns need no whitening


@dataclass(frozen=True)
class Table:
    """Blocks of float64 rows with one problem's targets. The prediction is θ·[1, x] + offset."""

    rows: Rows
    prepare: Callable[[Block], Block]
    lead: int  # 1 with an intercept
    classes: int  # columns of θ: 1, unless the loss is joint
    spread: ndarray  # the root mean square of each input, the ones included
    noise: ndarray  # of the rank rule, in the same units
    gram: ndarray | None  # the inputs' mean cross-products, if they are at hand

    def reduce(self, function: Callable[[Block], Result], merge: Callable[..., Any]) -> Result:
        return self.rows.reduce(lambda block: function(self.prepare(block)), merge)

    def predict(self, block: Block, theta: ndarray) -> ndarray:
        """(rows, classes), for a flat θ."""
        theta = theta.reshape(-1, self.classes)
        prediction = product(block.X, theta[self.lead :])
        if self.lead:
            prediction += theta[0]
        return prediction if block.offset is None else np.add(prediction, block.offset, prediction)

    def transposed_times(self, block: Block, values: ndarray) -> ndarray:
        """[1, X]ᵀ·values, flat."""
        products = product(values.T, block.X).T.ravel()
        return np.concatenate([values.sum(axis=0), products]) if self.lead else products

    def inputs(self, block: Block, columns: ndarray, scale: ndarray | float = 1.0) -> ndarray:
        """These columns of [1, X], each row times its scale. They include the ones."""
        lead, X = self.lead, self._columns(block, columns)
        by_column = X.strides[0] < X.strides[1] or len(columns) < 16
        Z = np.empty((len(X), len(columns)), order="F" if by_column else "C")
        Z[:, :lead] = scale
        np.multiply(X, scale, out=Z[:, lead:])
        return Z

    def products(self, block: Block, columns: ndarray, weights: ndarray) -> ndarray:
        """The weighted cross-products of these columns of [1, X]."""
        lead, root, gram = self.lead, np.sqrt(weights), np.empty((len(columns),) * 2)
        X = root * self._columns(block, columns)
        gram[lead:, lead:] = product(X.T, X)
        if lead:
            gram[0] = gram[:, 0] = np.append(weights.sum(), product(root.T, X))
        return gram

    def _columns(self, block: Block, columns: ndarray) -> ndarray:
        is_all = len(columns) == len(self.spread)
        return block.X if is_all else block.X[:, columns[self.lead :] - self.lead]

    def sample(self, size: int) -> "Table":
        """About `size` rows from all over the table."""
        return replace(self._holding(self.prepare(self.rows.sample(size))), gram=None)

    def held(self) -> "Table":
        return self._holding(self.prepare(self.rows.whole()))

    def _holding(self, block: Block) -> "Table":
        _, X, y, weights, offset = block
        total = float(len(X) if weights is None else weights.sum())
        X = X if X.flags.f_contiguous else np.ascontiguousarray(X)
        rows = Rows(X, y, weights, offset, len(X), total, Terms(X.shape[1], None, 0.0))
        return replace(self, rows=rows, prepare=lambda same: same)


class Coordinates(NamedTuple):
    """What a solver steps in: φ, with θ = basis·φ for the design's θ."""

    squares: Squares
    basis: ndarray | None  # None for θ itself
    price: Price
    rank: int | None = None
    dependence: Dependence | None = None

    def table(self, loss: Loss, targets: slice) -> Table:
        design, basis = self.squares.design, self.basis
        lead, p = design.lead, design.inputs
        is_plain = basis is None and design.is_plain
        level = design.shift[p:][targets] if loss.follows_residual else None

        def prepare(block: Block) -> Block:
            if is_plain:
                X = block.X.astype(np.float64, copy=False)
            else:
                Z = design.unweighted(block)[:, :p]
                X = Z[:, lead:] if basis is None else Z @ basis[:, lead:]
            y = block.y[:, targets].astype(np.float64, copy=False)
            y = y if level is None else y - level
            offset = None if block.offset is None else block.offset[:, targets].astype(np.float64)
            if loss.follows_residual and offset is not None:
                y, offset = y - offset, None
            return Block(block.numbers, X, y, block.weights, offset)

        spread = self.squares.lengths[:p] / math.sqrt(self.squares.total)
        noise, classes = self.squares.noise, targets.stop - targets.start
        gram = self.squares.summary and self.squares.summary.gram / self.squares.total
        table = Table(design.rows, prepare, lead, classes, spread, noise, gram)
        is_small = design.rows.n_obs * p <= _HELD_CELLS
        if basis is not None:
            size = basis.shape[1]
            table = replace(table, spread=np.ones(size), noise=np.zeros(size), gram=None)
        return table.held() if design.is_wide or is_small else table

    def theta(self, phi: ndarray) -> ndarray:
        return phi if self.basis is None else self.basis @ phi


def choose_coordinates(squares: Squares, price: Price, unit: ndarray | None) -> Coordinates:
    """Whitened columns if there is no penalty, row space for a wide ridge, else the design's."""
    design = squares.design
    if not price.is_smooth or (price.l2.any() and not design.is_wide):
        return Coordinates(squares, None, price)
    if price.l2.any():
        return _row_space(squares, price)

    # The whitener spans the solution of smallest norm, so no step leaves that space.
    whitener = whiten(design, squares.summary, price.l2, unit)
    B, rank = whitener.matrix, whitener.matrix.shape[1] - design.lead
    if B.shape[1] == design.inputs and whitener.condition < _PLAIN_CONDITION:
        return Coordinates(squares, None, price, rank)
    basis = B * math.sqrt(squares.total)
    basis[: design.lead, : design.lead] = 1
    return Coordinates(squares, basis, price.take(slice(B.shape[1])), rank, whitener.dependence)


def _row_space(squares: Squares, price: Price) -> Coordinates:
    """A ridge solution is a mix of the rows, so n coordinates do for all the penalised columns."""
    A, held = squares.columns, price.penalised
    root, (free,) = np.sqrt(price.l2[held, None]), np.nonzero(~held)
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
    return Coordinates(squares, basis / spread, Price(0 * l2, l2, l2 < 0))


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
