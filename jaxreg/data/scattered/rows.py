"""`Rows` whose one pass is a fold over a source. The solvers cannot tell the difference."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.caching import cached_property
from jaxreg.data.rows import Chunk, Rows
from jaxreg.data.scattered.layout import BatchSchema
from jaxreg.data.scattered.reader import BatchReader
from jaxreg.data.scattered.source import Batch, Merge, Source
from jaxreg.errors import InputError

MOST_STREAM_FOLDS = 100  # folds; each has a digest of its own


class StreamFolds(NamedTuple):
    """Folds by a hash of each row's number, since the count of rows is not known beforehand."""

    size: int = 1
    seed: int = 0
    assigned: ndarray | None = None  # each row's fold, if the caller has counted the rows

    def folds(self, start: int, rows: int) -> ndarray:
        if self.assigned is not None:
            return self.assigned[start : start + rows]
        mixed = np.arange(start, start + rows, dtype=np.uint64)
        mixed += np.uint64((self.seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
        for bits, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # SplitMix64
            mixed = (mixed ^ (mixed >> np.uint64(bits))) * np.uint64(factor)
        return ((mixed >> np.uint64(32)) % np.uint64(self.size)).astype(np.intp)


@dataclass(frozen=True, kw_only=True)
class Scattered(Rows):
    """X, y and the offset have no rows here, and serve only to show their widths."""

    source: Source
    reader: BatchReader
    layout: BatchSchema
    deal: StreamFolds
    chosen: ndarray | None  # whether each fold is among these rows; by default all are
    log_weight: float
    means: ndarray  # of X's first column and of y less the offset; NaN until a pass has found them

    is_local = False

    def __getstate__(self) -> dict[str, Any]:
        """A task's closure refers to this, and must not take all the partitions along."""
        return vars(self) | {"source": None}

    def log_weights(self) -> float:
        return self.log_weight

    def reduce(
        self,
        function: Callable[[Chunk], Any],
        merge: Merge,
        among: ndarray | None = None,
        on_device: bool = False,
    ) -> Any:
        def visit(batch: Batch, start: int) -> Any:
            rows = self.reader.among_all(batch, self.layout, self.terms)
            if rows is not None and self.chosen is not None:
                rows = rows.only(self.chosen[self.deal.folds(start, len(rows.y))])
            if rows is not None and self.kept_classes is not None:
                rows = rows.with_classes(self.kept_classes)
            return rows and rows.reduce(counted, merge_counted, None, on_device)

        def counted(block: Chunk) -> tuple[Any, ndarray]:
            _, X, y, weights, offset = block
            first = X[:, 0] if isinstance(X, ndarray) and X.shape[1] else np.full(len(y), np.nan)
            values = np.array([first, y[:, 0]], np.float64)
            values[1] -= 0 if offset is None else offset[:, 0]
            values *= (1 if weights is None else weights) / self.total_weight
            return function(block), np.array(
                [len(y), *values.sum(axis=1), *abs(values).sum(axis=1)]
            )

        def merge_counted(a: Any, b: Any) -> tuple[Any, ndarray]:
            return merge(a[0], b[0]), a[1] + b[1]

        result, sums = self.source.fold(visit, merge_counted) or (None, np.zeros(5))
        is_off = abs(sums[1:3] - self.means) > 1e-10 * sums[3:]
        if sums[0] != self.n_obs or is_off.any():
            raise InputError(
                "the batches differ between passes; the function must yield the same rows afresh "
                "each time, with any seed reset"
                + ", and for tune in the same order"
                * (self.deal.size > 1)
            )
        self.means[:] = sums[1:3]
        return result

    def with_classes(self, kept: ndarray) -> "Scattered":
        return replace(super().with_classes(kept), means=np.full(2, np.nan))  # type: ignore[return-value, call-arg]

    def digested(self) -> "Digested":
        return Digested(**{each.name: getattr(self, each.name) for each in fields(self)})

    def whole(self) -> Chunk:
        raise InputError(
            "this kind of gradient descent needs all the rows in one array; use the exact solver, "
            "or jaxreg.train for a sharded X"
        )

    def sample(self, size: int) -> Chunk:
        """Made-up rows that are typical, so that no real one has to leave its host."""
        X, y, offset = (np.resize(each, (size, each.shape[1])) for each in self._typical)
        return Chunk(range(size), X, y, None, None if self.offset is None else offset)

    @cached_property
    def _typical(self) -> list[ndarray]:
        """Means; but for a robust loss y's two quartiles, which no outlier drags away."""
        is_robust = self.reader.loss.follows_residual

        def visit(block: Chunk) -> list[ndarray]:
            _, X, y, weights, offset = block
            share = (np.ones(len(y)) if weights is None else weights)[None] / self.total_weight
            offset = np.zeros(y.shape) if offset is None else offset
            if is_robust and len(y):
                quartiles = np.quantile(y - offset, [0.25, 0.75], axis=0, method="nearest")
                return [share @ X, share.sum() * quartiles, 0 * share @ offset]
            return [share @ X, share @ y, share @ offset]

        return self.reduce(visit, lambda a, b: list(map(np.add, a, b)))


class Digested(Scattered):
    """For a design that makes its one block out of a digest."""

    def reduce(self, function: Callable[[Chunk], Any], *_: Any, **__: Any) -> Any:
        return function(Chunk(range(0), self.X[:], self.y, None, None))
