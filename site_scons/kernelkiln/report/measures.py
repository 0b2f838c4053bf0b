"""A journal's measured times, added up by step, file, architecture, header, template and kernel."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from kernelkiln.base.quantities import some
from kernelkiln.model.contents import Kernel
from kernelkiln.model.items import HOST
from kernelkiln.model.outcome import Ending
from kernelkiln.model.task import Load
from kernelkiln.model.timing import Timed, Traced
from kernelkiln.state.journal import JobEntry, Journal

OWN_WORK, REFUSED, THROWN_AWAY = "fatbin and kernelkiln", "failed attempts to fuse", "failed or stopped compiles"
TRACING = "writing the time trace"
# A step that ends this much after another begins is still taken to have come before it.
SLACK_SECONDS = 0.02
Seconds = dict[str, float]


def total(pairs: Iterable[tuple[str, float]]) -> Seconds:
    """The largest first."""
    sums: Seconds = defaultdict(float)
    for name, seconds in pairs:
        sums[name] += seconds
    return {name: round(seconds, 3) for name, seconds in sorted(sums.items(), key=lambda pair: -pair[1])}


def has_compiled(job: JobEntry) -> bool:
    return job.ending == Ending.COMPILED.value


def _without_tracing(steps: list[Timed], optimiser_seconds: Seconds) -> list[Timed]:
    """cicc ends by writing its trace, which can take longer than its optimiser."""
    optimisers = [step for step in steps if step.load == Load.OPTIMISER.value]
    share = min(sum(optimiser_seconds.values()) / max(sum(step.seconds for step in optimisers), 0.001), 1)
    parts = [step for step in steps if step not in optimisers]
    for step in optimisers:
        end = step.began + step.seconds * share
        parts += [step._replace(ended=end), step._replace(load=TRACING, began=end)]
    return parts


def steps_of(job: JobEntry) -> list[Timed]:
    """A compile that no worker saw into is one step."""
    if not has_compiled(job):
        return [
            Timed(REFUSED if job.ending == Ending.FUSION_REFUSED.value else THROWN_AWAY, None, job.began, job.ended)
        ]
    steps = job.actions or [Timed(Load.WHOLE.value, None, job.began, job.ended)]
    steps = _without_tracing(steps, job.trace[Traced.OPTIMISER.value]) if Traced.OPTIMISER.value in job.trace else steps
    return [step._replace(load=OWN_WORK) if step.load == Load.LIGHT.value else step for step in steps]


class Stretch(NamedTuple):
    """A part of the critical path: some steps of one job, or a time in which no compile ran."""

    name: str
    began: float
    ended: float
    steps: Seconds


class Measures:
    """One journal's. `work_seconds` is the sum of all steps, and `busy_seconds` the time in which any job ran.

    Paths are shown from `folder`.
    """

    def __init__(self, journal: Journal, folder: str = "") -> None:
        self.journal, self._folder = journal, folder
        self.jobs = [(job, steps_of(job)) for job in journal.jobs]
        self.work_seconds = sum(step.seconds for _, step in self.steps())
        self.seconds = max([journal.seconds, *(job.ended for job in journal.jobs), 0.001])
        self._files = {file.node: file for file in journal.files}
        self._job_names: dict[int, str] = {}
        self.busy_seconds = reached = 0.0
        for job in sorted(journal.jobs, key=lambda job: job.began):
            self.busy_seconds += max(job.ended - max(job.began, reached), 0)
            reached = max(reached, job.ended)

    def steps(self) -> Iterator[tuple[JobEntry, Timed]]:
        return ((job, step) for job, steps in self.jobs for step in steps)

    def names(self, job: JobEntry) -> list[str]:
        pairs = zip(job.nodes, job.members, strict=True)
        return [self._files[node].name if node in self._files else member for node, member in pairs]

    def name(self, job: JobEntry) -> str:
        """Callers ask for each step, and a unit may have hundreds of members."""
        if id(job) not in self._job_names:
            self._job_names[id(job)] = some(self.names(job), 1)
        return self._job_names[id(job)]

    def shown_path(self, path: str) -> str:
        return path.removeprefix(f"{self._folder}/") if self._folder else path

    def kernels(self, job: JobEntry) -> list[Kernel]:
        return [kernel for node in job.nodes if node in self._files for kernel in self._files[node].contents.kernels]

    @cached_property
    def by_step(self) -> Seconds:
        return total((step.load, step.seconds) for _, step in self.steps())

    @cached_property
    def by_arch(self) -> Seconds:
        """What is not seen into counts for all its architectures together."""
        whole = (Load.WHOLE.value, REFUSED, THROWN_AWAY)
        return total(
            (job.arch if step.load in whole else step.arch or HOST, step.seconds) for job, step in self.steps()
        )

    @cached_property
    def by_node(self) -> dict[str, Seconds]:
        """Each file's steps. What a unit shares is divided equally among its members."""
        parts = defaultdict(list)
        for job, steps in self.jobs:
            nodes = job.nodes
            for load, seconds in total((step.load, step.seconds) for step in steps if step.member is None).items():
                for node in nodes:
                    parts[node].append((load, seconds / len(nodes)))
            for step in steps:
                if step.member is not None:
                    parts[nodes[step.member]].append((step.load, step.seconds))
        return {node: total(pairs) for node, pairs in parts.items()}

    @cached_property
    def by_header(self) -> Seconds:
        """In both front ends, by how far they had read."""
        return total(pair for _, step in self.steps() for pair in step.headers)

    def traced(self, kind: Traced) -> Seconds:
        return total(pair for job in self.journal.jobs for pair in job.trace.get(kind.value, {}).items())

    @cached_property
    def critical_path(self) -> list[Stretch]:
        """Back from the last step to end, always to the one that ended last before it began: in its job, if any did."""
        everything = sorted(self.steps(), key=lambda pair: pair[1].ended)
        ends, own = [step.ended for _, step in everything], {id(job): steps for job, steps in self.jobs}
        path, now = list[Stretch](), self.seconds
        left = len(ends)
        while count := bisect.bisect_right(ends, now + SLACK_SECONDS, hi=left):
            job, last = everything[count - 1]
            chain = [last]
            while earlier := [
                s for s in own[id(job)] if s.ended <= chain[-1].began + SLACK_SECONDS and s.began < chain[-1].began
            ]:
                chain.append(max(earlier, key=lambda step: step.ended))
            path.append(Stretch("", job.ended, now, {}))
            began = min(job.began, chain[-1].began)
            path.append(Stretch(self.name(job), began, min(job.ended, now), total((s.load, s.seconds) for s in chain)))
            now, left = began, count - 1
        path.append(Stretch("", 0, now, {}))
        return [part for part in reversed(path) if part.name or part.ended - part.began > max(self.seconds / 100, 0.3)]
