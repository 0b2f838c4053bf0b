"""Finding in a compiler's output which members of a unit caused its errors."""

import os
import re
from dataclasses import dataclass

from kernelkiln.plan.model import Instance, Unit

_PLACE = r"(?P<file>\S[^\n]*?)(?:\(\d+\)|:\d+(?::\d+)?): "
_MESSAGE_START = re.compile(_PLACE + r"(?P<severity>(?:fatal |catastrophic )?error|warning|remark)\b")
_GCC_CONTEXT_START = re.compile(r"\S.*: In (?:instantiation|substitution|function|member)|In file included from")
_FRONT_END_PLACE = re.compile(r"\(\d+\): (?:catastrophic )?error")


@dataclass(frozen=True)
class Blame:
    """With no culprits and not `shared`, the text does not tell."""

    culprits: tuple[Instance, ...] = ()
    shared: bool = False


def error_blocks(log: str) -> list[str]:
    """Each error with its context: nvcc's front end prints that after the message, and gcc before it."""
    blocks: list[tuple[list[str], bool]] = []
    for line in log.splitlines():
        start = _MESSAGE_START.match(line[:1000])
        in_gcc_context = bool(blocks) and not blocks[-1][1]
        if not blocks or ((start or _GCC_CONTEXT_START.match(line[:1000])) and not in_gcc_context):
            blocks.append(([], False))
        blocks[-1] = (blocks[-1][0], blocks[-1][1] or bool(start))
        blocks[-1][0].append(line)
    return [
        "\n".join(lines)
        for lines, _ in blocks
        if any((start := _MESSAGE_START.match(line[:1000])) and "error" in start["severity"] for line in lines)
    ]


def _named_in(block: str, member: Instance) -> bool:
    if not member.source:
        return f"<instance {member.name}>" in block
    name = os.path.basename(member.source)
    return name in block and bool(re.search(rf"(?<![\w/.-]){re.escape(member.source)}(?![\w.])", block))


def blame(unit: Unit, log: str) -> Blame:
    culprits: dict[int, Instance] = {}
    for block in error_blocks(log):
        first_line = block.partition("\n")[0]
        # A redefinition also names the file with the first definition, which is innocent.
        named = [m for m in unit.members if _named_in(first_line, m)] or [m for m in unit.members if _named_in(block, m)]
        culprits.update((member.order, member) for member in named)
        outside_templates = _FRONT_END_PLACE.search(first_line) and "detected during" not in block
        from_preprocessor = re.search(r"fatal error: .*No such file|error: #error", block)
        if not named and not culprits and (outside_templates or from_preprocessor):
            return Blame(shared=True)
    return Blame(tuple(culprits.values()))
