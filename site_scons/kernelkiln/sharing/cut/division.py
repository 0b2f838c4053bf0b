"""Dividing a compiled unit among its members.

A member gets what its text defines, what belongs to the headers, and all that those need. What several members need is
copied for each, as it would have been compiled for each.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from kernelkiln.compilers.gcc import objects
from kernelkiln.compilers.gcc.mangling import kernel_of_stub, read_name
from kernelkiln.compilers.gcc.objects import Symbol
from kernelkiln.compilers.nvcc.ptx import Module
from kernelkiln.sharing.cut.host import HostGraph
from kernelkiln.sharing.cut.owners import SymbolOwners
from kernelkiln.sharing.cut.unlaunched import with_unlaunched

_START_UP_LISTS = (objects.INIT_ARRAY, objects.FINI_ARRAY, objects.PREINIT_ARRAY)
_START_UP_FUNCTION = re.compile(
    r"^_GLOBAL__(?:sub_)?[ID]_|__static_initialization_and_|__tls_init|__cxx_global_var_init"
)
# Any other section with addresses in it is a list that the members' entries may be mixed in.
_ORDINARY_SECTION = re.compile(r"\.(?:text|l?data|l?rodata|tdata|gcc_except_table|nvFatBinSegment)\b")


class CannotCut(Exception):
    """Some part of the unit belongs to no one member, and not to all. The argument says which."""


class Share(NamedTuple):
    """One member's nodes of the host object, and its names in each architecture's PTX."""

    host: set[int]
    devices: list[set[str]]


def _short(symbol: str) -> str:
    return f"'{'::'.join(filter(None, read_name(symbol).path)) or symbol[:80]}'"


class Division:
    """`registered` are the device's names for the host's registrations. `in_headers` tells if they have a word."""

    def __init__(
        self,
        labels: Sequence[str],
        symbol_owners: SymbolOwners,
        host: HostGraph,
        modules: Sequence[Module],
        registered: Sequence[str],
        in_headers: Callable[[str], bool],
    ) -> None:
        self._labels, self._symbol_owners, self._host, self._modules = labels, symbol_owners, host, modules
        self._registrations = dict(zip(registered, host.registrations, strict=True))
        self._symbols: dict[int, list[Symbol]] = defaultdict(list)
        for symbol in host.entities:
            self._symbols[symbol.section].append(symbol)
        self._roots: list[set[int]] = [set() for _ in labels]
        self._anchors: set[int] = set()
        self._owners: dict[int, int] = {}
        self._follow_anchors()
        self._common_roots = self._attribute_symbols(in_headers)
        self._on_device = self._device_names()

    def _own(self, section: int, position: int) -> None:
        if self._owners.setdefault(section, position) != position:
            both = f"{self._labels[self._owners[section]]} and {self._labels[position]}"
            raise CannotCut(f"{both} both define {_short(self._symbols[section][0].name)}")
        self._roots[position].add(section)

    def _follow_anchors(self) -> None:
        for symbol in self._host.entities:
            if anchor := self._symbol_owners.note_anchor(symbol.name):
                position, holds_address = anchor
                self._anchors.add(symbol.section)
                targets = self._host.refers[symbol.section] & self._symbols.keys() if holds_address else ()
                if holds_address and not targets:
                    raise CannotCut(f"an instance that {self._labels[position]} defines is not found in the object")
                for section in targets:
                    self._own(section, position)
        if len(self._anchors) != self._symbol_owners.anchor_count:
            raise CannotCut("the host compiler dropped an anchor")

    def _attribute_symbols(self, in_headers: Callable[[str], bool]) -> set[int]:
        """Give members their symbols. Returns the sections of the strong ones that are left, which are the headers'."""
        anchored = {symbol.name: owner for section, owner in self._owners.items() for symbol in self._symbols[section]}
        common = set()
        for symbol in self._host.entities:
            if symbol.section in self._anchors or symbol.name in anchored:
                continue
            owner = anchored.get(kernel_of_stub(symbol.name) or "", self._symbol_owners.owner(symbol.name))
            if owner is None and symbol.binding == objects.GLOBAL:
                definers = self._symbol_owners.definers(symbol.name)
                if len(definers) > 1 or not (
                    definers or all(map(in_headers, filter(None, read_name(symbol.name).path)))
                ):
                    raise CannotCut(f"it is not clear which file defines {_short(symbol.name)}")
                owner = next(iter(definers), None)
                common.update([symbol.section] if owner is None else [])
            if owner is not None:
                self._own(symbol.section, owner)
        return common

    def _device_names(self) -> dict[int, list[str]]:
        """By the section of a kernel's stub or a variable's shadow, its name on the device."""
        found, refers = defaultdict(list), self._host.refers
        for name, slot in self._registrations.items():
            named = {section for function in refers[slot] for section in refers[function] - {function}}
            named &= self._symbols.keys()
            # The personality routine's address comes with any function's unwind record.
            for section in (each for each in named if not self._symbols[each][0].name.startswith("DW.ref.")):
                found[section].append(name)
        return found

    def _share(self, host_roots: Iterable[int], device_roots: Iterable[str], known: Share) -> Share:
        """A kernel or variable is kept with its registration, and is in every architecture's PTX or in none."""
        host, names = self._host.reach(host_roots, known.host), set(device_roots)
        while True:
            names.update(name for section in host & self._on_device.keys() for name in self._on_device[section])
            devices = [module.reach(names) | own for module, own in zip(self._modules, known.devices, strict=True)]
            slots = {self._registrations[name] for name in names.union(*devices) & self._registrations.keys()}
            if slots <= host:
                return Share(host, devices)
            host = self._host.reach(slots, host)

    def _headers_device_names(self, device_names: Iterable[str]) -> set[str]:
        """What is no template's instance and no member's is in every file that has the headers."""
        names = ((name, read_name(name)) for name in device_names if name in self._registrations)
        return {name for name, read in names if not read.is_templated and not read.is_in_function}

    def _check_sections(self) -> None:
        for number in self._host.loaded & self._host.file.relocations.keys():
            section = self._host.file.sections[number]
            if section.kind not in _START_UP_LISTS and not _ORDINARY_SECTION.match(section.name):
                raise CannotCut(f"the section {section.name[:60]} may hold entries of several files")

    def _start_up_subjects(self, lists: Iterable[int]) -> set[int]:
        """The functions that run at start-up, and the variables that they touch themselves."""
        refers, sections = self._host.refers, self._host.file.sections
        compilers_own = {s.section for s in self._host.entities if _START_UP_FUNCTION.search(s.name)}
        touched = {section for function in compilers_own for section in refers[function] if section in self._symbols}
        variables = {n for n in touched if sections[n].flags & objects.WRITE and ".rel.ro" not in sections[n].name}
        return variables.union(*(refers[section] for section in lists))

    def _check_start_up(self, subjects: Iterable[int], shares: Sequence[Share]) -> None:
        """Start-up code is the headers', so every object gets it. A template's variable is only its users' to start."""
        for section in subjects:
            for symbol in self._symbols.get(section, ()):
                name = read_name(symbol.name)
                if section in self._owners:
                    label = self._labels[self._owners[section]]
                    raise CannotCut(f"{_short(symbol.name)} in {label} runs code when the program starts")
                is_instance = name.is_templated and not name.is_in_function and name.path[:1] != ("std",)
                if is_instance and not symbol.name.startswith("_ZGV") and not all(section in s.host for s in shares):
                    raise CannotCut(f"an instance of {_short(symbol.name)} runs code when the program starts")

    def _check_strong_symbols(self, shares: Sequence[Share]) -> None:
        for section, owner in self._owners.items():
            strong = [symbol for symbol in self._symbols[section] if symbol.binding == objects.GLOBAL]
            for position, share in enumerate(shares if strong else ()):
                if position != owner and section in share.host:
                    labels = self._labels[position], self._labels[owner]
                    raise CannotCut(f"{labels[0]} needs {_short(strong[0].name)} of {labels[1]}")

    @cached_property
    def _kernels(self) -> set[str]:
        return {name for module in self._modules for name in module.kernels}

    @cached_property
    def _device_roots(self) -> dict[int | None, set[str]]:
        """The kernels and variables by the member whose names they bear."""
        found: dict[int | None, set[str]] = defaultdict(set)
        for name in self._kernels.union(*(module.variables for module in self._modules)):
            found[self._symbol_owners.owner(name)].add(name)
        return found

    @property
    def _nothing(self) -> Share:
        return Share(set(), [set() for _ in self._modules])

    @cached_property
    def _own_shares(self) -> list[Share]:
        """What each member's own definitions need."""
        return [self._share(roots, self._device_roots[n], self._nothing) for n, roots in enumerate(self._roots)]

    def launched(self) -> list[set[str]]:
        """The kernels that each member's code refers to."""
        return [self._kernels.intersection(set().union(*share.devices)) for share in self._own_shares]

    def shares(self, launched_before_optimising: Callable[[], list[set[str]] | None]) -> list[Share]:
        """Raises `CannotCut`."""
        self._check_sections()
        host, own = self._host, self._own_shares
        lists = [number for number in host.loaded if host.file.sections[number].kind in _START_UP_LISTS]
        self._check_start_up(self._start_up_subjects(lists), own)
        # What nothing leads to is there for every file: notes, and what the headers make the compiler emit.
        accounted = host.reach([*host.registrations, *self._owners, *self._anchors])
        common_roots = {*self._common_roots, *lists, *(host.loaded - accounted)}
        owned = {name for section in self._owners for name in self._on_device.get(section, ())}
        common = self._share(common_roots, self._headers_device_names(self._device_roots[None] - owned), self._nothing)
        kernels = with_unlaunched(
            self._kernels.difference(*common.devices), self.launched(), launched_before_optimising
        )
        shares = [self._share(own[n].host, kernels[n] | self._device_roots[n], common) for n in range(len(own))]
        self._check_strong_symbols(shares)
        return shares
