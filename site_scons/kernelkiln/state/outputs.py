"""Which files of a build folder a build wrote. No other file is ever overwritten or removed."""

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import msgspec

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import read_state, write_state
from kernelkiln.state.folders import INTERNAL

FORMAT = 1


class Outputs:
    """The list of one build folder: for each file, the project that it was built for."""

    def __init__(self, build: Path) -> None:
        self._build, self._file = build, build / INTERNAL / "state" / "outputs.json"
        self._lock = threading.Lock()
        self._owners: dict[str, str] = {}
        with contextlib.suppress(msgspec.ValidationError):
            self._owners = msgspec.convert(read_state(self._file, FORMAT).get("files", {}), dict[str, str])

    def _name(self, path: Path) -> str:
        return os.path.relpath(path, self._build)

    def __contains__(self, path: Path) -> bool:
        return self._name(path) in self._owners

    def of(self, project: Path) -> list[Path]:
        owner = self._name(project)
        return [Path(os.path.normpath(self._build / name)) for name, of in self._owners.items() if of == owner]

    def adopt(self, paths: Iterable[Path], project: Path) -> None:
        """Count in files that are known to be a build's although the list lacks them."""
        for path in paths:
            self._owners.setdefault(self._name(path), self._name(project))

    def claim(self, paths: Collection[Path], project: Path, is_ours: Callable[[Path], bool] = lambda _: False) -> None:
        """Enter files before they are written, so that a killed build still knows them."""
        with self._lock:
            for path in paths:
                if path not in self and os.path.lexists(path) and not is_ours(path):
                    raise KilnError(
                        f"{path} already exists, and kernelkiln did not make it; move it, or choose another build="
                    )
            self._owners |= dict.fromkeys(map(self._name, paths), self._name(project))
            write_state(self._file, FORMAT, files=self._owners)

    def remove(self, paths: Collection[Path]) -> None:
        with self._lock:
            for path in paths:
                path.unlink(missing_ok=True)
                self._owners.pop(self._name(path), None)
            write_state(self._file, FORMAT, files=self._owners)
        remove_empty_folders(paths, self._build)


def remove_empty_folders(files: Iterable[Path], top: Path) -> None:
    """The folders below `top` that held only these files."""
    folders = {folder for file in files for folder in file.parents if top in folder.parents}
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()
