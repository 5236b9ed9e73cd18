"""Sharing the machine's cores between a pass's own threads and those of BLAS."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

# Where BLAS cannot be asked, as on a Mac, these are how the user limits its threads.
_LIMIT_VARIABLES = "VECLIB_MAXIMUM_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"

# BLAS's limit may be process-wide, so only the thread that holds this lock changes it.
_lock = threading.RLock()
_loans: list[tuple[int, Any]] = []  # the cores and the way to restore the limit, outermost first


@contextmanager
def borrowed_cores() -> Iterator[int]:
    """Limit BLAS to one thread, and give the number of cores that this frees.

    While another thread has borrowed them, this gives 1 at once and changes nothing.
    """
    lock, loans = _lock, _loans  # a fork replaces them
    if not lock.acquire(blocking=False):
        yield 1
        return
    try:
        cores = loans[0][0] if loans else _allowed_threads()
        with limit_blas(1) as limit:
            loans.append((cores, limit))
            try:
                yield cores
            finally:
                loans.pop()
    finally:
        lock.release()


def limit_blas(threads: int) -> Any:
    """Set BLAS's limit, and return a context that restores it.

    For MKL and OpenMP builds of OpenBLAS, the limit holds only in the thread that sets it.
    """
    return _blas().limit(limits=threads)


def _allowed_threads() -> int:
    if counts := [library["num_threads"] for library in _blas().info()]:
        return max(counts)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    settings = [os.environ.get(name, "").split(",")[0].strip() for name in _LIMIT_VARIABLES]
    limits = [int(each) for each in settings if each.isdecimal() and int(each)]
    return min([cores or 1, *limits])


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _reset_after_fork() -> None:
    """The thread that borrowed the cores does not exist in the child, and cannot give them back."""
    global _lock, _loans
    if _loans:
        _loans[0][1].restore_original_limits()
    _lock, _loans = threading.RLock(), []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
