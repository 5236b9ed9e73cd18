"""From the arguments that `fit` and `path` share to a checked problem for the solvers."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy import ndarray

from jaxreg.core.custom import as_loss
from jaxreg.core.losses import Loss
from jaxreg.core.penalties import Penalty, require_penalty
from jaxreg.core.scaling import Method, Scaling, require_method
from jaxreg.data.labels import encode_labels, require_counts
from jaxreg.data.rows import check_rows
from jaxreg.errors import InputError
from jaxreg.solvers.design import Design
from jaxreg.solvers.summary import measure_scaling
from jaxreg.solvers.table import shift_for

LARGEST_LAMBDA = 1e200


class Setting(NamedTuple):
    """The rows under their features, with what has been learnt from them."""

    design: Design
    loss: Loss
    scaling: Scaling | None
    classes: ndarray | None

    @property
    def unit(self) -> ndarray | None:
        return None if self.scaling is None else self.scaling.unit


def set_up(
    X: Any,
    y: Any,
    loss: Any,
    weights: Any,
    offset: Any,
    intercept: bool,
    features: Any,
    scale: Method | None,
) -> Setting:
    loss = _check_loss(loss)
    if not isinstance(intercept, bool | np.bool_):
        raise InputError(f"intercept must be True or False, not {intercept!r}")
    if scale is not None:
        require_method(scale)
    classes = None
    if loss.is_classifier:
        y, classes = encode_labels(y, weights, loss)
    rows = check_rows(X, y, weights, offset)
    if loss.is_likelihood and not loss.is_classifier:
        require_counts(rows)
    if features is not None:
        rows = rows.with_features(features)
    design = Design(rows, bool(intercept))
    scaling = None if scale is None else measure_scaling(design, scale)
    if not loss.is_quadratic:
        design.shift = shift_for(design, loss)
    return Setting(design, loss, scaling, classes)


def check_penalty(penalty: Any) -> Penalty | None:
    """The penalty with its numbers as float64 arrays."""
    require_penalty(penalty)
    if penalty is None:
        return None
    if not isinstance(penalty.positive, bool | np.bool_):
        raise InputError(f"positive must be True or False, not {penalty.positive!r}")
    ratio = np.asarray(penalty.ratio)
    if ratio.dtype.kind not in "fiu" or ratio.ndim or not 0 <= ratio <= 1:
        raise InputError(f"l1_ratio must be one number from 0 to 1, not {penalty.ratio!r}")
    lam = check_strength("the penalty's lam (λ)", penalty.lam)
    factors = None if penalty.factors is None else check_strength("factors", penalty.factors, 1e40)
    return replace(penalty, lam=lam, factors=factors)


def check_strength(name: str, values: Any, most: float = LARGEST_LAMBDA) -> ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "fiub" or not ((array >= 0) & (array.astype(float) <= most)).all():
        raise InputError(
            f"{name} must be finite and not negative (and {most:g} at most), "
            f"not {repr(values)[:80]}"
        )
    return array.astype(np.float64)


def _check_loss(loss: Any) -> Loss:
    loss = as_loss(loss)
    if loss.rule:
        numbers = [np.asarray(leaf) for leaf in jax.tree.leaves(loss)]
        is_one = len(numbers) == 1 and numbers[0].dtype.kind in "fiu" and not numbers[0].ndim
        if not (loss.lacks_scale or (is_one and loss.is_valid())):
            raise InputError(f"{loss.rule}, but the loss is {loss!r}")
        loss = jax.tree.map(float, loss)
    return loss
