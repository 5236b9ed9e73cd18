"""From the user's columns to the model's terms: their names, their map and their rounding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.core.centred import centre_if_needed
from jaxreg.core.features import FeatureMap
from jaxreg.core.twofloat import TwoFloat, exact_sum
from jaxreg.data.arrays import EPS, refuse_bad_values
from jaxreg.data.encoding import Encoding, Missing, learn_encoding, require_kinds
from jaxreg.data.frames import RawColumns, read_inputs
from jaxreg.data.maps import BesideIndicators, UserFunction
from jaxreg.data.matrices import LazyMatrix, Matrix
from jaxreg.errors import InputError


@dataclass(frozen=True)
class Schema:
    """What a fit remembers about its columns, so that new rows get the same treatment."""

    inputs: int  # once the columns are encoded
    columns: tuple[str, ...] | None  # a dataframe's names
    rounding: ndarray | float  # of the terms, relative to their size
    blur: ndarray | float = 0.0  # and absolute
    features: FeatureMap | None = None
    encoding: Encoding | None = None

    @staticmethod
    def learn(
        raw: RawColumns, weights: ndarray | None, missing: Missing, intercept: bool
    ) -> "Schema":
        encoding = learn_encoding(raw, weights, missing, intercept)
        if encoding is None:
            return Schema(raw.values.shape[1], raw.names, raw.rounding)
        rounding = np.broadcast_to(raw.rounding, len(encoding.inputs)).repeat(encoding.widths)
        return Schema(len(rounding), raw.names, rounding, encoding=encoding)

    @property
    def missing(self) -> Missing:
        return self.encoding.missing if self.encoding else "raise"

    @property
    def count(self) -> int:
        return self.inputs if self.features is None else self.features.count(self.inputs)

    @property
    def needs_remainder(self) -> bool:
        """Whether the terms are known more finely than float64 holds them."""
        return self.features is not None and bool(np.all(self.rounding + self.blur < EPS / 2))

    @property
    def input_names(self) -> list[str]:
        if self.encoding:
            return self.encoding.names
        return list(self.columns or (f"x{column}" for column in range(self.inputs)))

    @property
    def names(self) -> list[str]:
        return self.input_names if self.features is None else self.features.names(self.input_names)

    def beside_indicators(self, features: FeatureMap) -> FeatureMap:
        """The map, kept off any indicators unless it is the user's own function."""
        if isinstance(features, UserFunction | BesideIndicators) or not self.encoding:
            return features
        is_indicator = self.encoding.is_indicator
        return BesideIndicators(features, is_indicator) if is_indicator.any() else features

    def with_features(
        self, features: FeatureMap, X: ndarray, weights: ndarray | None, may_centre: bool = False
    ) -> "Schema":
        """These inputs under a feature map, learnt from some checked training rows."""
        X, eps = X.astype(np.float64), np.broadcast_to(self.rounding, self.inputs)
        features = features.learn(X, weights)
        if may_centre and isinstance(features, BesideIndicators):
            is_number = ~features.is_indicator
            features = replace(
                features, map=centre_if_needed(features.map, X[:, is_number], eps[is_number])
            )
        elif may_centre:
            features = centre_if_needed(features, X, eps)
        rounding, blur = features.rounding(X, float(eps.max(initial=0)))
        return replace(self, features=features, rounding=rounding, blur=blur)

    @property
    def is_centred(self) -> bool:
        """Whether the terms are powers about another origin than the user's."""
        return self.features is not None and self.features.is_centred

    def uncentred(self) -> "Schema":
        """The terms that the user asked for, and that the coefficients go with."""
        if self.features is None or not self.is_centred:
            return self
        return replace(self, features=self.features.uncentred(), rounding=EPS)

    def match(self, X: Any) -> Matrix:
        """New rows, with their columns in the order of the fit and encoded as it had them."""
        if isinstance(X, LazyMatrix):
            return X
        encoding = self.encoding
        raw = read_inputs(X, encoding.categorical if encoding else (), self.columns, self.missing)
        given, wanted = raw.values.shape[1], len(encoding.inputs) if encoding else self.inputs
        if given != wanted:
            raise InputError(
                f"X has {given} column(s), but the fit has {wanted}. "
                "A 1-D X is one feature; write a single row as [[x0, x1, …]]"
            )
        require_kinds(raw, encoding)
        return self.encode(raw)

    def encode(self, raw: RawColumns) -> Matrix:
        return self.encoding.apply(raw) if self.encoding else raw.values

    def expand(self, X: ndarray, numbers: Sequence[int]) -> ndarray:
        """The terms of some rows. `numbers` gives each row's place in the input."""
        if self.features is None:
            return X
        if not len(X):
            return np.empty((0, self.count))
        X = X.astype(np.float64)  # a copy, which a user's function is free to change
        if not np.isfinite(X).all():  # the map might hide it
            self._refuse_bad_inputs(X, numbers)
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
        self._refuse_bad_inputs(X, numbers)
        if self.features is not None:
            refuse_bad_values("features(X)", self.expand(X, numbers), numbers, lambda: self.names)

    def _refuse_bad_inputs(self, X: ndarray, numbers: Sequence[int]) -> None:
        refuse_bad_values("X", X, numbers, (lambda: self.input_names) if self.columns else None)
