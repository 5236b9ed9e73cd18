"""The rows as the iterative solvers read them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy import ndarray

from jaxreg.caching import cached_property
from jaxreg.data.arrays import EPS
from jaxreg.data.parallel import cross_products, product, quick_order
from jaxreg.data.resident import DeviceBlock
from jaxreg.data.rows import Chunk, Rows
from jaxreg.data.terms import Schema

Result = TypeVar("Result")


@dataclass(frozen=True)
class Table:
    """Blocks of float64 rows with one problem's targets. The prediction is θ·[1, x] + offset."""

    rows: Rows
    prepare: Callable[[Chunk], Chunk]
    lead: int  # 1 with an intercept
    classes: int  # columns of θ: 1, unless the loss is joint
    spread: ndarray  # the root mean square of each input, the ones included
    noise: ndarray  # of the rank rule, in the same units
    gram: ndarray | None  # the inputs' mean cross-products, if they are at hand
    on_device: bool = False  # whether `prepare` and the methods here may get a `DeviceBlock`
    rounding: float = EPS  # of the inputs, relative to their size; a change of basis adds to it

    @cached_property
    def spreads(self) -> ndarray:
        """`spread`, for each entry of the flat θ."""
        return np.repeat(self.spread, self.classes)

    def length(self, theta: ndarray) -> float:
        """Of a flat θ, with each column in units of its spread."""
        return float(np.linalg.norm(self.spreads * theta))

    def reduce(self, function: Callable[[Chunk], Result], merge: Callable[..., Any]) -> Result:
        return self.rows.reduce(
            lambda block: function(self.prepare(block)), merge, on_device=self.on_device
        )

    def predict(self, block: Chunk, theta: ndarray) -> ndarray:
        """(rows, classes), for a flat θ."""
        theta = theta.reshape(-1, self.classes)
        times = block.X.times if isinstance(block.X, DeviceBlock) else partial(product, block.X)
        prediction = times(theta[self.lead :])
        if self.lead:
            prediction += theta[0]
        return prediction if block.offset is None else np.add(prediction, block.offset, prediction)

    def transposed_times(self, block: Chunk, values: ndarray) -> ndarray:
        """[1, X]ᵀ·values, flat."""
        if isinstance(block.X, DeviceBlock):
            products = block.X.transposed_times(values).ravel()
        else:
            products = product(values.T, block.X).T.ravel()
        return np.concatenate([values.sum(axis=0), products]) if self.lead else products

    def inputs(self, block: Chunk, columns: ndarray, scale: ndarray | float = 1.0) -> ndarray:
        """These columns of [1, X], each row times its scale. They include the ones."""
        lead, X = self.lead, self._columns(block, columns)
        Z = np.empty((len(X), len(columns)), order=quick_order(X))
        Z[:, :lead] = scale
        np.multiply(X, scale, out=Z[:, lead:], order=quick_order(X))
        return Z

    def products(self, block: Chunk, columns: ndarray, weights: ndarray) -> ndarray:
        """The weighted cross-products of these columns of [1, X]."""
        lead, root, gram = self.lead, np.sqrt(weights), np.empty((len(columns),) * 2)
        if isinstance(block.X, DeviceBlock):
            own = columns[lead:] - lead
            gram[lead:, lead:] = block.X.gram(weights)[np.ix_(own, own)]
            if lead:
                gram[0] = gram[:, 0] = self.transposed_times(block, weights)[columns]
            return gram
        X = self._columns(block, columns)
        X = np.multiply(root, X, order=quick_order(X))
        gram[lead:, lead:] = cross_products(X)
        if lead:
            gram[0] = gram[:, 0] = np.append(weights.sum(), product(root.T, X))
        return gram

    def _columns(self, block: Chunk, columns: ndarray) -> ndarray:
        X, is_all = np.asarray(block.X), len(columns) == len(self.spread)
        return X if is_all else X[:, columns[self.lead :] - self.lead]

    def sample(self, size: int) -> "Table":
        """About `size` rows from all over the table."""
        return replace(self._holding(self.prepare(self.rows.sample(size))), gram=None)

    def held(self) -> "Table":
        return self._holding(self.prepare(self.rows.whole()))

    def _holding(self, block: Chunk) -> "Table":
        X = np.asarray(block.X, order=quick_order(block.X))
        rows = Rows.of(block._replace(X=X), Schema(X.shape[1], None, 0.0))
        return replace(self, rows=rows, prepare=lambda same: same)
