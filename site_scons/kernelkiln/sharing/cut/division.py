"""Dividing a compiled unit among its members.

A member gets what its text defines, what the headers define for every file, and all that those need. What several
members need is copied for each, as it would have been compiled for each. What none needs is dropped: it is local or
inline, so no other object can count on it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from kernelkiln.compilers.gcc import objects
from kernelkiln.compilers.gcc.mangling import kernel_of_stub, read_name, short
from kernelkiln.compilers.gcc.objects import Symbol
from kernelkiln.compilers.nvcc.ptx import Module
from kernelkiln.compilers.nvcc.stub import FATBIN_SECTION
from kernelkiln.sharing.cut import account
from kernelkiln.sharing.cut.account import CannotCut
from kernelkiln.sharing.cut.host import HostGraph
from kernelkiln.sharing.cut.kernels import is_mark, named_by_headers
from kernelkiln.sharing.cut.owners import Anchor, SymbolOwners
from kernelkiln.sharing.fusing.shared_text import SharedText

# The stub brings in static functions and variables that begin with this.
_OF_NVCC = "__nv_"
_INLINE = re.compile(r"\b(?:inline|__inline|__inline__|constexpr)\b")
# Where CUB's headers name this kernel, they instantiate it.
_IN_ALL_WITH_CUB = "EmptyKernel"


class Share(NamedTuple):
    """One member's nodes of the host object, and its names in each architecture's PTX."""

    host: set[int]
    devices: list[set[str]]


class Compiled(NamedTuple):
    """A unit's results. `registered` are the device's names for the host's registrations.

    It `keeps_unused_statics` if plain nvcc's host compile would, as gcc's does when it does not optimise.
    """

    host: HostGraph
    modules: Sequence[Module]
    registered: Sequence[str]
    keeps_unused_statics: bool


class Division:
    """Raises `CannotCut`.

    By section, `owners` has its member and `on_device` its names there. `left_to_others` has the members that declare
    each instance `extern`.
    """

    def __init__(self, labels: Sequence[str], names: SymbolOwners, compiled: Compiled, headers: SharedText) -> None:
        self.labels, self.names, self.compiled, self._headers = labels, names, compiled, headers
        self._host, self._modules = compiled.host, compiled.modules
        self._registrations = dict(zip(compiled.registered, self._host.registrations, strict=True))
        self.on_device = self._device_names()
        self._roots: list[set[int]] = [set() for _ in labels]
        self._anchors: set[int] = set()
        self.owners: dict[int, int] = {}
        self.left_to_others: dict[str, set[int]] = defaultdict(set)
        self._follow_anchors()
        self._common_roots = self._attribute_symbols()
        account.check_sections(self._host.file, self._host.slots_of)
        account.check_symbols(self._host.file)
        account.check_start_up(self._host, self.owners, self.on_device)

    def _own(self, section: int, position: int) -> None:
        if self.owners.setdefault(section, position) != position:
            both = f"{self.labels[self.owners[section]]} and {self.labels[position]}"
            raise CannotCut(f"{both} both define {short(self._host.symbols[section][0].name)}")

    def _follow_anchors(self) -> None:
        host = self._host
        for symbol in host.entities:
            if not (anchor := self.names.note_anchor(symbol.name)):
                continue
            kind, position = anchor
            self._anchors.add(symbol.section)
            defined = host.refers[symbol.section] & host.symbols.keys()
            if kind is not Anchor.CLASS and bool(defined) != (kind is Anchor.DEFINED):
                raise CannotCut(
                    f"an instantiation that {self.labels[position]} asks for was not found in the compiled code"
                )
            for section in defined if kind is Anchor.DEFINED else ():
                self._own(section, position)
                self._roots[position].add(section)
            for undefined in host.undefined_in([symbol.section]) if kind is Anchor.EXTERN else ():
                self.left_to_others[undefined.name].add(position)
        if len(self._anchors) != self.names.anchor_count:
            raise CannotCut("the host compiler dropped the marker of an explicit instantiation")

    def _is_kept_unused(self, symbol: Symbol) -> bool:
        """Whether plain nvcc's object has this local symbol of the headers, even if nothing refers to it."""
        name, is_function = read_name(symbol.name), symbol.info == objects.FUNCTION
        if name.is_templated or name.is_in_function or not name.path:
            return False
        if not self.compiled.keeps_unused_statics:
            may_pull_in = not is_function and symbol.section in self._host.file.relocations
            return may_pull_in and any("volatile" in lead for lead in self._headers.leads(name.path[-1]))
        if name.path[-1].startswith(_OF_NVCC):
            return True
        if not is_function:
            return self._headers.has(name.path[-1])
        static = [lead for lead in self._headers.leads(name.path[-1]) if "static" in lead.split() and "=" not in lead]
        are_inline = {bool(_INLINE.search(lead)) for lead in static}
        if len(are_inline) > 1:
            raise CannotCut(f"it is not clear whether every file has {short(symbol.name)}")
        return are_inline == {False}

    def _check_that_headers_define(self, symbol: Symbol) -> None:
        """Files that are linked together can all have a definition only if it is weak, or in an unnamed namespace."""
        path = read_name(symbol.name).path
        may_be_in_all = symbol.binding != objects.GLOBAL or "" in path
        if not (may_be_in_all and path and self._headers.has(path[-1]) and path[-1] not in self.names.defined_names):
            raise CannotCut(f"it is not clear which file defines {short(symbol.name)}")

    def _attribute_symbols(self) -> set[int]:
        """Give members their symbols. Returns the sections that the headers make every file have."""
        host, common = self._host, set()
        anchored = {symbol.name: owner for section, owner in self.owners.items() for symbol in host.symbols[section]}
        for symbol in host.entities:
            if symbol.section in self._anchors or symbol.name in anchored:
                continue
            is_local = symbol.binding == objects.LOCAL
            owner = anchored.get(kernel_of_stub(symbol.name) or "", self.names.owner(symbol.name))
            if owner is None and symbol.info & 0xF == objects.FUNCTION and not is_local:
                owner = self.names.c_function_owner(symbol.name)
            if owner is not None:
                self._own(symbol.section, owner)
                if not is_local or self.compiled.keeps_unused_statics:
                    self._roots[owner].add(symbol.section)
            elif is_local and self._is_kept_unused(symbol):
                common.add(symbol.section)
            elif not is_local and symbol.section not in host.grouped:
                self._check_that_headers_define(symbol)
                common.add(symbol.section)
        sections = ((number, host.file.sections[number]) for number in host.loaded)
        kinds = (*objects.START_UP_LISTS, objects.NOTE)
        return common | {number for number, each in sections if each.kind in kinds or each.name == FATBIN_SECTION}

    def _device_names(self) -> dict[int, list[str]]:
        """By the section of a kernel's stub or a variable's shadow, its name on the device."""
        found, refers, symbols = defaultdict(list), self._host.refers, self._host.symbols
        for name, slot in self._registrations.items():
            named = {section for function in refers[slot] for section in refers[function] - {function}}
            # The personality routine's address comes with any function's unwind record.
            for section in (each for each in named & symbols.keys() if not symbols[each][0].name.startswith("DW.ref.")):
                found[section].append(name)
        return found

    def _share(self, host_roots: Iterable[int], device_roots: Iterable[str], known: Share | None = None) -> Share:
        """A kernel or variable is kept with its registration, and is in every architecture's PTX or in none."""
        known = known or Share(set(), [set() for _ in self._modules])
        host, names = self._host.reach(host_roots, known.host), set(device_roots)
        while True:
            names.update(name for section in host & self.on_device.keys() for name in self.on_device[section])
            devices = [module.reach(names) | own for module, own in zip(self._modules, known.devices, strict=True)]
            slots = {self._registrations[name] for name in names.union(*devices) & self._registrations.keys()}
            if slots <= host:
                return Share(host, devices)
            host = self._host.reach(slots, host)

    @cached_property
    def _instantiated(self) -> set[str]:
        """All kernels, and the variables that the host knows."""
        kernels = (name for module in self._modules for name in module.kernels)
        return {name for name in (*kernels, *self._registrations) if not is_mark(name)}

    def _instantiated_in(self, share: Share) -> set[str]:
        registered = (name for name, slot in self._registrations.items() if slot in share.host)
        return self._instantiated.intersection(set(registered).union(*share.devices))

    @cached_property
    def common(self) -> Share:
        """What every member has."""
        return self._share(self._common_roots, ())

    def _shares_with(self, names: Sequence[Iterable[str]]) -> list[Share]:
        """Each member's, with these kernels and device variables."""
        return [self._share(roots, own, self.common) for roots, own in zip(self._roots, names, strict=True)]

    def shares_as_alone(self, passes: Sequence[Sequence[set[str] | None]]) -> tuple[list[Share], list[str | None]]:
        """From the names that each pass finds in each member alone. Gives any doubt of a share too."""
        by_member = list(zip(*passes, strict=True))
        names = [set[str]().union(*filter(None, found)) for found in by_member]
        shares, doubts = self._shares_with(names), list[str | None]()
        for found, own, share in zip(by_member, names, shares, strict=True):
            differing = (
                "has different kernels when it is compiled alone" if self._instantiated_in(share) != own else None
            )
            doubts.append("does not compile by itself" if None in found else differing)
        return shares, doubts

    def _names_by_owner(self) -> dict[int | None, set[str]]:
        """The headers have what is no template's instance and no member's."""
        owners = {name: self.owners.get(section) for section, names in self.on_device.items() for name in names}
        found: dict[int | None, set[str]] = defaultdict(set)
        for name in self._instantiated:
            owner, read = owners.get(name), read_name(name)
            owner = self.names.owner(name) if owner is None else owner
            if owner is not None or not (read.is_templated or read.is_in_function):
                found[owner].add(name)
        return found

    def shares_by_reach(self) -> tuple[list[Share], list[str | None]]:
        """Where the members were not compiled alone, each has the kernels that it launches. Gives any doubt of that."""
        by_owner = self._names_by_owner()
        of_headers = set().union(*map(named_by_headers, self._modules))
        of_all = by_owner[None] | {name for name in of_headers if read_name(name).path[-1:] == (_IN_ALL_WITH_CUB,)}
        shares = self._shares_with([by_owner[position] | of_all for position in range(len(self.labels))])
        reached = list(map(self._instantiated_in, shares))
        if unused := self._instantiated.difference(*reached):
            raise CannotCut(f"no code uses an instance of {short(min(unused))}, so it is not clear which file has it")
        # The headers may have instantiated it, or only declared it.
        lacking = (min(of_headers - own, default=None) for own in reached)
        return shares, [name and f"may have an instance of {short(name)} that the headers name" for name in lacking]
