"""Checks that take seconds, before any compile that takes minutes."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

from kernelkiln.base.errors import KilnError, ToolFailed
from kernelkiln.base.files import write_atomic
from kernelkiln.base.quantities import MIB, show_size
from kernelkiln.base.tools import run_tool
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.workspace import Workspace, check_path_for_nvcc
from kernelkiln.model.items import Item
from kernelkiln.model.plan import Plan
from kernelkiln.toolkits.health import check_toolkit

# Measured on CUTLASS: a compile's temporary files and its object, as shares of its peak memory.
SCRATCH_SHARE = 0.03
OBJECT_SHARE = 0.0005
MAX_PREPROCESSED = 64


class MissingHeader(ToolFailed):
    """An item includes a header that is nowhere."""

    def __init__(self, item: Item, name: str, log: str) -> None:
        super().__init__(f"{item.place}: the header {name} is missing", log)
        self.item, self.name = item, name


def _check_headers(workspace: Workspace, item: Item) -> None:
    """The preprocessor says whether a suspect is really missing."""
    source = item.source
    if not source:
        path = workspace.folders.scratch / f"headers-{item.order}.cu"
        write_atomic(path, item.recipe.preamble + item.text)
        source = workspace.argument(path)
    # nvcc preprocesses for one target only.
    words = list(item.recipe.command)
    while words.count("-gencode") > 1:
        del words[words.index("-gencode") : words.index("-gencode") + 2]
    environ = {**workspace.environ, "TMPDIR": workspace.argument(workspace.folders.scratch)}
    result = run_tool([*words, "-M", source, "-o", os.devnull], environ, workspace.root)
    missing = re.search(r"fatal error: (.+): No such file|fatal error: '(.+)' file not found", result.stdout)
    if result.returncode and missing:
        raise MissingHeader(item, missing[1] or missing[2], result.stdout)


def _check_disk(workspace: Workspace, plan: Plan) -> None:
    peaks = [demand.peak_bytes for demand in plan.demands.values()]
    needed = 16 * MIB + max(peaks) * SCRATCH_SHARE + sum(peaks) * OBJECT_SHARE
    folder = workspace.folders.build
    if (free := shutil.disk_usage(folder).free) < needed:
        raise KilnError(
            f"{folder} has {show_size(free)} of disk space, and the build needs about {show_size(needed)}; "
            "free some, or choose another disk with build="
        )


def preflight(planner: Planner, plan: Plan) -> None:
    workspace = planner.workspace
    if not plan.units:
        return
    workspace.folders.scratch.mkdir(parents=True, exist_ok=True)
    _check_disk(workspace, plan)
    launcher, environ = workspace.settings.launcher, workspace.environ
    if launcher and not shutil.which(launcher[0], path=environ.get("PATH")):
        raise KilnError(f"the launcher '{launcher[0]}' was not found; install it, or drop launcher=")
    if recipes := {unit.recipe for unit in plan.units if unit.recipe.kind.is_cuda}:
        check_path_for_nvcc(workspace.argument(workspace.folders.scratch))
        flags = [flag for recipe in recipes for flag in recipe.command]
        check_toolkit(flags, workspace.toolkit, workspace.host, environ, workspace.probes)
    firsts = (unit.members[0] for unit in plan.units)
    suspects = {
        (item.recipe.group, unfound): item for item in firsts if (unfound := planner.includes.survey(item).unfound)
    }
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        list(threads.map(lambda item: _check_headers(workspace, item), list(suspects.values())[:MAX_PREPROCESSED]))
