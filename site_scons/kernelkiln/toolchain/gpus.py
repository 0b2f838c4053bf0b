"""The driver and the GPUs present."""

import ctypes
import functools
from dataclasses import dataclass

_MAJOR_ATTRIBUTE, _MINOR_ATTRIBUTE = 75, 76


@dataclass(frozen=True)
class Gpu:
    name: str
    number: int

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.number})"


@dataclass(frozen=True)
class Driver:
    cuda: str | None = None
    gpus: tuple[Gpu, ...] = ()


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
    if library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(total)):
        return Driver(cuda)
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
