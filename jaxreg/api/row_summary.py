"""`RowSummary`: the sufficient statistics of the rows so far, to add to, merge and save."""

import os
import threading
from copy import copy
from os import PathLike
from typing import Any, Literal, Self

import numpy as np
from numpy import ndarray

from jaxreg.api.records import SavedStatistics, read_document, write_document
from jaxreg.backend import find_device
from jaxreg.data.batches import BatchReader, BatchSchema
from jaxreg.data.encoding import ColumnEncoding, Encoding
from jaxreg.data.missing import MissingCounts
from jaxreg.data.sources import Batch, Merge, Source, Visit
from jaxreg.data.splits import StreamFolds
from jaxreg.design.first_pass import FirstPass, make_first_pass
from jaxreg.design.statistics import SufficientStatistics
from jaxreg.design.streaming import fixed_map
from jaxreg.errors import InputError
from jaxreg.model.losses import SQUARED


class RowSummary(Source):
    """A summary of any number of rows, of a size that depends on the columns alone.

    `fit_batches` and `path` take it in place of the batches, for squared loss with any penalty.
    """

    can_repeat = False

    def __init__(
        self,
        features: Any = None,
        missing: Literal["raise", "drop"] = "raise",
        categorical: Any = (),
    ) -> None:
        if missing not in ("raise", "drop"):
            raise InputError(f'missing must be "raise" or "drop" here, not {missing!r}')
        self.features = fixed_map(features)
        self.missing = missing
        self.categorical = categorical
        self.first_pass = FirstPass(None, (None,))
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork copies a held lock

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_locks": {}}

    def __repr__(self) -> str:
        return f"RowSummary of {self.n_obs:,} rows"

    @property
    def statistics(self) -> SufficientStatistics | None:
        return self.first_pass.folds[0]

    @property
    def n_obs(self) -> int:
        return self.statistics.n_obs if self.statistics else 0

    def update(
        self, X: Any, y: Any, weights: Any = None, offset: Any = None, *, device: Any = None
    ) -> Self:
        """Add these rows, in place, from any thread. After an error, none has been added."""
        reader = BatchReader(SQUARED, self.missing, self.categorical, find_device(device))
        source = _OneBatch(Batch(X, y, weights, offset))
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            reader.seen = self.first_pass.schema
            added = make_first_pass(source, reader, self.features, StreamFolds())
            self.first_pass = self.first_pass.merge(added)
        return self

    def merge(self, other: "RowSummary") -> "RowSummary":
        """Return a new summary, of the rows of both."""
        if not isinstance(other, RowSummary):
            raise InputError(f"a RowSummary merges only with another, not {repr(other)[:60]}")
        if (repr(self.features), self.missing) != (repr(other.features), other.missing):
            raise InputError("these summaries differ in their features or in missing=")
        both = copy(self)
        both.first_pass = self.first_pass.merge(other.first_pass)
        return both

    def save(self, path: str | PathLike[str]) -> None:
        """Write it as JSON, for `RowSummary.load`. A failure leaves an earlier file whole."""
        schema, (statistics,), missing_counts, _ = self.first_pass
        content = {
            "features": self.features,
            "missing": self.missing,
            "categorical": self.categorical,
            "digest": SavedStatistics.of(schema, statistics) if schema and statistics else None,
            "dropped": missing_counts.dropped,
        }
        write_document(path, "summary", content)

    @staticmethod
    def load(path: str | PathLike[str]) -> "RowSummary":
        def build(content: dict[str, Any]) -> RowSummary:
            summary = RowSummary(content["features"], content["missing"], content["categorical"])
            counts = MissingCounts(dropped=content.get("dropped", 0))  # which version 1 lacks
            if saved := content["digest"]:
                summary.first_pass = FirstPass(saved.schema, (saved.to_statistics(),), counts)
            else:
                summary.first_pass = FirstPass(None, (None,), counts)
            return summary

        return read_document(path, "summary", build)

    def require_repeat(self, what: str) -> None:
        raise InputError(f"{what}, and a RowSummary holds no rows; give the batches themselves")

    def reduce(self, visit: Visit, merge: Merge) -> Any:
        self.require_repeat("this takes a pass over the rows")


def summary_from_gram(
    statistics: SufficientStatistics | None, rounding: ndarray | float, log_weights: float
) -> RowSummary:
    """Return the summary of the numeric rows of a fit, from the Gram matrix that it made."""
    if statistics is None or (found := statistics.cholesky_factor()) is None:
        raise InputError(
            "the rows of that fit are too few, or its columns too close to dependent or too many, "
            "to go on from it exactly; add them again, by partial_fit from the start"
        )
    R, theta = found
    R[-1, len(theta) :] = np.sqrt(np.maximum(statistics.rss(theta)[0], 0))
    shift = statistics.shift
    if not statistics.has_intercept:  # a column of ones that is all zero moves nothing
        R = np.pad(R, ((0, 0), (1, 0)))
        shift = np.append(0, shift)
    d = len(theta) - statistics.has_intercept
    schema = BatchSchema(
        columns=None,
        rounding=np.broadcast_to(rounding, d),
        encoding=Encoding(tuple(ColumnEncoding(f"x{at}") for at in range(d)), "raise"),
        orders=(None,) * d,
        corners=None,
        targets=theta.shape[1],
        target_names=None,
        has_offset=False,
        classes=None,
    )
    saved = SavedStatistics(
        schema, R, shift, statistics.n_obs, statistics.total_weight, log_weights, None
    )
    summary = RowSummary()
    summary.first_pass = FirstPass(schema, (saved.to_statistics(),))
    return summary


class _OneBatch(Source):
    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def reduce(self, visit: Visit, merge: Merge) -> Any:
        return visit(self._batch, 0)
