"""Memory and event timing on the first GPU, through the driver alone, so that tuning needs no framework."""

import ctypes
import statistics
from collections.abc import Callable
from typing import Any

import numpy
from numpy.typing import NDArray

_L2_BYTES_ATTRIBUTE = 38
# Clearing this much evicts the cache, and keeps the GPU busy while the launch that is timed is queued.
FLUSH_IN_L2_SIZES = 5
WARM_UPS = 3


class DriverError(Exception):
    """A call of the CUDA driver failed."""


class GpuContext:
    """The first GPU, through the driver's own interface."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        context, l2_bytes = ctypes.c_void_p(), ctypes.c_int()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxPushCurrent_v2", context)
        self._call("cuDeviceGetAttribute", ctypes.byref(l2_bytes), _L2_BYTES_ATTRIBUTE, 0)
        self._flush_bytes = max(l2_bytes.value, 1) * FLUSH_IN_L2_SIZES
        self._flush = self.allocate(self._flush_bytes)
        self._events: list[ctypes.c_void_p] = []

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            name = ctypes.c_char_p()
            self._driver.cuGetErrorName(status, ctypes.byref(name))
            raise DriverError(f"{function} gave {(name.value or b'error').decode()} ({status})")

    def allocate(self, size_bytes: int) -> ctypes.c_void_p:
        address = ctypes.c_void_p()
        self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(max(size_bytes, 1)))
        return address

    def free(self, address: ctypes.c_void_p) -> None:
        self._call("cuMemFree_v2", address)

    def upload(self, address: ctypes.c_void_p, array: NDArray[Any]) -> None:
        """In row-major order, however the array lies in memory."""
        rows = numpy.ascontiguousarray(array)
        self._call("cuMemcpyHtoD_v2", address, ctypes.c_void_p(rows.ctypes.data), ctypes.c_size_t(rows.nbytes))

    def download(self, array: NDArray[Any], address: ctypes.c_void_p) -> None:
        """Into an array in row-major order. ctypes refuses any other."""
        memory = (ctypes.c_char * array.nbytes).from_buffer(array.data)
        self._call("cuMemcpyDtoH_v2", memory, address, ctypes.c_size_t(array.nbytes))

    def copy(self, target: ctypes.c_void_p, source: ctypes.c_void_p, size_bytes: int) -> None:
        self._call("cuMemcpyDtoD_v2", target, source, ctypes.c_size_t(size_bytes))

    def wait(self) -> None:
        self._call("cuCtxSynchronize")

    def microseconds(self, launch: Callable[[], object], repeats: int) -> float:
        """The median time of a launch on the default stream, each with a cold cache."""
        while len(self._events) < 2 * repeats:
            self._events.append(ctypes.c_void_p())
            self._call("cuEventCreate", ctypes.byref(self._events[-1]), 0)
        pairs = [(self._events[2 * n], self._events[2 * n + 1]) for n in range(repeats)]
        for start, end in pairs[:1] * WARM_UPS + pairs:
            self._call("cuMemsetD8Async", self._flush, 0, ctypes.c_size_t(self._flush_bytes), None)
            self._call("cuEventRecord", start, None)
            launch()
            self._call("cuEventRecord", end, None)
        self.wait()
        milliseconds, times = ctypes.c_float(), []
        for start, end in pairs:
            self._call("cuEventElapsedTime", ctypes.byref(milliseconds), start, end)
            times.append(milliseconds.value * 1000)
        return max(statistics.median(times), 0.001)
