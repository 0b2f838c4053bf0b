"""Makefile-style dependency lists."""

import re

_WORD = re.compile(r"(?:\\[ #]|\S)+")


def parse_depfile(text: str) -> list[str]:
    """The prerequisites. nvcc writes `target : a`, and gcc `target: a`."""
    rule = text.replace("\\\n", " ").partition("\n")[0]
    prerequisites = re.split(r":(?:\s|$)", rule, maxsplit=1)[-1]
    return [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in _WORD.findall(prerequisites)]


def read_inputs(depfiles: list[str]) -> list[str]:
    inputs = set()
    for depfile in depfiles:
        with open(depfile, errors="surrogateescape") as stream:
            inputs.update(parse_depfile(stream.read()))
    return sorted(inputs)
