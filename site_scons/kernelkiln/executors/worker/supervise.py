"""One compile from assignment to answer. When the build's end of standard input closes, the compile ends too.

Each further line on standard input is the number of cores that the compile may now use.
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
from kernelkiln.executors.worker.graph import Done, GraphRunner, run_program
from kernelkiln.model.action import Product, StepFailed
from kernelkiln.model.assignment import ANSWER_PREFIX, PAST_PEAK_LINE, Answer, Assignment, MemberAnswer, StandIn
from kernelkiln.model.outcome import Refused
from kernelkiln.sharing.graphs import graph_of

MAX_LOG_CHARACTERS = 8 * 2**20
RELAY_GRACE_SECONDS = 20
THREAD_STACK_BYTES = 2**19
_abandoned = threading.Event()


def _watch(assignment: Assignment, runner: GraphRunner, relay: "subprocess.Popen[bytes] | None") -> None:
    for line in sys.stdin.buffer:
        runner.grant(int(line))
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
        with contextlib.suppress(BrokenPipeError):
            sys.stdout.write(f"\n{line}\n")
            sys.stdout.flush()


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


def _compile(assignment: Assignment, runner: GraphRunner) -> tuple[Sequence[Product], str]:
    """The members' products, and a warning if it took the fallback."""

    def attempt(command: Sequence[str]) -> Sequence[Product]:
        run = functools.partial(run_program, _environment(assignment), stands_in=bool(assignment.stand_in))
        graph = graph_of(assignment._replace(command=command), run)
        runner.run(graph.actions)
        if assignment.stand_in and any(is_stream(path) for product in graph.products for path in product.inputs):
            raise StepFailed(1, "it includes a file that only the caller's process can read\n")
        return graph.products

    try:
        return attempt(assignment.command), ""
    except StepFailed as failure:
        if not assignment.fallback or not re.search(r"\berror\b", failure.output) or failure.status not in (1, 2):
            raise
        runner.wait_until_idle()
        try:
            return attempt(
                assignment.fallback
            ), f"{assignment.sources[0].label}:1: warning: {assignment.fallback_warning}\n"
        except StepFailed:
            raise failure from None


def _answer(assignment: Assignment, runner: GraphRunner) -> Answer:
    began, peak = time.monotonic(), [0]
    if assignment.sample_with:
        threading.Thread(target=_sample, args=(assignment, peak), daemon=True).start()
    products: Sequence[Product] = ()
    status, began_ns, last_words, refusal = 0, 0, "", None
    try:
        os.utime(assignment.scratch)
        began_ns = os.stat(assignment.scratch).st_ctime_ns
        products, last_words = _compile(assignment, runner)
    except Refused as refused:
        refusal = refused.refusal
    except StepFailed as failure:
        status, last_words = failure.status, failure.output
    except OSError as error:
        status, last_words = 1, f"{error.filename or assignment.scratch}: {error.strerror}\n"
    except MemoryError:
        status, last_words = 1, "worker: out of memory\n"
    read_by_all = set.intersection(*(product.inputs for product in products)) if products else set()
    members = []
    for position, product in enumerate(products):
        own = [done for done in runner.done if done.action.member == position]
        seconds = sum(done.seconds for done in own), sum(done.own_seconds for done in own)
        inputs, headers = sorted(product.inputs - read_by_all), headers_of_passes(product.headers)
        members.append(MemberAnswer(_log(own, assignment), inputs, product.names_folder, *seconds, headers))
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_CHILDREN, resource.RUSAGE_SELF)]
    return Answer(
        status=status,
        log=_cut(_log(runner.done, assignment) + last_words),
        shared_log=_cut(_log((done for done in runner.done if done.action.member is None), assignment) + last_words),
        seconds=time.monotonic() - began,
        work_seconds=sum(done.seconds for done in runner.done),
        own_seconds=sum(done.own_seconds for done in runner.done),
        cpu_seconds=sum(usage.ru_utime + usage.ru_stime for usage in usages),
        peak_bytes=max(peak[0], usages[0].ru_maxrss * 1024),
        inputs=sorted(read_by_all),
        began_ns=began_ns,
        host=os.environ.get("SLURMD_NODENAME") or os.uname().nodename,
        refusal=refusal,
        members=members,
    )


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
    past_peak = functools.partial(_say, PAST_PEAK_LINE)
    runner = GraphRunner(_environment(assignment), assignment.cores, past_peak, bool(assignment.stand_in))
    watchdog = threading.Thread(target=_watch, args=(assignment, runner, relay), daemon=True)
    watchdog.start()
    if relay and relay.stdin:
        with contextlib.suppress(BrokenPipeError):
            relay.stdin.write(assignment.relay.encode())
            relay.stdin.flush()
        status = relay.wait()
    else:
        _say(ANSWER_PREFIX + json.dumps(_answer(assignment, runner)))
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
