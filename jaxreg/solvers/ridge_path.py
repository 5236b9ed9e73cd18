"""Ridge at many values of λ, from one eigendecomposition."""

import math

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.solvers.lasso import Squares

_LARGEST_CONDITION = 1e7  # of the Hessian; cross-products then leave nine digits at the least
_CELLS = 2**21  # coefficients that are worked on at once


def ridge_path(squares: Squares, l2: ndarray, lambdas: ndarray, thetas: ndarray) -> ndarray:
    """Fill `thetas` (λ, inputs, targets) for the penalties λ·l2. Say for which λ it is accurate."""
    p, held = len(l2), l2 > 0
    unit, free = np.sqrt(l2[held]), ~held
    if squares.summary is None:
        A, T = squares.columns, squares.exact[:, p:] / math.sqrt(squares.total)
        products = A[free] @ A.T, A[free] @ T
    else:
        gram, cross = (each / squares.total for each in squares.summary[:2])
        products = gram[free], cross[free]

    # The unpenalised columns are regressed out of the others, and out of the targets.
    own = products[0][:, free]
    scale = np.sqrt(np.where(own.diagonal() > 0, own.diagonal(), 1))
    if len(own) and not np.linalg.cond(own / scale / scale[:, None]) < 1e4:
        return np.zeros(len(lambdas), bool)
    mix, level = np.linalg.solve(own, products[0][:, held]), np.linalg.solve(own, products[1])
    if squares.summary is None:
        X, right = (A[held] - mix.T @ A[free]) / unit[:, None], T - A[free].T @ level
        matrix = X.T @ X
        # The rows' kernel is singular along the free columns, where `right` has nothing.
        along = np.linalg.qr(A[free].T)[0]
        matrix += along @ along.T * (matrix.trace() / len(matrix))
    else:
        matrix = (gram[np.ix_(held, held)] - products[0][:, held].T @ mix) / unit / unit[:, None]
        right = (cross[held] - mix.T @ products[1]) / unit[:, None]

    values, V = np.linalg.eigh(matrix)
    k, size = right.shape[1], max(_CELLS // thetas[0].size, 1)
    for at in range(0, len(lambdas), size):
        own = lambdas[at : at + size]
        ridge, targets = np.repeat(own, k), np.tile(right, len(own))
        divisor = np.maximum(values[:, None] + ridge, EPS * values[-1] + 1e-300)
        found = np.zeros(targets.shape)
        for _ in range(3):  # refinement gives the small columns their digits back
            found += V @ (V.T @ (targets - matrix @ found - ridge * found) / divisor)
        w = (found if squares.summary else X @ found) / unit[:, None]

        theta = np.empty((p, len(ridge)))
        theta[held], theta[free] = w, np.tile(level, len(own)) - mix @ w
        thetas[at : at + size] = theta.reshape(p, len(own), k).transpose(1, 0, 2)
    return ((values[0] + lambdas) * _LARGEST_CONDITION > values[-1]) & (lambdas > 0)
