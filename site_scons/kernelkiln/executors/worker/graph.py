"""Running a graph of actions. One loop decides, and its threads only report."""

import os
import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelkiln.executors.worker.programs import run_program
from kernelkiln.model.action import Action, EarlyOutput, Load, Turn, Watch
from kernelkiln.model.directions import Go, News, Outline
from kernelkiln.model.timing import OTHER_HEADERS, Timed

POLL_SECONDS = 0.1
LEAST_STEP_SECONDS = 0.005
MOST_HEADERS = 10


def _is_there(output: EarlyOutput) -> bool:
    try:
        with open(output.path, "rb") as stream:
            stream.seek(max(os.fstat(stream.fileno()).st_size - 2 * len(output.ending), 0))
            return stream.read().rstrip().endswith(output.ending)
    except OSError:
        return False


def outline_of(actions: Sequence[Action]) -> list[Outline]:
    """Of several actions that make one output, the first stands for all."""
    makers = {path: number for number, action in reversed(list(enumerate(actions))) for path in action.outputs}
    early = {action.early_output.path for action in actions if action.early_output}
    return [
        Outline(
            action.load,
            action.member,
            sorted({makers[path] for path in action.inputs if path in makers and path not in early}),
            sorted({makers[path] for path in action.inputs if path in early}),
        )
        for action in actions
    ]


@dataclass
class Done:
    """What one action took and said. `own_seconds` is the part that went into kernels."""

    action: Action
    seconds: float
    own_seconds: float
    messages: str
    steps: list[Timed]


class _Ended(NamedTuple):
    """`programs` are the times at which each of its programs began and ended."""

    action: Action
    outcome: str | BaseException
    programs: list[tuple[float, float]]
    header_seconds: dict[str, float]


def _steps_of(ended: _Ended, began: float, passed_at: float, now: float) -> list[Timed]:
    """cicc is two steps. What follows an action's last program is our own work, such as keeping its output."""
    action, load = ended.action, ended.action.load
    spans = [(load, began, now)]
    finished = ended.programs[-1][1] if ended.programs else now
    if load is Load.DEVICE_FRONT_END:
        passed_at = min(passed_at, finished)
        spans = [(load, began, passed_at), (Load.OPTIMISER, passed_at, finished), (Load.LIGHT, finished, now)]
    elif load is not Load.LIGHT and ended.programs:
        runs = ended.programs if load is Load.PREPROCESSOR else [(began, finished)]
        spans = [*((load, start, end) for start, end in runs), (Load.LIGHT, finished, now)]
    elif load is Load.LOOK:
        spans = [(Load.LIGHT, began, passed_at)]
    steps = [Timed(kind.value, action.member, start, end, action.arch) for kind, start, end in spans]
    steps = [step for step in steps if step.seconds >= LEAST_STEP_SECONDS]
    if steps and ended.header_seconds:
        longest = sorted(ended.header_seconds.items(), key=lambda entry: -entry[1])
        longest[MOST_HEADERS:] = [(OTHER_HEADERS, sum(seconds for _, seconds in longest[MOST_HEADERS:]))]
        steps[0] = steps[0]._replace(
            headers=tuple((header, round(seconds, 3)) for header, seconds in longest if seconds >= LEAST_STEP_SECONDS)
        )
    return steps


class _Passed(NamedTuple):
    action: Action


class _Progress:
    """Which actions of one graph can start, and the news that has not been told."""

    def __init__(self, actions: Sequence[Action]) -> None:
        self.actions, self.numbers = actions, {action: number for number, action in enumerate(actions)}
        promised = {path for action in actions for path in action.outputs}
        self._readers, self._lacking = defaultdict(list), Counter[Action]()
        for action in actions:
            for path in promised.intersection(action.inputs):
                self._readers[path].append(action)
                self._lacking[action] += 1
        self.ready = [action for action in actions if not self._lacking[action]]
        self.left_for = Counter(action.member for action in actions)
        self.passed_at: dict[Action, float] = {}
        self._outline, self._told = outline_of(actions), set[Action]()
        self._passed, self._ended = list[int](), list[int]()

    def _provide(self, paths: Sequence[str]) -> None:
        for reader in (reader for path in paths for reader in self._readers.pop(path, ())):
            self._lacking[reader] -= 1
            self.ready += [] if self._lacking[reader] else [reader]

    def pass_on(self, action: Action) -> None:
        self.passed_at[action] = time.monotonic()
        self._passed.append(self.numbers[action])
        self._provide([action.early_output.path] if action.early_output else [])

    def end(self, action: Action) -> None:
        self.left_for[action.member] -= 1
        self._ended.append(self.numbers[action])
        self._provide(action.outputs)

    def take_news(self) -> News | None:
        """None while there is nothing that the pool would act on."""
        fresh = [action for action in self.ready if action.load is not Load.LIGHT and action not in self._told]
        if not (fresh or self._passed or any(self.actions[number].load is not Load.LIGHT for number in self._ended)):
            return None
        news = News(self._outline, [self.numbers[action] for action in fresh], self._passed, self._ended)
        self._told.update(fresh)
        self._outline, self._passed, self._ended = [], [], []
        return news


class GraphRunner:
    """Runs graphs. With somebody to `tell` the news, all but light actions wait for `go`. Else they share `cores`."""

    def __init__(
        self,
        environ: Mapping[str, str],
        cores: int = 1,
        tell: Callable[[News], None] | None = None,
        stands_in: bool = False,
        huge_page_environ: Mapping[str, str] | None = None,
    ) -> None:
        self._environ, self._cores, self._tell, self._stands_in = environ, cores, tell, stands_in
        self._huge_page_environ = huge_page_environ or {}
        self._inbox: queue.SimpleQueue[_Ended | _Passed | Go] = queue.SimpleQueue()
        self._began: dict[Action, float] = {}
        self._progress = _Progress(())
        self.done: list[Done] = []

    def go(self, order: Go) -> None:
        """Any thread may call it."""
        self._inbox.put(order)

    def _perform(self, action: Action, order: Go) -> None:
        environ = {**self._environ, **action.environ, **(self._huge_page_environ if order.huge_pages else {})}
        programs, header_seconds = [], dict[str, float]()

        def run(arguments: Sequence[str], given: bytes = b"", watch: Watch | None = None) -> str:
            began = time.monotonic()
            said = run_program(environ, arguments, given, watch, self._stands_in)
            programs.append((began, time.monotonic()))
            return said

        turn = Turn(run, environ, order.threads, lambda: self._inbox.put(_Passed(action)), header_seconds.update)
        outcome: str | BaseException
        try:
            outcome = action.perform(turn) if action.perform else turn.run(action.arguments)
        except BaseException as error:
            outcome = error
        self._inbox.put(_Ended(action, outcome, programs, header_seconds))

    def _start(self, action: Action, order: Go) -> None:
        try:
            threading.Thread(target=self._perform, args=(action, order), daemon=True).start()
        except RuntimeError:
            raise MemoryError from None
        self._progress.ready.remove(action)
        self._began[action] = time.monotonic()

    def _start_what_needs_no_order(self) -> None:
        """Light actions of a directed graph run one at a time, beside the others."""
        progress = self._progress
        for action in sorted(progress.ready, key=progress.numbers.__getitem__):
            if self._tell:
                may_start = action.load is Load.LIGHT and all(other.load is not Load.LIGHT for other in self._began)
            else:
                may_start = len(self._began) < self._cores
            if may_start:
                threads = max(self._cores - len(self._began) - len(progress.ready) + 1, 1)
                self._start(action, Go(progress.numbers[action], threads, huge_pages=not self._tell))

    def _next_report(self, polls: bool) -> _Ended | _Passed | Go | None:
        try:
            return self._inbox.get(timeout=POLL_SECONDS if polls else None)
        except queue.Empty:
            return None

    def wait_until_idle(self) -> None:
        """After a failure, other actions may still be running."""
        while self._began:
            if isinstance(report := self._next_report(polls=False), _Ended):
                del self._began[report.action]

    def _record(self, ended: _Ended) -> None:
        action, outcome = ended.action, ended.outcome
        began, now = self._began.pop(action), time.monotonic()
        if isinstance(outcome, BaseException):
            raise outcome
        passed_at = self._progress.passed_at.get(action, now)
        own_since = {Load.ASSEMBLER: began, Load.DEVICE_FRONT_END: passed_at}.get(action.load, now)
        seconds = 0 if action.load is Load.LOOK else now - began
        self.done.append(Done(action, seconds, now - own_since, outcome, _steps_of(ended, began, passed_at, now)))
        self.done.sort(key=lambda done: self._progress.numbers[done.action])

    def run(self, actions: Sequence[Action], member_ended: Callable[[int], None] = lambda _: None) -> None:
        """The first failure is raised at once. `member_ended` is called when no action of a member's own is left."""
        progress = self._progress = _Progress(actions)
        self.done = []
        while progress.ready or self._began:
            self._start_what_needs_no_order()
            if self._tell and (news := progress.take_news()):
                self._tell(news)
            watched = {a: a.early_output for a in self._began if a.early_output and a not in progress.passed_at}
            report = self._next_report(polls=bool(watched))
            passed = [action for action, output in watched.items() if _is_there(output)]
            for action in [*passed, report.action] if isinstance(report, _Passed) else passed:
                progress.pass_on(action)
            if isinstance(report, _Ended):
                self._record(report)
                progress.end(report.action)
                if report.action.member is not None and not progress.left_for[report.action.member]:
                    member_ended(report.action.member)
            # An order for the graph of a command that has failed may come late.
            elif isinstance(report, Go) and report.action < len(actions) and actions[report.action] in progress.ready:
                self._start(actions[report.action], report)
        if self._tell and (news := progress.take_news()):
            self._tell(news)
