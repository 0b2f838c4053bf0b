"""The targets that Make and Ninja are making while a compiler runs.

The tool goes by those, and they need not be the compiler's outputs: a recipe may go on to link, copy or touch a stamp.
"""

import contextlib
import functools
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import psutil

from kernelkiln.frontends.commands import ninja
from kernelkiln.frontends.commands.lookahead import graph_in, ninja_arguments, simple_command
from kernelkiln.run.intercept import TARGET_VARIABLE
from kernelkiln.run.processes import BUILD_TOOL, parents_of

KNOWN_NINJAS = 16
_LAST_COMMAND = re.compile(r".*(?:&&|\|\||;)(?:\s*\w+=\S*)*|(?:\s*\w+=\S*)*", re.DOTALL)


def naming_targets(environ: Mapping[str, str]) -> dict[str, str]:
    """Make expands and exports a variable of its command line for each recipe, and hands it on to further Makes."""
    return {"MAKEFLAGS": f"{environ.get('MAKEFLAGS', '')} {TARGET_VARIABLE}=$$@".lstrip()}


def _as_started(words: Sequence[str]) -> tuple[str, ...]:
    return (os.path.basename(words[0]), *words[1:]) if words else ()


@functools.lru_cache(KNOWN_NINJAS)
def _outputs_by_command(tool: psutil.Process) -> Mapping[tuple[str, ...], list[str]]:
    """Ninja starts `sh -c LINE`, and that shell may have become the last command of its line."""
    found: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for edge in graph_in(tool.cwd(), ninja_arguments(tool.cmdline()[1:])[0]).edges:
        if line := edge.variable("command"):
            found["sh", "-c", line] += edge.outputs
            with contextlib.suppress(ValueError):
                found[_as_started(shlex.split(_LAST_COMMAND.sub("", line, count=1)))] += edge.outputs
    return dict(found)


def _targets_of(tool: psutil.Process, step: psutil.Process, compiler_pid: int) -> list[str]:
    if not tool.name().startswith("ninja"):
        return list(filter(None, [step.environ().get(TARGET_VARIABLE)]))
    words = step.cmdline()
    is_only_the_compile = psutil.Process(compiler_pid).ppid() == step.pid and simple_command(words[-1], "")
    if step.pid == compiler_pid or is_only_the_compile:
        return []
    # A script has its interpreter before it.
    return [path for start in range(3) for path in _outputs_by_command(tool).get(_as_started(words[start:]), ())]


def _steps_above(pid: int, top_pid: int) -> Iterator[tuple[psutil.Process, psutil.Process]]:
    for step, parent in pairwise([psutil.Process(pid), *parents_of(pid)]):
        if step.pid == top_pid:
            return
        if BUILD_TOOL.fullmatch(parent.name()):
            yield parent, step


def cargos_target(environ: Mapping[str, str]) -> list[str]:
    """Cargo runs a build script again when a file that it watches is newer than the script's saved output."""
    is_build_script = "CARGO" in environ and os.path.isabs(environ.get("OUT_DIR", ""))
    return [os.path.join(os.path.dirname(environ["OUT_DIR"]), "output")] if is_build_script else []


def targets_above(pid: int, top_pid: int) -> list[str]:
    """Those of each tool from the compiler up to `top_pid`. A phony one is among them, and is no file."""
    found: list[str] = []
    with contextlib.suppress(psutil.Error):
        for tool, step in _steps_above(pid, top_pid):
            with contextlib.suppress(OSError, ValueError, RecursionError, ninja.NotUnderstood):
                found += (os.path.normpath(os.path.join(tool.cwd(), name)) for name in _targets_of(tool, step, pid))
    return found
