"""The caches that a build's settings name."""

import atexit
import functools
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernelkiln.model.receipt import Stored
from kernelkiln.settings import Settings
from kernelkiln.store.cache import Cache, open_cache

if TYPE_CHECKING:
    from kernelkiln.store.remote.entries import RemoteCache

_temporary: list[Path] = []


@dataclass(frozen=True)
class Caches:
    """Entries are looked for in all `readable` ones, and the `remote` store lands its own in the last of those."""

    readable: tuple[Cache, ...] = ()
    writable: Cache | None = None
    remote: "RemoteCache | None" = None

    def holding(self, entry: Stored) -> Cache:
        return next(cache for cache in self.readable if cache.holds(entry))


def remove_temporary_caches() -> None:
    """Those that stand in for one that is off or read-only."""
    for folder in _temporary:
        shutil.rmtree(folder, ignore_errors=True)


# Handlers run last first, so builds that close at exit have ended their uploads by then.
atexit.register(remove_temporary_caches)


@functools.cache
def _open(folder: Path | None, readonly: bool, address: str | Path | None, writes_to_remote: bool) -> Caches:
    own = open_cache(folder, readonly) if folder else None
    writable = None if readonly else own
    if address is None:
        return Caches((own,) if own else (), writable)
    from kernelkiln.store.remote.entries import RemoteCache

    if writable is None:
        _temporary.append(Path(tempfile.mkdtemp(prefix="kernelkiln-fetched-")))
    landing = writable or Cache(_temporary[-1])
    readable = tuple(dict.fromkeys(filter(None, (own, landing))))
    remote = RemoteCache(address, landing, writes_to_remote)
    return Caches(readable, landing, remote)


def caches_of(settings: Settings) -> Caches:
    """One for a process. With a remote store, it starts threads."""
    return _open(settings.cache, settings.cache_readonly, settings.remote_cache, settings.writes_to_remote)
