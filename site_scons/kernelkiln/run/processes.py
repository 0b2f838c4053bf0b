"""What the processes around a compiler say about it."""

import contextlib
import functools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from kernelkiln.base.pacing import Pace
from kernelkiln.compilers.arguments import LAUNCHERS
from kernelkiln.executors.process_table import ProcessTable, resident_bytes, status_of
from kernelkiln.frontends.commands.lookahead import ninja_arguments
from kernelkiln.frontends.commands.makefiles import DEFAULT_MAKEFILES, make_arguments

KNOWN_PARENTS = 64
SAMPLE_SECONDS = 1.0
SAMPLE_SHARE = 0.005
# The hook that installers call for a wheel, and setuptools' own command. An editable install has others.
_MAKES_WHEEL = re.compile(r"^(?:build_wheel|bdist_wheel)$|\bbackend\.build_wheel\(")
_INSTALLS = re.compile(r"(?:^|/)setup\.py$|^(?:build_editable|editable_wheel|build_ext|develop)$|\bbackend\.build_")
_LOADS_KERNELS = re.compile(rb"/lib(?:torch_python|tvm_ffi|cuda|jax_common)\.so")
_PIP, _UNPACKED_BY_PIP = re.compile(r"pip[\d.]*|__pip-runner__\.py"), re.compile(r"/pip-(?:install|wheel|req-build)-")
_TRUE = ("1", "true", "yes", "on")
_SHELLS = ("sh", "bash", "dash", "ash", "nvcc")
BUILD_TOOL = re.compile(r"ninja.*|g?make")


@dataclass(frozen=True)
class Ancestry:
    """`tool` is the Ninja or Make that started the compiler, with only shells and launchers between.

    Behind a `launcher`, a command may never come, since that may have its object. `may_compile_more` is false if
    the user asked for single objects, so that nothing else is to be expected. With `is_for_loading`, the compile is one
    that a running program has started, in order to load the result. A `caching_installer` is a pip or uv
    that will keep what is built. `ninjas` have the folder, the program and the file of each Ninja above it.
    `goals` are the targets that the nearest Make was given, and none for all. `scripts` may list the build's sources.
    """

    cwds: list[str]
    tool: psutil.Process | None
    launcher: str
    may_compile_more: bool
    makes_wheel: bool
    is_for_loading: bool
    caching_installer: str = ""
    ninjas: tuple[tuple[str, ...], ...] = ()
    is_under_scons: bool = False
    goals: tuple[str, ...] = ()
    scripts: tuple[str, ...] = ()


def _drives_a_build(process: psutil.Process) -> bool:
    name, arguments = process.name(), process.cmdline()[1:]
    if BUILD_TOOL.fullmatch(name):
        goals = ninja_arguments(arguments)[1] if name.startswith("ninja") else make_arguments(arguments).goals
        return not (goals and goals[-1].endswith(".o"))
    runs_one_line = name in _SHELLS and any(re.fullmatch(r"-[a-z]*c", word) for word in arguments[:2])
    return name not in (*LAUNCHERS, "nvcc") and not runs_one_line


def _goals_and_scripts(drivers: Sequence[psutil.Process]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Of the processes that drive a build, from the nearest to the first Make."""
    goals, scripts = list[str](), list[str]()
    with contextlib.suppress(psutil.Error):
        for process in drivers:
            folder, words = process.cwd(), process.cmdline()[1:]
            if is_make := process.name() in ("make", "gmake"):
                files, goals = make_arguments(words)
                scripts += (os.path.join(folder, name) for name in files or DEFAULT_MAKEFILES)
            else:
                scripts += (os.path.join(folder, name) for name in (*words[:2], "setup.py", "build.rs"))
            if is_make:
                break
    return () if "all" in goals else tuple(goals), tuple(scripts)


def parents_of(pid: int) -> Iterator[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        while parent := process.ppid():
            process = psutil.Process(parent)
            yield process


def _python_words(process: psutil.Process) -> list[str]:
    """Its command, if it is Python."""
    with contextlib.suppress(psutil.Error):
        words = process.cmdline()
        return words if words and "python" in os.path.basename(words[0]) else []
    return []


def _loads_kernels(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(_LOADS_KERNELS.search(Path(f"/proc/{pid}/maps").read_bytes()))
    return False


def _caching_installer(process: psutil.Process, python_words: Sequence[str], cwds: Sequence[str]) -> str:
    """pip keeps only wheels of what it has unpacked or cloned itself. uv keeps all that it installs."""
    with contextlib.suppress(psutil.Error):
        words = process.cmdline()
        is_told_not_to = any(word.startswith("--no-cache") for word in words)
        if (
            process.name() == "uv"
            and words[1:2] != ["build"]
            and any("backend.build_" in word for word in python_words)
        ):
            is_off = is_told_not_to or "-n" in words or process.environ().get("UV_NO_CACHE", "").lower() in _TRUE
            return "" if is_off else "uv"
        if any(_PIP.fullmatch(os.path.basename(word)) for word in _python_words(process)[1:4]):
            heeds_variable = not any(word.startswith(("--cache", "--isolated")) for word in words)
            is_off = is_told_not_to or (heeds_variable and bool(process.environ().get("PIP_NO_CACHE_DIR")))
            return "" if is_off or not any(map(_UNPACKED_BY_PIP.search, cwds)) else "pip"
    return ""


def _as_ninja(process: psutil.Process) -> tuple[str, ...]:
    with contextlib.suppress(psutil.Error):
        if process.name().startswith("ninja"):
            return process.cwd(), process.exe(), "-f", ninja_arguments(process.cmdline()[1:])[0]
    return ()


def ancestry(pid: int, cwd: str, top_pid: int) -> Ancestry:
    """`top_pid` is the front above the command, or the build tool, or this process if it is the build."""
    parent = next(parents_of(pid), None)
    status = parent and status_of(parent.pid)
    return _ancestry_from(parent, status and status.name, cwd, top_pid)


@functools.lru_cache(KNOWN_PARENTS)
def _ancestry_from(parent: psutil.Process | None, _name: object, cwd: str, top_pid: int) -> Ancestry:
    """One process starts many compilers. It has another name if it has become another program."""
    cwds, tool, is_direct, launcher, may_compile_more = [cwd], None, True, "", False
    parents, starter = [parent, *parents_of(parent.pid)] if parent else [], None
    drivers = []
    with contextlib.suppress(psutil.Error):
        # What the command has left in the background is process 1's by now.
        for process in (process for process in parents if process.pid != 1 or top_pid == 1):
            name = process.name()
            cwds.append(process.cwd())
            if is_direct and BUILD_TOOL.fullmatch(name):
                tool = process
            launcher = name if is_direct and name in LAUNCHERS else launcher
            is_direct = is_direct and name in (*_SHELLS, *LAUNCHERS)
            if not (starter or name in (*_SHELLS, *LAUNCHERS) or BUILD_TOOL.fullmatch(name)):
                starter = process
            if process.pid != top_pid or process == tool or top_pid == os.getpid():
                may_compile_more = may_compile_more or _drives_a_build(process)
                drivers.append(process)
            if process.pid == top_pid:
                break
    words = [word for process in parents for word in _python_words(process)]
    makes_wheel = any(map(_MAKES_WHEEL.search, words))
    installs = makes_wheel or any(map(_INSTALLS.search, words))
    is_for_loading = not installs and starter is not None and _loads_kernels(starter.pid)
    installer = next(filter(None, (_caching_installer(each, words, cwds) for each in parents)), "") if installs else ""
    ninjas = tuple(filter(None, map(_as_ninja, parents)))
    is_under_scons = any(os.path.basename(word) in ("scons", "SCons", "scons.py") for word in words)
    return Ancestry(
        cwds,
        tool,
        launcher,
        may_compile_more,
        makes_wheel,
        is_for_loading,
        installer,
        ninjas,
        is_under_scons,
        *_goals_and_scripts(drivers),
    )


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class BuildProcesses:
    """`top_pid` and all below it. Only the pool's thread asks."""

    def __init__(self, top_pid: int) -> None:
        self._top_pid, self._table = top_pid, ProcessTable()
        self._sampling, self._bytes = Pace(SAMPLE_SHARE, SAMPLE_SECONDS), 0

    def resident_bytes(self, without: Collection[int]) -> int:
        if self._sampling.is_due:
            with self._sampling.doing():
                tree = self._table.tree(self._top_pid, without)
                self._bytes = sum(resident_bytes(pid, with_files=False) for pid in tree)
        return self._bytes

    def is_paused(self) -> bool:
        status = status_of(self._top_pid)
        return status is not None and status.state == "T"
