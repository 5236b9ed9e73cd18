"""`fit.summary()`: the table of coefficients and the fit's statistics."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray

from jaxreg.data.schema import Schema
from jaxreg.inference.covariance import Inference, critical_t
from jaxreg.inference.display import as_html, as_text
from jaxreg.linalg.factors import norms
from jaxreg.model.losses import Loss

if TYPE_CHECKING:
    import pandas

_PER_TERM = ("estimate", "std_error", "t_value", "p_value", "ci_lower", "ci_upper")
_CANCELLATION_NOTE = (
    "An input lies so far from zero that these terms cancel; evaluate them by predict."
)


@dataclass(frozen=True, eq=False, repr=False)
class FitSummary:
    """Estimates and statistics. Arrays start with the intercept; what is undefined is NaN."""

    names: list[str]
    estimate: ndarray
    std_error: ndarray
    t_value: ndarray
    p_value: ndarray
    ci_lower: ndarray
    ci_upper: ndarray
    identified: ndarray
    separated: ndarray  # true for a term with no finite estimate
    level: float
    cov: str
    n_obs: int
    n_dropped: int  # rows, for missing values
    n_filled: int  # missing values, by their columns' means
    n_separated: int  # rows that the columns predict perfectly
    n_clusters: int | None
    df_model: float
    df_resid: float
    r_squared: float
    adj_r_squared: float
    f_statistic: float
    f_p_value: float
    residual_sd: float
    sigma_ml: float
    log_likelihood: float
    aic: float
    bic: float
    condition_number: float
    deviance: float
    dispersion: float  # Pearson's χ² over `df_resid`
    is_penalised: bool
    title: str
    test: str  # "t" or "z"; empty if the fit has no standard errors
    notes: list[str]  # on reference levels and units
    advice: str = ""  # on what the dispersion means for the standard errors
    is_exponentiated: bool = False

    @np.errstate(over="ignore", invalid="ignore")
    def exponentiated(self) -> "FitSummary":
        """Return exp of the estimates and their bounds, with errors by the delta method."""
        ratios = np.exp(self.estimate)
        return replace(
            self,
            estimate=ratios,
            std_error=ratios * self.std_error,
            ci_lower=np.exp(self.ci_lower),
            ci_upper=np.exp(self.ci_upper),
            is_exponentiated=True,
        )

    def to_dict(self) -> dict[str, list[str] | ndarray]:
        """Return the table's columns, in the form that any dataframe library takes."""
        return {"term": self.names} | {column: getattr(self, column) for column in _PER_TERM}

    def to_dataframe(self) -> "pandas.DataFrame":
        """Return the table as a pandas dataframe, indexed by term."""
        import pandas

        return pandas.DataFrame(self.to_dict()).set_index("term")

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


@np.errstate(divide="ignore", invalid="ignore")  # a perfect fit has infinite t and likelihood
def summarise_fit(inference: Inference, schema: Schema, target: int, level: float) -> FitSummary:
    from scipy.special import fdtrc, stdtr

    fit = inference.estimate
    loss = fit.loss
    n = inference.n_obs
    df_resid, df_test = inference.df_resid, inference.df_test
    n_constants = int(inference.has_constant)
    df_model = inference.n_parameters - n_constants * (len(fit.b) - 1 if loss.is_joint else 1)
    n_parameters = inference.n_parameters + (fit.likelihood.n_scales if fit.likelihood else 0)
    own = 0 if loss.is_joint else target  # softmax has one likelihood for all its classes

    estimate = np.append(fit.b[target : target + inference.n_ones], fit.w[:, target])
    separated = inference.separated(target)
    estimate[separated] = np.copysign(np.inf, estimate[separated])
    has_errors = inference.has_errors and not inference.missing_counts.filled
    std_error = inference.std_errors(target) if has_errors else np.full(len(estimate), np.nan)
    t_value = estimate / std_error
    margin = critical_t(level, df_test) * std_error
    f_statistic = _f_statistic(inference, target) if has_errors and loss.is_quadratic else math.nan
    test = "z" if df_test == math.inf else "t"

    rss, tss = fit.rss[target], fit.tss[target]
    unexplained = rss / tss if tss > 0 else math.nan
    if fit.likelihood is None:  # take the errors to be normal
        log_likelihood = (inference.log_weights - n * (np.log(2 * math.pi * rss / n) + 1)) / 2
        deviance = rss
    else:
        log_likelihood, deviance = fit.likelihood.log[own], fit.likelihood.deviance[own]

    notes = list(schema.encoding.notes) if schema.encoding else []
    notes += _parameter_notes(loss, target, bool(fit.likelihood and fit.likelihood.n_scales))
    if schema.is_centred:
        notes.append(_CANCELLATION_NOTE)
    return FitSummary(
        names=["(intercept)", *schema.names] if inference.n_ones else list(schema.names),
        estimate=estimate,
        std_error=std_error,
        t_value=t_value,
        p_value=2 * stdtr(df_test, -np.abs(t_value)),
        ci_lower=estimate - margin,
        ci_upper=estimate + margin,
        identified=(inference.identified() | bool(inference.why_no_errors)) & ~separated,
        separated=separated,
        level=level,
        cov=inference.cov,
        n_obs=n,
        n_dropped=inference.missing_counts.dropped,
        n_filled=inference.missing_counts.filled,
        n_separated=int(fit.separation.n_rows[own]) if fit.separation else 0,
        n_clusters=inference.clusters,
        df_model=df_model,
        df_resid=df_resid,
        r_squared=1 - unexplained,
        adj_r_squared=1 - unexplained * (n - n_constants) / (df_resid or math.nan),
        f_statistic=f_statistic,
        f_p_value=fdtrc(df_model, df_test, f_statistic),
        residual_sd=np.sqrt(inference.variance[target]) if loss.is_quadratic else math.nan,
        sigma_ml=np.sqrt(rss / n),
        log_likelihood=log_likelihood,
        aic=2 * n_parameters - 2 * log_likelihood,
        bic=math.log(n) * n_parameters - 2 * log_likelihood,
        condition_number=_condition_number(inference),
        deviance=deviance,
        dispersion=inference.dispersion[target],
        is_penalised=inference.is_penalised,
        title=f"{loss.title}, penalised," if inference.is_penalised else loss.title,
        test=test if has_errors else "",
        notes=notes,
        advice=_advice(inference) if has_errors else "",
    )


def _parameter_notes(loss: Loss, target: int, is_estimated: bool) -> list[str]:
    """Return a line for each parameter of a family, such as "Tweedie's power: 1.5"."""
    notes = []
    for name, value in vars(loss).items() if loss.is_likelihood and not loss.is_joint else ():
        if np.asarray(value).dtype.kind in "fi":
            number = np.ravel(value)[target if np.ndim(value) else 0]
            how = ", estimated" if is_estimated else ""
            notes.append(f"{type(loss).__name__}'s {name}: {number:.6g}{how}")
    return notes


def _advice(inference: Inference) -> str:
    """Say so if the errors take the dispersion to be 1, and it is clearly more."""
    if inference.estimates_dispersion or inference.cov != "classical":
        return ""
    if inference.estimate.loss.is_classifier or not inference.df_resid > 0:
        return ""  # labels of 0 and 1 cannot be overdispersed
    # Three standard deviations of χ²/df, and no less than would widen an interval by a tenth.
    if not inference.dispersion[0] > 1 + max(3 * math.sqrt(2 / inference.df_resid), 0.2):
        return ""
    return 'y varies more than this family allows, so the errors are too small; use cov="quasi".'


def _f_statistic(inference: Inference, target: int) -> float:
    """Return Wald's F against a constant, or against zero if the model holds no constant."""
    fit = inference.estimate
    df_model = (fit.rank or 0) - (inference.means is not None)
    if df_model <= 0 or not fit.tss[target]:
        return math.nan
    if inference.meat is None:
        explained = max(fit.tss[target] - fit.rss[target], 0)
        return explained / df_model / inference.variance[target]
    # The inverse factor's first column moves only the intercept, so the rest span the coefficients.
    features = slice(inference.n_ones, None)
    B = inference.covariance_factor.inverse_factor[features, features]
    w = inference.covariance_factor.theta[features, target]
    scale = np.where(B.any(axis=1), norms(B.T), 1)
    whitened = np.linalg.lstsq(B / scale[:, None], w / scale, rcond=1e-15)[0]
    meat = inference.meat[target, features, features]  # the covariance of B⁻¹w
    if inference.means is not None:  # leave out the direction of the constant
        rest = np.linalg.qr((inference.means @ B)[:, None], mode="complete")[0][:, 1:]
        whitened = whitened @ rest
        meat = rest.T @ meat @ rest
    if np.linalg.eigvalsh(meat)[0] <= inference.least_variance[target]:
        return math.nan  # as with fewer clusters than coefficients
    return whitened @ np.linalg.solve(meat, whitened) / df_model


def _condition_number(inference: Inference) -> float:
    """Return the condition number of the weighted columns as given, with the column of ones."""
    if inference.is_penalised or not inference.estimate.loss.is_quadratic:
        return math.nan
    if inference.estimate.rank != len(inference.estimate.w):
        return math.inf
    # Largest singular values are accurate however badly the columns are scaled; smallest are not.
    L = inference.root()
    scale = norms(L.T)
    inverse = np.linalg.inv(L / scale[:, None]) / scale
    return float(np.linalg.norm(L, 2) * np.linalg.norm(inverse, 2))
