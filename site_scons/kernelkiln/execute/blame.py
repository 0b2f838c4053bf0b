"""Finding in a compiler's output which members of a unit caused its errors."""

import os
import re
from dataclasses import dataclass
from typing import NamedTuple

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


class Block(NamedTuple):
    """One message. `headline` is its own line, and `text` has its context too."""

    severity: str
    headline: str
    text: str


def message_blocks(log: str) -> list[Block]:
    """nvcc's front end prints the context after a message, and gcc before it."""
    blocks: list[tuple[list[str], list[re.Match[str]]]] = []
    for line in log.splitlines():
        start = _MESSAGE_START.match(line[:1000])
        context = _GCC_CONTEXT_START.match(line[:1000])
        awaiting_message = bool(blocks) and not blocks[-1][1]
        if (start or context) and not awaiting_message:
            blocks.append(([], []))
        if blocks:
            blocks[-1][0].append(line)
            blocks[-1][1].extend([start] if start else [])
    return [
        Block(starts[0]["severity"].split()[-1], starts[0].string, "\n".join(lines))
        for lines, starts in blocks
        if starts
    ]


def _named_in(block: str, member: Instance) -> bool:
    if not member.source:
        return f"<instance {member.name}>" in block
    name = os.path.basename(member.source)
    return name in block and bool(re.search(rf"(?<![\w/.-]){re.escape(member.source)}(?![\w.])", block))


def blame(unit: Unit, log: str) -> Blame:
    culprits: dict[int, Instance] = {}
    for severity, first_line, block in message_blocks(log):
        if severity != "error":
            continue
        # A redefinition also names the file with the first definition, which is innocent.
        named = [m for m in unit.members if _named_in(first_line, m)] or [
            m for m in unit.members if _named_in(block, m)
        ]
        culprits.update((member.order, member) for member in named)
        outside_templates = _FRONT_END_PLACE.search(first_line) and "detected during" not in block
        from_preprocessor = re.search(r"fatal error: .*No such file|error: #error", block)
        if not named and not culprits and (outside_templates or from_preprocessor):
            return Blame(shared=True)
    return Blame(tuple(culprits.values()))
