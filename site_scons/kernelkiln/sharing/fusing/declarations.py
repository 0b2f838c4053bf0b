"""The declarations at namespace scope of preprocessed C++: what each names, mentions and holds.

This is no full parser. What it does not recognise is `Form.UNKNOWN`, which keeps a source out of any unit.
"""

import enum
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from kernelkiln.sharing.fusing.tokens import (
    Brackets,
    Piece,
    flat,
    is_group,
    is_name,
    read_tokens,
    split_at,
    with_template_arguments,
)

BUILT_IN_TYPES = frozenset(
    "void bool char wchar_t char8_t char16_t char32_t short int long signed unsigned float double __int128 "  # noqa: SIM905
    "size_t ptrdiff_t int8_t int16_t int32_t int64_t uint8_t uint16_t uint32_t uint64_t".split()
)
SPECIFIERS = frozenset(
    "const volatile static extern inline __inline __inline__ constexpr consteval constinit thread_local __thread "  # noqa: SIM905
    "typedef typename struct class union enum friend virtual explicit mutable auto __restrict__ __restrict "
    "final".split()
)
MEMORY_SPACES = frozenset({"device", "constant", "managed", "shared"})
_CLASS_KEYS = ("struct", "class", "union", "enum")
_TAKE_AN_OPERAND = ("decltype", "__decltype", "typeof", "__typeof", "__typeof__", "noexcept", "throw", "requires")
_ANNOTATIONS = ("__attribute__", "__attribute", "alignas", "_Alignas", "__declspec")
_ASM = ("asm", "__asm", "__asm__")


class Form(enum.Enum):
    """The kinds of declaration that the check tells apart."""

    TYPE = "type"
    ALIAS = "alias"
    FUNCTION = "function"
    OPERATOR = "operator"
    VARIABLE = "variable"
    USING_DIRECTIVE = "using-directive"
    EXTERN_TEMPLATE = "extern template"
    ASSEMBLY = "asm declaration"
    PRAGMA = "pragma"
    # An explicit instantiation or a static_assert, which uses names and adds none.
    USE = "use"
    UNKNOWN = "declaration of an unusual form"


@dataclass
class Declaration:
    """One declaration.

    `namespace` leaves out unnamed and inline namespaces. `head` has the pieces before any body or initialiser, without
    attributes. `body` is what a class or function holds, and `initialiser` what a variable starts from.
    """

    pieces: Sequence[Piece]
    namespace: tuple[str, ...]
    in_unnamed_namespace: bool
    has_c_linkage: bool
    form: Form = Form.UNKNOWN
    names: list[str] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)
    head: list[Piece] = field(default_factory=list)
    parameters: Brackets | None = None
    body: Brackets | None = None
    initialiser: list[Piece] = field(default_factory=list)
    is_template: bool = False
    is_specialisation: bool = False
    tokens: list[str] = field(default_factory=list)
    mentions: set[str] = field(default_factory=set)

    @property
    def signature(self) -> tuple[tuple[str, ...], str]:
        """Equal for declarations that are spelled alike in one namespace."""
        return self.namespace, " ".join(self.tokens)


@dataclass
class Outline:
    """The declarations of a text in order, the namespaces that it opens, and the names of the inline ones."""

    declarations: list[Declaration] = field(default_factory=list)
    namespaces: set[tuple[str, ...]] = field(default_factory=set)
    inline_names: set[str] = field(default_factory=set)


def takes_classes(declaration: Declaration) -> bool:
    """Whether argument-dependent lookup could choose this function."""
    if declaration.form is not Form.FUNCTION or not declaration.parameters:
        return False
    for parameter in split_at(declaration.parameters, ","):
        words = [word for word in parameter if is_name(word) and word not in SPECIFIERS]
        if not words or words[0] not in BUILT_IN_TYPES:
            return True
    return False


def specialises_one_of(specialisation: Declaration, candidates: Iterable[Declaration]) -> bool:
    """Whether its template is among these declarations of its name. One in another namespace is not."""
    words = [piece for piece in specialisation.head if not is_group(piece, "<")]
    qualifier = tuple(words[-3:-2]) if words[-2:-1] == ["::"] else ()
    return any(
        other.namespace[-1:] == (qualifier or specialisation.namespace[-1:])
        for other in candidates
        if other.is_template and not other.is_specialisation
    )


def _without_attributes(pieces: Sequence[Piece], attributes: set[str]) -> list[Piece]:
    result: list[Piece] = []
    for piece in pieces:
        if not isinstance(piece, Brackets):
            if piece != "__extension__" and not piece.startswith("#"):
                result.append(piece)
        elif piece.opener == "(" and result and (result[-1] in _ANNOTATIONS or (result[-1] in _ASM and result[1:])):
            attributes.update(word.strip("_") for word in (str(result.pop()), *flat(piece)))
        elif piece.opener == "[" and len(piece) == 1 and is_group(piece[0], "["):
            attributes.update(word.strip("_") for word in flat(piece))
        else:
            result.append(piece)
    return result


def _parameter_list(head: Sequence[Piece]) -> int | None:
    """Where the first parentheses stand that are no operand of `decltype` or its like."""
    for index, piece in enumerate(head):
        if piece == "=" and "operator" not in head[:index]:
            return None
        if is_group(piece, "(") and index and head[index - 1] not in _TAKE_AN_OPERAND:
            return index
    return None


def _ends_with_body(pieces: Sequence[Piece], following: Piece) -> bool:
    """Whether the braces at the end of `pieces` close a function."""
    if isinstance(following, Brackets):
        continues = following.opener != "[" or not (following and is_group(following[0], "["))
    else:
        continues = following == "catch" or not (is_name(following) or following in ("::", "~") or following[0] == "#")
    if continues:
        return False
    head = with_template_arguments(_without_attributes(pieces[:-1], set()))
    return _parameter_list(head) is not None or not any(piece in _CLASS_KEYS for piece in head)


def statements(scope: Sequence[Piece]) -> Iterator[list[Piece]]:
    """The declarations of a namespace or class, each as its pieces."""
    current: list[Piece] = []
    for index, piece in enumerate(scope):
        if piece == ";":
            ended = True
        else:
            current.append(piece)
            if isinstance(piece, Brackets):
                following = scope[index + 1] if index + 1 < len(scope) else "end"
                ended = piece.opener == "{" and (_opens_scope(current) or _ends_with_body(current, following))
            else:
                ended = len(current) == 1 and piece.startswith("#")
        if ended and current:
            yield current
            current = []
    if current:
        yield current


def _opens_scope(pieces: Sequence[Piece]) -> bool:
    return "namespace" in pieces[:2] or (len(pieces) == 3 and pieces[0] == "extern" and str(pieces[1])[0] == '"')


def _last_name(pieces: Sequence[Piece]) -> list[str]:
    """The name that a declarator ends with, also inside parentheses as in `(*name)(int)`."""
    for piece in pieces:
        if isinstance(piece, Brackets) and piece.opener == "(" and ("*" in piece[:4] or "&" in piece[:1]):
            return _last_name(piece)
    names = [str(piece) for piece in pieces if is_name(piece) and piece not in SPECIFIERS]
    return [name for name in names[-1:] if name not in BUILT_IN_TYPES]


def _looks_like_parameters(group: Brackets) -> bool:
    """Tells `T f(U u);` from `T x(u);`. Where only the meaning of a name could, it is taken for a variable."""

    def is_parameter(part: list[Piece]) -> bool:
        declared = split_at(part, "=")[0]
        if not declared or declared[0] == "." or declared[-1] in ("&", "*"):
            return True
        if declared[0] in ("const", "volatile", *_CLASS_KEYS) or any(str(p) in BUILT_IN_TYPES for p in declared[:3]):
            return not any(is_group(piece, "(") or is_group(piece, "{") for piece in declared[1:2])
        return len(declared) > 1 and is_name(declared[-1]) and declared[-2] not in ("::", ".", "->", "+", "-", "/")

    parts = split_at(with_template_arguments(group), ",")
    return all(map(is_parameter, parts)) and group[:1] not in (["&"], ["*"], ["new"])


def _read_variables(declaration: Declaration, pieces: Sequence[Piece]) -> None:
    for number, part in enumerate(split_at(pieces, ",")):
        start = len(part)
        for index, piece in enumerate(part):
            after_name = index > 0 and is_name(part[index - 1]) and part[index - 1] not in _TAKE_AN_OPERAND
            is_declarator = isinstance(piece, Brackets) and ("*" in piece[:1] or ("&" in piece[:1] and index == 1))
            if piece == "=" or is_group(piece, "{") or (is_group(piece, "(") and after_name and not is_declarator):
                start = index
                break
        names = _last_name(part[:start])
        if not names:
            declaration.form = Form.UNKNOWN
        if number and "*" in flat(part[:start]):
            declaration.head.append("*")
        declaration.head += [] if number else part[:start]
        declaration.names += names
        declaration.initialiser += part[start:]


def _read_type(declaration: Declaration, pieces: list[Piece], braces: int) -> None:
    body = pieces[braces]
    assert isinstance(body, Brackets)
    head = split_at(pieces[:braces], ":")[0]
    declaration.form, declaration.head, declaration.body = Form.TYPE, head, body
    declaration.names = _last_name(head)
    declaration.is_specialisation |= declaration.is_template and any(is_group(piece, "<") for piece in head[-2:])
    if "enum" in head and "class" not in head and "struct" not in head:
        declaration.names += [str(part[0]) for part in split_at(body, ",") if part]
    if declarators := pieces[braces + 1 :]:
        declaration.form = Form.TYPE if "typedef" in head else Form.VARIABLE
        _read_variables(declaration, declarators)
    elif not declaration.names:
        declaration.form = Form.UNKNOWN


def _read_function(declaration: Declaration, pieces: list[Piece], parentheses: int) -> bool:
    """False if the parentheses hold a variable's declarator or initialiser."""
    head, parameters, last = pieces[:parentheses], pieces[parentheses], pieces[-1]
    assert isinstance(parameters, Brackets)
    body = last if isinstance(last, Brackets) and last.opener == "{" and "=" not in pieces[parentheses:] else None
    names = _last_name(head)
    if "operator" in head:
        declaration.form, names = Form.OPERATOR, []
    elif not names or "*" in parameters[:1] or "," in head or (body is None and "," in pieces[parentheses:]):
        return False
    elif body is not None or declaration.is_template or "void" in head[-2:] or _looks_like_parameters(parameters):
        declaration.form = Form.FUNCTION
    else:
        return False
    declaration.names, declaration.head, declaration.parameters, declaration.body = names, head, parameters, body
    return True


def _read_using(declaration: Declaration, pieces: list[Piece]) -> None:
    if pieces[1] == "namespace":
        declaration.form = Form.USING_DIRECTIVE
    elif "=" in pieces[2:3]:
        declaration.form, declaration.names = Form.ALIAS, [str(pieces[1])]
    elif "operator" not in pieces and "enum" not in pieces:
        declaration.form, declaration.names = Form.ALIAS, [str(part[-1]) for part in split_at(pieces, ",") if part]


def _with_bare_name(pieces: list[Piece]) -> list[Piece]:
    """`T (max)(T, T)` declares what `T max(T, T)` does."""
    index = _parameter_list(pieces)
    if (
        index is None
        or "operator" in pieces[:index]
        or not any(is_group(p, "(") for p in pieces[index + 1 : index + 2])
    ):
        return pieces
    inside = pieces[index]
    is_a_name = bool(inside) and all(is_name(piece) or piece == "::" for piece in inside)
    return [*pieces[:index], *inside, *pieces[index + 1 :]] if is_a_name else pieces


def _classify(declaration: Declaration) -> None:
    pieces = with_template_arguments(_without_attributes(declaration.pieces, declaration.attributes))
    if len(pieces) > 2 and pieces[0] == "extern" and str(pieces[1])[0] == '"':
        declaration.has_c_linkage = pieces[1] == '"C"'
        del pieces[1]
    while len(pieces) > 2 and pieces[0] == "template" and is_group(pieces[1], "<"):
        declaration.is_template = True
        declaration.is_specialisation |= not pieces[1]
        del pieces[:2]
    pieces = _with_bare_name(pieces)
    parentheses = _parameter_list(pieces)
    braces = next((index for index, piece in enumerate(pieces) if is_group(piece, "{")), None)
    before_braces = pieces[:braces]
    if not pieces:
        declaration.form = Form.PRAGMA if declaration.tokens[0].startswith("#") else Form.USE
    elif pieces[0] in _ASM:
        declaration.form = Form.ASSEMBLY
    elif pieces[:2] == ["extern", "template"]:
        declaration.form = Form.EXTERN_TEMPLATE
    elif pieces[0] == "template" and "<" in pieces[1:2]:
        declaration.form = Form.UNKNOWN
    elif pieces[0] in ("template", "static_assert"):
        declaration.form = Form.USE
    elif pieces[0] in ("using", "namespace", "concept") and pieces[1:]:
        _read_using(declaration, pieces)
    elif (
        braces is not None
        and any(piece in _CLASS_KEYS for piece in before_braces)
        and "=" not in before_braces
        and _parameter_list(before_braces) is None
    ):
        _read_type(declaration, pieces, braces)
    elif "typedef" in pieces:
        names = [name for part in split_at(pieces, ",") for name in _last_name(part)]
        declaration.form, declaration.names = Form.ALIAS if names else Form.UNKNOWN, names
    elif pieces[0] in _CLASS_KEYS and sum(is_name(p) and p not in _CLASS_KEYS for p in split_at(pieces, ":")[0]) == 1:
        declaration.form, declaration.names = Form.TYPE, _last_name(split_at(pieces, ":")[0])
    elif parentheses is None or not _read_function(declaration, pieces, parentheses):
        declaration.form = Form.VARIABLE
        _read_variables(declaration, pieces)
        declaration.is_specialisation |= declaration.is_template and is_group((declaration.head or [""])[-1], "<")


def read_declaration(
    pieces: Sequence[Piece], namespace: tuple[str, ...] = (), unnamed: bool = False, c_linkage: bool = False
) -> Declaration:
    declaration = Declaration(pieces, namespace, unnamed, c_linkage, tokens=list(flat(pieces)))
    declaration.mentions = set(filter(is_name, set(declaration.tokens)))
    _classify(declaration)
    return declaration


def _read_scope(scope: Brackets, outline: Outline, namespace: tuple[str, ...], unnamed: bool, c_linkage: bool) -> None:
    for pieces in statements(scope):
        inner = pieces[-1]
        if not (isinstance(inner, Brackets) and inner.opener == "{" and _opens_scope(pieces)):
            outline.declarations.append(read_declaration(pieces, namespace, unnamed, c_linkage))
        elif pieces[0] == "extern":
            _read_scope(inner, outline, namespace, unnamed, pieces[1] == '"C"')
        else:
            words = [str(word) for word in _without_attributes(pieces[:-1], set()) if word != "namespace"]
            parts = [part for part in split_at(words, "::") if part]
            path = (*namespace, *(str(part[0]) for part in parts if "inline" not in part))
            outline.inline_names.update(str(part[-1]) for part in parts if "inline" in part)
            outline.namespaces.update(path[:depth] for depth in range(1, len(path) + 1))
            _read_scope(inner, outline, path, unnamed or words in ([], ["inline"]), c_linkage)


def read_outline(text: str) -> Outline:
    """Raises `Unreadable` if the brackets do not match."""
    outline = Outline()
    _read_scope(read_tokens(text), outline, (), False, False)
    return outline
