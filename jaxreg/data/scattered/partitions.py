"""A Dask array or dataframe: a task for each partition, and a tree of merges."""

from functools import partial
from typing import Any

import numpy as np

from jaxreg.data.parallel import merge_pairwise
from jaxreg.data.scattered.source import Batch, Merge, Source, Visit, or_other, visit_named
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
    return or_other(join[0], a, b)


def _parts(name: str, values: Any, X: Any) -> list[Any]:
    """One for each partition of X."""
    import dask.array

    if values is None:
        return [None] * X.npartitions
    if not hasattr(values, "npartitions") or hasattr(values, "chunks"):
        values = values if is_dask(values) else np.asarray(values)
        if values.ndim not in (1, 2):
            raise InputError(f"{name} must have one or two dimensions, not {values.ndim}")
        lengths = X.chunks[0] if hasattr(X, "chunks") else [np.nan]
        if np.isnan(sum(lengths)) and not np.isnan(values.shape[0]):
            lengths = tuple(
                map(int, dask.compute(*map(dask.delayed(len), np.ravel(X.to_delayed()))))
            )
        if not np.isnan(sum(lengths) + values.shape[0]):
            if sum(lengths) != len(values):
                raise InputError(f"X has {sum(lengths)} rows but {name} has {len(values)}")
            values = dask.array.asarray(values).rechunk({0: lengths})
        values = values.rechunk({1: -1}) if values.ndim == 2 else values
    if values.npartitions != X.npartitions:
        raise InputError(
            f"X has {X.npartitions} partitions but {name} has {values.npartitions}; "
            "divide them alike"
        )
    return list(np.ravel(values.to_delayed(optimize_graph=False)))
