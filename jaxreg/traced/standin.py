"""At most d + 2 rows whose squared loss, for every w and b, equals that of all n rows."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.design.design import Design
from jaxreg.design.statistics import Summary, read_whole, summarise, triangulate
from jaxreg.linalg.factors import norms, sum_squares
from jaxreg.model.scaling import Scaling


class Frame(NamedTuple):
    """The cost mean(½(Aθ − y)²) + ½Σλθ², in the coordinates that steps are taken in.

    Its columns are (column − centre)/unit, and θ starts with the intercept if there is one.
    """

    table: ndarray  # [A, y]
    lam: ndarray  # (inputs, 1)
    centre: ndarray  # of the inputs, then of the targets
    unit: ndarray  # (inputs, 1)
    lead: int

    @property
    def A(self) -> ndarray:
        return self.table[:, : len(self.unit)]

    @property
    def y(self) -> ndarray:
        return self.table[:, len(self.unit) :]

    def enter(self, w: ndarray, b: ndarray) -> ndarray:
        p = len(self.unit)
        level = b + self.centre[self.lead : p] @ w - self.centre[p:]
        return np.vstack([level[None][: self.lead], w]) * self.unit

    def leave(self, theta: ndarray) -> tuple[ndarray, ndarray]:
        """w and b, for one θ or for a stack of them."""
        p, theta = len(self.unit), theta / self.unit
        b = self.centre[p:] - self.centre[:p] @ theta
        return theta[..., self.lead :, :], b + theta[..., 0, :] if self.lead else b

    def is_minimum(self, w: ndarray, b: ndarray, flattest: float) -> bool:
        """Whether the gradient and Newton's step are negligible. Ask a standard frame.

        Directions whose curvature is below `flattest` count as null.
        """
        root = math.sqrt(len(self.A))
        A, y, p = self.A / root, self.y / root, len(self.unit)
        theta = self.enter(w, b)
        gradient = A.T @ (A @ theta - y) + self.lam * theta
        spread = norms(y)
        level = np.abs(self.centre[p:]) + np.abs(self.centre[self.lead : p]) @ np.abs(w)
        # b cannot be placed more finely than the rounding of the terms that it balances.
        gradient[: self.lead] *= np.abs(gradient[: self.lead]) > 1e-14 * level
        tolerance = 1e-9 * np.where(spread > 0, spread, level + 1e-100)
        if (norms(gradient) > tolerance).any():
            return False
        _, singular, V = np.linalg.svd(A, full_matrices=False)
        curvature = singular**2 + V**2 @ self.lam[:, 0]
        visible = curvature > flattest
        return bool(
            (norms(V[visible] @ gradient / curvature[visible, None]) <= 10 * tolerance).all()
        )


class StandIn(NamedTuple):
    """Equally weighted rows with the same mean cross-products as the design's."""

    Z: ndarray
    design: Design
    ridge: ndarray  # each input's λ, in the user's units
    summary: Summary | None  # None if made without squaring, so that even a tiny cost is right

    def user_frame(self, scaling: Scaling | None = None) -> Frame:
        """The columns as they were given, or under the user's scaling."""
        design = self.design
        centre, unit = np.zeros(design.width), np.ones(design.inputs)
        if scaling is None:
            return self._frame(self.Z + self.Z[:, :1] * design.shift, centre, unit)
        centre[design.lead : design.inputs], unit[design.lead :] = scaling
        Z = self.Z + self.Z[:, :1] * (design.shift - centre)
        Z[:, : design.inputs] /= unit
        return self._frame(Z, centre, unit)

    def standard_frame(self) -> Frame:
        """The columns centred, and scaled so that the Hessian's diagonal is 1."""
        design, m = self.design, len(self.Z)
        mean = self.Z[:, 0] @ self.Z / m * design.lead
        mean[0] = 0
        Z = self.Z - self.Z[:, :1] * mean
        spread = norms(Z[:, : design.inputs]) / math.sqrt(m)
        lengths = spread * math.sqrt(design.rows.total_weight)
        varies = (lengths > design.noise(lengths)) & (lengths > 0)
        Z[:, : design.inputs] *= varies
        curvature = spread**2 * varies + self.ridge
        unit = np.sqrt(np.where(curvature > 0, curvature, 1))
        unit[: design.lead] = 1
        Z[:, : design.inputs] /= unit
        return self._frame(Z, design.shift + mean, unit)

    def cost_scale(self, w: ndarray) -> float:
        """The size of the terms that cancel in the cost at w."""
        lead, p = self.design.lead, self.design.inputs
        squares = sum_squares(self.Z) / len(self.Z)
        return float(squares[p:].sum() + ((squares[lead:p, None] * w) * w).sum())

    def sums_of_squares(self, frame: Frame, theta: ndarray) -> tuple[ndarray, ndarray]:
        """Those of the residuals at θ and of the targets, as all the rows would give them."""
        y, ratio = self.Z[:, self.design.inputs :], self.design.rows.total_weight / len(self.Z)
        tss = self.design.about_mean(ratio * sum_squares(y), ratio * (self.Z[:, 0] @ y))
        return ratio * sum_squares(frame.A @ theta - frame.y), tss

    def _frame(self, Z: ndarray, centre: ndarray, unit: ndarray) -> Frame:
        lam = (self.ridge / unit**2)[:, None]
        return Frame(Z, lam, centre, unit[:, None], self.design.lead)


def stand_in(design: Design, ridge: ndarray, exact: bool) -> StandIn:
    """Compress the rows, through the cross-products unless the result must be `exact`."""
    p, summary = design.inputs, None
    if design.rows.n_obs <= p + 1 and design.rows.is_local:
        R, _ = read_whole(design)
    elif exact:
        R = triangulate(design, design.width)
        R = np.vstack([R[:p], norms(R[p:])])  # the cost adds up the targets one by one
    else:
        summary = summarise(design)
        R = summary.root()

    # A few sizes, padded with rows of zeros, so that a new row count compiles nothing.
    m = min(p + 1, max(4, 1 << (len(R) - 1).bit_length()))
    Z = np.zeros((m, design.width))
    np.multiply(R, math.sqrt(m / design.rows.total_weight), out=Z[: len(R)])
    return StandIn(Z, design, ridge, summary)
