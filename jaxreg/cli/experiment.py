"""`jaxreg run`: an experiment from its config to a folder of results."""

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
from scipy.special import expit

import jaxreg
from jaxreg import metrics
from jaxreg.atomic import replacing
from jaxreg.backend import find_device
from jaxreg.cli import figure, report
from jaxreg.cli.files.training_table import CLASSIFIERS, FrameBatch, TableOptions, TrainingTable
from jaxreg.cli.fitting import encoding_arguments, read_all_rows, record_file_details
from jaxreg.cli.options import ModelOptions, SolverOptions, fit_model
from jaxreg.cli.terminal import require_writable, say
from jaxreg.errors import InputError, require_count, suggestion

_MOST_CELLS = 2 * 10**9
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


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
        if (self.simulate is None) != bool(self.path) or (self.path and not self.target):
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


def _from_toml(record: Any, table: dict[str, Any], prefix: str) -> Any:
    types = get_type_hints(record)
    known = {"lambda" if each.name == "lam" else each.name: each for each in fields(record)}
    for key in table:
        if key not in known:
            raise InputError(
                f"there is no key {prefix + key!r}; {suggestion(key, [*known], 'keys')}"
            )
    values = {}
    for key, each in known.items():
        if key in table:
            values[each.name] = _checked_value(types[each.name], table[key], prefix + key)
        elif each.default is each.default_factory is MISSING:
            raise InputError(f"the key {prefix + key!r} is missing")
    try:
        return record(**values)
    except InputError as error:
        raise InputError(f"[{prefix[:-1]}]: " * bool(prefix) + str(error)) from error


def _checked_value(hint: Any, value: Any, key: str) -> Any:
    wanted = []
    if isinstance(value, str) and "\0" in value:
        raise InputError(f"{key} holds a null character")
    for choice in get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]:
        if is_dataclass(choice):
            if isinstance(value, dict):
                return _from_toml(choice, value, f"{key}.")
            wanted.append("a table")
        elif get_origin(choice) is Literal:
            if value in get_args(choice):
                return value
            wanted += map(repr, get_args(choice))
        elif get_origin(choice) is list:
            if isinstance(value, list) and all(isinstance(each, str) for each in value):
                return value
            wanted.append("a list of texts")
        elif type(value) is int and abs(value) >= 2**63:  # beyond what TOML allows
            raise OverflowError
        elif type(value) is choice or (choice, type(value)) == (float, int):
            return choice(value)
        elif choice in _WORDS:
            wanted.append(_WORDS[choice])
    raise InputError(f"{key} must be {' or '.join(wanted)}, not {repr(value)[:80]}")


_OUTPUTS = "model.json", "metrics.json", "summary.txt", "config.toml", "plots.png"


def run_experiment(path: Path, out: Path | None) -> None:
    config, settings = load_config(path), path.read_bytes()
    device = find_device(config.device)
    folder = out or (path.parent / config.out if config.out else Path("results", path.stem))
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and the results need a folder")
    rows, dataset = _load_rows(config, path.parent, folder)
    options, notes = (encoding_arguments(dataset), dataset.notes) if dataset else ({}, [])
    parts = {"train": rows}
    if config.data.test:
        classes = rows.y if config.model.loss in CLASSIFIERS else None
        split = jaxreg.split(len(rows.y), 0, config.data.test, seed=config.seed, stratify=classes)
        parts = {"train": rows.take(split.train), "test": rows.take(split.test)}

    train, start = parts["train"], time.perf_counter()
    say(f"Fitting {len(train.y):,} rows on {device.device_kind}", to_stderr=True)
    outcome = fit_model(train, config.model, config.solver, config.seed, device=device, **options)
    outcome = record_file_details(outcome, dataset) if dataset else outcome
    say(f"Fitted in {time.perf_counter() - start:.2f} s", to_stderr=True)

    measures = {name: _score_rows(outcome.fit, each, notes) for name, each in parts.items()}
    notes += report.notes_on(outcome)
    scores = [
        f"{name.title()}: "
        + ", ".join(f"{key} {value:.6g}" for key, value in found.items() if value is not None)
        for name, found in measures.items()
    ]
    summary = "\n".join([report.as_report(outcome, lambda: [train], train.y.name), *notes, *scores])
    record = {
        **report.as_json(outcome, lambda: [train]),
        **measures,
        "seed": config.seed,
        "device": device.device_kind,
        "versions": {each.__name__: each.__version__ for each in (jaxreg, jax, np)},
    }
    folder.mkdir(parents=True, exist_ok=True)
    outcome.fit.save(folder / "model.json")
    for name, content in {
        "metrics.json": json.dumps(record, indent=2).encode() + b"\n",
        "summary.txt": summary.encode() + b"\n",
        "config.toml": settings,
    }.items():
        with replacing(folder / name) as file:
            file.write(content)
    figure.draw(outcome, train, folder / "plots.png")
    say(summary)
    say(f"Wrote {folder}", to_stderr=True)


def _load_rows(
    config: ExperimentConfig, home: Path, folder: Path
) -> tuple[FrameBatch, TrainingTable | None]:
    data = config.data
    if data.simulate:
        return _simulate(data.simulate, config.model.loss, config.seed), None
    names = [data.path] if isinstance(data.path, str) else data.path or []
    patterns = [
        str(Path(home if glob.escape(name) == name else glob.escape(str(home)), name))
        for name in names
    ]
    dataset = TrainingTable(patterns, data, config.model.loss)
    if folder.exists():
        require_writable([folder / name for name in _OUTPUTS], dataset.table.paths)
    return read_all_rows(dataset), dataset


def _simulate(plan: SimulationConfig, loss: str, seed: int) -> FrameBatch:
    """Gaussian columns, and a target that is drawn from the loss's own kind of model."""
    rng, n, d = np.random.default_rng(seed), plan.rows, plan.columns
    columns = rng.standard_normal((d, n))
    columns *= (1 - plan.correlation) ** 0.5
    columns += plan.correlation**0.5 * rng.standard_normal(n)
    nonzero = d if plan.nonzero is None else plan.nonzero
    w = rng.standard_normal((3 if loss == "softmax" else 1, nonzero)) / max(nonzero, 1) ** 0.5
    linear = w @ columns[:nonzero]
    match loss:
        case "softmax":
            y = (linear + rng.gumbel(size=linear.shape)).argmax(axis=0)
        case "logistic":
            y = rng.binomial(1, expit(linear[0]))
        case "poisson":
            y = rng.poisson(np.exp(linear[0] / 2))
        case _:
            y = 1 + linear[0] + plan.noise * rng.standard_normal(n)
    return FrameBatch(
        pl.DataFrame({f"x{at}": each for at, each in enumerate(columns)}), pl.Series("y", y)
    )


def _score_rows(fit: Any, rows: FrameBatch, notes: list[str]) -> dict[str, Any]:
    for each in fit._schema.encoding.inputs if fit._schema.encoding else ():
        if each.levels:
            cells = rows.X[each.name].alias("cells")
            levels = pl.Series(each.levels, dtype=cells.dtype, strict=False)
            if (is_new := ~cells.is_in(levels.implode(), nulls_equal=True)).any():
                notes.append(
                    f"{is_new.sum():,} rows are not scored: the fit never saw their {each.name!r}."
                )
                rows = rows.take((~is_new).arg_true())
    if not len(rows.y):
        return {"rows": 0}
    predicted, found = fit.predict(rows.X, rows.offset), {}
    kinds = (
        [metrics.rmse, metrics.mae, metrics.r_squared]
        if fit.classes is None
        else [metrics.accuracy]
    )
    for kind in kinds:
        found[kind.__name__] = kind(rows.y, predicted, rows.weights)
    if fit.classes is not None and np.isin(rows.y, fit.classes).all():
        chances = fit.predict_proba(rows.X, rows.offset)
        found["log_loss"] = metrics.log_loss(rows.y, chances, rows.weights, fit.classes)
    return {"rows": len(predicted)} | {
        name: report.finite_or_none(value) for name, value in found.items()
    }
