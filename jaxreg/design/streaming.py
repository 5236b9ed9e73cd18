"""`Rows` whose one pass is a fold over a source. The solvers cannot tell the difference."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.caching import cached_property
from jaxreg.data.arrays import EPS
from jaxreg.data.batches import BatchReader, BatchSchema
from jaxreg.data.dataset import Chunk, Rows
from jaxreg.data.sources import Batch, Merge, Source
from jaxreg.data.splits import StreamFolds
from jaxreg.design.design import Design
from jaxreg.design.scaling import column_statistics
from jaxreg.design.statistics import Summary, read_whole, residual_squares, summarise, triangulate
from jaxreg.errors import InputError
from jaxreg.linalg.extended import TwoFloat
from jaxreg.linalg.factors import invert_upper, norms, qr_factor, sum_squares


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


# A few rows that stand in for many under squared loss, and that merge without losing digits.
# Cross-products would do for most problems, but their rounding cannot be undone once the rows are
# gone. A triangular factor about the rows' own mean is as good as a QR pass over all of them.


_MOST_INFLATION = 300  # of a column's variance, for a batch's cross-products to serve


class Digest(NamedTuple):
    """R has the cross-products of the weighted rows of [1, X, y] − shift, but for y with y."""

    layout: BatchSchema
    R: ndarray  # its first column is zero below the first row
    shift: ndarray
    n_obs: int
    total_weight: float
    log_weights: float
    extremes: ndarray | None  # the least and the greatest of each column, if a scale needs them

    def about(self, shift: ndarray) -> ndarray:
        R = self.R.copy()
        R[0] += R[0, 0] * (self.shift - shift)
        return R

    def merge(self, other: "Digest") -> "Digest":
        layout = self.layout.merge(other.layout)
        a, b = self.under(layout), other.under(layout)
        total = a.total_weight + b.total_weight
        shift = a.shift + (b.shift - a.shift) * (b.total_weight / total)
        upper, lower = a.about(shift), b.about(shift)
        # The rows of the means may be far the largest, and on top they harm no other.
        R = qr_factor(np.vstack([upper[:1], lower[:1], upper[1:], lower[1:]]))
        extremes = None
        if a.extremes is not None and b.extremes is not None:
            extremes = np.array(
                [np.minimum(a.extremes, b.extremes)[0], np.maximum(a.extremes, b.extremes)[1]]
            )
        sums = a.n_obs + b.n_obs, total, a.log_weights + b.log_weights
        return Digest(layout, _trimmed(R, a.inputs), shift, *sums, extremes)

    @property
    def inputs(self) -> int:
        return len(self.shift) - (1 if self.layout.classes is not None else self.layout.targets)

    def under(self, layout: BatchSchema) -> "Digest":
        """With the indicators of a layout that has more levels, or other references."""
        if layout.encoding == self.layout.encoding:
            return self._replace(layout=layout)
        # Each column with its shift and its extremes on top, which move with it.
        extremes = np.zeros((2, len(self.shift))) if self.extremes is None else self.extremes
        table, count = np.vstack([self.shift, extremes, self.R]), self.inputs - 1
        is_old = np.pad(self.layout.indicators(count), (1, len(self.shift) - self.inputs))
        old, new = iter(table[:, is_old].T), []
        for at in layout.encoding.categorical:
            own, wanted = self.layout.encoding.inputs[at], layout.encoding.inputs[at]
            columns = {level: next(old) for level in own.levels[own.has_reference :]}
            if own.has_reference:  # which is 1 less the others
                rest = -sum(columns.values(), np.zeros(len(table)))
                rest[:3] = rest[0] + 1, not columns, 1
                columns[own.levels[0]] = rest
            new += [
                columns.get(level, 0 * table[:, 0])
                for level in wanted.levels[wanted.has_reference :]
            ]
        count += len(new) - int(is_old.sum())
        is_new = np.pad(layout.indicators(count), (1, len(self.shift) - self.inputs))
        moved = np.empty((len(is_new), len(table)))
        moved[~is_new], moved[is_new] = table.T[~is_old], np.reshape(new, (-1, len(table)))
        ends = None if self.extremes is None else moved.T[1:3]
        return self._replace(layout=layout, R=moved.T[3:], shift=moved.T[0], extremes=ends)


def digest_of(design: Design, layout: BatchSchema, with_extremes: bool = False) -> Digest:
    """Of a design with an intercept, by cross-products where those lose nothing of note."""
    rows, p = design.rows, design.inputs
    if rows.n_obs <= p:
        R = qr_factor(read_whole(design)[0])
    elif found := root_of(summary := summarise(design)):
        R, theta = found
        rss, size = summary.rss(theta)
        R[-1, p:] = np.sqrt(rss if (rss > 1e-4 * size).all() else residual_squares(design, theta))
    else:
        R = triangulate(design, design.width)
    extremes = None
    if with_extremes:
        highest, lowest = column_statistics(design, "max")[2:]
        extremes = design.shift + np.array([-lowest, highest])
    sums = rows.n_obs, rows.total_weight, rows.log_weights()
    return Digest(layout, _trimmed(R, p), design.shift, *sums, extremes)


def root_of(summary: Summary) -> tuple[ndarray, ndarray] | None:
    """R but for its last row, and the least-squares θ, if the columns are well conditioned."""
    gram, cross, _ = summary
    (varying,) = np.nonzero(gram.diagonal())
    scale = np.sqrt(gram.diagonal()[varying])
    try:
        upper = np.linalg.cholesky(gram[np.ix_(varying, varying)] / scale / scale[:, None]).T
    except np.linalg.LinAlgError:
        return None
    inverse = invert_upper(upper)
    if not sum_squares(inverse.T).max(initial=1) < _MOST_INFLATION:
        return None
    R, theta = np.zeros((len(varying) + 1, len(gram) + cross.shape[1])), np.zeros(cross.shape)
    R[:-1, varying] = upper * scale
    R[:-1, len(gram) :] = white = inverse.T @ (cross[varying] / scale[:, None])
    theta[varying] = inverse @ white / scale[:, None]
    return R, theta


def _trimmed(R: ndarray, inputs: int) -> ndarray:
    """Below the inputs' rows, one does for all the targets."""
    return R if len(R) <= inputs + 1 else np.vstack([R[:inputs], norms(R[inputs:])])


# A design whose passes read a digest, and that knows when the rows themselves are needed.


# Estimated errors of the coefficients, each relative to its size.
_WORTH_A_PASS = 1e-11
_NOT_GOOD_ENOUGH = 1e-9


def stand_in_rows(digest: Digest, design: Design) -> ndarray:
    """Rows with the cross-products of the design's Z. A classifier's targets are left zero."""
    Z = np.zeros((len(digest.R), design.width + 1 - design.lead))
    width = digest.inputs if digest.layout.classes is not None else Z.shape[1]
    shift = digest.shift.copy()
    shift[1:width] = design.shift[design.lead : design.lead + width - 1]
    Z[:, :width] = digest.about(shift)[:, :width]
    return Z[:, 1 - design.lead :]


def summary_of(digest: Digest, design: Design) -> Summary:
    A, T = np.split(stand_in_rows(digest, design), [design.inputs], axis=1)
    return Summary(A.T @ A, A.T @ T, sum_squares(T))


class DigestedDesign(Design):
    def __init__(self, full: Design, digest: Digest) -> None:
        assert isinstance(full.rows, Scattered)
        vars(self).update(vars(full), rows=full.rows.digested())
        self._full, self._source = full, full.rows.source
        self._Z = stand_in_rows(digest, full)

    def unweighted(self, block: Chunk) -> ndarray:
        return self._Z.copy()

    def exact(self, block: Chunk) -> TwoFloat:
        return TwoFloat.of(self._Z.copy())

    def in_full(self, why: str) -> Design:
        self._source.require_repeat(why)
        return copy(self._full)

    def suffices_for(self, estimate: Any) -> bool:
        slopes, intercept = self._errors(estimate)
        if self._source.can_repeat:
            return max(slopes, intercept) <= _WORTH_A_PASS
        # An intercept that is small beside the terms it balances has no more digits to give.
        return slopes <= _NOT_GOOD_ENOUGH

    def _errors(self, estimate: Any) -> tuple[float, float]:
        """What rounding in the digest does to w and to b, relative to their sizes."""
        assert estimate.covariance_factor is not None
        B, theta, lead, p = (
            estimate.covariance_factor.inverse_factor,
            estimate.covariance_factor.theta,
            self.lead,
            self.inputs,
        )
        lengths, L = norms(self._Z), B.copy()
        L[:lead] -= self.shift[:p] @ B  # from θ to b
        size, n = norms(lengths[:p, None] * theta) + lengths[p:], self.rows.n_obs
        gain, noise = norms(L.T)[:, None], np.sqrt(estimate.rss / n)
        # Rounding moves the fitted values, and it tilts the columns towards the residuals.
        errors = gain * size * min(math.sqrt(p / n), 1)
        errors += norms((lengths[:p, None] * B) @ L.T)[:, None] * noise * math.sqrt(p)
        errors[:lead] += size / math.sqrt(self.rows.total_weight)  # the means' own
        errors *= EPS

        # A coefficient near zero is judged beside the others, and b by its standard error too.
        values = abs(np.vstack([estimate.b[None][:lead], estimate.w]))
        minor = 1e-2 * size / np.where(lengths[:p] > 0, lengths[:p], np.inf)[:, None]
        beside = np.minimum(minor, 0.1 * values[lead:].max(axis=0, initial=0))
        least = np.where(values < 1e3 * errors, minor, beside)
        least[:lead] = np.maximum(least[:lead], gain[:lead] * noise)
        shares = errors / np.maximum(values, least + 1e-300)
        return float(shares[lead:].max(initial=0)), float(shares[:lead].max(initial=0))
