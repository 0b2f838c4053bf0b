"""Measuring the memory of running compiles."""

import contextlib
import os
import socket
import time
from collections.abc import Mapping, Sequence

import psutil

from kernelkiln.base.tools import run_tool
from kernelkiln.executors.process_table import ProcessTable, status_of

COMPILERS_PROPER = ("cicc", "ptxas")
SERVER_SEARCH_SECONDS = 2
SCCACHE_PORT = 4226


class Meter:
    """Each job is a process and all below it. `compiled_in` has the jobs in which a real compiler was seen."""

    def __init__(self) -> None:
        self._table = ProcessTable()
        self.compiled_in: set[int] = set()

    def processes(self, pid: int, watch_names: bool) -> list[int]:
        tree = self._table.tree(pid)
        if watch_names and any(status.name in COMPILERS_PROPER for status in filter(None, map(status_of, tree))):
            self.compiled_in.add(pid)
        return tree


class CompileServer:
    """sccache compiles in a server outside our process tree. Its memory is ours all the same."""

    def __init__(self, launcher: Sequence[str], environ: Mapping[str, str]) -> None:
        # sccache writes an abstract socket's first byte as an escape.
        path = environ.get("SCCACHE_SERVER_UDS", "").replace("\\x00", "\0")
        self._address = path or ("127.0.0.1", int(environ.get("SCCACHE_SERVER_PORT") or SCCACHE_PORT))
        self._servers: list[psutil.Process] = []
        self._searched = float("-inf")
        with socket.socket(socket.AF_UNIX if path else socket.AF_INET) as probe:
            is_running = probe.connect_ex(self._address) == 0
        if not is_running:
            # Started by a job, the server would be ended with that job.
            run_tool([launcher[0], "--start-server"], environ)

    @staticmethod
    def is_used_by(launcher: Sequence[str]) -> bool:
        return bool(launcher) and os.path.basename(launcher[0]) == "sccache"

    def _is_ours(self, process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error):
            if process.name() == "sccache":
                listening: list[object] = [connection.laddr for connection in process.net_connections("all")]
                shown = self._address.replace("\0", "@") if isinstance(self._address, str) else self._address
                return shown in listening
        return False

    def resident_bytes(self) -> int:
        self._servers = [server for server in self._servers if server.is_running()]
        if not self._servers and time.monotonic() - self._searched > SERVER_SEARCH_SECONDS:
            self._servers, self._searched = list(filter(self._is_ours, psutil.process_iter())), time.monotonic()
        total = 0
        for server in self._servers:
            with contextlib.suppress(psutil.Error):
                for process in [server, *server.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        total += process.memory_info().rss
        return total
