"""Checks that take seconds, before any compile that takes minutes."""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelkiln.base.errors import KilnError, ToolFailed, closest
from kernelkiln.base.quantities import MIB, show_size
from kernelkiln.base.tools import Probes, run_tool
from kernelkiln.codegen.unit import unit_source
from kernelkiln.cuda.host import NVCC_FLAG_VARIABLES, HostCompiler
from kernelkiln.cuda.toolkit import Toolkit, parse_release
from kernelkiln.cuda.version import Version
from kernelkiln.driver.context import check_path_for_nvcc
from kernelkiln.driver.planning import Plan
from kernelkiln.plan.model import Unit

# Measured on CUTLASS: a compile's temporary files and its object, as shares of its peak memory.
SCRATCH_SHARE = 0.03
OBJECT_SHARE = 0.0005
MAX_PREPROCESSED = 64


def check_toolkit(
    nvcc: Sequence[str], flags: Sequence[str], toolkit: Toolkit, host: HostCompiler, environ: Mapping[str, str],
    probes: Probes,
) -> None:  # fmt: skip
    """That nvcc accepts the host compiler, and that its programs are of one release."""
    lenient = [flag for flag in flags if flag.endswith("-allow-unsupported-compiler")][:1]

    def ask() -> tuple[bool, list[str]]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "empty.cu").touch()
            result = run_tool([*nvcc, *lenient, "-ptx", "empty.cu"], {**environ, "TMPDIR": "."}, Path(folder))
            if result.returncode:
                raise ToolFailed(f"{toolkit.nvcc} cannot compile an empty file with {host.banner}", result.stdout)
            ptx = "".join(path.read_text(errors="replace") for path in Path(folder).glob("*.ptx"))
        versions = {"nvcc": toolkit.nvcc_version, "cicc": parse_release(ptx), "ptxas": toolkit.ptxas_version}
        if len({Version(version).release for version in versions.values() if version}) > 1:
            found = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
            raise KilnError(
                f"the toolkit in {toolkit.root} is a mix of versions: {found}. Reinstall it in one version, as with "
                f"pip install 'cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={toolkit.version.release}.*'"
            )
        return True, []

    question = ("toolkit works", toolkit.identity, host.identity, lenient, [*map(environ.get, NVCC_FLAG_VARIABLES)])
    probes.recall(question, bool, ask)


def _check_headers(plan: Plan, unit: Unit) -> None:
    """The preprocessor says whether a suspect is really missing."""
    context, first = plan.context, unit.members[0]
    command = plan.planner.commands[unit.recipe]
    source = first.source
    if not source:
        path = context.layout.scratch / f"headers-{first.order}.cu"
        path.write_text(unit_source(context.project.library, Unit((first,)), ".", os.path.isfile))
        source = context.argument(path)
    # nvcc preprocesses for one target only.
    words = list(command.flags)
    while words.count("-gencode") > 1:
        del words[:2]
    environ = {**context.environ, "TMPDIR": context.argument(context.layout.scratch)}
    result = run_tool([*command.program, *words, "-M", source, "-o", os.devnull], environ, context.root)
    missing = re.search(r"fatal error: (.+): No such file|fatal error: '(.+)' file not found", result.stdout)
    if result.returncode and missing:
        name, family = missing[1] or missing[2], unit.recipe.family
        match = closest(name, os.listdir(context.root / family.folder))
        hint = f"; did you mean '{match}'?" if match and match != name else ""
        raise ToolFailed(f"{family.manifest}: the header {name} is missing{hint}", result.stdout)


def _check_disk(plan: Plan) -> None:
    peaks = [plan.demand(unit).peak_bytes for unit in plan.units]
    needed = 16 * MIB + max(peaks) * SCRATCH_SHARE + sum(peaks) * OBJECT_SHARE
    folder = plan.context.layout.build
    if (free := shutil.disk_usage(folder).free) < needed:
        raise KilnError(
            f"{folder} has {show_size(free)} of disk space, and the build needs about {show_size(needed)}; "
            "free some, or choose another disk with build="
        )


def preflight(plan: Plan) -> None:
    context, planner = plan.context, plan.planner
    _check_disk(plan)
    launcher = context.settings.launcher
    if launcher and not shutil.which(launcher[0], path=context.environ.get("PATH")):
        raise KilnError(f"the launcher '{launcher[0]}' was not found; install it, or drop launcher=")
    if recipes := {unit.recipe for unit in plan.units if unit.recipe.kind.uses_nvcc}:
        check_path_for_nvcc(context.argument(context.layout.scratch))
        flags = [flag for recipe in recipes for flag in recipe.options.flags]
        probes = context.locator.probes
        check_toolkit(planner.commands.nvcc, flags, context.toolkit, context.host, context.environ, probes)
    suspects = {
        (unit.recipe.family.name, unfound): unit
        for unit in plan.units
        if (unfound := planner.includes.of(unit.members[0]).unfound)
    }
    with ThreadPoolExecutor(planner.machine.cores()[0]) as threads:
        list(threads.map(lambda unit: _check_headers(plan, unit), list(suspects.values())[:MAX_PREPROCESSED]))
