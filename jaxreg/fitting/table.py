"""A fit's summary as plain text and as HTML."""

import math
from html import escape
from typing import Any

from jaxreg.text import printable

_MOST_TERMS = 200


def as_text(summary: Any, most: int = _MOST_TERMS) -> str:
    rows = _rows(summary, most)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *body = (
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )
    rule = "-" * len(header)
    return "\n".join([_title(summary), "", header, rule, *body, rule, *_footer(summary, most)])


def as_html(summary: Any) -> str:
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


def _title(summary: Any) -> str:
    errors = f"{summary.cov} standard errors"
    if summary.n_clusters:
        errors = f"standard errors from {summary.n_clusters:,} clusters"
    return f"{summary.title} on {summary.n_obs:,} rows" + f", {errors}" * bool(summary.test)


def _rows(summary: Any, most: int = _MOST_TERMS) -> list[list[str]]:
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
    for at, name in enumerate(summary.names[:most]):
        label = printable(name) + " *" * (not summary.identified[at])
        rows.append([label, *(_number(values[at], form) for _, values, form in columns)])
    return rows


def _footer(s: Any, most: int = _MOST_TERMS) -> list[str]:
    def figures(*pairs: tuple[str, float]) -> str:
        return ", ".join(f"{name} {value:.6g}" for name, value in pairs if not math.isnan(value))

    lines = [figures(("R²", s.r_squared), ("adjusted R²", s.adj_r_squared))]
    if s.test:
        name, size = (
            ("Deviance", s.deviance)
            if math.isnan(s.residual_sd)
            else ("Residual sd", s.residual_sd)
        )
        lines.append(f"{name} {size:.6g} on {s.df_resid:,} degrees of freedom")
    if not math.isnan(s.f_statistic):
        df = s.n_clusters - 1 if s.n_clusters else s.df_resid
        lines.append(f"F({s.df_model}, {df}) {s.f_statistic:.6g}, p {s.f_p_value:.3g}")
    if s.df_resid > 0 or s.is_penalised:
        likelihood = ("Log-likelihood", s.log_likelihood), ("ML sd", s.sigma_ml)
        lines.append(figures(*likelihood, ("AIC", s.aic), ("BIC", s.bic)))
    if not math.isnan(s.condition_number):
        lines.append(f"Condition number {s.condition_number:.3g}")

    lines += map(printable, s.notes)
    if s.n_dropped:
        lines.append(f"Rows dropped for missing values: {s.n_dropped:,}")
    if s.n_filled:
        lines.append(f"Missing values filled with their columns' means: {s.n_filled:,}")
    if len(s.names) > most:
        lines.append(f"{len(s.names) - most:,} more terms are in .to_dataframe().")
    if not s.identified.all():
        lines.append(
            "* Not identified: other values fit equally well, so it has no standard error."
        )
    if s.test and any(map(math.isnan, s.std_error[s.identified])):
        cause = "the rows that determine it fit exactly"
        if s.n_clusters:
            cause = "the fit leaves it no variation between clusters, so it needs more of them"
        lines.append(f"No standard error where the variance is zero by construction: {cause}.")
    if s.is_penalised:
        lines.append("No standard errors or p-values: a penalty makes the classical ones wrong.")
    elif s.n_filled:
        lines.append("No standard errors or p-values: filled values would make them wrong.")
    elif not s.test and s.df_resid > 0:
        lines.append("No standard errors: jaxreg has none for this kind of fit.")
    elif not s.test:
        lines.append("No standard errors: the fit leaves no residual degrees of freedom.")
    return list(filter(None, lines))


def _number(value: float, form: str) -> str:
    return "" if math.isnan(value) else format(value, form)
