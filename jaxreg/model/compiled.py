"""`jax.jit` for functions that may be given 64-bit integers, dataframes or a function as a loss."""

from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from inspect import signature
from typing import Any, TypeVar, cast

import numpy as np

from jaxreg.backend import Array, is_jax, jax, jnp
from jaxreg.caching import cached_property
from jaxreg.errors import has_index, require_aligned
from jaxreg.linalg.factors import qr_factor
from jaxreg.model.losses import as_loss
from jaxreg.model.penalties import require_penalty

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


# Rows that are sharded over a mesh. XLA turns each sum over them into a sum over the devices.


def mesh_of(tree: Any) -> Any:
    """The mesh of several devices that these traced arrays lie on, if any."""
    for leaf in filter(is_jax, jax.tree.leaves(tree)):
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.size > 1 and not mesh.manual_axes:
            return mesh
    return None


def on_any_mesh(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let XLA place the arrays even on a mesh of explicit axes. Every device gets the results."""

    @wraps(function)
    def placed(*args: Any, **keywords: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, keywords))
        if (mesh := mesh_of(leaves)) is None or not mesh.explicit_axes:
            return function(*args, **keywords)

        def with_arrays(*arrays: Array) -> Any:  # the other leaves are static
            given = iter(arrays)
            own, named = jax.tree.unflatten(tree, [next(given) if is_jax(e) else e for e in leaves])
            return function(*own, **named)

        everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
        with jax.sharding.use_abstract_mesh(mesh):
            placing = jax.sharding.auto_axes(with_arrays, out_sharding=everywhere)
            return placing(*filter(is_jax, leaves))

    return placed


def shard_triangles(rows: Array, mesh: Any) -> Array:
    """A triangular factor of each device's rows, stacked. For one QR, XLA would gather them."""
    qr, spread = partial(jnp.linalg.qr, mode="r"), jax.sharding.PartitionSpec(mesh.axis_names)

    def factor_each(stack: Array) -> Array:
        # CPU devices share a thread pool, on which a batched QR and a collective deadlock.
        return jax.lax.platform_dependent(stack, cpu=partial(jax.lax.map, qr), default=qr)

    own = partial(qr_factor, factor_each=factor_each)
    rows = jnp.pad(rows, ((0, -len(rows) % mesh.size), (0, 0)))
    return jax.shard_map(own, mesh=mesh, in_specs=spread, out_specs=spread, check_vma=False)(rows)
