"""Sources of rows that no one array holds: a stream of batches, or a Dask collection.

A source offers one operation, `reduce`, which visits every batch and merges the results. A JAX
array that is sharded over devices is a third kind of source, in `shards.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from jaxreg.errors import InputError, has_index, require_aligned
from jaxreg.parallel import merge_pairwise

# Small batches of arrays are joined up to these sizes, since each visit has a fixed cost.
_JOINED_CELLS = 2**19
_JOINED_BATCHES = 4096
_PARTITION_BITS = 40  # partition k numbers its rows from k << 40, as the lengths may be unknown
_FORMS = "(X, y), (X, y, weights) or (X, y, weights, offset)"


class Batch(NamedTuple):
    """Some rows as the user gave them, not yet checked or converted."""

    X: Any
    y: Any
    weights: Any = None
    offset: Any = None


# A visit takes a batch and its first row's number, which is the same on every pass.
# It returns None for a batch with no usable rows.
Visit = Callable[[Batch, int], Any]
Merge = Callable[[Any, Any], Any]
_RowFormat = list[Any]  # for each field of a batch, (the shape of a row, the dtype) or None


class Source(ABC):
    """Rows that are read one batch at a time."""

    can_repeat = True  # whether it allows more than one pass

    @abstractmethod
    def reduce(self, visit: Visit, merge: Merge) -> Any:
        """Make one pass: visit every batch and merge the results, skipping any that are None."""

    def require_repeat(self, what: str) -> None:
        """Raise if the rows can be read only once. `what` says why another pass is needed."""
        if not self.can_repeat:
            raise InputError(
                f"{what}, and these rows can be read only once; give a list of batches, or a "
                "function that yields them afresh"
            )


def visit_named(visit: Visit, batch: Batch, start: int, name: str) -> Any:
    """Visit a batch, and put its name in any `InputError`."""
    try:
        return visit(batch, start)
    except InputError as error:
        raise InputError(f"in {name}, {error}") from error


def merge_optional(merge: Merge, a: Any, b: Any) -> Any:
    if a is None:
        return b
    return a if b is None else merge(a, b)


class _NamedBatch(NamedTuple):
    batch: Batch
    start: int
    name: str


class Stream(Source):
    """Batches from an iterable, or from a function that returns one for each pass."""

    def __init__(self, batches: Any) -> None:
        if hasattr(batches, "shape"):
            raise InputError(f"y must be an array, unless X is a stream of {_FORMS}")
        if not (callable(batches) or isinstance(batches, Iterable)):
            raise InputError(f"give an iterable of {_FORMS}, or a function that returns one")
        self._batches = batches
        self._is_used = False
        self.can_repeat = not isinstance(batches, Iterator)

    def reduce(self, visit: Visit, merge: Merge) -> Any:
        if self._is_used:
            self.require_repeat("this takes more than one pass")
        self._is_used = True
        return merge_pairwise(partial(merge_optional, merge), self._results(visit))

    def _results(self, visit: Visit) -> Iterator[Any]:
        """Visit the batches in order, joining runs of small ones that have the same format."""
        waiting: list[_NamedBatch] = []
        waiting_rows = 0
        waiting_format = None
        for entry in self._entries():
            row_format = _row_format(entry.batch)
            enough = 0 if row_format is None else _rows_to_join(row_format)
            is_small = row_format is not None and 4 * len(entry.batch.y) < enough
            is_full = waiting_rows >= enough or len(waiting) == _JOINED_BATCHES
            if not is_small or row_format != waiting_format or is_full:
                yield _visit_joined(visit, waiting)
                waiting = []
                waiting_rows = 0
            if not is_small:
                yield visit_named(visit, *entry)
            else:  # copied, since the caller may fill the same arrays again
                copy = Batch(*(each if each is None else each.copy() for each in entry.batch))
                waiting.append(entry._replace(batch=copy))
                waiting_rows += len(copy.y)
                waiting_format = row_format
        yield _visit_joined(visit, waiting)

    def _entries(self) -> Iterator[_NamedBatch]:
        batches = self._batches() if callable(self._batches) else self._batches
        if not isinstance(batches, Iterable):
            raise InputError(f"the function must return an iterable of {_FORMS}, not {batches!r}")
        start = 0
        for number, each in enumerate(batches):
            if not isinstance(each, tuple | list) or not 2 <= len(each) <= 4:
                raise InputError(f"batch {number} must be {_FORMS}, not {repr(each)[:60]}")
            try:
                np.shape(each[0])[0]  # raises unless X has rows
                rows = len(each[1])
            except (TypeError, IndexError, ValueError):
                raise InputError(
                    f"in batch {number}, X and y must each be an array of rows"
                ) from None
            yield _NamedBatch(Batch(*each), start, f"batch {number}")
            start += rows


def _row_format(batch: Batch) -> _RowFormat | None:
    """Return what batches must share to be joined, or None if this one cannot be."""
    given = [each for each in batch if each is not None]
    if any(type(each) is not np.ndarray or each.shape[:1] != (len(batch.y),) for each in given):
        return None
    return [None if each is None else (each.shape[1:], each.dtype) for each in batch]


def _rows_to_join(row_format: _RowFormat) -> int:
    x_shape, _ = row_format[0]
    width = int(np.prod(x_shape)) + 1
    return max(_JOINED_CELLS // width, 4 * width)


def _visit_joined(visit: Visit, entries: list[_NamedBatch]) -> Any:
    if not entries:
        return None
    parts = zip(*(each.batch for each in entries), strict=True)
    joined = Batch(*(None if each[0] is None else np.concatenate(each) for each in parts))
    try:
        return visit(joined, entries[0].start)
    except InputError as error:
        for entry in entries:  # to find the one at fault
            visit_named(visit, *entry)
        raise InputError(f"from {entries[0].name} to {entries[-1].name}, {error}") from error


def is_dask(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__")


class Partitions(Source):
    """A Dask array or dataframe. A pass is a task for each partition, and a tree of merges."""

    def __init__(self, whole: Batch) -> None:
        X = whole.X
        if hasattr(X, "chunks") and X.ndim == 2:
            X = X.rechunk({1: -1})
        given = {"y": whole.y, "weights": whole.weights, "offset": whole.offset}
        if hasattr(X, "index") and any(map(has_index, given.values())):
            require_aligned(X=X.index.compute().to_series(), **given)
        self._parts = [_partitions_of(name, each, X) for name, each in {"X": X, **given}.items()]

    def reduce(self, visit: Visit, merge: Merge) -> Any:
        import dask

        # Each is one node of the graph, so that it travels to a worker once.
        task, join = (dask.delayed([each], traverse=False) for each in (visit, merge))
        results = [
            dask.delayed(_visit_partition)(task, number, *parts)
            for number, parts in enumerate(zip(*self._parts, strict=True))
        ]
        return merge_pairwise(partial(dask.delayed(_merge_partitions), join), results).compute()


def _visit_partition(task: list[Visit], number: int, *parts: Any) -> Any:
    return visit_named(task[0], Batch(*parts), number << _PARTITION_BITS, f"partition {number}")


def _merge_partitions(join: list[Merge], a: Any, b: Any) -> Any:
    return merge_optional(join[0], a, b)


def _partitions_of(name: str, values: Any, X: Any) -> list[Any]:
    """Divide the values into one delayed part for each partition of X."""
    import dask

    if values is None:
        return [None] * X.npartitions
    if np.ndim(values) not in (1, 2):
        raise InputError(f"{name} must have one or two dimensions, not {np.ndim(values)}")
    is_array = hasattr(values, "chunks") and is_dask(values)
    if not is_dask(values) or (is_array and not np.isnan(values.shape[0])):
        lengths = _partition_lengths(X)
        if sum(lengths) != len(values):
            raise InputError(f"X has {sum(lengths)} rows but {name} has {len(values)}")
        if not is_array:
            ends = pairwise(accumulate(lengths, initial=0))
            return [dask.delayed(values[a:b], traverse=False) for a, b in ends]
        values = values.rechunk({0: lengths})
    if is_array and values.ndim == 2:
        values = values.rechunk({1: -1})
    if values.npartitions != X.npartitions:
        raise InputError(
            f"X has {X.npartitions} partitions but {name} has {values.npartitions}; "
            "divide them alike"
        )
    return list(np.ravel(values.to_delayed(optimize_graph=False)))


def _partition_lengths(X: Any) -> tuple[int, ...]:
    import dask

    if hasattr(X, "chunks") and not np.isnan(X.shape[0]):
        return X.chunks[0]
    return dask.compute(*map(dask.delayed(len), np.ravel(X.to_delayed())))
