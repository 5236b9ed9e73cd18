"""From dataframes, arrays and sparse matrices to columns of numbers and of label codes."""

from collections import Counter
from collections.abc import Collection
from datetime import date, timedelta
from importlib import import_module
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS, as_array, as_columns, column_names, in_order, rounding_of
from jaxreg.data.columns import SHORT, Column, as_category, from_array, from_series
from jaxreg.data.matrices import Matrix, SeparateColumns, SparseMatrix
from jaxreg.data.resident import DeviceMatrix, is_on_accelerator
from jaxreg.errors import InputError, suggestion

_SMALL = 2**16  # cells; up to here, one copy costs less than a call for each column


class RawColumns(NamedTuple):
    """X before any encoding."""

    values: Matrix
    names: tuple[str, ...] | None
    rounding: ndarray | float
    special: dict[int, Column]  # the columns that are not plain numbers


def read_inputs(
    X: Any, categorical: Collection[int], names: tuple[str, ...] | None, missing: str
) -> RawColumns:
    """The columns of X, or of a dataframe those of these `names`. Numbers are not copied."""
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
    if not categorical and (raw := _as_one_array(X, names)):
        return raw
    if (frame := _as_frame(X, names)) is not None:
        return _read_frame(frame, column_names(X) and (names or column_names(X)), categorical)
    if not categorical and not _holds_times(X):
        return _read_array(X)
    array = np.asarray(X, object) if categorical and not hasattr(X, "dtype") else as_array(X)
    if array.ndim not in (1, 2):
        raise InputError(f"X must be a table of rows of one length, not of shape {array.shape}")
    columns = [
        from_array(f"x{at}", values, at in categorical)
        for at, values in enumerate(array.T if array.ndim == 2 else [array])
    ]
    return _gathered(columns, None, categorical)


def _holds_times(X: Any) -> bool:
    """Whether an array holds dates or durations, or a list begins with one."""
    kind = getattr(getattr(X, "dtype", None), "kind", "O")
    if kind != "O" or not (isinstance(X, list | tuple | ndarray) or hasattr(X, "to_numpy")):
        return kind in "mM"
    if isinstance(X, ndarray) and not X.ndim:
        return False
    times = date | timedelta | np.datetime64 | np.timedelta64
    first = np.asarray(X[:1], object).flat[:1]
    return any(isinstance(each, times) or type(each).__name__ == "Period" for each in first)


def _read_array(X: Any) -> RawColumns:
    array = as_columns("X", X)
    return RawColumns(array, None, rounding_of(array.dtype), {})


def positions(categorical: Any, X: Any) -> list[int]:
    """Where the columns stand that `categorical` gives by name or by number."""
    if categorical is None or (isinstance(categorical, tuple) and not categorical):
        return []
    wanted = (
        list(categorical) if np.ndim(categorical) or isinstance(categorical, set) else [categorical]
    )
    if not wanted:
        return []
    names = column_names(X) or ()
    width = len(names) or (np.shape(X)[1:] or (1,))[0]
    found = []
    for each in wanted:
        if str(each) in names:
            found.append(names.index(str(each)))
        elif (
            isinstance(each, Integral)
            and not isinstance(each, bool)
            and -width <= int(each) < width
        ):
            found.append(int(each) % width)
        else:
            hint = suggestion(str(each), names) if names else f"give a number below {width}"
            raise InputError(f"categorical holds {each!r}, which is no column of X; {hint}")
    return found


def _as_one_array(X: Any, names: tuple[str, ...] | None) -> RawColumns | None:
    """A small pandas frame of one numeric dtype, where narwhals would take most of the time."""
    if (
        not hasattr(X, "iloc")
        or X.ndim != 2
        or not X.size
        or min(len(X) / SHORT, X.size / _SMALL) > 1
    ):
        return None
    own, dtypes = column_names(X), set(X.dtypes.to_numpy())
    if (names and own != names) or len({*(own or ())}) != X.shape[1] or len(dtypes) > 1:
        return None
    if not isinstance(dtype := dtypes.pop(), np.dtype) or dtype.kind not in "fiu":
        return None
    return RawColumns(X.to_numpy(), own, np.full(X.shape[1], rounding_of(dtype)), {})


def _as_frame(X: Any, names: tuple[str, ...] | None) -> Any:
    if not hasattr(X, "columns") and not hasattr(X, "to_frame"):
        return None
    import narwhals as nw  # arrays never need it

    if type(X).__name__ == "RecordBatch":  # which narwhals does not take
        X = import_module("pyarrow").table(X)
    X = in_order("X", X, names)
    for name, count in Counter(column_names(X) or ()).items():
        if count > 1:
            raise InputError(f"X has {count} columns named {name!r}; give each its own name")
    frame = nw.from_native(X, allow_series=True, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise InputError("X is a lazy frame; collect it first")
    if isinstance(frame, nw.Series):
        return frame.alias(str(frame.name or "x0")).to_frame()
    return frame if isinstance(frame, nw.DataFrame) else None


def _read_frame(frame: Any, names: Any, categorical: Collection[int]) -> RawColumns:
    dtypes, (n, d) = list(frame.schema.values()), frame.shape
    if not d:
        return RawColumns(np.empty((n, 0)), names, EPS, {})
    distinct = set(dtypes)
    is_numeric = all(each.is_float() or each.is_integer() for each in distinct)
    fits_numpy = not any(str(each).endswith("Int128") for each in distinct)
    if not categorical and is_numeric and fits_numpy:
        is_small = n * d <= _SMALL or n <= SHORT
        if is_small or (len(distinct) == 1 and _is_one_array(frame)):
            short = {"Float32": 2.0**-23, "Float16": 2.0**-10}
            rounding = {each: short.get(str(each), EPS) for each in distinct}
            values = frame.to_numpy()
            if values.dtype.kind != "O":
                return RawColumns(values, names, np.array([rounding[each] for each in dtypes]), {})
    series = enumerate(frame.iter_columns())
    return _gathered(
        [from_series(each, at in categorical) for at, each in series], names, categorical
    )


def _is_one_array(frame: Any) -> bool:
    return np.may_share_memory(frame[:2].to_numpy(), frame[:, 0].to_numpy())


def _gathered(columns: list[Column], names: Any, categorical: Collection[int]) -> RawColumns:
    for at in categorical:
        if at < len(columns):
            columns[at] = as_category(columns[at])
    rounding = np.array([rounding_of(each.pieces[0].dtype) for each in columns])
    special = {at: each for at, each in enumerate(columns) if each.kind != "number"}
    return RawColumns(SeparateColumns([each.pieces for each in columns]), names, rounding, special)
