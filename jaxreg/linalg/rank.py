"""Numerical rank by pivoted QR, and the row space in which the smallest-norm solution lies.

These functions run on NumPy arrays for `fit` and on traced JAX arrays for `solve`. Shapes
therefore never depend on values: what lies beyond the rank is masked.
"""

from typing import NamedTuple

from jaxreg.backend import AnyArray, namespace
from jaxreg.linalg.factors import invert_upper, norms, pivoted_qr, solve_upper


class IndependentColumns(NamedTuple):
    """Independent columns of an (m, d) matrix A, m ≤ d, and how they make up the rest."""

    columns: AnyArray  # (m,) indices, the independent ones first
    kept: AnyArray  # (m,) true for those
    lengths: AnyArray  # (m,) their norms
    inverse: AnyArray  # (m, m): A[:, columns] @ inverse has orthonormal columns
    mix: AnyArray  # (m, d) coefficients: A = A[:, columns] @ mix, up to the noise


def find_independent_columns(A: AnyArray, noise: AnyArray) -> IndependentColumns:
    """Find the columns that are independent beyond their noise, by pivoted QR on A / noise."""
    xp = namespace(A)
    m = len(A)
    R, order = pivoted_qr(A / noise[None])
    columns = order[:m]
    identity = xp.eye(m, dtype=A.dtype)

    # Column k of R⁻¹ is the direction that pivot k adds, scaled so that A maps it to length 1.
    pivots = xp.where(xp.abs(xp.diagonal(R))[None] > 1, R[:, :m], identity)
    inverse = invert_upper(pivots)
    kept = xp.cumsum(~(norms(inverse) < 1)) == 0

    R = xp.where(kept[:, None], R, 0)[:, xp.argsort(order)]
    mix = solve_upper(xp.where(kept[None], pivots, identity), R)
    own_noise = noise[columns][:, None]
    inverse = xp.where(kept[None], inverse, 0) / own_noise
    mix = mix * noise[None] / own_noise
    return IndependentColumns(columns, kept, norms(A)[columns], inverse, mix)


def mix_noise(basis: IndependentColumns, noise: AnyArray) -> AnyArray:
    """Return how far rounding alone may put each column from A[:, columns] @ mix."""
    return noise + norms(noise[basis.columns][:, None] * basis.mix)


def clean_mix(
    basis: IndependentColumns, noise: AnyArray, misfit: AnyArray | None = None
) -> AnyArray:
    """Return `basis.mix`, with zeros for the coefficients that rounding alone explains.

    A stray 1e-16 that ties a duplicate to an unrelated column would otherwise move the
    smallest-norm solution by 1e-16 times the square of the ratio of their units.
    `misfit` (d,) is each column's distance from A[:, columns] @ mix, if that has been measured.
    """
    xp = namespace(noise)
    columns, kept, lengths, inverse, mix = basis
    uncertainty = mix_noise(basis, noise)
    is_significant = xp.abs(mix) * lengths[:, None] > uncertainty[None]
    if misfit is not None:  # an exact dependence is known far better than the noise suggests
        uncertainty = xp.clip(1e3 * misfit, 1e-6 * uncertainty, uncertainty)
    is_significant &= xp.abs(mix) > norms(inverse.T)[:, None] * uncertainty[None]
    cleaned = xp.where(is_significant, mix, 0)
    # An independent column is exactly itself.
    is_own = kept[:, None] & (columns[:, None] == xp.arange(len(noise), dtype=columns.dtype)[None])
    return xp.where(is_own.any(axis=0)[None], is_own.astype(mix.dtype), cleaned)


def row_space(mix: AnyArray, kept: AnyArray) -> AnyArray:
    """Return E (d, m), whose columns span the rows of `mix`, where the smallest-norm solution lies.

    A @ E is a set of A's own columns, so it is no harder to solve for than they are.
    """
    xp = namespace(mix)
    m = len(mix)
    identity = xp.eye(m, dtype=mix.dtype)
    both_kept = kept[:, None] & kept[None]
    mix = mix / xp.where(kept, xp.abs(mix).max(axis=1), 1)[:, None]
    # On its largest columns the mix has entries of about 1 at most, so its normal equations
    # are safe. Unlike QR, they keep unrelated groups of columns exactly apart.
    largest = pivoted_qr(mix)[1][:m]
    mix = xp.linalg.solve(xp.where(both_kept, mix[:, largest], identity), mix)
    return xp.linalg.solve(xp.where(both_kept, mix @ mix.T, identity), mix).T
