"""The escape sequences with which compilers colour their messages for a terminal."""

import re
from collections.abc import Iterable, Sequence

# A colour, the erasing of a line's rest, and the start or end of a link.
_ESCAPE = re.compile(r"\x1b\[[\d;]*[mK]|\x1b\]8;[^\x07\x1b]*(?:\x07|\x1b\\)")


def without_colours(text: str) -> str:
    return _ESCAPE.sub("", text)


def with_colours(text: str, coloured_parts: Iterable[str]) -> str:
    """Each part of the text that is among these gets its colours back. The text itself cannot change."""
    for part in coloured_parts:
        text = text.replace(without_colours(part), part, 1)
    return text


def chooses_colours(arguments: Sequence[str]) -> bool:
    """Whether a flag decides on colours, whatever the messages go to."""
    return any("diagnostics-color" in word or "color-diagnostics" in word for word in arguments)
