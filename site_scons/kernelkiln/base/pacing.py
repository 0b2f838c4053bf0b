"""Work whose cost grows with a build's size, done so seldom that its share of the time does not."""

import contextlib
import time
from collections.abc import Iterator


class Pace:
    """Spaces a chore out to `share` of the time, and at least `least_seconds` apart. It is due at first."""

    def __init__(self, share: float, least_seconds: float = 0.0) -> None:
        self._share, self._least_seconds = share, least_seconds
        self._next = float("-inf")

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    @contextlib.contextmanager
    def doing(self) -> Iterator[None]:
        began = time.thread_time()
        try:
            yield
        finally:
            self._next = time.monotonic() + max((time.thread_time() - began) / self._share, self._least_seconds)
