"""`kernelkiln run`, and `kernelkiln launch`, which gives a build the same from the inside."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import psutil

from kernelkiln.base.collector import lasting_objects
from kernelkiln.base.errors import KilnError, explain
from kernelkiln.base.user import claim_folder, real_user
from kernelkiln.cli.call import Call
from kernelkiln.native import temporary_folder
from kernelkiln.report.console import Console
from kernelkiln.run import intercept
from kernelkiln.run.given import become, given_environ, hold_closed_streams
from kernelkiln.run.processes import BUILD_TOOL, is_running
from kernelkiln.settings import read_settings

START_SECONDS = 30
_LIBRARY_FILE = "library"
# A shell's statuses for a command that it cannot start.
NOT_A_PROGRAM, NOT_FOUND = 126, 127


def _command(call: Call, usage: str) -> list[str]:
    if not call.operands:
        raise KilnError(f"name the command to run: {usage}")
    return list(call.operands)


def _check_found(call: Call, environ: Mapping[str, str], usage: str) -> None:
    name = call.operands[0]
    if not shutil.which(name, path=environ.get("PATH")):
        call.console.error(f"'{name}' was not found, or is not a program; the usage is: {usage}")
        is_there = os.path.exists(name) if "/" in name else shutil.which(name, os.F_OK)
        sys.exit(NOT_A_PROGRAM if is_there else NOT_FOUND)


def _become(command: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
    become(shutil.which(command[0], path=environ.get("PATH")) or command[0], command, environ)


def _say_without_us(call: Call, error: KilnError | OSError) -> None:
    call.console.say(f"the command runs without kernelkiln: {explain(error)}")


def _keep_standard_output() -> int:
    """For our JSON alone. What the command prints there goes to standard error."""
    data = os.dup(1)
    os.dup2(2, 1)
    return data


def run(call: Call) -> NoReturn:
    with lasting_objects():
        from kernelkiln.run.front import run_command
        from kernelkiln.run.own_gpus import narrowing_for
        from kernelkiln.run.session import Session, Start
        from kernelkiln.run.variables import run_settings

    hold_closed_streams()
    usage, environ = "kernelkiln run [name=value ...] -- COMMAND [ARG ...]", given_environ()
    command = _command(call, usage)
    settings = run_settings(call.variables, environ, call.cwd, call.console.say, has_front=True)
    narrowing, toolkit_home = narrowing_for(settings, environ), None
    used = None
    if settings.usage:
        from kernelkiln.frontends.usage import read_used_kernels

        used = read_used_kernels(settings.usage, call.console.say)
    if settings.cuda:
        from kernelkiln.run.own_toolkit import own_toolkit

        gpus = narrowing.gpus if narrowing else ()
        toolkit_home, variables = own_toolkit(settings, command, gpus, environ, call.console.say)
        environ |= variables
    _check_found(call, environ, usage)
    if intercept.is_served(environ):
        call.console.say(
            "this is inside another `kernelkiln run`, so that one's settings apply"
            + ", and it prints no JSON of its own" * call.as_json
        )
        _become(command, environ)
    data = _keep_standard_output() if call.as_json else None

    def go_on_without_us(error: KilnError | OSError) -> NoReturn:
        if settings.shard:
            raise KilnError(f"this shard can compile nothing into the cache: {explain(error)}") from None
        _say_without_us(call, error)
        _become(command, environ)

    try:
        programs = intercept.find_programs(settings.tools, environ)
    except (KilnError, OSError) as error:
        go_on_without_us(error)
    try:
        start = Start(command, narrowing, toolkit_home, data, used)
        session = Session(settings, environ, call.cwd, call.console, programs, os.getpid(), start)
        run_command(session, programs, command, environ, call.console, bool(settings.shard))
    except OSError as error:
        go_on_without_us(error)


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


def _start_server(private: Path, tool: psutil.Process, environ: Mapping[str, str], console: Console) -> None:
    """Its first try is its only one: later compiles do not wait for another."""
    if (private / "log").exists():
        return
    from kernelkiln.run.variables import run_settings

    # The server has nobody to tell what it cannot use.
    run_settings({}, environ, Path(tool.cwd()), console.say)
    # Ninja waits until every process has closed the pipes that it gave to a command.
    with (private / "log").open("wb") as log:
        python = [sys.executable, "-E"] if sys.flags.ignore_environment else [sys.executable]
        command = [*python, "-m", "kernelkiln", "serve", str(private), str(tool.pid)]
        options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
        server = subprocess.Popen(command, cwd=tool.cwd(), **options)  # type: ignore[call-overload]
    deadline = time.monotonic() + START_SECONDS
    while not (private / _LIBRARY_FILE).exists():
        if server.poll() is not None or time.monotonic() > deadline:
            raise KilnError(f"its service did not start; `kernelkiln run -- true` in {tool.cwd()} says why")
        time.sleep(0.02)


def _served_by(tool: psutil.Process, environ: Mapping[str, str], console: Console) -> dict[str, str]:
    """The variables that lead to the service for this tool, which is started if need be."""
    name = f"kernelkiln-{real_user().uid}-{tool.pid}-{round(tool.create_time()) // 100}"
    private = temporary_folder() / name
    library = private / _LIBRARY_FILE
    if not claim_folder(private):
        raise KilnError(f"{private} is not private to you; remove it")
    if not library.exists():
        from filelock import FileLock

        with FileLock(private / "lock", timeout=START_SECONDS):
            _start_server(private, tool, environ, console)
    return intercept.intercepting(environ, Path(library.read_text()), private) if library.exists() else {}


def launch(call: Call) -> NoReturn:
    hold_closed_streams()
    usage, environ = "kernelkiln launch COMPILER [ARG ...]", given_environ()
    command = _command(call, usage)
    _check_found(call, environ, usage)
    if not intercept.is_served(environ) and (tool := _outermost_tool()):
        read_settings({}, environ, None, call.cwd)
        try:
            environ |= _served_by(tool, environ, call.console)
        except (KilnError, OSError) as error:
            _say_without_us(call, error)
    _become(command, environ)


def serve(call: Call) -> int:
    from kernelkiln.base.files import write_atomic
    from kernelkiln.run.own_gpus import narrowing_for
    from kernelkiln.run.session import Session, Start
    from kernelkiln.run.variables import run_settings
    from kernelkiln.run.waking import stay_awake

    private, tool = Path(call.operands[0]), psutil.Process(int(call.operands[1]))
    settings = run_settings({}, call.environ, call.cwd, call.console.say)
    programs = intercept.find_programs(settings.tools, call.environ)
    start = Start(narrowing=narrowing_for(settings, call.environ))
    session = Session(settings, call.environ, call.cwd, call.console, programs, tool.pid, start, private)
    stay_awake()
    intercept.unsaid_file(private).touch()
    write_atomic(private / _LIBRARY_FILE, str(programs.intercept))
    session.serve(is_over=lambda: not is_running(tool))
    return 0
