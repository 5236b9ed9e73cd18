"""The built-in families: for shares and two classes, for counts, and for amounts.

In each formula z is the prediction x·w + b + offset, and μ the mean of y that it stands for.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.backend import AnyArray, is_jax, like, namespace, register, special
from jaxreg.errors import InputError
from jaxreg.model.family import TINY, Family, safe_log
from jaxreg.model.gamma_function import log_rising_factorial, stirling_remainder, tabulated

_LARGE_COUNT = 50  # up to here, the terms of the Poisson loss cancel little
_POISSON_THETA = 1e18  # stands in for an infinite θ, in either precision


@register
@dataclass(frozen=True)
class Binomial(Family):
    """log(1 + exp(z)) − yz, for the log-odds z. y is a share, and the weights are the trials."""

    title = "Binomial regression"
    max_curvature = 0.25
    domain = (0, 1)
    is_canonical = True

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
        return safe_log(mean) - safe_log(1 - mean)

    def describe_range(self) -> str:
        return "the share of successes as y, from 0 to 1, and the trials as weights"

    def information(self, prediction: ndarray) -> ndarray:
        return self.curvature(prediction, prediction)  # which does not depend on y

    def saturated_log_likelihood(self, y: ndarray, weights: ndarray, dispersion: float) -> ndarray:
        # A binomial probability is that of two Poisson counts, given their sum.
        successes, failures, trials = map(_poisson_floor, (weights * y, weights * (1 - y), weights))
        return trials - successes - failures


@register
@dataclass(frozen=True)
class Logistic(Binomial):
    """log(1 + exp(z)) − yz, for the log-odds z = x·w + b and y of 0 or 1."""

    title = "Logistic regression"
    link_name = "Log-odds"
    is_classifier = True


@register
@dataclass(frozen=True)
class Probit(Family):
    """−log Φ(z) for y = 1 and −log Φ(−z) for y = 0, where Φ is the normal distribution function."""

    title = "Probit regression"
    link_name = "Probit"
    max_curvature = 1.0
    domain = (0, 1)
    is_classifier = True

    def value(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        log_cdf = special(prediction).log_ndtr
        return -y * log_cdf(prediction) - (1 - y) * log_cdf(-prediction)

    def derivative(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return self.evaluate(prediction, y)[1]

    def curvature(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return self.evaluate(prediction, y)[2]

    def evaluate(self, prediction: AnyArray, y: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        if isinstance(y, ndarray) and not (y * (1 - y)).any():
            return _probit_terms(prediction, y)
        # The pure functions also take a probability as y, which is a mix of the two classes.
        ones, zeros = (_probit_terms(prediction, 0 * y + label) for label in (1, 0))
        value, derivative, curvature = (
            y * a + (1 - y) * b for a, b in zip(ones, zeros, strict=True)
        )
        return value, derivative, curvature

    def inverse_link(self, prediction: AnyArray) -> AnyArray:
        return special(prediction).ndtr(prediction)

    def link(self, mean: AnyArray) -> AnyArray:
        xp = namespace(mean)
        tail = special(mean).ndtri(xp.maximum(xp.minimum(mean, 1 - mean), TINY))
        return xp.where(mean < 0.5, tail, -tail)

    def information(self, prediction: ndarray) -> ndarray:
        return -self.derivative(prediction, np.ones(1)) * self.derivative(prediction, np.zeros(1))


def _probit_terms(prediction: AnyArray, label: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Return the probit loss, its derivative and its curvature, for labels of 0 or 1."""
    xp = namespace(prediction)
    sign = 2 * label - 1
    margin = sign * prediction
    value = -special(prediction).log_ndtr(margin)
    mills_ratio = xp.exp(value - (margin**2 + math.log(2 * math.pi)) / 2)
    return value, -sign * mills_ratio, xp.clip(mills_ratio * (mills_ratio + margin), 0, 1)


@register
@dataclass(frozen=True)
class Poisson(Family):
    """exp(z) − yz + log y!, for the log-mean z = x·w + b + offset."""

    title = "Poisson regression"
    is_canonical = True

    def value(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return _half_poisson_deviance(prediction, y) + _poisson_floor(y)

    def derivative(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return self.inverse_link(prediction) - y

    def curvature(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return self.inverse_link(prediction)

    def evaluate(self, prediction: AnyArray, y: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        mean = self.inverse_link(prediction)
        return mean - y * prediction, mean - y, mean

    def information(self, prediction: ndarray) -> ndarray:
        return np.exp(prediction)

    def deviance(self, prediction: ndarray, y: ndarray) -> ndarray:
        return 2 * np.maximum(_half_poisson_deviance(prediction, y), 0)

    def saturated_log_likelihood(self, y: ndarray, weights: ndarray, dispersion: float) -> ndarray:
        return -weights * _poisson_floor(y)


def _half_poisson_deviance(prediction: AnyArray, y: AnyArray) -> AnyArray:
    """Return μ − y − y·log(μ/y), with no cancellation for a large count."""
    xp = namespace(prediction)
    is_large = y > _LARGE_COUNT
    plain = xp.exp(prediction) - y * (1 + prediction) + _y_log_y(y)
    if isinstance(y, ndarray) and not is_large.any():
        return plain
    excess = prediction - xp.log(xp.where(is_large, y, 1))
    return xp.where(is_large, y * (xp.expm1(excess) - excess), plain)


@tabulated
def _poisson_floor(y: AnyArray) -> AnyArray:
    """Return log y! − y·log y + y: the least that the Poisson loss of y can be."""
    xp = namespace(y)
    is_large = y > 1
    large = xp.where(is_large, y, 1)
    small = xp.where(is_large, 1, y)
    plain = special(y).gammaln(small + 1) - _y_log_y(small) + small
    return xp.where(is_large, xp.log(2 * math.pi * large) / 2 + stirling_remainder(large), plain)


@tabulated
def _y_log_y(y: AnyArray) -> AnyArray:
    return y * safe_log(y)


@register
@dataclass(frozen=True)
class NegativeBinomial(Family):
    """Counts of mean μ = exp(z) and variance μ + μ²/θ. With no θ, `fit` and `path` estimate one.

    An infinite θ is the Poisson distribution.
    """

    theta: Any = None

    title = "Negative binomial regression"
    requirement = "NegativeBinomial's theta must be a positive number"
    scale_field = "theta"

    def value(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        xp = namespace(prediction)
        theta = self._theta(prediction)
        log_total = xp.logaddexp(0, prediction - xp.log(theta))  # of 1 + μ/θ
        in_y = special(y).gammaln(y + 1) - log_rising_factorial(theta, y)
        return (y + theta) * log_total - y * prediction + in_y

    def derivative(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        mean = self.inverse_link(prediction)
        return (mean - y) / (1 + mean / self._theta(prediction))

    def curvature(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return self.evaluate(prediction, y)[2]

    def evaluate(self, prediction: AnyArray, y: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        xp = namespace(prediction)
        theta = self._theta(prediction)
        mean = self.inverse_link(prediction)
        ratio = xp.maximum(mean / theta, xp.finfo(mean.dtype).tiny)
        share = 1 / (1 + ratio)
        value = theta * xp.log1p(ratio) + y * xp.log1p(1 / ratio)
        return value, (mean - y) * share, (1 + y / theta) * mean * share * share

    def is_valid(self) -> bool | AnyArray:
        return self.theta is None or self.theta > 0

    @property
    def spread(self) -> float:
        return 1 / self.theta

    def information(self, prediction: ndarray) -> ndarray:
        mean = np.exp(prediction)
        return mean / (1 + mean / self._theta(prediction))

    def deviance(self, prediction: ndarray, y: ndarray) -> ndarray:
        saturated = tabulated(lambda counts: self.evaluate(self.link(counts), counts)[0])(y)
        return 2 * np.maximum(self.evaluate(prediction, y)[0] - saturated, 0)

    def saturated_log_likelihood(self, y: ndarray, weights: ndarray, dispersion: float) -> ndarray:
        return -weights * tabulated(lambda counts: self.value(self.link(counts), counts))(y)

    def _theta(self, prediction: AnyArray) -> AnyArray:
        if self.theta is None:
            raise InputError(
                "NegativeBinomial() needs a theta here, such as NegativeBinomial(2.0); "
                "only fit, path and tune estimate it"
            )
        return namespace(prediction).minimum(like(prediction, self.theta), _POISSON_THETA)


@register
@dataclass(frozen=True)
class Gamma(Family):
    """y/μ − log(y/μ) − 1, for positive amounts of mean μ = exp(z) and a variance ∝ μ²."""

    title = "Gamma regression"
    has_dispersion = True
    allows_zero = False

    def value(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        xp = namespace(prediction)
        log_ratio = xp.log(y) - prediction
        return xp.expm1(log_ratio) - log_ratio

    def derivative(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return 1 - self.curvature(prediction, y)

    def curvature(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return y * namespace(prediction).exp(-prediction)

    def evaluate(self, prediction: AnyArray, y: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        ratio = self.curvature(prediction, y)
        return ratio + prediction, 1 - ratio, ratio

    def information(self, prediction: ndarray) -> ndarray:
        return np.ones_like(prediction)

    def deviance(self, prediction: ndarray, y: ndarray) -> ndarray:
        return 2 * self.value(prediction, y)

    def saturated_log_likelihood(self, y: ndarray, weights: ndarray, dispersion: float) -> ndarray:
        shape = weights / dispersion
        return np.log(shape / (2 * math.pi)) / 2 - stirling_remainder(shape) - np.log(y)


@register
@dataclass(frozen=True)
class Tweedie(Family):
    """Half the deviance of amounts with mean μ = exp(z) and a variance ∝ μ to the given power.

    With 1 < power < 2, y may be exactly zero, as a total of claims is. From 2 on it is positive.
    """

    power: Any

    title = "Tweedie regression"
    requirement = "Tweedie's power must be a number above 1, such as 1.5; for 1, use Poisson()"
    has_dispersion = True

    @property
    def allows_zero(self) -> bool | AnyArray:
        return self.power < 2

    @property
    def certain_prediction(self) -> float:
        return super().certain_prediction / (2 - self.power)  # the loss of a zero falls so slowly

    @property
    def is_convex(self) -> bool:
        return not is_jax(self.power) and self.power <= 2

    def value(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        xp = namespace(prediction)
        power = like(prediction, self.power)
        is_zero = (y <= 0).astype(prediction.dtype)
        log_y = xp.log(y + is_zero)
        # Taken about z = log y, the terms neither cancel nor divide by zero at a power of 2.
        excess = prediction - log_y
        shortfall = _box_cox(excess, 2 - power) - _box_cox(excess * (1 - is_zero), 1 - power)
        shortfall += is_zero / xp.where(power == 2, 1, 2 - power)
        return xp.exp((2 - power) * log_y) * shortfall

    def derivative(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        fitted, observed = self._terms(prediction, y)
        return fitted - observed

    def curvature(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return self.evaluate(prediction, y)[2]

    def evaluate(self, prediction: AnyArray, y: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        power = like(prediction, self.power)
        fitted, observed = self._terms(prediction, y)
        value = (
            _box_cox(prediction, 2 - power) if is_jax(power) or power == 2 else fitted / (2 - power)
        )
        value = value + observed / (power - 1)
        return value, fitted - observed, (2 - power) * fitted + (power - 1) * observed

    def _terms(self, prediction: AnyArray, y: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return μ and y, each times μ to the power 1 − `power`."""
        xp = namespace(prediction)
        power = like(prediction, self.power)
        limit = math.log(xp.finfo(prediction.dtype).max) - 1  # so that a y of zero gives zero
        observed = y * xp.exp(xp.minimum((1 - power) * prediction, limit))
        return xp.exp((2 - power) * prediction), observed

    def is_valid(self) -> bool | AnyArray:
        return (self.power > 1) & (self.power < math.inf)

    def information(self, prediction: ndarray) -> ndarray:
        return np.exp((2 - self.power) * prediction)

    def deviance(self, prediction: ndarray, y: ndarray) -> ndarray:
        return 2 * np.maximum(self.value(prediction, y), 0)


def _box_cox(log_x: AnyArray, exponent: AnyArray) -> AnyArray:
    """Return (xᵃ − 1)/a for the exponent a, which at a = 0 is log x."""
    if not is_jax(exponent):
        return np.expm1(exponent * log_x) / exponent if exponent else log_x
    xp = namespace(log_x)
    safe = xp.where(exponent == 0, 1, exponent)
    # The second term of the limit is zero, but gives it the right derivative in the exponent.
    return xp.where(exponent == 0, log_x + exponent * log_x**2 / 2, xp.expm1(safe * log_x) / safe)
