"""What a run's service makes of it, besides the command's own status."""

import enum
from dataclasses import dataclass, field


class Verdict(enum.IntEnum):
    """The service's exit status, which native/front.c reads."""

    AS_THE_COMMAND = 0
    CHECK_FAILED = 10
    SHARE_DONE = 11
    OUT_OF_TIME = 12


@dataclass
class Tally:
    """What became of the compilers that asked. `too_late` has their sources."""

    for_gpus: int = 0
    delivered: int = 0
    turns: int = 0
    failed: int = 0
    of_other_shards: int = 0
    too_late: list[str] = field(default_factory=list)
