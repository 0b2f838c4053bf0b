"""What a compiler's processes were seen to do."""

import os
from collections.abc import Iterable

UNSEEN_FILE = "its depfile names a file that it was not seen to open"


class Seen:
    """The kinds of things that were seen, by their letters in native/observe.c."""

    READ, FOUND, MISSING, LISTED = "R", "F", "M", "D"
    EXECUTED, SCRIPT, LIBRARY = "X", "S", "L"
    VARIABLE = "V"


class Observation:
    """`seen` has each path or variable with its kind. `flaw` says why those are not all that decided the result."""

    def __init__(self, seen: Iterable[tuple[str, str]] = (), flaw: str = "") -> None:
        self.seen, self.flaw = set(seen), flaw
        # Whether gcc has printed something, in the words and colours that its environment asks for.
        self.has_messages = False
        # The files that were left in the compile's own folders.
        self.written: set[str] = set()

    def add(self, other: "Observation") -> None:
        self.seen |= other.seen
        self.written |= other.written
        self.flaw, self.has_messages = self.flaw or other.flaw, self.has_messages or other.has_messages

    def take_from(self, other: "Observation") -> None:
        self.add(other)
        other.seen = set()

    def names(self, *kinds: str) -> list[str]:
        return [name for kind, name in self.seen if kind in kinds]

    def has_side_files(self, words: Iterable[str]) -> bool:
        """Whether a file was left that no word of the commands names, as when a wrapper adds `-gsplit-dwarf`."""
        named = {os.path.basename(word) for word in words}
        return any(os.path.basename(path) not in named for path in self.written)

    def check_against(self, depfile: Iterable[str], cwd: str) -> None:
        """The compiler's own list of what it read shows whether the observer has missed a file."""
        read = self.names(Seen.READ)
        others = [path for path in set(depfile).difference(read) if os.path.isfile(os.path.join(cwd, path))]
        resolved = {os.path.realpath(os.path.join(cwd, path)) for path in read} if others else set()
        for path in others:
            if os.path.realpath(os.path.join(cwd, path)) not in resolved:
                self.seen.add((Seen.READ, path))
                self.flaw = self.flaw or UNSEEN_FILE
