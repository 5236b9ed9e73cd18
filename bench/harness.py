"""Checking that contenders agree, and then timing them."""

import statistics
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import real_tables

_SHORTEST_SAMPLE = 0.05  # seconds; a faster call is repeated to fill this
_TABLES = {"California housing": real_tables.california, "Caravan": real_tables.caravan}

_compile_seconds: list[float] = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **_: "backend_compile" in event and _compile_seconds.append(seconds)
)


class BenchError(Exception):
    """A bad config, or contenders that disagree."""


@dataclass(frozen=True)
class Contender:
    """One way to do a job. With several `calls`, such as one a memory order, the fastest counts."""

    name: str
    calls: list[Callable[[], Any]]  # none if it cannot run; `note` then says why
    note: str = ""
    data_bytes: int = 0  # if set, peak memory is reported as a share of this
    is_rough: bool = (
        False  # it stops early by design, so its error is shown but not held against it
    )


@dataclass(frozen=True)
class Case:
    job: str
    build: Callable[["Case"], tuple[Any, list[Contender]]]  # the right answer, and the contenders
    # The right answer may also be a function that gives an answer's error.
    rows: int
    columns: int = 1
    steps: int = 1000
    repeats: int = 5
    rest: float = 0.15  # seconds for the last contender's idle threads to stop spinning
    seed: int = 0
    data_kind: str = "centred"  # or "means", "log-normal", or one of the real tables
    tolerance: float = 1e-9
    true_columns: int = 20  # of a path's data, with a weight that is not zero
    problems: int = 1000  # of this size, for batched fits
    words: int = 30  # in each row of text
    classes: int = 20  # of a softmax probe
    loop_limit: int = 20_000_000  # multiplications; Python loops sit out beyond this
    skip: list[str] = field(default_factory=list)
    subject: str = ""  # ratios are to this contender; by default to the last one
    must: dict[str, float] = field(default_factory=dict)  # least ratio for each named peer

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows drawn from a real table, or else `columns_only` and a target with unit noise."""
        if self.data_kind in _TABLES:
            X, y = _TABLES[self.data_kind]()
            drawn = np.random.default_rng(self.seed).integers(len(y), size=self.rows)
            return np.ascontiguousarray(X[drawn]), y[drawn]
        rng, X = self.columns_only()
        return X, X @ rng.standard_normal(self.columns) + 1 + rng.standard_normal(self.rows)

    def columns_only(self) -> tuple[np.random.Generator, np.ndarray]:
        """Gaussian columns with pairwise correlation 0.5, perhaps moved or made log-normal."""
        rng = np.random.default_rng(self.seed)
        X = rng.standard_normal((self.rows, self.columns))
        X += rng.standard_normal((self.rows, 1))
        X *= 0.5**0.5
        if self.data_kind == "means":
            X += rng.uniform(-2, 2, self.columns)
        elif self.data_kind == "log-normal":
            np.exp(X, out=X)
        elif self.data_kind != "centred":
            raise BenchError(f"{self.job} has no data_kind {self.data_kind!r}")
        return rng, X


def run_case(case: Case) -> dict:
    with jax.enable_x64(True):
        right, contenders = case.build(case)
        contenders = [each for each in contenders if each.name not in case.skip]
        ready = [each for each in contenders if each.calls]
        firsts = {each.name: _first_call(each, right, case) for each in ready}
        rows = {name: row for name, (row, _) in firsts.items()}
        calls = {each.name: _fastest(each.calls, firsts[each.name][1], case.rest) for each in ready}
        # Taking turns spreads the machine's slow spells over all contenders alike.
        rounds = [
            {name: _sample(call, case.rest) for name, call in calls.items()}
            for _ in range(case.repeats)
        ]
        for each in ready:
            rows[each.name]["warm_ms"] = statistics.median(r[each.name] for r in rounds) * 1e3
            if each.data_bytes:
                rows[each.name]["memory_share"] = _peak_bytes(calls[each.name]) / each.data_bytes

    subject = case.subject or ready[-1].name
    if unknown := {subject, *case.must} - {each.name for each in contenders}:
        raise BenchError(f"{case.job} has no contender named {sorted(unknown)}")
    for name, row in rows.items():
        row["ratio"] = row["warm_ms"] / rows[subject]["warm_ms"]
        if name in case.must:
            row["must"] = case.must[name]
    steps = dict.fromkeys(["train", "device train"], f", {case.steps:,} steps")
    details = steps | {"batched": f", {case.problems:,} problems"}
    return {
        "job": case.job
        + details.get(case.job, "")
        + f", {case.data_kind}" * (case.data_kind != "centred"),
        "rows": case.rows,
        "columns": case.columns,
        "subject": subject,
        "contenders": [
            {"name": each.name, "note": each.note, **rows.get(each.name, {})} for each in contenders
        ],
    }


def _first_call(contender: Contender, right: Any, case: Case) -> tuple[dict, tuple]:
    """The figures of the table, and the time of each of its calls."""
    jax.clear_caches()
    _compile_seconds.clear()
    seconds, answer = _timed(contender.calls[0])
    compiling = sum(_compile_seconds)
    times, answers = zip((seconds, answer), *map(_timed, contender.calls[1:]), strict=True)
    measure = right if callable(right) else lambda found: _relative_error(found, right)
    error = float(np.max([measure(found) for found in answers]))
    if not error <= (np.inf if contender.is_rough else case.tolerance):
        raise BenchError(
            f"{contender.name} disagrees by {error:.1e} on {case.job}, {case.rows}×{case.columns}"
        )
    return {"first_ms": seconds * 1e3, "compile_ms": compiling * 1e3, "error": error}, times


def _relative_error(answer: Any, right: Any) -> float:
    """The worst normwise error among the parts of a tuple."""
    parts = zip(answer, right, strict=True) if isinstance(right, tuple) else [(answer, right)]
    return np.max([np.linalg.norm(np.subtract(a, b)) / np.linalg.norm(b) for a, b in parts])


def _fastest(calls: list[Callable[[], Any]], times: tuple, rest: float) -> Callable[[], Any]:
    if min(times) > 3:  # too long for warming up to matter
        return calls[times.index(min(times))]
    if len(calls) > 1:
        return min(calls, key=lambda call: min(_sample(call, rest), _sample(call, rest)))
    calls[0]()  # the checks of later contenders cleared its compiled code
    return calls[0]


def _sample(call: Callable[[], Any], rest: float) -> float:
    time.sleep(rest)
    times, end = [], time.perf_counter() + _SHORTEST_SAMPLE
    while not times or time.perf_counter() < end:
        times.append(_timed(call)[0])
    return statistics.median(times)


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    answer = call()
    return time.perf_counter() - start, answer


def _peak_bytes(call: Callable[[], Any]) -> int:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
