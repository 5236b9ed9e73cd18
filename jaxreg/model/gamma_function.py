"""Differences of log Γ and of its derivative, which as written would cancel for large arguments."""

import math
from collections.abc import Callable
from functools import wraps

import numpy as np
from numpy import ndarray

from jaxreg.backend import AnyArray, namespace, special

_LARGE = 30  # from here on, four terms of Stirling's series are exact to rounding


def tabulated(function: Callable[[AnyArray], AnyArray]) -> Callable[[AnyArray], AnyArray]:
    """Have a slow elementwise function look up a NumPy array of small counts in a table."""

    @wraps(function)
    def look_up(values: AnyArray) -> AnyArray:
        if isinstance(values, ndarray) and values.size:
            top = values.max()
            if values.min() >= 0 and top < values.size / 4:
                counts = values.astype(np.intp)
                if (counts == values).all():
                    return function(np.arange(top + 1.0)).take(counts)
        return function(values)

    return look_up


def stirling_remainder(x: AnyArray) -> AnyArray:
    """Return log Γ(x) less Stirling's approximation to it, (x − ½)·log x − x + ½·log 2π."""
    xp = namespace(x)
    small = xp.where(x < _LARGE, x, _LARGE)
    approximation = (small - 0.5) * xp.log(small) - small + math.log(2 * math.pi) / 2
    inverse = 1 / xp.where(x < _LARGE, _LARGE, x)
    square = inverse**2
    series = inverse * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680)))
    return xp.where(x < _LARGE, special(x).gammaln(small) - approximation, series)


def log_rising_factorial(x: AnyArray, count: AnyArray) -> AnyArray:
    """Return log Γ(x + count) − log Γ(x) − count·log x, which tends to zero as x grows."""
    leading = (x + count - 0.5) * namespace(count).log1p(count / x) - count
    return leading + stirling_remainder(x + count) - stirling_remainder(x)


def digamma_difference(x: float, count: ndarray) -> ndarray:
    """Return ψ(x + count) − ψ(x), where ψ is the derivative of log Γ."""
    if x < _LARGE:
        return special(count).digamma(x + count) - special(count).digamma(x)

    def remainder(at: AnyArray) -> AnyArray:
        square = at**-2.0
        return square * (1 / 12 - square * (1 / 120 - square * (1 / 252 - square / 240)))

    leading = np.log1p(count / x) + count / (2 * x * (x + count))
    return leading + remainder(x) - remainder(x + count)
