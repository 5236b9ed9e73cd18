"""The statistics of each column that a scaling needs."""

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk
from jaxreg.design.design import Design
from jaxreg.model.scaling import Method, Scaling, from_statistics


def measure_scaling(design: Design, method: Method) -> Scaling:
    """The scaling of the terms, from one pass."""
    centred = design.centred
    found = column_statistics(centred, method)
    centred.check_values(found[1])
    return scaling_of(centred, method, bool(design.lead), found)


def column_statistics(centred: Design, method: Method, numbers: ndarray | None = None) -> ndarray:
    """Weighted sums of Z and of Z² and, unless for "zscore", the largest of Z and of −Z."""

    def visit(block: Chunk) -> ndarray:
        Z = centred.unweighted(block)
        weights = np.ones(len(Z)) if block.weights is None else block.weights
        extremes = []
        if method != "zscore":
            extremes = [Z.max(axis=0, initial=-np.inf), -Z.min(axis=0, initial=np.inf)]
        sums = weights @ Z
        return np.array([sums, weights @ np.square(Z, out=Z), *extremes])

    with np.errstate(invalid="ignore", over="ignore"):
        return centred.rows.reduce(visit, merge_statistics, numbers)


def merge_statistics(a: ndarray, b: ndarray) -> ndarray:
    return np.vstack([a[:2] + b[:2], np.maximum(a[2:], b[2:])])


def scaling_of(centred: Design, method: Method, centre: bool, statistics: ndarray) -> Scaling:
    weight, terms = centred.rows.total_weight, slice(1, centred.inputs)
    shift, (sums, squares, *extremes) = centred.shift[terms], statistics[:, terms]
    high, low = (shift + extremes[0], shift - extremes[1]) if extremes else (None, None)
    variance, eps = centred.about_mean(squares, sums) / weight, centred.rows.terms.rounding
    variance *= variance > centred.rows.terms.absolute_rounding**2
    return from_statistics(method, centre, shift + sums / weight, variance, low, high, eps)
