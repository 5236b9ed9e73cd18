"""The feature maps that `fit` builds itself: to wrap a user's function, and to skip indicators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.backend import AnyArray, jax, namespace
from jaxreg.data.arrays import as_columns, column_names, rounding_of
from jaxreg.errors import InputError
from jaxreg.linalg.extended import TwoFloat
from jaxreg.model.features import FeatureMap


def as_feature_map(features: Any) -> FeatureMap:
    if isinstance(features, FeatureMap):
        return features
    if isinstance(features, type) or not callable(features):
        raise InputError(
            f"features must be a map such as Polynomial(2), or a function of X, not {features!r}"
        )
    return UserFunction(features)


@dataclass(frozen=True)
class UserFunction(FeatureMap):
    """A user's own map. It is given float64 NumPy blocks of shape (rows, d)."""

    function: Callable[[Any], Any]
    # `learn` finds these from the function's result.
    width: int = 0
    labels: tuple[str, ...] | None = None
    eps: float = 0.0

    def count(self, inputs: int) -> int:
        return self.width

    def names(self, inputs: Sequence[str]) -> list[str]:
        name = getattr(self.function, "__name__", "")
        stem = name if name.isidentifier() else "feature"
        return list(self.labels or (f"{stem}[{index}]" for index in range(self.width)))

    def learn(self, X: ndarray, weights: ndarray | None = None) -> "UserFunction":
        with np.errstate(all="ignore"):
            first, labels = self._call(X[:1].copy())
            learnt = UserFunction(self.function, first.shape[1], labels, rounding_of(first.dtype))
            learnt.require_room(X.shape[1])
            # A function of the whole block, such as X − mean(X), differs when the rows are split.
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

    def expand(self, X: AnyArray) -> AnyArray:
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
        terms = np.reshape(np.asarray(result), (len(X), -1))
        return as_columns("features(X)", terms), column_names(result)


@dataclass(frozen=True, eq=False)
class BesideIndicators(FeatureMap):
    """The terms of `map` on the numeric inputs, then the indicators, whose powers add nothing."""

    map: FeatureMap
    is_indicator: ndarray

    @property
    def rows_to_learn(self) -> int:  # type: ignore[override]
        return self.map.rows_to_learn

    @property
    def is_centred(self) -> bool:  # type: ignore[override]
        return self.map.is_centred

    def uncentred(self) -> "BesideIndicators":
        return replace(self, map=self.map.uncentred())

    def uncentre(self, theta: ndarray | TwoFloat) -> None:
        self.map.uncentre(theta)

    def require_room(self, inputs: int) -> None:
        self.map.require_room(inputs - self._indicators)

    def count(self, inputs: int) -> int:
        return self.map.count(inputs - self._indicators) + self._indicators

    def names(self, inputs: Sequence[str]) -> list[str]:
        numbers = list(compress(inputs, ~self.is_indicator))
        return [*self.map.names(numbers), *compress(inputs, self.is_indicator)]

    def groups(self, inputs: Sequence[str]) -> list[str]:
        numbers = list(compress(inputs, ~self.is_indicator))
        return [*self.map.groups(numbers), *compress(inputs, self.is_indicator)]

    def learn(self, X: ndarray, weights: ndarray | None = None) -> "BesideIndicators":
        return replace(self, map=self.map.learn(X[:, ~self.is_indicator], weights))

    def expand(self, X: AnyArray) -> AnyArray:
        terms = self.map.expand(X[:, ~self.is_indicator])
        return namespace(X).hstack([terms, X[:, self.is_indicator]])

    def remainder(self, X: ndarray, terms: ndarray) -> ndarray | None:
        lost = self.map.remainder(X[:, ~self.is_indicator], terms[:, : -self._indicators])
        return None if lost is None else np.pad(lost, ((0, 0), (0, self._indicators)))

    def rounding(self, X: ndarray, eps: float) -> tuple[ndarray | float, ndarray | float]:
        rounding, absolute_rounding = self.map.rounding(X[:, ~self.is_indicator], eps)
        if np.ndim(rounding):
            rounding = np.append(rounding, np.full(self._indicators, eps))
        if np.ndim(absolute_rounding):
            absolute_rounding = np.pad(absolute_rounding, (0, self._indicators))
        return rounding, absolute_rounding

    @property
    def _indicators(self) -> int:
        return int(self.is_indicator.sum())
