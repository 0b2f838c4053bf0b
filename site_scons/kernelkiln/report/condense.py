"""Cutting a compiler's output down to its useful lines."""

import re
from collections import Counter

from kernelkiln.compilers.messages import message_blocks

MAX_WIDTH = 220
MAX_BLOCK_LINES = 8
MAX_MESSAGES = 4
_ROUTINE = re.compile(
    r"ptxas info|\s+\d+ bytes stack frame|\s*$|Remark: The warnings can be|\d+ errors? detected in"
    r"|compilation terminated"
    r"|ptxas fatal\s*: Ptx assembly aborted|collect2: error|\d+ catastrophic error|Compilation terminated"
)
_TOOL_LINE = re.compile(r"(ptxas|nvlink|nvcc)\b(?: .*?, line \d+;)? *(error|fatal|warning) *: (.*)")
_INSTANCE = re.compile(r"<instance \w+>")


def _narrow(line: str) -> str:
    """Template arguments are the bulk of a long line, and its end says where it was instantiated."""
    line = line.rstrip()
    return line if len(line) <= MAX_WIDTH else f"{line[: MAX_WIDTH - 95]} ... {line[-90:]}"


def _shorten(block: str) -> str:
    lines = [_narrow(line) for line in block.splitlines()]
    if len(lines) > MAX_BLOCK_LINES:
        # gcc puts the message after its context, so the line with the verdict is kept wherever it is.
        verdict = next(
            (index for index, line in enumerate(lines) if re.search(r": (?:\w+ )?(?:error|warning)", line)), 0
        )
        kept = sorted({0, *range(verdict, min(verdict + 5, len(lines))), len(lines) - 2, len(lines) - 1})
        shown = []
        for before, index in zip([-1, *kept], kept, strict=False):
            if index > before + 1:
                shown.append(f"            [{index - before - 1} lines cut]")
            shown.append(lines[index])
        lines = shown
    return "\n".join(lines)


def messages(log: str, severity: str) -> dict[str, tuple[str, int]]:
    """Distinct messages of that severity, "error" or "warning": from a key to the shortened text and its count."""
    found: dict[str, tuple[str, int]] = {}
    rest = []

    def add(key: str, text: str) -> None:
        first, times = found.get(key, (text, 0))
        found[key] = (first, times + 1)

    for line in log.splitlines():
        if tool := _TOOL_LINE.match(line):
            if (tool[2] == "warning") == (severity == "warning") and not _ROUTINE.match(line):
                text = _narrow(f"{tool[1]} {tool[2]}: {tool[3]}")
                add(re.sub(r"'_Z\w+'", "", tool[3]), text)
        elif not _ROUTINE.match(line):
            rest.append(line)
    for block in message_blocks("\n".join(rest)):
        if block.severity == severity:
            add(_INSTANCE.sub("", block.headline), _shorten(block.text))
    if not found and severity == "error":
        for line, times in Counter(rest[-200:]).items():
            found[line] = (_narrow(line), times)
        found = dict(list(found.items())[-MAX_BLOCK_LINES:])
    return found


def condensed_errors(log: str) -> str:
    found = list(messages(log, "error").values())
    limit = MAX_MESSAGES if any("\n" in text for text, _ in found) else MAX_BLOCK_LINES
    texts = [f"{times} times: {text}" if times > 1 else text for text, times in found[:limit]]
    if len(found) > limit:
        texts.append(f"[{len(found) - limit} more errors are in the log]")
    return "\n".join(texts)
