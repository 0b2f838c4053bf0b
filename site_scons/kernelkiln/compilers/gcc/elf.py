"""The host side of objects and shared libraries."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelkiln.base.errors import KilnError


@dataclass(frozen=True)
class Symbols:
    """A library's dynamic symbols.

    `unversioned` are the undefined symbols that name no library's version, as those of the C library all do.
    """

    strong: frozenset[str]
    weak: frozenset[str]
    unversioned: frozenset[str]

    @property
    def exported(self) -> frozenset[str]:
        return self.strong | self.weak


@dataclass(frozen=True)
class Needs:
    """The libraries and symbol versions that a library needs, and where it looks for them.

    With `is_rpath`, its search paths are an RPATH, which goes before LD_LIBRARY_PATH, and not a RUNPATH.
    """

    libraries: tuple[str, ...]
    versions: frozenset[str]
    search_paths: tuple[str, ...]
    is_rpath: bool


def open_elf(stream: Any, path: Path) -> Any:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    try:
        return ELFFile(stream)
    except ELFError as error:
        raise KilnError(f"{path.name} is not a whole ELF file ({error}); build it again") from None


def dynamic_symbols(path: Path) -> Symbols:
    strong, weak, unversioned = set[str](), set[str](), set[str]()
    with path.open("rb") as stream:
        elf = open_elf(stream, path)
        versions = next(elf.iter_sections("SHT_GNU_versym"), None)
        for table in elf.iter_sections("SHT_DYNSYM"):
            for index, symbol in enumerate(table.iter_symbols()):
                binding = symbol["st_info"]["bind"]
                if symbol["st_shndx"] == "SHN_UNDEF":
                    has_version = versions is not None and isinstance(versions.get_symbol(index)["ndx"], int)
                    if binding == "STB_GLOBAL" and not has_version:
                        unversioned.add(symbol.name)
                elif symbol["st_shndx"] != "SHN_ABS" and binding != "STB_LOCAL":
                    (strong if binding == "STB_GLOBAL" else weak).add(symbol.name)
    return Symbols(frozenset(strong), frozenset(weak), frozenset(unversioned))


def dynamic_needs(path: Path) -> Needs:
    with path.open("rb") as stream:
        elf = open_elf(stream, path)
        tags = [tag for section in elf.iter_sections("SHT_DYNAMIC") for tag in section.iter_tags()]
        needed = (need for section in elf.iter_sections("SHT_GNU_verneed") for need in section.iter_versions())
        paths = (getattr(tag, "runpath", None) or getattr(tag, "rpath", "") for tag in tags)
        return Needs(
            tuple(tag.needed for tag in tags if tag.entry.d_tag == "DT_NEEDED"),
            frozenset(version.name for _, versions in needed for version in versions),
            tuple(folder for joined in paths for folder in joined.split(":") if folder),
            any(tag.entry.d_tag == "DT_RPATH" for tag in tags),
        )


def debug_strings(path: Path) -> list[bytes]:
    """The texts in debug information, which names a source's folder apart from its file."""
    with path.open("rb") as stream:
        sections = map(open_elf(stream, path).get_section_by_name, (".debug_line", ".debug_line_str", ".debug_str"))
        return [text for section in sections if section for text in section.data().split(b"\0")]


def kernel_sizes(cubin: Path) -> dict[str, int]:
    """The bytes of code of each entry function."""
    entry_flag = 0x10
    with cubin.open("rb") as stream:
        tables = open_elf(stream, cubin).iter_sections("SHT_SYMTAB")
        rows = [(symbol, table.data()) for table in tables for symbol in table.iter_symbols()]
        return {
            symbol.name: symbol["st_size"]
            for index, (symbol, raw) in enumerate(rows)
            if symbol["st_info"]["type"] == "STT_FUNC" and raw[index * 24 + 5] & entry_flag
        }
