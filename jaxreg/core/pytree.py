"""Dataclasses whose numbers JAX traces."""

from dataclasses import fields
from typing import Any, TypeVar

from jaxreg.core.deferred import (
    jax,
    once_loaded,
)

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
