"""Whether each member of a unit means there what it means alone.

Members are preprocessed apart, so no macro passes between them, and the cut gives each its own copy of the headers'
state. What is left is what one member's declarations do to another's code. This file lists the declarations that can
do nothing, and all others are refused.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from kernelkiln.model.outcome import Refusal
from kernelkiln.sharing.fusing.declarations import Declaration, Form, names_in, read_declarations
from kernelkiln.sharing.fusing.shared_text import Role, SharedText
from kernelkiln.sharing.fusing.start_up import has_start_up_member, is_initialised_statically
from kernelkiln.sharing.fusing.tokens import (
    as_code,
    attribute_names,
    flat,
    groups_in,
    is_group,
    is_name,
    read_tokens,
    split_at,
    with_template_arguments,
    without_attributes,
)

# These end with the statement or function that follows them.
_LOCAL_PRAGMA = re.compile(
    r"#\s*pragma\s+(?:(?:no)?unroll|omp\s+(?!declare|threadprivate|requires)|GCC\s+(?:unroll|ivdep)|message"
    r"|nv_exec_check_disable|hd_warning_disable|clang\s+loop)"
)
_DIAGNOSTIC_PRAGMA = re.compile(r"#\s*pragma\s+(?:(?:GCC|clang)\s+diagnostic|nv_diag\w*|diag_\w+)\s*(push|pop)?")
# These say nothing of where code lies, what it is called or when it runs.
_ATTRIBUTES = re.compile(
    r"device|host|global|shared|constant|managed|grid_constant|launch_bounds|maxnreg|cluster_dims|block_size"
    r"|inline_hint|nv_pure|aligned|packed|may_alias|vector_size|always_inline|noinline|flatten|visibility|used"
    r"|(?:maybe_|warn_)?unused(?:_result)?|nodiscard|deprecated|fallthrough|(?:un)?likely|noreturn|nothrow|cold|hot"
    r"|const|pure|leaf|malloc|format|nonnull|no_unique_address|no_sanitize\w*"
)
_REPEATABLE = (Form.PROTOTYPE, Form.ANNOUNCEMENT, Form.ALIAS, Form.USING_DECLARATION, Form.USING_DIRECTIVE)
# The language calls these without naming them.
_CALLED_UNSEEN = ("begin", "end", "get")


class Member:
    """One member's own code, as one pass of the compiler sees it.

    `elsewhere` tells whether a neighbour's text has a name, and is asked only after all members are read.
    """

    def __init__(self, label: str, text: str, shared: SharedText, elsewhere: Callable[[str], bool]) -> None:
        self.label, self.text, self.shared, self._elsewhere = label, text, shared, elsewhere
        self.tokens = read_tokens(text)
        self.declarations = list(read_declarations(self.tokens))
        self.words = set(names_in(self.tokens))

    def private_namespace(self, declaration: Declaration) -> tuple[str, ...]:
        """The outermost namespace around it that no other text names, so that no other code can look into it."""
        for depth, name in enumerate(declaration.namespace, 1):
            if name and not self._elsewhere(name) and name not in self._inline_names and not self.shared.has(name):
                return declaration.namespace[:depth]
        return ()

    @cached_property
    def _inline_names(self) -> set[str]:
        return {name for d in self.declarations if d.form is Form.USING_DIRECTIVE for name in names_in(d.pieces)}

    @cached_property
    def visible(self) -> list[Declaration]:
        return [d for d in self.declarations if d.has_c_linkage or not self.private_namespace(d)]

    @cached_property
    def own_types(self) -> set[str]:
        classes = (d for d in self.declarations if d.form is Form.TYPE and d.declarator and not d.is_specialisation)
        return {d.names[0] for d in classes if not self._elsewhere(d.names[0]) and not self.shared.has(d.names[0])}

    @cached_property
    def _defined_types(self) -> set[tuple[str, ...]]:
        classes = (d for d in self.declarations if d.form is Form.TYPE and not d.is_specialisation)
        return {(*d.namespace, d.names[0]) for d in classes}

    def belongs_to_own_type(self, declaration: Declaration) -> bool:
        """Whether it defines a member of a class that this file defines."""
        qualifiers = declaration.qualifiers
        paths = ((*declaration.namespace, *qualifiers[:depth]) for depth in range(1, len(qualifiers) + 1))
        return not self._defined_types.isdisjoint(paths)

    def has_own_argument(self, specialisation: Declaration) -> bool:
        """`Own::Element`, `sizeof(Own)` and an alias of `Own` may be anything, so only the type itself counts."""
        namespaces = {name for declaration in self.declarations for name in declaration.namespace}
        for argument in split_at(with_template_arguments(specialisation.arguments), ","):
            *qualifiers, last = split_at((piece for piece in argument if piece not in ("const", "*", "&")), "::")
            is_type = len(last) == 1 or (len(last) == 2 and is_group(last[1], "<"))
            in_namespace = all(str(piece) in namespaces for qualifier in qualifiers for piece in qualifier)
            if is_type and in_namespace and str(last[0]) in self.own_types:
                return True
        return False

    def is_own_template(self, declaration: Declaration) -> bool:
        """Whether it specialises or instantiates a template that this file declares."""
        primaries = (d for d in self.declarations if d.is_template and not d.is_specialisation)
        is_declared = any((d.namespace, d.names) == (declaration.namespace, declaration.names) for d in primaries)
        return self.belongs_to_own_type(declaration) or (is_declared and not declaration.qualifiers)

    def _reaches_templates(self, declaration: Declaration) -> bool:
        """Whether it can change what a name means that the member's own text does not have."""
        if declaration.form in (Form.PROTOTYPE, Form.USING_DECLARATION) and not declaration.is_specialisation:
            return _is_called(declaration.names[0], self.shared)
        return declaration.form is Form.USING_DIRECTIVE

    @cached_property
    def opening(self) -> list[Declaration]:
        """All up to its last declaration that reaches further than its name. All members must have the same."""
        far = [number for number, d in enumerate(self.visible, 1) if self._reaches_templates(d)]
        if not far:
            return []
        end = next(number for number, d in enumerate(self.declarations, 1) if d is self.visible[far[-1] - 1])
        return self.declarations[:end]

    @cached_property
    def dynamic_memory(self) -> dict[str, set[str]]:
        """Its declarations of dynamic shared memory, by name. A later one takes the alignment of an earlier one."""
        found = defaultdict(set)
        groups = (group for declaration in self.declarations for group in groups_in(declaration.pieces))
        for statement in (part for group in groups if "extern" in group for part in split_at(group, ";")):
            if "extern" in statement and "shared" in attribute_names(statement):
                names = [piece for piece in without_attributes(statement) if is_name(piece)]
                found[str(names[-1])].add(as_code(statement))
        return found

    @cached_property
    def declared(self) -> dict[str, list[Declaration]]:
        """By name, the declarations that would change a neighbour that uses the name."""
        found = defaultdict(list)
        for declaration in self.visible:
            if declaration.form is Form.INSTANTIATION:
                # Alone, a neighbour would leave this instance to the link. In a unit it would get its own copy.
                is_open = self.shared.has_extern_template(declaration.names[0])
            else:
                is_open = not self.belongs_to_own_type(declaration)
                is_open = is_open and not (declaration.is_specialisation and self.has_own_argument(declaration))
            for name in declaration.names if is_open else ():
                found[name].append(declaration)
        return found

    @cached_property
    def used(self) -> set[str]:
        """The names in its text. To specialise or instantiate a template is not to use it."""
        times = Counter(name for declaration in self.declarations for name in names_in(declaration.pieces))
        times.subtract(d.names[0] for d in self.declarations if _is_instance(d) and d.names)
        return {name for name, number in times.items() if number > 0}

    def declares_before_use(self, name: str) -> bool:
        first = next(d for d in self.declarations if name in names_in(d.pieces))
        return name in first.names and names_in(first.pieces).count(name) == 1


def _is_instance(declaration: Declaration) -> bool:
    return declaration.is_specialisation or declaration.form is Form.INSTANTIATION


def _is_called(name: str, shared: SharedText) -> bool:
    return name in _CALLED_UNSEEN or Role.CALL in shared.roles(name)


def _is_template_unused(declaration: Declaration, shared: SharedText) -> bool:
    name = declaration.names[0]
    if not declaration.is_function:
        return not shared.uses_class(name)
    return name not in _CALLED_UNSEEN and all(role in (Role.PROTOTYPE, Role.DEFINITION) for role in shared.roles(name))


def _is_function_unused(name: str, shared: SharedText) -> bool:
    """The shared text may declare it, or have the name for something else, but not both."""
    roles = set()
    for role in shared.roles(name):
        roles.add(role)
        if roles not in ({Role.PROTOTYPE}, {Role.MENTION}):
            return False
    return name not in _CALLED_UNSEEN


def _is_out_of_headers_reach(declaration: Declaration, member: Member) -> bool:
    """Whether the shared text means the same with this declaration behind it."""
    form, shared = declaration.form, member.shared
    if form is Form.ASSERTION or member.belongs_to_own_type(declaration):
        return True
    if form is Form.INSTANTIATION:
        return not shared.has_extern_template(declaration.names[0]) or _is_template_unused(declaration, shared)
    if declaration.is_specialisation and form in (Form.FUNCTION, Form.PROTOTYPE, Form.TYPE, Form.ANNOUNCEMENT):
        if member.has_own_argument(declaration):
            return True
        return all(map(shared.is_only_a_namespace, declaration.qualifiers)) and _is_template_unused(declaration, shared)
    if declaration.is_specialisation or not all(map(shared.is_only_a_namespace, declaration.qualifiers)):
        return False
    if form is Form.FUNCTION:
        return _is_function_unused(declaration.names[0], shared)
    if form is Form.VARIABLE:
        return not any(map(shared.uses_announced_variable, declaration.names))
    if form is Form.TYPE:
        return not any(map(shared.uses_announced_class, declaration.names))
    return form in _REPEATABLE


def _describe(declaration: Declaration) -> str:
    if declaration.form is Form.OPERATOR:
        return "an operator"
    if declaration.is_specialisation and declaration.names:
        return f"a specialisation of '{declaration.names[0]}'"
    return f"'{declaration.names[-1]}'" if declaration.names else f"`{declaration.code[:60]}`"


def lasting_pragma(member: Member) -> str | None:
    depth = 0
    for token in (token for token in flat(member.tokens) if token[0] == "#"):
        diagnostic = _DIAGNOSTIC_PRAGMA.match(token)
        if diagnostic and diagnostic[1]:
            depth += 1 if diagnostic[1] == "push" else -1
        elif not _LOCAL_PRAGMA.match(token) and not (diagnostic and depth > 0):
            return f"`{token[:60]}` in {member.label} would outlast it"
    return f"a diagnostic pragma in {member.label} would outlast it" if depth else None


def unknown_code(member: Member) -> str | None:
    for name in (name for group in groups_in(member.tokens) for name in attribute_names(group)):
        if not _ATTRIBUTES.fullmatch(name):
            return f"the attribute '{name}' in {member.label} is not among those that may be fused"
    for declaration in member.declarations:
        if declaration.form is Form.OTHER:
            return f"{_describe(declaration)} in {member.label} is not among the declarations that may be fused"
    return None


def start_up_code(member: Member) -> str | None:
    for declaration in member.declarations:
        in_variable = declaration.form is Form.VARIABLE and not is_initialised_statically(declaration)
        if in_variable or (declaration.form is Form.TYPE and has_start_up_member(declaration.after[0])):
            return f"{_describe(declaration)} in {member.label} may run code when the program starts"
    return None


def reachable_from_headers(member: Member) -> str | None:
    for declaration in member.visible:
        if declaration.form is not Form.OTHER and not _is_out_of_headers_reach(declaration, member):
            return f"{_describe(declaration)} in {member.label} could change what the headers do for a neighbour"
    for name, statements in member.dynamic_memory.items():
        if any("align" in code for code in statements) and member.shared.announces_variable(name):
            return f"the alignment of '{name}' in {member.label} could change the headers' kernels for a neighbour"
    if any(declaration.form not in (*_REPEATABLE, Form.ASSERTION) for declaration in member.opening):
        return f"{_describe(member.opening[-1])} in {member.label} comes after other code, and would reach a neighbour"
    return None


def injected_friend(member: Member) -> str | None:
    """To instantiate a class is to define its friends, and a neighbour's template can tell that this has happened."""
    texts = member.shared, SharedText(member.text)
    for name in (name for text in texts for name in text.outside_friends):
        if any(text.announces_constant_function(name) for text in texts):
            return f"{member.label} could define the friend '{name}' for a neighbour"
    return None


def _signatures(declarations: Sequence[Declaration]) -> list[tuple[tuple[str, ...], str]]:
    return [(declaration.namespace, declaration.code) for declaration in declarations]


def _is_repeated(name: str, first: Member, second: Member) -> bool:
    """An alias or a prototype that both spell alike, before using it, means the same to both."""
    ours, theirs = first.declared[name], second.declared.get(name, [])
    is_alike = all(d.form in _REPEATABLE and not d.is_template for d in ours) and _signatures(ours) == _signatures(
        theirs
    )
    return is_alike and second.declares_before_use(name)


def visible_name(first: Member, second: Member) -> str | None:
    for name in sorted(first.declared.keys() & second.used):
        if not _is_repeated(name, first, second):
            return f"{second.label} could see '{name}' of {first.label}"
    for name in sorted(first.dynamic_memory.keys() & second.dynamic_memory.keys()):
        if first.dynamic_memory[name] != second.dynamic_memory[name]:
            return f"{first.label} and {second.label} declare '{name}' differently"
    return None


def different_opening(first: Member, second: Member) -> str | None:
    if first.opening and _signatures(first.opening) != _signatures(second.opening):
        return f"{_describe(first.opening[-1])} of {first.label} would reach {second.label}"
    return None


ALONE_CHECKS: list[Callable[[Member], str | None]] = [
    lasting_pragma,
    unknown_code,
    start_up_code,
    reachable_from_headers,
    injected_friend,
]
PAIR_CHECKS: list[Callable[[Member, Member], str | None]] = [visible_name, different_opening]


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
    for index in range(len(passes[0])):
        if found(check(members[index]) for members in passes for check in ALONE_CHECKS):
            alone.append([index])
        elif part := next((part for part in parts if not any(clash(other, index) for other in part)), None):
            part.append(index)
        else:
            parts.append([index])
    return Refusal(sorted(parts + alone), reasons[0]) if reasons else None
