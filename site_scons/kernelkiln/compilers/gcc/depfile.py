"""Makefile-style dependency lists."""

import re

_WORD = re.compile(r"(?:\\[ #]|\S)+")


def parse_depfile(text: str) -> list[str]:
    """The prerequisites. nvcc writes `target : a`, and gcc `target: a`."""
    rule = text.replace("\\\n", " ").partition("\n")[0]
    prerequisites = re.split(r":(?:\s|$)", rule, maxsplit=1)[-1]
    return [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in _WORD.findall(prerequisites)]


def read_depfile(path: str) -> list[str]:
    with open(path, errors="surrogateescape") as stream:
        return parse_depfile(stream.read())
