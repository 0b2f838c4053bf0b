"""A run under `profile=dev`: nvcc optimises kernels less, and the objects are left looking out of date."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.base.quantities import count, some
from kernelkiln.compilers.arguments import has
from kernelkiln.compilers.nvcc.optimisation import reduced_optimisation
from kernelkiln.compilers.nvcc.profiles import DEVELOPMENT_FLAG, FIRST_WITH_FAST_COMPILE, sets_level_of_ptxas
from kernelkiln.frontends.commands.invocation import Invocation
from kernelkiln.run.backdated_files import BackdatedFiles
from kernelkiln.run.other_caches import why_kept_elsewhere
from kernelkiln.run.processes import ancestry
from kernelkiln.run.wire import Order, Request, message
from kernelkiln.toolkits.dry_runs import nvcc_accepts
from kernelkiln.toolkits.started import which


class DevProfile:
    """One run's. Unless it `is_on`, it only watches what earlier runs have left."""

    def __init__(self, is_on: bool, files: BackdatedFiles) -> None:
        self._is_on, self._files, self._makes_wheel = is_on, files, False
        self._has_the_flag: dict[str, bool] = {}
        self._changed_pids: set[int] = set()
        self.changed_files = 0
        # The files that are fully optimised all the same, by the reason.
        self._unchanged: dict[str, dict[str, None]] = defaultdict(dict)

    def _nvcc_has_the_flag(self, invocation: Invocation, environ: Mapping[str, str]) -> bool:
        """With `-forward-unknown-to-host-compiler`, an older one would pass it on, so it is asked without that."""
        found = which(invocation.program, environ.get("PATH", ""), invocation.cwd) or invocation.program
        if (program := os.path.join(invocation.cwd, found)) not in self._has_the_flag:
            words = [program, DEVELOPMENT_FLAG, "--version"]
            self._has_the_flag[program] = nvcc_accepts(program, words, invocation.cwd, {})
        return self._has_the_flag[program]

    def _changed(self, invocation: Invocation, environ: Mapping[str, str]) -> Invocation | None:
        """None if there is nothing to change. Raises `KilnError` with the reason if it cannot be changed."""
        if not (self._is_on and invocation.is_nvcc and invocation.is_heavy and invocation.is_for_gpus):
            return None
        whole = invocation.with_variables(environ)
        if reduced_optimisation(whole):
            return None
        if has(whole, "-Ofc", "-G") or sets_level_of_ptxas(whole):
            raise KilnError("the build sets the device code's level of optimisation itself")
        if not self._nvcc_has_the_flag(invocation, environ):
            raise KilnError(f"it needs CUDA {FIRST_WITH_FAST_COMPILE} or newer")
        return invocation.with_words([invocation.words[0], DEVELOPMENT_FLAG, *invocation.words[1:]])

    def foreseen(self, invocation: Invocation, environ: Mapping[str, str]) -> Invocation:
        """A command of the build's graph, as it will be asked for."""
        with contextlib.suppress(KilnError, OSError, ValueError):
            return self._changed(invocation, environ) or invocation
        return invocation

    def order_for(self, request: Request) -> bytes | None:
        """The order to ask again with the flag. None if the command stays as it is."""
        invocation = request.invocation
        try:
            if not (changed := self._changed(invocation, request.environ)):
                return None
            around = ancestry(request.pid, invocation.cwd, self._files.top_pid)
            if why := why_kept_elsewhere(around, request.environ, "a fully optimised one"):
                raise KilnError(why)
            self._files.note_outputs(request, around)
        except (KilnError, OSError, ValueError) as error:
            why = str(error) if isinstance(error, ValueError) else explain(error)
            self._unchanged[why.partition("\n")[0]][os.path.basename(invocation.first_source)] = None
            return None
        self._changed_pids.add(request.pid)
        self._makes_wheel |= around.makes_wheel
        self.changed_files += 1
        return message(Order.ASK_AS, str(len(changed.words) - 1), *changed.words[1:], "0")

    def as_the_build_gave_it(self, request: Request) -> Invocation:
        """For the records that outlast this run."""
        invocation = request.invocation
        if request.pid not in self._changed_pids:
            return invocation
        return invocation.with_words([word for word in invocation.words if word != DEVELOPMENT_FLAG])

    def lines(self) -> Iterator[str]:
        for why, names in self._unchanged.items():
            yield f"profile=dev did not apply to {some(list(names))}: {why}"
        if self.changed_files and self._makes_wheel:
            yield "the wheel has the slower kernels of profile=dev; do not publish it"
        elif self.changed_files:
            files = count(self.changed_files, "file")
            yield f"profile=dev gave {files} slower kernels. The next build without it compiles them again"
        if linked := self._files.linked_of_dev_profile:
            files = some(list(map(os.path.basename, linked)), 2)
            yield f"the slower objects of an earlier run with profile=dev were linked into {files}"
