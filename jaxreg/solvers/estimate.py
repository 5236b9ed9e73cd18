"""What the solvers hand back. None of it refers to the rows."""

from typing import NamedTuple

from numpy import ndarray


class Dependence(NamedTuple):
    """Z[:, dependent] = Z[:, basis] @ mix, up to rounding."""

    basis: ndarray  # indices into the design's inputs
    dependent: ndarray
    mix: ndarray
    doubt: ndarray  # how far a row may be from each relation by rounding alone
    involves_intercept: bool


class Geometry(NamedTuple):
    """How well the rows determine θ, in the design's shifted coordinates."""

    whitener: ndarray  # B, with BBᵀ the inverse of ZᵀWZ + ridge on the directions that count
    theta: ndarray
    shift: ndarray
    spread: ndarray  # each input's weighted sum of squares, about its mean if there is an intercept
    dependence: Dependence | None


class Estimate(NamedTuple):
    """Coefficients, with what statistics the solver has come by."""

    w: ndarray  # (d, k)
    b: ndarray  # (k,)
    rank: int | None
    rss: ndarray  # (k,) weighted sums of squares: of the residuals,
    tss: ndarray  # and of the targets, about their means if there is an intercept
    geometry: Geometry | None = None
    converged: bool = True
    history: ndarray | None = None
