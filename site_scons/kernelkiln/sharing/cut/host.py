"""A unit's host object as a graph of sections, and the object that holds some of them.

The unit is compiled with a section for each function and variable. The compiler has done all name lookup, so the
relocations say exactly what each needs.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from kernelkiln.compilers.gcc import objects, sframe, unwind_tables
from kernelkiln.compilers.gcc.objects import ObjectFile, Relocation, Symbol
from kernelkiln.compilers.gcc.unwind_tables import read_records, records_of
from kernelkiln.compilers.nvcc.stub import FATBIN_SECTION, REGISTRATIONS

ADDRESS_BYTES = 8
_X86_RELATIVE = 2
# In these lists of debug information, two zeros would end the list.
_RANGE_LISTS = (".debug_ranges", ".debug_loc")


def find_pools(file: ObjectFile) -> dict[int, list[int]]:
    """The sections that hold addresses for many functions, and where each entry starts.

    gcc labels its constants. clang has only the types that handlers catch there, which exception tables refer to.
    """
    data = {n for n in file.relocations if file.sections[n].flags & (objects.ALLOC | objects.EXECUTE) == objects.ALLOC}
    candidates, starts = data - {symbol.section for symbol in file.symbols if symbol.is_entity}, defaultdict(set)
    for symbol in file.symbols:
        if symbol.section in candidates and symbol.name.startswith(".LC"):
            starts[symbol.section].add(symbol.value)
    for section in (n for n in candidates - starts.keys() if file.sections[n].name == ".data"):
        users = (n for n, own in file.relocations.items() if any(file.symbols[r[2]].section == section for r in own))
        if all(file.sections[n].name.startswith(".gcc_except_table") for n in users):
            starts[section] = {at for at, *_ in file.relocations[section]}
    return {section: sorted(found) for section, found in starts.items()}


class HostGraph:
    """A node is a section's number, or one beyond them for a slot. `symbols` are the entities of each section.

    A slot is an address in a section that serves many functions: an entry in the stub's table of registrations, or in
    a pool of constants. To keep that section is not to keep what its slots point to.
    """

    def __init__(self, file: ObjectFile) -> None:
        self.file = file
        self.entities = [symbol for symbol in file.symbols if symbol.is_entity]
        self.symbols: dict[int, list[Symbol]] = {}
        for symbol in self.entities:
            self.symbols.setdefault(symbol.section, []).append(symbol)
        self.grouped = {section for members in file.groups.values() for section in members}
        self.loaded = {
            n for n, section in enumerate(file.sections) if section.is_content and section.flags & objects.ALLOC
        }
        self._frames = {n: read_records(file, n) for n in self.loaded if file.sections[n].name == unwind_tables.SECTION}
        self._sframes = {n for n in self.loaded if file.sections[n].name == sframe.SECTION}
        self.loaded -= self._frames.keys() | self._sframes
        self._slots: dict[int, dict[int, int]] = defaultdict(dict)
        self._node_count = len(file.sections)
        table = next(symbol.section for symbol in self.entities if symbol.name.endswith(REGISTRATIONS))
        self.registrations = [self._new_slot(table, at) for at, *_ in sorted(file.relocations.get(table, ()))]
        self._pools = self._find_pools()
        self.refers: dict[int, set[int]] = defaultdict(set)
        self._undefined: dict[int, set[int]] = defaultdict(set)
        self._follow_relocations()
        self._tie_companions()
        referred = {to for relocations in file.relocations.values() for _, _, to, _ in relocations}
        # The assembler's own labels were kept only to tell constants apart.
        self._named = [
            (number, symbol.section)
            for number, symbol in enumerate(file.symbols)
            if symbol.name and not symbol.name.startswith(".L") and (symbol.section or number not in referred)
        ]

    def _new_slot(self, section: int, offset: int) -> int:
        self._slots[section][offset] = self._node_count
        self._node_count += 1
        return self._node_count - 1

    def _find_pools(self) -> dict[int, list[int]]:
        """Where each constant of a pool starts. One that is a single address is only ever loaded from where it lies."""
        pools = find_pools(self.file)
        for section, offsets in pools.items():
            for start, end in zip(offsets, [*offsets[1:], self.file.sections[section].size], strict=True):
                if end - start == ADDRESS_BYTES:
                    self._new_slot(section, start)
        return pools

    def _targets(self, relocation: Relocation, in_code: bool = False) -> list[int]:
        _, kind, to, addend = relocation
        symbol = self.file.symbols[to]
        if symbol.section not in self._pools:
            return [symbol.section] if symbol.section > 0 else []
        # An x86 instruction counts from its own end, which is 4 to 8 bytes on.
        is_relative = in_code and self.file.machine == objects.X86_64 and kind == _X86_RELATIVE
        offsets, slots = self._pools[symbol.section], self._slots[symbol.section]
        places = (symbol.value + addend + more for more in ((4, 8) if is_relative else (0,)))
        starts = (offsets[bisect.bisect_right(offsets, place) - 1] for place in places)
        return [symbol.section, *(slots[start] for start in starts if start in slots)]

    def _follow_relocations(self) -> None:
        for section in self.loaded & self.file.relocations.keys():
            slots, in_code = self._slots.get(section, {}), bool(self.file.sections[section].flags & objects.EXECUTE)
            for relocation in self.file.relocations[section]:
                node = slots.get(relocation[0], section)
                self.refers[node].update(self._targets(relocation, in_code))
                if not self.file.symbols[relocation[2]].section:
                    self._undefined[node].add(relocation[2])
        for records in self._frames.values():
            by_start = {record.start: record for record in records}
            for record in records:
                if record.common is not None:
                    relocations = (*record.relocations, *by_start[record.common].relocations)
                    self.refers[record.function].update(node for each in relocations for node in self._targets(each))

    def _tie_companions(self) -> None:
        """A linker keeps or drops a group as a whole, and a section that describes another goes with it."""
        for group, members in self.file.groups.items():
            self.refers[group].update(member for member in members if self.file.sections[member].is_content)
            for member in members:
                self.refers[member].add(group)
        for number, section in enumerate(self.file.sections):
            if section.is_content and section.flags & objects.LINK_ORDER:
                self.refers[section.link].add(number)

    def is_variable(self, symbol: Symbol) -> bool:
        """Whether the program can write it."""
        section = self.file.sections[symbol.section]
        return bool(section.flags & objects.WRITE) and ".rel.ro" not in section.name

    def slots_of(self, section: int) -> Collection[int]:
        """Their offsets."""
        return self._slots.get(section, ())

    def undefined_in(self, nodes: Iterable[int]) -> list[Symbol]:
        """What these refer to in other objects."""
        return [self.file.symbols[to] for to in sorted({to for node in nodes for to in self._undefined.get(node, ())})]

    def reach(self, roots: Iterable[int], known: Collection[int] = ()) -> set[int]:
        """All that the roots need, with the `known` nodes, which need nothing outside themselves."""
        reached, pending = set(known), list(roots)
        while pending:
            if (node := pending.pop()) not in reached:
                reached.add(node)
                pending += self.refers.get(node, ())
        return reached

    def _unloaded(self, nodes: Collection[int]) -> list[int]:
        """Comments, notes and debug information, less what goes with a section that is left out."""
        sections = self.file.sections
        with_code = {n for group in self.file.groups.values() if not self.loaded.isdisjoint(group) for n in group}
        return [
            number
            for number, section in enumerate(sections)
            if section.is_content
            and not section.flags & objects.ALLOC
            and (number in nodes or not (number in with_code or section.flags & objects.LINK_ORDER))
        ]

    def _as_if_discarded(self, section: int, has: Callable[[int, Symbol], bool]) -> list[Relocation]:
        """Debug information about a neighbour's code gets the address that a linker gives code that it discards."""
        symbols, relocations = self.file.symbols, self.file.relocations.get(section, ())
        kept = {to for to in {each[2] for each in relocations} if has(to, symbols[to])}
        if self.file.sections[section].name in _RANGE_LISTS:
            return [each if each[2] in kept else (each[0], each[1], 0, 1) for each in relocations]
        return [each for each in relocations if each[2] in kept]

    def object_of(self, nodes: Collection[int], rename: Callable[[bytes], bytes], registered: Iterable[str]) -> bytes:
        """With an empty fatbin. Of the strings that the program can read, only the `registered` names are renamed."""
        file, loaded, unloaded = self.file, self.loaded.intersection(nodes), self._unloaded(nodes)
        names = [name for name in map(str.encode, registered) if rename(name) != name]
        contents = {number: rename(file.sections[number].data) for number in unloaded}
        for number in loaded:
            data = b"" if file.sections[number].name == FATBIN_SECTION else file.sections[number].data
            for name in names if rename(data) != data else ():
                data = data.replace(name, rename(name))
            contents[number] = data
        relocations: dict[int, Sequence[Relocation]] = {n: file.relocations.get(n, ()) for n in loaded}
        for section in loaded & self._slots.keys():
            slots = self._slots[section]
            relocations[section] = [each for each in relocations[section] if slots.get(each[0], section) in nodes]
        for section, records in self._frames.items():
            contents[section], relocations[section] = records_of(records, file.sections[section].data, loaded)
        for section in self._sframes:
            contents[section], relocations[section] = sframe.part_for(file, section, loaded)
        needed = {to for own in relocations.values() for _, _, to, _ in own}
        for section in unloaded:
            relocations[section] = self._as_if_discarded(section, lambda to, s: to in needed or s.section in contents)
            needed.update(to for _, _, to, _ in relocations[section])
        symbols = needed.union(number for number, section in self._named if section <= 0 or section in contents)
        return file.part(contents, relocations, symbols, rename)
