"""The text that members share. It is megabytes long, so it is only searched for names, and never parsed."""

import enum
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import dropwhile

from kernelkiln.sharing.fusing.declarations import CLASS_KEYS, is_type, split_declarator
from kernelkiln.sharing.fusing.tokens import (
    Piece,
    Unreadable,
    is_name,
    read_tokens,
    split_at,
    with_template_arguments,
    without_attributes,
)

# What stands around a name is looked at this far. Past that, the name counts as used.
REACH_CHARACTERS = 4000
_DIRECTIVE = re.compile(r"\n[ \t]*#[^\n]*")
_BRACKETS = {"(": re.compile(r"[()]"), "<": re.compile(r"[<>]")}
_SPACE = re.compile(r"\s*")
_END_OF_HEAD = re.compile(r"(?:[\w\s]|\([^(){};]*\)|\(\([^{};]*?\)\))*([;{])")
_CLASS_KEY = re.compile(rf"\b(?:{'|'.join(CLASS_KEYS)}|enum)\s+\Z")
# A constant expression or a type can tell whether such a function has been defined.
_CONSTANT = re.compile(r"\b(?:constexpr|consteval|auto)\b")
_FUNCTION = re.compile(r"\b(?!decltype\b)(\w+)\s*(?=\()")
_ATTRIBUTE = re.compile(r"__attribute__\s*\(\(.*?\)\)\)*")
_END_OF_STATEMENT = re.compile(r"[;{}]")


class Role(enum.Enum):
    """What one occurrence of a function's name is."""

    PROTOTYPE = enum.auto()
    DEFINITION = enum.auto()
    # An unqualified call, which in a template can find a function that is declared later.
    CALL = enum.auto()
    MENTION = enum.auto()


def _pieces(code: str) -> Sequence[Piece]:
    """Empty if its brackets do not match."""
    try:
        return with_template_arguments(without_attributes(read_tokens(code)))
    except Unreadable:
        return []


class SharedText:
    """One pass's. In doubt, an occurrence counts as a use."""

    def __init__(self, text: str) -> None:
        self._text = _DIRECTIVE.sub("", f"\n{text}")
        self._places: dict[str, list[int]] = {}

    def _occurrences(self, name: str) -> list[int]:
        if name not in self._places:
            # A pattern that starts with plain text is searched for much faster than one that starts with `\b`.
            word = re.escape(name)
            found = re.finditer(rf"{word}(?![\w$])(?<![\w$]{word})", self._text)
            self._places[name] = [match.start() for match in found]
        return self._places[name]

    def has(self, name: str) -> bool:
        return bool(self._occurrences(name))

    def _lead(self, place: int) -> str:
        """The text between the start of a statement and this place in it."""
        floor = max(place - REACH_CHARACTERS, 0)
        return self._text[max(floor - 1, *(self._text.rfind(sign, floor, place) for sign in ";{}")) + 1 : place]

    def _past_spaces(self, place: int) -> int:
        return len(spaces[0]) + place if (spaces := _SPACE.match(self._text, place)) else place

    def _past_brackets(self, place: int, opener: str) -> int | None:
        """None unless such brackets open here."""
        depth = 0
        if self._text.startswith(opener, place):
            for bracket in _BRACKETS[opener].finditer(self._text, place, place + REACH_CHARACTERS):
                depth += 1 if bracket[0] == opener else -1
                if not depth:
                    return self._past_spaces(bracket.end())
        return None

    def _follows_a_type(self, place: int) -> bool:
        head = _pieces(self._lead(place) + " name")
        specifiers = split_declarator(head)[0] if head else []
        return is_type([piece for piece in specifiers if piece not in ("template", "friend", '"C"')])

    def _role(self, name: str, place: int) -> Role:
        behind = self._past_spaces(place + len(name))
        if not self._text.startswith(("(", "<", ")"), behind):
            return Role.MENTION
        head_end = self._past_brackets(self._past_brackets(behind, "<") or behind, "(")
        ending = _END_OF_HEAD.match(self._text, head_end, head_end + REACH_CHARACTERS) if head_end else None
        if ending and self._follows_a_type(place):
            return Role.PROTOTYPE if ending[1] == ";" else Role.DEFINITION
        is_qualified = self._text[max(place - 40, 0) : place].rstrip().endswith(("::", ".", "->"))
        return Role.MENTION if is_qualified or self._text[behind] == ")" else Role.CALL

    def roles(self, name: str) -> Iterator[Role]:
        """The role of each occurrence, if the name is a function's."""
        return (self._role(name, place) for place in self._occurrences(name))

    def _leads(self, name: str) -> Iterator[str]:
        return map(self._lead, self._occurrences(name))

    def _class_heads(self, name: str) -> list[int]:
        places = self._occurrences(name)
        return [place for place in places if _CLASS_KEY.search(self._text, max(place - 40, 0), place)]

    def uses_class(self, name: str) -> bool:
        return len(self._class_heads(name)) < len(self._occurrences(name))

    def uses_announced_class(self, name: str) -> bool:
        """Whether it declares a class of this name without a body, and goes on to use the name."""
        behind = (self._past_spaces(place + len(name)) for place in self._class_heads(name))
        return any(self._text.startswith((";", "*", "&"), place) for place in behind) and self.uses_class(name)

    def announces_variable(self, name: str) -> int:
        """How many `extern` declarations have this name."""
        leads = (_ATTRIBUTE.sub("", lead) for lead in self._leads(name) if "extern" in lead)
        return sum("(" not in lead for lead in leads)

    def uses_announced_variable(self, name: str) -> bool:
        return 0 < self.announces_variable(name) < len(self._occurrences(name))

    def has_extern_template(self, name: str) -> bool:
        return any(re.match(r"\s*extern\s+template\b", lead) for lead in self._leads(name))

    def is_only_a_namespace(self, name: str) -> bool:
        opens = (re.search(r"\bnamespace\s+(?:\w+\s*::\s*)*\Z", lead) for lead in self._leads(name))
        return any(opens) and not self._class_heads(name)

    def _rest(self, place: int) -> str:
        """The text from this place through the sign that ends its statement or opens a body."""
        end = _END_OF_STATEMENT.search(self._text, place)
        return self._text[place : end.end() if end else None]

    def _class_around(self, place: int) -> str | None:
        """The name of the class whose body holds this place."""
        depth, opened = 0, place
        while depth >= 0 and (opened := self._text.rfind("{", 0, opened)) >= 0:
            depth += self._text.count("}", opened, place) - 1
            place = opened
        head = list(dropwhile(lambda piece: piece not in CLASS_KEYS, _pieces(self._lead(place))))
        names = [str(piece) for piece in split_at(head, ":")[0] if is_name(piece) and piece != "final"] if head else []
        return names[-1] if names else None

    @cached_property
    def outside_friends(self) -> list[str]:
        """The `constexpr` or `auto` friends that a class defines although their parameters do not name it.

        Templates are left out: CuTe overloads its functions that way, and never asks whether they are defined.
        """
        names = []
        for place in self._occurrences("friend"):
            lead, head = self._lead(place), _ATTRIBUTE.sub("", self._rest(place))
            if not head.endswith("{") or "operator" in head or "template" in lead or not _CONSTANT.search(lead + head):
                continue
            function = _FUNCTION.search(head)
            if function and self._class_around(place) not in re.findall(r"\w+", head[function.end() :]):
                names.append(function[1])
        return names

    def announces_constant_function(self, name: str) -> bool:
        """Whether it declares a `constexpr` or `auto` function of this name without a body."""
        bodiless = (place for place in self._occurrences(name) if re.match(r"\w+\s*\([^{]*;", self._rest(place)))
        return any(_CONSTANT.search(self._lead(place)) and self._follows_a_type(place) for place in bodiless)
