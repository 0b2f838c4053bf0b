"""Families and kernels, on top of the library's dispatcher."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import itertools
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Union

from ._demand import compile_instance
from ._errors import Excluded, KernelError, LaunchError, NoGpu, NotBuilt, WrongGpu
from ._operator import Signature, backward_module, label_text
from ._outputs import Outputs, has_own_stream

Label = Union[str, int, float, bool]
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


def _as_uint64(value: object) -> object:
    """tvm-ffi's integers are signed."""
    if not isinstance(value, int) or value < 2**63:
        return value
    if value >= 2**64:
        raise ValueError(f"{value} does not fit into 64 bits")
    return ctypes.c_void_p(value)


def _one_or_all(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _has_torch() -> bool:
    """Whether a PyTorch is installed that takes operators from Python, as it does since 2.4."""
    return importlib.util.find_spec("torch") is not None and hasattr(
        importlib.import_module("torch").library, "custom_op"
    )


def _device_number(device: object) -> int:
    """From a number, `"cuda:1"` or a framework's device. -1 is the current one."""
    found = re.fullmatch(r"None|cuda|(?:cuda:)?(\d+)", str(device))
    if not found:
        raise ValueError(f"{device!r} is no CUDA device; give its number, or write 'cuda:1'")
    return int(found[1] or -1)


class Kernel:
    """One instance. Calling it launches on the tensors' device, and for PyTorch's on its current stream."""

    def __init__(self, library: Library, name: str, record: Mapping[str, Any], device: int = -1) -> None:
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

    def __init__(self, library: Library, name: str, record: Mapping[str, Any]) -> None:
        self._library, self._record = library, record
        self._selected: dict[tuple[str, int], Kernel] = {}
        self._words = {
            axis["name"]: {label_text(label): word for label, word in axis["values"]} for axis in record["axes"]
        }
        self.name = name
        self.axes: dict[str, tuple[Label, ...]] = {
            axis["name"]: tuple(label for label, _ in axis["values"]) for axis in record["axes"]
        }

    def __call__(self, *arguments: object, **named: object) -> Any:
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
        if label_text(label) not in words:
            raise ValueError(f"{self.name} has no {axis} {label!r}; it has {', '.join(words)}")
        return words[label_text(label)]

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
        spanning = [labels[: axis["in_product"]] for labels, axis in zip(self.axes.values(), self._record["axes"])]
        points = [*(itertools.product(*spanning) if self._record["product"] else ()), *self._record["singles"]]
        named = [(self._name(values), values) for point in points for values in [dict(zip(self.axes, point))]]
        return [Instance(name, self.name, values, self._library.built.get(name, ())) for name, values in named]


class Operator(Family):
    """A family that can be called with tensors. It infers their sizes, and picks the instance.

    A call that is given the outputs writes into them. One that leaves them out allocates and returns them.
    """

    def __init__(self, library: Library, name: str, record: Mapping[str, Any]) -> None:
        super().__init__(library, name, record)
        self._writing = Signature(name, record["operator"])
        self._returning = Signature(name, record["operator"], [output["name"] for output in record["outputs"]])
        self._outputs = Outputs(record["outputs"], self._returning, self._writing)
        self._count = len(self._writing.names)
        self._given_axes = [(n, axis) for n, axis in enumerate(self._writing.names) if axis in self.axes]
        self._uint64 = [n for n, wide in enumerate(self._writing.names) if wide in record["uint64"]]
        self._write: Callable[[tuple[object, ...]], Any] = self._run
        self._return: Any = self._run_into_new
        self._advice = "".join(f"; it cannot allocate its results, since {why}" for why in record["obstacles"][:1])
        if self._returning.results:
            self._advice = (
                f"; to have {', '.join(self._returning.results)} returned, give {', '.join(self._returning.names)}"
            )

    def _register(self, namespace: Any) -> None:
        from ._torch import TorchForm

        why = f"{self.name} has no gradient: its manifest names no `backward`. Add one, or detach its inputs"
        why_not_in_place = why
        if self._record["backward"] is not None:
            returning = f"{self.name}({', '.join(self._returning.names)})"
            why_not_in_place = f"{self.name} has no gradient when it is given its outputs; use what {returning} returns"
        self._write = TorchForm(namespace, self._writing, self._run, lambda _: None, why_not_in_place)
        if self._returning.results:
            self._return = TorchForm(namespace, self._returning, self._run_into_new, self._only_allocate, why)

    def _import_backward(self, package: str) -> None:
        from ._gradients import Backward

        if self._record["backward"] is not None:
            module = importlib.import_module(f".{backward_module(self.name)}", package)
            self._return.backward = Backward(module.backward, self._record["backward"])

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
            converted[index] = list(self._words[axis]).index(label_text(arguments[index]))
        for index in self._uint64:
            converted[index] = _as_uint64(arguments[index])
        return tuple(converted)

    def __call__(self, *arguments: object, **named: object) -> Any:
        if named or len(arguments) != self._count:
            writing = self._writing.bind(arguments, named)
            if self._returning.results and (writing is None or not self._writing.has_tensors_in_place(writing)):
                returning = self._returning.bind(arguments, named)
                if returning is not None and self._returning.has_tensors_in_place(returning):
                    return self._return(returning)
            arguments = self._writing.complete(arguments, named, self._advice) if writing is None else writing
        return self._write(arguments)

    def new(self, /, *arguments: object, **named: object) -> Any:
        """Allocate the outputs and return them, even where the arguments would also fit the form that writes."""
        if not self._returning.results:
            raise TypeError(f"{self.name} must be given the tensors that it writes{self._advice}")
        return self._return(self._returning.complete(arguments, named))

    def _only_allocate(self, arguments: tuple[object, ...]) -> Any:
        return _one_or_all(self._outputs.allocate(arguments))

    def _run_into_new(self, arguments: tuple[object, ...]) -> Any:
        outputs = self._outputs.allocate(arguments)
        self._run(self._outputs.for_launch(arguments, outputs))
        if has_own_stream(outputs[0]):
            self._library.wait(int(outputs[0].__dlpack_device__()[1]))
        return _one_or_all(outputs)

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
        operators = [family for family in self.families.values() if isinstance(family, Operator)]
        self._in_torch = operators if operators and _has_torch() else []
        if self._in_torch:
            from ._torch import Namespace

            namespace = Namespace(self._record["namespace"] or self.name)
            for operator in self._in_torch:
                operator._register(namespace)
        if self._record["torch"]:
            self.load()

    def import_backwards(self, package: str) -> None:
        """The package calls this last, since a backward may import the families from it."""
        for operator in self._in_torch:
            operator._import_backward(package)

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
