"""The steps that `nvcc --dryrun` lists, as argument lists."""

import os
import re
from typing import NamedTuple

_PIECE = re.compile(r""" "((?:\\.|[^"\\])*)" | '([^']*)' | ([^\s"']+) | (\s+) | (["']) """, re.VERBOSE)
_IN_QUOTES = re.compile(r'\\([\\"$`])|\$(\w+)|([$`])')
_SHELL_SYNTAX = re.compile(r"[\\'$`|&;<>(){}*?~]")


class UnknownListing(Exception):
    """The listing holds something that only nvcc's own shell can be trusted with."""


class Action(NamedTuple):
    """One process of a compile."""

    command: list[str]

    @property
    def program(self) -> str:
        return os.path.basename(self.command[0])

    @property
    def output(self) -> str:
        return self.value_of("--gen_c_file_name" if self.program == "cudafe++" else "-o")

    def value_of(self, flag: str) -> str:
        if flag not in self.command[:-1]:
            raise UnknownListing(" ".join(self.command))
        return self.command[self.command.index(flag) + 1]


class Steps(NamedTuple):
    """A compile after preprocessing, as a graph. The host's front end and the chains in `devices`, one for each
    virtual architecture, do not depend on each other. `closing` needs them all, and ends with the host compiler."""

    host_front_end: Action
    devices: list[list[Action]]
    closing: list[Action]


class Listing(NamedTuple):
    """What nvcc would run. The host's pass is the first of the `preprocessors`.

    `steps` is None if the rest has a shape that only nvcc can be trusted with.
    """

    environ: dict[str, str]
    preprocessors: list[Action]
    steps: Steps | None


def split_words(line: str, variables: dict[str, str]) -> list[str]:
    def expand(match: re.Match[str]) -> str:
        if match[3] or (match[2] and match[2] not in variables):
            raise UnknownListing(line)
        return match[1] or variables[match[2]]

    words: list[str] = []
    joined = False
    for piece in _PIECE.finditer(line):
        quoted, literal, bare, space, stray_quote = piece.groups()
        if stray_quote or (bare and _SHELL_SYNTAX.search(bare)):
            raise UnknownListing(line)
        if not space:
            text = bare or literal or _IN_QUOTES.sub(expand, quoted or "")
            words.append(words.pop() + text if joined else text)
        joined = not space
    return words


def _steps(preprocessors: list[Action], others: list[Action]) -> Steps | None:
    front_ends = [action for action in others if action.program == "cudafe++"]
    if len(front_ends) != 1 or front_ends[0].command[-1] != preprocessors[0].output or "-c" not in others[-1].command:
        return None
    for flag in ("--module_id_file_name", "--gen_c_file_name", "--stub_file_name", "--orig_src_file_name"):
        front_ends[0].value_of(flag)
    devices: list[list[Action]] = []
    closing: list[Action] = []
    for action in others:
        chain = next((chain for chain in devices if chain[0].output in action.command), None)
        if action.program == "cicc" and not closing and any(p.output in action.command for p in preprocessors):
            devices.append([action])
        elif action.program == "ptxas" and not closing and chain:
            chain.append(action)
        elif action is not front_ends[0]:
            closing.append(action)
    return Steps(front_ends[0], devices, closing)


def parse_listing(listing: str) -> Listing:
    variables: dict[str, str] = {}
    actions = []
    for line in listing.splitlines():
        if assignment := re.fullmatch(r"#\$ (\w+)=(.*)", line):
            variables[assignment[1]] = assignment[2].strip()
        elif line.startswith("#$ ") and not line.startswith("#$ rm "):
            actions.append(Action(split_words(line[3:], variables)))
    preprocessors = [action for action in actions if "-E" in action.command and action.command[-2:-1] == ["-o"]]
    if not preprocessors:
        raise UnknownListing(listing)
    preprocessors.sort(key=lambda action: not action.output.endswith(".cpp4.ii"))
    return Listing(variables, preprocessors, _steps(preprocessors, [a for a in actions if a not in preprocessors]))
