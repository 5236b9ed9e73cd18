"""`jaxreg run`: check an experiment's TOML config, run it, and write a folder of results."""

import glob
import json
import time
import tomllib
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import jax
import numpy as np
import polars as pl

import jaxreg
from jaxreg import metrics
from jaxreg.atomic import replacing
from jaxreg.backend import find_device
from jaxreg.cli import report
from jaxreg.cli.files.columns import input_encodings
from jaxreg.cli.files.training_table import FrameBatch, TrainingTable
from jaxreg.cli.fitting import fit_model, read_all_rows, record_file_details
from jaxreg.cli.options import ModelOptions, SolverOptions, TableOptions
from jaxreg.cli.terminal import require_writable, say
from jaxreg.errors import InputError, require_count, suggestion
from jaxreg.model.family import Family
from jaxreg.model.losses import Loss

_OUTPUTS = "model.json", "metrics.json", "summary.txt", "config.toml", "plots.png"
_MOST_CELLS = 2 * 10**9  # of a simulation, which then takes 16 GB
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclass(frozen=True)
class SimulationConfig:
    rows: int
    columns: int
    nonzero: int | None = None
    correlation: float = 0.5
    noise: float = 1.0

    def __post_init__(self) -> None:
        require_count("rows", self.rows, least=1)
        require_count("columns", self.columns, least=1)
        if self.rows * self.columns > _MOST_CELLS:
            raise InputError(f"rows times columns may be {_MOST_CELLS:,} at most")
        if not 0 <= (self.nonzero or 0) <= self.columns:
            raise InputError(f"nonzero must be from 0 to {self.columns}, the number of columns")
        if not (0 <= self.correlation < 1 and self.noise >= 0):
            raise InputError("correlation must be from 0 to below 1, and noise not negative")


@dataclass(frozen=True)
class DataConfig(TableOptions):
    target: str = ""
    path: str | list[str] | None = None
    simulate: SimulationConfig | None = None
    test: float = 0.0

    def __post_init__(self) -> None:
        if bool(self.simulate) == bool(self.path) or (self.path and not self.target):
            raise InputError("give either path and target, or simulate")
        for key, default in vars(TableOptions("")).items():
            if self.simulate and getattr(self, key) != default:
                raise InputError(f"{key} goes with path, and not with simulate")
        if not 0 <= self.test < 1:
            raise InputError(f"test must be a share from 0 to below 1, not {self.test}")


@dataclass(frozen=True)
class ExperimentConfig:
    data: DataConfig
    model: ModelOptions = field(default_factory=ModelOptions)
    solver: SolverOptions = field(default_factory=SolverOptions)
    seed: int = 0
    device: str = "cpu"
    out: str | None = None

    def __post_init__(self) -> None:
        require_count("seed", self.seed, least=0)


def load_config(path: Path) -> ExperimentConfig:
    try:
        return _from_toml(ExperimentConfig, tomllib.loads(path.read_text(encoding="utf-8-sig")), "")
    except (tomllib.TOMLDecodeError, UnicodeError, InputError) as error:
        raise InputError(f"in {path}, {error}") from error
    except RecursionError:
        raise InputError(f"in {path}, the values are nested too deeply") from None
    except (ValueError, OverflowError):
        raise InputError(f"in {path}, a number has too many digits") from None


def _from_toml(config_class: Any, table: dict[str, Any], prefix: str) -> Any:
    """Build a dataclass from a TOML table. `prefix` is the table's place, such as "data."."""
    types = get_type_hints(config_class)
    known = {"lambda" if each.name == "lam" else each.name: each for each in fields(config_class)}
    for key in table:
        if key not in known:
            advice = suggestion(key, list(known), "keys")
            raise InputError(f"there is no key {prefix + key!r}; {advice}")
    values = {}
    for key, each in known.items():
        if key in table:
            values[each.name] = _checked_value(types[each.name], table[key], prefix + key)
        elif each.default is MISSING and each.default_factory is MISSING:
            raise InputError(f"the key {prefix + key!r} is missing")
    try:
        return config_class(**values)
    except InputError as error:
        raise InputError(f"[{prefix[:-1]}]: {error}" if prefix else str(error)) from error


def _checked_value(hint: object, value: Any, key: str) -> Any:
    """Convert a TOML value to the type `hint`, or raise an error that lists what is allowed."""
    if isinstance(value, str) and "\0" in value:
        raise InputError(f"{key} holds a null character")
    choices: tuple[Any, ...] = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    allowed = []
    for choice in choices:
        if is_dataclass(choice):
            if isinstance(value, dict):
                return _from_toml(choice, value, f"{key}.")
            allowed.append("a table")
        elif get_origin(choice) is Literal:
            if value in get_args(choice):
                return value
            allowed += map(repr, get_args(choice))
        elif get_origin(choice) is list:
            if isinstance(value, list) and all(isinstance(each, str) for each in value):
                return value
            allowed.append("a list of texts")
        elif type(value) is int and abs(value) >= 2**63:  # beyond what TOML allows
            raise OverflowError
        elif type(value) is choice or (choice is float and type(value) is int):
            return choice(value)
        elif choice in _TYPE_NAMES:
            allowed.append(_TYPE_NAMES[choice])
    raise InputError(f"{key} must be {' or '.join(allowed)}, not {repr(value)[:80]}")


def run_experiment(path: Path, out: Path | None) -> None:
    config = load_config(path)
    config_bytes = path.read_bytes()
    device = find_device(config.device)
    folder = out or (path.parent / config.out if config.out else Path("results", path.stem))
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and the results need a folder")
    rows, table = _load_rows(config, path.parent, folder)
    parts = _split_rows(rows, config)
    train = parts["train"]

    say(f"Fitting {len(train.y):,} rows on {device.device_kind}", to_stderr=True)
    start = time.perf_counter()
    arguments = table.encoding_arguments if table else {}
    outcome = fit_model(train, config.model, config.solver, config.seed, device=device, **arguments)
    if table:
        outcome = record_file_details(outcome, table)
    say(f"Fitted in {time.perf_counter() - start:.2f} s", to_stderr=True)

    notes = table.notes if table else []
    scores = {name: _score_rows(outcome.fit, part, notes) for name, part in parts.items()}
    notes += report.notes_on(outcome)
    lines = [report.as_report(outcome, [train], train.y.name), *notes]
    for name, score in scores.items():
        shown = [f"{key} {value:.6g}" for key, value in score.items() if value is not None]
        lines.append(f"{name.title()}: {', '.join(shown)}")
    summary = "\n".join(lines)
    record = {
        **report.as_json(outcome, [train]),
        **scores,
        "seed": config.seed,
        "device": device.device_kind,
        "versions": {each.__name__: each.__version__ for each in (jaxreg, jax, np)},
    }
    contents = {
        "metrics.json": json.dumps(record, indent=2).encode() + b"\n",
        "summary.txt": summary.encode() + b"\n",
        "config.toml": config_bytes,
    }
    folder.mkdir(parents=True, exist_ok=True)
    outcome.fit.save(folder / "model.json")
    for name, content in contents.items():
        with replacing(folder / name) as file:
            file.write(content)
    report.draw(outcome, train, folder / "plots.png")
    say(summary)
    say(f"Wrote {folder}", to_stderr=True)


def _load_rows(
    config: ExperimentConfig, home: Path, folder: Path
) -> tuple[FrameBatch, TrainingTable | None]:
    """Simulate the rows, or read them from files whose paths are relative to `home`."""
    data = config.data
    if data.simulate:
        return _simulate(data.simulate, config.model.make_loss(), config.seed), None
    patterns = []
    for name in [data.path] if isinstance(data.path, str) else data.path or []:
        is_pattern = glob.escape(name) != name
        patterns.append(str(Path(glob.escape(str(home)) if is_pattern else home, name)))
    table = TrainingTable(patterns, data, config.model.make_loss())
    if folder.exists():
        require_writable([folder / name for name in _OUTPUTS], table.files.paths)
    return read_all_rows(table), table


def _split_rows(rows: FrameBatch, config: ExperimentConfig) -> dict[str, FrameBatch]:
    if not config.data.test:
        return {"train": rows}
    classes = rows.y if config.model.make_loss().is_classifier else None
    split = jaxreg.split(len(rows.y), 0, config.data.test, seed=config.seed, stratify=classes)
    return {"train": rows.take(split.train), "test": rows.take(split.test)}


def _simulate(plan: SimulationConfig, loss: Loss, seed: int) -> FrameBatch:
    """Draw Gaussian columns, and a target from the kind of model that the loss assumes."""
    rng = np.random.default_rng(seed)
    n, d = plan.rows, plan.columns
    columns = rng.standard_normal((d, n))
    columns *= (1 - plan.correlation) ** 0.5
    columns += plan.correlation**0.5 * rng.standard_normal(n)
    nonzero = d if plan.nonzero is None else plan.nonzero
    w = rng.standard_normal((3 if loss.is_joint else 1, nonzero)) / max(nonzero, 1) ** 0.5
    linear = w @ columns[:nonzero]
    if loss.is_joint:
        y = (linear + rng.gumbel(size=linear.shape)).argmax(axis=0)
    elif not isinstance(loss, Family):
        y = 1 + linear[0] + plan.noise * rng.standard_normal(n)
    elif loss.domain == (0, 1):
        y = rng.binomial(1, loss.inverse_link(linear[0]))
    else:  # counts or amounts, of the right mean
        mean = loss.inverse_link(linear[0] / 2)
        if not loss.is_canonical:
            mean *= rng.gamma(2, 0.5, n)
        y = rng.poisson(mean) if loss.allows_zero else mean
    X = pl.DataFrame({f"x{at}": each for at, each in enumerate(columns)})
    return FrameBatch(X, pl.Series("y", y))


def _score_rows(fit: jaxreg.Fit, rows: FrameBatch, notes: list[str]) -> dict[str, float | None]:
    """Return the fit's metrics. Skip rows with a new category, and say so in `notes`."""
    for column in input_encodings(fit._schema):
        if column.levels:
            cells = rows.X[column.name].alias("cells")
            levels = pl.Series(column.levels, dtype=cells.dtype, strict=False)
            is_new = ~cells.is_in(levels.implode(), nulls_equal=True)
            if n := is_new.sum():
                notes.append(f"{n:,} rows are not scored: the fit never saw their {column.name!r}.")
                rows = rows.take((~is_new).arg_true())
    if not len(rows.y):
        return {"rows": 0}
    predicted = fit.predict(rows.X, rows.offset)
    if fit.classes is None:
        measures = metrics.rmse, metrics.mae, metrics.r_squared
        scores = {each.__name__: each(rows.y, predicted, rows.weights) for each in measures}
    else:
        scores = {"accuracy": metrics.accuracy(rows.y, predicted, rows.weights)}
        if np.isin(rows.y, fit.classes).all():
            probabilities = fit.predict_proba(rows.X, rows.offset)
            scores["log_loss"] = metrics.log_loss(rows.y, probabilities, rows.weights, fit.classes)
    finite = {name: report.finite_or_none(value) for name, value in scores.items()}
    return {"rows": len(predicted), **finite}
