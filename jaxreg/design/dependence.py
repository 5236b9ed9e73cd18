"""The inverse factor of ill-conditioned or dependent columns, by a rank-revealing QR.

Where columns depend on each other, the factor spans the solution of smallest ‖scale∘w‖.
"""

import math

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.data.dataset import Chunk
from jaxreg.data.matrices import find_indicators
from jaxreg.design.design import Design
from jaxreg.design.refinement import refine
from jaxreg.linalg.factors import (
    LARGEST_ERROR,
    Dependence,
    InverseFactor,
    column_extremes,
    invert_upper,
    merge_extremes,
    norms,
    qr_factor,
)
from jaxreg.linalg.rank import (
    IndependentColumns,
    clean_mix,
    find_independent_columns,
    mix_noise,
    row_space,
)


def factor_by_qr(design: Design, ridge: ndarray, scale: ndarray | None) -> InverseFactor:
    """Factor the rows themselves, which takes a pass and always succeeds."""
    R = design.triangular_factor(design.n_params)
    factor = _invert_triangle(design, R, ridge, scale, is_from_gram=False)
    assert factor is not None
    return factor


def factor_past_dependence(
    design: Design, ridge: ndarray, scale: ndarray | None
) -> InverseFactor | None:
    """Factor the Gram matrix, if the only trouble is exact dependence, as between indicators."""
    rows = design.statistics().pivoted_factor(tolerance=1e-11)[:-1, : design.n_params]
    if len(rows) in (0, design.n_params):
        return None
    return _invert_triangle(design, qr_factor(rows), ridge, scale, is_from_gram=True)


def _invert_triangle(
    design: Design, R: ndarray, ridge: ndarray, scale: ndarray | None, is_from_gram: bool
) -> InverseFactor | None:
    """Apply the rank rule to R. Return None if R is from the Gram matrix and proves too rough."""
    first = design.first_term
    d = design.n_params - first
    centred = R[first:, first:]  # eliminating the column of ones has centred the others
    noise = design.noise(norms(R))[first:]
    found = find_independent_columns(centred if len(centred) else np.zeros((1, d)), noise)
    rank = int(found.kept.sum())
    span = np.eye(d, rank)
    dependence = None
    if rank < d:
        found = IndependentColumns(*(part[:rank] for part in found))
        found = found._replace(inverse=found.inverse[:, :rank])
        independent = np.append(np.arange(first), found.columns + first)
        partial = _with_intercept(R[:, independent], first, found.inverse, is_from_gram)
        if is_from_gram and not partial.error < LARGEST_ERROR:
            return None
        mix, dependence, is_exact = _relate_columns(design, R, found, independent, partial, noise)
        if is_from_gram and not is_exact:
            return None
        if rank:
            scale = np.ones(d) if scale is None else scale
            span = row_space(mix / scale, found.kept) / scale[:, None]

    stack = centred @ span
    if ridge.any():
        stack = np.vstack([np.sqrt(ridge[first:, None]) * span, stack])
    B = span @ invert_upper(np.linalg.qr(stack, mode="r"))
    return _with_intercept(R, first, B, is_from_gram)._replace(dependence=dependence)


def _with_intercept(R: ndarray, first: int, B: ndarray, is_from_gram: bool) -> InverseFactor:
    """Extend an inverse factor of the centred columns to the column of ones, if there is one."""
    if first:
        top = np.append(1, -R[0, 1:] @ B) / R[0, 0]
        B = np.vstack([top, np.pad(B, ((0, 0), (1, 0)))])
    factor = InverseFactor(B, norms(R), 0.0)
    error = 4 * EPS * factor.condition**2 if is_from_gram else 16 * EPS * factor.condition
    return factor._replace(error=min(error, 1.0))


def _relate_columns(
    design: Design,
    R: ndarray,
    found: IndependentColumns,
    independent: ndarray,
    factor: InverseFactor,
    noise: ndarray,
) -> tuple[ndarray, Dependence, bool]:
    """Regress the dependent columns on the independent ones, to full precision.

    Return every term's mix, the dependence, and whether only rounding is left of those columns.
    """
    first = design.first_term
    terms = np.setdiff1d(np.arange(len(noise)), found.columns)
    dependent = terms + first

    def with_constant(mix: ndarray) -> ndarray:
        constant = (R[:first, dependent] - R[:first, independent[first:]] @ mix) / R[:first, :1]
        return np.vstack([constant, mix])

    mix = found.mix.copy()
    misfit = np.zeros(len(noise))
    if len(independent):
        start = with_constant(mix[:, terms])
        if _holds_in_whole_numbers(design, start, independent, dependent):
            mix[:, terms] = np.round(start[first:])
        else:
            no_ridge = np.zeros(len(independent))
            lengths = norms(R[:, dependent])
            refined, rss = refine(design, factor, start, no_ridge, independent, dependent, lengths)
            mix[:, terms] = refined.hi[first:]
            misfit[terms] = np.sqrt(rss)
        mix = clean_mix(found._replace(mix=mix), noise, misfit)

    relation = with_constant(mix[:, terms])
    tolerance = mix_noise(found, noise)[terms]
    involves_intercept = False
    if design.has_intercept:
        # The constant that each relation has in the unshifted columns, and its uncertainty.
        to_constant = np.append(1, -design.shift[independent[1:]])
        constant = design.shift[dependent] + to_constant @ relation
        is_real = np.abs(constant) > np.linalg.norm(to_constant @ factor.matrix) * tolerance
        involves_intercept = bool((is_real & relation[1:].any(axis=0)).any())
    per_row = tolerance / math.sqrt(design.dataset.total_weight)
    dependence = Dependence(independent, dependent, relation, per_row, involves_intercept)
    return mix, dependence, bool((misfit[terms] <= tolerance).all())


def _holds_in_whole_numbers(
    design: Design, mix: ndarray, independent: ndarray, dependent: ndarray
) -> bool:
    """Whether the rows obey the rounded relations exactly, as indicators and copies do.

    That takes a glance at the columns involved, where refining takes a pass in extended precision.
    """
    first, dataset = design.first_term, design.dataset
    whole = np.round(mix[first:])
    if not dataset.is_in_memory or dataset.schema.features is not None:
        return False
    if abs(mix[first:] - whole).max(initial=0) > 1e-9:
        return False
    (used,) = np.nonzero(whole.any(axis=1))
    if _holds_among_indicators(design, whole[used], independent[first:][used], dependent):
        return True
    columns = np.append(independent[first:][used], dependent) - first
    order = np.argsort(columns)
    relation = np.vstack([whole[used], -np.eye(len(dependent))])[order]
    are_copies = (abs(whole).sum(axis=0) <= 1).all()

    def extremes(chunk: Chunk) -> ndarray:
        X = chunk.X.dense(columns[order]).astype(np.float64, copy=False)
        left = X @ relation
        # Sums of whole numbers are not rounded, and nor is a copy less its original.
        is_exact_copy = are_copies and not left.any()
        if not (is_exact_copy or ((np.round(X) == X) & (abs(X) < 2**32)).all()):
            return np.outer([-np.inf, np.inf], np.ones(len(dependent)))
        return column_extremes(left)

    least, greatest = dataset.reduce(extremes, merge_extremes)
    return bool((least == greatest).all() and (design.has_intercept or not greatest.any()))


def _holds_among_indicators(
    design: Design, mix: ndarray, independent: ndarray, dependent: ndarray
) -> bool:
    """Whether the Gram matrix proves whole-number relations between indicators, with no pass.

    A row that broke one would add at least its own weight to the relation's sum of squares.
    """
    dataset, first = design.dataset.in_memory(), design.first_term
    columns = np.append(independent, dependent)
    if design.is_wide or not find_indicators(dataset.X)[columns - first].all():
        return False
    statistics = design.statistics()
    relations = np.zeros((design.n_params, len(dependent)))
    relations[columns] = np.vstack([mix, -np.eye(len(dependent))])
    if design.has_intercept:  # take off the whole number that the unshifted columns add up to
        p = design.n_params
        relations[0] = design.shift[:p] @ relations - np.round(statistics.means()[:p] @ relations)
    squares = (relations * (statistics.gram @ relations)).sum(axis=0)
    lengths = np.sqrt(statistics.gram.diagonal())
    rounding = 100 * design.gram_rounding * EPS * (lengths @ abs(relations)) ** 2
    lightest = 1.0 if dataset.weights is None else dataset.weights[dataset.is_used].min()
    return bool((abs(squares) + rounding < lightest / 2).all())
