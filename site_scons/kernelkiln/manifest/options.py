"""The flags, macros and folders that a project, a family or a rule adds."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.errors import Problems
from kernelkiln.manifest.models import Compilation, Scalar, Shared

_OWNED_FLAGS = {
    r"-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code": "name architectures with `arch`",
    r"-ccbin|--compiler-bindir": "name the host compiler with cxx=",
    r"-o|--output-file|-c|--compile|-MF|-MD|-MMD|-shared|--shared": "kernelkiln chooses what is written, and where",
}
_FLAG_AND_VALUE = re.compile(r"(-X\w+|--[\w-]+|-t|-I|-isystem|-include|-maxrregcount|-std) +(\S.*)")


@dataclass(frozen=True)
class Options:
    """Paths are relative to the project's root, absolute, or start with a placeholder such as `@cutlass`."""

    flags: tuple[str, ...] = ()
    defines: tuple[tuple[str, str], ...] = ()
    include: tuple[str, ...] = ()
    link: tuple[str, ...] = ()

    def __add__(self, later: "Options") -> "Options":
        return Options(
            self.flags + later.flags,
            tuple(dict(self.defines + later.defines).items()),
            tuple(dict.fromkeys(later.include + self.include)),
            self.link + later.link,
        )


def _macro_text(value: Scalar) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def from_root(path: str, folder: Path, root: Path) -> str:
    """A path that was written relative to `folder`, or else to the root."""
    path = os.path.expanduser(path.replace("\\", "/"))
    if path.startswith("@") or os.path.isabs(path):
        return path
    return os.path.relpath((root if (root / path).exists() and not (folder / path).exists() else folder) / path, root)


def _link_flag(entry: str, folder: Path, root: Path) -> str:
    if entry.startswith("-"):
        return entry
    return from_root(entry, folder, root) if re.search(r"/|\.(a|o|so)(\.|$)", entry) else f"-l{entry}"


def read_options(table: Compilation, folder: Path, root: Path, where: str, problems: Problems) -> Options:
    flags: list[str] = []
    for index, flag in enumerate(table.flags):
        for pattern, instead in _OWNED_FLAGS.items():
            if re.match(rf"(?:{pattern})(?:[= ]|$)", flag):
                problems.add(f"{where}flags[{index}]", f"remove '{flag}': {instead}")
        if re.search(r"[`\n\0]|\$[({\w]", flag):
            problems.add(f"{where}flags[{index}]", "nvcc would hand $ or ` to a shell; put such text in `defines`")
        pair = _FLAG_AND_VALUE.fullmatch(flag)
        flags += pair.groups() if pair else [flag]
    defines = tuple((name, _macro_text(value)) for name, value in table.defines.items())
    for name, text in defines:
        if not re.fullmatch(r"[A-Za-z_]\w*(\([\w, .]*\))?", name, re.ASCII) or re.search(r"[\n\r\0]", text):
            problems.add(f"{where}defines.{name}", "a macro needs a C name, and a value on one line")
    if not isinstance(table, Shared):
        return Options(tuple(flags), defines)
    if any("\0" in entry for entry in table.include + table.link):
        problems.add(f"{where}include", "a path holds a NUL character")
        return Options()
    include = tuple(from_root(path, folder, root) for path in table.include)
    return Options(tuple(flags), defines, include, tuple(_link_flag(entry, folder, root) for entry in table.link))
