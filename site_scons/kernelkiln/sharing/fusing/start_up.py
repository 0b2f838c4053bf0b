"""Which variables surely have their value before the program starts.

The host compiler puts the start-up code of a whole translation unit into one function, which cannot be cut.
"""

import itertools
import re
from collections.abc import Sequence

from kernelkiln.sharing.fusing.declarations import (
    QUALIFIERS,
    STORAGE_WORDS,
    TYPE_WORDS,
    Declaration,
    Form,
    names_in,
    read_declaration,
    statements,
)
from kernelkiln.sharing.fusing.tokens import Brackets, Piece, attribute_names, flat, groups_in, is_group, is_name

_MEMORY_SPACES = frozenset(["device", "constant", "managed", "shared"])
_SCALAR_NAME = re.compile(r"std|u?int(?:8|16|32|64|ptr|max)_t|s?size_t|ptrdiff_t")
_LITERAL_WORDS = frozenset(["true", "false", "nullptr", "__null", "sizeof", "alignof"])
_CHANGES_SOMETHING = frozenset(["new", "throw", "++", "--", "="])


def _is_scalar_word(word: Piece) -> bool:
    return is_name(word) and (
        word in TYPE_WORDS | QUALIFIERS | STORAGE_WORDS or bool(_SCALAR_NAME.fullmatch(str(word)))
    )


def _calls_something(initialiser: Sequence[Piece]) -> bool:
    """Brackets may follow a sign or the name of a scalar type. After anything else they may be a call."""
    for group in groups_in(initialiser):
        for before, piece in itertools.pairwise(group):
            is_callable = is_name(before) or isinstance(before, Brackets) or before == ">"
            is_harmless = not is_callable or before in ("sizeof", "alignof") or _is_scalar_word(before)
            if isinstance(piece, Brackets) and piece.opener != "[" and not is_harmless:
                return True
    return False


def is_initialised_statically(variable: Declaration) -> bool:
    """A constant may also take its value from others. If one of those is no constant, the cut refuses the unit."""
    if "constexpr" in variable.before or not _MEMORY_SPACES.isdisjoint(attribute_names(variable.pieces)):
        return True
    is_scalar = "*" in variable.before or all(word == "::" or _is_scalar_word(word) for word in variable.before)
    if not is_scalar or any(map(_calls_something, variable.after)) or _CHANGES_SOMETHING & set(flat(variable.after)):
        return False
    is_literal = all(name in _LITERAL_WORDS or _is_scalar_word(name) for name in names_in(variable.after))
    return is_literal or ("const" in variable.before and not {"*", "auto"} & set(map(str, variable.before)))


def has_start_up_member(body: Sequence[Piece]) -> bool:
    """Whether a class's body, or that of a class in it, defines a static variable that may need start-up code."""
    for statement in statements(body):
        while statement[1:2] == [":"] and statement[0] in ("public", "protected", "private"):
            statement = statement[2:]
        member = read_declaration(statement)
        if member.form in (Form.FUNCTION, Form.OPERATOR, Form.PROTOTYPE):
            continue
        if "inline" in statement and "static" in statement:
            if member.form is not Form.VARIABLE or not is_initialised_statically(member):
                return True
        elif any(has_start_up_member(piece) for piece in statement if is_group(piece, "{")):
            return True
    return False
