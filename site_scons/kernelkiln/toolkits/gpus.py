"""The driver and the GPUs present. As a script, it prints their compute capabilities."""

import ctypes
import functools
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass

_MAJOR_ATTRIBUTE, _MINOR_ATTRIBUTE = 75, 76
_STUB_LIBRARY, _NO_DEVICE = 34, 100


@dataclass(frozen=True)
class Gpu:
    """A GPU that is present. `number` is its compute capability, such as 90."""

    name: str
    number: int

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.number})"


@dataclass(frozen=True)
class Driver:
    """The newest CUDA that the driver supports, its GPUs, and its `error` if it is there and does not start."""

    cuda: str | None = None
    gpus: tuple[Gpu, ...] = ()
    error: str = ""


def _describe(library: ctypes.CDLL, status: int) -> str:
    words = []
    for function in ("cuGetErrorName", "cuGetErrorString"):
        text = ctypes.c_char_p()
        if hasattr(library, function) and not getattr(library, function)(status, ctypes.byref(text)) and text.value:
            words.append(text.value.decode(errors="replace"))
    return ": ".join([f"it does not start, with error {status}", *words])


@functools.cache
def find_driver() -> Driver:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Driver()
    version, total = ctypes.c_int(), ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(version)):
        return Driver()
    cuda = f"{version.value // 1000}.{version.value % 1000 // 10}"
    if status := library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(total)):
        return Driver(cuda, error="" if status in (_NO_DEVICE, _STUB_LIBRARY) else _describe(library, status))
    gpus = []
    for device in range(total.value):
        name, major, minor = ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int()
        library.cuDeviceGetName(name, len(name), device)
        library.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR_ATTRIBUTE, device)
        library.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR_ATTRIBUTE, device)
        gpus.append(Gpu(name.value.decode(errors="replace"), major.value * 10 + minor.value))
    return Driver(cuda, tuple(gpus))


def gpu_numbers() -> list[int]:
    return [gpu.number for gpu in find_driver().gpus]


def gpu_numbers_asked_apart(environ: Mapping[str, str]) -> list[int]:
    """The driver starts threads, and works in no child of a process that has asked it. So another process asks."""
    asked = subprocess.run([sys.executable, "-I", "-S", __file__], env=environ, capture_output=True, text=True)
    return [int(word) for word in asked.stdout.split() if word.isdecimal()]


if __name__ == "__main__":
    print(*gpu_numbers())  # noqa: T201
