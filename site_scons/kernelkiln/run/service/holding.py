"""Compilers that get no answer: their files are too late for the deadline, or belong to a shard that is not at work.

Any answer but the object would be false. So they wait until the command is interrupted.
"""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from typing import NoReturn

from kernelkiln.run.wire import Request


@contextlib.contextmanager
def watching(connection: socket.socket, event: asyncio.Event) -> Iterator[None]:
    """Sets the event when the compiler ends. One that waits sends nothing, so a socket that can be read is closed."""
    loop = asyncio.get_running_loop()
    loop.add_reader(connection, event.set)
    try:
        yield
    finally:
        loop.remove_reader(connection)


class HeldCompilers:
    """`pids` has those that wait now. Any thread may read it."""

    def __init__(self) -> None:
        self.pids = frozenset[int]()

    async def hold(self, request: Request) -> NoReturn:
        """Raises `ConnectionResetError` when it has ended."""
        self.pids |= {request.pid}
        try:
            with watching(request.connection, has_ended := asyncio.Event()):
                await has_ended.wait()
        finally:
            self.pids -= {request.pid}
        raise ConnectionResetError
