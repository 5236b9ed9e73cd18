"""`jaxreg fit`: from files to a report, a saved model and a figure."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from jaxreg.cli import report
from jaxreg.cli.recipe import Model, Solver, fit_rows
from jaxreg.cli.terminal import progress, require_writable, say
from jaxreg.core.devices import find_device
from jaxreg.files.dataset import Batch, Dataset, joined
from jaxreg.files.roles import Reading

_STREAMED_CELLS = 2**22  # under squared loss, for which that is no slower
_HELD_CELLS = 2**27  # under another, whose every pass would parse the file again
_NARROW = 200
_PLOTTED_ROWS = 50_000


def fit_files(
    patterns: Sequence[str],
    reading: Reading,
    model: Model,
    solver: Solver,
    seed: int,
    device: str | None,
    out: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    place = find_device(device)
    dataset = Dataset(patterns, reading, model.loss)
    require_writable([out, plot], dataset.table.paths)
    if plot:
        from jaxreg.cli import figure  # matplotlib is slow to import

        figure.format_of(plot)
    batches: Any
    if _is_worth_streaming(dataset, model, solver):
        batches = _Passes(dataset, keeps_sample=bool(plot))
        missing = "mean" if reading.missing == "mean" else "raise"
        keywords = {"categorical": dataset.roles.categorical, "missing": missing}
        # The parser has the cores, and BLAS's idle threads would spin on them.
        with threadpool_limits(1 if len(dataset.roles.inputs) < _NARROW else None):
            outcome = fit_rows(batches, model, solver, seed, device=place, **keywords)
    else:
        rows, keywords = read_whole(dataset, reading)
        batches, outcome = (
            lambda: [rows],
            fit_rows(rows, model, solver, seed, device=place, **keywords),
        )
    if out:
        outcome.fit.save(out)
    if plot:
        figure.draw(outcome, joined(batches.sample) if isinstance(batches, _Passes) else rows, plot)
    if as_json:
        say(json.dumps(report.as_json(outcome, batches)))
    else:
        say(report.as_report(outcome, batches, dataset.roles.target))
    for note in dataset.notes + report.notes_on(outcome):
        say(note, to_stderr=as_json)


def _is_worth_streaming(dataset: Dataset, model: Model, solver: Solver) -> bool:
    inputs = len(dataset.roles.inputs)
    if solver.name != "exact" or model.loss == "quantile" or model.folds == "loo":
        return False
    least = _STREAMED_CELLS if model.loss == "squared" else _HELD_CELLS
    return dataset.rows > 4 * inputs and dataset.rows * (inputs + 1) > least


class _Passes:
    """The table's batches afresh at each call, with a progress bar."""

    def __init__(self, dataset: Dataset, keeps_sample: bool) -> None:
        self._dataset, self._keeps_sample, self._count = dataset, keeps_sample, 0
        self.sample: list[Batch] = []

    def __call__(self) -> Iterator[Batch]:
        self._count += 1
        step = self._dataset.rows // _PLOTTED_ROWS + 1
        with progress(f"Pass {self._count}", self._dataset.table.size) as advance:
            for batch in self._dataset.batches(advance):
                if self._keeps_sample and self._count == 1:
                    self.sample.append(batch.take(np.arange(0, len(batch.y), step)))
                yield batch


def read_whole(dataset: Dataset, reading: Reading) -> tuple[Batch, dict[str, Any]]:
    """The rows, and the keywords with which the library is to take them."""
    with progress("Reading", dataset.table.size) as advance:
        rows = dataset.whole(advance)
    missing = reading.missing if dataset.dropped or reading.missing == "mean" else "raise"
    return rows, {"categorical": dataset.roles.categorical, "missing": missing}
