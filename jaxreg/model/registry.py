"""The losses by name. Saved models, the command line and configs all find them here.

`jaxreg --help` lists the names and must not wait for NumPy, so a class is imported when it is used.
"""

import re
from collections.abc import Callable
from dataclasses import fields
from pkgutil import resolve_name
from typing import Any, TypeVar

from jaxreg.errors import InputError, suggestion

Class = TypeVar("Class", bound=type)

# A saved model holds a loss's name here and the names of its fields, so neither may ever change.
_BUILT_IN = {
    "Squared": "losses:Squared",
    "Huber": "losses:Huber",
    "Quantile": "losses:Quantile",
    "Logistic": "families:Logistic",
    "Probit": "families:Probit",
    "Softmax": "softmax:Softmax",
    "Binomial": "families:Binomial",
    "Poisson": "families:Poisson",
    "NegativeBinomial": "families:NegativeBinomial",
    "Gamma": "families:Gamma",
    "Tweedie": "families:Tweedie",
}
_classes: dict[str, type] = {}


def registered_losses() -> dict[str, type]:
    """Return each loss's class by its name, a user's families included."""
    if not _BUILT_IN.keys() <= _classes.keys():
        _classes.update(
            {name: resolve_name(f"jaxreg.model.{at}") for name, at in _BUILT_IN.items()}
        )
    return _classes


def register_family(name: str) -> Callable[[Class], Class]:
    """Return a decorator for your own `Family`, which must be a frozen dataclass.

    It makes the family a pytree, so that the pure functions take it. It also enters it under
    `name`, so that a model with it can be saved, and loaded wherever it has been registered.
    """
    from jaxreg.backend import register
    from jaxreg.model.family import Family

    if not isinstance(name, str) or not name.isidentifier() or name in _BUILT_IN:
        raise InputError(f'register_family takes a new name, such as "Lognormal", not {name!r}')

    def decorate(cls: Class) -> Class:
        if not (issubclass(cls, Family) and "__dataclass_fields__" in vars(cls)):
            raise InputError("register_family goes above @dataclass, on a subclass of Family")
        _classes[name] = register(cls)
        return cls

    return decorate


def parameters_of(cls: Any) -> list[str]:
    return [each.name for each in fields(cls)]


def option_names() -> list[str]:
    """Return the names as the command line spells them, such as "negative-binomial"."""
    return [re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name).lower() for name in _BUILT_IN | _classes]


def find_loss(name: str) -> Any:
    """Return the class of this name, in any letter case and with or without hyphens."""
    for known, cls in registered_losses().items():
        if known.lower().replace("_", "") == re.sub(r"[-_ ]", "", name.lower()):
            return cls
    raise InputError(f"there is no loss {name!r}; {suggestion(name, option_names(), 'losses')}")
