"""One column of a table, as numbers or as codes of labels."""

import datetime as dt
from collections.abc import Sequence
from decimal import Decimal
from importlib import import_module
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import as_array, as_columns, is_missing
from jaxreg.data.matrices import join_pieces
from jaxreg.errors import InputError

Kind = Literal["number", "date", "duration", "text", "category"]

_DAY = 86_400_000_000  # microseconds
SHORT = 1000  # rows; up to this length, one copy costs less than a call for each column or piece


class Column(NamedTuple):
    """Numbers, or days for a date or a duration, or else indices into `labels`."""

    kind: Kind
    pieces: list[ndarray]
    labels: Sequence[Any] = ()  # in their order, with None last for a missing one


def from_series(series: Any, is_categorical: bool) -> Column:
    import narwhals as nw

    name = series.name
    series = series.alias("values")  # Polars would take some names for patterns
    dtype, native = series.dtype, series.to_native()
    own_type = str(native.dtype if hasattr(native, "dtype") else getattr(native, "type", ""))
    if "string_view" in own_type:
        # Few of Arrow's functions take these.
        cells = import_module("pyarrow").array(native) if hasattr(native, "dtype") else native
        return from_array(name, np.array(cells.to_pylist(), object), is_categorical)
    if dtype in (nw.Int128, nw.UInt128):
        return from_array(name, as_array(native), is_categorical)
    if own_type.startswith("period") and not is_categorical:
        return from_array(name, native.dt.start_time.to_numpy(), is_categorical)
    if dtype.is_float() or dtype.is_integer():
        if pieces := _pieces(native, most=len(series) // SHORT):
            return Column("number", pieces)
    elif dtype == nw.Boolean and series.null_count() and not is_categorical:
        return Column("number", [series.cast(nw.Float64).to_numpy()])
    elif dtype == nw.Datetime and dtype.time_zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    elif hasattr(native, "cat") and hasattr(native.cat, "codes"):  # pandas keeps an order
        return _labelled("category", np.asarray(native.cat.codes), [*native.cat.categories, None])
    elif dtype in (nw.String, nw.Categorical, nw.Enum):
        text = series.cast(nw.String) if dtype != nw.String else series
        labels = (
            list(dtype.categories) if dtype == nw.Enum else text.unique().drop_nulls().to_list()
        )
        if labels and all(isinstance(label, str) for label in labels):
            labels = labels if dtype == nw.Enum else sorted(labels)
            known = dict(zip(labels, range(len(labels)), strict=True))
            codes = text.replace_strict(known, default=-1, return_dtype=nw.Int32).to_numpy()
            return _labelled("text" if dtype == nw.String else "category", codes, [*labels, None])
    if dtype.is_nested():
        raise InputError(f"column {name!r} of X holds a {dtype}; give each value a column")
    return from_array(name, np.asarray(series.to_numpy()), is_categorical)


def _pieces(native: Any, most: int) -> list[ndarray]:
    """Views of a Polars or Arrow column that is in several pieces, as file readers leave it."""
    if hasattr(native, "n_chunks") and 1 < native.n_chunks() <= most:
        return [piece.to_numpy() for piece in native.get_chunks()]
    if hasattr(native, "num_chunks") and 1 < native.num_chunks <= most:
        return [piece.to_numpy(zero_copy_only=False) for piece in native.chunks]
    return []


def from_array(name: str, values: ndarray, is_categorical: bool) -> Column:
    if values.dtype.kind in "mM":
        micro = values.astype(f"{values.dtype.kind}8[us]")
        days = np.where(np.isnat(micro), np.nan, micro.astype(np.int64) / _DAY)
        return Column("date" if values.dtype.kind == "M" else "duration", [days])
    if values.dtype.kind not in "OUST":
        return Column("number", [as_columns(f"column {name!r} of X", values)[:, 0]])

    cells = values.astype(object)
    cells[is_missing(values)] = None
    examples = {type(cell): cell for cell in cells if cell is not None}

    def all_are(*types: Any) -> bool:
        return all(issubclass(each, types) for each in examples)

    if all_are(Real, Decimal, np.bool_) and not is_categorical:
        return Column("number", [cells.astype(np.float64)])
    if examples and all_are(dt.date):
        utc = [c.astimezone(dt.UTC).replace(tzinfo=None) if _has_zone(c) else c for c in cells]
        return from_array(name, np.array(utc, "M8[us]"), is_categorical)
    if examples and all(each.__name__ == "Period" for each in examples) and not is_categorical:
        return from_array(name, np.array([c and c.start_time for c in cells]), is_categorical)
    if examples and all_are(dt.timedelta):
        return from_array(name, cells.astype("m8[us]"), is_categorical)
    if not (is_categorical or all_are(str)):
        found = " and ".join(repr(cell)[:40] for cell in list(examples.values())[:2])
        raise InputError(
            f"column {name!r} of X holds {found}; make it all numbers, all text or all dates, "
            "or name it in categorical="
        )
    keys = list(map(_as_label, cells))
    labels = sorted(set(keys) - {None}, key=lambda label: (isinstance(label, str), label))
    codes = {label: code for code, label in enumerate([*labels, None])}
    return Column("text", [np.array([codes[key] for key in keys], np.int32)], [*labels, None])


def _has_zone(cell: Any) -> bool:
    return getattr(cell, "tzinfo", None) is not None


def as_category(column: Column) -> Column:
    if column.labels:
        return column._replace(kind="category")
    values, codes = np.unique(join_pieces(column.pieces), return_inverse=True)
    if column.kind == "date":
        values = np.datetime_as_string(np.round(values * _DAY).astype("M8[us]"), "auto")
        return _labelled("category", codes, [None if v == "NaT" else v for v in values.tolist()])
    return _labelled("category", codes, values.tolist())


def _labelled(kind: Kind, codes: ndarray, labels: list[Any]) -> Column:
    return Column(kind, [codes], list(map(_as_label, labels)))


def _as_label(value: Any) -> Any:
    """A value that JSON holds. A whole number is an int, whatever its column's dtype was."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return None if value != value else int(value) if value.is_integer() else value
    return value if isinstance(value, str | int | None) else str(value)
