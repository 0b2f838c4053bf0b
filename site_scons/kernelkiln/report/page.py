"""The report as one HTML page that loads nothing."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources

import jinja2

from kernelkiln.base.quantities import count, show_seconds, show_size, some
from kernelkiln.report.analysis import Analysis, lanes
from kernelkiln.report.instances import InstanceRow
from kernelkiln.store.journal import Journal
from kernelkiln.tuning.results import Results
from kernelkiln.tuning.shapes import show

WIDTH = 1000
LEFT_MARGIN = 70
MEMORY_HEIGHT = 150
COLOURS = ("#3b6fb6", "#2a8a68", "#a86a12", "#7d5ab5", "#19829b", "#77752a", "#a8548a", "#5f6b7a")


def render_page(
    journal: Journal, analysis: Analysis, rows: Sequence[InstanceRow], tuning: Sequence[Results] = ()
) -> str:
    placed = lanes(journal.jobs)
    lane_count = 1 + max(lane for lane, _ in placed)
    top_bytes = 1.1 * max(journal.memory_bytes, analysis.peak_bytes, 1)
    families = dict.fromkeys(job.family for job in journal.jobs)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "size": show_size,
        "seconds": show_seconds,
        "count": count,
        "some": some,
        "shape": show,
        "x": lambda time: round(LEFT_MARGIN + time / max(analysis.seconds, 0.01) * (WIDTH - LEFT_MARGIN - 30), 1),
        "y": lambda size: round(MEMORY_HEIGHT * (1 - min(size / top_bytes, 1)), 1),
    }
    template = environment.from_string(resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8"))
    return template.render(
        journal=journal,
        analysis=analysis,
        rows=rows,
        tuning=tuning,
        placed=placed,
        lane_count=lane_count,
        lane_height=max(min(480 // lane_count, 26), 3),
        colours={family: COLOURS[index % len(COLOURS)] for index, family in enumerate(families)},
        width=WIDTH,
        memory_height=MEMORY_HEIGHT,
    )
