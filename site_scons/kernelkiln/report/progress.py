"""A build's events as a live block in a terminal, or as plain lines in a log."""

import shlex
import textwrap
import time
from collections import Counter

from kernelkiln.base.quantities import count, show_seconds, show_size, some
from kernelkiln.driver.planning import Plan
from kernelkiln.execute.events import Cause, Ended, Event, Failed, Noted, Restored, Started, Tick
from kernelkiln.execute.outcome import Ending
from kernelkiln.report.condense import messages
from kernelkiln.report.console import Console
from kernelkiln.report.failures import describe_failure

HEARTBEAT_SECONDS = 30
MAX_WARNINGS_SHOWN = 20
MAX_JOBS_SHOWN = 8


class Progress:
    def __init__(self, plan: Plan, console: Console) -> None:
        self._plan, self._console = plan, console
        self._total = sum(len(unit.members) for unit in plan.units)
        self._compiled = self._units = self._restored = self._retries = self._peak_bytes = 0
        self._running: dict[int, Started] = {}
        self._tick: Tick | None = None
        self._spoke = 0.0
        self._began = time.monotonic()
        self._warnings: Counter[str] = Counter()
        self._errors: dict[object, list[str]] = {}

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started):
            self._running[event.job] = event
            if self._plan.context.settings.verbose:
                self._console.text(shlex.join(event.command))
        elif isinstance(event, Ended):
            self._ended(event)
        elif isinstance(event, Tick):
            self._ticked(event)
        elif isinstance(event, Failed):
            self._failed(event)
        elif isinstance(event, Restored):
            self._restored += len(event.unit.members)
        elif isinstance(event, Noted):
            self._console.say(event.text)

    def _state(self) -> str:
        tick = self._tick
        if tick is None:
            return ""
        memory = f"{show_size(tick.used_bytes)} of {show_size(tick.limit_bytes)} in use, "
        return memory * (not self._plan.planner.room.cluster) + f"about {show_seconds(tick.seconds_left)} left"

    def _line(self, text: str, now: float) -> None:
        self._spoke, total = now, max(self._total, self._compiled)
        self._console.text(f"[{self._compiled:{len(str(total))}}/{total}] {text}")

    def _ended(self, event: Ended) -> None:
        del self._running[event.job]
        attempt = event.attempt
        if attempt.ending is Ending.COMPILED:
            self._compiled, self._units = self._compiled + len(event.unit.members), self._units + 1
            where = f" on {attempt.host}" if self._plan.planner.room.cluster else ""
            state = f"; {self._state()}" if self._tick and self._running and not self._console.is_terminal else ""
            cost = f"{show_seconds(attempt.seconds)} and {show_size(attempt.peak_bytes)}"
            self._line(f"compiled {event.unit} in {cost}{where}{state}", event.time)
            for key, (text, times) in messages(attempt.log, "warning").items():
                if key not in self._warnings and len(self._warnings) < MAX_WARNINGS_SHOWN:
                    self._console.text(textwrap.indent(text, "  "))
                self._warnings[key] += times
        elif event.next_step:
            self._retries += 1
            what = {Ending.ERROR: "failed", Ending.EXHAUSTED: "ran out of memory", Ending.CRASHED: "crashed"}
            happened = what.get(attempt.ending, f"was {attempt.ending.value} at {show_size(attempt.peak_bytes)}")
            self._line(
                f"{event.unit} {'was lost' if attempt.ending is Ending.LOST else happened}; {event.next_step}",
                event.time,
            )

    def _ticked(self, tick: Tick) -> None:
        self._tick, self._peak_bytes = tick, max(self._peak_bytes, tick.used_bytes)
        if self._console.is_terminal:
            jobs = [f"  {job.unit}  {show_seconds(tick.time - job.time)}" for job in self._running.values()]
            jobs[MAX_JOBS_SHOWN:] = [f"  and {len(jobs) - MAX_JOBS_SHOWN} more"] * (len(jobs) > MAX_JOBS_SHOWN)
            self._console.status(self._compiled, self._total, f"{self._compiled}/{self._total}, {self._state()}", jobs)
        elif tick.time - self._spoke >= HEARTBEAT_SECONDS:
            waiting = ", more wait for memory" * tick.waiting_for_memory
            self._line(f"{count(tick.running, 'unit')} compiling{waiting}; {self._state()}", tick.time)

    def _failed(self, failure: Failed) -> None:
        said = tuple(messages(failure.log, "error")) if failure.cause in (Cause.ERROR, Cause.CRASH) else ()
        key = (failure.cause, said)
        if key not in self._errors:
            self._console.error(describe_failure(failure, self._plan.context))
        self._errors.setdefault(key, []).extend(culprit.node for culprit in failure.culprits)

    def finish(self, interrupted: bool = False) -> None:
        console = self._console
        console.end_status()
        if total := sum(self._warnings.values()):
            logs = self._plan.context.argument(self._plan.context.layout.build / "obj")
            kinds = count(len(self._warnings), "distinct warning")
            console.say(f"{kinds}, {count(total, 'time')} in all; the full logs are in {logs}")
        for nodes in self._errors.values():
            if len(nodes) > 1:
                console.say(
                    f"{len(nodes)} instances failed with the same error: {some(nodes, 5 if len(nodes[0]) < 40 else 1)}"
                )
        parts = [f"compiled {count(self._compiled, 'instance')} in {count(self._units, 'unit')}"]
        parts += [f"took {self._restored} from the cache"] * bool(self._restored)
        parts += [f"{sum(map(len, self._errors.values()))} failed"] * bool(self._errors)
        parts += [f"retried {count(self._retries, 'time')}"] * bool(self._retries)
        peak = f", at most {show_size(self._peak_bytes)} in use" * bool(self._peak_bytes)
        stopped = "interrupted; finished units are kept: " * interrupted
        console.say(f"{stopped}{', '.join(parts)}; {show_seconds(time.monotonic() - self._began)}{peak}")
