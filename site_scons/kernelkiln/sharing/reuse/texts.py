"""A preprocessed text as a front end is given it. What the result cannot depend on is taken out of the text itself.

Line markers that lead no code say nothing about their neighbours' names. Where no line number can reach the object,
the lines of code are also numbered anew, one after another, and files get their portable names. So a comment or another
checkout leaves the text as it is, and messages are translated back.
"""

import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from kernelkiln.base.files import digest
from kernelkiln.cache.inputs import InputStates, Naming
from kernelkiln.cache.naming import ASKS_FOR_FILE, ASKS_FOR_POSITION, named_by_flags
from kernelkiln.model.path_use import PathUse
from kernelkiln.sharing.fusing.tokens import fragile_raw_strings
from kernelkiln.sharing.preprocess import marker_name

# New line numbers start here, so that they stand out in a message.
FIRST_LINE = 70_000_000
_NEW_LINE = re.compile(r"(?:(?<=\S[(:])|(?<=line )|(?<=^# ))7\d{7}\b", re.MULTILINE)
_LIKE_A_NEW_LINE = re.compile(r"\(70\d{6}\b|:70\d{6}\b")
_PATH_IN_QUOTES = re.compile(r'"/[^"\n]*"')
_MARKER = re.compile(r'\n# (\d+) ("[^\n]*")([^\n"]*)(?=\n)')
_UNNAMED_NAMESPACE = re.compile(r"namespace\s*(?:\{|<%|\[\[|__attribute__)")
_ENTERS, _LEAVES = " 1", " 2"
_UNNAMED = '"unit.cu"'


def with_other_lines(said: str, other: Callable[[int], int]) -> str:
    """What a front end has said or written, with each new line number replaced."""
    return _NEW_LINE.sub(lambda found: str(other(int(found[0]))), said)


class Chunk(NamedTuple):
    """The code behind one line marker, without empty lines at its ends. `kind` has the flags of a system header."""

    line: int
    name: str
    move: str
    kind: str
    code: str


def _chunks(text: str) -> Iterator[Chunk]:
    parts = iter(_MARKER.split(f"\n{text}")[1:])
    for line, name, flags, padded in zip(parts, parts, parts, parts, strict=True):
        move = flags[:2] if flags[:2] in (_ENTERS, _LEAVES) else ""
        code = padded.lstrip("\n") if padded.strip(" \t\n") else ""
        skipped = len(padded) - len(code) - 1
        yield Chunk(int(line) + skipped, name, move, flags.removeprefix(move), code.rstrip("\n"))


class Form(NamedTuple):
    """One way to write a text. `lines` has the real number of each renumbered line, and `place` its last marker's."""

    text: str
    hasher: "hashlib._Hash"
    lines: list[int]
    place: tuple[str, str] = ("", "")


class Text:
    """Bytes are held as Latin-1 characters. It starts with a line marker, and goes on from the text `before` it.

    A string that names one of its own files is taken for `__FILE__`, unless a flag or a file has `spelled` that root.
    The front ends warn of unused names only in the file that the first line names, which is the `source`.
    """

    def __init__(
        self, text: str, source: str, states: InputStates, use: PathUse, spelled: Collection[str], before: "Text | None"
    ) -> None:
        self._text, self._states, self._use, self.spelled, self._before = text, states, use, spelled, before
        self._source = marker_name(source)
        self._chunks = list(_chunks(text))
        self._names: set[str] = {chunk.name for chunk in self._chunks} | (before._names if before else set())
        code = "\n".join(chunk.code for chunk in self._chunks if chunk.code)
        fragile_strings = fragile_raw_strings(text)
        self._must_stay = not _MARKER.match(f"\n{text}") or any(map(_MARKER.search, fragile_strings))
        self._needs_lines = self._must_stay or bool(
            fragile_strings or ASKS_FOR_POSITION.search(code) or _LIKE_A_NEW_LINE.search(code)
        )
        self._asks_for_file = bool(ASKS_FOR_FILE.search(code))
        self._has_unnamed_namespace = bool(_UNNAMED_NAMESPACE.search(code))
        self._names_arch_macro = "__CUDA_ARCH" in code
        self._roots_in_code = states.paths.roots_in(code.encode("latin-1"))
        self._roots_read = states.paths.roots_in("".join({chunk.name for chunk in self._chunks}).encode("latin-1"))

    def plus(self, text: str, source: str) -> "Text":
        return Text(text, source, self._states, self._use, self.spelled, self)

    @property
    def _parts(self) -> list["Text"]:
        return [*self._before._parts, self] if self._before else [self]

    @functools.cached_property
    def _code_hasher(self) -> "hashlib._Hash":
        hasher = self._before._code_hasher.copy() if self._before else hashlib.sha256()
        hasher.update(self.portable("\n".join(chunk.code for chunk in self._chunks)).translate(None, b" \t\n"))
        return hasher

    @property
    def code_digest(self) -> str:
        """Of its code alone, without blanks."""
        return self._code_hasher.hexdigest()

    @property
    def has_unnamed_namespace(self) -> bool:
        return any(part._has_unnamed_namespace for part in self._parts)

    @property
    def names_arch_macro(self) -> bool:
        return any(part._names_arch_macro for part in self._parts)

    @property
    def needs_lines(self) -> bool:
        return self._use.embeds_line_numbers or any(part._needs_lines for part in self._parts)

    @property
    def named_folders(self) -> dict[str, str]:
        """As inputs. A prefix map has changed `__FILE__` already, so its strings cannot be told from others."""
        states, parts = self._states, self._parts
        read = {root for part in parts for root in part._roots_read}
        literal = {root for part in parts for root in part._roots_in_code}
        literal |= read if any(part._asks_for_file for part in parts) else set()
        mapped = (root for root in read if states.is_mapped(root, Naming.MACRO))
        by_text = states.naming(literal, Naming.LITERAL) | states.naming(mapped, Naming.MACRO)
        return by_text | named_by_flags(states, self._use, read)

    def portable(self, text: str) -> bytes:
        """A part of it, as it is in a key."""
        portable = functools.cache(
            lambda path: self._portable_name(path, self.spelled) if path in self._names else path
        )
        return _PATH_IN_QUOTES.sub(lambda found: portable(found[0]), text).encode("latin-1")

    def _portable_name(self, name: str, but_for: Collection[str] = ()) -> str:
        return self._states.paths.portable_text(name.encode("latin-1"), but_for).decode("latin-1")

    def _form(self, text: str, before: Form | None, lines: list[int], place: tuple[str, str] = ("", "")) -> Form:
        hasher = before.hasher.copy() if before else hashlib.sha256()
        hasher.update(self.portable(text))
        return Form(text, hasher, lines, place)

    @functools.cached_property
    def _with_real_lines(self) -> Form:
        written = []
        for line, name, move, kind, code in self._chunks:
            written.append(f"# 1 {name if move == _ENTERS else _UNNAMED}{move}{kind}\n" if move else "")
            written.append(f"# {line} {name}{kind}\n{code}\n" if code else "")
        before = self._before._with_real_lines if self._before else None
        return self._form(self._text if self._must_stay else "".join(written), before, [])

    @functools.cached_property
    def _renumbered(self) -> Form:
        before, written = self._before._renumbered if self._before else None, []
        lines, place = (list(before.lines), before.place) if before else ([], ("", ""))
        portable = functools.cache(self._portable_name)
        for first, name, move, kind, code in self._chunks:
            if move:
                written.append(f"# 1 {portable(name) if move == _ENTERS else _UNNAMED}{move}{kind}\n")
                place = "", ""
            if code and place != (name, kind):
                written.append(f"# {FIRST_LINE + len(lines)} {portable(name)}{kind}\n")
                place = name, kind
            all_lines = code.split("\n")
            is_kept = [line.strip(" \t") for line in all_lines]
            lines += itertools.compress(itertools.count(first), is_kept)
            written.append("\n".join([*itertools.compress(all_lines, is_kept), ""]))
        return self._form("".join(written), before, lines, place)

    def _own_form(self, is_renumbered: bool) -> Form:
        return self._renumbered if is_renumbered else self._with_real_lines

    def _first_line(self, is_renumbered: bool) -> str:
        return f"# 1 {self._portable_name(self._source) if is_renumbered else self._source}\n"

    def whole(self, is_renumbered: bool) -> str:
        return self._first_line(is_renumbered) + "".join(part._own_form(is_renumbered).text for part in self._parts)

    def for_later(self) -> str:
        """With its real lines. Files have their portable names, unless the device code can tell."""
        text, can_tell = (
            self.whole(is_renumbered=False),
            (part._must_stay or part._asks_for_file for part in self._parts),
        )
        if self._use.has_device_debug_information or any(can_tell):
            return text
        portable = functools.cache(self._portable_name)
        return _MARKER.sub(lambda found: f"\n# {found[1]} {portable(found[2])}{found[3]}", f"\n{text}")[1:]

    def digest(self, is_renumbered: bool) -> str:
        """Of the `whole` in its portable form. It does not depend on how `plus` divided it."""
        return digest(
            self._portable_name(self._source, () if is_renumbered else self.spelled),
            self._own_form(is_renumbered).hasher.hexdigest(),
        )

    def with_real_positions(self, said: str) -> str:
        """What a front end has said or written about the renumbered text."""
        lines = self._renumbered.lines

        return with_other_lines(said, lambda line: lines[line - FIRST_LINE] if line - FIRST_LINE < len(lines) else line)
