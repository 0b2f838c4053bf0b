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

    def __init__(self, opener: str, pieces: Iterable["str | Brackets"] = ()) -> None:
        super().__init__(pieces)
        self.opener = opener

    def __hash__(self) -> int:  # type: ignore[override]
        """So that any piece can be looked for in a set of words."""
        return hash(self.opener)


Piece = str | Brackets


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


def flat(pieces: Iterable[Piece]) -> Iterator[str]:
    """Every token, at any depth. A group gives its opening bracket first."""
    pending = [iter(pieces)]
    while pending:
        for piece in pending[-1]:
            if isinstance(piece, Brackets):
                yield piece.opener
                pending.append(iter(piece))
                break
            yield piece
        else:
            pending.pop()


def is_name(piece: Piece) -> bool:
    if isinstance(piece, Brackets) or not piece:
        return False
    return (piece[0].isalpha() or piece[0] in "_$\\" or piece[0] > "\x7f") and piece[-1] not in "\"'"


def is_group(piece: Piece, opener: str) -> bool:
    return isinstance(piece, Brackets) and piece.opener == opener


def with_template_arguments(pieces: Iterable[Piece]) -> list[Piece]:
    """The pieces, with each `<...>` after a name as a group. A `<` that never closes stays a token."""
    result: list[Piece] = []
    starts: list[int] = []
    for piece in pieces:
        if piece == "<" and result and is_name(result[-1]) and result[-1] != "operator":
            starts.append(len(result))
        elif piece == ">" and starts:
            start = starts.pop()
            result[start:] = [Brackets("<", result[start + 1 :])]
            continue
        result.append(piece)
    return result


def split_at(pieces: Iterable[Piece], separator: str) -> list[list[Piece]]:
    parts: list[list[Piece]] = [[]]
    for piece in pieces:
        if piece == separator:
            parts.append([])
        else:
            parts[-1].append(piece)
    return parts


def _spelled_out(pieces: Iterable[Piece]) -> Iterator[str]:
    for piece in pieces:
        if isinstance(piece, Brackets):
            yield from (piece.opener, *_spelled_out(piece), _CLOSERS.get(piece.opener, ">"))
        else:
            yield piece


def as_code(pieces: Iterable[Piece]) -> str:
    """The pieces as text again. Signs stay side by side, since `>>` and `||` are read as two tokens each."""
    return re.sub(r"(?<=[>|]) (?=[>|])", "", " ".join(_spelled_out(pieces)))


def _is_attribute(first: Piece, second: Piece) -> bool:
    return first in ("__attribute__", "__attribute", "alignas") and is_group(second, "(")


def without_attributes(pieces: Sequence[Piece]) -> list[Piece]:
    """Those of the outermost level go, and so do pragmas."""
    kept: list[Piece] = []
    for piece in pieces:
        is_standard = is_group(piece, "[") and len(piece) == 1 and is_group(piece[0], "[")
        if kept and _is_attribute(kept[-1], piece):
            kept.pop()
        elif not is_standard and piece != "__extension__" and not is_pragma(piece):
            kept.append(piece)
    return kept


def is_pragma(piece: Piece) -> bool:
    return isinstance(piece, str) and piece.startswith("#")


def groups_in(pieces: Sequence[Piece]) -> Iterator[Sequence[Piece]]:
    """The pieces themselves, and every group in them at any depth."""
    pending = [pieces]
    while pending:
        yield (group := pending.pop())
        pending += [piece for piece in group if isinstance(piece, Brackets)]


def attribute_names(pieces: Sequence[Piece]) -> Iterator[str]:
    """Those of the outermost level, without a namespace or underscores around them."""
    for before, piece in zip(["", *pieces], pieces, strict=False):
        is_gnu = _is_attribute(before, piece) and before != "alignas"
        if (is_gnu or is_group(piece, "[")) and len(piece) == 1 and is_group(piece[0], "(" if is_gnu else "["):
            for attribute in split_at(piece[0], ","):
                names = [str(part) for part in attribute if is_name(part)]
                yield from (name.strip("_") for name in names[-1:])
