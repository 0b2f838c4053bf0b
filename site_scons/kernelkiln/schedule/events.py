"""What happens during a build. The report layer decides how it looks."""

import enum
from collections.abc import Collection
from dataclasses import dataclass

from kernelkiln.model.items import Item, Unit
from kernelkiln.model.outcome import Attempt, Diagnosis
from kernelkiln.model.plan import Demand


class Cause(enum.Enum):
    """Why items failed for good."""

    ERROR = "error"
    CRASH = "crash"
    MEMORY = "memory"
    DISK = "disk"
    EXECUTOR = "executor"
    DEADLINE = "deadline"


@dataclass(frozen=True)
class Queued:
    """So many more items are to be compiled, or fewer."""

    items: int


@dataclass(frozen=True)
class Started:
    """An attempt at a unit began."""

    job: int
    time: float
    unit: Unit
    demand: Demand
    command: tuple[str, ...] = ()
    fixed_seconds: float = 0.0
    # Whether the demand comes from an earlier compile of the same files.
    is_measured: bool = False


@dataclass(frozen=True)
class Ended:
    """An attempt ended. `next_step` says what the pool does if it neither succeeded nor failed for good.

    The members at the positions in `stored` had their objects earlier.
    """

    job: int
    time: float
    unit: Unit
    attempt: Attempt
    next_step: str = ""
    stored: Collection[int] = ()


@dataclass(frozen=True)
class MemberCompiled:
    """A member of a forked unit has its object, while the unit goes on."""

    job: int
    time: float
    item: Item
    attempt: Attempt


@dataclass(frozen=True)
class Failed:
    """Items will get no object. `shared` means that the error lies in code that all the culprits include."""

    unit: Unit
    culprits: tuple[Item, ...]
    cause: Cause
    log: str
    shared: bool = False
    needed_bytes: int = 0
    available_bytes: int = 0
    diagnosis: Diagnosis | None = None


@dataclass(frozen=True)
class Tick:
    """The pool now. `seconds_left` is None while it would be only a guess.

    The build's end waits for `awaited`. If that `is_overdue`, nothing tells when it will end.
    """

    time: float
    used_bytes: int
    limit_bytes: int
    running: int
    seconds_left: float | None
    waiting_for_memory: bool
    awaited: Unit | None = None
    is_overdue: bool = False


@dataclass(frozen=True)
class Noted:
    """Something that the user should know."""

    text: str


@dataclass(frozen=True)
class Restored:
    """A unit came from the cache."""

    unit: Unit


Event = Queued | Started | Ended | MemberCompiled | Failed | Tick | Noted | Restored
