"""Changing a linked library's name, and where it looks for others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.tools import tool_output
from kernelkiln.compilers.gcc.elf import dynamic_needs


@dataclass(frozen=True)
class Patchelf:
    """The program patchelf. It changes a library in place."""

    program: str
    environ: Mapping[str, str]

    def _run(self, library: Path, *options: str) -> None:
        tool_output([self.program, *options, library.absolute()], self.environ)

    def set_search_paths(self, library: Path, folders: Sequence[str]) -> None:
        """It overwrites the old ones' text, which `--remove-rpath` would leave in the file."""
        same_kind = ["--force-rpath"] if dynamic_needs(library).is_rpath else []
        # An empty list would mean the current folder.
        self._run(library, *same_kind, "--set-rpath", ":".join(folders) or "$ORIGIN")

    def replace_needed(self, library: Path, old: str, new: str) -> None:
        self._run(library, "--replace-needed", old, new)

    def set_soname(self, library: Path, name: str) -> None:
        self._run(library, "--set-soname", name)
