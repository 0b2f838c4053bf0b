"""How files were last compiled. It decides nothing, and only lets a miss say what has changed since."""

import contextlib
import json
from typing import TypeVar

import msgspec

from kernelkiln.base.files import digest
from kernelkiln.cache.store import HISTORY, Entry, Store
from kernelkiln.model.items import Recipe

T = TypeVar("T")


class Described(msgspec.Struct):
    """A recipe's parts, as digests and in words."""

    parts: dict[str, str]
    spelled_parts: dict[str, list[str]]


class Last(msgspec.Struct):
    """A file's last compile: its recipe's key, its portable path and state, and why it was not cached."""

    recipe: str
    source: str
    state: str
    not_cached: str


class History:
    """In a store that builds may share. What cannot be written or read is not known."""

    def __init__(self, store: Store) -> None:
        self._store, self._noted = store, set[str]()

    def _write(self, name: object, record: Described | Last) -> None:
        entry, data = Entry(HISTORY, digest(name)), json.dumps(msgspec.to_builtins(record)).encode()
        with contextlib.suppress(OSError):
            if self._store.writable and self._store.read(entry) != data:
                self._store.write(entry, data)

    def _read(self, name: object, kind: type[T]) -> T | None:
        data = self._store.read(Entry(HISTORY, digest(name)))
        return msgspec.convert(json.loads(data), kind) if data else None

    def note_recipe(self, recipe: Recipe) -> None:
        if recipe.key not in self._noted:
            self._noted.add(recipe.key)
            self._write(("recipe", recipe.key), Described(dict(recipe.parts), dict(recipe.spelled_parts)))

    def note_file(self, name: object, recipe: Recipe, last: Last) -> None:
        self.note_recipe(recipe)
        self._write(("file", name), last)

    def recipe(self, key: str) -> Described | None:
        return self._read(("recipe", key), Described)

    def file(self, name: object) -> Last | None:
        return self._read(("file", name), Last)
