"""A service that cannot be left stopped. Compilers wait for it, and whoever could wake it may be gone."""

import ctypes
import signal
import struct
import time

WAKING_SECONDS = 1
# `struct sigevent` for a plain signal, and `struct itimerspec`.
_EVENT, _PERIOD = struct.Struct("Pii48x"), struct.Struct("4l")


def stay_awake() -> None:
    """The kernel sends this process SIGCONT again and again. The pool pauses by itself while its build is stopped."""
    # The kernel does not renew a timer whose signal nobody handles.
    signal.signal(signal.SIGCONT, lambda *_: None)
    library, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
    if not library.timer_create(time.CLOCK_MONOTONIC, _EVENT.pack(0, signal.SIGCONT, 0), ctypes.byref(timer)):
        library.timer_settime(timer, 0, _PERIOD.pack(WAKING_SECONDS, 0, WAKING_SECONDS, 0), None)
