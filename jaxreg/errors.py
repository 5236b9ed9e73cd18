"""The errors that jaxreg raises."""

import math
from numbers import Integral, Real
from typing import Any


class InputError(ValueError):
    """An argument or a file cannot be used. The message names the cause."""


class ConvergenceError(RuntimeError):
    """A solver did not reach the minimum. The message names the remedy."""


def require_count(name: str, value: object, least: int) -> None:
    """Refuse anything but a whole number of `least` or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}")


def require_positive(name: str, value: Any) -> None:
    """Refuse anything but one finite number above zero."""
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, Real) or not 0 < value < math.inf:
        raise InputError(f"{name} must be a positive number, not {value!r}")
