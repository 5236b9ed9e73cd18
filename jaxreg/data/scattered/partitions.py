"""A Dask array or dataframe: a task for each partition, and a tree of merges."""

from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from jaxreg.core.alignment import has_index, require_aligned
from jaxreg.data.parallel import merge_pairwise
from jaxreg.data.scattered.source import Batch, Merge, Source, Visit, merge_optional, visit_named
from jaxreg.errors import InputError


def is_dask(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__")


class Partitions(Source):
    def __init__(self, whole: Batch) -> None:
        X = (
            whole.X.rechunk({1: -1})
            if hasattr(whole.X, "chunks") and whole.X.ndim == 2
            else whole.X
        )
        given = {"y": whole.y, "weights": whole.weights, "offset": whole.offset}
        if hasattr(X, "index") and any(map(has_index, given.values())):
            require_aligned(X=X.index.compute().to_series(), **given)
        self._parts = [
            _parts(name, each, X) for name, each in whole._replace(X=X)._asdict().items()
        ]

    def fold(self, visit: Visit, merge: Merge) -> Any:
        import dask

        # Each is one node of the graph, so that it travels to a worker once.
        task, join = (dask.delayed([each], traverse=False) for each in (visit, merge))
        results = [
            dask.delayed(_visit)(task, number, *parts)
            for number, parts in enumerate(zip(*self._parts, strict=True))
        ]
        return merge_pairwise(partial(dask.delayed(_merge), join), results).compute()


def _visit(task: list[Visit], number: int, *parts: Any) -> Any:
    return visit_named(task[0], Batch(*parts), number << 40, f"partition {number}")


def _merge(join: list[Merge], a: Any, b: Any) -> Any:
    return merge_optional(join[0], a, b)


def _parts(name: str, values: Any, X: Any) -> list[Any]:
    """One for each partition of X."""
    import dask

    if values is None:
        return [None] * X.npartitions
    if np.ndim(values) not in (1, 2):
        raise InputError(f"{name} must have one or two dimensions, not {np.ndim(values)}")
    is_array = hasattr(values, "chunks") and is_dask(values)
    if not is_dask(values) or (is_array and not np.isnan(values.shape[0])):
        lengths = _lengths(X)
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


def _lengths(X: Any) -> tuple[int, ...]:
    import dask

    if hasattr(X, "chunks") and not np.isnan(X.shape[0]):
        return X.chunks[0]
    return dask.compute(*map(dask.delayed(len), np.ravel(X.to_delayed())))
