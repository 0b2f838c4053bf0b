"""cicc's PTX, as statements that refer to each other by name."""

import enum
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


class Role(enum.Enum):
    """What a statement is. `FRAME` is the start or the end of the section that holds the `STRING`s."""

    HEADER = enum.auto()
    PROTOTYPE = enum.auto()
    VARIABLE = enum.auto()
    KERNEL = enum.auto()
    FUNCTION = enum.auto()
    ALIAS = enum.auto()
    FILE = enum.auto()
    FRAME = enum.auto()
    STRING = enum.auto()


class Statement(NamedTuple):
    """Text that defines or declares `name`. One without a name belongs to every part."""

    role: Role
    name: str
    text: str


def without_comments(text: str) -> str:
    """Strings go too."""
    return _COMMENT_OR_STRING.sub("", text)


def _chunks(text: str) -> Iterator[tuple[str, str]]:
    """The module's statements, each with and without comments. Inline assembly may look like one, so braces count."""
    pending, code, depth = list[str](), list[str](), 0
    for chunk in _START.split(text):
        pending.append(chunk)
        code.append(without_comments(chunk))
        depth += code[-1].count("{") - code[-1].count("}")
        if not depth and (code[-1].strip() or pending[1:]):
            yield "\n".join(pending) + "\n", "\n".join(code).strip()
        if not depth:
            pending, code = [], []
    if depth:
        raise UnknownPtx("braces that do not match")


def _strings(section: str) -> Iterator[Statement]:
    """`-lineinfo` adds a section with the names of inlined functions."""
    inside, brace, behind = section.rpartition("}")
    opening, *labelled = _STRING_LABEL.split(inside)
    yield Statement(Role.FRAME, "", opening)
    for label, text in zip(labelled[::2], labelled[1::2], strict=True):
        yield Statement(Role.STRING, label, f"{label}:{text}")
    yield Statement(Role.FRAME, "", brace + behind)


class Module:
    """One architecture's PTX. `kernels` are their names, in order.

    `functions` has the code of each other function that is defined here. `dynamic_shared` and `static_shared` name the
    shared memory that is declared outside a kernel.
    """

    def __init__(self, text: str) -> None:
        self.statements: list[Statement] = []
        self.kernels: list[str] = []
        self.static_shared: list[str] = []
        self.dynamic_shared: list[str] = []
        self.functions: dict[str, str] = {}
        for chunk, code in _chunks(text):
            if code.startswith((".version", ".file")):
                self.statements.append(Statement(Role.FILE if code.startswith(".file") else Role.HEADER, "", chunk))
            elif re.match(r"\.section\s+\.debug_str\b", code):
                self.statements += _strings(chunk)
            else:
                self.statements.append(Statement(*self._enter(code), chunk))
        self.names = {statement.name for statement in self.statements} - {""}

    def _enter(self, code: str) -> tuple[Role, str]:
        if function := _FUNCTION.match(code):
            is_kernel, name = function[1] == "entry", function[2]
            if not code.endswith("}"):
                return Role.PROTOTYPE, name
            self.kernels += [name] if is_kernel else []
            self.functions |= {} if is_kernel else {name: code}
            return Role.KERNEL if is_kernel else Role.FUNCTION, name
        if variable := _VARIABLE.match(code):
            self.static_shared += [variable[1]] if re.match(r"(?:\.visible\s+|\.weak\s+)?\.shared\b", code) else []
            self.dynamic_shared += [variable[1]] if re.match(r"\.extern\s+\.shared\b", code) else []
            return Role.ALIAS if code.startswith(".alias") else Role.VARIABLE, variable[1]
        raise UnknownPtx(f"`{code[:40]}`")

    @functools.cached_property
    def _refers(self) -> dict[str, set[str]]:
        operands = ((name, set(_OPERAND.findall(without_comments(text)))) for name, text in self._texts.items() if name)
        return {name: {first or second for first, second in found} & self.names for name, found in operands}

    @functools.cached_property
    def _texts(self) -> dict[str, str]:
        texts: dict[str, str] = defaultdict(str)
        for statement in self.statements:
            texts[statement.name] += statement.text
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
        return "".join(statement.text for statement in self.statements if not statement.name or statement.name in names)
