"""Advice to compile files together, or one file in pieces."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kernelkiln.base.quantities import count, show_seconds
from kernelkiln.model.plan import CHANGES_MEANING, FOUND_EARLIER, PREVENTS_FUSING
from kernelkiln.model.timing import Timed
from kernelkiln.report.causes import kernel_shares
from kernelkiln.report.in_force import given
from kernelkiln.report.measures import REFUSED, total
from kernelkiln.report.reasons import causes
from kernelkiln.report.remedies.evidence import COSTLY, Change, Evidence
from kernelkiln.report.what_if import chain_seconds
from kernelkiln.state.journal import JobEntry


def long_file(build: Evidence) -> Iterator[Change]:
    """Only where something kept the file from being compiled in pieces."""
    measures, journal = build.measures, build.journal
    job, steps = max(measures.jobs, key=lambda pair: chain_seconds([(s, s.seconds) for s in pair[1]]))
    shares = kernel_shares(measures, job)
    parts = min(len(shares), journal.cores)
    off = [] if job.why_whole else [name for name in ("fuse", "pieces") if given(journal, name) == 1]
    if len(job.members) > 1 or parts < 2 or not (off or job.why_whole):
        return
    kernels = count(len({kernel.name for kernel in measures.kernels(job)}), "kernel")
    remedy = f"Compile its {kernels} in parallel with {' '.join(build.switch(name, 'auto') for name in off)}."
    if job.why_whole:
        remedy = (
            f"Its kernels could not be compiled in parallel: {job.why_whole}. "
            f"Change that, or divide its {kernels} among {parts} files."
        )
    own = functools.partial(build.own_seconds, job)
    moved_share = 1 - max(1 / parts, *shares.values())
    moved, fixed = sum(map(own, steps)) * moved_share, sum(step.seconds - own(step) for step in steps)
    # Its ptxas may have had threads on idle cores, which the other parts would take.
    threads_seconds = max(job.cpu_seconds - sum(step.seconds for step in steps), 0)
    saved = build.what_if.saved(
        lambda other, step: step.seconds - (own(step) * moved_share if other is job else 0),
        more_seconds=moved + fixed * (parts - 1) + threads_seconds,
    )
    step_name, length = next(iter(total((s.load, s.seconds) for s in steps))), show_seconds(job.ended - job.began)
    finding = f"The build waited for one long file: {measures.name(job)} took {length}, mostly in {step_name}."
    weight = 1 if journal.jobs[1:] else COSTLY
    yield Change("long file", finding, remedy, saved, weight=weight, variable=off[0] if off else "")


def _saved_by_fusing(build: Evidence, names: Sequence[str]) -> float:
    """Files that read the same headers would read them once for each core."""
    alike, wanted = defaultdict(list), set(names)
    for job, steps in build.measures.jobs:
        if len(job.members) == 1 and build.measures.names(job)[0] in wanted:
            heaviest_header = next(iter(total(pair for step in steps for pair in step.headers)), "")
            alike[job.family, job.arch, heaviest_header].append(job)
    spared = {id(job) for jobs in alike.values() for job in jobs[build.journal.cores :]}

    def part(job: JobEntry, step: Timed) -> float:
        if step.load == REFUSED:
            return step.seconds
        return build.of_headers(job, step) if id(job) in spared else 0

    return build.saved_without(part)


def fusing(build: Evidence) -> Iterator[Change]:
    for cause in causes(build.journal.files, "not_fused"):
        if is_off := cause.cause == "fuse=off":
            remedy = f"With {build.switch('fuse', 'auto')}, they are compiled together and parse the headers once."
        elif cause.cause.endswith((CHANGES_MEANING, FOUND_EARLIER, PREVENTS_FUSING)):
            remedy = "Remove that cause, so that they are compiled together and parse the headers once."
        else:
            continue
        finding = f"{count(len(cause.files), 'file')} parsed their headers separately, and were not fused: {cause}."
        yield Change("not fused", finding, remedy, _saved_by_fusing(build, cause.files), True, variable="fuse" * is_off)
