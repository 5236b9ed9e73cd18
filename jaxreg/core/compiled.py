"""`jax.jit` for functions that may be given 64-bit integers, dataframes or a function as a loss."""

from collections.abc import Callable
from functools import update_wrapper
from inspect import signature
from typing import Any, TypeVar, cast

import numpy as np

from jaxreg.caching import cached_property
from jaxreg.core.alignment import has_index, require_aligned
from jaxreg.core.custom import as_loss
from jaxreg.core.deferred import (
    jax,
)
from jaxreg.core.penalties import require_penalty

Function = TypeVar("Function", bound=Callable[..., Any])
Hook = Callable[[tuple[Any, ...], dict[str, Any]], None]


def compiled(*static: str, before: Hook | None = None) -> Callable[[Function], Function]:
    """Like `jax.jit`, with these arguments static. `before` may edit the keywords, untraced."""

    def decorate(function: Function) -> Function:
        return cast(Function, _Compiled(function, static, before))

    return decorate


def for_jax(value: Any) -> Any:
    """The value in a form that JAX takes unharmed. It would wrap a timestamp around to int32."""
    if hasattr(value, "to_numpy"):
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.ndim and value.dtype in (np.int64, np.uint64):
        return value.astype(np.float64)
    return value


class _Compiled:
    def __init__(
        self, function: Callable[..., Any], static: tuple[str, ...], before: Hook | None
    ) -> None:
        update_wrapper(self, function)
        self._function, self._static, self._before = function, static, before

    @cached_property
    def _jitted(self) -> Any:
        return jax.jit(self._function, static_argnames=self._static)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if sum(map(has_index, (*args, *kwargs.values()))) > 1:
            require_aligned(**signature(self._function).bind(*args, **kwargs).arguments)
        keywords = {name: for_jax(value) for name, value in kwargs.items()}
        if "loss" in keywords:
            keywords["loss"] = as_loss(keywords["loss"])
        require_penalty(keywords.get("penalty"))
        if self._before:
            self._before(args, keywords)
        return self._jitted(*map(for_jax, args), **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __reduce__(self) -> str:
        return self.__qualname__
