"""`functools.cached_property` without a lock.

In Python 3.11 all the instances of a class share that lock. Fits in different threads would queue
on it, and a process that forked meanwhile would wait for ever.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        def __init__(self, function: Callable[[Any], Any]) -> None:
            self._function = function
            self.__doc__ = function.__doc__

        def __get__(self, instance: object, owner: type | None = None) -> Any:
            if instance is None:
                return self
            value = vars(instance)[self._function.__name__] = self._function(instance)
            return value


__all__ = ["cached_property"]
