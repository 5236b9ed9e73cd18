"""The group lasso, which keeps or drops the terms of a group together."""

from collections.abc import Hashable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.backend import AnyArray, is_jax, jax, like, namespace, register
from jaxreg.errors import InputError
from jaxreg.model.penalties import Penalty, strength_of_each


@register
@dataclass(frozen=True)
class GroupLasso(Penalty):
    """λ·Σ √(size of g)·‖w_g‖ over the groups g. A group's norm spans all targets or classes.

    `groups` has a label for each term, or is a dict of labels by the terms' or columns' names. By
    default the terms of one input, such as the levels of a factor, form a group. `factors` has a
    number for each term, and a group's mean of them multiplies its λ.
    """

    groups: Any = field(default=None, metadata={"static": True})
    _: KW_ONLY
    factors: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", _as_labels(self.groups))

    def value(self, w: AnyArray) -> AnyArray:
        codes, strengths = self.strengths(w)
        return (strengths * group_norms(w, codes, len(strengths))).sum()

    def gradient(self, w: AnyArray) -> AnyArray:
        codes, strengths = self.strengths(w)
        norms = group_norms(w, codes, len(strengths))
        return _scale_rows(w, (strengths / namespace(w).where(norms > 0, norms, 1))[codes])

    def prox(self, w: AnyArray, rate: AnyArray) -> AnyArray:
        codes, strengths = self.strengths(w)
        return shrink_groups(w, codes, rate * strengths)

    def strengths(self, w: AnyArray) -> tuple[ndarray, AnyArray]:
        """Return each term's group as a number from 0, and the multiplier of each group's norm."""
        n_terms = len(w) if w.ndim else 1
        if isinstance(self.groups, dict):
            raise InputError("here groups must be a sequence, with a label for each column")
        labels = range(n_terms) if self.groups is None else self.groups
        if len(labels) != n_terms:
            raise InputError(f"groups has {len(labels):,} labels, but there are {n_terms:,} terms")
        numbers: dict[Hashable, int] = {}
        codes = np.array([numbers.setdefault(label, len(numbers)) for label in labels], np.int32)
        each = strength_of_each(self.lam, self.factors, namespace(w).zeros(n_terms, w.dtype))
        return codes, _sum_groups(each, codes, len(numbers)) / like(w, np.bincount(codes) ** 0.5)


def group_norms(w: AnyArray, codes: ndarray, count: int) -> AnyArray:
    """Return the norm of each group's rows of w. Autodiff gives it the derivative 0 at zero."""
    xp = namespace(w)
    squares = _sum_groups((w**2).sum(axis=1) if w.ndim == 2 else w.ravel() ** 2, codes, count)
    return xp.where(squares == 0, 0, xp.sqrt(xp.where(squares == 0, 1, squares)))


def shrink_groups(w: AnyArray, codes: ndarray, amounts: AnyArray) -> AnyArray:
    """Shorten each group by its amount, or else to exactly zero."""
    xp = namespace(w)
    norms = group_norms(w, codes, len(amounts))
    kept = xp.maximum(norms - amounts, 0) / xp.where(norms > 0, norms, 1)
    return _scale_rows(w, kept[codes]) + 0.0  # with no −0


def _sum_groups(values: AnyArray, codes: ndarray, count: int) -> AnyArray:
    if is_jax(values):
        return jax.ops.segment_sum(values, codes, count)
    return np.bincount(codes, values, count)


def _scale_rows(w: AnyArray, factors: AnyArray) -> AnyArray:
    return w * factors.reshape((-1, 1)[: w.ndim])


def _as_labels(groups: Any) -> tuple[Hashable, ...] | dict[str, Hashable] | None:
    """Return the labels as plain values, so that they can be part of a pytree and of a file."""
    if groups is None:
        return None
    if isinstance(groups, str) or not isinstance(groups, Iterable):
        raise InputError(f"groups must hold a label for each term, not {groups!r}")
    named = dict(groups.items()) if hasattr(groups, "items") else {}
    is_named = isinstance(groups, dict) or any(isinstance(key, str) for key in named)
    given = named.values() if is_named else groups.tolist() if hasattr(groups, "tolist") else groups
    labels = tuple(each.item() if isinstance(each, np.generic) else each for each in given)
    for label in labels:
        if not isinstance(label, str | int | float) or label != label:
            raise InputError(
                "groups must hold a label for each term, as in [0, 0, 1] or ['age', 'age', 'sex'], "
                f"and not {repr(label)[:60]}"
            )
    return dict(zip(map(str, named), labels, strict=True)) if is_named else labels
