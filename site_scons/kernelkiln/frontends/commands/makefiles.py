"""Reading Make's command line, and the Makefiles that CMake writes.

Make itself cannot serve: even a dry run starts some of their commands.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_DEPTH = 20
_ASSIGNMENT = re.compile(r"(\w+) *= *(.*)")
_REFERENCE = re.compile(r"\$(?:\((\w+)\)|(.))")
_WORD = re.compile(r"(?:\\.|\S)+")
DEFAULT_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
_NAMES_FILE = re.compile(r"-[a-zA-Z]*f|--(?:make)?file")
_NEEDS_VALUE = re.compile(
    r"-[bBdeikLmnpqrRsStvw]*[CEfIoW]"
    r"|--(?:directory|eval|(?:make|old-|new-)?file|include-dir|assume-(?:old|new)|what-if)"
)
_MAY_TAKE_NUMBER = re.compile(r"-[bBdeikLmnpqrRsStvw]*[jl]|--(?:jobs|load-average|max-load)")


class MakeArguments(NamedTuple):
    """The makefiles and the targets that a command line names."""

    files: list[str]
    goals: list[str]


def make_arguments(arguments: Sequence[str]) -> MakeArguments:
    found = MakeArguments([], [])
    for option, word in zip(["", *arguments], arguments, strict=False):
        if _NEEDS_VALUE.fullmatch(option):
            found.files.extend([word] if _NAMES_FILE.fullmatch(option) else [])
        elif joined := re.fullmatch(r"(?:-f|--(?:make)?file=)(.+)", word):
            found.files.append(joined[1])
        elif not (word.startswith("-") or "=" in word or (_MAY_TAKE_NUMBER.fullmatch(option) and word[:1].isdigit())):
            found.goals.append(word)
    return found


@dataclass
class Makefile:
    """Its rules by target. Recipes are kept as they are written."""

    variables: dict[str, str] = field(default_factory=dict)
    prerequisites: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    recipes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def expanded(self, text: str, depth: int = 0) -> str:
        def value(reference: re.Match[str]) -> str:
            if reference[1] and depth < MAX_DEPTH:
                return self.expanded(self.variables.get(reference[1], ""), depth + 1)
            # What is not understood keeps its `$`, and is then no simple command.
            return "$" if reference[2] == "$" else reference[0]

        return _REFERENCE.sub(value, text) if "$" in text else text

    def paths(self, text: str) -> list[str]:
        text = self.expanded(text)
        return [re.sub(r"\\(.)", r"\1", word) for word in _WORD.findall(text)] if "\\" in text else text.split()


def read_makefile(path: str, read: Callable[[str], str]) -> Makefile:
    makefile = Makefile()

    def load(path: str, depth: int) -> None:
        target = ""
        for line in read(path).replace("\\\n", " ").split("\n"):
            if line.startswith("\t"):
                makefile.recipes[target].append(line.lstrip("\t@"))
                continue
            line = re.sub(r"(?<!\\)#.*", "", line).replace("\\#", "#") if "#" in line else line
            if assignment := _ASSIGNMENT.fullmatch(line):
                makefile.variables[assignment[1]] = assignment[2]
            elif line.startswith("include ") and depth < MAX_DEPTH:
                for name in makefile.paths(line.removeprefix("include ")):
                    with contextlib.suppress(FileNotFoundError):
                        load(name, depth + 1)
            elif rule := re.fullmatch(r"(.*?)(?<!\\):(?: (.*))?", line):
                target = "".join(makefile.paths(rule[1])[:1])
                makefile.prerequisites[target] += makefile.paths(rule[2] or "")

    load(path, 0)
    return makefile
