"""One chunk's part of the Hessian, damped as a solver requests."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk
from jaxreg.linalg.factors import qr_factor
from jaxreg.model.softmax import softmax_hessian, softmax_hessian_root


class HessianRequest(NamedTuple):
    """Which Hessian a pass is to make, and how it is to be damped."""

    entries: ndarray  # of θ
    by_qr: bool = False  # for when a Gram matrix would lose too many digits
    # Each row's curvature gains |score|/radius, which bounds a step's effect by about the radius.
    radius: float = math.inf
    # Each row's curvature is at least this share of score/residual. At 1, the step is that of
    # iteratively reweighted least squares, which is safe wherever the loss is flat.
    reweighting: float = 0.0
    as_operator: ndarray | None = None  # for products alone; this is the ridge that will be added
    budget: int = 0  # the most Hessian-vector products that one solve may take
    as_matrix: bool = False  # the Hessian itself, in place of a root of it


def weigh(chunk: Chunk, values: ndarray) -> ndarray:
    return values if chunk.weights is None else chunk.weights[:, None] * values


def damp(
    request: HessianRequest, curvatures: ndarray, scores: ndarray, predictions: ndarray, y: ndarray
) -> ndarray:
    if request.radius < math.inf:
        curvatures = curvatures + abs(scores) / request.radius
    if request.reweighting:
        distances = abs(predictions - y)
        secants = abs(scores) / np.where(distances > 0, distances, np.inf)
        curvatures = np.maximum(curvatures, request.reweighting * secants)
    return curvatures


def chunk_hessian(chunk: Chunk, curvatures: ndarray, entries: ndarray, as_rows: bool) -> ndarray:
    """Return the chunk's part of the Hessian, or with `as_rows` rows whose Gram matrix that is."""
    weights = weigh(chunk, curvatures)
    if as_rows:
        return compressed(chunk.X.dense(entries) * np.sqrt(weights))
    return chunk.X.gram(weights, entries)


def chunk_softmax_hessian(
    chunk: Chunk, curvatures: ndarray, probabilities: ndarray, entries: ndarray, as_rows: bool
) -> ndarray:
    k = probabilities.shape[1]
    columns, places = np.unique(entries // k, return_inverse=True)
    A = chunk.X.dense(columns)
    if chunk.weights is not None:
        A = A * np.sqrt(chunk.weights)[:, None]
    if as_rows:
        rows = A[:, None, places] * softmax_hessian_root(probabilities)[:, :, entries % k]
        return compressed(rows.reshape(-1, len(entries)))
    wanted = places * k + entries % k
    return softmax_hessian(A, curvatures, probabilities)[np.ix_(wanted, wanted)]


def difference_if_definite(positive: ndarray, negative: ndarray) -> ndarray:
    """Return the Hessian of these two parts if it is positive definite, and else the first."""
    try:
        np.linalg.cholesky(positive - negative)
    except np.linalg.LinAlgError:
        return positive
    return positive - negative


def compressed(rows: ndarray) -> ndarray:
    """Return no more rows than columns, with the same Gram matrix."""
    return qr_factor(rows) if len(rows) > rows.shape[1] else rows
