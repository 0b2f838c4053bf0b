"""Compilers that get no answer: their files are too late for the deadline, or belong to a shard that is not at work.

Any answer but the object would be false. So they wait until the command is interrupted.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from kernelkiln.base.conditions import never
from kernelkiln.run.wire import Request

POLL_SECONDS = 0.2


@contextlib.contextmanager
def watching(connection: socket.socket, event: asyncio.Event) -> Iterator[None]:
    """Sets the event when the compiler ends. One that waits sends nothing, so a socket that can be read is closed."""
    loop = asyncio.get_running_loop()
    loop.add_reader(connection, event.set)
    try:
        yield
    finally:
        loop.remove_reader(connection)


class TooLate(Exception):
    """The deadline has come."""


class HeldCompilers:
    """`pids` has those that wait now, and any thread may read it. `last_came_at` is by the monotonic clock."""

    def __init__(self) -> None:
        self.pids, self.last_came_at = frozenset[int](), 0.0
        self._may_go_on: dict[int, Callable[[], bool]] = {}

    @property
    def are_stuck(self) -> bool:
        return not all(may_go_on() for may_go_on in self._may_go_on.values())

    async def hold_until(self, request: Request, may_go_on: Callable[[], bool]) -> None:
        """Raises `ConnectionResetError` if the compiler ends first."""
        self._may_go_on[request.pid], self.last_came_at = may_go_on, time.monotonic()
        self.pids |= {request.pid}
        try:
            with watching(request.connection, has_ended := asyncio.Event()):
                while not may_go_on():
                    if has_ended.is_set():
                        raise ConnectionResetError
                    await asyncio.sleep(POLL_SECONDS)
        finally:
            self.pids -= {request.pid}
            self._may_go_on.pop(request.pid, None)

    async def hold(self, request: Request) -> NoReturn:
        await self.hold_until(request, never)
        raise ConnectionResetError
