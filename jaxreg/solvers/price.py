"""A penalty as the solvers see it: three numbers for each entry of θ."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.namespace import AnyArray, namespace

_PROHIBITIVE = 1e250  # an infinite multiplier would make NaN of a coefficient of zero


class PenaltyWeights(NamedTuple):
    """Σ l1·|θ| + l2/2·θ², with θ ≥ 0 where `positive`. Each is a NumPy or a JAX vector."""

    l1: AnyArray
    l2: AnyArray
    positive: AnyArray

    @property
    def free(self) -> AnyArray:
        """The entries that can change sign at no kink."""
        return (self.l1 == 0) & ~self.positive

    @property
    def penalised(self) -> AnyArray:
        return (self.l1 > 0) | (self.l2 > 0)

    @property
    def is_smooth(self) -> bool:
        return not (np.count_nonzero(self.l1) or np.count_nonzero(self.positive))

    @property
    def is_nothing(self) -> bool:
        return self.is_smooth and not np.count_nonzero(self.l2)

    def take(self, index: Any) -> "PenaltyWeights":
        return PenaltyWeights(self.l1[index], self.l2[index], self.positive[index])

    def times(self, lam: float) -> "PenaltyWeights":
        """An infinite λ holds every penalised entry at zero."""
        if lam == np.inf:
            return PenaltyWeights(_PROHIBITIVE * self.penalised, 0 * self.l2, self.positive)
        return PenaltyWeights(lam * self.l1, lam * self.l2, self.positive)

    def change(self, start: AnyArray, end: AnyArray) -> AnyArray:
        """The penalty at `end` less that at `start`, with no cancellation."""
        return (
            self.l1 * (abs(end) - abs(start)) + self.l2 * (end - start) * (end + start) / 2
        ).sum()

    def excess(self, gradient: AnyArray) -> AnyArray:
        """How steeply the cost falls as an entry leaves zero, given the loss's gradient."""
        return namespace(gradient).where(self.positive, -gradient, abs(gradient)) - self.l1

    def violation(self, theta: AnyArray, gradient: AnyArray) -> AnyArray:
        """How far each entry is from its optimality condition, given the loss's gradient."""
        xp = namespace(theta)
        balance = gradient + self.l2 * theta + self.l1 * xp.sign(theta)
        return xp.where(theta == 0, xp.maximum(self.excess(gradient), 0), abs(balance))
