"""Which declarations hold state that each translation unit has its own copy of, or run code when a program starts."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from kernelkiln.sharing.fusing.declarations import (
    BUILT_IN_TYPES,
    MEMORY_SPACES,
    Declaration,
    Form,
    read_declaration,
    statements,
)
from kernelkiln.sharing.fusing.tokens import (
    Brackets,
    Piece,
    flat,
    is_group,
    is_name,
    split_at,
    with_template_arguments,
)

_STORAGE = ("static", "thread_local", "__thread")
_WITHOUT_EFFECTS = BUILT_IN_TYPES | {
    *("sizeof", "alignof", "decltype", "static_cast", "reinterpret_cast", "const_cast", "dim3"),
    *("min", "max", "lowest", "epsilon", "infinity", "quiet_NaN", "sqrt", "sqrtf", "log", "logf", "log2", "log2f"),
}
_START_UP_ATTRIBUTES = frozenset({"constructor", "destructor", "section", "init_priority"})


def may_have_static_storage(declaration: Declaration) -> bool:
    return not declaration.mentions.isdisjoint(_STORAGE)


def is_internal(declaration: Declaration) -> bool:
    """Whether each translation unit gets its own.

    That is taken to hold for every variable on the device: without `-rdc`, nvcc defines even an `extern` one in each.
    """
    head = declaration.head
    if declaration.in_unnamed_namespace or "static" in head:
        return True
    if declaration.form is not Form.VARIABLE:
        return False
    if "extern" in head and not declaration.initialiser:
        return bool(declaration.attributes & MEMORY_SPACES - {"shared"})
    return bool(declaration.attributes & MEMORY_SPACES) or (is_constant(declaration) and "inline" not in head)


def is_constant(variable: Declaration) -> bool:
    declarators = [piece for piece in variable.head if isinstance(piece, Brackets) and piece.opener == "("]
    # A head ends with a star if a later declarator of the same declaration is a pointer.
    is_pointer_inside = declarators and "*" in declarators[0] and variable.head[-1] != "*"
    head = declarators[0] if is_pointer_inside else variable.head
    outermost = split_at(head, "*")[-1]
    return "constexpr" in variable.head or "const" in outermost or ("&" in outermost and "const" in variable.head)


def _local_statics(block: Sequence[Piece]) -> Iterator[Declaration]:
    """The variables with static storage in a function's body, at any depth."""
    for statement in split_at(block, ";"):
        storage = next((index for index, piece in enumerate(statement) if piece in _STORAGE), None)
        if storage is not None:
            earlier = [index for index in range(storage) if is_group(statement[index], "{") or statement[index] == ":"]
            yield read_declaration(statement[max(earlier, default=-1) + 1 :])
        for piece in statement:
            if isinstance(piece, Brackets):
                yield from _local_statics(piece)


def _is_fixed(local: Declaration) -> bool:
    """A constant that starts from a parameter keeps its first caller's value, so only literals are fixed."""
    if "constexpr" in local.head or "shared" in local.attributes:
        return True
    if local.form is Form.FUNCTION:
        return local.body is not None and not _has_local_state(local)
    names = set(filter(is_name, flat(local.initialiser))) - {"true", "false", "nullptr"} - _WITHOUT_EFFECTS
    return local.form is Form.VARIABLE and is_constant(local) and not names


def _has_local_state(declaration: Declaration) -> bool:
    blocks = [piece for piece in declaration.pieces if isinstance(piece, Brackets)]
    return not all(_is_fixed(local) for block in blocks for local in _local_statics(block))


def class_members(declaration: Declaration) -> Iterator[Declaration]:
    pieces = list(declaration.body or ())
    for index in reversed(range(len(pieces) - 1)):
        if pieces[index] in ("public", "private", "protected") and pieces[index + 1] == ":":
            del pieces[index : index + 2]
    return (read_declaration(member) for member in statements(pieces))


def _holds_state(declaration: Declaration, internal: bool) -> bool:
    is_class = declaration.body is not None and declaration.form in (Form.TYPE, Form.VARIABLE)
    if not is_class:
        on_device = bool(declaration.attributes & {"device", "global"})
        return (internal or on_device or declaration.form is Form.UNKNOWN) and _has_local_state(declaration)
    for member in class_members(declaration):
        is_static_data = member.form is Form.VARIABLE and "static" in member.head and not is_constant(member)
        if (internal and is_static_data) or _holds_state(member, internal):
            return True
    return False


def _has_flag_for_compile_time(declaration: Declaration) -> bool:
    """A friend that another template may define shows whether that template has been used in the file so far."""
    if not (declaration.is_template and declaration.form is Form.TYPE and "friend" in declaration.mentions):
        return False
    friends = (member for member in class_members(declaration) if "friend" in member.head and not member.is_template)
    return any(friend.body is None and ("auto" in friend.head or "constexpr" in friend.head) for friend in friends)


def holds_own_state(declaration: Declaration) -> bool:
    """Whether something in it can change, and each translation unit would have a copy of that."""
    internal = is_internal(declaration)
    if declaration.form is Form.VARIABLE and internal and not is_constant(declaration):
        return True
    if declaration.form is Form.UNKNOWN and not declaration.is_template and "static" in declaration.pieces:
        return True
    if _has_flag_for_compile_time(declaration):
        return True
    return may_have_static_storage(declaration) and _holds_state(declaration, internal)


def _calls(pieces: Sequence[Piece]) -> Iterator[str]:
    """The names that an expression calls or constructs. A lambda that is called, `new` and `++` give an empty name."""
    nested = [piece for piece in with_template_arguments(pieces) if not is_group(piece, "<")]
    for before, piece in itertools.pairwise(["=", *nested]):
        if piece in ("new", "++", "--") or (is_group(piece, "(") and is_group(before, "{")):
            yield ""
        elif isinstance(piece, Brackets):
            if piece.opener != "[" and is_name(before):
                yield str(before)
            is_lambda_body = piece.opener == "{" and isinstance(before, Brackets)
            yield from () if is_lambda_body else _calls(piece)


def runs_at_start(declaration: Declaration, named: Callable[[str], Sequence[Declaration]]) -> bool:
    """Whether it may have an effect when the program starts or ends. `named` finds the project's own declarations."""
    if declaration.attributes & _START_UP_ATTRIBUTES or declaration.form is Form.ASSEMBLY:
        return True
    head, initialiser = declaration.head, declaration.initialiser
    if declaration.form is not Form.VARIABLE or "constexpr" in head or declaration.attributes & MEMORY_SPACES:
        return False
    if "extern" in head and not initialiser:
        return False

    def is_plain(name: str, seen: frozenset[str] = frozenset()) -> bool:
        """A constexpr function, or a type whose objects are made and destroyed without running code."""
        for other in named(name):
            if other.form is Form.FUNCTION and "constexpr" not in other.head:
                return False
            if other.form in (Form.TYPE, Form.ALIAS, Form.VARIABLE) and other is not declaration:
                inner = other.mentions - seen - {name}
                types = [word for word in inner if any(d.form in (Form.TYPE, Form.ALIAS) for d in named(word))]
                if _constructs(other) or not all(is_plain(word, seen | inner | {name}) for word in types):
                    return False
        return True

    if not all(name in _WITHOUT_EFFECTS or (named(name) and is_plain(name)) for name in _calls(initialiser)):
        return True
    if "*" in head or "&" in head:
        return False
    type_names = set(filter(is_name, flat(head))) - set(declaration.names[-1:])
    is_library_class = "std" not in type_names and "auto" not in head and not any(map(named, type_names))
    in_parentheses = bool(initialiser) and is_group(initialiser[0], "(")
    is_constructed = in_parentheses or (is_library_class and any(is_group(piece, "{") for piece in initialiser[:2]))
    if is_constructed and any(map(is_name, flat(initialiser))) and type_names.isdisjoint(_WITHOUT_EFFECTS):
        return True
    return _constructs(declaration) or not all(map(is_plain, type_names))


def _constructs(declaration: Declaration) -> bool:
    """Whether a class has a constructor, a destructor or a member's initialiser that is not a constant."""
    if declaration.body is None or "enum" in declaration.head:
        return False
    for member in class_members(declaration):
        if "constexpr" in member.head or "static" in member.head or "default" in member.pieces[-1:]:
            continue
        if set(member.names) & set(declaration.names) or set(_calls(member.initialiser)) - _WITHOUT_EFFECTS:
            return True
    return False
