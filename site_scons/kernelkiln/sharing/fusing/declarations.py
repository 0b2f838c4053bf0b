"""A member's own code as declarations. Each form has one narrow shape, and all that has none of them is `OTHER`."""

import enum
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kernelkiln.sharing.fusing.tokens import (
    Brackets,
    Piece,
    as_code,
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
_TAKE_PARENTHESES = ("decltype", "typeof", "__typeof__", "noexcept", "throw")
_KEYWORDS = TYPE_WORDS | STORAGE_WORDS | QUALIFIERS | EXPRESSION_WORDS | {*CLASS_KEYS, "enum", *_TAKE_PARENTHESES}


class Form(enum.Enum):
    """What a declaration is."""

    FUNCTION = "function"
    OPERATOR = "operator"
    VARIABLE = "variable"
    TYPE = "type"
    # These five define nothing, so they may stand twice in a translation unit.
    PROTOTYPE = "prototype"
    ANNOUNCEMENT = "declaration"
    ALIAS = "alias"
    USING_DECLARATION = "using-declaration"
    USING_DIRECTIVE = "using-directive"
    INSTANTIATION = "explicit instantiation"
    ASSERTION = "static assertion"
    OTHER = "code"


@dataclass
class Declaration:
    """One declaration in a namespace.

    `names` are those that it brings in, or the template that it instantiates or specialises with `arguments`.
    `before` are the specifiers, `declarator` the name as written, and `after` is the rest.
    """

    form: Form
    names: list[str] = field(default_factory=list)
    before: Sequence[Piece] = ()
    declarator: Sequence[Piece] = ()
    after: Sequence[Piece] = ()
    is_template: bool = False
    is_specialisation: bool = False
    has_c_linkage: bool = False
    namespace: tuple[str, ...] = ()
    pieces: Sequence[Piece] = ()

    @property
    def qualifiers(self) -> list[str]:
        return [str(part[0]) for part in split_at(self.declarator, "::")[:-1] if part]

    @property
    def arguments(self) -> Sequence[Piece]:
        return self.declarator[-1] if self.declarator and is_group(self.declarator[-1], "<") else ()

    @property
    def is_function(self) -> bool:
        return bool(self.after) and is_group(self.after[0], "(") and self.form is not Form.VARIABLE

    @property
    def code(self) -> str:
        return as_code(self.pieces)


def _is_own_name(piece: Piece) -> bool:
    return is_name(piece) and piece not in _KEYWORDS


def split_declarator(pieces: Sequence[Piece]) -> tuple[Sequence[Piece], Sequence[Piece]]:
    """What comes before the qualified name that the pieces end with, and that name. It is empty if there is none."""
    start = end = len(pieces)
    while True:
        end -= end > 0 and is_group(pieces[end - 1], "<")
        if not end or not _is_own_name(pieces[end - 1]):
            return pieces[:start], pieces[start:]
        end -= 1 + (end > 1 and pieces[end - 2] == "~")
        start = end
        if not end or pieces[end - 1] != "::":
            return pieces[:start], pieces[start:]
        start = end = end - 1


def is_type(specifiers: Sequence[Piece]) -> bool:
    """Whether the pieces can be what stands before a declared name."""
    for before, piece in zip(["", *specifiers], specifiers, strict=False):
        if isinstance(piece, Brackets):
            if piece.opener != "<" and not (piece.opener == "(" and before in _TAKE_PARENTHESES):
                return False
        elif piece in EXPRESSION_WORDS or not (is_name(piece) or piece in ("::", "*", "&")):
            return False
    return any(is_name(piece) and piece not in STORAGE_WORDS | QUALIFIERS for piece in specifiers)


def _last_name(declarator: Sequence[Piece]) -> str:
    return next(str(piece) for piece in reversed(declarator) if is_name(piece))


def _parameters_at(head: Sequence[Piece]) -> int | None:
    for place, piece in enumerate(head):
        if piece == "=" and "operator" not in head[:place]:
            return None
        if is_group(piece, "(") and place and head[place - 1] not in _TAKE_PARENTHESES:
            return place
    return None


def _declares_a_parameter(parameters: Sequence[Piece]) -> bool:
    """`T name(x);` may as well define a variable. One parameter that cannot be an expression settles it."""
    for words in split_at(with_template_arguments(without_attributes(parameters)), ","):
        words = split_at(words, "=")[0]
        before, name = split_declarator(words)
        is_named = bool(name) and is_type(before) and before[-1] not in ("*", "&")
        is_evident = any(word in TYPE_WORDS | QUALIFIERS for word in words if is_name(word))
        if not parameters or is_named or (is_type(words) and (is_evident or words[-1] in ("*", "&"))):
            return True
    return False


def _function(head: Sequence[Piece], place: int, is_surely_function: bool) -> Declaration:
    """`place` is that of the parameters."""
    after = head[place:]
    if "operator" in head[:place]:
        owner = head[: head.index("operator")]
        qualifiers = [*split_declarator(owner[:-1])[1], "::"] if owner[-1:] == ["::"] else []
        return Declaration(Form.OPERATOR, ["operator"], declarator=[*qualifiers, "operator"])
    before, declarator = split_declarator(head[:place])
    follows = after[1] if after[1:] and not is_group(after[1], "{") else "const"
    if not declarator or follows not in ("const", "volatile", "noexcept", "throw", "&", "&&", "->", ":", "requires"):
        return Declaration(Form.OTHER)
    names = [piece for piece in declarator if is_name(piece)]
    is_constructor = len(names) > 1 and names[-1] == names[-2]
    is_function = is_surely_function or before[-1:] == ["void"] or _declares_a_parameter(after[0])
    if not is_function or not (is_type(before) or is_constructor):
        return Declaration(Form.OTHER)
    form = Form.FUNCTION if is_group(head[-1], "{") else Form.PROTOTYPE
    return Declaration(form, [_last_name(declarator)], before, declarator, after)


def _type(head: Sequence[Piece]) -> Declaration:
    """A class or an enumeration, with nothing behind its body."""
    has_body = is_group(head[-1], "{")
    keys = 2 if head[0] == "enum" and head[1:2] in (["class"], ["struct"]) else 1
    title = [piece for piece in split_at(head[keys : len(head) - has_body], ":")[0] if piece != "final"]
    before, declarator = split_declarator(title)
    names = [_last_name(declarator)] if declarator else []
    if has_body and head[0] == "enum" and keys == 1:
        names += [str(part[0]) for part in split_at(with_template_arguments(head[-1]), ",") if part]
    if before or not names or not all(map(is_name, names)):
        return Declaration(Form.OTHER)
    form = Form.TYPE if has_body else Form.ANNOUNCEMENT
    return Declaration(form, names, head[:keys], declarator, head[-1:] if has_body else ())


def _typedef(head: Sequence[Piece]) -> Declaration:
    while head and is_group(head[-1], "["):
        head = head[:-1]
    if len(head) > 2 and is_group(head[-2], "{") and head[0] in (*CLASS_KEYS, "enum") and _is_own_name(head[-1]):
        is_unnamed = is_group(head[1], "{")
        defined = _type([head[0], head[-1], head[1]] if is_unnamed else head[:-1])
        defined.names.append(str(head[-1]))
        return defined
    if len(head) > 2 and is_group(head[-1], "(") and is_group(head[-2], "(") and head[-2][:1] == ["*"]:
        head = [*head[:-2], *head[-2]]
    is_plain = len(head) > 1 and _is_own_name(head[-1]) and is_type(head[:-1])
    return Declaration(Form.ALIAS, [str(head[-1])]) if is_plain else Declaration(Form.OTHER)


def _variables(head: Sequence[Piece]) -> Declaration:
    """`after` has a group with each initialiser."""
    found = Declaration(Form.VARIABLE)
    for part in split_at(head, ","):
        end = next((n for n, p in enumerate(part) if p == "=" or is_group(p, "[") or is_group(p, "{")), len(part))
        before, declarator = split_declarator(part[:end])
        is_further = bool(found.names) and set(map(str, before)) <= {"*"} and len(declarator) == 1
        if not declarator or not (is_further or (not found.names and is_type(before))):
            return Declaration(Form.OTHER)
        rest = list(itertools.dropwhile(lambda piece: is_group(piece, "["), part[end:]))
        if rest and rest[0] != "=" and len(rest) > 1:
            return Declaration(Form.OTHER)
        if not is_further:
            found.before, found.declarator = before, declarator
        elif not before:
            # In `T* a, b;` only the first is a pointer.
            found.before = [piece for piece in found.before if piece != "*"]
        found.names.append(_last_name(declarator))
        found.after = [*found.after, *([Brackets("(", rest[rest[0] == "=" :])] if rest else [])]
    if "extern" in found.before and not found.after:
        found.form = Form.ANNOUNCEMENT
    return found


def _using(head: Sequence[Piece]) -> Declaration:
    if head[1:2] == ["namespace"]:
        return Declaration(Form.USING_DIRECTIVE)
    if head[2:3] == ["="] and is_name(head[1]) and not any(is_group(piece, "{") for piece in head):
        return Declaration(Form.ALIAS, [str(head[1])])
    before, declarator = split_declarator(head[1:])
    if before or not declarator:
        return Declaration(Form.OTHER)
    return Declaration(Form.USING_DECLARATION, [_last_name(declarator)])


def _instantiation(head: Sequence[Piece]) -> Declaration:
    place = _parameters_at(head)
    found = Declaration(Form.OTHER)
    if place is not None:
        found = _function(head, place, is_surely_function=True)
    elif head and head[0] in CLASS_KEYS:
        found = _type(head)
    found.form = Form.INSTANTIATION if found.form in (Form.PROTOTYPE, Form.ANNOUNCEMENT) else Form.OTHER
    return found


def _untemplated(head: Sequence[Piece], is_template: bool) -> Declaration:
    if not head or head[0] == "static_assert":
        return Declaration(Form.ASSERTION)
    if head[0] in ("using", "namespace"):
        return _using(head)
    if head[0] == "template":
        return _instantiation(head[1:])
    if head[0] == "typedef":
        return _typedef(head[1:])
    if head[0] == "concept" and head[2:3] == ["="]:
        return Declaration(Form.ALIAS, [str(head[1])])
    if (place := _parameters_at(head)) is not None:
        return _function(head, place, is_template or is_group(head[-1], "{"))
    return _type(head) if head[0] in (*CLASS_KEYS, "enum") else _variables(head)


def _head(statement: Sequence[Piece]) -> list[Piece]:
    return with_template_arguments(without_attributes(statement))


def read_declaration(statement: Sequence[Piece]) -> Declaration:
    head, parameter_lists = _head(statement), []
    while head[:1] == ["template"] and head[1:] and is_group(head[1], "<"):
        parameter_lists.append(head[1])
        head = head[2:]
    found = _untemplated(head, bool(parameter_lists))
    found.pieces, found.is_template = statement, any(parameter_lists)
    found.is_specialisation = bool(parameter_lists) and (bool(found.arguments) or not all(parameter_lists))
    return found


def _opens_scope(head: Sequence[Piece]) -> bool:
    is_linkage = len(head) == 2 and head[0] == "extern" and str(head[1]).startswith('"')
    return is_linkage or head[:1] == ["namespace"] or head[:2] == ["inline", "namespace"]


def _ends_with_braces(head: Sequence[Piece]) -> bool:
    """Whether braces that follow are a function's or a namespace's, behind which no semicolon is due."""
    place = _parameters_at(head)
    if place is None:
        return _opens_scope(head)
    initialises_member = ":" in head[place:] and (is_name(head[-1]) or is_group(head[-1], "<"))
    return not initialises_member


def statements(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    """The declarations of a namespace or a class, without their semicolons and the pragmas between them."""
    current: list[Piece] = []
    for piece in pieces:
        is_last = piece == ";" or (is_group(piece, "{") and _ends_with_braces(_head(current)))
        if piece != ";" and not is_pragma(piece):
            current.append(piece)
        if is_last and current:
            yield current
            current = []
    if current:
        yield ["unfinished", "}", *current]


def read_declarations(
    pieces: Sequence[Piece], namespace: tuple[str, ...] = (), has_c_linkage: bool = False
) -> Iterator[Declaration]:
    for statement in statements(pieces):
        head = without_attributes(statement)
        names_linkage = head[:1] == ["extern"] and head[1:2] in (['"C"'], ['"C++"'])
        is_c = head[1] == '"C"' if names_linkage else has_c_linkage
        if head and is_group(head[-1], "{") and _opens_scope(head[:-1]):
            names = [str(word) for word in head[:-1] if is_name(word) and word not in ("inline", "namespace")]
            inner = namespace if names_linkage else (*namespace, *(names or [UNNAMED]))
            if "inline" in head:
                yield Declaration(Form.USING_DIRECTIVE, namespace=namespace, pieces=head[:-1])
            yield from read_declarations(head[-1], inner, is_c)
        else:
            found = read_declaration([piece for piece in statement if not names_linkage or piece != head[1]])
            found.namespace, found.has_c_linkage = namespace, is_c
            yield found


def names_in(pieces: Sequence[Piece]) -> list[str]:
    return [token for token in flat(pieces) if is_name(token)]
