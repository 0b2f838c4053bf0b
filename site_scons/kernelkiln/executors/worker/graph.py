"""Running a graph of tasks. One loop decides, and its threads only report."""

import functools
import os
import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelkiln.cache.observer import Observer
from kernelkiln.executors.worker.programs import run_program
from kernelkiln.model.directions import Go, News, Outline
from kernelkiln.model.observation import Observation
from kernelkiln.model.task import EarlyOutput, Load, StepFailed, Task, TaskContext, Watch
from kernelkiln.model.timing import OTHER_HEADERS, Timed

POLL_SECONDS = 0.1
LEAST_STEP_SECONDS = 0.005
MOST_HEADERS = 10
_RUN_GCC = (Load.PREPROCESSOR, Load.HOST_COMPILER, Load.WHOLE)


def _is_there(output: EarlyOutput) -> bool:
    try:
        with open(output.path, "rb") as stream:
            stream.seek(max(os.fstat(stream.fileno()).st_size - 2 * len(output.ending), 0))
            return stream.read().rstrip().endswith(output.ending)
    except OSError:
        return False


def outline_of(tasks: Sequence[Task]) -> list[Outline]:
    """Of several tasks that make one output, the first stands for all."""
    makers = {path: number for number, task in reversed(list(enumerate(tasks))) for path in task.outputs}
    early = {task.early_output.path for task in tasks if task.early_output}
    return [
        Outline(
            task.load,
            task.member,
            sorted({makers[path] for path in task.inputs if path in makers and path not in early}),
            sorted({makers[path] for path in task.inputs if path in early}),
        )
        for task in tasks
    ]


@dataclass
class Done:
    """What one task took and said. `own_seconds` is the part that went into kernels."""

    task: Task
    seconds: float
    own_seconds: float
    messages: str
    steps: list[Timed]
    observed: Observation


class _Ended(NamedTuple):
    """`programs` are the times at which each of its programs began and ended."""

    task: Task
    outcome: str | BaseException
    programs: list[tuple[float, float]]
    header_seconds: dict[str, float]
    observed: Observation


def _steps_of(ended: _Ended, began: float, passed_at: float, now: float) -> list[Timed]:
    """cicc is two steps. What follows a task's last program is our own work, such as keeping its output."""
    task, load = ended.task, ended.task.load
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
    steps = [Timed(kind.value, task.member, start, end, task.arch) for kind, start, end in spans]
    steps = [step for step in steps if step.seconds >= LEAST_STEP_SECONDS]
    if steps and ended.header_seconds:
        longest = sorted(ended.header_seconds.items(), key=lambda entry: -entry[1])
        longest[MOST_HEADERS:] = [(OTHER_HEADERS, sum(seconds for _, seconds in longest[MOST_HEADERS:]))]
        steps[0] = steps[0]._replace(
            headers=tuple((header, round(seconds, 3)) for header, seconds in longest if seconds >= LEAST_STEP_SECONDS)
        )
    return steps


class _Passed(NamedTuple):
    task: Task


class _Progress:
    """Which tasks of one graph can start, and the news that has not been told."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks, self.numbers = tasks, {task: number for number, task in enumerate(tasks)}
        promised = {path for task in tasks for path in task.outputs}
        self._readers, self._lacking = defaultdict(list), Counter[Task]()
        for task in tasks:
            for path in promised.intersection(task.inputs):
                self._readers[path].append(task)
                self._lacking[task] += 1
        self.ready = [task for task in tasks if not self._lacking[task]]
        self.left_for = Counter(task.member for task in tasks)
        self.passed_at: dict[Task, float] = {}
        self._outline, self._told = outline_of(tasks), set[Task]()
        self._passed, self._ended = list[int](), list[int]()

    def _provide(self, paths: Sequence[str]) -> None:
        for reader in (reader for path in paths for reader in self._readers.pop(path, ())):
            self._lacking[reader] -= 1
            self.ready += [] if self._lacking[reader] else [reader]

    def pass_on(self, task: Task) -> None:
        self.passed_at[task] = time.monotonic()
        self._passed.append(self.numbers[task])
        self._provide([task.early_output.path] if task.early_output else [])

    def end(self, task: Task) -> None:
        self.left_for[task.member] -= 1
        self._ended.append(self.numbers[task])
        self._provide(task.outputs)

    def take_news(self) -> News | None:
        """None while there is nothing that the pool would act on."""
        fresh = [task for task in self.ready if task.load is not Load.LIGHT and task not in self._told]
        if not (fresh or self._passed or any(self.tasks[number].load is not Load.LIGHT for number in self._ended)):
            return None
        news = News(self._outline, [self.numbers[task] for task in fresh], self._passed, self._ended)
        self._told.update(fresh)
        self._outline, self._passed, self._ended = [], [], []
        return news


class GraphRunner:
    """Runs graphs. With somebody to `tell` the news, all but light tasks wait for `go`. Else they share `cores`."""

    def __init__(
        self,
        environ: Mapping[str, str],
        observer: Observer,
        cores: int = 1,
        tell: Callable[[News], None] | None = None,
        stands_in: bool = False,
        huge_page_environ: Mapping[str, str] | None = None,
    ) -> None:
        self._environ, self._cores, self._tell, self._stands_in = environ, cores, tell, stands_in
        self._observer, self._huge_page_environ = observer, huge_page_environ or {}
        self._inbox: queue.SimpleQueue[_Ended | _Passed | Go] = queue.SimpleQueue()
        self._began: dict[Task, float] = {}
        self._progress = _Progress(())
        self.done: list[Done] = []

    def go(self, order: Go) -> None:
        """Any thread may call it."""
        self._inbox.put(order)

    def _perform(self, task: Task, order: Go) -> None:
        environ = {**self._environ, **task.environ, **(self._huge_page_environ if order.huge_pages else {})}
        programs, words, header_seconds, observed = [], list[str](), dict[str, float](), Observation()

        def run(arguments: Sequence[str], given: bytes = b"", watch: Watch | None = None) -> str:
            began = time.monotonic()
            words.extend(arguments)
            with self._observer.observing(arguments[0], environ, observed) as observed_environ:
                said = run_program(observed_environ, arguments, given, watch, self._stands_in)
                programs.append((began, time.monotonic()))
            if self._stands_in and task.load is Load.HOST_COMPILER and observed.has_side_files(words):
                raise StepFailed(1, "it writes another file beside its object\n")
            observed.has_messages |= bool(said) and self._stands_in and task.load in _RUN_GCC
            return said

        pass_on = functools.partial(self._inbox.put, _Passed(task))
        context = TaskContext(
            run, environ, observed, self._observer.new_log, order.threads, pass_on, header_seconds.update
        )
        outcome: str | BaseException
        try:
            outcome = task.perform(context) if task.perform else context.run(task.arguments)
        except BaseException as error:
            outcome = error
        self._inbox.put(_Ended(task, outcome, programs, header_seconds, observed))

    def _start(self, task: Task, order: Go) -> None:
        try:
            threading.Thread(target=self._perform, args=(task, order), daemon=True).start()
        except RuntimeError:
            raise MemoryError from None
        self._progress.ready.remove(task)
        self._began[task] = time.monotonic()

    def _start_what_needs_no_order(self) -> None:
        """Light tasks of a directed graph run one at a time, beside the others."""
        progress = self._progress
        for task in sorted(progress.ready, key=progress.numbers.__getitem__):
            if self._tell:
                may_start = task.load is Load.LIGHT and all(other.load is not Load.LIGHT for other in self._began)
            else:
                may_start = len(self._began) < self._cores
            if may_start:
                threads = max(self._cores - len(self._began) - len(progress.ready) + 1, 1)
                self._start(task, Go(progress.numbers[task], threads, huge_pages=not self._tell))

    def _next_report(self, polls: bool) -> _Ended | _Passed | Go | None:
        try:
            return self._inbox.get(timeout=POLL_SECONDS if polls else None)
        except queue.Empty:
            return None

    def wait_until_idle(self) -> None:
        """After a failure, other tasks may still be running."""
        while self._began:
            if isinstance(report := self._next_report(polls=False), _Ended):
                del self._began[report.task]

    def _record(self, ended: _Ended) -> None:
        task, outcome = ended.task, ended.outcome
        began, now = self._began.pop(task), time.monotonic()
        if isinstance(outcome, BaseException):
            raise outcome
        passed_at = self._progress.passed_at.get(task, now)
        own_since = {Load.ASSEMBLER: began, Load.DEVICE_FRONT_END: passed_at}.get(task.load, now)
        seconds = 0 if task.load is Load.LOOK else now - began
        self.done.append(
            Done(task, seconds, now - own_since, outcome, _steps_of(ended, began, passed_at, now), ended.observed)
        )
        self.done.sort(key=lambda done: self._progress.numbers[done.task])

    def run(self, tasks: Sequence[Task], member_ended: Callable[[int], None] = lambda _: None) -> None:
        """The first failure is raised at once. `member_ended` is called when no task of a member's own is left."""
        progress = self._progress = _Progress(tasks)
        self.done = []
        while progress.ready or self._began:
            self._start_what_needs_no_order()
            if self._tell and (news := progress.take_news()):
                self._tell(news)
            watched = {a: a.early_output for a in self._began if a.early_output and a not in progress.passed_at}
            report = self._next_report(polls=bool(watched))
            passed = [task for task, output in watched.items() if _is_there(output)]
            for task in [*passed, report.task] if isinstance(report, _Passed) else passed:
                progress.pass_on(task)
            if isinstance(report, _Ended):
                self._record(report)
                progress.end(report.task)
                if report.task.member is not None and not progress.left_for[report.task.member]:
                    member_ended(report.task.member)
            # An order for the graph of a command that has failed may come late.
            elif isinstance(report, Go) and report.task < len(tasks) and tasks[report.task] in progress.ready:
                self._start(tasks[report.task], report)
        if self._tell and (news := progress.take_news()):
            self._tell(news)
