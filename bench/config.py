"""Reading a benchmark's TOML file into cases."""

import tomllib
from pathlib import Path

import accelerator
import jax
import ladder
import least_squares
import models
import sparse_data
import tables
import tuning
from harness import BenchError, Case

JOBS = {
    "dot": ladder.dot,
    "cost": ladder.cost,
    "gradient": ladder.gradient,
    "train": ladder.train,
    "least squares": least_squares.least_squares,
    "standard errors": least_squares.standard_errors,
    "lasso path": models.lasso_path,
    "ridge loo": tuning.ridge_leave_one_out,
    "lasso folds": tuning.lasso_folds,
    "logistic": models.logistic,
    "poisson": models.poisson,
    "huber": models.huber,
    "median": models.median,
    "flights": sparse_data.flights,
    "factor poisson": sparse_data.factor_poisson,
    "factor gamma": sparse_data.factor_gamma,
    "factor tweedie": sparse_data.factor_tweedie,
    "factor negative binomial": sparse_data.factor_negative_binomial,
    "group lasso path": models.group_lasso_path,
    "text logistic": sparse_data.text_logistic,
    "text ridge": sparse_data.text_ridge,
    "text lasso path": sparse_data.text_lasso_path,
    "text logistic path": sparse_data.text_logistic_path,
    "wide logistic": sparse_data.wide_logistic,
    "wide logistic path": sparse_data.wide_logistic_path,
    "probe": sparse_data.probe,
    "batched": models.batched,
    "frames": tables.frames,
    "csv": tables.csv_file,
    "new process": tables.new_process,
    "device train": accelerator.train,
    "device least squares": accelerator.least_squares,
    "device lasso path": accelerator.lasso_path,
    "device logistic": accelerator.logistic,
}


def load_config(path: Path) -> tuple[dict, list[Case]]:
    """Each [[case]] gives a job and its sizes; top-level keys are defaults for every case."""
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8"))
        defaults = {key: value for key, value in config.items() if key != "case"}
        cases = []
        for entry in config["case"]:
            settings = defaults | entry
            job, sizes = settings.pop("job"), settings.pop("sizes")
            most = settings.pop("rows_without_gpu", None)
            if most and jax.default_backend() == "cpu":
                sizes = [[min(rows, most), *rest] for rows, *rest in sizes]
            if job not in JOBS:
                raise BenchError(f"{path}: unknown job {job!r}; choose from {list(JOBS)}")
            cases += [Case(job, JOBS[job], *size, **settings) for size in sizes]
    except KeyError as error:
        raise BenchError(f"{path}: the key {error} is missing") from error
    except (OSError, TypeError, tomllib.TOMLDecodeError) as error:
        raise BenchError(f"{path}: {error}") from error
    return config, cases
