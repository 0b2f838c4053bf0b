"""A front end that has parsed the common start of several files, and forks for each. See native/forking.c."""

import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelkiln.compilers.nvcc.listing import Step
from kernelkiln.model.task import WATCH_SECONDS, Observed, StepFailed, TaskContext
from kernelkiln.sharing.common_start import best_common_start, pieces
from kernelkiln.sharing.cuttable import PROMOTING_FRONT_END_FLAG, promoting_pragma
from kernelkiln.sharing.precompiled import files_named_in
from kernelkiln.sharing.reading import Reading

ORDER_VARIABLE = "KERNELKILN_FORK"
# A member's position is sent as one byte.
LAST_POSITION = 255


def _name_own_source(step: Step) -> None:
    """cudafe++ starts its output with the first file that its input names, and the start names another member."""
    if step.program == "cudafe++":
        with open(step.text, "rb") as stream:
            source = stream.readline().split(b" ", 2)[2]
        output = Path(step.output)
        output.write_bytes(b"# 1 " + source + output.read_bytes().partition(b"\n")[2])


def _may_fail_on_unused_names(step: Step, text: bytes) -> bool:
    """cicc warns of those only in the file that its input names first, and the start names another member."""
    if step.program != "cicc":
        return False
    return any(map(PROMOTING_FRONT_END_FLAG.search, step.command)) or bool(promoting_pragma(text.decode("latin-1")))


class ForkingFrontEnd:
    """One pass's cudafe++ or cicc for all the members of a unit. It ends after its last member.

    The members' `steps` differ only in their folders, which are named by position and lie side by side.
    A member that lacks the start runs as nvcc would run it. So do all, if the program does not get ready.
    """

    def __init__(self, steps: Sequence[Step], library: str) -> None:
        self._steps, self._library = steps, library
        self._expected: set[int] = set()
        self._changed = threading.Condition()
        self.forks_for: set[int] = set()
        # The members that it has done a step for, and the files that their start comes from.
        self.forked: list[int] = []
        self.shared_files: set[bytes] = set()
        self._statuses: dict[int, int] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._is_ready = self._has_ended = False
        self._start_messages = self._own_folder = ""
        self._log: Observed

    def _common_start(self, lacking: Sequence[int]) -> dict[int, int]:
        texts = {}
        for position in lacking:
            step = self._steps[position]
            if not _may_fail_on_unused_names(step, text := Path(step.text).read_bytes()):
                texts[position] = pieces(text)
        members = list(texts)
        return {members[number]: end for number, end in best_common_start(list(texts.values())).items()}

    def _write_inputs(self, ends: Mapping[int, int], start_file: Path) -> set[int]:
        for position, end in ends.items():
            text = Path(self._steps[position].text).read_bytes()
            Path(f"{self._steps[position].text}.rest").write_bytes(text[end:])
            if position == min(ends):
                start_file.write_bytes(text[:end])
                self.shared_files = files_named_in(text[:end]) - files_named_in(text.partition(b"\n")[0])
        return set(ends)

    def start(self, lacking: Sequence[int], context: TaskContext, start_bytes: int = 0) -> str:
        """Parse the common start of the members that will `go_on`. It is looked for, unless its length is given."""
        self._expected = set(lacking)
        own_input = Path(self._steps[0].text)
        start_file = own_input.parent.with_name("start") / own_input.name
        start_file.parent.mkdir(exist_ok=True)
        able = [position for position in lacking if position <= LAST_POSITION] if self._library and lacking[1:] else []
        ends = dict.fromkeys(able, start_bytes) if start_bytes else self._common_start(able)
        if not (members := self._write_inputs(ends, start_file)):
            return ""
        folder, (reading, writing) = os.open(start_file.parent, os.O_RDONLY), os.pipe()
        command = [word.replace(f"{own_input.parent}/", f"/proc/self/fd/{folder}/") for word in self._steps[0].command]
        environ = {
            **context.environ,
            "LD_PRELOAD": ":".join(filter(None, [self._library, context.environ.get("LD_PRELOAD")])),
            ORDER_VARIABLE: f"{writing} {folder} {Step(command).text}",
        }
        self._log, self._own_folder = context.new_log(environ), f"/proc/self/fd/{folder}"
        environ |= self._log.variables
        with open(f"{start_file}.log", "wb") as log:
            self._process = subprocess.Popen(
                command, env=environ, stdin=subprocess.PIPE, stdout=log, stderr=log, pass_fds=(folder, writing)
            )
        os.close(folder)
        os.close(writing)
        threading.Thread(target=self._listen, args=(reading,), daemon=True).start()
        parse = Reading(start_file)
        with self._changed:
            while not self._changed.wait_for(lambda: self._is_ready or self._has_ended, WATCH_SECONDS):
                parse.sample(self._process.pid)
        if self._has_ended:
            return ""
        context.note_headers(parse.seconds_by_header())
        self._start_messages = Path(f"{start_file}.log").read_text(errors="replace")
        self.forks_for = members
        return ""

    def _listen(self, descriptor: int) -> None:
        with open(descriptor) as answers:
            for line in answers:
                with self._changed:
                    if line == "ready\n":
                        self._is_ready = True
                    else:
                        position, status = map(int, line.split())
                        self._statuses[position] = os.waitstatus_to_exitcode(status)
                    self._changed.notify_all()
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _fork(self, position: int) -> tuple[int, str]:
        assert self._process and self._process.stdin
        try:
            os.write(self._process.stdin.fileno(), bytes([position]))
        except BrokenPipeError:
            return self._process.wait() or -signal.SIGKILL, ""
        with self._changed:
            self._changed.wait_for(lambda: position in self._statuses or self._has_ended)
        if position not in self._statuses:
            return self._process.wait() or -signal.SIGKILL, ""
        log = Path(f"{self._steps[position].text}.log")
        return self._statuses[position], self._start_messages + log.read_text(errors="replace")

    def go_on(self, position: int, context: TaskContext) -> str:
        """Do one member's step."""
        step = self._steps[position]
        if position not in self.forks_for:
            return context.run(step.command)
        status, said = self._fork(position)
        if status:
            raise StepFailed.of(step.program, status, said)
        context.observed.add(self._log.read([self._own_folder]))
        _name_own_source(step)
        self.forked.append(position)
        return said

    def note_done(self, position: int) -> None:
        """The member has its step, from here or from elsewhere."""
        with self._changed:
            is_last = self._expected == {position}
            self._expected.discard(position)
        if is_last and self._process:
            self._process.communicate()
