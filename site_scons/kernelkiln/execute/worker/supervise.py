"""One compile from order to answer. When the build's end of standard input closes, the compile ends too."""

import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time

from kernelkiln.execute.worker.depfile import read_inputs
from kernelkiln.execute.worker.order import ANSWER_PREFIX, Answer, Order
from kernelkiln.execute.worker.shell import Programs, StepFailed
from kernelkiln.execute.worker.steps import compile_in_steps

MAX_LOG_CHARACTERS = 8 * 2**20
RELAY_GRACE_SECONDS = 20
_abandoned = threading.Event()


def _watch(order: Order, relay: "subprocess.Popen[bytes] | None" = None) -> None:
    while os.read(0, 4096):
        pass
    _abandoned.set()
    if relay:
        # A scheduler's client must be left time to cancel its job.
        relay.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            relay.wait(RELAY_GRACE_SECONDS)
    os.killpg(0, signal.SIGTERM)
    if order.scratch:
        time.sleep(0.02)
        shutil.rmtree(order.scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _sample(order: Order, peak: list[int]) -> None:
    """On a cluster's node, nobody else sees this process tree."""
    sys.path += order.sample_with
    import psutil

    while True:
        with contextlib.suppress(psutil.Error):
            me = psutil.Process()
            peak[0] = max(peak[0], sum(process.memory_info().rss for process in [me, *me.children(recursive=True)]))
        time.sleep(0.25)


def _compile(order: Order, programs: Programs) -> list[str]:
    inputs = compile_in_steps(order, programs) if order.module_id else None
    if inputs is None:
        programs.run([*order.command, "-MD", "-MF", order.depfile])
    return read_inputs([order.depfile]) if inputs is None else inputs


def _answer(order: Order) -> Answer:
    began, peak = time.monotonic(), [0]
    if order.sample_with:
        threading.Thread(target=_sample, args=(order, peak), daemon=True).start()
    scratch = os.path.abspath(order.scratch)
    # nvcc pastes TMPDIR into shell commands, so it gets the short relative name. A launcher may run elsewhere.
    programs = Programs({**os.environ, "LC_ALL": "C", "TMPDIR": order.scratch if order.module_id else scratch})
    status, inputs, began_ns, last_words = 0, [], 0, ""
    try:
        os.utime(scratch)
        began_ns = os.stat(scratch).st_ctime_ns
        inputs = _compile(order, programs)
    except StepFailed as failure:
        status, last_words = failure.status, failure.output
    except OSError as error:
        status, last_words = 1, f"{error.filename or order.scratch}: {error.strerror}\n"
    except MemoryError:
        status, last_words = 1, "worker: out of memory\n"
    log = "".join([*programs.outputs, last_words])
    if len(log) > MAX_LOG_CHARACTERS:
        log = log[: MAX_LOG_CHARACTERS // 2] + "\n[cut]\n" + log[-MAX_LOG_CHARACTERS // 2 :]
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_bytes = max(peak[0], usage.ru_maxrss * 1024)
    seconds, cpu_seconds = time.monotonic() - began, usage.ru_utime + usage.ru_stime
    host = os.environ.get("SLURMD_NODENAME") or os.uname().nodename
    return Answer(status, log, seconds, cpu_seconds, peak_bytes, inputs, began_ns, host)


def main() -> None:
    order = Order(**json.loads(sys.stdin.buffer.readline() or sys.exit(1)))
    if os.getpgid(0) != os.getpid():
        os.setpgid(0, 0)
    os.chdir(order.cwd)
    # A handler, unlike SIG_IGN, is not inherited: the compilers still die of the signal, and we live to clean up.
    signal.signal(signal.SIGTERM, lambda *_: None if _abandoned.is_set() else os.killpg(0, signal.SIGKILL))
    relay = subprocess.Popen(order.command, stdin=subprocess.PIPE) if order.relay else None
    watchdog = threading.Thread(target=_watch, args=(order, relay), daemon=True)
    watchdog.start()
    if relay and relay.stdin:
        with contextlib.suppress(BrokenPipeError):
            relay.stdin.write(order.relay.encode())
            relay.stdin.flush()
        status = relay.wait()
    else:
        answer, status = _answer(order), 0
        if not _abandoned.is_set():
            with contextlib.suppress(BrokenPipeError):
                sys.stdout.write(f"\n{ANSWER_PREFIX}{json.dumps(answer)}\n")
                sys.stdout.flush()
    if _abandoned.is_set():
        watchdog.join()
    os._exit(status if status >= 0 else 128 - status)
