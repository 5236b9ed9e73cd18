"""Sandwich covariances: heteroskedasticity-consistent and clustered.

Each is B·M·Bᵀ for the inverse factor B. This module finds M, in one more pass over the rows.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import as_array, is_missing
from jaxreg.data.dataset import Chunk, Rows
from jaxreg.data.matrices import block_ranges
from jaxreg.design.design import Design
from jaxreg.errors import InputError
from jaxreg.linalg.factors import sum_squares
from jaxreg.parallel import map_reduce
from jaxreg.solvers.problem import Estimate

_LEVERAGE_POWERS = {"HC0": 0.0, "HC1": 0.0, "HC2": 0.5, "HC3": 1.0}
KINDS = ("classical", *_LEVERAGE_POWERS, "cluster")
_SPELLINGS = {kind.lower(): kind for kind in KINDS} | {"clustered": "cluster"}


class CovarianceChoice(NamedTuple):
    """A checked choice of covariance."""

    kind: str
    order: ndarray | None = None  # the rows of positive weight, cluster by cluster
    starts: ndarray | None = None  # where each cluster begins in that order


CLASSICAL = CovarianceChoice("classical")


def check_covariance(cov: Any, clusters: Any, rows: Rows | None) -> CovarianceChoice:
    """`rows` is None if they are scattered."""
    kind = _SPELLINGS.get(cov.lower()) if isinstance(cov, str) else None
    if kind is None:
        raise InputError(f"cov must be one of {KINDS}, not {cov!r}")
    if clusters is None:
        if kind == "cluster":
            raise InputError('cov="cluster" needs clusters=, a label for each row')
        return CovarianceChoice(kind)
    if rows is None:
        raise InputError("clustered errors need all the rows in one array")
    if kind in _LEVERAGE_POWERS:
        raise InputError(f'clusters= goes with cov="cluster", not with cov="{kind}"')

    labels = as_array(clusters)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.shape != (len(rows.X),):
        raise InputError(f"X has {len(rows.X)} rows but clusters has shape {labels.shape}")
    order = np.arange(len(labels)) if rows.weights is None else np.flatnonzero(rows.weights)
    if (missing := is_missing(labels[order])).any():
        raise InputError(f"clusters has a missing label at row {order[missing].min()}")
    try:
        order = order[np.argsort(labels[order], kind="stable")]
    except TypeError as error:
        raise InputError("clusters mixes text and numbers") from error
    labels = labels[order]
    starts = np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))
    if len(starts) < 2:
        raise InputError("clusters holds one label; clustered errors need at least two")
    return CovarianceChoice("cluster", order, starts)


def sandwich_meat(design: Design, estimate: Estimate, request: CovarianceChoice) -> ndarray:
    """M for each target, (k, r, r), with the usual small-sample corrections."""
    assert estimate.covariance_factor is not None
    B, p, n = estimate.covariance_factor.inverse_factor, design.inputs, design.rows.n_obs
    df_resid = n - B.shape[1]
    theta = estimate.covariance_factor.theta

    def inputs_and_residuals(block: Chunk) -> tuple[ndarray, ndarray]:
        if estimate.loss.is_quadratic:
            Z = design.weighted(block)
            return Z[:, :p], Z[:, p:] - Z[:, :p] @ theta
        # At the optimum, a likelihood is least squares on rows weighted by their curvature.
        A = design.unweighted(block)[:, :p]
        prediction = A @ theta + (0 if block.offset is None else block.offset)
        _, derivative, curvature = estimate.loss.evaluate(prediction, block.y.astype(np.float64))
        weights = 1 if block.weights is None else block.weights[:, None]
        curvature = np.maximum(curvature, 1e-200)
        return A * np.sqrt(weights * curvature), -derivative * np.sqrt(weights / curvature)

    def by_row(block: Chunk) -> ndarray:
        A, residuals = inputs_and_residuals(block)
        white = A @ B
        if power := _LEVERAGE_POWERS[request.kind]:
            slack = 1 - sum_squares(white.T)
            if (slack < 1e-10).any():
                raise InputError(
                    f"row {block.numbers[int(slack.argmin())]} has leverage 1, so "
                    f'{request.kind} is undefined; use cov="HC1", or drop the row'
                )
            residuals /= slack[:, None] ** power
        return np.array([_gram(white * residual[:, None]) for residual in residuals.T])

    order, starts = request.order, request.starts
    if order is None or starts is None:
        return design.rows.reduce(by_row, np.add) * (n / df_resid if request.kind == "HC1" else 1)

    def by_cluster(group: range) -> ndarray:
        first, end = starts[group.start], starts[group.stop] if group.stop < len(starts) else n
        scores = np.zeros((len(estimate.b), len(group), p))
        for part in block_ranges(end - first, design.width):
            places = np.arange(first + part.start, first + part.stop)
            A, residuals = inputs_and_residuals(design.rows.take(order[places]))
            cluster = np.searchsorted(starts, places, side="right") - 1 - group.start
            present, begins = np.unique(cluster, return_index=True)
            for score, residual in zip(scores, residuals.T, strict=True):
                score[present] += np.add.reduceat(A * residual[:, None], begins)
        return np.array([_gram(score @ B) for score in scores])

    # Groups of whole clusters, about a block's rows each, so that no n×d array of scores forms.
    count = len(starts)
    cuts = np.unique(
        np.searchsorted(starts, [*(part.start for part in block_ranges(n, design.width)), n])
    )
    meat = map_reduce(by_cluster, np.add, list(map(range, cuts[:-1], cuts[1:])))
    return meat * count / (count - 1) * (n - 1) / df_resid


def _gram(matrix: ndarray) -> ndarray:
    return matrix.T @ matrix
