"""JAX arrays whose rows lie on several devices, and perhaps on several hosts.

`shard` spreads the rows over a mesh, and `Shards` reads them as a source of batches. What the hosts
tell each other travels as JSON, and so holds no code.
"""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.backend import Array, is_jax, jax
from jaxreg.data.arrays import as_numbers, column_names
from jaxreg.data.sources import Batch, Merge, Source, Visit, merge_optional, visit_named
from jaxreg.errors import ConvergenceError, InputError, require_aligned
from jaxreg.parallel import merge_pairwise

# These errors keep their type on the other hosts. Any other becomes a RuntimeError.
_ERRORS = {each.__name__: each for each in (InputError, ConvergenceError, MemoryError)}


def shard(X: Any, y: Any, weights: Any = None, *, mesh: Any = None) -> tuple[Array, Array, Array]:
    """Return X, y and weights with the rows spread over a mesh: by default, over all devices.

    JAX needs shards of one size, so rows of weight zero fill them up; pass the weights on.
    Across hosts, each gives its own rows, of any number. Dataframes' columns are matched by name,
    and take the first host's order. The arrays keep their dtypes, or the widest of the hosts'.
    """
    mesh = mesh or jax.sharding.Mesh(jax.devices(), "rows")
    given = {"X": X, "y": y, "weights": weights}
    arrays: dict[str, ndarray] = {}

    def describe() -> dict[str, Any]:  # the checks are in here so that all hosts fail together
        arrays.update(_as_arrays(X, y, weights))
        return {name: _describe(given[name], array) for name, array in arrays.items()}

    hosts = on_every_host(describe) if jax.process_count() > 1 else [describe()]
    devices = len(mesh.local_devices)
    size = max(-(-each["X"]["rows"] // devices) for each in hosts) or 1
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(mesh.axis_names))

    def spread(name: str, padding: Literal["edge", "constant"]) -> Array:
        values = _as_on_all_hosts(name, arrays[name], given[name], [each[name] for each in hosts])
        if spare := size * devices - len(values):
            widths = [(0, spare), (0, 0)][: values.ndim]
            values = np.pad(values, widths, padding if len(values) else "constant")
        with jax.enable_x64(True):
            shape = size * mesh.size, *values.shape[1:]
            return jax.make_array_from_process_local_data(sharding, values, shape)

    return spread("X", "edge"), spread("y", "edge"), spread("weights", "constant")


def _as_arrays(X: Any, y: Any, weights: Any) -> dict[str, ndarray]:
    require_aligned(X=X, y=y, weights=weights)
    X, y = as_numbers("X", X), as_numbers("y", y)
    weights = np.ones(len(X), np.float32) if weights is None else as_numbers("weights", weights)
    if not len(X) == len(y) == len(weights):
        raise InputError(f"X has {len(X)} rows, y {len(y)} and weights {len(weights)}")
    return {"X": X, "y": y, "weights": weights}


def _describe(given: Any, array: ndarray) -> dict[str, Any]:
    """Return what the other hosts need to know of an argument."""
    dtype = np.dtype(np.float64) if array.dtype in (np.int64, np.uint64) else array.dtype
    names = column_names(given) if array.ndim == 2 else None
    return {"rows": len(array), "shape": array.shape[1:], "dtype": dtype.name, "names": names}


def _as_on_all_hosts(
    name: str, values: ndarray, given: Any, forms: list[dict[str, Any]]
) -> ndarray:
    """Give this host's array the order of columns and the dtype that all the hosts will use."""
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


def is_sharded(value: Any) -> bool:
    if not is_jax(value) or isinstance(value, jax.core.Tracer):
        return False
    return not value.is_fully_replicated


class Codec(NamedTuple):
    """Turns a pass's result into plain data for the other hosts, and back."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


class Shards(Source):
    """A source whose batches are shards. Each host visits its own, and all merge the results."""

    def __init__(self, whole: Batch, codec: Codec) -> None:
        X = whole.X
        self._codec = codec
        if X.sharding.shard_shape(X.shape)[1:] != X.shape[1:]:
            raise InputError("X is sharded by columns; shard it by rows, as jaxreg.shard does")
        require_aligned(**whole._asdict())
        given = {name: each for name, each in whole._asdict().items() if each is not None}
        for name, values in given.items():
            if np.shape(values)[:1] != (len(X),):
                raise InputError(f"X has {len(X)} rows but {name} has shape {np.shape(values)}")
        owned = (each for each in X.addressable_shards if each.replica_id == 0)
        self._is_local = X.is_fully_addressable
        self._batches = {}  # by the number of their first row
        for each in sorted(owned, key=lambda shard: shard.index[0].start or 0):
            rows = each.index[0]
            rest = {
                name: _shard_rows(name, given[name], rows, len(X)) for name in given if name != "X"
            }
            self._batches[rows.start or 0] = Batch(each.data, **rest)
        is_on_cpu = next(iter(X.devices())).platform == "cpu"
        self._workers = 1 if is_on_cpu else max(len(self._batches), 1)

    def reduce(self, visit: Visit, merge: Merge) -> Any:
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


def _shard_rows(name: str, values: Any, rows: slice, n: int) -> Any:
    """Return the part of y, the weights or the offset that goes with these rows of X."""
    if not is_jax(values):
        return values[rows]
    if not is_sharded(values) or values.is_fully_addressable:
        return np.asarray(values)[rows]
    for each in values.addressable_shards:
        if each.index[0].indices(n) == rows.indices(n) and each.data.shape[1:] == values.shape[1:]:
            return np.asarray(each.data)
    raise InputError(f"across hosts, {name} must be sharded by rows just as X is")


def on_every_host(work: Callable[[], Any]) -> list[Any]:
    """Return the plain data that `work` gives on each host.

    If it fails on one host, all of them raise that error. The others would otherwise wait for it.
    """
    failure = None
    try:
        message = json.dumps({"result": work()})
    except Exception as error:
        failure = error
        message = json.dumps({"error": type(error).__name__, "text": str(error)})
    messages = list(map(json.loads, _gather(message.encode())))
    for host, each in enumerate(messages):
        if "error" not in each:
            continue
        if each["error"] in _ERRORS:
            raise _ERRORS[each["error"]](f"on host {host}, {each['text']}") from failure
        raise RuntimeError(f"host {host} raised {each['error']}: {each['text']}") from failure
    return [each["result"] for each in messages]


def _gather(message: bytes) -> list[bytes]:
    """Send this host's message to all the hosts, and return every host's."""
    from jax.experimental.multihost_utils import process_allgather

    own = np.frombuffer(message, np.uint8)
    sizes = process_allgather(np.array(len(own), np.int32))
    room = max(1 << int(sizes.max()).bit_length(), 2**12)  # a few sizes, since each compiles
    everyone = process_allgather(np.pad(own, (0, room - len(own))))
    return [each[:size].tobytes() for each, size in zip(everyone, sizes, strict=True)]
