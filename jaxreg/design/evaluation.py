"""One pass of Newton's method: the mean loss at θ, its gradient and, on request, its Hessian."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy import ndarray

from jaxreg.caching import cached_property
from jaxreg.data.arrays import EPS
from jaxreg.data.dataset import Chunk, Rows
from jaxreg.data.device import DeviceBlock
from jaxreg.data.schema import Schema
from jaxreg.linalg.factors import (
    cross_products,
    gram_root,
    product,
    qr_factor,
    quick_order,
    sum_squares,
)
from jaxreg.model.families import softmax_hessian, softmax_hessian_root
from jaxreg.model.losses import Loss
from jaxreg.model.penalties import PenaltyWeights

# The rows as the iterative solvers read them.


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


class HessianRequest(NamedTuple):
    """Which Hessian a pass is to make."""

    entries: ndarray  # of the flat θ
    radius: float  # each row's curvature gains |gradient|/radius, which bounds a step by about that
    is_exact: bool  # by QR, for when cross-products would lose too many digits
    # Each row's curvature is at least this share of gradient/residual. At 1, the step is that of
    # iteratively reweighted least squares, which is safe wherever the loss is flat.
    reweighting: float = 0.0


class Evaluation(NamedTuple):
    """The loss near θ. Its scalars are means over the rows."""

    table: Table
    theta: ndarray
    value: float | None
    rounding: float  # of the value
    gradient: ndarray
    pull: float  # the root mean square of the rows' gradients
    bend: float  # the mean of their curvatures
    level: float  # the root mean square of the predictions
    root: ndarray | None  # A with AAᵀ the requested Hessian
    flat: ndarray = np.empty(0, int)  # the entries in which that has next to no curvature

    @property
    def is_finite(self) -> bool:
        sizes = (self.value or 0) + self.pull + self.bend + self.level
        return math.isfinite(sizes) and bool(np.isfinite(self.gradient).all())

    @property
    def magnitude(self) -> float:
        """Of the terms that add up to a prediction."""
        return self.table.length(self.theta) + self.level

    def reach(self, radius: float) -> float:
        """How far the predictions must move for the rows' gradients to change by their own size.

        It is 0 where nothing bends. `radius` is that of a `HessianRequest`.
        """
        bend = self.bend + self.pull / radius
        return self.pull / bend if bend > 1e-30 * self.pull else 0.0

    def noise(self) -> ndarray:
        """What rounding adds to each entry of the gradient."""
        return EPS * (self.pull + self.bend * self.magnitude) * self.table.spreads

    def error(self, penalty: PenaltyWeights) -> float:
        """The largest error in the optimality conditions, in units of the gradient's rounding."""
        # An unpenalised column may depend on the others, up to the rounding of the input itself.
        blur = (
            np.repeat(self.table.noise, self.table.classes) * ~penalty.penalised * (self.pull / 32)
        )
        errors = penalty.violation(self.theta, self.gradient) / (self.noise() + blur + 1e-300)
        return float(errors.max())


def evaluate(
    table: Table, loss: Loss, theta: ndarray, request: HessianRequest | None = None
) -> Evaluation:
    k = table.classes
    as_rows = request is not None and (
        request.is_exact or table.rows.n_obs * k <= len(request.entries)
    )

    def visit(block: Chunk) -> tuple[ndarray, ndarray, Any]:
        prediction = table.predict(block, theta)
        value, gradient, curvature = loss.evaluate(prediction, block.y)
        if not loss.is_convex:
            curvature = np.maximum(curvature, 0)
        weights = None if block.weights is None else block.weights[:, None]
        pulls = gradient if weights is None else weights * gradient
        if weights is None:
            sums = [
                value.sum(),
                np.vdot(value, value),
                curvature.sum(),
                np.vdot(prediction, prediction),
            ]
        else:
            weighted = weights * value
            sums = [weighted.sum(), np.vdot(weighted, value), (weights * curvature).sum()]
            sums.append(np.vdot(weights * prediction, prediction))
        hessian = None
        if request is not None:
            if request.radius < math.inf:
                curvature = curvature + abs(gradient) / request.radius
            if request.reweighting:
                distance = abs(prediction - block.y)
                secant = abs(gradient) / np.where(distance > 0, distance, np.inf)
                curvature = np.maximum(curvature, request.reweighting * secant)
            coupling = loss.inverse_link(prediction) if k > 1 else None
            hessian = _hessian(table, block, curvature, coupling, request.entries, as_rows)
        return (
            np.array([*sums, np.vdot(pulls, gradient)]),
            table.transposed_times(block, pulls),
            hessian,
        )

    def merge(a: Any, b: Any) -> tuple[ndarray, ndarray, Any]:
        if as_rows:
            return a[0] + b[0], a[1] + b[1], _compressed(np.vstack([a[2], b[2]]))
        return a[0] + b[0], a[1] + b[1], None if request is None else a[2] + b[2]

    total = table.rows.total_weight
    with np.errstate(invalid="ignore", over="ignore"):
        sums, gradient, hessian = table.reduce(visit, merge)
    value, value_squares, bend, level, pull = (sums / total).tolist()
    # A likelihood's exp(η) is rounded even where η is zero.
    pull, level = math.sqrt(pull), math.sqrt(max(level, 0.1 * loss.is_likelihood))
    rounding = 64 * EPS * (math.sqrt(value_squares) + pull * level)
    point = Evaluation(table, theta, value, rounding, gradient / total, pull, bend, level, None)
    if request is None or not point.is_finite:
        return point
    diagonal = (sum_squares(hessian) if as_rows else hessian.diagonal()) / total
    is_flat = diagonal * (level + 1) < 1e-30 * pull * table.spreads[request.entries] ** 2
    point = point._replace(flat=request.entries[is_flat])
    if as_rows:
        return point._replace(root=np.divide(hessian.T, math.sqrt(total), order="C"))
    return point._replace(root=gram_root(hessian / total)[0])


def update_gradient(table: Table, loss: Loss, point: Evaluation, theta: ndarray) -> Evaluation:
    """The point at a θ close by, from a lighter pass. Its value is not known."""

    def visit(block: Chunk) -> ndarray:
        gradient = loss.derivative(table.predict(block, theta), block.y)
        return table.transposed_times(
            block, gradient if block.weights is None else block.weights[:, None] * gradient
        )

    with np.errstate(invalid="ignore", over="ignore"):
        gradient = table.reduce(visit, np.add) / table.rows.total_weight
    return point._replace(theta=theta, value=None, gradient=gradient, root=None)


def _hessian(
    table: Table,
    block: Chunk,
    curvature: ndarray,
    coupling: ndarray | None,
    entries: ndarray,
    as_rows: bool,
) -> ndarray:
    """The block's part of the Hessian, or rows whose cross-products are that."""
    weights, k = 1.0 if block.weights is None else block.weights[:, None], table.classes
    if coupling is None and as_rows:
        return _compressed(table.inputs(block, entries, np.sqrt(weights * curvature)))
    if coupling is None:
        return table.products(block, entries, weights * curvature)
    columns, places = np.unique(entries // k, return_inverse=True)
    Z = table.inputs(block, columns, np.sqrt(weights))
    if as_rows:
        rows = Z[:, None, places] * softmax_hessian_root(coupling)[:, :, entries % k]
        return _compressed(rows.reshape(-1, len(entries)))
    wanted = places * k + entries % k
    return softmax_hessian(Z, curvature, coupling)[np.ix_(wanted, wanted)]


def _compressed(rows: ndarray) -> ndarray:
    return qr_factor(rows) if len(rows) > rows.shape[1] else rows
