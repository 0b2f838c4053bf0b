"""A worker's view of the cache and of its compile's inputs. Nothing that goes wrong here fails a compile."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kernelkiln.cache.action_cache import ActionCache, Query, Remote
from kernelkiln.cache.digests import FileDigests
from kernelkiln.cache.inputs import InputStates
from kernelkiln.cache.locks import ActionLocks
from kernelkiln.cache.paths import PathMap
from kernelkiln.cache.snapshot import Snapshot, spelled_roots, take_snapshot
from kernelkiln.cache.store import Store
from kernelkiln.model.action import Action, Inputs, Result
from kernelkiln.model.assignment import Assignment
from kernelkiln.model.observation import Observation
from kernelkiln.model.task import TaskContext
from kernelkiln.sharing.reuse.texts import Text

TWIN_POLL_SECONDS = 0.05


class Cached(NamedTuple):
    """A step's result, with its outputs."""

    outputs: Mapping[str, bytes]
    result: Result
    inputs: Inputs


class StepCache:
    """One compile's, which began at `began_ns` by the file system's clock. Any thread may use it."""

    def __init__(self, assignment: Assignment, remote: Remote | None = None) -> None:
        self._assignment, self.began_ns, caching = assignment, 0, assignment.caching
        self.paths = PathMap(assignment.cwd, caching.roots, caching.relocatable)
        self.use, self.is_open = caching.path_use, bool(caching.platform)
        self._digests = FileDigests(shared=Path(caching.digests_folder) if caching.digests_folder else None)
        self._actions = ActionCache(Store(caching.folders, caching.writable_folder), remote)
        # What only spares an edit some work stays on this machine.
        self._here = ActionCache(self._actions.store)
        self._twins = ActionLocks(caching.twin_folder) if caching.twin_folder else None
        self._asked_for: set[str] = set()
        self.states = self.new_states()

    def new_states(self) -> InputStates:
        environ = os.environ if self._assignment.environ is None else self._assignment.environ
        return InputStates(self.paths, environ, self._digests, self.use.prefix_maps)

    def snapshot(self, observed: Observation, spelled: Collection[str], states: InputStates | None = None) -> Snapshot:
        return take_snapshot(states or self.new_states(), observed, self.began_ns, spelled)

    def text(self, text: str, source: str, *observed: Observation) -> Text:
        """A pass's, from a preprocessor that was seen to read those files."""
        spelled = set(self.use.spelled_roots).union(*(spelled_roots(self.states, each) for each in observed))
        return Text(text, source, self.states, self.use, spelled, None)

    def _query(self, action: Action, suits: Callable[[Result], bool] = lambda _: True) -> Query:
        return Query(action.digest, lambda _, inputs: self.states.all_hold(inputs), suits)

    def _fetch(self, queries: Iterable[Query]) -> None:
        new = [query for query in queries if query.action not in self._asked_for] if self._actions.remote else []
        lacking = [query for query in new if not next(self._actions.local_hits(query), None)]
        self._asked_for.update(query.action for query in lacking)
        self._actions.fetch(lacking)

    def prefetch(self, wanted: Iterable[tuple[Action, Callable[[Result], bool]]]) -> None:
        """Ask the remote store for several at once."""
        self._fetch(self._query(*each) for each in wanted)

    def find(self, action: Action, suits: Callable[[Result], bool] = lambda _: True) -> Cached | None:
        self._fetch([self._query(action, suits)])
        return self.find_here(action, suits)

    def find_here(self, action: Action, suits: Callable[[Result], bool] = lambda _: True) -> Cached | None:
        for hit in self._actions.local_hits(self._query(action, suits)):
            if (outputs := self._actions.outputs(hit)) is not None:
                return Cached(outputs, hit.result, hit.inputs)
        return None

    def put(self, action: Action, made: Snapshot, outputs: Mapping[str, bytes], messages: str, **notes: Any) -> None:
        if self._actions.store.writable and not made.flaw:
            with contextlib.suppress(OSError):
                self._actions.put(action, made.inputs, outputs, messages, **notes)

    def put_here(self, action: Action, made: Snapshot, outputs: Mapping[str, bytes], **notes: Any) -> None:
        if self._actions.store.writable and not made.flaw:
            with contextlib.suppress(OSError):
                self._here.put(action, made.inputs, outputs, **notes)

    def lock(self, owner: object, action: Action, context: TaskContext) -> None:
        """Twins are compiles of one file with other macros and the same preprocessed text. The later one waits.

        Only a compile of one file does. It holds no other lock, so no two wait for each other.
        """
        if self._twins and not self._twins.take(owner, [action.digest]) and len(self._assignment.sources) == 1:
            context.pass_on()
            while not self._twins.take(owner, [action.digest]):
                time.sleep(TWIN_POLL_SECONDS)

    def unlock(self, owner: object) -> None:
        if self._twins:
            self._twins.release(owner)
