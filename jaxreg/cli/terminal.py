"""What the command shows in a terminal: messages, errors and progress bars."""

import errno
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from jaxreg.atomic import Terminated
from jaxreg.errors import ConvergenceError, InputError
from jaxreg.progress import hiding_progress
from jaxreg.text import printable

_PROGRESS_BYTES = 2**25  # a smaller file is read before a bar could be seen
_DISK_FULL = errno.ENOSPC, errno.EFBIG, errno.EDQUOT

# The library's messages suggest Python keywords. These are the options that match them.
_AS_OPTIONS = {
    r"penalty=(jaxreg\.)?L2\(\w[\w.]*\)": "--penalty l2",
    r"(?<![\w'])scale='zscore'": "--scale zscore",
    r"Use Softmax\(\)": "Use --loss softmax",
    r"use Binomial\(\)": "use --loss binomial",
    r"trials as weights": "trials as --weights",
    r'cov="quasi"': "--cov quasi",
    r"(?<![\w'])cv=": "--folds ",
    r"leave out cov and clusters": "leave out --cov",
    r'with missing="drop"': "with --missing drop",
    r"\binit=fit\b": "more --steps",
}


def say(text: str, to_stderr: bool = False) -> None:
    """Print plain text, with control characters escaped, since it may quote the user's file."""
    stream = sys.stderr if to_stderr else sys.stdout
    shown = "\n".join(map(printable, text.split("\n")))
    encoding = stream.encoding or "utf-8"
    print(shown.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def keywords_as_options(message: str) -> str:
    for keyword, option in _AS_OPTIONS.items():
        message = re.sub(keyword, option, message)
    return message


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turn a user's mistake into one line and a failing status."""
    try:
        yield
    except BrokenPipeError:  # the reader, such as head, has seen enough
        _discard_output()
    except Terminated:
        say("Error: stopped by a signal; the unfinished file was removed", to_stderr=True)
        raise
    except (InputError, ConvergenceError, OSError, MemoryError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        elif isinstance(error, OSError) and error.errno in _DISK_FULL:  # a file would be named
            message = f"standard output: {error.strerror}"
            _discard_output()
        if isinstance(error, MemoryError):
            message = f"there is not enough memory. {error}"
        say(f"Error: {printable(keywords_as_options(message))}", to_stderr=True)
        raise typer.Exit(1) from None


def _discard_output() -> None:
    """Send standard output to the null device, so that Python's flush at exit cannot fail."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def progress(title: str, size: int) -> Iterator[Callable[[int], None]]:
    """Show a bar over `size` bytes in a terminal. Yield a function that takes the bytes done."""
    if size < _PROGRESS_BYTES or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    with hiding_progress(), bar:
        task = bar.add_task(title, total=size)
        yield lambda done: bar.update(task, completed=done)


def require_writable(outputs: list[Path | None], inputs: list[Path]) -> None:
    """Refuse an output that cannot be written, or that would overwrite an input or an output."""
    paths = [path for path in outputs if path]
    for at, path in enumerate(paths):
        if path.is_dir():
            raise InputError(f"{path} is a folder; give a file's name")
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_file() and any(map(path.samefile, inputs)):
            raise InputError(f"{path} is an input, and writing there would destroy it")
        if path.resolve() in map(Path.resolve, paths[:at]):
            raise InputError(f"{path} is given for two outputs")
