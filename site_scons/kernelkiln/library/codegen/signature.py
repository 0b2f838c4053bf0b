"""A family's parameters and axes as C and Python see them, without the family's own headers."""

from dataclasses import dataclass

from kernelkiln.frontends.manifest.axes import Value
from kernelkiln.frontends.manifest.family import Family
from kernelkiln.frontends.manifest.models import Scalar
from kernelkiln.frontends.manifest.operator import Operator, Role
from kernelkiln.frontends.manifest.passing import Passing, passing_of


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
    """An argument of an operator's plain call. `kind` is its type in a PyTorch schema."""

    name: str
    kind: str
    optional: bool
    default: Scalar | None
    written: bool = False


def call_arguments(family: Family, operator: Operator) -> list[Argument]:
    def plain(name: str, kind: str) -> Argument:
        return Argument(name, kind, name in operator.defaults, operator.defaults.get(name))

    found = {o.name: Argument(o.name, "Tensor", o.optional, None, o.written) for o in operator.operands}
    for passing in operator.scalars:
        found[passing.param.name] = plain(passing.param.name, passing.python_type.replace("int", "SymInt"))
    kinds = {"bool": "bool", "long long": "int", "const char*": "str"}
    given = [plain(a.name, kinds[a.c_type]) for a in axes(family) if operator.axis_roles[a.name] is Role.GIVEN]
    return [found[name] for name in operator.param_roles if name in found] + given
