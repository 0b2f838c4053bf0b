"""How one attempt at a compile ended."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelkiln.model.action import Inputs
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


class Ending(str, enum.Enum):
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


class MemberAnswer(NamedTuple):
    """One member of a unit. `inputs` are those that only some members have, and `log` is about it alone.

    `flaw` says why its result must not be cached. The seconds are those of the tasks that served it alone.
    A stand-in also gives the `headers` for a depfile. The other fields are those of its `Product`.
    """

    log: str
    inputs: Inputs
    flaw: str
    work_seconds: float
    own_seconds: float
    headers: str = ""
    reused_steps: int = 0
    has_compiled: bool = True
    cut_from: int = 1
    pieces: int = 1
    why_whole: str = ""


class StepOutput(NamedTuple):
    """What one of a compiler's steps, named by its `load`, has printed. `status` is None if it has not run."""

    load: str
    text: str
    status: int | None


class Diagnosis(NamedTuple):
    """The `steps` of a compile that has found an error in its source, which holds for as long as the `inputs` do.

    `headers` are for a depfile, and None if the compiler would have written none.
    """

    steps: Sequence[StepOutput]
    inputs: Inputs
    headers: str | None


class Attempt(NamedTuple):
    """One run of a compile. `measured` is false if a launcher hid the work.

    `work_seconds` is what the steps would take one after another, and `own_seconds` the part of it that optimises and
    assembles kernels, which no unit can share. All members have the `inputs`. `log` has all messages, and `shared_log`
    those of the tasks that served all. The times of the `steps` count from the compile's start.
    """

    ending: Ending
    log: str = ""
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_bytes: int = 0
    measured: bool = False
    inputs: Inputs = {}  # noqa: RUF012
    host: str = ""
    work_seconds: float = 0.0
    own_seconds: float = 0.0
    shared_log: str = ""
    refusal: Refusal | None = None
    members: Sequence[MemberAnswer] = ()
    steps: Sequence[Timed] = ()
    trace: Trace = {}  # noqa: RUF012
    diagnosis: Diagnosis | None = None
    # The part of `cpu_seconds` that went into the compilers, and not into the worker itself.
    compiler_seconds: float = 0.0

    @property
    def pieces(self) -> int:
        return max((member.pieces for member in self.members), default=1)

    @property
    def why_whole(self) -> str:
        return next((member.why_whole for member in self.members if member.why_whole), "")

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Attempt":
        plain = cls(*fields)
        diagnosis = plain.diagnosis and Diagnosis(*plain.diagnosis)
        return plain._replace(
            diagnosis=diagnosis and diagnosis._replace(steps=[StepOutput(*step) for step in diagnosis.steps]),
            ending=Ending(plain.ending),
            refusal=plain.refusal and Refusal(*plain.refusal),
            members=[MemberAnswer(*member) for member in plain.members],
            steps=[Timed(*step) for step in plain.steps],
        )
