"""Turning what the user passes into arrays of numbers or of class labels, without copying."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.backend import is_jax, jnp
from jaxreg.errors import InputError, NoRows, suggestion
from jaxreg.model.losses import Loss

RowNumbers = range | ndarray  # where some rows stand in the input

EPS = float(np.finfo(np.float64).eps)

# Between these limits and their inverses, no weighted sum of squares overflows or underflows.
LARGEST_VALUE = 1e100
LARGEST_WEIGHT = 1e60

MOST_CLASSES = 1000

Order = tuple[Any, ...] | None  # the labels in the order that y declares, if it declares one


def as_numbers(name: str, values: Any) -> ndarray:
    """Return a real array of one or two dimensions. An array of numbers is not copied.

    Here and below, `name` is what an error message calls the argument.
    """
    if type(values) is ndarray and values.dtype.kind == "f" and 0 < values.ndim < 3:
        return values
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        where = position(np.argwhere(values.mask)[0])
        raise InputError(f"{name} has a masked value at {where}; drop or fill it")
    if hasattr(values, "toarray"):
        raise InputError(f"{name} is a sparse matrix; pass {name}.toarray()")
    is_partly_remote = is_jax(values) and not getattr(values, "is_fully_addressable", True)
    if is_partly_remote and not values.is_fully_replicated:
        raise InputError(f"{name} lies on several hosts; use jaxreg.predict(fit.params, X) there")
    try:
        array = as_array(values)
    except ValueError as error:
        raise InputError(f"{name} has rows of unequal lengths") from error
    if array.ndim not in (1, 2):
        found = f"shape {array.shape}" if array.ndim else repr(values)[:60]
        raise InputError(f"{name} must be an array of one or two dimensions, not {found}")
    if array.dtype.kind in "OUST":
        return _from_objects(name, array if array.dtype == object else np.asarray(values, object))
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def as_array(values: Any) -> ndarray:
    """Like `np.asarray`, but accept Polars' 128-bit integers, and make masked values missing."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        if values.dtype.kind in "fmM":
            return values.filled(values.dtype.type("nan" if values.dtype.kind == "f" else "NaT"))
        return np.where(values.mask, None, values.data)  # type: ignore[call-overload]
    if type(values).__module__.startswith("polars."):
        dtypes = values.dtypes if hasattr(values, "dtypes") else [getattr(values, "dtype", None)]
        if has_wide_integers(dtypes):
            return np.array(values.rows() if hasattr(values, "rows") else values.to_list(), object)
    return np.asarray(values)


def has_wide_integers(dtypes: Iterable[object]) -> bool:
    """Whether any of these Polars or narwhals dtypes is a 128-bit integer, which NumPy lacks."""
    return any(str(each).endswith("Int128") for each in set(dtypes))


def as_columns(name: str, values: Any) -> ndarray:
    """Return a real 2-D array. A 1-D input is one column."""
    array = as_numbers(name, values)
    return array[:, None] if array.ndim == 1 else array


def column_names(table: Any) -> tuple[str, ...] | None:
    """Return a dataframe's column names, a series' name, or None for an array."""
    # Polars warns when asked for a lazy frame's columns.
    if hasattr(table, "collect_schema") and hasattr(table, "collect"):
        return tuple(map(str, table.collect_schema()))
    if hasattr(table, "columns"):
        names = table.column_names if _is_arrow(table) else table.columns
        return tuple(map(str, names.tolist() if hasattr(names, "tolist") else names))
    name = getattr(table, "name", None)
    return (name,) if name and isinstance(name, str) else None


def select_columns(name: str, table: Any, columns: tuple[str, ...] | None) -> Any:
    """Select these columns of the table in this order, if both it and they have names."""
    given = column_names(table)
    if not columns or not given or given == columns:
        return table
    places = {name: at for at, name in enumerate(given)}
    if missing := [column for column in columns if column not in places]:
        hint = suggestion(missing[0], sorted(set(given) - set(columns)))
        message = f"{name} lacks the columns {missing[:20]}"
        raise InputError(f"{message}; {hint}" if "?" in hint else message)
    if _is_arrow(table):
        return table.select(columns)
    if type(table).__module__.startswith("polars.dataframe"):
        # Polars' `select` would take some names for patterns.
        return type(table)([table.get_column(column) for column in columns])
    labels = list(table.columns)
    return table[[labels[places[column]] for column in columns]]


def _is_arrow(table: Any) -> bool:
    return hasattr(type(table), "column_names")


def per_row(name: str, values: Any, n: int, width: int = 1) -> ndarray:
    """Return the values as an (n, width) array. A single column is broadcast to that width."""
    array = as_columns(name, values)
    if len(array) != n:
        raise InputError(f"X has {n} rows but {name} has {len(array)}; their lengths must be equal")
    if array.shape[1] not in (1, width):
        raise InputError(f"{name} has {array.shape[1]} columns, but must have {width}")
    return np.broadcast_to(array, (n, width))


def check_weights(weights: Any, n: int) -> ndarray:
    """Return the weights as a vector of length n, or raise if they cannot be used."""
    column = per_row("weights", weights, n)
    least, most = float(column.min()), float(column.max())
    if not 0 <= least <= most < np.inf:
        why = "weights must be finite and not negative"
        refuse_cells("weights", column, ~np.isfinite(column) | (column < 0), range(n), why)
    if most == 0:
        raise NoRows("weights are all zero, which leaves no rows")
    if not 1 / LARGEST_WEIGHT <= most <= LARGEST_WEIGHT:
        raise InputError(
            f"the largest of the weights is {most:g}; rescale them to bring it "
            f"between {1 / LARGEST_WEIGHT:g} and {LARGEST_WEIGHT:g}"
        )
    return column[:, 0]


def is_missing(cells: ndarray) -> ndarray:
    """Return a mask of the cells that hold None, NaN, NaT or pandas' NA."""
    if cells.dtype.kind == "O":
        with np.errstate(invalid="ignore"):  # which Python's own comparison of NaN may signal
            return np.frompyfunc(_is_missing, 1, 1)(cells).astype(bool)
    return cells != cells


def rounding_of(dtype: np.dtype) -> float:
    """Return the relative rounding error of values stored in this dtype and read as float64."""
    if dtype.itemsize >= 8 or dtype.kind in "biu":
        return EPS
    is_numpys = issubclass(dtype.type, np.floating)
    return float((np if is_numpys else jnp).finfo(dtype).eps)  # JAX's also knows bfloat16


def refuse_bad_values(
    name: str, values: ndarray, rows: RowNumbers, labels: Callable[[], list[str]] | None = None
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
    rows: RowNumbers,
    why: str,
    labels: Callable[[], list[str]] | None = None,
) -> None:
    """Raise for the first cell marked `bad`.

    `rows` gives each row's number in the user's input, and `labels()` the names of the columns.
    """
    if bad.any():
        row, column = np.argwhere(bad)[0]
        value = float(values[row, column])
        found = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value:g}"
        cell = (rows[row], column) if "X" in name or values.shape[1] > 1 else (rows[row],)
        label = f" ({labels()[column]!r})" if labels else ""
        raise InputError(f"{name} holds {found} at {position(cell)}{label}; {why}")


def position(index: Iterable[int | np.integer]) -> str:
    """Describe a cell's index for a message, as in "row 3, column 1"."""
    return ", ".join(f"{axis} {at}" for axis, at in zip(("row", "column"), index, strict=False))


def _from_objects(name: str, array: ndarray) -> ndarray:
    """Convert objects to float64, or raise for the first that is no number. Text is refused."""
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


def _is_missing(cell: Any) -> bool:
    is_itself = cell == cell  # false for NaN and NaT, and for pandas' NA no boolean at all
    return cell is None or not (isinstance(is_itself, bool | np.bool_) and is_itself)


def encode_labels(y: Any, weights: Any, loss: Loss, order: Order) -> tuple[ndarray, ndarray]:
    """Return y as the zeros and ones of `as_flags`, and the classes in order."""
    labels, used = as_labels(y, weights)
    classes = distinct(labels[used])
    classes = classes[argsort_classes(classes, order)]
    require_classes(classes, labels.shape[1], loss)
    return as_flags(labels, used, classes, loss), classes


def as_labels(y: Any, weights: Any = None, name: str = "y") -> tuple[ndarray, Any]:
    """Return y as (n, targets), and an index of the rows of positive weight, which need labels."""
    labels = np.asarray(y) if isinstance(y, ndarray) else as_array(y)
    if labels.dtype.kind in "US" and isinstance(y, list | tuple):
        labels = np.asarray(y, dtype=object)  # NumPy would make the text "nan" of a missing label
    if labels.ndim not in (1, 2) or not labels.size:
        raise InputError(f"{name} must hold a label for each row, not have shape {labels.shape}")
    labels = labels.reshape(len(labels), -1)
    used = slice(None) if weights is None else check_weights(weights, len(labels)) > 0
    gaps = ~np.isfinite(labels) if labels.dtype.kind == "f" else is_missing(labels)
    is_absent = np.zeros(labels.shape, bool)
    is_absent[used] = gaps[used]
    if np.ma.is_masked(y):
        is_absent[used] |= y.mask.reshape(labels.shape)[used]
    if is_absent.any():
        row, column = np.argwhere(is_absent)[0]
        cell = (row, column) if labels.shape[1] > 1 else (row,)
        raise InputError(f"{name} holds NaN, infinity or a missing label at {position(cell)}")
    return labels, used


def declared_order(y: Any) -> Order:
    """Return the categories of a pandas `Categorical`, a Polars `Enum`, or a table of those."""
    is_table = hasattr(y, "columns") and hasattr(y, "dtypes")
    dtypes: Any = y.dtypes if is_table else [getattr(y, "dtype", None)]
    orders = {
        tuple(each.categories) if type(each).__name__ in ("CategoricalDtype", "Enum") else None
        for each in dtypes
    }
    return orders.pop() if len(orders) == 1 else None


def argsort_classes(classes: ndarray, order: Order) -> ndarray:
    """Return the indices that put sorted classes in this order. Those that it lacks come last."""
    places = {label: at for at, label in enumerate(order or ())}
    return np.argsort([places.get(label, len(places)) for label in classes], kind="stable")


_FOR_SHARES = "For shares of successes, use Binomial(), with the numbers of trials as weights"


def require_classes(classes: ndarray, targets: int, loss: Loss) -> None:
    shown = ", ".join(map(repr, classes[:4].tolist()))
    if len(classes) > 4:
        shown += ", …"
    if len(classes) < 2:
        raise InputError(f"y holds only one class, {shown}; a classifier needs at least two")
    if loss.is_joint and targets > 1:
        raise InputError("y must be one column of labels; for one-hot rows, pass y.argmax(axis=1)")
    if not loss.is_joint and len(classes) > 2:
        raise InputError(
            f"{type(loss).__name__} needs two classes, but y holds {len(classes):,}: {shown}. "
            + (_FOR_SHARES if _are_shares(classes) else "Use Softmax() for more")
        )
    require_few_classes(classes)


def _are_shares(classes: ndarray) -> bool:
    return classes.dtype.kind == "f" and classes.min() >= 0 and classes.max() <= 1


def require_few_classes(classes: ndarray) -> None:
    if len(classes) > MOST_CLASSES:
        raise InputError(
            f"y holds {len(classes):,} classes, such as {classes[:4].tolist()}, "
            f"and the limit is {MOST_CLASSES:,}; "
            "a y that is a quantity needs a regression loss"
        )


def as_flags(labels: ndarray, used: slice | ndarray, classes: ndarray, loss: Loss) -> ndarray:
    """Encode the labels one-hot for a joint loss, and otherwise as 1 for the second class."""
    k = len(classes) if loss.is_joint else labels.shape[1]
    # One column is float64, so that no pass need convert it. Several are bool, to save memory.
    flags = np.zeros((len(labels), k), bool if k > 1 else np.float64)
    flags[used] = labels[used] == (classes if loss.is_joint else classes[1:])
    return flags


def distinct(labels: ndarray) -> ndarray:
    """Return the distinct labels, sorted."""
    if labels.dtype.kind in "biuf":
        low, high = labels.min(), labels.max()
        if low < high and ((labels == low) | (labels == high)).all():  # far quicker than sorting
            return np.array([low, high])
    if labels.dtype.kind != "O":
        return np.unique(labels)
    try:
        found = sorted(set(labels.flat))
    except TypeError as error:
        raise InputError(
            "y mixes labels that cannot be ordered, such as text and numbers"
        ) from error
    if isinstance(found[0], bool | int | float):
        return np.array(found)
    return np.fromiter(found, object)
