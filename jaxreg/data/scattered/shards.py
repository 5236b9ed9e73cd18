"""A JAX array whose rows lie on several devices, and perhaps on several hosts."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from jaxreg.core.deferred import is_jax, jax
from jaxreg.data.arrays import as_numbers
from jaxreg.data.parallel import merge_pairwise
from jaxreg.data.scattered.source import Batch, Merge, Source, Visit, or_other, visit_named
from jaxreg.errors import InputError


def is_sharded(value: Any) -> bool:
    return (
        is_jax(value) and not isinstance(value, jax.core.Tracer) and not value.is_fully_replicated
    )


class Shards(Source):
    """Each host visits its own shards, and then all of them merge the same results."""

    def __init__(self, whole: Batch) -> None:
        X = whole.X
        if X.sharding.shard_shape(X.shape)[1:] != X.shape[1:]:
            raise InputError("X is sharded by columns; shard it by rows, as jaxreg.shard does")
        given = {name: each for name, each in whole._asdict().items() if each is not None}
        for name, values in given.items():
            if np.shape(values)[:1] != (len(X),):
                raise InputError(f"X has {len(X)} rows but {name} has shape {np.shape(values)}")
        owned = (each for each in X.addressable_shards if each.replica_id == 0)
        self._is_local, self._batches = X.is_fully_addressable, {}
        for each in sorted(owned, key=lambda shard: shard.index[0].start or 0):
            rows = each.index[0]
            rest = {name: _part(name, given[name], rows, len(X)) for name in given if name != "X"}
            self._batches[rows.start or 0] = Batch(each.data, **rest)
        self._workers = 1 if next(iter(X.devices())).platform == "cpu" else len(self._batches) or 1

    def fold(self, visit: Visit, merge: Merge) -> Any:
        def run(start: int) -> Any:
            name = f"the shard that starts at row {start}"
            return visit_named(visit, self._batches[start], start, name)

        merge, found, failure = partial(or_other, merge), None, None
        try:
            with ThreadPoolExecutor(self._workers) as pool:
                found = merge_pairwise(merge, [None, *pool.map(run, self._batches)])
        except Exception as error:  # the other hosts would wait for this one for ever
            failure = error
        results = [(found, failure)] if self._is_local else _from_all_hosts((found, failure))
        for _, error in results:  # type: ignore[misc]
            if error is not None:
                raise failure or error
        return merge_pairwise(merge, (each for each, _ in results))


def _part(name: str, values: Any, rows: slice, n: int) -> Any:
    if not is_jax(values):
        return values[rows]
    if not is_sharded(values) or values.is_fully_addressable:
        return np.asarray(values)[rows]
    for each in values.addressable_shards:
        if each.index[0].indices(n) == rows.indices(n) and each.data.shape[1:] == values.shape[1:]:
            return np.asarray(each.data)
    raise InputError(f"across hosts, {name} must be sharded by rows just as X is")


def _from_all_hosts(value: Any) -> list[Any]:
    from jax.experimental.multihost_utils import process_allgather

    own = np.frombuffer(pickle.dumps(value), np.uint8)
    sizes = process_allgather(np.array(len(own), np.int32))
    room = max(1 << int(sizes.max()).bit_length(), 2**12)  # a few sizes, since each compiles
    everyone = process_allgather(np.pad(own, (0, room - len(own))))
    return [pickle.loads(each[:size]) for each, size in zip(everyone, sizes, strict=True)]


def shard(X: Any, y: Any, weights: Any = None, *, mesh: Any = None) -> tuple[Any, Any, Any]:
    """X, y and weights, with the rows spread over a mesh: by default, over all devices.

    JAX needs shards of one size, so rows of weight zero fill them up; pass the weights on.
    Across hosts, each gives its own rows, of any number. The arrays keep their dtypes.
    """
    from jax.experimental.multihost_utils import process_allgather

    X, y = as_numbers("X", X), as_numbers("y", y)
    weights = np.ones(len(X), np.float32) if weights is None else as_numbers("weights", weights)
    if not len(X) == len(y) == len(weights):
        raise InputError(f"X has {len(X)} rows, y {len(y)} and weights {len(weights)}")
    mesh = mesh or jax.sharding.Mesh(jax.devices(), "rows")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(mesh.axis_names))
    devices = len(mesh.local_devices)
    size = int(process_allgather(np.array(-(-len(X) // devices), np.int32)).max()) or 1

    def spread(values: Any, mode: Any) -> Any:
        spare = [(0, size * devices - len(values)), (0, 0)][: values.ndim]
        padded = (
            np.pad(values, spare, mode if len(values) else "constant") if spare[0][1] else values
        )
        padded = padded.astype(np.float64) if padded.dtype in (np.int64, np.uint64) else padded
        with jax.enable_x64(True):
            shape = size * mesh.size, *values.shape[1:]
            return jax.make_array_from_process_local_data(sharding, padded, shape)

    return spread(X, "edge"), spread(y, "edge"), spread(weights, "constant")
