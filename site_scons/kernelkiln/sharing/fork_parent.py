"""A front end that has parsed the start of a text, and forks for each way of going on. See native/forking.c."""

import contextlib
import os
import signal
import subprocess
import threading
from pathlib import Path

from kernelkiln.compilers.nvcc.listing import Step
from kernelkiln.model.task import WATCH_SECONDS, StepFailed, TaskContext
from kernelkiln.sharing.reading import Reading

ORDER_VARIABLE = "KERNELKILN_FORK"
# A child's position is sent as one byte.
LAST_POSITION = 255
_START, _KILL = b"s", b"k"


class ForkParent:
    """Making one parses `start_file`. Unless it `is_ready` then, the program cannot fork.

    Each child has a folder beside that file's, named by its position. Its step is `step` in that folder.
    """

    def __init__(self, step: Step, start_file: Path, library: str, context: TaskContext) -> None:
        self._changed, self._statuses = threading.Condition(), dict[int, int]()
        self.is_ready = self._has_ended = False
        folder, (reading, writing) = os.open(start_file.parent, os.O_RDONLY), os.pipe()
        self._own_folder = f"/proc/self/fd/{folder}"
        step = step.replacing(f"{os.path.dirname(step.text)}/", f"{self._own_folder}/")
        environ = {
            **context.environ,
            "LD_PRELOAD": ":".join(filter(None, [library, context.environ.get("LD_PRELOAD")])),
            ORDER_VARIABLE: f"{writing} {folder} {step.text}",
        }
        self._log = context.new_log(environ)
        environ |= self._log.variables
        with open(f"{start_file}.log", "wb") as log:
            self._process = subprocess.Popen(
                step.command, env=environ, stdin=subprocess.PIPE, stdout=log, stderr=log, pass_fds=(folder, writing)
            )
        os.close(folder)
        os.close(writing)
        threading.Thread(target=self._listen, args=(reading,), daemon=True).start()
        with context.running():
            self._wait_for_parse(Reading(start_file), context)
        self._start_messages = Path(f"{start_file}.log").read_text(errors="replace")

    def _wait_for_parse(self, parse: Reading, context: TaskContext) -> None:
        with self._changed:
            while not self._changed.wait_for(lambda: self.is_ready or self._has_ended, WATCH_SECONDS):
                parse.sample(self._process.pid)
                if context.keep_running and not context.keep_running():
                    self._process.kill()
        if self.is_ready:
            context.note_headers(parse.seconds_by_header(context.spelled))

    def _listen(self, descriptor: int) -> None:
        with open(descriptor) as answers:
            for line in answers:
                with self._changed:
                    if line == "ready\n":
                        self.is_ready = True
                    else:
                        position, status = map(int, line.split())
                        self._statuses[position] = os.waitstatus_to_exitcode(status)
                    self._changed.notify_all()
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _request(self, letter: bytes, position: int) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), letter + bytes([position]))

    def _has_answer(self, position: int, seconds: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: position in self._statuses or self._has_ended, seconds)

    def fork(self, position: int, step: Step, context: TaskContext) -> str:
        """Returns what the whole step has said. The rest of its text lies beside that, with `.rest` added."""
        with context.running():
            self._request(_START, position)
            while not self._has_answer(position, WATCH_SECONDS if context.keep_running else None):
                if context.keep_running and not context.keep_running():
                    self._request(_KILL, position)
        if position not in self._statuses:
            raise StepFailed.of(step.program, self._process.wait() or -signal.SIGKILL, "")
        log = Path(f"{step.text}.log")
        # A child may be killed before it has opened that.
        said = self._start_messages + (log.read_text(errors="replace") if log.exists() else "")
        if status := self._statuses[position]:
            raise StepFailed.of(step.program, status, said)
        context.observed.add(self._log.read([self._own_folder]))
        return said

    def close(self) -> None:
        self._process.communicate()
