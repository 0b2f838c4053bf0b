"""The way by which compilers reach a run: a preloaded library, and a socket that only the user can open.

Nothing is set in the build's own files, so it works for a folder that was configured earlier and leaves no trace.
"""

import contextlib
import os
import re
import select
import shutil
import socket
import socketserver
import struct
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest, file_digest, replacing
from kernelkiln.base.tools import run_tool, tool_output

SOCKET_VARIABLE = "KERNELKILN_RUN_SOCKET"
SOCKET_NAME = "socket"
# A socket's path has 107 bytes at most, and the loader splits its list of libraries at spaces and colons.
_PLAIN_SHORT_PATH = re.compile(r"[\w/.+-]{1,50}", re.ASCII)
_OUR_LIBRARY = re.compile(r"/kernelkiln-intercept-\w+\.so$")


@dataclass(frozen=True)
class Request:
    """A compiler that waits to be told what to do. `words[0]` is the path that it was started by."""

    pid: int
    cwd: str
    program: str
    words: tuple[str, ...]
    environ: dict[str, str]
    is_abandoned: Callable[[], bool]


@dataclass(frozen=True)
class Reply:
    """The work is done, and the compiler ends with this status and these messages."""

    status: int
    messages: str = ""


def temporary_folder() -> str:
    return tempfile.gettempdir() if _PLAIN_SHORT_PATH.fullmatch(tempfile.gettempdir()) else "/tmp"


def preload_library(tools: Path, private: Path, environ: Mapping[str, str]) -> Path:
    """It is kept among the tools where it can be, since a server that the build starts may outlive the run."""
    source = Path(__file__).with_suffix(".c")
    compiler = next(filter(None, (shutil.which(name, path=environ.get("PATH")) for name in ("gcc", "cc", "g++"))), None)
    if compiler is None:
        raise KilnError("there is no gcc on PATH, and nvcc needs one too; install it")
    name = (
        f"kernelkiln-intercept-{digest(file_digest(source), os.uname().machine, os.confstr('CS_GNU_LIBC_VERSION'))}.so"
    )
    for library in (tools / name, private / name):
        with contextlib.suppress(OSError):
            if not re.search(r"[\s:$]", str(library)):
                if not library.exists():
                    with replacing(library) as partial:
                        tool_output([compiler, "-x", "c", "-O1", "-shared", "-fPIC", source, "-o", partial], environ)
                # The loader complains, and goes on, where a folder is mounted noexec.
                if (
                    "LD_PRELOAD"
                    not in run_tool([compiler, "--version"], {**environ, "LD_PRELOAD": str(library)}).stdout
                ):
                    return library
    raise KilnError(f"no library can be loaded from {tools} or {private}; name another folder with tools=")


def intercepting(environ: Mapping[str, str], library: Path, private: Path) -> dict[str, str]:
    """The variables that send compilers to the run whose socket is in `private`."""
    # A program built with AddressSanitizer otherwise refuses to start behind another preloaded library.
    added = {"LD_PRELOAD": str(library), "ASAN_OPTIONS": "verify_asan_link_order=0"}
    joined = {name: ":".join(filter(None, [environ.get(name), text])) for name, text in added.items()}
    return joined | {SOCKET_VARIABLE: str(private / SOCKET_NAME)}


def without_interception(environ: Mapping[str, str]) -> dict[str, str]:
    libraries = [
        name for name in re.split("[ :]", environ.get("LD_PRELOAD", "")) if name and not _OUR_LIBRARY.search(name)
    ]
    rest = {name: text for name, text in environ.items() if name not in (SOCKET_VARIABLE, "LD_PRELOAD")}
    return rest | {"LD_PRELOAD": ":".join(libraries)} if libraries else rest


class Server(socketserver.ThreadingUnixStreamServer):
    """Gives each request to `serve`, on a thread of its own. A reply of None lets the compiler run unchanged."""

    daemon_threads = True
    request_queue_size = 4096

    def __init__(self, private: Path, serve: Callable[[Request], Reply | None]) -> None:
        self._serve = serve
        super().__init__(str(private / SOCKET_NAME), socketserver.BaseRequestHandler)
        (private / SOCKET_NAME).chmod(0o600)

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        pid, user, _ = struct.unpack("3i", request.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        with contextlib.suppress(ConnectionError), request.makefile("rb") as stream:
            texts = list(map(os.fsdecode, stream.read().split(b"\0")[:-1]))
            if len(texts) < 5 or not texts[3].isdecimal():
                return
            cwd, program, started_as, count, *rest = texts
            environ = dict(variable.split("=", 1) for variable in rest[int(count) :] if "=" in variable)
            words, hang_up = (started_as, *rest[1 : int(count)]), select.poll()
            hang_up.register(request, select.POLLHUP)
            asked = Request(pid, cwd, program, words, without_interception(environ), lambda: bool(hang_up.poll(0)))
            reply = self._serve(asked) if user == os.getuid() else None
            if reply is None:
                request.sendall(b"U")
            else:
                status = reply.status if reply.status >= 0 else 128 - reply.status
                request.sendall(b"D" + bytes([status % 256]) + reply.messages.encode(errors="replace"))
