"""The caches that a build's settings name."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernelkiln.model.receipt import Stored
from kernelkiln.settings import Settings
from kernelkiln.store.cache import Cache, open_cache

if TYPE_CHECKING:
    from kernelkiln.store.remote.entries import RemoteCache


@dataclass(frozen=True)
class Caches:
    """Entries are looked for in all `readable` ones, and the `remote` store lands its own in the last of those."""

    readable: tuple[Cache, ...] = ()
    writable: Cache | None = None
    remote: "RemoteCache | None" = None
    # What stands in for a cache that is off or read-only. It goes at the latest when Python ends.
    temporary: tempfile.TemporaryDirectory[str] | None = None

    def holding(self, entry: Stored) -> Cache:
        return next(cache for cache in self.readable if cache.holds(entry))

    def remove_temporary(self) -> None:
        if self.temporary:
            self.temporary.cleanup()


@functools.cache
def _open(folder: Path | None, readonly: bool, address: str | Path | None, writes_to_remote: bool) -> Caches:
    own = open_cache(folder, readonly) if folder else None
    writable = None if readonly else own
    if address is None:
        return Caches((own,) if own else (), writable)
    from kernelkiln.store.remote.entries import RemoteCache

    temporary = None if writable else tempfile.TemporaryDirectory(prefix="kernelkiln-fetched-")
    landing = Cache(Path(temporary.name)) if temporary else writable
    assert landing
    readable = tuple(dict.fromkeys(filter(None, (own, landing))))
    remote = RemoteCache(address, landing, writes_to_remote)
    return Caches(readable, landing, remote, temporary)


def caches_of(settings: Settings) -> Caches:
    """One for a process. With a remote store, it starts threads."""
    return _open(settings.cache, settings.cache_readonly, settings.remote_cache, settings.writes_to_remote)
