"""A remote store holds the same entries as a local one, under the same names, and the learned costs.

A manifest is written after all that it names. If two machines write one at once, a result is lost, and that costs only
a compile.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelkiln.base.addresses import without_credentials
from kernelkiln.cache.action_cache import manifest_of, read_manifest
from kernelkiln.cache.encoding import pack, unpack
from kernelkiln.cache.remote.clients import client_for
from kernelkiln.cache.remote.connection import Connection
from kernelkiln.cache.store import MANIFESTS, Entry, Store

_COSTS_KEY, _COSTS_PATH = "learned", "v1/costs/le/learned"


class RemoteStore:
    """What is fetched lands in `local`, and what is uploaded comes from there."""

    def __init__(self, address: str | Path, local: Store, may_write: bool) -> None:
        self._name, self._local = without_credentials(str(address)), local
        self._connection = Connection(functools.partial(client_for, address), may_write)
        self._costs = self._connection.soon(self._get_costs)
        # The entries that have come from it and gone to it.
        self.fetched, self.uploaded = set[Entry](), set[Entry]()

    @property
    def trouble(self) -> str:
        return self._connection.trouble and f"the remote cache {self._name} {self._connection.trouble}"

    def _get(self, entry: Entry) -> bytes | None:
        """None if it is missing or damaged. Whoever compiles it then writes it anew."""
        return entry.decode(self._connection.get(entry.path))

    def _land(self, entry: Entry) -> None:
        encoded = self._connection.get(entry.path)
        if (data := entry.decode(encoded)) is not None:
            if entry.kind == MANIFESTS:
                encoded = entry.encode(manifest_of([*read_manifest(data), *read_manifest(self._local.read(entry))]))
            with contextlib.suppress(OSError):
                self._local.write_encoded(entry, encoded)
                self.fetched.add(entry)

    def fetch(self, entries: Sequence[Entry]) -> None:
        self._connection.each(self._land, entries)

    def _upload(self, entries: Sequence[Entry], is_new: bool) -> None:
        *contents, result, manifest = entries
        is_listed = not is_new and any(each.result == result.key for each in read_manifest(self._get(manifest)))
        if is_listed or result in self.uploaded:
            return
        for entry in (*contents, result):
            if entry not in self.fetched and entry not in self.uploaded:
                if (data := self._local.read(entry)) is None:
                    return
                self._connection.put(entry.path, entry.encode(data))
        own = [each for each in read_manifest(self._local.read(manifest)) if each.result == result.key]
        self._connection.put(manifest.path, manifest.encode(manifest_of([*own, *read_manifest(self._get(manifest))])))
        self.uploaded.update(entries if self._connection.writes else ())

    def offer(self, entries: Sequence[Entry], is_new: bool = True) -> None:
        """What is not new may be there already."""
        if is_new or not self.fetched.issuperset(entries):
            self._connection.later(functools.partial(self._upload, entries, is_new))

    def _get_costs(self) -> bytes:
        return (unpack(_COSTS_KEY, self._connection.get(_COSTS_PATH)) or {}).get("costs", b"")

    def costs(self) -> bytes:
        """As they were when this build began."""
        return self._connection.wait_for(self._costs) or b""

    def update_costs(self, update: Callable[[bytes], bytes]) -> None:
        def upload() -> None:
            self._connection.put(_COSTS_PATH, pack(_COSTS_KEY, {"costs": update(self._get_costs())}))

        self._connection.later(upload)

    def wait_for_uploads(self) -> None:
        self._connection.wait_for_uploads()

    def finish(self) -> None:
        """Returns when all is uploaded, or the store has been given up."""
        self._connection.finish()
