"""The mean loss along a path, on rows that it was or was not fitted to."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk, Rows
from jaxreg.data.splits import Folds
from jaxreg.design.design import Design
from jaxreg.design.scaling import column_statistics, merge_statistics, scaling_of
from jaxreg.design.statistics import RESOLVED_RSS, Summary, summarise_rows
from jaxreg.model.losses import SQUARED, Loss
from jaxreg.model.scaling import Method, Scaling

_MOST_GROUPS = 64
_MOST_CELLS = 2**26  # in all the groups' summaries


def mean_losses(design: Design, loss: Loss, thetas: ndarray) -> ndarray:
    """(2, λ): the weighted mean of the rows' losses at each θ, and of their squares."""
    p, k = thetas.shape[1:]

    def visit(block: Chunk) -> ndarray:
        Z = design.unweighted(block)
        y, offset = Z[:, None, p:], np.zeros(1)
        if not loss.follows_residual:
            y = block.y[:, None].astype(np.float64)
            offset = offset if block.offset is None else block.offset[:, None]
        weights, sums = np.ones(len(Z)) if block.weights is None else block.weights, []
        for part in np.array_split(
            thetas, min(-(-len(Z) * k * len(thetas) // 2**18), len(thetas)) or 1
        ):
            predictions = (Z[:, :p] @ np.hstack(list(part))).reshape(len(Z), len(part), k)
            values = loss.value(predictions + offset, y).sum(axis=2)
            sums.append([weights @ values, weights @ values**2])
        # A row of a class that the fit lacks has no loss, and does not count.
        total = weights @ block.y.any(axis=1) if loss.is_joint else weights.sum()
        return np.vstack([np.hstack(sums), np.full(len(thetas), total)])

    with np.errstate(over="ignore", invalid="ignore"):
        sums = design.rows.reduce(visit, np.add)
        return sums[:2] / (sums[2] if loss.is_joint else design.rows.total_weight)


class Part(NamedTuple):
    """Some of a design's rows, with their summary."""

    design: Design
    summary: Summary

    def mean_losses(self, thetas: ndarray) -> ndarray:
        """Of squared loss at each θ, from the summary unless that would cancel."""
        rss, size = (each.sum(axis=1) for each in self.summary.rss(thetas))
        if (rss > RESOLVED_RSS * size).all():
            return rss / (2 * self.design.rows.total_weight)
        return mean_losses(self.design, SQUARED, thetas)[0]

    def suits_summary(self) -> bool:
        """Whether these rows outnumber the columns, and lie near the shift of all the rows."""
        squares, sums = self.summary.moments
        spread = self.design.about_mean(squares, sums)
        return not self.design.is_wide and (spread >= 1e-3 * squares)[self.design.lead :].all()


class GroupSummaries:
    """Squared loss on k folds from one pass: a summary for each group of rows, merged."""

    def __init__(self, design: Design, folds: Folds, scale: Method | None) -> None:
        self._design, self._folds, self._scale = design, folds, scale
        weights, order = design.rows.weights, np.argsort(folds.group, kind="stable")
        groups = np.split(
            order, np.cumsum(np.bincount(folds.group, minlength=folds.train.shape[1]))[:-1]
        )
        with np.errstate(invalid="ignore", over="ignore"):
            self._summaries = [summarise_rows(design, numbers) for numbers in groups]
            self.whole = reduce(Summary.merge, self._summaries)
        design.check_values(self.whole.moments[0])
        self._weights = np.ones(len(order)) if weights is None else weights
        if scale == "zscore" and design.lead:
            p = design.inputs
            self._centred = design
            self._statistics = [
                np.array([s.gram[0], s.gram.diagonal()])[:, :p] for s in self._summaries
            ]
        elif scale is not None:
            self._centred = design.centred
            self._statistics = [column_statistics(self._centred, scale, each) for each in groups]

    @staticmethod
    def suit(design: Design, folds: Folds) -> bool:
        groups = folds.train.shape[1]
        if design.rows.terms.is_centred:  # its scaling is not that of the design's columns
            return False
        return not design.is_wide and groups <= min(_MOST_GROUPS, _MOST_CELLS / design.inputs**2)

    def scaling(self, counts: ndarray | None, rows: Rows) -> Scaling | None:
        """What these rows give. They are so many times each group, or by default all of them."""
        if self._scale is None:
            return None
        counts = np.ones(len(self._statistics), int) if counts is None else counts
        own = (self._statistics[at] for at in np.repeat(np.arange(len(counts)), counts))
        found = reduce(merge_statistics, own)
        return scaling_of(self._centred.on(rows), self._scale, bool(self._design.lead), found)

    def part(self, counts: ndarray) -> Part:
        """The rows that are so many times each group."""
        # Sums of the groups, never differences from the whole: those would cancel.
        pairs = zip(self._summaries, counts.tolist(), strict=True)
        own = (
            each if count == 1 else Summary(*(count * a for a in each))
            for each, count in pairs
            if count
        )
        weights = self._weights * counts[self._folds.group]
        used, total = int(np.count_nonzero(weights)), float(weights.sum(dtype=np.float64))
        rows = replace(self._design.rows, weights=weights, n_obs=used, total_weight=total)
        return Part(self._design.on(rows), reduce(Summary.merge, own))
