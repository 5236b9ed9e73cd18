"""Huber's δ, estimated together with the coefficients from the median size of the residuals."""

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.data.dataset import Chunk
from jaxreg.design.evaluation import TargetDesign
from jaxreg.errors import ConvergenceError
from jaxreg.model.penalties import PenaltyWeights

_MEDIAN_TO_DELTA = 1.345 / 0.6745  # 95% efficient for Gaussian noise
_MAX_ROUNDS = 500
_MOST_GATHERED = 2**18  # residuals of a stream that may be held at once
_BITS = 14  # of the median, that each pass over a stream settles
_HALVES = np.array([1 - 1e-12, 1 + 1e-12]) / 2  # a tie takes the midpoint, as repeated rows would


class _Round(NamedTuple):
    delta: float
    gap: float  # the δ that the residuals call for, less this one
    theta: ndarray


def settle_delta(
    design: TargetDesign,
    penalty: PenaltyWeights,
    theta: ndarray,
    tolerance: float,
    solve_at: Callable[[float, ndarray, float], ndarray],
) -> ndarray:
    """Call solve_at(δ, start, precision) until δ = 1.345·median|r|/0.6745 for its answer.

    Return that answer. Early calls are rough. δ moves by secant steps, within the bounds so far.
    """
    y_size = design.target_spread()

    def least_delta(theta: ndarray) -> float:  # residuals below this are rounding
        return 16 * EPS * (design.length(theta) + y_size)

    def wanted_delta(theta: ndarray) -> float:
        return max(_MEDIAN_TO_DELTA * _median_residual(design, theta), least_delta(theta))

    delta = wanted_delta(theta)
    change = 1.0
    low, high = 0.0, math.inf
    last = None
    for _ in range(_MAX_ROUNDS):
        roughness = min(1e-5, 1e-5 * change**2)
        # Near a perfect fit, δ is far below the size of the predictions.
        relative = min(1.0, 30 * delta / (design.length(theta) + y_size))
        precision = max(tolerance, roughness * relative)
        theta = solve_at(delta, theta, precision)
        gap = wanted_delta(theta) - delta
        if abs(gap) <= 100 * tolerance * delta + least_delta(theta):
            return theta if precision == tolerance else solve_at(delta, theta, tolerance)

        change = abs(gap) / delta
        if change > 1e4 * max(roughness, tolerance):
            low, high = (delta, high) if gap > 0 else (low, delta)
        if high - low < abs(gap) / 100:  # a rough solve has misplaced one of them
            low, high = 0.0, math.inf
        now = _Round(delta, gap, theta)
        proposal = delta + gap
        if last is not None and delta != last.delta:
            proposal = _secant(last, now, least_delta(theta))
            if not low < proposal < high:
                proposal = (low + high) / 2 if high < math.inf else delta + gap
            # While no row changes sides, θ is linear in δ.
            ahead = theta + (theta - last.theta) * ((proposal - delta) / (delta - last.delta))
            theta = np.where(penalty.free | (ahead * theta > 0), ahead, 0)
        last = now
        delta = max(proposal, least_delta(theta))
    raise ConvergenceError("the estimate of Huber's delta has not settled; give Huber a delta")


def _secant(last: _Round, now: _Round, least: float) -> float:
    """Return the δ at which the gap would close, kept within a factor of the plain next δ."""
    delta, gap, _ = now
    fall = (last.gap - gap) / (delta - last.delta)
    if fall > 0:
        move = gap / max(fall, 1e-3)
    else:  # the gap is not closing, so stride out
        move = gap + (2 * (delta - last.delta) if gap * last.gap > 0 else 0)
    # If over half of the rows fit exactly, the secant leads straight to zero.
    most_fall = 1000 if abs(delta + move) < 1e-3 * delta else 4
    return min(max(delta + move, (delta + gap) / most_fall, least), 4 * (delta + gap))


def _median_residual(design: TargetDesign, theta: ndarray) -> float:
    """Return the exact weighted median of |r|, in bounded memory for a stream.

    Floats that are not negative sort as their bits do, so histograms of those close in on it.
    A range of sizes is given by its lowest bit pattern and by how many bits are still open.
    """
    dataset = design.dataset

    def sizes(chunk: Chunk) -> ndarray:
        return abs(chunk.y - design.predict(chunk, theta))[:, 0]

    if dataset.is_in_memory and dataset.in_memory().weights is None:  # which needs no sort
        values = np.concatenate(design.reduce(lambda chunk: [sizes(chunk)], operator.add))
        return float(np.median(values, overwrite_input=True))

    def within(chunk: Chunk, low: int, bits: int) -> tuple[ndarray, ndarray]:
        values = sizes(chunk)
        is_inside = slice(None) if bits == 63 else values.view(np.int64) >> bits == low >> bits
        return values[is_inside], chunk.weights_or_ones()[is_inside]

    @cache
    def histogram(low: int, bits: int) -> ndarray:
        def visit(chunk: Chunk) -> ndarray:
            values, weights = within(chunk, low, bits)
            bins = (values.view(np.int64) - low) >> max(bits - _BITS, 0)
            return np.array([np.bincount(bins, each, 2**_BITS) for each in (weights, None)])

        return design.reduce(visit, np.add)

    @cache
    def gathered(low: int, bits: int) -> tuple[ndarray, ndarray]:
        parts = design.reduce(lambda chunk: (within(chunk, low, bits),), operator.add)
        values, weights = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(values)
        return values[order], np.cumsum(weights[order])

    def size_at(weight: float) -> float:
        """Return the size below which the rows have this much weight."""
        low, bits = 0, 63
        count = 0 if dataset.is_in_memory else dataset.n_obs
        while count > _MOST_GATHERED and bits:
            weights, counts = histogram(low, bits)
            below = np.cumsum(weights)
            place = min(int(below.searchsorted(weight)), int(np.flatnonzero(counts)[-1]))
            count = counts[place]
            bits = max(bits - _BITS, 0)
            low += place << bits
            weight -= below[place - 1] if place else 0
        if not bits:
            return float(np.int64(low).view(np.float64))
        values, below = gathered(low, bits)
        return float(values[min(int(below.searchsorted(weight)), len(values) - 1)])

    return float(np.mean([size_at(each) for each in dataset.total_weight * _HALVES]))
