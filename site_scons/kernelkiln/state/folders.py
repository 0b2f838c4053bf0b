"""Where the engine's own files lie in a build folder."""

import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import PARTIAL_SUFFIX, digest
from kernelkiln.model.items import Item, Unit
from kernelkiln.model.receipt import Stored
from kernelkiln.state.receipts import read_receipts

INTERNAL = "kiln"
OWN_FOLDERS = ("tmp", "src", "state", "logs", "clangd")


def _short(arch: str) -> str:
    return arch if len(arch) <= 100 else f"{arch[:80]}-{digest(arch)[:8]}"


@dataclass(frozen=True)
class Folders:
    """A build folder. The first library in it has the plain names, and each further one a `slot` of its own."""

    build: Path
    slot: str = ""

    @cached_property
    def internal(self) -> Path:
        return self.build / INTERNAL / "slots" / self.slot if self.slot else self.build / INTERNAL

    @property
    def scratch(self) -> Path:
        return self.internal / "tmp"

    @property
    def sources(self) -> Path:
        return self.internal / "src"

    @property
    def state(self) -> Path:
        return self.internal / "state"

    @property
    def journal(self) -> Path:
        return self.build / INTERNAL / "state" / "journal.json"

    @cached_property
    def object_root(self) -> Path:
        return self.internal / "obj" if self.slot else self.build / "obj"

    def objects(self, arch: str) -> Path:
        return self.object_root / _short(arch)

    def receipt_index(self, arch: str) -> Path:
        return self.state / "receipts" / f"{_short(arch)}.json"

    def receipt(self, item: Item) -> Path:
        return self.objects(item.recipe.arch) / f"{Unit((item,)).label}.json"

    def generated_source(self, item: Item) -> Path:
        return self.sources / _short(item.recipe.arch) / f"{Unit((item,)).label}.cu"

    def failure_log(self, unit: Unit) -> Path:
        return self.internal / "logs" / _short(unit.recipe.arch) / f"{unit.label}.log"

    def all_stored(self) -> list[Stored]:
        return [stored for folder in sorted(self.object_root.glob("*")) for stored in read_receipts(folder)]

    @property
    def is_ours(self) -> bool:
        """Whether `kiln/` was made by a build. With `build=.`, it may be the user's."""
        folder = self.build / INTERNAL
        names = set(os.listdir(folder)) if folder.is_dir() else set()
        return not names or (names <= {*OWN_FOLDERS, "slots", "lock"} and ("state" in names or "lock" in names))

    def make(self) -> None:
        if not self.is_ours:
            raise KilnError(
                f"{self.build / INTERNAL} holds files that kernelkiln did not make; choose another folder with build="
            )
        (self.build / INTERNAL / "state").mkdir(parents=True, exist_ok=True)

    def clear_leftovers(self, *also_in: Path) -> None:
        """Remove what a killed build left. The caller holds the folder's lock."""
        if self.scratch.exists():
            shutil.rmtree(self.scratch, ignore_errors=True)
            for folder in (self.object_root, self.internal, *also_in):
                for path in folder.rglob(f".{'[0-9a-f]' * 16}{PARTIAL_SUFFIX}"):
                    path.unlink(missing_ok=True)
