"""Results by their actions.

An action's digest names a manifest. That lists the action's newest results, each with the blob of the inputs that were
observed when it was made. A result is used if all of those still hold.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from kernelkiln.cache.digests import DIGITS
from kernelkiln.cache.store import BLOBS, MANIFESTS, RESULTS, Entry, Store
from kernelkiln.model.action import Action, Candidate, Hit, Inputs, Result

MOST_CANDIDATES = 16
MOST_SETS_IN_MEMORY = 128
_CANDIDATE = re.compile(r"^([0-9a-f]+) ([0-9a-f]+)$", re.MULTILINE)


def blobs_of(hit: Hit) -> list[Entry]:
    return [Entry(BLOBS, key) for key in hit.result.outputs.values()]


def entries_of(hit: Hit) -> list[Entry]:
    """All that it consists of. Whatever names an entry comes after it."""
    inputs, result = hit.candidate
    return [*blobs_of(hit), Entry(BLOBS, inputs), Entry(RESULTS, result), Entry(MANIFESTS, hit.action)]


class Query(NamedTuple):
    """An action's digest. `holds` is given a blob's key with its inputs, and `suits` judges a current result."""

    action: str
    holds: Callable[[str, Inputs], bool]
    suits: Callable[[Result], bool] = lambda _: True


class Remote(Protocol):
    """The way to a remote store."""

    def fetch(self, entries: Sequence[Entry]) -> None:
        """Returns when those that it has are in the local store. A manifest is merged with the local one."""

    def offer(self, entries: Sequence[Entry]) -> None:
        """Upload the `entries_of` a hit, in the background."""


def read_manifest(data: bytes | None) -> list[Candidate]:
    return [Candidate(*keys) for keys in _CANDIDATE.findall((data or b"").decode("latin-1"))]


def manifest_of(candidates: Iterable[Candidate]) -> bytes:
    """The newest come first."""
    return "".join(f"{inputs} {result}\n" for inputs, result in [*dict.fromkeys(candidates)][:MOST_CANDIDATES]).encode()


def key_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGITS]


class ActionCache:
    """Any thread may use it. Writing raises `OSError`, and what cannot be read is a miss."""

    def __init__(self, store: Store, remote: Remote | None = None) -> None:
        self.store, self.remote = store, remote
        self._inputs: dict[str, Inputs] = {}
        self._added: set[Entry] = set()

    def _add(self, kind: str, data: bytes) -> str:
        entry = Entry(kind, key_of(data))
        if not (entry in self._added and self.store.has(entry)) and self.store.read(entry) is None:
            self.store.write(entry, data)
        self._added.add(entry)
        return entry.key

    def put_inputs(self, inputs: Inputs) -> str:
        """Many compiles read the same hundreds of files, so each set is a blob."""
        return self._add(BLOBS, json.dumps(inputs, sort_keys=True).encode())

    def inputs(self, key: str) -> Inputs | None:
        inputs = self._inputs.get(key)
        if inputs is None and (data := self.store.read(Entry(BLOBS, key))):
            if len(self._inputs) >= MOST_SETS_IN_MEMORY:
                self._inputs = {}
            inputs = self._inputs[key] = json.loads(data)
        return inputs

    def candidates(self, action: str) -> list[Candidate]:
        return [each for data in self.store.read_all(Entry(MANIFESTS, action)) for each in read_manifest(data)]

    def put(
        self, action: Action, inputs: Inputs, outputs: Mapping[str, bytes], messages: str = "", **notes: Any
    ) -> Hit:
        blobs, key = {name: self._add(BLOBS, data) for name, data in outputs.items()}, action.digest
        result = Result(blobs, messages, notes)
        candidate = Candidate(self.put_inputs(inputs), self._add(RESULTS, json.dumps(result).encode()))
        self.store.write(Entry(MANIFESTS, key), manifest_of([candidate, *self.candidates(key)]))
        hit = Hit(key, candidate, inputs, result)
        if self.remote:
            self.remote.offer(entries_of(hit))
        return hit

    def _current(self, query: Query, tried: slice) -> Iterator[tuple[Candidate, Inputs]]:
        for candidate in self.candidates(query.action)[tried]:
            inputs = self.inputs(candidate.inputs)
            if inputs is not None and query.holds(candidate.inputs, inputs):
                yield candidate, inputs

    def _suitable(self, query: Query) -> Iterator[Hit]:
        for candidate, inputs in self._current(query, slice(None)):
            data = self.store.read(Entry(RESULTS, candidate.result))
            if data and query.suits(result := Result(*json.loads(data))):
                yield Hit(query.action, candidate, inputs, result)

    def local_hits(self, query: Query) -> Iterator[Hit]:
        return (hit for hit in self._suitable(query) if all(map(self.store.has, blobs_of(hit))))

    def fetch(self, queries: Sequence[Query], most_hits: int = 1) -> None:
        """Bring hits from the remote store, for all at once.

        Most often the newest result is the one, so the others' inputs are fetched only for the queries that are left.
        """
        if not (remote := self.remote) or not queries:
            return

        def fetch_missing(entries: Iterable[Entry]) -> None:
            if missing := [entry for entry in dict.fromkeys(entries) if not self.store.has(entry)]:
                remote.fetch(missing)

        remote.fetch([Entry(MANIFESTS, query.action) for query in queries])
        for tried in (slice(1), slice(1, None)):
            fetch_missing(Entry(BLOBS, each.inputs) for q in queries for each in self.candidates(q.action)[tried])
            fetch_missing(Entry(RESULTS, each.result) for q in queries for each, _ in self._current(q, tried))
            fetch_missing(blob for q in queries for hit in [*self._suitable(q)][:most_hits] for blob in blobs_of(hit))
            queries = [query for query in queries if len([*self.local_hits(query)]) < most_hits]

    def find(self, queries: Sequence[Query]) -> list[Hit | None]:
        """A hit for each that has one, here or in the remote store."""
        hits = [next(self.local_hits(query), None) for query in queries]
        if not self.remote:
            return hits
        self.fetch([query for query, hit in zip(queries, hits, strict=True) if not hit])
        return [hit or next(self.local_hits(query), None) for query, hit in zip(queries, hits, strict=True)]

    def outputs(self, hit: Hit) -> dict[str, bytes] | None:
        """None if one is damaged or gone."""
        found = {name: self.store.read(Entry(BLOBS, key)) for name, key in hit.result.outputs.items()}
        return None if None in found.values() else {name: data or b"" for name, data in found.items()}
