"""The losses by name. Saved models, the command line and configs all find them here."""

import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from jaxreg.backend import register
from jaxreg.errors import InputError, suggestion
from jaxreg.model import families, losses, softmax
from jaxreg.model.family import Family

FamilyClass = TypeVar("FamilyClass", bound=type[Family])

# A saved model holds a loss's name here and the names of its fields, so neither may ever change.
LOSSES: dict[str, type[losses.Loss]] = {
    "Squared": losses.Squared,
    "Huber": losses.Huber,
    "Quantile": losses.Quantile,
    "Logistic": families.Logistic,
    "Probit": families.Probit,
    "Softmax": softmax.Softmax,
    "Binomial": families.Binomial,
    "Poisson": families.Poisson,
    "NegativeBinomial": families.NegativeBinomial,
    "Gamma": families.Gamma,
    "Tweedie": families.Tweedie,
}
_BUILT_IN = frozenset(LOSSES)


def register_family(name: str) -> Callable[[FamilyClass], FamilyClass]:
    """Return a decorator for your own `Family`, which must be a frozen dataclass.

    It makes the family a pytree, so that the pure functions take it. It also enters it under
    `name`, so that a model with it can be saved, and loaded wherever it has been registered.
    """
    if not isinstance(name, str) or not name.isidentifier() or name in _BUILT_IN:
        raise InputError(f'register_family takes a new name, such as "Lognormal", not {name!r}')

    def decorate(cls: FamilyClass) -> FamilyClass:
        if not (is_dataclass(cls) and issubclass(cls, Family)):
            raise InputError("register_family goes above @dataclass, on a subclass of Family")
        LOSSES[name] = register(cls)
        return cls

    return decorate


def parameters_of(cls: Any) -> list[str]:
    return [each.name for each in fields(cls)]


def option_names() -> list[str]:
    """Return the names as the command line spells them, such as "negative-binomial"."""
    return [re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name).lower() for name in LOSSES]


def find_loss(name: str) -> type[losses.Loss]:
    """Return the class of this name, in any letter case and with or without hyphens."""
    for known, cls in LOSSES.items():
        if known.lower().replace("_", "") == re.sub(r"[-_ ]", "", name.lower()):
            return cls
    raise InputError(f"there is no loss {name!r}; {suggestion(name, option_names(), 'losses')}")
