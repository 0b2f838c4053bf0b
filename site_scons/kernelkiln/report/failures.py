"""A failure as a few lines: who, what the tool said, and what to type next."""

import shlex
import textwrap
from dataclasses import replace

from kernelkiln.base.errors import KilnError, ToolFailed, explain
from kernelkiln.base.quantities import count, show_size, some
from kernelkiln.driver.context import Context
from kernelkiln.execute.events import Cause, Failed
from kernelkiln.manifest.expressions import as_cxx
from kernelkiln.manifest.variables import COMMAND_LINE
from kernelkiln.plan.model import Instance
from kernelkiln.report.condense import condensed_errors
from kernelkiln.report.diagnoses import Situation, advise

_NOT_FOR_ONE_INSTANCE = ("only", "usage", "shard", "fuse", "jobs")


def situation_of(context: Context) -> Situation:
    return Situation(context.toolkit.version, context.toolkit.supported)


def _said(log: str, situation: Situation | None) -> list[str]:
    return [textwrap.indent(condensed_errors(log), "  "), *(advise(log, situation) if situation else ())]


def describe_error(error: KilnError | OSError, situation: Situation | None = None) -> str:
    if isinstance(error, ToolFailed):
        return "\n  ".join([error.headline, *"\n".join(_said(error.log, situation)).splitlines()])
    return explain(error)


def _who(instance: Instance) -> str:
    family = instance.recipe.family
    values = ", ".join(f"{axis}={as_cxx(v.label)}" for axis, v in zip(family.space.axes, instance.point, strict=False))
    return f"{instance.name} ({instance.source or values or 'no axes'}) of {family.manifest}"


def rebuild_command(context: Context, instance: Instance) -> str:
    given = context.settings.given.items()
    words = [
        f"{name}={text}"
        for name, (text, origin) in given
        if origin == COMMAND_LINE and name not in _NOT_FOR_ONE_INSTANCE
    ]
    return shlex.join(["scons", *words, instance.node if len(context.targets) > 1 else instance.name])


def _out_of_memory(failure: Failed) -> str:
    first = failure.culprits[0]
    who, way_out = _who(first), "drop it with [[exclude]]"
    if len(failure.culprits) > 1:
        who, way_out = f"the stable unit {failure.unit}", f"set a smaller `fuse` in {first.recipe.family.manifest}"
    return (
        f"{who} does not fit into memory for {first.recipe.arch}, even alone.\n"
        f"  It needs about {show_size(failure.needed_bytes)} or more, "
        f"and ran out at {show_size(failure.available_bytes)}.\n"
        f"  Free memory, raise the container's or job's limit (`kernelkiln doctor` shows them), or {way_out}."
    )


def describe_failure(failure: Failed, context: Context) -> str:
    first, others = failure.culprits[0], [culprit.name for culprit in failure.culprits[1:]]
    arch, manifest = first.recipe.arch, first.recipe.family.manifest
    if failure.cause is Cause.MEMORY:
        return _out_of_memory(failure)
    if failure.cause is Cause.DISK:
        advice = "Free some space, or move build=, and run again; finished units are kept."
        return f"the disk is full in {context.layout.build}. {advice}"
    if failure.cause is Cause.EXECUTOR:
        return "\n  ".join([f"the compile of {first.name} could not be run:", *_said(failure.log, None)])
    if failure.shared and others:
        lines = [
            f"code that {count(len(failure.culprits), 'instance')} of {manifest} share does not compile for {arch}:"
        ]
    else:
        verb = "crashes the compiler" if failure.cause is Cause.CRASH else "does not compile"
        lines = [f"{_who(first)} {verb} for {arch}" + (f"; nor do {some(others)}:" if others else ":")]
    lines += "\n".join(_said(failure.log, replace(situation_of(context), manifest=manifest))).splitlines()
    if failure.cause is Cause.CRASH:
        lines.append("This is a fault of the compiler, not a lack of memory. Try another toolkit with cuda=.")
    lines.append(f"Rebuild it alone: {rebuild_command(context, first)}")
    lines.append(f"Full log: {context.argument(context.layout.failure_log(failure.unit))}")
    return "\n  ".join(lines)
