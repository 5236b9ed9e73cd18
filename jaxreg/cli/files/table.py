"""One table from one or more files, a chunk at a time."""

import codecs
import csv
import glob
import json
import os
import re
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import polars as pl

from jaxreg.caching import cached_property
from jaxreg.cli.files.cells import DecimalEvidence, DecimalMark, clean_cells
from jaxreg.cli.files.delimited import DelimitedFile
from jaxreg.cli.files.header import ColumnFinder, escape_name
from jaxreg.errors import InputError
from jaxreg.text import Notation

_NO_KEY = "__HIVE_DEFAULT_PARTITION__"
# In x.parquet.gzip and the like, the last part names the codec that is used inside the file.
_PARQUET = re.compile(r"(?i).*\.(parquet|parq|pq)(\.(gzip|gz|snappy|zstd|zst|brotli|lz4))?")
# Tables whose folders keep removed rows, each with what gives it away.
_LOGS = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json"}


def is_parquet(path: Path) -> bool:
    return _PARQUET.fullmatch(path.name) is not None


def find_files(patterns: Sequence[str]) -> list[Path]:
    """In the order given, and each pattern's matches by name. A file counts once."""
    paths: dict[Path, Path] = {}
    for pattern in patterns:
        if not (found := [path for path in _matches(pattern) if path.is_file()]):
            is_pattern = "*" in pattern or "?" in pattern
            raise InputError(
                f"no file matches {pattern}" if is_pattern else f"{pattern} is not a file"
            )
        paths |= {path.resolve(): path for path in found}
    tables = [path for path in paths if is_parquet(path)]
    if tables and [Path(each) for each in patterns] != list(paths.values())[:1]:
        _refuse_logged_tables(tables)  # unless the user has named one file
    return list(paths.values())


def _matches(pattern: str) -> list[Path]:
    given = Path(pattern)
    if given.is_dir():
        # Beside x.parquet, x.parquet.gz is more likely a copy than more rows.
        found = list(given.rglob("*.parquet")) or list(filter(is_parquet, given.rglob("*")))
    elif given.exists():
        return [given]
    else:
        found = list(map(Path, glob.glob(pattern, recursive=True)))
    return sorted((path for path in found if not _is_hidden(path, given)), key=str)


def _is_hidden(path: Path, given: Path) -> bool:
    """Whether tools set it aside, as they do `_temporary/`, and the user did not ask for it."""
    asked = [part for part in given.parts if part.startswith(("_", "."))]
    parts = path.parts if is_parquet(path) else path.parts[:-1]
    return any(
        part.startswith(("_", "."))
        and "=" not in part
        and not any(part == each or Path(part).match(each) for each in asked)
        for part in parts
    )


def _refuse_logged_tables(files: list[Path]) -> None:
    for folder in sorted({folder for path in files for folder in path.parents}):
        for kind, log in _LOGS.items():
            if any(folder.glob(log)):
                raise InputError(
                    f"{folder} is a {kind} table, whose files may hold rows that were removed; "
                    "export its current rows to Parquet"
                )


def partition_keys(
    paths: list[Path], names: list[str], wanted: Sequence[str]
) -> dict[str, dict[Path, str]]:
    """The columns that a partitioned table keeps in its folders' names, as in year=2024/.

    One that is the same for all the files counts only if it is wanted.
    """
    own = {
        path: dict(part.split("=", 1) for part in path.absolute().parent.parts if "=" in part)
        for path in paths
    }
    keys = {
        escape_name(key): {
            p: unquote(each.get(key, "")).replace(_NO_KEY, "") for p, each in own.items()
        }
        for key in own[paths[0]]
    }
    in_files, in_folders = ColumnFinder(names), ColumnFinder(list(keys))
    asked = {in_folders.get(name) for name in wanted if not in_files.get(name)}
    return {
        key: each
        for key, each in keys.items()
        if key not in names and (key in asked or len({*each.values()}) > 1)
    }


_PARQUET_CHUNK_CELLS = 2**21  # in a chunk


class ParquetFile:
    def __init__(self, path: Path) -> None:
        # Polars fails on a zone such as +05:30. Times are stored in UTC, so no zone is needed.
        os.environ["POLARS_IGNORE_TIMEZONE_PARSE_ERROR"] = "1"
        self.path = path
        self._scan = pl.scan_parquet(path.resolve(), glob=False, hive_partitioning=False)
        self.names = list(map(escape_name, self._scan.collect_schema().names()))

    def parsers(self, as_text: Collection[str], mark: DecimalMark) -> Iterator[tuple[Any, int]]:
        total, rows = self._scan.select(pl.len()).collect().item(), 0
        for frame in self._scan.collect_batches(
            chunk_size=_PARQUET_CHUNK_CELLS // len(self.names) + 1
        ):
            rows, frame.columns = rows + len(frame), self.names
            yield partial(_prepared, frame), self.path.stat().st_size * rows // total


def index_names(path: Path) -> set[str]:
    """The columns that pandas or Dask wrote for a dataframe's index."""
    with path.open("rb") as file:
        text = pl.read_parquet_metadata(file).get("pandas", "{}")
    try:
        return {
            escape_name(each) for each in json.loads(text)["index_columns"] if type(each) is str
        }
    except (ValueError, LookupError, TypeError):  # another program wrote the file
        return set()


def _prepared(frame: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([_prepared_column(cells) for cells in frame])


def _prepared_column(cells: pl.Series) -> pl.Series:
    if isinstance(cells.dtype, pl.Datetime) and (cells.dtype.time_zone or "").startswith(
        ("+", "-")
    ):
        return cells.to_physical().cast(pl.Datetime(cells.dtype.time_unit, "UTC"))
    # Digits that a typed file holds as text, as postcodes are, stand for categories.
    if cells.dtype == pl.String and clean_cells(cells).str.contains("^[0-9]+$").all():
        return cells.cast(pl.Categorical)
    return cells


_AHEAD = 3  # chunks that are parsed while the caller works
_ARCHIVES = ".zip", ".bz2", ".xz", ".zst"
_WORKBOOKS = ".xlsx", ".xlsm", ".xls", ".ods"


class FileChunk(NamedTuple):
    """Some rows. Plain numbers are parsed, and the other cells of a text file are not."""

    frame: pl.DataFrame
    mark: DecimalMark
    where: str  # the file, if there are several
    start: int  # rows of that file before these
    done: int  # bytes of all the files, up to here

    def place(self, row: int) -> str:
        return f"data row {self.start + row + 1:,}{self.where}"


class FileTable:
    """Files that have the same columns, in any order.

    `wanted` names help to find the header, and `others` are further columns that are asked for.
    `decimal` is the user's mark, and `usual` has that of the file which a model was fitted on.
    """

    def __init__(
        self,
        patterns: Sequence[str],
        wanted: Sequence[str],
        encoding: str | None = None,
        decimal: str | None = None,
        usual: Notation | None = None,
        others: Sequence[str] = (),
    ) -> None:
        if decimal not in (None, ".", ","):
            raise InputError(f"the decimal mark must be . or , and not {decimal!r}")
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise InputError(f"there is no encoding {encoding!r}; try utf-16 or cp1252") from None
        if encoding and codecs.lookup(encoding).name.startswith("utf-8"):
            encoding = None
        self._usual = usual or Notation("")
        self.paths, self._options = (
            find_files(patterns),
            (wanted, encoding, decimal or self._usual.decimal),
        )
        self._decimal = decimal
        self.size = sum(path.stat().st_size for path in self.paths)
        self._first = self._open(self.paths[0])
        self._keys = partition_keys(self.paths, self._first.names, [*wanted, *others])
        self.is_text = isinstance(self._first, DelimitedFile)
        self.separator = self._first.separator if isinstance(self._first, DelimitedFile) else None
        self._proofs: dict[str, tuple[set[str], Path]] = {}  # the first under each separator
        self.names: list[str] = [*self._first.names, *self._keys]

    def chunks(self, as_text: Collection[str] = ()) -> Iterator[FileChunk]:
        before = 0
        with ThreadPoolExecutor(_AHEAD) as pool:
            for path in self.paths:
                file = self._open(path) if before else self._first
                own, rows = self._own_names(file), 0
                where = f" of {path}" * (len(self.paths) > 1)
                with _explaining_errors(path):
                    mark = self._mark_of(file)
                    parsers = file.parsers({own[name] for name in as_text if name in own}, mark)
                    for frame, done in _parse_ahead(pool, parsers):
                        if list(own.values()) != file.names or file.names != self._first.names:
                            frame = frame.select(frame[old].alias(new) for new, old in own.items())
                        if keys := {key: pl.lit(each[path]) for key, each in self._keys.items()}:
                            frame = frame.with_columns(**keys)
                        yield FileChunk(frame, mark, where, rows, before + done)
                        rows += len(frame)
                before += path.stat().st_size

    def _mark_of(self, file: DelimitedFile | ParquetFile) -> DecimalMark:
        """The user's decimal mark, or the one that the file proves, or else that the others do."""
        if self._decimal:
            return DecimalMark(self._decimal, is_certain=True)
        if isinstance(file, ParquetFile):
            return DecimalMark(is_contested=True)
        if not (proven := file.evidence.proven):
            return file.reconcile_mark(file.mark(self._evidence_of_all), self._usual)
        earlier, path = self._proofs.setdefault(file.separator, (proven, file.path))
        if earlier != proven:
            raise InputError(
                f"{path} and {file.path} differ in their decimal marks; write them alike, or say "
                "which is meant with --decimal=. or --decimal=,"
            )
        return file.reconcile_mark(file.mark(file.evidence), self._usual)

    @cached_property
    def index_names(self) -> set[str]:
        """The columns that any of the files calls its index."""
        names = set()
        for path in filter(is_parquet, self.paths):
            with _explaining_errors(path):
                names |= index_names(path)
        return names

    @cached_property
    def _evidence_of_all(self) -> DecimalEvidence:
        def evidence(path: Path) -> DecimalEvidence:
            file = self._first if path == self.paths[0] else self._open(path)
            with _explaining_errors(path):
                return (
                    DecimalEvidence(set(), None) if isinstance(file, ParquetFile) else file.evidence
                )

        return reduce(DecimalEvidence.merge, map(evidence, self.paths))

    def _open(self, path: Path) -> DelimitedFile | ParquetFile:
        if is_parquet(path):
            with _explaining_errors(path):
                return ParquetFile(path)
        if path.suffix.lower() in _WORKBOOKS:
            raise InputError(f"{path} is a workbook; save its sheet as a UTF-8 CSV file")
        if path.suffix.lower() in _ARCHIVES:
            raise InputError(f"{path} is compressed, and only .gz is read; unpack it")
        with _explaining_errors(path):
            return DelimitedFile(path, *self._options)

    def _own_names(self, file: DelimitedFile | ParquetFile) -> dict[str, Any]:
        names = ColumnFinder(file.names)
        own = {name: names.get(name) for name in self._first.names}
        odd = [name for name in own if own[name] is None] + sorted({*file.names} - {*own.values()})
        if odd:
            raise InputError(
                f"only one of {self.paths[0]} and {file.path} has the column {odd[0]!r}"
            )
        return own


def _parse_ahead(
    pool: ThreadPoolExecutor, parsers: Iterator[tuple[Any, int]]
) -> Iterator[tuple[Any, int]]:
    waiting: deque[tuple[Future[Any], int]] = deque()
    for parse, done in parsers:
        waiting.append((pool.submit(parse), done))
        if len(waiting) > _AHEAD:
            parsed, done = waiting.popleft()
            yield parsed.result(), done
    yield from ((parsed.result(), done) for parsed, done in waiting)


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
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
