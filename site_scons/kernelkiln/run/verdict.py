"""What a run's service makes of it, besides the command's own status."""

import enum
from collections import Counter
from dataclasses import dataclass, field

from kernelkiln.base.quantities import count

MOST_REASONS_SHOWN = 8


class Verdict(enum.IntEnum):
    """The service's exit status, which native/front.c reads."""

    AS_THE_COMMAND = 0
    FOUND_DIFFERENCES = 10
    SHARE_DONE = 11
    OUT_OF_TIME = 12


@dataclass
class Tally:
    """What became of the compilers that asked. `uncached` counts them by reason, and `too_late` has their sources."""

    for_gpus: int = 0
    delivered: int = 0
    turns: int = 0
    failed: int = 0
    of_other_shards: int = 0
    too_late: list[str] = field(default_factory=list)
    uncached: Counter[str] = field(default_factory=Counter)

    def uncached_lines(self) -> list[str]:
        reasons = self.uncached.most_common()
        lines = [f"not cached, {count(number, 'compile')}: {why}" for why, number in reasons[:MOST_REASONS_SHOWN]]
        if rest := sum(number for _, number in reasons[MOST_REASONS_SHOWN:]):
            lines.append(f"not cached, {count(rest, 'compile')}: for other reasons")
        return lines
