"""A fit's summary as text and as HTML."""

from __future__ import annotations

import math
from html import escape
from typing import TYPE_CHECKING

from jaxreg.text import printable

if TYPE_CHECKING:
    from jaxreg.inference.summary import FitSummary

_MAX_TERMS = 200  # that are shown; `to_dataframe` has them all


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
    columns = [
        ("exp(estimate)" if summary.is_exponentiated else "estimate", summary.estimate, ".6g")
    ]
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
        mark = " †" if summary.separated[at] else "" if summary.identified[at] else " *"
        label = printable(name) + mark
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
        if math.isnan(summary.residual_sd):
            lines += [figures(("Pearson's dispersion", summary.dispersion)), summary.advice]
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
    if summary.separated.any():
        lines.append("† No finite estimate: the fit only improves as it runs off (separation).")
    if summary.n_separated:
        lines.append(f"Rows that are predicted perfectly, and set aside: {summary.n_separated:,}")
    if not (summary.identified | summary.separated).all():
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
