"""Commands that read the manifests and compile nothing."""

from __future__ import annotations

import json

from kernelkiln.base.errors import KilnError, suggest
from kernelkiln.cli.call import Call
from kernelkiln.engine.budget import find_budget
from kernelkiln.frontends.manifest.context import resolve
from kernelkiln.library.selection import LibraryPlanner, selected_instances
from kernelkiln.release.matrix import cells, for_ci
from kernelkiln.report import reference
from kernelkiln.report.plan import plan_json, plan_text, table
from kernelkiln.schedule.limits import Machine
from kernelkiln.settings import VARIABLES


def plan(call: Call) -> int:
    context = resolve(call.project, call.settings, call.environ, call.console.say)
    planning = LibraryPlanner(context, find_budget(call.settings, call.environ, Machine()))
    selection = selected_instances(context)
    made = planning.plan(selection, fetch=False)
    if call.as_json:
        call.console.data(json.dumps(plan_json(planning, selection, made)))
    else:
        call.console.data(plan_text(planning, selection, made))
    return 0


def matrix(call: Call) -> int:
    found = cells(call.project)
    if not found:
        raise KilnError("the matrix has no cell; add `targets` to [tool.kernelkiln.matrix] in pyproject.toml")
    rows = [(cell.cuda, cell.group, " ".join(cell.arch) or "impossible", "; ".join(cell.why_not)) for cell in found]
    # One line, because a workflow passes it on as one output.
    call.console.data(json.dumps(for_ci(found)) if call.as_json else table([("cuda", "group", "targets", ""), *rows]))
    return 0


def schema(call: Call) -> int:
    name = call.operands[0] if call.operands else "kernel"
    if name not in reference.SCHEMAS:
        raise KilnError(f"there is no schema '{name}'" + suggest(name, reference.SCHEMAS))
    call.console.data(
        reference.reference_page(VARIABLES) if call.as_markdown else json.dumps(reference.schema(name), indent=1)
    )
    return 0
