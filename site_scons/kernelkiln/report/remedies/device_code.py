"""Advice to generate less device code: for fewer GPUs, with less optimisation, or on first use."""

from collections.abc import Iterator, Sequence

from kernelkiln.base.quantities import count, show_seconds
from kernelkiln.compilers.nvcc.profiles import FIRST_WITH_FAST_COMPILE
from kernelkiln.model.timing import Timed
from kernelkiln.plan.costs import COSTLY_SECONDS
from kernelkiln.report.analysis import LONGEST_UNIT
from kernelkiln.report.architectures import ForGpus, has_several_architectures, targets_of
from kernelkiln.report.causes import ASSEMBLER, OPTIMISER, KernelFamilies
from kernelkiln.report.in_force import given, has_toolkit, is_narrowed
from kernelkiln.report.measures import total
from kernelkiln.report.remedies.evidence import COSTLY, Change, Evidence
from kernelkiln.state.journal import EntryPoint, JobEntry

# Kernels bound a build if they take this share of its work.
BOUND_SHARE = 0.5
# The shares of their time that `profile=dev` saves in these steps, on ggml's attention kernels.
SAVED_BY_DEV = {OPTIMISER: 0.5, ASSEMBLER: 0.2}
# No flag shortens the start of a program.
START_SECONDS = 0.05


def architectures(build: Evidence, gpus: Sequence[int]) -> Iterator[Change]:
    if not has_several_architectures(build.journal) or is_narrowed(build.journal):
        return
    numbers = {target.number for job in build.journal.jobs for target in targets_of(job)}
    example = 90 if 90 in numbers else max(numbers)
    narrowed = ForGpus(build.measures, gpus or [example])
    took, saved = build.took(narrowed.spare_share * build.measures.work_seconds), build.what_if.saved(narrowed.shorter)
    if gpus:
        finding = f"Compiling for GPUs that this machine does not have took {took}."
        remedy = f"Leave them out with {build.switch('arch', 'native')}."
    else:
        finding = f"Compiling for architectures other than sm_{example} took {took}."
        remedy = f"If you need only one architecture, name it, such as {build.switch('arch', f'sm_{example}')}."
    yield Change("architectures", finding, remedy, saved, weight=1 if gpus else COSTLY, variable="arch")


def _jobs_that_dev_would_shorten(build: Evidence) -> list[JobEntry]:
    """None at all if the files that are already optimised less took most of the time."""
    journal = build.journal
    has_profile = given(journal, "profile") in ("dev", "debug") and journal.entry_point is not EntryPoint.INSIDE
    steps = ((job, step) for job, step in build.measures.steps() if step.load in SAVED_BY_DEV)
    balance = sum(-step.seconds if job.reduced_optimisation else step.seconds for job, step in steps)
    if has_profile or balance <= 0 or not has_toolkit(journal, FIRST_WITH_FAST_COMPILE):
        return []
    return [job for job in journal.jobs if not job.reduced_optimisation]


def _where_code_generation_went(build: Evidence, families: KernelFamilies, load: str, other: str) -> str:
    measures = build.measures
    most, rest = (measures.by_step.get(each, 0) for each in (load, other))
    finding = f"{load} took {build.took(most)}" + (f", and {other} {show_seconds(rest)}." if rest > most / 5 else ".")
    family, own_seconds = next(iter(families.seconds.items()), ("", 0))
    if own_seconds > (most + rest) / 2:
        finding += f" Most of that probably went into {families.describe([family])}."
    by_job = total((measures.name(job), step.seconds) for job, step in measures.steps() if step.load in SAVED_BY_DEV)
    if build.analysis.limit == LONGEST_UNIT and len(by_job) > 1:
        finding += f" The costliest file is {next(iter(by_job))}."
    return finding


def optimising(build: Evidence, families: KernelFamilies) -> Iterator[Change]:
    load, other = sorted(SAVED_BY_DEV, key=lambda load: -build.measures.by_step.get(load, 0))
    jobs = _jobs_that_dev_would_shorten(build)
    shortened, shares = set(map(id, jobs or build.journal.jobs)), SAVED_BY_DEV if jobs else {load: 0.5, other: 0.5}

    def part(job: JobEntry, step: Timed) -> float:
        return max(step.seconds - START_SECONDS, 0) * shares.get(step.load, 0) * (id(job) in shortened)

    remedy = "Make the kernels smaller, such as by unrolling or inlining less. The estimate is for half the code."
    if jobs:
        is_inside = build.journal.entry_point is EntryPoint.INSIDE
        how = "start the build with `kernelkiln run profile=dev --`" if is_inside else "add profile=dev"
        remedy = f"While you develop, {how}. It optimises less, so the kernels run slower."
        if others := {member for job in build.journal.jobs if job.reduced_optimisation for member in job.members}:
            remedy += f" The estimate leaves out {count(len(others), 'file')} with less optimisation already."
    cause, finding = (
        "ptxas" if load == ASSEMBLER else "optimiser",
        _where_code_generation_went(build, families, load, other),
    )
    yield Change(cause, finding, remedy, build.saved_without(part), weight=COSTLY, variable="profile" * bool(jobs))


def deferring(build: Evidence) -> Iterator[Change]:
    """Only files that `lazy=1` will take for costly count."""
    if build.journal.entry_point is not EntryPoint.RUN or given(build.journal, "lazy"):
        return
    own = {id(job): sum(build.own_seconds(job, step) for step in steps) for job, steps in build.measures.jobs}
    costly = {id(job) for job in build.journal.jobs if own.get(id(job), 0) >= COSTLY_SECONDS * len(job.members)}
    if (seconds := sum(own[job] for job in costly)) >= BOUND_SHARE * build.measures.work_seconds:
        saved = build.saved_without(lambda job, step: build.own_seconds(job, step) * (id(job) in costly))
        finding = f"Compiling kernels took an estimated {build.took(seconds)}."
        remedy = "If you run only some of them, add lazy=1. Each kernel is then compiled when it is first launched."
        yield Change("kernels", finding, remedy, saved, True, variable="lazy")
