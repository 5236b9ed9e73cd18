"""Lazy access to JAX and its devices, and helpers for code that runs on NumPy or JAX arrays.

Importing JAX takes longer than most exact fits, which never need it. So the `jax` and `jnp` of this
module are proxies, which import it when one of their attributes is first read.
"""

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

__all__ = ["Array", "ArrayLike", "jax", "jax_linalg", "jax_special", "jnp"]

AnyArray = Any  # a NumPy or a JAX array
Class = TypeVar("Class", bound=type)

_pending_actions: list[Callable[[], Any]] = []
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # so that no child starts with the lock taken
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as doctest and pickle ask for
            raise AttributeError(name)
        load_jax()
        value = getattr(import_module(self._name), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    import jax.scipy.linalg as jax_linalg
    import jax.scipy.special as jax_special
    from jax import Array
    from jax.typing import ArrayLike
else:
    jax = _LazyModule("jax")
    jnp = _LazyModule("jax.numpy")
    jax_linalg = _LazyModule("jax.scipy.linalg")
    jax_special = _LazyModule("jax.scipy.special")
    Array = ArrayLike = Any


def load_jax() -> None:
    """Import JAX, and run the actions that `once_loaded` has put off."""
    import_module("jax")
    with _lock:
        while _pending_actions:
            action = _pending_actions.pop()
            action()


def once_loaded(action: Callable[[], Any]) -> None:
    """Run the action now if JAX has been imported, and otherwise when it is first used."""
    _pending_actions.append(action)
    if "jax" in sys.modules:
        load_jax()


def is_jax(value: Any) -> bool:
    """Whether the value is a JAX array or tracer. Asking does not import JAX."""
    return type(value) is not ndarray and "jax" in sys.modules and isinstance(value, jax.Array)


def register(cls: Class) -> Class:
    """Make a dataclass a pytree, whose fields are traced unless their metadata says "static".

    `jax.tree_util.register_dataclass` gives equal tree structures to classes with like fields, so
    now and then `jit` would run the program compiled for L1 on an L2. Here the class's name is
    part of the structure.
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


def register_on_first_use(instance: Any) -> None:
    """Make a user's class a pytree of its attributes, unless it is one already.

    Text, functions and whole numbers are static, since they may set a shape or choose a branch.
    """
    cls = type(instance)

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        leaves, tree = jax.tree.flatten(vars(node))
        static = [
            each if isinstance(each, int | str) or callable(each) else None for each in leaves
        ]
        traced = [each for each, fixed in zip(leaves, static, strict=True) if fixed is None]
        return traced, (cls.__qualname__, id(cls), tree, tuple(static))

    def unflatten(fixed: tuple[Any, ...], traced: Any) -> Any:
        *_, tree, static = fixed
        given = iter(traced)
        node = object.__new__(cls)
        leaves = [next(given) if each is None else each for each in static]
        vars(node).update(jax.tree.unflatten(tree, leaves))
        return node

    with _lock:
        if jax.tree_util.all_leaves([instance]):
            jax.tree_util.register_pytree_node(cls, flatten, unflatten)


def namespace(array: AnyArray) -> Any:
    """Return `numpy` or `jax.numpy`, whichever the array belongs to."""
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def like(array: AnyArray, value: Any) -> AnyArray:
    """Convert the value to an array of the same library and dtype as `array`."""
    return namespace(array).asarray(value, array.dtype)


def special(array: AnyArray) -> Any:
    """Return `scipy.special` or JAX's counterpart, whichever suits the array."""
    return jax_special if is_jax(array) else import_module("scipy.special")  # slow to import


def repeat_while(condition: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    """Run a while loop, which is compiled if the state's first item is a JAX array."""
    if is_jax(state[0]):
        return jax.lax.while_loop(condition, step, state)
    while condition(state):
        state = step(state)
    return state


def apply_if(condition: AnyArray, function: Callable[[Any], Any], state: Any) -> Any:
    """Return function(state) if the condition holds, which may be traced, or else the state."""
    if is_jax(condition):
        return jax.lax.cond(condition, function, lambda same: same, state)
    return function(state) if condition else state


def find_device(device: Any) -> "jax.Device":
    """Return the JAX device for a name such as "cpu", "gpu" or "gpu:1". None stays None."""
    if device is None or isinstance(device, jax.Device):
        return device
    if not (parts := re.fullmatch(r"(cpu|gpu|cuda|tpu)(?::(\d+))?", str(device).lower())):
        raise InputError(f'device must be "cpu", "gpu", "gpu:1" or a JAX device, not {device!r}')
    kind = parts[1]
    number = int(parts[2] or 0)
    try:
        found = jax.local_devices(backend=kind)
    except RuntimeError:
        found = []
    if number >= len(found):
        present = ", ".join(f"{each.platform}:{at}" for at, each in enumerate(jax.local_devices()))
        remedy = "" if found or kind == "tpu" else ". For an NVIDIA GPU, install jaxreg[cuda]"
        raise InputError(f"there is no device {device!r} here; JAX finds {present}{remedy}")
    return found[number]


def is_accelerator(device: "jax.Device | None") -> bool:
    return device is not None and device.platform != "cpu"


def on_cpu() -> AbstractContextManager[Any]:
    """Return a context that runs JAX on the CPU, which ends a small program before a GPU starts."""
    return nullcontext() if (cpu := _spare_cpu()) is None else jax.default_device(cpu)


@cache
def _spare_cpu() -> "jax.Device | None":
    """Return the CPU, if JAX has one and it is not the default device already."""
    with suppress(RuntimeError):  # JAX_PLATFORMS may leave it out
        return None if jax.default_backend() == "cpu" else jax.local_devices(backend="cpu")[0]
    return None
