"""Run benchmarks: python bench/run.py [CONFIG ...]. By default, all the CPU's speed targets."""

import argparse
import math
import os
import time
from pathlib import Path

_CONFIGS = Path(__file__).parent.parent / "configs/bench"
TARGETS = sorted(
    each for each in _CONFIGS.glob("*.toml") if each.stem not in ("gpu", "ladder", "quick")
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, nargs="*", default=TARGETS)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()

    for config in arguments.configs:
        benchmark(config, arguments.out)


def unpin_blas() -> None:
    """These pin OpenBLAS to old kernels, which would slow the peers. It reads them on import."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)


def benchmark(path: Path, out: Path, deadline: float = math.inf) -> None:
    unpin_blas()
    import harness
    import report
    from config import load_config
    from real_tables import Unavailable

    try:
        config, cases = load_config(path)
        results = []
        for case in cases:
            if time.monotonic() > deadline:
                print(f"Out of time, so not run: {case.job}, {case.rows:,}×{case.columns:,}")
                continue
            try:
                results.append(harness.run_case(case))
            except Unavailable as why:
                print(f"Not run: {case.job} on {case.data_kind}, since {why}")
                continue
            report.print_case(results[-1])
    except harness.BenchError as error:
        raise SystemExit(f"Error: {error}") from None

    out.mkdir(parents=True, exist_ok=True)
    data, plot = (out / (path.stem + end) for end in (".json", ".png"))
    report.write_json(data, config, results)
    report.draw(plot, results)
    print(f"Wrote {data} and {plot}")


if __name__ == "__main__":
    main()
