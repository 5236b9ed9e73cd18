"""Telling rows in one array from scattered ones, for `fit`, `path` and `tune`."""

from typing import Any

from numpy import ndarray

from jaxreg.api.inputs import Data, check_data, check_options
from jaxreg.api.records import decode, encode
from jaxreg.api.row_summary import RowSummary
from jaxreg.api.streams import ScatteredData, Survey
from jaxreg.backend import find_device
from jaxreg.data.batches import BatchReader
from jaxreg.data.missing import MissingCounts
from jaxreg.data.schema import Missing
from jaxreg.data.shards import Codec, Shards, is_sharded
from jaxreg.data.sources import Batch, Partitions, Source, Stream, is_dask
from jaxreg.errors import InputError
from jaxreg.model.scaling import Method


def open_data(
    X: Any,
    y: Any,
    loss: Any,
    weights: Any,
    offset: Any,
    intercept: bool,
    scale: Method | None,
    missing: Missing,
    categorical: Any,
    device: Any,
) -> Data | ScatteredData:
    """With no y, X is a stream of batches."""
    device, source = find_device(device), _source(Batch(X, y, weights, offset))
    if source is None:
        return check_data(
            X, y, loss, weights, offset, intercept, scale, missing, categorical, device=device
        )
    loss = check_options(loss, intercept, scale, missing)
    if not loss.is_smooth:
        raise InputError(
            f"{type(loss).__name__} needs all the rows in one array; batches, shards and "
            "partitions take the smooth losses, such as Huber"
        )
    if not loss.is_quadratic:
        source.require_repeat(f"{type(loss).__name__} takes several passes")
    if missing == "mean":
        source.require_repeat('missing="mean" takes a pass of its own')
    reader = BatchReader(loss, missing, categorical, device)
    return ScatteredData(source, reader, loss, bool(intercept), scale, [])


def with_summary(data: Data | ScatteredData, features: Any) -> tuple[Data | ScatteredData, Any]:
    """A `RowSummary` has made the first pass already, under its own features."""
    if isinstance(data, Data) or not isinstance(summary := data.source, RowSummary):
        return data, features
    if features is not None or data.reader.categorical or data.reader.missing != "raise":
        raise InputError("features, missing and categorical are given to the RowSummary itself")
    if summary.digest is None:
        raise InputError("this RowSummary has no rows yet")
    found = Survey(summary.features, data.settled([summary.digest]), MissingCounts(summary.dropped))
    return data._replace(surveys=[found]), summary.features


def _source(whole: Batch) -> Source | None:
    if type(whole.X) is ndarray and whole.y is not None:
        return None
    if whole.y is None:
        if whole.weights is not None or whole.offset is not None:
            raise InputError("weights and offsets go in the batches, as (X, y, weights, offset)")
        return whole.X if isinstance(whole.X, Source) else Stream(whole.X)
    if is_dask(whole.X):
        return Partitions(whole)
    return Shards(whole, Codec(encode, decode)) if is_sharded(whole.X) else None
