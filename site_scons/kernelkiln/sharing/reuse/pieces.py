"""What the cache keeps of a cicc that may be divided: each piece as an action, and the `LastPass`."""

from collections.abc import Mapping, Sequence

from kernelkiln.cache.snapshot import Snapshot
from kernelkiln.compilers.nvcc.listing import Step
from kernelkiln.model.action import Action
from kernelkiln.model.observation import Observation
from kernelkiln.sharing.reuse.cuda import CachedSteps
from kernelkiln.sharing.reuse.edits import LastPass
from kernelkiln.sharing.reuse.step_cache import Cached


class CachedPieces:
    """Those of one cicc. An edited member of a fused unit is compiled alone, so only a member `keeps_last_pass`."""

    def __init__(self, cached: CachedSteps, cicc: Step) -> None:
        self._cached, self._cache, self._cicc = cached, cached.cache, cicc
        self.text = cached.text_of(cicc)
        self.keeps_last_pass = cached.is_member and self._cache.is_open

    def action(self, text_digest: str, outputs: Sequence[str]) -> Action:
        return self._cached.action_on([self._cicc.command], self._cicc, text_digest, outputs)

    def find(self, action: Action) -> Cached | None:
        if not (found := self._cache.find(action) if self._cache.is_open else None):
            return None
        self._cached.take_inputs(found)
        self._cached.product.reused_steps += 1
        said = self._cache.paths.spelled_messages(found.result.messages)
        return found._replace(result=found.result._replace(messages=said))

    def keep(
        self, action: Action, observed: Observation, files: Mapping[str, bytes], said: str, **notes: float
    ) -> None:
        if self._cache.is_open:
            portable = self._cache.paths.portable_messages(said, self.text.spelled)
            self._cache.put(action, self._cached.snapshot(self._cicc, observed), files, portable, **notes)

    def last_pass(self) -> LastPass | None:
        found = self._cache.find_here(self.action("", [])) if self.keeps_last_pass else None
        return found and LastPass(**found.result.notes)

    def keep_last_pass(self, last: LastPass) -> None:
        self._cache.put_here(self.action("", []), Snapshot({}, ""), {}, **last._asdict())
