"""What some batches show of the columns. Layouts merge, so a level may first appear anywhere."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.core.features import FeatureMap
from jaxreg.data.encoding import ColumnEncoding, Encoding, require_categories
from jaxreg.data.labels import Order, argsort_classes, distinct, require_few_classes
from jaxreg.data.terms import Schema
from jaxreg.errors import InputError, listed


@dataclass(frozen=True, eq=False)
class BatchSchema:
    columns: tuple[str, ...] | None
    rounding: ndarray  # of each column
    encoding: Encoding
    orders: tuple[
        Any, ...
    ]  # each categorical column's labels in order, or () if batches differ; None for text
    corners: ndarray | None  # under a feature map, the least and the greatest of each number
    targets: int
    target_names: tuple[str, ...] | None
    has_offset: bool
    classes: ndarray | None
    class_order: Order = None  # if all the batches declare the same

    def merge(self, other: "BatchSchema") -> "BatchSchema":
        for what, own, others in zip(_FACTS, self._facts(), other._facts(), strict=True):
            if own != others:
                raise InputError(
                    f"the batches differ in {what}: {repr(own)[:200]} and {repr(others)[:200]}"
                )
        if len({self.target_names, other.target_names} - {None}) > 1:
            raise InputError(f"the targets differ: {self.target_names} and {other.target_names}")
        pairs = zip(self.orders, other.orders, strict=True)
        orders = tuple(None if None in (a, b) else a if a == b else () for a, b in pairs)
        inputs = map(_with_levels, self.encoding.inputs, other.encoding.inputs, orders)
        corners, classes = self.corners, self.classes
        if corners is not None and other.corners is not None:
            corners = np.array(
                [np.minimum(corners[0], other.corners[0]), np.maximum(corners[1], other.corners[1])]
            )
        if classes is not None and other.classes is not None:
            is_alike = (classes.dtype.kind in "biuf") == (other.classes.dtype.kind in "biuf")
            both = [each if is_alike else each.astype(object) for each in (classes, other.classes)]
            require_few_classes(classes := distinct(np.concatenate(both)))
        return replace(
            self,
            rounding=np.maximum(self.rounding, other.rounding),
            encoding=replace(self.encoding, inputs=tuple(inputs)),
            orders=orders,
            corners=corners,
            classes=classes,
            class_order=self.class_order if self.class_order == other.class_order else None,
        )

    def settled(self, intercept: bool, rows: int) -> "BatchSchema":
        """As a fit on all the rows at once would have it."""
        inputs = list(self.encoding.inputs)
        for at in self.encoding.categorical:
            is_text = self.orders[at] is None
            require_categories(inputs[at].name, inputs[at].levels, rows if is_text else None)
            inputs[at], intercept = replace(inputs[at], has_reference=intercept), True
        return replace(self, encoding=replace(self.encoding, inputs=tuple(inputs)))

    @property
    def ordered_classes(self) -> ndarray | None:
        """`classes`, which is kept sorted, in the order that the fit gives them."""
        if self.classes is None:
            return None
        return self.classes[argsort_classes(self.classes, self.class_order)]

    def terms(self, features: FeatureMap | None) -> Schema:
        encoding, rounding = self.encoding, self.rounding.repeat(self.encoding.widths)
        is_plain = encoding.missing == "raise" and all(e.kind == "number" for e in encoding.inputs)
        terms = Schema(
            len(rounding), self.columns, rounding, encoding=None if is_plain else encoding
        )
        if features is None:
            return terms
        corners = np.zeros((2, terms.inputs))
        corners[:, ~encoding.is_indicator] = self.corners
        return terms.with_features(terms.beside_indicators(features), corners, None)

    def indicators(self, count: int) -> ndarray:
        """Which of so many terms are indicators. A feature map puts them last."""
        flags = self.encoding.is_indicator
        return flags if self.corners is None else np.arange(count) >= count - flags.sum()

    def _facts(self) -> list[Any]:
        kinds = listed([each.kind for each in self.encoding.inputs], str, most=10**6)
        return [len(self.rounding), self.columns, kinds, self.targets, self.has_offset]


_FACTS = (
    "the number of columns",
    "the columns' names",
    "the columns' kinds (name a column of text with gaps in categorical=)",
    "the number of targets",
    "whether they have an offset",
)


def _with_levels(
    own: ColumnEncoding, other: ColumnEncoding, order: tuple[Any, ...] | None
) -> ColumnEncoding:
    if own.levels == other.levels:
        return own
    levels = {*own.levels, *other.levels}
    ordered = [each for each in order or () if each in levels] or sorted(
        levels, key=lambda level: (level is None, isinstance(level, str), level)
    )
    require_categories(own.name, ordered, None)
    return replace(own, levels=tuple(dict.fromkeys(ordered)))
