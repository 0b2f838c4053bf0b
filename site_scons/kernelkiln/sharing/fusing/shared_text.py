"""The text that members share. It is megabytes long, so it is only searched for names, and never parsed."""

import enum
import re
from collections.abc import Iterator, Sequence

from kernelkiln.sharing.fusing.declarations import STORAGE_WORDS, is_type, split_declarator
from kernelkiln.sharing.fusing.tokens import (
    Term,
    Unreadable,
    is_name,
    read_tokens,
    with_template_arguments,
    without_attributes,
)

# What stands around a name is looked at this far. Past that, the name counts as used.
REACH_CHARACTERS = 4000
_DIRECTIVE = re.compile(r"\n[ \t]*#[^\n]*")
_BRACKETS = {"(": re.compile(r"[()]"), "<": re.compile(r"[<>]")}
_SPACE = re.compile(r"\s*")
_END_OF_HEAD = re.compile(r"(?:(?!\b(?:__)?asm)[\w\s]|\([^(){};]*\)|\(\([^{};]*?\)\))*([;{])")
_END_OF_STATEMENT = re.compile(r"[;{}]")
# A function can also be declared through the name of its type, or with its own name in brackets.
_ENDS_A_DECLARATOR = re.compile(r"[;,_a]|\[\s*\[|\)[\s)]*\(")
_IN_EXPRESSION = re.compile(r"=|\breturn\b")
_SCALAR_TYPE = re.compile(r"\s*(?:bool|char|int|long|unsigned|float|double|u?int\d+_t|size_t)\s[\w\s,]*")


class Role(enum.Enum):
    """What one occurrence of a function's name is."""

    PROTOTYPE = enum.auto()
    DEFINITION = enum.auto()
    # It neither declares nor calls a function of a namespace, so it is bound where it stands.
    OTHER_MEANING = enum.auto()
    POSSIBLE_USE = enum.auto()


def result_word(specifiers: Sequence[Term]) -> str:
    """The last name in a function's result type."""
    return next((str(term) for term in reversed(specifiers) if is_name(term) and term not in STORAGE_WORDS), "")


class SharedText:
    """One pass's. `code` is the text without its directives. A place is an offset in that."""

    def __init__(self, text: str) -> None:
        self.text, self.code = text, _DIRECTIVE.sub("", f"\n{text}")
        self._places: dict[str, list[int]] = {}

    def places(self, name: str) -> list[int]:
        if name not in self._places:
            # A pattern that starts with plain text is searched for much faster than one that starts with `\b`.
            word = re.escape(name)
            found = re.finditer(rf"{word}(?![\w$])(?<![\w$]{word})", self.code)
            self._places[name] = [match.start() for match in found]
        return self._places[name]

    def has(self, name: str) -> bool:
        return bool(self.places(name))

    def lead(self, place: int) -> str:
        """The text between the start of a statement and this place in it."""
        floor = max(place - REACH_CHARACTERS, 0)
        return self.code[max(floor - 1, *(self.code.rfind(sign, floor, place) for sign in ";{}")) + 1 : place]

    def rest(self, place: int) -> str:
        """The text from this place through the sign that ends its statement or opens a body."""
        end = _END_OF_STATEMENT.search(self.code, place)
        return self.code[place : end.end() if end else None]

    def leads(self, name: str) -> Iterator[str]:
        return map(self.lead, self.places(name))

    def specifiers(self, place: int) -> Sequence[Term]:
        """What stands before the name at this place, if that can be the type of a declaration."""
        try:
            head = with_template_arguments(without_attributes(read_tokens(self.lead(place) + " name")))
        except Unreadable:
            return []
        head = head[2:] if head[1:2] == [":"] and head[0] in ("public", "protected", "private") else head
        found = [term for term in split_declarator(head)[0] if term not in ("template", "friend", '"C"')]
        return found if is_type(found) else []

    def _past_spaces(self, place: int) -> int:
        return len(spaces[0]) + place if (spaces := _SPACE.match(self.code, place)) else place

    def _past_brackets(self, place: int, opener: str) -> int | None:
        """None unless such brackets open here."""
        depth = 0
        if self.code.startswith(opener, place):
            for bracket in _BRACKETS[opener].finditer(self.code, place, place + REACH_CHARACTERS):
                depth += 1 if bracket[0] == opener else -1
                if not depth:
                    return self._past_spaces(bracket.end())
        return None

    def _role(self, name: str, place: int, result: str) -> Role:
        behind, lead = self._past_spaces(place + len(name)), self.lead(place)
        if not self.code.startswith(("(", "<"), behind):
            is_operand = lead.count("(") > lead.count(")") or _IN_EXPRESSION.search(lead)
            ending = _ENDS_A_DECLARATOR.match(self.code, behind)
            may_declare = ending and (ending[0].startswith(")") or not (is_operand or _SCALAR_TYPE.fullmatch(lead)))
            return Role.POSSIBLE_USE if may_declare else Role.OTHER_MEANING
        head_end = self._past_brackets(self._past_brackets(behind, "<") or behind, "(")
        ending = _END_OF_HEAD.match(self.code, head_end, head_end + REACH_CHARACTERS) if head_end else None
        if ending and (found := result_word(self.specifiers(place))):
            # `archive & name(x);` looks like a prototype too.
            is_alike = found == result or not lead.rstrip().endswith(("&", "*"))
            return Role.DEFINITION if ending[1] == "{" else Role.PROTOTYPE if is_alike else Role.POSSIBLE_USE
        return Role.OTHER_MEANING if lead.rstrip().endswith((".", "->")) else Role.POSSIBLE_USE

    def roles(self, name: str, result: str = "") -> set[Role]:
        """Those of all its occurrences, for a function whose result type ends with the word `result`."""
        return {self._role(name, place, result) for place in self.places(name)}
