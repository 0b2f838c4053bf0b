"""Advice to change the source: its includes, its templates and how many kernels it instantiates."""

from collections.abc import Iterator, Mapping

from kernelkiln.base.quantities import count, show_seconds, some
from kernelkiln.model.timing import ALWAYS_INCLUDED, OTHER_HEADERS, Timed, Traced
from kernelkiln.report.causes import KernelFamilies, due_to_headers, traced_share
from kernelkiln.report.in_force import may_add_time_trace
from kernelkiln.report.includes import include_places, show_places
from kernelkiln.report.measures import total
from kernelkiln.report.names import shortened
from kernelkiln.report.remedies.evidence import COSTLY, Change, Evidence
from kernelkiln.state.journal import EntryPoint, JobEntry

MOST_NAMED = 3
# Beside the costliest header or family, those are named that cost this share of it.
NOTABLE_SHARE = 0.25
LEAST_INSTANCES = 8
# A template whose own time is this share of all is named, and not those that instantiate it.
HEAVY_SHARE = 0.4
_ALL_OF_PYTORCH = ("torch/extension.h", "torch/all.h", "torch/torch.h", "torch/python.h", "torch/types.h")


def _notable(seconds: Mapping[str, float]) -> list[str]:
    return [name for name in list(seconds)[:MOST_NAMED] if seconds[name] >= NOTABLE_SHARE * max(seconds.values())]


def headers(build: Evidence) -> Iterator[Change]:
    measures = build.measures
    read = {name: s for name, s in measures.by_header.items() if name not in (ALWAYS_INCLUDED, OTHER_HEADERS)}
    if not (chosen := _notable(read)):
        return
    with_them = (job for job, step in measures.steps() if any(name in chosen for name, _ in step.headers))
    files = count(len({member for job in with_them for member in job.members}), "file")
    part, places = due_to_headers(measures, chosen), include_places(measures)
    share = sum(part(job, step) for job, step in measures.steps()) / measures.work_seconds
    names = [measures.shown_path(name) for name in chosen]
    what = count(len(names), "header") if names[1:] and places.keys() >= set(chosen) else some(names)
    finding = (
        f"Parsing {what} for {files} took {show_seconds(sum(read[name] for name in chosen))}. "
        f"With the steps that follow, that is an estimated {share:.0%} of the compile time."
    )
    where = [
        f"{shown if chosen[1:] else 'It'} is included by {show_places(places[name])}."
        for name, shown in zip(chosen, names, strict=True)
        if name in places
    ]
    remedy = "Remove each #include that is not needed, or include only the parts that are used."
    if chosen[0] in _ALL_OF_PYTORCH:
        remedy = f"In CUDA files, include ATen/core/Tensor.h in place of {chosen[0]}. Move the bindings to a C++ file."
    yield Change("headers", finding, " ".join([*where, remedy]), build.saved_without(part), True)


def _traced_template(build: Evidence, whole: Mapping[str, float], itself: Mapping[str, float]) -> Change:
    heaviest = next(iter(itself))
    is_heavy = itself[heaviest] > HEAVY_SHARE * sum(itself.values()) and heaviest in whole
    name = heaviest if is_heavy else next(iter(whole))
    shares = {id(job): traced_share(job, name) for job in build.journal.jobs}
    saved = build.saved_without(lambda job, step: build.of_templates(job, step) * shares[id(job)])
    finding = f"Instantiating {shortened(name)} took {build.took(whole[name])} in cicc alone."
    return Change("templates", finding, "Simplify that template, or instantiate it less often.", saved, True, COSTLY)


def templates(build: Evidence) -> Iterator[Change]:
    measures = build.measures
    whole, itself = measures.traced(Traced.TEMPLATE), measures.traced(Traced.TEMPLATE_ITSELF)
    if whole and itself:
        yield _traced_template(build, whole, itself)
        return
    by_job = total((measures.name(job), build.of_templates(job, step)) for job, step in measures.steps())
    finding = (
        f"Parsing your own code and instantiating templates took an estimated {build.took(sum(by_job.values()))}. "
        f"The costliest file is {next(iter(by_job))}."
    )
    remedy = "Simplify its templates, or instantiate fewer."
    if may_add_time_trace(build.journal):
        remedy = f"Build with {build.switch('time_trace', 1)} to see which template costs most, and simplify it."
    yield Change("templates", finding, remedy, build.saved_without(build.of_templates), True, COSTLY)


def _how_to_build_fewer(build: Evidence) -> str:
    if build.journal.entry_point is not EntryPoint.SCONS:
        return ""
    ways = [f"{name}=" for name in ("usage", "only") if name not in build.journal.variables]
    return f" Choose them with {' or '.join([*ways, 'the `precompile` key of the manifest'])}."


def instances(build: Evidence, families: KernelFamilies) -> Iterator[Change]:
    """Behind a wrapper, several families may be named together."""
    wrapper = families.wrappers.get(costliest := next(iter(families.seconds), ""))
    alike = (name for name in families.seconds if name == costliest or (wrapper and families.wrappers[name] == wrapper))
    chosen = _notable({name: families.seconds[name] for name in alike if len(families.instances[name]) > 1})
    if sum(len(families.instances[name]) for name in chosen) < LEAST_INSTANCES:
        return

    def part(job: JobEntry, step: Timed) -> float:
        return build.own_seconds(job, step) * sum(families.shares[id(job)].get(name, 0) for name in chosen)

    by_step = total((step.load, part(job, step)) for job, step in build.measures.steps())
    finding = (
        f"Compiling {families.describe(chosen)} took an estimated {build.took(sum(by_step.values()))}, "
        f"mostly in {next(iter(by_step))}."
    )
    remedy = f"Build only the instances that you need.{_how_to_build_fewer(build)} The estimate is for half as many."
    saved = build.saved_without(lambda job, step: part(job, step) / 2)
    yield Change("instances", finding, remedy, saved, weight=COSTLY)
