"""Finding a family's existing source files."""

import fnmatch
import glob
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.errors import Problems

SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
Promised = Mapping[str, str]
"""Files that SCons builds: from the path that each would have in the source tree to the one that it has."""


@dataclass(frozen=True)
class SourceFile:
    """One of a family's `sources`. `path` is relative to the project's root, and `word` is its part of a name."""

    path: str
    word: str


def _glob_expression(pattern: str) -> re.Pattern[str]:
    """What `glob` would find, as an expression for paths that need not exist."""
    expression = ""
    for piece in re.findall(r"\*\*/|\[!?\]?[^]]*\]|.", pattern, re.DOTALL):
        if piece.startswith("[") and len(piece) > 2:
            expression += fnmatch.translate(piece).removesuffix("\\Z").removesuffix("\\z")
        else:
            expression += {"**/": "(?:.*/)?", "*": "[^/]*", "?": "[^/]"}.get(piece, re.escape(piece))
    return re.compile(expression)


def _matches(pattern: str, base: Path, promised: Promised) -> list[str]:
    paths = {os.path.normpath(base / match) for match in glob.glob(pattern, root_dir=base, recursive=True)}
    if promised:
        expression = _glob_expression(os.path.normpath(os.path.join(glob.escape(str(base)), pattern)))
        paths.update(filter(expression.fullmatch, promised))
    return [promised.get(path, path) for path in paths if path.endswith(SUFFIXES)]


def find_sources(
    patterns: Sequence[str], folder: Path, root: Path, where: str, problems: Problems, promised: Promised | None = None
) -> list[str]:
    """A pattern is tried from the family's folder, then from the project's root."""
    paths: dict[str, None] = {}
    for index, written in enumerate(patterns):
        pattern = written.replace("\\", "/")
        found = _matches(pattern, folder, promised or {}) or _matches(pattern, root, promised or {})
        if not found and promised is not None and glob.escape(pattern) == pattern and pattern.endswith(SUFFIXES):
            # A builder that is declared later may still make it.
            found = [str((folder if pattern.startswith(".") or "/" not in pattern else root) / pattern)]
        if not found:
            places = "in the family's folder or the project's root"
            problems.add(f"{where}[{index}]", f"'{written}' matches no {', '.join(SUFFIXES)} file {places}")
        paths.update(dict.fromkeys(sorted(os.path.relpath(path, root) for path in found)))
    return list(paths)


def name_sources(paths: Sequence[str]) -> tuple[SourceFile, ...]:
    stems = Counter(Path(path).stem for path in paths)
    words = (Path(path).stem if stems[Path(path).stem] == 1 else path for path in paths)
    return tuple(SourceFile(p, re.sub(r"[^A-Za-z0-9_]+", "_", w).strip("_")) for p, w in zip(paths, words, strict=True))
