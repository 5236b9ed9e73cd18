"""From the user's columns to the model's terms: their names, their map and their rounding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from numpy import ndarray

from jaxreg.core.features import FeatureMap
from jaxreg.core.namespace import Matrix
from jaxreg.core.twofloat import TwoFloat, exact_sum
from jaxreg.data.arrays import (
    EPS,
    as_columns,
    column_names,
    in_order,
    refuse_bad_values,
    rounding_of,
)
from jaxreg.errors import InputError


@dataclass(frozen=True)
class Terms:
    """What a fit remembers about its columns, so that new rows get the same treatment."""

    inputs: int
    columns: tuple[str, ...] | None  # a dataframe's names
    rounding: ndarray | float  # of the terms, relative to their size
    blur: ndarray | float = 0.0  # and absolute
    features: FeatureMap | None = None

    @property
    def count(self) -> int:
        return self.inputs if self.features is None else self.features.count(self.inputs)

    @property
    def needs_remainder(self) -> bool:
        """Whether the terms are known more finely than float64 holds them."""
        return self.features is not None and bool(np.all(self.rounding + self.blur < EPS / 2))

    @property
    def names(self) -> list[str]:
        inputs = list(self.columns or (f"x{column}" for column in range(self.inputs)))
        return inputs if self.features is None else self.features.names(inputs)

    def with_features(self, features: FeatureMap, X: ndarray, weights: ndarray | None) -> "Terms":
        """These inputs under a feature map, learnt from some checked training rows."""
        X = X.astype(np.float64)
        features = features.learn(X, weights)
        rounding, blur = features.rounding(X, float(np.max(self.rounding, initial=0)))
        return replace(self, features=features, rounding=rounding, blur=blur)

    def match(self, X: Any) -> ndarray:
        """New rows as an array, with their columns in the order of the fit."""
        X = as_columns("X", in_order("X", X, self.columns))
        if X.shape[1] != self.inputs:
            raise InputError(
                f"X has {X.shape[1]} column(s), but the fit has {self.inputs}. "
                "A 1-D X is one feature; write a single row as [[x0, x1, …]]"
            )
        return X

    def expand(self, X: ndarray, numbers: Sequence[int]) -> ndarray:
        """The terms of some rows. `numbers` gives each row's place in the input."""
        if self.features is None:
            return X
        if not len(X):
            return np.empty((0, self.count))
        X = X.astype(np.float64)  # a copy, which a user's function is free to change
        if not np.isfinite(X).all():  # the map might hide it
            refuse_bad_values("X", X, numbers)
        with np.errstate(all="ignore"):
            return self.features.expand(X)

    def remainder(self, X: ndarray, terms: ndarray) -> ndarray | None:
        """What rounding took from the `terms` of X, if the feature map can tell."""
        if self.features is None or not len(X):
            return None
        return self.features.remainder(X.astype(np.float64), terms)

    def shifted(self, X: ndarray, numbers: Sequence[int], shift: ndarray) -> TwoFloat:
        """The checked terms less `shift`, with nothing lost to rounding."""
        terms = self.expand(X, numbers).astype(np.float64, copy=False)
        if not np.isfinite(terms).all():
            self.refuse_bad_values(X, numbers)
        exact, remainder = exact_sum(terms, -shift), self.remainder(X, terms)
        return exact if remainder is None else exact + remainder

    def refuse_bad_values(self, X: ndarray, numbers: Sequence[int]) -> None:
        refuse_bad_values(
            "X", X, numbers, (lambda: list(self.columns or ())) if self.columns else None
        )
        if self.features is not None:
            refuse_bad_values("features(X)", self.expand(X, numbers), numbers, lambda: self.names)


def as_feature_map(features: Any) -> FeatureMap:
    if isinstance(features, FeatureMap):
        return features
    if isinstance(features, type) or not callable(features):
        raise InputError(
            f"features must be a map such as Polynomial(2), or a function of X, not {features!r}"
        )
    return Function(features)


@dataclass(frozen=True)
class Function(FeatureMap):
    """A user's own map. It is given float64 NumPy blocks of shape (rows, d)."""

    function: Callable[[Any], Any]
    width: int = 0
    labels: tuple[str, ...] | None = None
    eps: float = 0.0

    def count(self, inputs: int) -> int:
        return self.width

    def names(self, inputs: Sequence[str]) -> list[str]:
        name = getattr(self.function, "__name__", "")
        stem = name if name.isidentifier() else "feature"
        return list(self.labels or (f"{stem}[{index}]" for index in range(self.width)))

    def learn(self, X: ndarray, weights: ndarray | None = None) -> "Function":
        with np.errstate(all="ignore"):
            first, labels = self._call(X[:1].copy())
            learnt = Function(self.function, first.shape[1], labels, rounding_of(first.dtype))
            learnt.require_room(X.shape[1])
            apart = np.vstack([first, learnt.expand(X[1:].copy())]) if len(X) > 1 else first
            together = learnt.expand(X.copy()).astype(np.float64)
            size = np.abs(together).max(axis=0, initial=0, where=np.isfinite(together))
            same = np.isclose(apart, together, 0, learnt.eps**0.5 * size, equal_nan=True)
        if not same.all():
            raise InputError(
                "the features function must treat each row on its own, since it sees a block at "
                "a time; use scale= to centre or scale the columns"
            )
        return learnt

    def expand(self, X: Matrix) -> Matrix:
        terms, _ = self._call(X)
        if terms.shape[1] != self.width:
            raise InputError(
                f"the features function gave {self.width} columns and then {terms.shape[1]}; "
                "it must treat each row on its own"
            )
        return terms

    def rounding(self, X: ndarray, eps: float) -> tuple[float, ndarray | float]:
        return max(eps, self.eps), 0.0

    def _call(self, X: ndarray) -> tuple[ndarray, tuple[str, ...] | None]:
        with jax.enable_x64(True):
            result = self.function(X)
        if np.shape(result)[:1] != (len(X),):
            raise InputError(
                f"the features function turned shape {X.shape} into {np.shape(result)}; "
                "it must give one row for each row"
            )
        return as_columns(
            "features(X)", np.reshape(np.asarray(result), (len(X), -1))
        ), column_names(result)
