"""Preprocessing the members of a unit so that each gets exactly the text that it would get alone.

The long way preprocesses each member by itself. The short way does all in one run, and is taken only for members that
can neither change the preprocessor's state nor ask it where they are.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from kernelkiln.compilers.gcc.depfile import read_inputs
from kernelkiln.compilers.nvcc.listing import Action
from kernelkiln.model.assignment import Assignment, Source
from kernelkiln.model.outcome import Refusal
from kernelkiln.sharing.fusing.prologue import read_source, split_source
from kernelkiln.sharing.programs import Programs, StepFailed

_BOUNDARY = "#pragma kernelkiln_member\n"
# As a string, this is an error in `#if` and in pasting, and shows in the output everywhere else.
_TRIPWIRE = "kernelkiln needs the long way"
_TRIPWIRES = "".join(
    [
        '# 1 "<kernelkiln>" 3\n',
        *(
            f'#undef {macro.partition("(")[0]}\n#define {macro} "{_TRIPWIRE}"\n'
            for macro in ("__COUNTER__", "__TIMESTAMP__", "__INCLUDE_LEVEL__", "_Pragma(x)", "__has_include(x)")
        ),
        '# 1 "<kernelkiln>"\n',
    ]
)
_HARMLESS_DIRECTIVE = re.compile(
    r"^[ \t]*#[ \t]*(?:if|ifdef|ifndef|elif|else|endif|line|error|pragma[ \t]+unroll)\b", re.MULTILINE
)
_MAY_REACH_FURTHER = re.compile(r"#|%:|\?\?[=/]|__has_include|\\\s*\Z")
_INCLUDE = re.compile(r'^(#\s*include\s*)(?:"([^"]+)"|<)', re.MULTILINE)


class Apart(Exception):
    """The members may not share this unit."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class Text(NamedTuple):
    """One pass's input: what the members share, and each one's own. Bytes are held as Latin-1 characters."""

    shared: str
    bodies: list[str]
    inputs: list[str]

    def write(self, path: str) -> None:
        with open(path, "w", encoding="latin-1", newline="") as stream:
            stream.writelines([self.shared, *self.bodies])


def as_latin_1(text: str) -> str:
    return text.encode(errors="surrogateescape").decode("latin-1")


def read_bytes_as_text(path: str) -> str:
    with open(path, encoding="latin-1", newline="") as stream:
        return stream.read()


def write_source(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8", errors="surrogateescape") as stream:
        stream.write(text)


def is_inert(body: str) -> bool:
    """Whether a body surely holds no directive that changes a macro. It errs towards no."""
    return not _MAY_REACH_FURTHER.search(_HARMLESS_DIRECTIVE.sub("", body))


def _prologue_from_cwd(prologue: str, folder: str) -> str | None:
    """The directives, such that read from standard input they find the same files under the same names."""
    includes = _INCLUDE.findall(prologue)
    if len(includes) != len(re.findall(r"^#\s*(?:include|import)", prologue, re.MULTILINE)):
        return None
    beside = {name for _, name in includes if name and os.path.isfile(os.path.join(folder, name))}
    misled = any(name and name not in beside and os.path.isfile(name) for _, name in includes)
    if misled or re.search("__has_include|__FILE|__LINE__|__TIMESTAMP__", prologue):
        return None
    return _INCLUDE.sub(lambda m: f'{m[1]}"{os.path.join(folder, m[2])}"' if m[2] in beside else m[0], prologue)


def _marker_name(path: str) -> str:
    return '"' + as_latin_1(path).replace("\\", "\\\\").replace('"', '\\"') + '"'


class Preprocessor:
    """Runs the preprocessor for a unit's members."""

    def __init__(self, assignment: Assignment, programs: Programs) -> None:
        self._assignment, self._programs = assignment, programs
        self._sources = assignment.sources
        self._one_run = self._text_for_one_run()
        self.took_long_way = False
        if self._one_run is not None and assignment.unit_file:
            write_source(self._unit_file, self._one_run)

    @property
    def _unit_file(self) -> str:
        """Beside the members' own files, so that quoted includes are looked for in the same place."""
        return self._assignment.unit_file + ".in"

    def clean_up(self) -> None:
        if self._assignment.unit_file and os.path.exists(self._unit_file):
            os.unlink(self._unit_file)

    def _text_for_one_run(self) -> str | None:
        assignment, sources = self._assignment, self._sources
        if assignment.unit_file:
            prologue, bodies = assignment.preamble, [source.text for source in sources]
        else:
            splits = [split for source in sources if (split := split_source(read_source(source.path), source.path))]
            starts = {(split.prologue, os.path.dirname(s.path)) for split, s in zip(splits, sources, strict=False)}
            if len(splits) < len(sources) or len(starts) > 1 or not assignment.host_is_gcc:
                return None
            prologue, bodies = _prologue_from_cwd(*starts.pop()) or "", [split.body for split in splits]
            if not prologue:
                return None
        if not all(map(is_inert, bodies)):
            return None
        return prologue + _BOUNDARY + _TRIPWIRES + "".join(f"{_BOUNDARY}{body}\n" for body in bodies)

    def _run(self, action: Action, source: str, more: Sequence[str] = (), given: bytes = b"") -> tuple[str, list[str]]:
        """What the preprocessor said, and the files that it read."""
        depfile = f"{action.output}.d"
        program, *flags = action.command[:-3]
        command = [program, "-MD", "-MF", depfile, *self._assignment.host_flags, *flags, *more, source]
        said = self._programs.output_of([*command, "-o", action.output], given)
        return said, read_inputs([depfile])

    def single(self, action: Action) -> list[str]:
        """Preprocess the first source as nvcc would. Returns the files that were read."""
        said, inputs = self._run(action, self._sources[0].path)
        self._programs.keep(said)
        return inputs

    def macros(self, action: Action) -> list[str]:
        """The names of the macros that generated code could use."""
        self._programs.output_of([*action.command[:-3], "-dM", self._unit_file, "-o", f"{action.output}.macros"])
        return re.findall(r"^#define (\w+)", read_bytes_as_text(f"{action.output}.macros"), re.MULTILINE)

    def short_way(self, action: Action) -> Text | None:
        if self._one_run is None:
            return None
        generated = self._assignment.unit_file
        main, given = (self._unit_file, b"") if generated else ("-", self._one_run.encode(errors="surrogateescape"))
        more = ["-Wno-builtin-macro-redefined", "-U__BASE_FILE__", f'-D__BASE_FILE__="{_TRIPWIRE}"']
        try:
            said, inputs = self._run(action, main, more, given)
        except StepFailed as failure:
            if failure.status != 1:
                raise
            return None
        text = read_bytes_as_text(action.output)
        shared, *parts = text.split(_BOUNDARY)
        if _TRIPWIRE in text or len(parts) != len(self._sources) + 1:
            return None
        self._programs.keep(said)
        name = _marker_name(main if generated else "<stdin>")
        shared = shared.replace(f" {name}", f" {_marker_name(generated or self._sources[0].path)}")
        inputs = [path for path in inputs if path != main] + [s.path for s in self._sources if not generated]
        return Text(shared, parts[1:], inputs)

    def _alone(self, action: Action, source: Source) -> tuple[str, str, str, list[str]]:
        """A member's headers, the same without what names the member, its own text, and the files that were read."""
        if source.text:
            write_source(source.path, self._assignment.preamble + source.text)
        said, inputs = self._run(action, source.path)
        self._programs.keep(said)
        text, name = read_bytes_as_text(action.output), re.escape(_marker_name(source.path))
        back = list(re.finditer(rf'\n(# \d+ (?:{name}|"<[\w -]+>")) 2\b[^\n]*\n', text))[-1]
        end, own = back.end(), f"{back[1]}\n"
        if source.text:
            # Generated code shares all its preamble, and starts with a `#line` of its own.
            end, own = text.index(f"\n# {as_latin_1(source.text).partition(chr(10))[0].removeprefix('#line ')}") + 1, ""
        shared = text[:end]
        nameless = re.sub(r"\n\s*\n", "\n", re.sub(rf"\n# \d+ {name}[^\n]*", "", "\n" + shared))
        return shared, nameless, own + text[end:], inputs

    def long_way(self, action: Action) -> Text:
        self.took_long_way = True
        alike: dict[str, list[int]] = {}
        first, bodies, inputs = "", [], set[str]()
        for index, source in enumerate(self._sources):
            shared, nameless, body, read = self._alone(action, source)
            alike.setdefault(nameless, []).append(index)
            first = first or shared
            bodies.append(body)
            inputs.update(read)
        if len(alike) > 1:
            one, other = (self._sources[part[0]].label for part in list(alike.values())[:2])
            raise Apart(Refusal(list(alike.values()), f"the headers read differently for {one} and {other}"))
        return Text(first, bodies, sorted(inputs))

    def text(self, action: Action) -> Text:
        return self.short_way(action) or self.long_way(action)
