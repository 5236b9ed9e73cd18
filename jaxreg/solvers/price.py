"""A penalty as the solvers see it: three numbers for each entry of θ."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.namespace import Matrix, namespace

_PROHIBITIVE = 1e250  # an infinite multiplier would make NaN of a coefficient of zero


class Price(NamedTuple):
    """Σ l1·|θ| + l2/2·θ², with θ ≥ 0 where `positive`. Each is a NumPy or a JAX vector."""

    l1: Matrix
    l2: Matrix
    positive: Matrix

    @property
    def free(self) -> Matrix:
        """The entries that can change sign at no kink."""
        return (self.l1 == 0) & ~self.positive

    @property
    def penalised(self) -> Matrix:
        return (self.l1 > 0) | (self.l2 > 0)

    @property
    def is_smooth(self) -> bool:
        return not (np.count_nonzero(self.l1) or np.count_nonzero(self.positive))

    @property
    def is_nothing(self) -> bool:
        return self.is_smooth and not np.count_nonzero(self.l2)

    def take(self, index: Any) -> "Price":
        return Price(self.l1[index], self.l2[index], self.positive[index])

    def times(self, lam: float) -> "Price":
        """An infinite λ holds every penalised entry at zero."""
        if lam == np.inf:
            return Price(_PROHIBITIVE * self.penalised, 0 * self.l2, self.positive)
        return Price(lam * self.l1, lam * self.l2, self.positive)

    def change(self, start: Matrix, end: Matrix) -> Matrix:
        """The penalty at `end` less that at `start`, with no cancellation."""
        return (
            self.l1 * (abs(end) - abs(start)) + self.l2 * (end - start) * (end + start) / 2
        ).sum()

    def excess(self, slope: Matrix) -> Matrix:
        """How steeply the cost falls as an entry leaves zero, given the loss's slope."""
        return namespace(slope).where(self.positive, -slope, abs(slope)) - self.l1

    def violation(self, theta: Matrix, slope: Matrix) -> Matrix:
        """How far each entry is from its optimality condition, given the loss's slope."""
        xp = namespace(theta)
        balance = slope + self.l2 * theta + self.l1 * xp.sign(theta)
        return xp.where(theta == 0, xp.maximum(self.excess(slope), 0), abs(balance))
