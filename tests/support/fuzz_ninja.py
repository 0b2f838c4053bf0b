"""Random Ninja files, read by our parser and by `ninja -t commands`.

`PYTHONPATH=tests python -m support.fuzz_ninja FIRST_SEED SEEDS` runs more of them than the tests do.
"""

import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from kernelkiln.frontends.commands import ninja

VARIABLES = ["a", "b", "a-b", "a.b", "build_x", "command", "description", "rspfile_content", "in", "default.x"]
TEXT = ["x", "y", " ", "  ", "$ ", "$$", "$:", ":", "|", "#", "=", "'", "é", "\t", "\f", "\u00a0", "$\n  ", "$\n#"]
IN_PATH = [
    "p",
    "q",
    "$ ",
    "$:",
    "$$",
    "'",
    "é",
    "/",
    "//",
    "/./",
    "/../",
    "=",
    ",",
    "@",
    "#",
    "\t",
    "+",
    "$\n ",
    "\u00a0",
]


class Writer:
    """The files of one random build."""

    def __init__(self, seed):
        self.chance, self.files, self.outputs = random.Random(seed), {}, []

    def gap(self, least=1):
        return self.chance.choice([" " * least, " " * least, "  ", " $\n   "])

    def reference(self, names):
        name = self.chance.choice(names)
        return self.chance.choice([f"${name}", f"${{{name}}}"])

    def text(self, names=VARIABLES):
        pick = self.chance
        return "".join(
            self.reference(names) if pick.random() < 0.4 else pick.choice(TEXT) for _ in range(pick.randint(0, 5))
        )

    def path(self, stem):
        pick = self.chance
        odd = "".join(pick.choices(IN_PATH, k=pick.randint(0, 3)))
        return pick.choice(["", "", "./", "../", "/", "//", "${a}"]) + odd + stem + pick.choice(["", "", "", "/", "/."])

    def binding(self, name, text, indent=""):
        comment = self.chance.choice(["", "", "", "# note $\n", "   # note\n"])
        return f"{comment}{indent}{name}{self.gap(0)}={self.gap(0)}{text}\n"

    def rule(self, name):
        names = [*VARIABLES[:5], "in", "out", "in", "out", "in_newline", "description", "rspfile"]
        text = f"rule{self.gap()}{name}{self.gap(0)}\n" + self.binding("command", f"<{self.text(names)}>", " ")
        if self.chance.random() < 0.5:
            text += self.binding("description", self.text(names[:7]), "    ")
        if self.chance.random() < 0.3:
            text += self.binding("rspfile", "$out.rsp", " ") + self.binding("rspfile_content", "$in", " ")
        return text

    def paths(self, mark, paths):
        return f"{self.gap(0)}{mark}{self.gap(0)}{self.gap().join(paths)}" if paths else ""

    def inputs(self, most):
        made = [output for output in self.outputs if self.chance.random() < 0.4]
        return self.chance.sample([*made, self.path("s"), self.path("t")], self.chance.randint(0, most))

    def edge(self, rules):
        pick, number = self.chance, len(self.outputs)
        outputs = [self.path(f"o{number + n}") for n in range(pick.randint(1, 3))]
        explicit = pick.randint(1, len(outputs))
        text = f"build {self.gap().join(outputs[:explicit])}{self.paths('|', outputs[explicit:])}"
        text += f"{self.gap(0)}:{self.gap(0)}{pick.choice([*rules, *rules, 'phony'])}{self.paths(' ', self.inputs(2))}"
        text += "".join(self.paths(mark, self.inputs(1)) for mark in ("|", "||", "|@")) + f"{self.gap(0)}\n"
        self.outputs += outputs
        return text + "".join(
            self.binding(pick.choice(VARIABLES), self.text(), "  ") for _ in range(pick.randint(0, 2))
        )

    def file(self, rules, depth=0):
        """Its name. `rules` gains those that it defines."""
        pick, name, text = self.chance, f"f {len(self.files)}" if depth else "build.ninja", ""
        self.files[name] = ""
        for _ in range(pick.randint(2, 8)):
            kind = pick.random()
            if kind < 0.25:
                text += self.binding(pick.choice(VARIABLES), self.text())
            elif kind < 0.35 or not rules:
                rules.append(f"r{pick.randrange(4)}.x" if depth else f"r{len(rules)}.x")
                text += self.rule(rules[-1])
            elif kind < 0.8:
                text += self.edge(rules)
            elif kind < 0.85 and self.outputs:
                text += f"default{self.gap()}{pick.choice(self.outputs)}{self.gap(0)}\n"
            elif kind < 0.9:
                text += f"pool p{pick.randrange(10**6)}\n  depth = 1\n \n"
            elif depth < 2:
                keyword = pick.choice(["include", "subninja"])
                inner = self.file(rules if keyword == "include" else list(rules), depth + 1)
                text += f"{keyword}{self.gap()}{inner.replace(' ', '$ ')}{self.gap(0)}\n"
        self.files[name] = text.replace("\n", "\r\n") if pick.random() < 0.2 else text
        return name


def check(seed, folder, program="ninja"):
    """Raises if we find other commands than Ninja does. Returns what became of the files."""
    writer = Writer(seed)
    writer.file([])
    for name, text in writer.files.items():
        (folder / name).write_bytes(text.encode())
    theirs = subprocess.run([program, "-t", "commands"], cwd=folder, capture_output=True)
    try:
        edges = ninja.read_graph("build.ninja", writer.files.__getitem__).edges_for([])
        ours = "".join(f"{edge.variable('command')}\n" for edge in edges if edge.rule != "phony")
    except ninja.NotUnderstood as error:
        ours = f"not understood: {error}"
    if theirs.returncode:
        return "refused"
    lines = sorted(ours.split("\n")), sorted(os.fsdecode(theirs.stdout).split("\n"))
    assert lines[0] == lines[1], f"seed {seed}: {set(lines[0]) - set(lines[1])} is not {set(lines[1]) - set(lines[0])}"
    return "read" if ours else "empty"


if __name__ == "__main__":
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as temporary:
        for number in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
            try:
                outcomes[check(number, Path(temporary))] += 1
            except AssertionError as difference:
                outcomes["different"] += 1
                print(difference)
    print(dict(outcomes))
    sys.exit(bool(outcomes["different"]))
