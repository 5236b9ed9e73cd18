"""The errors that jaxreg raises, and the checks and message helpers that many modules share."""

import difflib
import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas


class InputError(ValueError):
    """An argument or a file cannot be used. The message names the cause."""


class NoRows(InputError):
    """No usable rows are left. In one batch of a stream, this is caught and the batch skipped."""


class ConvergenceError(RuntimeError):
    """A solver did not reach the minimum. The message names the remedy."""


class NoMinimum(ConvergenceError):
    """The cost falls for ever, as it does when the columns separate the classes."""


def require_count(name: str, value: object, least: int) -> None:
    """Refuse anything but a whole number of `least` or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}")


def require_positive(name: str, value: Any) -> None:
    """Refuse anything but one finite number above zero."""
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, Real) or not 0 < value < math.inf:
        raise InputError(f"{name} must be a positive number, not {value!r}")


def listed(items: Sequence[Any], show: Callable[[Any], str] = repr, most: int = 20) -> str:
    """Join the first `most` items for a message, and count the rest."""
    shown = ", ".join(show(item)[:80] for item in items[:most])
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def suggestion(wanted: str, names: Sequence[str], what: str = "columns") -> str:
    """Return a hint with the name that was probably meant, or else with all the choices."""
    folded = {name.casefold(): name for name in names}
    close = difflib.get_close_matches(wanted.casefold(), folded, n=1)
    return f"did you mean {folded[close[0]]!r}?" if close else f"the {what} are {listed(names)}"


def require_aligned(**arguments: Any) -> None:
    """Refuse two pandas arguments that have the same index labels in different orders.

    Rows are paired by position, which is unlikely to be what the user then means.
    """
    earlier: dict[str, pandas.Index] = {}
    for name, values in arguments.items():
        if values is None or not has_index(values):
            continue
        for other, index in earlier.items():
            if _is_reordered(index, values.index):
                raise InputError(
                    f"{name} has the index labels of {other} in another order. To pair the rows "
                    f"by label, align them, as in {name}.loc[{other}.index]; to pair them by "
                    f"position, pass {name}.to_numpy()"
                )
        earlier[name] = values.index


def has_index(values: Any) -> bool:
    """Whether this is a pandas series or dataframe. Dask's have no `iat`."""
    return hasattr(type(values), "iat")


def _is_reordered(first: "pandas.Index", second: "pandas.Index") -> bool:
    if len(first) != len(second) or first.equals(second):
        return False
    codes, _ = first.append(second).factorize(use_na_sentinel=False)
    own, others = codes.reshape(2, -1)
    has_same_labels = (own[own.argsort()] == others[others.argsort()]).all()
    return bool(has_same_labels and (own != others).any())
