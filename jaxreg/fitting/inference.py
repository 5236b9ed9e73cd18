"""The sampling variance of a fit, from what the solver left behind."""

import math
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from jaxreg.core.losses import Loss
from jaxreg.errors import InputError
from jaxreg.fitting.covariance import Request, sandwich_middle
from jaxreg.solvers.design import Design
from jaxreg.solvers.estimate import Estimate, Geometry
from jaxreg.solvers.summary import sum_squares


@dataclass(frozen=True)
class Inference:
    """What the statistics need to know, with none of the rows."""

    estimate: Estimate
    lead: int  # 1 with an intercept
    n_obs: int
    log_weights: float  # their sum, for the likelihood
    is_penalised: bool
    cov: str
    middle: ndarray | None  # of the sandwich; None for classical errors
    clusters: int | None

    @staticmethod
    def of(design: Design, estimate: Estimate, is_penalised: bool, request: Request) -> "Inference":
        rows, geometry = design.rows, estimate.geometry
        middle = None
        if request.kind != "classical" and geometry and geometry.whitener.shape[1] < rows.n_obs:
            middle = sandwich_middle(
                design.in_full("robust errors take a second pass"), estimate, request
            )
        clusters = None if request.starts is None else len(request.starts)
        return Inference(
            estimate,
            design.lead,
            rows.n_obs,
            rows.log_weights(),
            is_penalised,
            request.kind,
            middle,
            clusters,
        )

    @property
    def geometry(self) -> Geometry:
        assert self.estimate.geometry is not None, "callers go through `require` or `has_errors`"
        return self.estimate.geometry

    @property
    def df_resid(self) -> float:
        """Rows less identified parameters. NaN under a penalty, where it is no whole number."""
        if self.is_penalised or self.estimate.rank is None:
            return math.nan
        classes = len(self.estimate.b) - 1 if self.estimate.loss.is_joint else 1
        return self.n_obs - (self.estimate.rank + self.lead) * classes

    @property
    def df_test(self) -> float:
        """The degrees of freedom of t. A likelihood has no variance to estimate, and so uses z."""
        if self.clusters is not None:
            return self.clusters - 1
        return math.inf if self.estimate.loss.is_likelihood else self.df_resid

    @property
    def lack(self) -> str | None:
        return lack_of_errors(self.estimate.loss, self.is_penalised, len(self.estimate.b))

    @property
    def has_errors(self) -> bool:
        if self.estimate.loss.is_likelihood:
            return self.estimate.geometry is not None
        return self.df_resid > 0 and not self.lack

    @property
    def variance(self) -> ndarray:
        """σ² for each target, at weight 1."""
        if self.estimate.loss.is_likelihood:
            return np.ones(1)
        return self.estimate.rss / (self.df_resid if self.has_errors else math.nan)

    def require_converged(self, what: str) -> None:
        if not self.estimate.converged:
            raise InputError(
                f"{what} needs a fit that has converged, but gradient descent was stopped early; "
                "allow more steps, or use the exact solver"
            )

    def require(self, what: str, errors: bool = True) -> Geometry:
        """The geometry, or an error that says why this fit cannot give `what`."""
        self.require_converged(what)
        if self.is_penalised and errors:
            raise InputError(f"{what} would be wrong for a penalised fit; fit without the penalty")
        if self.lack and not self.estimate.loss.is_quadratic:
            raise InputError(f"{what} is not available for {self.lack}")
        if self.estimate.geometry is None and self.is_penalised:
            raise InputError(f"{what} needs a ridge on every column, and more rows than columns")
        if self.estimate.geometry is None or (errors and not self.has_errors):
            raise InputError(f"{what} needs more rows than coefficients")
        return self.estimate.geometry

    def require_squares(self, what: str, errors: bool = True) -> Geometry:
        if not self.estimate.loss.is_quadratic:
            raise InputError(f"{what} is available only for squared loss")
        return self.require(what, errors)

    def root(self) -> ndarray:
        """L with LLᵀ = (XᵀWX)⁻¹ in the user's units, intercept first."""
        geometry = self.geometry
        L = geometry.whitener.copy()
        L[: self.lead] -= geometry.shift @ geometry.whitener
        return L

    def covariance(self, target: int) -> ndarray:
        L = self.root()
        return (
            self.variance[target] * (L @ L.T)
            if self.middle is None
            else L @ self.middle[target] @ L.T
        )

    def variances(self, white: ndarray) -> ndarray:
        """(n, k) variances of the linear combinations whose whitened rows these are."""
        if self.middle is None:
            return sum_squares(white.T)[:, None] * self.variance
        return np.maximum([((white @ M) * white).sum(axis=1) for M in self.middle], 0).T

    def identified(self) -> ndarray:
        """Whether the rows alone determine each parameter, intercept first."""
        geometry, size = self.estimate.geometry, self.lead + len(self.estimate.w)
        if geometry is None:
            return np.full(size, self.estimate.rank == len(self.estimate.w))
        known = np.ones(size, bool)
        if dependence := geometry.dependence:
            known[dependence.dependent] = False
            known[dependence.basis] = ~dependence.mix.any(axis=1)
            # Gradient descent may have given part of the intercept to a constant column.
            constant = dependence.dependent[~dependence.mix[self.lead :].any(axis=0)]
            shared = (geometry.shift[constant, None] * self.estimate.w[constant - self.lead]).any()
            known[: self.lead] = not (dependence.involves_intercept or shared)
        return known

    def estimable(self, Z: ndarray) -> ndarray:
        """Whether each shifted row obeys the dependences of the training rows."""
        dependence = self.geometry.dependence
        if dependence is None:
            return np.ones(len(Z), bool)
        basis, dependent = Z[:, dependence.basis], Z[:, dependence.dependent]
        slack = 100 * dependence.doubt + 1e-9 * np.abs(basis) @ np.abs(dependence.mix)
        return (np.abs(dependent - basis @ dependence.mix) <= slack).all(axis=1)


def lack_of_errors(loss: Loss, is_penalised: bool, targets: int) -> str | None:
    """The kind of fit that this is, if that kind has no standard errors."""
    if is_penalised:
        return "a penalised fit"
    if loss.is_joint or not (loss.is_quadratic or loss.is_likelihood):
        return f"a fit with the loss {type(loss).__name__}"
    return (
        f"a {type(loss).__name__} fit of several targets"
        if loss.is_likelihood and targets > 1
        else None
    )


def critical_t(level: float, df: float) -> float:
    """The half-width of a two-sided interval, in standard errors."""
    from scipy.special import stdtrit  # slow to import, and a fit alone never needs it

    if isinstance(level, str) or not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
    return float(-stdtrit(df, (1 - level) / 2))
