"""Keeping what a compile made: an object and a receipt for each member here, and a result in the cache."""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.base.files import digest, replacing, write_atomic
from kernelkiln.cache.action_cache import entries_of, key_of
from kernelkiln.cache.digests import CHANGED_MEANWHILE
from kernelkiln.cache.inputs import Change, Naming
from kernelkiln.cache.snapshot import Snapshot
from kernelkiln.compilers.messages import share_of
from kernelkiln.compilers.nvcc.depfile import with_paths
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.action import Hit, Inputs
from kernelkiln.model.assignment import member_object
from kernelkiln.model.items import Item, Unit
from kernelkiln.model.outcome import Attempt, MemberAnswer
from kernelkiln.model.plan import Ready
from kernelkiln.model.receipt import FORMAT, Receipt, Stored
from kernelkiln.state.history import Last
from kernelkiln.state.receipts import write_receipt

_UNWRITABLE = "the cache cannot be written"
_OF_THE_SYSTEM = ("/usr/", "/lib", "/bin/", "/sbin/", "/etc/", "$")


class Notes(NamedTuple):
    """What the cache knows of an object. The fields are a receipt's, and `headers` are for a depfile."""

    seconds: float
    peak_bytes: int
    size_bytes: int
    headers: str = ""
    unit: str = ""
    unit_size: int = 1
    pieces: int = 1


def _receipt(item: Item, inputs: str, own_inputs: Inputs, content: str, notes: Notes) -> Receipt:
    recipe, figures = item.recipe, {name: value for name, value in notes._asdict().items() if name != "headers"}
    return Receipt(
        format=FORMAT,
        recipe=recipe.key,
        parts=dict(recipe.parts),
        arch=recipe.arch,
        members={item.name: item.key},
        inputs=inputs,
        own_inputs=dict(own_inputs),
        sha256=content,
        **figures,
    )


def receipt_of(item: Item, hit: Hit, own_inputs: Inputs) -> Receipt:
    return _receipt(item, hit.candidate.inputs, own_inputs, hit.result.outputs["object"], Notes(**hit.result.notes))


class Keeper:
    """A workspace's. `ready` has the objects that it placed, by their items' orders.

    Those in `restored` came from the cache, and those in `uncached` were kept out of it, for the reason given.
    """

    def __init__(self, workspace: Workspace, say: Callable[[str], None]) -> None:
        self.workspace, self._say = workspace, say
        self.ready: dict[int, Ready] = {}
        self.restored: set[int] = set()
        self.uncached: dict[int, str] = {}

    def _as_seen_here(self, item: Item, inputs: Inputs) -> Inputs:
        """A cluster's nodes count as having this machine's system, or no object would ever be current here."""
        states = self.workspace.input_states(item.recipe)
        own = (name for name, state in inputs.items() if name.startswith(_OF_THE_SYSTEM) and state != CHANGED_MEANWHILE)
        return {**inputs, **{name: states.state_like(name, inputs[name]) for name in own}}

    def _split(self, item: Item, inputs: Inputs) -> tuple[Inputs, Inputs]:
        """The source, which is in its action, and the other inputs."""
        own = [self.workspace.paths.portable(item.argument)] if item.source else []
        others = {name: state for name, state in inputs.items() if name not in own}
        return {name: inputs.get(name, CHANGED_MEANWHILE) for name in own}, others

    def put_into_cache(self, item: Item, snapshot: Snapshot, data: bytes, log: str, notes: Notes) -> None:
        """Unless the snapshot has a flaw. `log` and the headers are as this build spells them."""
        workspace, cache, paths = self.workspace, self.workspace.cache, self.workspace.paths
        (own_inputs, inputs), flaw = self._split(item, snapshot.inputs), snapshot.flaw
        if cache.store.writable and not (flaw or cache.has_failed):
            namings = filter(None, (Change(name).naming for name in inputs if name.startswith("@")))
            # Only a folder that files were read by, and that nothing spells, can be in a message as a file's place.
            moving = paths.roots_of(snapshot.inputs) - {root for root, how in namings if how is Naming.TEXT}
            messages = paths.portable_messages(log, but_for=paths.roots.keys() - moving)
            portable = notes._replace(headers=with_paths(notes.headers, paths.portable))._asdict()
            try:
                action = workspace.action_of(item, own_inputs)
                cache.note_object(cache.put(action, inputs, {"object": data}, messages, **portable))
            except OSError as error:
                cache.has_failed = True
                self._say(f"going on without writing to the cache: {explain(error)}")
        if flaw or cache.has_failed:
            self.uncached[item.order] = flaw or _UNWRITABLE
        self._note(item, own_inputs, is_new=True)

    def _note(self, item: Item, own_inputs: Inputs, is_new: bool) -> None:
        """A build folder's receipts say which recipe each item had, and a run has none."""
        workspace, recipe, state = self.workspace, item.recipe, "".join(own_inputs.values())
        workspace.state.history.note_recipe(recipe)
        if workspace.stand_in:
            last = Last(recipe.key, workspace.source_of(item), state, self.uncached.get(item.order, ""))
            workspace.state.history.note_file(last.source, recipe, last)
            if is_new:
                # Other projects share the cache's history. A copy of the file has the same name there.
                workspace.cache.history.note_file((os.path.basename(item.source), state), recipe, last)

    def keep(self, unit: Unit, attempt: Attempt, scratch: Path, members: Mapping[int, MemberAnswer]) -> None:
        """These `members`, by their positions. Those of a fused unit are kept all at once."""
        shared_seconds = attempt.work_seconds - sum(member.work_seconds for member in attempt.members)
        shared_logs = share_of(attempt.shared_log, [item.place for item in unit.members])
        made = {position: Path(member_object(str(scratch), position)) for position in members}
        contents = {position: key_of(path.read_bytes()) for position, path in made.items()}
        for position, member in members.items():
            item, inputs = unit.members[position], {**attempt.inputs, **member.inputs}
            if self.workspace.settings.executor == "slurm":
                inputs = dict(self._as_seen_here(item, inputs))
            # What was rebuilt from steps has its own messages, and may have been cut from an earlier unit.
            unit_size = len(unit.members) if unit.is_fused and member.has_compiled else member.cut_from
            log, data = shared_logs[position] * member.has_compiled + member.log, made[position].read_bytes()
            seconds = round(member.work_seconds + shared_seconds / len(unit.members), 2)
            whole = digest(unit.names, list(contents.values())) if unit_size > 1 else ""
            notes = Notes(seconds, attempt.peak_bytes, len(data), member.headers, whole, unit_size, member.pieces)
            self.put_into_cache(item, Snapshot(inputs, member.flaw), data, log, notes)
            own_inputs, shared = self._split(item, inputs)
            receipt = _receipt(
                item, self.workspace.input_sets.put_inputs(shared), own_inputs, contents[position], notes
            )
            self._place(item, receipt, log, member.headers, made[position])

    def _place(self, item: Item, receipt: Receipt, log: str, headers: str, made: Path) -> None:
        """The receipt goes first. It names the new object's time stamp, so it never vouches for the old one."""
        path = self.workspace.folders.receipt(item)
        if self.workspace.stand_in:
            # A run may compile one file twice at once, and an earlier compile that ends later must replace nothing.
            path = path.with_stem(os.urandom(16).hex())
        stored = Stored(msgspec.structs.replace(receipt, mtime_ns=made.stat().st_mtime_ns), path)
        if stored.object.exists() and not stored.path.exists() and not stored.log.exists():
            raise KilnError(
                f"{stored.object} already exists, and kernelkiln did not make it; move it, or choose another build="
            )
        write_receipt(stored, log)
        try:
            made.replace(stored.object)
        except OSError:
            with replacing(stored.object) as partial:
                shutil.copy2(made, partial)
        self.ready[item.order] = Ready(item, stored, headers=headers)

    def restore(self, ready: Ready) -> bool:
        """Take an object from the cache. False if it is gone or damaged."""
        workspace, (item, stored, hit, _) = self.workspace, ready
        outputs = hit and workspace.cache.outputs(hit)
        if not (hit and outputs):
            return False
        workspace.cache.note_object(hit)
        if remote := workspace.cache.remote:
            remote.offer(entries_of(hit), is_new=False)
        write_atomic(made := workspace.folders.scratch / f"{os.urandom(16).hex()}.o", outputs["object"])
        workspace.input_sets.put_inputs(hit.inputs)
        self.restored.add(item.order)
        headers = with_paths(hit.result.notes["headers"], workspace.paths.spelled)
        self._place(item, stored.receipt, workspace.paths.spelled_messages(hit.result.messages), headers, made)
        self._note(item, stored.receipt.own_inputs, is_new=False)
        return True
