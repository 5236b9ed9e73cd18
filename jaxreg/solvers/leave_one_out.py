"""Ridge's leave-one-out losses for every λ, from one factorisation and one more pass.

Without row i, the ridge on the sums of squares is λ times the weight that is left, and the residual
is rᵢ/(1 − hᵢ), where r and the leverage h are those of the fit to all the rows with that ridge.
"""

import math
import operator
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk
from jaxreg.design.design import Design, weigh_rows
from jaxreg.linalg.factors import invert_upper, norms, qr_factor, sum_squares
from jaxreg.solvers.least_squares import solve_least_squares

_PLAIN_CONDITION = 1e5  # of the Gram matrix; beyond it, the rows' own factor is used
_MOST_CELLS = 2**17  # rows times values of λ that are worked on at once


class _Spectrum(NamedTuple):
    """A basis in which the Hessian is diagonal: `values`, plus the ridge where `is_penalised`."""

    basis: ndarray
    values: ndarray
    is_penalised: ndarray
    cross: ndarray  # the products with the targets, (coordinates, targets)

    def inverse(self, ridges: ndarray) -> ndarray:
        """Return the diagonal of the inverse Hessian, with a column for each ridge."""
        return 1 / (self.values[:, None] + self.is_penalised[:, None] * ridges)


def leave_one_out(design: Design, l2: ndarray, lambdas: ndarray) -> tuple[ndarray, ndarray]:
    """Return the losses (rows of positive weight, λ), and the mean loss of the whole fit (λ,).

    NaN marks a loss that has to come from a fit of its own.
    """
    scores = np.empty((design.dataset.n_obs, len(lambdas)))
    training = np.full(len(lambdas), np.nan)
    is_ridge = (lambdas > 0) & l2.any()
    if design.is_wide:
        scores[:] = np.nan
        if found := _in_row_space(design, l2, lambdas[is_ridge]):
            scores[:, is_ridge], training[is_ridge] = found
        return scores, training
    if is_ridge.any() and (spectrum := _ridge_spectrum(design, l2)):
        _fill_scores(design, spectrum, lambdas, is_ridge, scores)
    else:
        scores[:, is_ridge] = np.nan
    if not is_ridge.all():
        _fill_scores(design, _unpenalised_spectrum(design), lambdas, ~is_ridge, scores)
    return scores, training


def _fill_scores(
    design: Design, spectrum: _Spectrum, lambdas: ndarray, is_wanted: ndarray, scores: ndarray
) -> None:
    """Make the pass that writes the wanted columns of `scores`."""
    dataset, p = design.dataset.in_memory(), design.n_params
    total = dataset.total_weight
    used_rows = None if dataset.weights is None else np.flatnonzero(dataset.weights)
    columns = slice(None) if is_wanted.all() else is_wanted
    size = max(_MOST_CELLS // len(lambdas), 64)
    lambdas = lambdas[columns]
    # h is off by about eps times the condition, which matters more the nearer it is to 1.
    lengths = np.sqrt(design.statistics().squares[:p, None])
    condition = np.sqrt(sum_squares(lengths * spectrum.basis) @ spectrum.inverse(total * lambdas))
    least_slack = np.clip(1e-5 * condition, 1e-4, 0.5)

    def visit(chunk: Chunk) -> None:
        Z = weigh_rows(design.dense(chunk), chunk.weights)
        start = chunk.numbers[0] if len(chunk.numbers) else 0
        if used_rows is not None:
            start = int(used_rows.searchsorted(start))
        for at in range(0, len(Z), size):
            rows = Z[at : at + size]
            weights = _weights(chunk, slice(at, at + size))
            ridges = (total - weights) * lambdas
            leverage, fitted = _spectral_sums(rows[:, :p] @ spectrum.basis, spectrum, ridges)
            slack = np.subtract(1, leverage, out=leverage)
            slack[slack < least_slack] = np.nan
            for y, each in zip(rows[:, p:].T, fitted, strict=True):
                each -= y[:, None]
            scores[start + at : start + at + len(rows), columns] = _losses(fitted, slack, weights)

    dataset.reduce(visit, lambda *_: None)


def _weights(chunk: Chunk, rows: slice) -> ndarray:
    """Return a column of weights, or one number for all the rows."""
    return np.ones((1, 1)) if chunk.weights is None else chunk.weights[rows, None]


def _spectral_sums(
    T: ndarray, spectrum: _Spectrum, ridges: ndarray
) -> tuple[ndarray, list[ndarray]]:
    """Return Σⱼ Tᵢⱼ²/(valueⱼ + ridgeᵢ) for each λ, and for each target the same of Tᵢⱼ·crossⱼ."""
    _, values, is_penalised, cross = spectrum
    if len(ridges) == 1 or (ridges == ridges[0]).all():
        inverse = spectrum.inverse(ridges[0])
        return (T * T) @ inverse, [T @ (each[:, None] * inverse) for each in cross.T]
    sums = np.empty((1 + cross.shape[1], *ridges.shape))
    for at, column in enumerate(ridges.T):  # unequal weights leave each row its own ridge
        solved = T / (values + column[:, None] * is_penalised)
        sums[0, :, at] = np.vecdot(solved, T)
        sums[1:, :, at] = (solved @ cross).T
    return sums[0], list(sums[1:])


def _losses(residuals: list[ndarray], slack: ndarray, weights: ndarray) -> ndarray:
    """Return ½(r/slack)² per unit of weight, summed over the targets. It overwrites r and slack."""
    total = reduce(operator.iadd, (np.square(each, out=each) for each in residuals))
    total /= np.square(slack, out=slack)
    return np.multiply(total, 0.5 / weights, out=total)


def _unpenalised_spectrum(design: Design) -> _Spectrum:
    factor = solve_least_squares(design, np.zeros(design.n_params)).covariance_factor
    assert factor is not None
    B = factor.inverse_factor
    lengths = np.sqrt(design.statistics().squares[: design.n_params, None])
    cross = np.linalg.lstsq(B * lengths, factor.theta * lengths, 1e-16)[0]
    return _Spectrum(B, np.ones(B.shape[1]), np.zeros(B.shape[1], bool), cross)


def _ridge_spectrum(design: Design, l2: ndarray) -> _Spectrum | None:
    """Diagonalise the ridge's Hessian, unless the unpenalised columns depend on each other."""
    p = design.n_params
    order = np.argsort(l2 > 0, kind="stable")  # the unpenalised columns first
    free = int((l2 == 0).sum())
    gram, cross, _ = design.statistics().to_products()
    lengths = np.where(gram.diagonal() > 0, gram.diagonal(), 1) ** 0.5
    values = np.linalg.eigvalsh(gram / lengths / lengths[:, None])
    if values[0] * _PLAIN_CONDITION > values[-1]:
        R = np.linalg.cholesky(gram[np.ix_(order, order)]).T
        right = invert_upper(R).T @ cross[order]
    else:
        rows = design.factored_statistics().R
        R, right = np.hsplit(qr_factor(np.hstack([rows[:, order], rows[:, p:]]))[:p], [p])
    if (abs(R.diagonal()) < 1e-6 * lengths[order])[:free].any():
        return None

    # R's lower corner holds what the unpenalised columns leave of the others.
    scale = np.sqrt(l2[order[free:]])
    U, singular, V = _accurate_svd(R[free:, free:] / scale)
    penalised = V / scale[:, None]
    inverse = invert_upper(R[:free, :free])
    basis = np.zeros((p, p))
    basis[order[free:], free:] = penalised
    basis[order[:free]] = np.hstack([inverse, -inverse @ (R[:free, free:] @ penalised)])
    cross = np.vstack([right[:free], singular[:, None] * (U.T @ right[free:])])
    return _Spectrum(basis, np.append(np.ones(free), singular**2), np.arange(p) >= free, cross)


def _in_row_space(design: Design, l2: ndarray, lambdas: ndarray) -> tuple[ndarray, ndarray] | None:
    """Do the same for a wide design. There r and 1 − h are sums of shares, and nothing cancels."""
    A, y = np.hsplit(design.statistics().R, [design.n_params])
    total = design.dataset.total_weight
    unpenalised = A[:, l2 == 0]
    free = unpenalised.shape[1]
    Q, R = np.linalg.qr(unpenalised, mode="complete")
    if free >= len(A) - 1 or (abs(R.diagonal()) <= 1e-6 * norms(unpenalised)).any():
        return None
    rest = Q[:, free:]
    values, V = _kernel_spectrum(A, l2, rest)
    T = rest @ V
    spectrum = _Spectrum(V, values, values >= 0, T.T @ y)
    weights = _weights(design.dataset.in_memory().whole(), slice(None))
    slack, residuals = _spectral_sums(T, spectrum, (total - weights) * lambdas)
    slack[sum_squares(rest.T) < 1e-4] = np.nan
    unfitted = lambdas / (values[:, None] / total + lambdas)
    training = sum_squares(spectrum.cross.T) @ unfitted**2 / (2 * total)
    return _losses(residuals, slack, weights), training


def _kernel_spectrum(A: ndarray, l2: ndarray, rest: ndarray) -> tuple[ndarray, ndarray]:
    """Return the eigenvalues and vectors of Σ aaᵀ/l2 over the penalised columns, within `rest`."""
    scaled = A / np.sqrt(np.where(l2 > 0, l2, np.inf))
    kernel = scaled @ scaled.T
    values, V = np.linalg.eigh(rest.T @ kernel @ rest)
    if values[0] * _PLAIN_CONDITION > kernel.trace():
        return values, V
    columns = scaled.T[l2 > 0] @ rest
    largest_first = np.argsort(-sum_squares(columns.T))
    U, singular, _ = _accurate_svd(qr_factor(columns[largest_first]).T)
    return singular**2, U


def _accurate_svd(matrix: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Return U, the singular values and V, all accurate whatever the scales of the columns."""
    U, singular, V = np.linalg.svd(matrix)
    if singular[-1] * math.sqrt(_PLAIN_CONDITION) * 100 > singular[0] > 0:
        return U, singular, V.T
    from scipy.linalg import lapack  # slow to import, and most problems never need it

    singular, U, V, work, _, _ = lapack.dgejsv(matrix, joba=0, jobu=1, jobv=0, jobr=0)
    return U, singular * (work[0] / work[1]), V
