"""An operator's two forms: the one that is given the tensors that it writes, and the one that returns them."""

from __future__ import annotations

import keyword
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

NEEDED = "<needed>"
"""Stands for the set of the inputs that need a gradient, among the names that a backward function takes."""
# PyTorch's schema parser refuses these, or it writes them into Python code.
KEYWORDS = frozenset([*keyword.kwlist, "Ellipsis", "NoneType"])
# torch.compile passes an operator's arguments by name to functions that have these parameters of their own.
_TAKEN_BY_TORCH = KEYWORDS | {"mode", "ctx"}


def backward_module(family: str) -> str:
    return f"_backward_{family}"


def label_text(label: object) -> str:
    return str(label).lower() if isinstance(label, bool) else str(label)


def is_tensor(value: object) -> bool:
    return hasattr(value, "__dlpack__") or type(value).__name__ == "PyCapsule"


def _fits_a_schema(default: object) -> bool:
    """PyTorch's schemas have no way to write an infinity, a NaN, a number past 64 signed bits, or most escapes."""
    if isinstance(default, float):
        return default == 0 or sys.float_info.min <= abs(default) <= sys.float_info.max
    if isinstance(default, str):
        return re.fullmatch(r"[ !#-&(-\[\]-~]*", default) is not None
    return not isinstance(default, int) or default < 2**63


class Signature:
    """The arguments of one form: the tensors and numbers that cannot be inferred, and then the axes.

    It returns the tensors that are named in `results`. `tensors` and `written` are positions.
    """

    def __init__(self, family: str, arguments: Sequence[Mapping[str, Any]], results: Sequence[str] = ()) -> None:
        self.family, self.results = family, list(results)
        self.arguments = [argument for argument in arguments if argument["name"] not in results]
        self.names: list[str] = [argument["name"] for argument in self.arguments]
        self.tensors = [index for index, argument in enumerate(self.arguments) if argument["kind"] == "Tensor"]
        self.written = [index for index, argument in enumerate(self.arguments) if argument["written"]]
        self._defaults = {
            argument["name"]: float(argument["default"]) if argument["kind"] == "float" else argument["default"]
            for argument in self.arguments
            if argument["optional"]
        }
        self._labels = [index for index, argument in enumerate(self.arguments) if argument["kind"] == "str"]
        self._too_wide = [
            (self.names.index(name), default)
            for name, default in self._defaults.items()
            if isinstance(default, int) and not _fits_a_schema(default)
        ]

    def bind(self, given: tuple[object, ...], named: Mapping[str, object]) -> tuple[object, ...] | None:
        """All the arguments by position, or None if one is missing, unknown or given twice."""
        rest = self.names[len(given) :]
        if len(given) > len(self.names) or any(name not in rest for name in named):
            return None
        if any(name not in named and name not in self._defaults for name in rest):
            return None
        return given + tuple([named[name] if name in named else self._defaults[name] for name in rest])

    def complete(self, given: tuple[object, ...], named: Mapping[str, object], advice: str = "") -> tuple[object, ...]:
        """As `bind`, with an error that ends in `advice`."""
        arguments = self.bind(given, named)
        if arguments is None:
            missing = [name for name in self.names[len(given) :] if name not in named and name not in self._defaults]
            lacks = f"; {', '.join(missing)} must be given" if missing else ""
            raise TypeError(f"{self.family} takes {', '.join(self.names)}, each once{lacks}{advice}")
        return arguments

    def has_tensors_in_place(self, arguments: tuple[object, ...]) -> bool:
        """Whether tensors stand where this form takes them, and nowhere else."""
        for index, value in enumerate(arguments):
            is_left_out = value is None and self.names[index] in self._defaults
            if is_tensor(value) != (index in self.tensors) and not is_left_out:
                return False
        return True

    def to_torch(self, arguments: tuple[object, ...]) -> list[object]:
        """An axis whose labels are of several types takes them as text, and None stands for too wide a default."""
        found = list(arguments)
        for index in self._labels:
            found[index] = label_text(found[index])
        for index, default in self._too_wide:
            if found[index] == default:
                found[index] = None
        return found

    def from_torch(self, given: tuple[object, ...]) -> tuple[object, ...]:
        """All the arguments. PyTorch leaves out the last ones if they are the defaults, and None stands for one."""
        arguments = enumerate(self.complete(given, {}))
        return tuple(self._defaults.get(self.names[index]) if value is None else value for index, value in arguments)

    def _torch_name(self, name: str) -> str:
        """An argument's name in the schema, with underscores after it where PyTorch cannot take it."""
        free = name
        while free in _TAKEN_BY_TORCH or (free != name and free in self.names):
            free += "_"
        return free

    def schema(self) -> str:
        """In PyTorch's words, where an argument with a default must not come before one without."""
        words: list[str] = []
        trailing = True
        for index, argument in reversed(list(enumerate(self.arguments))):
            kind = f"Tensor(a{index}!)" if argument["written"] else argument["kind"]
            trailing = trailing and argument["optional"]
            default = self._defaults.get(argument["name"])
            default = default if _fits_a_schema(default) else None
            if argument["optional"] and default is None:
                kind += "?"
            words.insert(0, f"{kind} {self._torch_name(argument['name'])}" + (f"={default!r}" if trailing else ""))
        results = ", ".join(["Tensor"] * len(self.results))
        return f"({', '.join(words)}) -> " + (results if len(self.results) == 1 else f"({results})")
