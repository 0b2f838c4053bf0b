"""Journals whose times are made up, and the advice that they get."""

from kernelkiln.base.quantities import GIB
from kernelkiln.model.contents import Contents, Kernel
from kernelkiln.model.task import Load
from kernelkiln.model.timing import Timed
from kernelkiln.report import advice
from kernelkiln.report.analysis import analyse
from kernelkiln.report.causes import KernelFamilies
from kernelkiln.report.measures import Measures
from kernelkiln.state.journal import EntryPoint, FileEntry, JobEntry, Journal, Outcome


def journal_of(*files, cores=2, entry_point=EntryPoint.RUN, archs=("sm_90",), not_fused=None):
    """Each file has seconds of `headers`, `templates`, `optimiser` and `ptxas`, and runs its steps one by one."""
    journal, ends = Journal(2, "tree", "13.0.88", list(archs), cores, 100 * GIB, entry_point=entry_point), [0.0] * cores
    for number, file in enumerate(files):
        lane, arch = ends.index(min(ends)), "+".join(archs)
        job = JobEntry(f"f{number}", "src", arch, [f"f{number}"], ends[lane], 1, 1, 0.91, ending="compiled")
        read = (("cuda_runtime.h", 0.2), ("big.h", file.get("headers", 0) / 2))
        parsing = 0.2 + file.get("headers", 0) / 2 + file.get("templates", 0) / 2
        steps = [(Load.HOST_FRONT_END, "", parsing, read)]
        for each in archs:
            steps.append((Load.DEVICE_FRONT_END, each, parsing, read))
            steps.append((Load.OPTIMISER, each, file.get("optimiser", 0.1), ()))
            steps.append((Load.ASSEMBLER, each, file.get("ptxas", 0.1), ()))
        for load, each, seconds, headers in steps:
            job.actions.append(Timed(load.value, 0, ends[lane], ends[lane] + seconds, each, headers))
            ends[lane] = job.ended = ends[lane] + seconds
        kernels = [Kernel(f"k{number}_{n}", archs[0], 32, 0, 0, 100) for n in range(file.get("kernels", 1))]
        entry = FileEntry(f"f{number}.cu", arch, Outcome.COMPILED, job.nodes[0], contents=Contents(kernels))
        entry.not_fused = not_fused
        journal.jobs.append(job)
        journal.files.append(entry)
    return journal


def changes(journal, gpus=()):
    measures = Measures(journal)
    return advice.advise(measures, analyse(measures), KernelFamilies(measures), gpus)
