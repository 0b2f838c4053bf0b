"""Finding a family's existing source files."""

import glob
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.errors import Problems

SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
MAX_FUSED_FILE_BYTES = 2**20


@dataclass(frozen=True)
class SourceFile:
    """`path` is relative to the project's root. `text` is read only where the file may be fused."""

    path: str
    word: str
    text: str | None


def find_sources(patterns: Sequence[str], folder: Path, root: Path, where: str, problems: Problems) -> list[str]:
    """A pattern is tried from the family's folder, then from the project's root."""
    paths: dict[str, None] = {}
    for index, pattern in enumerate(patterns):
        for base in (folder, root):
            matches = glob.glob(pattern.replace("\\", "/"), root_dir=base, recursive=True)
            if found := sorted(os.path.relpath(base / match, root) for match in matches if match.endswith(SUFFIXES)):
                paths.update(dict.fromkeys(found))
                break
        else:
            places = "in the family's folder or the project's root"
            problems.add(f"{where}[{index}]", f"'{pattern}' matches no {', '.join(SUFFIXES)} file {places}")
    return list(paths)


def read_sources(paths: Sequence[str], root: Path, with_text: bool) -> tuple[SourceFile, ...]:
    stems = Counter(Path(path).stem for path in paths)
    files = []
    for path in paths:
        stem = Path(path).stem
        word = re.sub(r"[^A-Za-z0-9_]+", "_", stem if stems[stem] == 1 else path).strip("_")
        text = None
        if with_text and (root / path).stat().st_size <= MAX_FUSED_FILE_BYTES:
            # Bytes that are not UTF-8 must reach the compiler as they are.
            text = (root / path).read_text("utf-8-sig", errors="surrogateescape")
        files.append(SourceFile(path, word, text))
    return tuple(files)
