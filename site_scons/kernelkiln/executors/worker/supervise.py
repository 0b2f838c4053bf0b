"""One compile from assignment to answer. When the build's end of standard input closes, the compile ends too.

Each further line on standard input lets one action start, or says that steps have been fetched.
"""

import contextlib
import functools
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

from kernelkiln.compilers.arguments import is_stream
from kernelkiln.compilers.nvcc.depfile import headers_of_passes
from kernelkiln.executors.worker.graph import Done, GraphRunner
from kernelkiln.executors.worker.programs import run_program
from kernelkiln.model.action import Product, StepFailed
from kernelkiln.model.assignment import ANSWER_PREFIX, MEMBER_PREFIX, Answer, Assignment, MemberAnswer, StandIn, Way
from kernelkiln.model.directions import NEWS_PREFIX, Go, News
from kernelkiln.model.outcome import Refused
from kernelkiln.model.shelving import FETCH_PREFIX, FETCHED, KEPT_PREFIX
from kernelkiln.model.timing import Timed, Trace
from kernelkiln.sharing.graphs import graph_of
from kernelkiln.sharing.reuse.shelf import Shelf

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
            runner.go(Go(*json.loads(line)))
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


class _RemoteSteps:
    """The build talks to the remote store. Only a directed worker can hear its answers."""

    def __init__(self, is_directed: bool) -> None:
        self._is_directed, self._asking = is_directed, threading.Lock()

    def fetch(self, keys: Sequence[str]) -> None:
        if self._is_directed:
            with self._asking:
                _say(FETCH_PREFIX + " ".join(keys))
                _fetched.acquire()

    def offer(self, key: str) -> None:
        _say(KEPT_PREFIX + key)


def _environment(assignment: Assignment) -> dict[str, str]:
    environ = dict(os.environ if assignment.environ is None else assignment.environ)
    # nvcc pastes TMPDIR into shell commands, so it gets the short relative name. A launcher's server needs the whole.
    scratch = os.path.abspath(assignment.scratch)
    plain = not set(scratch) & set('"$`,\\\n')
    environ["TMPDIR"] = scratch if assignment.launcher and plain else assignment.scratch
    return environ if assignment.stand_in else environ | {"LC_ALL": "C"}


def _cut(log: str) -> str:
    if len(log) <= MAX_LOG_CHARACTERS:
        return log
    return log[: MAX_LOG_CHARACTERS // 2] + "\n[cut]\n" + log[-MAX_LOG_CHARACTERS // 2 :]


def _log(done: Iterable[Done], assignment: Assignment) -> str:
    """The host and device passes read the same text, and often say the same about it. nvcc prints it all."""
    messages = [each.messages for each in done]
    return _cut("".join(messages if assignment.stand_in else dict.fromkeys(messages)))


class _Compile:
    """One assignment's way through a runner, and the answers about it."""

    def __init__(self, assignment: Assignment, runner: GraphRunner) -> None:
        self._assignment, self._runner = assignment, runner
        self._began, self._began_ns, self._sampled_bytes = time.monotonic(), 0, [0]
        if assignment.sample_with:
            threading.Thread(target=_sample, args=(assignment, self._sampled_bytes), daemon=True).start()

    def _done_for(self, member: int | None) -> list[Done]:
        return [done for done in self._runner.done if done.action.member == member]

    def _member_answer(self, position: int, product: Product, read_by_all: set[str]) -> MemberAnswer:
        own = self._done_for(position)
        return MemberAnswer(
            log=_log(own, self._assignment),
            inputs=sorted(product.inputs - read_by_all),
            named_places=sorted(product.named_places),
            work_seconds=sum(done.seconds for done in own),
            own_seconds=sum(done.own_seconds for done in own),
            headers=headers_of_passes(product.headers),
            reused_steps=product.reused_steps,
            has_compiled=product.has_compiled,
            cut_from=product.cut_from,
        )

    def _answer(self, products: dict[int, Product], status: int = 0, last_words: str = "") -> Answer:
        """About these members, by their positions, or about all if there are none."""
        read_by_all = set.intersection(*(product.inputs for product in products.values())) if products else set()
        done = [each for each in self._runner.done if not products or each.action.member in (None, *products)]
        usages = [resource.getrusage(who) for who in (resource.RUSAGE_CHILDREN, resource.RUSAGE_SELF)]
        return Answer(
            status=status,
            log=_cut(_log(done, self._assignment) + last_words),
            shared_log=_cut(_log(self._done_for(None), self._assignment) + last_words),
            seconds=time.monotonic() - self._began,
            work_seconds=sum(each.seconds for each in done),
            own_seconds=sum(each.own_seconds for each in done),
            cpu_seconds=sum(usage.ru_utime + usage.ru_stime for usage in usages),
            peak_bytes=max(self._sampled_bytes[0], usages[0].ru_maxrss * 1024),
            inputs=sorted(read_by_all),
            began_ns=self._began_ns,
            host=os.environ.get("SLURMD_NODENAME") or os.uname().nodename,
            refusal=None,
            members=[self._member_answer(position, product, read_by_all) for position, product in products.items()],
            steps=[self._from_the_start(step) for each in done for step in each.steps],
            trace=self._trace() if products else {},
        )

    def _from_the_start(self, step: Timed) -> Timed:
        return step._replace(began=round(step.began - self._began, 3), ended=round(step.ended - self._began, 3))

    def _trace(self) -> Trace:
        if not self._assignment.steps.traces:
            return {}
        from kernelkiln.compilers.nvcc.time_trace import read_traces

        return read_traces(self._assignment.scratch)

    def _attempt(self, command: Sequence[str]) -> dict[int, Product]:
        assignment = self._assignment
        run = functools.partial(run_program, _environment(assignment), stands_in=bool(assignment.stand_in))
        shelf = Shelf(
            assignment.shelving, _RemoteSteps(assignment.is_directed) if assignment.shelving.has_remote else None
        )
        graph = graph_of(assignment._replace(command=command), run, shelf)

        def member_ended(position: int) -> None:
            product = graph.products[position]
            if assignment.stand_in and any(map(is_stream, product.inputs)):
                raise StepFailed(1, "it includes a file that only the caller's process can read\n")
            if assignment.is_directed and assignment.way is Way.FORKED:
                _say(MEMBER_PREFIX + json.dumps([position, self._answer({position: product})]))

        self._runner.run(graph.actions, member_ended)
        return dict(enumerate(graph.products))

    def _attempt_with_fallback(self) -> Answer:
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

    def run(self) -> Answer:
        scratch = self._assignment.scratch
        try:
            os.utime(scratch)
            self._began_ns = os.stat(scratch).st_ctime_ns
            return self._attempt_with_fallback()
        except Refused as refused:
            return self._answer({})._replace(refusal=refused.refusal)
        except StepFailed as failure:
            return self._answer({}, failure.status, failure.output)
        except OSError as error:
            return self._answer({}, 1, f"{error.filename or scratch}: {error.strerror}\n")
        except MemoryError:
            return self._answer({}, 1, "worker: out of memory\n")


def _tell(news: News) -> None:
    _say(NEWS_PREFIX + json.dumps(news))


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
    runner = GraphRunner(_environment(assignment), assignment.cores, tell, bool(assignment.stand_in), huge_page_environ)
    watchdog = threading.Thread(target=_watch, args=(assignment, runner, relay), daemon=True)
    watchdog.start()
    if relay and relay.stdin:
        with contextlib.suppress(BrokenPipeError):
            relay.stdin.write(assignment.relay.encode())
            relay.stdin.flush()
        status = relay.wait()
    else:
        _say(ANSWER_PREFIX + json.dumps(_Compile(assignment, runner).run()))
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
