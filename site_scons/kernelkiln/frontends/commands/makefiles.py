"""Reading the Makefiles that CMake writes. Make itself cannot serve: even a dry run starts some of their commands."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

MAX_DEPTH = 20
_ASSIGNMENT = re.compile(r"(\w+) *= *(.*)")
_REFERENCE = re.compile(r"\$(?:\((\w+)\)|(.))")
_WORD = re.compile(r"(?:\\.|\S)+")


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
