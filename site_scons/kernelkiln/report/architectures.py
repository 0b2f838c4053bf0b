"""The part of a build's work that went into code for other GPUs."""

from collections.abc import Iterator, Mapping, Sequence

from kernelkiln.model.arch import Target, best_for, named
from kernelkiln.model.items import HOST
from kernelkiln.model.task import Load
from kernelkiln.model.timing import Timed
from kernelkiln.report.in_force import is_narrowed
from kernelkiln.report.measures import Measures
from kernelkiln.state.journal import EntryPoint, JobEntry, Journal
from kernelkiln.toolkits.gpus import gpu_numbers_asked_apart

MOST_SHARE = 0.5


def targets_of(job: JobEntry) -> list[Target]:
    return [named(name) for name in job.arch.split("+") if name != HOST]


class ForGpus:
    """Which steps a build would still have if it were only for these GPUs."""

    def __init__(self, measures: Measures, gpus: Sequence[int]) -> None:
        self._measures, self._gpus = measures, gpus
        self._kept = {id(job): self._kept_archs(job) for job in measures.journal.jobs}

    def _needed(self, targets: Sequence[Target]) -> list[Target]:
        cuda = self._measures.journal.cuda
        return list(filter(None, (best_for(gpu, targets, cuda) for gpu in self._gpus))) or list(targets)

    def _kept_archs(self, job: JobEntry) -> set[str]:
        """With "" for the host's steps. A cubin may be made from the pass of an older architecture."""
        journal, targets = self._measures.journal, targets_of(job)
        if journal.entry_point is EntryPoint.SCONS and targets:
            numbers = {target.number for target in self._needed(list(map(named, journal.targets)))}
            targets = [target for target in targets if target.number in numbers]
            if not targets:
                return set()
        passes = [named(s.arch) for s in job.actions if s.arch and s.load == Load.DEVICE_FRONT_END.value]
        kept = {""}
        for target in self._needed(targets):
            older = (each for each in passes if each.number <= target.number)
            kept |= {target.sm, target.sm if named(target.sm) in passes else max(older, default=target).sm}
        return kept if targets else {"", *(step.arch for step in job.actions)}

    def shorter(self, job: JobEntry, step: Timed) -> float:
        return step.seconds if step.arch in self._kept[id(job)] else 0

    @property
    def spare_share(self) -> float:
        spare = sum(step.seconds - self.shorter(job, step) for job, step in self._measures.steps())
        return spare / max(self._measures.work_seconds, 0.001)


def has_several_architectures(journal: Journal) -> bool:
    return len({target.sm for job in journal.jobs for target in targets_of(job)}) > 1


def lacking_gpu_lines(journal: Journal, environ: Mapping[str, str]) -> Iterator[str]:
    """A machine with no GPU builds for others, and gets no line."""
    may_narrow = has_several_architectures(journal) and not is_narrowed(journal)
    if may_narrow and (gpus := gpu_numbers_asked_apart(environ)):  # noqa: SIM102
        if (share := ForGpus(Measures(journal), gpus).spare_share) > MOST_SHARE:
            switch = journal.entry_point.switch("arch", "native")
            yield f"{share:.0%} of the compile time went to GPUs that this machine lacks; {switch} leaves those out"
