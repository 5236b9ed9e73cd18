"""The route for ill-conditioned and rank-deficient columns: an orthogonal factor."""

import math

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.data.dataset import Chunk
from jaxreg.design.design import Design
from jaxreg.design.refinement import Dependence, InverseFactor, refine
from jaxreg.design.statistics import Summary, triangulate
from jaxreg.linalg.factors import inverse_cholesky, invert_upper, norms, qr_factor
from jaxreg.linalg.rank import (
    IndependentColumns,
    clean_mix,
    find_independent_columns,
    mix_noise,
    row_space,
)


def whiten_by_qr(design: Design, ridge: ndarray, unit: ndarray | None) -> InverseFactor:
    """A inverse factor that spans the solution of smallest ‖unit∘w‖."""
    inverse_factor = _whiten(
        design, triangulate(design, design.inputs), ridge, unit, is_rough=False
    )
    assert inverse_factor is not None
    return inverse_factor


def whiten_past_dependence(
    design: Design, summary: Summary, ridge: ndarray, unit: ndarray | None
) -> InverseFactor | None:
    """The same without the QR pass, if the only trouble is dependence, as in a set of dummies."""
    rows = summary.root(tolerance=1e-11)[:-1, : design.inputs]
    if len(rows) in (0, design.inputs):
        return None
    return _whiten(design, qr_factor(rows), ridge, unit, is_rough=True)


def _whiten(
    design: Design, R: ndarray, ridge: ndarray, unit: ndarray | None, is_rough: bool
) -> InverseFactor | None:
    """A rough R comes from the cross-products. None means that it did not suffice."""
    lead, d = design.lead, design.inputs - design.lead
    A = R[lead:, lead:]  # eliminating the column of ones has centred the others
    noise = design.noise(norms(R))[lead:]
    basis = find_independent_columns(A if len(A) else np.zeros((1, d)), noise)
    rank = int(basis.kept.sum())

    span, dependence = np.eye(d, rank), None
    if rank < d:
        basis = IndependentColumns(*(part[:rank] for part in basis))
        basis = basis._replace(inverse=basis.inverse[:, :rank])
        inputs = np.append(np.arange(lead), basis.columns + lead)
        independent = _with_intercept(R[:, inputs], lead, basis.inverse, is_rough)
        if is_rough and not independent.error < LARGEST_ERROR:
            return None
        mix, dependence, is_null = _relate_columns(design, R, basis, inputs, independent, noise)
        if is_rough and not is_null:
            return None
    if 0 < rank < d:
        unit = np.ones(d) if unit is None else unit
        span = row_space(mix / unit, basis.kept) / unit[:, None]
    stack = A @ span
    if ridge.any():
        stack = np.vstack([np.sqrt(ridge[lead:, None]) * span, stack])
    B = span @ invert_upper(np.linalg.qr(stack, mode="r"))
    return _with_intercept(R, lead, B, is_rough)._replace(dependence=dependence)


def _relate_columns(
    design: Design,
    R: ndarray,
    basis: IndependentColumns,
    inputs: ndarray,
    inverse_factor: InverseFactor,
    noise: ndarray,
) -> tuple[ndarray, Dependence, bool]:
    """Regress the dependent columns on the independent `inputs`, to full precision.

    The last result says whether the rows bear out that nothing but rounding is left of them.
    """
    lead = design.lead
    dependent = np.setdiff1d(np.arange(len(noise)), basis.columns)
    targets = dependent + lead

    def with_constant(mix: ndarray) -> ndarray:
        return np.vstack([(R[:lead, targets] - R[:lead, inputs[lead:]] @ mix) / R[:lead, :1], mix])

    mix, misfit = basis.mix.copy(), np.zeros(len(noise))
    if len(inputs):
        start, lengths = with_constant(mix[:, dependent]), norms(R[:, targets])
        if _holds_in_whole_numbers(design, start, inputs, targets):
            mix[:, dependent] = np.round(start[lead:])
        else:
            refined, rss = refine(
                design, inverse_factor, start, lengths, 0.0 * inputs, inputs, targets
            )
            mix[:, dependent], misfit[dependent] = refined.hi[lead:], np.sqrt(rss)
        mix = clean_mix(basis._replace(mix=mix), noise, misfit)

    relation, doubt = with_constant(mix[:, dependent]), mix_noise(basis, noise)[dependent]
    involves_intercept = False
    if lead:
        # The constant that each relation has in the unshifted columns, and its uncertainty.
        to_constant = np.append(1, -design.shift[inputs[1:]])
        constant = design.shift[targets] + to_constant @ relation
        is_real = np.abs(constant) > np.linalg.norm(to_constant @ inverse_factor.matrix) * doubt
        involves_intercept = bool((is_real & relation[1:].any(axis=0)).any())
    per_row = doubt / math.sqrt(design.rows.total_weight)
    return (
        mix,
        Dependence(inputs, targets, relation, per_row, involves_intercept),
        bool((misfit[dependent] <= doubt).all()),
    )


def _holds_in_whole_numbers(
    design: Design, mix: ndarray, inputs: ndarray, targets: ndarray
) -> bool:
    """Whether the rows obey the rounded relations exactly, as dummies and copies do.

    That takes a glance at the columns involved, where refining takes a pass in two floats.
    """
    lead, whole = design.lead, np.round(mix[design.lead :])
    is_plain = design.rows.is_local and design.rows.terms.features is None
    if not is_plain or abs(mix[lead:] - whole).max(initial=0) > 1e-9:
        return False
    (used,) = np.nonzero(whole.any(axis=1))
    columns = np.append(inputs[lead:][used], targets) - lead
    relation, is_copy = np.vstack([whole[used], -np.eye(len(targets))]), abs(whole).sum(axis=0) <= 1

    def extremes(block: Chunk) -> ndarray:
        X = block.X[:, columns].astype(np.float64, copy=False)
        left = X @ relation
        # Sums of whole numbers are not rounded, and nor is a copy less its original.
        is_exact = (is_copy.all() and not left.any()) or (
            (np.round(X) == X) & (abs(X) < 2**32)
        ).all()
        highest = np.array(
            [left.max(axis=0, initial=-np.inf), (-left).max(axis=0, initial=-np.inf)]
        )
        return highest if is_exact else highest + np.inf

    high, negated_low = design.rows.reduce(extremes, np.maximum)
    return bool((high == -negated_low).all() and (lead or not high.any()))


def _with_intercept(R: ndarray, lead: int, B: ndarray, is_rough: bool) -> InverseFactor:
    """Extend a inverse factor of the centred columns to the column of ones."""
    if lead:
        top = np.append(1, -R[0, 1:] @ B) / R[0, 0]
        B = np.vstack([top, np.pad(B, ((0, 0), (1, 0)))])
    inverse_factor = InverseFactor(B, norms(R), 0.0)
    error = (
        4 * EPS * inverse_factor.condition**2 if is_rough else 16 * EPS * inverse_factor.condition
    )
    return inverse_factor._replace(error=min(error, 1.0))


# The route for well-conditioned columns: a Cholesky factor of the cross-products.


LARGEST_ERROR = 1e-5  # beyond this, a QR pass is cheaper than the extra refinement
STATISTICS_ERROR = 1e-10  # allowed in the variances and in the residual sum of squares


def whiten_by_cholesky(design: Design, gram: ndarray, ridge: ndarray) -> InverseFactor | None:
    """The inverse Cholesky factor, unless it is too inaccurate or a direction may be null."""
    squares = gram.diagonal()
    constant = squares == 0
    scale = (squares + ridge + constant) ** -0.5
    scaled = gram * scale
    scaled *= scale[:, None]
    scaled.flat[:: len(gram) + 1] = 1  # what adding the ridge comes to, in these units
    inverse = inverse_cholesky(scaled)
    if inverse is None:
        return None
    error = 4 * EPS * float(np.vdot(inverse, inverse))
    if not error < LARGEST_ERROR:
        return None
    inverse *= scale[:, None]
    lengths = np.sqrt(squares)
    noise, dependence = design.noise(lengths), None
    if np.count_nonzero(constant):
        inverse, (dependent,) = inverse[:, ~constant], np.nonzero(constant)
        doubt = np.abs(design.shift[dependent]) * EPS
        dependence = Dependence(dependent[:0], dependent, np.zeros((0, len(doubt))), doubt, False)
    if (noise**2 @ inverse**2).max(initial=0) >= 1:
        return None
    return InverseFactor(inverse, lengths, error, dependence, is_cholesky=True)
