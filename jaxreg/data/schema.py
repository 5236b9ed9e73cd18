"""What a fit learns about the columns of X, so that new rows get the same treatment.

A row goes through two steps. The `Encoding` turns the user's columns into numeric inputs: it gives
each level of a category an indicator, and fills gaps. A feature map, if there is one, then expands
the inputs into terms, each of which gets a coefficient. The `Schema` holds both.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS, RowNumbers, refuse_bad_values
from jaxreg.data.encoding import ColumnEncoding, Encoding, Missing
from jaxreg.data.feature_maps import BesideIndicators, UserFunction
from jaxreg.data.frames import Column, Label, RawColumns, read_inputs
from jaxreg.data.matrices import LazyMatrix, Matrix, blocks_of, join_pieces
from jaxreg.errors import InputError, listed
from jaxreg.linalg.extended import TwoFloat, exact_sum
from jaxreg.model.features import FeatureMap, centre_if_needed
from jaxreg.text import MOST_LEVELS, disguised, is_free_text

_PLURALS = {
    "number": "numbers",
    "date": "dates",
    "duration": "durations",
    "text": "text",
    "category": "categories",
}

_FEW_LEVELS = 8
_FIRST_LOOK = 61  # every so many rows, which mostly shows all of a factor's levels


@dataclass(frozen=True)
class Schema:
    """The names, encoding and feature map of a fit's columns, and how precise its terms are."""

    n_inputs: int  # the number of columns after encoding, and before the feature map
    columns: tuple[str, ...] | None  # a dataframe's names
    # The rounding errors of the terms, which decide when a column depends on the others.
    rounding: ndarray | float  # relative to their size
    absolute_rounding: ndarray | float = 0.0
    features: FeatureMap | None = None
    encoding: Encoding | None = None  # None if the columns are used as they are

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
    def n_terms(self) -> int:
        """The number of terms."""
        return self.n_inputs if self.features is None else self.features.count(self.n_inputs)

    @property
    def needs_remainder(self) -> bool:
        """Whether the terms are known more finely than float64 holds them."""
        if self.features is None:
            return False
        return bool(np.all(self.rounding + self.absolute_rounding < EPS / 2))

    @property
    def input_names(self) -> list[str]:
        if self.encoding:
            return self.encoding.names
        return list(self.columns or (f"x{column}" for column in range(self.n_inputs)))

    @property
    def names(self) -> list[str]:
        return self.input_names if self.features is None else self.features.names(self.input_names)

    @property
    def groups(self) -> list[str]:
        """For each term, the name of the column that it comes from, or the names of several."""
        columns = self.input_names
        if self.encoding:
            columns = [each.name for each in self.encoding.inputs for _ in each.names]
        return columns if self.features is None else self.features.groups(columns)

    def beside_indicators(self, features: FeatureMap) -> FeatureMap:
        """Return the map so that it skips any indicators, unless it is the user's own function."""
        if isinstance(features, UserFunction | BesideIndicators) or not self.encoding:
            return features
        is_indicator = self.encoding.is_indicator
        return BesideIndicators(features, is_indicator) if is_indicator.any() else features

    def with_features(
        self, features: FeatureMap, X: ndarray, weights: ndarray | None, may_centre: bool = False
    ) -> "Schema":
        """Return this schema with a feature map, learnt from some checked and encoded rows.

        With `may_centre`, a polynomial of inputs far from zero is centred.
        """
        X = X.astype(np.float64)
        eps = np.broadcast_to(self.rounding, self.n_inputs)
        features = features.learn(X, weights)
        if may_centre and isinstance(features, BesideIndicators):
            is_number = ~features.is_indicator
            centred = centre_if_needed(features.map, X[:, is_number], eps[is_number])
            features = replace(features, map=centred)
        elif may_centre:
            features = centre_if_needed(features, X, eps)
        rounding, absolute_rounding = features.rounding(X, float(eps.max(initial=0)))
        return replace(
            self, features=features, rounding=rounding, absolute_rounding=absolute_rounding
        )

    @property
    def is_centred(self) -> bool:
        """Whether the terms are powers about another origin than the user's."""
        return self.features is not None and self.features.is_centred

    def uncentred(self) -> "Schema":
        """Return the schema of the terms that the user asked for, without any centring."""
        if self.features is None or not self.is_centred:
            return self
        return replace(self, features=self.features.uncentred(), rounding=EPS)

    def match(self, X: Any) -> Matrix:
        """Read new rows, put their columns in the fit's order, and encode them as the fit did."""
        if isinstance(X, LazyMatrix):
            return X
        encoding = self.encoding
        raw = read_inputs(X, encoding.categorical if encoding else (), self.columns, self.missing)
        given = raw.values.shape[1]
        wanted = len(encoding.inputs) if encoding else self.n_inputs
        if given != wanted:
            raise InputError(
                f"X has {given} column(s), but the fit has {wanted}. "
                "A 1-D X is one feature; write a single row as [[x0, x1, …]]"
            )
        require_kinds(raw, encoding)
        return self.encode(raw)

    def encode(self, raw: RawColumns) -> Matrix:
        return self.encoding.apply(raw) if self.encoding else raw.values

    def expand(self, X: ndarray, numbers: RowNumbers) -> ndarray:
        """Return the terms of some encoded rows. `numbers` are their row numbers, for errors."""
        if self.features is None:
            return X
        if not len(X):
            return np.empty((0, self.n_terms))
        X = X.astype(np.float64)  # a copy, which a user's function is free to change
        if not np.isfinite(X).all():  # the map might hide it
            self._refuse_bad_inputs(X, numbers)
        with np.errstate(all="ignore"):
            return self.features.expand(X)

    def remainder(self, X: ndarray, terms: ndarray) -> ndarray | None:
        """Return the exact terms of X less the rounded `terms`, if the map can compute that."""
        if self.features is None or not len(X):
            return None
        return self.features.remainder(X.astype(np.float64), terms)

    def shifted(self, X: ndarray, numbers: RowNumbers, shift: ndarray) -> TwoFloat:
        """Return the terms of X less `shift`, in extended precision. They must be finite."""
        terms = self.expand(X, numbers).astype(np.float64, copy=False)
        if not np.isfinite(terms).all():
            self.refuse_bad_values(X, numbers)
        exact = exact_sum(terms, -shift)
        remainder = self.remainder(X, terms)
        return exact if remainder is None else exact + remainder

    def refuse_bad_values(self, X: ndarray, numbers: RowNumbers) -> None:
        self._refuse_bad_inputs(X, numbers)
        if self.features is not None:
            refuse_bad_values("features(X)", self.expand(X, numbers), numbers, lambda: self.names)

    def _refuse_bad_inputs(self, X: ndarray, numbers: RowNumbers) -> None:
        refuse_bad_values("X", X, numbers, (lambda: self.input_names) if self.columns else None)


def learn_encoding(
    raw: RawColumns, weights: ndarray | None, missing: Missing, intercept: bool
) -> Encoding | None:
    """Learn levels and means from the rows of positive weight. Return None if none is needed."""
    if not raw.non_numeric and missing == "raise":
        return None
    inputs = [ColumnEncoding(name) for name in names_of(raw)]
    has_reference = intercept  # without an intercept, the first category keeps all its levels
    for at, column in raw.non_numeric.items():
        name = inputs[at].name
        if column.kind in ("date", "duration"):
            inputs[at] = ColumnEncoding(name, column.kind)  # type: ignore[arg-type]
        else:
            levels = _levels(name, column, weights)
            inputs[at] = ColumnEncoding(name, "category", levels, has_reference)
            has_reference = True
    if missing == "mean":
        sums, totals = column_sums(raw.values, weights)
        for at, mean in enumerate((sums / np.where(totals > 0, totals, np.nan)).tolist()):
            if np.isnan(mean):
                raise InputError(f"column {inputs[at].name!r} has no values to take a mean of")
            if not inputs[at].levels:
                inputs[at] = replace(inputs[at], fill=mean)
    return Encoding(tuple(inputs), missing)


def require_kinds(raw: RawColumns, encoding: Encoding | None) -> None:
    """Refuse a column that is not of the kind that the fit had, unless it is empty."""
    inputs = encoding.inputs if encoding else ()
    for at in {*raw.non_numeric, *(at for at, each in enumerate(inputs) if each.kind != "number")}:
        column = raw.non_numeric.get(at)
        wanted = inputs[at].kind if inputs else "number"
        found = column.kind if column else "number"
        if found != wanted and (column or not _is_empty(raw.values, at)):
            sample = f", such as {column.labels[0]!r}"[:60] if column and column.labels else ""
            raise InputError(
                f"column {names_of(raw)[at]!r} holds {_PLURALS[found]}{sample}, "
                f"but the fit had {_PLURALS[wanted]} there"
            )


def require_categories(name: str, levels: Sequence[Any], rows: int | None) -> None:
    """Refuse too many levels, and text that looks like numbers, dates or free text.

    `rows` is the number of rows for a column of plain text, and None for a declared category.
    """
    if rows is not None:
        texts = [level for level in levels if level is not None]
        remedy = "name it in categorical="
        if (found := disguised(texts)) and not all(text.isdecimal() for text in texts):
            raise InputError(
                f"column {name!r} is text that looks like {found.kind}, such as "
                f"{listed(found.samples)}; convert it, or {remedy}"
            )
        if is_free_text(len(texts), rows):
            raise InputError(
                f"column {name!r} holds {len(texts):,} different texts in {rows:,} rows, as "
                f"row labels or free text do; leave it out, or {remedy}"
            )
    if len(levels) > MOST_LEVELS:
        raise InputError(
            f"column {name!r} has {len(levels):,} levels, and the limit is {MOST_LEVELS:,}; "
            "group the rare ones, or leave it out"
        )


def names_of(raw: RawColumns) -> tuple[str, ...]:
    return raw.names or tuple(f"x{at}" for at in range(raw.values.shape[1]))


def column_sums(values: Matrix, weights: ndarray | None) -> ndarray:
    """Return two rows: the weighted sum of each column's finite values, and their total weight."""
    both = np.zeros((2, values.shape[1]))
    sums, totals = both
    for part, block in blocks_of(values):
        share = np.ones(len(block)) if weights is None else weights[part].astype(np.float64)
        is_known = np.isfinite(block) & (share > 0)[:, None]
        sums += share @ np.where(is_known, block, 0)
        totals += share @ is_known
    return both


def _is_empty(values: Matrix, at: int) -> bool:
    return all(np.isnan(block[:, at]).all() for _, block in blocks_of(values))


def _levels(name: str, column: Column, weights: ndarray | None) -> tuple[Label, ...]:
    """Return the labels that occur in the rows of positive weight, in order."""
    codes = join_pieces(column.pieces)
    codes = codes if weights is None else codes[weights > 0]
    is_seen = np.zeros(len(column.labels), bool)
    is_seen[codes[::_FIRST_LOOK]] = True
    (unseen,) = np.nonzero(~is_seen)
    if len(unseen) > _FEW_LEVELS:
        is_seen[codes] = True
    else:  # a search is far quicker than that; a code may count from the end
        is_seen[unseen] = [at in codes or at - len(is_seen) in codes for at in unseen.tolist()]
    levels = tuple(dict.fromkeys(compress(column.labels, is_seen)))
    require_categories(name, levels, len(codes) if column.kind == "text" else None)
    return levels
