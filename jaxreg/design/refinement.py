"""Passes that win back the digits which an inverse factor of the Gram matrix has lost."""

import math

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.design.design import Design, weigh_rows
from jaxreg.design.exact_gram import find_exact_gram
from jaxreg.errors import ConvergenceError
from jaxreg.linalg.extended import SlicedMatrix, TwoFloat
from jaxreg.linalg.factors import InverseFactor, invert_upper, norms, sum_squares

_MAX_PASSES = 40


def polish(design: Design, factor: InverseFactor) -> InverseFactor:
    """Return a factor good enough for standard errors, by a second round of Cholesky QR."""
    B, p = factor.matrix, design.n_params
    lost_bits = math.log2(factor.condition / 1e5)  # to cancellation in A @ B

    def gram(Q: ndarray, weights: ndarray | None) -> ndarray:
        Q = weigh_rows(Q, weights)
        return Q.T @ Q

    def exact_gram(Z: TwoFloat, weights: ndarray | None) -> ndarray:
        return gram(SlicedMatrix(Z[:, :p], lost_bits).matvec(TwoFloat.of(B)).hi, weights)

    exact = find_exact_gram(design)
    if exact and exact.allows(factor.condition**2 / 1e3):  # variances need fewer digits than θ
        almost_identity = B.T @ exact.times(slice(p), TwoFloat.of(B)).hi[:p]
    elif lost_bits > 0:
        almost_identity = design.reduce_exact(exact_gram, np.add)
    else:
        almost_identity = design.reduce_dense(
            lambda Z, weights: gram(Z[:, :p] @ B, weights), np.add
        )
    polished = B @ invert_upper(np.linalg.cholesky(almost_identity).T)
    return factor._replace(matrix=polished, error=min(4 * EPS * factor.condition, 1.0))


def refine(
    design: Design,
    factor: InverseFactor,
    start: ndarray,
    ridge: ndarray,
    columns: slice | ndarray,
    targets: slice | ndarray,
    target_norms: ndarray,
) -> tuple[TwoFloat, ndarray]:
    """Minimise ‖Z[:, targets] − Z[:, columns] @ θ‖² + Σ ridge·θ². Return θ and the first term.

    Each pass finds the gradient in extended precision and takes a Newton step, which multiplies
    the error by the factor's. So the answer is as good as that gradient, whatever made the factor.
    """
    B, scale = factor.matrix, factor.norms[:, None]
    # The gradient's error reaches θ times the condition squared, and b times the shift's size too.
    shift = design.shift[columns] * math.sqrt(design.dataset.total_weight)
    shift_size = np.abs(shift / np.where(factor.norms > 0, factor.norms, np.inf)).max(initial=1)
    magnification = max(factor.condition, 1) ** 2 * shift_size
    bits = max(1.0, math.log2(magnification * _dynamic_range(scale * start, target_norms) / 16))

    def visit(Z: TwoFloat, weights: ndarray | None) -> tuple[TwoFloat, ndarray]:
        A = SlicedMatrix(Z[:, columns], bits)
        residual = Z[:, targets] - A.matvec(theta)
        weighted = residual if weights is None else residual * weights[:, None]
        return A.rmatvec(weighted), np.einsum("ij,ij->j", weighted.hi, residual.hi)

    def measure() -> tuple[TwoFloat, ndarray]:
        """Return the negative gradient and the residual sums of squares at θ."""
        if exact and exact.allows(magnification):
            products = exact.matrix[:, targets] - exact.times(columns, theta)
            descent = products[columns]
            rss = products.hi[targets].diagonal() - np.vecdot(theta.hi.T, descent.hi.T)
            cancelled = sum_squares(scale * theta.hi) + target_norms**2
            if (rss > 0).all() and exact.allows((cancelled / rss).max()):
                return descent, rss
        return design.reduce_exact(visit, lambda a, b: (a[0] + b[0], a[1] + b[1]))

    exact = find_exact_gram(design)
    theta = TwoFloat.of(start)
    previous = np.inf
    for _ in range(_MAX_PASSES):
        descent, rss = measure()
        whitened_step = B.T @ (descent - theta * ridge[:, None]).hi
        step = B @ whitened_step
        theta = theta + step
        length = norms(whitened_step)
        size = np.sqrt(sum_squares(scale * theta.hi) + rss)
        rss = rss - (step * (2 * descent.hi + ridge[:, None] * step)).sum(0) + length**2
        rss = np.maximum(rss, 0)

        next_length = factor.error * length
        theta_error = scale * norms(B.T)[:, None] * next_length
        theta_limit = EPS * np.abs(scale * theta.hi) / shift_size + 1e-22 * size
        rss_limit = 1e-11 * rss + (1e-3 * EPS * size) ** 2
        if (theta_error <= theta_limit).all() and (next_length * length <= rss_limit).all():
            return theta, rss
        progress = (length / np.where(size > 0, size, 1)).max()
        if previous / 2 < progress < 1e-14:  # the gradient's own precision is reached
            return theta, rss
        previous = progress
    raise ConvergenceError(
        "the columns of X are too close to dependent to solve for; drop one, or add penalty=L2(lam)"
    )


def _dynamic_range(scaled_theta: ndarray, target_norms: ndarray) -> float:
    """Return how many times smaller than its target the smallest coefficient is, up to 1e8."""
    smallest = np.abs(scaled_theta).min(axis=0, where=scaled_theta != 0, initial=np.inf)
    return float(np.clip((target_norms / smallest).max(), 1, 1e8))
