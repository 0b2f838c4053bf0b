"""A failure as a few lines: who, what the tool said, and what to type next."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, replace

from kernelkiln.base.errors import KilnError, ToolFailed, explain
from kernelkiln.base.quantities import count, show_size, some
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.items import Item
from kernelkiln.report.condense import condensed_errors
from kernelkiln.report.diagnoses import Situation, advise
from kernelkiln.schedule.events import Cause, Failed
from kernelkiln.toolkits.toolkit import Toolkit


@dataclass(frozen=True)
class Provenance:
    """An item as its user knows it: what it is, the `manifest` that declares it, and a command that builds it alone."""

    description: str
    manifest: str = ""
    command: str = ""


Describe = Callable[[Item], Provenance]


def situation_of(toolkit: Toolkit) -> Situation:
    return Situation(toolkit.version, toolkit.supported)


def _said(log: str, situation: Situation | None) -> list[str]:
    return [textwrap.indent(condensed_errors(log), "  "), *(advise(log, situation) if situation else ())]


def describe_error(error: KilnError | OSError, situation: Situation | None = None) -> str:
    if isinstance(error, ToolFailed):
        return "\n  ".join([error.headline, *"\n".join(_said(error.log, situation)).splitlines()])
    return explain(error)


def out_of_memory(failure: Failed, first: Provenance) -> str:
    who, way_out = first.description, ", or drop it with [[exclude]]" if first.manifest else ""
    if len(failure.culprits) > 1:
        who, way_out = f"the stable unit {failure.unit}", f", or set a smaller `fuse` in {first.manifest}"
    return (
        f"{who} does not fit into memory for {failure.unit.recipe.arch}, even alone.\n"
        f"  It needs about {show_size(failure.needed_bytes)} or more, "
        f"and ran out at {show_size(failure.available_bytes)}.\n"
        f"  Free memory, raise the container's or job's limit (`kernelkiln doctor` shows them){way_out}."
    )


def describe_failure(failure: Failed, workspace: Workspace, describe: Describe) -> str:
    first, others = describe(failure.culprits[0]), [culprit.name for culprit in failure.culprits[1:]]
    arch = failure.unit.recipe.arch
    if failure.cause is Cause.MEMORY:
        return out_of_memory(failure, first)
    if failure.cause is Cause.DISK:
        advice = "Free some space, or move build=, and run again; finished units are kept."
        return f"the disk is full in {workspace.folders.build}. {advice}"
    if failure.cause is Cause.EXECUTOR:
        return "\n  ".join([f"the compile of {failure.culprits[0].name} could not be run:", *_said(failure.log, None)])
    if failure.shared and others:
        instances = count(len(failure.culprits), "instance")
        lines = [f"code that {instances} of {first.manifest} share does not compile for {arch}:"]
    else:
        verb = "crashes the compiler" if failure.cause is Cause.CRASH else "does not compile"
        lines = [f"{first.description} {verb} for {arch}" + (f"; nor do {some(others)}:" if others else ":")]
    situation = replace(situation_of(workspace.toolkit), manifest=first.manifest) if first.manifest else None
    lines += "\n".join(_said(failure.log, situation)).splitlines()
    if failure.cause is Cause.CRASH:
        lines.append("This is a fault of the compiler, not a lack of memory. Try another toolkit with cuda=.")
    if first.command:
        lines.append(f"Rebuild it alone: {first.command}")
    lines.append(f"Full log: {workspace.argument(workspace.folders.failure_log(failure.unit))}")
    return "\n  ".join(lines)
