"""`jaxreg fit`: from files to a report, a saved model and a figure."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxreg.cli import report
from jaxreg.cli.recipe import Model, Solver, fit_rows
from jaxreg.cli.terminal import progress, require_writable, say
from jaxreg.files.dataset import Batch, Dataset
from jaxreg.files.roles import Reading


def fit_files(
    patterns: Sequence[str],
    reading: Reading,
    model: Model,
    solver: Solver,
    seed: int,
    out: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    dataset = Dataset(patterns, reading, model.loss)
    require_writable([out, plot], dataset.table.paths)
    if plot:
        from jaxreg.cli import figure  # matplotlib is slow to import

        figure.format_of(plot)
    rows, keywords = read_whole(dataset, reading)
    outcome = fit_rows(rows, model, solver, seed, **keywords)
    if out:
        outcome.fit.save(out)
    if plot:
        figure.draw(outcome, rows, plot)
    if as_json:
        say(json.dumps(report.as_json(outcome, rows)))
    else:
        say(report.as_report(outcome, rows, dataset.roles.target))
    for note in dataset.notes + report.notes_on(outcome):
        say(note, to_stderr=as_json)


def read_whole(dataset: Dataset, reading: Reading) -> tuple[Batch, dict[str, Any]]:
    """The rows, and the keywords with which the library is to take them."""
    with progress("Reading", dataset.table.size) as advance:
        rows = dataset.whole(advance)
    missing = reading.missing if dataset.dropped or reading.missing == "mean" else "raise"
    return rows, {"categorical": dataset.roles.categorical, "missing": missing}
