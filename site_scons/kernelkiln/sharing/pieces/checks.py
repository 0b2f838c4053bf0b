"""What could make a kernel mean something else in a piece than in the whole. Each check raises `NotDivisible`."""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernelkiln.compilers.gcc.mangling import read_name, short
from kernelkiln.compilers.nvcc.front_end_listing import (
    device_functions,
    function_name_strings,
    users_of_writable_statics,
)
from kernelkiln.compilers.nvcc.ptx import Module
from kernelkiln.sharing.fusing.alignment import has_one_alignment
from kernelkiln.sharing.fusing.headers import counting_friend_in
from kernelkiln.sharing.fusing.shared_text import SharedText
from kernelkiln.sharing.pieces.merging import LITERALS, SPECIALISED, NotDivisible

_EXTERNAL = (".visible", ".weak", ".common")
_UNNAMED = re.compile(r"\n\.[\w .]* __unnamed_\d+(?:\[\d+\])?([^;]*);")


class Uses(NamedTuple):
    """What a piece had before it was optimised: the writable `statics` of functions, and checksums of its `functions`.

    A temporary has only a number in the PTX, so nothing tells whether another piece's is the same object.
    """

    statics: Sequence[str]
    functions: Sequence[int]
    has_temporary: bool


def _checksum(name: str) -> int:
    return zlib.crc32(name.encode("latin-1"))


def _used_statics(listing: str, ptx: str) -> list[str]:
    """The listing also has functions that nothing calls. One that other files can link to is left as it is."""
    if not (statics := users_of_writable_statics(listing)):
        return []
    module = Module(ptx)
    own = (static for static in statics if not module.text_of(static).startswith(_EXTERNAL))
    return sorted(static for static in own if statics[static] & module.names)


def _has_temporary(listing: str, ptx: str) -> bool:
    """The strings of `__func__` are numbered in the same way."""
    values = set(_UNNAMED.findall(ptx)) if "__unnamed_" in ptx else set()
    names = function_name_strings(listing) if values else ()
    return not values <= {f" = {{{', '.join(str(ord(letter)) for letter in name)}}}" for name in names}


def uses_of(listing: str, ptx: str) -> Uses:
    return Uses(
        _used_statics(listing, ptx), sorted(map(_checksum, device_functions(listing))), _has_temporary(listing, ptx)
    )


def check_text(text: SharedText) -> None:
    if friend := counting_friend_in(text):
        raise NotDivisible(f"the friend '{friend}' may count what its kernels instantiate")
    for pattern in LITERALS:
        if found := pattern.search(text.code):
            raise NotDivisible(f"it has the name '{found[0]}', which cicc uses too")


def check_uses(uses: Sequence[Uses], modules: Sequence[Module]) -> None:
    """An optimiser takes its own piece for all that uses a function's static, or that calls an internal function."""
    if any(each.has_temporary for each in uses):
        raise NotDivisible("it has a temporary object that lives as long as the program")
    for name, pieces in sorted(Counter(name for each in uses for name in each.statics).items()):
        if pieces > 1:
            raise NotDivisible(f"kernels of several pieces use a static variable of {short(name)}")
    internal = {name for module in modules for name, code in module.functions.items() if not code.startswith(_EXTERNAL)}
    for each, module in zip(uses, modules, strict=True):
        for name in sorted(internal - module.functions.keys()):
            if _checksum(name) in each.functions:
                raise NotDivisible(f"{short(name)} {SPECIALISED}")


def check_dynamic_shared_memory(modules: Sequence[Module], text: Callable[[], SharedText]) -> None:
    """The declaration that is instantiated first decides an array's alignment, in the whole as in its own piece.

    So it is enough if every piece shows that alignment, since all must then agree.
    """
    for name, pieces in sorted(Counter(name for module in modules for name in module.dynamic_shared).items()):
        if pieces < len(modules) and not has_one_alignment(read_name(name).path[-1], [text()]):
            raise NotDivisible(f"the alignment of the shared memory {short(name)} depends on which kernel is first")
