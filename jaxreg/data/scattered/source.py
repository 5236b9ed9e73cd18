"""What the three kinds of source share: a fold over their batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxreg.errors import InputError

Merge = Callable[[Any, Any], Any]


class Batch(NamedTuple):
    X: Any
    y: Any
    weights: Any = None
    offset: Any = None


# Takes a batch and its first row's number, which is the same on every pass. None means no rows.
Visit = Callable[[Batch, int], Any]


class Source(ABC):
    can_repeat = True

    @abstractmethod
    def fold(self, visit: Visit, merge: Merge) -> Any:
        """One pass: `visit` of every batch, merged. Both results may be None."""

    def require_repeat(self, what: str) -> None:
        if not self.can_repeat:
            raise InputError(
                f"{what}, and these rows can be read only once; give a list of batches, or a "
                "function that yields them afresh"
            )


def visit_named(visit: Visit, batch: Batch, start: int, name: str) -> Any:
    try:
        return visit(batch, start)
    except InputError as error:
        raise InputError(f"in {name}, {error}") from error


def merge_optional(merge: Merge, a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else merge(a, b)
