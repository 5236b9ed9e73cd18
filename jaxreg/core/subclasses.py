"""Refusing a subclass of a loss or a penalty whose own formulas a solver would pass over."""

from typing import Any

from jaxreg.core.losses import Loss
from jaxreg.errors import InputError


def require_solvable(loss: Loss | None = None, penalty: Any = None) -> None:
    """The solvers use closed forms of the built-in classes, and would fit those in silence."""
    if not (_is_users(type(loss)) or _is_users(type(penalty))):
        return
    for method in "value", "gradient", "prox":
        if _is_users(_owner(penalty, method)):
            raise InputError(
                f"{type(penalty).__name__} has its own {method}, which the solvers cannot use; "
                "the penalty must be L1, L2 or ElasticNet, perhaps with factors="
            )
    if not _is_users(_owner(loss, "value")):
        return
    for method in "derivative", "evaluate", "box":
        if (owner := _owner(loss, method)) not in (None, Loss) and not _is_users(owner):
            raise InputError(
                f"{type(loss).__name__} has its own value, but the solvers would use its parent's "
                f"{method}; pass the loss as a function of (prediction, y)"
            )


def _owner(instance: Any, method: str) -> type | None:
    """The class that defines the method."""
    return next((each for each in type(instance).__mro__ if method in vars(each)), None)


def _is_users(owner: type | None) -> bool:
    return owner is not None and not owner.__module__.startswith(("jaxreg.", "builtins"))
