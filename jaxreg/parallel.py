"""Map and reduce over blocks of rows in threads, and share the cores between those and BLAS."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from jaxreg.progress import report

Item = TypeVar("Item")
Result = TypeVar("Result")

# A block is small enough for a cache (0.5 to 2 MB), and where it can be, a small part of X.
_WANTED_BLOCKS = 64
_MIN_BLOCK_CELLS = 2**16
_MAX_BLOCK_CELLS = 2**18

_TASKS = 32  # enough to keep the workers evenly busy
_BLOCKS_PER_WORKER = 10  # at least; this keeps the workers' scratch a small part of X
_FEW_COEFFICIENTS = 300  # with more, factoring the Hessian is worth all of BLAS's threads

# Where BLAS cannot be asked, as on a Mac, these are how the user limits its threads.
_LIMIT_VARIABLES = "VECLIB_MAXIMUM_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"

# BLAS's limit may be process-wide, so only the thread that holds this lock changes it.
_lock = threading.RLock()
_loans: list["_Loan"] = []  # the one that is open, if any

# Once glibc has freed a buffer this large, it reuses the blocks' scratch memory instead of
# returning it to the system and faulting it in again for every block.
np.empty(2**21)


class _Loan:
    """Cores that BLAS has given up, and the threads that use them until the loan ends."""

    def __init__(self) -> None:
        self.cores = _allowed_threads()
        self.blas_limit = limit_blas(1)
        self._pools: dict[tuple[int, int], ThreadPoolExecutor] = {}

    def map(
        self, run: Callable[[int], Result], tasks: range, workers: int, are_short: bool
    ) -> Iterator[Result]:
        """Yield the tasks' results in order.

        Threads that wake together often start on one core. So this thread does not go to sleep, but
        runs the first task, and of short ones its full share.
        """
        own = tasks[::workers] if are_short else tasks[:1]
        size = workers - 1 if are_short else workers
        share = self.cores // workers
        if (size, share) not in self._pools:  # starting threads costs as much as a short pass
            self._pools[size, share] = ThreadPoolExecutor(size, "jaxreg", limit_blas, (share,))
        others = self._pools[size, share].map(run, [task for task in tasks if task not in own])
        for task in tasks:
            yield run(task) if task in own else next(others)

    def end(self) -> None:
        with self.blas_limit:  # which restores the earlier limit
            for pool in self._pools.values():
                pool.shutdown(cancel_futures=True)


def block_ranges(n: int, width: int, least: int = 1) -> list[range]:
    """Divide n rows of this width into cache-sized ranges, of `least` rows or more."""
    cells = min(max(n * width // _WANTED_BLOCKS, _MIN_BLOCK_CELLS), _MAX_BLOCK_CELLS)
    size = max(cells // (width + 1), least, 1)
    return [range(start, min(start + size, n)) for start in range(0, n, size)]


def map_reduce(
    function: Callable[[Item], Result],
    merge: Callable[..., Any],
    items: Sequence[Item],
    is_sparse: bool = False,
) -> Result:
    """Merge function(item) over the items, in a tree that does not depend on the core count.

    Sparse items need little scratch memory and get no help from BLAS, so even two share the cores.
    """
    report(passes=1)
    per_worker = 1 if is_sparse else _BLOCKS_PER_WORKER
    if len(items) == 1:
        return function(items[0])

    size = -(-len(items) // _TASKS)

    def run(start: int) -> Result:
        return merge_pairwise(merge, map(function, items[start : start + size]))

    tasks = range(0, len(items), size)
    if len(items) < 2 * per_worker:
        return merge_pairwise(merge, map(run, tasks))

    # BLAS shares one narrow product between cores badly, so each core gets its own blocks.
    with borrowed_cores() as cores:
        if cores == 1:
            return merge_pairwise(merge, map(run, tasks))
        workers = min(cores, len(items) // per_worker)
        with limit_blas(cores // workers) if cores >= 2 * workers else nullcontext():
            return merge_pairwise(merge, _loans[0].map(run, tasks, workers, is_sparse))


def many_passes(
    blocks: int, coefficients: int, is_sparse: bool = False
) -> AbstractContextManager[Any]:
    """Return a context that keeps BLAS to one thread during many passes over this many blocks.

    After any product that they share, BLAS's own threads spin for long enough to slow the next
    few passes by half. So the small products between the passes do without them.
    """
    is_worthwhile = blocks >= 2 * _BLOCKS_PER_WORKER and coefficients <= _FEW_COEFFICIENTS
    return borrowed_cores() if is_worthwhile or is_sparse else nullcontext()


def merge_pairwise(merge: Callable[[Result, Result], Result], results: Iterable[Result]) -> Result:
    """Merge the results in a balanced tree, so that rounding grows with the log of their count."""
    stack: list[Result] = []
    for count, result in enumerate(results, start=1):
        report()
        stack.append(result)
        while count % 2 == 0:
            stack[-2:] = [merge(*stack[-2:])]
            count //= 2
    while len(stack) > 1:
        stack[-2:] = [merge(*stack[-2:])]
    return stack[0]


@contextmanager
def borrowed_cores() -> Iterator[int]:
    """Limit BLAS to one thread, and yield the number of cores that this frees.

    While another thread has borrowed them, this yields 1 at once and changes nothing.
    """
    lock, loans = _lock, _loans  # a fork replaces them
    if not lock.acquire(blocking=False):
        yield 1
        return
    try:
        if loans:
            yield loans[0].cores
            return
        loans.append(_Loan())
        try:
            yield loans[0].cores
        finally:
            loans.pop().end()
    finally:
        lock.release()


def limit_blas(threads: int) -> Any:
    """Set BLAS's limit, and return a context that restores it.

    For MKL and OpenMP builds of OpenBLAS, the limit holds only in the thread that sets it.
    """
    return _blas().limit(limits=threads)


def _allowed_threads() -> int:
    """Return the number of threads that BLAS may use now, which respects the user's limit."""
    if counts := [library["num_threads"] for library in _blas().info()]:
        return max(counts)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    settings = [os.environ.get(name, "").split(",")[0].strip() for name in _LIMIT_VARIABLES]
    limits = [int(each) for each in settings if each.isdecimal() and int(each)]
    return min([cores or 1, *limits])


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _reset_after_fork() -> None:
    """Give back borrowed cores in a forked child, where the thread that took them is gone."""
    global _lock, _loans
    if _loans:
        _loans[0].blas_limit.restore_original_limits()
    _lock = threading.RLock()
    _loans = []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
