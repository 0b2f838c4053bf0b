"""An operator's outputs: the written tensors that a call can allocate, since its inputs settle their shape and type."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelkiln.frontends.manifest.operator import Extent, Operand, Operator
from kernelkiln.frontends.manifest.passing import framework_name


@dataclass(frozen=True)
class Length:
    """One length of an output. `wanted` is a function of the size for which a dimension of an input is `given`."""

    wanted: Extent
    tensor: str = ""
    dimension: int = 0
    given: Extent | None = None


@dataclass(frozen=True)
class Output:
    """A tensor that a call allocates. Its elements are those of the input `type_of`, or else of the type `dtype`."""

    name: str
    shape: tuple[Length, ...]
    type_of: str
    dtype: str
    column_major: bool
    zeroed: bool


def _length(wanted: Extent, inputs: Sequence[Operand]) -> Length | None:
    if not wanted.name:
        return Length(wanted)
    places = ((operand, dimension, given) for operand in inputs for dimension, given in enumerate(operand.shape))
    found = (Length(wanted, o.name, dimension, given) for o, dimension, given in places if given.name == wanted.name)
    return next(found, None)


def _output(operand: Operand, inputs: Sequence[Operand]) -> Output | str:
    """The output, or why a call cannot allocate the tensor."""
    if operand.read:
        return f"the launcher reads {operand.name} too"
    if not inputs:
        return "no input says which device to use"
    lengths = []
    for wanted in operand.shape:
        if (length := _length(wanted, inputs)) is None:
            return f"no input gives {wanted.name}, a length of {operand.name}"
        lengths.append(length)
    type_of = next((each.name for each in inputs if operand.type_axis and each.type_axis == operand.type_axis), "")
    dtype = "" if operand.type_axis else framework_name(operand.element)
    if not type_of and not dtype:
        return f"neither an input nor a fixed `dtype` gives the type of {operand.name}"
    if operand.layout == "fixed":
        return f"the strides of {operand.name} leave gaps"
    return Output(operand.name, tuple(lengths), type_of, dtype, operand.layout == "columns", operand.zeroed)


def _written(operator: Operator) -> list[Output | str]:
    inputs = [each for each in operator.operands if not each.optional and (each.read or not each.written)]
    return [_output(operand, inputs) for operand in operator.operands if operand.written]


def outputs(operator: Operator) -> list[Output]:
    """In the launcher's order. An operator with none has no form that returns its results."""
    return [each for each in _written(operator) if isinstance(each, Output)]


def obstacles(operator: Operator) -> list[str]:
    """Why each other written tensor must come from the caller."""
    return [each for each in _written(operator) if isinstance(each, str)]


def returning_arguments(operator: Operator) -> list[str]:
    """The arguments of the form that returns its results."""
    allocated = {output.name for output in outputs(operator)}
    return [name for name in operator.arguments if name not in allocated]
