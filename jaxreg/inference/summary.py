"""`fit.summary()`: the table of coefficients and the fit's statistics, as text and as HTML."""

import math
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray

from jaxreg.data.schema import Schema
from jaxreg.inference.covariance import Inference, critical_t
from jaxreg.linalg.factors import norms
from jaxreg.text import printable

if TYPE_CHECKING:
    import pandas

_MAX_TERMS = 200  # that are shown; `to_dataframe` has them all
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
    df_model = n - n_constants * (len(fit.b) - 1 if loss.is_joint else 1) - df_resid

    estimate = np.append(fit.b[target : target + inference.n_ones], fit.w[:, target])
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
        log_likelihood, deviance = (each[0 if loss.is_joint else target] for each in fit.likelihood)

    notes = list(schema.encoding.notes) if schema.encoding else []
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
        identified=inference.identified() | bool(inference.why_no_errors),
        level=level,
        cov=inference.cov,
        n_obs=n,
        n_dropped=inference.missing_counts.dropped,
        n_filled=inference.missing_counts.filled,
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
        aic=2 * (n - df_resid) - 2 * log_likelihood,
        bic=math.log(n) * (n - df_resid) - 2 * log_likelihood,
        condition_number=_condition_number(inference),
        deviance=deviance,
        is_penalised=inference.is_penalised,
        title=f"{loss.title}, penalised," if inference.is_penalised else loss.title,
        test=test if has_errors else "",
        notes=notes,
    )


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


def as_text(summary: FitSummary, max_terms: int = _MAX_TERMS) -> str:
    rows = _rows(summary, max_terms)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *body = (
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )
    rule = "-" * len(header)
    return "\n".join([_title(summary), "", header, rule, *body, rule, *_footer(summary, max_terms)])


def as_html(summary: FitSummary) -> str:
    def line(row: list[str], tag: str) -> str:
        cells = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row[1:])
        return f'<tr><th style="text-align:left">{escape(row[0])}</th>{cells}</tr>'

    header, *body = _rows(summary)
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(_title(summary))}</b></p>'
        f"<table><thead>{line(header, 'th')}</thead>"
        f"<tbody>{''.join(line(row, 'td') for row in body)}</tbody></table>"
        f"<p>{'<br>'.join(map(escape, _footer(summary)))}</p></div>"
    )


def _title(summary: FitSummary) -> str:
    title = f"{summary.title} on {summary.n_obs:,} rows"
    if not summary.test:
        return title
    if summary.n_clusters:
        return f"{title}, standard errors from {summary.n_clusters:,} clusters"
    return f"{title}, {summary.cov} standard errors"


def _rows(summary: FitSummary, max_terms: int = _MAX_TERMS) -> list[list[str]]:
    columns = [("estimate", summary.estimate, ".6g")]
    if summary.test:
        tail = (1 - summary.level) / 2
        columns += [
            ("std error", summary.std_error, ".4g"),
            (summary.test, summary.t_value, ".4g"),
            ("p", summary.p_value, ".3g"),
            (f"{100 * tail:.4g}%", summary.ci_lower, ".5g"),
            (f"{100 - 100 * tail:.6g}%", summary.ci_upper, ".5g"),
        ]
    rows = [["term", *(heading for heading, _, _ in columns)]]
    for at, name in enumerate(summary.names[:max_terms]):
        label = printable(name) if summary.identified[at] else f"{printable(name)} *"
        rows.append([label, *(_number(values[at], form) for _, values, form in columns)])
    return rows


def _footer(summary: FitSummary, max_terms: int = _MAX_TERMS) -> list[str]:
    return [line for line in _statistics(summary) + _notes(summary, max_terms) if line]


def _statistics(summary: FitSummary) -> list[str]:
    def figures(*pairs: tuple[str, float]) -> str:
        return ", ".join(f"{name} {value:.6g}" for name, value in pairs if not math.isnan(value))

    lines = [figures(("R²", summary.r_squared), ("adjusted R²", summary.adj_r_squared))]
    if summary.test:
        spread = f"Residual sd {summary.residual_sd:.6g}"
        if math.isnan(summary.residual_sd):
            spread = f"Deviance {summary.deviance:.6g}"
        lines.append(f"{spread} on {summary.df_resid:,} degrees of freedom")
    if not math.isnan(summary.f_statistic):
        df = summary.n_clusters - 1 if summary.n_clusters else summary.df_resid
        statistic = f"F({summary.df_model}, {df}) {summary.f_statistic:.6g}"
        lines.append(f"{statistic}, p {summary.f_p_value:.3g}")
    if summary.df_resid > 0 or summary.is_penalised:
        likelihood = ("Log-likelihood", summary.log_likelihood), ("ML sd", summary.sigma_ml)
        lines.append(figures(*likelihood, ("AIC", summary.aic), ("BIC", summary.bic)))
    if not math.isnan(summary.condition_number):
        lines.append(f"Condition number {summary.condition_number:.3g}")
    return lines


def _notes(summary: FitSummary, max_terms: int) -> list[str]:
    lines = [printable(note) for note in summary.notes]
    if summary.n_dropped:
        lines.append(f"Rows dropped for missing values: {summary.n_dropped:,}")
    if summary.n_filled:
        lines.append(f"Missing values filled with their columns' means: {summary.n_filled:,}")
    if len(summary.names) > max_terms:
        lines.append(f"{len(summary.names) - max_terms:,} more terms are in .to_dataframe().")
    if not summary.identified.all():
        lines.append(
            "* Not identified: other values fit equally well, so it has no standard error."
        )
    if summary.test and any(map(math.isnan, summary.std_error[summary.identified])):
        cause = "the rows that determine it fit exactly"
        if summary.n_clusters:
            cause = "the fit leaves it no variation between clusters, so it needs more of them"
        lines.append(f"No standard error where the variance is zero by construction: {cause}.")
    if summary.is_penalised:
        lines.append("No standard errors or p-values: a penalty makes the classical ones wrong.")
    elif summary.n_filled:
        lines.append("No standard errors or p-values: filled values would make them wrong.")
    elif not summary.test and summary.df_resid > 0:
        lines.append("No standard errors: jaxreg has none for this kind of fit.")
    elif not summary.test:
        lines.append("No standard errors: the fit leaves no residual degrees of freedom.")
    return lines


def _number(value: float, form: str) -> str:
    return "" if math.isnan(value) else format(value, form)
