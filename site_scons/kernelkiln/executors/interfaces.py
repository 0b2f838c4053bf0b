"""What the runner needs to know about the compilers of its units, and about the build around them."""

import abc
from collections.abc import Collection
from typing import NamedTuple, Protocol

from kernelkiln.cache.action_cache import Remote
from kernelkiln.model.assignment import Assignment
from kernelkiln.model.items import Unit
from kernelkiln.model.outcome import Attempt
from kernelkiln.plan.costs import Cost


class Allowance(NamedTuple):
    """How an attempt runs. It `is_crowded` if other work keeps the cores busy for longer than its own chain takes."""

    is_directed: bool = False
    is_crowded: bool = True
    travels: bool = False


class Guest(Protocol):
    """One attempt by a process that another tool has started, and that only waits for its turn.

    `session` is its id. The runner keeps `processes` up to date with it and all below it.
    """

    session: int
    processes: list[int]

    def run(self) -> Attempt: ...
    def stop(self) -> None: ...


class Priced(Protocol):
    """What the runner needs to know about any unit."""

    def cost(self, unit: Unit) -> Cost: ...
    def shown(self, unit: Unit) -> tuple[str, ...]: ...
    def learn(self, unit: Unit, attempt: Attempt) -> None: ...
    def may_travel(self, unit: Unit) -> bool:
        """Whether a farm can run its heavy programs."""
        return False


class Rivals(Protocol):
    """Other builds that may compile the same files into the same cache."""

    def lock(self, unit: Unit) -> bool:
        """False if one of them is compiling a member. Otherwise they wait for this build until its `unlock`."""

    def is_locked(self, unit: Unit) -> bool: ...
    def unlock(self, unit: Unit) -> None: ...
    def restore(self, unit: Unit) -> Collection[int]:
        """Take the members that they have compiled meanwhile, and return their positions."""


class WorkerCompiler(Priced, Protocol):
    """What the runner needs to know about units that workers compile."""

    @property
    def rivals(self) -> Rivals | None: ...
    @property
    def remote(self) -> Remote | None: ...

    def prepare(self, unit: Unit, allowance: Allowance) -> Assignment: ...
    def collect_member(self, unit: Unit, position: int, attempt: Attempt) -> None: ...
    def collect(self, unit: Unit, attempt: Attempt) -> None: ...


class GuestCompiler(Priced, abc.ABC):
    """What it needs to know about units that guests compile."""

    @abc.abstractmethod
    def guest(self, unit: Unit) -> Guest: ...


class OtherBuild(Protocol):
    """Another tool's build, whose compiles the pool runs."""

    def resident_bytes(self, without: Collection[int]) -> int:
        """The memory of its processes, but for these jobs'."""

    def is_paused(self) -> bool: ...
