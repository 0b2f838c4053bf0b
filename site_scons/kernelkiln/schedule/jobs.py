"""A job, its states, and the ticket that it serves."""

import enum
from dataclasses import dataclass, field

from kernelkiln.model.items import Unit
from kernelkiln.model.plan import Demand
from kernelkiln.plan.costs import FORKED_PEAK_RATIO

GROWTH = 1.2
# What the optimiser and the host compiler take at most, as a share of the front end's peak.
LATER_STEPS_SHARE = 0.6
# What the host's front end takes beside cicc's, as a share of that.
HOST_PASS_SHARE = 0.4


class State(enum.Enum):
    """WAITING -> RUNNING -> PAST_PEAK -> ENDED. A job that is stopped goes through STOPPING, and may wait again."""

    WAITING = "waiting"
    RUNNING = "running"
    PAST_PEAK = "past its memory peak"
    STOPPING = "stopping"
    ENDED = "ended"


@dataclass(eq=False)
class Ticket:
    """The fate of items that may share units, however they are split.

    While its jobs wait, a `flexible` ticket may be packed again. The units of a `rigid` one are never split to save
    memory or time, because the bytes of a release must not depend on the machine. With `may_fork`, members that
    cannot be fused become a forked unit. Somebody waits for the items that are `wanted`, by their orders. The
    others have only idle cores if the ticket `is_guess`, and are dropped once it `is_withdrawn`.
    """

    unit: Unit
    flexible: bool = False
    rigid: bool = False
    may_fork: bool = False
    compiled: list[Unit] = field(default_factory=list)
    split_by_error: bool = False
    wanted: set[int] = field(default_factory=set)
    is_guess: bool = False
    is_withdrawn: bool = False
    # Its jobs that are in a queue, by the orders of their members.
    waiting: dict[int, "Job"] = field(default_factory=dict)
    # The orders of the items that are compiled, have failed for good or were dropped.
    ended: set[int] = field(default_factory=set)

    def has_settled(self, order: int) -> bool:
        return order in self.ended


@dataclass(eq=False)
class Job:
    """One unit on its way through the pool. It is `fresh` until a failure or a check has decided its members."""

    unit: Unit
    ticket: Ticket
    priority: int = 0
    fresh: bool = True
    state: State = State.WAITING
    floor_bytes: int = 0
    setbacks: int = 0
    tries_alone: int = 0
    resubmissions: int = 0
    # When it last ran short of memory.
    set_back_at: float = 0.0
    # The rest describes the current attempt.
    number: int = 0
    demand: Demand = field(default_factory=lambda: Demand(0, 0))
    is_measured: bool = False
    waits_as_guess: bool = False
    began: float = 0.0
    began_beside_others: bool = False
    peak_passed: float | None = None
    extra_cores: int = 0
    used_bytes: int = 0
    peak_bytes: int = 0
    # Set when it is stopped in order to be split into so many parts.
    split_into: int = 0

    @property
    def is_wanted(self) -> bool:
        return any(member.order in self.ticket.wanted for member in self.unit.members)

    @property
    def is_guess(self) -> bool:
        return self.ticket.is_guess and not self.is_wanted

    @property
    def is_cancelled(self) -> bool:
        return self.ticket.is_withdrawn and not self.is_wanted

    @property
    def can_split(self) -> bool:
        return len(self.unit.members) > 1 and not self.ticket.rigid

    def bytes_for_extra_core(self, ordinal: int) -> int:
        """The first runs the host's pass beside the device's, and the next ones each run another architecture.

        In a forked unit, each may run any step of another member.
        """
        is_light = self.state is State.PAST_PEAK or ordinal > max(len(self.unit.recipe.targets), 1)
        if self.unit.is_forked:
            return int(self.demand.peak_bytes / (FORKED_PEAK_RATIO if is_light else 1))
        if is_light:
            return 0
        return int(self.demand.peak_bytes * (HOST_PASS_SHARE if ordinal == 1 else 1))

    @property
    def claim_bytes(self) -> int:
        """The memory that is kept for it. A job that has outgrown its prediction is assumed to grow further."""
        extra_bytes = sum(map(self.bytes_for_extra_core, range(1, self.extra_cores + 1)))
        if self.state is State.PAST_PEAK:
            return max(int(self.used_bytes * GROWTH), int(self.peak_bytes * LATER_STEPS_SHARE) + extra_bytes)
        predicted = self.demand.peak_bytes + extra_bytes
        return predicted if self.peak_bytes <= predicted else int(self.peak_bytes * GROWTH)

    def seconds_left(self, now: float) -> float:
        """A job that is late is taken to need half as long again as it has run."""
        elapsed = now - self.began
        return max(self.demand.seconds - elapsed, (elapsed - self.demand.seconds * 0.8) / 2)
