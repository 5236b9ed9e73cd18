"""Rows that are sharded over a mesh. XLA turns each sum over them into a sum over the devices."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from jaxreg.core.deferred import Array, is_jax, jax, jnp
from jaxreg.core.factor import qr_factor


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
