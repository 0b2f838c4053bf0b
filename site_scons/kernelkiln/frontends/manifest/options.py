"""The flags, macros and folders that a project, a family or a rule adds."""

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.errors import Problems
from kernelkiln.compilers.arguments import OPERAND
from kernelkiln.compilers.nvcc import flags as grammar
from kernelkiln.frontends.manifest.models import FlagsTable, Scalar, Shared

_OWNED_FLAGS = {
    **dict.fromkeys(grammar.TARGET_FLAGS, "name architectures with `arch`"),
    "-ccbin": "name the host compiler with cxx=",
    **dict.fromkeys(
        ("-o", "-c", *grammar.DEPFILE_FLAGS, *grammar.OTHER_PRODUCT_FLAGS),
        "kernelkiln sets the output's kind and path",
    ),
}
_FLAG_AND_VALUE = re.compile(r"(-[IDULl]|--?(?![IDULl])[\w-]+) +(\S.*)")


@dataclass(frozen=True)
class Options:
    """Flags, macros, folders and libraries.

    Paths are relative to the project's root, absolute, or start with a placeholder such as `@cutlass`.
    """

    flags: tuple[str, ...] = ()
    defines: tuple[tuple[str, str], ...] = ()
    include: tuple[str, ...] = ()
    link: tuple[str, ...] = ()

    def __add__(self, later: "Options") -> "Options":
        """A later `-D` or `-U` has the last word on a macro, although `defines` follow `flags` in a command."""
        decided = {re.split(r"[=(]", macro)[0] for macro in grammar.values(grammar.parse(later.flags), "-D", "-U")}
        kept = tuple(define for define in self.defines if define[0].partition("(")[0] not in decided)
        return Options(
            self.flags + later.flags,
            tuple(dict(kept + later.defines).items()),
            tuple(dict.fromkeys(later.include + self.include)),
            self.link + later.link,
        )

    @functools.cached_property
    def uses_limited_api(self) -> bool:
        macros = [*(name for name, _ in self.defines), *grammar.values(grammar.parse(self.flags), "-D")]
        return any(macro.partition("=")[0] == "Py_LIMITED_API" for macro in macros)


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


def _read_flags(entries: Sequence[str], where: str, problems: Problems) -> list[str]:
    """An entry may hold a flag and its value."""
    words: list[str] = []
    places: list[str] = []
    for index, entry in enumerate(entries):
        if re.search(r"[`\n\0]|\$[({\w]", entry):
            problems.add(f"{where}[{index}]", "nvcc would hand $ or ` to a shell; put such text in `defines`")
        pair = _FLAG_AND_VALUE.fullmatch(entry)
        words += pair.groups() if pair else [entry]
        places += [f"{where}[{index}]"] * (len(words) - len(places))
    position, after_unknown = 0, False
    for flag in grammar.parse(words):
        place, text = places[min(position, len(places) - 1)], " ".join(flag.words)
        if flag.name in _OWNED_FLAGS:
            problems.add(place, f"remove '{text}': {_OWNED_FLAGS[flag.name]}")
        elif flag.name == "-x" and flag.value not in ("cu", "c++", "c"):
            problems.add(place, f"'{text}' names no language; write cu, c++ or c")
        elif flag.name == OPERAND and text and not after_unknown:
            problems.add(place, f"'{text}' is no flag; list files in `sources`, and libraries in `link`")
        elif flag.value == "" and flag.name:
            problems.add(place, f"'{text.strip()}' needs a value")
        position, after_unknown = position + len(flag.words), not flag.known
    return [word for word in words if word]


def read_options(table: FlagsTable, folder: Path, root: Path, where: str, problems: Problems) -> Options:
    flags = _read_flags(table.flags, f"{where}flags", problems)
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
