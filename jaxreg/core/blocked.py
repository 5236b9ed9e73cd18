"""Sums over the rows of a large X, taken a cache-sized block at a time on a CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxreg.core.meshes import mesh_of

_LARGE = 2**22  # cells; a smaller X stays in the last-level cache between two reads
_BLOCK = 2**14


def sum_over_rows(function: Callable[[Any, Any], Any], fixed: Any, rows: Any) -> Any:
    """function(fixed, rows), for a function that adds up over the rows of the pytree `rows`.

    A gradient reads X twice. Block by block, the second read comes from the cache.
    """
    X = jax.tree.leaves(rows)[0]
    if X.size < _LARGE or X.size // len(X) > _BLOCK // 32 or mesh_of(rows):
        return function(fixed, rows)
    return _by_platform(function, fixed, rows)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _by_platform(function: Callable[[Any, Any], Any], fixed: Any, rows: Any) -> Any:
    blocked = partial(_blocked, function)
    return jax.lax.platform_dependent(fixed, rows, cpu=blocked, default=function)


@_by_platform.defjvp
def _whole_jvp(function: Callable[[Any, Any], Any], primals: Any, tangents: Any) -> Any:
    # Reverse mode through the loop would build an array as large as X for every block.
    return jax.jvp(function, primals, tangents)


def _blocked(function: Callable[[Any, Any], Any], fixed: Any, rows: Any) -> Any:
    X = jax.tree.leaves(rows)[0]
    size = _BLOCK * len(X) // X.size
    count = (len(X) - 1) // size

    def add_block(index: Any, total: Any) -> Any:
        block = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, index * size, size), rows)
        return jax.tree.map(jnp.add, total, function(fixed, block))

    with jax.default_matmul_precision("default"):  # which on a CPU is the full precision
        tail = function(fixed, jax.tree.map(lambda a: a[count * size :], rows))
        return jax.lax.fori_loop(0, count, add_block, tail)
