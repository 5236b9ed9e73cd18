"""Double-double arithmetic: about 32 digits, from pairs of float64 NumPy arrays."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

_Axis = int | slice | ndarray | None
_Index = _Axis | tuple[_Axis, ...]


@dataclass(frozen=True, slots=True)
class TwoFloat:
    """The unevaluated sum hi + lo, where hi is the nearest float64."""

    hi: ndarray
    lo: ndarray

    __array_ufunc__ = None  # NumPy would otherwise treat this as an object to broadcast

    @staticmethod
    def of(value: ndarray) -> "TwoFloat":
        return TwoFloat(value, np.zeros_like(value))

    @property
    def T(self) -> "TwoFloat":
        return TwoFloat(self.hi.T, self.lo.T)

    def __getitem__(self, index: _Index) -> "TwoFloat":
        return TwoFloat(self.hi[index], self.lo[index])

    def __setitem__(self, index: _Index, value: "TwoFloat") -> None:
        self.hi[index], self.lo[index] = value.hi, value.lo

    def __neg__(self) -> "TwoFloat":
        return TwoFloat(-self.hi, -self.lo)

    def __add__(self, other: "TwoFloat | ndarray") -> "TwoFloat":
        hi, lo = _parts(other)
        total = exact_sum(self.hi, hi)
        return exact_sum(total.hi, total.lo + self.lo + lo)

    def __sub__(self, other: "TwoFloat | ndarray") -> "TwoFloat":
        return self + -other

    def __mul__(self, other: "TwoFloat | ndarray") -> "TwoFloat":
        hi, lo = _parts(other)
        # Dekker's product: the halves multiply without rounding.
        a, a_rest = _split(self.hi)
        b, b_rest = _split(hi)
        product = self.hi * hi
        error = ((a * b - product) + a * b_rest + a_rest * b) + a_rest * b_rest
        return exact_sum(product, error + (self.hi * lo + self.lo * hi))


def exact_sum(a: ndarray, b: ndarray) -> TwoFloat:
    """Return a + b with its rounding error (Knuth's two-sum)."""
    total = a + b
    from_b = total - a
    error = total - from_b
    np.subtract(a, error, out=error)
    error += np.subtract(b, from_b, out=from_b)
    return TwoFloat(total, error)


def slice_columns(columns: Iterable[TwoFloat], bits: int, count: int) -> tuple[ndarray, ndarray]:
    """Cut each column into up to `count` slices of so many bits, and a remainder if one is left.

    Return the slices side by side, and the column that each came from.
    """
    slices, origins = [], []
    for at, column in enumerate(columns):
        rest = column.hi
        bound = power_of_two_above(rest)
        for depth in range(1, count + 1):
            slices.append(round_to_grid(rest, bound, depth * bits))
            origins.append(at)
            rest = rest - slices[-1]
            if not rest.any():
                break
        rest += column.lo
        if rest.any():
            slices.append(rest)
            origins.append(at)
    return np.array(slices).T, np.array(origins)


class SlicedMatrix:
    """A matrix prepared for products with `extra_bits` more than float64's precision.

    Ozaki's scheme: cut both factors into slices of so few bits, on a common grid, that BLAS
    multiplies and adds them without rounding. Errors are relative to the largest terms.
    """

    def __init__(self, matrix: TwoFloat, extra_bits: float) -> None:
        self._bits = (52 - max(matrix.hi.shape).bit_length()) // 2
        count = math.ceil(min(extra_bits, 53) / self._bits)
        self._scale = power_of_two_above(matrix.hi) if count else np.ones(matrix.hi.shape[1])
        self._slices = []
        self._rest = matrix.hi
        for depth in range(1, count + 1):
            self._slices.append(round_to_grid(self._rest, self._scale, depth * self._bits))
            self._rest = self._rest - self._slices[-1]
        if count:
            self._rest += matrix.lo

    def matvec(self, other: TwoFloat) -> TwoFloat:
        """Return matrix @ other."""
        return self._product(self._slices, self._rest, other, self._scale[:, None])

    def rmatvec(self, other: TwoFloat) -> TwoFloat:
        """Return matrixᵀ @ other."""
        return self._product([part.T for part in self._slices], self._rest.T, other, 1.0)

    def _product(
        self, slices: list[ndarray], rest: ndarray, other: TwoFloat, scale: ndarray | float
    ) -> TwoFloat:
        grid = power_of_two_above(other.hi * scale) / scale
        exact, pieces = [], []
        inexact = rest @ other.hi
        remainder = other.hi
        # The finer a slice, the fewer of the other factor's pieces it needs exactly.
        for depth, part in enumerate(reversed(slices), start=1):
            pieces.append(round_to_grid(remainder, grid, depth * self._bits))
            remainder = remainder - pieces[-1]
            exact += [part @ piece for piece in pieces]
            inexact += part @ (remainder + other.lo)
        return sum(exact, start=TwoFloat.of(inexact))


def _parts(value: TwoFloat | ndarray) -> tuple[ndarray, ndarray | float]:
    return (value.hi, value.lo) if isinstance(value, TwoFloat) else (value, 0.0)


def _split(value: ndarray) -> tuple[ndarray, ndarray]:
    """Return two floats of 26 bits each that add up to the value (Veltkamp's split)."""
    stretched = value * (2.0**27 + 1)
    upper = stretched - (stretched - value)
    return upper, value - upper


def round_to_grid(values: ndarray, bound: ndarray, bits: int) -> ndarray:
    """Round the values to multiples of bound·2⁻ᵇⁱᵗˢ."""
    anchor = bound * (1.5 * 2.0 ** (52 - bits))
    rounded = values + anchor
    rounded -= anchor
    return rounded


def power_of_two_above(values: ndarray) -> ndarray:
    # The floor keeps a column of zeros from coarsening the grid of the others.
    largest = np.maximum(values.max(axis=0, initial=1e-150), -values.min(axis=0, initial=0))
    return np.ldexp(1.0, np.frexp(largest)[1])
