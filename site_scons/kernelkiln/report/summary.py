"""A build's report, as text and as JSON."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import msgspec

from kernelkiln.base.quantities import count, show_seconds, show_size
from kernelkiln.base.secrets import HIDDEN
from kernelkiln.model.timing import Traced
from kernelkiln.report.advice import advise
from kernelkiln.report.analysis import analyse
from kernelkiln.report.causes import KernelFamilies
from kernelkiln.report.farm import farm_json, farm_line
from kernelkiln.report.includes import include_places
from kernelkiln.report.instances import instance_rows, sizes_by_kind, sizes_by_template
from kernelkiln.report.kernels import change_lines, changes_json, kernels_json, kernels_of
from kernelkiln.report.measures import Measures, Seconds, total
from kernelkiln.report.names import demangled, shortened
from kernelkiln.report.reasons import reason_lines, reasons_json
from kernelkiln.state.journal import Journal

MOST_SHOWN = 5


def _times(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{shortened(name)} {show_seconds(time)}" for name, time in list(seconds.items())[:MOST_SHOWN])


class Report:
    """One build's. `objects` also has what earlier builds left.

    `gpus` are those of this machine, and paths are shown from `folder`.
    """

    def __init__(self, journal: Journal, gpus: Sequence[int], folder: str = "") -> None:
        self.journal, self.measures = journal, Measures(journal, folder)
        self.analysis = analyse(self.measures)
        self.families, self.includes = KernelFamilies(self.measures), include_places(self.measures)
        self.changes = advise(self.measures, self.analysis, self.families, gpus)
        self.objects = [*journal.files, *journal.earlier]
        self.sizes, self.template_sizes = (
            sizes_by_kind(self.objects),
            sizes_by_template(self.objects, self.families.of_kernel),
        )
        self.outcomes = Counter(file.outcome.value for file in journal.files)
        self.is_traced = any(job.trace for job in journal.jobs)
        self.headers = self.measures.traced(Traced.HEADER) if self.is_traced else self.measures.by_header
        self.templates = self.measures.traced(Traced.TEMPLATE)
        self.optimised, self.assembled = (self._by_kernel(kind) for kind in (Traced.OPTIMISED, Traced.ASSEMBLED))

    def _by_kernel(self, kind: Traced) -> Seconds:
        seconds = self.measures.traced(kind)
        names = demangled(seconds)
        return total((names[name], time) for name, time in seconds.items())

    @property
    def verdict(self) -> str:
        return self.analysis.verdict + " Tracing slowed cicc's front end, so a normal build is faster." * self.is_traced

    @property
    def command(self) -> str:
        return " ".join(word if HIDDEN in word else shlex.quote(word) for word in self.journal.command)

    @property
    def overview(self) -> str:
        journal = self.journal
        files = ", ".join(f"{number} {outcome}" for outcome, number in self.outcomes.items())
        cores = count(journal.cores, "core") + " and a farm" * bool(journal.farm_slots)
        return f"{show_seconds(self.measures.seconds)} on {cores}" + (files and f"; files: {files}")

    def _measured_lines(self) -> Iterator[tuple[str, str]]:
        measures, names = self.measures, {file.node: file.name for file in self.journal.files}
        path = total((part.name or "no compile running", part.ended - part.began) for part in measures.critical_path)
        yield "steps", _times(measures.by_step)
        yield "farm", farm_line(self.journal)
        yield "architectures", _times(measures.by_arch)
        yield (
            "files",
            _times(
                total(
                    (names.get(n, n.rpartition("@")[0]), sum(steps.values())) for n, steps in measures.by_node.items()
                )
            ),
        )
        yield "critical path", _times(path) if measures.jobs else ""
        yield "headers", _times({measures.shown_path(name): time for name, time in self.headers.items()})
        yield "templates", _times(self.templates)
        yield "kernels", _times(total([*self.optimised.items(), *self.assembled.items()]))
        yield "size", ", ".join(f"{kind} {show_size(size)}" for kind, size in list(self.sizes.items())[:MOST_SHOWN])
        spilling = sum(bool(kernel.spill_bytes) for _, kernel in kernels_of(self.objects))
        yield "spills", f"registers are spilled in {count(spilling, 'kernel')}" if spilling else ""

    def lines(self) -> Iterator[str]:
        for number, change in enumerate(self.changes, 1):
            yield f"{number}. {change}"
        yield self.verdict
        yield ""
        what = " ".join(filter(None, [shortened(self.command), self.journal.started and f"at {self.journal.started}"]))
        for topic, text in (("build", what), ("took", self.overview), *self._measured_lines()):
            if text:
                yield f"{topic:15}{text}"
        yield from reason_lines(self.journal.files, verbose=False)
        yield from change_lines(self.journal.changes, verbose=False)

    def json(self) -> dict[str, Any]:
        journal, measures, families = self.journal, self.measures, self.families
        return {
            **asdict(self.analysis),
            "command": journal.command,
            "started": journal.started,
            "advice": list(map(str, self.changes)),
            "changes": [
                {
                    "cause": c.cause,
                    "finding": c.finding,
                    "remedy": c.remedy,
                    "estimated_seconds": round(c.saved_seconds, 2),
                }
                for c in self.changes
            ],
            "steps": measures.by_step,
            "farm": farm_json(journal),
            "architectures": measures.by_arch,
            "critical_path": [part._asdict() for part in measures.critical_path],
            "headers": self.headers,
            "includes": {header: [place._asdict() for place in places] for header, places in self.includes.items()},
            "templates": self.templates,
            "families": [
                {
                    "name": name,
                    "wrapper": families.wrappers[name],
                    "instances": len(families.instances[name]),
                    "estimated_seconds": seconds,
                }
                for name, seconds in families.seconds.items()
            ],
            "optimised": self.optimised,
            "assembled": self.assembled,
            "sizes": self.sizes,
            "template_sizes": [row._asdict() for row in self.template_sizes],
            **reasons_json(journal.files),
            "jobs": msgspec.to_builtins(journal.jobs),
            "instances": list(map(asdict, instance_rows(journal.files, measures))),
            "kernels": kernels_json(self.objects),
            "kernel_changes": changes_json(journal.changes),
        }
