"""`kernelkiln run`, and `kernelkiln launch`, which gives a build the same from the inside."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import psutil
from filelock import FileLock

from kernelkiln.base.errors import KilnError
from kernelkiln.cli.call import Call
from kernelkiln.run import intercept
from kernelkiln.run.guard import Guard
from kernelkiln.run.processes import BUILD_TOOL, is_running

# After Ctrl-C the command has had the signal too, and gets this long to tidy up.
GRACE_SECONDS = 5
START_SECONDS = 30
_LIBRARY_FILE = "library"


def _command(call: Call, usage: str) -> list[str]:
    command = list(call.operands)
    if not command:
        raise KilnError(f"name the command to run: {usage}")
    if not shutil.which(command[0], path=call.environ.get("PATH")):
        raise KilnError(f"'{command[0]}' was not found, or is not a program; the usage is: {usage}")
    return command


def _become(command: list[str], environ: dict[str, str]) -> NoReturn:
    # Python ignores this signal, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvpe(command[0], command, environ)


def _is_served(call: Call) -> bool:
    return os.path.exists(call.environ.get(intercept.SOCKET_VARIABLE, ""))


def run(call: Call) -> int:
    from kernelkiln.run.session import makes_wheel, open_session, run_settings

    command = _command(call, "kernelkiln run [name=value ...] -- COMMAND [ARG ...]")
    settings = run_settings(call.variables, call.environ, call.cwd, call.console)
    if _is_served(call):
        call.console.say("this is inside another run, whose budget and variables count")
        _become(command, dict(call.environ))
    settings = replace(settings, paths=settings.paths or ("any" if makes_wheel(command) else "exact"))
    with contextlib.ExitStack() as last, open_session(settings, call.environ, call.cwd, call.console) as session:
        guard = Guard(command, {**call.environ, **session.variables}, [session.private, session.work])
        last.callback(guard.close)
        session.watch(guard.pid)
        signals: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: signals.append(number))
        status = None
        while not signals and status is None:
            status = guard.wait(0.1)
        if status is not None and not signals:
            return status or int(session.found_differences)
        session.interrupted.set()
        guard.wait(GRACE_SECONDS if signals[0] == signal.SIGINT else 0)
        guard.stop()
        return 128 + signals[0]


def _outermost_tool() -> psutil.Process | None:
    """Make starts one Make for each target, and they must share a budget."""
    found = None
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process().parents():
            if BUILD_TOOL.fullmatch(process.name()):
                found = process
            elif found and process.name() not in ("sh", "bash", "dash"):
                break
    return found


def _server_of(tool: psutil.Process) -> Path:
    """The private folder of the server for this tool, which is started if need be."""
    name = f"kernelkiln-{os.getuid()}-{tool.pid}-{round(tool.create_time()) // 100}"
    private = Path(intercept.temporary_folder(), name)
    private.mkdir(mode=0o700, exist_ok=True)
    status = private.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise KilnError(f"{private} is not private to you; remove it")
    with FileLock(private / "lock"):
        if not (private / _LIBRARY_FILE).exists():
            # Ninja waits until every process has closed the pipes that it gave to a command.
            with (private / "log").open("wb") as log:
                command = [sys.executable, "-m", "kernelkiln", "serve", str(private), str(tool.pid)]
                options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
                server = subprocess.Popen(command, cwd=tool.cwd(), **options)  # type: ignore[call-overload]
            deadline = time.monotonic() + START_SECONDS
            while not (private / _LIBRARY_FILE).exists():
                if server.poll() is not None or time.monotonic() > deadline:
                    raise KilnError(f"its server did not start; `kernelkiln run -- true` in {tool.cwd()} says why")
                time.sleep(0.02)
    return private


def launch(call: Call) -> int:
    command, environ = _command(call, "kernelkiln launch COMPILER [ARG ...]"), dict(call.environ)
    if not _is_served(call) and (tool := _outermost_tool()):
        private = _server_of(tool)
        environ |= intercept.intercepting(environ, Path((private / _LIBRARY_FILE).read_text()), private)
    _become(command, environ)


def serve(call: Call) -> int:
    from kernelkiln.base.files import write_atomic
    from kernelkiln.run.session import open_session, run_settings

    private, tool = Path(call.operands[0]), psutil.Process(int(call.operands[1]))
    settings = run_settings({}, call.environ, call.cwd, call.console)
    with open_session(settings, call.environ, call.cwd, call.console, private) as session:
        session.watch(tool.pid)
        write_atomic(private / _LIBRARY_FILE, str(session.library))
        while is_running(tool):
            time.sleep(0.1)
    return 0
