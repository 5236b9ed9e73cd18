"""A JAX array whose rows lie on several devices, and perhaps on several hosts."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.alignment import require_aligned
from jaxreg.core.deferred import is_jax, jax
from jaxreg.data.parallel import merge_pairwise
from jaxreg.data.scattered.hosts import on_every_host
from jaxreg.data.scattered.source import Batch, Merge, Source, Visit, merge_optional, visit_named
from jaxreg.errors import InputError


def is_sharded(value: Any) -> bool:
    return (
        is_jax(value) and not isinstance(value, jax.core.Tracer) and not value.is_fully_replicated
    )


class Codec(NamedTuple):
    """Turns a pass's result into plain data for the other hosts, and back."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


class Shards(Source):
    """Each host visits its own shards, and then all of them merge the same results."""

    def __init__(self, whole: Batch, codec: Codec) -> None:
        X, self._codec = whole.X, codec
        if X.sharding.shard_shape(X.shape)[1:] != X.shape[1:]:
            raise InputError("X is sharded by columns; shard it by rows, as jaxreg.shard does")
        require_aligned(**whole._asdict())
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

        def own_result() -> Any:
            with ThreadPoolExecutor(self._workers) as pool:
                return merge_pairwise(merge, [None, *pool.map(run, self._batches)])

        merge = partial(merge_optional, merge)
        if self._is_local:
            return own_result()
        results = on_every_host(lambda: self._codec.encode(own_result()))
        return merge_pairwise(merge, map(self._codec.decode, results))


def _part(name: str, values: Any, rows: slice, n: int) -> Any:
    if not is_jax(values):
        return values[rows]
    if not is_sharded(values) or values.is_fully_addressable:
        return np.asarray(values)[rows]
    for each in values.addressable_shards:
        if each.index[0].indices(n) == rows.indices(n) and each.data.shape[1:] == values.shape[1:]:
            return np.asarray(each.data)
    raise InputError(f"across hosts, {name} must be sharded by rows just as X is")
