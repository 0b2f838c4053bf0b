"""How one attempt at a compile ended."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelkiln.model.action import Inputs
from kernelkiln.model.assignment import MemberAnswer
from kernelkiln.model.timing import Timed, Trace


class Refusal(NamedTuple):
    """The members, by position, that may stay together, and why not all may."""

    parts: list[list[int]]
    reason: str


class Refused(Exception):
    """The members may not share this unit."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal

    @classmethod
    def all_alone(cls, members: int, reason: str) -> "Refused":
        return cls(Refusal([[position] for position in range(members)], reason))


class Ending(enum.Enum):
    """The ways in which an attempt can end."""

    COMPILED = "compiled"
    ERROR = "error"
    CRASHED = "crashed"
    KILLED = "killed"
    EXHAUSTED = "out of memory"
    STOPPED = "stopped"
    LOST = "lost"
    DISK_FULL = "disk full"
    EXECUTOR_FAILED = "refused"
    FUSION_REFUSED = "not fused"


@dataclass(frozen=True)
class Attempt:
    """One run of a compile, with the fields of a worker's `Answer`. `measured` is false if a launcher hid the work."""

    ending: Ending
    log: str = ""
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_bytes: int = 0
    measured: bool = False
    inputs: Inputs = field(default_factory=dict)
    host: str = ""
    status: int = 1
    work_seconds: float = 0.0
    own_seconds: float = 0.0
    shared_log: str = ""
    refusal: Refusal | None = None
    members: tuple[MemberAnswer, ...] = ()
    steps: tuple[Timed, ...] = ()
    trace: Trace = field(default_factory=dict)
