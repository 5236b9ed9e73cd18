"""The command's options. Heavy imports wait until it runs, so that `--help` answers at once."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

import jaxreg
from jaxreg.cli.options import (
    CovName,
    IntervalKind,
    MissingPolicy,
    ModelOptions,
    PenaltyName,
    PredictOptions,
    ScaleName,
    SolverName,
    SolverOptions,
    TableOptions,
    UnseenPolicy,
)
from jaxreg.cli.terminal import reporting_errors
from jaxreg.errors import InputError
from jaxreg.model.registry import option_names

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _panel(title: str) -> Callable[..., Any]:
    """Return a function that declares an option under this heading of `--help`."""

    def option(help: str, *names: str, **settings: Any) -> Any:
        settings |= {"help": help, "rich_help_panel": title, "case_sensitive": False}
        return typer.Option(*names, **settings)

    return option


_table, _model, _solver, _output = map(_panel, ["Table", "Model", "Solver", "Output"])


def _one_of(choices: Iterable[str]) -> Any:
    return _model(f"One of {', '.join(choices)}.", metavar="NAME")


def _column(help: str) -> Any:
    return _table(help, metavar="COLUMN")


FilesArgument = Annotated[
    list[str], typer.Argument(help="CSV, TSV, Parquet or gzip files, or a pattern.", metavar="DATA")
]
OffsetOption = Annotated[str | None, _column("A known part of the linear predictor.")]
ExposureOption = Annotated[
    str | None, _column("Each row's time or size at risk; its logarithm is an offset.")
]
DecimalOption = Annotated[
    str | None, _table("The decimal mark, . or , if the file leaves it open.", metavar="MARK")
]
EncodingOption = Annotated[
    str | None, _table("Such as cp1252, if it is not UTF-8.", metavar="NAME")
]
DateFormatOption = Annotated[
    str | None, _table("Such as %d/%m/%Y, if the file leaves it open.", metavar="FORMAT")
]


def _version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"jaxreg {jaxreg.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fast, accurate linear models."""


@app.command()
def fit(
    data: FilesArgument,
    target: Annotated[str, _column("The column to predict.")],
    columns: Annotated[list[str] | None, _column("The only inputs. Repeat, or use commas.")] = None,
    exclude: Annotated[list[str] | None, _column("Columns to leave out.")] = None,
    categorical: Annotated[list[str] | None, _column("Columns to take as categories.")] = None,
    weights: Annotated[str | None, _column("Each row's weight.")] = None,
    offset: OffsetOption = None,
    exposure: ExposureOption = None,
    missing: Annotated[MissingPolicy, _table("What to do about a missing number.")] = "drop",
    decimal: DecimalOption = None,
    encoding: EncodingOption = None,
    date_format: DateFormatOption = None,
    loss: Annotated[str, _one_of(option_names())] = "squared",
    delta: Annotated[float | None, _model("Huber's delta; estimated by default.")] = None,
    quantile: Annotated[float | None, _model("Which quantile; 0.5 by default.")] = None,
    power: Annotated[float | None, _model("Tweedie's power, such as 1.5.")] = None,
    theta: Annotated[float | None, _model("The negative binomial's; estimated by default.")] = None,
    penalty: Annotated[PenaltyName, _one_of(get_args(PenaltyName))] = "none",
    lam: Annotated[
        str | None,
        _model("The penalty's strength; cv by default.", "--lambda", "--lam", metavar="NUMBER|cv"),
    ] = None,
    l1_ratio: Annotated[float | None, _model("The elastic net's mix; 0.5 by default.")] = None,
    folds: Annotated[str | None, _model("For cv; 5 by default.", metavar="COUNT|loo")] = None,
    seed: Annotated[int, _model("Shuffles the folds.")] = 0,
    degree: Annotated[int, _model("Of the polynomial terms.")] = 1,
    scale: Annotated[
        ScaleName | None,
        _model("One of none, zscore, mean, max; zscore under a penalty.", metavar="NAME"),
    ] = None,
    intercept: Annotated[bool, _model("Whether to fit one.")] = True,
    cov: Annotated[
        CovName, _model("Standard errors: classical, quasi, or HC0 to HC3.", metavar="NAME")
    ] = "classical",
    solver: Annotated[SolverName, _solver("The exact answer, or gradient steps.")] = "exact",
    learning_rate: Annotated[float | None, _solver("Automatic by default.")] = None,
    steps: Annotated[int | None, _solver("Until converged by default.")] = None,
    batch_size: Annotated[int | None, _solver("Rows in a step; all by default.")] = None,
    device: Annotated[str | None, _solver("cpu, gpu or gpu:1.", metavar="NAME")] = None,
    out: Annotated[Path | None, _output("Save the model as JSON.", metavar="FILE")] = None,
    plot: Annotated[Path | None, _output("Draw a .png, .svg or .pdf.", metavar="FILE")] = None,
    exponentiate: Annotated[bool, _output("Show odds or rate ratios.", "--exponentiate")] = False,
    as_json: Annotated[bool, _output("Print only a JSON object.", "--json")] = False,
) -> None:
    """Fit the target on the other columns, and print the summary."""
    with reporting_errors():
        model = ModelOptions(
            loss=loss,
            delta=delta,
            quantile=quantile,
            power=power,
            theta=theta,
            penalty=penalty,
            lam=_number_or("cv", float, "--lambda", lam),
            l1_ratio=l1_ratio,
            folds=_number_or("loo", int, "--folds", folds),
            degree=degree,
            scale=scale,
            intercept=intercept,
            cov=cov,
        )
        method = SolverOptions(solver, learning_rate, steps, batch_size)
        names = columns or [], exclude or [], categorical or []
        table = TableOptions(
            target, *names, weights, offset, missing, decimal, encoding, date_format, exposure
        )

        from jaxreg.cli.fitting import fit_files

        fit_files(data, table, model, method, seed, device, out, plot, as_json, exponentiate)


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(help="A saved model.", metavar="MODEL")],
    data: FilesArgument,
    interval: Annotated[
        IntervalKind | None,
        _output("Add lower and upper bounds, for a new observation or for its mean."),
    ] = None,
    level: Annotated[float, _output("The interval's coverage.")] = 0.95,
    keep: Annotated[list[str] | None, _output("Columns to copy across.", metavar="COLUMN")] = None,
    out: Annotated[Path | None, _output("In place of standard output.", metavar="FILE")] = None,
    unseen: Annotated[UnseenPolicy, _table("What to do about a category that is new.")] = "error",
    weights: Annotated[str | None, _column("Each row's weight, for its interval.")] = None,
    offset: OffsetOption = None,
    exposure: ExposureOption = None,
    decimal: DecimalOption = None,
    encoding: EncodingOption = None,
    date_format: DateFormatOption = None,
) -> None:
    """Write CSV with a prediction for every row, in order."""
    from jaxreg.cli.predicting import predict_files

    options = PredictOptions(
        interval,
        level,
        keep or [],
        weights,
        offset,
        unseen,
        decimal,
        encoding,
        date_format,
        exposure,
    )
    with reporting_errors():
        predict_files(model, data, options, out)


@app.command()
def run(
    config: Annotated[Path, typer.Argument(help="A TOML file.", metavar="CONFIG")],
    out: Annotated[
        Path | None, typer.Option(help="Where to write; results/NAME by default.", metavar="FOLDER")
    ] = None,
) -> None:
    """Run an experiment, and write its model, metrics and plots to a folder."""
    from jaxreg.cli.experiment import run_experiment

    with reporting_errors():
        run_experiment(config, out)


def _number_or(word: str, kind: type, option: str, text: str | None) -> Any:
    """Parse an option that takes either a number of this `kind` or one special `word`."""
    if text is None:
        return None
    if text.lower() == word:
        return word
    try:
        return kind(text)
    except ValueError:
        raise InputError(f"{option} must be a number or {word}, not {text!r}") from None
