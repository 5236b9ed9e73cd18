"""A polynomial in inputs that lie far from zero, as timestamps do.

The powers of such an input differ only in digits that no float holds. The powers of x − origin
span the same functions and do not, so an unpenalised fit uses those, and converts its answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.core.features import FeatureMap, Polynomial
from jaxreg.core.namespace import AnyArray

_SAFE_ROUNDING = 1e-6  # of the highest power, relative to its part outside the lower ones


@dataclass(frozen=True)
class CentredPolynomial(FeatureMap):
    """The terms of `map` at x − origin, under the names of its terms at x."""

    map: Polynomial
    origin: tuple[float, ...]
    spacing: tuple[float, ...]  # the eps of each input's dtype

    is_centred = True

    def uncentred(self) -> Polynomial:
        return self.map

    def count(self, inputs: int) -> int:
        return self.map.count(inputs)

    def names(self, inputs: Sequence[str]) -> list[str]:
        return self.map.names(inputs)

    def expand(self, X: AnyArray) -> AnyArray:
        return self.map.expand(X - np.array(self.origin))

    def remainder(self, X: ndarray, terms: ndarray) -> ndarray | None:
        return self.map.remainder(X - np.array(self.origin), terms)

    def rounding(self, X: ndarray, eps: float) -> tuple[ndarray | float, ndarray | float]:
        if X.shape[1] == 1:  # however one input was rounded, its powers are those of what is stored
            return float(np.finfo(X.dtype).eps), 0.0
        # Inputs may depend on each other up to their rounding, which centring does not lessen.
        size, reach = abs(X).max(axis=0), abs(X - self.origin).max(axis=0)
        relative = self.spacing * np.divide(size, reach, out=np.ones(len(size)), where=reach > 0)
        return np.maximum(self.map.expand(1 + relative[None])[0] - 1, min(self.spacing)), 0.0

    def uncentre(self, theta: Any) -> None:
        """Expand each (x − origin)ᵏ by Horner's rule, one input at a time."""
        terms = [(), *self.map.products(len(self.origin))]
        places = {term: at for at, term in enumerate(terms)}
        for column in np.flatnonzero(self.origin).tolist():
            powers = np.array([term.count(column) for term in terms])
            lowered = np.array([places[_without(term, column)] for term in terms])
            factor = np.float64(-self.origin[column])
            for least in range(self.map.degree):
                for power in range(self.map.degree, least, -1):
                    (rows,) = np.nonzero(powers == power)
                    theta[lowered[rows]] = theta[lowered[rows]] + theta[rows] * factor


def centre_if_needed(features: FeatureMap, X: ndarray, eps: ndarray) -> FeatureMap:
    """The map about the middle of these rows, if it is a polynomial whose powers need that.

    `eps` is that of each input's dtype.
    """
    if type(features) is not Polynomial or features.degree < 2 or not X.size:
        return features
    low, high = X.min(axis=0), X.max(axis=0)
    size, spread = np.maximum(abs(low), abs(high)), high - low
    # On an interval, the part of xᵏ outside the lower powers is about (length/4)ᵏ.
    is_lost = 4 * size * (eps.max() / _SAFE_ROUNDING) ** (1 / features.degree) > spread
    # Within a factor of 2 of the origin, the subtraction is exact.
    is_far = (size > 2 * spread) & (spread > 1e3 * eps * size)
    if not (is_far & is_lost).any():
        return features
    origin = np.where(is_far, (low + high) / 2, 0)
    return CentredPolynomial(features, tuple(origin.tolist()), tuple(eps.tolist()))


def _without(term: tuple[int, ...], column: int) -> tuple[int, ...]:
    """The product with one factor of this input fewer, if it has any."""
    at = term.index(column) if column in term else len(term)
    return term[:at] + term[at + 1 :]
