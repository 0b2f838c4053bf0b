"""What in one member's share of a unit a neighbour may have decided. That member is then compiled by itself."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from kernelkiln.compilers.gcc import objects
from kernelkiln.compilers.gcc.mangling import read_name, short
from kernelkiln.compilers.gcc.objects import Symbol
from kernelkiln.compilers.gcc.runtime import RUNTIME_SYMBOL
from kernelkiln.sharing.cut.arithmetic import INEXACT_FUNCTION
from kernelkiln.sharing.cut.division import Division, Share
from kernelkiln.sharing.fusing.alignment import has_one_alignment
from kernelkiln.sharing.fusing.shared_text import SharedText

_WEAK_REFERENCE = re.compile(r"weakref(?:__)?\s*(?:\([^;]*?|[^;]*?alias(?:__)?\s*\([^;]*?)\"(\w+)\"")
# With the names that C reserves, and those of CUDA's runtime.
_OF_A_RUNTIME = re.compile(rf"{RUNTIME_SYMBOL.pattern}|_[_A-Y]|cuda[A-Z]")
_OF_LIBDEVICE = "__internal_"
_FLOAT_ARITHMETIC = re.compile(r"\b(?:add|sub|mul|fma|mad|div)(?:\.\w+)*\.b?f\d\d")


class Objections:
    """`texts` have the shared text and the members' own, for the host and then for each architecture."""

    def __init__(self, division: Division, shares: Sequence[Share], texts: Sequence[Sequence[SharedText]]) -> None:
        self._division, self._shares, self._headers = division, shares, texts[0][0]
        self._in_all = division.common.host
        self._weakly_named = {name for text in texts[0] for name in _WEAK_REFERENCE.findall(text.code)}
        self._has_one_alignment = cache(lambda number, array: has_one_alignment(array, texts[1 + number]))
        self._users = Counter(pair for share in shares for pair in self._device_names(share))

    @staticmethod
    def _device_names(share: Share) -> Iterator[tuple[int, str]]:
        return ((number, name) for number, names in enumerate(share.devices) for name in sorted(names))

    def _is_headers_variable(self, symbol: Symbol) -> bool:
        """Alone, an optimiser can see that a file never writes it, and remove what depends on that."""
        compiled, name = self._division.compiled, read_name(symbol.name)
        is_static = symbol.info == objects.OBJECT and not name.is_in_function and not compiled.keeps_unused_statics
        may_be_known = is_static and compiled.host.is_variable(symbol) and symbol.section not in self._in_all
        is_on_host = symbol.section not in self._division.on_device
        return may_be_known and is_on_host and any(map(self._headers.has, name.path[-1:]))

    def _on_host(self, position: int, share: Share) -> Iterator[str]:
        division, host = self._division, self._division.compiled.host
        for section in sorted(share.host & division.owners.keys()):
            if (owner := division.owners[section]) != position:
                yield f"needs {short(host.symbols[section][0].name)} of {division.labels[owner]}"
        for symbol in host.undefined_in(share.host):
            if position not in division.left_to_others.get(symbol.name, [position]):
                yield f"needs an instance of {short(symbol.name)} that a neighbour declares extern"
            if symbol.name in self._weakly_named and symbol.binding == objects.GLOBAL:
                yield f"may refer to '{symbol.name}' only weakly"
            if INEXACT_FUNCTION.fullmatch(symbol.name):
                yield f"calls '{symbol.name}' on the host, whose last bit can depend on what is inlined"
        if any(not _OF_A_RUNTIME.match(symbol.name) for symbol in host.undefined_in(share.host - self._in_all)):
            for symbol in filter(self._is_headers_variable, (s for n in share.host for s in host.symbols.get(n, ()))):
                yield f"uses {short(symbol.name)} of the headers, whose value may decide which calls are optimised away"

    def _on_device(self, position: int, share: Share) -> Iterator[str]:
        for number, name in self._device_names(share):
            module, has_other_users = self._division.compiled.modules[number], self._users[number, name] > 1
            if code := module.functions.get(name):
                may_round = has_other_users and _FLOAT_ARITHMETIC.search(code)
                if may_round if name.startswith(_OF_LIBDEVICE) else self._division.names.by_name(name) != position:
                    yield f"calls {short(name)} on the device, which is optimised for all its callers"
            elif name in module.dynamic_shared and not self._has_one_alignment(number, read_name(name).path[-1]):
                yield f"uses the shared memory {short(name)}, whose alignment a neighbour can decide"
            elif name in module.static_shared and has_other_users:
                yield f"uses the shared memory {short(name)}, which is optimised for all its users"

    def first(self, position: int) -> str | None:
        """It goes on from the member's name."""
        share = self._shares[position]
        return next(self._on_host(position, share), None) or next(self._on_device(position, share), None)
