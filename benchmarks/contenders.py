"""kernelkiln, and CMake with Ninja on the same sources and flags."""

from __future__ import annotations

import os
import shlex
import shutil
from pathlib import Path
from typing import Protocol

from benchmarks.measure import Measurement, measure
from benchmarks.workloads import Workload
from kernelkiln.base.files import write_if_changed
from kernelkiln.base.quantities import GIB
from kernelkiln.base.tools import tool_output
from kernelkiln.library.layout import Layout
from kernelkiln.model.items import Unit
from kernelkiln.plan.pack import chunks
from kernelkiln.release.invoke import scons_command
from kernelkiln.schedule.limits import Machine


class Contender(Protocol):
    """`timed` of the workload's `total` instances are built. `jobs` is the `-j` of the last build."""

    jobs: int
    timed: int
    total: int
    library: Path

    def clean(self, keep_cache: bool) -> None: ...

    def build(self, cap_bytes: int | None = None) -> Measurement: ...

    def warm_cache(self) -> None: ...


class Kiln:
    """`scons -j auto`, with a cache of its own."""

    def __init__(self, workload: Workload) -> None:
        planning, plan = workload.plan()
        self._workload, self._cache = workload, workload.root / "cache"
        self.jobs, self.timed, self.total = Machine().cores()[0], len(plan.wanted), len(plan.wanted)
        layout, first = Layout(workload.root / "build", planning.context.project.library), plan.wanted[0]
        self.library = layout.dispatcher if first.source else layout.arch_library(first.recipe.arch)

    def clean(self, keep_cache: bool) -> None:
        shutil.rmtree(self._workload.root / "build", ignore_errors=True)
        if not keep_cache:
            shutil.rmtree(self._cache, ignore_errors=True)

    def build(self, cap_bytes: int | None = None) -> Measurement:
        variables = {
            **self._workload.variables,
            "cache": str(self._cache),
            **({"memory": str(cap_bytes)} if cap_bytes else {}),
        }
        return measure(scons_command(self._workload.root, variables), self._workload.root, cap_bytes).checked()

    def warm_cache(self) -> None:
        self.build()


def _quoted(word: str) -> str:
    return f"[==[{word}]==]"


class CMake:
    """`batch` instances are joined into one file, as CUTLASS's build does.

    With `rule`, jobs = min(cores / 2, free GiB / 20). Configuring is not timed, unless Ninja itself does it.
    """

    def __init__(self, workload: Workload, batch: int = 0, rule: bool = False, sample: int = 0) -> None:
        self._workload, self._batch, self._rule = workload, batch, rule
        self._folder = workload.root / "cmake"
        self._instances = workload.plan()[1].wanted
        self.total, self.jobs, self._sample = len(self._instances), 0, sample
        self._launcher: list[str] = []
        self.library = self._folder / "build/libpeer.so"
        self._choose(sample)

    def _choose(self, sample: int) -> None:
        """A sample is whole files, spread evenly over the workload."""
        files = [[member.name for member in batch.members] for batch in chunks(self._instances, self._batch or 1)]
        wanted = min(sample or len(files), len(files))
        places = (index * len(files) // wanted + index % (len(files) // wanted) for index in range(wanted))
        self._left_out = set[str]().union(*files).difference(*(files[place] for place in places))
        self.timed = self.total - len(self._left_out)

    def _write(self) -> int:
        """Returns the predicted peak of one compile."""
        (planning, plan), root = self._workload.plan(), self._workload.root
        instances = [instance for instance in plan.wanted if instance.name not in self._left_out]
        _, _, _, *words = instances[0].recipe.command
        flags = [f"-I{root / flag[2:]}" if flag.startswith("-I") else flag for flag in words]
        sources = [str(self._source(batch)) for batch in chunks(instances, self._batch or 1)]
        lines = [
            "cmake_minimum_required(VERSION 3.24)",
            "project(peer LANGUAGES CXX CUDA)",
            f"add_library(peer SHARED {' '.join(map(_quoted, sources))})",
            f"target_compile_options(peer PRIVATE {_quoted('SHELL:' + shlex.join(flags))})",
        ]
        write_if_changed(self._folder / "CMakeLists.txt", "\n".join(lines))
        if not (self._folder / "build").exists():
            toolkit = planning.context.toolkit
            options = [f"-DCMAKE_CUDA_COMPILER={toolkit.bin}/nvcc", "-DCMAKE_CUDA_ARCHITECTURES=OFF"]
            options += [f"-DCMAKE_CUDA_COMPILER_LAUNCHER={';'.join(self._launcher)}"]
            environ = {**os.environ, "LIBRARY_PATH": os.pathsep.join(toolkit.library_dirs)}
            tool_output(["cmake", "-G", "Ninja", "-S", ".", "-B", "build", *options], environ, self._folder)
        return planning.planner.pricing.of(instances[0]).demand(self._batch or 1).peak_bytes

    def _source(self, batch: Unit) -> Path:
        """Generated instances have a preamble, which may stand only once in a file."""
        first, root = batch.members[0], self._workload.root
        if first.source and not self._batch:
            return root / first.source
        path = self._folder / f"{first.name}.cu"
        includes = "".join(f'#include "{root / member.source}"\n' for member in batch.members if member.source)
        write_if_changed(path, includes or batch.recipe.preamble + "".join(member.text for member in batch.members))
        return path

    def clean(self, keep_cache: bool) -> None:
        shutil.rmtree(self._folder / "build", ignore_errors=True)
        if not keep_cache:
            self._launcher = []

    def build(self, cap_bytes: int | None = None) -> Measurement:
        """At the highest `-j` that survives: one more than should fit is tried first, and a kill lowers it."""
        peak_bytes, machine = self._write(), Machine()
        cores, limit_bytes = machine.cores()[0], cap_bytes or machine.memory().spare_bytes
        self.jobs = min(cores, limit_bytes // peak_bytes + 1)
        if self._rule:
            self.jobs = max(min(cores // 2, (cap_bytes or machine.memory().free_bytes) // (20 * GIB)), 1)
        while True:
            result = measure(["ninja", f"-j{self.jobs}"], self._folder / "build", limit_bytes, give_up=True)
            if not result.kills or self.jobs == 1:
                return result.checked()
            print(f"  ninja -j{self.jobs} was killed after {result.seconds:.0f} s", flush=True)
            self.jobs -= 1
            # A sample stays whole waves, or its idle tail would be scaled up too.
            self._choose(self._sample // self.jobs * self.jobs or self._sample)
            self.clean(keep_cache=True)
            self._write()

    def warm_cache(self) -> None:
        self.clean(keep_cache=False)
        self._launcher = ["env", f"CCACHE_DIR={self._folder / 'ccache'}", "ccache"]
        self.build()
