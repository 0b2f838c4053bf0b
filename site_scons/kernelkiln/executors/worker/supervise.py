"""One compile from assignment to answer. When the build's end of standard input closes, the compile ends too.

Each further line on standard input is the number of cores that the compile may now use.
"""

import contextlib
import functools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time

from kernelkiln.model.assignment import ANSWER_PREFIX, PAST_PEAK_LINE, Answer, Assignment
from kernelkiln.sharing.compile import Compile
from kernelkiln.sharing.preprocess import Apart
from kernelkiln.sharing.programs import Cores, Programs, StepFailed

MAX_LOG_CHARACTERS = 8 * 2**20
RELAY_GRACE_SECONDS = 20
THREAD_STACK_BYTES = 2**19
_abandoned = threading.Event()


def _watch(assignment: Assignment, cores: Cores, relay: "subprocess.Popen[bytes] | None") -> None:
    for line in sys.stdin.buffer:
        cores.grant(int(line))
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
    return environ | {"LC_ALL": "C", "TMPDIR": scratch if assignment.launcher and plain else assignment.scratch}


def _cut(log: str) -> str:
    if len(log) <= MAX_LOG_CHARACTERS:
        return log
    return log[: MAX_LOG_CHARACTERS // 2] + "\n[cut]\n" + log[-MAX_LOG_CHARACTERS // 2 :]


def _answer(assignment: Assignment, cores: Cores) -> Answer:
    began, peak = time.monotonic(), [0]
    if assignment.sample_with:
        threading.Thread(target=_sample, args=(assignment, peak), daemon=True).start()
    programs = Programs(_environment(assignment))
    past_peak = functools.partial(_say, PAST_PEAK_LINE)
    work, members = Compile(assignment, programs, cores, past_peak), []
    status, began_ns, last_words, refusal = 0, 0, "", None
    try:
        os.utime(assignment.scratch)
        began_ns = os.stat(assignment.scratch).st_ctime_ns
        if assignment.is_forked:
            from kernelkiln.sharing.forked_compile import compile_forked

            members = compile_forked(assignment, programs.environ, cores, past_peak)
        else:
            work.run()
    except Apart as apart:
        refusal = apart.refusal
    except StepFailed as failure:
        status, last_words = failure.status, failure.output
    except OSError as error:
        status, last_words = 1, f"{error.filename or assignment.scratch}: {error.strerror}\n"
    except MemoryError:
        status, last_words = 1, "worker: out of memory\n"
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Answer(
        status=status,
        log=_cut("".join([*programs.outputs, *(member.log for member in members), last_words])),
        seconds=time.monotonic() - began,
        work_seconds=programs.seconds,
        own_seconds=work.own_seconds,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        peak_bytes=max(peak[0], usage.ru_maxrss * 1024),
        inputs=sorted(work.inputs),
        names_folder=work.names_folder,
        began_ns=min(began_ns, work.read_ns or began_ns),
        host=os.environ.get("SLURMD_NODENAME") or os.uname().nodename,
        refusal=refusal,
        members=[member._replace(log=_cut(member.log)) for member in members],
    )


def main() -> None:
    assignment = Assignment.from_json(json.loads(sys.stdin.buffer.readline() or sys.exit(1)))
    if os.getpgid(0) != os.getpid():
        os.setpgid(0, 0)
    os.chdir(assignment.cwd)
    # Threads only wait for programs, and their stacks count against `ulimit -d`.
    threading.stack_size(THREAD_STACK_BYTES)
    # A handler, unlike SIG_IGN, is not inherited: the compilers still die of the signal, and we live to clean up.
    signal.signal(signal.SIGTERM, lambda *_: None if _abandoned.is_set() else os.killpg(0, signal.SIGKILL))
    relay = subprocess.Popen(assignment.command, stdin=subprocess.PIPE) if assignment.relay else None
    cores = Cores(assignment.cores)
    watchdog = threading.Thread(target=_watch, args=(assignment, cores, relay), daemon=True)
    watchdog.start()
    if relay and relay.stdin:
        with contextlib.suppress(BrokenPipeError):
            relay.stdin.write(assignment.relay.encode())
            relay.stdin.flush()
        status = relay.wait()
    else:
        _say(ANSWER_PREFIX + json.dumps(_answer(assignment, cores)))
        status = 0
    if _abandoned.is_set():
        watchdog.join()
    os._exit(status if status >= 0 else 128 - status)
