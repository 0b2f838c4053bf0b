"""Running a graph of tasks. One loop decides, and its threads only report."""

import functools
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

from kernelkiln.cache.observer import Observer
from kernelkiln.executors.worker.progress import Progress
from kernelkiln.executors.worker.task_programs import TaskPrograms
from kernelkiln.executors.worker.timing import (
    Done,
    ProgramRun,
    Times,
    as_one_task,
    in_vain,
    steps_of,
    steps_of_parent,
    steps_with_farm,
)
from kernelkiln.model.directions import Go, News, Order
from kernelkiln.model.observation import Observation
from kernelkiln.model.remote import UNNAMED_WORKER, RemoteEnd
from kernelkiln.model.task import Load, Offer, StepFailed, Task, TaskContext
from kernelkiln.model.timing import OVERTAKEN, Included

if TYPE_CHECKING:
    from kernelkiln.executors.worker.remote.sending import FarmLink
    from kernelkiln.executors.worker.remote.slot import Slot

POLL_SECONDS = 0.1
_OF_KERNELS = (Load.OPTIMISER.value, Load.ASSEMBLER.value, Load.COMPRESSOR.value)


class _Ended(NamedTuple):
    """A task has ended, with its messages or its failure."""

    task: Task
    outcome: str | BaseException
    programs: list[ProgramRun]
    header_seconds: dict[Included, float]
    observed: Observation
    coloured: list[str]


class _Passed(NamedTuple):
    task: Task


class _Waits(NamedTuple):
    task: Task


class _Returned(NamedTuple):
    task: Task


class _Added(NamedTuple):
    task: Task
    parent: Task
    future: "Future[str]"


class _Cancelled(NamedTuple):
    task: Task


_Report = _Ended | _Passed | _Waits | _Returned | _Added | _Cancelled | Go | Offer


class _Subtasks:
    """One task's."""

    def __init__(self, parent: Task, post: Callable[[_Report], None]) -> None:
        self._parent, self._post = parent, post
        self.listener: Callable[[Offer], None] = lambda _: None

    def start(self, task: Task) -> "Future[str]":
        future = Future[str]()
        self._post(_Added(task, self._parent, future))
        future.add_done_callback(lambda _: self._post(_Cancelled(task)) if future.cancelled() else None)
        return future

    def listen(self, listener: Callable[[Offer], None]) -> None:
        self.listener = listener

    def wait(self) -> None:
        self._post(_Waits(self._parent))


class GraphRunner:
    """Runs graphs. With somebody to `tell` the news, all but light tasks wait for `go`. Else they share `cores`.

    If it `fails_in_order`, the tasks before one that has failed still run, as they would have one after another.
    `failures` then has those that failed. With `colours`, programs take their messages to go to a terminal.
    """

    def __init__(
        self,
        environ: Mapping[str, str],
        observer: Observer,
        cores: int = 1,
        tell: Callable[[News], None] | None = None,
        stands_in: bool = False,
        huge_page_environ: Mapping[str, str] | None = None,
        farm: "FarmLink | None" = None,
        spelled: Callable[[str], str] = str,
        fails_in_order: bool = False,
        colours: bool = False,
    ) -> None:
        self._fails_in_order, self._colours = fails_in_order, colours
        self.failures: dict[Task, StepFailed] = {}
        self._environ, self._cores, self._tell, self._stands_in = environ, cores, tell, stands_in
        self._observer, self._huge_page_environ, self._spelled = observer, huge_page_environ or {}, spelled
        self._inbox: queue.SimpleQueue[_Report] = queue.SimpleQueue()
        self._began: dict[Task, float] = {}
        self._subtasks: dict[Task, _Subtasks] = {}
        self._added: dict[Task, _Added] = {}
        self._farm, self._slots = farm, dict[Task, "Slot"]()
        self._progress = Progress(())
        self.done: list[Done] = []

    def hear(self, order: Order) -> None:
        """Any thread may call it."""
        if not isinstance(order, RemoteEnd):
            self._inbox.put(order)
        elif self._farm:
            self._farm.hear(order)

    def _perform(self, task: Task, order: Go, subtasks: _Subtasks, slot: "Slot | None") -> None:
        environ = {**self._environ, **task.environ, **(self._huge_page_environ if order.huge_pages else {})}
        programs = TaskPrograms(task, environ, self._observer, self._stands_in, slot, self._colours)
        header_seconds: dict[Included, float] = {}
        context = TaskContext(
            run=programs.run,
            environ=environ,
            observed=programs.observed,
            new_log=self._observer.new_log,
            threads=order.threads,
            pass_on=functools.partial(self._inbox.put, _Passed(task)),
            note_headers=header_seconds.update,
            subtasks=subtasks,
            send=programs.send if slot else None,
            running=programs.running,
            coloured=programs.coloured,
            spelled=self._spelled,
        )
        outcome: str | BaseException
        try:
            outcome = task.perform(context) if task.perform else context.run(task.arguments)
        except BaseException as error:
            outcome = error
        self._inbox.put(_Ended(task, outcome, programs.runs, header_seconds, programs.observed, programs.coloured))

    def _slot_for(self, task: Task, order: Go) -> "Slot":
        from kernelkiln.executors.worker.remote.slot import Slot

        assert self._farm
        ask_for_core, progress = functools.partial(self._inbox.put, _Returned(task)), self._progress
        self._slots[task] = Slot(self._farm, task, order, ask_for_core, lambda: task in progress.passed_at)
        return self._slots[task]

    def _start(self, task: Task, order: Go) -> None:
        if task in self._added and not self._added[task].future.set_running_or_notify_cancel():
            return
        subtasks = self._subtasks[task] = _Subtasks(task, self._inbox.put)
        slot = self._slot_for(task, order) if order.farm_bytes else None
        began = time.monotonic()
        try:
            threading.Thread(target=self._perform, args=(task, order, subtasks, slot), daemon=True).start()
        except RuntimeError:
            raise MemoryError from None
        self._progress.ready.remove(task)
        self._began[task] = began

    def _start_what_needs_no_order(self) -> None:
        """Light tasks of a directed graph run one at a time, beside the others."""
        progress = self._progress
        for task in sorted(progress.ready, key=progress.numbers.__getitem__):
            working = self._began.keys() - progress.waits_since.keys()
            if self._tell:
                may_start = task.load is Load.LIGHT and all(other.load is not Load.LIGHT for other in working)
            else:
                may_start = len(working) < self._cores
            if may_start:
                threads = max(self._cores - len(working) - len(progress.ready) + 1, 1)
                self._start(task, Go(progress.numbers[task], threads, huge_pages=not self._tell))

    def _next_report(self, polls: bool) -> _Report | None:
        try:
            return self._inbox.get(timeout=POLL_SECONDS if polls else None)
        except queue.Empty:
            return None

    def wait_until_idle(self) -> None:
        """After a failure, other tasks may still be running. Their subtasks do not start any more."""
        while self._began:
            for added in self._added.values():
                added.future.cancel()
            for slot in self._slots.values():
                slot.abandon()
            if isinstance(report := self._next_report(polls=False), _Added):
                self._take(report)
            elif isinstance(report, _Ended):
                del self._began[report.task]
                self._resolve(report)

    def _resolve(self, ended: _Ended) -> bool:
        """Whether it is a subtask, whose outcome goes to its parent."""
        if added := self._added.get(ended.task):
            if isinstance(ended.outcome, BaseException):
                added.future.set_exception(ended.outcome)
            else:
                added.future.set_result(ended.outcome)
        return bool(added)

    def _settle_with_subtasks(self, parent: Done, times: Times, worker: str) -> None:
        """Either they have done its work, or it has."""
        own = [done for done in self.done if done.task in self._added and self._added[done.task].parent is parent.task]
        waited_from = self._progress.waits_since.get(parent.task)
        if waited_from is not None:
            parent.seconds, parent.own_seconds = as_one_task(own), sum(done.own_seconds for done in own)
            parent.steps = steps_of_parent(parent.task, times, waited_from, own, worker)
        for done in own:
            done.seconds = done.own_seconds = 0
            if waited_from is None:
                done.steps = in_vain(done.steps)

    def _record(self, ended: _Ended) -> None:
        task, outcome = ended.task, ended.outcome
        began, now = self._began.pop(task), time.monotonic()
        messages = "" if self._resolve(ended) else outcome
        if isinstance(messages, StepFailed) and self._fails_in_order and messages.is_an_exit:
            self.failures[task], messages = messages, ""
        elif isinstance(messages, BaseException):
            raise messages
        times = Times(began, self._progress.passed_at.get(task, now), now, ended.programs, ended.header_seconds)
        if slot := self._slots.pop(task, None):
            steps = steps_with_farm(task, times, slot.runs, slot.has_core)
            seconds = sum(step.seconds for step in steps if step.load != OVERTAKEN)
            own_seconds = sum(step.seconds for step in steps if step.load in _OF_KERNELS)
            done = Done(task, seconds, own_seconds, messages, steps, ended.observed, slot.runs)
        else:
            seconds = 0 if task.load is Load.LOOK else now - began
            done = Done(task, seconds, times.own_seconds(task.load), messages, steps_of(task, times), ended.observed)
        done.coloured = ended.coloured
        if task.is_divisible:
            self._settle_with_subtasks(done, times, UNNAMED_WORKER if slot and not slot.has_core else "")
        self.done.append(done)
        self.done.sort(key=lambda done: self._progress.numbers[done.task])

    def _obey(self, order: Go | Offer) -> None:
        """An order for the graph of a command that has failed may come late."""
        progress = self._progress
        task = progress.tasks[order.task] if order.task < len(progress.tasks) else None
        if isinstance(order, Go) and task in progress.ready:
            self._start(task, order)
        elif isinstance(order, Go) and task in self._slots:
            self._slots[task].give_core(order.race)
        elif isinstance(order, Offer) and task in self._began:
            self._subtasks[task].listener(order)

    def _take(self, report: _Report) -> None:
        progress = self._progress
        if isinstance(report, _Ended):
            self._record(report)
            progress.end(report.task)
        elif isinstance(report, _Passed):
            progress.pass_on(report.task)
        elif isinstance(report, _Waits):
            progress.wait(report.task)
        elif isinstance(report, _Returned):
            progress.hand_back(report.task)
        elif isinstance(report, _Added):
            self._added[report.task] = report
            progress.add(report.task, report.parent)
        elif not isinstance(report, _Cancelled):
            self._obey(report)
        elif report.task in progress.ready:
            progress.ready.remove(report.task)
            progress.end(report.task)

    def _is_behind_a_failure(self, task: Task) -> bool:
        """nvcc starts with one of the first two tasks, which preprocess for the host and for a device."""
        numbers = self._progress.numbers
        own = numbers[self._added[task].parent if task in self._added else task]
        return any(own > max(numbers[failed], 1) for failed in self.failures)

    def _drop_what_is_behind_a_failure(self) -> None:
        """Raises the first failure once nothing is left before it."""
        progress = self._progress
        while task := next(filter(self._is_behind_a_failure, progress.ready), None):
            progress.ready.remove(task)
            progress.end(task)
        if not progress.ready and all(map(self._is_behind_a_failure, self._began)):
            raise self.failures[min(self.failures, key=progress.numbers.__getitem__)]

    def run(self, tasks: Sequence[Task], member_ended: Callable[[int], None] = lambda _: None) -> None:
        """Raises the first failure. `member_ended` is called when no task of a member's own is left."""
        progress = self._progress = Progress(tasks)
        self.done = []
        while progress.ready or self._began:
            self._start_what_needs_no_order()
            if self._tell and (news := progress.take_news()):
                self._tell(news)
            watched = {a: a.early_output for a in self._began if a.early_output and a not in progress.passed_at}
            report = self._next_report(polls=bool(watched))
            for task in [task for task, output in watched.items() if output.is_there()]:
                progress.pass_on(task)
            if report:
                self._take(report)
            if self.failures:
                self._drop_what_is_behind_a_failure()
                continue
            member = report.task.member if isinstance(report, _Ended) else None
            if member is not None and not progress.left_for[member]:
                member_ended(member)
        if self._tell and (news := progress.take_news()):
            self._tell(news)
