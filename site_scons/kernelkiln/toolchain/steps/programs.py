"""Running a compile's programs, side by side where cores allow, and keeping what they print."""

import contextlib
import os
import queue
import re
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence


class StepFailed(Exception):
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

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.seconds += time.monotonic() - began

    def output_of(self, command: Sequence[str], given: bytes = b"") -> str:
        try:
            with self._timed():
                result = subprocess.run(
                    command, env=self.environ, input=given, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
                )
        except OSError as error:
            raise StepFailed(127, f"cannot run {command[0]}: {error.strerror}\n") from None
        # An older jemalloc remarks on a setting that it does not know.
        output = re.sub(r"<jemalloc>: Invalid conf pair.*\n", "", result.stdout.decode(errors="replace"))
        if result.returncode < 0:
            output += f"{os.path.basename(command[0])} died due to signal {-result.returncode}\n"
        if result.returncode:
            raise StepFailed(result.returncode, output)
        return output

    def keep(self, output: str) -> None:
        # The host and device passes read the same text, and often say the same about it.
        if output not in self.outputs:
            self.outputs.append(output)

    def run(self, command: Sequence[str]) -> None:
        self.keep(self.output_of(command))
