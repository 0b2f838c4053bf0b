"""The course of the last build that compiled anything, kept for `kernelkiln report`."""

import contextlib
from pathlib import Path
from typing import Literal

import msgspec

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import write_atomic
from kernelkiln.schedule.events import Ended, Event, Restored, Started, Tick

MAX_SAMPLES = 4000


class ActionEntry(msgspec.Struct, array_like=True):
    """One action of a job, and the position of the member that it served alone."""

    load: str
    member: int | None
    began: float
    ended: float


class JobEntry(msgspec.Struct):
    """One attempt at a unit."""

    unit: str
    family: str
    arch: str
    members: list[str]
    began: float
    predicted_seconds: float
    predicted_bytes: int
    fixed_seconds: float
    ended: float = 0.0
    ending: str = "stopped"
    next_step: str = ""
    peak_bytes: int = 0
    cpu_seconds: float = 0.0
    host: str = ""
    actions: list[ActionEntry] = []


class Moment(msgspec.Struct, array_like=True):
    """The pool at one time."""

    time: float
    used_bytes: int
    limit_bytes: int
    running: int
    waiting_for_memory: bool


class Journal(msgspec.Struct):
    """The timeline of one build, from which its report is made."""

    format: Literal[1]
    library: str
    cuda: str
    targets: list[str]
    cores: int
    memory_bytes: int
    restored_units: int = 0
    jobs: list[JobEntry] = []
    moments: list[Moment] = []


class JournalKeeper:
    """Fills a journal from a build's events."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._running: dict[int, JobEntry] = {}
        self._gap_seconds = 0.0

    def record(self, event: Event) -> None:
        journal = self.journal
        if isinstance(event, Started):
            unit, (seconds, peak_bytes, _) = event.unit, event.demand
            family, arch = unit.recipe.group, unit.recipe.arch
            self._running[event.job] = JobEntry(
                str(unit), family, arch, unit.names, event.time, seconds, peak_bytes, event.fixed_seconds
            )
        elif isinstance(event, Ended):
            job, attempt = self._running.pop(event.job), event.attempt
            job.ended, job.ending, job.next_step = event.time, attempt.ending.value, event.next_step
            job.peak_bytes, job.cpu_seconds, job.host = attempt.peak_bytes, attempt.cpu_seconds, attempt.host
            for load, member, *times in event.spans:
                job.actions.append(ActionEntry(load.value, member, *(round(time, 2) for time in times)))
            journal.jobs.append(job)
        elif isinstance(event, Restored):
            journal.restored_units += 1
        elif isinstance(event, Tick) and (
            not journal.moments or event.time - journal.moments[-1].time >= self._gap_seconds
        ):
            moment = Moment(event.time, event.used_bytes, event.limit_bytes, event.running, event.waiting_for_memory)
            journal.moments.append(moment)
            if len(journal.moments) > MAX_SAMPLES:
                journal.moments, self._gap_seconds = journal.moments[::2], 2 * event.time / MAX_SAMPLES

    def save(self, path: Path) -> None:
        if self.journal.jobs:
            with contextlib.suppress(OSError):
                write_atomic(path, msgspec.json.encode(self.journal))


def read_journal(path: Path) -> Journal:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Journal)
    except (FileNotFoundError, msgspec.DecodeError):
        raise KilnError(
            f"no compile is recorded in {path.parents[2]}; run scons first, or `kernelkiln run`, "
            "or name a folder with build="
        ) from None
