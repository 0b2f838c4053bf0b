"""Putting a unit's object where the build tool asked for each of its members'.

The first member's file gets the unit's code, and the others get an empty object. Each one's depfile lists all that the
unit read, the graph's files and the other members' objects. So with or without us, they are only ever rebuilt together.
"""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelkiln.base.files import replacing, write_atomic
from kernelkiln.base.tools import tool_output
from kernelkiln.compilers.messages import message_blocks, named_in
from kernelkiln.engine.reuse import Ready
from kernelkiln.engine.workspace import Workspace
from kernelkiln.frontends.commands.command import CompileCommand
from kernelkiln.frontends.commands.lookahead import Upcoming, mtime_ns
from kernelkiln.store.inputs import ABSENT, CHANGED_MEANWHILE, LOCATION

# Under this second name, the tool looks at a file's time without taking it for a target, which would make a cycle.
_SECOND_NAME = "/proc/self/root"


@dataclass(frozen=True)
class GraphCommand:
    """A command, and its place in the tool's graph if that is known."""

    command: CompileCommand
    upcoming: Upcoming | None = None


def _escaped(path: str) -> str:
    return re.sub(r"([ #])", r"\\\1", path).replace("$", "$$")


def depfile_text(command: CompileCommand, paths: Iterable[str]) -> str:
    others = [_escaped(path) for path in dict.fromkeys(paths) if path != command.source]
    rule = " \\\n    ".join([f"{_escaped(command.depfile_target)} : {_escaped(command.source)}", *others]) + "\n"
    return rule + "".join(f"\n{path}:\n" for path in others) if command.phony_targets else rule


def messages_of(log: str, position: int, places: Sequence[str]) -> str:
    """A member's share of its unit's log: what names it, and what names no member, as a header's warning does."""
    if len(places) == 1:
        return log
    blocks = message_blocks(log)
    first = log.find(blocks[0].text) if blocks else len(log)
    own = [f"{block.text}\n" for block in blocks if position in (named_in(block, places) or [position])]
    return (log[: max(first, 0)] if position == 0 else "") + "".join(own)


@dataclass
class Delivery:
    """One unit's objects. `began_ns` is when its compile was planned."""

    workspace: Workspace
    ready: Ready
    members: Sequence[GraphCommand]
    began_ns: int
    _mtime_ns: int | None = field(default=None, init=False)

    @property
    def inputs(self) -> dict[str, str]:
        return dict(self.workspace.input_sets.get(self.ready.stored.receipt.inputs) or {})

    def _read_files(self) -> list[str]:
        names = (name for name, state in self.inputs.items() if name != LOCATION and state != ABSENT)
        return [self.workspace.places.real(name) for name in names]

    def _common_time_ns(self, read: Sequence[str]) -> int:
        """One time for all, so that none is newer than another. A file that was edited meanwhile stays newer."""
        times = [time for time in map(mtime_ns, read) if time]
        edited = [time for time in times if time >= self.began_ns]
        least = [member.upcoming.least_mtime_ns() for member in self.members if member.upcoming]
        return min([max([*times, *least]), *(time - 1 for time in edited)])

    def deliver(self, position: int) -> str:
        """Write one member's object and depfile. Returns its messages."""
        workspace, command, read = self.workspace, self.members[position].command, self._read_files()
        others = [member.command.object_path for member in self.members if member.command is not command]
        if self._mtime_ns is None and (others or CHANGED_MEANWHILE in self.inputs.values()):
            self._mtime_ns = self._common_time_ns(read)
            # If the build stops here, no old object of a member may be left to link beside the unit.
            for path in others:
                Path(path).unlink(missing_ok=True)
        if command.depfile:
            graph = [
                file for member in self.members if others and member.upcoming for file in member.upcoming.graph_files
            ]
            watched = (_SECOND_NAME + path for path in (*graph, *others))
            write_atomic(Path(command.cwd, command.depfile), depfile_text(command, [*read, *watched]))
        with replacing(Path(command.object_path)) as partial:
            if position == 0:
                shutil.copyfile(self.ready.stored.object, partial)
            else:
                tool_output([workspace.host.path, "-x", "c", "-c", os.devnull, "-o", partial], workspace.environ)
            if self._mtime_ns is not None:
                os.utime(partial, ns=(self._mtime_ns, self._mtime_ns))
        return messages_of(self.ready.stored.read_log(), position, [item.place for item in self.ready.unit.members])
