"""A Parquet file in chunks."""

import json
import os
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from jaxreg.cli.files.header import escaped
from jaxreg.cli.files.numbers import Mark, tidy

_CELLS = 2**21  # in a chunk


class Parquet:
    def __init__(self, path: Path) -> None:
        # Polars fails on a zone such as +05:30. Times are stored in UTC, so no zone is needed.
        os.environ["POLARS_IGNORE_TIMEZONE_PARSE_ERROR"] = "1"
        self.path = path
        self._scan = pl.scan_parquet(path.resolve(), glob=False, hive_partitioning=False)
        self.names = list(map(escaped, self._scan.collect_schema().names()))

    def pieces(self, as_text: Collection[str], mark: Mark) -> Iterator[tuple[Any, int]]:
        total, rows = self._scan.select(pl.len()).collect().item(), 0
        for frame in self._scan.collect_batches(chunk_size=_CELLS // len(self.names) + 1):
            rows, frame.columns = rows + len(frame), self.names
            yield partial(_prepared, frame), self.path.stat().st_size * rows // total


def index_names(path: Path) -> set[str]:
    """The columns that pandas or Dask wrote for a dataframe's index."""
    with path.open("rb") as file:
        text = pl.read_parquet_metadata(file).get("pandas", "{}")
    try:
        return {escaped(each) for each in json.loads(text)["index_columns"] if type(each) is str}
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
    if cells.dtype == pl.String and tidy(cells).str.contains("^[0-9]+$").all():
        return cells.cast(pl.Categorical)
    return cells
