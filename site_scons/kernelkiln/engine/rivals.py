"""Other builds that share the cache and want the same files, as the ranks of a server do."""

import contextlib
import functools

from kernelkiln.base.errors import KilnError
from kernelkiln.cache.locks import ActionLocks
from kernelkiln.engine.keeping import Keeper
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.reuse import ExistingObjects
from kernelkiln.model.items import Item, Unit


class CacheRivals:
    """One build's view of them. Only the runner's thread asks."""

    def __init__(self, planner: Planner, keeper: Keeper, locks: ActionLocks) -> None:
        self._planner, self._keeper, self._locks = planner, keeper, locks
        self._action = functools.cache(self._find_action)

    def _find_action(self, item: Item) -> str:
        return ExistingObjects(self._planner.workspace).query(item).action

    def lock(self, unit: Unit) -> bool:
        return self._locks.take(unit, set(map(self._action, unit.members)))

    def is_locked(self, unit: Unit) -> bool:
        return self._locks.are_held(map(self._action, unit.members))

    def unlock(self, unit: Unit) -> None:
        self._locks.release(unit)

    def restore(self, unit: Unit) -> list[int]:
        existing, restored = ExistingObjects(self._planner.workspace, outdated=self._planner.outdated), []
        with contextlib.suppress(KilnError, OSError):
            for ready in existing.in_cache(unit.members, only_local=True):
                if self._keeper.restore(ready):
                    restored.append(unit.members.index(ready.item))
        return restored
