"""`jaxreg fit`: from files to a report, a saved model and a figure."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from jaxreg.backend import find_device
from jaxreg.cli import report
from jaxreg.cli.files.training_table import (
    CLASSIFIERS,
    FrameBatch,
    TableOptions,
    TrainingTable,
    concat_batches,
)
from jaxreg.cli.options import FitOutcome, ModelOptions, SolverOptions, fit_model
from jaxreg.cli.terminal import progress, require_writable, say
from jaxreg.data.missing import MissingCounts
from jaxreg.data.schema import ColumnEncoding, Encoding
from jaxreg.data.splits import MOST_STREAM_FOLDS, StreamFolds, equal_folds
from jaxreg.errors import require_count

_STREAMED_CELLS = 2**22  # under squared loss, for which that is no slower
_HELD_CELLS = 2**27  # for a job with several passes, each of which would parse the file again
_NARROW = 200
_PLOTTED_ROWS = 50_000


def fit_files(
    patterns: Sequence[str],
    reading: TableOptions,
    model: ModelOptions,
    solver: SolverOptions,
    seed: int,
    device: str | None,
    out: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    place = find_device(device)
    dataset = TrainingTable(patterns, reading, model.loss)
    require_writable([out, plot], dataset.table.paths)
    if plot:
        from jaxreg.cli import figure  # matplotlib is slow to import

        figure.format_of(plot)
    batches: Any
    if _is_worth_streaming(dataset, model, solver):
        batches = _StreamedBatches(dataset, keeps_sample=bool(plot))
        cv = _folds_as_in_memory(batches, model, seed) if model.is_tuned else None
        # The parser has the cores, and BLAS's idle threads would spin on them.
        with threadpool_limits(1 if len(dataset.roles.inputs) < _NARROW else None):
            outcome = fit_model(
                batches, model, solver, seed, cv, device=place, **encoding_arguments(dataset)
            )
    else:
        rows = read_all_rows(dataset)
        outcome = fit_model(rows, model, solver, seed, device=place, **encoding_arguments(dataset))
        batches = [rows].copy
    outcome = record_file_details(outcome, dataset)
    if out:
        outcome.fit.save(out)
    if plot:
        figure.draw(
            outcome,
            concat_batches(batches.sample) if isinstance(batches, _StreamedBatches) else rows,
            plot,
        )
    if as_json:
        say(json.dumps(report.as_json(outcome, batches)))
    else:
        say(report.as_report(outcome, batches, dataset.roles.target))
    for note in dataset.notes + report.notes_on(outcome):
        say(note, to_stderr=as_json)


def _is_worth_streaming(dataset: TrainingTable, model: ModelOptions, solver: SolverOptions) -> bool:
    inputs = len(dataset.roles.inputs)
    if solver.name != "exact" or model.loss == "quantile" or model.folds == "loo":
        return False
    if int(model.folds or 0) > MOST_STREAM_FOLDS:
        return False
    least = _STREAMED_CELLS if model.loss == "squared" and not model.is_tuned else _HELD_CELLS
    return dataset.rows > 4 * inputs and dataset.rows * (inputs + 1) > least


class _StreamedBatches:
    """The table's batches afresh at each call, with a progress bar."""

    def __init__(self, dataset: TrainingTable, keeps_sample: bool) -> None:
        self._dataset, self._keeps_sample, self._count = dataset, keeps_sample, 0
        self.sample: list[FrameBatch] = []

    def __call__(self) -> Iterator[FrameBatch]:
        self._count += 1
        step = self._dataset.rows // _PLOTTED_ROWS + 1
        with progress(f"Pass {self._count}", self._dataset.table.size) as advance:
            for batch in self._dataset.batches(advance):
                if self._keeps_sample and self._count == 1:
                    self.sample.append(batch.take(np.arange(0, len(batch.y), step)))
                yield batch


def _folds_as_in_memory(batches: _StreamedBatches, model: ModelOptions, seed: int) -> StreamFolds:
    """The folds that `tune` would deal if it held the rows. They take a pass to count those."""
    count, classes = 5 if model.folds is None else model.folds, None
    require_count("cv", count, least=2)
    require_count("seed", seed, least=0)
    if model.loss in CLASSIFIERS:
        labels = concat_batches([FrameBatch(None, each.y, each.weights) for each in batches()])
        classes = labels.y.rank("dense").to_numpy()
        is_used = _has_weight(labels)
    else:
        is_used = np.concatenate(list(map(_has_weight, batches())))
    groups = equal_folds(is_used, int(count), seed, classes).group
    return StreamFolds(int(count), seed, groups.astype(np.int8) % int(count))


def _has_weight(batch: FrameBatch) -> np.ndarray:
    return np.ones(len(batch.y), bool) if batch.weights is None else batch.weights.to_numpy() > 0


def read_all_rows(dataset: TrainingTable) -> FrameBatch:
    with progress("Reading", dataset.table.size) as advance:
        return dataset.whole(advance)


def encoding_arguments(dataset: TrainingTable) -> dict[str, Any]:
    """How the library is to take the rows. Those that had to go have been dropped already."""
    missing = "mean" if dataset.missing == "mean" else "raise"
    return {"categorical": dataset.categorical, "missing": missing}


def record_file_details(outcome: FitOutcome, dataset: TrainingTable) -> FitOutcome:
    """The outcome with a fit that knows how the table was written, and what was dropped from it."""
    fit, terms = outcome.fit, outcome.fit._schema
    if dataset.dropped and dataset.missing == "drop":  # it goes on dropping rows when it predicts
        inputs = (
            terms.encoding.inputs
            if terms.encoding
            else tuple(map(ColumnEncoding, terms.input_names))
        )
        terms = replace(terms, encoding=Encoding(inputs, "drop"))
    inference = replace(
        fit._inference, gaps=fit._inference.gaps.merge(MissingCounts(dataset.dropped))
    )
    fit = replace(fit, _schema=terms, _inference=inference, _notations=dataset.notations)
    return outcome._replace(fit=fit)
