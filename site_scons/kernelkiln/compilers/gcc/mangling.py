"""The start of a mangled name: the namespaces and classes that lead to it, up to the first template arguments."""

import re
from typing import NamedTuple

# Tables, thunks, guards and the like put a prefix before the name that they belong to. A local name starts with `Z`.
PREFIXES = r"(?:T[VTISHWC]|G[VR]|T[hvc][n\d_hv]+_|Z)*"
_START = re.compile(rf"_Z({PREFIXES})(N[rVK]*[RO]?)?(St)?")
_IDENTIFIER = re.compile(r"([LB]?)(\d+)")
# A constructor, a conversion or another operator, and what shows that it is a template.
_SPECIAL = re.compile(r"(?:CI?\d|L?(?P<operator>cv(?=.*T\d*_)(?P<converts>)|[a-z][a-zA-Z]))(?:B5cxx11)?")
_DEVICE_STUB = "__device_stub_"


class Name(NamedTuple):
    """`path` has "" for an unnamed namespace. A variable that `is_in_function` has that function's path."""

    path: tuple[str, ...]
    is_templated: bool = False
    is_in_function: bool = False


def read_name(symbol: str) -> Name:
    """nvcc's stub for a kernel has the kernel's name."""
    start = _START.match(symbol)
    if not start:
        return Name((symbol.partition(".")[0],))
    path, place = ["std"] if start[3] else [], start.end()
    while identifier := _IDENTIFIER.match(symbol, place):
        place = identifier.end() + int(identifier[2])
        text = symbol[identifier.end() : place]
        if text.startswith(f"{_DEVICE_STUB}_Z"):
            return read_name(text.removeprefix(_DEVICE_STUB))._replace(is_in_function="Z" in start[1])
        if identifier[1] != "B" and not text.startswith("_INTERNAL_"):
            path.append("" if text.startswith("_GLOBAL__N_") else text)
        if not start[2] and not symbol.startswith("B", place):
            break
    special = _SPECIAL.match(symbol, place) if start[2] or path in ([], ["std"]) else None
    if special:
        path += ["operator"] if special["operator"] else []
        is_templated = special["converts"] is not None or symbol.startswith("I", special.end())
        return Name(tuple(path), is_templated, "Z" in start[1])
    return Name(tuple(path), symbol.startswith("I", place), "Z" in start[1])


def short(symbol: str) -> str:
    """For a message."""
    return f"'{'::'.join(filter(None, read_name(symbol).path)) or symbol[:80]}'"


def kernel_of_stub(symbol: str) -> str | None:
    """The mangled name of the kernel that this function launches, if it is nvcc's stub for one."""
    found = re.match(rf"_ZL?(\d+){_DEVICE_STUB}(?=_Z)", symbol)
    return symbol[found.end() : found.end(1) + int(found[1])] if found else None
