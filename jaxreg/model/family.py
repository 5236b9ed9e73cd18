"""The `Family` interface: a loss that is a negative log-likelihood, and so has standard errors."""

import math
from typing import ClassVar

import numpy as np
from numpy import ndarray

from jaxreg.backend import AnyArray, like, namespace
from jaxreg.model.losses import Loss

TINY = 1e-30  # stands in for a probability or a mean of zero, in either precision
_FAR = 80.0  # a prediction whose mean is within `TINY` of its limit, under the usual links


class Family(Loss):
    """A distribution of y whose mean is `inverse_link(prediction)`.

    A subclass defines `value`, `derivative` and `curvature`, as any loss does. Its value is the
    negative log-likelihood at a dispersion of 1, and may leave out a term in y alone. The rest has
    defaults, which suit an exponential family with a log link and y ≥ 0.
    """

    title = "Generalised linear model"
    is_likelihood = True
    domain: ClassVar[tuple[float, float]] = (0, math.inf)  # the range of y's mean
    has_dispersion: ClassVar[bool] = False  # one that scales the variance, and is estimated
    is_canonical: ClassVar[bool] = False  # the link is, so the curvature does not depend on y

    @property
    def allows_zero(self) -> bool | AnyArray:
        """Whether y may lie at the lower end of `domain`."""
        return True

    def accepts(self, y: AnyArray, slack: float = 0.0) -> AnyArray:
        """Return whether each y is in range, or beyond an end that it may reach by `slack`."""
        low, high = self.domain
        is_above = (y > low) | (self.allows_zero & (y >= low - slack))
        return is_above & (y <= high + slack)

    def describe_range(self) -> str:
        """Say which y this family takes, for an error message."""
        low, high = self.domain
        if high < math.inf:
            return f"y from {low:g} to {high:g}"
        return f"y of {low:g} or more" if self.allows_zero else f"y above {low:g}"

    def inverse_link(self, prediction: AnyArray) -> AnyArray:
        return namespace(prediction).exp(prediction)

    def link(self, mean: AnyArray) -> AnyArray:
        return safe_log(mean)

    def growth_rate(self, direction: AnyArray, y: AnyArray) -> AnyArray:
        # Only a y at an end of the range, which the mean tends to, is fitted ever better.
        xp = namespace(direction)
        with np.errstate(all="ignore"):
            below, above = self.inverse_link(like(direction, [-_FAR, _FAR]))
        rate = abs(direction)
        for end in self.domain:
            if math.isfinite(end):
                falls, rises = (like(direction, abs(each - end) < TINY) for each in (below, above))
                is_at_end = (y <= end) if end == self.domain[0] else (y >= end)
                rate = xp.where(is_at_end & (falls != rises), (falls - rises) * direction, rate)
        return rate

    @property
    def certain_prediction(self) -> float:
        """How far from zero a prediction fits a y at the end of the range, to rounding."""
        return 40.0

    # The statistics of a finished fit, on NumPy arrays.

    def information(self, prediction: ndarray) -> ndarray:
        """Return Fisher's information: the expected curvature. A curvature is linear in y."""
        return self.curvature(prediction, self.inverse_link(prediction))

    def deviance(self, prediction: ndarray, y: ndarray) -> ndarray:
        """Return twice the loss beyond that of the saturated model, whose mean is y itself."""
        low, high = self.domain
        inside = np.clip(y, max(low + TINY, np.nextafter(low, high)), np.nextafter(high, low))
        return 2 * np.maximum(self.value(prediction, y) - self.value(self.link(inside), y), 0)

    def pearson_residual(self, prediction: ndarray, y: ndarray) -> ndarray:
        """Return (y − mean)/√variance at a dispersion of 1, or its negative if the link falls."""
        _, scores, information = self.evaluate(prediction, y)
        if not self.is_canonical:
            information = self.information(prediction)
        return -scores / np.sqrt(np.maximum(information, 1e-300))

    def saturated_log_likelihood(self, y: ndarray, weights: ndarray, dispersion: float) -> ndarray:
        """Return each row's log-likelihood where the mean is y, or NaN if it is not known.

        The fit's own is the sum of these, less deviance/(2·dispersion).
        """
        return np.full(y.shape, np.nan)


def safe_log(values: AnyArray) -> AnyArray:
    xp = namespace(values)
    return xp.log(xp.where(values > 0, values, TINY))
