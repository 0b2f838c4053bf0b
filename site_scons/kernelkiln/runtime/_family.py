"""A family, and the kernels that are selected from it."""

from __future__ import annotations

import ctypes
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Union

from ._errors import LaunchError
from ._lazy_bits import refuse_lazy_bits
from ._pickling import Global
from ._signature import label_text

if TYPE_CHECKING:
    from ._library import Library

Label = Union[str, int, float, bool]
MISS = 1 << 32
_THREW = -32768


class Instance(NamedTuple):
    """`built` names the architectures that it is precompiled for."""

    name: str
    family: str
    values: Mapping[str, Label]
    built: tuple[str, ...]


def as_uint64(value: object) -> object:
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

    def __init__(self, family: Family, name: str, device: int = -1) -> None:
        """Nothing is loaded yet, so that a pickle of it can be read on a machine with no GPU."""
        params: list[str] | None = family._record["arguments"]
        if params is None:
            raise TypeError(f"{name} takes a C++ type by value, so only C++ can call it")
        self._family, self._library, self._device, self._params = family, family._library, device, params
        self._uint64 = [params.index(wide) for wide in family._record.get("uint64", ())]
        self.name = name

    @functools.cached_property
    def arch(self) -> str:
        """The architecture whose code runs on the device that the kernel was selected for."""
        return self._library.resolve(self.name, self._device)

    @functools.cached_property
    def _launch(self) -> Callable[..., int]:
        return self._library.bind(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._family, self.name, self._device)

    def __copy__(self) -> Kernel:
        return self

    def __deepcopy__(self, memo: object) -> Kernel:
        return self

    def __repr__(self) -> str:
        arch = f" for {self.arch}" if "arch" in vars(self) else ""
        return f"<kernel {self.name}({', '.join(self._params)}){arch}>"

    def __call__(self, *arguments: object, **named: object) -> None:
        if named:
            rest = self._params[len(arguments) :]
            if set(named) != set(rest):
                raise TypeError(f"{self.name} takes {', '.join(self._params)}, each once")
            arguments += tuple(named[name] for name in rest)
        refuse_lazy_bits(self.name, self._params, arguments)
        if self._uint64:
            arguments = tuple(as_uint64(value) if n in self._uint64 else value for n, value in enumerate(arguments))
        status = self._launch(*arguments)
        if status:
            if status >= MISS:
                self._library.resolve(self.name, status - MISS)
                status = self._launch(*arguments)
            if status:
                raise LaunchError(self.name, status, self._library.last_error() if status == _THREW else "")


class Family(Global):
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
            kernel = Kernel(self, name, device)
            # Compiling, loading and their errors belong here, and not in the first launch.
            kernel.arch, kernel._launch = self._library.resolve(name, device), self._library.bind(name)
            self._selected[name, device] = kernel
        return self._selected[name, device]

    def instances(self) -> list[Instance]:
        """Every declared instance, built or not."""
        spanning = [labels[: axis["in_product"]] for labels, axis in zip(self.axes.values(), self._record["axes"])]
        points = [*(itertools.product(*spanning) if self._record["product"] else ()), *self._record["singles"]]
        named = [(self._name(values), values) for point in points for values in [dict(zip(self.axes, point))]]
        return [Instance(name, self.name, values, self._library.built.get(name, ())) for name, values in named]
