"""What each unit is predicted to cost: first guesses, corrected by every compile that was measured."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from kernelkiln.base.files import digest
from kernelkiln.driver.context import Context
from kernelkiln.driver.includes import Includes
from kernelkiln.driver.recipes import Commands
from kernelkiln.execute.learned import COMMITTED_FILE, COSTS_FILE, Learned
from kernelkiln.plan.costs import Cost, Sample, first_guess, fit, remember
from kernelkiln.plan.model import Instance, Unit

SAVE_SECONDS = 5


def read_learned(root: Path, own_files: Iterable[Path]) -> Learned:
    """What this machine measured replaces what the project committed, key by key."""
    learned, own = Learned.read(root / COMMITTED_FILE, committed=True), Learned()
    for path in own_files:
        own.update(Learned.read(path))
    return Learned(learned.samples | own.samples, learned.cohorts | own.cohorts)


class Pricing:
    """With `committed_only`, the answers depend on the checkout alone."""

    def __init__(self, context: Context, commands: Commands, includes: Includes, committed_only: bool = False):
        self._context, self._commands, self._includes = context, commands, includes
        files = [context.layout.state / COSTS_FILE] + ([context.cache.folder / COSTS_FILE] if context.cache else [])
        self._writable = files[:1] if context.settings.cache_readonly else files
        self._known = read_learned(context.root, [] if committed_only else files)
        self._new, self._saved_at = Learned(), 0.0
        self._costs: dict[object, Cost] = {}
        self._by_any_toolkit: dict[str, list[str]] = defaultdict(list)
        for key in sorted(self._known.samples):
            self._by_any_toolkit[key.rpartition("@")[0]].append(key)

    def _keys(self, instance: Instance) -> list[str]:
        """The most exact first. A file that was never compiled is priced like others of its family and weight."""
        context, recipe = self._context, instance.recipe
        scopes = [""]
        if instance.source:
            alike = (
                digest(recipe.prologue)[:8] if recipe.limit != 1 else self._includes.of(instance).weight.name.lower()
            )
            scopes = [f":{instance.source}"] * (recipe.limit == 1) + [f":{alike}"]
        arch = recipe.arch + "/dev" * (context.settings.profile == "dev")
        family = f"{context.project.library}/{recipe.family.name}"
        return [f"{family}{scope}@{arch}@{context.toolkit.version.release}" for scope in scopes]

    def _samples(self, instance: Instance) -> list[Sample]:
        for key in self._keys(instance):
            for candidate in (key, *reversed(self._by_any_toolkit[key.rpartition("@")[0]])):
                if samples := self._known.samples.get(candidate):
                    return samples
        return []

    def of(self, instance: Instance) -> Cost:
        recipe = instance.recipe
        which = (recipe, instance.source if recipe.limit == 1 else "")
        cost = self._costs.get(which)
        if cost is None:
            weight, threads = self._includes.of(instance).weight, self._commands[recipe].threads
            hint = recipe.family.memory_bytes if recipe.kind.uses_nvcc else None
            guess = first_guess(weight, recipe.targets, threads, hint)
            cost = self._costs[which] = fit(self._samples(instance), guess)
        return cost

    def of_unit(self, unit: Unit) -> Cost:
        return self.of(unit.members[0])

    def learn(self, unit: Unit, seconds: float, peak_bytes: int) -> None:
        sample = Sample(len(unit.members), max(round(seconds, 2), 0.01), max(peak_bytes, 1))
        for key in self._keys(unit.members[0]):
            for learned in (self._known, self._new):
                learned.samples[key] = remember(learned.samples.get(key, ()), [sample])
        self._costs = {}

    def cohort(self, instance: Instance) -> str:
        return self._known.cohorts.get(instance.key, "")

    def is_cohort(self, unit: Unit) -> bool:
        return self.cohort(unit.members[0]) == digest(unit.names)[:8]

    def learn_cohorts(self, parts: Iterable[Unit]) -> None:
        """These compiled apart and not together, so each stays among its own."""
        for part in parts:
            self._new.cohorts |= dict.fromkeys((member.key for member in part.members), digest(part.names)[:8])

    def save_now_and_then(self, now: float) -> None:
        """A build that is killed keeps most of what it learned."""
        if now - self._saved_at >= SAVE_SECONDS:
            self._saved_at = now
            self.save()

    def save(self) -> None:
        new, self._new = self._new, Learned()
        for path in self._writable:
            with contextlib.suppress(OSError):
                new.add_to(path)
