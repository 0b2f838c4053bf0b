"""A member's own code as declarations. Each form has one narrow shape, and all that has none of them is `OTHER`."""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from kernelkiln.sharing.fusing.tokens import (
    Brackets,
    Term,
    as_code,
    attribute_names,
    flat,
    is_group,
    is_name,
    is_pragma,
    split_at,
    with_template_arguments,
    without_attributes,
)

UNNAMED = ""
CLASS_KEYS = ("struct", "class", "union")
TYPE_WORDS = frozenset(
    ["void", "bool", "char", "short", "int", "long", "signed", "unsigned", "float", "double", "auto", "wchar_t"]
)
STORAGE_WORDS = frozenset(
    ["static", "extern", "inline", "__inline__", "__inline", "constexpr", "consteval", "constinit", "thread_local"]
)
QUALIFIERS = frozenset(["const", "volatile", "__restrict__", "__restrict"])
EXPRESSION_WORDS = frozenset(
    [
        *("return", "else", "do", "throw", "new", "delete", "case", "goto", "sizeof", "alignof", "operator", "not"),
        *("and", "or", "xor", "bitand", "bitor", "compl", "co_await", "co_return", "co_yield", "requires", "concept"),
        *("asm", "__asm__", "__asm", "using", "typedef", "namespace", "template", "friend"),
    ]
)
_MEMORY_SPACES = frozenset(["device", "constant", "managed", "shared"])
_TAKE_PARENTHESES = ("decltype", "typeof", "__typeof__", "noexcept", "throw")
_KEYWORDS = TYPE_WORDS | STORAGE_WORDS | QUALIFIERS | EXPRESSION_WORDS | {*CLASS_KEYS, "enum", *_TAKE_PARENTHESES}


class Form(enum.Enum):
    """What a declaration is."""

    NAMESPACE = "the start of a namespace's body"
    FUNCTION = "a function's definition"
    PROTOTYPE = "a function without its body"
    CONSTANT = "a variable that is constant, or on the device"
    TYPE = "a class or an enumeration, with its body"
    ALIAS = "an alias of a type or a namespace"
    USING = "a using-declaration or using-directive"
    INSTANTIATION = "an explicit instantiation"
    EXTERN_TEMPLATE = "a function's instance that is left to another file"
    ASSERTION = "a static assertion"
    OTHER = "anything else"


@dataclass
class Declaration:
    """One declaration in a namespace.

    `names` are those that it brings in, or the template that it instantiates or specialises. `before` are the
    specifiers, and `declarator` is the name as written. A function has its parameters and the rest `after` that.
    """

    form: Form
    names: list[str] = field(default_factory=list)
    before: Sequence[Term] = ()
    declarator: Sequence[Term] = ()
    after: Sequence[Term] = ()
    is_specialisation: bool = False
    has_c_linkage: bool = False
    namespace: tuple[str, ...] = ()
    terms: Sequence[Term] = ()

    @property
    def qualifiers(self) -> list[str]:
        return [str(part[0]) for part in split_at(self.declarator, "::")[:-1] if part]

    @property
    def is_instance(self) -> bool:
        """Whether it is about one instance of a template that is declared elsewhere."""
        return self.form in (Form.INSTANTIATION, Form.EXTERN_TEMPLATE) or (self.is_specialisation and bool(self.after))

    @property
    def code(self) -> str:
        return as_code(self.terms)


def _is_own_name(term: Term) -> bool:
    return is_name(term) and term not in _KEYWORDS


def split_declarator(terms: Sequence[Term]) -> tuple[Sequence[Term], Sequence[Term]]:
    """What comes before the qualified name that the terms end with, and that name. It is empty if there is none."""
    start = end = len(terms)
    while True:
        end -= end > 0 and is_group(terms[end - 1], "<")
        if not end or not _is_own_name(terms[end - 1]):
            return terms[:start], terms[start:]
        end -= 1 + (end > 1 and terms[end - 2] == "~")
        start = end
        if not end or terms[end - 1] != "::":
            return terms[:start], terms[start:]
        start = end = end - 1


def is_type(specifiers: Sequence[Term]) -> bool:
    """Whether the terms can be what stands before a declared name."""
    for before, term in zip(["", *specifiers], specifiers, strict=False):
        if isinstance(term, Brackets):
            if term.opener != "<" and not (term.opener == "(" and before in _TAKE_PARENTHESES):
                return False
        elif term in EXPRESSION_WORDS or not (is_name(term) or term in ("::", "*", "&")):
            return False
    return any(is_name(term) and term not in STORAGE_WORDS | QUALIFIERS for term in specifiers)


def _last_name(declarator: Sequence[Term]) -> str:
    return next(str(term) for term in reversed(declarator) if is_name(term))


def _parameters_at(head: Sequence[Term]) -> int | None:
    for place, term in enumerate(head):
        if term == "=" and "operator" not in head[:place]:
            return None
        if is_group(term, "(") and place and head[place - 1] not in _TAKE_PARENTHESES:
            return place
    return None


def _function(head: Sequence[Term], place: int) -> Declaration:
    """`place` is that of the parameters. `T name(x);` counts as a prototype, though it may define a variable."""
    after, form = head[place:], Form.FUNCTION if is_group(head[-1], "{") else Form.PROTOTYPE
    if "operator" in head[:place]:
        return Declaration(form, ["operator"], after=after)
    before, declarator = split_declarator(head[:place])
    follows = after[1] if after[1:] and not is_group(after[1], "{") else "const"
    if not declarator or follows not in ("const", "volatile", "noexcept", "throw", "&", "&&", "->", ":", "requires"):
        return Declaration(Form.OTHER)
    names = [term for term in declarator if is_name(term)]
    is_constructor = len(names) > 1 and names[-1] == names[-2]
    if not (is_type(before) or is_constructor) or (form is Form.PROTOTYPE and _has_several_declarators(after)):
        return Declaration(Form.OTHER)
    return Declaration(form, [_last_name(declarator)], before, declarator, after)


def _type(head: Sequence[Term]) -> Declaration:
    """A class or an enumeration, with nothing behind its body."""
    keys = 2 if head[0] == "enum" and head[1:2] in (["class"], ["struct"]) else 1
    title = [term for term in split_at(head[keys:-1], ":")[0] if term != "final"]
    before, declarator = split_declarator(title)
    names = [_last_name(declarator)] if declarator else []
    if head[0] == "enum" and keys == 1:
        names += [str(part[0]) for part in split_at(head[-1], ",") if part]
    if before or not names or not all(map(is_name, names)):
        return Declaration(Form.OTHER)
    return Declaration(Form.TYPE, names, head[:keys], declarator)


def _has_several_declarators(head: Sequence[Term]) -> bool:
    """In `a = n < 4, b = n > 4`, the comma is inside what looks like a template's arguments."""
    return "," in head or any(is_group(term, "<") and "=" in term for term in head)


def _constant(head: Sequence[Term], is_on_device: bool) -> Declaration:
    """One variable. If a `const` one needs start-up code after all, the unit's object shows it."""
    end = next((n for n, p in enumerate(head) if p == "=" or is_group(p, "[") or is_group(p, "{")), len(head))
    before, declarator = split_declarator(head[:end])
    is_constant = "constexpr" in before or ("const" in before and not any(is_group(term, "(") for term in head))
    is_plain = is_type(before) and {"extern", "enum", *CLASS_KEYS}.isdisjoint(before)
    if declarator and is_plain and not _has_several_declarators(head) and (is_constant or is_on_device):
        return Declaration(Form.CONSTANT, [_last_name(declarator)], before, declarator)
    return Declaration(Form.OTHER)


def _using(head: Sequence[Term]) -> Declaration:
    if head[2:3] == ["="] and is_name(head[1]) and not any(is_group(term, "{") for term in head):
        return Declaration(Form.ALIAS, [str(head[1])])
    return Declaration(Form.USING if head[0] == "using" and "=" not in head else Form.OTHER)


def _typedef(head: Sequence[Term]) -> Declaration:
    is_plain = len(head) > 1 and _is_own_name(head[-1]) and is_type(head[:-1])
    return Declaration(Form.ALIAS, [str(head[-1])]) if is_plain else Declaration(Form.OTHER)


def _instantiation(head: Sequence[Term], form: Form) -> Declaration:
    if (place := _parameters_at(head)) is not None:
        found = _function(head, place)
        is_plain = found.form is Form.PROTOTYPE and found.declarator
        return replace(found, form=form) if is_plain else Declaration(Form.OTHER)
    before, declarator = split_declarator(head)
    if form is Form.INSTANTIATION and declarator and len(before) == 1 and before[0] in CLASS_KEYS:
        return Declaration(form, [_last_name(declarator)], before, declarator)
    return Declaration(Form.OTHER)


def _untemplated(head: Sequence[Term], is_on_device: bool) -> Declaration:
    if not head or head[0] == "static_assert":
        return Declaration(Form.ASSERTION)
    if head[0] in ("using", "namespace"):
        return _using(head)
    if head[0] == "template":
        return _instantiation(head[1:], Form.INSTANTIATION)
    if head[:2] == ["extern", "template"]:
        return _instantiation(head[2:], Form.EXTERN_TEMPLATE)
    if head[0] == "typedef":
        return _typedef(head[1:])
    if (place := _parameters_at(head)) is not None:
        return _function(head, place)
    if head[0] in (*CLASS_KEYS, "enum"):
        return _type(head) if is_group(head[-1], "{") else Declaration(Form.OTHER)
    return _constant(head, is_on_device)


def _head(statement: Sequence[Term]) -> list[Term]:
    return with_template_arguments(without_attributes(statement))


def _read_declaration(statement: Sequence[Term]) -> Declaration:
    head, parameter_lists = _head(statement), []
    while head[:1] == ["template"] and head[1:] and is_group(head[1], "<"):
        parameter_lists.append(head[1])
        head = head[2:]
    found = _untemplated(head, not _MEMORY_SPACES.isdisjoint(attribute_names(statement)))
    found.terms, found.is_specialisation = statement, bool(parameter_lists) and not parameter_lists[0]
    return found


def _opens_scope(head: Sequence[Term]) -> bool:
    is_linkage = len(head) == 2 and head[0] == "extern" and str(head[1]).startswith('"')
    return is_linkage or "namespace" in head[:2]


def _ends_with_braces(head: Sequence[Term]) -> bool:
    """Whether braces that follow are a function's or a namespace's, behind which no semicolon is due."""
    place = _parameters_at(head)
    if place is None:
        return _opens_scope(head)
    initialises_member = ":" in head[place:] and (is_name(head[-1]) or is_group(head[-1], "<"))
    return not initialises_member


def _statements(terms: Sequence[Term]) -> Iterator[list[Term]]:
    """The declarations of a namespace, without their semicolons and the pragmas between them."""
    current: list[Term] = []
    for term in terms:
        is_last = term == ";" or (is_group(term, "{") and _ends_with_braces(_head(current)))
        if term != ";" and not is_pragma(term):
            current.append(term)
        if is_last and current:
            yield current
            current = []
    if current:
        yield ["unfinished", "}", *current]


def read_declarations(
    terms: Sequence[Term], namespace: tuple[str, ...] = (), has_c_linkage: bool = False
) -> Iterator[Declaration]:
    for statement in _statements(terms):
        head = without_attributes(statement)
        names_linkage = head[:1] == ["extern"] and head[1:2] in (['"C"'], ['"C++"'])
        is_c = head[1] == '"C"' if names_linkage else has_c_linkage
        if head and is_group(head[-1], "{") and _opens_scope(head[:-1]):
            inner = namespace
            for name in () if names_linkage else [str(word) for word in head[1:-1] if is_name(word)] or [UNNAMED]:
                form = Form.NAMESPACE if head == statement and "inline" not in head else Form.OTHER
                yield Declaration(form, [name], namespace=inner, terms=["namespace", name])
                inner = (*inner, name)
            yield from read_declarations(head[-1], inner, is_c)
        else:
            found = _read_declaration([term for term in statement if not names_linkage or term != head[1]])
            found.namespace, found.has_c_linkage = namespace, is_c
            yield found


def _names_a_class(terms: Sequence[Term], are_parameters: bool = False) -> bool:
    head = with_template_arguments(without_attributes(terms))
    for before, term, name, behind in zip([",", *head], head, [*head[1:], ""], [*head[2:], "", ""], strict=False):
        is_parameter = are_parameters and (before == "," or is_group(before, "<"))
        is_defined = not is_name(name) or behind in (":", "final") or is_group(behind, "{")
        if term in CLASS_KEYS and not is_parameter and not is_defined:
            return True
        if isinstance(term, Brackets) and _names_a_class(term, before == "template"):
            return True
    return False


def may_declare_class_in_passing(declaration: Declaration) -> bool:
    """As `void f(struct Unknown*)` does, in the namespace around it. In a function's body that is local."""
    terms = declaration.terms[:-1] if declaration.form is Form.FUNCTION else declaration.terms
    return _names_a_class(terms[2:] if declaration.form is Form.INSTANTIATION and not declaration.after else terms)


def names_in(terms: Sequence[Term]) -> list[str]:
    return [token for token in flat(terms) if is_name(token)]
