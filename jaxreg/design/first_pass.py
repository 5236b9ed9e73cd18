"""The first pass over a stream, which finds its schema and its sufficient statistics at once.

Each batch gives a triangular factor about its own mean. Gram matrices would do for most problems,
but their rounding cannot be undone once the rows are gone.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.batches import BatchReader, BatchSchema
from jaxreg.data.dataset import ArrayDataset
from jaxreg.data.missing import NONE_MISSING, MissingCounts
from jaxreg.data.sources import Batch, Source, merge_optional
from jaxreg.data.splits import StreamFolds
from jaxreg.design.basis import factor_by_cholesky
from jaxreg.design.dependence import factor_past_dependence
from jaxreg.design.design import Design
from jaxreg.design.exact_gram import find_exact_gram
from jaxreg.design.refinement import polish
from jaxreg.design.statistics import SufficientStatistics, trimmed
from jaxreg.errors import listed
from jaxreg.linalg.extended import TwoFloat
from jaxreg.linalg.factors import qr_factor
from jaxreg.model.features import FeatureMap

_RESOLVED_RSS = 1e-4  # of its terms' size; a batch's smaller sum of squares comes from its rows


class FirstPass(NamedTuple):
    """What some batches have shown. Results merge, though their levels may differ."""

    schema: BatchSchema | None  # None if the batches had no rows to use
    folds: tuple[SufficientStatistics | None, ...]  # None for a fold with no rows
    missing_counts: MissingCounts = NONE_MISSING
    blank_columns: tuple[str, ...] = ()  # those that had no value at all in some batch

    def merge(self, other: "FirstPass") -> "FirstPass":
        schema = merge_optional(BatchSchema.merge, self.schema, other.schema)
        merge_fold = partial(merge_optional, SufficientStatistics.merge)
        return FirstPass(
            schema,
            tuple(map(merge_fold, self.under(schema).folds, other.under(schema).folds)),
            self.missing_counts.merge(other.missing_counts),
            tuple(sorted({*self.blank_columns, *other.blank_columns})),
        )

    def under(self, schema: BatchSchema | None) -> "FirstPass":
        """Return the same under a schema that has more levels, or other reference levels."""
        old = self.schema
        if old is None or schema is None or schema.encoding == old.encoding:
            return self._replace(schema=schema)
        folds = tuple(None if each is None else _recode(each, old, schema) for each in self.folds)
        return self._replace(schema=schema, folds=folds)


def make_first_pass(
    source: Source,
    reader: BatchReader,
    features: FeatureMap | None,
    folds: StreamFolds,
    with_extremes: bool = False,
) -> FirstPass:
    """Read the source, and summarise each fold's rows under the feature map."""
    no_rows = FirstPass(None, (None,) * folds.size)

    def visit(batch: Batch, start: int) -> FirstPass:
        if (found := reader.read_alone(batch, features)) is None:
            counts = reader.count_missing(batch, None)
            return no_rows._replace(
                missing_counts=counts, blank_columns=reader.blank_columns(batch)
            )
        dataset, schema = found
        parts: Iterable[ArrayDataset] = [dataset]
        if folds.size > 1:
            assigned = folds.folds(start, len(dataset.y))
            parts = (dataset.reweighted(assigned == fold) for fold in range(folds.size))
        statistics = [
            summarise_batch(part, with_extremes) if part.n_obs else None for part in parts
        ]
        return FirstPass(schema, tuple(statistics), reader.count_missing(batch, dataset))

    result: FirstPass = source.reduce(visit, FirstPass.merge) or no_rows
    columns = result.schema.encoding.inputs if result.schema else ()
    if late := [each.name for each in columns if each.levels and each.name in result.blank_columns]:
        source.require_repeat(f"{listed(late)} is all missing in a batch and not in categorical=")
        reader.seen = result.schema  # whose categorical columns every batch is now read with
        return make_first_pass(source, reader, features, folds, with_extremes)
    return result


def summarise_batch(dataset: ArrayDataset, with_extremes: bool) -> SufficientStatistics:
    """Return a batch's triangular factor, from its Gram matrix where that loses nothing of note."""
    design = Design(dataset, True)
    p = design.n_params
    if dataset.n_obs <= p:
        R = qr_factor(design.row_statistics().R)
    elif found := design.statistics().cholesky_factor():
        R, theta = found
        R[-1, p:] = np.sqrt(design.rss(theta, _RESOLVED_RSS))
    else:
        R = _careful_factor(design)
    statistics = design.wrap(factor=trimmed(R, p))
    statistics.log_weights = dataset.log_weights()
    if with_extremes:
        statistics.extremes = design.shift + design.measure_moments(with_extremes=True).extremes
    return statistics


def _careful_factor(design: Design) -> ndarray:
    """Return a factor as accurate as that of QR, from the exact Gram matrix where there is one."""
    p = design.n_params
    no_ridge = np.zeros(p)
    exact = find_exact_gram(design)
    factor = exact and (
        factor_by_cholesky(design, no_ridge) or factor_past_dependence(design, no_ridge, None)
    )
    if not (exact and factor and exact.allows(factor.condition**2)):
        return design.factored_statistics().R
    B = polish(design, factor).matrix
    rows = exact.times(slice(p), TwoFloat.of(B)).hi.T  # QᵀZ, for the orthonormal Q = A @ B
    residual_norms = np.sqrt(design.rss(B @ rows[:, p:], _RESOLVED_RSS))
    return np.vstack([qr_factor(rows), np.append(no_ridge, residual_norms)])


def _recode(
    statistics: SufficientStatistics, old: BatchSchema, new: BatchSchema
) -> SufficientStatistics:
    """Return the statistics with the indicator columns of the new schema in place of the old."""
    n_terms = statistics.n_params - 1
    padding = 1, len(statistics.shift) - statistics.n_params  # for the ones and the targets
    extremes = statistics.extremes
    # Each column has its shift and its extremes on top, so that they move with it.
    top = np.zeros((2, len(statistics.shift))) if extremes is None else extremes
    columns = np.vstack([statistics.shift, top, statistics.R]).T
    zero = np.zeros(columns.shape[1])

    was_indicator = np.pad(old.indicators(n_terms), padding)
    old_indicators = iter(columns[was_indicator])
    new_indicators: list[ndarray] = []
    for at in new.encoding.categorical:
        had, wanted = old.encoding.inputs[at], new.encoding.inputs[at]
        by_level = {level: next(old_indicators) for level in had.levels[had.has_reference :]}
        if had.has_reference:  # whose indicator is 1 less the others
            reference = -sum(by_level.values(), zero)
            reference[0] += 1
            reference[1] = 0 if by_level else 1
            reference[2] = 1
            by_level[had.levels[0]] = reference
        levels = wanted.levels[wanted.has_reference :]
        new_indicators += [by_level.get(level, zero) for level in levels]

    n_terms += len(new_indicators) - int(was_indicator.sum())
    is_indicator = np.pad(new.indicators(n_terms), padding)
    recoded = np.empty((len(is_indicator), len(zero)))
    recoded[~is_indicator] = columns[~was_indicator]
    recoded[is_indicator] = np.reshape(new_indicators, (-1, len(zero)))
    return replace(
        statistics,
        n_params=n_terms + 1,
        shift=recoded.T[0],
        extremes=None if extremes is None else recoded.T[1:3],
        factor=recoded.T[3:],
    )
