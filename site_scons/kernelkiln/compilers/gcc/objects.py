"""Reading and writing relocatable ELF files, 64-bit and little-endian. Workers have no library for that."""

import mmap
import struct
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
# A relocation's offset, type, symbol and addend.
_RELOCATION = struct.Struct("<QIIq")
Relocation = tuple[int, int, int, int]

PROGBITS, SYMTAB, STRTAB, RELA, NOTE, NOBITS, REL, GROUP, SYMTAB_SHNDX = 1, 2, 3, 4, 7, 8, 9, 17, 18
INIT_ARRAY, FINI_ARRAY = 14, 15
START_UP_LISTS = (INIT_ARRAY, FINI_ARRAY)
WRITE, ALLOC, EXECUTE, INFO_LINK, LINK_ORDER, IN_GROUP = 0x1, 0x2, 0x4, 0x40, 0x80, 0x200
LOCAL, GLOBAL, WEAK = 0, 1, 2
HIDDEN = 2
OBJECT, FUNCTION, FILE, TLS = 1, 2, 4, 6
X86_64, AARCH64 = 62, 183
# Each machine's relocations for an address, and for a distance in 32 bits.
ADDRESSING = {X86_64: (1, 2), AARCH64: (257, 261)}
_COMDAT = struct.pack("<I", 1)
_FIRST_RESERVED, _EXTENDED, _RESERVED_END = 0xFF00, 0xFFFF, 0x10000
# These tables are written anew. Those of LLVM are only hints, and name symbols by their numbers.
_TABLES = (0, SYMTAB, STRTAB, RELA, GROUP, SYMTAB_SHNDX, 0x6FFF4C03, 0x6FFF4C09)


class UnknownObject(Exception):
    """The file is not of the kind that this module reads."""


class Section(NamedTuple):
    """A section's header and its bytes."""

    name: str
    kind: int
    flags: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int
    data: bytes

    @property
    def is_content(self) -> bool:
        return self.kind not in _TABLES


class Symbol(NamedTuple):
    """`section` is 0 if it is undefined, and negative for a reserved number, such as that of absolute symbols."""

    name: str
    info: int
    other: int
    section: int
    value: int
    size: int

    @property
    def binding(self) -> int:
        return self.info >> 4

    @property
    def is_entity(self) -> bool:
        """Whether it names a function or a variable that is defined here."""
        return self.info & 0xF in (OBJECT, FUNCTION, TLS) and self.section > 0


def string_at(table: bytes, offset: int) -> str:
    return table[offset : table.index(b"\0", offset)].decode("latin-1")


def section_headers(data: bytes | mmap.mmap) -> tuple[int, list[tuple[int, ...]], bytes]:
    """Where the sections' headers are, those headers, and the sections' names. Large counts stand in the first."""
    identity, *_, start, _, _, _, _, _, count, names_at = _HEADER.unpack_from(data)
    if not identity.startswith(b"\x7fELF\2\1"):
        raise UnknownObject("it is no 64-bit little-endian ELF file")
    first = _SECTION.unpack_from(data, start)
    headers = list(_SECTION.iter_unpack(data[start : start + (count or first[5]) * _SECTION.size]))
    offset, size = headers[first[6] if names_at == _EXTENDED else names_at][4:6]
    return start, headers, data[offset : offset + size]


def _headers(data: bytes | mmap.mmap) -> tuple[int, list[tuple[int, ...]], bytes]:
    """Those of an object that can be rewritten."""
    start, headers, names = section_headers(data)
    if _HEADER.unpack_from(data)[1] != 1:
        raise UnknownObject("it is no relocatable object")
    if b"\0.gnu.lto_" in names or b"\0.llvm.lto" in names:
        raise UnknownObject("it holds code for link-time optimisation")
    return start, headers, names


def replace_section(path: str, name: str, content: bytes) -> None:
    """Give a section without relocations other bytes. They go to the end of the file, and all else stays."""
    with open(path, "r+b") as stream:
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            (start, headers, names), end = _headers(data), len(data)
        (number,) = (number for number, header in enumerate(headers) if string_at(names, header[0]) == name)
        header = list(headers[number])
        header[4:6] = end + -end % max(header[8], 1), len(content)
        stream.seek(header[4])
        stream.write(content)
        stream.seek(start + number * _SECTION.size)
        stream.write(_SECTION.pack(*header))


def _symbols_in(data: bytes | mmap.mmap, headers: Sequence[tuple[int, ...]], with_locals: bool = True) -> list[Symbol]:
    """The table's own header has the number of its local symbols, which come first."""

    def content(header: tuple[int, ...]) -> bytes:
        return data[header[4] : header[4] + header[5]]

    table = next(header for header in headers if header[1] == SYMTAB)
    names, first = content(headers[table[6]]), 0 if with_locals else table[7]
    extended = memoryview(next((content(header) for header in headers if header[1] == SYMTAB_SHNDX), b"")).cast("I")
    entries, symbols = SYMBOL.iter_unpack(content(table)[first * SYMBOL.size :]), []
    for number, (name, info, other, section, value, size) in enumerate(entries, first):
        if section >= _FIRST_RESERVED:
            section = extended[number] if section == _EXTENDED else section - _RESERVED_END
        symbols.append(Symbol(string_at(names, name), info, other, section, value, size))
    return symbols


def exported_symbols(path: Path) -> list[Symbol]:
    """An object's global and weak ones. Nothing else of it is read."""
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _symbols_in(data, _headers(data)[1], with_locals=False)


class ObjectFile:
    """`relocations` are by the section that they apply to, and `groups` give each group's sections."""

    def __init__(self, data: bytes) -> None:
        _, headers, names = _headers(data)
        self._header = _HEADER.unpack_from(data)
        self.machine: int = self._header[2]
        self.sections = [
            Section(string_at(names, name), kind, flags, size, link, info, alignment, entry_size, b"")
            if kind in (0, NOBITS)
            else Section(
                string_at(names, name), kind, flags, size, link, info, alignment, entry_size, data[at : at + size]
            )
            for name, kind, flags, _, at, size, link, info, alignment, entry_size in headers
        ]
        if any(section.kind == REL for section in self.sections):
            raise UnknownObject("its relocations have no addends")
        self.symbols = _symbols_in(data, headers)
        self.relocations: dict[int, Sequence[Relocation]] = {
            section.info: list(_RELOCATION.iter_unpack(section.data))
            for section in self.sections
            if section.kind == RELA
        }
        self.groups = {
            number: list(memoryview(section.data).cast("I")[1:])
            for number, section in enumerate(self.sections)
            if section.kind == GROUP
        }

    def add_symbol(self, symbol: Symbol) -> int:
        self.symbols.append(symbol)
        return len(self.symbols) - 1

    def add_group(self, signature: int) -> int:
        """Of the groups whose symbols have one name, a linker keeps the first."""
        number = self.add_section(Section(".group", GROUP, 0, 0, 0, signature, 4, 4, _COMDAT))
        self.groups[number] = []
        return number

    def add_section(self, section: Section, group: int | None = None) -> int:
        self.sections.append(section if group is None else section._replace(flags=section.flags | IN_GROUP))
        if group is not None:
            self.groups[group].append(len(self.sections) - 1)
        return len(self.sections) - 1

    def add_relocations(self, section: int, relocations: Sequence[Relocation]) -> None:
        if section not in self.relocations:
            name, flags = f".rela{self.sections[section].name}", INFO_LINK | self.sections[section].flags & IN_GROUP
            self.add_section(Section(name, RELA, flags, 0, 0, section, 8, _RELOCATION.size, b""))
        self.relocations[section] = [*self.relocations.get(section, ()), *relocations]

    def encode(self) -> bytes:
        contents = {number: section.data for number, section in enumerate(self.sections) if section.is_content}
        return self.part(contents, self.relocations, range(len(self.symbols)), bytes)

    def part(
        self,
        contents: Mapping[int, bytes],
        relocations: Mapping[int, Sequence[Relocation]],
        symbols: Collection[int],
        rename: Callable[[bytes], bytes],
    ) -> bytes:
        """An object of these sections and symbols, by their numbers here. `rename` keeps the length of what it gets."""
        groups = [group for group, members in self.groups.items() if any(member in contents for member in members)]
        kept = sorted({*contents, *groups})
        places = {old: new for new, old in enumerate(kept, 1)}
        relocated = [old for old in kept if relocations.get(old)]
        table_places = {old: new for new, old in enumerate(relocated, len(kept) + 1)}
        symbol_table = len(kept) + len(relocated) + 1
        signatures = (self.sections[group].info for group in groups)
        order = sorted({0, *symbols, *signatures}, key=lambda old: (self.symbols[old].binding != LOCAL, old))
        numbers = {old: new for new, old in enumerate(order)}

        written = []
        for old in kept:
            section = self.sections[old]
            if section.kind == GROUP:
                members = [
                    table[each] for each in self.groups[old] for table in (places, table_places) if each in table
                ]
                data = section.data[:4] + struct.pack(f"<{len(members)}I", *members)
                written.append(section._replace(link=symbol_table, info=numbers[section.info], data=data))
            else:
                written.append(section._replace(link=places.get(section.link, 0), data=contents[old]))
        tables = {section.info: section for section in self.sections if section.kind == RELA}
        for old in relocated:
            data = b"".join(
                _RELOCATION.pack(at, kind, numbers[to], addend) for at, kind, to, addend in relocations[old]
            )
            written.append(tables[old]._replace(link=symbol_table, info=places[old], data=data))
        chosen = [self.symbols[old] for old in order]
        chosen = [s._replace(section=places.get(s.section, 0)) if s.section > 0 else s for s in chosen]
        return self._file([*written, *_symbol_tables(chosen, symbol_table, rename)], rename)

    def _file(self, sections: Sequence[Section], rename: Callable[[bytes], bytes]) -> bytes:
        count = len(sections) + 2
        names, offsets = _string_table([*(section.name for section in sections), ".shstrtab"])
        sections = [*sections, Section(".shstrtab", STRTAB, 0, 0, 0, 0, 1, 0, rename(names))]
        is_large = count >= _FIRST_RESERVED
        body = bytearray(_HEADER.size)
        headers = [_SECTION.pack(0, 0, 0, 0, 0, count * is_large, (count - 1) * is_large, 0, 0, 0)]
        for section, name in zip(sections, offsets, strict=True):
            body += bytes(-len(body) % max(section.alignment, 1))
            size = section.size if section.kind == NOBITS else len(section.data)
            headers.append(_SECTION.pack(name, section.kind, section.flags, 0, len(body), size, *section[4:8]))
            body += section.data
        body += bytes(-len(body) % 8)
        counts = (0, _EXTENDED) if is_large else (count, count - 1)
        _HEADER.pack_into(body, 0, *self._header[:6], len(body), *self._header[7:12], *counts)
        return b"".join([body, *headers])


def _string_table(names: Iterable[str]) -> tuple[bytes, list[int]]:
    table, offsets = bytearray(1), []
    for name in names:
        offsets.append(len(table) if name else 0)
        table += name.encode("latin-1") + b"\0" if name else b""
    return bytes(table), offsets


def _symbol_tables(symbols: Sequence[Symbol], place: int, rename: Callable[[bytes], bytes]) -> list[Section]:
    """The symbols' table, which gets the number `place`, and those that go with it."""
    names, offsets = _string_table(symbol.name for symbol in symbols)
    entries = b"".join(
        SYMBOL.pack(name, s.info, s.other, _EXTENDED if s.section >= _FIRST_RESERVED else s.section & 0xFFFF, *s[4:])
        for name, s in zip(offsets, symbols, strict=True)
    )
    local_count = sum(symbol.binding == LOCAL for symbol in symbols)
    tables = [
        Section(".symtab", SYMTAB, 0, 0, place + 1, local_count, 8, SYMBOL.size, entries),
        Section(".strtab", STRTAB, 0, 0, 0, 0, 1, 0, rename(names)),
    ]
    extended = [symbol.section if symbol.section >= _FIRST_RESERVED else 0 for symbol in symbols]
    if any(extended):
        data = struct.pack(f"<{len(extended)}I", *extended)
        tables.append(Section(".symtab_shndx", SYMTAB_SHNDX, 0, 0, place, 0, 4, 4, data))
    return tables
