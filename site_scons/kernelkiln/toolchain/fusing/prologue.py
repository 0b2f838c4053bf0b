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


def _without_comments(text: str) -> str:
    """The same length, so that offsets carry over. A comment's line ends do not end a directive."""
    return _COMMENT_OR_LITERAL.sub(lambda match: " " * len(match[0]) if match[0][0] == "/" else match[0], text)


def split_source(text: str, path: str) -> Split | None:
    """None if the file cannot be fused: it includes nothing, or includes something after its own code began."""
    bare = _without_comments(text)
    directives: list[str] = []
    depth = kept = end = 0
    open_include = False
    for line in _LOGICAL_LINE.finditer(bare):
        if not line[0].strip():
            continue
        directive = _DIRECTIVE.match(line[0])
        if not directive:
            break
        directives.append(line[0].strip())
        depth += directive[1].startswith("if") - (directive[1] == "endif")
        open_include = open_include or directive[1] == "include"
        if open_include and depth == 0:
            kept, end, open_include = len(directives), line.end(), False
    if not kept or _NOT_CONTAINABLE.search(bare[end:]) or re.search(r'["\\\n]', path):
        return None
    line_number = text.count("\n", 0, end) + 1
    return Split("\n".join(directives[:kept]) + "\n", f'#line {line_number} "{path}"\n{text[end:]}')


def read_source(path: str) -> str:
    """A source's text. Bytes that are not UTF-8 come out of it again as they are."""
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as stream:
        return stream.read()
