"""Which constants and functions a piece of code takes the address of.

One with internal linkage has another address in each file, and code may use that as a key.
"""

from collections.abc import Iterator, Sequence

from kernelkiln.sharing.fusing.declarations import Declaration, Form
from kernelkiln.sharing.fusing.state import is_internal
from kernelkiln.sharing.fusing.tokens import Brackets, Piece, is_group, is_name

_UNEVALUATED = ("sizeof", "alignof", "decltype", "size", "ssize")
_BEFORE_A_VALUE = (",", "=", "return", "?", ":", "<", "==", "!=")
_AFTER_A_VALUE = (",", ";", ":", ">", "==", "!=")


def has_own_address(declaration: Declaration) -> bool:
    """Whether it is a constant or a function of which each file has a copy. A template's copies are not told apart."""
    return (
        declaration.form in (Form.VARIABLE, Form.FUNCTION) and is_internal(declaration) and not declaration.is_template
    )


def decays(declaration: Declaration) -> bool:
    """Whether its bare name gives its address."""
    return declaration.form is Form.FUNCTION or any(is_group(piece, "[") for piece in declaration.head)


def _is_cast(piece: Piece, before: Piece) -> bool:
    spells_type = is_group(piece, "(") and bool(piece) and all(is_name(p) or p in ("::", "*") for p in piece)
    return spells_type and (before == "return" or not is_name(before))


def _expects_value(earlier: Sequence[Piece]) -> bool:
    """Whether an operand starts after these two pieces."""
    return earlier[-1] in _BEFORE_A_VALUE or _is_cast(earlier[-1], earlier[-2])


def named_values(pieces: Sequence[Piece]) -> Iterator[tuple[str, bool]]:
    """Each name that stands as a whole value, and whether it is after the address operator."""
    padded: list[Piece] = [",", ",", ",", *pieces, ","]
    for index, piece in enumerate(pieces, 3):
        if isinstance(piece, Brackets):
            if padded[index - 1] == "addressof":
                yield from named_values(["&", *piece])
            elif padded[index - 1] not in _UNEVALUATED:
                yield from named_values(piece)
        elif is_name(piece) and padded[index + 1] in _AFTER_A_VALUE:
            start = index
            while padded[start - 1] == "::":
                start -= 2 if is_name(padded[start - 2]) and padded[start - 2] != "return" else 1
            if _expects_value(padded[start - 2 : start]):
                yield piece, False
            elif padded[start - 1] == "&" and _expects_value(padded[start - 3 : start - 1]):
                yield piece, True
