"""The native library of a generated package, and its dispatcher."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ._demand import compile_instance
from ._errors import Excluded, KernelError, NoGpu, NotBuilt, WrongGpu
from ._family import Family, Instance, Kernel
from ._operator import Operator
from ._pickling import Global, load_in_child_processes

_NOT_BUILT = 3
_MISSES = {2: Excluded, _NOT_BUILT: NotBuilt, 4: WrongGpu, 5: NoGpu, 6: WrongGpu}


class _Found(ctypes.Structure):
    _fields_ = (("launcher", ctypes.c_void_p), ("arch", ctypes.c_char_p))


def _has_torch() -> bool:
    """Whether a PyTorch is installed that takes operators from Python, as it does since 2.4."""
    return importlib.util.find_spec("torch") is not None and hasattr(
        importlib.import_module("torch").library, "custom_op"
    )


class Library(Global):
    """Nothing native is loaded until a kernel is selected, unless the library registers PyTorch operators."""

    def __init__(self, package_file: str, module: str, attributes: Mapping[str, str]) -> None:
        """`attributes` has the name of each family in the package, whose own name is `module`."""
        self._package = Path(package_file).parent
        self._record = json.loads((self._package / "record.json").read_bytes())
        self.name: str = self._record["library"]
        self.path = self._package / "_lib" / f"lib{self.name}.so"
        self.families = {
            name: (Operator if family.get("operator") else Family)(self, name, family)
            for name, family in self._record["families"].items()
        }
        self.export_as(module, "_library")
        for name, attribute in attributes.items():
            self.families[name].export_as(module, attribute)
        if self._record["namespace"]:
            load_in_child_processes(self._package.parent.absolute(), (Library, Family, Operator, Kernel))
        operators = [family for family in self.families.values() if isinstance(family, Operator)]
        self._in_torch = operators if operators and _has_torch() else []
        if self._in_torch:
            from ._torch import Namespace

            namespace = Namespace(self._record["namespace"] or self.name)
            for operator in self._in_torch:
                operator.register_with_torch(namespace)
        if self._record["torch"]:
            self.load()

    def import_backwards(self) -> None:
        """The package calls this last, since a backward may import the families from it."""
        for operator in self._in_torch:
            operator.import_backward()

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

    def wait(self, device: int) -> None:
        if status := self._native.kernelkiln_wait(device):
            raise KernelError(f"a kernel of {self.name} failed on GPU {device}, with the driver's error {status}")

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
