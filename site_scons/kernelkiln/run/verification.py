"""`verify=`: fused files are compiled again with plain nvcc, while their tree is still there."""

import threading
from dataclasses import replace
from pathlib import Path

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.base.quantities import count
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.workspace import Workspace
from kernelkiln.frontends.commands.command import Invocation
from kernelkiln.model.plan import Ready
from kernelkiln.run.foresight import Asked
from kernelkiln.run.verbatim import VerbatimCompiler
from kernelkiln.toolkits.binary import Cuobjdump
from kernelkiln.toolkits.comparison import Comparison, compare
from kernelkiln.toolkits.fetch import Fetcher


class Verification:
    """One run's. The plain compiles wait for the pool like any other."""

    def __init__(self, engine: Engine, verbatim: VerbatimCompiler, scratch: Path) -> None:
        self._engine, self._verbatim, self._scratch = engine, verbatim, scratch
        self._lock = threading.Lock()
        self._files = 0
        self.result = Comparison()

    def _compare(self, asked: Asked, ready: Ready, workspace: Workspace, plain: Path) -> Comparison:
        command, settings = asked.command, self._engine.settings
        fetcher = Fetcher(settings.tools, settings.offline, workspace.environ, self._engine.say_once)
        tool = Cuobjdump([workspace.toolkit.bin], workspace.environ, fetcher)
        self._scratch.mkdir(exist_ok=True)
        words = (asked.request.program, *command.flags, "-c", command.source, "-o", str(plain))
        ticket = self._verbatim.run(replace(asked.request, words=words), Invocation(command.cwd, words), command.source)
        if not ticket.compiled:
            raise KilnError(f"plain nvcc does not compile it: {self._verbatim.log(ticket.unit).strip()[:500]}")
        return compare(command.source, plain, ready.stored.object, tool, with_host_code=False)

    def check(self, asked: Asked, ready: Ready, workspace: Workspace) -> None:
        """Compare the object, if it was cut from a fused unit and more are to be compared."""
        with self._lock:
            if not ready.stored.receipt.unit or self._files >= self._engine.settings.verify:
                return
            self._files += 1
            plain = self._scratch / f"{self._files}.o"
        try:
            found = self._compare(asked, ready, workspace, plain)
        except (KilnError, OSError) as error:
            found = Comparison(differences=[f"{asked.command.source} could not be compared: {explain(error)}"])
        plain.unlink(missing_ok=True)
        with self._lock:
            self.result.add(found)

    def lines(self) -> list[str]:
        if not self._files:
            return ["verify: no file was fused, so there is nothing to compare"] if self._engine.settings.verify else []
        result = self.result
        verdict = count(len(result.differences), "difference") if result.differences else "no difference"
        compared = f"{count(result.kernels, 'kernel')} and {count(result.symbols, 'strong symbol')}"
        closing = f"{verdict} from plain nvcc in {count(self._files, 'fused file')}, with {compared}"
        advice = "; fuse=off gives plain nvcc's code" if result.differences else ""
        return [f"verify: {line}" for line in (*result.differences, closing + advice)]
