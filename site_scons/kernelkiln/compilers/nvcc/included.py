"""Which `#include` brought each part of a preprocessed text."""

import os
import re
from collections.abc import Sequence

from kernelkiln.model.timing import ALWAYS_INCLUDED, OWN_TEXT

_ENTERS_OR_LEAVES = re.compile(r'\n# \d+ "([^\n]*)" ([12])')
_INCLUDE_FOLDER = re.compile(r"(?:.*/)?include/(?:cccl/|c\+\+/[\d.]+/)?")


def is_of_a_library(path: str) -> bool:
    return bool(_INCLUDE_FOLDER.match(path))


def blamed_header(open_files: Sequence[str]) -> str:
    """Of the headers that are being read, outermost first: the first of a library, or else the outermost."""
    if not open_files:
        return OWN_TEXT
    if os.path.basename(open_files[0]) in (ALWAYS_INCLUDED, "stdc-predef.h"):
        return ALWAYS_INCLUDED
    path = next(filter(is_of_a_library, open_files), open_files[0])
    return os.path.normpath(_INCLUDE_FOLDER.sub("", path, count=1))


def header_spans(text: str) -> list[tuple[int, str]]:
    """The offset at which each header's part ends. A header has all that it is the first to include."""
    spans, open_files, blamed = list[tuple[int, str]](), list[str](), OWN_TEXT
    library_depth = None
    for marker in _ENTERS_OR_LEAVES.finditer(text):
        if marker[2] == "1":
            open_files.append(marker[1])
        else:
            del open_files[-1:]
        if library_depth is None or len(open_files) < library_depth:
            spans.append((marker.start(), blamed))
            headers = [path for path in open_files if not path.startswith("<")]
            blamed = os.fsdecode(blamed_header(headers).encode("latin-1"))
            library_depth = len(open_files) if headers and is_of_a_library(headers[-1]) else None
    return [*spans, (len(text), blamed)]
