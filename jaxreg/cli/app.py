"""The command line. Heavy imports wait until a command runs, so that `--help` answers at once."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

import jaxreg
from jaxreg.cli.report import print_fit, print_message
from jaxreg.errors import ConvergenceError, InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Fast, accurate linear models."""


@app.command()
def fit(
    data: Annotated[Path, typer.Argument(help="A CSV file with a header row.", metavar="DATA")],
    target: Annotated[str, typer.Option(help="The column to predict.", metavar="COLUMN")],
    exclude: Annotated[
        list[str] | None,
        typer.Option(help="A column to leave out. May be repeated.", metavar="COLUMN"),
    ] = None,
    decimal: Annotated[
        str | None,
        typer.Option(
            help="The decimal mark, . or , for a file that leaves it open.", metavar="MARK"
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only a JSON object.")] = False,
) -> None:
    """Fit the target on the other columns by least squares."""
    from jaxreg.data.files import read_table

    try:
        table = read_table(data, target, exclude or (), decimal)
        model = jaxreg.fit(table.X, table.y)
        r_squared = model.score(table.X, table.y)
    except (InputError, ConvergenceError) as error:
        print_message(f"Error: {error}", to_stderr=True)
        raise typer.Exit(1) from None

    notes = list(table.notes)
    if model.rank != len(table.names):
        notes.append(
            f"Only {model.rank} of the {len(table.names)} columns are independent; "
            "these are the smallest coefficients that fit."
        )
    coef = dict(zip(table.names, model.coef.tolist(), strict=True))
    if as_json:
        score = None if math.isnan(r_squared) else r_squared
        result = {"n_obs": model.n_obs, "intercept": model.intercept, "coef": coef}
        print(json.dumps({**result, "r_squared": score}))
    else:
        print_fit(table.target, model.n_obs, model.intercept, coef, r_squared)
    for note in notes:
        print_message(note, to_stderr=as_json)
