"""Checking and timing every candidate on one shape, through a worker that is started again when it is lost."""

import contextlib
import select
import signal
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence

import msgspec

from kernelkiln.base.errors import KilnError
from kernelkiln.tuning.protocol import Check, Prepare, Time, TrialReply, TrialRequest, encode_request
from kernelkiln.tuning.results import Measured

PREPARE_SECONDS = 900
REPEATS = 9
# Those this near to the best decide the table, so they are timed again, in turns.
FINALIST_RATIO = 1.12
FINAL_ROUNDS = 3


class Unprepared(KilnError):
    """A shape's tensors or its reference could not be made."""


class Trials:
    """A candidate that gives no answer within `patience_seconds` is taken to hang."""

    def __init__(self, patience_seconds: float) -> None:
        self._patience_seconds = patience_seconds
        self._process: subprocess.Popen[bytes] | None = None

    def close(self) -> None:
        if self._process:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
        self._process = None

    def _exchange(self, request: TrialRequest, seconds: float) -> TrialReply:
        command = [sys.executable, "-m", "kernelkiln.tuning.worker"]
        process = self._process = self._process or subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(encode_request(request))
            process.stdin.flush()
        if not select.select([process.stdout], [], [], seconds)[0]:
            reply = TrialReply(fault=f"it hangs: no answer within {seconds:g} s")
        elif line := process.stdout.readline():
            reply = msgspec.json.decode(line, type=TrialReply)
            reply.fault = reply.fault and f"it fails: {reply.fault}"
        else:
            status = process.wait()
            reply = TrialReply(
                fault=f"it crashes: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"
            )
        if reply.fault:
            self.close()
        return reply

    def _prepare(self, task: Prepare) -> TrialReply:
        reply = self._exchange(task, PREPARE_SECONDS)
        if reply.fault:
            raise Unprepared(reply.fault)
        return reply

    def measure(self, task: Prepare, candidates: Sequence[str], measured: Measured) -> dict[str, str]:
        """Fill `measured` in. Returns the candidates to drop, with the reasons."""
        has_reference = self._prepare(task).has_reference
        dropped: dict[str, str] = {}
        checked: dict[str, TrialReply] = {}
        times: dict[str, list[float]] = {}

        def ask(request: Check | Time) -> TrialReply:
            if self._process is None:
                self._prepare(task)
            reply = self._exchange(request, self._patience_seconds)
            if reply.fault:
                dropped[request.instance] = reply.fault
            elif reply.microseconds:
                times.setdefault(request.instance, []).append(reply.microseconds)
            return reply

        for name in candidates:
            reply = ask(Check(name))
            if reply.refusal:
                measured.refused[name] = reply.refusal
            elif not reply.fault:
                checked[name] = reply
        dropped |= _wrong(checked, has_reference)
        for name in [name for name in checked if name not in dropped]:
            ask(Time(name, REPEATS))
        best = min((each[0] for each in times.values()), default=0)
        for name in [name for name, each in times.items() if each[0] <= best * FINALIST_RATIO] * FINAL_ROUNDS:
            if name not in dropped:
                ask(Time(name, REPEATS))
        measured.microseconds = {name: round(statistics.median(each), 3) for name, each in times.items()}
        return dropped


def _wrong(checked: dict[str, TrialReply], has_reference: bool) -> dict[str, str]:
    if has_reference:
        return {
            name: f"it is wrong: off by {reply.error:.2g} of the reference's largest element"
            for name, reply in checked.items()
            if reply.result
        }
    votes = Counter(reply.result for reply in checked.values()).most_common(2)
    if votes[1:] and votes[0][1] == votes[1][1]:
        raise Unprepared("the candidates' results differ, and none has a majority; give [operator] a `reference`")
    return {
        name: f"it is wrong: it differs from {votes[0][1]} others that agree"
        for name, reply in checked.items()
        if reply.result != votes[0][0]
    }
