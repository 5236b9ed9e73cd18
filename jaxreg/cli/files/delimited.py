"""A CSV or TSV file in chunks of whole rows. Polars parses those that are regular."""

import csv
import gzip
import io
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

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

_SAMPLE_BYTES = 2**18  # bytes, from which the plain columns and the decimal mark are told
_CHUNK_BYTES = 2**24
_LONGEST_LINE = 2**24
_QUOTED_LINES = 1000  # a quote that stays open for longer is taken for a stray one
# What a cell with a decimal or thousands mark holds, where commas do and do not separate the cells.
_MARKED = r"[0-9][.,][0-9]|[\s;|\"][.,][0-9]"
_MARKED_OR_QUOTED = r"""\.[0-9]|"[^",0-9\n]{0,4}[0-9][0-9.\s'’]*,[0-9]"""


class DelimitedFile:
    def __init__(
        self, path: Path, wanted: Sequence[str], encoding: str | None, decimal: str | None
    ) -> None:
        """`decimal` is the mark that the user gave, or else the one that is expected."""
        self.path, self._encoding, self._has_words = path, encoding, False
        self._keeps_words = False
        head = next(self._byte_chunks(), (b"", 0))[0].decode("utf-8-sig")
        (self.names, self.separator), rest = find_header(path, head, wanted)
        if decimal == "," and len(self.names) == 1:
            self.separator = ";"
        self._sample = self._parse_by_rows(rest)
        cells = pl.concat(self._sample.get_columns())
        self._cells = clean_cells(cells)

    def parsers(self, as_text: Collection[str], mark: DecimalMark) -> Iterator[tuple[Any, int]]:
        """A function that parses each chunk, with the bytes of the file that have been read."""
        # Where a point may be a thousands mark, only whole numbers are plain.
        dtype, rows = pl.Float64 if mark == DecimalMark(".", True) else pl.Int64, len(self._sample)
        typed = self._cells.cast(dtype, strict=False)
        given, read = (
            each.is_not_null().to_numpy().reshape(len(self.names), rows).sum(axis=1)
            for each in (self._cells, typed)
        )
        schema = {
            name: dtype if 0 < given[at] == read[at] and name not in as_text else pl.String
            for at, name in enumerate(self.names)
        }
        first = [
            (self._sample[name] if kind == pl.String else typed.slice(at * rows, rows)).alias(name)
            for at, (name, kind) in enumerate(schema.items())
        ]
        self._keeps_words = bool(as_text)
        for at, (chunk, done) in enumerate(self._byte_chunks()):
            yield partial(self._parse, chunk, schema) if at else partial(pl.DataFrame, first), done

    @cached_property
    def evidence(self) -> DecimalEvidence:
        """What the cells show of the decimal mark, up to the first chunk that proves it."""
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
                found = found.merge(
                    decimal_evidence(clean_cells(pl.concat(frame.get_columns()).unique()))
                )
            if found.proven:
                break
        return found

    def mark(self, evidence: DecimalEvidence) -> DecimalMark:
        """The decimal mark to read this file by, on this evidence."""
        if evidence.proven:
            return (
                DecimalMark(min(evidence.proven), True)
                if len(evidence.proven) == 1
                else DecimalMark()
            )
        # Semicolons go with decimal commas, so there even a plain 1.200 needs a second look.
        return DecimalMark(
            None if self.separator == ";" or "," in (evidence.doubtful or "") else "."
        )

    def reconcile_mark(self, own: DecimalMark, usual: Notation) -> DecimalMark:
        """The mark to read by, if a model was fitted on a file that had the `usual` one."""
        if usual.decimal is None or own == DecimalMark(usual.decimal, True):
            return own
        is_other_dialect = len(self.names) > 1 and self.separator != usual.separator
        implied = {",": ".", ";": ","}.get(self.separator) if is_other_dialect else None
        is_clear = implied == own.sign if own.is_certain else implied in (None, usual.decimal)
        return own if is_clear else DecimalMark(is_contested=True)

    def _byte_chunks(self) -> Iterator[tuple[bytes, int]]:
        with self.path.open("rb") as raw:
            file: Any = gzip.open(raw) if self.path.suffix.lower() == ".gz" else raw  # noqa: SIM115
            # Polars takes only UTF-8, and no bare carriage return for a line's end.
            is_text = self._encoding or b"\n" not in file.peek(1)
            if is_text:
                file = io.TextIOWrapper(file, self._encoding or "utf-8")
            size, quote = _SAMPLE_BYTES, '"' if is_text else b'"'
            while (parts := [self._read_whole_lines(file, size)])[0]:
                quotes = parts[0].count(quote) if quote in parts[0] else 0
                while quotes % 2 and len(parts) < _QUOTED_LINES and (line := self._read_line(file)):
                    parts.append(line)
                    quotes += line.count(quote)
                chunk = "".join(parts).encode() if is_text else b"".join(parts)
                yield _trimmed(chunk) if len(parts[0]) < size else chunk, raw.tell()
                size = _CHUNK_BYTES

    def _read_whole_lines(self, file: Any, size: int) -> Any:
        """So much, and the rest of its last line."""
        if not isinstance(file, io.BufferedReader):
            return file.read(size) + self._read_line(file)
        start = file.tell()  # to look ahead costs less than to join two pieces
        file.seek(start + size)
        size += len(self._read_line(file))
        file.seek(start)
        return file.read(size)

    def _read_line(self, file: Any) -> Any:
        if len(line := file.readline(_LONGEST_LINE)) == _LONGEST_LINE:
            raise InputError(f"{self.path} has a line of over {_LONGEST_LINE:,} characters")
        return line

    def _parse(self, chunk: bytes, schema: dict[str, Any]) -> pl.DataFrame:
        # Each try copes with more and takes longer. Words such as NA, once met, are expected.
        tries = [(schema, None), (schema, MISSING_WORDS), (dict.fromkeys(schema, pl.String), None)]
        for types, words in tries[::2] if self._keeps_words else tries[self._has_words :]:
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
            self._has_words |= bool(words)
            if self._is_regular(chunk, frame):
                return frame.rechunk()
            break
        return self._parse_by_rows(chunk.decode())

    def _is_regular(self, chunk: bytes, frame: pl.DataFrame) -> bool:
        """Polars fills short rows up in silence, and lets a quote run over other rows."""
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
        """All cells as text. This is slower, but copes with more and can say what is wrong."""
        width, separator, rows = len(self.names), self.separator, []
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
                later = "".join(each + separator for each in row)[:-1].splitlines()[1:]
                cells = (line.split(separator) for line in later)
                if any(len(each) == width and any(map(looks_numeric, each)) for each in cells):
                    self._refuse(row, "opens a quote that runs over other rows")
        columns = zip(*rows, strict=True) if rows else [()] * width
        return pl.DataFrame(
            [pl.Series(*each, pl.String) for each in zip(self.names, columns, strict=True)]
        )

    def _refuse(self, row: list[str], why: str) -> None:
        raise InputError(f"in {self.path}, the row {self.separator.join(row)[:80]!r} {why}")


def _trimmed(end: bytes) -> bytes:
    """The end of a file without the empty rows that a spreadsheet leaves there."""
    length = len(end.rstrip(b" ,;|\t\r\n"))
    return end[:length] + b"".join(end[length:].splitlines(keepends=True)[: min(length, 1)])
