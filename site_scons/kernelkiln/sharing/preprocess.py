"""Preprocessing the members of a unit so that each gets exactly the text that it would get alone.

The long way preprocesses each member by itself. The short way does all in one run, and is taken only for members that
can neither change the preprocessor's state nor ask it where they are.
"""

import os
import re
import threading
from collections.abc import Sequence
from typing import NamedTuple

from kernelkiln.compilers.gcc.depfile import read_depfile
from kernelkiln.compilers.nvcc.listing import Step
from kernelkiln.model.assignment import Assignment, Source
from kernelkiln.model.observation import Observation, Seen
from kernelkiln.model.outcome import Refusal, Refused
from kernelkiln.model.task import StepFailed, TaskContext
from kernelkiln.sharing.fusing.prologue import read_source, split_source
from kernelkiln.sharing.lazy.guards import with_guards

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


class UnitText(NamedTuple):
    """One pass's input: what the members share, and each one's own. Bytes are held as Latin-1 characters.

    `observed` has what was read for each member alone.
    """

    shared: str
    bodies: list[str]
    observed: list[Observation]
    messages: str


def as_latin_1(text: str) -> str:
    return os.fsencode(text).decode("latin-1")


def read_bytes_as_text(path: str) -> str:
    with open(path, encoding="latin-1", newline="") as stream:
        return stream.read()


def write_text_as_bytes(path: str, text: str) -> None:
    with open(path, "w", encoding="latin-1", newline="") as stream:
        stream.write(text)


def write_source(path: str, text: str) -> None:
    """The passes of a unit may write the same file at once, so it appears by rename."""
    partial = f"{path}.{threading.get_ident()}"
    write_text_as_bytes(partial, as_latin_1(text))
    os.replace(partial, path)


def preprocess(
    step: Step, source: str, assignment: Assignment, context: TaskContext, more: Sequence[str] = (), given: bytes = b""
) -> str:
    """Run a pass's preprocessor on `source`. Returns what it said. For a lazy object, the kernels' bodies are off."""
    depfile = f"{step.output}.d"
    program, *flags = step.command[:-3]
    command = [program, "-MD", "-MF", depfile, *assignment.steps.host_flags, *flags, *more, source]
    said = context.run([*command, "-o", step.output], given)
    context.observed.check_against(
        (path for path in read_depfile(depfile) if not assignment.owns(path)), assignment.cwd
    )
    if assignment.steps.laziness:
        write_text_as_bytes(step.output, with_guards(read_bytes_as_text(step.output)))
    return said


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


def marker_name(path: str) -> str:
    return '"' + as_latin_1(path).replace("\\", "\\\\").replace('"', '\\"') + '"'


def _text_for_one_run(assignment: Assignment) -> str | None:
    sources = assignment.sources
    if sources[0].text:
        prologue, bodies = assignment.preamble, [source.text for source in sources]
    else:
        splits = [split for source in sources if (split := split_source(read_source(source.path), source.path))]
        starts = {(split.prologue, os.path.dirname(s.path)) for split, s in zip(splits, sources, strict=False)}
        if len(splits) < len(sources) or len(starts) > 1 or not assignment.steps.host_is_gcc:
            return None
        prologue, bodies = _prologue_from_cwd(*starts.pop()) or "", [split.body for split in splits]
        if not prologue:
            return None
    if not all(map(is_inert, bodies)):
        return None
    return prologue + _BOUNDARY + _TRIPWIRES + "".join(f"{_BOUNDARY}{body}\n" for body in bodies)


def _read_by_us(source: Source) -> Observation:
    """In the short way, we read a member ourselves, and look beside it for the headers that it quotes."""
    split = None if source.text else split_source(read_source(source.path), source.path)
    names = (name for _, name in _INCLUDE.findall(split.prologue if split else "") if name)
    beside = (os.path.join(os.path.dirname(source.path), name) for name in names)
    missing = [(Seen.MISSING, path) for path in beside if not os.path.exists(path)]
    return Observation([] if source.text else [(Seen.READ, source.path), *missing])


class UnitPreprocessor:
    """Runs the preprocessor for the members of a fused unit."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._sources = assignment, assignment.sources
        self._one_run = _text_for_one_run(assignment)

    def _short_way(self, step: Step, context: TaskContext) -> UnitText | None:
        if self._one_run is None:
            return None
        main, given, is_generated = "-", self._one_run.encode(errors="surrogateescape"), bool(self._sources[0].text)
        if is_generated:
            # Read from standard input, its quoted includes would be looked for in the working folder.
            main, given = f"{self._assignment.scratch}/members.cu", b""
            write_source(main, self._one_run)
        more = ["-Wno-builtin-macro-redefined", "-U__BASE_FILE__", f'-D__BASE_FILE__="{_TRIPWIRE}"']
        try:
            said = preprocess(step, main, self._assignment, context, more, given)
        except StepFailed as failure:
            if failure.status != 1:
                raise
            return None
        text = read_bytes_as_text(step.output)
        shared, *parts = text.split(_BOUNDARY)
        if _TRIPWIRE in text or len(parts) != len(self._sources) + 1:
            return None
        name = marker_name(main if is_generated else "<stdin>")
        shared = shared.replace(f" {name}", f" {marker_name(self._sources[0].path)}")
        return UnitText(shared, parts[1:], list(map(_read_by_us, self._sources)), said)

    def _alone(self, step: Step, source: Source, context: TaskContext) -> tuple[UnitText, str]:
        """One member's text, and its headers without what names the member."""
        if source.text:
            write_source(source.path, self._assignment.preamble + source.text)
        said, observed = preprocess(step, source.path, self._assignment, context), Observation()
        observed.take_from(context.observed)
        text, name = read_bytes_as_text(step.output), re.escape(marker_name(source.path))
        back = list(re.finditer(rf'\n(# \d+ (?:{name}|"<[\w -]+>")) 2\b[^\n]*\n', text))[-1]
        end, own = back.end(), f"{back[1]}\n"
        if source.text:
            # Generated code shares all its preamble, and starts with a `#line` of its own.
            end, own = text.index(f"\n# {as_latin_1(source.text).partition(chr(10))[0].removeprefix('#line ')}") + 1, ""
        shared = text[:end]
        nameless = re.sub(r"\n\s*\n", "\n", re.sub(rf"\n# \d+ {name}[^\n]*", "", "\n" + shared))
        return UnitText(shared, [own + text[end:]], [observed], said), nameless

    def _long_way(self, step: Step, context: TaskContext) -> UnitText:
        alike: dict[str, list[int]] = {}
        whole = UnitText("", [], [], "")
        for position, source in enumerate(self._sources):
            text, nameless = self._alone(step, source, context)
            alike.setdefault(nameless, []).append(position)
            messages = whole.messages if text.messages in whole.messages else whole.messages + text.messages
            whole = UnitText(
                whole.shared or text.shared, whole.bodies + text.bodies, whole.observed + text.observed, messages
            )
        if len(alike) > 1:
            one, other = (self._sources[part[0]].label for part in list(alike.values())[:2])
            raise Refused(Refusal(list(alike.values()), f"the headers read differently for {one} and {other}"))
        return whole

    def text(self, step: Step, context: TaskContext) -> UnitText:
        return self._short_way(step, context) or self._long_way(step, context)
