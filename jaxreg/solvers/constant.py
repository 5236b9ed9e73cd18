"""Whether the columns of a fit without an intercept add up to a constant all the same."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.errors import ConvergenceError
from jaxreg.solvers.design import Design
from jaxreg.solvers.direct import whiten
from jaxreg.solvers.estimate import Dependence
from jaxreg.solvers.summary import Summary, read_whole, summarise

_CLEARLY_INDEPENDENT = 1e-2  # a column's part outside the earlier ones, relative to its length


class Constant(NamedTuple):
    """What statistics about the mean need to know of columns that span a constant."""

    means: ndarray  # of the columns
    spread: ndarray  # their sums of squares about those means; NaN for the ones that span it
    tss: ndarray  # the same for the targets


def find_constant(design: Design) -> Constant | None:
    """Look for a column of ones, every level of a factor, or shares that add up to a whole.

    With more columns than rows any columns would do, so then only the first two count.
    """
    centred, p = design.centred, design.centred.inputs
    if centred.is_wide:
        Z, squares = read_whole(centred)
        sums, dependence = Z[:, 0] @ Z, None
    else:
        summary = summarise(centred)
        squares, sums = summary.moments
        dependence = _find_dependence(centred, summary)

    weight, spread = centred.rows.total_weight, centred.about_mean(squares, sums)
    means, noise = (centred.shift + sums / weight)[:p], centred.noise(np.sqrt(squares[:p]))
    is_constant = (spread[:p] <= noise**2) & (abs(means) * math.sqrt(weight) > 10 * noise)
    is_constant = (is_constant | ((spread[:p] == 0) & (means != 0)))[1:]
    encoding = centred.rows.terms.encoding
    has_all_levels = centred.is_wide and encoding is not None and bool(encoding.categorical)
    if not (is_constant.any() or has_all_levels or (dependence and dependence.involves_intercept)):
        return None
    if dependence:
        spread[dependence.dependent] = spread[dependence.basis[dependence.mix.any(axis=1)]] = np.nan
    return Constant(means[1:], spread[1:p], spread[p:])


def _find_dependence(centred: Design, summary: Summary) -> Dependence | None:
    """Apply the rank rule, unless a Cholesky factor shows at less cost that it would find none."""
    with suppress(np.linalg.LinAlgError):
        pivots = np.linalg.cholesky(summary.gram).diagonal()
        if (pivots > _CLEARLY_INDEPENDENT * np.sqrt(summary.gram.diagonal())).all():
            return None
    with suppress(ConvergenceError):  # only a penalised fit gets this far with such columns
        return whiten(centred, summary, np.zeros(centred.inputs), None).dependence
    return None
