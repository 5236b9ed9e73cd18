"""Which files the user's names and patterns stand for, and the columns that their folders hold."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from jaxreg.cli.files.header import Names, escaped
from jaxreg.errors import InputError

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
        escaped(key): {
            p: unquote(each.get(key, "")).replace(_NO_KEY, "") for p, each in own.items()
        }
        for key in own[paths[0]]
    }
    in_files, in_folders = Names(names), Names(list(keys))
    asked = {in_folders.get(name) for name in wanted if not in_files.get(name)}
    return {
        key: each
        for key, each in keys.items()
        if key not in names and (key in asked or len({*each.values()}) > 1)
    }
