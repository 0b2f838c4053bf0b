"""`kernelkiln doctor`. It fetches nothing, and one check's failure does not hide the others."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from importlib import metadata

from kernelkiln import __version__
from kernelkiln.base.endpoints import Endpoint
from kernelkiln.base.errors import KilnError
from kernelkiln.base.quantities import count, show_size
from kernelkiln.base.settings_files import user_file
from kernelkiln.cli.call import Call
from kernelkiln.compilers.arguments import LAUNCHERS
from kernelkiln.compilers.gcc.host import HEADER_PATH_VARIABLES, NVCC_FLAG_VARIABLES, HostCompiler, nvcc_command
from kernelkiln.frontends.manifest import models
from kernelkiln.frontends.manifest.expand import expand
from kernelkiln.frontends.manifest.family import Family
from kernelkiln.model.arch import Target, named
from kernelkiln.model.version import Version
from kernelkiln.report.diagnoses import Situation
from kernelkiln.report.failures import describe_error
from kernelkiln.report.plan import table
from kernelkiln.run.rehearsal import rehearse
from kernelkiln.run.variables import files_for_runs, read_run_variables
from kernelkiln.schedule.limits import Machine, process_limit_bytes
from kernelkiln.settings import RUN_VARIABLES, read_settings
from kernelkiln.toolkits import locate, spelling
from kernelkiln.toolkits.choice import choose_toolkit, host_compiler, make_locator, requested_targets, requirements
from kernelkiln.toolkits.fit import Requirements
from kernelkiln.toolkits.gpus import find_driver
from kernelkiln.toolkits.health import check_toolkit
from kernelkiln.toolkits.home import missing_libraries
from kernelkiln.toolkits.smoke import smoke_test
from kernelkiln.toolkits.started import leads_to_a_toolkit
from kernelkiln.toolkits.toolkit import Toolkit
from kernelkiln.toolkits.torch import find_torch


@dataclass(frozen=True)
class Finding:
    """One line of the report."""

    topic: str
    text: str
    ok: bool = True


def _coverage(family: Family, target: Target, toolkit: Toolkit) -> str:
    expansion = expand([family], [target], toolkit.version, toolkit.supported, allow_empty=True)
    built = Counter(instance.variant.arch for instance in expansion.instances)
    parts = [
        count(number, "instance") + ("" if arch == target.name else f" as {arch}") for arch, number in built.items()
    ]
    parts += [f"{len(skip.names)} skipped: {skip.why}" if skip.names else skip.why for skip in expansion.skipped]
    return "; ".join(parts)


class _Doctor:
    def __init__(self, call: Call) -> None:
        self.call, self.environ = call, call.environ
        self.findings: list[Finding] = []
        self.coverage: dict[str, dict[str, str]] = {}
        self.situation: Situation | None = None
        self.table, self.families = models.ProjectTable(), tuple[Family, ...]()
        with self.check("project"):
            if call.root:
                self.table, self.families = call.table, call.project.families
            self.note("project", f"{call.project.library} in {call.root}" if call.root else "none here")
        self.run_files = files_for_runs(self.environ, call.cwd, functools.partial(self.note, "settings"))
        files = () if call.root else self.run_files
        self.settings = read_settings(call.variables, self.environ, self.table, call.cwd, files=files)
        self.locator = make_locator(replace(self.settings, offline=True), self.environ, call.console.say)

    def note(self, topic: str, text: str, ok: bool = True) -> None:
        home = rf"(?<![\w./-]){re.escape(os.path.expanduser('~'))}(?=/|\s|$)"
        self.findings.append(Finding(topic, re.sub(home, "~", text), ok))

    @contextlib.contextmanager
    def check(self, topic: str) -> Iterator[None]:
        try:
            yield
        except (KilnError, OSError) as error:
            self.note(topic, describe_error(error, self.situation), ok=False)

    def variables(self) -> None:
        """Each one's origin. `run` may have other values than `scons`."""
        path = user_file(self.environ).for_all.path
        self.note("settings", f"your own file is {path}" + ("" if os.path.exists(path) else ", which does not exist"))
        for name, (text, origin) in self.settings.given.items():
            self.note("variable", f"{name}={text} (from {origin})")
        for_runs = read_run_variables(self.call.variables, self.environ, self.call.cwd, self.run_files).given
        for name, (text, origin) in for_runs.items():
            if name in RUN_VARIABLES and self.settings.given.get(name) != (text, origin):
                self.note("variable", f"{name}={text} for `run` (from {origin})")

    def machine(self) -> None:
        versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("scons", "nox"))
        self.note("kernelkiln", f"{__version__} with {versions}, Python {platform.python_version()}")
        self.note("system", f"{platform.system()} {platform.machine()}, {' '.join(platform.libc_ver())}")
        machine = Machine()
        memory, (cores, cores_origin) = machine.memory(), machine.cores()
        free = f"{show_size(memory.free_bytes)} free of {show_size(memory.total_bytes)} (from {memory.origin})"
        self.note("memory", f"{free}, of which {show_size(memory.reserve_bytes)} stay in reserve")
        if limit := process_limit_bytes():
            self.note("ulimit", f"{show_size(limit)} for each process")
        self.note("cores", f"{cores} (from {cores_origin})")
        self.note("disk", f"{show_size(shutil.disk_usage(self.call.cwd).free)} free")
        self.variables()
        for name in (
            *locate.VARIABLES,
            "CUTLASS_DIR",
            "CUDA_VISIBLE_DEVICES",
            *NVCC_FLAG_VARIABLES,
            *HEADER_PATH_VARIABLES,
        ):
            if name in self.environ:
                self.note("variable", f"{name}={self.environ[name]}")
        driver = find_driver()
        self.note("driver", f"supports CUDA {driver.cuda}" if driver.cuda else "none")
        if driver.error:
            self.note("driver", driver.error, ok=False)
        self.note("GPUs", ", ".join(f"{number} x {gpu}" for gpu, number in Counter(driver.gpus).items()) or "none")

    def request(self) -> spelling.TargetRequest:
        """With nothing named and no GPU, the matrix's targets stand in."""
        groups = self.table.matrix.targets
        if self.settings.arch is None and not find_driver().gpus:
            return spelling.parse(" ".join(groups), groups) if groups else spelling.TargetRequest(())
        return requested_targets(self.settings, self.table.matrix.targets)[0]

    @property
    def flags(self) -> list[str]:
        return [flag for family in self.families for flag in family.options.flags]

    def toolkit(self, host: HostCompiler | None) -> tuple[Toolkit, Sequence[Target]]:
        """The one that a build would choose."""
        installed = list(self.locator.installed())
        for found in installed:
            self.note("toolkit", f"CUDA {found.toolkit.nvcc_version} in {found.toolkit.root} (from {found.origin})")
        if not installed and not self.settings.cuda:
            raise KilnError("no CUDA toolkit is installed; `scons` and `kernelkiln run cuda=auto` fetch one")
        request = self.request()
        if host:
            needs = requirements(host, request.targets, self.flags, None)
            toolkit = choose_toolkit(self.settings, self.locator, needs, self.flags, host, self.environ).toolkit
        else:
            needs = Requirements(request.targets)
            toolkit = self.locator.choose(self.settings.cuda, self.settings.origin("cuda"), needs).toolkit
        self.note("in use", f"CUDA {toolkit.nvcc_version}, for {' '.join(toolkit.supported)}")
        self.situation = Situation(toolkit.version, toolkit.supported)
        return toolkit, toolkit.resolve(request)[0] or [named(toolkit.supported[0])]

    def compilers(self, toolkit: Toolkit, host: HostCompiler, targets: Sequence[Target]) -> None:
        nvcc, driver = nvcc_command(toolkit.nvcc, host, self.environ), find_driver()
        check_toolkit(self.flags, toolkit, host, self.environ, self.locator.probes)
        if driver.cuda and Version(driver.cuda).major < toolkit.version.major:
            self.note(
                "driver",
                f"it is too old for CUDA {toolkit.version.release}; update it, or add cuda={driver.cuda}",
                False,
            )
        with ThreadPoolExecutor(Machine().cores()[0]) as threads:
            tests = [threads.submit(smoke_test, nvcc, toolkit, target, driver.gpus, self.environ) for target in targets]
        for target, test in zip(targets, tests, strict=True):
            with self.check(str(target)):
                self.note(str(target), test.result())

    def for_runs(self, toolkit: Toolkit, target: Target, host: HostCompiler) -> None:
        """What other tools' builds will meet."""
        if missing := missing_libraries(toolkit):
            fix = f"`kernelkiln run cuda={toolkit.version.release}` finds or fetches them"
            self.note("libraries", f"the toolkit lacks {', '.join(missing)}; {fix}")
        if not leads_to_a_toolkit(self.environ):
            self.note("run", "other builds find no nvcc on PATH, and no CUDA_HOME; give `kernelkiln run` cuda=auto")
        for name in LAUNCHERS:
            if shutil.which(name, path=self.environ.get("PATH")):
                self.note(
                    "run", f"{name} is installed; do not use it under `kernelkiln run`, where it slows builds down"
                )
        nvcc = [*nvcc_command(toolkit.nvcc, host, self.environ), *target.gencode()]
        self.note("run", rehearse(nvcc, self.settings, self.environ))

    def cache(self) -> None:
        folder = self.settings.cache
        there = next((path for path in (folder, *folder.parents) if path.exists()), None) if folder else None
        if there and not self.settings.cache_readonly and not (there.is_dir() and os.access(there, os.W_OK)):
            raise KilnError(f"{there} cannot be written; name another folder with cache=")
        self.note("cache", f"{folder or 'off'}")

    def farm(self, endpoint: Endpoint) -> None:
        from kernelkiln.reapi.failures import Failure
        from kernelkiln.reapi.server import Server

        try:
            capabilities = Server(endpoint).capabilities
        except Failure as failure:
            raise KilnError(f"{endpoint} {failure}") from None
        if not capabilities.execution_capabilities.exec_enabled:
            raise KilnError(f"{endpoint} is only a cache; name it with remote_cache=")
        version = capabilities.high_api_version
        self.note("farm", f"{endpoint} serves version {version.major}.{version.minor} of the Remote Execution API")

    def examine(self) -> None:
        self.machine()
        host, toolkit, targets = None, None, list[Target]()
        with self.check("host compiler"):
            host, self.environ = host_compiler(self.settings, self.environ, self.locator.probes)
            self.note("host compiler", f"{host.banner} at {host.path}")
        with self.check("toolkit"):
            toolkit, targets[:] = self.toolkit(host)
        with self.check("PyTorch"):
            torch = find_torch(self.environ, self.locator.probes)
            built_for = f"for CUDA {torch.cuda}" if torch and torch.cuda else "without CUDA"
            self.note("PyTorch", f"{torch.version}, {built_for}" if torch else "none")
            if torch and toolkit and (conflict := torch.conflict(toolkit.version)):
                self.note("PyTorch", conflict, ok=not any(family.torch for family in self.families))
        if toolkit and host:
            with self.check("toolkit"):
                self.compilers(toolkit, host, targets)
                with self.check("run"):
                    self.for_runs(toolkit, targets[0], host)
        with self.check("cache"):
            self.cache()
        if self.settings.farm:
            with self.check("farm"):
                self.farm(self.settings.farm)
        if toolkit:
            with self.check("project"):
                self.coverage = {f.name: {str(t): _coverage(f, t, toolkit) for t in targets} for f in self.families}


def doctor(call: Call) -> int:
    examiner = _Doctor(call)
    examiner.examine()
    findings, coverage = examiner.findings, examiner.coverage
    text = "\n".join(
        f"{f.topic:14}{'' if f.ok else 'FAILED: '}{f.text}".replace("\n", "\n" + " " * 14) for f in findings
    )
    if coverage:
        header = ("family", *next(iter(coverage.values())))
        text += "\n\n" + table([header, *((family, *cells.values()) for family, cells in coverage.items())])
    failed = sum(not finding.ok for finding in findings)
    text += f"\n\n{count(failed, 'check')} failed" if failed else "\n\nall checks passed"
    call.show({"ok": not failed, "findings": list(map(asdict, findings)), "families": coverage}, text)
    return int(bool(failed))
