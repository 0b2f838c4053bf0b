"""Other builds that share the cache and want the same files, as the ranks of a server do."""

import contextlib

from kernelkiln.base.errors import KilnError
from kernelkiln.engine.keeping import Keeper
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.reuse import ExistingObjects
from kernelkiln.model.items import Unit
from kernelkiln.store.cache import Cache
from kernelkiln.store.claims import Claims


class CacheRivals:
    """One build's view of them. Only the runner's thread asks."""

    def __init__(self, planner: Planner, keeper: Keeper, cache: Cache) -> None:
        self._planner, self._keeper, self._claims = planner, keeper, Claims(cache.store / "claims")

    def _keys(self, unit: Unit) -> set[str]:
        return {self._planner.workspace.wish_for(member).digest for member in unit.members}

    def claim(self, unit: Unit) -> bool:
        return self._claims.take(unit, self._keys(unit))

    def is_claimed(self, unit: Unit) -> bool:
        return self._claims.are_held(self._keys(unit))

    def release(self, unit: Unit) -> None:
        self._claims.release(unit)

    def restore(self, unit: Unit, has_waited: bool) -> list[int]:
        existing, restored = ExistingObjects(self._planner.workspace), []
        with contextlib.suppress(KilnError, OSError):
            for ready in existing.new_in_cache(unit.members, self._planner.seen, lists_anew=has_waited):
                if self._keeper.restore(ready):
                    restored.append(unit.members.index(ready.item))
        return restored
