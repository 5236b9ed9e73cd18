"""Writing a file so that a failure, Ctrl-C or a signal to stop leaves the earlier one whole."""

import os
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_MOST_LINKS = 40  # as Linux allows


class Terminated(SystemExit):
    """A signal asked the process to stop while a file was being written."""


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once it has been written in full.

    Anything other than a regular file, such as a pipe or /dev/stdout, is written to directly.
    """
    try:
        stream = _open_stream(Path(path))
        with _draft_of(Path(path).resolve()) if stream is None else stream as file:
            yield file
    except OSError as error:
        if error.errno:  # name the user's path, in place of the temporary file or of none
            error.filename = os.fspath(path)
            del error.filename2
        raise


def _open_stream(path: Path) -> BinaryIO | None:
    """Open `path` if it leads to a pipe, a device or a file descriptor. Otherwise return None."""
    link = path.absolute()
    for _ in range(_MOST_LINKS):
        folder = link.parent.resolve()
        if folder == Path("/dev/fd").resolve() and link.name.isdecimal():
            sys.stdout.flush()
            return open(int(link.name), "wb", closefd=False)  # keeps the descriptor's position
        if folder.name == "fd" and folder.is_relative_to("/proc"):
            return open(path, "ab")
        if not link.is_symlink():
            break
        link = folder / link.readlink()
    return open(path, "wb") if path.exists() and not path.is_file() else None


@contextmanager
def _draft_of(target: Path) -> Iterator[BinaryIO]:
    """Open a temporary file beside `target`. Rename it on success, and remove it on failure."""
    draft = target.with_name(f".jaxreg-{secrets.token_hex(8)}.tmp")
    with _signals_as_exceptions():
        try:
            with open(draft, "xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def _signals_as_exceptions() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise `Terminated`, so that a temporary file can be removed."""

    def stop(number: int, _: object) -> None:
        raise Terminated(128 + number)

    is_allowed = threading.current_thread() is threading.main_thread()  # to set a handler
    known = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [each for each in known if is_allowed and signal.getsignal(each) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
