"""Where the bodies of kernels lie in a preprocessed text."""

import hashlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from kernelkiln.sharing.fusing.tokens import long_raw_strings, tokens_from

_KERNEL = re.compile(r"__attribute__\(\(global\)\)")
# Braces that one of these follows belong to an expression within the kernel's declaration.
_CONTINUES = frozenset([*"<>,({.=+-*/%&|^?", "&&", "==", "!=", "<=", ">=", "<<"])
_MARKER = re.compile(r"\n# \d[^\n]*")


class Body(NamedTuple):
    """What lies between a kernel's braces. The attribute that makes it a kernel ends at `declared`."""

    declared: int
    start: int
    end: int


def in_code(pattern: re.Pattern[str], text: str, begin: int = 0) -> Iterator[int]:
    """Where it ends, each time that it stands outside a string or a directive."""
    matches = list(pattern.finditer(text, begin))
    long_strings = [found.span() for found in long_raw_strings(text)] if matches else []
    for match in matches:
        line = text.rfind("\n", 0, match.start()) + 1
        start = next((start for start, end in long_strings if start < line < end), line)
        if next(token for token in tokens_from(text, start) if token.end > match.start()).start == match.start():
            yield match.end()


def _body_behind(text: str, start: int) -> tuple[int, int] | None:
    """What lies between the braces of the function whose declaration goes on at `start`."""
    depth, opening, body = 0, 0, None
    for token in tokens_from(text, start):
        if token.text.lstrip().startswith("#"):
            continue
        if body and token.text not in _CONTINUES:
            break
        body = None
        if not depth and token.text == ";":
            break
        opening = token.end if not depth and token.text == "{" else opening
        depth += (token.text in ("(", "[", "{")) - (token.text in (")", "]", "}"))
        if depth < 0:
            break
        if not depth and token.text == "}":
            body = opening, token.start
    return body


def kernel_bodies(text: str, begin: int = 0) -> Iterator[Body]:
    for declared in in_code(_KERNEL, text, begin):
        if declared > begin and (span := _body_behind(text, declared)):
            yield Body(declared, *span)
            begin = span[1]


def digest_of_code(text: str) -> str:
    """Without its line markers and blanks."""
    return hashlib.sha256(_MARKER.sub("", text).encode("latin-1").translate(None, b" \t\n")).hexdigest()
