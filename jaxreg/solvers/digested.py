"""A design whose passes read a digest, and that knows when the rows themselves are needed."""

import math
from copy import copy

import numpy as np
from numpy import ndarray

from jaxreg.core.factor import norms
from jaxreg.core.twofloat import TwoFloat
from jaxreg.data.arrays import EPS
from jaxreg.data.rows import Chunk
from jaxreg.data.scattered.rows import Scattered
from jaxreg.solvers.design import Design
from jaxreg.solvers.digest import Digest
from jaxreg.solvers.estimate import Estimate
from jaxreg.solvers.summary import Summary, sum_squares

# Estimated errors of the coefficients, each relative to its size.
_WORTH_A_PASS = 1e-11
_NOT_GOOD_ENOUGH = 1e-9


def stand_in_rows(digest: Digest, design: Design) -> ndarray:
    """Rows with the cross-products of the design's Z. A classifier's targets are left zero."""
    Z = np.zeros((len(digest.R), design.width + 1 - design.lead))
    width = digest.inputs if digest.layout.classes is not None else Z.shape[1]
    shift = digest.shift.copy()
    shift[1:width] = design.shift[design.lead : design.lead + width - 1]
    Z[:, :width] = digest.about(shift)[:, :width]
    return Z[:, 1 - design.lead :]


def summary_of(digest: Digest, design: Design) -> Summary:
    A, T = np.split(stand_in_rows(digest, design), [design.inputs], axis=1)
    return Summary(A.T @ A, A.T @ T, sum_squares(T))


class DigestedDesign(Design):
    def __init__(self, full: Design, digest: Digest) -> None:
        assert isinstance(full.rows, Scattered)
        vars(self).update(vars(full), rows=full.rows.digested())
        self._full, self._source = full, full.rows.source
        self._Z = stand_in_rows(digest, full)

    def unweighted(self, block: Chunk) -> ndarray:
        return self._Z.copy()

    def exact(self, block: Chunk) -> TwoFloat:
        return TwoFloat.of(self._Z.copy())

    def in_full(self, why: str) -> Design:
        self._source.require_repeat(why)
        return copy(self._full)

    def suffices_for(self, estimate: Estimate) -> bool:
        slopes, intercept = self._errors(estimate)
        if self._source.can_repeat:
            return max(slopes, intercept) <= _WORTH_A_PASS
        # An intercept that is small beside the terms it balances has no more digits to give.
        return slopes <= _NOT_GOOD_ENOUGH

    def _errors(self, estimate: Estimate) -> tuple[float, float]:
        """What rounding in the digest does to w and to b, relative to their sizes."""
        assert estimate.covariance_factor is not None
        B, theta, lead, p = (
            estimate.covariance_factor.inverse_factor,
            estimate.covariance_factor.theta,
            self.lead,
            self.inputs,
        )
        lengths, L = norms(self._Z), B.copy()
        L[:lead] -= self.shift[:p] @ B  # from θ to b
        size, n = norms(lengths[:p, None] * theta) + lengths[p:], self.rows.n_obs
        gain, noise = norms(L.T)[:, None], np.sqrt(estimate.rss / n)
        # Rounding moves the fitted values, and it tilts the columns towards the residuals.
        errors = gain * size * min(math.sqrt(p / n), 1)
        errors += norms((lengths[:p, None] * B) @ L.T)[:, None] * noise * math.sqrt(p)
        errors[:lead] += size / math.sqrt(self.rows.total_weight)  # the means' own
        errors *= EPS

        # A coefficient near zero is judged beside the others, and b by its standard error too.
        values = abs(np.vstack([estimate.b[None][:lead], estimate.w]))
        minor = 1e-2 * size / np.where(lengths[:p] > 0, lengths[:p], np.inf)[:, None]
        beside = np.minimum(minor, 0.1 * values[lead:].max(axis=0, initial=0))
        least = np.where(values < 1e3 * errors, minor, beside)
        least[:lead] = np.maximum(least[:lead], gain[:lead] * noise)
        shares = errors / np.maximum(values, least + 1e-300)
        return float(shares[lead:].max(initial=0)), float(shares[:lead].max(initial=0))
