"""Reading a dataframe, an array or a sparse matrix as columns of numbers and of label codes.

`read_inputs` finds out what each column holds. `schema.py` then encodes the columns for a model.
"""

import datetime as dt
from collections import Counter
from collections.abc import Collection, Sequence
from decimal import Decimal
from importlib import import_module
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import (
    EPS,
    as_array,
    as_columns,
    column_names,
    has_wide_integers,
    is_missing,
    rounding_of,
    select_columns,
)
from jaxreg.data.device import DeviceMatrix, is_on_accelerator
from jaxreg.data.matrices import Matrix, SeparateColumns, SparseMatrix, join_pieces
from jaxreg.errors import InputError, suggestion

if TYPE_CHECKING:
    import narwhals as nw

Kind = Literal["number", "date", "duration", "text", "category"]
Label = str | int | float | None  # what JSON holds; None is a missing label
Names = tuple[str, ...] | None

_MICROSECONDS_PER_DAY = 86_400_000_000
# Up to either size, one copy of a frame costs less than a call for each column or piece.
_FEW_ROWS = 1000
_FEW_CELLS = 2**16


class Column(NamedTuple):
    """One column of X: numbers, days for a date or a duration, or else indices into `labels`."""

    kind: Kind
    pieces: list[ndarray]  # the values, in the consecutive chunks that the dataframe keeps
    labels: Sequence[Any] = ()  # in their order, with None last for a missing one


class RawColumns(NamedTuple):
    """X as it was read, before its labels become indicators and its gaps are filled."""

    values: Matrix  # with codes in place of labels
    names: Names
    rounding: ndarray | float  # the relative rounding error of each column's dtype
    non_numeric: dict[int, Column]  # the columns that are not plain numbers, by position


def read_inputs(X: Any, categorical: Collection[int], names: Names, missing: str) -> RawColumns:
    """Read X, with the columns at the positions `categorical` as labels. Numbers are not copied.

    If `names` are given, a dataframe yields just those columns, in that order.
    """
    if type(X) is ndarray and not categorical and not _holds_times(X):
        return _read_array(X)
    if (categorical or missing != "raise") and isinstance(X, np.ma.MaskedArray):
        X = as_array(X)  # otherwise `as_columns` refuses it, and says which value is masked
    if hasattr(type(X), "get_loc") and X.nlevels == 1:  # a pandas index
        X = X.to_series()
    if hasattr(X, "tocsr"):
        if categorical or X.dtype.kind not in "biuf" or X.ndim > 2:
            raise InputError("a sparse X must be a matrix of real numbers, with no categorical=")
        return RawColumns(SparseMatrix(X), None, rounding_of(X.dtype), {})
    if is_on_accelerator(X) and not categorical:
        return RawColumns(DeviceMatrix(X), None, rounding_of(X.dtype), {})
    if not categorical and (raw := _read_small_pandas(X, names)):
        return raw
    if (frame := _as_frame(X, names)) is not None:
        own_names = column_names(X)
        return _read_frame(frame, names if names and own_names else own_names, categorical)
    if not categorical and not _holds_times(X):
        return _read_array(X)
    array = np.asarray(X, object) if categorical and not hasattr(X, "dtype") else as_array(X)
    if array.ndim not in (1, 2):
        raise InputError(f"X must be a table of rows of one length, not of shape {array.shape}")
    columns = [
        from_array(f"x{at}", values, at in categorical)
        for at, values in enumerate(array.T if array.ndim == 2 else [array])
    ]
    return _from_columns(columns, None, categorical)


def categorical_positions(categorical: Any, X: Any) -> list[int]:
    """Return the positions of the columns that `categorical` gives by name or by number."""
    if categorical is None or (isinstance(categorical, tuple) and not categorical):
        return []
    is_collection = np.ndim(categorical) > 0 or isinstance(categorical, set)
    wanted = list(categorical) if is_collection else [categorical]
    if not wanted:
        return []
    names = column_names(X) or ()
    width = len(names) or (np.shape(X)[1:] or (1,))[0]
    found = []
    for each in wanted:
        is_number = isinstance(each, Integral) and not isinstance(each, bool)
        if str(each) in names:
            found.append(names.index(str(each)))
        elif is_number and -width <= int(each) < width:
            found.append(int(each) % width)
        else:
            hint = suggestion(str(each), names) if names else f"give a number below {width}"
            raise InputError(f"categorical holds {each!r}, which is no column of X; {hint}")
    return found


def _holds_times(X: Any) -> bool:
    """Whether an array holds dates or durations, or a list begins with one."""
    kind = getattr(getattr(X, "dtype", None), "kind", "O")
    if kind != "O" or not (isinstance(X, list | tuple | ndarray) or hasattr(X, "to_numpy")):
        return kind in "mM"
    if isinstance(X, ndarray) and not X.ndim:
        return False
    times = dt.date | dt.timedelta | np.datetime64 | np.timedelta64
    first = np.asarray(X[:1], object).flat[:1]
    return any(isinstance(each, times) or type(each).__name__ == "Period" for each in first)


def _read_array(X: Any) -> RawColumns:
    array = as_columns("X", X)
    return RawColumns(array, None, rounding_of(array.dtype), {})


def _read_small_pandas(X: Any, names: Names) -> RawColumns | None:
    """Read X if it is a small pandas frame of one numeric dtype. Narwhals is slow on those."""
    if not hasattr(X, "iloc") or X.ndim != 2 or not X.size:
        return None
    if len(X) > _FEW_ROWS and X.size > _FEW_CELLS:
        return None
    own_names = column_names(X) or ()
    dtypes = set(X.dtypes.to_numpy())
    if (names and own_names != names) or len(set(own_names)) != X.shape[1] or len(dtypes) > 1:
        return None
    (dtype,) = dtypes
    if not isinstance(dtype, np.dtype) or dtype.kind not in "fiu":
        return None
    return RawColumns(X.to_numpy(), own_names, np.full(X.shape[1], rounding_of(dtype)), {})


def _as_frame(X: Any, names: Names) -> "nw.DataFrame[Any] | None":
    if not (hasattr(type(X), "columns") or hasattr(X, "columns")) and not hasattr(X, "to_frame"):
        return None
    import narwhals as nw  # arrays never need it

    if type(X).__name__ == "RecordBatch":  # which narwhals does not take
        X = import_module("pyarrow").table(X)
    X = select_columns("X", X, names)
    for name, count in Counter(column_names(X) or ()).items():
        if count > 1:
            raise InputError(f"X has {count} columns named {name!r}; give each its own name")
    frame = nw.from_native(X, allow_series=True, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise InputError("X is a lazy frame; collect it first")
    if isinstance(frame, nw.Series):
        return frame.alias(str(frame.name or "x0")).to_frame()
    return frame if isinstance(frame, nw.DataFrame) else None


def _read_frame(
    frame: "nw.DataFrame[Any]", names: Names, categorical: Collection[int]
) -> RawColumns:
    dtypes = list(frame.schema.values())
    n, d = frame.shape
    if not d:
        return RawColumns(np.empty((n, 0)), names, EPS, {})
    distinct = set(dtypes)
    is_numeric = all(each.is_float() or each.is_integer() for each in distinct)
    if not categorical and is_numeric and not has_wide_integers(distinct):
        is_small = n * d <= _FEW_CELLS or n <= _FEW_ROWS
        if is_small or (len(distinct) == 1 and _is_one_array(frame)):
            short = {"Float32": 2.0**-23, "Float16": 2.0**-10}
            rounding = {each: short.get(str(each), EPS) for each in distinct}
            values = frame.to_numpy()
            if values.dtype.kind != "O":
                return RawColumns(values, names, np.array([rounding[each] for each in dtypes]), {})
    columns = [
        _from_series(each, at in categorical) for at, each in enumerate(frame.iter_columns())
    ]
    return _from_columns(columns, names, categorical)


def _is_one_array(frame: "nw.DataFrame[Any]") -> bool:
    """Whether the frame is stored as one 2-D array, so that `to_numpy` makes no copy."""
    return np.may_share_memory(frame[:2].to_numpy(), frame[:, 0].to_numpy())


def _from_columns(columns: list[Column], names: Names, categorical: Collection[int]) -> RawColumns:
    for at in categorical:
        if at < len(columns):
            columns[at] = _as_category(columns[at])
    rounding = np.array([rounding_of(each.pieces[0].dtype) for each in columns])
    non_numeric = {at: each for at, each in enumerate(columns) if each.kind != "number"}
    return RawColumns(
        SeparateColumns([each.pieces for each in columns]), names, rounding, non_numeric
    )


def _from_series(series: "nw.Series[Any]", is_categorical: bool) -> Column:
    import narwhals as nw

    name = series.name
    series = series.alias("values")  # Polars would take some names for patterns
    dtype = series.dtype
    native = series.to_native()
    native_type = str(native.dtype if hasattr(native, "dtype") else getattr(native, "type", ""))
    if "string_view" in native_type:
        # Few of Arrow's functions take these.
        cells = import_module("pyarrow").array(native) if hasattr(native, "dtype") else native
        return from_array(name, np.array(cells.to_pylist(), object), is_categorical)
    if dtype in (nw.Int128, nw.UInt128):
        return from_array(name, as_array(native), is_categorical)
    if native_type.startswith("period") and not is_categorical:
        return from_array(name, native.dt.start_time.to_numpy(), is_categorical)
    if dtype.is_float() or dtype.is_integer():
        if pieces := _chunk_views(native, most=len(series) // _FEW_ROWS):
            return Column("number", pieces)
    elif dtype == nw.Boolean and series.null_count() and not is_categorical:
        return Column("number", [series.cast(nw.Float64).to_numpy()])
    elif isinstance(dtype, nw.Datetime) and dtype.time_zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    elif hasattr(native, "cat") and hasattr(native.cat, "codes"):  # pandas keeps an order
        return _labelled("category", np.asarray(native.cat.codes), [*native.cat.categories, None])
    elif dtype in (nw.String, nw.Categorical, nw.Enum) and (column := _from_text(series)):
        return column
    if dtype.is_nested():
        raise InputError(f"column {name!r} of X holds a {dtype}; give each value a column")
    return from_array(name, np.asarray(series.to_numpy()), is_categorical)


def _from_text(series: "nw.Series[Any]") -> Column | None:
    """Code the labels in the dataframe's own library. Return None if they are not all text."""
    import narwhals as nw

    dtype = series.dtype
    text = series if dtype == nw.String else series.cast(nw.String)
    if isinstance(dtype, nw.Enum):
        labels = list(dtype.categories)
    else:
        labels = text.unique().drop_nulls().to_list()
    if not labels or not all(isinstance(label, str) for label in labels):
        return None
    if dtype != nw.Enum:
        labels.sort()
    known = {label: code for code, label in enumerate(labels)}
    codes = text.replace_strict(known, default=-1, return_dtype=nw.Int32).to_numpy()
    return _labelled("text" if dtype == nw.String else "category", codes, [*labels, None])


def _chunk_views(native: Any, most: int) -> list[ndarray]:
    """Return views of a Polars or Arrow column's chunks, if it has from 2 to `most` of them."""
    if hasattr(native, "n_chunks") and 1 < native.n_chunks() <= most:
        return [piece.to_numpy() for piece in native.get_chunks()]
    if hasattr(native, "num_chunks") and 1 < native.num_chunks <= most:
        return [piece.to_numpy(zero_copy_only=False) for piece in native.chunks]
    return []


def from_array(name: str, values: ndarray, is_categorical: bool) -> Column:
    """Read a 1-D array of any dtype as a column. Objects must be of one kind, or categorical."""
    if values.dtype.kind in "mM":
        micro = values.astype(f"{values.dtype.kind}8[us]")
        days = np.where(np.isnat(micro), np.nan, micro.astype(np.int64) / _MICROSECONDS_PER_DAY)
        return Column("date" if values.dtype.kind == "M" else "duration", [days])
    if values.dtype.kind not in "OUST":
        return Column("number", [as_columns(f"column {name!r} of X", values)[:, 0]])

    cells = values.astype(object)
    cells[is_missing(values)] = None
    examples = {type(cell): cell for cell in cells if cell is not None}

    def all_are(*types: type) -> bool:
        return all(issubclass(each, types) for each in examples)

    if all_are(Real, Decimal, np.bool_) and not is_categorical:
        return Column("number", [cells.astype(np.float64)])
    if examples and all_are(dt.date):
        utc = [c.astimezone(dt.UTC).replace(tzinfo=None) if _has_zone(c) else c for c in cells]
        return from_array(name, np.array(utc, "M8[us]"), is_categorical)
    if examples and all(each.__name__ == "Period" for each in examples) and not is_categorical:
        starts = [None if cell is None else cell.start_time for cell in cells]
        return from_array(name, np.array(starts), is_categorical)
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


def _as_category(column: Column) -> Column:
    """Treat the column as categorical. The distinct numbers or dates become its labels."""
    if column.labels:
        return column._replace(kind="category")
    values, codes = np.unique(join_pieces(column.pieces), return_inverse=True)
    if column.kind == "date":
        times = np.round(values * _MICROSECONDS_PER_DAY).astype("M8[us]")
        values = np.datetime_as_string(times, "auto")
        return _labelled("category", codes, [None if v == "NaT" else v for v in values.tolist()])
    return _labelled("category", codes, values.tolist())


def _labelled(kind: Kind, codes: ndarray, labels: list[Any]) -> Column:
    return Column(kind, [codes], list(map(_as_label, labels)))


def _as_label(value: Any) -> Label:
    """Convert a cell to a label. A whole number becomes an int, whatever its dtype was."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        if value != value:
            return None
        return int(value) if value.is_integer() else value
    return value if isinstance(value, str | int | None) else str(value)
