"""`jaxreg fit`: fit a model to files, then print, save and draw it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import jaxreg
from jaxreg.backend import find_device
from jaxreg.cli import report
from jaxreg.cli.files.columns import input_encodings
from jaxreg.cli.files.training_table import Batches, FrameBatch, TrainingTable, concat_batches
from jaxreg.cli.options import ModelOptions, SolverOptions, TableOptions
from jaxreg.cli.report import FitOutcome
from jaxreg.cli.terminal import progress, require_writable, say
from jaxreg.data.encoding import Encoding
from jaxreg.data.missing import MissingCounts
from jaxreg.data.splits import DEFAULT_FOLDS, MOST_STREAM_FOLDS, StreamFolds, equal_folds
from jaxreg.errors import require_count
from jaxreg.model.features import Polynomial

# A table with more cells than this is streamed. Under squared loss, streaming is no slower.
_STREAMED_CELLS = 2**22
_HELD_CELLS = 2**27  # the same limit for a fit with several passes, which each parse the file
_NARROW_INPUTS = 200  # with fewer, BLAS's idle threads would spin on the cores that parse the file
_PLOTTED_ROWS = 50_000


def fit_files(
    patterns: Sequence[str],
    table_options: TableOptions,
    model: ModelOptions,
    solver: SolverOptions,
    seed: int,
    device_name: str | None,
    out: Path | None,
    plot: Path | None,
    as_json: bool,
    exponentiate: bool = False,
) -> None:
    device = find_device(device_name)
    table = TrainingTable(patterns, table_options, model.make_loss())
    require_writable([out, plot], table.files.paths)
    if plot:
        report.figure_format(plot)  # refuses a bad name before the work is done
    arguments = {"device": device, **table.encoding_arguments}
    if _is_worth_streaming(table, model, solver):
        stream = _StreamedBatches(table, keeps_sample=bool(plot))
        folds = _folds_as_in_memory(stream, model, seed) if model.is_tuned else None
        with threadpool_limits(1 if len(table.roles.inputs) < _NARROW_INPUTS else None):
            outcome = fit_model(stream, model, solver, seed, folds, **arguments)
        batches: Batches = stream
        plotted = stream.sample
    else:
        rows = read_all_rows(table)
        outcome = fit_model(rows, model, solver, seed, **arguments)
        batches = plotted = [rows]
    outcome = record_file_details(outcome, table)
    if out:
        outcome.fit.save(out)
    if plot:
        report.draw(outcome, concat_batches(plotted), plot)
    if as_json:
        say(json.dumps(report.as_json(outcome, batches)))
    else:
        say(report.as_report(outcome, batches, table.roles.target, exponentiate))
    for note in table.notes + report.notes_on(outcome):
        say(note, to_stderr=as_json)


def fit_model(
    rows: "FrameBatch | _StreamedBatches",
    model: ModelOptions,
    solver: SolverOptions,
    seed: int,
    folds: StreamFolds | None = None,
    **arguments: Any,
) -> FitOutcome:
    """Call `jaxreg.tune`, `jaxreg.fit` or both, as the options require, with these `arguments`.

    `folds` takes the place of the model's number of folds.
    """
    if isinstance(rows, FrameBatch):
        X, y = rows.X, rows.y
        arguments |= {"weights": rows.weights, "offset": rows.offset}
    else:
        X, y = rows.__iter__, None  # the library calls this for each pass
    arguments |= {
        "loss": model.make_loss(),
        "intercept": model.intercept,
        "features": None if model.degree == 1 else Polynomial(model.degree),
        "scale": model.scaling,
    }
    descent = solver.make()
    lam = model.lam
    tuning = None
    if model.is_tuned:
        penalty = model.make_penalty(1.0)
        tuning = jaxreg.tune(X, y, penalty=penalty, cv=folds or model.folds, seed=seed, **arguments)
        if descent is None:
            return FitOutcome(tuning.best, tuning)
        lam = tuning.best_lambda
        arguments["loss"] = tuning.best.loss
    penalty = model.make_penalty(lam)
    fit = jaxreg.fit(X, y, penalty=penalty, solver=descent, cov=model.cov, **arguments)
    return FitOutcome(fit, tuning)


def _is_worth_streaming(table: TrainingTable, model: ModelOptions, solver: SolverOptions) -> bool:
    loss = model.make_loss()
    if solver.name != "exact" or not loss.is_smooth or model.folds == "loo":
        return False
    if int(model.folds or 0) > MOST_STREAM_FOLDS:
        return False
    limit = _STREAMED_CELLS if loss.is_quadratic and not model.is_tuned else _HELD_CELLS
    rows, inputs = table.estimated_rows, len(table.roles.inputs)
    is_tall = rows > 4 * inputs
    return is_tall and rows * (inputs + 1) > limit


class _StreamedBatches:
    """An iterable that rereads the table for each pass, and can keep a sample of rows to plot."""

    def __init__(self, table: TrainingTable, keeps_sample: bool) -> None:
        self._table = table
        self._keeps_sample = keeps_sample
        self._passes = 0
        self.sample: list[FrameBatch] = []

    def __iter__(self) -> Iterator[FrameBatch]:
        self._passes += 1
        step = self._table.estimated_rows // _PLOTTED_ROWS + 1
        with progress(f"Pass {self._passes}", self._table.files.size) as advance:
            for batch in self._table.batches(advance):
                if self._keeps_sample and self._passes == 1:
                    self.sample.append(batch.take(np.arange(0, len(batch.y), step)))
                yield batch


def _folds_as_in_memory(batches: Batches, model: ModelOptions, seed: int) -> StreamFolds:
    """Return the folds that `tune` would choose if it held the rows. This takes one pass."""
    count = DEFAULT_FOLDS if model.folds is None else model.folds
    require_count("cv", count, least=2)
    require_count("seed", seed, least=0)
    if model.make_loss().is_classifier:
        labels = concat_batches([FrameBatch(None, each.y, each.weights) for each in batches])
        classes = labels.y.rank("dense").to_numpy()
        is_used = _has_weight(labels)
    else:
        classes = None
        is_used = np.concatenate(list(map(_has_weight, batches)))
    groups = equal_folds(is_used, int(count), seed, classes).group
    return StreamFolds(int(count), seed, groups.astype(np.int8) % int(count))


def _has_weight(batch: FrameBatch) -> np.ndarray:
    return np.ones(len(batch.y), bool) if batch.weights is None else batch.weights.to_numpy() > 0


def read_all_rows(table: TrainingTable) -> FrameBatch:
    with progress("Reading", table.files.size) as advance:
        return table.whole(advance)


def record_file_details(outcome: FitOutcome, table: TrainingTable) -> FitOutcome:
    """Add to the fit how the table's cells were written, and how many rows were dropped."""
    fit = outcome.fit
    schema = fit._schema
    if table.dropped and table.missing == "drop":  # the fit will then drop such rows to predict
        schema = replace(schema, encoding=Encoding(input_encodings(schema), "drop"))
    counts = fit._inference.missing_counts.merge(MissingCounts(table.dropped))
    inference = replace(fit._inference, missing_counts=counts)
    fit = replace(fit, _schema=schema, _inference=inference, _notations=table.notations)
    return outcome._replace(fit=fit)
