"""`shard`: spreading each host's own rows over a mesh."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.core.alignment import require_aligned
from jaxreg.core.deferred import jax
from jaxreg.data.arrays import as_numbers, column_names
from jaxreg.data.scattered.hosts import on_every_host
from jaxreg.errors import InputError


def shard(X: Any, y: Any, weights: Any = None, *, mesh: Any = None) -> tuple[Any, Any, Any]:
    """X, y and weights, with the rows spread over a mesh: by default, over all devices.

    JAX needs shards of one size, so rows of weight zero fill them up; pass the weights on.
    Across hosts, each gives its own rows, of any number. Dataframes' columns are matched by name,
    and take the first host's order. The arrays keep their dtypes, or the widest of the hosts'.
    """
    mesh = mesh or jax.sharding.Mesh(jax.devices(), "rows")
    given, arrays = {"X": X, "y": y, "weights": weights}, {}

    def describe() -> dict[str, Any]:
        arrays.update(_checked(X, y, weights))
        return {name: _form(given[name], array) for name, array in arrays.items()}

    hosts = _collect(describe)
    devices = len(mesh.local_devices)
    size = max(-(-each["X"]["rows"] // devices) for each in hosts) or 1
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(mesh.axis_names))

    def spread(name: str, padding: Any) -> Any:
        values = _as_on_all_hosts(name, arrays[name], given[name], [each[name] for each in hosts])
        spare = [(0, size * devices - len(values)), (0, 0)][: values.ndim]
        if spare[0][1]:
            values = np.pad(values, spare, padding if len(values) else "constant")
        with jax.enable_x64(True):
            shape = size * mesh.size, *values.shape[1:]
            return jax.make_array_from_process_local_data(sharding, values, shape)

    return spread("X", "edge"), spread("y", "edge"), spread("weights", "constant")


def _collect(describe: Callable[[], Any]) -> list[Any]:
    return on_every_host(describe) if jax.process_count() > 1 else [describe()]


def _checked(X: Any, y: Any, weights: Any) -> dict[str, ndarray]:
    require_aligned(X=X, y=y, weights=weights)
    X, y = as_numbers("X", X), as_numbers("y", y)
    weights = np.ones(len(X), np.float32) if weights is None else as_numbers("weights", weights)
    if not len(X) == len(y) == len(weights):
        raise InputError(f"X has {len(X)} rows, y {len(y)} and weights {len(weights)}")
    return {"X": X, "y": y, "weights": weights}


def _form(given: Any, array: ndarray) -> dict[str, Any]:
    """What the other hosts need to know of an argument."""
    dtype = np.dtype(np.float64) if array.dtype in (np.int64, np.uint64) else array.dtype
    names = column_names(given) if array.ndim == 2 else None
    return {"rows": len(array), "shape": array.shape[1:], "dtype": dtype.name, "names": names}


def _as_on_all_hosts(name: str, values: ndarray, given: Any, forms: list[Any]) -> ndarray:
    """This host's array, with the order of columns and the dtype that all of them will use."""
    shapes = sorted({tuple(each["shape"]) for each in forms})
    if len(shapes) > 1:
        raise InputError(f"the hosts differ in the shape of a row of {name}: {shapes}")
    named = [list(each["names"]) for each in forms if each["names"]]
    for other in (each for each in named if each != named[0]):
        if sorted(other) != sorted(set(named[0])) or len(named) < len(forms):
            raise InputError(f"the hosts differ in the columns of {name}: {named[0]} and {other}")
    if values.ndim == 2 and (own := column_names(given)) and list(own) != named[0]:
        values = values[:, [own.index(column) for column in named[0]]]
    return values.astype(np.result_type(*(each["dtype"] for each in forms)), copy=False)
