"""A fit in words, and as JSON."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxreg.cli.files.header import unescape_name
from jaxreg.cli.files.training_table import FrameBatch
from jaxreg.cli.options import FitOutcome
from jaxreg.cli.terminal import keywords_as_options
from jaxreg.inference.summary import as_text
from jaxreg.text import printable

Batches = Callable[[], Iterable[FrameBatch]]


def as_json(outcome: FitOutcome, rows: Batches) -> dict[str, Any]:
    fit = outcome.fit
    result = {
        "n_obs": fit.n_obs,
        "intercept": np.asarray(fit.intercept).tolist(),
        "coef": dict(zip(fit.names, fit.coef.tolist(), strict=True)),
    }
    if fit.classes is None:
        result["r_squared"] = finite_or_none(_score(fit, rows))
    else:
        result |= {"classes": fit.classes.tolist(), "accuracy": _score(fit, rows)}
    if fit.penalty is not None:
        result["lambda"] = float(fit.penalty.lam)
    if fit.history is not None:
        result |= {"steps": len(fit.history) - 1, "converged": fit.converged}
    return result


def as_report(outcome: FitOutcome, rows: Batches, target: str) -> str:
    fit, lines = outcome.fit, [f"Target: {printable(unescape_name(target))}"]
    if fit.classes is not None and not fit.loss.is_joint:
        lines[0] += ", the log-odds of {1!r} against {0!r}".format(*fit.classes.tolist())
    if not fit.converged:
        lines += [f"Unfinished gradient descent on {fit.n_obs:,} rows", "", *_estimates(fit)]
    else:
        each = range(len(fit.classes)) if fit.loss.is_joint else [None]
        lines.append("\n\n".join(as_text(fit.summary(target=k), len(fit.names) + 1) for k in each))
    if fit.classes is not None:
        lines.append(f"Accuracy on these rows {_score(fit, rows):.6g}")
    if fit.penalty is not None:
        how = ", chosen by cross-validation" * bool(outcome.tuning)
        lines.append(f"{type(fit.penalty).__name__} penalty, λ = {float(fit.penalty.lam):.6g}{how}")
        if fit.scaling is not None:
            lines.append("The penalty is on scaled columns; the estimates are in their own units.")
    return "\n".join(lines)


def notes_on(outcome: FitOutcome) -> list[str]:
    fit, notes = outcome.fit, []
    if fit.penalty is None and fit.history is None and fit.rank not in (None, len(fit.names)):
        notes.append(
            f"Only {fit.rank} of the {len(fit.names)} columns are independent; "
            "these are the smallest coefficients that fit."
        )
    return notes + [keywords_as_options(str(fit.diagnosis))] * (fit.history is not None)


def finite_or_none(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if math.isfinite(value) else None


def _score(fit: Any, rows: Batches) -> float:
    """R², or a classifier's accuracy."""
    if fit.loss.is_quadratic and fit.converged:  # which needs no pass over the rows
        found = fit._inference.estimate
        return 1 - found.rss[0] / found.tss[0] if found.tss[0] > 0 else math.nan
    sums, origin = np.zeros(4), None
    for X, y, weights, offset in (batch for batch in rows() if len(batch.y)):
        y, predicted = y.to_numpy(), fit.predict(X, offset)
        if fit.classes is None:
            origin = y[0] if origin is None else origin
            terms = [(y - predicted) ** 2, y - origin, (y - origin) ** 2]
        else:
            terms = [y == predicted] * 3
        weights = np.ones(len(y)) if weights is None else weights.to_numpy()
        sums += [weights.sum(), *(weights @ each for each in terms)]
    first, mean, square = sums[1:] / sums[0]
    if fit.classes is not None:
        return float(first)
    return 1 - first / (square - mean**2) if square > mean**2 else math.nan


def _estimates(fit: Any) -> list[str]:
    names = ["(intercept)", *map(printable, fit.names)]
    values = np.concatenate([[fit.intercept], fit.coef]).reshape(len(names), -1)
    width = max(map(len, names))
    return [
        name.ljust(width) + "".join(f"{value:14.6g}" for value in row)
        for name, row in zip(names, values, strict=True)
    ]
