"""Reading one or more CSV or Parquet files as a single table, a chunk at a time."""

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
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import polars as pl

from jaxreg.caching import cached_property
from jaxreg.cli.files.cells import DecimalEvidence, DecimalMark, clean_cells
from jaxreg.cli.files.delimited import ChunkParser, DelimitedFile
from jaxreg.cli.files.header import ColumnFinder, escape_name
from jaxreg.errors import InputError
from jaxreg.text import Notation

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# In x.parquet.gzip and the like, the last part names the codec that is used inside the file.
_PARQUET = re.compile(r"(?i).*\.(parquet|parq|pq)(\.(gzip|gz|snappy|zstd|zst|brotli|lz4))?")
# These formats leave removed rows in their Parquet files. Each is recognised by its log's path.
_LOG_PATHS = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json"}
_ARCHIVES = ".zip", ".bz2", ".xz", ".zst"
_WORKBOOKS = ".xlsx", ".xlsm", ".xls", ".ods"
_PARQUET_CHUNK_CELLS = 2**21
_AHEAD = 3  # chunks that are parsed while the caller works


def is_parquet(path: Path) -> bool:
    return _PARQUET.fullmatch(path.name) is not None


def find_files(patterns: Sequence[str]) -> list[Path]:
    """Return each file once, in the order of the patterns and then by name."""
    paths: dict[Path, Path] = {}
    for pattern in patterns:
        if not (found := [path for path in _matches(pattern) if path.is_file()]):
            is_pattern = "*" in pattern or "?" in pattern
            raise InputError(
                f"no file matches {pattern}" if is_pattern else f"{pattern} is not a file"
            )
        paths |= {path.resolve(): path for path in found}
    tables = [path for path in paths if is_parquet(path)]
    names_one_file = list(map(Path, patterns)) == list(paths.values())[:1]
    if not names_one_file:
        _refuse_logged_tables(tables)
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
    """Return whether a part of the path is hidden, like `_temporary/`, and was not asked for."""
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
        for kind, log in _LOG_PATHS.items():
            if any(folder.glob(log)):
                raise InputError(
                    f"{folder} is a {kind} table, whose files may hold rows that were removed; "
                    "export its current rows to Parquet"
                )


def partition_keys(
    paths: list[Path], names: list[str], wanted: Sequence[str]
) -> dict[str, dict[Path, str]]:
    """Return the columns that folders such as year=2024/ stand for, with each file's value.

    A column that is the same for all the files counts only if it is `wanted`.
    """
    by_path = {
        path: dict(part.split("=", 1) for part in path.absolute().parent.parts if "=" in part)
        for path in paths
    }
    keys = {}
    for key in by_path[paths[0]]:
        keys[escape_name(key)] = {
            path: unquote(own.get(key, "")).replace(_NULL_PARTITION, "")
            for path, own in by_path.items()
        }
    in_files = ColumnFinder(names)
    in_folders = ColumnFinder(list(keys))
    asked = {in_folders.get(name) for name in wanted if not in_files.get(name)}
    return {
        key: each
        for key, each in keys.items()
        if key not in names and (key in asked or len(set(each.values())) > 1)
    }


class ParquetFile:
    def __init__(self, path: Path) -> None:
        # Polars fails on a zone such as +05:30. Times are stored in UTC, so no zone is needed.
        os.environ["POLARS_IGNORE_TIMEZONE_PARSE_ERROR"] = "1"
        self.path = path
        self._scan = pl.scan_parquet(path.resolve(), glob=False, hive_partitioning=False)
        self.names = list(map(escape_name, self._scan.collect_schema().names()))

    def parsers(self, text_columns: Collection[str], mark: DecimalMark) -> Iterator[ChunkParser]:
        """Yield a parser for each chunk. The file has types, so the arguments are not needed."""
        total = self._scan.select(pl.len()).collect().item()
        rows = 0
        chunk_rows = _PARQUET_CHUNK_CELLS // len(self.names) + 1
        for frame in self._scan.collect_batches(chunk_size=chunk_rows):
            frame.columns = self.names
            rows += len(frame)
            yield partial(_adjust_types, frame), self.path.stat().st_size * rows // total


def _index_names(path: Path) -> set[str]:
    """Return the columns that pandas or Dask wrote to a Parquet file for a dataframe's index."""
    with path.open("rb") as file:
        text = pl.read_parquet_metadata(file).get("pandas", "{}")
    try:
        columns = json.loads(text)["index_columns"]
        return {escape_name(each) for each in columns if isinstance(each, str)}
    except (ValueError, LookupError, TypeError):  # another program wrote the file
        return set()


def _adjust_types(frame: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([_adjust_type(cells) for cells in frame])


def _adjust_type(cells: pl.Series) -> pl.Series:
    dtype = cells.dtype
    if isinstance(dtype, pl.Datetime) and (dtype.time_zone or "").startswith(("+", "-")):
        return cells.to_physical().cast(pl.Datetime(dtype.time_unit, "UTC"))
    # Digits that a typed file holds as text, as postcodes are, stand for categories.
    if cells.dtype == pl.String and clean_cells(cells).str.contains("^[0-9]+$").all():
        return cells.cast(pl.Categorical)
    return cells


class FileChunk(NamedTuple):
    """Consecutive rows of a file. Plain numbers are parsed; a CSV's other cells are still text."""

    frame: pl.DataFrame
    mark: DecimalMark
    path: Path | None  # None if the table has only one file
    first_row: int  # within the file, from 0
    bytes_read: int  # of all the files, up to this chunk's end

    def place(self, row: int) -> str:
        """Say where one of these rows is, for an error message."""
        place = f"data row {self.first_row + row + 1:,}"
        return f"{place} of {self.path}" if self.path else place


class FileTable:
    """Files that have the same columns, in any order.

    `wanted` names help to find the header, and `others` are further columns that are asked for.
    `decimal` is the user's mark, and `trained` has that of the file that a model was fitted on.
    """

    def __init__(
        self,
        patterns: Sequence[str],
        wanted: Sequence[str],
        encoding: str | None = None,
        decimal: str | None = None,
        trained: Notation | None = None,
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
        self._wanted = wanted
        self._encoding = encoding
        self._decimal = decimal
        self._trained = trained or Notation("")
        self.paths = find_files(patterns)
        self.size = sum(path.stat().st_size for path in self.paths)
        self._first = self._open(self.paths[0])
        self._keys = partition_keys(self.paths, self._first.names, [*wanted, *others])
        self.separator = self._first.separator if isinstance(self._first, DelimitedFile) else None
        self.names: list[str] = [*self._first.names, *self._keys]
        # For each separator, the first file that proved its decimal marks.
        self._proofs: dict[str, tuple[set[str], Path]] = {}

    @property
    def is_text(self) -> bool:
        return self.separator is not None

    def chunks(self, text_columns: Collection[str] = ()) -> Iterator[FileChunk]:
        """Yield all the rows in order. `text_columns` stay text even if they look like numbers."""
        earlier_bytes = 0
        with ThreadPoolExecutor(_AHEAD) as pool:
            for path in self.paths:
                file = self._open(path) if earlier_bytes else self._first
                names = self._match_names(file)
                own_text_columns = {names[name] for name in text_columns if name in names}
                keys = {key: pl.lit(values[path]) for key, values in self._keys.items()}
                shown_path = path if len(self.paths) > 1 else None
                rows = 0
                with _explaining_errors(path):
                    mark = self._mark_of(file)
                    for frame, done in _parse_ahead(pool, file.parsers(own_text_columns, mark)):
                        if list(names.values()) != file.names or file.names != self._first.names:
                            renamed = [frame[own].alias(name) for name, own in names.items()]
                            frame = frame.select(renamed)
                        if keys:
                            frame = frame.with_columns(**keys)
                        yield FileChunk(frame, mark, shown_path, rows, earlier_bytes + done)
                        rows += len(frame)
                earlier_bytes += path.stat().st_size

    def _mark_of(self, file: DelimitedFile | ParquetFile) -> DecimalMark:
        """Return the user's decimal mark, or else the one that this file or the others prove."""
        if self._decimal:
            return DecimalMark(self._decimal, is_certain=True)
        if isinstance(file, ParquetFile):
            return DecimalMark(is_contested=True)
        if not (proven := file.evidence.proven):
            return file.reconcile_mark(file.choose_mark(self._evidence_of_all), self._trained)
        earlier, path = self._proofs.setdefault(file.separator, (proven, file.path))
        if earlier != proven:
            raise InputError(
                f"{path} and {file.path} differ in their decimal marks; write them alike, or say "
                "which is meant with --decimal=. or --decimal=,"
            )
        return file.reconcile_mark(file.choose_mark(file.evidence), self._trained)

    @cached_property
    def index_names(self) -> set[str]:
        """The columns that any of the files calls its index."""
        names = set()
        for path in filter(is_parquet, self.paths):
            with _explaining_errors(path):
                names |= _index_names(path)
        return names

    @cached_property
    def _evidence_of_all(self) -> DecimalEvidence:
        found = DecimalEvidence(set(), None)
        for path in self.paths:
            file = self._first if path == self.paths[0] else self._open(path)
            if isinstance(file, DelimitedFile):
                with _explaining_errors(path):
                    found = found.merge(file.evidence)
        return found

    def _open(self, path: Path) -> DelimitedFile | ParquetFile:
        if is_parquet(path):
            with _explaining_errors(path):
                return ParquetFile(path)
        if path.suffix.lower() in _WORKBOOKS:
            raise InputError(f"{path} is a workbook; save its sheet as a UTF-8 CSV file")
        if path.suffix.lower() in _ARCHIVES:
            raise InputError(f"{path} is compressed, and only .gz is read; unpack it")
        with _explaining_errors(path):
            decimal = self._decimal or self._trained.decimal
            return DelimitedFile(path, self._wanted, self._encoding, decimal)

    def _match_names(self, file: DelimitedFile | ParquetFile) -> dict[str, str]:
        """Map each column of the first file to its name in this one."""
        finder = ColumnFinder(file.names)
        names = {name: own for name in self._first.names if (own := finder.get(name)) is not None}
        unmatched = [name for name in self._first.names if name not in names]
        unmatched += sorted(set(file.names) - set(names.values()))
        if unmatched:
            raise InputError(
                f"only one of {self.paths[0]} and {file.path} has the column {unmatched[0]!r}"
            )
        return names


def _parse_ahead(
    pool: ThreadPoolExecutor, parsers: Iterator[ChunkParser]
) -> Iterator[tuple[pl.DataFrame, int]]:
    """Yield the parsed chunks in order, while the pool parses the next few."""
    waiting: deque[tuple[Future[pl.DataFrame], int]] = deque()
    for parse, done in parsers:
        waiting.append((pool.submit(parse), done))
        if len(waiting) > _AHEAD:
            parsed, done = waiting.popleft()
            yield parsed.result(), done
    yield from ((parsed.result(), done) for parsed, done in waiting)


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    """Turn a failure to read the file into an `InputError` that says what to do."""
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
