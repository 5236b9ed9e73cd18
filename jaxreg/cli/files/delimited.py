"""Reading a CSV or TSV file in chunks: with Polars, or with `csv` if a chunk is irregular."""

import csv
import gzip
import io
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, AnyStr

import polars as pl

from jaxreg.caching import cached_property
from jaxreg.cli.files.cells import (
    MISSING_WORDS,
    DecimalEvidence,
    DecimalMark,
    clean_cells,
    decimal_evidence,
)
from jaxreg.cli.files.header import find_header, looks_numeric
from jaxreg.errors import InputError
from jaxreg.text import Notation

# A function that parses one chunk, and the number of the file's bytes up to that chunk's end.
ChunkParser = tuple[Callable[[], pl.DataFrame], int]

_SAMPLE_BYTES = 2**18  # the first chunk, which shows the plain numeric columns and the decimal mark
_CHUNK_BYTES = 2**24
_LONGEST_LINE = 2**24
_QUOTED_LINES = 1000  # a quote that stays open for longer is taken for a stray one
# These find a decimal or thousands mark. The second is for a file whose separator is the comma.
_MARKED = r"[0-9][.,][0-9]|[\s;|\"][.,][0-9]"
_MARKED_OR_QUOTED = r"""\.[0-9]|"[^",0-9\n]{0,4}[0-9][0-9.\s'’]*,[0-9]"""


class DelimitedFile:
    def __init__(
        self, path: Path, wanted: Sequence[str], encoding: str | None, decimal: str | None
    ) -> None:
        """`wanted` names help to find the header. `decimal` is the expected decimal mark."""
        self.path = path
        self._encoding = encoding
        self._has_missing_words = False  # whether a chunk has held a word such as NA
        self._keeps_missing_words = False  # whether such a word may be a label
        first_chunk, _ = next(self._byte_chunks(), (b"", 0))
        header, rest = find_header(path, first_chunk.decode("utf-8-sig"), wanted)
        self.names, self.separator = header
        if decimal == "," and len(self.names) == 1:
            self.separator = ";"  # so that a lone column is not split at its decimal commas
        self._sample = self._parse_by_rows(rest)
        self._cells = clean_cells(pl.concat(self._sample.get_columns()))  # column after column

    def parsers(self, text_columns: Collection[str], mark: DecimalMark) -> Iterator[ChunkParser]:
        """Yield a parser for each chunk. Columns that are not plain numbers are left as text."""
        # Where a point may be a thousands mark, only whole numbers are plain.
        dtype = pl.Float64 if mark == DecimalMark(".", is_certain=True) else pl.Int64
        numbers = self._cells.cast(dtype, strict=False)
        rows = len(self._sample)
        shape = len(self.names), rows
        filled = self._cells.is_not_null().to_numpy().reshape(shape).sum(axis=1)
        parsed = numbers.is_not_null().to_numpy().reshape(shape).sum(axis=1)
        columns = []
        for at, name in enumerate(self.names):
            is_plain = 0 < filled[at] == parsed[at] and name not in text_columns
            cells = numbers.slice(at * rows, rows) if is_plain else self._sample[name]
            columns.append(cells.alias(name))
        schema = {column.name: column.dtype for column in columns}
        self._keeps_missing_words = bool(text_columns)
        for at, (chunk, bytes_read) in enumerate(self._byte_chunks()):
            if at == 0:
                yield partial(pl.DataFrame, columns), bytes_read
            else:
                yield partial(self._parse, chunk, schema), bytes_read

    @cached_property
    def evidence(self) -> DecimalEvidence:
        """What the cells show about the decimal mark, up to the first chunk that proves it."""
        found = decimal_evidence(self._cells)
        if found.proven:
            return found
        pattern = _MARKED_OR_QUOTED if self.separator == "," else _MARKED
        signs = [b".", b'"' if self.separator == "," else b","]
        for chunk, _ in islice(self._byte_chunks(), 1, None):
            # Each of these tests is far quicker than the next.
            if not any(sign in chunk for sign in signs):
                continue
            if pl.Series([chunk.decode()]).str.contains(pattern).item():
                frame = self._parse(chunk, dict.fromkeys(self.names, pl.String))
                cells = clean_cells(pl.concat(frame.get_columns()).unique())
                found = found.merge(decimal_evidence(cells))
            if found.proven:
                break
        return found

    def choose_mark(self, evidence: DecimalEvidence) -> DecimalMark:
        """Return the decimal mark to read this file by, given this evidence."""
        if len(evidence.proven) == 1:
            return DecimalMark(min(evidence.proven), is_certain=True)
        # Semicolons go with decimal commas, so there even a plain 1.200 needs a second look.
        if evidence.proven or self.separator == ";" or "," in (evidence.doubtful or ""):
            return DecimalMark()
        return DecimalMark(".")

    def reconcile_mark(self, own: DecimalMark, trained: Notation) -> DecimalMark:
        """Return this file's `own` mark, unless the model's training file puts it in doubt."""
        if trained.decimal is None or own == DecimalMark(trained.decimal, is_certain=True):
            return own
        is_other_dialect = len(self.names) > 1 and self.separator != trained.separator
        implied = {",": ".", ";": ","}.get(self.separator) if is_other_dialect else None
        is_clear = implied == own.sign if own.is_certain else implied in (None, trained.decimal)
        return own if is_clear else DecimalMark(is_contested=True)

    def _byte_chunks(self) -> Iterator[tuple[bytes, int]]:
        """Yield whole rows as UTF-8, with the number of the file's bytes read so far."""
        with self.path.open("rb") as raw:
            file: Any = gzip.open(raw) if self.path.suffix.lower() == ".gz" else raw  # noqa: SIM115
            # Polars takes only UTF-8, and no bare carriage return for a line's end.
            is_text = self._encoding or b"\n" not in file.peek(1)
            if is_text:
                file = io.TextIOWrapper(file, self._encoding or "utf-8")
            quote = '"' if is_text else b'"'
            size = _SAMPLE_BYTES
            while lines := self._read_whole_lines(file, size):
                parts = [lines]
                # An odd number of quotes means that a quoted cell goes on in the next line.
                quotes = lines.count(quote) if quote in lines else 0  # `in` is far quicker
                while quotes % 2 and len(parts) < _QUOTED_LINES and (line := self._read_line(file)):
                    parts.append(line)
                    quotes += line.count(quote)
                chunk = "".join(parts).encode() if is_text else b"".join(parts)
                if len(lines) < size:  # the last chunk
                    chunk = _without_empty_rows(chunk)
                yield chunk, raw.tell()
                size = _CHUNK_BYTES

    def _read_whole_lines(self, file: Any, size: int) -> Any:
        """Read `size` bytes or characters, and then up to the end of the line."""
        if not isinstance(file, io.BufferedReader):
            return file.read(size) + self._read_line(file)
        start = file.tell()  # to look ahead costs less than to join two pieces
        file.seek(start + size)
        size += len(self._read_line(file))
        file.seek(start)
        return file.read(size)

    def _read_line(self, file: IO[AnyStr]) -> AnyStr:
        if len(line := file.readline(_LONGEST_LINE)) == _LONGEST_LINE:
            raise InputError(f"{self.path} has a line of over {_LONGEST_LINE:,} characters")
        return line

    def _parse(self, chunk: bytes, schema: dict[str, Any]) -> pl.DataFrame:
        # Each try copes with more and takes longer. Words such as NA, once met, are expected.
        tries = [(schema, None), (schema, MISSING_WORDS), (dict.fromkeys(schema, pl.String), None)]
        if self._keeps_missing_words:
            del tries[1]
        elif self._has_missing_words:
            del tries[0]
        for types, words in tries:
            try:
                frame = pl.read_csv(
                    chunk,
                    has_header=False,
                    separator=self.separator,
                    schema=types,
                    null_values=words,
                )
            except (pl.exceptions.PolarsError, OSError):
                continue
            self._has_missing_words |= bool(words)
            if self._is_regular(chunk, frame):
                return frame.rechunk()
            break
        return self._parse_by_rows(chunk.decode())

    def _is_regular(self, chunk: bytes, frame: pl.DataFrame) -> bool:
        """Return whether no row is short and no quote spans rows. Polars silently allows both."""
        text = frame.select(pl.col(pl.String))
        if text.width and b'"' in chunk:
            is_odd = pl.all().str.contains('\n|^ +"').any()
            if any(text.select(is_odd).row(0)):
                return False
        if not frame[:, -1].has_nulls():
            return True
        count = pl.all().str.count_matches(self.separator, literal=True).sum()
        quoted = sum(text.select(count).row(0)) if text.width else 0
        return chunk.count(self.separator.encode()) - quoted == (frame.width - 1) * len(frame)

    def _parse_by_rows(self, text: str) -> pl.DataFrame:
        """Parse all cells as text with `csv`. It is slow, but can say which row is wrong."""
        width, separator = len(self.names), self.separator
        rows = []
        lines = io.StringIO(text.replace("\r\r\n", "\n"), newline="")
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t"):
            if len(row) != width:
                if not "".join(row).strip():
                    if len(row) > 1 or width == 1:  # a blank line is a row only of a lone column
                        rows.append([""] * width)
                    continue
                if len(row) < width or "".join(row[width:]).strip():
                    self._refuse(row, f"does not have {width} cells")
                del row[width:]
            rows.append(row)
        if '"' in text and width > 1:
            for row in rows:
                later_lines = separator.join(row).splitlines()[1:]
                cells = (line.split(separator) for line in later_lines)
                if any(len(each) == width and any(map(looks_numeric, each)) for each in cells):
                    self._refuse(row, "opens a quote that runs over other rows")
        columns = zip(*rows, strict=True) if rows else [()] * width
        named = zip(self.names, columns, strict=True)
        return pl.DataFrame([pl.Series(name, cells, pl.String) for name, cells in named])

    def _refuse(self, row: list[str], why: str) -> None:
        raise InputError(f"in {self.path}, the row {self.separator.join(row)[:80]!r} {why}")


def _without_empty_rows(end: bytes) -> bytes:
    """Remove the empty rows that a spreadsheet leaves at the end of a file."""
    length = len(end.rstrip(b" ,;|\t\r\n"))
    rest_of_last_row = end[length:].splitlines(keepends=True)[:1] if length else []
    return end[:length] + b"".join(rest_of_last_row)
