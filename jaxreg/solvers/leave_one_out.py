"""Ridge's leave-one-out losses for every λ, from one factorisation and one more pass.

Without row i, the ridge on the sums of squares is λ times the weight that is left, and the residual
is rᵢ/(1 − hᵢ) of the fit to all the rows with that same ridge.
"""

import math
import operator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Chunk
from jaxreg.linalg.factors import invert_upper, norms, qr_factor, sum_squares
from jaxreg.solvers.lasso import Squares
from jaxreg.solvers.least_squares import solve_direct

_PLAIN_CONDITION = 1e5  # of the cross-products


class _Spectrum(NamedTuple):
    """Coordinates Z @ basis whose Hessian is the diagonal `values` + ridge·`is_held`."""

    basis: ndarray
    values: ndarray
    is_held: ndarray
    cross: ndarray  # (coordinates, targets)


def leave_one_out(squares: Squares, l2: ndarray, lambdas: ndarray) -> tuple[ndarray, ndarray]:
    """The losses (rows of positive weight, λ), and the mean loss (λ,) of the fit to all the rows.

    NaN marks one that has to come from a fit of its own.
    """
    design, total, p = squares.design, squares.total, len(l2)
    scores, is_ridge = np.empty((design.rows.n_obs, len(lambdas))), (lambdas > 0) & l2.any()
    is_used = None if design.rows.weights is None else np.flatnonzero(design.rows.weights)

    def fill(spectrum: _Spectrum, columns: ndarray) -> None:
        index = slice(None) if columns.all() else columns
        # h is off by about eps times the condition, which matters more the nearer it is to 1.
        give = 1 / (spectrum.values[:, None] + spectrum.is_held[:, None] * total * lambdas[index])
        condition = np.sqrt(sum_squares(squares.lengths[:p, None] * spectrum.basis) @ give)
        least = np.clip(1e-5 * condition, 1e-4, 0.5)

        def visit(block: Chunk) -> None:
            Z, start = design.weighted(block), block.numbers[0] if len(block.numbers) else 0
            start = start if is_used is None else int(is_used.searchsorted(start))
            size = max(2**17 // len(lambdas), 64)  # each row takes a number for every λ
            for at in range(0, len(Z), size):
                part, weights = Z[at : at + size], _weights(block, slice(at, at + size))
                T, ridge = part[:, :p] @ spectrum.basis, (total - weights) * lambdas[index]
                leverage, fitted = _sums(T, spectrum, ridge)
                slack = np.subtract(1, leverage, out=leverage)
                slack[slack < least] = np.nan
                for y, each in zip(part[:, p:].T, fitted, strict=True):
                    each -= y[:, None]
                scores[start + at : start + at + len(part), index] = _losses(fitted, slack, weights)

        design.rows.reduce(visit, lambda *_: None)

    scores[:, ~is_ridge], training = np.nan, np.full(len(lambdas), np.nan)
    if design.is_wide:
        scores[:, is_ridge], training[is_ridge] = _wide(squares, l2, lambdas[is_ridge])
        return scores, training
    if is_ridge.any():
        if spectrum := _ridge_spectrum(squares, l2):
            fill(spectrum, is_ridge)
        else:
            scores[:] = np.nan
    if not is_ridge.all():
        covariance_factor = solve_direct(design, 0.0, None, squares.summary).covariance_factor
        assert covariance_factor is not None
        B, ones = (
            covariance_factor.inverse_factor,
            np.ones(covariance_factor.inverse_factor.shape[1]),
        )
        cross = np.linalg.lstsq(
            B * squares.lengths[:p, None],
            covariance_factor.theta * squares.lengths[:p, None],
            1e-16,
        )[0]
        fill(_Spectrum(B, ones, ones < 0, cross), ~is_ridge)
    return scores, training


def _weights(block: Chunk, rows: slice) -> ndarray:
    """A column, or one number for all."""
    return np.ones((1, 1)) if block.weights is None else block.weights[rows, None]


def _sums(T: ndarray, spectrum: _Spectrum, ridge: ndarray) -> tuple[ndarray, list[ndarray]]:
    """Σⱼ Tᵢⱼ²/(valueⱼ + ridgeᵢ) for each λ, and for each target the same of Tᵢⱼ·crossⱼ."""
    _, values, is_held, cross = spectrum
    if len(ridge) == 1 or (ridge == ridge[0]).all():
        give = 1 / (values[:, None] + is_held[:, None] * ridge[0])
        return (T * T) @ give, [T @ (each[:, None] * give) for each in cross.T]
    sums = np.empty((1 + cross.shape[1], *ridge.shape))
    for at, column in enumerate(ridge.T):  # unequal weights leave each row its own ridge
        shrunk = T / (values + column[:, None] * is_held)
        sums[0, :, at], sums[1:, :, at] = np.vecdot(shrunk, T), (shrunk @ cross).T
    return sums[0], list(sums[1:])


def _losses(residuals: list[ndarray], slack: ndarray, weights: ndarray) -> ndarray:
    """It works in place, on the residuals and the slack."""
    total = reduce(operator.iadd, (np.square(each, out=each) for each in residuals))
    total /= np.square(slack, out=slack)
    return np.multiply(total, 0.5 / weights, out=total)


def _ridge_spectrum(squares: Squares, l2: ndarray) -> _Spectrum | None:
    """None if the unpenalised columns depend on each other."""
    assert squares.summary is not None
    order, free, p = np.argsort(l2 > 0, kind="stable"), int((l2 == 0).sum()), len(l2)
    gram, cross, _ = squares.summary
    lengths = np.where(gram.diagonal() > 0, gram.diagonal(), 1) ** 0.5
    values = np.linalg.eigvalsh(gram / lengths / lengths[:, None])
    if values[0] * _PLAIN_CONDITION > values[-1]:
        R = np.linalg.cholesky(gram[np.ix_(order, order)]).T
        right = invert_upper(R).T @ cross[order]
    else:
        R = qr_factor(np.hstack([squares.exact[:, order], squares.exact[:, p:]]))
        R, right = R[:p, :p], R[:p, p:]
    if (abs(R.diagonal()) < 1e-6 * lengths[order])[:free].any():
        return None

    # The unpenalised columns come first in R, so its corner holds what they leave of the others.
    unit, inverse = np.sqrt(l2[order[free:]]), invert_upper(R[:free, :free])
    U, singular, V = _svd(R[free:, free:] / unit)
    basis = np.zeros((p, p))
    basis[order[free:], free:] = held = V / unit[:, None]
    basis[order[:free]] = np.hstack([inverse, -inverse @ (R[:free, free:] @ held)])
    cross = np.vstack([right[:free], singular[:, None] * (U.T @ right[free:])])
    return _Spectrum(basis, np.append(np.ones(free), singular**2), np.arange(p) >= free, cross)


def _wide(squares: Squares, l2: ndarray, lambdas: ndarray) -> tuple[Any, Any]:
    """In row space, where both r and 1 − h are sums of positive shares and nothing cancels."""
    Z, p, held = squares.exact, len(l2), l2 > 0
    own = Z[:, :p][:, ~held]
    Q, R = np.linalg.qr(own, mode="complete")
    if own.shape[1] >= len(Z) - 1 or (abs(R.diagonal()) <= 1e-6 * norms(own)).any():
        return np.nan, np.nan
    rest = Q[:, own.shape[1] :]
    values, V = _kernel_spectrum(Z[:, :p], l2, rest)
    T, weights = rest @ V, _weights(squares.design.rows.whole(), slice(None))
    spectrum = _Spectrum(V, values, values >= 0, T.T @ Z[:, p:])
    slack, residuals = _sums(T, spectrum, (squares.total - weights) * lambdas)
    slack[sum_squares(rest.T) < 1e-4] = np.nan
    unfitted = lambdas / (values[:, None] / squares.total + lambdas)
    training = sum_squares(spectrum.cross.T) @ unfitted**2 / (2 * squares.total)
    return _losses(residuals, slack, weights), training


def _kernel_spectrum(A: ndarray, l2: ndarray, rest: ndarray) -> tuple[ndarray, ndarray]:
    """The eigenvalues and eigenvectors of Σ aaᵀ/l2 over the penalised columns, within `rest`."""
    scaled = A / np.sqrt(np.where(l2 > 0, l2, np.inf))
    kernel = scaled @ scaled.T
    values, V = np.linalg.eigh(rest.T @ kernel @ rest)
    if values[0] * _PLAIN_CONDITION > kernel.trace():
        return values, V
    columns = scaled.T[l2 > 0] @ rest
    _, singular, V = _svd(qr_factor(columns[np.argsort(-sum_squares(columns.T))]).T, left=True)
    return singular**2, V


def _svd(matrix: ndarray, left: bool = False) -> tuple[ndarray, ndarray, ndarray]:
    """U, the singular values and V (or U again), all accurate whatever the columns' units."""
    U, singular, V = np.linalg.svd(matrix)
    V = V.T
    if not singular[-1] * math.sqrt(_PLAIN_CONDITION) * 100 > singular[0] > 0:
        from scipy.linalg import lapack  # slow to import, and most problems never need it

        singular, U, V, work, _, _ = lapack.dgejsv(matrix, joba=0, jobu=1, jobv=0, jobr=0)
        singular = singular * (work[0] / work[1])
    return U, singular, U if left else V
