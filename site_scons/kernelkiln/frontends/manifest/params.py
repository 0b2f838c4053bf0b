"""A launcher's C parameters."""

import re
from dataclasses import dataclass

from kernelkiln.base.errors import KilnError

_DECLARATION = re.compile(r"([A-Za-z_:][\w:<>, *&]*[ *&>])([A-Za-z_]\w*) ?(\[\d*\])?", re.ASCII)
_QUALIFIERS = re.compile(r"\b(?:const|volatile|restrict|__restrict__|__restrict|struct)\b|\bstd::")
_TYPE_WORDS = frozenset({"int", "long", "short", "char", "float", "double", "const", "unsigned"})
STREAM_TYPES = ("cudaStream_t", "CUstream")


@dataclass(frozen=True)
class Param:
    """`base` is the type without qualifiers; `pointers` counts stars, with a reference as one."""

    declaration: str
    name: str
    base: str
    pointers: int
    const: bool

    @property
    def is_stream(self) -> bool:
        return self.base in STREAM_TYPES and not self.pointers


def parse_param(text: str) -> Param:
    declaration = " ".join(text.split())
    match = _DECLARATION.fullmatch(declaration) if len(declaration) < 1000 else None
    if not match or match[2] in _TYPE_WORDS or "," in re.sub("<.*>", "", match[1]):
        raise KilnError(f"'{text}' is not one parameter; write a type and a name, such as \"const float* x\"")
    kind = match[1]
    base = " ".join(_QUALIFIERS.sub("", kind).replace("*", " ").replace("&", " ").split())
    pointers = kind.count("*") + ("&" in kind) + bool(match[3])
    return Param(declaration, match[2], base, pointers, "const" in re.split(r"[*&]", kind)[0].split())
