"""Whether each member of a unit means there what it means alone.

Members are preprocessed apart, so no macro passes between them. What is left to judge is C++: a member must add
nothing that a neighbour's code could find, and two members must not reach the same per-file state.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kernelkiln.model.outcome import Refusal
from kernelkiln.sharing.fusing.declarations import (
    Declaration,
    Form,
    Outline,
    read_outline,
    specialises_one_of,
    takes_classes,
)
from kernelkiln.sharing.fusing.headers import Headers
from kernelkiln.sharing.fusing.state import runs_at_start
from kernelkiln.sharing.fusing.symbols import Accounted
from kernelkiln.sharing.fusing.tokens import Brackets, Piece, Unreadable, is_group, split_at, with_template_arguments

# These end with the statement or function that follows them.
_LOCAL_PRAGMA = re.compile(
    r"#\s*pragma\s+(?:(?:no)?unroll|omp\s+(?!declare|threadprivate|requires)|GCC\s+(?:unroll|ivdep)|message"
    r"|nv_exec_check_disable|hd_warning_disable|clang\s+loop)"
)
_DIAGNOSTIC_PRAGMA = re.compile(r"#\s*pragma\s+(?:(?:GCC|clang)\s+diagnostic|nv_diag\w*|diag_\w+)\s*(push|pop)?")


class Hazard(NamedTuple):
    """Why members may not be fused. `file` is the header to blame, if any."""

    reason: str
    file: str = ""


class Member:
    """One member's own code, as one pass of the compiler sees it. `others` counts the members that have each name."""

    def __init__(self, label: str, outline: Outline, headers: Headers, others: Counter[str]) -> None:
        self.label, self.outline, self.headers = label, outline, headers
        self._private = {
            path
            for path in outline.namespaces
            if others[path[-1]] == 1 and path[-1] not in headers.namespace_names | outline.inline_names
        }
        self.visible = [d for d in outline.declarations if d.has_c_linkage or not self._is_hidden(d.namespace)]
        types = {name for d in outline.declarations if d.form is Form.TYPE for name in d.names if name in d.head}
        self._own_types = {name for name in types if others[name] == 1 and name not in headers.mentions}
        self.mentions: set[str] = set()
        self.declared: dict[str, list[Declaration]] = {}
        self.used_before_declared: set[str] = set()
        for declaration in outline.declarations:
            self.used_before_declared |= self.mentions.intersection(declaration.names)
            self.mentions |= _mentions(declaration)
        for declaration in self.visible:
            for name in () if self._concerns_own_type(declaration) else declaration.names:
                self.declared.setdefault(name, []).append(declaration)
        roots = self.mentions.union(*(declaration.mentions for declaration in headers.nameless))
        roots.update(*(declaration.mentions.difference(declaration.names) for declaration in headers.called_back))
        self.reach, reached = headers.reached(roots)
        reached += [*headers.nameless, *headers.called_back]
        self.state = set(map(id, reached)) & headers.state.keys()
        self.addressed = headers.addressed([*outline.declarations, *reached])
        known = {d.signature for d in headers.outline.declarations if d.form is Form.USING_DIRECTIVE}
        self.directives = [d for d in self.visible if d.form is Form.USING_DIRECTIVE and d.signature not in known]
        self.namespaces = {path for path in outline.namespaces if not self._is_hidden(path)}

    def _is_hidden(self, namespace: tuple[str, ...]) -> bool:
        """Whether it lies in a namespace that no header and no neighbour names."""
        return any(namespace[:depth] in self._private for depth in range(1, len(namespace) + 1))

    def _concerns_own_type(self, declaration: Declaration) -> bool:
        """A specialisation for a type that only this member has is out of its neighbours' reach."""
        return declaration.is_specialisation and any(map(self._has_own_argument, declaration.head[-1:]))

    def _has_own_argument(self, arguments: Piece) -> bool:
        """`Own::Element`, `sizeof(Own)` and an alias of `Own` may be anything, so only the type itself counts."""
        if not isinstance(arguments, Brackets) or arguments.opener != "<":
            return False
        namespaces = {name for path in self.outline.namespaces for name in path}
        for argument in split_at(with_template_arguments(arguments), ","):
            *qualifiers, last = split_at((piece for piece in argument if piece not in ("const", "*", "&")), "::")
            is_type = len(last) == 1 or (len(last) == 2 and is_group(last[1], "<"))
            in_namespace = all(str(piece) in namespaces for qualifier in qualifiers for piece in qualifier)
            if is_type and in_namespace and str(last[0]) in self._own_types:
                return True
        return False

    def named(self, name: str) -> list[Declaration]:
        return [*self.headers.named(name), *(d for d in self.outline.declarations if name in d.names)]

    def far_reaching(self) -> Iterator[Declaration]:
        """Declarations whose effect no name bounds."""
        for declaration in self.visible:
            if self._concerns_own_type(declaration):
                continue
            if declaration.form in (Form.OPERATOR, Form.UNKNOWN, Form.EXTERN_TEMPLATE):
                yield declaration
            elif declaration.is_specialisation:
                if not specialises_one_of(declaration, (d for name in declaration.names for d in self.named(name))):
                    yield declaration
            elif self._offers_a_callback(declaration):
                yield declaration

    def _offers_a_callback(self, declaration: Declaration) -> bool:
        """Whether a library's call could find it, or through a using-declaration a header's function for more types."""
        if declaration.form is Form.ALIAS:
            return any(function.names[0] in declaration.names for function in self.headers.called_back)
        return takes_classes(declaration) and self.headers.library_calls(declaration.names[0])


def _mentions(declaration: Declaration) -> set[str]:
    """A specialisation names its template without using it."""
    if not declaration.is_specialisation:
        return declaration.mentions
    return declaration.mentions - {name for name in declaration.names if declaration.tokens.count(name) == 1}


def _describe(declaration: Declaration) -> str:
    if declaration.is_specialisation:
        return f"a specialisation of '{declaration.names[0]}'"
    return f"'{declaration.names[-1]}'" if declaration.names else f"its {declaration.form.value}"


def lasting_pragma(member: Member) -> Hazard | None:
    depth = 0
    for token in (token for d in member.outline.declarations for token in d.tokens if token[0] == "#"):
        diagnostic = _DIAGNOSTIC_PRAGMA.match(token)
        if diagnostic and diagnostic[1]:
            depth += 1 if diagnostic[1] == "push" else -1
        elif not _LOCAL_PRAGMA.match(token) and not (diagnostic and depth > 0):
            return Hazard(f"`{token[:60]}` in {member.label} would outlast it")
    return Hazard(f"a diagnostic pragma in {member.label} would outlast it") if depth else None


def far_reaching_declaration(member: Member) -> Hazard | None:
    for declaration in member.far_reaching():
        return Hazard(f"{_describe(declaration)} in {member.label} could change a neighbour's code")
    return None


def start_up_code(member: Member) -> Hazard | None:
    """It must run once for each file, in the order of the link, and only if an archive's member is used."""
    for declaration in member.headers.run_at_start:
        file = member.headers.file_of(declaration)
        return Hazard(f"{_describe(declaration)} in {file} is initialised once for each file", file)
    for declaration in member.outline.declarations:
        if runs_at_start(declaration, member.named):
            return Hazard(f"{_describe(declaration)} in {member.label} runs code when the program starts")
    return None


def shared_state(first: Member, second: Member) -> Hazard | None:
    for identity, declaration in first.headers.state.items():
        if identity in first.state and identity in second.state:
            file = first.headers.file_of(declaration)
            return Hazard(f"{first.label} and {second.label} would share the state of {_describe(declaration)}", file)
    return None


def shared_address(first: Member, second: Member) -> Hazard | None:
    for name in sorted(first.addressed.keys() & second.addressed.keys()):
        file = first.headers.file_of(first.addressed[name])
        return Hazard(f"{first.label} and {second.label} would share the address of '{name}'", file)
    return None


def _is_repeated(name: str, first: Member, second: Member) -> bool:
    """An alias or a prototype that both spell alike, before using it, means the same to both."""
    ours, theirs = first.declared[name], second.declared.get(name, [])
    plain = all(d.form in (Form.ALIAS, Form.FUNCTION, Form.TYPE) and d.body is None for d in ours)
    alike = [d.signature for d in ours] == [d.signature for d in theirs]
    return plain and alike and name not in second.used_before_declared and not first.headers.named(name)


def visible_name(first: Member, second: Member) -> Hazard | None:
    for name in sorted(first.declared.keys() & second.reach):
        if not _is_repeated(name, first, second):
            return Hazard(f"{second.label} could see '{name}' of {first.label}")
    for path in sorted(first.namespaces - second.namespaces - first.headers.outline.namespaces):
        if path[-1] in second.mentions:
            return Hazard(f"{second.label} could see the namespace '{path[-1]}' of {first.label}")
    return None


def using_directive(first: Member, second: Member) -> Hazard | None:
    """It is harmless only if the neighbour has the same ones before all its own code."""
    leading = [declaration.signature for declaration in second.outline.declarations[: len(first.directives)]]
    if leading != [directive.signature for directive in first.directives]:
        return Hazard(f"a using-directive of {first.label} would reach {second.label}")
    return None


ALONE_CHECKS: list[Callable[[Member], Hazard | None]] = [lasting_pragma, far_reaching_declaration, start_up_code]
PAIR_CHECKS: list[Callable[[Member, Member], Hazard | None]] = [
    shared_state,
    shared_address,
    visible_name,
    using_directive,
]


def read_members(labels: Sequence[str], headers: Headers, bodies: Sequence[str]) -> list[Member]:
    outlines = [read_outline(body) for body in bodies]
    others: Counter[str] = Counter()
    for outline in outlines:
        names = {name for path in outline.namespaces for name in path}
        others.update(names.union(*(declaration.mentions for declaration in outline.declarations)))
    return [Member(label, outline, headers, others) for label, outline in zip(labels, outlines, strict=True)]


def judge(passes: Sequence[Sequence[Member]]) -> Refusal | None:
    """None if all members may share the unit. Each pass holds every member, in the same order."""
    hazards: list[Hazard] = []

    def found(candidates: Iterator[Hazard | None]) -> bool:
        hazard = next(filter(None, candidates), None)
        hazards.extend([hazard] if hazard else [])
        return hazard is not None

    def clash(one: int, other: int) -> bool:
        pairs = ((members[a], members[b]) for members in passes for a, b in ((one, other), (other, one)))
        return found(check(*pair) for pair in pairs for check in PAIR_CHECKS)

    alone: list[list[int]] = []
    parts: list[list[int]] = []
    for index in range(len(passes[0])):
        if found(check(members[index]) for members in passes for check in ALONE_CHECKS):
            alone.append([index])
        elif part := next((part for part in parts if not any(clash(other, index) for other in part)), None):
            part.append(index)
        else:
            parts.append([index])
    return Refusal(sorted(parts + alone), *hazards[0]) if hazards else None


def all_alone(members: int, reason: str) -> Refusal:
    return Refusal([[index] for index in range(members)], reason)


def check_unit(
    labels: Sequence[str], texts: Sequence[tuple[Headers, Sequence[str]]]
) -> tuple[Refusal | None, Accounted | None]:
    """The verdict on each pass's headers and bodies, and what the check on the object need not refuse."""
    try:
        passes = [read_members(labels, headers, bodies) for headers, bodies in texts]
    except Unreadable:
        return all_alone(len(labels), "a member's brackets do not match"), None
    on_host = passes[0]
    return judge(passes), Accounted(on_host[0].headers, [d for member in on_host for d in member.outline.declarations])
