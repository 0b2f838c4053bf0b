"""What each unit is predicted to cost: first guesses, corrected by every compile that was measured."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from kernelkiln.base.files import digest
from kernelkiln.base.pacing import Pace
from kernelkiln.engine.includes import Includes
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.items import Item, Unit
from kernelkiln.plan.costs import Cost, Sample, first_guess, fit, forked_cost, remember
from kernelkiln.store.learned import COSTS_FILE, Learned, read_learned

SAVE_SECONDS = 5
SAVE_SHARE = 0.01
# A compile that was killed would have grown by at least this.
KILLED_GROWTH = 1.1


class Pricing:
    """The costs and cohorts of a workspace's items. With `committed_only`, they depend on the checkout alone."""

    def __init__(self, workspace: Workspace, includes: Includes, committed_only: bool = False) -> None:
        self._workspace, self._includes = workspace, includes
        files = [workspace.folders.state / COSTS_FILE]
        self._writable = list(files)
        if workspace.cache:
            files.append(workspace.cache.folder / COSTS_FILE)
            self._writable = self._writable if workspace.cache.readonly else files
        self._known = read_learned(workspace.root, [] if committed_only else files)
        self._new, self._saving = Learned(), Pace(SAVE_SHARE, SAVE_SECONDS)
        self._costs: dict[object, Cost] = {}
        self._header_digests: dict[frozenset[str], str] = {}
        self._by_any_toolkit: dict[str, list[str]] = defaultdict(list)
        for key in sorted(self._known.samples):
            self._by_any_toolkit[key.rpartition("@")[0]].append(key)

    def _keys(self, item: Item) -> list[str]:
        """The item's own key, then for a file that of all the files of its group that include the same libraries."""
        workspace, recipe = self._workspace, item.recipe
        scopes = [""]
        if item.source:
            prologue = self._includes.prologue(item)
            own = workspace.places.portable(item.source) if prologue is None else digest(prologue)[:8]
            scopes = [f":{own}", f":{self._includes.survey(item).weight.name.lower()}"]
        profile = workspace.settings.profile
        arch = recipe.arch if profile == "release" else f"{recipe.arch}/{profile}"
        return [f"{recipe.cost_key}{scope}@{arch}@{workspace.toolkit.version.release}" for scope in scopes]

    def _fitted(self, item: Item, guess: Cost) -> Cost:
        known = self._known
        for position, key in enumerate(self._keys(item)):
            for candidate in (key, *reversed(self._by_any_toolkit[key.rpartition("@")[0]])):
                if samples := known.samples.get(candidate):
                    cost = fit(samples, guess, known.own_shares.get(candidate))
                    # Other files' figures are a better guess, and no measure.
                    return replace(cost, measured=False) if position else cost
        return guess

    def of(self, item: Item) -> Cost:
        likeness, recipe = self._includes.likeness(item), item.recipe
        cost = self._costs.get(likeness)
        if cost is None:
            guess = first_guess(
                self._includes.survey(item).weight, recipe.targets, recipe.threads, recipe.memory_hint_bytes
            )
            cost = self._fitted(item, guess)
            if reached := self._known.killed_at.get(self._keys(item)[0]):
                members, peak_bytes = reached
                cost = cost.scaled(memory=max(peak_bytes * KILLED_GROWTH / cost.demand(members).peak_bytes, 1))
            self._costs[likeness] = cost
        return cost

    def of_unit(self, unit: Unit) -> Cost:
        return forked_cost(list(map(self.of, unit.members))) if unit.is_forked else self.of(unit.members[0])

    def learn(self, unit: Unit, seconds: float, own_seconds: float, peak_bytes: int) -> None:
        sample = Sample(len(unit.members), max(round(seconds, 2), 0.01), max(peak_bytes, 1))
        keys = self._keys(unit.members[0])
        for learned in (self._known, self._new):
            for key in keys:
                learned.samples[key] = remember(learned.samples.get(key, ()), [sample])
            if own_seconds and unit.members[0].source:
                learned.own_shares[keys[0]] = round(min(own_seconds / sample.seconds, 1), 3)
            if keys[0] in self._known.killed_at:
                learned.killed_at[keys[0]] = (1, 0)
        self._changed()

    def learn_from_kill(self, unit: Unit, peak_bytes: int) -> None:
        """A compile that never ended still shows how much it needs at least."""
        if peak_bytes > self.of_unit(unit).demand(len(unit.members)).peak_bytes:
            key = self._keys(unit.members[0])[0]
            self._known.killed_at[key] = self._new.killed_at[key] = (len(unit.members), peak_bytes)
            self._changed()

    def _changed(self) -> None:
        self._costs = {}
        # A build that is killed keeps most of what it learned.
        if self._saving.is_due:
            self.save()

    def _contents(self, path: str) -> str:
        return self._workspace.digests.current(self._workspace.places.portable(path))[0] or ""

    def _cohort_key(self, item: Item) -> str:
        """It changes with the item's text and with the project's headers, since those decided the cohort."""
        headers = self._includes.own_headers(item)
        if headers not in self._header_digests:
            self._header_digests[headers] = digest(sorted(map(self._contents, headers)))
        text = self._contents(item.source) if item.source else ""
        return digest(item.recipe.cost_key, item.key, text, self._header_digests[headers])[:24]

    def cohort(self, item: Item) -> str:
        """Items fuse only within a cohort."""
        return self._known.cohorts.get(self._cohort_key(item), "") if self._known.cohorts else ""

    def is_cohort(self, unit: Unit) -> bool:
        return self.cohort(unit.members[0]) == digest(unit.names)[:8]

    def learn_cohorts(self, parts: Iterable[Unit]) -> None:
        """These cannot be compiled together, so each stays among its own."""
        for part in parts:
            self._new.cohorts |= dict.fromkeys(map(self._cohort_key, part.members), digest(part.names)[:8])

    def save(self) -> None:
        new, self._new = self._new, Learned()
        with self._saving.doing():
            for path in self._writable:
                with contextlib.suppress(OSError):
                    new.add_to(path)
