"""The libraries that a workspace's compilers get preloaded. Each is built when a compile first needs it."""

import shutil
import threading
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import file_digest, write_atomic
from kernelkiln.compilers.gcc.host import nvcc_command
from kernelkiln.engine.workspace import Workspace
from kernelkiln.executors import preloading
from kernelkiln.executors.process import LocalExecutor, Worker
from kernelkiln.model.assignment import Assignment, Source, StepOptions, Way, member_object
from kernelkiln.model.outcome import Ending
from kernelkiln.model.plan import Demand

_TRIAL_FILES = {
    "start.cuh": "static int calls;\nnamespace { template <int N> __global__ void fill(int* out) { *out = N; } }\n",
    "a.cu": '#include "start.cuh"\nint a(int* out) { fill<1><<<1, 1>>>(out); return ++calls; }\n',
    "b.cu": '#include "start.cuh"\n__device__ int own;\nint b() { int unused; fill<2><<<1, 1>>>(0); return 2; }\n',
}


class Preloads:
    """Any thread may ask. `say` is told if forking is not to be trusted with this toolkit."""

    def __init__(self, workspace: Workspace, say: Callable[[str], None]) -> None:
        self._workspace, self._say = workspace, say
        self._lock = threading.Lock()

    def _library(self, name: str) -> str:
        return self._workspace.argument(self._workspace.folders.scratch / name)

    @cached_property
    def _always(self) -> dict[str, str]:
        workspace = self._workspace
        library = self._library("prompt_stub.so")
        variables = preloading.prompt_stub_variables(workspace.host.path, library, workspace.root, workspace.environ)
        # cicc allocates with jemalloc, which otherwise pads each of its many large blocks by a page.
        return variables | ({} if "MALLOC_CONF" in workspace.environ else {"MALLOC_CONF": "cache_oblivious:false"})

    @cached_property
    def _huge_pages(self) -> dict[str, str]:
        workspace, environ = self._workspace, {**self._workspace.environ, **self._always}
        return preloading.huge_page_variables(
            workspace.host.path, self._library("huge_pages.so"), workspace.root, environ
        )

    def variables(self, is_for_nvcc: bool, with_huge_pages: bool) -> tuple[dict[str, str], dict[str, str]]:
        """Those of every step, and those that give one huge pages."""
        with self._lock:
            return self._always if is_for_nvcc or with_huge_pages else {}, self._huge_pages if with_huge_pages else {}

    def _trial(self, library: str) -> list[object]:
        """The objects and messages of two small files, whose front ends fork if there is a library."""
        workspace, folder = self._workspace, self._workspace.folders.scratch / "forking-trial"
        scratch = workspace.argument(folder)
        for name, text in _TRIAL_FILES.items():
            write_atomic(folder / name, text)
        sources = [Source(name, f"{scratch}/{name}", module_id="_trial_00000000") for name in ("a.cu", "b.cu")]
        command = nvcc_command(workspace.toolkit.nvcc, workspace.host, workspace.environ)
        assignment = Assignment(
            command=[*command, "-allow-unsupported-compiler"],
            cwd=str(workspace.root),
            scratch=scratch,
            way=Way.FORKED,
            sources=sources,
            steps=StepOptions(fork_library=library),
        )
        try:
            attempt = LocalExecutor(workspace.environ).run(Worker(), assignment, Demand(0, 0), 0)
            if attempt.ending is Ending.COMPILED:
                return [attempt.log, *(Path(member_object(str(folder), n)).read_bytes() for n in (0, 1))]
            if library and attempt.ending in (Ending.ERROR, Ending.CRASHED):
                return []
            raise KilnError(f"its trial ended as '{attempt.ending.value}'")
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @cached_property
    def _fork_library(self) -> str:
        workspace = self._workspace
        library = preloading.fork_library(
            workspace.host.path, self._library("forking.so"), workspace.root, workspace.environ
        )
        question = ("forking", workspace.toolkit.identity, workspace.host.identity, file_digest(preloading.FORK_SOURCE))
        try:
            if not library or workspace.probes.recall(
                question, bool, lambda: (self._trial("") == self._trial(library), [])
            ):
                return library
            why = "its front ends give other results when they fork"
        except KilnError as error:
            why = str(error)
        self._say(f"files are not forked with CUDA {workspace.toolkit.nvcc_version}: {why}")
        return ""

    def fork_library(self) -> str:
        """Empty unless a forked front end of this toolkit has been seen to give what the unforked one gives."""
        with self._lock:
            return self._fork_library
