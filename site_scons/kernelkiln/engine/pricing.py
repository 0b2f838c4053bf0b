"""What each unit is predicted to cost: first guesses, corrected by every compile that was measured."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from kernelkiln.base.files import digest
from kernelkiln.base.pacing import Pace
from kernelkiln.engine.includes import Includes
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.items import Item, Kind, Unit
from kernelkiln.plan.costs import Cost, Sample, first_guess, fit, forked_cost, remember
from kernelkiln.plan.own_text import OwnText
from kernelkiln.state.learned import COSTS_FILE, Learned, read_learned

SAVE_SECONDS = 5
SAVE_SHARE = 0.01
# A compile that was killed would have grown by at least this.
KILLED_GROWTH = 1.1


class Pricing:
    """The costs and cohorts of a workspace's items. With `committed_only`, they depend on the checkout alone."""

    def __init__(self, workspace: Workspace, includes: Includes, committed_only: bool = False) -> None:
        self._workspace, self._includes = workspace, includes
        store, own_file = workspace.cache.store, workspace.folders.state / COSTS_FILE
        files = [own_file, *(Path(folder, COSTS_FILE) for folder in store.folders)]
        self._writable = [own_file, Path(store.writable, COSTS_FILE)] if store.writable else [own_file]
        self._known = read_learned(workspace.root, [] if committed_only else files)
        if not committed_only:
            self._known = workspace.cache.remote_costs().under(self._known)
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
            own = workspace.paths.portable(os.path.normpath(item.source)) if prologue is None else digest(prologue)[:8]
            scopes = [f":{own}", f":{self._includes.survey(item).weight.name.lower()}"]
        profile = workspace.settings.profile
        arch = recipe.arch if profile == "release" else f"{recipe.arch}/{profile}"
        return [f"{recipe.cost_key}{scope}@{arch}@{workspace.toolkit.version.release}" for scope in scopes]

    def _library_guess(self, item: Item) -> Cost:
        recipe = item.recipe
        return first_guess(self._includes.survey(item).weight, recipe.targets, recipe.threads, recipe.memory_hint_bytes)

    def _for_files(self, cost: Cost, item: Item, text: OwnText) -> Cost:
        if item.recipe.kind is not Kind.CUDA_FILE:
            return cost
        if item.recipe.is_lazy:
            return cost.for_files_like(OwnText(text.instances), 0)
        sized = cost.for_files_like(text, self._includes.survey(item).device_code_bytes)
        return replace(sized, instance_bytes=cost.instance_bytes) if item.recipe.memory_hint_bytes else sized

    def _fitted(self, item: Item, text: OwnText) -> Cost:
        known, by_library = self._known, self._library_guess(item)
        guess = self._for_files(by_library, item, text)
        for position, key in enumerate(self._keys(item)):
            for candidate in (key, *reversed(self._by_any_toolkit[key.rpartition("@")[0]])):
                if (samples := known.samples.get(candidate)) and not position:
                    return fit(samples, guess, known.own_shares.get(candidate))
                if samples:
                    # Other files' figures are a better guess, and no measure.
                    return replace(self._for_files(fit(samples, by_library), item, text), measured=False)
        return guess

    def _mean_text(self, items: Sequence[Item]) -> OwnText:
        return OwnText.mean(list(map(self._includes.own_text, items))) if items[0].source else OwnText()

    def _of_alike(self, items: Sequence[Item]) -> Cost:
        item, text = items[0], self._mean_text(items)
        kind = self._includes.likeness(item), text
        cost = self._costs.get(kind)
        if cost is None:
            cost = self._fitted(item, text)
            if reached := self._known.killed_at.get(self._keys(item)[0]):
                members, peak_bytes = reached
                cost = cost.scaled(memory=max(peak_bytes * KILLED_GROWTH / cost.demand(members).peak_bytes, 1))
            self._costs[kind] = cost
        return cost

    def of(self, item: Item) -> Cost:
        return self._of_alike([item])

    def guess(self, item: Item) -> Cost:
        """From its sources alone."""
        return self._for_files(self._library_guess(item), item, self._mean_text([item]))

    def kernel_seconds(self, item: Item, by_sources_alone: bool) -> float:
        """What a file's own kernels take: the larger of the guess from its text, and of what was measured of it."""
        guess = self._for_files(self._library_guess(item), item, self._includes.own_text(item))
        cost = guess if by_sources_alone else self.of(item)
        return max(guess.instance_seconds, cost.instance_seconds * cost.measured)

    def of_unit(self, unit: Unit) -> Cost:
        if unit.is_forked:
            return forked_cost(list(map(self.of, unit.members)), max(len(unit.recipe.targets), 1))
        return self._of_alike(unit.members)

    def _as_if_of_one_instance(self, unit: Unit, sample: Sample) -> Sample:
        """For the key that files of any size share."""
        first, guess = unit.members[0], self._library_guess(unit.members[0])
        plain = guess.demand(sample.instances)
        sized = self._for_files(guess, first, self._mean_text(unit.members)).demand(sample.instances)
        seconds = max(round(sample.seconds * plain.seconds / sized.seconds, 2), 0.01)
        return Sample(sample.instances, seconds, max(sample.peak_bytes * plain.peak_bytes // sized.peak_bytes, 1))

    def learn(self, unit: Unit, seconds: float, own_seconds: float, peak_bytes: int) -> None:
        sample = Sample(len(unit.members), max(round(seconds, 2), 0.01), max(peak_bytes, 1))
        keys, samples = self._keys(unit.members[0]), (sample, self._as_if_of_one_instance(unit, sample))
        for learned in (self._known, self._new):
            for key, new in zip(keys, samples, strict=False):
                learned.samples[key] = remember(learned.samples.get(key, ()), [new])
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
        return self._workspace.state.digests.of(self._workspace.paths.absolute(path))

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

    def learn_cohorts(self, parts: Iterable[Unit], why: str) -> None:
        """These cannot be compiled together, so each stays among its own."""
        for part in parts:
            self._new.cohorts |= dict.fromkeys(map(self._cohort_key, part.members), digest(part.names)[:8])
            self._new.refusals[digest(part.names)[:8]] = why

    def why_in_cohort(self, item: Item) -> str:
        return self._known.refusals.get(self.cohort(item), "")

    def save(self) -> None:
        new, self._new = self._new, Learned()
        self._workspace.cache.share_costs(new)
        with self._saving.doing():
            for path in self._writable:
                with contextlib.suppress(OSError):
                    new.add_to(path)
