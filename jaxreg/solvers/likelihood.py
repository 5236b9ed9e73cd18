"""What a family's finished fit says: its deviance, its log-likelihood and Fisher's information."""

import math
import operator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk, Dataset, Products
from jaxreg.design.chunk_hessians import HessianRequest, weigh
from jaxreg.design.evaluation import Evaluation, TargetDesign
from jaxreg.linalg.factors import invert_upper, qr_factor
from jaxreg.model.families import NegativeBinomial, Poisson
from jaxreg.model.family import Family
from jaxreg.model.losses import Loss
from jaxreg.solvers.newton import NewtonState


class FamilyStatistics(NamedTuple):
    log_likelihood: float
    deviance: float
    pearson: float = math.nan  # χ²
    inverse_factor: ndarray | None = None  # B, with BBᵀ the inverse of Fisher's information


def family_statistics(
    design: TargetDesign, family: Family, state: NewtonState, has_errors: bool
) -> FamilyStatistics:
    """Return the statistics at Newton's answer. Only a fit that `has_errors` gets the last two."""
    dataset = design.dataset
    theta, point, hessian, *_ = state
    request = None
    if has_errors and hessian is not None:
        request = HessianRequest(hessian.request.entries, hessian.is_ill_conditioned)
    # Under a canonical link, Newton's last Hessian is Fisher's information already.
    has_information = (
        family.is_canonical
        and point is not None
        and isinstance(point.hessian, ndarray)
        and not (hessian is None or hessian.is_damped or hessian.is_ill_conditioned)
    )
    if (has_information or not has_errors) and (
        known := _without_a_pass(dataset, family, theta, point)
    ):
        assert point is not None
        if not has_errors:
            return FamilyStatistics(*known)
        factor = _inverse_factor(design, point, request)
        return FamilyStatistics(*known, dataset.total_weight * point.pearson, factor)

    if has_errors:
        at = design.evaluate(_Statistics(family), theta, request)
        deviance = dataset.total_weight * (at.value or 0.0)
        pearson = dataset.total_weight * at.score_size**2
        factor = _inverse_factor(design, at, request)
    else:
        deviance, pearson = design.reduce(partial(_sum_deviance, design, family, theta), np.add)
        factor = np.empty((0, 0))
    dispersion = 1.0
    if family.has_dispersion:
        dispersion = max(pearson / max(dataset.n_obs - factor.shape[1], 1), 1e-200)
    best = 0.0 if family.is_classifier else _saturated_log_likelihood(design, family, dispersion)
    log_likelihood = best - deviance / (2 * dispersion)
    if not has_errors:
        return FamilyStatistics(log_likelihood, deviance)
    return FamilyStatistics(log_likelihood, deviance, pearson, factor)


def _sum_deviance(design: TargetDesign, family: Family, theta: ndarray, chunk: Chunk) -> ndarray:
    """Return a chunk's deviance, and its χ² if the log-likelihood needs a dispersion."""
    predictions = design.predict(chunk, theta)
    squares = 0.0
    if family.has_dispersion and _has_likelihood(family):
        squares = weigh(chunk, family.pearson_residual(predictions, chunk.y) ** 2).sum()
    return np.array([weigh(chunk, _deviances(family, predictions, chunk.y)).sum(), squares])


def _has_likelihood(family: Family) -> bool:
    return type(family).saturated_log_likelihood is not Family.saturated_log_likelihood


def _deviances(family: Family, prediction: ndarray, y: ndarray) -> ndarray:
    if family.is_classifier:  # whose saturated model has no loss
        return 2 * family.evaluate(prediction, y)[0]
    return family.deviance(prediction, y)


def _inverse_factor(
    design: TargetDesign, at: Evaluation, request: HessianRequest | None
) -> ndarray:
    """Return B with BBᵀ the inverse of the requested Hessian, summed over the rows."""
    factor = np.zeros((len(at.theta), len(request.entries) if request else 0))
    if request is not None:
        assert isinstance(at.hessian, ndarray)
        R = qr_factor(at.hessian.T)
        factor[request.entries] = invert_upper(R) / math.sqrt(design.dataset.total_weight)
    return factor


def _saturated_log_likelihood(design: TargetDesign, family: Family, dispersion: float) -> float:
    if not _has_likelihood(family):
        return math.nan

    def visit(chunk: Chunk) -> float:
        y = chunk.y[:, design.targets or slice(None)].astype(np.float64, copy=False)
        weights = np.ones((1, 1)) if chunk.weights is None else chunk.weights[:, None]
        return float(family.saturated_log_likelihood(y, weights, dispersion).sum())

    return design.dataset.reduce(visit, operator.add, Products(1, 1))


def _without_a_pass(
    dataset: Dataset, family: Family, theta: ndarray, near: Evaluation | None
) -> tuple[float, float] | None:
    """Return the log-likelihood and the deviance from the solver's last evaluation, if it can."""
    if near is None or near.value is None:
        return None
    total = dataset.total_weight * (near.value + near.gradient @ (theta - near.theta))
    if family.is_classifier:
        return -total, 2 * max(total, 0)

    # That sum lacks only a term in y alone, which for small counts a table of them supplies.
    is_precise = near.value_rounding / 64 < 1e-13
    if not (is_precise and isinstance(family, Poisson | NegativeBinomial)):
        return None
    if (weights := _weight_of_each_count(dataset)) is None:
        return None
    counts = np.arange(len(weights), dtype=float)
    deviance = 2 * max(total - weights @ family.evaluate(family.link(counts), counts)[0], 0)
    return family.saturated_log_likelihood(counts, weights, 1.0).sum() - deviance / 2, deviance


def _weight_of_each_count(dataset: Dataset) -> ndarray | None:
    """Return the total weight of the rows with y = 0, 1, 2, …, if y is one column of such."""
    if not dataset.is_in_memory or dataset.n_targets > 1:
        return None
    arrays = dataset.in_memory()
    y = arrays.y[:, 0]
    if arrays.n_obs < len(y) or y.max() >= 2**16:
        return None
    whole = y.astype(int)
    return np.bincount(whole, arrays.weights) if (y == whole).all() else None


@dataclass(frozen=True)
class _Statistics(Loss):
    """Stands in for a family in a pass, which then finds the family's statistics.

    The value is the deviance, the score is Pearson's residual, and the curvature is Fisher's
    information.
    """

    family: Family

    def evaluate(self, prediction: ndarray, y: ndarray) -> tuple[ndarray, ndarray, ndarray]:
        family = self.family
        information = np.maximum(family.information(prediction), 1e-200)
        residuals = family.derivative(prediction, y) / np.sqrt(information)
        return _deviances(family, prediction, y), residuals, information
