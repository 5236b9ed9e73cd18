"""Batches that come one after another."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxreg.data.parallel import merge_pairwise
from jaxreg.data.scattered.source import Batch, Merge, Source, Visit, merge_optional, visit_named
from jaxreg.errors import InputError

_JOINED_CELLS = 2**19  # small arrays are joined up to this, since each visit has a fixed cost
_JOINED_BATCHES = 4096
_FORMS = "(X, y), (X, y, weights) or (X, y, weights, offset)"


class _Entry(NamedTuple):
    batch: Batch
    start: int
    name: str


class Stream(Source):
    def __init__(self, batches: Any) -> None:
        if hasattr(batches, "shape"):
            raise InputError(f"y must be an array, unless X is a stream of {_FORMS}")
        if not (callable(batches) or isinstance(batches, Iterable)):
            raise InputError(f"give an iterable of {_FORMS}, or a function that returns one")
        self._batches, self._is_used = batches, False
        self.can_repeat = not isinstance(batches, Iterator)

    def fold(self, visit: Visit, merge: Merge) -> Any:
        if self._is_used:
            self.require_repeat("this takes more than one pass")
        self._is_used = True
        return merge_pairwise(partial(merge_optional, merge), self._results(visit))

    def _results(self, visit: Visit) -> Iterator[Any]:
        waiting: list[_Entry] = []
        rows, form = 0, None
        for entry in self._entries():
            own = _form(entry.batch)
            is_small = own is not None and 4 * len(entry.batch.y) < _enough(own)
            if (
                not is_small
                or own != form
                or rows >= _enough(own)
                or len(waiting) == _JOINED_BATCHES
            ):
                yield _visit_joined(visit, waiting)
                waiting, rows = [], 0
            if not is_small:
                yield visit_named(visit, *entry)
            else:  # copied, since the caller may fill the same arrays again
                copy = Batch(*(each if each is None else each.copy() for each in entry.batch))
                waiting.append(entry._replace(batch=copy))
                rows, form = rows + len(copy.y), own
        yield _visit_joined(visit, waiting)

    def _entries(self) -> Iterator[_Entry]:
        batches, start = self._batches() if callable(self._batches) else self._batches, 0
        if not isinstance(batches, Iterable):
            raise InputError(f"the function must return an iterable of {_FORMS}, not {batches!r}")
        for number, each in enumerate(batches):
            if not isinstance(each, tuple | list) or not 2 <= len(each) <= 4:
                raise InputError(f"batch {number} must be {_FORMS}, not {repr(each)[:60]}")
            try:
                _, rows = np.shape(each[0])[0], len(each[1])
            except (TypeError, IndexError, ValueError):
                raise InputError(
                    f"in batch {number}, X and y must each be an array of rows"
                ) from None
            yield _Entry(Batch(*each), start, f"batch {number}")
            start += rows


def _form(batch: Batch) -> Any:
    """What batches must share to be joined, or None if this one cannot be."""
    given = [each for each in batch if each is not None]
    if any(type(each) is not np.ndarray or each.shape[:1] != (len(batch.y),) for each in given):
        return None
    return [None if each is None else (each.shape[1:], each.dtype) for each in batch]


def _enough(form: Any) -> int:
    width = int(np.prod(form[0][0])) + 1
    return max(_JOINED_CELLS // width, 4 * width)


def _visit_joined(visit: Visit, entries: list[_Entry]) -> Any:
    if not entries:
        return None
    parts = zip(*(each.batch for each in entries), strict=True)
    joined = Batch(*(None if each[0] is None else np.concatenate(each) for each in parts))
    try:
        return visit(joined, entries[0].start)
    except InputError as error:
        for entry in entries:  # to find the one at fault
            visit_named(visit, *entry)
        raise InputError(f"from {entries[0].name} to {entries[-1].name}, {error}") from error
