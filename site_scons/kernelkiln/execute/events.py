"""What happens during a build. The report layer decides how it looks."""

import enum
from dataclasses import dataclass

from kernelkiln.execute.outcome import Attempt
from kernelkiln.plan.costs import Demand
from kernelkiln.plan.model import Instance, Unit


class Cause(enum.Enum):
    ERROR = "error"
    CRASH = "crash"
    MEMORY = "memory"
    DISK = "disk"
    EXECUTOR = "executor"


@dataclass(frozen=True)
class Started:
    job: int
    time: float
    unit: Unit
    demand: Demand
    command: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ended:
    """`next_step` says what the pool does about an attempt that neither succeeded nor failed for good."""

    job: int
    time: float
    unit: Unit
    attempt: Attempt
    next_step: str = ""


@dataclass(frozen=True)
class Failed:
    """`shared` means that the error lies in code that all the culprits include."""

    unit: Unit
    culprits: tuple[Instance, ...]
    cause: Cause
    log: str
    shared: bool = False
    needed_bytes: int = 0
    available_bytes: int = 0


@dataclass(frozen=True)
class Tick:
    time: float
    used_bytes: int
    limit_bytes: int
    running: int
    seconds_left: float
    waiting_for_memory: bool


@dataclass(frozen=True)
class Noted:
    text: str


@dataclass(frozen=True)
class Restored:
    """A unit came from the cache."""

    unit: Unit


Event = Started | Ended | Failed | Tick | Noted | Restored
