"""`[operator]`: a family as a function of tensors, whose sizes and axes follow from its arguments."""

import enum
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from kernelkiln.base.errors import suggest
from kernelkiln.frontends.manifest import models
from kernelkiln.frontends.manifest.axes import Space, Value
from kernelkiln.frontends.manifest.expressions import as_cxx
from kernelkiln.frontends.manifest.params import Param
from kernelkiln.frontends.manifest.passing import Passing, element_named, passing_of

_FACTOR = r"[1-9]\d{0,8}"
_EXTENT = re.compile(rf"(?:({_FACTOR})\*)?([A-Za-z_]\w*)(?:\*({_FACTOR}))?(?:/({_FACTOR}))?([+-]\d{{1,9}})?", re.ASCII)
Layout = Literal["dense", "rows", "columns", "free", "fixed"]
"""What a tensor's strides must be: contiguous, 1 in the last dimension, 1 in the first, anything, or other numbers."""


class Role(enum.Enum):
    """Where the value of a parameter or an axis comes from."""

    GIVEN = "g"
    INFERRED = "i"
    STRIDE = "s"
    TUNED = "t"
    STREAM = "-"


@dataclass(frozen=True)
class Extent:
    """A length or a stride: `name * times / over + plus`. Without a name it is `plus`."""

    name: str = ""
    times: int = 1
    over: int = 1
    plus: int = 0

    def of(self, values: Mapping[str, models.Scalar]) -> int:
        return (int(values[self.name]) * self.times // self.over if self.name else 0) + self.plus


@dataclass(frozen=True)
class Operand:
    """One tensor, contiguous if it has no `strides`. Its elements are of `type_axis`, or else of `element`."""

    name: str
    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]
    type_axis: str
    element: tuple[int, int]
    written: bool
    optional: bool
    shown: str
    read: bool = False
    zeroed: bool = False

    @property
    def layout(self) -> Layout:
        if not self.strides:
            return "dense"
        if self.strides[-1] == Extent(plus=1):
            return "rows"
        if self.strides[0] == Extent(plus=1):
            return "columns"
        return "free" if all(stride.name for stride in self.strides) else "fixed"


@dataclass(frozen=True)
class Operator:
    """`defaults` has every tuned axis, and the other names that a caller may leave out."""

    passings: tuple[Passing, ...]
    operands: tuple[Operand, ...]
    param_roles: Mapping[str, Role]
    axis_roles: Mapping[str, Role]
    defaults: Mapping[str, models.Scalar]
    reference: str
    shapes: str
    max_error: float | None
    backward: str | Mapping[str, str] | None

    @property
    def tuned(self) -> list[str]:
        return [axis for axis, role in self.axis_roles.items() if role is Role.TUNED]

    @property
    def fixed(self) -> list[str]:
        """The axes that a call decides."""
        return [axis for axis, role in self.axis_roles.items() if role is not Role.TUNED]

    @property
    def arguments(self) -> list[str]:
        """What a caller gives: tensors and numbers in the launcher's order, and then axes."""
        return [name for name, role in (*self.param_roles.items(), *self.axis_roles.items()) if role is Role.GIVEN]

    @property
    def sizes(self) -> list[str]:
        return [name for name, role in self.param_roles.items() if role is Role.INFERRED]

    @property
    def scalars(self) -> list[Passing]:
        """The numbers that a caller gives."""
        return [p for p in self.passings if self.param_roles[p.param.name] is Role.GIVEN and p.kind != "pointer"]


def element_of(value: Value) -> tuple[int, int] | None:
    return element_named(str(value.seen)) or element_named(as_cxx(value.label))


class _Reader:
    def __init__(self, passings: Sequence[Passing], space: Space, complain: Callable[[str, str], None]) -> None:
        self.passings, self.space, self.complain = {p.param.name: p for p in passings}, space, complain
        self.param_roles = {p.param.name: Role.STREAM if p.kind == "stream" else Role.GIVEN for p in passings}
        self.axis_roles = dict.fromkeys(space.axes, Role.GIVEN)

    def extent(self, key: str, given: str | int, role: Role) -> Extent:
        text = str(given).replace(" ", "")
        if re.fullmatch(r"[0-9]{1,18}", text):
            return Extent(plus=int(text))
        integers = [name for name, passing in self.passings.items() if passing.kind == "integer"]
        axes = [a for a in self.space.axes if all(type(value.label) is int for value in self.space.values(a))]
        match = _EXTENT.fullmatch(text)
        if not match:
            self.complain(key, f"'{given}' is no length; write a number, a name, or such as '2*n', 'n/2' or 'n+1'")
            return Extent()
        name = match[2]
        if name in integers:
            self.param_roles[name] = Role.INFERRED if Role.INFERRED in (role, self.param_roles[name]) else role
        elif name in axes:
            self.axis_roles[name] = Role.INFERRED
        else:
            self.complain(key, f"'{name}' is no integer parameter or axis" + suggest(name, integers + axes))
        return Extent(name, int(match[1] or 1) * int(match[3] or 1), int(match[4] or 1), int(match[5] or 0))

    def operand(self, passing: Passing, tensor: models.Tensor) -> Operand:
        name = passing.param.name
        key, element = f"tensors.{name}", (passing.code, passing.bits)
        if tensor.dtype in self.space.axes:
            self.axis_roles[tensor.dtype] = Role.INFERRED
            elements = [element_of(value) for value in self.space.values(tensor.dtype)]
            if None in elements or len(set(elements)) < len(elements):
                self.complain(f"{key}.dtype", f"each value of {tensor.dtype} must be another type, such as fp16")
        elif tensor.dtype and not element_named(tensor.dtype):
            self.complain(f"{key}.dtype", "name an axis, or a type such as fp16")
        if tensor.strides is not None and len(tensor.strides) != len(tensor.shape):
            self.complain(f"{key}.strides", "give one stride for each length of the shape")
        if tensor.written and passing.param.const:
            self.complain(f"{key}.written", "the parameter points to const")
        if (tensor.read or tensor.zeroed) and (not tensor.written or tensor.read == tensor.zeroed):
            self.complain(key, "`read` and `zeroed` each need written = true, and rule each other out")
        return Operand(
            name=name,
            shape=tuple(self.extent(f"{key}.shape", given, Role.INFERRED) for given in tensor.shape),
            strides=tuple(self.extent(f"{key}.strides", given, Role.STRIDE) for given in tensor.strides or ()),
            type_axis=tensor.dtype if tensor.dtype in self.space.axes else "",
            element=element_named(tensor.dtype) or element,
            written=tensor.written,
            optional=tensor.optional,
            shown=f"[{', '.join(map(str, tensor.shape))}]",
            read=tensor.read,
            zeroed=tensor.zeroed,
        )

    def operands(self, tensors: Mapping[str, models.Tensor]) -> tuple[Operand, ...]:
        pointers = {name: passing for name, passing in self.passings.items() if passing.kind == "pointer"}
        for name in tensors.keys() - pointers.keys():
            self.complain(f"tensors.{name}", "no pointer parameter has this name" + suggest(name, pointers))
        for name in pointers.keys() - tensors.keys():
            self.complain("tensors", f"describe the parameter '{name}' too: {name} = {{ shape = [...] }}")
        if not any(tensor.written for tensor in tensors.values()):
            self.complain("tensors", "mark the tensors that the launcher writes with written = true")
        return tuple(self.operand(passing, tensors[name]) for name, passing in pointers.items() if name in tensors)

    def defaults(self, given: Mapping[str, models.Scalar]) -> dict[str, models.Scalar]:
        """A tuned axis that has none takes its first value."""
        tuned = [axis for axis, role in self.axis_roles.items() if role is Role.TUNED]
        found = {axis: self.space.values(axis)[0].label for axis in tuned}
        for name, value in given.items():
            kind = self.passings[name].kind if self.param_roles.get(name) is Role.GIVEN else ""
            if name in self.space.axes:
                labels = {as_cxx(known.label): known.label for known in self.space.values(name)}
                if as_cxx(value) not in labels:
                    self.complain(f"defaults.{name}", f"the axis has no such value; it has {', '.join(labels)}")
                found[name] = labels.get(as_cxx(value), value)
            elif (kind == "integer" and isinstance(value, int)) or (kind == "real" and not isinstance(value, str)):
                found[name] = value
                if not self.passings[name].holds(value):
                    self.complain(f"defaults.{name}", f"{value} does not fit into {self.passings[name].c_type}")
            else:
                self.complain(f"defaults.{name}", "give a value of an axis, or a number that callers would pass")
        return found


def read_operator(
    table: models.OperatorTable, params: Sequence[Param], space: Space, complain: Callable[[str, str], None]
) -> Operator | None:
    """`complain` takes a key within the table, and what is wrong with it."""
    passings = tuple(filter(None, map(passing_of, params)))
    if len(passings) < len(params) or not len(space):
        complain("tensors", "an operator needs a `call` whose `params` are pointers, numbers and a stream")
        return None
    reader = _Reader(passings, space, complain)
    operands = reader.operands(table.tensors)
    for name in reader.param_roles.keys() & reader.axis_roles.keys():
        complain("tensors", f"'{name}' names a parameter and an axis; rename one")
    for axis in table.tune:
        if reader.axis_roles.get(axis) is Role.INFERRED:
            complain("tune", f"'{axis}' follows from the tensors, so it cannot be tuned")
        elif axis not in space.axes:
            complain("tune", f"there is no axis '{axis}'" + suggest(axis, space.axes))
        else:
            reader.axis_roles[axis] = Role.TUNED
    if table.max_error is not None and not table.max_error >= 0:
        complain("max-error", "give a share of 0 or more, such as 0.01")
    roles = reader.param_roles, reader.axis_roles
    defaults = reader.defaults(table.defaults)
    return Operator(
        passings, operands, *roles, defaults, table.reference, table.shapes, table.max_error, table.backward
    )
