"""Noticing a spreadsheet's row of totals, which a fit would take for one more observation."""

import numpy as np
import polars as pl

from jaxreg.cli.files.columns import any_of
from jaxreg.cli.files.roles import INDEX_NAME
from jaxreg.cli.files.tables import Chunk
from jaxreg.errors import InputError

_MAYBE = r"(?i)^\s*((grand |sub-?)?totals?|sum|all):?\s*$"  # a firm may be called Total
_SURELY = r"(?i)^\s*(grand |sub-?)totals?:?\s*$"


class Totals:
    def __init__(self) -> None:
        self._sums = np.zeros(1)  # of each column, over the file's rows so far

    def refuse(self, chunk: Chunk, columns: list[pl.Series]) -> None:
        """Refuse a row whose label is a total's, if it is the index or the row adds others up."""
        numbers = [each for each in columns if each.dtype.is_numeric()]
        self._sums = self._sums * bool(chunk.start) + np.array(
            [each.sum() for each in numbers], float
        )
        text = [each for each in chunk.frame if each.dtype == pl.String]
        flags = [cells.str.contains(_MAYBE).fill_null(False) for cells in text]
        if not any(each.any() for each in flags):
            return
        rows = any_of(flags).arg_true()
        values = (
            np.array([each[rows].to_numpy() for each in numbers], float).reshape(-1, len(rows)).T
        )
        # Rows of averages may follow, so try the rows above as well as all the others.
        below = np.array([each.fill_null(0).cum_sum(reverse=True)[rows] for each in numbers], float)
        others = self._sums - np.array([values, below.reshape(-1, len(rows)).T])
        adds_up = (abs(others - values) < 0.01 * abs(values)).any(axis=(0, 2))
        for cells, is_labelled in zip(text, flags, strict=True):
            is_index = cells.name == chunk.frame.columns[0] and INDEX_NAME.fullmatch(cells.name)
            is_total = is_labelled if is_index else cells.str.contains(_SURELY)
            if is_labelled.sum() == 1 and chunk.start + len(cells) > 2:
                is_total = is_total | is_labelled & bool(
                    adds_up[is_labelled[rows].to_numpy()].any()
                )
            for label in cells.filter(is_total):
                raise InputError(f"the row labelled {label!r} sums up others; remove it")
