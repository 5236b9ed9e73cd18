"""JAX, imported on first use. That takes longer than most exact fits, which never need it."""

import os
import re
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import fields
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy import ndarray

from jaxreg.errors import InputError

_pending_actions: list[Callable[[], Any]] = []
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # so that no child starts with the lock taken
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def load_jax() -> None:
    import_module("jax")
    with _lock:
        while _pending_actions:
            _pending_actions.pop()()


def once_loaded(action: Callable[[], Any]) -> None:
    _pending_actions.append(action)
    if "jax" in sys.modules:
        load_jax()


class _LazyModule:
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
    jax, jnp = _LazyModule("jax"), _LazyModule("jax.numpy")
    jax_linalg, jax_special = _LazyModule("jax.scipy.linalg"), _LazyModule("jax.scipy.special")
    Array = ArrayLike = Any


def is_jax(value: Any) -> bool:
    return type(value) is not ndarray and "jax" in sys.modules and isinstance(value, jax.Array)


__all__ = ["Array", "ArrayLike", "jax", "jax_linalg", "jax_special", "jnp"]


# Dataclasses whose numbers JAX traces.


Class = TypeVar("Class", bound=type)


def register(cls: Class) -> Class:
    """Like `jax.tree_util.register_dataclass`, but with the class in the tree's structure.

    JAX's own gives equal structures to classes with like fields. Only their hashes differ, so now
    and then `jit` would find the program that it compiled for L1, and run it for L2.
    """
    static = [each.name for each in fields(cls) if each.metadata.get("static")]  # type: ignore[arg-type]
    traced = [each.name for each in fields(cls) if each.name not in static]  # type: ignore[arg-type]

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        fixed = cls.__qualname__, *(getattr(node, name) for name in static)
        return [getattr(node, name) for name in traced], fixed

    def unflatten(fixed: tuple[Any, ...], numbers: Any) -> Any:
        return cls(**dict(zip([*static, *traced], [*fixed[1:], *numbers], strict=True)))

    once_loaded(lambda: jax.tree_util.register_pytree_node(cls, flatten, unflatten))
    return cls


# For code that is written once and runs on both NumPy and JAX arrays.


AnyArray = Any  # a NumPy or a JAX array


def namespace(array: AnyArray) -> Any:
    """The `numpy` that goes with this array."""
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def like(array: AnyArray, value: Any) -> AnyArray:
    """The value as an array of the same kind and dtype."""
    return namespace(array).asarray(value, array.dtype)


def log_gamma(values: AnyArray) -> AnyArray:
    if is_jax(values):
        return jax_special.gammaln(values)
    from scipy.special import gammaln  # slow to import, and only counts need it

    return gammaln(values)


def repeat_while(condition: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    """A while loop, which is compiled if the state starts with a JAX array."""
    if is_jax(state[0]):
        return jax.lax.while_loop(condition, step, state)
    while condition(state):
        state = step(state)
    return state


def apply_if(condition: AnyArray, function: Callable[[Any], Any], state: Any) -> Any:
    """function(state) if the condition holds, and otherwise the state."""
    if is_jax(condition):
        return jax.lax.cond(condition, function, lambda same: same, state)
    return function(state) if condition else state


# Finding the device that the user names.


def find_device(device: Any) -> Any:
    """A JAX device from "cpu", "gpu" or "tpu", with a number as in "gpu:1". None stays None."""
    if device is None or isinstance(device, jax.Device):
        return device
    if not (parts := re.fullmatch(r"(cpu|gpu|cuda|tpu)(?::(\d+))?", str(device).lower())):
        raise InputError(f'device must be "cpu", "gpu", "gpu:1" or a JAX device, not {device!r}')
    kind, number = parts[1], int(parts[2] or 0)
    try:
        found = jax.local_devices(backend=kind)
    except RuntimeError:
        found = []
    if number >= len(found):
        present = ", ".join(f"{each.platform}:{at}" for at, each in enumerate(jax.local_devices()))
        remedy = ". For an NVIDIA GPU, install jaxreg[cuda]" * (not found and kind != "tpu")
        raise InputError(f"there is no device {device!r} here; JAX finds {present}{remedy}")
    return found[number]


def is_accelerator(device: Any) -> bool:
    return device is not None and device.platform != "cpu"


def on_cpu() -> AbstractContextManager[Any]:
    """A context for small programs, which a CPU finishes before a GPU has got going."""
    return nullcontext() if (cpu := _spare_cpu()) is None else jax.default_device(cpu)


@cache
def _spare_cpu() -> Any:
    """The CPU, if JAX has one and it is not the default device already."""
    with suppress(RuntimeError):  # JAX_PLATFORMS may leave it out
        return None if jax.default_backend() == "cpu" else jax.local_devices(backend="cpu")[0]
