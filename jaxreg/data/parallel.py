"""Map and reduce over blocks, on the machine's cores."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, TypeVar

import numpy as np

from jaxreg.data.threads import borrowed_cores, limit_blas

Item = TypeVar("Item")
Result = TypeVar("Result")

_TASKS = 32  # enough to keep the workers evenly busy
_BLOCKS_PER_WORKER = 10  # at least; this keeps the workers' scratch a small part of X
_NARROW = 300  # coefficients; a factor of more is worth all of BLAS's threads

# Once glibc has freed a buffer this large, it reuses the blocks' scratch memory instead of
# returning it to the system and faulting it in again for every block.
np.empty(2**21)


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
    with borrowed_cores() as cores:
        if cores == 1:
            return merge_pairwise(merge, map(run, tasks))
        workers = min(cores, len(items) // _BLOCKS_PER_WORKER)
        share = cores // workers
        pool = ThreadPoolExecutor(workers, initializer=limit_blas, initargs=(share,))
        with limit_blas(share), pool:
            return merge_pairwise(merge, pool.map(run, tasks))


def many_passes(blocks: int, coefficients: int) -> AbstractContextManager[Any]:
    """A context for a run of passes over this many blocks, with small products between them.

    After any product that they share, BLAS's own threads spin for long enough to slow the next
    few passes by half. So they stay idle throughout.
    """
    is_worthwhile = blocks >= 2 * _BLOCKS_PER_WORKER and coefficients <= _NARROW
    return borrowed_cores() if is_worthwhile else nullcontext()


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
