"""The lines of the project's `#include`s. A front end's input has lost them, so the files are searched."""

import functools
import os
import re
from collections.abc import Sequence

from kernelkiln.model.assignment import Source
from kernelkiln.model.timing import IncludeLine, Timed, is_same_header
from kernelkiln.sharing.fusing.prologue import read_source, without_comments

_INCLUDE = re.compile(r'^[ \t]*(#)[ \t]*(?:include|include_next|import)[ \t]*["<]([^">\n]+)', re.MULTILINE)


@functools.cache
def _includes_in(path: str) -> list[tuple[str, int]]:
    try:
        text = read_source(path)
    except (OSError, ValueError):
        return []
    return [(found[2], text.count("\n", 0, found.start(1)) + 1) for found in _INCLUDE.finditer(without_comments(text))]


def _located(include: IncludeLine, path: str, member: int | None) -> IncludeLine:
    line = next((line for name, line in _includes_in(path) if is_same_header(name, include.header)), 0)
    return IncludeLine(include.header, os.path.abspath(path), line, member)


def with_include_lines(step: Timed, sources: Sequence[Source]) -> Timed:
    """A header that the source itself includes gets a line for each member that the step served."""
    members = range(len(sources)) if step.member is None else [step.member]
    lines = []
    for include in step.includes:
        if include.path:
            lines.append(_located(include, include.path, None))
        else:
            lines += [_located(include, sources[at].path, at) for at in members if not sources[at].text]
            lines += [include] * any(sources[at].text for at in members)
    return step._replace(includes=tuple(lines))
