"""The README's chart, from the results of run.py: python bench/chart.py [RESULTS] [PICTURE]"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
CONFIGS = "real_columns", "least_squares", "inference", "paths", "losses", "tuning", "tables"
NO_PEERS = {"NumPy normal equations", "Polars' read_csv alone"}  # no checks, and no fit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=ROOT / "bench/results")
    parser.add_argument("picture", type=Path, nargs="?", default=ROOT / "docs/speed.png")
    arguments, bars = parser.parse_args(), {}
    for name in CONFIGS:
        for result in json.loads((arguments.results / f"{name}.json").read_text())["results"]:
            left_out = {result["subject"], *NO_PEERS}
            peers = [r for r in result["contenders"] if "ratio" in r and r["name"] not in left_out]
            if peers and result["job"] != "frames":
                title = f"{result['job']}, {result['rows']:,}×{result['columns']:,}"
                bars[title] = min((row["ratio"], row["name"]) for row in peers)

    figure = Figure((8, 0.7 + 0.27 * len(bars)), layout="constrained")
    axes, ratios = figure.subplots(), [ratio for ratio, _ in bars.values()]
    colours = ["C0" if ratio >= 1 else "C3" for ratio in ratios]
    axes.barh(list(bars), [ratio - 1 for ratio in ratios], left=1, color=colours)
    for place, (ratio, peer) in enumerate(bars.values()):
        axes.text(
            1.05 * max(ratio, 1), place, f"{ratio:.2g}× {peer}", va="center", fontsize="small"
        )
    axes.set(xscale="log", xlim=(0.25, 500), xlabel="the fastest peer's time ÷ jaxreg's")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50], ["0.5", "1", "2", "5", "10", "20", "50"])
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(arguments.picture, dpi=100)


if __name__ == "__main__":
    main()
