"""Squared loss with any penalty: one pass over the rows, and then the active-set method."""

import math

import numpy as np
from numpy import ndarray

from jaxreg.caching import cached_property
from jaxreg.data.arrays import EPS
from jaxreg.design.basis import whiten_by_cholesky
from jaxreg.design.design import Design
from jaxreg.design.statistics import (
    RESOLVED_RSS,
    Summary,
    read_whole,
    residual_squares,
    summarise,
    triangulate,
)
from jaxreg.errors import ConvergenceError
from jaxreg.linalg.factors import gram_root, sum_squares
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.solvers.active_set import ActiveSet

_SMALL = 2**18  # cells
_FEW = 128  # inputs; with more, updating one factor is quicker than making many
_GRAM_CONDITION = 300  # of the columns in use; cross-products lose its square in accuracy


class Squares:
    """The rows of a least-squares problem, compressed once for every λ and every target."""

    def __init__(self, design: Design, summary: Summary | None = None) -> None:
        self.design, self.total, p = design, design.rows.total_weight, design.inputs
        if design.is_wide:
            self.summary, (self._whole, squares) = None, read_whole(design)
            sums = self._whole[:, 0] @ self._whole
        else:
            self.summary = summary or summarise(design)
            squares, sums = self.summary.moments
        self.lengths = np.sqrt(squares)
        self.noise = design.noise(self.lengths[:p]) / math.sqrt(self.total)
        self.spread, self.tss = np.split(design.about_mean(squares, sums), [p])

    @cached_property
    def exact(self) -> ndarray:
        """A few rows with the cross-products of the design's, made without squaring anything."""
        return self._whole if self.summary is None else triangulate(self.design, self.design.width)

    @cached_property
    def columns(self) -> ndarray:
        """The inputs of `exact`, one in each row, scaled so that sums are means."""
        return np.divide(self.exact[:, : self.design.inputs].T, math.sqrt(self.total), order="C")

    @cached_property
    def gram_root(self) -> tuple[ndarray, ndarray]:
        assert self.summary is not None
        return gram_root(self.summary.gram / self.total)

    @cached_property
    def is_easy(self) -> bool:
        """Whether the columns are few, and their cross-products accurate for any choice of them."""
        if self.summary is None or self.design.inputs > _FEW:
            return False
        inverse_factor = whiten_by_cholesky(
            self.design, self.summary.gram, np.zeros(self.design.inputs)
        )
        return bool(
            inverse_factor
            and not inverse_factor.dependence
            and inverse_factor.condition < _GRAM_CONDITION
        )

    def rss(self, theta: ndarray) -> ndarray:
        if self.summary is None:
            p = self.design.inputs
            return sum_squares(self._whole[:, p:] - self._whole[:, :p] @ theta)
        rss, size = self.summary.rss(theta)
        return rss if (rss > RESOLVED_RSS * size).all() else residual_squares(self.design, theta)


class Lasso:
    """Solves for one target, and starts each problem from the last one's answer."""

    def __init__(self, squares: Squares, target: int) -> None:
        self._squares, self._target, p = squares, target, squares.design.inputs
        self.theta, self.gradient = np.zeros(p), np.zeros(p)
        self.pull = float(squares.lengths[p + target]) / math.sqrt(squares.total)
        self._is_exact = squares.summary is None
        self._signs = np.zeros(p)  # of the answer before the last
        self._is_solved = False  # whether θ suits the next penalty already, but for missing columns
        self._set: ActiveSet | None = None

    def solve(self, penalty: PenaltyWeights) -> ndarray:
        if self._squares.is_easy and self.at_once(penalty, np.ones(1))[1][0]:
            return self.theta
        self._set = self._set or self._open()
        start = self.theta, self.gradient
        *found, is_solved = self._set.minimise(
            penalty, *start, self._y, self._linear, self.pull, self._is_solved
        )
        self._is_solved = False
        if (
            self._is_exact and penalty.l2.any()
        ):  # a faint ridge magnifies the first solve's rounding
            *found, is_solved = self._set.minimise(
                penalty, found[0], found[1], self._y, self._linear, self.pull
            )
        assert self._set.inverse is not None
        if not self._is_exact and not (
            is_solved and self._set.inverse.condition() < _GRAM_CONDITION
        ):
            self._is_exact, self._set = True, None
            return self.solve(penalty)
        if not is_solved:
            raise ConvergenceError(
                "the columns in use are too close to dependent to solve for; "
                "raise λ, pass scale='zscore', or use ElasticNet"
            )
        self._signs, (self.theta, self.gradient) = np.sign(self.theta), found
        return self.theta

    def at_once(self, penalty: PenaltyWeights, lambdas: ndarray) -> tuple[ndarray, ndarray]:
        """For easy squares, θ at each of `lambdas` times the penalty, and where it was found."""
        summary, total = self._squares.summary, self._squares.total
        assert summary is not None
        gram, cross = summary.gram / total, summary.cross[:, self._target] / total
        thetas, is_found = np.empty((len(lambdas), len(gram))), np.empty(len(lambdas), bool)
        size = max(2**16 // gram.size, 1)  # neighbours share their signs, and so their first guess
        for at in range(0, len(lambdas), size):
            part = slice(at, at + size)
            own = lambdas[part, None]
            penalties = PenaltyWeights(own * penalty.l1, own * penalty.l2, penalty.positive)
            thetas[part], is_found[part] = minimise_each(gram, cross, penalties, self.theta)
            if is_found[part][-1]:
                self.theta = thetas[part][-1]
        self.gradient = gram @ self.theta - cross
        return thetas, is_found

    def ahead(self, penalty: PenaltyWeights, lam: float, lambdas: ndarray) -> ndarray:
        """After solving for `lam` times a penalty with no ridge, θ at as many of `lambdas` as keep
        its signs. Until one changes, θ is linear in λ."""
        if self._squares.is_easy:  # `at_once` has found nearly all
            return np.empty((0, len(self.theta)))
        assert self._set is not None
        if self._set.A.size > _SMALL and (self._signs != np.sign(self.theta)).any():
            return np.empty((0, len(self.theta)))  # it is unlikely to get far, and costs a solve
        thetas, gradients, count = self._set.extrapolate(
            penalty, lam, lambdas, self.theta, self.gradient
        )
        if len(thetas):
            self.theta, self.gradient = thetas[-1], gradients[-1]
        self._is_solved = len(thetas) > count
        return thetas[:count]

    def _open(self) -> ActiveSet:
        """The problem on the exact rows, or on a root of the cross-products."""
        squares, p = self._squares, len(self.theta)
        if squares.summary is None or self._is_exact:
            A, damping, self._linear = squares.columns, None, np.zeros(p)
            self._y = squares.exact[:, p + self._target] / math.sqrt(squares.total)
        else:
            (A, damping), self._y = squares.gram_root, np.zeros(p)
            self._linear = -squares.summary.cross[:, self._target] / squares.total
        self.gradient = A @ (self.theta @ A - self._y) + self._linear
        return ActiveSet(A, damping, squares.noise)


# Many small, well-conditioned problems side by side, where each NumPy call is what costs.


_ROUNDS = 12  # most problems take three to six, but a few would cycle for ever


@np.errstate(over="ignore", invalid="ignore")  # a prohibitive penalty may overflow
def minimise_each(
    gram: ndarray, cross: ndarray, penalties: PenaltyWeights, start: ndarray
) -> tuple[ndarray, ndarray]:
    """The minimisers of ½θ·gram·θ − cross·θ plus each row of the penalties, and which were found.

    Each round solves for a guess of the signs, and corrects every wrong one at once. A guess that
    needs no correction meets the optimality conditions.
    """
    norms, count = np.sqrt(gram.diagonal()), len(penalties.l1)
    gram, cross = gram / norms / norms[:, None], cross / norms
    l1 = np.minimum(
        penalties.l1 / norms, 1e6 * abs(cross).sum()
    )  # which holds an entry at zero too
    l2, free = penalties.l2 / norms**2, penalties.free
    thetas, is_found = np.zeros(l1.shape), np.zeros(count, bool)

    def corrected(sign: ndarray, theta: ndarray, l1: ndarray) -> ndarray:
        """Entries that have crossed zero leave, and those at zero that pull enough enter."""
        gradient = theta @ gram - cross
        rounding = 8 * EPS * (np.sqrt(np.vecdot(theta, theta))[..., None] + abs(cross))
        pulls = (PenaltyWeights(l1, l2, penalties.positive).excess(gradient) > rounding) * -np.sign(
            gradient
        )
        return np.where(sign == 0, pulls, sign * (sign * theta > 0)) * ~free

    pending, sign = np.arange(count), corrected(np.sign(start), start * norms, l1)
    for _ in range(_ROUNDS):
        active = free | (sign != 0)
        (used,) = np.nonzero(active.any(axis=0))
        own, diagonal = active[:, used], np.arange(len(used))
        blocks = gram[used[:, None], used] * (own[:, :, None] & own[:, None])
        blocks[:, diagonal, diagonal] = 1 + l2[:, used]
        theta, right = np.zeros(l1.shape), (cross - l1 * sign)[:, used] * own
        theta[:, used] = np.linalg.solve(blocks, right[..., None])[..., 0]

        guess = corrected(sign, theta, l1)
        is_wrong = ((guess != sign) | ~np.isfinite(theta)).any(axis=1)
        thetas[pending], is_found[pending] = theta, ~is_wrong
        if not is_wrong.any():
            break
        pending, sign, l1, l2, free = (each[is_wrong] for each in (pending, guess, l1, l2, free))
    return thetas / norms + 0.0, is_found  # with no −0
