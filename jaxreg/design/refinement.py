"""Iterative refinement, with residuals in extended precision."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.data.dataset import Chunk
from jaxreg.design.design import Design
from jaxreg.errors import ConvergenceError
from jaxreg.linalg.extended import SlicedMatrix, TwoFloat
from jaxreg.linalg.factors import invert_upper, norms, sum_squares

_MAX_PASSES = 40


class InverseFactor(NamedTuple):
    """B with BᵀHB ≈ I for the Hessian H, so that BBᵀ inverts it on the directions that count."""

    matrix: ndarray  # (inputs, rank)
    norms: ndarray  # of the input columns
    error: float  # an estimate of ‖BᵀHB − I‖
    dependence: "Dependence | None" = None
    is_cholesky: bool = False  # the unpivoted factor of the cross-products

    @property
    def condition(self) -> float:
        """Roughly the condition number of the columns, once each has length 1."""
        return float(np.linalg.norm(self.norms[:, None] * self.matrix))


def refine(
    design: Design,
    inverse_factor: InverseFactor,
    start: ndarray,
    target_norms: ndarray,
    ridge: ndarray,
    inputs: Any,
    targets: Any,
) -> tuple[TwoFloat, ndarray]:
    """Minimise ‖Z[:, targets] − Z[:, inputs]·θ‖² + Σ ridge·θ². Return θ and the first term.

    Each pass takes a Newton step from an almost exact gradient, which multiplies the error by
    inverse factor's. So the answer is as good as that gradient, whatever made the inverse factor.
    """
    B, scale = inverse_factor.matrix, inverse_factor.norms[:, None]
    shift = design.shift[inputs] * math.sqrt(design.rows.total_weight)
    offset = np.abs(shift / np.where(inverse_factor.norms > 0, inverse_factor.norms, np.inf)).max(
        initial=1
    )
    # The gradient's error reaches θ times the condition squared, and b times the offset too.
    magnification = max(inverse_factor.condition, 1) ** 2 * offset

    def measure(block: Chunk) -> tuple[TwoFloat, ndarray]:
        Z = design.exact(block)
        A = SlicedMatrix(Z[:, inputs], bits)
        residual = Z[:, targets] - A.times(theta)
        pull = residual if block.weights is None else residual * block.weights[:, None]
        return A.transposed_times(pull), np.einsum("ij,ij->j", pull.hi, residual.hi)

    theta, previous = TwoFloat.of(start), np.inf
    bits = max(1.0, math.log2(magnification * _range(scale * start, target_norms) / 16))
    for _ in range(_MAX_PASSES):
        gradient, rss = design.rows.reduce(measure, lambda a, b: (a[0] + b[0], a[1] + b[1]))
        white_step = B.T @ (gradient - theta * ridge[:, None]).hi
        step = B @ white_step
        theta = theta + step
        length = norms(white_step)
        size = np.sqrt(sum_squares(scale * theta.hi) + rss)
        rss = np.maximum(
            rss - (step * (2 * gradient.hi + ridge[:, None] * step)).sum(0) + length**2, 0
        )

        left = inverse_factor.error * length
        coefficient_error = scale * norms(B.T)[:, None] * left
        settled = coefficient_error <= EPS * np.abs(scale * theta.hi) / offset + 1e-22 * size
        if settled.all() and (left * length <= 1e-11 * rss + (1e-3 * EPS * size) ** 2).all():
            return theta, rss
        progress = (length / np.where(size > 0, size, 1)).max()
        if previous / 2 < progress < 1e-14:  # the gradient's own precision is reached
            return theta, rss
        previous = progress
    raise ConvergenceError(
        "the columns of X are too close to dependent to solve for; drop one, or add penalty=L2(lam)"
    )


def polish(design: Design, inverse_factor: InverseFactor) -> InverseFactor:
    """A inverse factor good enough for standard errors: factor almost orthonormal columns Z·B."""
    B = inverse_factor.matrix
    bits = max(0.0, math.log2(inverse_factor.condition / 1e5))  # lost to cancellation in Z·B

    def products(block: Chunk) -> ndarray:
        if bits:
            white = (
                SlicedMatrix(design.exact(block)[:, : design.inputs], bits).times(TwoFloat.of(B)).hi
            )
        else:
            white = design.unweighted(block)[:, : design.inputs] @ B
        if block.weights is not None:
            white *= np.sqrt(block.weights)[:, None]
        return white.T @ white

    lower = np.linalg.cholesky(design.rows.reduce(products, np.add))
    polished = B @ invert_upper(lower.T)
    return inverse_factor._replace(
        matrix=polished, error=min(4 * EPS * inverse_factor.condition, 1.0)
    )


def _range(scaled: ndarray, target_norms: ndarray) -> float:
    """How many times smaller than its target a coefficient is, up to 1e8."""
    smallest = np.abs(scaled).min(axis=0, where=scaled != 0, initial=np.inf)
    return float(np.clip((target_norms / smallest).max(), 1, 1e8))


class Dependence(NamedTuple):
    """Z[:, dependent] = Z[:, basis] @ mix, up to rounding."""

    basis: ndarray  # indices into the design's inputs
    dependent: ndarray
    mix: ndarray
    doubt: ndarray  # how far a row may be from each relation by rounding alone
    involves_intercept: bool
