"""What compilers get under `lazy=`, and what the user is told of it."""

import asyncio
import contextlib
import functools
import itertools
import os
import shutil
import struct
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelkiln import native
from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import write_atomic
from kernelkiln.base.quantities import count, some
from kernelkiln.compilers.arguments import has
from kernelkiln.compilers.gcc.objects import UnknownObject
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.lazy_kernels import KernelCompiler, Wanted
from kernelkiln.engine.planner import Planner
from kernelkiln.frontends.commands.invocation import NotServed, is_ordinary_file
from kernelkiln.frontends.usage import UsedKernels
from kernelkiln.model.plan import Ready
from kernelkiln.run.backdated_files import BackdatedFiles
from kernelkiln.run.lazy import links
from kernelkiln.run.other_caches import why_not_lazy
from kernelkiln.run.processes import Ancestry, ancestry
from kernelkiln.run.service.endings import Endings
from kernelkiln.run.wire import Order, Request, message
from kernelkiln.sharing.lazy.embedding import Runtime, is_lazy
from kernelkiln.sharing.lazy.records import Kind, Payload, Record, payloads_of, records_in
from kernelkiln.toolkits.device_tools import DeviceTools, device_tools

_VARIABLES = "`__managed__` variables, and templates of device variables, are registered only by a whole compile"
_WITHOUT_DEFERRED = {"verify": "compare", "max_spills": "check", "time_trace": "trace"}


def _own_program() -> str:
    """Empty if kernelkiln runs from a checkout that is not installed."""
    is_named_so = os.path.basename(sys.argv[0]) == "kernelkiln"
    found = sys.argv[0] if is_named_so else shutil.which("kernelkiln", path=sysconfig.get_path("scripts"))
    return os.path.abspath(found) if found else ""


class LazyObjects:
    """One run's. Its files lie in `work`, and those that a linker is told of in `private`, whose path is plain."""

    def __init__(
        self,
        engine: Engine,
        endings: Endings,
        backdated: BackdatedFiles,
        used: UsedKernels | None,
        environ: Mapping[str, str],
        work: Path,
        private: Path,
    ) -> None:
        self._engine, self._endings, self._backdated, self._used = engine, endings, backdated, used
        self._environ, self._work, self._for_links = environ, work / "lazy", private / "lazy.o"
        self._numbers, self._tools = itertools.count(), dict[str, DeviceTools]()
        self._compiler = KernelCompiler(engine.settings, environ, self._work, lambda each: self._tools[each.key])
        self._makes_wheel, self._toolkits = False, set[str]()
        self.deferred_files = self.deferred_kernels = self.built_in_kernels = 0
        # The files whose kernels were compiled now, by the reason.
        self.compiled_now: dict[str, list[str]] = defaultdict(list)

    @functools.cached_property
    def _runtime(self) -> Runtime:
        return Runtime(native.built("lazy", self._engine.settings.tools, self._environ).read_bytes())

    def _around(self, request: Request) -> Ancestry:
        return ancestry(request.pid, request.invocation.cwd, self._backdated.top_pid)

    def _note_compiled_now(self, request: Request, source: str, why: str) -> None:
        self.compiled_now[why_not_lazy(self._around(request), request.environ) or why].append(os.path.basename(source))

    async def _built_in(self, payload: Payload, planner: Planner) -> bytes:
        """The modules of the kernels that `usage=` names, for every architecture of the file."""
        if not self._used or not (kernels := self._used.of(payload.file)):
            return b""
        if not (tools := device_tools(planner.workspace.toolkit)):
            raise NotServed("its toolkit has no cicc or libdevice where kernelkiln looks for them")
        self._tools[payload.key], wanted = tools, Wanted(payload, range(len(payload.file.passes)), kernels)
        while items := await asyncio.to_thread(self._compiler.items_for, wanted):
            await asyncio.gather(*(self._endings.run_early(self._engine, self._compiler, item) for item in items))
            if any(item in self._endings.failures for item in items):
                raise NotServed("a kernel that usage= names did not compile")
        self.built_in_kernels += len(kernels)
        return b"".join(module.encode() for module in self._compiler.modules_for(wanted))

    async def _completed(self, data: bytes, planner: Planner, request: Request) -> bytes | None:
        (payload,) = payloads_of(records_in(data))
        places = {Kind.PROGRAM: _own_program(), Kind.NVCC: f"{planner.workspace.toolkit.bin}/nvcc"}
        more = b"".join(Record(kind, os.fsencode(path)).encode() for kind, path in places.items() if path)
        more += await self._built_in(payload, planner)
        try:
            completed = await asyncio.to_thread(self._runtime.put_into, data, more)
        except UnknownObject as error:
            raise NotServed(f"its kernels cannot be deferred: {error}") from None
        self.deferred_files += 1
        self.deferred_kernels += len(payload.file.kernels)
        self._toolkits.add(payload.file.laziness.nvcc_version)
        self._makes_wheel |= self._around(request).makes_wheel
        return completed

    def _hooked(self, data: bytes, request: Request) -> bytes | None:
        """An object that is not lazy, if it may be handed another file's kernel. A link covers what this cannot."""
        with contextlib.suppress(UnknownObject, KilnError, struct.error):
            if self._runtime.is_needed_by(data) and not why_not_lazy(self._around(request), request.environ):
                return self._runtime.put_into(data)
        return None

    async def to_deliver(self, ready: Ready, planner: Planner, request: Request) -> Path:
        """The file that a compiler gets for a cached or compiled object. Raises `NotServed`."""
        item, data = ready.item, ready.stored.object.read_bytes()
        if item.recipe.is_lazy and is_lazy(data):
            changed = await self._completed(data, planner, request)
        else:
            changed = self._hooked(data, request)
            if item.recipe.kind.is_cuda and b"__cudaRegisterFunction\0" in data:
                self._note_compiled_now(
                    request, item.source, _VARIABLES if item.recipe.is_lazy else planner.why_not_lazy(item)
                )
        if changed is None:
            return ready.stored.object
        self._backdated.note_outputs(request, self._around(request))
        write_atomic(path := self._work / f"{next(self._numbers)}.o", changed)
        return path

    def note_own_process(self, request: Request, why: str) -> None:
        """The compiler has written its files itself, and still waits. `why` says why no worker did."""
        invocation = request.invocation
        if invocation.is_for_gpus:
            self._note_compiled_now(request, invocation.first_source, why)
        with contextlib.suppress(KilnError, OSError, ValueError):
            for name in invocation.outputs if has(invocation.opened, "-c", "-dc", "-dw") else ():
                path = Path(invocation.cwd, name)
                if is_ordinary_file(path) and (changed := self._hooked(path.read_bytes(), request)):
                    self._backdated.note_outputs(request, self._around(request))
                    write_atomic(path.resolve(), changed)

    def is_asking_again(self, request: Request) -> bool:
        return any(str(self._for_links) in word for word in request.invocation.words[1:3])

    def order_for_link(self, request: Request) -> bytes | None:
        """The order to ask again with the runtime. None if the command stays as it is."""
        link = request.invocation
        with contextlib.suppress(KilnError, OSError, ValueError):
            if links.may_be_wrapped(link, self._runtime.machine):
                if not self._for_links.exists():
                    write_atomic(self._for_links, self._runtime.for_wrapping())
                words = [*links.wrapping_words(link, self._for_links, self._runtime.public_hooks), *link.words[1:]]
                return message(Order.ASK_AS, str(len(words)), *words, "0")
        return None

    def lines(self) -> Iterator[str]:
        for why, names in self.compiled_now.items():
            yield f"lazy= compiled the kernels of {some(names)} now: {why}"
        if self._used and self.deferred_files:
            yield f"usage= built in {count(self.built_in_kernels, 'kernel')}, of the {len(self._used)} that it names"
        if not self.deferred_files:
            if self._backdated.has_restored:
                yield "this build has lazy objects, which contain their source text"
            return
        settings, what = self._engine.settings, "the wheel" if self._makes_wheel else "what was built"
        for name, verb in _WITHOUT_DEFERRED.items():
            if name in settings.given and getattr(settings, name) is not None:
                yield f"{name}= does not {verb} the kernels that lazy= deferred"
        kernels, files = count(self.deferred_kernels, "kernel"), count(self.deferred_files, "file")
        yield f"lazy= deferred {kernels} of {files}. Each is compiled on its first use, or by `kernelkiln warm`"
        needs = f"kernelkiln and the CUDA {' and '.join(sorted(self._toolkits))} toolkit"
        yield (
            f"{what} holds their source text, and needs {needs} to compile them"
            + "; do not publish it" * self._makes_wheel
        )

    def as_json(self) -> dict[str, object]:
        counts = {"files": self.deferred_files, "kernels": self.deferred_kernels, "built_in": self.built_in_kernels}
        return {**counts, "compiled_now": self.compiled_now}
