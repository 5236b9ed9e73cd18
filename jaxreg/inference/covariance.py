"""The sampling variance of a fit, from what the solver left behind."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.missing import NONE_MISSING, MissingCounts
from jaxreg.design.design import Design
from jaxreg.design.refinement import Dependence
from jaxreg.design.statistics import Summary, read_whole, summarise
from jaxreg.errors import ConvergenceError, InputError
from jaxreg.inference.sandwich import CovarianceChoice, sandwich_meat
from jaxreg.linalg.factors import invert_upper, norms, sum_squares
from jaxreg.model.features import FeatureMap
from jaxreg.model.losses import Loss
from jaxreg.solvers.least_squares import whiten
from jaxreg.solvers.problem import CovarianceFactor, Estimate

# Whether the columns of a fit without an intercept add up to a constant all the same.


_CLEARLY_INDEPENDENT = 1e-2  # a column's part outside the earlier ones, relative to its length


class Constant(NamedTuple):
    """What statistics about the mean need to know of columns that span a constant."""

    means: ndarray  # of the columns
    spread: ndarray  # their sums of squares about those means; NaN for the ones that span it
    tss: ndarray  # the same for the targets


def find_constant(design: Design) -> Constant | None:
    """Look for a column of ones, every level of a factor, or shares that add up to a whole.

    With more columns than rows any columns would do, so then only the first two count.
    """
    centred, p = design.centred, design.centred.inputs
    if centred.is_wide:
        Z, squares = read_whole(centred)
        sums, dependence = Z[:, 0] @ Z, None
    else:
        summary = summarise(centred)
        squares, sums = summary.moments
        dependence = _find_dependence(centred, summary)

    weight, spread = centred.rows.total_weight, centred.about_mean(squares, sums)
    means, noise = (centred.shift + sums / weight)[:p], centred.noise(np.sqrt(squares[:p]))
    is_constant = (spread[:p] <= noise**2) & (abs(means) * math.sqrt(weight) > 10 * noise)
    is_constant = (is_constant | ((spread[:p] == 0) & (means != 0)))[1:]
    encoding = centred.rows.terms.encoding
    has_all_levels = centred.is_wide and encoding is not None and bool(encoding.categorical)
    if not (is_constant.any() or has_all_levels or (dependence and dependence.involves_intercept)):
        return None
    if dependence:
        spread[dependence.dependent] = spread[dependence.basis[dependence.mix.any(axis=1)]] = np.nan
    return Constant(means[1:], spread[1:p], spread[p:])


def _find_dependence(centred: Design, summary: Summary) -> Dependence | None:
    """Apply the rank rule, unless a Cholesky factor shows at less cost that it would find none."""
    with suppress(np.linalg.LinAlgError):
        pivots = np.linalg.cholesky(summary.gram).diagonal()
        if (pivots > _CLEARLY_INDEPENDENT * np.sqrt(summary.gram.diagonal())).all():
            return None
    with suppress(ConvergenceError):  # only a penalised fit gets this far with such columns
        return whiten(centred, summary, np.zeros(centred.inputs), None).dependence
    return None


_ZERO_VARIANCE = 1e-12  # relative to a usual one; rounding leaves about 1e-16 of an exact zero


@dataclass(frozen=True)
class Inference:
    """What the statistics need to know, with none of the rows."""

    estimate: Estimate
    lead: int  # 1 with an intercept
    n_obs: int
    log_weights: float  # their sum, for the likelihood
    is_penalised: bool
    cov: str
    meat: ndarray | None  # of the sandwich; None for classical errors
    clusters: int | None
    gaps: MissingCounts = NONE_MISSING
    means: ndarray | None = None  # of the columns, if they span a constant with no intercept
    features: FeatureMap | None = None

    @staticmethod
    def of(
        design: Design,
        estimate: Estimate,
        is_penalised: bool,
        request: CovarianceChoice,
        gaps: MissingCounts,
    ) -> "Inference":
        rows, covariance_factor = design.rows, estimate.covariance_factor
        meat = None
        if (
            request.kind != "classical"
            and covariance_factor
            and covariance_factor.inverse_factor.shape[1] < rows.n_obs
        ):
            meat = sandwich_meat(
                design.in_full("robust errors take a second pass"), estimate, request
            )
        clusters = None if request.starts is None else len(request.starts)
        has_statistics = estimate.converged and (estimate.loss.is_quadratic or not is_penalised)
        constant = find_constant(design) if has_statistics and not design.lead else None
        return Inference(
            estimate if constant is None else _about_the_mean(estimate, constant),
            design.lead,
            rows.n_obs,
            rows.log_weights(),
            is_penalised,
            request.kind,
            meat,
            clusters,
            gaps,
            None if constant is None else constant.means,
            rows.terms.features,
        )

    @property
    def has_constant(self) -> bool:
        """Whether the model holds a constant, as an intercept or among its columns."""
        return bool(self.lead) or self.means is not None

    @property
    def covariance_factor(self) -> CovarianceFactor:
        assert self.estimate.covariance_factor is not None, (
            "callers go through `require` or `has_errors`"
        )
        return self.estimate.covariance_factor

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
            return self.estimate.covariance_factor is not None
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

    def require(self, what: str, errors: bool = True) -> CovarianceFactor:
        """The covariance factor, or an error that says why this fit cannot give `what`."""
        self.require_converged(what)
        if self.is_penalised and errors:
            raise InputError(f"{what} would be wrong for a penalised fit; fit without the penalty")
        if self.lack and not self.estimate.loss.is_quadratic:
            raise InputError(f"{what} is not available for {self.lack}")
        if self.estimate.covariance_factor is None and self.is_penalised:
            raise InputError(f"{what} needs a ridge on every column, and more rows than columns")
        if self.estimate.covariance_factor is None or (errors and not self.has_errors):
            raise InputError(f"{what} needs more rows than coefficients")
        return self.estimate.covariance_factor

    def require_measured(self, what: str) -> None:
        if self.gaps.filled:
            raise InputError(
                f"{what} would be wrong, since {self.gaps.filled:,} missing values were filled; "
                'fit with missing="drop"'
            )

    def require_squares(self, what: str, errors: bool = True) -> CovarianceFactor:
        if not self.estimate.loss.is_quadratic:
            raise InputError(f"{what} is available only for squared loss")
        return self.require(what, errors)

    def root(self) -> ndarray:
        """L with LLᵀ = (XᵀWX)⁻¹ in the user's units, intercept first."""
        covariance_factor = self.covariance_factor
        L = covariance_factor.inverse_factor.copy()
        L[: self.lead] -= covariance_factor.shift @ covariance_factor.inverse_factor
        if self.features is not None:
            self.features.uncentre(L)
        return L

    def spread(self) -> ndarray:
        """`covariance factor.spread`, for the user's own terms."""
        covariance_factor = self.covariance_factor
        if self.features is None or not self.features.is_centred:
            return covariance_factor.spread
        conversion = np.eye(len(covariance_factor.spread))
        self.features.uncentre(conversion)
        # A root of the centred terms' Gram matrix, turned into one of the user's terms.
        scale = norms(covariance_factor.inverse_factor[1:].T) + 1e-300
        root = np.linalg.pinv(covariance_factor.inverse_factor[1:] / scale[:, None], 1e-15) / scale
        return np.append(0, sum_squares(root @ invert_upper(conversion)[1:, 1:]))

    def covariance(self, target: int) -> ndarray:
        L = self.root()
        return (
            self.variance[target] * (L @ L.T) if self.meat is None else L @ self.meat[target] @ L.T
        )

    def variances(self, white: ndarray) -> ndarray:
        """(n, k) variances of the linear combinations whose whitened rows these are.

        A sandwich variance is NaN where it is zero by construction, and so only rounding.
        """
        lengths = sum_squares(white.T)[:, None]
        if self.meat is None:
            return lengths * self.variance
        variances = np.transpose([((white @ M) * white).sum(axis=1) for M in self.meat])
        return np.where(variances >= lengths * self.least_variance, variances, np.nan)

    @property
    def least_variance(self) -> ndarray:
        """For each target, the sandwich variance of a whitened direction that counts as zero."""
        assert self.meat is not None
        likelihood = self.estimate.likelihood
        usual = (self.estimate.rss if likelihood is None else likelihood.deviance) / self.n_obs
        largest = self.meat.diagonal(axis1=1, axis2=2).max(axis=1, initial=0)
        return _ZERO_VARIANCE * np.maximum(usual, largest)

    def std_errors(self, target: int) -> ndarray:
        """Intercept first. They are NaN for what is not identified, or has no variance."""
        is_known, errors = (
            self.identified(),
            np.full(len(self.covariance_factor.inverse_factor), np.nan),
        )
        L = self.root()[is_known]
        size = norms(L.T)  # taken out first, since a variance may overflow where its root does not
        errors[is_known] = size * np.sqrt(self.variances(L / size[:, None])[:, target])
        return errors

    def identified(self) -> ndarray:
        """Whether the rows alone determine each parameter, intercept first."""
        covariance_factor, size = self.estimate.covariance_factor, self.lead + len(self.estimate.w)
        if covariance_factor is None:
            return np.full(size, self.estimate.rank == len(self.estimate.w))
        known = np.ones(size, bool)
        if dependence := covariance_factor.dependence:
            known[dependence.dependent] = False
            known[dependence.basis] = ~dependence.mix.any(axis=1)
            # Gradient descent may have given part of the intercept to a constant column.
            constant = dependence.dependent[~dependence.mix[self.lead :].any(axis=0)]
            shared = (
                covariance_factor.shift[constant, None] * self.estimate.w[constant - self.lead]
            ).any()
            known[: self.lead] = not (dependence.involves_intercept or shared)
            if self.features is not None:  # the user's terms draw on the centred ones
                marks = np.where(known, 0.0, np.nan)
                self.features.uncentre(marks)
                known = ~np.isnan(marks)
        return known

    def estimable(self, Z: ndarray) -> ndarray:
        """Whether each shifted row obeys the dependences of the training rows."""
        dependence = self.covariance_factor.dependence
        if dependence is None:
            return np.ones(len(Z), bool)
        basis, dependent = Z[:, dependence.basis], Z[:, dependence.dependent]
        slack = 100 * dependence.doubt + 1e-9 * np.abs(basis) @ np.abs(dependence.mix)
        return (np.abs(dependent - basis @ dependence.mix) <= slack).all(axis=1)


def _about_the_mean(estimate: Estimate, constant: Constant) -> Estimate:
    covariance_factor = estimate.covariance_factor
    if covariance_factor is not None:
        spread = np.where(np.isnan(constant.spread), covariance_factor.spread, constant.spread)
        covariance_factor = covariance_factor._replace(spread=spread)
    return estimate._replace(tss=constant.tss, covariance_factor=covariance_factor)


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
    return float(stdtrit(df, (1 + level) / 2))
