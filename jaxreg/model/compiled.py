"""Helpers for the compiled public functions, such as `cost` and `solve`.

`compiled` is a `jax.jit` that imports JAX only when called, and that accepts dataframes, 64-bit
integers and a plain function as the loss. The rest handles rows that are sharded over a mesh of
devices, where XLA turns each sum over the rows into a sum over the devices.
"""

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
from jaxreg.model.penalties import require_traceable

Function = TypeVar("Function", bound=Callable[..., Any])
Hook = Callable[[tuple[Any, ...], dict[str, Any]], None]


def compiled(*static: str, before: Hook | None = None) -> Callable[[Function], Function]:
    """Like `jax.jit`, with the arguments named in `static` as its static ones.

    `before(args, keywords)` runs before each call, outside the trace, and may edit the keywords.
    """

    def decorate(function: Function) -> Function:
        return cast(Function, _Compiled(function, static, before))

    return decorate


def for_jax(value: Any) -> Any:
    """Convert dataframes to arrays, and 64-bit integers to floats, which JAX would truncate."""
    if hasattr(value, "to_numpy"):
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.ndim and value.dtype in (np.int64, np.uint64):
        return value.astype(np.float64)
    return value


class _Compiled:
    """A function that checks and converts its arguments, and then calls its jitted self."""

    def __init__(
        self, function: Callable[..., Any], static: tuple[str, ...], before: Hook | None
    ) -> None:
        update_wrapper(self, function)
        self._function = function
        self._static = static
        self._before = before

    @cached_property
    def _jitted(self) -> Callable[..., Any]:
        return jax.jit(self._function, static_argnames=self._static)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if sum(map(has_index, (*args, *kwargs.values()))) > 1:
            require_aligned(**signature(self._function).bind(*args, **kwargs).arguments)
        keywords = {name: for_jax(value) for name, value in kwargs.items()}
        if "loss" in keywords:
            keywords["loss"] = as_loss(keywords["loss"])
        require_traceable(keywords.get("penalty"))
        if self._before:
            self._before(args, keywords)
        return self._jitted(*map(for_jax, args), **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __reduce__(self) -> str:
        return self.__qualname__


def mesh_of(tree: Any) -> "jax.sharding.AbstractMesh | None":
    """Return the mesh of several devices that these traced arrays lie on, if there is one."""
    for leaf in filter(is_jax, jax.tree.leaves(tree)):
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.size > 1 and not mesh.manual_axes:
            return mesh
    return None


def on_any_mesh(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let XLA choose the shardings inside `function`, even on a mesh with explicit axes.

    On such a mesh, the results are replicated on every device.
    """

    @wraps(function)
    def placed(*args: Any, **keywords: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, keywords))
        if (mesh := mesh_of(leaves)) is None or not mesh.explicit_axes:
            return function(*args, **keywords)

        def with_arrays(*arrays: Array) -> Any:  # the other leaves are static
            given = iter(arrays)
            merged = [next(given) if is_jax(leaf) else leaf for leaf in leaves]
            positional, named = jax.tree.unflatten(tree, merged)
            return function(*positional, **named)

        everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
        with jax.sharding.use_abstract_mesh(mesh):
            placing = jax.sharding.auto_axes(with_arrays, out_sharding=everywhere)
            return placing(*filter(is_jax, leaves))

    return placed


def shard_triangles(rows: Array, mesh: "jax.sharding.AbstractMesh") -> Array:
    """Stack the R factors of each device's rows (TSQR). One QR would gather all the rows."""
    qr = partial(jnp.linalg.qr, mode="r")
    spec = jax.sharding.PartitionSpec(mesh.axis_names)

    def factor_each(stack: Array) -> Array:
        # CPU devices share a thread pool, on which a batched QR and a collective deadlock.
        return jax.lax.platform_dependent(stack, cpu=partial(jax.lax.map, qr), default=qr)

    factor = partial(qr_factor, factor_each=factor_each)
    rows = jnp.pad(rows, ((0, -len(rows) % mesh.size), (0, 0)))
    return jax.shard_map(factor, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(rows)
