"""Running a compile's programs, side by side where cores allow, and keeping what they print."""

import os
import queue
import re
import subprocess
import threading
import time
from collections.abc import Callable, Sequence


class StepFailed(Exception):
    """A program ended with this status and output."""

    def __init__(self, status: int, output: str) -> None:
        self.status, self.output = status, output


class Cores:
    """The cores that a compile may keep busy. The build can grant more while it runs."""

    def __init__(self, granted: int) -> None:
        self._granted, self._busy = granted, 0
        self._changed = threading.Condition()

    def grant(self, total: int) -> None:
        with self._changed:
            self._granted = total
            self._changed.notify_all()

    @property
    def idle(self) -> int:
        return max(self._granted - self._busy, 0)

    def take(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.idle)
            self._busy += 1

    def give_back(self) -> None:
        with self._changed:
            self._busy -= 1
            self._changed.notify_all()

    def wait_until_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._busy)

    def run_all(self, lanes: Sequence[Callable[[], object]], beside: Sequence[Callable[[], object]] = ()) -> None:
        """Start each lane, in order, as soon as a core is free. Those `beside` need none. The first failure ends it."""
        endings: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        failed = threading.Event()

        def run(lane: Callable[[], object], holds_core: bool) -> None:
            failure = None
            try:
                if not failed.is_set():
                    lane()
            except BaseException as error:
                failure = error
                failed.set()
            endings.put(failure)
            if holds_core:
                self.give_back()

        def start_lanes() -> None:
            for lane in lanes:
                self.take()
                try:
                    threading.Thread(target=run, args=(lane, True), daemon=True).start()
                except RuntimeError:
                    self.give_back()
                    endings.put(MemoryError())

        for lane in beside:
            threading.Thread(target=run, args=(lane, False), daemon=True).start()
        threading.Thread(target=start_lanes, daemon=True).start()
        for _ in (*lanes, *beside):
            if failure := endings.get():
                raise failure


class Programs:
    """Runs commands in one environment. `outputs` are their distinct messages, and `seconds` the sum of their times."""

    def __init__(self, environ: dict[str, str]) -> None:
        self.environ = environ
        self.outputs: list[str] = []
        self.seconds = 0.0

    def checked(self, program: str, run: Callable[[], tuple[int, str]]) -> str:
        """What a program printed. `run` gives its status and that text."""
        began = time.monotonic()
        status, output = run()
        self.seconds += time.monotonic() - began
        # An older jemalloc remarks on a setting that it does not know.
        output = re.sub(r"<jemalloc>: Invalid conf pair.*\n", "", output)
        if status < 0:
            output += f"{os.path.basename(program)} died due to signal {-status}\n"
        if status:
            raise StepFailed(status, output)
        return output

    def output_of(self, command: Sequence[str], given: bytes = b"") -> str:
        def run() -> tuple[int, str]:
            try:
                result = subprocess.run(
                    command, env=self.environ, input=given, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
                )
            except OSError as error:
                return 127, f"cannot run {command[0]}: {error.strerror}\n"
            return result.returncode, result.stdout.decode(errors="replace")

        return self.checked(command[0], run)

    def keep(self, output: str) -> None:
        # The host and device passes read the same text, and often say the same about it.
        if output not in self.outputs:
            self.outputs.append(output)

    def run(self, command: Sequence[str]) -> None:
        self.keep(self.output_of(command))
