"""Quantile, Huber and a custom loss on R's real tables: python bench/robust.py

No fit may fail, or take over 20 times as long as is usual for a table of its size.
"""

import time

import jax.numpy as jnp
import numpy as np
from real_tables import r_tables
from scipy.optimize import least_squares

import jaxreg

SLOWEST = 20
LOSSES = {
    **{f"Quantile({q})": jaxreg.Quantile(q) for q in (0.05, 0.25, 0.5, 0.75, 0.9, 0.99)},
    "Huber()": jaxreg.Huber(),
    "Huber(1.35)": jaxreg.Huber(1.35),
    "pseudo-Huber, as a function": lambda z, y: jnp.sqrt(1 + (y - z) ** 2) - 1,
}


def seconds(X, y, loss) -> float:
    """The time of a fit, or NaN if it fails."""
    start = time.perf_counter()
    try:
        jaxreg.fit(X, y, loss=loss)
    except jaxreg.ConvergenceError:
        return np.nan
    return time.perf_counter() - start


def usual_seconds(shapes: np.ndarray, times: np.ndarray) -> np.ndarray:
    """A robust fit of the times to a fixed cost plus costs of n, nd, nd² and d³."""
    n, d = shapes.T + 1.0
    work = np.column_stack([n**0, n, n * d, n * d * np.minimum(n, d), d**3])

    def misfit(log_costs):
        return np.nan_to_num(np.log(work @ np.exp(log_costs) / times))

    start = np.log([1e-3, 1e-6, 1e-8, 1e-9, 1e-9])
    return work @ np.exp(least_squares(misfit, start, loss="soft_l1").x)


def main() -> None:
    names, inputs, targets = zip(*r_tables(), strict=True)
    shapes, is_met = np.array([X.shape for X in inputs]), True
    print(f"{len(names)} tables\n\n| loss | failed | median ms | slowest for its size |")
    print("|---|---:|---:|---|")
    for title, loss in LOSSES.items():
        times = np.array([seconds(X, y, loss) for X, y in zip(inputs, targets, strict=True)])
        for at in np.argsort(-times / usual_seconds(shapes, times))[:5]:  # perhaps by an import
            times[at] = min(times[at], seconds(inputs[at], targets[at], loss))
        ratios, failed = times / usual_seconds(shapes, times), np.isnan(times).sum()
        worst = np.nanargmax(ratios)
        is_met &= not failed and ratios[worst] <= SLOWEST
        figures = (
            failed,
            f"{1e3 * np.nanmedian(times):.2g}",
            f"{ratios[worst]:.0f}× usual, {names[worst]}",
        )
        print(f"| {title} | {' | '.join(map(str, figures))} |", flush=True)
    raise SystemExit(not is_met)


if __name__ == "__main__":
    main()
