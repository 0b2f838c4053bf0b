"""A parsed command line, whichever compiler's it is."""

from collections.abc import Iterable
from typing import NamedTuple

OPERAND = ""
CXX_SUFFIXES = (".cpp", ".cc", ".cxx", ".C", ".c++")
GPU_SUFFIXES = (".cu", ".hip")
LAUNCHERS = ("ccache", "sccache")


class Flag(NamedTuple):
    """One flag under its short name, or an operand. `words` spell it as it was given, and `known` is false for a
    word that nvcc does not have."""

    name: str
    value: str | None
    words: tuple[str, ...]
    known: bool = True


def is_stream(path: str) -> bool:
    """Whether a path may mean something else in each process, or can be read only once, as `/dev/stdin`."""
    return path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/")


def words_of(flags: Iterable[Flag]) -> list[str]:
    return [word for flag in flags for word in flag.words]


def has(flags: Iterable[Flag], *names: str) -> bool:
    return any(flag.name in names for flag in flags)


def given(flags: Iterable[Flag], name: str) -> list[str]:
    """The values of the flags of this name, as they are spelled."""
    return [str(flag.value) for flag in flags if flag.name == name]
