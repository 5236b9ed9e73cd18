"""The log-likelihood and the deviance of a finished fit."""

import numpy as np
from numpy import ndarray

from jaxreg.data.rows import Chunk
from jaxreg.solvers.estimate import LikelihoodSums
from jaxreg.solvers.newton import Newton


def likelihood(solved: list[Newton]) -> LikelihoodSums:
    value, least = np.transpose([_totals(newton) for newton in solved])
    return LikelihoodSums(-value, 2 * np.maximum(value - least, 0))


def _totals(newton: Newton) -> ndarray:
    """The weighted sum of the losses, and that of a model that fits every row as well as can be."""
    table, loss, total = newton.table, newton.loss, newton.table.rows.total_weight
    value, rounding = newton.value()
    if loss.is_classifier:
        return np.array([total * value, 0.0])

    # The solver's last pass has the sum already, but for a term in y alone.
    rows = table.rows
    y = rows.y[:, 0] if rows.y.shape[1] == 1 and rows.n_obs == len(rows.y) else None
    if (
        y is not None
        and rounding < 1e-13
        and y.max() < 2**16
        and (y == (whole := y.astype(int))).all()
    ):
        weights = np.bincount(whole, rows.weights)
        counts = np.arange(len(weights), dtype=float)
        least = weights @ loss.value(loss.link(counts), counts)
        omitted = least - weights @ loss.evaluate(loss.link(counts), counts)[0]
        return np.array([total * value + omitted, least])

    def visit(block: Chunk) -> ndarray:
        weights = np.ones(len(block.y)) if block.weights is None else block.weights
        predictions = table.predict(block, newton.theta), loss.link(block.y)
        return np.array([weights @ loss.value(each, block.y)[:, 0] for each in predictions])

    return table.reduce(visit, np.add)
