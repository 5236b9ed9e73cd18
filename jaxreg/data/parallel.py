"""Map and reduce over blocks, on the machine's cores."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, Literal, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

_TASKS = 32  # enough to keep the workers evenly busy
_BLOCKS_PER_WORKER = 10  # at least; this keeps the workers' scratch a small part of X

# Once glibc has freed a buffer this large, it reuses the blocks' scratch memory instead of
# returning it to the system and faulting it in again for every block.
np.empty(2**21)

# BLAS's thread limit is process-wide, so only one thread at a time may change it.
_blas_limit = threading.RLock()
_borrowed: list[int] = []


def map_reduce(
    function: Callable[[Item], Result],
    merge: Callable[..., Any],
    items: Sequence[Item],
) -> Result:
    """Merge function(item) over the items, in a tree that does not depend on the core count."""
    if len(items) == 1:
        return function(items[0])

    size = -(-len(items) // _TASKS)

    def run(start: int) -> Result:
        return merge_pairwise(merge, map(function, items[start : start + size]))

    tasks = range(0, len(items), size)
    if len(items) < 2 * _BLOCKS_PER_WORKER:
        return merge_pairwise(merge, map(run, tasks))

    # BLAS shares one narrow product between cores badly, so each core gets its own blocks.
    with _borrowed_cores() as cores:
        workers = min(cores, len(items) // _BLOCKS_PER_WORKER)
        with _blas().limit(limits=cores // workers), ThreadPoolExecutor(workers) as pool:
            return merge_pairwise(merge, pool.map(run, tasks))


def many_passes(blocks: int) -> AbstractContextManager[Any]:
    """A context for a run of passes over this many blocks, with small products between them.

    After any product that they share, BLAS's own threads spin for long enough to slow the next
    few passes by half. So they stay idle throughout.
    """
    return _borrowed_cores() if blocks >= 2 * _BLOCKS_PER_WORKER else nullcontext()


@contextmanager
def _borrowed_cores() -> Iterator[int]:
    """Limit BLAS to one thread, and give the number that it had."""
    with _blas_limit:
        counts = (lib["num_threads"] for lib in _blas().info())
        _borrowed.append(_borrowed[0] if _borrowed else max(counts, default=os.cpu_count() or 1))
        try:
            with _blas().limit(limits=1):
                yield _borrowed[0]
        finally:
            _borrowed.pop()


def merge_pairwise(merge: Callable[[Result, Result], Result], results: Iterable[Result]) -> Result:
    """Merge equals with equals, so that rounding grows with the logarithm of the count."""
    stack: list[Result] = []
    for count, result in enumerate(results, start=1):
        stack.append(result)
        while count % 2 == 0:
            stack[-2:] = [merge(*stack[-2:])]
            count //= 2
    while len(stack) > 1:
        stack[-2:] = [merge(*stack[-2:])]
    return stack[0]


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b, while other threads run. `@` holds the GIL for a small result; `dot` copies views."""
    return np.dot(a, b) if a.flags.forc and b.flags.forc else a @ b


def cross_products(Z: np.ndarray) -> np.ndarray:
    """ZᵀZ. BLAS's symmetric product takes up to four times as long on a few long columns."""
    if Z.shape[1] > 7 or len(Z) < 4096 or not Z.flags.f_contiguous:
        return product(Z.T, Z)
    result = np.empty((Z.shape[1],) * 2)
    for at, column in enumerate(Z.T):
        result[at, at:] = result[at:, at] = np.dot(Z.T[at:], column)
    return result


def quick_order(X: np.ndarray) -> Literal["C", "F"]:
    """The order to copy X in: its own, but NumPy is up to ten times slower on short rows."""
    return "F" if X.strides[0] < X.strides[1] or X.shape[1] < 16 else "C"
