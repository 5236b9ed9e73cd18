"""Feature maps: functions that expand each row's inputs into named terms, such as powers."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.backend import AnyArray, is_jax, jax, namespace, on_cpu
from jaxreg.errors import InputError, require_count, require_positive
from jaxreg.linalg.extended import TwoFloat
from jaxreg.model.kmeans import kmeans, squared_distances
from jaxreg.model.linear import as_floats

MAX_TERMS = 100_000
_CONSTANT_SPREAD = 1e3  # an input that varies by fewer roundings than this counts as constant
# Inputs are centred once rounding exceeds this share of what the highest power adds to the others.
_SAFE_ROUNDING = 1e-6


class FeatureMap(ABC):
    """A row-by-row expansion of d inputs into terms."""

    rows_to_learn = 128  # how many training rows `learn` and `rounding` are shown
    learns = False  # whether its terms depend on those rows
    is_centred = False  # whether it shifts the inputs first, as `CentredPolynomial` does

    def __call__(self, X: Any) -> AnyArray:
        """Return the (n, terms) expansion of X, in NumPy or JAX as X is. A 1-D X is one input."""
        X = as_floats(X)[0] if is_jax(X) else np.ma.filled(np.ma.asarray(X, np.float64), np.nan)
        X = X[:, None] if X.ndim == 1 else X
        self.require_room(X.shape[1])
        return self.expand(X)

    def require_room(self, inputs: int) -> None:
        """Refuse a number of inputs that would make too many terms."""
        if self.count(inputs) > MAX_TERMS:
            raise InputError(
                f"{self!r} on {inputs:,} column(s) makes too many terms; the limit is {MAX_TERMS:,}"
            )

    @abstractmethod
    def count(self, inputs: int) -> int:
        """Return the number of terms for this many inputs."""

    @abstractmethod
    def names(self, inputs: Sequence[str]) -> list[str]:
        """Return a name for each term, given the names of the inputs."""

    def groups(self, inputs: Sequence[str]) -> list[str]:
        """Return a label for each term, which the terms of the same inputs share."""
        return self.names(inputs)

    @abstractmethod
    def expand(self, X: AnyArray) -> AnyArray:
        """Return the terms of X, which is already a 2-D array of floats."""

    def learn(self, X: ndarray, weights: ndarray | None = None) -> "FeatureMap":
        """Return this map with whatever it learns from the training rows, such as centres."""
        return self

    def uncentred(self) -> "FeatureMap":
        """Return the map that the user asked for, without any shift of the inputs."""
        return self

    def uncentre(self, theta: ndarray | TwoFloat) -> None:  # noqa: B027
        """Convert the rows of θ, intercept first, to coefficients of `uncentred`, in place."""

    def remainder(self, X: ndarray, terms: ndarray) -> ndarray | None:
        """Return the exact terms of X less the rounded `terms`, if the map can compute that."""
        return None

    def rounding(self, X: ndarray, eps: float) -> tuple[ndarray | float, ndarray | float]:
        """Return the relative and absolute errors of the terms, for inputs rounded to `eps`."""
        return eps, 0.0


@dataclass(frozen=True)
class Polynomial(FeatureMap):
    """Every product of up to `degree` inputs, by rising degree: a, b, a², ab, b², …

    There is no constant term. With `interactions=False` there are only each input's own powers.
    """

    degree: int
    interactions: bool = True

    def __post_init__(self) -> None:
        require_count("degree", self.degree, least=0)

    def count(self, inputs: int) -> int:
        degree = int(self.degree)
        if not self.interactions or degree * inputs > MAX_TERMS:  # already a bound from below
            return degree * inputs
        return math.comb(inputs + degree, degree) - 1

    def names(self, inputs: Sequence[str]) -> list[str]:
        def power(base: str, exponent: int) -> str:
            return f"{base}^{exponent}" if exponent > 1 else base

        def name(term: tuple[int, ...]) -> str:
            return "*".join(power(inputs[at], k) for at, k in Counter(term).items())

        if not self.interactions or len(inputs) == 1:
            return [power(each, k) for k in range(1, self.degree + 1) for each in inputs]
        return list(map(name, self.products(len(inputs))))

    def groups(self, inputs: Sequence[str]) -> list[str]:
        terms = self.products(len(inputs))
        return ["*".join(inputs[at] for at in dict.fromkeys(term)) for term in terms]

    def products(self, inputs: int) -> list[tuple[int, ...]]:
        """Return each term as the inputs that it multiplies, such as (0, 0, 1) for a²b."""
        columns = range(inputs)
        degrees = range(1, self.degree + 1)
        if not self.interactions:
            return [(column,) * k for k in degrees for column in columns]
        return [term for k in degrees for term in combinations_with_replacement(columns, k)]

    def expand(self, X: AnyArray) -> AnyArray:
        xp = namespace(X)
        columns = X.T.copy()
        return xp.concatenate([columns[:0], *self._by_degree(columns, X.shape[1])]).T

    def remainder(self, X: ndarray, terms: ndarray) -> ndarray | None:
        if not self.degree:
            return None
        exact = list(self._by_degree(TwoFloat.of(X.T.copy()), X.shape[1]))
        hi = np.vstack([part.hi for part in exact])
        lo = np.vstack([part.lo for part in exact])
        return (hi.T - terms) + lo.T

    def rounding(self, X: ndarray, eps: float) -> tuple[float, ndarray | float]:
        if not X.size:
            return eps, 0.0
        size = np.abs(X).max()
        spread = np.ptp(X)
        double = float(np.finfo(X.dtype).eps)
        if X.shape[1] != 1 or spread < _CONSTANT_SPREAD * eps * size:
            return eps, 0.0
        # However one input was rounded, its powers are those of the stored values. Far from
        # zero, as years are, the powers differ only in digits that take two floats to hold.
        return (16 * double**2 if size > 8 * spread else double), 0.0

    def _by_degree(self, columns: AnyArray | TwoFloat, inputs: int) -> Iterator[AnyArray]:
        """Yield the terms of each degree as rows: those of one degree less, times an input."""
        terms = columns
        last = np.arange(inputs)  # each term's last factor; no earlier input may follow it
        for degree in range(self.degree):
            if degree and self.interactions and inputs > 1:
                lower, last = np.nonzero(last[:, None] <= np.arange(inputs))
                terms = terms[lower] * columns[last]
            elif degree:
                terms = terms * columns
            yield terms


@dataclass(frozen=True)
class Fourier(FeatureMap):
    """sin(2πkx/period) and cos(2πkx/period) for k = 1 to `order`, for each input x."""

    order: int
    period: float

    def __post_init__(self) -> None:
        require_count("order", self.order, least=0)
        require_positive("period", self.period)

    def count(self, inputs: int) -> int:
        return 2 * int(self.order) * inputs

    def names(self, inputs: Sequence[str]) -> list[str]:
        return [
            f"{wave}({2 * k}pi*{name}/{self.period:g})"
            for name in inputs
            for k in range(1, self.order + 1)
            for wave in ("sin", "cos")
        ]

    def groups(self, inputs: Sequence[str]) -> list[str]:
        return [name for name in inputs for _ in range(2 * self.order)]

    def expand(self, X: AnyArray) -> AnyArray:
        xp = namespace(X)
        period = float(self.period)
        # The remainder is exact, so a large timestamp costs no digits.
        angle = 2 * math.pi / period * xp.fmod(X, period)[:, :, None]
        angles = angle * xp.arange(1, self.order + 1, dtype=X.dtype)[None, None]
        waves = xp.stack([xp.sin(angles), xp.cos(angles)], axis=-1)
        return waves.reshape(len(X), self.count(X.shape[1]))

    def rounding(self, X: ndarray, eps: float) -> tuple[float, ndarray | float]:
        # A wave that is zero at every sample, as sin(πx) at whole x, holds only its angle's error.
        turns = (np.abs(X).max(axis=0)[:, None] / self.period + 1) * np.arange(1, self.order + 1)
        return 0.0, np.minimum(2 * math.pi * turns * eps, 1e-4).repeat(2)


@dataclass(frozen=True, eq=False)
class RadialBasis(FeatureMap):
    """exp(−‖x − c‖²/(2·width²)) for each of k centres c, found by seeded k-means.

    `width` defaults to the mean distance from a centre to its nearest neighbour. The inputs are
    used as they are, so give them comparable units.
    """

    k: int
    width: float | None = None
    seed: int = 0
    centres: ndarray | None = field(default=None, repr=False)

    learns = True

    def __post_init__(self) -> None:
        require_count("k", self.k, least=1)
        require_count("seed", self.seed, least=0)
        if self.width is not None:
            require_positive("width", self.width)

    @property
    def rows_to_learn(self) -> int:  # type: ignore[override]
        return max(2**14, 8 * self.k)

    def count(self, inputs: int) -> int:
        return int(self.k)

    def names(self, inputs: Sequence[str]) -> list[str]:
        return [f"rbf{index}" for index in range(self.k)]

    def learn(self, X: ndarray, weights: ndarray | None = None) -> "RadialBasis":
        X = np.asarray(X, np.float64).reshape(len(X), -1)
        weights = np.ones(len(X)) if weights is None else np.asarray(weights, np.float64)
        centres = self._find_centres(X, weights) if self.centres is None else np.array(self.centres)
        centres = centres.astype(np.float64).reshape(len(centres), -1)
        if centres.shape != (self.k, X.shape[1]):
            raise InputError(f"centres must have shape {self.k, X.shape[1]}, not {centres.shape}")
        around = centres - centres.mean(axis=0)
        gaps = squared_distances(around, around) + np.diag(np.full(self.k, np.inf))
        width = np.sqrt(gaps.min(axis=1)).mean()
        if self.k == 1:
            width = math.sqrt(np.average(((X - centres) ** 2).sum(axis=1), weights=weights))
        return replace(self, centres=centres, width=self.width or float(width) or 1.0)

    def expand(self, X: AnyArray) -> AnyArray:
        if self.centres is None or self.width is None:
            raise InputError("RadialBasis has no centres yet: use its .learn(X), or fit.features")
        xp = namespace(X)
        origin = self.centres.mean(axis=0, keepdims=True)
        rows = (X - xp.asarray(origin, X.dtype)) / self.width
        centres = xp.asarray((self.centres - origin) / self.width, X.dtype)
        return xp.exp(-squared_distances(rows, centres) / 2)

    def rounding(self, X: ndarray, eps: float) -> tuple[float, ndarray | float]:
        return 16 * float(np.finfo(X.dtype).eps), 0.0

    def _find_centres(self, X: ndarray, weights: ndarray) -> ndarray:
        if (distinct := len(np.unique(X, axis=0))) < self.k:
            raise InputError(f"RadialBasis({self.k}) needs {self.k} distinct rows, not {distinct}")
        # Rows of weight zero pad to a few sizes, so that a new row count compiles nothing.
        spare = max(256, 1 << (len(X) - 1).bit_length()) - len(X)
        X = np.pad(X, ((0, spare), (0, 0)), "edge")
        weights = np.pad(weights, (0, spare))
        with jax.enable_x64(True), on_cpu():
            centres = np.asarray(kmeans(X, int(self.k), self.seed, weights=weights).centres)
        return centres[np.lexsort(centres.T[::-1])]


@dataclass(frozen=True)
class CentredPolynomial(FeatureMap):
    """The polynomial `map` at x − origin, under the names of its terms at x.

    Far from zero, as timestamps are, an input's powers differ only in digits that no float holds.
    The powers of x − origin span the same functions and keep those digits. So an unpenalised fit
    uses them, and converts its coefficients with `uncentre`.
    """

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

    def groups(self, inputs: Sequence[str]) -> list[str]:
        return self.map.groups(inputs)

    def expand(self, X: AnyArray) -> AnyArray:
        return self.map.expand(X - np.array(self.origin))

    def remainder(self, X: ndarray, terms: ndarray) -> ndarray | None:
        return self.map.remainder(X - np.array(self.origin), terms)

    def rounding(self, X: ndarray, eps: float) -> tuple[ndarray | float, ndarray | float]:
        if X.shape[1] == 1:  # however one input was rounded, its powers are those of what is stored
            return float(np.finfo(X.dtype).eps), 0.0
        # Inputs may depend on each other up to their rounding, which centring does not lessen.
        size = abs(X).max(axis=0)
        reach = abs(X - self.origin).max(axis=0)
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
    """Centre a polynomial on the middle of these rows, if its powers would otherwise lose digits.

    `eps` holds the machine epsilon of each input's dtype.
    """
    if type(features) is not Polynomial or features.degree < 2 or not X.size:
        return features
    low, high = X.min(axis=0), X.max(axis=0)
    size = np.maximum(abs(low), abs(high))
    spread = high - low
    # On an interval, the part of xᵏ outside the lower powers is about (length/4)ᵏ.
    is_lost = 4 * size * (eps.max() / _SAFE_ROUNDING) ** (1 / features.degree) > spread
    # Within a factor of 2 of the origin, the subtraction is exact.
    is_far = (size > 2 * spread) & (spread > _CONSTANT_SPREAD * eps * size)
    if not (is_far & is_lost).any():
        return features
    origin = np.where(is_far, (low + high) / 2, 0)
    return CentredPolynomial(features, tuple(origin.tolist()), tuple(eps.tolist()))


def _without(term: tuple[int, ...], column: int) -> tuple[int, ...]:
    """Return the product with one factor of this input removed, if it has any."""
    at = term.index(column) if column in term else len(term)
    return term[:at] + term[at + 1 :]
