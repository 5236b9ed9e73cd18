"""JAX, imported on first use. That takes longer than most exact fits, which never need it."""

import os
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from numpy import ndarray

_waiting: list[Callable[[], Any]] = []
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # so that no child starts with the lock taken
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def load_jax() -> None:
    import_module("jax")
    with _lock:
        while _waiting:
            _waiting.pop()()


def once_loaded(action: Callable[[], Any]) -> None:
    _waiting.append(action)
    if "jax" in sys.modules:
        load_jax()


class _Module:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as doctest and pickle ask for
            raise AttributeError(name)
        load_jax()
        setattr(self, name, value := getattr(import_module(self._name), name))
        return value


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    import jax.scipy.linalg as jax_linalg
    import jax.scipy.special as jax_special
    from jax import Array
    from jax.typing import ArrayLike
else:
    jax, jnp = _Module("jax"), _Module("jax.numpy")
    jax_linalg, jax_special = _Module("jax.scipy.linalg"), _Module("jax.scipy.special")
    Array = ArrayLike = Any


def is_jax(value: Any) -> bool:
    return type(value) is not ndarray and "jax" in sys.modules and isinstance(value, jax.Array)


__all__ = ["Array", "ArrayLike", "jax", "jax_linalg", "jax_special", "jnp"]
