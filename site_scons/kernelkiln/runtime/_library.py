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
from ._operator import Signature, register_with_torch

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
    """One instance. Calling it launches on the tensors' device, and for PyTorch's on its current stream."""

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
    """One family of a library: its instances, and its plain call if it is an operator."""

    def __init__(self, library: "Library", name: str, record: Mapping[str, Any]) -> None:
        self._library, self._record = library, record
        self._selected: dict[tuple[str, int], Kernel] = {}
        self._words = {axis["name"]: {_text(label): word for label, word in axis["values"]} for axis in record["axes"]}
        self.name = name
        self.axes: dict[str, tuple[Label, ...]] = {
            axis["name"]: tuple(label for label, _ in axis["values"]) for axis in record["axes"]
        }

    def __call__(self, *arguments: object, **named: object) -> None:
        raise TypeError(f"{self.name} has no [operator] in its manifest; pick an instance with {self.name}.select()")

    def __repr__(self) -> str:
        return f"<family {self.name}({', '.join(self.axes)})>"

    def _name(self, values: Mapping[str, object]) -> str:
        if values.keys() != self._words.keys():
            raise TypeError(
                f"{self.name} is selected by {', '.join(self._words) or 'no axis'}; got {', '.join(values)}"
            )
        return "_".join([self.name, *(self._word(axis, values[axis]) for axis in self._words)])

    def _word(self, axis: str, label: object) -> str:
        words: dict[str, str] = self._words[axis]
        if _text(label) not in words:
            raise ValueError(f"{self.name} has no {axis} {label!r}; it has {', '.join(words)}")
        return words[_text(label)]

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


class Operator(Family):
    """A family that can be called with tensors. It infers their sizes, and picks the instance."""

    def __init__(self, library: "Library", name: str, record: Mapping[str, Any]) -> None:
        super().__init__(library, name, record)
        self._signature = Signature(name, record["operator"])
        self._count = len(self._signature.names)
        self._given_axes = [(n, axis) for n, axis in enumerate(self._signature.names) if axis in self.axes]
        self._uint64 = [n for n, wide in enumerate(self._signature.names) if wide in record["uint64"]]
        self._torch_operator, self._is_traced = register_with_torch(library.name, name, self._signature, self._run)

    @functools.cached_property
    def _launch(self) -> Callable[..., int]:
        return self._library.bind(self.name, "bind_operator")

    @property
    def last_instance(self) -> str:
        """The instance that this thread's last plain call chose."""
        return self._library.last_instance()

    def _for_dispatcher(self, arguments: tuple[object, ...]) -> tuple[object, ...]:
        converted = list(arguments)
        for index, axis in self._given_axes:
            self._word(axis, arguments[index])
            converted[index] = list(self._words[axis]).index(_text(arguments[index]))
        for index in self._uint64:
            converted[index] = _as_uint64(arguments[index])
        return tuple(converted)

    def __call__(self, *arguments: object, **named: object) -> None:
        if named or len(arguments) != self._count:
            arguments = self._signature.complete(arguments, named)
        if self._is_traced():
            self._torch_operator(*arguments)
        else:
            self._run(arguments)

    def _run(self, arguments: tuple[object, ...]) -> None:
        if self._given_axes or self._uint64:
            arguments = self._for_dispatcher(arguments)
        status = self._launch(*arguments)
        if status >= _MISS:
            self._library.resolve(self.last_instance, status - _MISS)
            status = self._launch(*arguments)
        if status:
            raise LaunchError(self.last_instance, status, self._library.last_error())


class Library:
    """Nothing native is loaded until a kernel is selected, unless the library registers PyTorch operators."""

    def __init__(self, package_file: str) -> None:
        self._package = Path(package_file).parent
        self._record = json.loads((self._package / "record.json").read_bytes())
        self.name: str = self._record["library"]
        self.path = self._package / "_lib" / f"lib{self.name}.so"
        self.families = {
            name: (Operator if family.get("operator") else Family)(self, name, family)
            for name, family in self._record["families"].items()
        }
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
            import torch  # type: ignore[import-not-found, unused-ignore]  # noqa: F401
        try:
            native = ctypes.CDLL(str(self.path))
        except OSError as error:
            raise KernelError(f"cannot load {self.name}: {error}") from None
        for function in ("last_error", "last_instance"):
            getattr(native, f"{self.name}_{function}").restype = ctypes.c_char_p
        return native

    def _function(self, name: str) -> Any:
        return getattr(self._native, f"{self.name}_{name}")

    def last_error(self) -> str:
        return str(self._function("last_error")().decode(errors="replace"))

    def last_instance(self) -> str:
        return str(self._function("last_instance")().decode())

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
            import tvm_ffi  # type: ignore[import-not-found, unused-ignore]
        except ImportError:
            raise KernelError("calling kernels from Python needs tvm-ffi: pip install apache-tvm-ffi") from None
        return tvm_ffi.load_module(str(self.path))

    def bind(self, callee: str, binder: str = "bind") -> Callable[..., int]:
        name = ctypes.create_string_buffer(callee.encode())
        launch: Callable[..., int] = self._module[f"{self.name}_{binder}"](ctypes.c_void_p(ctypes.addressof(name)))
        return launch
