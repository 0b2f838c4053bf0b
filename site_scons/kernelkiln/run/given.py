"""What this process was given, before Python changed it. A command that takes its place gets the same."""

import errno
import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from kernelkiln.executors.process_table import ignored_signals, status_of

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_PASS_ON_WHAT_THEY_IGNORE = ("sh", "bash", "dash", "ash", "ksh", "zsh", "systemd", "make", "gmake", "ninja", "time")


def hold_closed_streams() -> None:
    """A standard stream that was closed stays closed for the command, and no file of ours takes its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        continue
    os.close(descriptor)
    if sys.stderr is None:
        sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115


def given_environ() -> dict[str, str]:
    """In the C locale, Python adds LC_CTYPE to its own environment."""
    with open("/proc/self/environ", "rb") as stream:
        found = re.search(rb"(?:\A|\0)LC_CTYPE=([^\0]*)", stream.read())
    environ = dict(os.environ)
    if found:
        environ["LC_CTYPE"] = os.fsdecode(found[1])
    else:
        environ.pop("LC_CTYPE", None)
    return environ


def _ignored_by_parent() -> set[int]:
    """Python ignores two signals at its start and keeps no record, but a shell's child has the shell's."""
    parent = status_of(os.getppid())
    return ignored_signals(os.getppid()) if parent and parent.name in _PASS_ON_WHAT_THEY_IGNORE else set()


def become(program: str | Path, words: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
    """Replace this process by a program. As in a shell, a script with no `#!` line is one of sh."""
    ignored = _ignored_by_parent()
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
    try:
        os.execve(program, list(words), environ)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    os.execve("/bin/sh", ["/bin/sh", str(program), *words[1:]], environ)
