"""Advice to give the build more memory or more cores."""

from collections.abc import Iterator

from kernelkiln.base.quantities import count, show_size
from kernelkiln.report.analysis import CORES, MEMORY
from kernelkiln.report.in_force import executor_of, given
from kernelkiln.report.measures import THROWN_AWAY
from kernelkiln.report.remedies.evidence import NEEDS_HARDWARE, Change, Evidence
from kernelkiln.settings import COMMAND_LINE


def retries(build: Evidence) -> Iterator[Change]:
    if build.analysis.retries and (lost := build.measures.by_step.get(THROWN_AWAY, 0)):
        remedy = f"If they ran out of memory, state the real limit with {build.switch('memory', 'SIZE')}."
        if given(build.journal, "memory"):
            remedy = f"If the system killed them, lower the budget of {show_size(build.journal.memory_bytes)}."
        finding = f"Compiles that failed or were stopped, and had to be repeated, took {build.took(lost)}."
        saved = build.saved_without(lambda _, step: step.seconds * (step.load == THROWN_AWAY))
        yield Change("retries", finding, remedy, saved, True, variable="memory")


def memory(build: Evidence) -> Iterator[Change]:
    journal, found = build.journal, build.analysis
    if found.limit == MEMORY:
        wanted = show_size(max(found.peak_bytes / max(found.busy_share, 0.05), journal.memory_bytes * 1.25))
        remedy = f"Free memory, or use a larger machine: about {wanted} would keep the cores busy."
        if given(journal, "memory"):
            remedy = (
                f"If the machine has that much, raise the budget: {build.switch('memory', wanted.replace(' ', ''))}."
            )
        finding = f"Compiles waited for memory, so the cores were only {found.busy_share:.0%} busy."
        saved = build.measures.busy_seconds - build.what_if.least_seconds
        yield Change("memory", finding, remedy, saved, True, variable="memory")


def cores(build: Evidence) -> Iterator[Change]:
    journal, busy, executor = build.journal, f"{build.analysis.busy_share:.0%} busy", executor_of(build.journal)
    if build.analysis.limit != CORES:
        return
    if slots := journal.cores if executor == "slurm" else journal.farm_slots:
        remedy = f"If more remote cores are available, use them with {build.switch('slots', 2 * slots)}."
        saved = build.what_if.saved(cores=journal.all_cores + slots)
        finding = f"The {count(journal.all_cores, 'core')} that the build could use were {busy}."
        yield Change("cores", finding, remedy, saved, weight=NEEDS_HARDWARE, variable="slots")
    elif journal.cores < journal.usable_cores:
        origin = journal.variables.get("jobs", ("", "-j"))[1]
        limit = "jobs=" if origin == COMMAND_LINE else origin
        finding = f"{limit} limited the build to {journal.cores} of {count(journal.usable_cores, 'core')}."
        saved = build.what_if.saved(cores=journal.usable_cores)
        yield Change("jobs", finding, "Remove that limit, or raise it.", saved, variable="jobs")
    else:
        elsewhere = f", or on a build farm or Slurm cluster with {build.switch('executor', '…')}" * (
            executor == "local"
        )
        remedy = f"Build on a larger machine{elsewhere}. The estimate is for twice as many cores."
        saved = build.what_if.saved(cores=2 * journal.cores)
        yield Change("cores", f"The cores were {busy}.", remedy, saved, weight=NEEDS_HARDWARE, variable="executor")
