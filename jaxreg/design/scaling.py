"""Learning the scaling of a design's terms."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk, column_extremes, merge_extremes
from jaxreg.design.design import Design
from jaxreg.design.statistics import SufficientStatistics, about_mean
from jaxreg.errors import InputError
from jaxreg.model.scaling import Method, Scaling, from_statistics


class ColumnMoments(NamedTuple):
    """What a scaling needs of each column of a design with an intercept."""

    sums: ndarray  # weighted, like the squares
    squares: ndarray
    extremes: ndarray | None  # the least and the greatest values, which "zscore" does without

    @staticmethod
    def of(statistics: SufficientStatistics) -> "ColumnMoments":
        """Read the moments off sufficient statistics, with no pass."""
        extremes = None if statistics.extremes is None else statistics.extremes - statistics.shift
        return ColumnMoments(statistics.sums(), statistics.squares, extremes)

    def merge(self, other: "ColumnMoments") -> "ColumnMoments":
        extremes = None
        if self.extremes is not None and other.extremes is not None:
            extremes = merge_extremes(self.extremes, other.extremes)
        return ColumnMoments(self.sums + other.sums, self.squares + other.squares, extremes)


def measure_moments(design: Design, method: Method, among: ndarray | None = None) -> ColumnMoments:
    """Make a pass over rows in memory, or over those of them with the numbers `among`."""

    def visit(chunk: Chunk) -> ColumnMoments:
        Z = design.dense(chunk)
        extremes = None if method == "zscore" else column_extremes(Z)
        weights = chunk.weights_or_ones()
        sums = weights @ Z
        return ColumnMoments(sums, weights @ np.square(Z, out=Z), extremes)

    with np.errstate(invalid="ignore", over="ignore"):
        return design.dataset.in_memory().reduce(visit, ColumnMoments.merge, among=among)


def learn_design_scaling(design: Design, method: Method) -> Scaling:
    """Return the scaling of the user's own terms. It centres them only if there is an intercept."""
    if design.dataset.schema.is_centred:
        measured = type(design)(design.dataset.uncentred(), True)
    else:
        measured = design.with_intercept()
    if measured.dataset.is_in_memory:
        moments = measure_moments(measured, method)
        measured.check_values(moments.squares)
    else:
        moments = ColumnMoments.of(measured.statistics())
        if method != "zscore" and moments.extremes is None:
            raise InputError('a RowSummary keeps no extremes, so its only scale is "zscore"')
    return scaling_from_moments(measured, method, design.has_intercept, moments)


def scaling_from_moments(
    measured: Design, method: Method, centre: bool, moments: ColumnMoments
) -> Scaling:
    """Return the scaling of a design's terms, given the moments of its columns."""
    schema, total = measured.dataset.schema, measured.dataset.total_weight
    shift = measured.term_part(measured.shift)
    sums = measured.term_part(moments.sums)
    variance = about_mean(measured.term_part(moments.squares), sums, total) / total
    variance *= variance > schema.absolute_rounding**2
    low = high = None
    if moments.extremes is not None:
        low, high = shift + measured.term_part(moments.extremes.T).T
    mean = shift + sums / total
    return from_statistics(method, centre, mean, variance, low, high, schema.rounding)
