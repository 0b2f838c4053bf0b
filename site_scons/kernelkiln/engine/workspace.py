"""Where, and with which compilers, a set of items is built."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.tools import Probes
from kernelkiln.cache.action_cache import ActionCache
from kernelkiln.cache.digests import FileDigests
from kernelkiln.cache.inputs import InputStates
from kernelkiln.cache.paths import PathMap
from kernelkiln.cache.store import Store
from kernelkiln.compilers.gcc.host import HostCompiler
from kernelkiln.model.action import Action, Inputs
from kernelkiln.model.assignment import StandIn
from kernelkiln.model.items import Item, Recipe
from kernelkiln.model.lazy import Laziness
from kernelkiln.model.receipt import Receipt
from kernelkiln.settings import Settings
from kernelkiln.state.caches import Cache, cache_of
from kernelkiln.state.folders import Folders
from kernelkiln.state.history import History
from kernelkiln.toolkits.toolkit import Toolkit


class BuildState:
    """What builds in one folder remember of earlier ones, in order to be quicker and to explain themselves."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.digests = FileDigests(folder / "files.json", settings.tools / "digests")
        self.history = History(Store.at(folder))


@dataclass(frozen=True, eq=False)
class Workspace:
    """The surroundings of some items. Compilers run in `root`, with `environ`.

    With `maps_paths`, `__FILE__` and debug information name no folder of this machine. Under `run`, its compiles
    are a `stand_in` for another tool's, and it has a `shared_state` with the run's other workspaces.
    """

    root: Path
    folders: Folders
    paths: PathMap
    settings: Settings
    environ: Mapping[str, str]
    toolkit: Toolkit
    host: HostCompiler
    probes: Probes
    maps_paths: bool = False
    stand_in: StandIn | None = None
    shared_state: BuildState | None = None

    @cached_property
    def cache(self) -> Cache:
        return cache_of(self.settings)

    @cached_property
    def state(self) -> BuildState:
        return self.shared_state or BuildState(self.folders.state, self.settings)

    @cached_property
    def input_sets(self) -> ActionCache:
        """Those that the receipts name."""
        return ActionCache(Store.at(self.folders.state))

    def inputs_of(self, receipt: Receipt) -> Inputs:
        return {**(self.input_sets.inputs(receipt.inputs) or {}), **receipt.own_inputs}

    def input_states(self, recipe: Recipe) -> InputStates:
        return InputStates(self.paths, self.environ, self.state.digests, recipe.path_use.prefix_maps)

    @property
    def laziness(self) -> Laziness:
        """`fuse=off` asks for plain nvcc's code, and a kernel that is compiled alone may differ from that."""
        return Laziness(self.toolkit.nvcc_version, self.toolkit.ptxas_version, self.settings.most_members == 1)

    @property
    def prefix_maps(self) -> list[str]:
        """The host compiler's flags that keep this machine's folders out of objects."""
        maps = [f"-ffile-prefix-map={folder}={name[1:]}" for name, folder in self.paths.roots.items()]
        return [f"-ffile-prefix-map={self.root}=.", *sorted(maps, key=len)] if self.maps_paths else []

    def source_of(self, item: Item) -> str:
        """Its path within its tree, wherever its compiler runs."""
        return "".join(self.paths.within_outermost_root(item.source))

    def own_inputs(self, item: Item, states: InputStates) -> dict[str, str]:
        """Its source. Generated code is in the item's key."""
        return (
            {self.paths.portable(item.argument): states.contents(self.paths.absolute(item.argument))}
            if item.source
            else {}
        )

    def action_of(self, item: Item, own_inputs: Inputs) -> Action:
        """The whole compile of one item."""
        recipe = item.recipe
        command = [*recipe.portable_flags, recipe.phase, *own_inputs]
        return Action([command], own_inputs, ["object"], platform={**recipe.parts, item.name: item.key})

    def argument(self, path: Path) -> str:
        """A path as a command that runs in the root names it."""
        return str(path).removeprefix(f"{self.root}/")


def toolkit_root(toolkit: Toolkit) -> dict[str, str]:
    """A toolkit that a distribution spreads over /usr must not claim the host compiler's headers."""
    return {} if toolkit.root == "/usr" or not toolkit.nvcc else {"@cuda": toolkit.root}


def check_path_for_nvcc(path: str) -> str:
    if found := re.search(r'["$`,\\\n]', path):
        raise KilnError(f"nvcc hands paths to a shell, and cannot take the {found[0]!r} in {path}; rename or move it")
    return path
