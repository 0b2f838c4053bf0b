"""A run under `arch=`: its compilers get fewer targets, and its user is told what then fits only some GPUs."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.base.quantities import count, some
from kernelkiln.compilers.nvcc import flags
from kernelkiln.frontends.commands.invocation import Invocation
from kernelkiln.frontends.commands.narrowing import Narrowed, Narrowing, NoneFits
from kernelkiln.run.backdated_files import BackdatedFiles
from kernelkiln.run.other_caches import why_kept_elsewhere
from kernelkiln.run.processes import ancestry
from kernelkiln.run.wire import Order, Request, message
from kernelkiln.settings import Settings, about_arch
from kernelkiln.toolkits import spelling
from kernelkiln.toolkits.dry_runs import nvcc_accepts
from kernelkiln.toolkits.gpus import gpu_numbers_asked_apart


def narrowing_for(settings: Settings, environ: Mapping[str, str]) -> Narrowing | None:
    if settings.arch is None:
        return None
    try:
        request = spelling.parse(settings.arch, gpus=lambda: gpu_numbers_asked_apart(environ))
    except KilnError as error:
        raise about_arch(settings, error) from None
    return None if request.every else Narrowing(request.targets)


class OwnGpus:
    """One run's. Without a `narrowing`, it only watches what earlier runs have left."""

    def __init__(self, narrowing: Narrowing | None, files: BackdatedFiles) -> None:
        self.narrowing = narrowing
        self._gpus, self._makes_wheel = str(narrowing or ""), False
        self._asking_again: set[int] = set()
        self._refusals: dict[object, str] = {}
        self.files, self.narrowed_files = files, 0
        # The files that keep all their targets, by the reason.
        self.kept_their_own: dict[str, list[str]] = defaultdict(list)

    def _refusal(self, request: Request, narrowed: Narrowed) -> str:
        """A build may try targets out, so what nvcc refuses must stay as it is."""
        invocation = request.invocation
        whole = invocation.with_variables(request.environ)
        targets = tuple(flag for flag in whole if flag.name in (*flags.TARGET_FLAGS, "-dlto", "-dlink", "-dc", "-c"))
        if (question := (invocation.program, targets)) not in self._refusals:
            if not nvcc_accepts(invocation.program, invocation.words, invocation.cwd, request.environ):
                return "nvcc refuses the command"
            environ = {**request.environ, **narrowed.variables}
            is_accepted = nvcc_accepts(invocation.program, narrowed.words, invocation.cwd, environ)
            self._refusals[question] = "" if is_accepted else "nvcc refuses the command with fewer targets"
        return self._refusals[question]

    def _narrowed(self, request: Request) -> Narrowed | None:
        assert self.narrowing
        invocation = request.invocation
        narrowed = self.narrowing.of(invocation, request.environ)
        if narrowed is None:
            return None
        around = ancestry(request.pid, invocation.cwd, self.files.top_pid)
        if why := why_kept_elsewhere(around, request.environ, "one for all targets"):
            raise KilnError(why)
        if invocation.is_nvcc and (why := self._refusal(request, narrowed)):
            raise KilnError(why)
        self.files.note_outputs(request, around)
        self._makes_wheel |= around.makes_wheel
        self.narrowed_files += invocation.is_heavy
        return narrowed

    def foreseen(self, invocation: Invocation, environ: Mapping[str, str]) -> Invocation:
        return self.narrowing.foreseen(invocation, environ) if self.narrowing else invocation

    def would_narrow(self, request: Request) -> bool:
        with contextlib.suppress(NoneFits, KilnError, OSError, ValueError):
            return bool(self.narrowing and self.narrowing.of(request.invocation, request.environ))
        return False

    def order_for(self, request: Request) -> bytes | None:
        """The order to ask again with fewer targets. None if the command stays as it is."""
        if self.narrowing is None or request.pid in self._asking_again:
            self._asking_again.discard(request.pid)
            return None
        try:
            narrowed = self._narrowed(request)
        except NoneFits as targets:
            self._note_own(request.invocation, f"none of {', '.join(targets.names)} runs on {self._gpus}")
            return None
        except (KilnError, OSError) as error:
            self._note_own(request.invocation, explain(error).partition("\n")[0])
            return None
        if narrowed is None:
            return None
        self._asking_again.add(request.pid)
        words, variables = narrowed.words[1:], [f"{name}={text}" for name, text in narrowed.variables.items()]
        return message(Order.ASK_AS, str(len(words)), *words, str(len(variables)), *variables)

    def _note_own(self, invocation: Invocation, why: str) -> None:
        if invocation.is_heavy:
            self.kept_their_own[why].append(os.path.basename(invocation.first_source))

    def lines(self) -> Iterator[str]:
        for why, names in self.kept_their_own.items():
            yield f"arch= left the targets of {some(names)} as they are: {why}"
        if self.narrowed_files and self._makes_wheel:
            yield f"the wheel runs only on {self._gpus}, though its name does not say so; do not publish it"
        elif self.narrowed_files:
            files = count(self.narrowed_files, "file")
            yield f"arch= compiled {files} only for {self._gpus}. A build for other GPUs compiles them again"
        elif self.narrowing and self.files.are_any:
            yield f"this build runs only on {self._gpus}; do not publish it"
        if linked := self.files.linked_for_others:
            files, gpus = some(list(map(os.path.basename, linked)), 2), " or ".join(sorted(set(linked.values())))
            yield f"an earlier run's objects, with code only for {gpus}, were linked into {files}"
