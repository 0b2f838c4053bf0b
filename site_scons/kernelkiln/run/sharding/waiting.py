"""A shard's compilers that ask for another shard's file, and what it tells the others of its own."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from kernelkiln.base.files import digest, file_digest
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.reuse import ExistingObjects
from kernelkiln.frontends.commands.command import CompileCommand
from kernelkiln.model.items import Recipe
from kernelkiln.run.processes import is_running
from kernelkiln.run.service.holding import POLL_SECONDS, HeldCompilers, TooLate, watching
from kernelkiln.run.sharding.board import Board
from kernelkiln.run.sharding.division import Division, Owner
from kernelkiln.run.sharding.peers import Advice
from kernelkiln.run.speculation.batches import Batch, items_of, recipe_of
from kernelkiln.run.speculation.speculation import Speculation
from kernelkiln.run.verdict import Tally
from kernelkiln.run.wire import Request
from kernelkiln.run.workspaces import Asked
from kernelkiln.state.caches import cache_of


class _Asker(NamedTuple):
    """What tells whether a compiler's failure may be the build's. `tool` is its Make or Ninja."""

    is_of_a_share: bool
    tool: psutil.Process | None


def _name_of(command: CompileCommand, recipe: Recipe) -> str:
    """It is the same on every runner, even for a feature test in a temporary folder."""
    with contextlib.suppress(OSError):
        return digest(os.path.basename(command.source), file_digest(command.source_path), recipe.key)[:12]
    return ""


class OtherShards:
    """Only the service's loop uses it."""

    def __init__(
        self, engine: Engine, speculation: Speculation, division: Division, held: HeldCompilers, tally: Tally
    ) -> None:
        self._engine, self._speculation, self._division, settings = engine, speculation, division, engine.settings
        self._board = Board(division.number, division.shards, cache_of(settings), settings.writes_to_remote)
        division.on_dividing = self._board.join
        self._untold: dict[Batch, set[int]] = {}
        self._waiting, self._held, self._tally = 0, held, tally
        self._askers: dict[int, _Asker] = {}
        self._failed: set[_Asker] = set()

    def _planner(self, asked: Asked) -> Planner:
        return self._speculation.workspaces.planner(*asked)

    def _newly_compiled(self) -> Iterator[str]:
        for batch in self._speculation.batches:
            untold = self._untold.setdefault(batch, set(range(len(batch.keys))))
            for position in [position for position in untold if batch.build.objects([position])]:
                untold.remove(position)
                yield _name_of(batch.commands[position], batch.items[position].recipe)

    def tell(self) -> None:
        """Call it again and again."""
        self._board.note_done(self._newly_compiled())
        self._board.is_waiting = bool(self._waiting) and self._engine.is_idle

    def note_compiled_in_place(self, asked: Asked) -> None:
        if self._division.owner(*asked):
            self._board.note_done([_name_of(asked.command, recipe_of(asked.command, self._planner(asked)))])

    def _note_asking(self, asked: Asked, pid: int, owner: Owner | None) -> None:
        """A compile whose messages are thrown away is a feature test."""
        with contextlib.suppress(OSError):
            if not os.path.samefile(f"/proc/{pid}/fd/2", os.devnull):
                self._askers[pid] = _Asker(bool(owner and not owner.is_lone), asked.caller.around.tool)

    def note_failure(self, pid: int) -> None:
        self._failed.update([self._askers[pid]] if pid in self._askers else [])

    def _may_have_failed(self) -> bool:
        """Only the command knows whether a failure counts. It then runs to its end, so that it can tell."""
        return any(asker.is_of_a_share or (asker.tool and is_running(asker.tool)) for asker in self._failed)

    async def _is_in_store(self, asked: Asked) -> bool:
        planner = self._planner(asked)
        return bool(
            await asyncio.to_thread(ExistingObjects(planner.workspace).in_cache, items_of([asked.command], planner))
        )

    async def _advice(self, number: int, name: str, is_lone: bool, connection: socket.socket) -> Advice:
        asked_at, deadline = self._board.now, self._engine.settings.deadline
        self._waiting += 1
        try:
            with watching(connection, has_ended := asyncio.Event()):
                while (advice := self._board.advice(number, name, is_lone, asked_at)) is Advice.WAIT:
                    if has_ended.is_set():
                        raise ConnectionResetError
                    if deadline and self._engine.seconds > deadline:
                        raise TooLate
                    await asyncio.sleep(POLL_SECONDS)
        finally:
            self._waiting -= 1
        return advice

    async def wait_for(self, asked: Asked, request: Request) -> None:
        """Returns when this shard may serve it, from the store or by a compile. Raises `TooLate`."""
        owner = self._division.owner(*asked)
        self._note_asking(asked, request.pid, owner)
        if owner is None:
            return
        name = _name_of(asked.command, recipe_of(asked.command, self._planner(asked)))
        if owner.number == self._division.number:
            if owner.is_lone:
                self._board.note_begun(name)
        elif not await self._is_in_store(asked):
            advice = await self._advice(owner.number, name, owner.is_lone, request.connection)
            if not await self._is_in_store(asked) and advice is Advice.STOP:
                self._tally.of_other_shards.append(asked.command.source)
                await self._held.hold_until(request, self._may_have_failed)
                self._tally.of_other_shards.remove(asked.command.source)

    def leave(self) -> None:
        self.tell()
        self._board.leave()
