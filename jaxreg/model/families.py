"""Negative log-likelihoods for two classes, many classes and counts, and the softmax Hessian."""

import math
from dataclasses import dataclass, field

import numpy as np

from jaxreg.backend import AnyArray, log_gamma, namespace, register
from jaxreg.model.losses import Loss

_TINY = 1e-30  # stands in for a probability or a mean of zero, in either precision
_LARGE_COUNT = 50  # from this count on, three terms of Stirling's series are exact to rounding


@register
@dataclass(frozen=True)
class Logistic(Loss):
    """log(1 + exp(z)) − yz, for the log-odds z = x·w + b and y of 0 or 1."""

    title = "Logistic regression"
    max_curvature = 0.25
    domain = (0, 1)
    is_likelihood = is_classifier = True

    def value(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        xp = namespace(prediction)
        return (1 - y) * xp.logaddexp(0, prediction) + y * xp.logaddexp(0, -prediction)

    def derivative(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        # This is σ(z) − y, which as written would round to zero for a confident prediction.
        xp = namespace(prediction)
        limit = math.log(xp.finfo(prediction.dtype).max) / 3  # autodiff takes powers of the odds
        odds = xp.exp(xp.minimum(prediction, limit))
        return ((1 - y) * odds - y) / (1 + odds)

    def curvature(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return self.inverse_link(prediction) * self.inverse_link(-prediction)

    def evaluate(self, prediction: AnyArray, y: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        xp = namespace(prediction)
        odds = xp.exp(-abs(prediction))  # of the less likely class; the only exponential
        likely = 1 / (1 + odds)
        unlikely = odds * likely
        miss = (~xp.signbit(prediction)).astype(y.dtype) - y  # the predicted class less y
        derivative = miss - xp.copysign(unlikely, prediction)
        return xp.log1p(odds) + miss * prediction, derivative, likely * unlikely

    def inverse_link(self, prediction: AnyArray) -> AnyArray:
        xp = namespace(prediction)
        odds = xp.exp(xp.where(prediction < 0, prediction, -prediction))
        return xp.where(prediction < 0, odds, 1) / (1 + odds)

    def link(self, mean: AnyArray) -> AnyArray:
        return _log(mean) - _log(1 - mean)

    def growth_rate(self, direction: AnyArray, y: AnyArray) -> AnyArray:
        return direction * (1 - 2 * y)


@register
@dataclass(frozen=True)
class Softmax(Loss):
    """−log softmax(z)[y], for a score z = x·w + b of each class.

    The pure functions take y as class numbers from 0, or as one-hot rows. `solve` needs
    `classes`, their count, only for class numbers that are traced.
    """

    classes: int | None = field(default=None, metadata={"static": True})

    title = "Softmax regression"
    max_curvature = 0.5
    domain = (0, 1)
    is_likelihood = is_classifier = is_joint = True

    def value(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        xp = namespace(prediction)
        top, odds = _odds_against_top(prediction)
        top_score = xp.where(top, prediction, 0).sum(axis=-1, keepdims=True)
        return y * (xp.log1p(odds.sum(axis=-1, keepdims=True)) + (top_score - prediction))

    def derivative(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        probability, complement = _probabilities(prediction)
        return probability * (y.sum(axis=-1, keepdims=True) - y) - complement * y

    def curvature(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        """Return the diagonal of each row's Hessian. Off it stands −pⱼ·pₖ, for probabilities p."""
        probability, complement = _probabilities(prediction)
        return probability * complement

    def inverse_link(self, prediction: AnyArray) -> AnyArray:
        return _probabilities(prediction)[0]

    def link(self, mean: AnyArray) -> AnyArray:
        return _log(mean)

    def growth_rate(self, direction: AnyArray, y: AnyArray) -> AnyArray:
        return y * (direction.max(axis=-1, keepdims=True) - direction)


@register
@dataclass(frozen=True)
class Poisson(Loss):
    """exp(z) − yz + log y!, for the log-mean z = x·w + b + offset."""

    title = "Poisson regression"
    domain = (0, math.inf)
    is_likelihood = True

    def value(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        xp = namespace(prediction)
        is_large = y > _LARGE_COUNT
        plain = xp.exp(prediction) - y * prediction + log_gamma(xp.where(is_large, 0, y) + 1)
        if isinstance(y, np.ndarray) and not is_large.any():
            return plain
        # For a large count those three terms cancel, so they are taken about z = log y.
        y = xp.where(is_large, y, _LARGE_COUNT)
        excess = prediction - xp.log(y)
        inverse = 1 / y
        series = inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1260))
        least = 0.5 * xp.log(2 * math.pi * y) + series
        return xp.where(is_large, y * (xp.expm1(excess) - excess) + least, plain)

    def derivative(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return self.inverse_link(prediction) - y

    def curvature(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return self.inverse_link(prediction)

    def evaluate(self, prediction: AnyArray, y: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        mean = self.inverse_link(prediction)
        return mean - y * prediction, mean - y, mean

    def inverse_link(self, prediction: AnyArray) -> AnyArray:
        return namespace(prediction).exp(prediction)

    def link(self, mean: AnyArray) -> AnyArray:
        return _log(mean)

    def growth_rate(self, direction: AnyArray, y: AnyArray) -> AnyArray:
        return namespace(direction).where(y > 0, abs(direction), direction)


def softmax_hessian(Z: AnyArray, curvature: AnyArray, coupling: AnyArray) -> AnyArray:
    """Return the Hessian Σᵢ zᵢzᵢᵀ ⊗ Hᵢ over the rows of Z, for a (p, k) θ flattened by rows.

    Hᵢ has row i of `curvature` on its diagonal, and −ccᵀ off it, where c is row i of `coupling`:
    the class probabilities times the square root of the row's weight.
    """
    xp = namespace(Z)
    n, p = Z.shape
    k = curvature.shape[1]
    coupled = (Z[:, :, None] * coupling[:, None]).reshape(n, p * k)
    within = Z.T @ (Z[:, :, None] * curvature[:, None]).reshape(n, p * k)
    within = within.reshape(p, p, k).transpose(0, 2, 1)[..., None]
    same_class = xp.eye(k, dtype=bool)[None, :, None]
    between = -(coupled.T @ coupled).reshape(p, k, p, k)
    return xp.where(same_class, within, between).reshape(p * k, -1)


def softmax_hessian_root(probability: AnyArray) -> AnyArray:
    """Return, for each row of probabilities p, a (k, k) matrix R with RᵀR = diag(p) − ppᵀ."""
    xp = namespace(probability)
    identity = xp.eye(probability.shape[1], dtype=probability.dtype)
    return xp.sqrt(probability)[:, :, None] * (identity[None] - probability[:, None])


def _log(values: AnyArray) -> AnyArray:
    xp = namespace(values)
    return xp.log(xp.where(values > 0, values, _TINY))


def _odds_against_top(scores: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return a mask of each row's top class, and the odds of every other class against it."""
    xp = namespace(scores)
    best = scores.argmax(axis=-1, keepdims=True)
    top = xp.arange(scores.shape[-1], dtype=best.dtype)[None] == best
    return top, xp.where(top, 0, xp.exp(scores - xp.take_along_axis(scores, best, axis=-1)))


def _probabilities(scores: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the class probabilities p and 1 − p, both accurate when p is nearly 1."""
    xp = namespace(scores)
    top, odds = _odds_against_top(scores)
    others = odds.sum(axis=-1, keepdims=True)
    probability = xp.where(top, 1, odds) / (1 + others)
    return probability, xp.where(top, others / (1 + others), 1 - probability)
