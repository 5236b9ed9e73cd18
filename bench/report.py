"""A benchmark's three outputs: the table, the JSON record and the plot."""

import json
import os
import platform
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import jax
import threadpoolctl
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table

import jaxreg

PACKAGES = {
    "jax",
    "jaxlib",
    "numpy",
    "scipy",
    "optax",
    "scikit-learn",
    "scikit-learn-intelex",
    "torch",
    "glum",
    "skglm",
    "statsmodels",
    "pandas",
    "polars",
}


def print_case(result: dict) -> None:
    title = f"{result['job']}, {_shape(result)}"
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD)
    table.add_column("contender")
    for heading in ("warm ms", "first ms", "compile ms", "error", f"÷ {result['subject']}"):
        table.add_column(heading, justify="right")
    table.add_column("")
    for row in result["contenders"]:
        notes, cells = [row["note"]], [""] * 5
        if "warm_ms" in row:
            times = [_figure(row[key]) for key in ("warm_ms", "first_ms", "compile_ms")]
            cells = [*times, f"{row['error']:.0e}", f"{_figure(row['ratio'])}×"]
        if "must" in row:
            notes.append(
                f"must {row['must']:,}×: {'met' if row['ratio'] >= row['must'] else 'NOT MET'}"
            )
        if "memory_share" in row and result["rows"] * result["columns"] >= 10**6:
            notes.append(f"extra memory {row['memory_share']:.1%} of X")
        table.add_row(row["name"], *cells, "; ".join(filter(None, notes)))
    Console(width=150, markup=False).print(table)


def write_json(path: Path, config: dict, results: list[dict]) -> None:
    installed = {each.name.lower().replace("_", "-"): each for each in metadata.distributions()}
    blas = [
        {
            key: library.get(key)
            for key in ("internal_api", "version", "architecture", "num_threads")
        }
        for library in threadpoolctl.threadpool_info()
    ]
    record = {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version(), "jaxreg": jaxreg.__version__}
        | {name: installed[name].version for name in sorted(PACKAGES & set(installed))},
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "processor": _processor(),
            "cores": os.cpu_count(),
            "jax_devices": [device.device_kind for device in jax.devices()],
            "thread_pools": blas,
        },
        "config": config,
        "results": results,
    }
    path.write_text(json.dumps(record, indent=2), encoding="utf-8")


def draw(path: Path, results: list[dict]) -> None:
    """A panel for each job: warm times as dots, first calls as rings."""
    jobs = list(dict.fromkeys(result["job"] for result in results))
    names = list(dict.fromkeys(row["name"] for each in results for row in each["contenders"]))
    panels = [[result for result in results if result["job"] == job] for job in jobs]
    heights = [len(panel) + 0.5 for panel in panels]
    figure = Figure(figsize=(8.5, 1 + 0.45 * sum(heights) + 0.5 * len(jobs)), layout="constrained")
    grid = figure.subplots(len(jobs), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    handles = {}
    for axes, job, panel in zip(grid, jobs, panels, strict=True):
        for line, result in enumerate(panel):
            for row in (row for row in result["contenders"] if "warm_ms" in row):
                index = names.index(row["name"])
                height, colour = line + 0.6 * ((index + 0.5) / len(names) - 0.5), f"C{index}"
                (handles[row["name"]],) = axes.plot(row["warm_ms"], height, "o", color=colour)
                if row["compile_ms"]:
                    axes.plot(row["first_ms"], height, "o", color=colour, fillstyle="none")
        axes.set_yticks(range(len(panel)), [_shape(result) for result in panel])
        axes.set(xscale="log", ylim=(len(panel) - 0.5, -0.5))
        axes.set_title(job, loc="left")
        axes.grid(axis="x", alpha=0.3)
        axes.hlines(
            [line + 0.5 for line in range(len(panel))],
            0,
            1,
            "0.9",
            transform=axes.get_yaxis_transform(),
        )
    grid[-1].set_xlabel("milliseconds (dot: warm median; ring: first call, where it compiles)")
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def _shape(result: dict) -> str:
    return f"{result['rows']:,}×{result['columns']:,}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return models[0] if models else platform.processor()
