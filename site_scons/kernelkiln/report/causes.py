"""Which part of each step is due to headers, to templates, and to one kernel family. These parts are estimates."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from kernelkiln.model.task import Load
from kernelkiln.model.timing import Timed, Traced
from kernelkiln.report.families import Family, families_of
from kernelkiln.report.measures import Measures, Seconds, total
from kernelkiln.report.what_if import PARSING
from kernelkiln.state.journal import JobEntry

# After the end of its input, a front end instantiates what the headers have left: this much again of their time.
AFTERMATH_SHARE = 0.4
OPTIMISER, ASSEMBLER = Load.OPTIMISER.value, Load.ASSEMBLER.value
_HOST_COMPILES = (Load.HOST_COMPILER.value, Load.PRECOMPILER.value)
Part = Callable[[JobEntry, Timed], float]
"""The seconds of a step that are due to something."""


def _read_seconds(step: Timed, headers: Collection[str] | None = None) -> float:
    return sum(seconds for header, seconds in step.headers if headers is None or header in headers)


def _spread(measures: Measures, of_front_end: Callable[[Timed], float], loads: Collection[str]) -> Part:
    """Steps with these `loads` have the share that their job's host front end has."""
    shares = {}
    for job, steps in measures.jobs:
        host = [step for step in steps if step.load in PARSING and not step.arch]
        if any(step.headers for step in steps):
            shares[id(job)] = sum(map(of_front_end, host)) / max(sum(step.seconds for step in host), 0.001)

    def part(job: JobEntry, step: Timed) -> float:
        if id(job) not in shares:
            return 0
        return of_front_end(step) if step.load in PARSING else step.seconds * shares[id(job)] * (step.load in loads)

    return part


def due_to_headers(measures: Measures, headers: Collection[str] | None = None) -> Part:
    """To these, or to all."""

    def of_front_end(step: Timed) -> float:
        all_seconds = _read_seconds(step)
        with_aftermath = min(all_seconds * (1 + AFTERMATH_SHARE), step.seconds)
        return with_aftermath * _read_seconds(step, headers) / max(all_seconds, 0.001)

    return _spread(measures, of_front_end, [*_HOST_COMPILES, Load.PREPROCESSOR.value])


def due_to_templates(measures: Measures) -> Part:
    """And to the files' own code. What a forked member's front ends do is mostly left from its headers."""
    part = _spread(measures, lambda s: max(s.seconds - _read_seconds(s) * (1 + AFTERMATH_SHARE), 0), _HOST_COMPILES)
    return lambda job, step: 0 if job.is_forked else part(job, step)


def traced_share(job: JobEntry, template: str) -> float:
    """Of the time in which cicc instantiated templates."""
    all_seconds = sum(job.trace.get(Traced.TEMPLATE_ITSELF.value, {}).values())
    return min(job.trace.get(Traced.TEMPLATE.value, {}).get(template, 0) / max(all_seconds, 0.001), 1)


def kernel_shares(measures: Measures, job: JobEntry) -> Seconds:
    """Of its optimiser and ptxas, by mangled name: as traced, or else by the size of their code."""
    traced = [pair for kind in (Traced.OPTIMISED, Traced.ASSEMBLED) for pair in job.trace.get(kind.value, {}).items()]
    weights = total(traced or ((kernel.name, kernel.code_bytes) for kernel in measures.kernels(job)))
    whole = sum(weights.values()) or 1
    return {name: weight / whole for name, weight in weights.items()}


class KernelFamilies:
    """The kernels that were compiled, by their family's name. `seconds` are those of the optimiser and of ptxas."""

    def __init__(self, measures: Measures) -> None:
        self.instances: dict[str, set[str]] = defaultdict(set)
        self.shares: dict[int, Seconds] = {}
        by_kernel = {id(job): kernel_shares(measures, job) for job, _ in measures.jobs}
        objects = [*measures.journal.files, *measures.journal.earlier]
        built = {kernel.name for file in objects for kernel in file.contents.kernels}
        self.of_kernel = of_kernel = families_of(sorted(built.union(*by_kernel.values())))
        self.wrappers = {family.name: family.wrapper for family in of_kernel.values()}
        parts = []
        for job, steps in measures.jobs:
            for kernel in measures.kernels(job):
                self.instances[of_kernel[kernel.name].name].add(kernel.name)
            self.shares[id(job)] = total((of_kernel[name].name, share) for name, share in by_kernel[id(job)].items())
            own_seconds = sum(step.seconds for step in steps if step.load in (OPTIMISER, ASSEMBLER))
            parts += [(family, share * own_seconds) for family, share in self.shares[id(job)].items()]
        self.seconds = total(parts)

    def describe(self, names: Sequence[str]) -> str:
        """For a sentence. The families have one wrapper, or none."""
        counted = (f"the {n} instances of {name}" if (n := len(self.instances[name])) > 1 else name for name in names)
        return str(Family(" and ".join(counted), self.wrappers[names[0]]))
