"""The folders that differ between copies of a build, as they show in a compile's texts."""

import re
from collections.abc import Collection

from kernelkiln.model.assignment import Assignment


def as_latin_1(text: str) -> str:
    return text.encode(errors="surrogateescape").decode("latin-1")


class NamedFolders:
    """An assignment's places. Where one lies within another, the inner one counts. Texts hold bytes as Latin-1."""

    def __init__(self, assignment: Assignment) -> None:
        self._movable, self._fleeting = assignment.movable, assignment.fleeting
        self._folders = {name: as_latin_1(folder) for name, folder in assignment.places.items()}
        self._names = {folder: name for name, folder in self._folders.items()}
        longest_first = sorted(self._names, key=len, reverse=True)
        self._pattern = re.compile(f"(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})(?![\\w-])")

    def named_in(self, text: str) -> set[str]:
        """The placeholders of the movable ones."""
        if not any(self._folders[name] in text for name in self._movable):
            return set()
        return {self._names[folder] for folder in set(self._pattern.findall(text))}.intersection(self._movable)

    def _without(self, text: str, names: Collection[str]) -> str:
        if not any(self._folders[name] in text for name in names):
            return text
        marks = {folder: f"\0{name}\0" for folder, name in self._names.items() if name in names}
        return self._pattern.sub(lambda found: marks.get(found[0], found[0]), text)

    def without_fleeting(self, text: str) -> str:
        """With a mark for each folder of which nobody cares where it lay."""
        return self._without(text, self._fleeting)

    def without_any(self, text: str) -> str:
        return self._without(text, self._folders)

    def respelled(self, text: str) -> str:
        return re.sub(r"\0(@\w+)\0", lambda found: self._folders.get(found[1], found[1]), text)
