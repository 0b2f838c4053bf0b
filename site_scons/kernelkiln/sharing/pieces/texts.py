"""The texts of the pieces. Each has the bodies of its own kernels, and a mark in place of every other.

A mark leaves the kernel's key in the PTX, so keys are read and never predicted. A template whose instances lie in
several pieces has its body under `if constexpr`. What that asks is defined at the end of the text, since templates are
instantiated only then. So all pieces start alike, up to the first body that is no library's template.
"""

import bisect
import functools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from kernelkiln.sharing.kernel_bodies import Body, digest_of_code, kernel_bodies
from kernelkiln.sharing.pieces.declarations import last_late_declaration
from kernelkiln.sharing.reuse.texts import FIRST_LINE, with_other_lines

_OWN_MARKER = '\n# 1 "<pieces of kernelkiln>" 3\n'
_PRELUDE = f"""{_OWN_MARKER}\
namespace kernelkiln_pieces {{
__attribute__((device)) constexpr long long key_of(int body, const char* name) {{
  unsigned long long hash = 14695981039346656037ull + body;
  while (*name) hash = (hash * 1099511628211ull) ^ (unsigned char)*name++;
  return (long long)(hash & 0x7fffffffffffffffull);
}}
__attribute__((device)) constexpr bool is_here(long long key);
template <int Body, long long Key> __attribute__((device)) __inline__ __attribute__((always_inline)) void mark() {{
  __asm__ volatile("trap; // kernelkiln marks %0 %1" :: "n"(Body), "n"(Key));
}}
}}
"""
_SWITCH = """__attribute__((device)) constexpr bool kernelkiln_pieces::is_here(long long key) {{
  switch (key) {{ {cases} case -1: return true; }}
  return false;
}}
"""
_MARK = re.compile(r"trap; // kernelkiln marks (\d+) (\d+)")
_MARKER = re.compile(r'\n# (\d+) ("[^\n]*")(?: [12])?([^\n"]*)(?=\n)')
_RENUMBERED_MARKER = re.compile(r"(?<=\n# )(7\d{7})(?= )")
_TEMPLATE = re.compile(r"\btemplate\s*<\s*[^>\s]")
_OF_A_LIBRARY = re.compile(r"/(?:cub|thrust|cuda|cutlass|cute|ATen|c10|torch)/")
_LASTING_DIRECTIVE = re.compile(r"\n[ \t]*#(?! \d|\s*pragma\s+unroll\b)")
_EXTERN = re.compile(r"\bextern\b(?!\s*__attribute__\(\(shared\)\))")
# A declaration is looked for this far back.
_HEAD_CHARACTERS = 4000


class Kernel(NamedTuple):
    """One instance of the body with this number. Without a `key`, it stands for a body that has no instance."""

    body: int
    key: int | None


def marked_in(ptx: str) -> Kernel | None:
    found = _MARK.search(ptx)
    return Kernel(int(found[1]), int(found[2])) if found else None


class Rest(NamedTuple):
    """What follows the common start in one piece. Its runs of lines start at `firsts`, and the whole's at `wholes`."""

    text: str
    firsts: Sequence[int] = ()
    wholes: Sequence[int] = ()

    def with_lines_of_whole(self, said: str) -> str:
        def line_in_whole(line: int) -> int:
            run = bisect.bisect_right(self.firsts, line) - 1
            return line if run < 0 else self.wholes[run] + line - self.firsts[run]

        return with_other_lines(said, line_in_whole)


class _Place(NamedTuple):
    line: int
    file: str
    flags: str


class PieceTexts:
    """For the `text` that the whole is given. If that `is_renumbered`, the bodies left out take no lines."""

    def __init__(self, text: str, is_renumbered: bool) -> None:
        self.text, self._is_renumbered = text, is_renumbered
        self._bodies = [body for body in kernel_bodies(text) if text[body.start : body.end].strip()]
        own = (body for body in self._bodies if not self._is_template_of_library(body))
        first_own = next((body.start for body in own), len(text))
        self._start_length = text.rfind("\n", 0, first_own) + 1
        while last := [body for body in self._bodies if body.start < self._start_length <= body.end]:
            self._start_length = text.rfind("\n", 0, last[0].start) + 1
        self._in_start = sum(body.end < self._start_length for body in self._bodies)

    @property
    def has_bodies(self) -> bool:
        return bool(self._bodies)

    @property
    def own_bodies(self) -> range:
        """The numbers of those that a piece can leave out."""
        return range(self._in_start, len(self._bodies))

    def body_digests(self) -> list[str]:
        return [digest_of_code(self.text[body.start : body.end])[:16] for body in self._bodies]

    def _place(self, offset: int) -> _Place:
        before = offset
        while (before := self.text.rfind("\n# ", 0, before)) >= 0:
            if marker := _MARKER.match(self.text, before):
                return _Place(int(marker[1]) + self.text.count("\n", marker.end() + 1, offset), marker[2], marker[3])
        return _Place(FIRST_LINE if self._is_renumbered else 1, '"unit.cu"', "")

    def _head(self, body: Body) -> str:
        return re.split("[;{}]", self.text[max(body.declared - _HEAD_CHARACTERS, 0) : body.declared])[-1]

    def _is_template(self, body: Body) -> bool:
        return bool(_TEMPLATE.search(self._head(body)))

    @functools.cached_property
    def _externs_may_disagree(self) -> bool:
        """On an array's alignment or its linkage."""
        codes = ((self.text[body.start : body.end], body) for body in self._bodies[self._in_start :])
        return any("extern" in code and ("align" in code or '"C"' in self._head(body)) for code, body in codes)

    def _is_template_of_library(self, body: Body) -> bool:
        place = self._place(body.start)
        return bool(place.flags or _OF_A_LIBRARY.search(place.file)) and self._is_template(body)

    @functools.cached_property
    def _last_late_declaration(self) -> int:
        first = next((body for body in self._bodies if not self._is_template(body)), None)
        return last_late_declaration(self.text, first.end) if first else 0

    def _back_to(self, offset: int, keeps_column: bool = True) -> str:
        """What makes the text from this offset on lie where it does in the whole."""
        place, column = self._place(offset), offset - self.text.rfind("\n", 0, offset) - 1
        return f"\n# {place.line} {place.file}{place.flags}\n" + " " * column * keeps_column

    def _reaches_outside(self, body: Body) -> bool:
        """Whether a pragma, a declaration or an instantiation in it may count for other code too."""
        if not self._is_template(body) and body.end < self._last_late_declaration:
            return True
        code = self.text[body.start : body.end]
        return bool(
            _LASTING_DIRECTIVE.search(code) or _EXTERN.search(code) or ("extern" in code and self._externs_may_disagree)
        )

    def _marked(self, number: int, has_switch: bool) -> str:
        body, key = self._bodies[number], f"::kernelkiln_pieces::key_of({number}, __PRETTY_FUNCTION__)"
        mark = f"::kernelkiln_pieces::mark<{number}, {key}>();"
        if not has_switch and not self._reaches_outside(body):
            return f" {mark}{self._back_to(body.end, keeps_column=not self._is_renumbered)}"
        condition = f"::kernelkiln_pieces::is_here({key})" if has_switch else "false"
        code = self._back_to(body.start) + self.text[body.start : body.end]
        # In a system header, `if constexpr` gets no warning under C++14.
        place = self._place(body.start)
        opening = f"\n# {place.line} {place.file} 3\nif constexpr ({condition}) {{"
        return f"{opening}{code}\n}} else {{ {mark} }}{self._back_to(body.end)}"

    def _with(self, replacements: Iterable[tuple[int, str]], begin: int, end: int) -> str:
        parts = []
        for number, replacement in replacements:
            parts += [self.text[begin : self._bodies[number].start], replacement]
            begin = self._bodies[number].end
        return "".join([*parts, self.text[begin:end]])

    def start(self) -> str:
        """The first line names the source."""
        first_line = self.text[: self.text.index("\n")]
        switched = ((number, self._marked(number, has_switch=True)) for number in range(self._in_start))
        return first_line + _PRELUDE + self._with(switched, 0, self._start_length)

    def _renumbered(self, text: str) -> Rest:
        first, *parts = _RENUMBERED_MARKER.split(text)
        line = self._place(self._start_length).line + first.count("\n")
        wholes, firsts, written = list(map(int, parts[::2])), list[int](), [first]
        for code in parts[1::2]:
            firsts.append(line)
            written += [str(line), code]
            line += code.count("\n")
        return Rest("".join(written), firsts, wholes)

    def rest(self, kernels: Collection[Kernel], all_kernels: Collection[Kernel] = ()) -> Rest:
        """Of the piece with these kernels. With none, it lists them all."""
        here = {kernel.body for kernel in kernels}
        elsewhere = {kernel.body for kernel in set(all_kernels).difference(kernels)}
        marked = (number for number in self.own_bodies if number in elsewhere or number not in here)
        text = self._with(((n, self._marked(n, n in here)) for n in marked), self._start_length, len(self.text))
        keys = sorted(key for body, key in kernels if key is not None and (body in elsewhere or body < self._in_start))
        switch = _OWN_MARKER + _SWITCH.format(cases=" ".join(f"case {key}ll:" for key in keys))
        rest = self._renumbered(text) if self._is_renumbered else Rest(text)
        return rest._replace(text=rest.text + switch)
