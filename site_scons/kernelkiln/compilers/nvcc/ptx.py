"""cicc's PTX, as pieces that refer to each other by name."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

_START = re.compile(
    r"\n(?=\.(?:visible|weak|extern|common|entry|func|global|const|shared|local|alias)\b"
    r"|\t// \.(?:globl|weak)\t|\t\.(?:file|section)\b)"
)
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"[^"\n]*"', re.DOTALL)
_NAME = r"[A-Za-z_$][\w$]*"
_FUNCTION = re.compile(rf"(?:\.\w+\s+)*?\.(entry|func)\s+(?:\.attribute\(.*?\)+\s*)?(?:\([^)]*\)\s*)?({_NAME})")
_VARIABLE = re.compile(rf"(?:\.\w+(?:\(.*?\))?\s+|\d+\s+)+({_NAME})\s*[\[=;,]")
# An operand follows one of these signs. An instruction's own name follows a tab, and so mostly goes unread.
_OPERAND = re.compile(rf"[ \[({{,+]\s*({_NAME})|\t({_NAME})\s*[,;]")
_STRING_LABEL = re.compile(rf"^({_NAME}):$", re.MULTILINE)


class UnknownPtx(Exception):
    """The PTX holds something outside its functions that is not known."""


class Piece(NamedTuple):
    """Text that defines or declares `name`. One without a name belongs to every part."""

    name: str
    text: str


def _chunks(text: str) -> Iterator[tuple[str, str]]:
    """The module's statements, each with and without comments. Inline assembly may look like one, so braces count."""
    pending, code, depth = list[str](), list[str](), 0
    for chunk in _START.split(text):
        pending.append(chunk)
        code.append(_COMMENT_OR_STRING.sub("", chunk))
        depth += code[-1].count("{") - code[-1].count("}")
        if not depth and (code[-1].strip() or pending[1:]):
            yield "\n".join(pending) + "\n", "\n".join(code).strip()
        if not depth:
            pending, code = [], []
    if depth:
        raise UnknownPtx("braces that do not match")


def _strings(section: str) -> Iterator[Piece]:
    """`-lineinfo` adds a section with the names of inlined functions."""
    inside, brace, behind = section.rpartition("}")
    opening, *labelled = _STRING_LABEL.split(inside)
    yield Piece("", opening)
    yield from (Piece(label, f"{label}:{text}") for label, text in zip(labelled[::2], labelled[1::2], strict=True))
    yield Piece("", brace + behind)


class Module:
    """One architecture's PTX. `kernels` are their names, in order.

    `functions` has the code of each other function that is defined here. `dynamic_shared` and `static_shared` name the
    shared memory that is declared outside a kernel.
    """

    def __init__(self, text: str) -> None:
        self._pieces: list[Piece] = []
        self.kernels: list[str] = []
        self.static_shared: list[str] = []
        self.dynamic_shared: list[str] = []
        self.functions: dict[str, str] = {}
        operands: dict[str, set[str]] = defaultdict(set)
        for chunk, code in _chunks(text):
            if code.startswith((".version", ".file")):
                self._pieces.append(Piece("", chunk))
            elif re.match(r"\.section\s+\.debug_str\b", code):
                self._pieces += _strings(chunk)
            else:
                name = self._enter(code)
                self._pieces.append(Piece(name, chunk))
                operands[name].update(first or second for first, second in set(_OPERAND.findall(code)))
        self.names = {piece.name for piece in self._pieces} - {""}
        self._refers = {name: found & self.names for name, found in operands.items()}

    def _enter(self, code: str) -> str:
        if function := _FUNCTION.match(code):
            self.kernels += [function[2]] if function[1] == "entry" else []
            self.functions |= {function[2]: code} if function[1] == "func" and code.endswith("}") else {}
            return function[2]
        if variable := _VARIABLE.match(code):
            self.static_shared += [variable[1]] if re.match(r"(?:\.visible\s+|\.weak\s+)?\.shared\b", code) else []
            self.dynamic_shared += [variable[1]] if re.match(r"\.extern\s+\.shared\b", code) else []
            return variable[1]
        raise UnknownPtx(f"`{code[:40]}`")

    @functools.cached_property
    def _texts(self) -> dict[str, str]:
        texts: dict[str, str] = defaultdict(str)
        for piece in self._pieces:
            texts[piece.name] += piece.text
        return texts

    def text_of(self, name: str) -> str:
        """Its declarations and its definition."""
        return self._texts[name]

    def reach(self, roots: Iterable[str]) -> set[str]:
        reached = self.names.intersection(roots)
        pending = list(reached)
        while pending:
            new = self._refers.get(pending.pop(), set()) - reached
            reached |= new
            pending += new
        return reached

    def part(self, names: Collection[str]) -> str:
        return "".join(piece.text for piece in self._pieces if not piece.name or piece.name in names)
