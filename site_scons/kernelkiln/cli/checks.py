"""Commands that look into what was built."""

from __future__ import annotations

from dataclasses import asdict, replace

from kernelkiln.base.errors import KilnError
from kernelkiln.base.quantities import count
from kernelkiln.cli.call import Call
from kernelkiln.engine.budget import find_budget
from kernelkiln.frontends.manifest.context import resolve
from kernelkiln.library.selection import LibraryPlanner, selected_instances
from kernelkiln.model.plan import by_unit
from kernelkiln.plan.pack import STABLE_UNIT_INSTANCES
from kernelkiln.release.display import MAX_PROBLEMS_SHOWN, audit_text
from kernelkiln.release.inspector import Inspector
from kernelkiln.release.invoke import run_scons
from kernelkiln.release.verify import Verifier
from kernelkiln.schedule.limits import Machine
from kernelkiln.settings import read_settings


def audit(call: Call) -> int:
    inspector = Inspector(call.settings, call.environ, call.console.say)
    paths = [call.cwd / operand for operand in call.operands] or [call.settings.build]
    audits = [inspector.audit(path, call.table.release) for path in paths]
    passed = not any(result.problems for result in audits)
    call.show({"passed": passed, "audits": list(map(asdict, audits))}, "\n\n".join(map(audit_text, audits)))
    return int(not passed)


def verify(call: Call) -> int:
    settings = call.settings
    # Under `auto`, a small project on many cores would fuse nothing, and so show nothing.
    is_fixed = isinstance(settings.fuse, int) or settings.stable
    fuse = str(settings.fuse if is_fixed else STABLE_UNIT_INSTANCES)
    variables = {**call.variables, "fuse": fuse, "build": str(settings.build / "verify")}
    root = call.root or call.project.root
    run_scons(root, variables, aside=True)
    settings = read_settings(variables, call.environ, call.table, root)
    context = resolve(call.project, settings, call.environ, call.console.say)
    planning = LibraryPlanner(context, find_budget(replace(settings, executor="local"), call.environ, Machine()))
    plan = planning.plan(selected_instances(context))
    if plan.has_work:
        raise KilnError(f"the build in {settings.build} is not current as soon as it ends; run verify again")
    capacity = planning.budget.capacity
    heaviest = max((planning.planner.pricing.of(item).demand(1).peak_bytes for item in plan.wanted), default=1)
    at_once = max(min(capacity.cores, capacity.memory_bytes // heaviest), 1)
    call.console.say(f"compiling {count(len(plan.wanted), 'instance')} with plain nvcc, one at a time")
    tool = Inspector(settings, call.environ, call.console.say).tool
    result = Verifier(context.workspace, tool).compare(plan.ready, at_once)
    units = len(by_unit(plan.ready))
    verdict = count(len(result.differences), "difference") if result.differences else "the same"
    compared = f"{count(result.kernels, 'kernel')}, {count(result.symbols, 'exported symbol')}, host code and data"
    lines = [
        *result.reordered[:MAX_PROBLEMS_SHOWN],
        *result.differences[:MAX_PROBLEMS_SHOWN],
        f"{verdict}: {compared}, in {count(units, 'unit')} against {len(plan.wanted)}",
    ]
    call.show({**asdict(result), "fused_units": units, "unfused_units": len(plan.wanted)}, "\n".join(lines))
    return int(bool(result.differences))
