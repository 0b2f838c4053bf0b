"""Keeping what a compile made: an object and a receipt for each member, here and in the cache."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.base.files import digest, file_digest, replacing
from kernelkiln.compilers.messages import share_of
from kernelkiln.compilers.nvcc.depfile import with_paths
from kernelkiln.engine.includes import Includes
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.assignment import MemberAnswer, member_object
from kernelkiln.model.items import Item, Recipe, Unit
from kernelkiln.model.outcome import Attempt
from kernelkiln.model.plan import Ready
from kernelkiln.model.receipt import FORMAT, Receipt, Stored
from kernelkiln.store.cache import Cache
from kernelkiln.store.inputs import ABSENT, CHANGED_MEANWHILE, ELSEWHERE, HEADERS, LOCATION
from kernelkiln.store.receipts import read_log, write_receipt

_UNWRITABLE = "the cache cannot be written"


class _Inputs(NamedTuple):
    """The files that decided a result, the name of their set, and whether those are all that did."""

    files: dict[str, str]
    identity: str
    are_all: bool


class Keeper:
    """A workspace's. `ready` has the objects that it placed, by their items' orders.

    Those in `restored` came from the cache, and those in `uncached` were kept out of it, for the reason given.
    """

    def __init__(self, workspace: Workspace, includes: Includes, say: Callable[[str], None]) -> None:
        self._workspace, self._includes, self._say = workspace, includes, say
        self._cache_works = True
        self.ready: dict[int, Ready] = {}
        self.restored: set[int] = set()
        self.uncached: dict[int, str] = {}

    def _files(self, paths: Iterable[str]) -> list[str]:
        """Generated code is in its item's key."""
        generated = self._workspace.argument(self._workspace.folders.sources) + "/"
        real = (path for path in paths if "<instance" not in path and not path.startswith("<") and path[-1] != ">")
        return [path for path in real if not path.startswith(generated)]

    def _inputs(
        self, items: Sequence[Item], read: Sequence[str], also_read: Sequence[str], began_ns: int, headers: str
    ) -> _Inputs:
        """Those of items that have all `read` some files. What the others led the compiler to look for counts too."""
        workspace, places = self._workspace, self._workspace.places
        searched, has_hidden_inputs = self._includes.searched(items, {*read, *also_read})
        contents = map(places.portable, {*read, *searched.found, *items[0].recipe.named_files})
        files = workspace.digests.snapshot(
            [*contents, *searched.spelled_out], map(places.portable, searched.present), began_ns
        )
        files |= dict.fromkeys(sorted(map(places.portable, searched.absent)), ABSENT)
        if workspace.stand_in:
            fixed = searched.spelled_out
            files[HEADERS] = with_paths(headers, lambda path: path if path in fixed else places.as_spelled(path))
        return _Inputs(files, workspace.input_sets.put(files), not has_hidden_inputs)

    def keep(self, unit: Unit, attempt: Attempt, scratch: Path, members: Mapping[int, MemberAnswer]) -> None:
        """These `members`, by their positions. Those of a fused unit are kept all at once."""
        workspace, places, recipe = self._workspace, self._workspace.places, unit.recipe
        read, own_read = self._files(attempt.inputs), {at: self._files(each.inputs) for at, each in members.items()}
        if unit.is_fused:
            also_read = [path for paths in own_read.values() for path in paths]
            of_all = self._inputs(unit.members, read, also_read, attempt.began_ns, members[0].headers)
            shared, snapshot = dict.fromkeys(members, of_all), workspace.digests.snapshot
            own = {at: snapshot(map(places.portable, paths), (), attempt.began_ns) for at, paths in own_read.items()}
            names = [(item.name, item.key) for item in unit.members]
            whole = digest(recipe.key, names, of_all.identity, list(own.values()))
        else:
            shared = {
                at: self._inputs([unit.members[at]], [*read, *paths], (), attempt.began_ns, members[at].headers)
                for at, paths in own_read.items()
            }
            own, whole = {at: {} for at in members}, ""
        shared_seconds = attempt.work_seconds - sum(member.work_seconds for member in attempt.members)
        shared_logs = share_of(attempt.shared_log, [item.place for item in unit.members])
        for position, member in members.items():
            item, inputs = unit.members[position], shared[position]
            made = Path(member_object(str(scratch), position))
            own[position] |= self._locations(recipe, member)
            # What was put together from steps has its own messages, and may have been cut from an earlier unit.
            unit_size = len(unit.members) if unit.is_fused and member.has_compiled else member.cut_from
            status = made.stat()
            receipt = Receipt(
                format=FORMAT,
                recipe=recipe.key,
                parts=dict(recipe.parts),
                arch=recipe.arch,
                members={item.name: item.key},
                inputs=inputs.identity,
                own_inputs=own[position],
                unit=(whole or digest(item.name, inputs.identity)) if unit_size > 1 else "",
                unit_size=unit_size,
                sha256=file_digest(made),
                size_bytes=status.st_size,
                seconds=round(member.work_seconds + shared_seconds / len(unit.members), 2),
                peak_bytes=attempt.peak_bytes,
                mtime_ns=status.st_mtime_ns,
            )
            log = shared_logs[position] * member.has_compiled + member.log
            log = places.portable_messages(log) if workspace.stand_in else log
            stored = self._place(item, receipt, log, made)
            if not inputs.are_all:
                self.uncached[item.order] = "it uses the date or the time, or embeds a file"
            elif CHANGED_MEANWHILE in (*inputs.files.values(), *own[position].values()):
                self.uncached[item.order] = "a file changed while it was compiled"
            else:
                self._put_into_cache(item, stored, inputs.files, log)
            self._note(item, workspace.caches.writable)

    def _note(self, item: Item, cache: Cache | None = None) -> None:
        """A build folder's receipts say which recipe each item had, and a run has none."""
        workspace = self._workspace
        workspace.history.note_recipe(item.recipe)
        if workspace.stand_in:
            source, not_cached = workspace.source_of(item), self.uncached.get(item.order, "")
            workspace.history.note_file(source, item.recipe, source, not_cached)
            if cache:
                cache.history.note_file(workspace.name_in_cache(item), item.recipe, source, not_cached)

    def _locations(self, recipe: Recipe, member: MemberAnswer) -> dict[str, str]:
        """A step that was reused may name a fleeting folder of its first build."""
        places = self._workspace.places
        found = {LOCATION: places.location} if recipe.records_folders else {}
        for name in member.named_places:
            is_foreign = member.reused_steps and name in places.fleeting
            found[f"{LOCATION}/{name}"] = ELSEWHERE if is_foreign else places.location_of(name)
        return found

    def _put_into_cache(self, item: Item, stored: Stored, inputs: dict[str, str], log: str) -> None:
        caches = self._workspace.caches
        if caches.writable and not self._cache_works:
            self.uncached[item.order] = _UNWRITABLE
        elif caches.writable:
            try:
                entry = caches.writable.put(stored.receipt, stored.object, inputs, log)
            except OSError as error:
                self._cache_works, self.uncached[item.order] = False, _UNWRITABLE
                self._say(f"going on without writing to the cache: {explain(error)}")
                return
            if caches.remote:
                caches.remote.offer(self._workspace.wish_for(item), caches.writable, entry, is_new=True)

    def _place(self, item: Item, receipt: Receipt, log: str, made: Path) -> Stored:
        """The receipt goes first. It names the new object's time stamp, so it never vouches for the old one."""
        path = self._workspace.folders.receipt(item)
        if self._workspace.stand_in:
            # A run may compile one file twice at once, and an earlier compile that ends later must replace nothing.
            path = path.with_stem(digest(receipt.identity, receipt.sha256))
        stored = Stored(receipt, path)
        if stored.object.exists() and not stored.path.exists() and not stored.log.exists():
            raise KilnError(f"{stored.object} is in the way, and no build made it; move it, or choose another build=")
        write_receipt(stored, log)
        try:
            made.replace(stored.object)
        except OSError:
            with replacing(stored.object) as partial:
                shutil.copy2(made, partial)
        self.ready[item.order] = Ready(item, stored)
        return stored

    def restore(self, ready: Ready) -> bool:
        """Take an object from the cache. False if its entry is gone or damaged."""
        workspace, receipt = self._workspace, ready.stored.receipt
        cache, made = workspace.caches.holding(ready.stored), workspace.folders.scratch / f"{receipt.identity}.o"
        inputs = cache.input_sets.get(receipt.inputs)
        if inputs is None or not cache.take(ready.stored, made):
            return False
        if remote := workspace.caches.remote:
            remote.offer(workspace.wish_for(ready.item), cache, ready.stored, is_new=False)
        self.restored.add(ready.item.order)
        workspace.input_sets.put(inputs)
        receipt = msgspec.structs.replace(receipt, mtime_ns=made.stat().st_mtime_ns)
        self._place(ready.item, receipt, read_log(ready.stored), made)
        self._note(ready.item)
        return True
