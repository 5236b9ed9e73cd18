"""The mean loss along a path, and the statistics of all the folds from one pass."""

import math
from functools import reduce

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk, Products
from jaxreg.data.splits import Folds
from jaxreg.design.design import RESOLVED_RSS, Design
from jaxreg.design.scaling import scaling_from_moments
from jaxreg.design.statistics import ColumnMoments, CrossProducts
from jaxreg.linalg.blocks import Block
from jaxreg.model.losses import SQUARED, Loss
from jaxreg.model.scaling import Method

_MOST_PREDICTIONS = 2**18  # that are held at once
_MOST_GROUPS = 64
_MOST_CELLS = 2**26  # in all the groups' Gram matrices


def mean_losses(design: Design, loss: Loss, thetas: ndarray) -> ndarray:
    """Return the weighted mean of the rows' losses at each θ, and below it their mean square."""
    k = thetas.shape[2]
    products = Products(thetas.size, k)

    def sum_losses(A: Block, y: ndarray, weights: ndarray, offset: ndarray | float) -> ndarray:
        parts = min(math.ceil(len(y) * k * len(thetas) / _MOST_PREDICTIONS), len(thetas)) or 1
        sums = []
        for part in np.array_split(thetas, parts):
            predictions = A.matvec(np.hstack(list(part))).reshape(len(y), len(part), k)
            values = loss.value(predictions + offset, y[:, None]).sum(axis=2)
            sums.append([weights @ values, weights @ values**2])
        return np.hstack(sums)

    def from_residuals(A: Block, y: ndarray, weights: ndarray | None) -> ndarray:
        return sum_losses(A, y, np.ones(len(y)) if weights is None else weights, 0.0)

    def from_targets(chunk: Chunk) -> ndarray:
        weights = chunk.weights_or_ones()
        offset = 0.0 if chunk.offset is None else chunk.offset[:, None]
        sums = sum_losses(design.block(chunk), chunk.y.astype(np.float64), weights, offset)
        # A row of a class that the fit lacks has no loss, and does not count.
        total = weights @ chunk.y.any(axis=1) if loss.is_joint else weights.sum()
        return np.vstack([sums, np.full(len(thetas), total)])

    with np.errstate(over="ignore", invalid="ignore"):
        if loss.follows_residual:
            return (
                design.reduce_blocks(from_residuals, np.add, products) / design.dataset.total_weight
            )
        sums = design.dataset.reduce(from_targets, np.add, products)
        return sums[:2] / sums[2]


def mean_squared_losses(design: Design, thetas: ndarray) -> ndarray:
    """Return the mean of ½r² at each θ, from the design's statistics unless those would cancel."""
    if design.has_statistics and (statistics := design.statistics()).products is not None:
        rss, size = (each.sum(axis=1) for each in statistics.rss(thetas))
        if (rss > RESOLVED_RSS * design.gram_rounding * size).all():
            return rss / (2 * design.dataset.total_weight)
    return mean_losses(design, SQUARED, thetas)[0]


class FoldDesigns:
    """The designs of all the folds under squared loss, from one pass over rows in memory.

    Every fold is a union of groups of rows, so its statistics are the sum of theirs. They are never
    taken as a difference from the whole, which would cancel.
    """

    def __init__(self, design: Design, folds: Folds, scale: Method | None) -> None:
        self._design = design
        self._dataset = dataset = design.dataset.in_memory()
        self._folds = folds
        self._scale = scale
        sizes = np.bincount(folds.group, minlength=folds.train.shape[1])
        groups = np.split(np.argsort(folds.group, kind="stable"), np.cumsum(sizes)[:-1])
        with np.errstate(invalid="ignore", over="ignore"):
            self._products = [
                dataset.reduce(
                    design.cross_products, CrossProducts.merge, design.gram_pass, numbers
                )
                for numbers in groups
            ]
            whole = design.wrap(reduce(CrossProducts.merge, self._products))
        design.check_values(whole.squares)

        if scale == "zscore" and design.has_intercept:
            self._moments = [ColumnMoments.of(design.wrap(each)) for each in self._products]
        elif scale is not None:
            self._moments = [
                design.with_intercept().measure_moments(scale != "zscore", g) for g in groups
            ]
        self.whole = self.with_scaling(design.on(dataset, whole), np.ones(len(groups), int))

    @staticmethod
    def suit(design: Design, folds: Folds) -> bool:
        if design.is_wide or design.dataset.schema.is_centred:  # whose scaling is of other columns
            return False
        return folds.train.shape[1] <= min(_MOST_GROUPS, _MOST_CELLS / design.n_params**2)

    def design(self, counts: ndarray) -> Design:
        """Return the design of the rows that are so many times each group."""
        products = (
            each if count == 1 else CrossProducts(*(count * part for part in each))
            for each, count in zip(self._products, counts.tolist(), strict=True)
            if count
        )
        design = self._design.on(self._dataset.reweighted(counts[self._folds.group]))
        return design.on(design.dataset, design.wrap(reduce(CrossProducts.merge, products)))

    def training_design(self, counts: ndarray) -> Design | None:
        """Return such a design with its scaling, or None if it needs a pass of its own.

        It does if its rows are fewer than its columns, or lie far from the shift of all the rows.
        """
        design = self.design(counts)
        statistics = design.statistics()
        is_near = statistics.centred_squares() >= 1e-3 * statistics.squares
        if design.is_wide or not (
            design.term_part(is_near).all() and is_near[design.n_params :].all()
        ):
            return None
        return self.with_scaling(design, counts)

    def with_scaling(self, design: Design, counts: ndarray) -> Design:
        if self._scale is None:
            return design
        moments = (self._moments[at] for at in np.repeat(np.arange(len(counts)), counts))
        measured = self._design.with_intercept().on(design.dataset)
        merged = reduce(ColumnMoments.merge, moments)
        scaling = scaling_from_moments(measured, self._scale, design.has_intercept, merged)
        return design.with_scaling(scaling)
