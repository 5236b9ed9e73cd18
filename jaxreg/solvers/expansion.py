"""One pass of Newton's method: the mean loss at θ, its gradient and, on request, its Hessian."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.core import factor
from jaxreg.core.losses import Loss
from jaxreg.data.arrays import EPS
from jaxreg.data.rows import Chunk
from jaxreg.solvers.active.working import gram_root
from jaxreg.solvers.hessian import softmax_hessian, softmax_hessian_root
from jaxreg.solvers.price import PenaltyWeights
from jaxreg.solvers.summary import sum_squares
from jaxreg.solvers.table import Table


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
    return factor.qr_factor(rows) if len(rows) > rows.shape[1] else rows
