"""What a remote store holds, and how that gets into the cache and out of it.

Everything is a parcel. An item's `index` lists its newest receipts, each of which names its `inputs` and its `objects`
entry. An index is written last. If two machines write one at once, a receipt is lost, and that costs only a compile.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec

from kernelkiln.base.addresses import without_credentials
from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest, write_atomic
from kernelkiln.model.parcel import Parts, is_sound, pack, unpack
from kernelkiln.model.receipt import Receipt, Stored
from kernelkiln.model.shelving import step_path
from kernelkiln.store.cache import Cache
from kernelkiln.store.inputs import Inputs
from kernelkiln.store.learned import Learned
from kernelkiln.store.receipts import inputs_identity, read_log
from kernelkiln.store.remote.clients import client_for
from kernelkiln.store.remote.connection import Connection
from kernelkiln.store.wishes import Wish

LAYOUT = "v1"
MOST_RECEIPTS = 16
MOST_COSTS = 20_000
_COSTS = "learned"


def _path(kind: str, key: str) -> str:
    return f"{LAYOUT}/{kind}/{key[:2]}/{key}"


def _object_key(receipt: Receipt) -> str:
    return digest(receipt.identity, receipt.sha256)


class RemoteCache:
    """What is fetched is put into `landing`, and steps are uploaded from there."""

    def __init__(self, address: str | Path, landing: Cache, may_write: bool) -> None:
        self._name = without_credentials(str(address))
        self._connection = Connection(functools.partial(client_for, address), may_write)
        self.landing = landing
        self._costs = self._connection.soon(self._get_costs)
        self._taught, self._teaching = Learned(), threading.Lock()
        # Sets of inputs, and objects, that the store is known to hold whole.
        self._sound: set[str] = set()
        self.fetched = self.uploaded = 0

    @property
    def trouble(self) -> str:
        return self._connection.trouble and f"the remote cache {self._name} {self._connection.trouble}"

    def _get(self, kind: str, key: str) -> Parts:
        """Empty if it is missing or damaged. Whoever compiles it then writes it anew."""
        return unpack(key, self._connection.get(_path(kind, key))) or {}

    def _put(self, kind: str, key: str, **parts: bytes) -> None:
        self._connection.put(_path(kind, key), pack(key, parts))

    def _get_index(self, wish: Wish) -> list[Receipt]:
        try:
            receipts = msgspec.json.decode(self._get("index", wish.digest).get("receipts", b"[]"), type=list[Receipt])
        except msgspec.DecodeError:
            return []
        return [each for each in receipts if (each.recipe, each.members) == (wish.recipe, {wish.name: wish.key})]

    def _get_inputs(self, identity: str) -> Inputs | None:
        if known := self.landing.input_sets.get(identity):
            return known
        with contextlib.suppress(msgspec.DecodeError):
            inputs = msgspec.json.decode(self._get("inputs", identity).get("files", b""), type=dict[str, str])
            if inputs_identity(inputs) == identity:
                self._sound.add(identity)
                return inputs
        return None

    def _land(self, found: tuple[Receipt, Inputs]) -> bool:
        receipt, inputs = found
        with contextlib.suppress(OSError, KeyError):
            parts = self._get("objects", _object_key(receipt))
            self.landing.put(receipt, parts["object"], inputs, os.fsdecode(parts["log"]))
            self._sound.add(_object_key(receipt))
            return True
        return False

    def fetch(self, wishes: Sequence[Wish], will_do: Callable[[Wish, Receipt, Inputs], bool]) -> bool:
        """Bring an object for each item that has one, and return whether any came.

        Most often it is the newest, so the other receipts' inputs are fetched only later.
        """
        each, fetched_before = self._connection.each, self.fetched
        indexes = {wish: found for wish, found in zip(wishes, each(self._get_index, wishes), strict=True) if found}
        for tried in (slice(1), slice(1, None)):
            identities = list({receipt.inputs for receipts in indexes.values() for receipt in receipts[tried]})
            sets, chosen = dict(zip(identities, each(self._get_inputs, identities), strict=True)), {}
            for wish, receipts in indexes.items():
                offers = ((receipt, inputs) for receipt in receipts[tried] if (inputs := sets[receipt.inputs]))
                if offer := next((offer for offer in offers if will_do(wish, *offer)), None):
                    chosen[wish] = offer
            for wish, has_landed in zip(chosen, each(self._land, chosen.values()), strict=True):
                if has_landed:
                    self.fetched += 1
                    del indexes[wish]
        return self.fetched > fetched_before

    def _upload(self, wish: Wish, cache: Cache, entry: Stored, is_new: bool) -> None:
        receipt, key = entry.receipt, _object_key(entry.receipt)
        if key in self._sound or (not is_new and key in map(_object_key, self._get_index(wish))):
            return
        with contextlib.suppress(OSError):
            if inputs := cache.input_sets.get(receipt.inputs):
                self._put("objects", key, object=entry.object.read_bytes(), log=os.fsencode(read_log(entry)))
                if receipt.inputs not in self._sound:
                    self._put("inputs", receipt.inputs, files=msgspec.json.encode(inputs))
                self._sound.update((key, receipt.inputs))
                others = [other for other in self._get_index(wish) if other.identity != receipt.identity]
                self._put("index", wish.digest, receipts=msgspec.json.encode([receipt, *others][:MOST_RECEIPTS]))
                self.uploaded += self._connection.writes

    def offer(self, wish: Wish, cache: Cache, entry: Stored, is_new: bool) -> None:
        """Upload an entry of the cache, in the background. One that is not new may be in the store already."""
        self._connection.later(functools.partial(self._upload, wish, cache, entry, is_new))

    def _land_step(self, key: str) -> None:
        data = self._connection.get(_path("steps", key))
        with contextlib.suppress(OSError):
            if is_sound(key, data):
                write_atomic(Path(step_path(self.landing.steps, key)), data)

    def fetch_steps(self, keys: Iterable[str]) -> None:
        self._connection.each(self._land_step, keys)

    def _upload_step(self, key: str) -> None:
        with contextlib.suppress(OSError):
            data = Path(step_path(self.landing.steps, key)).read_bytes()
            self._connection.put(_path("steps", key), data)

    def offer_step(self, key: str) -> None:
        self._connection.later(functools.partial(self._upload_step, key))

    def _get_costs(self) -> Learned:
        try:
            return Learned.decode(self._get("costs", _COSTS).get("costs", b""))
        except KilnError:
            return Learned()

    def learned(self) -> Learned:
        """What other machines had measured when this build began."""
        return self._connection.wait_for(self._costs) or Learned()

    def teach(self, new: Learned) -> None:
        """A kill says more of a machine than of a file, so it does not travel."""
        with self._teaching:
            self._taught.update(Learned(new.samples, new.cohorts, new.own_shares))

    def _upload_costs(self, taught: Learned) -> None:
        merged = self._get_costs()
        merged.update(taught)
        self._put("costs", _COSTS, costs=merged.encode(MOST_COSTS))

    def wait_for_uploads(self) -> None:
        self._connection.wait_for_uploads()

    def finish(self) -> None:
        """Returns when all is uploaded, or the store has been given up."""
        taught, self._taught = self._taught, Learned()
        if taught != Learned():
            self._connection.later(functools.partial(self._upload_costs, taught))
        self._connection.finish()
