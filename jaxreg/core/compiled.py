"""`jax.jit` for functions of data that may arrive as 64-bit integers or dataframes."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar, cast

import jax
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(*static: str) -> Callable[[Function], Function]:
    """Like `jax.jit`, with these arguments static."""

    def decorate(function: Function) -> Function:
        return cast(Function, _Compiled(function, static))

    return decorate


def for_jax(value: Any) -> Any:
    """The value in a form that JAX takes unharmed. It would wrap a timestamp around to int32."""
    if hasattr(value, "to_numpy"):
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.ndim and value.dtype in (np.int64, np.uint64):
        return value.astype(np.float64)
    return value


class _Compiled:
    def __init__(self, function: Callable[..., Any], static: tuple[str, ...]) -> None:
        update_wrapper(self, function)
        self._jitted = jax.jit(function, static_argnames=static)
        self.lower, self.trace = self._jitted.lower, self._jitted.trace

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        keywords = {name: for_jax(value) for name, value in kwargs.items()}
        return self._jitted(*map(for_jax, args), **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __reduce__(self) -> str:
        return self.__qualname__
