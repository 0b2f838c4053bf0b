"""The engine's events as a live block in a terminal, or as plain lines in a log."""

import shlex
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Sequence

from kernelkiln.base.quantities import count, show_seconds, show_size, some
from kernelkiln.compilers.gcc.lookups import SYSTEM_FOLDERS
from kernelkiln.engine.budget import Budget
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.items import Kind, Recipe, Unit
from kernelkiln.model.outcome import Attempt, Ending, MemberAnswer
from kernelkiln.model.plan import Plan
from kernelkiln.report.condense import messages
from kernelkiln.report.console import Console
from kernelkiln.report.countdown import Countdown
from kernelkiln.report.failures import Describe, describe_failure
from kernelkiln.schedule.events import (
    Cause,
    Ended,
    Event,
    Failed,
    MemberCompiled,
    Noted,
    Queued,
    Restored,
    Started,
    Tick,
)

HEARTBEAT_SECONDS = 30
MAX_WARNINGS_SHOWN = 20
MAX_JOBS_SHOWN = 8


def budget_line(budget: Budget) -> str:
    farm = f", and {count(budget.capacity.slots, 'slot')} of a farm" if budget.capacity.slots else ""
    return (
        f"budget {show_size(budget.memory_bytes)} (from {budget.memory_origin}), "
        f"{count(budget.capacity.cores, 'job')} at once (from {budget.cores_origin}){farm}"
    )


def _is_foreign(place: str, workspace: Workspace) -> bool:
    """Whether a message is about the system's headers, or those of a library that the build itself added."""
    libraries = (f"{folder}/" for name, folder in workspace.paths.roots.items() if name in workspace.paths.relocatable)
    return place.startswith((*SYSTEM_FOLDERS, "/usr/lib/", f"{workspace.toolkit.root}/", *libraries))


def _in_pieces(attempt: Attempt) -> str:
    return f", in {attempt.pieces} pieces" if attempt.pieces > 1 else ""


class Progress:
    """Tells how the builds of a process go. Errors and warnings are shown only for plans that it `follow`s.

    `sees_ahead` says whether the pool knows the work to come. While it does not, no time left is given.
    The `opening` line is held back until something is compiled.
    """

    def __init__(
        self,
        console: Console,
        budget: Budget,
        verbose: bool,
        noun: str = "instance",
        sees_ahead: Callable[[], bool] = lambda: True,
        opening: str = "",
    ) -> None:
        self._sees_ahead, self._opening = sees_ahead, opening
        self._console, self._on_cluster, self._verbose, self._noun = console, bool(budget.cluster), verbose, noun
        self._followed: dict[Recipe, tuple[Workspace, Describe]] = {}
        self.total = self.compiled = self.units = self.fused = self.forked = self.restored = self.retries = 0
        self._peak_bytes = self._reused_steps = self._rebuilt = 0
        self._running: dict[int, Started] = {}
        self._tick: Tick | None = None
        self._countdown = Countdown()
        self._spoke = 0.0
        self._began = time.monotonic()
        self._warnings: Counter[str] = Counter()
        self._warnings_shown = 0
        self._whys_whole: set[str] = set()
        self._warned_in: Workspace | None = None
        self._errors: dict[object, list[str]] = {}

    @property
    def failed_nodes(self) -> set[str]:
        return {node for nodes in self._errors.values() for node in nodes}

    def follow(self, plan: Plan, workspace: Workspace, describe: Describe) -> None:
        self._followed.update((item.recipe, (workspace, describe)) for item in plan.wanted)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Queued):
            self.total += event.items
            self._countdown = Countdown()
        elif isinstance(event, Started):
            self._running[event.job] = event
            if self._opening:
                self._console.say(self._opening)
                self._opening = ""
            if self._verbose:
                self._console.text(shlex.join(event.command))
        elif isinstance(event, Ended):
            self._ended(event)
        elif isinstance(event, MemberCompiled):
            self._member_compiled(event)
        elif isinstance(event, Tick):
            self._ticked(event)
        elif isinstance(event, Failed):
            self._failed(event)
        elif isinstance(event, Restored):
            self.restored += len(event.unit.members)
        elif isinstance(event, Noted):
            self._console.say(event.text)

    def _state(self) -> str:
        tick = self._tick
        if tick is None:
            return ""
        left = "time left unknown"
        if tick.seconds_left is not None and self._sees_ahead():
            told_seconds = None if tick.is_overdue else self._countdown.tell(tick.seconds_left)
            left = "longer than expected" if told_seconds is None else f"about {show_seconds(told_seconds)} left"
        if tick.awaited and len(self._running) + (self.compiled + len(tick.awaited.members) < self.total) > 1:
            left += f"; the end waits for {tick.awaited}"
        if self._on_cluster:
            return left
        return f"{show_size(tick.used_bytes)} of {show_size(tick.limit_bytes)} in use, {left}"

    def _line(self, text: str, now: float) -> None:
        self._spoke, total = now, max(self.total, self.compiled)
        self._console.text(f"[{self.compiled:{len(str(total))}}/{total}] {text}")

    def _member_compiled(self, event: MemberCompiled) -> None:
        (member,), unit = event.attempt.members, Unit((event.item,))
        self.compiled, self.forked = self.compiled + 1, self.forked + member.has_compiled
        text = f"compiled {unit} in {show_seconds(member.work_seconds)}, forked{_in_pieces(event.attempt)}"
        self._say_compiled(self._with_steps(text, unit, [member]), event.time)
        self._say_why_whole(unit, event.attempt, event.time)
        if followed := self._followed.get(event.item.recipe):
            self._warn(event.attempt.log, followed[0])

    def _say_why_whole(self, unit: Unit, attempt: Attempt, now: float) -> None:
        """A flag would give the same line for every file."""
        if attempt.why_whole and attempt.why_whole not in self._whys_whole:
            self._whys_whole.add(attempt.why_whole)
            self._line(f"{unit} was compiled whole: {attempt.why_whole}", now)

    def _with_steps(self, text: str, unit: Unit, members: Sequence[MemberAnswer]) -> str:
        steps, rebuilt = sum(each.reused_steps for each in members), sum(not each.has_compiled for each in members)
        self._reused_steps, self._rebuilt = self._reused_steps + steps, self._rebuilt + rebuilt
        if members and rebuilt == len(members):
            return f"rebuilt {unit} from {count(steps, 'cached step')}"
        return f"{text}, with {count(steps, 'cached step')}" if steps else text

    def _say_compiled(self, text: str, now: float) -> None:
        with_state = self._tick and self._running and not self._console.is_terminal
        self._line(f"{text}; {self._state()}" if with_state else text, now)

    def _compiled(self, event: Ended) -> None:
        attempt = event.attempt
        members = [member for position, member in enumerate(attempt.members) if position not in event.stored]
        self.compiled, self.units = self.compiled + len(event.unit.members) - len(event.stored), self.units + 1
        sharing = sum(member.has_compiled for member in members)
        self.fused += sharing if event.unit.is_fused and sharing > 1 else 0
        self.forked += sharing if event.unit.is_forked else 0
        if event.stored and not members:
            return
        text = f"compiled {event.unit} in {show_seconds(attempt.seconds)} and {show_size(attempt.peak_bytes)}"
        text = self._with_steps(text + ", forked" * event.unit.is_forked + _in_pieces(attempt), event.unit, members)
        if self._on_cluster:
            text += f" on {attempt.host}"
        self._say_compiled(text, event.time)
        self._say_why_whole(event.unit, attempt, event.time)
        if followed := self._followed.get(event.unit.recipe):
            self._warn(attempt.log, followed[0])

    def _warn(self, log: str, workspace: Workspace) -> None:
        """Warnings in the libraries' headers are only counted: their users can do nothing about them."""
        for key, (text, times) in messages(log, "warning").items():
            is_foreign = _is_foreign(key, workspace)
            if key not in self._warnings and not is_foreign and self._warnings_shown < MAX_WARNINGS_SHOWN:
                self._console.text(textwrap.indent(text, "  "))
                self._warnings_shown += 1
            self._warnings[key] += times
            self._warned_in = workspace

    def _ended(self, event: Ended) -> None:
        del self._running[event.job]
        attempt = event.attempt
        if attempt.ending is Ending.COMPILED and event.unit.recipe.kind is not Kind.COMMAND:
            self._compiled(event)
        elif event.next_step:
            self.retries += attempt.ending is not Ending.FUSION_REFUSED
            endings = {
                Ending.ERROR: "failed",
                Ending.EXHAUSTED: "ran out of memory",
                Ending.CRASHED: "crashed",
                Ending.LOST: "was lost",
                Ending.FUSION_REFUSED: "is not fused",
            }
            happened = endings.get(attempt.ending, f"was {attempt.ending.value} at {show_size(attempt.peak_bytes)}")
            self._line(f"{event.unit} {happened}; {event.next_step}", event.time)

    def _ticked(self, tick: Tick) -> None:
        self._tick, self._peak_bytes = tick, max(self._peak_bytes, tick.used_bytes)
        if self._console.is_terminal:
            jobs = [f"  {job.unit}  {show_seconds(tick.time - job.time)}" for job in self._running.values()]
            if len(jobs) > MAX_JOBS_SHOWN:
                jobs[MAX_JOBS_SHOWN:] = [f"  and {len(jobs) - MAX_JOBS_SHOWN} more"]
            self._console.status(self.compiled, self.total, f"{self.compiled}/{self.total}, {self._state()}", jobs)
        elif tick.time - self._spoke >= HEARTBEAT_SECONDS:
            waiting = ", more wait for memory" if tick.waiting_for_memory else ""
            text = f"{count(tick.running, 'unit')} compiling{waiting}; {self._state()}"
            if oldest := next(iter(self._running.values()), None):
                text += (
                    ""
                    if str(oldest.unit) in text
                    else f"; {oldest.unit} has run for {show_seconds(tick.time - oldest.time)}"
                )
            self._line(text, tick.time)

    def _failed(self, failure: Failed) -> None:
        said = tuple(messages(failure.log, "error")) if failure.cause in (Cause.ERROR, Cause.CRASH) else ()
        key, followed = (failure.cause, said), self._followed.get(failure.unit.recipe)
        if followed and key not in self._errors:
            self._console.error(describe_failure(failure, *followed))
        self._errors.setdefault(key, []).extend(culprit.node for culprit in failure.culprits)

    def finish(self, interrupted: bool = False, more: str = "", last: str = "") -> None:
        """The closing lines. `more` follows what was compiled, and `last` ends the line."""
        console = self._console
        console.end_status()
        if workspace := self._warned_in:
            kinds, times = count(len(self._warnings), "distinct warning"), count(sum(self._warnings.values()), "time")
            console.say(
                f"{kinds}, {times} in all; the full logs are in {workspace.argument(workspace.folders.object_root)}"
            )
        for nodes in self._errors.values():
            if len(nodes) > 1:
                shown = some(nodes, 5 if len(nodes[0]) < 40 else 1)
                console.say(f"{count(len(nodes), self._noun)} failed with the same error: {shown}")
        parts = [f"compiled {count(self.compiled, self._noun)} in {count(self.units, 'unit')}{more}"]
        if self._reused_steps:
            parts.append(f"reused {count(self._reused_steps, 'step')}")
        if self._rebuilt:
            parts.append(f"rebuilt {count(self._rebuilt, self._noun)} from cached steps")
        if self.restored:
            parts.append(f"took {self.restored} from the cache")
        if self._errors:
            parts.append(f"{sum(map(len, self._errors.values()))} failed")
        if self.retries:
            parts.append(f"retried {count(self.retries, 'time')}")
        text = f"{', '.join(parts)}; {show_seconds(time.monotonic() - self._began)}"
        if self._peak_bytes:
            text += f", at most {show_size(self._peak_bytes)} in use"
        text += f"; {last}" if last else ""
        console.say(f"interrupted; finished units are kept: {text}" if interrupted else text)
