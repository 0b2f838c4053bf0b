"""The steps that `nvcc --dryrun` lists, as argument lists."""

import os
import re
from typing import NamedTuple

_PIECE = re.compile(r'"((?:\\.|[^"\\])*)"|([^\s"]+)|(\s+)|(")')
_IN_QUOTES = re.compile(r'\\([\\"$`])|\$(\w+)|([$`])')
_SHELL_SYNTAX = re.compile(r"[\\'$`|&;<>(){}*?~]")


class UnknownListing(Exception):
    """The listing holds something that only nvcc's own shell can be trusted with."""


class Steps(NamedTuple):
    """The host's two passes do not depend on the device's. The last step needs both."""

    environ: dict[str, str]
    host_preprocess: list[str]
    host_front_end: list[str]
    device: list[list[str]]
    host_compile: list[str]


def split_words(line: str, variables: dict[str, str]) -> list[str]:
    def expand(match: re.Match[str]) -> str:
        if match[3] or (match[2] and match[2] not in variables):
            raise UnknownListing(line)
        return match[1] or variables[match[2]]

    words: list[str] = []
    joined = False
    for piece in _PIECE.finditer(line):
        quoted, bare, space, stray_quote = piece.groups()
        if stray_quote or (bare and _SHELL_SYNTAX.search(bare)):
            raise UnknownListing(line)
        if not space:
            text = bare or _IN_QUOTES.sub(expand, quoted)
            words.append(words.pop() + text if joined else text)
        joined = not space
    return words


def value_of(command: list[str], flag: str) -> str:
    if flag not in command[:-1]:
        raise UnknownListing(" ".join(command))
    return command[command.index(flag) + 1]


def parse_listing(listing: str) -> Steps:
    variables: dict[str, str] = {}
    commands = []
    for line in listing.splitlines():
        if assignment := re.fullmatch(r"#\$ (\w+)=(.*)", line):
            variables[assignment[1]] = assignment[2].strip()
        elif line.startswith("#$ ") and not line.startswith("#$ rm "):
            commands.append(split_words(line[3:], variables))
    front_ends = [command for command in commands if os.path.basename(command[0]) == "cudafe++"]
    if len(front_ends) != 1 or "-c" not in commands[-1]:
        raise UnknownListing(listing)
    front_end = front_ends[0]
    preprocess = [command for command in commands if "-E" in command and command[-1] == front_end[-1]]
    if len(preprocess) != 1:
        raise UnknownListing(listing)
    for flag in ("--module_id_file_name", "--gen_c_file_name", "--stub_file_name", "--orig_src_file_name"):
        value_of(front_end, flag)
    device = [command for command in commands[:-1] if command is not front_end and command is not preprocess[0]]
    return Steps(variables, preprocess[0], front_end, device, commands[-1])
