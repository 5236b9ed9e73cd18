"""A progress bar on standard error for fits that last, in a terminal or a notebook."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

QUIET_SECONDS = 1  # before a bar shows


@dataclass
class _Progress:
    start: float
    passes: int = 0
    note: str = ""
    bar: Any = None


class _Current(threading.local):
    progress: _Progress | None = None
    is_hidden = False


_current = _Current()


def is_watched() -> bool:
    return "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()


def shows_progress(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Show what this thread reports during a call, once a second has passed."""

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if _current.progress is not None or not is_watched():
            return function(*arguments, **keywords)
        _current.progress = progress = _Progress(time.monotonic())
        try:
            return function(*arguments, **keywords)
        finally:
            _current.progress = None
            if progress.bar is not None:
                progress.bar.close()

    return call


@contextmanager
def hiding_progress() -> Iterator[None]:
    """Take the bar away while the caller shows one of its own."""
    if _current.progress is not None and _current.progress.bar is not None:
        _current.progress.bar.clear()
    was_hidden, _current.is_hidden = _current.is_hidden, True
    try:
        yield
    finally:
        _current.is_hidden = was_hidden


def report(passes: int = 0, note: str | None = None) -> None:
    """Count passes over rows, or change the note. With neither, only the clock moves on."""
    progress = _current.progress
    if progress is None:
        return
    progress.passes += passes
    progress.note = progress.note if note is None else note
    if _current.is_hidden or time.monotonic() - progress.start < QUIET_SECONDS:
        return
    if progress.bar is None:
        from tqdm import tqdm  # a quick fit never pays for this import

        progress.bar = tqdm(
            bar_format="fitting: {n} passes [{elapsed}{postfix}]",
            initial=progress.passes,
            postfix=progress.note,
            miniters=0,
            leave=False,
        )
    progress.bar.set_postfix_str(progress.note, refresh=False)
    progress.bar.update(progress.passes - progress.bar.n)
