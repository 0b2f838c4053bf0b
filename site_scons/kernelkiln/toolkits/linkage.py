"""What an object gives a link and asks of it, and what it does when a program starts.

Both objects must have a section for each function and variable. Nothing here depends on what was inlined.
"""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from kernelkiln.compilers.gcc import objects, sframe, unwind_tables
from kernelkiln.compilers.gcc.objects import ObjectFile, Symbol
from kernelkiln.compilers.gcc.runtime import RUNTIME_SYMBOL
from kernelkiln.toolkits.host_code import portable_name

_VISIBILITIES = ("", "internal ", "hidden ", "protected ")
_UNWIND_TABLES = (unwind_tables.SECTION, sframe.SECTION)
_ORDINARY_SECTION = re.compile(
    r"\.(?:text|l?data|l?rodata|l?bss|tdata|tbss|gcc_except_table|eh_frame|sframe|z?debug_|comment|nv_fatbin)|__nv_"
)
_REGISTERS_KERNELS = "__sti____cudaRegisterAll"


class Linkage:
    """One object's. Raises `UnknownObject`."""

    def __init__(self, path: Path) -> None:
        self._file = file = ObjectFile(path.read_bytes())
        self._group_of = {section: group for group, members in file.groups.items() for section in members}
        self.symbols = {portable_name(s.name): s for s in file.symbols if s.binding != objects.LOCAL}
        self.groups = {portable_name(file.symbols[file.sections[group].info].name) for group in file.groups}
        self._loaded_with_relocations = [
            number
            for number in file.relocations
            if file.sections[number].flags & objects.ALLOC and self._name_of(number) not in _UNWIND_TABLES
        ]
        self._referred = {
            self._group_of.get(target.section)
            for section in self._loaded_with_relocations
            for target in self._targets(section)
            if self._group_of.get(target.section) != self._group_of.get(section)
        }
        self._calls: dict[int, Counter[str]] = {}

    def _targets(self, section: int) -> Iterator[Symbol]:
        return (self._file.symbols[to] for _, _, to, _ in self._file.relocations.get(section, ()))

    def kind(self, name: str) -> str:
        symbol = self.symbols[name]
        binding = "strong" if symbol.binding == objects.GLOBAL else "weak"
        return f"{_VISIBILITIES[symbol.other & 3]}{binding} {'definition' if symbol.section else 'reference'}"

    def _only_inline_functions_need(self, symbol: Symbol, other: "Linkage") -> bool:
        """Whether all that refers to it are functions which the other object has inlined, and so perhaps shortened."""
        users = (section for section in self._loaded_with_relocations if symbol in self._targets(section))
        groups = (self._group_of.get(section) for section in users)
        signatures = (group and self._file.symbols[self._file.sections[group].info].name for group in groups)
        return all(name and portable_name(name) not in other.groups for name in signatures)

    def is_compilers_choice(self, name: str, other: "Linkage") -> bool:
        """Whether the other object lacks it only since one of them has inlined more."""
        symbol = self.symbols[name]
        if not symbol.section:
            return bool(RUNTIME_SYMBOL.match(name)) or self._only_inline_functions_need(symbol, other)
        group = self._group_of.get(symbol.section)
        return group is not None and group in self._referred and not name.startswith("_ZGV")

    def _calls_from(self, section: int) -> Counter[str]:
        """What this code and its callees refer to in other objects, as often as there are ways to it."""
        if section not in self._calls:
            self._calls[section] = found = Counter[str]()
            for target in self._targets(section):
                if not target.section and not RUNTIME_SYMBOL.match(target.name):
                    found[target.name] += 1
                elif target.section > 0 and self._file.sections[target.section].flags & objects.EXECUTE:
                    is_own_work = target.section != section and _REGISTERS_KERNELS not in self._name_of(target.section)
                    found.update(self._calls_from(target.section) if is_own_work else ())
        return self._calls[section]

    def _name_of(self, section: int) -> str:
        return self._file.sections[section].name

    @property
    def start_up(self) -> Counter[str]:
        """How many entries each list has, and what they call."""
        found = Counter[str]()
        for number, section in enumerate(self._file.sections):
            if section.kind in objects.START_UP_LISTS:
                found[f"entries in {section.name}"] += len(self._file.relocations.get(number, ()))
                found.update({f"calls of {name} at start-up": n for name, n in self._calls_from(number).items()})
        return found

    @property
    def named_sections(self) -> dict[str, tuple[int, bytes]]:
        """The size and the bytes of those that no ordinary code or data lies in."""
        found: dict[str, tuple[int, bytes]] = {}
        for each in self._file.sections:
            if each.is_content and each.kind not in objects.START_UP_LISTS and not _ORDINARY_SECTION.match(each.name):
                size, data = found.get(each.name, (0, b""))
                found[each.name] = size + each.size, data + each.data
        return found


def _symbol_differences(plain: Linkage, ours: Linkage) -> Iterator[str]:
    for name in sorted(plain.symbols.keys() | ours.symbols.keys()):
        if name in plain.symbols and name in ours.symbols:
            if plain.kind(name) != ours.kind(name):
                yield f"the symbol {name} is a {ours.kind(name)}, not a {plain.kind(name)}"
        elif name in plain.symbols and not plain.is_compilers_choice(name, ours):
            yield f"the symbol {name}, a {plain.kind(name)}, is missing"
        elif name in ours.symbols and not ours.is_compilers_choice(name, plain):
            yield f"the symbol {name}, a {ours.kind(name)}, is one too many"


def linkage_differences(plain: Linkage, ours: Linkage) -> Iterator[str]:
    yield from _symbol_differences(plain, ours)
    before, after = plain.start_up, ours.start_up
    yield from (
        f"it has {after[what]} {what}, not {before[what]}" for what in before | after if before[what] != after[what]
    )
    theirs, own = plain.named_sections, ours.named_sections
    for name in sorted(name for name in theirs.keys() | own.keys() if theirs.get(name) != own.get(name)):
        how = "is missing" if name not in own else "has other contents" if name in theirs else "is one too many"
        yield f"the section {name} {how}"
