"""Which `#include` brought each part of a preprocessed text."""

import os
import re
from collections.abc import Callable, Sequence

from kernelkiln.model.timing import ALWAYS_INCLUDED, OWN_TEXT, Included

_MARKER = re.compile(r'# \d+ "([^\n]*)"')
_ENTERS_OR_LEAVES = re.compile(r'\n# \d+ "([^\n]*)" ([12])( 3)?')
_INCLUDE_FOLDER = re.compile(r"(?:(.*)/)?include/(?:cccl/|c\+\+/[\d.]+/)?")
_VENDORED = re.compile(r"(?:.*/)?(?:third[_-]?party|3rd[_-]?party|vendor|extern|external|_?deps)/")


def is_of_a_library(path: str) -> bool:
    """As far as its path alone tells."""
    return bool(_INCLUDE_FOLDER.match(path))


def _name(path: str) -> str:
    if os.path.basename(path) in (ALWAYS_INCLUDED, "stdc-predef.h"):
        return ALWAYS_INCLUDED
    return os.path.normpath(path[found.end() :] if (found := _INCLUDE_FOLDER.match(path)) else path)


def blamed_header(open_files: Sequence[str]) -> str:
    """Of the headers that are being read, outermost first: the first of a library, or else the outermost."""
    if not open_files:
        return OWN_TEXT
    if _name(open_files[0]) == ALWAYS_INCLUDED:
        return ALWAYS_INCLUDED
    return _name(next(filter(is_of_a_library, open_files), open_files[0]))


def _is_foreign(path: str, includer: str) -> bool:
    """Whether it lies in an `include` or vendor folder of a tree that does not hold the file that includes it."""
    path, includer = os.path.abspath(path), os.path.abspath(includer)
    if (vendored := _VENDORED.match(path)) and not includer.startswith(vendored[0]):
        return True
    folder = _INCLUDE_FOLDER.match(path)
    return bool(folder and not includer.startswith(f"{folder[1]}/"))


def _path(marked: str) -> str:
    return os.fsdecode(re.sub(r"\\(.)", r"\1", marked).encode("latin-1"))


def header_spans(text: str, spelled: Callable[[str], str] = str) -> list[tuple[int, Included]]:
    """The offset at which each header's part ends. `spelled` turns a line marker's name into a path.

    A library's header has all that it is the first to include. The project's own headers count for the outermost.
    """
    source = spelled(_path(first[1])) if (first := _MARKER.match(text)) else ""
    spans, open_files, blamed = list[tuple[int, Included]](), list[str](), Included(OWN_TEXT)
    library_depth = 0
    for marker in _ENTERS_OR_LEAVES.finditer(text):
        is_entry = marker[2] == "1"
        if is_entry:
            open_files.append(marker[1])
        else:
            del open_files[-1:]
        if library_depth and len(open_files) >= library_depth:
            continue
        spans.append((marker.start(), blamed))
        *outer, path = [spelled(_path(each)) for each in open_files if not each.startswith("<")] or [""]
        includer = outer[-1] if outer else ""
        is_library = bool(is_entry and path) and (
            bool(marker[3]) or _name(path) == ALWAYS_INCLUDED or _is_foreign(path, includer or source)
        )
        library_depth = len(open_files) * is_library
        blamed = Included(_name(path), includer) if is_library else Included(path and _name([*outer, path][0]))
    return [*spans, (len(text), blamed)]
