"""The files that the preprocessor looked for. Its depfile lists only those that it found."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

SYSTEM_FOLDERS = ("/usr/local/include", f"/usr/include/{os.uname().machine}-linux-gnu", "/usr/include")
_GAP = r"(?:[ \t]|/\*.*?\*/)*"
_INCLUDE = re.compile(rf'(?:#|%:){_GAP}(?:include(_next)?|import)\b{_GAP}(?:"([^"\n\0]+)"|<([^>\n\0]+)>|(\w))')
_PROBE = re.compile(r'(?:has_include|HAS_INCLUDE)\w*\s*\(\s*(?:"([^"\n\0]+)"|<([^>\n\0]+)>|(\w))')
# Where a macro passes a name on to `__has_include`, any such name in a directive may be the one.
_NAME_IN_DIRECTIVE = re.compile(r'^[ \t]*#[ \t]*(?:if|elif|define)\b.*?["<]([\w./+-]+\.\w+)[">].*', re.MULTILINE)
_QUOTED_NAME = re.compile(r'["<]([\w./+-]+\.\w+)[">]')
_PROBE_IN_MACRO = re.compile(r'^[ \t]*#[ \t]*define\b.*has_include\w*\s*\(\s*"([^"\n\0]+)"', re.MULTILINE)
# The assembler reads these files itself, so no depfile has them.
_EMBEDS = re.compile(r'(?:"|\\[nt]|[\s;(])\.(?:incbin\b|include\s+\\?")')
_FILE_NAME = re.compile(r'"([^"\\\n\0]+)\\?"|([\w./+-]+\.\w+)')
_CLOCK = re.compile(r"\b__(?:DATE|TIME|TIMESTAMP)__\b")


class Lookup(NamedTuple):
    """One search for a header. A `probe` asks only whether it is there, and `goes_on` past the first that is."""

    name: str
    quoted: bool
    probe: bool = False
    goes_on: bool = False


class Directives(NamedTuple):
    """What a file's text may make the compiler look for. Conditionals are not evaluated."""

    lookups: tuple[Lookup, ...] = ()
    computes_include: bool = False
    computes_probe: bool = False
    possible_probes: tuple[str, ...] = ()
    probes_in_macros: tuple[str, ...] = ()
    embeds_files: bool = False
    reads_clock: bool = False


def read_directives(text: str) -> Directives:
    text = text.replace("\\\r\n", "").replace("\\\n", "")
    includes = _INCLUDE.findall(text)
    probes = _PROBE.findall(text) if "has_include" in text or "HAS_INCLUDE" in text else []
    lookups = [Lookup(quoted or angled, bool(quoted), goes_on=bool(on)) for on, quoted, angled, _ in includes]
    lookups += [Lookup(quoted or angled, bool(quoted), probe=True, goes_on=True) for quoted, angled, _ in probes]
    lines = (match[0] for match in _NAME_IN_DIRECTIVE.finditer(text))
    return Directives(
        lookups=tuple(lookup for lookup in dict.fromkeys(lookups) if lookup.name),
        computes_include=any(computed for *_, computed in includes),
        computes_probe=any(computed for *_, computed in probes),
        possible_probes=tuple(name for line in lines for name in _QUOTED_NAME.findall(line)),
        probes_in_macros=tuple(_PROBE_IN_MACRO.findall(text)) if probes else (),
        embeds_files=".inc" in text and bool(_EMBEDS.search(text)),
        reads_clock=("__DATE__" in text or "__TIME" in text) and bool(_CLOCK.search(text)),
    )


def possible_file_names(text: str) -> set[str]:
    """What could name an embedded file. Macros may paste the name into the assembler's line from anywhere."""
    return {name for names in _FILE_NAME.findall(text) for name in names if name}


class Searched(NamedTuple):
    """Paths as the search spelled them: files whose contents count, files that only had to be there, and gaps.

    Those that the code itself has `spelled_out` as absolute paths do not move with a checkout.
    """

    found: set[str]
    present: set[str]
    absent: set[str]
    spelled_out: set[str]


def retrace(
    read: Collection[str],
    directives: Iterable[tuple[str | None, Directives]],
    folders: Sequence[str],
    kind_of: Callable[[str], str | None],
) -> Searched:
    """Repeat the searches that led to the files that were `read`.

    `directives` come with the folder that their quoted names are first looked for in. `kind_of` gives "file",
    "folder" or None.
    """
    result = Searched(set(), set(), set(), set())
    basenames = {os.path.basename(path) for path in read}
    normalised = set(map(os.path.normpath, read))
    searches: set[tuple[str | None, Lookup]] = set()
    directives = list(directives)
    computing = {beside for beside, found in directives if found.computes_include}
    probing = {beside for beside, found in directives if found.computes_probe}
    for beside, found in directives:
        taken = (lookup for lookup in found.lookups if lookup.probe or os.path.basename(lookup.name) in basenames)
        searches.update((beside if lookup.quoted else None, lookup) for lookup in taken)
        for name in found.possible_probes:
            askers = (*probing, beside) if probing else ()
            searches.update((asker, Lookup(name, True, True, True)) for asker in askers)
        # A macro asks from the folder of the file that uses it.
        for name in found.probes_in_macros:
            searches.update((asker, Lookup(name, True, True, True)) for asker, _ in directives)
    if computing:
        named = {os.path.basename(lookup.name) for _, found in directives for lookup in found.lookups}
        spelled = {name for _, found in directives for name in found.possible_probes}
        for path in read:
            names = {path.removeprefix(f"{folder}/") for folder in folders if path.startswith(f"{folder}/")}
            if os.path.basename(path) not in named or names & spelled:
                searches.update((beside, Lookup(name, True)) for beside in computing for name in names)

    for beside, lookup in searches:
        places = folders if beside is None else [beside, *folders]
        for place in [""] if os.path.isabs(lookup.name) else places:
            path = os.path.join(place, lookup.name)
            kind = kind_of(path)
            if kind == "file":
                if os.path.isabs(lookup.name):
                    result.spelled_out.add(path)
                (result.present if lookup.probe else result.found).add(path)
                # A file that was not read did not end the search: it may lie in a folder for quoted names only.
                if not lookup.goes_on and (os.path.normpath(path) in normalised or place == beside):
                    break
            elif kind is None:
                # One missing folder stands for everything below it.
                while (parent := os.path.dirname(path)) not in ("", "/") and kind_of(parent) is None:
                    path = parent
                result.absent.add(path)
    return result
