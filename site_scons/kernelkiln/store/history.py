"""How files were last compiled. It decides nothing, and only lets a miss say what has changed since."""

import contextlib
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from kernelkiln.base.files import digest, write_if_changed
from kernelkiln.model.items import Recipe

T = TypeVar("T")


class Described(msgspec.Struct):
    """A recipe's parts, as digests and in words."""

    format: Literal[1]
    parts: dict[str, str]
    spelled_parts: dict[str, list[str]]


class Last(msgspec.Struct):
    """A file's last compile: its recipe's key, its portable path, and why it was kept out of the cache, if it was."""

    format: Literal[1]
    recipe: str
    source: str
    not_cached: str = ""


class History:
    """In a folder that builds may share. What cannot be written or read is not known."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._noted = folder, set[str]()

    def _write(self, name: str, entry: Described | Last) -> None:
        with contextlib.suppress(OSError, UnicodeError):
            write_if_changed(self._folder / f"{name}.json", msgspec.json.encode(entry).decode())

    def _read(self, name: str, kind: type[T]) -> T | None:
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode((self._folder / f"{name}.json").read_bytes(), type=kind)
        return None

    def note_recipe(self, recipe: Recipe) -> None:
        if recipe.key not in self._noted:
            self._noted.add(recipe.key)
            self._write(f"recipe-{recipe.key}", Described(1, dict(recipe.parts), dict(recipe.spelled_parts)))

    def note_file(self, name: object, recipe: Recipe, source: str, not_cached: str = "") -> None:
        self.note_recipe(recipe)
        self._write(f"file-{digest(name)}", Last(1, recipe.key, source, not_cached))

    def recipe(self, key: str) -> Described | None:
        return self._read(f"recipe-{key}", Described) if key.isalnum() else None

    def file(self, name: object) -> Last | None:
        return self._read(f"file-{digest(name)}", Last)
