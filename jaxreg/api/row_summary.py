"""`RowSummary`: what squared loss needs of the rows so far."""

import os
import threading
from copy import copy
from os import PathLike
from typing import Any, Literal, Self

import numpy as np

from jaxreg.api.records import read_document, write_document
from jaxreg.api.result import Fit
from jaxreg.api.streams import fixed_map, survey
from jaxreg.backend import find_device
from jaxreg.data.batches import BatchReader, BatchSchema
from jaxreg.data.schema import ColumnEncoding, Encoding
from jaxreg.data.sources import Batch, Merge, Source, Visit, merge_optional
from jaxreg.data.splits import StreamFolds
from jaxreg.design.statistics import Summary
from jaxreg.design.streaming import Digest, root_of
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
        self.features, self.missing, self.categorical = fixed_map(features), missing, categorical
        self.digest: Digest | None = None
        self.dropped = 0  # rows, for missing values
        self._locks: dict[int, Any] = {}  # by process, since a fork copies a lock that is taken

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).copy().items() if key != "_locks"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"dropped": 0} | state, _locks={})

    def __repr__(self) -> str:
        return f"RowSummary of {self.n_obs:,} rows"

    @property
    def n_obs(self) -> int:
        return self.digest.n_obs if self.digest else 0

    def update(
        self, X: Any, y: Any, weights: Any = None, offset: Any = None, *, device: Any = None
    ) -> Self:
        """Add these rows, in place, from any thread. After an error, none has been added."""
        reader = BatchReader(SQUARED, self.missing, self.categorical, find_device(device))
        batch = _One(Batch(X, y, weights, offset))
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            reader.model = self.digest and self.digest.layout
            (added,), gaps = survey(batch, reader, self.features, StreamFolds(), None)
            self.digest = merge_optional(Digest.merge, self.digest, added)
            self.dropped += gaps.dropped
        return self

    def merge(self, other: "RowSummary") -> "RowSummary":
        """A new summary, of the rows of both."""
        if not isinstance(other, RowSummary):
            raise InputError(f"a RowSummary merges only with another, not {repr(other)[:60]}")
        if (repr(self.features), self.missing) != (repr(other.features), other.missing):
            raise InputError("these summaries differ in their features or in missing=")
        both = copy(self)
        both.digest = merge_optional(Digest.merge, self.digest, other.digest)
        both.dropped += other.dropped
        return both

    def save(self, path: str | PathLike[str]) -> None:
        """Write it as JSON, for `RowSummary.load`. A failure leaves an earlier file whole."""
        write_document(path, "summary", self.__getstate__())

    @staticmethod
    def load(path: str | PathLike[str]) -> "RowSummary":
        def build(content: dict[str, Any]) -> RowSummary:
            summary = RowSummary(content["features"], content["missing"], content["categorical"])
            summary.digest = content["digest"]
            summary.dropped = content.get("dropped", 0)  # which version 1 lacks
            return summary

        return read_document(path, "summary", build)

    def require_repeat(self, what: str) -> None:
        raise InputError(f"{what}, and a RowSummary holds no rows; give the batches themselves")

    def fold(self, visit: Visit, merge: Merge) -> Any:
        self.require_repeat("this takes a pass over the rows")


def summary_after_fit(fit: Fit, products: Summary | None, shift: Any, weight: Any) -> RowSummary:
    """Of the numeric rows of a fit, from the cross-products that it made about this shift."""
    if products is None or (found := root_of(products)) is None:
        raise InputError(
            "the rows of that fit are too few, or its columns too close to dependent, to go on "
            "from it exactly; add them again, by partial_fit from the start"
        )
    (R, theta), inference, terms = found, fit._inference, fit._schema
    R[-1, len(theta) :] = np.sqrt(np.maximum(products.rss(theta)[0], 0))
    if not inference.lead:  # a column of ones that is all zero moves nothing
        R, shift = np.pad(R, ((0, 0), (1, 0))), np.append(0, shift)
    summary, rounding = RowSummary(), np.broadcast_to(terms.rounding, terms.inputs)
    encoding = Encoding(tuple(ColumnEncoding(f"x{at}") for at in range(terms.inputs)), "raise")
    layout = BatchSchema(
        None, rounding, encoding, (None,) * terms.inputs, None, theta.shape[1], None, False, None
    )
    summary.digest = Digest(layout, R, shift, fit.n_obs, weight, inference.log_weights, None)
    return summary


class _One(Source):
    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def fold(self, visit: Visit, merge: Merge) -> Any:
        return visit(self._batch, 0)
