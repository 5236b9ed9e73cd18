"""What a family's finished fit says: its deviance, its log-likelihood and Fisher's information."""

import math
import operator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk, Dataset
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
    dataset, theta, point = design.dataset, state.theta, state.point
    factor = _inverse_information_factor(design, family, state) if has_errors else None
    pearson = dataset.total_weight * point.pearson if point else math.nan
    known = _without_a_pass(dataset, family, theta, point)
    if known is None or (has_errors and math.isnan(pearson)):
        rank = 0 if factor is None else factor.shape[1]
        log_likelihood, deviance, pearson = _from_a_pass(design, family, theta, has_errors, rank)
    else:
        log_likelihood, deviance = known
    return FamilyStatistics(log_likelihood, deviance, pearson if has_errors else math.nan, factor)


def _from_a_pass(
    design: TargetDesign, family: Family, theta: ndarray, wants_pearson: bool, rank: int
) -> tuple[float, float, float]:
    """Return the log-likelihood, the deviance and, if it is wanted or needed, Pearson's χ²."""
    # The saturated model's likelihood may depend on the dispersion, and then waits for a pass.
    has_likelihood = type(family).saturated_log_likelihood is not Family.saturated_log_likelihood
    needs_dispersion = family.has_dispersion and has_likelihood

    def saturated(chunk: Chunk, dispersion: float) -> float:
        weights = np.ones((1, 1)) if chunk.weights is None else chunk.weights[:, None]
        return float(family.saturated_log_likelihood(chunk.y, weights, dispersion).sum())

    def visit(chunk: Chunk) -> ndarray:
        predictions = design.predict(chunk, theta)
        squares = math.nan
        if wants_pearson or needs_dispersion:
            squares = weigh(chunk, family.pearson_residual(predictions, chunk.y) ** 2).sum()
        if family.is_classifier:  # whose saturated model has no loss
            losses = family.evaluate(predictions, chunk.y)[0]
            return np.array([0, 2 * weigh(chunk, losses).sum(), squares])
        best = math.nan if family.has_dispersion else saturated(chunk, 1.0)
        return np.array([best, weigh(chunk, family.deviance(predictions, chunk.y)).sum(), squares])

    best, deviance, pearson = design.reduce(visit, np.add).tolist()
    dispersion = 1.0
    if needs_dispersion:
        dispersion = max(pearson / max(design.dataset.n_obs - rank, 1), 1e-200)
        best = design.reduce(partial(saturated, dispersion=dispersion), operator.add)
    return best - deviance / (2 * dispersion), deviance, pearson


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


def _inverse_information_factor(
    design: TargetDesign, family: Family, state: NewtonState
) -> ndarray:
    theta, point, hessian, *_ = state
    if point is None or hessian is None:  # there was nothing to solve for
        return np.zeros((len(theta), 0))
    entries, by_qr = hessian.request.entries, hessian.is_ill_conditioned
    root = point.hessian
    # Under a canonical link, Newton's last Hessian is Fisher's information already.
    if not (family.is_canonical and isinstance(root, ndarray)) or hessian.is_damped or by_qr:
        root = design.evaluate(_Information(family), theta, HessianRequest(entries, by_qr)).hessian
    assert isinstance(root, ndarray)
    factor = np.zeros((len(theta), len(entries)))
    factor[entries] = invert_upper(qr_factor(root.T)) / math.sqrt(design.dataset.total_weight)
    return factor


@dataclass(frozen=True)
class _Information(Loss):
    """Stands in for a family in a pass whose Hessian is to be Fisher's information."""

    family: Family

    def evaluate(self, prediction: ndarray, y: ndarray) -> tuple[ndarray, ndarray, ndarray]:
        zero = np.zeros(prediction.shape)
        return zero, zero, np.maximum(self.family.information(prediction), 1e-200)
