"""Where, and with which compilers, a set of items is built."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.tools import Probes
from kernelkiln.compilers.gcc.host import HostCompiler
from kernelkiln.model.assignment import StandIn
from kernelkiln.model.items import Item
from kernelkiln.settings import Settings
from kernelkiln.store.caches import Caches, caches_of
from kernelkiln.store.folders import Folders
from kernelkiln.store.history import History
from kernelkiln.store.inputs import Digests, KnownFiles, Places
from kernelkiln.store.receipts import InputSets
from kernelkiln.store.wishes import Wish
from kernelkiln.toolkits.toolkit import Toolkit


@dataclass(frozen=True, eq=False)
class Workspace:
    """The surroundings of some items. Compilers run in `root`, with `environ`.

    With `maps_paths`, `__FILE__` and debug information name no folder of this machine. Under `run`, its compiles
    are a `stand_in` for another tool's.
    """

    root: Path
    folders: Folders
    places: Places
    settings: Settings
    environ: Mapping[str, str]
    toolkit: Toolkit
    host: HostCompiler
    probes: Probes
    maps_paths: bool = False
    stand_in: StandIn | None = None
    # Those that it shares with other workspaces. Otherwise it keeps its own in the build folder.
    known_files: KnownFiles | None = None
    shared_history: History | None = None
    # What its driver or wrapper adds to a bare command. It is part of the host compiler's identity.
    host_additions: str = ""

    @cached_property
    def caches(self) -> Caches:
        return caches_of(self.settings)

    @cached_property
    def digests(self) -> Digests:
        return Digests(self.places, self.known_files or KnownFiles(self.folders.state / "files.json"))

    @cached_property
    def input_sets(self) -> InputSets:
        return InputSets(self.folders.state / "inputs")

    @cached_property
    def history(self) -> History:
        return self.shared_history or History(self.folders.state / "history")

    def source_of(self, item: Item) -> str:
        """Its portable path, wherever its compiler runs."""
        return self.places.portable(self.places.absolute(item.source))

    def name_in_cache(self, item: Item) -> object:
        """For the cache's history, which other projects share. A copy of the file has the same name."""
        return os.path.basename(item.source), self.wish_for(item).source

    def wish_for(self, item: Item) -> Wish:
        contents = item.source and self.digests.current(self.places.portable(item.source))[0]
        return Wish(item.recipe.key, item.name, item.key, contents or "")

    def argument(self, path: Path) -> str:
        """A path as a command that runs in the root names it."""
        return str(path).removeprefix(f"{self.root}/")


def toolkit_place(toolkit: Toolkit) -> dict[str, str]:
    """A toolkit that a distribution spreads over /usr must not claim the host compiler's headers."""
    return {} if toolkit.root == "/usr" or not toolkit.nvcc else {"@cuda": toolkit.root}


def check_path_for_nvcc(path: str) -> str:
    if found := re.search(r'["$`,\\\n]', path):
        raise KilnError(f"nvcc hands paths to a shell, and cannot take the {found[0]!r} in {path}; rename or move it")
    return path
