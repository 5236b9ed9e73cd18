"""`Data` for rows that no one array holds. The first pass makes a digest, or one for each fold."""

from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.core.features import FeatureMap
from jaxreg.core.losses import Loss
from jaxreg.core.scaling import Method, Scaling
from jaxreg.data.labels import require_classes
from jaxreg.data.maps import BesideIndicators, as_feature_map
from jaxreg.data.scattered.reader import Reader
from jaxreg.data.scattered.rows import Deal, Scattered
from jaxreg.data.scattered.source import Batch, Source, or_other
from jaxreg.data.terms import Terms
from jaxreg.errors import InputError, listed
from jaxreg.fitting.problem import Data, Setting
from jaxreg.solvers.columns import scaling_of
from jaxreg.solvers.coordinates import shift_for
from jaxreg.solvers.design import Design
from jaxreg.solvers.digest import Digest, digest_of
from jaxreg.solvers.digested import DigestedDesign, summary_of
from jaxreg.solvers.summary import sum_squares


class ScatteredData(NamedTuple):
    source: Source
    reader: Reader
    loss: Loss
    intercept: bool
    scale: Method | None
    surveys: list[tuple[Any, list[Digest]]]  # each feature map so far, with its folds' digests
    deal: Deal = Deal()
    chosen: ndarray | None = None

    @property
    def terms(self) -> Terms:
        layout = (self.surveys[0][1] if self.surveys else self._survey(None))[0].layout
        return layout.terms(None)

    def subset(self, chosen: ndarray) -> "ScatteredData":
        return self._replace(chosen=chosen)

    def under(self, features: Any) -> Setting:
        rows, digest = self._rows(features)
        design, classes = self._design(rows, digest, None), digest.layout.classes
        data = Data(
            rows, self.loss, self.intercept, self.scale, classes, digest.layout.target_names
        )
        return Setting(design, data, self._scaling(rows, digest))

    def held_out(self, chosen: ndarray, features: Any, design: Design) -> Design:
        return self._design(*self.subset(chosen)._rows(features), design.shift)

    def _survey(self, features: Any) -> list[Digest]:
        for earlier, digests in self.surveys:
            if earlier is features:
                return digests
        if self.reader.missing == "mean" and self.reader.fills is None:
            self._find_means()
        found = survey(self.source, self.reader, fixed_map(features), self.deal, self.scale)
        if found is None:
            raise InputError(
                "the batches hold no rows to fit; a generator that is used up has none"
            )
        if not all(found):
            raise InputError(f"there are too few rows for {self.deal.size} folds")
        self.surveys.append((features, self.settled(found)))
        return self.surveys[-1][1]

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
        digests = self._survey(features)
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
        return DigestedDesign(design, digest) if self.loss.is_quadratic else design

    def _scaling(self, rows: Scattered, digest: Digest) -> Scaling | None:
        if self.scale is None:
            return None
        centred, p = Design(rows, True, _mean_of(digest, rows)), digest.inputs
        R, shift = digest.about(np.append(centred.shift[:p], digest.shift[p:])), centred.shift[:p]
        statistics = [R[:, 0] @ R[:, :p], sum_squares(R[:, :p])]
        if self.scale != "zscore":
            if digest.extremes is None:
                raise InputError('a RowSummary keeps no extremes, so its only scale is "zscore"')
            statistics += [digest.extremes[1, :p] - shift, shift - digest.extremes[0, :p]]
        return scaling_of(centred, self.scale, self.intercept, np.array(statistics))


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
    source: Source, reader: Reader, features: FeatureMap | None, deal: Deal, scale: Method | None
) -> list[Any] | None:
    """One pass, for a digest of each fold."""

    def visit(batch: Batch, start: int) -> tuple[list[Any], set[Any]]:
        if (found := reader.alone(batch, features)) is None:
            return [None] * deal.size, reader.blank_columns(batch)
        (rows, layout), digests = found, []
        folds = deal.folds(start, len(rows.y)) if deal.size > 1 else None
        for fold in range(deal.size):
            own = rows if folds is None else rows.only(folds == fold)
            digests.append(own and digest_of(Design(own, True), layout, scale in ("max", "mean")))
        return digests, set()

    def merge(a: Any, b: Any) -> tuple[list[Any], set[Any]]:
        return list(map(partial(or_other, Digest.merge), a[0], b[0])), a[1] | b[1]

    digests, blank = source.fold(visit, merge) or ([None], set())
    if (layout := next((each.layout for each in digests if each), None)) is None:
        return None
    late: set[str] = blank & {each.name for each in layout.encoding.inputs if each.levels}
    if late:
        source.require_repeat(
            f"{listed(sorted(late))} is all missing in a batch and not in categorical="
        )
        reader.model = layout  # whose categorical columns every batch is now read with
        return survey(source, reader, features, deal, scale)
    return digests
