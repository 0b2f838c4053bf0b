"""The headers that a file's text asks for. It serves to plan and to order compiles, and decides no result."""

import os
import re
from typing import NamedTuple

SYSTEM_FOLDERS = ("/usr/local/include", f"/usr/include/{os.uname().machine}-linux-gnu", "/usr/include")
_GAP = r"(?:[ \t]|/\*.*?\*/)*"
_NAME = r'(?:"([^"\n\0]+)"|<([^>\n\0]+)>|(\w))'
_INCLUDE = re.compile(rf"(?:#|%:){_GAP}(?:include(?:_next)?|import)\b{_GAP}{_NAME}")
_PROBE = re.compile(rf"has_include\w*\s*\(\s*{_NAME}")


class Lookup(NamedTuple):
    """One search for a header. A `probe` asks only whether it is there."""

    name: str
    quoted: bool
    probe: bool = False


class Directives(NamedTuple):
    """Conditionals are not evaluated."""

    lookups: tuple[Lookup, ...] = ()
    computes_include: bool = False


def read_directives(text: str) -> Directives:
    text = text.replace("\\\r\n", "").replace("\\\n", "")
    includes = _INCLUDE.findall(text)
    lookups = [Lookup(quoted or angled, bool(quoted)) for quoted, angled, _ in includes]
    lookups += [Lookup(quoted or angled, bool(quoted), probe=True) for quoted, angled, _ in _PROBE.findall(text)]
    named = tuple(lookup for lookup in dict.fromkeys(lookups) if lookup.name)
    return Directives(named, any(computed for *_, computed in includes))
