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
    """A new file, which takes the place of `path` once it has been written in full.

    What is not a regular file, such as a pipe or /dev/stdout, is written to as it is.
    """
    try:
        with _open_stream(Path(path)) or _draft_of(Path(path).resolve()) as file:
            yield file
    except OSError as error:
        if error.errno:  # a failed write names no file, and the draft's name would only puzzle
            error.filename = os.fspath(path)
            del error.filename2
        raise


def _open_stream(path: Path) -> BinaryIO | None:
    """The pipe, the device or the file that is open already, if `path` leads to one."""
    link = path.absolute()
    for _ in range(_MOST_LINKS):
        folder = link.parent.resolve()
        if folder == Path("/dev/fd").resolve() and link.name.isdecimal():
            sys.stdout.flush()
            return open(int(link.name), "wb", closefd=False)  # which goes on where it stands
        if folder.name == "fd" and folder.is_relative_to("/proc"):
            return open(path, "ab")
        if not link.is_symlink():
            break
        link = folder / link.readlink()
    return open(path, "wb") if path.exists() and not path.is_file() else None


@contextmanager
def _draft_of(target: Path) -> Iterator[BinaryIO]:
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
    """By default these signals end the process at once, which would leave the draft behind."""

    def stop(number: int, _: object) -> None:
        raise Terminated(128 + number)

    is_allowed = threading.current_thread() is threading.main_thread()
    known = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [each for each in known if is_allowed and signal.getsignal(each) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
