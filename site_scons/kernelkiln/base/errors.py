"""The error that users see as a message instead of a traceback."""

import difflib
import errno
from collections.abc import Iterable

MAX_PROBLEMS_SHOWN = 50


class KilnError(Exception):
    """Something the user can put right. The text says what is wrong, where, and what to do."""


class ToolFailed(KilnError):
    """A compiler or linker refused. `log` is what it printed."""

    def __init__(self, headline: str, log: str) -> None:
        super().__init__(f"{headline}\n{log.strip()}")
        self.headline, self.log = headline, log


class Problems:
    """Collects mistakes, so that one run reports all of them."""

    def __init__(self) -> None:
        self.found: dict[str, None] = {}

    def add(self, where: str, what: str) -> None:
        self.found[f"{where}: {what}"] = None

    def raise_any(self) -> None:
        lines = list(self.found)
        if len(lines) == 1:
            raise KilnError(lines[0])
        if lines:
            more = ["..."] if len(lines) > MAX_PROBLEMS_SHOWN else []
            raise KilnError("\n  ".join([f"{len(lines)} problems:", *lines[:MAX_PROBLEMS_SHOWN], *more]))


def closest(word: str, choices: Iterable[str]) -> str | None:
    folded = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower()[:200], folded, n=1, cutoff=0.7)
    return folded[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a sentence about an unknown word: the close match, or else a short list of the choices."""
    names = list(choices)
    if match := closest(word, names):
        return f"; did you mean '{match}'?"
    return f"; the choices are {', '.join(names)}" if 0 < len(names) <= 30 else ""


def explain(error: KilnError | OSError) -> str:
    if isinstance(error, KilnError):
        return str(error)
    place = f"{error.filename}: " if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{place}the disk is full. Free some space, or move build= or cache=, and run again."
    return f"{place}{error.strerror or error}. Check the path and its permissions."
