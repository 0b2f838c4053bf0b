"""A plan in words and as JSON."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernelkiln.base.quantities import count, show_seconds, show_size, some
from kernelkiln.engine.budget import Budget
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.reasons import NEVER_BUILT
from kernelkiln.frontends.manifest.context import Context
from kernelkiln.frontends.manifest.instances import Skip
from kernelkiln.library.selection import LibraryPlanner, Selection
from kernelkiln.model.items import Unit
from kernelkiln.model.plan import Plan, units_of
from kernelkiln.plan.admission import ADMIT_SHARE
from kernelkiln.report.progress import budget_line
from kernelkiln.toolkits.choice import Compilers

MAX_REASONS_SHOWN = 5
WORTHWHILE_GAIN = 0.95


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(len(row[column]) for row in cells) for column in range(len(cells[0]))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _skip(skip: Skip) -> str:
    what = f"{count(len(skip.names), 'instance')} of {skip.family}" if skip.names else skip.family
    return f"skipped {what} on {skip.arch}: {skip.why}"


def _size(units: Iterable[Unit]) -> int:
    return sum(len(unit.members) for unit in units)


def compiler_lines(compilers: Compilers, budget: Budget) -> list[str]:
    toolkit = compilers.toolkit
    return [
        f"targets {' '.join(map(str, compilers.targets))} (from {compilers.targets_origin})",
        f"CUDA {toolkit.nvcc_version} in {toolkit.root} (from {compilers.toolkit_origin}), "
        f"with {compilers.host.banner}",
        budget_line(budget),
    ]


def opening_lines(context: Context, budget: Budget, selection: Selection) -> list[str]:
    settings = context.settings
    lines = [*compiler_lines(context.compilers, budget), *selection.notes, *map(_skip, context.expansion.skipped)]
    if settings.profile == "dev":
        lines.append("profile=dev optimises less, and gives different, slower SASS; do not ship or time it")
    if settings.profile == "debug":
        lines.append(f"profile=debug compiles with -G and -g into {settings.build}; do not ship or time it")
    if settings.shard:
        store = settings.given["remote_cache"][0] if settings.remote_cache else settings.cache
        lines.append(f"shard {settings.shard[0]}/{settings.shard[1]} compiles into {store}, and links nothing")
    return lines


def reasons(plan: Plan) -> dict[str, list[str]]:
    """Why items are compiled, with the items for each reason."""
    found = defaultdict(list)
    for unit in plan.units:
        for member in unit.members:
            found[str(plan.reasons[member.order])].append(member.node)
    return found


def work_lines(plan: Plan, verbose: bool, noun: str = "instance") -> list[str]:
    parts = []
    if kept := sum(not ready.cached for ready in plan.ready):
        parts.append(f"{kept} up to date")
    if cached := sum(ready.cached for ready in plan.ready):
        parts.append(f"{cached} in the cache")
    if not plan.units:
        return [f"{count(len(plan.wanted), noun)}: {', '.join([*parts, 'nothing to compile'])}"]
    time = f"about {show_seconds(plan.forecast.seconds)}"
    if any(unit.members[0].source for unit in plan.guessed):
        time = "time unknown until some are measured"
    elif plan.guessed:
        time += " (a first guess)"
    parts.append(f"{_size(plan.units)} to compile in {count(len(plan.units), 'unit')}, {time}")
    why = [
        f"compiling {some(nodes, len(nodes) if verbose else 2)}: {reason}"
        for reason, nodes in reasons(plan).items()
        if verbose or reason != NEVER_BUILT.cause
    ]
    return [f"{count(len(plan.wanted), noun)}: {', '.join(parts)}", *why[: None if verbose else MAX_REASONS_SHOWN]]


@dataclass(frozen=True)
class MemoryAdvice:
    """`least_bytes` compiles the heaviest instance alone. Memory past `useful_bytes` gains nothing on these cores."""

    least_bytes: int
    useful_bytes: int
    useful_seconds: float


def memory_advice(planner: Planner, plan: Plan) -> MemoryAdvice:
    members = sorted((member for unit in plan.units for member in unit.members), key=lambda member: member.order)
    costs = {planner.pricing.of(item) for item in members or plan.wanted}
    least = max((cost.demand(1).peak_bytes for cost in costs), default=0)
    best = planner.forecast(members, replace(planner.capacity, memory_bytes=2**50))
    return MemoryAdvice(int(least / ADMIT_SHARE), int(max(best.peak_bytes, least) / ADMIT_SHARE), best.seconds)


def plan_text(planning: LibraryPlanner, selection: Selection, plan: Plan) -> str:
    context = planning.context
    wanted = Counter((item.recipe.group, item.recipe.arch) for item in plan.wanted)
    declared = Counter((i.variant.family.name, i.variant.arch) for i in context.expansion.instances)
    units = defaultdict(list)
    for unit in plan.units:
        units[unit.recipe.group, unit.recipe.arch].append(unit)
    rows: list[Sequence[object]] = [
        ("family", "arch", "declared", "wanted", "to compile", "units", "longest", "largest")
    ]
    for key in declared:
        demands = [plan.demands[unit] for unit in units[key]]
        longest = show_seconds(max(demand.seconds for demand in demands)) if demands else "-"
        largest = show_size(max(demand.peak_bytes for demand in demands)) if demands else "-"
        rows.append((*key, declared[key], wanted[key], _size(units[key]), len(demands), longest, largest))
    advice = memory_advice(planning.planner, plan)
    lines = [*opening_lines(context, planning.budget, selection), "", table(rows), ""]
    lines += [
        *work_lines(plan, context.settings.verbose),
        f"least memory that will do: {show_size(advice.least_bytes)}",
    ]
    if advice.useful_seconds < plan.forecast.seconds * WORTHWHILE_GAIN:
        lines.append(f"with {show_size(advice.useful_bytes)} it would take about {show_seconds(advice.useful_seconds)}")
    elif plan.units:
        lines.append(f"predicted peak: {show_size(plan.forecast.peak_bytes)}; more memory would not make it faster")
    return "\n".join(lines)


def plan_json(planning: LibraryPlanner, selection: Selection, plan: Plan) -> dict[str, Any]:
    context, budget, advice = planning.context, planning.budget, memory_advice(planning.planner, plan)

    def entry(unit: Unit) -> dict[str, Any]:
        seconds, peak_bytes, _ = planning.planner.demand(unit)
        place = {"arch": unit.recipe.arch, "family": unit.recipe.group}
        return place | {"members": unit.names, "memory": peak_bytes, "seconds": round(seconds, 2)}

    return {
        "targets": list(map(str, context.targets)),
        "cuda": context.toolkit.nvcc_version,
        "jobs": budget.capacity.cores,
        "budget": budget.memory_bytes,
        "instances": [{"name": i.name, "family": i.recipe.group, "arch": i.recipe.arch} for i in plan.wanted],
        "skipped": [
            {"family": skip.family, "arch": skip.arch, "why": skip.why}
            | ({"instances": skip.names} if skip.names else {})
            for skip in context.expansion.skipped
        ],
        "units": [entry(unit) | {"why": str(plan.reasons[unit.members[0].order])} for unit in plan.units],
        "reused": [
            entry(unit) | {"from": origin}
            for origin, cached in (("build", False), ("cache", True))
            for unit in units_of(ready for ready in plan.ready if ready.cached == cached)
        ],
        "notes": selection.notes,
        "seconds": round(plan.forecast.seconds, 2),
        "peak_memory": plan.forecast.peak_bytes,
        "least_memory": advice.least_bytes,
        "useful_memory": advice.useful_bytes,
    }
