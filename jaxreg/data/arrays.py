"""Turning what the user passes into arrays of numbers, without copying them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from jaxreg.errors import InputError

EPS = float(np.finfo(np.float64).eps)

# Between these limits and their inverses, no weighted sum of squares overflows or underflows.
LARGEST_VALUE = 1e100
LARGEST_WEIGHT = 1e60


def as_numbers(name: str, values: Any) -> ndarray:
    """A real array. An array is not copied, whatever its dtype and memory order."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        where = position(np.argwhere(values.mask)[0])
        raise InputError(f"{name} has a masked value at {where}; drop or fill it")
    if hasattr(values, "toarray"):
        raise InputError(f"{name} is a sparse matrix; pass {name}.toarray()")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} has rows of unequal lengths") from error
    if array.ndim not in (1, 2):
        found = f"shape {array.shape}" if array.ndim else repr(values)[:60]
        raise InputError(f"{name} must be an array of one or two dimensions, not {found}")
    if array.dtype.kind in "OUST":
        return _from_objects(name, np.asarray(values, dtype=object))
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def as_columns(name: str, values: Any) -> ndarray:
    """A real 2-D array; a 1-D input is one column."""
    array = as_numbers(name, values)
    return array[:, None] if array.ndim == 1 else array


def column_names(table: Any) -> tuple[str, ...] | None:
    """A dataframe's column names, a series' name, or None for an array."""
    if hasattr(table, "columns"):
        return tuple(map(str, table.columns))
    name = getattr(table, "name", None)
    return (name,) if name and isinstance(name, str) else None


def in_order(name: str, table: Any, columns: tuple[str, ...] | None) -> Any:
    """The table with these columns in this order, if both it and they have names."""
    given = column_names(table)
    if not columns or not given or given == columns:
        return table
    if missing := [column for column in columns if column not in given]:
        raise InputError(f"{name} lacks the columns {missing}")
    labels = dict(zip(given, table.columns, strict=True))
    return table[[labels[column] for column in columns]]


def column_rounding(table: Any, array: ndarray) -> ndarray | float:
    """The rounding of each column. A dataframe's may be coarser than its array shows."""
    if not hasattr(table, "columns") or not hasattr(table, "dtypes"):
        return rounding_of(array.dtype)
    short = {"float32": 2.0**-23, "float[pyarrow]": 2.0**-23, "float16": 2.0**-10}
    return np.array([short.get(str(dtype).lower(), EPS) for dtype in table.dtypes])


def rounding_of(dtype: np.dtype) -> float:
    """The relative spacing of values stored in this dtype, once they are float64."""
    if dtype.itemsize >= 8 or dtype.kind in "biu":
        return EPS
    return float(jnp.finfo(dtype).eps)  # JAX's finfo also knows bfloat16


def refuse_bad_values(
    name: str, values: ndarray, rows: Sequence[int], labels: Callable[[], list[str]] | None = None
) -> None:
    """Raise for the first NaN, infinity or value past the limit."""
    refuse_cells(name, values, ~np.isfinite(values), rows, "every value must be finite", labels)
    too_large = np.abs(values, dtype=np.float64) > LARGEST_VALUE
    why = f"the limit is {LARGEST_VALUE:g}, so rescale it"
    refuse_cells(name, values, too_large, rows, why, labels)


def refuse_cells(
    name: str,
    values: ndarray,
    bad: ndarray,
    rows: Sequence[int],
    why: str,
    labels: Callable[[], list[str]] | None = None,
) -> None:
    """Raise for the first cell marked `bad`. `rows` gives each row's number in the input."""
    if bad.any():
        row, column = np.argwhere(bad)[0]
        value = float(values[row, column])
        found = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value:g}"
        cell = (rows[row], column) if "X" in name or values.shape[1] > 1 else (rows[row],)
        label = f" ({labels()[column]!r})" if labels else ""
        raise InputError(f"{name} holds {found} at {position(cell)}{label}; {why}")


def position(index: Any) -> str:
    return ", ".join(f"{axis} {at}" for axis, at in zip(("row", "column"), index, strict=False))


def _from_objects(name: str, array: ndarray) -> ndarray:
    try:
        if not any(issubclass(kind, str | bytes) for kind in set(map(type, array.flat))):
            return array.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        pass
    index, value = next(cell for cell in np.ndenumerate(array) if not _is_number(cell[1]))
    found = f"text ({value[:40]!r})" if isinstance(value, str | bytes) else repr(value)[:40]
    raise InputError(f"{name} holds {found} at {position(index)}; every value must be a number")


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError, OverflowError):
        return False
    return not isinstance(value, str | bytes) and np.ndim(value) == 0
