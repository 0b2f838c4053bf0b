"""What a shard knows of the others. It is pure: the time is given.

Each shard writes its `Status` into the store again and again. Clocks differ and old builds leave theirs behind, so
only a status that is seen to change says that a shard is alive.
"""

import enum
from dataclasses import dataclass, field

import msgspec

# Shards write their status more rarely as a build gets longer.
LEAST_BEAT_SECONDS, MOST_BEAT_SECONDS, BEAT_SHARE = 1.2, 20.0, 0.01
# A shard has died when it has been silent for this long, and this many beats more.
SILENT_SECONDS, SILENT_BEATS = 15.0, 4
# Another shard may need this long to reach the first divided file, or twice what this one needed.
LEAST_ARRIVAL_SECONDS, MOST_ARRIVAL_SECONDS = 6.0, 600.0
# All have heard all that there is to hear after this many beats.
ROUND_TRIP_BEATS = 3


class State(str, enum.Enum):
    """One that is `WAITING` has nothing to do but wait for others."""

    WORKING = "working"
    WAITING = "waiting"
    ENDED = "ended"


class Status(msgspec.Struct):
    """The `beat` counts up within one `run`. Compiles that are `done` are in the store, and `begun` ones will be."""

    run: str
    beat: int
    state: State
    done: list[str]
    begun: list[str]


class Advice(enum.Enum):
    """For a compile of another shard. To `GO_ON` is to take it from the store, or else to compile it here."""

    WAIT = enum.auto()
    GO_ON = enum.auto()
    STOP = enum.auto()


@dataclass
class _Run:
    """One that has been seen alive. Two builds of the same files may each have a shard of one number."""

    status: Status
    heard_at: float
    done: set[str] = field(default_factory=set)


class Peers:
    """Times count from the start of this shard's run."""

    def __init__(self) -> None:
        self._last_read: dict[tuple[str, int], Status | None] = {}
        self._runs: dict[int, dict[str, _Run]] = {}
        self._expected_until: dict[bool, float] = {}
        self._news_at = 0.0

    @staticmethod
    def beat_seconds(now: float) -> float:
        return min(max(now * BEAT_SHARE, LEAST_BEAT_SECONDS), MOST_BEAT_SECONDS)

    def expect(self, is_lone: bool, now: float) -> None:
        """This shard has reached a divided file. A lone one may be a feature test, long before the others."""
        patience_seconds = min(max(0 if is_lone else 2 * now, LEAST_ARRIVAL_SECONDS), MOST_ARRIVAL_SECONDS)
        self._expected_until.setdefault(is_lone, now + patience_seconds)

    def note_work(self, now: float) -> None:
        """This shard has something else to do than wait."""
        self._news_at = now

    def hear(self, key: str, number: int, status: Status | None, now: float) -> None:
        before, self._last_read[key, number] = self._last_read.get((key, number), status), status
        if status is None or status == before:
            return
        known = self._runs.get(number, {}).get(status.run)
        if known and known.status.beat >= status.beat:
            return
        if not known or status.state is State.WORKING or len(status.done) > len(known.done):
            self._news_at = now
        self._runs.setdefault(number, {})[status.run] = _Run(status, now, set(status.done))

    def _alive(self, number: int, now: float) -> list[_Run]:
        silent_since = now - SILENT_SECONDS - SILENT_BEATS * self.beat_seconds(now)
        runs = self._runs.get(number, {}).values()
        return [run for run in runs if run.status.state is not State.ENDED and run.heard_at > silent_since]

    def advice(self, owner: int, name: str, is_lone: bool, asked_at: float, now: float) -> Advice:
        """If all shards wait for each other, each goes on by itself. So does one whose lone file nobody has begun."""
        round_trip_seconds, alive = ROUND_TRIP_BEATS * self.beat_seconds(now), self._alive(owner, now)
        if any(name in run.done for run in self._runs.get(owner, {}).values()):
            return Advice.GO_ON
        if not alive:
            if owner not in self._runs and now < self._expected_until.get(is_lone, 0):
                return Advice.WAIT
            return Advice.GO_ON if is_lone else Advice.STOP
        if is_lone and not any(name in run.status.begun for run in alive):
            return Advice.GO_ON if now > max(asked_at + round_trip_seconds, self._expected_until[True]) else Advice.WAIT
        is_at_work = any(run.status.state is State.WORKING for each in self._runs for run in self._alive(each, now))
        return Advice.WAIT if is_at_work or now < max(self._news_at, asked_at) + round_trip_seconds else Advice.GO_ON
