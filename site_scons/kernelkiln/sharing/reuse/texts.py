"""A preprocessed text as a front end is given it. What the result cannot depend on is taken out of the text itself.

Line markers that lead no code say nothing about their neighbours' names. Where no line number can reach the object,
the lines of code are also numbered anew, one after another, and files get their portable names. So a comment or another
checkout leaves the text as it is, and messages are translated back.
"""

import functools
import hashlib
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
# With its digits first, the search is ten times as fast.
_LIKE_A_NEW_LINE = re.compile(r"70(?<=[(:]70)\d{6}\b")
_PATH_IN_QUOTES = re.compile(r'"/[^"\n]*"')
_MARKER = re.compile(r'\n# (\d+) ("[^\n]*")([^\n"]*)(?=\n)')
_UNNAMED_NAMESPACE = re.compile(r"namespace\s*(?:\{|<%|\[\[|__attribute__)")
_EMPTY_LINES, _BETWEEN_CODES = re.compile(r"\n[ \t\n]*(?=\n)"), "\n\0"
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


class _Split(NamedTuple):
    """A text at its line markers. Each list has an entry for each marker, and `codes` has what follows it."""

    lines: list[str]
    names: list[str]
    flags: list[str]
    codes: list[str]

    @classmethod
    def of(cls, text: str) -> "_Split":
        parts = _MARKER.split(f"\n{text}")
        return cls(parts[1::4], parts[2::4], parts[3::4], parts[4::4])

    def chunks(self) -> Iterator[Chunk]:
        for line, name, flags, padded in zip(*self, strict=True):
            code = padded.lstrip("\n") if padded.strip(" \t\n") else ""
            skipped = len(padded) - len(code) - 1
            yield Chunk(int(line) + skipped, name, *_move_and_kind(flags), code.rstrip("\n"))

    def codes_without_empty_lines(self) -> list[str]:
        """Each line starts with its newline. A text has tens of thousands of markers, so all are done at once."""
        joined = _BETWEEN_CODES.join([*self.codes, ""])
        if joined.count("\0") == len(self.codes):
            return _EMPTY_LINES.sub("", joined).split(_BETWEEN_CODES)[:-1]
        return [_EMPTY_LINES.sub("", f"{code}\n")[:-1] for code in self.codes]


@functools.cache
def _move_and_kind(flags: str) -> tuple[str, str]:
    move = flags[:2] if flags[:2] in (_ENTERS, _LEAVES) else ""
    return move, flags.removeprefix(move)


class Form(NamedTuple):
    """One way to write a text. It has so many renumbered `lines`, and `place` is that of its last marker."""

    text: str
    hasher: "hashlib._Hash"
    lines: int = 0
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
        self._split = _Split.of(text)
        own_names, code = set(self._split.names), "".join(self._split.codes)
        self._names: set[str] = own_names | (before._names if before else set())
        fragile_strings = fragile_raw_strings(text)
        self._must_stay = not _MARKER.match(f"\n{text}") or any(map(_MARKER.search, fragile_strings))
        self._needs_lines = self._must_stay or bool(
            fragile_strings or ASKS_FOR_POSITION.search(code) or _LIKE_A_NEW_LINE.search(code)
        )
        self._asks_for_file = bool(ASKS_FOR_FILE.search(code))
        self._has_unnamed_namespace = bool(_UNNAMED_NAMESPACE.search(code))
        self._names_arch_macro = "__CUDA_ARCH" in code
        self._roots_in_code = states.paths.roots_in(code.encode("latin-1"))
        self._roots_read = states.paths.roots_in("".join(own_names).encode("latin-1"))

    def plus(self, text: str, source: str) -> "Text":
        return Text(text, source, self._states, self._use, self.spelled, self)

    @property
    def _parts(self) -> list["Text"]:
        return [*self._before._parts, self] if self._before else [self]

    @functools.cached_property
    def _code_hasher(self) -> "hashlib._Hash":
        hasher = self._before._code_hasher.copy() if self._before else hashlib.sha256()
        hasher.update(self._portable_code("".join(self._split.codes)).translate(None, b" \t\n"))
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

    def _portable_code(self, text: str) -> bytes:
        """As `portable`, for a text whose markers have portable names already."""
        return self.portable(text) if self._roots_in_code else text.encode("latin-1")

    def _portable_name(self, name: str, but_for: Collection[str] = ()) -> str:
        return self._states.paths.portable_text(name.encode("latin-1"), but_for).decode("latin-1")

    @functools.cached_property
    def _with_real_lines(self) -> Form:
        written = []
        for line, name, move, kind, code in self._split.chunks():
            written.append(f"# 1 {name if move == _ENTERS else _UNNAMED}{move}{kind}\n" if move else "")
            written.append(f"# {line} {name}{kind}\n{code}\n" if code else "")
        text = self._text if self._must_stay else "".join(written)
        hasher = self._before._with_real_lines.hasher.copy() if self._before else hashlib.sha256()
        hasher.update(self.portable(text))
        return Form(text, hasher)

    @functools.cached_property
    def _renumbered(self) -> Form:
        before, split = self._before._renumbered if self._before else Form("", hashlib.sha256()), self._split
        lines, place, written = before.lines, before.place, list[str]()
        portable = functools.cache(self._portable_name)
        for name, flags, code in zip(split.names, split.flags, split.codes_without_empty_lines(), strict=True):
            move, kind = _move_and_kind(flags)
            if move:
                written.append(f"\n# 1 {portable(name) if move == _ENTERS else _UNNAMED}{move}{kind}")
                place = "", ""
            if code:
                if place != (name, kind):
                    written.append(f"\n# {FIRST_LINE + lines} {portable(name)}{kind}")
                    place = name, kind
                written.append(code)
                lines += code.count("\n")
        text, hasher = "".join([*written, "\n"])[1:], before.hasher.copy()
        hasher.update(self._portable_code(text))
        return Form(text, hasher, lines, place)

    @functools.cached_property
    def _real_lines(self) -> list[int]:
        """The real number of each renumbered line."""
        lines = list(self._before._real_lines) if self._before else []
        for chunk in self._split.chunks():
            lines += (number for number, line in enumerate(chunk.code.split("\n"), chunk.line) if line.strip(" \t"))
        return lines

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

        def real(line: int) -> int:
            return self._real_lines[line - FIRST_LINE] if line - FIRST_LINE < self._renumbered.lines else line

        return with_other_lines(said, real)
