"""The static variables of device functions, as cicc's front end lists them before anything is optimised."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_STATIC = re.compile(
    r"\n(?:static|extern)? +__(?:device|constant)__ ([^=;\n]*?)(?<!struct )(?<!union )(?<!enum )\b(_ZZ\w+)"
)
_IS_CONSTANT = re.compile(r"\bconst\b[^*]*$")


class Static(NamedTuple):
    """Unless it `is_pinned`, the optimiser takes the code that it sees for all that uses the variable."""

    name: str
    is_pinned: bool


def writable_statics(listing: str) -> Iterator[Static]:
    """One for each declaration."""
    found = _STATIC.findall(f"\n{listing}")
    return (Static(name, "__var_used__" in kind) for kind, name in found if not _IS_CONSTANT.search(kind))
