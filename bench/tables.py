"""Results as Markdown. A result is a row of the JSON file."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

Result = dict[str, Any]


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def ratio(result: Result) -> float | None:
    ours, peer = (result.get(side, {}).get("microseconds") for side in ("ours", "peer"))
    return peer / ours if ours and peer else None


def time_text(timing: dict[str, Any], notes: bool = True) -> str:
    if "microseconds" not in timing:
        return str(timing.get("error", ""))[:200]
    micro = timing["microseconds"]
    spread = (timing["slowest"] - timing["fastest"]) / micro
    text = f"{micro / 1000:.1f} ms" if micro >= 10_000 else f"{micro:.{int(micro < 100)}f} us"
    if notes and spread > 0.05:
        text += f" (spread {spread:.0%})"
    if notes and not timing["finite"]:
        text += " (diverged)"
    return text


def summary(results: Sequence[Result]) -> str:
    rows, groups = [], dict[str, list[float | None]]()
    for result in results:
        speedup, target = ratio(result), result["target"]
        verdict = f"{target:g}" + (", missed" if speedup and speedup < target else "") if target else ""
        times = [time_text(result.get(side, {})) for side in ("ours", "peer")]
        sizes = [result.get(side, {}).get("gpu_bytes") for side in ("ours", "peer")]
        memory = [megabytes(size) if size else "" for size in sizes]
        rows.append([result["title"], *times, f"{speedup:.2f}" if speedup else "", verdict, *memory])
        groups.setdefault(result["group"], []).append(speedup)
    for group, speedups in groups.items():
        known = [speedup for speedup in speedups if speedup]
        if group and len(known) > 1:
            title = f"Geometric mean of {len(known)} {group}"
            rows.append([title, "", "", f"{statistics.geometric_mean(known):.2f}", "", "", ""])
    header = ["Step", "Ours", "Peer", "Ratio", "Target"]
    if any("gpu_bytes" in result.get(side, {}) for result in results for side in ("ours", "peer")):
        header += ["Our memory", "The peer's memory"]
    return markdown(header, (row[: len(header)] for row in rows))
