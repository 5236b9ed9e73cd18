"""Checks of the loss, the penalty and the other options, whatever holds the rows."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.core.custom import as_loss
from jaxreg.core.losses import Loss
from jaxreg.core.penalties import Penalty, require_penalty
from jaxreg.core.scaling import Method, require_method
from jaxreg.core.subclasses import require_solvable
from jaxreg.data.encoding import Missing
from jaxreg.data.missing import require_policy
from jaxreg.errors import InputError

LARGEST_LAMBDA = 1e200


def check_penalty(penalty: Any, data: Any) -> Penalty | None:
    """The penalty with its numbers as float64 arrays. A series goes by the names of X's columns."""
    require_penalty(penalty)
    if penalty is None:
        return None
    require_solvable(penalty=penalty)
    if not isinstance(penalty.positive, bool | np.bool_):
        raise InputError(f"positive must be True or False, not {penalty.positive!r}")
    ratio = np.asarray(penalty.ratio)
    if ratio.dtype.kind not in "fiu" or ratio.ndim or not 0 <= ratio <= 1:
        raise InputError(f"l1_ratio must be one number from 0 to 1, not {penalty.ratio!r}")
    lam = check_strength("the penalty's lam (λ)", _by_name(penalty.lam, data))
    factors = (
        None
        if penalty.factors is None
        else check_strength("factors", _by_name(penalty.factors, data), 1e40)
    )
    return replace(penalty, lam=lam, factors=factors)


def is_void(penalty: Penalty | None) -> bool:
    """Whether a checked penalty leaves the fit as it would be with none."""
    return penalty is None or not (penalty.positive or np.any(penalty.lam))


def _by_name(values: Any, data: Any) -> Any:
    if not hasattr(values, "keys"):
        return values
    terms = data.terms  # which for a stream takes a pass
    named, columns = {str(name): value for name, value in values.items()}, terms.columns
    if set(named) == set(terms.input_names):
        return [named[name] for name in terms.input_names]
    if columns and terms.encoding and set(named) == set(columns):
        return np.repeat([named[column] for column in columns], terms.encoding.widths)
    if columns and set(named) < set(columns):
        missing = [column for column in columns if column not in named]
        raise InputError(f"the penalty has no number for the columns {missing}")
    return values


def check_strength(name: str, values: Any, most: float = LARGEST_LAMBDA) -> ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "fiub" or not ((array >= 0) & (array.astype(float) <= most)).all():
        raise InputError(
            f"{name} must be finite and not negative (and {most:g} at most), "
            f"not {repr(values)[:80]}"
        )
    return array.astype(np.float64)


def check_options(loss: Any, intercept: bool, scale: Method | None, missing: Missing) -> Loss:
    """The checked loss."""
    if not isinstance(intercept, bool | np.bool_):
        raise InputError(f"intercept must be True or False, not {intercept!r}")
    if scale is not None:
        require_method(scale)
    require_policy(missing)
    loss = as_loss(loss)
    require_solvable(loss)
    if loss.rule:
        given = {name: value for name, value in vars(loss).items() if value is not None}
        numbers = list(map(np.asarray, given.values()))
        is_one = len(numbers) == 1 and numbers[0].dtype.kind in "fiu" and not numbers[0].ndim
        if not (loss.lacks_scale or (is_one and loss.is_valid())):
            raise InputError(f"{loss.rule}, but the loss is {loss!r}")
        loss = replace(loss, **{name: float(value) for name, value in given.items()})
    return loss
