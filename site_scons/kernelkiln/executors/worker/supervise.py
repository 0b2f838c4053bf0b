"""One compile from assignment to answer. When the build's end of standard input closes, the compile ends too.

Each further line on standard input is an order about one task, or says that entries have been fetched.
"""

import contextlib
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kernelkiln.cache.digests import CHANGED_MEANWHILE
from kernelkiln.cache.inputs import InputStates, merged
from kernelkiln.cache.naming import named_in_object
from kernelkiln.cache.observer import READS_STREAM, Observer
from kernelkiln.cache.paths import PathMap
from kernelkiln.cache.snapshot import CHANGED_FILE, Snapshot
from kernelkiln.cache.store import Entry
from kernelkiln.compilers.endings import classify
from kernelkiln.compilers.nvcc.depfile import headers_of_passes
from kernelkiln.executors.worker.diagnosis import may_be_diagnosed, outputs_of
from kernelkiln.executors.worker.graph import GraphRunner
from kernelkiln.executors.worker.programs import run_program
from kernelkiln.executors.worker.timing import Done
from kernelkiln.model.action import Inputs
from kernelkiln.model.assignment import (
    ANSWER_PREFIX,
    FETCH_PREFIX,
    FETCHED,
    MEMBER_PREFIX,
    OFFER_PREFIX,
    Assignment,
    StandIn,
    Way,
    member_object,
)
from kernelkiln.model.directions import NEWS_PREFIX, News, order_from_line
from kernelkiln.model.observation import Observation
from kernelkiln.model.outcome import Attempt, Diagnosis, Ending, MemberAnswer, Refused
from kernelkiln.model.remote import message_to_line
from kernelkiln.model.task import Graph, Load, Product, StepFailed
from kernelkiln.model.timing import Timed, Trace
from kernelkiln.sharing.graphs import graph_of
from kernelkiln.sharing.include_lines import with_include_lines
from kernelkiln.sharing.lazy.guards import without_guards
from kernelkiln.sharing.module_ids import named_by_module_id
from kernelkiln.sharing.reuse.step_cache import StepCache

if TYPE_CHECKING:
    from kernelkiln.executors.worker.remote.sending import FarmLink

MAX_LOG_CHARACTERS = 8 * 2**20
RELAY_GRACE_SECONDS = 20
THREAD_STACK_BYTES = 2**19
_abandoned = threading.Event()
_fetched = threading.Semaphore(0)
_saying = threading.Lock()


def _watch(assignment: Assignment, runner: GraphRunner, relay: "subprocess.Popen[bytes] | None") -> None:
    for line in sys.stdin.buffer:
        if line == FETCHED.encode():
            _fetched.release()
        else:
            runner.hear(order_from_line(line))
    _abandoned.set()
    if relay:
        # A scheduler's client must be left time to cancel its job.
        relay.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            relay.wait(RELAY_GRACE_SECONDS)
    os.killpg(0, signal.SIGTERM)
    if assignment.scratch:
        time.sleep(0.02)
        shutil.rmtree(assignment.scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _sample(assignment: Assignment, peak: list[int]) -> None:
    """On a cluster's node, nobody else sees this process tree."""
    sys.path += assignment.sample_with
    import psutil

    while True:
        with contextlib.suppress(psutil.Error):
            me = psutil.Process()
            peak[0] = max(peak[0], sum(process.memory_info().rss for process in [me, *me.children(recursive=True)]))
        time.sleep(0.25)


def _say(line: str) -> None:
    if not _abandoned.is_set():
        with _saying, contextlib.suppress(BrokenPipeError):
            sys.stdout.write(f"\n{line}\n")
            sys.stdout.flush()


class _Remote:
    """The build talks to the remote store. Only a directed worker can hear its answers."""

    def __init__(self, is_directed: bool) -> None:
        self._is_directed, self._asking = is_directed, threading.Lock()

    def fetch(self, entries: Sequence[Entry]) -> None:
        if self._is_directed:
            with self._asking:
                _say(FETCH_PREFIX + json.dumps(entries))
                _fetched.acquire()

    def offer(self, entries: Sequence[Entry]) -> None:
        _say(OFFER_PREFIX + json.dumps(entries))


def _environment(assignment: Assignment) -> dict[str, str]:
    environ = dict(os.environ if assignment.environ is None else assignment.environ)
    # nvcc pastes TMPDIR into shell commands, so it gets the short relative name. A launcher's server needs the whole.
    scratch = os.path.abspath(assignment.scratch)
    plain = not set(scratch) & set('"$`,\\\n')
    environ["TMPDIR"] = scratch if assignment.launcher and plain else assignment.scratch
    if not assignment.launcher:
        # Under a compiler's name, ccache would hide what is read, and its own files would count as inputs.
        environ["CCACHE_DISABLE"] = "1"
    return environ if assignment.stand_in else environ | {"LC_ALL": "C"}


def _cut(log: str) -> str:
    if len(log) <= MAX_LOG_CHARACTERS:
        return log
    return log[: MAX_LOG_CHARACTERS // 2] + "\n[cut]\n" + log[-MAX_LOG_CHARACTERS // 2 :]


def _log(done: Iterable[Done], assignment: Assignment) -> str:
    """The host and device passes read the same text, and often say the same about it. nvcc prints it all."""
    messages = [without_guards(each.messages) for each in done]
    return _cut("".join(messages if assignment.stand_in else dict.fromkeys(messages)))


class _Compile:
    """One assignment's way through a runner, and the answers about it."""

    def __init__(self, assignment: Assignment, runner: GraphRunner, observer: Observer) -> None:
        self._assignment, self._runner, self._observer = assignment, runner, observer
        self._began, self._sampled_bytes = time.monotonic(), [0]
        self._cache: StepCache
        self._graph = Graph((), ())
        # What nvcc's dry runs have read, and the members that have had their answers.
        self._listing_observed, self._answered = Observation(), set[int]()
        if assignment.sample_with:
            threading.Thread(target=_sample, args=(assignment, self._sampled_bytes), daemon=True).start()

    def _done_for(self, member: int | None) -> list[Done]:
        return [done for done in self._runner.done if done.task.member == member]

    def _observed(self, position: int, product: Product) -> Observation:
        observed = Observation()
        for each in (self._listing_observed, product.observed):
            observed.add(each)
        for done in (*self._done_for(None), *self._done_for(position)):
            observed.add(done.observed)
        return observed

    def _snapshot(self, position: int, product: Product, states: InputStates) -> Snapshot:
        if position in self._answered:
            return Snapshot({}, "")
        inputs, flaw = self._cache.snapshot(self._observed(position, product), self._cache.use.spelled_roots, states)
        made = Path(member_object(self._assignment.scratch, position))
        named = named_in_object(states, made.read_bytes()), named_by_module_id(states, product.module_root, made)
        inputs = merged(inputs, *named, *product.inputs)
        return Snapshot(inputs, flaw or CHANGED_FILE * (CHANGED_MEANWHILE in inputs.values()))

    def _member_answer(self, position: int, product: Product, snapshot: Snapshot, of_all: Inputs) -> MemberAnswer:
        own = self._done_for(position)
        return MemberAnswer(
            log=_log(own, self._assignment),
            inputs={name: state for name, state in snapshot.inputs.items() if name not in of_all},
            flaw=snapshot.flaw,
            work_seconds=sum(done.seconds for done in own),
            own_seconds=sum(done.own_seconds for done in own),
            headers=headers_of_passes(product.headers),
            reused_steps=product.reused_steps,
            has_compiled=product.has_compiled,
            cut_from=product.cut_from,
            pieces=product.pieces,
            why_whole=product.why_whole,
        )

    def _answer(self, products: dict[int, Product], status: int = 0, last_words: str = "") -> Attempt:
        """About these members, by their positions, or about all if there are none."""
        states = self._cache.new_states()
        snapshots = {position: self._snapshot(position, product, states) for position, product in products.items()}
        each_ones = [set(snapshot.inputs.items()) for snapshot in snapshots.values()]
        of_all = dict(set.intersection(*each_ones)) if each_ones else {}
        done = [each for each in self._runner.done if not products or each.task.member in (None, *products)]
        usages = [resource.getrusage(who) for who in (resource.RUSAGE_CHILDREN, resource.RUSAGE_SELF)]
        remote_runs = [run for each in done for run in each.remote_runs]
        compiler_seconds, own_seconds = (usage.ru_utime + usage.ru_stime for usage in usages)
        compiler_seconds += sum(run.cpu_seconds for run in remote_runs)
        log = _cut(_log(done, self._assignment) + without_guards(last_words))
        return Attempt(
            ending=classify(status, log),
            log=log,
            measured=True,
            shared_log=_cut(_log(self._done_for(None), self._assignment) + last_words),
            seconds=time.monotonic() - self._began,
            work_seconds=sum(each.seconds for each in done),
            own_seconds=sum(each.own_seconds for each in done),
            cpu_seconds=compiler_seconds + own_seconds,
            compiler_seconds=compiler_seconds,
            peak_bytes=max(
                self._sampled_bytes[0], usages[0].ru_maxrss * 1024, *(run.peak_bytes for run in remote_runs)
            ),
            inputs=of_all,
            host=os.environ.get("SLURMD_NODENAME") or os.uname().nodename,
            members=[self._member_answer(at, product, snapshots[at], of_all) for at, product in products.items()],
            steps=[self._from_the_start(step) for each in done for step in each.steps],
            trace=self._trace() if products else {},
        )

    def _from_the_start(self, step: Timed) -> Timed:
        began, ended = (round(moment - self._began, 3) for moment in (step.began, step.ended))
        return with_include_lines(step._replace(began=began, ended=ended), self._assignment.sources)

    def _trace(self) -> Trace:
        if not self._assignment.steps.traces:
            return {}
        from kernelkiln.compilers.nvcc.time_trace import read_traces

        tables, spelled = read_traces(self._assignment.scratch), self._cache.paths.spelled_messages
        return {kind: {spelled(name): seconds for name, seconds in table.items()} for kind, table in tables.items()}

    def _ask_nvcc(self, arguments: Sequence[str]) -> str:
        with self._observer.observing(arguments[0], _environment(self._assignment), self._listing_observed) as environ:
            return run_program(environ, arguments, stands_in=bool(self._assignment.stand_in))

    def _attempt(self, command: Sequence[str]) -> dict[int, Product]:
        assignment = self._assignment
        graph = self._graph = graph_of(assignment._replace(command=command), self._ask_nvcc, self._cache)

        def member_ended(position: int) -> None:
            product = graph.products[position]
            if assignment.stand_in and self._observed(position, product).flaw == READS_STREAM:
                raise StepFailed(1, "it includes a file that only the caller's process can read\n")
            if assignment.is_directed and assignment.way is Way.FORKED:
                _say(MEMBER_PREFIX + json.dumps([position, self._answer({position: product})]))
                self._answered.add(position)

        self._runner.run(graph.tasks, member_ended)
        return dict(enumerate(graph.products))

    def _attempt_with_fallback(self) -> Attempt:
        assignment = self._assignment
        try:
            return self._answer(self._attempt(assignment.command))
        except StepFailed as failure:
            if not assignment.fallback or not re.search(r"\berror\b", failure.output) or failure.status not in (1, 2):
                raise
            self._runner.wait_until_idle()
            try:
                products = self._attempt(assignment.fallback)
            except StepFailed:
                raise failure from None
        return self._answer(products, 0, f"{assignment.sources[0].label}:1: warning: {assignment.fallback_warning}\n")

    def _diagnosis(self, failure: StepFailed) -> Diagnosis | None:
        runner = self._runner
        if failure not in runner.failures.values():
            return None
        tasks, (product,) = self._graph
        inputs, flaw = self._cache.snapshot(self._observed(0, product), self._cache.use.spelled_roots)
        steps = outputs_of(tasks, runner.done, runner.failures, self._assignment, product)
        if flaw or sum(len(step.text) for step in steps) > MAX_LOG_CHARACTERS:
            return None
        is_preprocessed = bool(product.headers) and not any(s.status for s in steps if s.load == Load.PREPROCESSOR)
        return Diagnosis(steps, inputs, headers_of_passes(product.headers) if is_preprocessed else None)

    def run(self) -> Attempt:
        assignment, scratch = self._assignment, self._assignment.scratch
        remote = _Remote(assignment.is_directed) if assignment.caching.has_remote else None
        self._cache = StepCache(assignment, remote)
        try:
            os.utime(scratch)
            self._cache.began_ns = os.stat(scratch).st_ctime_ns
            return self._attempt_with_fallback()
        except Refused as refused:
            return self._answer({})._replace(ending=Ending.FUSION_REFUSED, refusal=refused.refusal)
        except StepFailed as failure:
            return self._answer({}, failure.status, failure.output)._replace(diagnosis=self._diagnosis(failure))
        except OSError as error:
            return self._answer({}, 1, f"{error.filename or scratch}: {error.strerror}\n")
        except MemoryError:
            return self._answer({}, 1, "worker: out of memory\n")


def _tell(news: News) -> None:
    _say(NEWS_PREFIX + json.dumps(news))


def _farm_link(assignment: Assignment, observer: Observer) -> "FarmLink":
    from kernelkiln.executors.worker.remote.sending import FarmLink

    return FarmLink(assignment, observer, lambda message: _say(message_to_line(message)))


def _take_on(stand_in: StandIn) -> None:
    with contextlib.suppress(OSError):
        if stand_in.niceness is not None:
            os.setpriority(os.PRIO_PROCESS, 0, stand_in.niceness)
    with contextlib.suppress(OSError):
        if stand_in.cpus:
            os.sched_setaffinity(0, stand_in.cpus)


def _supervise() -> int:
    assignment = Assignment.from_json(json.loads(sys.stdin.buffer.readline() or sys.exit(1)))
    if os.getpgid(0) != os.getpid():
        os.setpgid(0, 0)
    os.chdir(assignment.cwd)
    _take_on(assignment.stand_in or StandIn())
    # Threads only wait for programs, and their stacks count against `ulimit -d`.
    threading.stack_size(THREAD_STACK_BYTES)
    # A handler, unlike SIG_IGN, is not inherited: the compilers still die of the signal, and we live to clean up.
    signal.signal(signal.SIGTERM, lambda *_: None if _abandoned.is_set() else os.killpg(0, signal.SIGKILL))
    relay = subprocess.Popen(assignment.command, stdin=subprocess.PIPE) if assignment.relay else None
    tell, huge_page_environ = _tell if assignment.is_directed else None, assignment.steps.huge_page_environ
    observer = Observer(assignment.caching.observer, assignment.scratch, assignment.cwd, assignment.own_folders)
    farm = _farm_link(assignment, observer) if assignment.farm else None
    stands_in, spelled = bool(assignment.stand_in), PathMap(assignment.cwd, assignment.caching.roots).spelled_messages
    is_diagnosed = may_be_diagnosed(assignment)
    runner = GraphRunner(
        _environment(assignment),
        observer,
        assignment.cores,
        tell,
        stands_in,
        huge_page_environ,
        farm,
        spelled,
        fails_in_order=is_diagnosed,
        colours=is_diagnosed and bool(assignment.stand_in and assignment.stand_in.terminal),
    )
    watchdog = threading.Thread(target=_watch, args=(assignment, runner, relay), daemon=True)
    watchdog.start()
    if relay and relay.stdin:
        with contextlib.suppress(BrokenPipeError):
            relay.stdin.write(assignment.relay.encode())
            relay.stdin.flush()
        status = relay.wait()
    else:
        _say(ANSWER_PREFIX + json.dumps(_Compile(assignment, runner, observer).run()))
        status = 0
    if _abandoned.is_set():
        watchdog.join()
    return status if status >= 0 else 128 - status


def main() -> None:
    """Python cannot shut down in order while the watchdog reads standard input."""
    try:
        os._exit(_supervise())
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
