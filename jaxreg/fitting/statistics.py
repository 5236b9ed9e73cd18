"""The figures of `fit.summary()`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.core.factor import norms
from jaxreg.data.terms import Schema
from jaxreg.fitting import table
from jaxreg.fitting.inference import Inference, critical_t

_PER_TERM = ("estimate", "std_error", "t_value", "p_value", "ci_lower", "ci_upper")
_CANCELLING = "An input lies so far from zero that these terms cancel; evaluate them by predict."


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
    level: float
    cov: str
    n_obs: int
    n_dropped: int  # rows, for missing values
    n_filled: int  # missing values, by their columns' means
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
    is_penalised: bool
    title: str
    test: str  # "t" or "z"; empty if the fit has no standard errors
    notes: list[str]  # on reference levels and units

    def to_dict(self) -> dict[str, Any]:
        """The table's columns, in the form that any dataframe library takes."""
        return {"term": self.names} | {column: getattr(self, column) for column in _PER_TERM}

    def to_dataframe(self) -> Any:
        """The table as a pandas dataframe, indexed by term."""
        import pandas

        return pandas.DataFrame(self.to_dict()).set_index("term")

    def __repr__(self) -> str:
        return table.as_text(self)

    def _repr_html_(self) -> str:
        return table.as_html(self)


@np.errstate(divide="ignore", invalid="ignore")  # a perfect fit has infinite t and likelihood
def summarise_fit(inference: Inference, terms: Schema, target: int, level: float) -> FitSummary:
    from scipy.special import fdtrc, stdtr

    found, lead, n = inference.estimate, inference.lead, inference.n_obs
    estimate = np.append(found.b[target : target + lead], found.w[:, target])
    rss, tss = found.rss[target], found.tss[target]
    df_resid, df_test = inference.df_resid, inference.df_test
    is_squares, is_joint = found.loss.is_quadratic, found.loss.is_joint
    has_constant = int(inference.has_constant)
    df_model = n - has_constant * (len(found.b) - 1 if is_joint else 1) - df_resid
    identified = inference.identified() | bool(inference.lack)

    std_error, f_statistic = np.full(len(estimate), np.nan), math.nan
    has_errors = inference.has_errors and not inference.gaps.filled
    if has_errors:
        std_error = inference.std_errors(target)
        f_statistic = _f_statistic(inference, target) if is_squares else math.nan
    t_value, margin = estimate / std_error, critical_t(level, df_test) * std_error
    unexplained = rss / tss if tss > 0 else math.nan
    likelihood = (inference.log_weights - n * (np.log(2 * math.pi * rss / n) + 1)) / 2
    deviance = rss
    if found.likelihood is not None:
        likelihood, deviance = (each[0 if is_joint else target] for each in found.likelihood)
    return FitSummary(
        names=["(intercept)"] * lead + terms.names,
        estimate=estimate,
        std_error=std_error,
        t_value=t_value,
        p_value=2 * stdtr(df_test, -np.abs(t_value)),
        ci_lower=estimate - margin,
        ci_upper=estimate + margin,
        identified=identified,
        level=level,
        cov=inference.cov,
        n_obs=n,
        n_dropped=inference.gaps.dropped,
        n_filled=inference.gaps.filled,
        n_clusters=inference.clusters,
        df_model=df_model,
        df_resid=df_resid,
        r_squared=1 - unexplained,
        adj_r_squared=1 - unexplained * (n - has_constant) / (df_resid or math.nan),
        f_statistic=f_statistic,
        f_p_value=fdtrc(df_model, df_test, f_statistic),
        residual_sd=np.sqrt(inference.variance[target]) if is_squares else math.nan,
        sigma_ml=np.sqrt(rss / n),
        log_likelihood=likelihood,
        aic=2 * (n - df_resid) - 2 * likelihood,
        bic=math.log(n) * (n - df_resid) - 2 * likelihood,
        condition_number=_condition_number(inference),
        deviance=deviance,
        is_penalised=inference.is_penalised,
        title=found.loss.title + ", penalised," * inference.is_penalised,
        test="" if not has_errors else "z" if df_test == math.inf else "t",
        notes=(terms.encoding.notes if terms.encoding else []) + [_CANCELLING] * terms.is_centred,
    )


def _f_statistic(inference: Inference, target: int) -> float:
    """Wald's test that the model is no better than a constant, or with none than zero."""
    found, lead = inference.estimate, inference.lead
    count = (found.rank or 0) - (inference.means is not None)
    if count <= 0 or not found.tss[target]:
        return math.nan
    if inference.meat is None:
        explained = max(found.tss[target] - found.rss[target], 0)
        return explained / count / inference.variance[target]
    # The inverse factor's first column moves only the intercept, so the rest span the slopes.
    B = inference.covariance_factor.inverse_factor[lead:, lead:]
    scale = np.where(B.any(axis=1), norms(B.T), 1)
    white = np.linalg.lstsq(
        B / scale[:, None], inference.covariance_factor.theta[lead:, target] / scale, rcond=1e-15
    )[0]
    meat = inference.meat[target, lead:, lead:]
    if inference.means is not None:  # leave out the direction of the constant
        rest = np.linalg.qr((inference.means @ B)[:, None], mode="complete")[0][:, 1:]
        white, meat = white @ rest, rest.T @ meat @ rest
    if np.linalg.eigvalsh(meat)[0] <= inference.least_variance[target]:
        return math.nan  # as with fewer clusters than coefficients
    return white @ np.linalg.solve(meat, white) / count


def _condition_number(inference: Inference) -> float:
    """That of the weighted columns as given, with the column of ones."""
    if inference.is_penalised or not inference.estimate.loss.is_quadratic:
        return math.nan
    if inference.estimate.rank != len(inference.estimate.w):
        return math.inf
    # Largest singular values are accurate however badly the columns are scaled; smallest are not.
    L = inference.root()
    scale = norms(L.T)
    inverse = np.linalg.inv(L / scale[:, None]) / scale
    return float(np.linalg.norm(L, 2) * np.linalg.norm(inverse, 2))
