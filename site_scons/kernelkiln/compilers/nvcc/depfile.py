"""The depfiles that nvcc, gcc and clang write. nvcc's list what the line markers of the preprocessed texts enter.

A compile's `headers` are kept as one text, with a line for each: its kind, a space, and its path as it was spelled.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

SYSTEM, USER, EITHER = "s", "u", "?"
GCC_LINE_BYTES = 72
# Before this version, clang put an empty line before each phony target.
CLANG_WITHOUT_EMPTY_LINES = 16
_ENTERED = re.compile(r'\n# \d+ "([^<\n][^\n]*)" 1( 3)?')


class Depfile(NamedTuple):
    """Where a rule for Make is wanted, and for which target. With `has_phony_targets`, each header gets one too."""

    path: str
    target: str
    has_phony_targets: bool = False
    has_system_headers: bool = True


def headers_in(text: str) -> list[str]:
    """Those that a preprocessed text enters. Its bytes are held as Latin-1 characters."""
    found = dict.fromkeys(_ENTERED.findall(text))
    return [f"{SYSTEM if is_system else USER} {os.fsdecode(path.encode('latin-1'))}" for path, is_system in found]


def headers_of_passes(by_pass: Mapping[int, Iterable[str]]) -> str:
    """Pass 0 is the host's, which nvcc reads last."""
    order = sorted(by_pass, key=lambda number: (not number, number))
    return "\n".join(dict.fromkeys(line for number in order for line in by_pass[number]))


def headers_in_rule(text: str, has_system_headers: bool) -> list[str]:
    """Those of a depfile that nvcc wrote, which does not say which are the system's."""
    paths = (line.strip().removesuffix(" \\").replace("\\ ", " ") for line in text.splitlines()[1:])
    return [f"{EITHER if has_system_headers else USER} {path}" for path in paths]


def listed_headers(paths: Iterable[str]) -> list[str]:
    """From all that a depfile of gcc or clang lists."""
    return [f"{USER} {path}" for path in paths]


def with_paths(headers: str, change: Callable[[str], str]) -> str:
    return "\n".join(line[:2] + change(line[2:]) for line in headers.split("\n") if line)


def rule_text(depfile: Depfile, source: str, headers: str) -> str | None:
    """None where only nvcc can tell what it would write."""
    lines = [line for line in headers.split("\n") if line and (depfile.has_system_headers or line[0] != SYSTEM)]
    if "\\" in headers or (headers.startswith(EITHER) and not depfile.has_system_headers):
        return None
    first, *others = (path.replace(" ", "\\ ") for path in dict.fromkeys([source, *(line[2:] for line in lines)]))
    rule = " \\\n    ".join([f"{depfile.target} : {first}", *others]) + "\n"
    return rule + "".join(f"\n{path}:\n" for path in others) if depfile.has_phony_targets else rule


def host_rule_text(depfile: Depfile, source: str, listed: str, clang_version: int | None) -> str | None:
    """The same as gcc or clang writes it, from all that its own depfile has `listed`. Both break lines alike."""
    paths = [line[2:] for line in listed.split("\n") if line]
    target = depfile.target if clang_version else re.sub(r"\A(?:\./+)+", "", depfile.target)
    if re.search(r"[\\$#:\t]", "".join([target, *paths])) or " " in target or not paths:
        return None
    names, lines = [path.replace(" ", "\\ ") for path in paths], [f"{target}:"]
    for name in names:
        line = lines[-1] + name
        if clang_version:
            # clang counts no backslash, and one more column once it has broken a line.
            width, indent = len(os.fsencode(line.replace("\\ ", " "))) + (len(lines) > 1), "  "
        else:
            width, indent = len(os.fsencode(line)), " "
        if width > GCC_LINE_BYTES:
            lines.append(indent + name)
        else:
            lines[-1] += f" {name}"
    gap = "\n" * (0 < (clang_version or 0) < CLANG_WITHOUT_EMPTY_LINES)
    # clang lists a sanitiser's files before the source.
    del names[next((at for at, path in enumerate(paths) if os.path.normpath(path) == os.path.normpath(source)), 0)]
    return " \\\n".join(lines) + "\n" + "".join(f"{gap}{name}:\n" for name in names if depfile.has_phony_targets)
