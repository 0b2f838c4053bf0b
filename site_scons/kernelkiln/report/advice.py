"""The changes that would save most, in the words of the entry point that the build came through."""

from collections.abc import Sequence

from kernelkiln.report.analysis import Analysis
from kernelkiln.report.causes import KernelFamilies
from kernelkiln.report.measures import Measures
from kernelkiln.report.remedies import device_code, machine, source, units
from kernelkiln.report.remedies.evidence import Change, Evidence

MOST_CHANGES = 3
LEAST_SAVED_SHARE = 0.05


def advise(measures: Measures, analysis: Analysis, families: KernelFamilies, gpus: Sequence[int]) -> list[Change]:
    """The best few. `gpus` are those of this machine."""
    if not measures.work_seconds:
        return []
    build = Evidence(measures, analysis)
    changes = [
        *device_code.architectures(build, gpus),
        *source.headers(build),
        *source.templates(build),
        *source.instances(build, families),
        *device_code.optimising(build, families),
        *units.long_file(build),
        *units.fusing(build),
        *machine.retries(build),
        *machine.memory(build),
        *machine.cores(build),
    ]
    notable = (change for change in changes if change.saved_seconds >= LEAST_SAVED_SHARE * measures.seconds)
    distinct: dict[str, Change] = {}
    for change in sorted(notable, key=lambda change: -change.saved_seconds * change.weight):
        distinct.setdefault(change.variable or change.remedy, change)
    ranked = list(distinct.values())
    # Deferring only moves the work, so the cause of that work comes first.
    return [*ranked[:1], *device_code.deferring(build), *ranked[1:]][:MOST_CHANGES]
