"""A plan in words and as JSON."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernelkiln.base.quantities import count, show_seconds, show_size, some
from kernelkiln.driver.planning import Plan
from kernelkiln.driver.reuse import NEVER_BUILT
from kernelkiln.execute.pool import ADMIT_SHARE
from kernelkiln.plan.model import Skip, Unit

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


def opening_lines(plan: Plan) -> list[str]:
    context, room = plan.context, plan.planner.room
    settings, toolkit = context.settings, context.toolkit
    lines = [
        f"targets {' '.join(map(str, context.targets))} (from {context.targets_origin})",
        f"CUDA {toolkit.nvcc_version} in {toolkit.root} (from {context.toolkit_origin}), with {context.host.banner}",
        f"budget {show_size(room.memory_bytes)} (from {room.memory_origin}), "
        f"{count(room.capacity.cores, 'job')} at once (from {room.cores_origin})",
        *plan.notes,
        *map(_skip, context.expansion.skipped),
    ]
    if settings.profile == "dev":
        lines.append("profile=dev optimises less, and gives different, slower SASS; do not ship or time it")
    if settings.shard:
        lines.append(f"shard {settings.shard[0]}/{settings.shard[1]} compiles into {settings.cache}, and links nothing")
    return lines


def reasons(plan: Plan) -> dict[str, list[str]]:
    """Why instances are compiled, with the instances for each reason."""
    found = defaultdict(list)
    for unit in plan.units:
        for member in unit.members:
            found[plan.planner.stock.why_not(member)].append(member.node)
    return found


def work_lines(plan: Plan) -> list[str]:
    kept = _size(ready.unit for ready in plan.ready if not ready.cached)
    cached = _size(ready.unit for ready in plan.ready if ready.cached)
    parts = [f"{kept} up to date"] * bool(kept) + [f"{cached} in the cache"] * bool(cached)
    if not plan.units:
        return [f"{count(len(plan.wanted), 'instance')}: {', '.join([*parts, 'nothing to compile'])}"]
    guessed = not all(plan.planner.pricing.of_unit(unit).measured for unit in plan.units)
    time = f"about {show_seconds(plan.forecast.seconds)}" + " (a first guess)" * guessed
    parts.append(f"{_size(plan.units)} to compile in {count(len(plan.units), 'unit')}, {time}")
    verbose = plan.context.settings.verbose
    why = [
        f"compiling {some(nodes, len(nodes) if verbose else 2)}: {reason}"
        for reason, nodes in reasons(plan).items()
        if verbose or reason != NEVER_BUILT
    ]
    return [
        f"{count(len(plan.wanted), 'instance')}: {', '.join(parts)}",
        *why[: None if verbose else MAX_REASONS_SHOWN],
    ]


@dataclass(frozen=True)
class MemoryAdvice:
    """`least_bytes` compiles the heaviest instance alone. Memory past `useful_bytes` gains nothing on these cores."""

    least_bytes: int
    useful_bytes: int
    useful_seconds: float


def memory_advice(plan: Plan) -> MemoryAdvice:
    planner, members = plan.planner, [member for unit in plan.units for member in unit.members]
    costs = {planner.pricing.of(instance) for instance in members or plan.wanted}
    least = max((cost.demand(1).peak_bytes for cost in costs), default=0)
    plenty = replace(planner.room.capacity, memory_bytes=2**50)
    best = planner.forecast(planner.pack(sorted(members, key=lambda member: member.order), plenty), plenty)
    return MemoryAdvice(int(least / ADMIT_SHARE), int(max(best.peak_bytes, least) / ADMIT_SHARE), best.seconds)


def plan_text(plan: Plan) -> str:
    wanted = Counter((i.recipe.family.name, i.recipe.arch) for i in plan.wanted)
    declared = Counter((i.recipe.family.name, i.recipe.arch) for i in plan.context.expansion.instances)
    units = defaultdict(list)
    for unit in plan.units:
        units[unit.recipe.family.name, unit.recipe.arch].append(unit)
    rows: list[Sequence[object]] = [
        ("family", "arch", "declared", "wanted", "to compile", "units", "longest", "largest")
    ]
    for key in declared:
        demands = [plan.demand(unit) for unit in units[key]]
        longest = show_seconds(max(demand.seconds for demand in demands)) if demands else "-"
        largest = show_size(max(demand.peak_bytes for demand in demands)) if demands else "-"
        rows.append((*key, declared[key], wanted[key], _size(units[key]), len(demands), longest, largest))
    advice = memory_advice(plan)
    lines = [*opening_lines(plan), "", table(rows), "", *work_lines(plan)]
    lines.append(f"least memory that will do: {show_size(advice.least_bytes)}")
    if advice.useful_seconds < plan.forecast.seconds * WORTHWHILE_GAIN:
        lines.append(f"with {show_size(advice.useful_bytes)} it would take about {show_seconds(advice.useful_seconds)}")
    elif plan.units:
        lines.append(f"predicted peak: {show_size(plan.forecast.peak_bytes)}; more memory would not make it faster")
    return "\n".join(lines)


def plan_json(plan: Plan) -> dict[str, Any]:
    context, room, advice = plan.context, plan.planner.room, memory_advice(plan)

    def entry(unit: Unit) -> dict[str, Any]:
        seconds, peak_bytes, _ = plan.demand(unit)
        family, arch = unit.recipe.family.name, unit.recipe.arch
        return {
            "arch": arch,
            "family": family,
            "members": unit.names,
            "memory": peak_bytes,
            "seconds": round(seconds, 2),
        }

    return {
        "targets": list(map(str, context.targets)),
        "cuda": context.toolkit.nvcc_version,
        "jobs": room.capacity.cores,
        "budget": room.memory_bytes,
        "instances": [{"name": i.name, "family": i.recipe.family.name, "arch": i.recipe.arch} for i in plan.wanted],
        "skipped": [
            {"family": skip.family, "arch": skip.arch, "why": skip.why}
            | ({"instances": skip.names} if skip.names else {})
            for skip in context.expansion.skipped
        ],
        "units": [entry(unit) | {"why": plan.planner.stock.why_not(unit.members[0])} for unit in plan.units],
        "reused": [entry(ready.unit) | {"from": "cache" if ready.cached else "build"} for ready in plan.ready],
        "notes": plan.notes,
        "seconds": round(plan.forecast.seconds, 2),
        "peak_memory": plan.forecast.peak_bytes,
        "least_memory": advice.least_bytes,
        "useful_memory": advice.useful_bytes,
    }
