"""Noticing Ctrl-C: SCons handles the signals itself, and tells no action that is running."""

import contextlib
import os
import signal

_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


class Interrupts:
    """Tells whether a signal came. A process has one wake-up descriptor, and so one of these."""

    def __init__(self) -> None:
        self._seen = False
        self._reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        with contextlib.suppress(ValueError):
            signal.set_wakeup_fd(writer, warn_on_full_buffer=False)

    def __call__(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            if _SIGNALS & set(os.read(self._reader, 256)):
                self._seen = True
        return self._seen
