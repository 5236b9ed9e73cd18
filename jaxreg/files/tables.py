"""One table from one or more files, a chunk at a time."""

import codecs
import csv
import glob
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import polars as pl

from jaxreg.errors import InputError
from jaxreg.files.delimited import Delimited
from jaxreg.files.header import Names
from jaxreg.files.numbers import Mark

_NO_KEY = "__HIVE_DEFAULT_PARTITION__"
_AHEAD = 3  # chunks that are parsed while the caller works
_PARQUET_CELLS = 2**21
_ARCHIVES = ".zip", ".bz2", ".xz", ".zst"
_WORKBOOKS = ".xlsx", ".xlsm", ".xls", ".ods"


class Chunk(NamedTuple):
    """Some rows. Plain numbers are parsed, and the other cells of a text file are not."""

    frame: pl.DataFrame
    mark: Mark
    where: str  # the file, if there are several
    start: int  # rows of that file before these
    done: int  # bytes of all the files, up to here

    def place(self, row: int) -> str:
        return f"data row {self.start + row + 1:,}{self.where}"


class Parquet:
    mark = Mark()

    def __init__(self, path: Path) -> None:
        self.path = path
        self._scan = pl.scan_parquet(path.resolve(), glob=False, hive_partitioning=False)
        self.names = self._scan.collect_schema().names()

    def pieces(self, as_text: Collection[str]) -> Iterator[tuple[Any, int]]:
        total, rows = self._scan.select(pl.len()).collect().item(), 0
        for frame in self._scan.collect_batches(chunk_size=_PARQUET_CELLS // len(self.names) + 1):
            rows += len(frame)
            yield partial(_with_codes, frame), self.path.stat().st_size * rows // total


def _with_codes(frame: pl.DataFrame) -> pl.DataFrame:
    """Digits that a typed file holds as text, as postcodes are, stand for categories."""
    codes = [s.name for s in frame if s.dtype == pl.String and s.str.contains("^[0-9]+$").all()]
    return frame.cast(dict.fromkeys(codes, pl.Categorical))


class Table:
    """Files that have the same columns, in any order. `wanted` names help to find the header."""

    def __init__(
        self,
        patterns: Sequence[str],
        wanted: Sequence[str],
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> None:
        if decimal not in (None, ".", ","):
            raise InputError(f"the decimal mark must be . or , and not {decimal!r}")
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise InputError(f"there is no encoding {encoding!r}; try utf-16 or cp1252") from None
        if encoding and codecs.lookup(encoding).name.startswith("utf-8"):
            encoding = None
        self.paths, self._options = find_files(patterns), (wanted, encoding, decimal)
        self.size = sum(path.stat().st_size for path in self.paths)
        self._first = self._open(self.paths[0])
        self._keys = _partition_keys(self.paths, self._first.names)
        self.names: list[str] = [*self._first.names, *self._keys]

    def chunks(self, as_text: Collection[str] = ()) -> Iterator[Chunk]:
        before = 0
        with ThreadPoolExecutor(_AHEAD) as pool:
            for path in self.paths:
                file = self._open(path) if before else self._first
                own, rows = self._own_names(file), 0
                where = f" of {path}" * (len(self.paths) > 1)
                with _reading(path):
                    pieces = file.pieces({own[name] for name in as_text if name in own})
                    for frame, done in _ahead(pool, pieces):
                        if list(own.values()) != file.names or file.names != self._first.names:
                            frame = frame.select(frame[old].alias(new) for new, old in own.items())
                        if keys := {key: pl.lit(each[path]) for key, each in self._keys.items()}:
                            frame = frame.with_columns(**keys)
                        yield Chunk(frame, file.mark, where, rows, before + done)
                        rows += len(frame)
                before += path.stat().st_size

    def _open(self, path: Path) -> Delimited | Parquet:
        if path.suffix.lower() in _WORKBOOKS:
            raise InputError(f"{path} is a workbook; save its sheet as a UTF-8 CSV file")
        if path.suffix.lower() in _ARCHIVES:
            raise InputError(f"{path} is compressed, and only .gz is read; unpack it")
        with _reading(path):
            if path.suffix.lower() in (".parquet", ".pq"):
                return Parquet(path)
            return Delimited(path, *self._options)

    def _own_names(self, file: Delimited | Parquet) -> dict[str, Any]:
        names = Names(file.names)
        own = {name: names.get(name) for name in self._first.names}
        odd = [name for name in own if own[name] is None] + sorted({*file.names} - {*own.values()})
        if odd:
            raise InputError(
                f"only one of {self.paths[0]} and {file.path} has the column {odd[0]!r}"
            )
        return own


def find_files(patterns: Sequence[str]) -> list[Path]:
    """In the order given, and each pattern's matches by name. A file counts once."""
    paths: dict[Path, Path] = {}
    for pattern in patterns:
        names = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))
        if Path(pattern).is_dir():
            names = sorted(map(str, Path(pattern).rglob("*.parquet")))
        if not (found := [Path(name) for name in names if Path(name).is_file()]):
            is_pattern = "*" in pattern or "?" in pattern
            raise InputError(
                f"no file matches {pattern}" if is_pattern else f"{pattern} is not a file"
            )
        paths |= {path.resolve(): path for path in found}
    return list(paths.values())


def _partition_keys(paths: list[Path], names: list[str]) -> dict[str, dict[Path, str]]:
    """The columns that a partitioned table keeps in its folders' names, as in year=2024/."""
    own = {
        path: dict(part.split("=", 1) for part in path.parent.parts if "=" in part)
        for path in paths
    }
    keys = {
        key: {path: unquote(each.get(key, "")).replace(_NO_KEY, "") for path, each in own.items()}
        for key in own[paths[0]]
    }
    return {
        key: each for key, each in keys.items() if key not in names and len({*each.values()}) > 1
    }


def _ahead(
    pool: ThreadPoolExecutor, pieces: Iterator[tuple[Any, int]]
) -> Iterator[tuple[Any, int]]:
    waiting: deque[tuple[Future[Any], int]] = deque()
    for parse, done in pieces:
        waiting.append((pool.submit(parse), done))
        if len(waiting) > _AHEAD:
            parsed, done = waiting.popleft()
            yield parsed.result(), done
    yield from ((parsed.result(), done) for parsed, done in waiting)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {getattr(error, 'encoding', 'such').upper()} text; name its encoding, "
            "as in --encoding=cp1252 or --encoding=utf-16, or save it as a UTF-8 CSV file"
        ) from error
    except csv.Error as error:
        raise InputError(f"{path} has an unclosed quote or a very long cell: {error}") from error
    except (pl.exceptions.PolarsError, OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {str(error).splitlines()[0][:300]}") from error
