"""Families and kernels, on top of the library's dispatcher."""

import ctypes
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ._demand import compile_instance
from ._errors import Excluded, KernelError, LaunchError, NoGpu, NotBuilt, WrongGpu

Label = str | int | float | bool
_NOT_BUILT = 3
_MISSES = {2: Excluded, _NOT_BUILT: NotBuilt, 4: WrongGpu, 5: NoGpu, 6: WrongGpu}
_MISS = 1 << 32
_THREW = -32768


class Instance(NamedTuple):
    """`built` names the architectures that it is precompiled for."""

    name: str
    family: str
    values: Mapping[str, Label]
    built: tuple[str, ...]


class _Found(ctypes.Structure):
    _fields_ = (("launcher", ctypes.c_void_p), ("arch", ctypes.c_char_p))


def _text(label: object) -> str:
    return str(label).lower() if isinstance(label, bool) else str(label)


def _as_uint64(value: object) -> object:
    """tvm-ffi's integers are signed."""
    if not isinstance(value, int) or value < 2**63:
        return value
    if value >= 2**64:
        raise ValueError(f"{value} does not fit into 64 bits")
    return ctypes.c_void_p(value)


def _device_number(device: object) -> int:
    """From a number, `"cuda:1"` or a framework's device. -1 is the current one."""
    found = re.fullmatch(r"None|cuda|(?:cuda:)?(\d+)", str(device))
    if not found:
        raise ValueError(f"{device!r} is no CUDA device; give its number, or write 'cuda:1'")
    return int(found[1] or -1)


class Kernel:
    """One instance. Calling it launches on the tensors' device and the framework's current stream."""

    def __init__(self, library: "Library", name: str, record: Mapping[str, Any], device: int = -1) -> None:
        params: list[str] | None = record["arguments"]
        self._library, self._params = library, params or []
        self._uint64 = [self._params.index(wide) for wide in record.get("uint64", ())]
        self.name = name
        self.arch = library.resolve(name, device)
        """The architecture whose code runs on the device that the kernel was selected for."""
        if params is None:
            raise TypeError(f"{name} takes a C++ type by value, so only C++ can call it")
        self._launch = library.bind(name)

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(self._params)}) for {self.arch}>"

    def __call__(self, *arguments: object, **named: object) -> None:
        if named:
            rest = self._params[len(arguments) :]
            if set(named) != set(rest):
                raise TypeError(f"{self.name} takes {', '.join(self._params)}, each once")
            arguments += tuple(named[name] for name in rest)
        if self._uint64:
            arguments = tuple(_as_uint64(value) if n in self._uint64 else value for n, value in enumerate(arguments))
        status = self._launch(*arguments)
        if status:
            if status >= _MISS:
                self._library.resolve(self.name, status - _MISS)
                status = self._launch(*arguments)
            if status:
                raise LaunchError(self.name, status, self._library.last_error() if status == _THREW else "")


class Family:
    def __init__(self, library: "Library", name: str, record: Mapping[str, Any]) -> None:
        self._library, self._record = library, record
        self._selected: dict[tuple[str, int], Kernel] = {}
        self._words = {axis["name"]: {_text(label): word for label, word in axis["values"]} for axis in record["axes"]}
        self.name = name
        self.axes: dict[str, tuple[Label, ...]] = {
            axis["name"]: tuple(label for label, _ in axis["values"]) for axis in record["axes"]
        }

    def __repr__(self) -> str:
        return f"<family {self.name}({', '.join(self.axes)})>"

    def _name(self, values: Mapping[str, object]) -> str:
        if values.keys() != self._words.keys():
            raise TypeError(
                f"{self.name} is selected by {', '.join(self._words) or 'no axis'}; got {', '.join(values)}"
            )
        name = self.name
        for axis, words in self._words.items():
            word = words.get(_text(values[axis]))
            if word is None:
                raise ValueError(f"{self.name} has no {axis} {values[axis]!r}; it has {', '.join(words)}")
            name += "_" + word
        return name

    def select(self, on: object = None, /, **values: object) -> Kernel:
        """The instance with these axis values. One that was not precompiled is compiled now.

        It is chosen for the current device, or for the one that comes first or is given as `device=`.
        """
        device = _device_number(on if "device" in self._words else values.pop("device", on))
        name = self._name(values)
        if (name, device) not in self._selected:
            self._selected[name, device] = Kernel(self._library, name, self._record, device)
        return self._selected[name, device]

    def instances(self) -> list[Instance]:
        """Every declared instance, built or not."""
        spanning = [
            labels[: axis["in_product"]] for labels, axis in zip(self.axes.values(), self._record["axes"], strict=True)
        ]
        points = [*(itertools.product(*spanning) if self._record["product"] else ()), *self._record["singles"]]
        named = [
            (self._name(values), values) for point in points for values in [dict(zip(self.axes, point, strict=True))]
        ]
        return [Instance(name, self.name, values, self._library.built.get(name, ())) for name, values in named]


class Library:
    """Nothing native is loaded until a kernel is selected, unless the library registers PyTorch operators."""

    def __init__(self, package_file: str) -> None:
        self._package = Path(package_file).parent
        self._record = json.loads((self._package / "record.json").read_bytes())
        self._name: str = self._record["library"]
        self.path = self._package / "_lib" / f"lib{self._name}.so"
        self.families = {name: Family(self, name, family) for name, family in self._record["families"].items()}
        if self._record["torch"]:
            self.load()

    @functools.cached_property
    def built(self) -> dict[str, tuple[str, ...]]:
        found: dict[str, tuple[str, ...]] = {}
        for library in self._record["libraries"]:
            if library["arch"] and (self._package / "_lib" / library["file"]).exists():
                found |= {name: (*found.get(name, ()), library["arch"]) for name in library["instances"]}
        return found

    def instances(self) -> list[Instance]:
        """Every declared instance of every family."""
        return [instance for family in self.families.values() for instance in family.instances()]

    def load(self) -> None:
        """Load the shared library, with all that its `sources` define."""
        self._function("last_error")

    @functools.cached_property
    def _native(self) -> ctypes.CDLL:
        if self._record["torch"]:
            import torch  # noqa: F401
        try:
            native = ctypes.CDLL(str(self.path))
        except OSError as error:
            raise KernelError(f"cannot load {self._name}: {error}") from None
        native_error = getattr(native, f"{self._name}_last_error")
        native_error.restype = ctypes.c_char_p
        return native

    def _function(self, name: str) -> Any:
        return getattr(self._native, f"{self._name}_{name}")

    def last_error(self) -> str:
        return str(self._function("last_error")().decode(errors="replace"))

    def resolve(self, instance: str, device: int) -> str:
        """Make sure that the instance can run on the device, and name the architecture whose code will."""
        found = _Found()
        status = self._function("find")(instance.encode(), device, ctypes.byref(found))
        if status == _NOT_BUILT:
            path = compile_instance(self._package, instance, found.arch.decode(), self.last_error())
            status = self._function("load")(os.fsencode(path), found.arch)
            status = status or self._function("find")(instance.encode(), device, ctypes.byref(found))
        if status:
            raise ValueError(self.last_error()) if status == 1 else _MISSES.get(status, KernelError)(self.last_error())
        return str(found.arch.decode())

    @functools.cached_property
    def _module(self) -> Any:
        try:
            import tvm_ffi
        except ImportError:
            raise KernelError("calling kernels from Python needs tvm-ffi: pip install apache-tvm-ffi") from None
        return tvm_ffi.load_module(str(self.path))

    def bind(self, instance: str) -> Callable[..., int]:
        name = ctypes.create_string_buffer(instance.encode())
        launch: Callable[..., int] = self._module[f"{self._name}_bind"](ctypes.c_void_p(ctypes.addressof(name)))
        return launch
