"""Finding in a compiler's output which members of a unit caused its errors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_PLACE = r"(?P<file>\S[^\n]*?)(?:\(\d+\)|:\d+(?::\d+)?): "
_MESSAGE_START = re.compile(_PLACE + r"(?P<severity>(?:fatal |catastrophic )?error|warning|remark)\b")
_GCC_CONTEXT_START = re.compile(r"\S.*: In (?:instantiation|substitution|function|member)|In file included from")
_FRONT_END_PLACE = re.compile(r"\(\d+\): (?:catastrophic )?error")


@dataclass(frozen=True)
class Blame:
    """The members that errors name, by position. With none, and not `shared`, the text does not tell."""

    culprits: tuple[int, ...] = ()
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


def named_in(block: Block, places: Sequence[str]) -> list[int]:
    """Which of the places, such as paths, a message is about."""

    def found(text: str) -> list[int]:
        return [
            index
            for index, place in enumerate(places)
            if place in text and re.search(rf"(?<![\w/.-])(?:\./)?{re.escape(place)}(?![\w.])", text)
        ]

    # A redefinition also names the file with the first definition, which is innocent.
    return found(block.headline) or found(block.text)


def blame(places: Sequence[str], log: str) -> Blame:
    culprits: dict[int, None] = {}
    for block in message_blocks(log):
        if block.severity != "error":
            continue
        named = named_in(block, places)
        culprits.update(dict.fromkeys(named))
        outside_templates = _FRONT_END_PLACE.search(block.headline) and "detected during" not in block.text
        from_preprocessor = re.search(r"fatal error: .*No such file|error: #error", block.text)
        if not named and not culprits and (outside_templates or from_preprocessor):
            return Blame(shared=True)
    return Blame(tuple(culprits))


def share_of(log: str, places: Sequence[str]) -> list[str]:
    """Each member's part of its unit's log: what names it, and what names no member, as a header's warning does."""
    blocks = message_blocks(log) if places[1:] else []
    shares = [log[: max(log.find(blocks[0].text), 0)] if blocks else log] * len(places)
    for block in blocks:
        for position in named_in(block, places) or range(len(places)):
            shares[position] += f"{block.text}\n"
    return shares
