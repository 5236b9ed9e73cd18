"""The time and the peak memory of a streamed fit: python bench/streaming.py [ROWS ...]"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import run

COLUMNS, BATCH = 20, 100_000


def measure(rows: int) -> str:
    import numpy as np

    import jaxreg

    w, making = np.linspace(-1, 1, COLUMNS), [0.0]

    def batches():
        rng = np.random.default_rng(0)
        for start in range(0, rows, BATCH):
            began, count = time.perf_counter(), min(BATCH, rows - start)
            X = rng.standard_normal((count, COLUMNS)) + start / rows  # the mean drifts
            y = np.einsum("ij,j->i", X, w) + 1 + rng.standard_normal(count)
            making[0] += time.perf_counter() - began
            yield X, y

    began = time.perf_counter()
    fit = jaxreg.fit_batches(batches())
    fitting = time.perf_counter() - began - making[0]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in kB
    error = abs(fit.coef - w).max()
    return f"| {rows:,} | {fitting:.2f} | {making[0]:.1f} | {peak:.0f} | {error:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[10**7, 3 * 10**7, 10**8])
    run.unpin_blas()
    print(
        "| rows | fitting, s | making the rows, s | peak MB | largest error |\n" + "|---:" * 5 + "|"
    )
    for rows in parser.parse_args().rows:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # for a peak of its own
            print(fresh.submit(measure, rows).result())


if __name__ == "__main__":
    main()
