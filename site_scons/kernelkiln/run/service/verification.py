"""`verify=`: fused and divided files are compiled again with plain nvcc, while their tree is still there."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.base.quantities import count
from kernelkiln.compilers.gcc.effects import OWN_SECTIONS
from kernelkiln.engine.engine import Engine
from kernelkiln.executors.interfaces import Allowance, Priced
from kernelkiln.model.assignment import Assignment, Source, Way, member_object
from kernelkiln.model.items import Item, Kind, Unit
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.model.plan import Ready
from kernelkiln.plan.costs import Cost
from kernelkiln.run.service.endings import Endings
from kernelkiln.run.speculation.batches import Batch
from kernelkiln.toolkits.binary import Cuobjdump
from kernelkiln.toolkits.comparison import Comparison, compare
from kernelkiln.toolkits.fetch import Fetcher


@dataclass
class _Check:
    batch: Batch
    ready: Ready
    scratch: Path
    found: Comparison


class Verification(Priced):
    """One run's. A plain compile and its comparison are one job of the pool."""

    rivals = remote = None

    def __init__(self, engine: Engine, endings: Endings, scratch: Path) -> None:
        self._engine, self._endings, self._scratch = engine, endings, scratch
        self._checks: dict[Item, _Check] = {}
        self._files = 0
        self.result = Comparison()

    async def check(self, batch: Batch, ready: Ready) -> None:
        """Compare the object, if it was cut from a fused unit or made in pieces, and more are to be compared."""
        is_plain = ready.stored.receipt.is_plain or ready.item.recipe.is_lazy
        if is_plain or len(self._checks) >= self._engine.settings.verify:
            return
        item = ready.item._replace(recipe=replace(ready.item.recipe, kind=Kind.COMMAND, targets=()))
        unfinished = Comparison(differences=[f"{item.source} could not be compared"])
        check = self._checks[item] = _Check(batch, ready, self._scratch / str(len(self._checks)), unfinished)
        await self._endings.run_early(self._engine, self, item)
        self._files += 1
        self.result.add(check.found)

    def cost(self, unit: Unit) -> Cost:
        check = self._checks[unit.members[0]]
        return check.batch.build.planner.pricing.of(check.ready.item)

    def shown(self, unit: Unit) -> tuple[str, ...]:
        return *unit.recipe.command, unit.members[0].source

    def prepare(self, unit: Unit, allowance: Allowance) -> Assignment:
        check, source = self._checks[unit.members[0]], unit.members[0].source
        workspace = check.batch.workspace
        check.scratch.mkdir(parents=True, exist_ok=True)
        sources, environ = [Source(source, source)], dict(workspace.environ)
        as_for_the_cut = [f"-Xcompiler={','.join(OWN_SECTIONS)}"] if check.ready.stored.receipt.unit else []
        command = [*unit.recipe.command, *as_for_the_cut]
        return Assignment(command, str(workspace.root), str(check.scratch), Way.WHOLE, sources, environ=environ)

    def _compare(self, check: _Check, attempt: Attempt) -> Comparison:
        if attempt.ending is not Ending.COMPILED:
            raise KilnError(f"plain nvcc does not compile it: {attempt.log.strip()[:500]}")
        workspace, settings = check.batch.workspace, self._engine.settings
        fetcher = Fetcher(settings.tools, settings.offline, workspace.environ, self._engine.say_once)
        tool = Cuobjdump([workspace.toolkit.bin], workspace.environ, fetcher)
        plain = Path(member_object(str(check.scratch), 0))
        return compare(check.ready.item.source, plain, check.ready.stored.object, tool, with_host_code=False)

    def collect_member(self, unit: Unit, position: int, attempt: Attempt) -> None:
        """Its units have one member."""

    def collect(self, unit: Unit, attempt: Attempt) -> None:
        check = self._checks[unit.members[0]]
        try:
            check.found = self._compare(check, attempt)
        except (KilnError, OSError) as error:
            check.found = Comparison(differences=[f"{check.ready.item.source} could not be compared: {explain(error)}"])
        shutil.rmtree(check.scratch, ignore_errors=True)

    def learn(self, unit: Unit, attempt: Attempt) -> None:
        """nvcc's own run says little about what our steps cost."""

    def lines(self) -> list[str]:
        if not self._files:
            return ["verify: no file was fused or divided, so there is nothing to compare"]
        result = self.result
        verdict = count(len(result.differences), "difference") if result.differences else "no difference"
        compared = f"{count(result.kernels, 'kernel')} and {count(result.symbols, 'strong symbol')}"
        closing = f"{verdict} from plain nvcc in {count(self._files, 'file')}, with {compared}"
        advice = "; fuse=off gives plain nvcc's code" if result.differences else ""
        return [f"verify: {line}" for line in (*result.reordered, *result.differences, closing + advice)]
