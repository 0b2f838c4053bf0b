"""What in one member's share of a unit a neighbour may have decided. That member is then compiled by itself."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from kernelkiln.compilers.gcc import objects
from kernelkiln.compilers.gcc.mangling import read_name
from kernelkiln.sharing.cut.account import short
from kernelkiln.sharing.cut.arithmetic import INEXACT_FUNCTION
from kernelkiln.sharing.cut.division import Division, Share
from kernelkiln.sharing.fusing.shared_text import SharedText

_WEAK_REFERENCE = re.compile(r"weakref(?:__)?\s*(?:\([^;]*?|[^;]*?alias(?:__)?\s*\([^;]*?)\"(\w+)\"")
_NUMBER = re.compile(r"[\s(]*(\d+)[uUlL]*\s*\)")
# cicc gives dynamic shared memory at least this alignment.
_LEAST_ALIGNMENT_BYTES = 16
_OF_LIBDEVICE = "__internal_"
_FLOAT_ARITHMETIC = re.compile(r"\b(?:add|sub|mul|fma|mad|div)(?:\.\w+)*\.b?f\d\d")


def has_one_alignment(array: str, texts: Sequence[SharedText]) -> bool:
    """Whether all declarations of this dynamic shared memory agree. The first that is instantiated counts for all."""
    found = set[int | None]()
    for text in texts:
        for place in text.places(array):
            statement = text.lead(place) + text.rest(place)
            if "extern" in statement and "shared" in statement:
                numbers = [_NUMBER.match(part) for part in re.split(r"aligned(?:__)?|alignas", statement)[1:]]
                found.add(max(_LEAST_ALIGNMENT_BYTES, *(int(n[1]) for n in numbers if n), 0) if all(numbers) else None)
    return len(found) == 1 and None not in found


class Objections:
    """`texts` have the shared text and the members' own, for the host and then for each architecture."""

    def __init__(self, division: Division, shares: Sequence[Share], texts: Sequence[Sequence[SharedText]]) -> None:
        self._division, self._shares = division, shares
        self._weakly_named = {name for text in texts[0] for name in _WEAK_REFERENCE.findall(text.code)}
        self._has_one_alignment = cache(lambda number, array: has_one_alignment(array, texts[1 + number]))
        self._callers = Counter(pair for share in shares for pair in self._functions(share))

    def _functions(self, share: Share) -> Iterator[tuple[int, str]]:
        for number, (module, names) in enumerate(zip(self._division.compiled.modules, share.devices, strict=True)):
            yield from ((number, name) for name in sorted(names & module.functions.keys()))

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

    def _on_device(self, position: int, share: Share) -> Iterator[str]:
        modules = self._division.compiled.modules
        for number, name in self._functions(share):
            may_round = _FLOAT_ARITHMETIC.search(modules[number].functions[name]) and self._callers[number, name] > 1
            if may_round if name.startswith(_OF_LIBDEVICE) else self._division.names.by_name(name) != position:
                yield f"calls {short(name)} on the device, which is optimised for all its callers"
        for number, (module, names) in enumerate(zip(modules, share.devices, strict=True)):
            for name in names.intersection(module.dynamic_shared):
                if not self._has_one_alignment(number, read_name(name).path[-1]):
                    yield f"uses the shared memory {short(name)}, whose alignment a neighbour can decide"

    def first(self, position: int) -> str | None:
        """It goes on from the member's name."""
        share = self._shares[position]
        return next(self._on_host(position, share), None) or next(self._on_device(position, share), None)
