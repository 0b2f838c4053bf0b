"""Whether a worker can stand in for a compiler's own process."""

import os
import resource
import stat
import tempfile
from pathlib import Path

from kernelkiln.base.user import real_user
from kernelkiln.compilers.gcc.flags import TERMINAL_VARIABLE
from kernelkiln.frontends.commands.command import CompileCommand
from kernelkiln.frontends.commands.invocation import NotServed
from kernelkiln.model.assignment import StandIn
from kernelkiln.run.wire import Request
from kernelkiln.toolkits.started import which

_LIMITS = ("AS", "DATA", "CPU", "FSIZE", "STACK")
# No step needs more descriptors than this, so a limit above it changes nothing.
_AMPLE_DESCRIPTORS = 64


def _limit(pid: int, name: str) -> float:
    soft = resource.prlimit(pid, getattr(resource, f"RLIMIT_{name}"))[0]
    return float("inf") if soft == resource.RLIM_INFINITY else soft


def _cgroups(pid: int | str) -> bytes:
    file = Path(f"/proc/{pid}/cgroup")
    return file.read_bytes() if file.exists() else b""


def _has_limits_of_its_own(pid: int) -> bool:
    is_tighter = any(_limit(pid, name) < _limit(0, name) for name in _LIMITS)
    return is_tighter or _limit(pid, "NOFILE") < _AMPLE_DESCRIPTORS or _cgroups(pid) != _cgroups("self")


def _sees_what_we_see(pid: int) -> bool:
    names = [name for name in ("root", "ns/mnt") if os.path.exists(f"/proc/self/{name}")]
    return all(os.path.samefile(f"/proc/{pid}/{name}", f"/proc/self/{name}") for name in names)


def stand_in_for(request: Request) -> StandIn:
    """A wider limit is no obstacle: what fails in a worker is left to the compiler's own process."""
    pid = request.pid
    if request.user != real_user() or not request.invocation.cwd or not _sees_what_we_see(pid):
        raise NotServed("it runs as another user, or with other mounts")
    if _has_limits_of_its_own(pid):
        raise NotServed("it has tighter resource limits than the build")
    niceness, cpus = os.getpriority(os.PRIO_PROCESS, pid), os.sched_getaffinity(pid)
    return StandIn(
        None if niceness == os.getpriority(os.PRIO_PROCESS, 0) else niceness,
        () if cpus == os.sched_getaffinity(0) else tuple(sorted(cpus)),
        request.invocation.is_nvcc and TERMINAL_VARIABLE in request.environ,
    )


def name_started_by(request: Request) -> str:
    """nvcc looks for its toolkit beside its first word, which it looks up on PATH if it has no slash."""
    name = which(request.invocation.words[0], request.environ.get("PATH", ""), request.invocation.cwd)
    if name is None or not os.path.samefile(os.path.join(request.invocation.cwd, name), request.invocation.program):
        raise NotServed("it was started under another program's name")
    return name


def _is_writable_folder(path: str) -> bool:
    return os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)


def check_files(command: CompileCommand, request: Request) -> None:
    """Its object must be one that the assembler would make anew. What that does with any other path is up to it."""
    source, output = (os.path.join(command.cwd, path) for path in (command.source, command.output))
    if not os.path.isfile(source):
        raise NotServed("its source is no ordinary file")
    if os.path.lexists(output):
        status = os.lstat(output)
        if not stat.S_ISREG(status.st_mode) or not status.st_size or os.path.samefile(source, output):
            raise NotServed("its output path is a link, an empty file or no ordinary file")
    temporary = request.environ.get("TMPDIR") or tempfile.gettempdir()
    if not all(map(_is_writable_folder, (os.path.dirname(output), os.path.join(command.cwd, temporary)))):
        raise NotServed("it cannot write its object or its temporary files")
