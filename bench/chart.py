"""Draws the ratios in one or more JSON files of `python -m bench` as a bar chart."""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from .tables import Result, ratio, time_text


def draw(results: list[Result], path: Path) -> None:
    """A later result replaces an earlier one of the same title."""
    rows = {result["title"]: (speedup, result) for result in results if (speedup := ratio(result))}
    speedups = [speedup for speedup, _ in rows.values()]
    labels = [
        f"{speedup:.1f}x   "
        + " against ".join(time_text(result[side], notes=False) for side in ("ours", "peer"))
        for speedup, result in rows.values()
    ]
    figure = Figure(figsize=(8.5, 0.9 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(rows), speedups, color=["#2a78b8" if s >= 1 else "#c8553d" for s in speedups])
    axes.bar_label(bars, labels, padding=4, fontsize=8, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="black", linewidth=0.8, zorder=1)
    axes.set(xlabel="Speed of a step, as a multiple of the best PyTorch", xlim=(0, 1.5 * max(1, *speedups)))
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "bench"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("-o", "--output", required=True, type=Path, help="an .svg or .png file")
    options = parser.parse_args()
    results = [row for path in options.results for row in json.loads(path.read_text(encoding="utf-8"))]
    if not any(map(ratio, results)):
        parser.error("no step in these files was timed on both sides")
    draw(results, options.output)


if __name__ == "__main__":
    main()
