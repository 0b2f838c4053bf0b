"""A family's parameters and axes as C and Python see them, without the family's own headers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelkiln.frontends.manifest.axes import Value
from kernelkiln.frontends.manifest.expressions import as_cxx
from kernelkiln.frontends.manifest.family import Family
from kernelkiln.frontends.manifest.models import Scalar, for_json
from kernelkiln.frontends.manifest.operator import Layout, Operator
from kernelkiln.frontends.manifest.passing import Passing, passing_of

_CONVERSIONS: dict[str, Callable[[Any], Scalar]] = {
    "bool": bool,
    "int": int,
    "SymInt": int,
    "float": float,
    "str": as_cxx,
}


def passings(family: Family) -> list[Passing] | None:
    """None if a parameter is a type of the family's own, passed by value."""
    found = [passing for param in family.params if (passing := passing_of(param))]
    return found if len(found) == len(family.params) else None


def c_parameters(family: Family) -> str | None:
    found = passings(family)
    return None if found is None else ", ".join(f"{p.c_type} {p.param.name}" for p in found) or "void"


@dataclass(frozen=True)
class Axis:
    """The first `in_product` values span the product."""

    name: str
    values: tuple[Value, ...]
    in_product: int

    @property
    def c_type(self) -> str:
        kinds = {type(value.label) for value in self.values}
        if kinds == {bool}:
            return "bool"
        return "long long" if kinds == {int} else "const char*"


def axes(family: Family) -> list[Axis]:
    space = family.space
    spans = map(len, space.product) if space.product else [0] * len(space.axes)
    return [Axis(name, space.values(name), span) for name, span in zip(space.axes, spans, strict=True)]


@dataclass(frozen=True)
class Argument:
    """An argument of an operator's plain call. `kind` is its type in a PyTorch schema, and `default` is of that type.

    JSON has no infinity and no NaN, so such a default is its text.
    """

    name: str
    kind: str
    optional: bool
    default: Scalar | None
    written: bool = False
    layout: Layout = "dense"


def call_arguments(family: Family, operator: Operator) -> list[Argument]:
    def plain(name: str, kind: str) -> Argument:
        if name not in operator.defaults:
            return Argument(name, kind, False, None)
        return Argument(name, kind, True, for_json(_CONVERSIONS[kind](operator.defaults[name])))

    found = {o.name: Argument(o.name, "Tensor", o.optional, None, o.written, o.layout) for o in operator.operands}
    for passing in operator.scalars:
        found[passing.param.name] = plain(passing.param.name, passing.python_type.replace("int", "SymInt"))
    kinds = {"bool": "bool", "long long": "int", "const char*": "str"}
    found |= {axis.name: plain(axis.name, kinds[axis.c_type]) for axis in axes(family)}
    return [found[name] for name in operator.arguments]
