"""Cold builds of the 96 GEMMs as bars."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from benchmarks.compare import OURS, Row

TITLES = {
    OURS: "kernelkiln",
    "ninja": "Ninja, one instance a file",
    "rule": "min(cores / 2, free GiB / 20)",
    "unity8": "Ninja, unity batches of 8",
    "unity16": "Ninja, unity batches of 16",
}


def plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    shown = [row for row in rows if row.workload == "gemm96" and row.scenario in ("cold", "tight")]
    panels = sorted(
        {(row.cores, row.scenario) for row in shown if row.contender == OURS}, key=lambda key: (-key[0], key[1])
    )
    groups = [
        sorted((row for row in shown if (row.cores, row.scenario) == key), key=lambda row: -row.seconds)
        for key in panels
    ]
    figure = Figure(figsize=(8, 0.6 * len(panels) + 0.28 * len(shown)), layout="constrained")
    charts = figure.subplots(len(panels), squeeze=False, height_ratios=list(map(len, groups)))[:, 0]
    for chart, (cores, scenario), group in zip(charts, panels, groups, strict=True):
        ours = next(row.seconds for row in group if row.contender == OURS)
        colours = ["#3b6fb6" if row.contender == OURS else "#aab2bd" for row in group]
        bars = chart.barh([TITLES[row.contender] for row in group], [row.seconds for row in group], color=colours)
        labels = [
            f"{row.seconds:.0f} s"
            + f", {row.seconds / ours:.1f}x" * (row.contender != OURS)
            + " (sampled)" * (row.timed < row.instances)
            for row in group
        ]
        chart.bar_label(bars, labels, padding=4)
        chart.set_title(
            f"96 CUTLASS GEMMs, cold, {cores} cores" + ", tight memory" * (scenario == "tight"), loc="left", fontsize=11
        )
        chart.set_xlim(0, group[0].seconds * 1.4)
        chart.set_xticks([])
        chart.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
