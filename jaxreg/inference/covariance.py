"""The sampling variance of a fit, from what the solver left behind."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.dataset import Dataset
from jaxreg.data.missing import NONE_MISSING, MissingCounts
from jaxreg.design.basis import find_inverse_factor
from jaxreg.design.design import Design
from jaxreg.errors import ConvergenceError, InputError
from jaxreg.inference.sandwich import LEVERAGE_POWERS, Clustering, group_rows, sandwich_meat
from jaxreg.linalg.factors import Dependence, invert_upper, norms, sum_squares
from jaxreg.model.family import Family
from jaxreg.model.features import FeatureMap
from jaxreg.model.losses import Loss
from jaxreg.solvers.problem import CovarianceFactor, Estimate

_ZERO_VARIANCE = 1e-12  # relative to a usual one; rounding leaves about 1e-16 of an exact zero
_CLEARLY_INDEPENDENT = 1e-2  # a column's part outside the earlier ones, relative to its length


KINDS = ("classical", "quasi", *LEVERAGE_POWERS, "cluster")
_SPELLINGS = {kind.lower(): kind for kind in KINDS} | {"clustered": "cluster"}


class CovarianceChoice(NamedTuple):
    """The user's `cov` and `clusters`, checked."""

    kind: str
    clustering: Clustering | None = None


CLASSICAL = CovarianceChoice("classical")


def check_covariance(cov: Any, clusters: Any, dataset: Dataset) -> CovarianceChoice:
    kind = _SPELLINGS.get(cov.lower()) if isinstance(cov, str) else None
    if kind is None:
        raise InputError(f"cov must be one of {KINDS}, not {cov!r}")
    if clusters is None:
        if kind == "cluster":
            raise InputError('cov="cluster" needs clusters=, a label for each row')
        if kind in LEVERAGE_POWERS:
            dataset.require_repeat("robust errors take a second pass")
        return CovarianceChoice(kind)
    if not dataset.is_in_memory:
        raise InputError("clustered errors need all the rows in one array")
    if kind in (*LEVERAGE_POWERS, "quasi"):
        raise InputError(f'clusters= goes with cov="cluster", not with cov="{kind}"')
    return CovarianceChoice("cluster", group_rows(clusters, dataset.in_memory()))


@dataclass(frozen=True)
class Inference:
    """What the statistics need to know, with none of the rows. The intercept comes first."""

    estimate: Estimate
    n_ones: int  # 1 with an intercept, and otherwise 0
    n_obs: int
    log_weights: float  # their sum, for the likelihood
    is_penalised: bool
    cov: str
    meat: ndarray | None  # of the sandwich; None for classical errors
    clusters: int | None
    missing_counts: MissingCounts = NONE_MISSING
    means: ndarray | None = None  # of the columns, if they span a constant with no intercept
    features: FeatureMap | None = None

    @staticmethod
    def of(
        design: Design, estimate: Estimate, is_penalised: bool, choice: CovarianceChoice
    ) -> "Inference":
        dataset, factor = design.dataset, estimate.covariance_factor
        fitted, clustering = estimate.remaining or design, choice.clustering
        if clustering is not None and fitted is not design:
            clustering = clustering.among(fitted.dataset.in_memory().is_used)
        estimate = estimate._replace(remaining=None)
        meat = None
        is_sandwich = choice.kind not in ("classical", "quasi")
        if is_sandwich and factor and factor.inverse_factor.shape[1] < fitted.dataset.n_obs:
            meat = sandwich_meat(fitted, estimate, choice.kind, clustering)
        means = None
        has_statistics = estimate.converged and (estimate.loss.is_quadratic or not is_penalised)
        if has_statistics and not design.has_intercept and design.has_statistics:
            estimate, means = _about_any_constant(design.with_intercept(), estimate)
        return Inference(
            estimate=estimate,
            n_ones=int(design.has_intercept),
            n_obs=dataset.n_obs,
            log_weights=dataset.log_weights(),
            is_penalised=is_penalised,
            cov=choice.kind,
            meat=meat,
            clusters=None if clustering is None else len(clustering.starts),
            missing_counts=dataset.missing_counts,
            means=means,
            features=dataset.schema.features,
        )

    @property
    def has_constant(self) -> bool:
        """Whether the model holds a constant, as an intercept or among its columns."""
        return bool(self.n_ones) or self.means is not None

    @property
    def covariance_factor(self) -> CovarianceFactor:
        factor = self.estimate.covariance_factor
        assert factor is not None, "callers go through `require` or `has_errors`"
        return factor

    @property
    def n_parameters(self) -> float:
        """The number of independent coefficients. NaN under a penalty, where it is not whole."""
        if self.is_penalised or self.estimate.rank is None:
            return math.nan
        classes = len(self.estimate.b) - 1 if self.estimate.loss.is_joint else 1
        return (self.estimate.rank + self.n_ones) * classes

    @property
    def df_resid(self) -> float:
        """Rows less parameters. Separated rows, and what only they determine, do not count."""
        separation, factor = self.estimate.separation, self.estimate.covariance_factor
        if separation is None or factor is None:
            return self.n_obs - self.n_parameters
        return self.n_obs - int(separation.n_rows[0]) - factor.inverse_factor.shape[1]

    @property
    def estimates_dispersion(self) -> bool:
        """Whether the classical errors rest on an estimate of the dispersion, and not on 1."""
        loss = self.estimate.loss
        return not isinstance(loss, Family) or loss.has_dispersion or self.cov == "quasi"

    @property
    def df_test(self) -> float:
        """The degrees of freedom of t. With no dispersion to estimate, it is the normal z."""
        if self.clusters is not None:
            return self.clusters - 1
        return self.df_resid if self.estimates_dispersion else math.inf

    @property
    def why_no_errors(self) -> str | None:
        return why_no_errors(self.estimate.loss, self.is_penalised, len(self.estimate.b))

    @property
    def has_errors(self) -> bool:
        if self.why_no_errors:
            return False
        if self.estimates_dispersion or self.cov != "classical":
            return self.df_resid > 0
        return self.estimate.covariance_factor is not None

    @property
    def dispersion(self) -> ndarray:
        """Pearson's χ² over the degrees of freedom. For least squares, σ² of each target."""
        likelihood = self.estimate.likelihood
        squares = self.estimate.rss if likelihood is None else likelihood.pearson
        if squares is None or self.why_no_errors or not self.df_resid > 0:
            return np.full(len(self.estimate.b), np.nan)
        return squares / self.df_resid

    @property
    def variance(self) -> ndarray:
        """The factor of the classical covariance, for each target."""
        return self.dispersion if self.estimates_dispersion else np.ones(1)

    def require_converged(self, what: str) -> None:
        if not self.estimate.converged:
            raise InputError(
                f"{what} needs a fit that has converged, but gradient descent was stopped early; "
                "allow more steps, or use the exact solver"
            )

    def require(self, what: str, errors: bool = True) -> CovarianceFactor:
        """Return the covariance factor, or raise an error that says why there can be no `what`."""
        self.require_converged(what)
        factor = self.estimate.covariance_factor
        if self.is_penalised and errors:
            raise InputError(f"{what} would be wrong for a penalised fit; fit without the penalty")
        if self.why_no_errors and not self.estimate.loss.is_quadratic:
            raise InputError(f"{what} is not available for {self.why_no_errors}")
        if factor is None and self.is_penalised:
            raise InputError(
                f"{what} needs a ridge on every column, and more rows than columns; "
                "a large sparse X must be made dense for it"
            )
        if factor is None or (errors and not self.has_errors):
            raise InputError(f"{what} needs more rows than coefficients")
        return factor

    def require_measured(self, what: str) -> None:
        if filled := self.missing_counts.filled:
            raise InputError(
                f"{what} would be wrong, since {filled:,} missing values were filled; "
                'fit with missing="drop"'
            )

    def require_squares(self, what: str, errors: bool = True) -> CovarianceFactor:
        if not self.estimate.loss.is_quadratic:
            raise InputError(f"{what} is available only for squared loss")
        return self.require(what, errors)

    def root(self) -> ndarray:
        """Return L with LLᵀ = (XᵀWX)⁻¹ in the user's units."""
        factor = self.covariance_factor
        L = factor.inverse_factor.copy()
        L[: self.n_ones] -= factor.shift @ factor.inverse_factor
        if self.features is not None:
            self.features.uncentre(L)
        return L

    def centred_squares(self) -> ndarray:
        """Return the sum of squares of each of the user's own terms, about its mean."""
        factor = self.covariance_factor
        if self.features is None or not self.features.is_centred:
            return factor.centred_squares
        conversion = np.eye(len(factor.centred_squares))
        self.features.uncentre(conversion)
        # A root of the centred terms' Gram matrix, turned into one of the user's terms.
        B = factor.inverse_factor[1:]
        scale = norms(B.T) + 1e-300
        root = np.linalg.pinv(B / scale[:, None], 1e-15) / scale
        return np.append(0, sum_squares(root @ invert_upper(conversion)[1:, 1:]))

    def covariance(self, target: int) -> ndarray:
        L = self.root()
        if self.meat is None:
            return self.variance[target] * (L @ L.T)
        return L @ self.meat[target] @ L.T

    def variances(self, whitened: ndarray) -> ndarray:
        """Return the variance of each combination a·θ for each target, given the rows a @ B.

        A sandwich variance is NaN where it is zero by construction, and so only rounding.
        """
        lengths = sum_squares(whitened.T)[:, None]
        if self.meat is None:
            return lengths * self.variance
        variances = np.transpose([((whitened @ M) * whitened).sum(axis=1) for M in self.meat])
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
        """Return the standard errors. They are NaN for what is not identified or cannot vary."""
        is_identified = self.identified()
        L = self.root()[is_identified]
        size = norms(L.T)  # taken out first, since a variance may overflow where its root does not
        errors = np.full(len(is_identified), np.nan)
        errors[is_identified] = size * np.sqrt(self.variances(L / size[:, None])[:, target])
        return errors

    def identified(self) -> ndarray:
        """Return whether the rows alone determine each parameter."""
        factor, w = self.estimate.covariance_factor, self.estimate.w
        if factor is None:
            return np.full(self.n_ones + len(w), self.estimate.rank == len(w))
        if not (dependence := factor.dependence):
            return ~self.separated(0)
        is_identified = dependence.identified(self.n_ones + len(w), bool(self.n_ones))
        if self.n_ones and self.estimate.separation is None:
            # Gradient descent may have given part of the intercept to a constant column.
            constant = dependence.dependent[~dependence.mix[1:].any(axis=0)]
            is_identified[0] &= not (factor.shift[constant, None] * w[constant - 1]).any()
        return ~(self._in_users_terms(~is_identified) | self.separated(0))

    def separated(self, target: int) -> ndarray:
        """Return whether each parameter has no finite estimate."""
        if self.estimate.separation is None:
            return np.zeros(self.n_ones + len(self.estimate.w), bool)
        return self._in_users_terms(self.estimate.separation.terms[:, target])

    def _in_users_terms(self, is_marked: ndarray) -> ndarray:
        """Mark each of the user's terms that draws on a marked term of a centred polynomial."""
        if self.features is None:
            return is_marked
        marks = np.where(is_marked, np.nan, 0.0)
        self.features.uncentre(marks)
        return np.isnan(marks)

    def estimable(self, A: ndarray) -> ndarray:
        """Return whether each of these rows of the design obeys the training rows' dependences."""
        dependence = self.covariance_factor.dependence
        if dependence is None:
            return np.ones(len(A), bool)
        independent = A[:, dependence.independent]
        slack = 100 * dependence.tolerance + 1e-9 * np.abs(independent) @ np.abs(dependence.mix)
        misfit = A[:, dependence.dependent] - independent @ dependence.mix
        return (np.abs(misfit) <= slack).all(axis=1)


def why_no_errors(loss: Loss, is_penalised: bool, targets: int) -> str | None:
    """Name the kind of fit that this is, if that kind has no standard errors."""
    if is_penalised:
        return "a penalised fit"
    if loss.is_joint or not (loss.is_quadratic or loss.is_likelihood):
        return f"a fit with the loss {type(loss).__name__}"
    if loss.is_likelihood and targets > 1:
        return f"a {type(loss).__name__} fit of several targets"
    return None


def critical_t(level: float, df: float) -> float:
    """Return the half-width of a two-sided interval, in standard errors."""
    from scipy.special import stdtrit  # slow to import, and a fit alone never needs it

    if isinstance(level, str) or not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
    return float(stdtrit(df, (1 + level) / 2))


def _about_any_constant(design: Design, estimate: Estimate) -> tuple[Estimate, ndarray | None]:
    """If the terms of a fit with no intercept span a constant, take its statistics about the mean.

    `design` has those terms with an intercept. A constant may be a column of ones, every level of
    a factor, or shares that add up to a whole. With more columns than rows any columns would do,
    so then only the first two count. The second result is the terms' means, if there is a constant.
    """
    statistics, p = design.statistics(), design.n_params
    means, squares = statistics.means()[:p], statistics.centred_squares()
    noise = design.noise(np.sqrt(statistics.squares[:p]))
    is_large = abs(means) * math.sqrt(statistics.total_weight) > 10 * noise
    is_constant = ((squares[:p] <= noise**2) & is_large) | ((squares[:p] == 0) & (means != 0))
    dependence = None if design.is_wide else _find_dependence(design)
    encoding = design.dataset.schema.encoding
    has_all_levels = design.is_wide and encoding is not None and bool(encoding.categorical)
    if not (is_constant.any() or has_all_levels or (dependence and dependence.involves_intercept)):
        return estimate, None

    factor = estimate.covariance_factor
    if factor is not None:
        is_involved = np.zeros(p, bool)  # in a dependence; such columns keep their plain squares
        if dependence:
            is_involved[dependence.dependent] = True
            is_involved[dependence.independent] = dependence.mix.any(axis=1)
        own = np.where(
            design.term_part(is_involved), factor.centred_squares, design.term_part(squares)
        )
        factor = factor._replace(centred_squares=own)
    return estimate._replace(tss=squares[p:], covariance_factor=factor), design.term_part(means)


def _find_dependence(design: Design) -> Dependence | None:
    """Apply the rank rule, unless a Cholesky factor shows at less cost that it would find none."""
    gram = design.statistics().gram
    with suppress(np.linalg.LinAlgError):
        pivots = np.linalg.cholesky(gram).diagonal()
        if (pivots > _CLEARLY_INDEPENDENT * np.sqrt(gram.diagonal())).all():
            return None
    with suppress(ConvergenceError):  # only a penalised fit gets this far with such columns
        return find_inverse_factor(design, np.zeros(design.n_params), None).dependence
    return None
