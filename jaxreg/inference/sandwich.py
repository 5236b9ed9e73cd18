"""Sandwich covariances: heteroskedasticity-consistent and clustered.

Each is B·M·Bᵀ for the Hessian's inverse factor B. This module finds the meat M, in one more pass.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import as_array, is_missing
from jaxreg.data.dataset import ArrayDataset, Chunk
from jaxreg.design.design import Design, weigh_rows
from jaxreg.errors import InputError
from jaxreg.linalg.factors import sum_squares
from jaxreg.model.family import Family
from jaxreg.parallel import block_ranges, map_reduce
from jaxreg.solvers.problem import Estimate

LEVERAGE_POWERS = {"HC0": 0.0, "HC1": 0.0, "HC2": 0.5, "HC3": 1.0}


class Clustering(NamedTuple):
    order: ndarray  # the rows of positive weight, cluster by cluster
    starts: ndarray  # where each cluster begins in that order

    def among(self, is_kept: ndarray) -> "Clustering":
        """Return the clusters of only these rows."""
        is_kept = is_kept[self.order]
        sizes = np.add.reduceat(is_kept, self.starts, dtype=int)
        if np.count_nonzero(sizes) < 2:
            raise InputError("only one cluster has rows that are not separated; two are needed")
        return Clustering(self.order[is_kept], (np.cumsum(sizes) - sizes)[sizes > 0])


def sandwich_meat(
    design: Design, estimate: Estimate, kind: str, clustering: Clustering | None
) -> ndarray:
    """Return M for each target, (targets, rank, rank), with the usual small-sample corrections."""
    meat = _score_products(design, estimate, kind, clustering)
    loss = estimate.loss
    if not isinstance(loss, Family) or loss.is_canonical:
        return meat
    # B inverts the expected Hessian. A sandwich must hold for a wrong model too, so its bread is
    # the observed one.
    bread = np.linalg.inv(_observed_hessian(design, estimate, loss))
    return bread @ meat @ bread


def _observed_hessian(design: Design, estimate: Estimate, family: Family) -> ndarray:
    """Return BᵀHB for the Hessian H of the loss."""
    factor = estimate.covariance_factor
    assert factor is not None

    def visit(chunk: Chunk) -> ndarray:
        A = design.dense(chunk)[:, : design.n_params]
        predictions = A @ factor.theta + (0 if chunk.offset is None else chunk.offset)
        curvatures = family.curvature(predictions, chunk.y.astype(np.float64))
        whitened = A @ factor.inverse_factor
        return whitened.T @ (chunk.weights_or_ones()[:, None] * curvatures * whitened)

    return design.dataset.reduce(visit, np.add)


def _score_products(
    design: Design, estimate: Estimate, kind: str, clustering: Clustering | None
) -> ndarray:
    """Return the sum of the outer products of the rows' or the clusters' whitened scores."""
    assert estimate.covariance_factor is not None
    B = estimate.covariance_factor.inverse_factor
    n = design.dataset.n_obs
    df_resid = n - B.shape[1]
    if clustering is not None:
        count = len(clustering.starts)
        meat = _sum_over_clusters(design, estimate, B, clustering)
        return meat * count / (count - 1) * (n - 1) / df_resid

    def visit(chunk: Chunk) -> ndarray:
        A, residuals = _working_rows(design, estimate, chunk)
        whitened = A @ B
        if power := LEVERAGE_POWERS[kind]:
            slack = 1 - sum_squares(whitened.T)
            if (slack < 1e-10).any():
                raise InputError(
                    f"row {chunk.numbers[int(slack.argmin())]} has leverage 1, so "
                    f'{kind} is undefined; use cov="HC1", or drop the row'
                )
            residuals /= slack[:, None] ** power
        return np.array([_gram(whitened * residual[:, None]) for residual in residuals.T])

    return design.dataset.reduce(visit, np.add) * (n / df_resid if kind == "HC1" else 1)


def group_rows(clusters: Any, dataset: ArrayDataset) -> Clustering:
    labels = as_array(clusters)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.shape != (len(dataset.y),):
        raise InputError(f"X has {len(dataset.y)} rows but clusters has shape {labels.shape}")
    order = np.flatnonzero(dataset.is_used)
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
    return Clustering(order, starts)


def _working_rows(design: Design, estimate: Estimate, chunk: Chunk) -> tuple[ndarray, ndarray]:
    """Return the weighted rows of the design and their residuals, whose products are the scores."""
    assert estimate.covariance_factor is not None
    theta, p = estimate.covariance_factor.theta, design.n_params
    Z = design.dense(chunk)
    if not isinstance(estimate.loss, Family):
        Z = weigh_rows(Z, chunk.weights)
        return Z[:, :p], Z[:, p:] - Z[:, :p] @ theta
    # At the optimum, a likelihood is least squares on rows weighted by their information.
    predictions = Z[:, :p] @ theta + (0 if chunk.offset is None else chunk.offset)
    scores = estimate.loss.derivative(predictions, chunk.y.astype(np.float64))
    information = np.maximum(estimate.loss.information(predictions), 1e-200)
    weights = chunk.weights_or_ones()[:, None]
    return Z[:, :p] * np.sqrt(weights * information), -scores * np.sqrt(weights / information)


def _sum_over_clusters(
    design: Design, estimate: Estimate, B: ndarray, clustering: Clustering
) -> ndarray:
    dataset = design.dataset.in_memory()
    order, starts = clustering
    bounds = np.append(starts, len(order))
    width = len(design.shift)

    def visit(group: range) -> ndarray:
        first, end = bounds[group.start], bounds[group.stop]
        scores = np.zeros((design.n_targets, len(group), design.n_params))
        for part in block_ranges(end - first, width):
            places = np.arange(first + part.start, first + part.stop)
            A, residuals = _working_rows(design, estimate, dataset.take(order[places]))
            cluster = np.searchsorted(starts, places, side="right") - 1 - group.start
            present, begins = np.unique(cluster, return_index=True)
            for score, residual in zip(scores, residuals.T, strict=True):
                score[present] += np.add.reduceat(A * residual[:, None], begins)
        return np.array([_gram(score @ B) for score in scores])

    # Groups of whole clusters, about a chunk's rows each, so that no n×d array of scores forms.
    edges = [part.start for part in block_ranges(len(order), width)]
    cuts = np.unique(np.searchsorted(starts, [*edges, len(order)]))
    return map_reduce(visit, np.add, list(map(range, cuts[:-1], cuts[1:])))


def _gram(matrix: ndarray) -> ndarray:
    return matrix.T @ matrix
