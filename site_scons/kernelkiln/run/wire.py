"""What native/intercept.c and the service say to each other.

A message is its size in four bytes, and then texts that each end with a NUL. The service's start with an `Order`.
"""

import asyncio
import enum
import os
import socket
import struct
from typing import NamedTuple

from kernelkiln.base.user import User, peer_of
from kernelkiln.frontends.commands.invocation import Invocation
from kernelkiln.run.intercept import without_interception

_SIZE = struct.Struct("I")


class Order(str, enum.Enum):
    """What a compiler is to do."""

    GO_ON = "U"
    # Write these files and messages, and end. See `Delivery`.
    DELIVER = "D"
    # Go on, and keep the socket open until the end.
    RUN_HERE = "O"
    # Run as a child, with this library preloaded, and send a `Report`. Four more texts are empty, or name the
    # observer, its log, and the files that keep standard error and standard output.
    TRY = "T"
    # End that child.
    STOP = "S"
    # Print this, and end as the child did.
    END = "E"
    # Write this depfile with this rule, and remove this output. Either name may be empty. Print this, and end with
    # that status.
    EXIT = "X"
    # Print this, and start again with that many other arguments.
    START_AS = "A"
    # Start again with that many other arguments, and then that many variables as NAME=TEXT. Then ask again.
    ASK_AS = "R"


class Request(NamedTuple):
    """A compiler that waits on its `connection` to be told what to do."""

    connection: socket.socket
    pid: int
    user: User
    invocation: Invocation
    environ: dict[str, str]


class Delivery(NamedTuple):
    """`stored` is copied to `partial`, which becomes `object`. `depfile` and `time_ns` are empty if there are none."""

    stored: str
    partial: str
    object: str
    depfile: str
    rule: str
    messages: str
    time_ns: str


class Report(NamedTuple):
    """How a try ended. `status` is negative for a signal."""

    status: int
    peak_bytes: int
    was_stopped: bool


def message(order: Order, *texts: str) -> bytes:
    body = b"".join(os.fsencode(text).replace(b"\0", b"") + b"\0" for text in (order.value, *texts))
    return _SIZE.pack(len(body)) + body


def _texts(body: bytes) -> list[str]:
    return list(map(os.fsdecode, body.split(b"\0")[:-1]))


async def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = await asyncio.get_running_loop().sock_recv(connection, size - len(data))
        if not more:
            raise ConnectionResetError
        data += more
    return data


async def receive_request(connection: socket.socket) -> Request:
    pid, user = peer_of(connection)
    (size,) = _SIZE.unpack(await _receive(connection, _SIZE.size))
    cwd, program, count, *rest = _texts(await _receive(connection, size))
    # Of two variables of one name, programs see the first.
    variables = (variable.split("=", 1) for variable in reversed(rest[int(count) :]) if "=" in variable)
    environ = without_interception(dict(variables))
    return Request(connection, pid, user, Invocation(cwd, rest[: int(count)], program), environ)


def receive_report(connection: socket.socket) -> Report | None:
    """A report is small, and comes in one piece. None if the compiler is gone."""
    texts = _texts(connection.recv(4096)[_SIZE.size :])
    return Report(os.waitstatus_to_exitcode(int(texts[0])), int(texts[1]) * 1024, bool(texts[2])) if texts else None
