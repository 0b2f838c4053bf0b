"""Preprocessed C++ as tokens, nested by their brackets."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_TOKEN = re.compile(
    r"""^[ \t]*\#[^\n]*
    |(?:u8|[uUL])?R"([^\s()\\]{0,16})\((?s:.*?)\)\1"
    |(?:u8|[uUL])?(?:"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')
    |[A-Za-z_$\\\x80-\xff][\w$\\\x80-\xff]*
    |\.?\d(?:[eEpP][+-]|'\w|[\w.])*
    |::|->|&&|\.\.\.|\+\+|--|<<(?!<)|<%|%>|<:(?!:)|:>|[<>=!]=|\S""",
    re.MULTILINE | re.VERBOSE | re.ASCII,
)
RAW_STRING = re.compile(r'R"([^\s()\\]{0,16})\(.*?\)\1"', re.DOTALL)
_LINE_MARKER = re.compile(r"\s*#\s*(?:\d|line\b)")
_DIGRAPHS = {"<%": "{", "%>": "}", "<:": "[", ":>": "]"}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def long_raw_strings(text: str) -> list[re.Match[str]]:
    """Those of several lines."""
    return [found for found in RAW_STRING.finditer(text) if "\n" in found[0]]


def fragile_raw_strings(text: str) -> list[str]:
    """Those in which an empty line, or what looks like a directive, is data."""
    return [found[0] for found in long_raw_strings(text) if re.search(r"\n[ \t]*[\n#]", found[0])]


class Unreadable(Exception):
    """The text's brackets do not match."""


class Brackets(list["str | Brackets"]):
    """The tokens between two brackets."""

    def __init__(self, opener: str, terms: Iterable["str | Brackets"] = ()) -> None:
        super().__init__(terms)
        self.opener = opener

    def __hash__(self) -> int:  # type: ignore[override]
        """So that any term can be looked for in a set of words."""
        return hash(self.opener)


Term = str | Brackets


def read_tokens(text: str) -> Brackets:
    """A pragma is one token, and line markers are left out."""
    open_groups = [Brackets("")]
    for match in _TOKEN.finditer(text):
        token = _DIGRAPHS.get(match[0], match[0])
        if token in _CLOSERS:
            group = Brackets(token)
            open_groups[-1].append(group)
            open_groups.append(group)
        elif token in (")", "]", "}"):
            if _CLOSERS.get(open_groups.pop().opener) != token:
                raise Unreadable
        elif token[0] not in "# \t":
            open_groups[-1].append(token)
        elif not _LINE_MARKER.match(token):
            open_groups[-1].append(token.strip())
    if len(open_groups) != 1:
        raise Unreadable
    return open_groups[0]


class Token(NamedTuple):
    """One, with its place. A whole directive is one too."""

    text: str
    start: int
    end: int


def tokens_from(text: str, start: int) -> Iterator[Token]:
    return (Token(_DIGRAPHS.get(match[0], match[0]), *match.span()) for match in _TOKEN.finditer(text, start))


def body_at(text: str, start: int) -> str:
    """The text from behind an opening brace up to its closing one."""
    depth = 1
    for token in tokens_from(text, start):
        depth += (token.text == "{") - (token.text == "}")
        if not depth:
            return text[start : token.start]
    return text[start:]


def flat(terms: Iterable[Term]) -> Iterator[str]:
    """Every token, at any depth. A group gives its opening bracket first."""
    pending = [iter(terms)]
    while pending:
        for term in pending[-1]:
            if isinstance(term, Brackets):
                yield term.opener
                pending.append(iter(term))
                break
            yield term
        else:
            pending.pop()


def is_name(term: Term) -> bool:
    if isinstance(term, Brackets) or not term:
        return False
    return (term[0].isalpha() or term[0] in "_$\\" or term[0] > "\x7f") and term[-1] not in "\"'"


def is_group(term: Term, opener: str) -> bool:
    return isinstance(term, Brackets) and term.opener == opener


def with_template_arguments(terms: Iterable[Term]) -> list[Term]:
    """The terms, with each `<...>` after a name as a group. A `<` that never closes stays a token."""
    result: list[Term] = []
    starts: list[int] = []
    for term in terms:
        if term == "<" and result and is_name(result[-1]) and result[-1] != "operator":
            starts.append(len(result))
        elif term == ">" and starts:
            start = starts.pop()
            result[start:] = [Brackets("<", result[start + 1 :])]
            continue
        result.append(term)
    return result


def split_at(terms: Iterable[Term], separator: str) -> list[list[Term]]:
    parts: list[list[Term]] = [[]]
    for term in terms:
        if term == separator:
            parts.append([])
        else:
            parts[-1].append(term)
    return parts


def _spelled_out(terms: Iterable[Term]) -> Iterator[str]:
    for term in terms:
        if isinstance(term, Brackets):
            yield from (term.opener, *_spelled_out(term), _CLOSERS.get(term.opener, ">"))
        else:
            yield term


def as_code(terms: Iterable[Term]) -> str:
    """The terms as text again. Signs stay side by side, since `>>` and `||` are read as two tokens each."""
    return re.sub(r"(?<=[>|]) (?=[>|])", "", " ".join(_spelled_out(terms)))


def _is_attribute(first: Term, second: Term) -> bool:
    return first in ("__attribute__", "__attribute", "alignas") and is_group(second, "(")


def without_attributes(terms: Sequence[Term]) -> list[Term]:
    """Those of the outermost level go, and so do pragmas."""
    kept: list[Term] = []
    for term in terms:
        is_standard = is_group(term, "[") and len(term) == 1 and is_group(term[0], "[")
        if kept and _is_attribute(kept[-1], term):
            kept.pop()
        elif not is_standard and term != "__extension__" and not is_pragma(term):
            kept.append(term)
    return kept


def is_pragma(term: Term) -> bool:
    return isinstance(term, str) and term.startswith("#")


def groups_in(terms: Sequence[Term]) -> Iterator[Sequence[Term]]:
    """The terms themselves, and every group in them at any depth."""
    pending = [terms]
    while pending:
        yield (group := pending.pop())
        pending += [term for term in group if isinstance(term, Brackets)]


def attribute_names(terms: Sequence[Term]) -> Iterator[str]:
    """Those of the outermost level, without a namespace or underscores around them."""
    for before, term in zip(["", *terms], terms, strict=False):
        is_gnu = _is_attribute(before, term) and before != "alignas"
        if (is_gnu or is_group(term, "[")) and len(term) == 1 and is_group(term[0], "(" if is_gnu else "["):
            for attribute in split_at(term[0], ","):
                names = [str(part) for part in attribute if is_name(part)]
                yield from (name.strip("_") for name in names[-1:])
