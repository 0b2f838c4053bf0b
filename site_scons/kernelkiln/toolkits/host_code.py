"""An object's host functions and data, in a form that does not depend on what else the object holds."""

import bisect
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelkiln.compilers.gcc.elf import open_elf
from kernelkiln.toolkits.binary import without_file_ids

# nvcc's registration code and start-up functions serve a whole unit, and carry its name.
_PER_UNIT = re.compile(
    r"__sti_|__nv_(?!dl|hdl)|__cuda[A-Z]|__fat[a-zA-Z]|fatbinData|__module_id|_GLOBAL__sub_|__static_initialization"
    r"|__ioinit|E3__f$|__device_stub__.*__f$|^\$[dx]|^DW\.ref\.|^\.L|kernelkiln_regist"
)
_CLONE_NUMBER = re.compile(r"\.\d+$")
# A launch stub's name holds its kernel's, and so its length depends on the file's id.
_STUB_LENGTH = re.compile(r"\d+(?=__device_stub_)")
_CODE = 0x4
_X86_ABSOLUTE_64 = 1

Content = tuple[bytes, tuple[tuple[int, int, str], ...]]
"""A symbol's bytes, and for each relocation in it the offset, the type and what it refers to."""


@dataclass(frozen=True)
class HostCode:
    """The contents of its symbols, and which of those are functions and strong."""

    contents: dict[str, Content]
    functions: frozenset[str]
    strong: frozenset[str]


def portable_name(name: str) -> str:
    return _CLONE_NUMBER.sub("", without_file_ids(_STUB_LENGTH.sub("", name)))


class _Reader:
    def __init__(self, elf: Any) -> None:
        self.sections = list(elf.iter_sections())
        self.is_x86 = elf["e_machine"] == "EM_X86_64"
        self.symbols = [symbol for table in elf.iter_sections("SHT_SYMTAB") for symbol in table.iter_symbols()]
        self.defined: dict[int, list[Any]] = defaultdict(list)
        for symbol in sorted(self.symbols, key=lambda symbol: (symbol["st_value"], symbol.name)):
            if isinstance(symbol["st_shndx"], int) and symbol["st_size"] and symbol.name:
                self.defined[symbol["st_shndx"]].append(symbol)
        self.relocations = {
            section["sh_info"]: sorted(section.iter_relocations(), key=lambda relocation: relocation["r_offset"])
            for section in elf.iter_sections("SHT_RELA")
            if section["sh_info"] in self.defined
        }
        self._data: dict[int, bytes] = {}

    def data(self, index: int) -> bytes:
        if index not in self._data:
            self._data[index] = self.sections[index].data()
        return self._data[index]

    def target(self, relocation: Any, in_code: bool) -> str:
        """A name, or the text of a string. An x86 instruction counts from its own end, which is 4 to 8 bytes on."""
        symbol, addend = self.symbols[relocation["r_info_sym"]], relocation["r_addend"]
        index = symbol["st_shndx"]
        if symbol.name and not symbol.name.startswith(".L"):
            return f"{portable_name(symbol.name)}+{addend}"
        relative = self.is_x86 and in_code and relocation["r_info_type"] != _X86_ABSOLUTE_64
        place = symbol["st_value"] + (addend + 4 if relative else addend)
        name, inside = self.sections[index].name, self.defined.get(index, [])
        if holder := next((s for s in reversed(inside) if s["st_value"] <= place < s["st_value"] + s["st_size"]), None):
            return (
                "a symbol" if relative and not self.sections[index]["sh_flags"] & _CODE else portable_name(holder.name)
            )
        if name.startswith(".rodata"):
            width = int(match[1]) if (match := re.search(r"\.cst(\d+)", name)) else None
            text = self.data(index)[place : place + width] if width else self.data(index)[place:].partition(b"\0")[0]
            return portable_name(text.decode("latin-1")) if width or symbol.name or ".str" in name else self.text(text)
        return "a symbol"

    @staticmethod
    def text(data: bytes) -> str:
        return portable_name(data.decode("latin-1")) if re.fullmatch(rb"[\t\n -~]*", data) else "a table"

    def content(self, symbol: Any) -> Content:
        index, start, end = symbol["st_shndx"], symbol["st_value"], symbol["st_value"] + symbol["st_size"]
        section, relocations = self.sections[index], self.relocations.get(index, [])
        first, last = (bisect.bisect_left(relocations, at, key=lambda r: r["r_offset"]) for at in (start, end))
        in_code = bool(section["sh_flags"] & _CODE)
        targets = tuple(
            (r["r_offset"] - start, r["r_info_type"], self.target(r, in_code)) for r in relocations[first:last]
        )
        data = b"%d zeros" % (end - start) if section["sh_type"] == "SHT_NOBITS" else self.data(index)[start:end]
        return portable_name(data.decode("latin-1")).encode("latin-1"), targets


def read_host_code(path: Path) -> HostCode:
    with path.open("rb") as stream:
        reader = _Reader(open_elf(stream, path))
        symbols = [s for held in reader.defined.values() for s in held if not _PER_UNIT.search(s.name)]
        contents = {portable_name(symbol.name): reader.content(symbol) for symbol in symbols}
    return HostCode(
        contents=contents,
        functions=frozenset(portable_name(s.name) for s in symbols if s["st_info"]["type"] == "STT_FUNC"),
        strong=frozenset(portable_name(s.name) for s in symbols if s["st_info"]["bind"] == "STB_GLOBAL"),
    )
