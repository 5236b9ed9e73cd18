"""Which columns of a table a fit uses, and how each of them is read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

import polars as pl

from jaxreg.cli.files.columns import Amounts, Dates, Labels, Numbers, Reader, Survey, survey
from jaxreg.cli.files.header import Names
from jaxreg.cli.files.tables import Chunk, Table
from jaxreg.errors import InputError
from jaxreg.text import MOST_LEVELS, is_free_text

CLASSIFIERS = "logistic", "softmax"
INDEX_NAME = re.compile(r"Unnamed: [\d.]+|row\.?names|__index_level_\d+__")  # from pandas and R

_ID_NAME = re.compile(r"(?i:(.*[\W_])?id|id[\W_].*|index|row([\W_]?n.*)?|no\.?|#)|.*[a-z]I[dD]")
_MEASURE = re.compile(r"\D{0,4}\d[\d.,]*\D*")
_CODE = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d*[1-9]|\.0+)?")  # loses nothing as a number


@dataclass(frozen=True)
class Reading:
    """What the user says about a table."""

    target: str
    columns: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    weights: str | None = None
    offset: str | None = None
    missing: Literal["drop", "mean", "raise"] = "drop"
    decimal: str | None = None
    encoding: str | None = None
    date_format: str | None = None

    @property
    def named(self) -> list[str]:
        """The other columns that the user asks for by name."""
        given = [*self.columns, *self.exclude, *self.categorical, self.weights, self.offset]
        return [name for each in given if each for name in each.split(",")]


class Roles:
    """The user's names, found among the table's. `settle` then looks at its first rows."""

    def __init__(self, table: Table, reading: Reading, loss: str) -> None:
        names, self._table = table.names, table
        has_classes, self._has_counts = loss in CLASSIFIERS, loss == "poisson"
        self._reading, self._has_classes, self._first = reading, has_classes, names[0]
        known = Names(names)
        given = {"y": reading.target, "weights": reading.weights, "offset": reading.offset}
        self._others = {role: known.find(name) for role, name in given.items() if name is not None}
        self._chosen, excluded, self._insisted = map(
            known.find_all, (reading.columns, reading.exclude, reading.categorical)
        )
        self.target = self._others["y"]
        if self.target in (*self._chosen, reading.offset and self._others["offset"]):
            raise InputError(f"{self.target!r} is the target, so it cannot also be an input")
        skipped = {*excluded, *(() if self._chosen else self._others.values())}
        self._candidates = [name for name in self._chosen or names if name not in skipped]
        for name in {*self._insisted} - {*self._candidates, has_classes and self.target}:
            raise InputError(f"--categorical names {name!r}, which is not one of the inputs")
        self._places = {name: at for at, name in enumerate(names)}
        self.as_text = self._insisted
        self.inputs: list[Reader] = []
        self.others: dict[str, Reader] = {}
        self.categorical: list[str] = []
        self.notes: list[str] = []

    def settle(self, chunks: Sequence[Chunk], are_all: bool) -> None:
        """Choose each column's reader from these first rows, which may be all the rows."""
        categories = self._category_readers(chunks, are_all)
        for role, name in self._others.items():
            is_amount = role == "weights" or (role == "y" and self._has_counts)
            self.others[role] = (Amounts if is_amount else Numbers)(name)
        found = survey(self.target, chunks)
        if self.target in self._insisted:
            self.others["y"] = categories[self.target]
        elif self._has_classes:
            as_codes = Numbers(self.target, "correct it, or name the column in --categorical")
            self.others["y"] = as_codes if found.kind == "numbers" else Labels(self.target)
        elif found.kind == "text":
            self.others["y"] = Numbers(self.target, "for classes, use --loss logistic or softmax")
        for name in self._candidates:
            if name in categories:
                self.categorical.append(name)
                self.inputs.append(categories[name])
            elif reader := self._input(name, survey(name, chunks), chunks):
                self.inputs.append(reader)

    def _category_readers(self, chunks: Sequence[Chunk], are_all: bool) -> dict[str, Reader]:
        """Numbers where all the cells can be, so that 10 sorts after 9 and 1.0 is 1."""
        is_typed = not self._table.is_text and len(self._table.paths) == 1
        later = () if are_all or is_typed else self._table.chunks(self.as_text)  # 01 may come late
        codes, filled = set(self._insisted), set()
        for chunk in chain(chunks, later):
            for name in list(codes):
                found = survey(name, [chunk._replace(frame=chunk.frame[name].unique().to_frame())])
                if found.kind != "numbers" or not all(map(_CODE.fullmatch, found.texts)):
                    codes.remove(name)
                elif found.cells:
                    filled.add(name)
            if not codes:
                break
        return {
            name: Numbers(name) if name in codes & filled else Labels(name, is_verbatim=True)
            for name in self._insisted
        }

    def _input(self, name: str, found: Survey, chunks: Sequence[Chunk]) -> Reader | None:
        if name in self._table.index_names and not self._chosen:
            self.notes.append(f"Left out {name!r}, which the file calls its index.")
            return None
        if INDEX_NAME.fullmatch(name) and not self._chosen:
            is_index = name == self._first or name != f"Unnamed: {self._places[name]}"
            kind = "an unnamed index column" if is_index else "an unnamed column"
            self.notes.append(f"Left out column {self._places[name] + 1}, {kind}.")
            return None
        if why := self._unsuitable(name, found, chunks):
            if self._chosen:
                remedy = ", or name it in --categorical" * (found.kind == "text")
                raise InputError(f"column {name!r} holds {why}; leave it out{remedy}")
            self.notes.append(f"Left out {name!r}, which holds {why}.")
            return None
        if found.kind == "text":
            self.categorical.append(name)
            if 2 * sum(map(bool, map(_MEASURE.fullmatch, found.texts))) > len(found.texts):
                self.notes.append(f"Took {name!r} as categories, such as {found.texts[0]!r}.")
            return Labels(name)
        if found.kind == "dates":
            return Dates(name, self._reading.date_format, found.texts)
        if found.kind == "durations":
            return Reader(name)
        return Numbers(name, "correct it, or name the column in --exclude or --categorical")

    def _unsuitable(self, name: str, found: Survey, chunks: Sequence[Chunk]) -> str | None:
        if found.kind == "other":
            return f"values of the type {chunks[0].frame[name].dtype}"
        if not self._chosen and _ID_NAME.fullmatch(name) and _has_labels(name, chunks):
            return "row labels"
        count = len(found.texts)
        if found.kind == "text" and (
            count > MOST_LEVELS or is_free_text(count, found.cells) or count == found.cells > 2
        ):
            return f"row labels or free text ({count:,} different texts in {found.cells:,} cells)"
        return None


def _has_labels(name: str, chunks: Sequence[Chunk]) -> bool:
    """Whether each row has a whole number, or a text, of its own."""
    text = pl.concat([chunk.frame[name].cast(pl.String) for chunk in chunks]).str.strip_chars()
    text = text.filter(text != "")
    is_fraction = text.str.contains(r"^-?[0-9]*[.,][0-9]*[1-9]0*$")
    return text.n_unique() == len(text) > 2 and not is_fraction.any()
