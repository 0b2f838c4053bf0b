"""How much faster each cold build is than Ninja's, as bars."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from benchmarks.compare import OURS, Row

TITLES = {
    "ggml": "ggml",
    "mixed": "ggml beside light files",
    "flash3": "FlashAttention-3",
    "natten": "NATTEN",
    "torch": "PyTorch operators that differ",
    "torch-alike": "PyTorch operators that can be fused",
    "generated": "CUTLASS's generated files",
    "gemm96": "our own CUTLASS GEMMs",
}


def _ratios(rows: Sequence[Row]) -> dict[str, float]:
    """Ninja's wall time over ours for each build of several files, by its label."""
    ours = {row.run: row.seconds for row in rows if row.contender == OURS}
    peers = [row for row in rows if row.contender == "ninja" and row.scenario == "cold" and row.instances > 1]
    return {
        f"{title}: {row.instances} files, {row.cores} cores": row.seconds / ours[row.run]
        for workload, title in TITLES.items()
        for row in peers
        if row.workload == workload and row.run in ours
    }


def plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    ratios = _ratios(rows)
    figure = Figure(figsize=(8, 0.6 + 0.3 * len(ratios)), layout="constrained")
    chart = figure.subplots()
    bars = chart.barh(list(ratios), list(ratios.values()), color="#3b6fb6")
    chart.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios.values()], padding=4)
    chart.axvline(1, color="#555555", linewidth=1, linestyle=":")
    chart.set_xticks([1], ["Ninja"])
    chart.set_title("Speed of a first build", loc="left", fontsize=11)
    chart.invert_yaxis()
    chart.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
