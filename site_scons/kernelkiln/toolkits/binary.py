"""The device code inside objects and libraries, through cuobjdump."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.tools import run_tool
from kernelkiln.toolkits.fetch import Fetcher

Sass = dict[tuple[str, str], set[tuple[str, ...]]]
"""From architecture and function to its instructions. A static function may have a body in each unit."""

_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]{4,}\*/\s+(.*?) *;")
_PER_FILE_NAME = re.compile(r"(\d+)(?=_GLOBAL__N_|_INTERNAL_)")


@dataclass(frozen=True)
class Image:
    """One cubin or PTX text in a binary."""

    arch: str
    is_ptx: bool


def without_file_ids(name: str) -> str:
    """A mangled name, less the parts that are derived from the name of its source file."""
    while found := _PER_FILE_NAME.search(name):
        # A digit before the length may belong to the previous identifier.
        length = int(found[1][-2:])
        name = f"{name[: found.end() - 2]}<local>{name[found.end() + length :]}"
    return re.sub(r"^__nv_static_(\d+)_(.*)", lambda static: static[2][int(static[1]) :], name)


def parse_images(listing: str) -> list[Image]:
    found = re.findall(r"^Fatbin (elf|ptx) code:\n=+\narch = (\w+)", listing, re.MULTILINE)
    return [Image(arch, kind == "ptx") for kind, arch in found]


def _number_slot_in_register(instructions: list[str], register: str, slots: dict[str, int]) -> None:
    """A call of a function such as vprintf first moves its slot into a register."""
    for index in reversed(range(len(instructions))):
        if written := re.fullmatch(rf"(\S+) {register}, (.*)", instructions[index]):
            if slot := re.fullmatch(r"(?:RZ, RZ, )?(0x\w+|RZ)", written[2]) if "MOV" in written[1] else None:
                instructions[index] = f"MOV {register}, global{slots.setdefault(slot[1], len(slots))}"
            return


def parse_sass(listing: str) -> Sass:
    """A global's slot in constant bank 4 depends on what else the unit holds, so slots are numbered as they appear."""
    bodies: list[tuple[str, str, list[str]]] = []
    arch, slots = "", dict[str, int]()
    for line in listing.splitlines():
        if instruction := _INSTRUCTION.match(line):
            text = instruction[1]
            if through := re.search(r"c\[0x4\]\[(R\d+)\]", text):
                _number_slot_in_register(bodies[-1][2], through[1], slots)
            elif "c[0x4]" in text:
                text = re.sub(r"c\[0x4\]\[(\w+)\]", lambda slot: f"global{slots.setdefault(slot[1], len(slots))}", text)
            bodies[-1][2].append(text)
        elif line.lstrip().startswith("Function : "):
            bodies.append((arch, without_file_ids(line.split()[-1]), []))
            slots.clear()
        elif line.lstrip().startswith("code for "):
            arch = line.split()[-1]
    sass: Sass = defaultdict(set)
    for arch, name, instructions in bodies:
        sass[arch, name].add(tuple(instructions))
    return dict(sass)


class Cuobjdump:
    """Reads the device code in binaries."""

    def __init__(self, folders: Iterable[str], environ: Mapping[str, str], fetcher: Fetcher) -> None:
        """`folders` are tried before PATH. With no cuobjdump that has its disassembler, both are fetched."""
        path = os.pathsep.join([*folders, environ.get("PATH", "")])
        if not all(shutil.which(name, path=path) for name in ("cuobjdump", "nvdisasm")):
            path = os.pathsep.join([str(fetcher.binary_tools()), path])
        self._environ = {**environ, "PATH": path}

    def _run(self, arguments: Sequence[str | Path], cwd: Path | None = None) -> str:
        result = run_tool(["cuobjdump", *arguments], self._environ, cwd)
        if result.returncode and "does not contain device code" not in result.stdout:
            raise KilnError(f"cuobjdump cannot read {arguments[-1]}: {result.stdout.strip()[-300:]}")
        return result.stdout

    def images(self, file: Path) -> list[Image]:
        return parse_images(self._run([file]))

    def extract_cubins(self, file: Path, folder: Path) -> list[Path]:
        folder.mkdir(parents=True)
        self._run(["-xelf", "all", file.resolve()], folder)
        return sorted(folder.iterdir())

    def sass(self, file: Path, function: str | None = None) -> Sass:
        return parse_sass(self._run(["-sass", *(["-fun", function] if function else []), file]))
