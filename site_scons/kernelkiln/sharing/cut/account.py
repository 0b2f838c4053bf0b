"""What a unit's object may hold. Anything else cannot be given to one member, or to all, so the unit is refused."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from kernelkiln.compilers.gcc import objects, sframe
from kernelkiln.compilers.gcc.mangling import read_name, short
from kernelkiln.compilers.gcc.objects import ObjectFile, Symbol
from kernelkiln.sharing.cut.host import HostGraph

# The compiler makes one of these for each function or variable. Under the bare name, one serves many.
_CODE_OR_DATA = r"\.(?:text|l?data(?:\.rel(?:\.ro)?(?:\.local)?)?|l?rodata|l?bss|tdata|tbss|gcc_except_table)"
_SERVES_MANY = re.compile(_CODE_OR_DATA)
_KNOWN_SECTION = re.compile(
    rf"{_CODE_OR_DATA}(?:\..*)?|\.(?:init|fini)_array(?:\.\d+)?|\.eh_frame|\.sframe|\.z?debug_\w+|\.comment"
    r"|\.note\.(?:GNU-stack|gnu\.property)|\.(?:gnu|ARM)\.attributes"
    r"|\.nvFatBinSegment|\.nv_fatbin|__nv_module_id|__nv_managed_data__"
)
# clang makes one for each variable. Only that of an inline variable or a template's has an entry in the list.
_STARTS_ONE_VARIABLE = "__cxx_global_var_init"
_GUARD = "_ZGV"
# gcc numbers the lines that share an address with absolute labels.
_DEBUG_VIEW = ".LVU"
# nvcc's pointers for extended lambdas start as zeros, and the number of a locale's facet starts with no code.
_HAS_NO_START_UP_CODE = re.compile(r"__nv_hdl_helper|^_ZGVNSt.*2idE$")


class CannotCut(Exception):
    """Some part of the unit belongs to no one member, and not to all. The argument says which."""


def check_sections(file: ObjectFile, slots: Callable[[int], Collection[int]]) -> None:
    """Each is one function's or variable's, has no address of any, or is a table that is cut entry by entry.

    `slots` gives the offsets of a section's entries, if it is such a table.
    """
    starts = defaultdict(set)
    for symbol in (symbol for symbol in file.symbols if symbol.is_entity):
        starts[symbol.section].add(symbol.value)
    for number, section in enumerate(file.sections):
        if section.name == sframe.SECTION:
            sframe.check_version(section.data)
        addresses = (at for at, *_ in file.relocations.get(number, ()) if at not in slots(number))
        is_mixed = len(starts[number]) > 1 or (_SERVES_MANY.fullmatch(section.name) and next(addresses, -1) >= 0)
        if section.is_content and (is_mixed or not _KNOWN_SECTION.fullmatch(section.name)):
            raise CannotCut(f"the section {section.name[:60]} may hold entries of several files")


def check_symbols(file: ObjectFile) -> None:
    """Only assembly makes any others."""
    for symbol in file.symbols:
        is_label = symbol.binding == objects.LOCAL and (symbol.section > 0 or symbol.name.startswith(_DEBUG_VIEW))
        is_known = symbol.is_entity or is_label or not symbol.section or symbol.info == objects.FILE
        if not is_known or "@" in symbol.name:
            raise CannotCut(f"it is not clear which file defines '{symbol.name[:80]}'")


def _may_need_start_up_code(symbol: Symbol, host: HostGraph, is_members: bool) -> bool:
    """A variable that several objects may define has a guard if it does. Of any other, nothing tells."""
    name = read_name(symbol.name)
    if not host.is_variable(symbol) or name.is_in_function:
        return False
    is_unguarded_instance = name.is_templated and symbol.binding == objects.LOCAL
    may_need = is_members or is_unguarded_instance or (name.is_templated and symbol.name.startswith(_GUARD))
    return may_need and not _HAS_NO_START_UP_CODE.search(symbol.name)


def _started(host: HostGraph) -> Iterator[tuple[Symbol, bool]]:
    """Each function in a start-up list, and whether that list is in a group."""
    for number in host.loaded:
        if host.file.sections[number].kind in objects.START_UP_LISTS:
            for section in host.refers[number]:
                yield from ((symbol, number in host.grouped) for symbol in host.symbols.get(section, ()))


def check_start_up(host: HostGraph, owned: Collection[int], on_device: Collection[int]) -> None:
    """Every object gets all the start-up code, so it must be the headers' own: no member's, and no template's."""
    for symbol, is_grouped in _started(host):
        name = read_name(symbol.name)
        is_instance = (
            name.is_templated or name.is_in_function or (name.path == (_STARTS_ONE_VARIABLE,) and not is_grouped)
        )
        if is_instance or symbol.section in owned:
            raise CannotCut(f"{short(symbol.name)} runs when the program starts, and not for every file")
    for symbol in host.entities:
        if symbol.section not in on_device and _may_need_start_up_code(symbol, host, symbol.section in owned):
            raise CannotCut(f"{short(symbol.name)} may run code when the program starts, and not for every file")
