"""Whether each member of a unit means there what it means alone. docs/fusing.md has the argument.

A member may declare nothing that the shared text or a neighbour can see. This file lists what is left, and all else is
refused.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from kernelkiln.model.outcome import Refusal
from kernelkiln.sharing.fusing.declarations import (
    Declaration,
    Form,
    may_declare_class_in_passing,
    names_in,
    read_declarations,
)
from kernelkiln.sharing.fusing.headers import HEADER_CHECKS
from kernelkiln.sharing.fusing.shared_text import Role, SharedText, result_word
from kernelkiln.sharing.fusing.tokens import Term, attribute_names, flat, groups_in, read_tokens, split_at

# These end with the statement or function that follows them.
_LOCAL_PRAGMA = re.compile(r"#\s*pragma\s+(?:(?:no)?unroll|GCC\s+(?:unroll|ivdep)|nv_exec_check_disable)")
_QUIETING_PRAGMA = re.compile(r"#\s*pragma\s+(?:GCC|clang)\s+diagnostic\s+(push|ignored|pop)\b")
_EXECUTION_SPACES = frozenset(["device", "host", "global"])
# In a function's body, a declaration may be of a function of the headers. These attributes would not change that one.
_ATTRIBUTES_IN_BODIES = _EXECUTION_SPACES | {
    *("shared", "grid_constant", "aligned", "packed", "always_inline", "noinline"),
    *("unused", "maybe_unused", "nodiscard", "fallthrough", "likely", "unlikely"),
}
_ATTRIBUTES = _ATTRIBUTES_IN_BODIES | {"constant", "managed", "launch_bounds", "maxnreg", "cluster_dims", "visibility"}
# The language calls these without naming them.
_CALLED_UNSEEN = ("operator", "begin", "end", "get")
_MAY_BE_INLINE = re.compile(r"inline|constexpr|\bauto\b")


class Member:
    """One member's own code, as one pass of the compiler sees it.

    `elsewhere` tells whether a neighbour's text has a name, and is asked only after all members are read.
    """

    def __init__(self, label: str, text: str, shared: SharedText, elsewhere: Callable[[str], bool]) -> None:
        self.label, self.text, self.shared, self._elsewhere = label, text, shared, elsewhere
        self.tokens = read_tokens(text)
        self.declarations = list(read_declarations(self.tokens))
        self.words = set(names_in(self.tokens))

    def _is_own(self, name: str) -> bool:
        return bool(name) and not self._elsewhere(name) and not self.shared.has(name)

    def private_namespace(self, declaration: Declaration) -> tuple[str, ...]:
        """The outermost namespace around it that no other text names, so that no other code can look into it."""
        depths = (depth for depth, name in enumerate(declaration.namespace, 1) if self._is_own(name))
        return declaration.namespace[: next(depths, 0)]

    @cached_property
    def opening(self) -> list[Declaration]:
        """Its first lines, if they are global `using`s of names that others may have. All must have the same."""
        first = itertools.takewhile(lambda d: d.form in (Form.USING, Form.ALIAS) and not d.namespace, self.declarations)
        return [d for d in first if d.form is Form.USING or not self._is_own(d.names[0])]

    @cached_property
    def visible(self) -> list[Declaration]:
        """The declarations behind its opening that other code could find by their names."""
        rest = (d for d in self.declarations if not any(d is each for each in self.opening))
        return [d for d in rest if d.has_c_linkage or not self.private_namespace(d)]

    @cached_property
    def used(self) -> set[str]:
        """The names in its text. To specialise or instantiate a template is not to use it."""
        times = Counter(name for declaration in self.declarations for name in names_in(declaration.terms))
        times.subtract(d.names[0] for d in self.declarations if d.is_instance)
        return {name for name, number in times.items() if number > 0}

    def having(self, name: str) -> Iterator[Declaration]:
        return (d for d in self.declarations if name in names_in(d.terms))


def _describe(declaration: Declaration) -> str:
    if declaration.names == ["operator"]:
        return "an operator"
    return f"'{declaration.names[-1]}'" if any(declaration.names) else f"`{declaration.code[:60]}`"


def _takes_instance_from_neighbours(declaration: Declaration, shared: SharedText) -> bool:
    """Whether a neighbour that uses the template would get another instance than it gets alone."""
    if declaration.form is Form.INSTANTIATION:
        leads = (lead for name in (*declaration.qualifiers[-1:], *declaration.names) for lead in shared.leads(name))
        return any(re.match(r"\s*extern\s+template\b", lead) for lead in leads)
    return declaration.is_instance


def _is_hidden_from_headers(declaration: Declaration, shared: SharedText) -> bool:
    """Whether the shared text means the same with this declaration behind it."""
    form, name = declaration.form, "".join(declaration.names[:1])
    if form in (Form.NAMESPACE, Form.ASSERTION):
        return True
    if form is Form.INSTANTIATION and not _takes_instance_from_neighbours(declaration, shared):
        return True
    if form is Form.USING or declaration.qualifiers or name in _CALLED_UNSEEN:
        return False
    if form is Form.EXTERN_TEMPLATE:
        # The unit's object shows who else calls the instance, since no call of it is inlined.
        return not any(map(_MAY_BE_INLINE.search, shared.leads(name)))
    if not declaration.after:
        return not any(map(shared.has, declaration.names))
    roles = shared.roles(name, result_word(declaration.before))
    if declaration.is_instance:
        return roles <= {Role.PROTOTYPE, Role.DEFINITION}
    return roles in (set(), {Role.PROTOTYPE}, {Role.OTHER_MEANING})


def _unknown_word(declaration: Declaration) -> str | None:
    """A word with which code inside a declaration can declare something outside it."""
    terms: Sequence[Term] = declaration.terms
    outermost = set(attribute_names(terms))
    allowed = _EXECUTION_SPACES if declaration.form is Form.INSTANTIATION else _ATTRIBUTES
    allowed = frozenset(["host"]) if declaration.form is Form.EXTERN_TEMPLATE else allowed
    words = list(outermost - allowed)
    for group in itertools.islice(groups_in(terms), 1, None):
        words += set(attribute_names(group)) - _ATTRIBUTES_IN_BODIES
        statements = split_at(group, ";") if "extern" in group else ()
        words += ("extern" for each in statements if "extern" in each and "shared" not in attribute_names(each))
    is_on_device = outermost & _EXECUTION_SPACES and "host" not in outermost
    forbidden = {"friend"} if is_on_device else {"friend", "asm", "__asm", "__asm__"}
    words += forbidden.intersection(flat(terms))
    # The host has a stand-in for such an instance, to which no anchor can point.
    words += ["device"] if declaration.is_instance and is_on_device and "global" not in outermost else []
    words += ["struct"] if may_declare_class_in_passing(declaration) else []
    # The preprocessor spells other letters differently from the object.
    words += (name for name in declaration.names if not name.isascii() or "\\" in name)
    return min(words, default=None)


def lasting_pragma(member: Member) -> str | None:
    depth = 0
    for token in (token for token in flat(member.tokens) if token[0] == "#"):
        quieting = _QUIETING_PRAGMA.match(token)
        if quieting and (depth or quieting[1] == "push"):
            depth += {"push": 1, "ignored": 0, "pop": -1}[quieting[1]]
        elif not _LOCAL_PRAGMA.match(token):
            return f"`{token[:60]}` in {member.label} could stay in effect in the next file"
    return f"a diagnostic pragma in {member.label} would stay in effect in the next file" if depth else None


def unknown_code(member: Member) -> str | None:
    defined = {(d.namespace, *d.names) for d in member.declarations if d.form is Form.FUNCTION}
    for declaration in member.declarations:
        is_undefined = declaration.form is Form.PROTOTYPE and (declaration.namespace, *declaration.names) not in defined
        if declaration.form is Form.OTHER or is_undefined:
            return f"{_describe(declaration)} in {member.label} is not among the declarations that may be fused"
        if word := _unknown_word(declaration):
            return f"'{word}' in {member.label} is used in a way that prevents fusing"
    return None


def seen_by_headers(member: Member) -> str | None:
    seen = (d for d in member.visible if not _is_hidden_from_headers(d, member.shared))
    return next(
        (f"{_describe(d)} in {member.label} could change the headers' meaning for other files" for d in seen), None
    )


def seen_by_neighbour(first: Member, second: Member) -> str | None:
    for declaration in first.visible:
        for name in second.words.intersection(declaration.names):
            if declaration.form is Form.NAMESPACE:
                theirs = next(second.having(name))
                is_seen = (theirs.form, theirs.namespace) != (Form.NAMESPACE, declaration.namespace)
            elif declaration.form is Form.EXTERN_TEMPLATE:
                is_seen = name in second.used or any(d.form is not Form.EXTERN_TEMPLATE for d in second.having(name))
            elif declaration.is_instance:
                is_seen = name in second.used and _takes_instance_from_neighbours(declaration, first.shared)
            else:
                is_seen = True
            if is_seen:
                return f"{second.label} could see '{name}' of {first.label}"
    return None


def different_opening(first: Member, second: Member) -> str | None:
    if first.opening and [d.code for d in first.opening] != [d.code for d in second.opening]:
        return f"{_describe(first.opening[-1])} of {first.label} would reach {second.label}"
    return None


ALONE_CHECKS: list[Callable[[Member], str | None]] = [lasting_pragma, unknown_code, seen_by_headers]
PAIR_CHECKS: list[Callable[[Member, Member], str | None]] = [seen_by_neighbour, different_opening]


def read_members(labels: Sequence[str], shared: SharedText, bodies: Sequence[str]) -> list[Member]:
    """Raises `Unreadable` if a member's brackets do not match."""
    having: Counter[str] = Counter()
    pairs = zip(labels, bodies, strict=True)
    members = [Member(label, body, shared, lambda name: having[name] > 1) for label, body in pairs]
    having.update(word for member in members for word in member.words)
    return members


def judge(passes: Sequence[Sequence[Member]]) -> Refusal | None:
    """None if all members may share the unit. Each pass holds every member, in the same order."""
    reasons: list[str] = []

    def found(candidates: Iterator[str | None]) -> bool:
        reason = next(filter(None, candidates), None)
        reasons.extend([reason] if reason else [])
        return reason is not None

    def clash(one: int, other: int) -> bool:
        pairs = ((members[a], members[b]) for members in passes for a, b in ((one, other), (other, one)))
        return found(check(*pair) for pair in pairs for check in PAIR_CHECKS)

    alone: list[list[int]] = []
    parts: list[list[int]] = []
    own_texts = ("".join(member.text for member in members) for members in passes)
    headers_forbid = found(
        check(members[0].shared, own) for members, own in zip(passes, own_texts, strict=True) for check in HEADER_CHECKS
    )
    for index in range(len(passes[0])):
        if headers_forbid or found(check(members[index]) for members in passes for check in ALONE_CHECKS):
            alone.append([index])
        elif part := next((part for part in parts if not any(clash(other, index) for other in part)), None):
            part.append(index)
        else:
            parts.append([index])
    return Refusal(sorted(parts + alone), reasons[0]) if reasons else None
