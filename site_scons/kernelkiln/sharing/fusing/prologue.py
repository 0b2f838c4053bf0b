"""Splitting a source file into its leading directives and its own code.

Files with the same leading directives are candidates for one unit. Whether they may share it is judged later.
"""

import re
from dataclasses import dataclass

_COMMENT_OR_LITERAL = re.compile(
    r'R"([^\s()\\]{0,16})\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])*\'|//(?:\\\n|[^\n])*|/\*.*?\*/', re.DOTALL
)
_LOGICAL_LINE = re.compile(r"(?:\\\n|[^\n])*\n?")
_DIRECTIVE = re.compile(r"\s*#\s*(\w*)")
# A unit with one of these would only be refused.
_NOT_CONTAINABLE = re.compile(r"^\s*#\s*(?:include|import|pragma\s+pack)", re.MULTILINE)


@dataclass(frozen=True)
class Split:
    """A source file in two parts. `prologue` has no comments or blank lines. `body` starts with its `#line`."""

    prologue: str
    body: str


def without_comments(text: str) -> str:
    """The same length, so that offsets carry over. A comment's line ends do not end a directive."""
    return _COMMENT_OR_LITERAL.sub(lambda match: " " * len(match[0]) if match[0][0] == "/" else match[0], text)


def _cut(bare: str) -> tuple[list[str], int, int] | None:
    """The directives up to the last `#include`, where they end, and how many of their conditions enclose the code."""
    directives: list[str] = []
    conditions: list[tuple[int, str]] = []
    cuts: list[tuple[int, int, list[tuple[int, str]]]] = []
    for line in _LOGICAL_LINE.finditer(bare):
        if not line[0].strip():
            continue
        directive = _DIRECTIVE.match(line[0])
        if not directive:
            break
        directives.append(line[0].strip())
        if directive[1].startswith(("el", "endif")):
            del conditions[-1:]
        if directive[1].startswith(("if", "el")):
            conditions.append((len(directives), directive[1]))
        if directive[1] == "include":
            cuts.clear()
        if cuts or directive[1] == "include":
            cuts.append((len(directives), line.end(), list(conditions)))
    for kept, end, enclosing in cuts:
        if enclosing == conditions[: len(enclosing)] and all(name.startswith("if") for _, name in enclosing):
            return directives[:kept], end, len(enclosing)
    return None


def split_source(text: str, path: str) -> Split | None:
    """None if the file cannot be fused: it includes nothing, or includes something after its own code began."""
    bare = without_comments(text)
    cut = _cut(bare)
    if not cut or _NOT_CONTAINABLE.search(bare[cut[1] :]) or re.search(r'["\\\n]', path):
        return None
    directives, end, depth = cut
    # A condition around both parts is closed and opened again. A macro carries its result over.
    marks = [f"KERNELKILN_CONDITION_{level}" for level in range(depth)]
    closing = "".join(f"#define {mark}\n#endif\n" for mark in reversed(marks))
    opening = "".join(f"#ifdef {mark}\n" for mark in marks)
    line_number = text.count("\n", 0, end) + 1
    # A `#line` in a branch that is not taken has no effect, so it comes first and counts the lines that follow it.
    return Split("\n".join(directives) + f"\n{closing}", f'#line {line_number - depth} "{path}"\n{opening}{text[end:]}')


def read_source(path: str) -> str:
    """A source's text. Bytes that are not UTF-8 come out of it again as they are."""
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as stream:
        return stream.read()
