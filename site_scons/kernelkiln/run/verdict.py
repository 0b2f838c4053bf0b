"""What a run's service makes of it, besides the command's own status."""

import enum
from dataclasses import dataclass, field


class Verdict(enum.IntEnum):
    """The service's exit status, which native/front.c reads. `CHECK_FAILED` counts only if the command succeeded."""

    AS_THE_COMMAND = 0
    CHECK_FAILED = 10
    SHARE_DONE = 11
    OUT_OF_TIME = 12
    FAILED = 13


@dataclass
class Tally:
    """What became of the compilers that asked. `too_late` and `of_other_shards` have the sources of those held."""

    for_gpus: int = 0
    probes: int = 0
    delivered: int = 0
    turns: int = 0
    of_other_shards: list[str] = field(default_factory=list)
    too_late: list[str] = field(default_factory=list)
