"""Rows are paired by position. This refuses pandas objects whose index says otherwise."""

from typing import Any

import numpy as np

from jaxreg.errors import InputError


def require_aligned(**arguments: Any) -> None:
    """Raise if two of these arguments have the same index labels in different orders."""
    earlier: dict[str, Any] = {}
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


def _is_reordered(first: Any, second: Any) -> bool:
    if len(first) != len(second) or first.equals(second):
        return False
    codes, _ = first.append(second).factorize(use_na_sentinel=False)
    own, others = np.split(codes, 2)
    has_same_labels = np.array_equal(np.sort(own), np.sort(others))
    return has_same_labels and not np.array_equal(own, others)
