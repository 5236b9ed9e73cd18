"""`Data` for rows that no one array holds. The first pass makes a digest, or one for each fold."""

from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.api.inputs import Data, Setting
from jaxreg.data.batches import BatchReader
from jaxreg.data.feature_maps import BesideIndicators, as_feature_map
from jaxreg.data.labels import require_classes
from jaxreg.data.missing import MissingCounts
from jaxreg.data.schema import Schema
from jaxreg.data.sources import Batch, Source, merge_optional
from jaxreg.data.splits import StreamFolds
from jaxreg.design.design import Design
from jaxreg.design.scaling import scaling_of
from jaxreg.design.streaming import Digest, DigestedDesign, Scattered, digest_of, summary_of
from jaxreg.errors import InputError, listed
from jaxreg.linalg.factors import sum_squares
from jaxreg.model.features import FeatureMap, centre_if_needed
from jaxreg.model.losses import Loss
from jaxreg.model.scaling import Method, Scaling
from jaxreg.solvers.coordinates import shift_for
from jaxreg.solvers.least_squares import whiten


class Survey(NamedTuple):
    """What the first pass under one feature map found."""

    features: Any
    digests: list[Digest]  # one for each fold
    gaps: MissingCounts


class ScatteredData(NamedTuple):
    source: Source
    reader: BatchReader
    loss: Loss
    intercept: bool
    scale: Method | None
    surveys: list[Survey]  # one for each feature map so far
    deal: StreamFolds = StreamFolds()
    chosen: ndarray | None = None
    may_centre: bool = False  # whether a polynomial may be fitted about another origin

    @property
    def terms(self) -> Schema:
        first = self.surveys[0] if self.surveys else self._survey(None)
        return first.digests[0].layout.terms(None)

    def subset(self, chosen: ndarray) -> "ScatteredData":
        return self._replace(chosen=chosen)

    def under(self, features: Any) -> Setting:
        rows, digest = self._rows(features)
        scaling, layout = self._scaling(rows, digest), digest.layout
        if (fitted := self._centred(features)) is not features:
            rows, digest = self._rows(fitted)
        if self.loss.is_joint and self.chosen is not None:  # a fold goes without a class it lacks
            is_present = rows.sample(1).y[0] > 0
            rows = rows.with_classes(is_present) if 1 < is_present.sum() < len(is_present) else rows
        gaps = self._survey(features).gaps
        data = Data(
            rows,
            self.loss,
            self.intercept,
            self.scale,
            layout.ordered_classes,
            layout.target_names,
            gaps,
        )
        return Setting(self._design(rows, digest, None), data, scaling)

    def held_out(self, chosen: ndarray, features: Any, design: Design) -> Design:
        rows, digest = self.subset(chosen)._rows(self._centred(features))
        if (kept := design.rows.kept_classes) is not None:
            rows = rows.with_classes(kept)
        return self._design(rows, digest, design.shift)

    def _centred(self, features: Any) -> Any:
        """The map to fit with. Only a first pass shows whether a polynomial needs centring."""
        if features is None or not (self.may_centre and self.intercept):
            return features
        layout, own = self._survey(features).digests[0].layout, fixed_map(features)
        assert own is not None
        assert layout.corners is not None
        found = centre_if_needed(
            own, layout.corners, np.delete(layout.rounding, layout.encoding.categorical)
        )
        if found is own:
            return features
        if not self.source.can_repeat:
            design = _with_intercept(*self._rows(features))
            if whiten(design, design.summary, np.zeros(design.inputs), None).dependence is None:
                return features
            self.source.require_repeat("powers of an input so far from zero take a second pass")
        return found

    def _survey(self, features: Any) -> Survey:
        for earlier in self.surveys:
            if earlier.features == features:
                return earlier
        if self.reader.missing == "mean" and self.reader.fills is None:
            self._find_means()
        found, gaps = survey(self.source, self.reader, fixed_map(features), self.deal, self.scale)
        if not any(found):
            raise InputError(
                "the batches hold no rows to fit; a generator that is used up has none"
            )
        if not all(found):
            raise InputError(f"there are too few rows for {self.deal.size} folds")
        self.surveys.append(Survey(features, self.settled(found), gaps))
        return self.surveys[-1]

    def settled(self, digests: list[Digest]) -> list[Digest]:
        """Under one layout, which has been checked as a whole."""
        layout = reduce(lambda a, b: a.merge(b), (each.layout for each in digests))
        layout = layout.settled(self.intercept, sum(each.n_obs for each in digests))
        if layout.classes is not None:
            require_classes(layout.classes, layout.targets, self.loss)
        return [each.under(layout) for each in digests]

    def _find_means(self) -> None:
        found = self.source.fold(lambda batch, _: self.reader.sums(batch), np.add)
        if found is not None:
            sums, totals = found
            if not totals.all():
                raise InputError(f"column {int(totals.argmin())} has no values to take a mean of")
            self.reader.fills = sums / totals

    def _rows(self, features: Any) -> tuple[Scattered, Digest]:
        digests = self._survey(features).digests
        chosen = np.arange(len(digests)) if self.chosen is None else np.flatnonzero(self.chosen)
        digest = reduce(Digest.merge, (digests[at] for at in chosen))
        layout, terms = digest.layout, digest.layout.terms(fixed_map(features))
        y = np.empty((0, len(layout.classes) if self.loss.is_joint else layout.targets))  # type: ignore[arg-type]
        rows = Scattered(
            X=np.empty((0, terms.inputs)),
            y=y,
            weights=None,
            offset=y if layout.has_offset else None,
            n_obs=digest.n_obs,
            total_weight=digest.total_weight,
            terms=terms,
            device=self.reader.device,
            source=self.source,
            reader=self.reader,
            layout=layout,
            deal=self.deal,
            chosen=self.chosen,
            log_weight=digest.log_weights,
            means=np.array(
                [
                    np.nan,
                    _mean_of(digest, None)[digest.inputs] if layout.classes is None else np.nan,
                ]
            ),
        )
        return rows, digest

    def _design(self, rows: Scattered, digest: Digest, shift: ndarray | None) -> Design:
        design = Design(rows, self.intercept, _mean_of(digest, rows) if shift is None else shift)
        if shift is None and not self.loss.is_quadratic:
            design.shift = shift_for(design, self.loss)
            if self.loss.is_likelihood and not rows.sample(1).y.all():
                lack = "a class is missing" if self.loss.is_classifier else "y is zero in every row"
                raise InputError(f"{lack}, so the loss has no minimum")
        design.summary = summary_of(digest, design)
        if not self.intercept:
            design.centred = _with_intercept(rows, digest)
        return DigestedDesign(design, digest) if self.loss.is_quadratic else design

    def _scaling(self, rows: Scattered, digest: Digest) -> Scaling | None:
        if self.scale is None:
            return None
        design, p = Design(rows, True, _mean_of(digest, rows)), digest.inputs
        R, shift = digest.about(np.append(design.shift[:p], digest.shift[p:])), design.shift[:p]
        statistics = [R[:, 0] @ R[:, :p], sum_squares(R[:, :p])]
        if self.scale != "zscore":
            if digest.extremes is None:
                raise InputError('a RowSummary keeps no extremes, so its only scale is "zscore"')
            statistics += [digest.extremes[1, :p] - shift, shift - digest.extremes[0, :p]]
        return scaling_of(design, self.scale, self.intercept, np.array(statistics))


def _with_intercept(rows: Scattered, digest: Digest) -> Design:
    """A design about the mean whose passes read only the digest."""
    design = Design(rows, True, _mean_of(digest, rows))
    design.summary = summary_of(digest, design)
    return DigestedDesign(design, digest)


def _mean_of(digest: Digest, rows: Scattered | None) -> ndarray:
    """A design's shift, with a column of ones."""
    mean = digest.shift + digest.R[0] / (digest.R[0, 0] or np.inf)
    mean[0] = 0
    if digest.layout.classes is None or rows is None:
        return mean
    return np.append(mean[:-1], np.zeros(rows.y.shape[1]))


def fixed_map(features: Any) -> FeatureMap | None:
    if features is None:
        return None
    found = as_feature_map(features.map if isinstance(features, BesideIndicators) else features)
    if found.learns and any(value is None for value in vars(found).values()):
        raise InputError(
            f"{type(found).__name__} learns from rows, and here no one array holds them; "
            "fit it on a sample first, and pass that fit's .features"
        )
    return found


def survey(
    source: Source,
    reader: BatchReader,
    features: FeatureMap | None,
    deal: StreamFolds,
    scale: Method | None,
) -> tuple[list[Any], MissingCounts]:
    """One pass, for a digest of each fold, or None for a fold with no rows."""

    def visit(batch: Batch, start: int) -> tuple[list[Any], tuple[str, ...], MissingCounts]:
        if (found := reader.alone(batch, features)) is None:
            return [None] * deal.size, reader.blank_columns(batch), reader.gaps(batch, None)
        (rows, layout), digests = found, []
        folds = deal.folds(start, len(rows.y)) if deal.size > 1 else None
        for fold in range(deal.size):
            own = rows if folds is None else rows.only(folds == fold)
            digests.append(own and digest_of(Design(own, True), layout, scale in ("max", "mean")))
        return digests, (), reader.gaps(batch, rows)

    def merge(a: Any, b: Any) -> tuple[list[Any], tuple[str, ...], MissingCounts]:
        digests = list(map(partial(merge_optional, Digest.merge), a[0], b[0]))
        return digests, tuple(sorted({*a[1], *b[1]})), a[2].merge(b[2])

    digests, blank, gaps = source.fold(visit, merge) or ([None], (), MissingCounts())
    layout = next((each.layout for each in digests if each), None)
    inputs = layout.encoding.inputs if layout else ()
    if late := [each.name for each in inputs if each.levels and each.name in blank]:
        source.require_repeat(f"{listed(late)} is all missing in a batch and not in categorical=")
        reader.model = layout  # whose categorical columns every batch is now read with
        return survey(source, reader, features, deal, scale)
    return digests, gaps
