"""The errors that jaxreg raises."""

from numbers import Integral


class InputError(ValueError):
    """An argument or a file cannot be used. The message names the cause."""


class ConvergenceError(RuntimeError):
    """A solver did not reach the minimum. The message names the remedy."""


def require_count(name: str, value: object, least: int) -> None:
    """Refuse anything but a whole number of `least` or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}")
